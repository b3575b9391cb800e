"""A recipe as a model card or a report shows it. Those get passed on, so it has no local folders and no passwords."""

import os
import re
from typing import Any

from toolrl.recipe.document import to_yaml
from toolrl.recipe.schema import Recipe

_SECRET_KEY = re.compile(r"api_key|password|.*_token|token")
_SENT_TO_A_TOOL = ("headers", "query", "body", "env", "command")
_LOGIN_OR_QUERY = re.compile(r"(://)(?:[^/@\s]*@)?([^?\s]*)(?:\?\S*)?")


def _shareable(value: Any, key: str = "", parent: dict[str, Any] | None = None) -> Any:
    on_a_tool = parent is not None and ("url" in parent or "command" in parent)
    if _SECRET_KEY.fullmatch(str(key)) or (on_a_tool and key in _SENT_TO_A_TOOL):
        return "(left out)"
    if isinstance(value, dict):
        return {name: _shareable(member, name, value) for name, member in value.items()}
    if isinstance(value, list):
        return [_shareable(member) for member in value]
    if not isinstance(value, str):
        return value
    return os.path.basename(value) if re.fullmatch(r"/[^\n]+/[^\n]+", value) else _LOGIN_OR_QUERY.sub(r"\1\2", value)


def shareable_yaml(recipe: Recipe) -> str:
    return to_yaml(_shareable(recipe.model_dump(mode="json", exclude_defaults=True)))
