"""Finds the object that `file.py:name` or `package.module:name` stands for."""

import functools
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from toolrl.errors import suggest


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
    if not hasattr(module, name):
        known = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise AttributeError(f"{Path(source).name} has no `{name}`. {suggest(name, known)}")
    return getattr(module, name)
