"""The parts that recipe sections are made of. Each tool and reward declares its own section beside its code."""

import importlib
import os
import re
from importlib.metadata import entry_points
from pathlib import Path
from typing import Annotated, Any, ClassVar, Generic, NoReturn, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, ValidationInfo, model_validator
from pydantic_core import InitErrorDetails, PydanticCustomError

from toolrl.errors import describe, suggest


def refuse(key: str | tuple[str | int, ...], message: str, kind: str = "refused") -> NoReturn:
    """Fail validation at one key of the section being read, so that the error gets that key's line."""
    problem = PydanticCustomError(kind, "{message}", {"message": message})  # type: ignore[arg-type,unused-ignore]
    place = key if isinstance(key, tuple) else (key,)
    raise ValidationError.from_exception_data("recipe", [InitErrorDetails(type=problem, loc=place, input=None)])


class Section(BaseModel):
    """A strict, read-only part of a recipe."""

    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )
    shorthand: ClassVar[str | None] = None
    """The key that a bare text stands for."""

    @model_validator(mode="before")
    @classmethod
    def _expand_and_check_keys(cls, value: Any) -> Any:
        if isinstance(value, str) and cls.shorthand:
            return {cls.shorthand: value}
        if isinstance(value, dict):
            for key in value:
                if key not in cls.model_fields:
                    refuse(str(key), f"unknown key. {suggest(str(key), cls.model_fields)}", "unknown_key")
        return value

    def require_one_of(self, *keys: str) -> None:
        given = [key for key in keys if getattr(self, key) is not None]
        if len(given) != 1:
            found = f", not {' and '.join(given)} together" if given else ""
            raise ValueError(f"give exactly one of {', '.join(keys)}{found}")


def is_url(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def locate(path: str, info: ValidationInfo, as_typed: str | None = None) -> str:
    """Make a path absolute. It is relative to the recipe; one from `--set` may also be relative to the shell."""
    if is_url(path):
        return path
    context = info.context or {}
    beside_recipe = Path(context.get("folder", ".")) / os.path.expanduser(path)
    if (as_typed or path) in context.get("overridden", ()) and not os.path.exists(beside_recipe):
        return os.path.abspath(os.path.expanduser(path))
    return os.path.abspath(beside_recipe)


def is_local(name: str, info: ValidationInfo) -> bool:
    """Whether a name is a folder on this machine, rather than an id on the hub."""
    return name.startswith((".", "/", "~")) or os.path.isdir(locate(name, info))


def locate_file(path: str, info: ValidationInfo, as_typed: str | None = None) -> str:
    found = locate(path, info, as_typed)
    if not is_url(found) and not os.path.exists(found) and (info.context or {}).get("check_files", True):
        hint = ". If its tasks are yet to be written, run `toolrl tasks`" * found.endswith("tasks.jsonl")
        raise ValueError(f"{found} does not exist. Paths are relative to the recipe{hint}")
    return found


def locate_ref(ref: str, info: ValidationInfo) -> str:
    source, _, name = ref.rpartition(":")
    if not source or not name.isidentifier():
        raise ValueError(f"expected `file.py:name` or `package.module:name`, got `{ref}`")
    return f"{locate_file(source, info, ref)}:{name}" if source.endswith(".py") else ref


def _compile(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"not a regular expression: {error}") from None
    return pattern


FilePath = Annotated[str, AfterValidator(lambda path, info: locate_file(path, info))]
ModelName = Annotated[str, AfterValidator(lambda name, info: locate(name, info) if is_local(name, info) else name)]
Ref = Annotated[str, AfterValidator(locate_ref)]
Pattern = Annotated[str, AfterValidator(_compile)]

Spec = TypeVar("Spec", bound=Section)


class Registry(Generic[Spec]):
    """The sections that a `type:` key can name: toolrl's own, and those of installed packages."""

    def __init__(self, noun: str, base: type[Spec], built_in: dict[str, str]) -> None:
        self.noun = noun
        self.base = base
        self.built_in = built_in

    def _from_packages(self) -> dict[str, str]:
        return {point.name: point.value for point in entry_points(group=f"toolrl.{self.noun}s")}

    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.built_in, *self._from_packages()]))

    def load(self, name: str) -> type[Spec]:
        target = self.built_in.get(name) or self._from_packages().get(name)
        if target is None:
            refuse("type", f"there is no {self.noun} `{name}`. {suggest(name, self.names())}")
        module, _, attribute = target.partition(":")
        try:
            section = getattr(importlib.import_module(module), attribute)
        except Exception as error:
            refuse("type", f"the {self.noun} `{name}` ({target}) failed to load: {describe(error)}")
        if not (isinstance(section, type) and issubclass(section, self.base)):
            refuse("type", f"the {self.noun} `{name}` ({target}) is not a subclass of toolrl.{self.base.__name__}")
        return section

    def parse(self, value: Any, info: ValidationInfo) -> Spec:
        if isinstance(value, self.base):
            return value
        keys = {"type": value} if isinstance(value, str) else value
        if not isinstance(keys, dict) or not isinstance(keys.get("type"), str):
            raise ValueError(f"expected a name, or a mapping with a `type`: {', '.join(self.names())}")
        return self.load(keys["type"]).model_validate(keys, context=info.context)
