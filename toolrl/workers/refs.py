"""Finds the object that `file.py:name` or `package.module:name` stands for."""

import functools
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from toolrl.errors import suggest


@functools.cache
def _import_file(path: Path) -> ModuleType:
    sys.path.append(str(path.parent))  # so that it can import its neighbours
    name = f"toolrl_user_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load_ref(ref: str) -> Any:
    source, _, name = ref.rpartition(":")
    module = _import_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
    if not hasattr(module, name):
        known = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise AttributeError(f"{Path(source).name} has no `{name}`. {suggest(name, known)}")
    return getattr(module, name)
