"""The user's Python: found by its ref, described as a schema, called, and its result put into text."""

import copy
import dataclasses
import enum
import functools
import importlib
import importlib.util
import inspect
import json
import pickle
import sys
import typing
import weakref
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from toolrl.errors import describe, suggest
from toolrl.runtime.faults import is_bad_input, is_outage
from toolrl.runtime.workers.frameworks import FrameworkTool, framework_tools

T = TypeVar("T")


def _execute(source: str) -> ModuleType:
    if source.endswith(".py"):
        if (folder := str(Path(source).parent)) not in sys.path:
            sys.path.append(folder)  # so that it can import its neighbours
        spec = importlib.util.spec_from_file_location(f"toolrl_user_{Path(source).stem}", source)
    else:
        spec = importlib.import_module(source).__spec__
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@functools.cache
def _import(source: str) -> ModuleType:
    return _execute(source) if source.endswith(".py") else importlib.import_module(source)


def load_ref(ref: str, fresh: bool = False) -> Any:
    """With `fresh`, its module is run again, so that nothing is left in its globals or classes."""
    source, _, name = ref.rpartition(":")
    module = _execute(source) if fresh else _import(source)
    if not name:
        return module
    if not hasattr(module, name):
        known = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise AttributeError(f"{Path(source).name} has no `{name}`. {suggest(name, known)}")
    return getattr(module, name)


LONGEST_RESULT = 1_000_000
_LONGEST_ERROR = 500
_REACHING_OUT = frozenset({"socket.connect", "socket.sendto", "subprocess.Popen", "os.system", "os.posix_spawn"})


def _plain(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if hasattr(value, "tolist"):
        return value.tolist()
    return sorted(value, key=str) if isinstance(value, set | frozenset) else str(value)


def as_text(value: Any) -> str:
    value = value.value if isinstance(value, enum.Enum) else value
    if not isinstance(value, str):
        try:
            value = json.dumps(value, ensure_ascii=False, default=_plain)
        except (TypeError, ValueError):  # keys that JSON lacks, or a cycle
            value = repr(value)
    return value[:LONGEST_RESULT]


TASK_PARAMETER = "task"
_JSON_TYPES = (str, bool, list, dict, Any)


def _cached_by_function(read: Callable[..., T]) -> Callable[..., T]:
    """Each instance has bound methods of its own, and search makes thousands of instances. They share one entry."""
    found: weakref.WeakKeyDictionary[Any, dict[Any, T]] = weakref.WeakKeyDictionary()

    def cached(function: Callable[..., Any], *more: str) -> T:
        plain = function.__func__ if inspect.ismethod(function) else function
        if not (inspect.isfunction(plain) or inspect.isclass(plain)):
            return read(function, *more)
        own, key = found.setdefault(plain, {}), (plain is function, *more)
        if key not in own:
            own[key] = read(function, *more)
        return own[key]

    return cached


_signature = _cached_by_function(inspect.signature)


@_cached_by_function
def _hints(function: Callable[..., Any]) -> dict[str, Any]:
    return typing.get_type_hints(function, include_extras=True)


def takes_task(function: Callable[..., Any]) -> bool:
    """A `task` parameter that is a dict, or untyped, gets the task's columns and is hidden from the model."""
    if TASK_PARAMETER not in _signature(function).parameters:
        return False
    hint = _hints(function).get(TASK_PARAMETER, dict)
    return (typing.get_origin(hint) or hint) is dict


def without_titles(schema: Any) -> Any:
    """Pydantic's titles only repeat the names, and every prompt would pay for them."""
    if isinstance(schema, list):
        return [without_titles(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: value if key in ("default", "const", "enum") else _without_titles_inside(key, value)
        for key, value in schema.items()
        if key != "title"
    }


def _without_titles_inside(key: str, value: Any) -> Any:
    if key in ("properties", "$defs"):
        return {name: without_titles(member) for name, member in value.items()}
    return without_titles(value)


@_cached_by_function
def _model_parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Those that the model fills in. `*args` and `**kwargs` count only where there are no others."""
    everything = _signature(function).parameters
    own = {name: each for name, each in everything.items() if name != TASK_PARAMETER or not takes_task(function)}
    named = {name: each for name, each in own.items() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
    return named or dict(list(own.items())[:1])


def _hint(function: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    hint = _hints(function).get(parameter.name, Any)
    return list[hint] if parameter.kind is parameter.VAR_POSITIONAL else hint  # type: ignore[valid-type]


def describe_function(function: Callable[..., Any]) -> dict[str, Any]:
    import docstring_parser
    from pydantic import Field, create_model
    from pydantic.fields import FieldInfo

    if not inspect.isroutine(function):
        raise TypeError(f"expected a function, got {type(function).__name__}")
    docstring = docstring_parser.parse(inspect.getdoc(function) or "")
    notes = {parameter.arg_name: parameter.description for parameter in docstring.params}
    fields: dict[str, Any] = {}
    parameters = _model_parameters(function)
    for name, parameter in parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD or (
            parameter.kind is parameter.VAR_POSITIONAL and name not in _hints(function)
        ):
            stars = "**" if parameter.kind is parameter.VAR_KEYWORD else "*"
            problem = f"{function.__name__}() takes only `{stars}{name}`, so the model can't tell what to pass"
            raise TypeError(f"{problem}. Give it named parameters, with types")
        if name not in _hints(function):
            raise TypeError(f"`{name}` of {function.__name__}() needs a type, as in `{name}: str`")
        hint, default = _hint(function, parameter), parameter.default
        note: dict[str, Any] = {"description": notes[name]} if notes.get(name) else {}
        if isinstance(default, FieldInfo):
            hint, default = typing.Annotated[hint, default], parameter.empty
        note |= {} if default is parameter.empty else {"default": default}
        # The alias lets an argument be called `schema` or `json`, which BaseModel has taken.
        fields[f"field_{len(fields)}"] = typing.Annotated[hint, Field(alias=name, validation_alias=name, **note)]
    schema = without_titles(create_model("Arguments", **fields).model_json_schema())
    return {
        "name": function.__name__,
        "description": (docstring.description or "").strip(),
        "parameters": {"type": "object", **schema},
    }


@_cached_by_function
def _converter(function: Callable[..., Any], name: str) -> Callable[[Any], Any]:
    """From a JSON value to the parameter's type."""
    hint = _hint(function, _signature(function).parameters[name])
    if hint in (int, float):
        return hint  # JSON Schema counts 3.0 as an integer
    if hint in _JSON_TYPES:
        return lambda value: value
    from pydantic import TypeAdapter

    return TypeAdapter(hint).validate_python


def _bound(function: Callable[..., Any], arguments: dict[str, Any], hidden: dict[str, Any]) -> inspect.BoundArguments:
    bound = _signature(function).bind_partial()
    bound.arguments.update(hidden)
    for name, parameter in _model_parameters(function).items():
        hint = _hint(function, parameter)
        if name in arguments:
            bound.arguments[name] = _converter(function, name)(arguments[name])
        for field in () if name in arguments else (*getattr(hint, "__metadata__", ()), parameter.default):
            if hasattr(field, "get_default") and not field.is_required():  # pydantic's Field
                bound.arguments[name] = field.get_default(call_default_factory=True)
    bound.apply_defaults()
    return bound


LIFECYCLE_METHODS = ("reset", "score", "close")


def _finish(value: Any) -> Any:
    if inspect.iscoroutine(value):
        import asyncio

        return asyncio.run(value)
    return value


def _call_tool(function: Callable[..., Any], arguments: dict[str, Any], columns: dict[str, Any]) -> str:
    hidden = {TASK_PARAMETER: columns} if takes_task(function) else {}
    bound = _bound(function, arguments, hidden)
    return as_text(_finish(function(*bound.args, **bound.kwargs)))


@functools.cache
def _tools_at(ref: str) -> dict[str, Callable[..., Any] | FrameworkTool]:
    """By name. A ref may be a function, a framework's tool, or a list of those."""
    found: dict[str, Callable[..., Any] | FrameworkTool] = {}
    for each in value if isinstance(value := load_ref(ref), list | tuple) else [value]:
        found |= {tool.name: tool for tool in framework_tools(each)} or {getattr(each, "__name__", ""): each}
    return found


def _agent_arguments(function: Callable[..., Any], offered: dict[str, Any]) -> inspect.BoundArguments:
    """Those that it names. If it names no `prompt`, a first parameter that is no column gets that."""
    signature = _signature(function)
    named = [each for each in signature.parameters.values() if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
    bound = signature.bind_partial()
    bound.arguments.update({each.name: offered[each.name] for each in named if each.name in offered})
    if named and "prompt" not in bound.arguments:
        first = named[0]  # in agent frameworks, `task` is a word for the prompt
        wants_text = first.name == TASK_PARAMETER and "dict" not in str(first.annotation).lower()
        if wants_text or first.name not in offered:
            bound.arguments[first.name] = offered[TASK_PARAMETER].get(first.name, offered["prompt"])
    return bound


@functools.cache
def _agent_loop() -> Any:
    """One for the worker's life, as a client that is built at import stays bound to the loop that first used it."""
    import asyncio

    return asyncio.new_event_loop()


async def _without_leftovers(work: Any) -> Any:
    """A task that it leaves behind would go on in the next episode."""
    import asyncio

    try:
        return await work
    finally:
        if left := [task for task in asyncio.all_tasks() if task is not asyncio.current_task() and task.cancel()]:
            await asyncio.wait(left, timeout=1)


def _call_with(function: Callable[..., Any], offered: dict[str, Any]) -> Any:
    """Pass a function those of the offered values that it names."""
    parameters = _signature(function).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        offered = {name: value for name, value in offered.items() if name in parameters}
    return _finish(function(**offered))


def _as_score(value: Any) -> float | None:
    if isinstance(value, str | bytes) or not (value is None or hasattr(value, "__float__")):
        raise TypeError(f"a score must be a number, a bool or None, not {type(value).__name__}")
    return None if value is None else float(value)


def error_reply(error: BaseException, longest: int) -> dict[str, Any]:
    return {"error": describe(error)[:longest], "outage": is_outage(error), "bad_input": is_bad_input(error)}


class Jobs:
    """What a worker can be asked to do. Each public method is a job."""

    def __init__(self) -> None:
        self._instance: Any = None
        self._columns: dict[str, Any] = {}
        self._fresh_classes: dict[str, Any] = {}
        self._reached_out = False

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """No job, but the process's audit hook. A connection may be kept, so one at any time counts for good."""
        if event in _REACHING_OUT:
            self._reached_out = True

    def batch(self, jobs: list[tuple[str, dict[str, Any]]]) -> list[dict[str, Any]] | None:
        """Stops with None as soon as the user's code has opened a connection or started a program."""
        replies: list[dict[str, Any]] = []
        self._fresh_classes.clear()
        for job, arguments in jobs:
            if self._reached_out:
                break
            try:
                replies.append({"value": getattr(self, job)(**arguments)})
            except (Exception, SystemExit) as error:
                replies.append(error_reply(error, _LONGEST_ERROR))
        return None if self._reached_out else replies

    def load(self, ref: str) -> None:
        load_ref(ref)

    def call(self, ref: str, arguments: dict[str, Any]) -> Any:
        return load_ref(ref)(**arguments)

    def framework_tools_in(self, ref: str) -> list[str]:
        """The names in its module that hold any."""
        members = vars(_import(ref.rpartition(":")[0]))
        return [name for name, value in [*members.items()] if name[0] != "_" and framework_tools(value)]

    def describe_tools(self, ref: str) -> list[dict[str, Any]]:
        return [
            {"name": name, "description": tool.description, "parameters": without_titles(tool.parameters)}
            if isinstance(tool, FrameworkTool)
            else describe_function(tool) | {"reads_task": takes_task(tool)}
            for name, tool in _tools_at(ref).items()
        ]

    def call_tool(self, ref: str, name: str, arguments: dict[str, Any], columns: dict[str, Any]) -> str:
        if isinstance(tool := _tools_at(ref)[name], FrameworkTool):
            return as_text(_finish(tool.call(arguments)))
        return _call_tool(tool, arguments, columns)

    def describe_agent(self, ref: str) -> list[str]:
        if not inspect.isroutine(function := load_ref(ref)):
            kind = type(function).__name__
            raise TypeError(f"expected a function that takes the prompt and runs the agent, got {kind}")
        return self.required_parameters(ref)

    def run_agent(self, ref: str, offered: dict[str, Any]) -> Any:
        bound = _agent_arguments(function := load_ref(ref), offered)
        if inspect.isawaitable(value := function(*bound.args, **bound.kwargs)):
            value = _agent_loop().run_until_complete(_without_leftovers(value))
        return json.loads(json.dumps(value, default=_plain))

    def required_parameters(self, ref: str) -> list[str]:
        parameters = inspect.signature(load_ref(ref)).parameters.values()
        return [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]

    def score(self, ref: str, offered: dict[str, Any]) -> float | None:
        return _as_score(_call_with(load_ref(ref), offered))

    def describe_class(self, ref: str) -> dict[str, Any]:
        kind = load_ref(ref)
        if not inspect.isclass(kind):
            raise TypeError(f"expected a class, got {type(kind).__name__}")
        # Definition order, not the alphabet's, is the order the author wants the model to read them in.
        members = {name: member for base in reversed(kind.__mro__) for name, member in vars(base).items()}
        tools = [
            describe_function(member.__get__(kind, kind))
            for name, member in members.items()
            if inspect.isfunction(member) or isinstance(member, staticmethod | classmethod)
            if not name.startswith("_") and name not in LIFECYCLE_METHODS
        ]
        return {"tools": tools, "scores": "score" in members}

    def start_episode(self, ref: str, columns: dict[str, Any]) -> str | None:
        return self._start(load_ref(ref, fresh=True), columns)

    def try_play(self, ref: str, columns: bytes, calls: list[tuple[str, dict[str, Any]]]) -> dict[str, Any]:
        """A whole episode, in a batch. Its file is run anew for each batch, and it gets its own copy of the columns."""
        if ref not in self._fresh_classes:
            self._fresh_classes[ref] = load_ref(ref, fresh=True)
        opening = self._start(self._fresh_classes[ref], pickle.loads(columns))
        results: list[tuple[str | None, str | None]] = []
        done = False
        for name, arguments in copy.deepcopy(calls):
            try:
                reply = self.call_method(name, arguments)
            except Exception as error:
                results.append((None, describe(error)[:_LONGEST_ERROR]))
                continue
            results.append((reply["result"], None))
            if done := reply["done"]:
                break
        answer = results[-1][0] if results and not done else None
        return {"opening": opening, "calls": results, "done": done} | self.end_episode(answer)

    def _start(self, kind: Any, columns: dict[str, Any]) -> str | None:
        self._columns = columns
        offered = {**columns, TASK_PARAMETER: columns}
        self._instance = _call_with(kind, offered)
        opening = _call_with(self._instance.reset, offered) if hasattr(self._instance, "reset") else None
        return None if opening is None else as_text(opening)

    def call_method(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        result = _call_tool(getattr(self._instance, name), arguments, self._columns)
        return {"result": result, "done": getattr(self._instance, "done", False) is True}

    def check_user(self, ref: str) -> None:
        if not inspect.isclass(kind := load_ref(ref)):
            raise TypeError(f"expected a class, got {type(kind).__name__}")
        if not callable(getattr(kind, "reply", None)):
            raise TypeError("a user needs a method `reply(self, message: str) -> str | None`")

    def hear(self, message: str) -> str | None:
        reply = _finish(self._instance.reply(message))
        if not isinstance(reply, str | None):
            raise TypeError(f"`reply` must return text or None, not {type(reply).__name__}")
        return reply

    def end_episode(self, answer: str | None) -> dict[str, Any]:
        instance, self._instance = self._instance, None
        try:
            offered = {**self._columns, TASK_PARAMETER: self._columns, "answer": answer}
            score = _as_score(_call_with(instance.score, offered)) if hasattr(instance, "score") else None
            public = {name: value for name, value in getattr(instance, "__dict__", {}).items() if name[0] != "_"}
            try:
                state = json.loads(as_text(public))
            except ValueError:
                state = None
            return {"score": score, "state": state}
        finally:
            if hasattr(instance, "close"):
                _finish(instance.close())
