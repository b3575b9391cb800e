"""Keeps text from tasks and tools from being encoded as control tokens."""

import functools
import json
import re
from typing import Any

# A Unicode noncharacter. Put inside a control token's spelling, it carries "only text" through the template.
MARK = "\ufdd0"


class Shield:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.get_added_vocab()
        # Some vocabularies add runs of whitespace, which are ordinary text.
        self._ids = {text: id_ for text, id_ in added.items() if len(text) > 1 and not text.isspace()}
        any_token = "|".join(map(re.escape, sorted(self._ids, key=len, reverse=True))) or "(?!)"
        self._starts = re.compile(f"(?=(?:{any_token})).", re.DOTALL)
        self.control_token = re.compile(f"({any_token})")

    def cover(self, value: Any) -> Any:
        """Mark every control token's spelling in a text, or in the texts of a message or schema."""
        if isinstance(value, str):
            return self._starts.sub(rf"\g<0>{MARK}", value.encode(errors="replace").decode())
        if isinstance(value, dict):
            return {self.cover(key): self.cover(member) for key, member in value.items()}
        return [self.cover(member) for member in value] if isinstance(value, list) else value

    def encode(self, text: str) -> list[int]:
        if MARK not in text:
            return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        ids: list[int] = []
        for piece in self.control_token.split(text):
            if piece in self._ids:
                ids.append(self._ids[piece])
            else:
                ids += self._plain.encode(piece.replace(MARK, ""), add_special_tokens=False).ids
        return ids

    @functools.cached_property
    def _plain(self) -> Any:
        """The same tokenizer without its added tokens."""
        backend = self._tokenizer.backend_tokenizer
        return type(backend).from_str(json.dumps(json.loads(backend.to_str()) | {"added_tokens": []}))
