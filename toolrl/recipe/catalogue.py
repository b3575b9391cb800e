"""What a recipe can hold, for people and for editors. Installed packages' additions are in it too."""

from typing import Any

from pydantic import ValidationError
from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from toolrl.envs.worlds import WORLDS
from toolrl.recipe.schema import Recipe
from toolrl.recipe.shipped import shipped_recipes, summary
from toolrl.rewards import REWARDS
from toolrl.settings import Registry, Section
from toolrl.tools import TOOLS

REGISTRIES: tuple[Registry[Any], ...] = (TOOLS, REWARDS, WORLDS)


def _kinds(registry: Registry[Any]) -> dict[str, type[Section] | str]:
    """Each kind's section, or why it doesn't load."""
    kinds: dict[str, type[Section] | str] = {}
    for name in registry.names():
        try:
            kinds[name] = registry.load(name)
        except ValidationError as error:
            kinds[name] = error.errors()[0]["msg"]
    return kinds


def catalogue() -> dict[str, dict[str, str]]:
    found = {"recipes": {name: summary(path) for name, path in shipped_recipes().items()}}
    for registry in REGISTRIES:
        found[f"{registry.noun}s"] = {
            name: kind if isinstance(kind, str) else (kind.__doc__ or "").strip().partition("\n")[0]
            for name, kind in _kinds(registry).items()
        }
    return found


class _WithShorthands(GenerateJsonSchema):
    """Adds the short forms of sections to the JSON Schema."""

    def model_schema(self, schema: Any) -> dict[str, Any]:
        described = super().model_schema(schema)
        return described | {"type": ["object", "string"]} if schema["cls"].shorthand else described

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def recipe_schema() -> dict[str, Any]:
    kinds = [{name: kind for name, kind in _kinds(each).items() if isinstance(kind, type)} for each in REGISTRIES]
    sections: list[Any] = [Recipe, *(kind for each in kinds for kind in each.values())]
    refs, whole = models_json_schema([(each, "validation") for each in sections], schema_generator=_WithShorthands)
    parts = whole["$defs"]
    for registry, by_name in zip(REGISTRIES, kinds, strict=True):
        chosen = [
            {"if": {"properties": {"type": {"const": name}}}, "then": refs[kind, "validation"]}
            for name, kind in by_name.items()
        ]
        named = {"type": {"enum": [*by_name]}}
        mapping = {"type": "object", "required": ["type"], "properties": named, "allOf": chosen}
        source = {"type": "string", "pattern": ":" if registry is WORLDS else r":|\.py$"}
        parts[registry.base.__name__] = {"anyOf": [{"enum": [*by_name]}, source, mapping]}
    parts["Example"]["properties"]["answer"]["anyOf"].append({"type": "number"})  # it is read as text
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **parts.pop("Recipe"), "$defs": parts}
