"""Ollama reads `tokenizer.json` as byte-level BPE, so a SentencePiece model needs its `tokenizer.model` too."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

from toolrl.errors import InputError
from toolrl.modeling.source import ModelSource
from toolrl.recipe.load import RECIPE_FILE, load_recipe
from toolrl.recipe.schema import ModelSpec

_FILE = "tokenizer.model"
_MOST_ANCESTORS = 16


def _ancestors(source: ModelSource, trained_from: ModelSpec | None) -> Iterator[tuple[str, str | None]]:
    """transformers leaves the file out of a checkpoint, so it is with the model that the runs started from."""
    yield source.base, source.revision
    for _ in range(_MOST_ANCESTORS):
        if trained_from is None:
            return
        yield trained_from.name, trained_from.revision
        recipe = Path(trained_from.name, RECIPE_FILE)
        trained_from = load_recipe(recipe, check_files=False).model if recipe.is_file() else None


def _find(name: str, revision: str | None) -> Path | None:
    from huggingface_hub import hf_hub_download

    if Path(name).is_absolute() or Path(name).is_dir():
        return path if (path := Path(name, _FILE)).is_file() else None
    with contextlib.suppress(OSError):
        return Path(hf_hub_download(name, _FILE, revision=revision))
    return None


def add_sentencepiece(source: ModelSource, trained_from: ModelSpec | None, folder: Path) -> None:
    tokenizer = source.tokenizer
    if tokenizer.is_fast and '"ByteLevel"' in json.dumps(json.loads(tokenizer.backend_tokenizer.to_str())["decoder"]):
        return
    if (found := next(filter(None, (_find(*each) for each in _ancestors(source, trained_from))), None)) is None:
        raise InputError(
            f"Ollama would split this model's text wrongly without its `{_FILE}`, and none was found. "
            f"Copy the base model's into {source.base}, or leave out --format and serve it with vLLM."
        )
    shutil.copyfile(found, folder / _FILE)
    (folder / "added_tokens.json").write_text(json.dumps(tokenizer.get_added_vocab()), encoding="utf-8")
