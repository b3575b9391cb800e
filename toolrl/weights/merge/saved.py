"""Models on the disk, read and written a block at a time, and whether they can be merged.

A mapped file would count as memory. An adapter stands for its base with its update added.
"""

import functools
import json
import math
import os
import re
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from toolrl.errors import InputError
from toolrl.evaluation.hashes import files_digest
from toolrl.modeling.source import ADAPTER_CONFIG, Adapter, load_failure, model_folder
from toolrl.recipe.load import RECIPE_FILE, load_recipe
from toolrl.runtime.files import read_json

BLOCK = 2**22
_SHARD_BYTES = 5 * 10**9
_LENGTH = struct.Struct("<Q")
_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "BOOL": torch.bool}
_DTYPES |= {"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


@dataclass(frozen=True)
class Layout:
    """A tensor's shape and dtype."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize

    def blocks(self) -> Iterator[range]:
        """Runs of values. Those of a matrix are whole rows."""
        width = max(1, self.shape[1]) if len(self.shape) == 2 else 1
        step = max(1, BLOCK // width) * width
        return (range(start, min(start + step, self.size)) for start in range(0, self.size, step))


@dataclass(frozen=True)
class Stored(Layout):
    """A tensor's place in a file."""

    path: Path
    offset: int

    def read(self, block: range) -> torch.Tensor:
        values = torch.empty(len(block), dtype=self.dtype)
        with self.path.open("rb") as file:
            file.seek(self.offset + block.start * self.dtype.itemsize)
            file.readinto(values.view(torch.uint8).numpy().data)
        return values

    def full_tensor(self) -> torch.Tensor:
        return self.read(range(self.size)).view(self.shape)


def stored_tensors(files: Iterable[Path]) -> dict[str, Stored]:
    found = {}
    for path in files:
        try:
            with safe_open(path, "numpy"), path.open("rb") as file:  # the library checks the header against the file
                (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
                header = json.loads(file.read(length))
        except (OSError, SafetensorError) as error:
            raise InputError(f"{path} is missing or damaged: {error}") from None
        header.pop("__metadata__", None)
        for name, entry in header.items():
            if entry["dtype"] not in _DTYPES:
                raise InputError(f"{path} holds {entry['dtype']} values. Merge the models before they are quantised.")
            start = _LENGTH.size + length + entry["data_offsets"][0]
            found[name] = Stored(tuple(entry["shape"]), _DTYPES[entry["dtype"]], path, start)
    return found


def _write_file(path: Path, layouts: dict[str, Layout], values: Callable[[str], Iterable[torch.Tensor]]) -> None:
    names = sorted(layouts, key=lambda name: -layouts[name].dtype.itemsize)  # which keeps each one aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        layout, start, end = layouts[name], end, end + layouts[name].bytes
        header[name] = {"dtype": _CODES[layout.dtype], "shape": layout.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(_LENGTH.pack(len(text)) + text)
        for name in names:
            for block in values(name):
                file.write(block.to(layouts[name].dtype).view(torch.uint8).numpy().data)


def write_tensors(folder: Path, layouts: dict[str, Layout], values: Callable[[str], Iterable[torch.Tensor]]) -> None:
    """As transformers would save them. `values` gives a tensor's blocks."""
    shards: list[dict[str, Layout]] = []
    room = 0
    for name, layout in layouts.items():
        if not shards or layout.bytes > room:
            shards.append({})
            room = _SHARD_BYTES
        shards[-1][name], room = layout, room - layout.bytes
    if len(shards) == 1:
        _write_file(folder / "model.safetensors", layouts, values)
        return
    homes: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        _write_file(path := folder / f"model-{number:05}-of-{len(shards):05}.safetensors", shard, values)
        homes |= dict.fromkeys(shard, path.name)
    index = {"metadata": {"total_size": sum(each.bytes for each in layouts.values())}, "weight_map": homes}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")


TIED_HEAD = "lm_head.weight"
SMALL_FILES = (
    *("config.json", "generation_config.json", "*.py"),
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model", "*.jinja"),
)
_INNER = "model.language_model."  # in a base that also reads images
_FIRST_FACTOR = re.compile(r"(.+)\.lora_(A\.weight|embedding_A)")


def _local_folder(name: str, revision: str | None) -> Path:
    if os.path.isdir(name):
        return Path(name)
    if os.path.isabs(name):
        raise InputError(f"The model folder {name} does not exist.")
    from huggingface_hub import snapshot_download

    try:
        folder = model_folder(name, revision)
        if any(folder.glob("model.safetensors")) and any(folder.glob("tokenizer*")):  # a mirror may list no files
            return folder
        wanted = [*SMALL_FILES, ADAPTER_CONFIG, "model*.safetensors*", "adapter_model.safetensors"]
        return Path(snapshot_download(name, revision=revision, allow_patterns=wanted))
    except Exception as error:  # the hub and the network each have their own
        raise load_failure(name, error) from error


def _tensors_in(folder: Path, stem: str) -> dict[str, Stored]:
    homes = read_json(folder / f"{stem}.safetensors.index.json").get("weight_map")
    names = sorted({Path(str(name)).name for name in homes.values()}) if isinstance(homes, dict) else []
    single = [path for path in [folder / f"{stem}.safetensors"] if path.exists()]
    if found := stored_tensors(single or [folder / name for name in names] or sorted(folder.glob("*.safetensors"))):
        return found
    pickled = " Its .bin files are pickles, which are not opened." if any(folder.glob("*model*.bin")) else ""
    raise InputError(f"{folder} holds no weights as safetensors.{pickled}")


@dataclass(frozen=True)
class _Product:
    """A LoRA update, multiplied out (B·A) a block at a time."""

    first: Stored
    second: Stored
    scale: float
    transposed: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.second.shape[0], self.first.shape[-1])[:: -1 if self.transposed else 1]

    def read(self, block: range) -> torch.Tensor:
        right, left = self.first.full_tensor().float(), self.second.full_tensor().float()
        left, right = (right.T, left.T) if self.transposed else (left, right)
        width = right.shape[1]
        return (left[block.start // width : block.stop // width] @ right).mul_(self.scale).flatten()


class SavedModel:
    """A model's tensors by name, whatever files they are in."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self.revision = name, revision
        self.folder = self.base_folder = _local_folder(name, revision)
        if adapter := Adapter.read(self.folder):
            self.base_folder = _local_folder(adapter.base, adapter.revision)
        self.config = read_json(self.base_folder / "config.json")
        if "quantization_config" in self.config:
            raise InputError(f"{name} is quantised. Merge the models before they are quantised.")
        self._stored = _tensors_in(self.base_folder, "model")
        self._products: dict[str, _Product] = {}
        if adapter:
            self._add_adapter(adapter.settings, _tensors_in(self.folder, "adapter_model"))

    @property
    def reads_images(self) -> bool:
        return isinstance(self.config.get("text_config"), dict)

    @property
    def files(self) -> list[Path]:
        factors = [product.first for product in self._products.values()]
        return sorted({each.path for each in (*self._stored.values(), *factors)})

    @property
    def layouts(self) -> dict[str, Layout]:
        """An adapter's small changes would be rounded away in the base's 16 bits."""
        return {
            name: Layout(each.shape, torch.float32 if self._products and each.dtype.is_floating_point else each.dtype)
            for name, each in self._stored.items()
        }

    def read(self, name: str, block: range) -> torch.Tensor:
        values = self._stored[name].read(block)
        return values.float() + self._products[name].read(block) if name in self._products else values

    def _add_adapter(self, settings: dict[str, Any], tensors: dict[str, Stored]) -> None:
        from peft.utils.other import get_pattern_key

        if settings.get("peft_type") != "LORA" or settings.get("use_dora"):
            raise InputError(f"{self.name} is not a plain LoRA adapter. Fold it into its base with PEFT first.")
        left = {key.removeprefix("base_model.model.").replace(".base_layer", ""): each for key, each in tensors.items()}
        if any(name.startswith(_INNER) for name in self._stored) and not any(name.startswith(_INNER) for name in left):
            left = {re.sub(r"^model\.", _INNER, name): each for name, each in left.items()}
        for found in [found for found in map(_FIRST_FACTOR.fullmatch, left) if found]:
            module, first = found[1], left.pop(found[0])
            second = left.pop(f"{module}.lora_{found[2].replace('A', 'B')}", first)
            alphas, rank, of_embedding = settings.get("alpha_pattern") or {}, first.shape[0], "embed" in found[2]
            alpha = alphas.get(get_pattern_key(alphas, module), settings.get("lora_alpha", 8))
            if not isinstance(alpha, int | float):
                raise InputError(f"{self.folder / ADAPTER_CONFIG}: the alpha of `{module}` is {alpha!r}, not a number.")
            scale = alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)
            product = _Product(first, second, scale, of_embedding or bool(settings.get("fan_in_fan_out")))
            self._require_fit(f"{module}.weight", product.shape if second is not first else ())
            self._products[f"{module}.weight"] = product
        for name, whole in left.items():  # modules that were trained in full
            self._require_fit(name, whole.shape)
        self._stored |= left

    def _require_fit(self, name: str, shape: tuple[int, ...]) -> None:
        if self.config.get("tie_word_embeddings") and (name == TIED_HEAD or "embed_tokens" in name):
            raise InputError(f"{self.name} changes `{name}`, and its base ties that to another tensor.")
        if name not in self._stored or self._stored[name].shape != shape:
            raise InputError(f"{self.name} changes `{name}` {list(shape)}, and its base has no tensor of that shape.")


Named = tuple[str, str | None]
"""A folder or hub id, and its revision."""
_ARCHITECTURE = ("model_type", "num_attention_heads", "num_key_value_heads", "hidden_act")


def lineage(model: SavedModel) -> list[Named]:
    """A model, what it was trained from, and so on, as far as their folders tell."""
    line: list[Named] = []
    name, revision = model.name, model.revision
    while (name, revision) not in line:
        folder = Path(name) if line else model.folder
        line.append((name, revision))
        if (recipe := folder / RECIPE_FILE).is_file():
            spec = load_recipe(recipe, check_files=False).model
            name, revision = spec.name, spec.revision
        elif adapter := Adapter.read(folder):
            name, revision = adapter.base, adapter.revision
    return line


def shared_base(models: list[SavedModel], given: Named | None) -> Named | None:
    """The nearest model that all come from. A plain folder doesn't say where it came from, and is taken on trust."""

    @functools.cache
    def content(named: Named) -> object:
        try:
            return files_digest(SavedModel(*named).files)
        except InputError:
            return named

    lines = [line for model in models if (line := lineage(model))[1:]]
    if not lines:
        return given
    candidates = [given] if given else [*lines[0][len(lines) == 1 :]]
    for same in (lambda named: named, content):  # by name first, which needs no reading
        for candidate in candidates:
            if all(same(candidate) in map(same, line) for line in lines):
                return candidate
    told = "".join(f"\n  {line[0][0]} comes from {'@'.join(filter(None, line[1]))}" for line in lines)
    raise InputError(f"The models {f'do not all have {given[0]} as their' if given else 'have no common'} base:{told}")


def shared_layouts(models: list[SavedModel]) -> dict[str, Layout]:
    first, everyone = models[0], [model.layouts for model in models]
    if first.config.get("tie_word_embeddings") and not all(TIED_HEAD in each for each in everyone):
        everyone = [{name: layout for name, layout in each.items() if name != TIED_HEAD} for each in everyone]
    for other, theirs in zip(models, everyone, strict=True):
        # Training keeps only the language model of a base that also reads images.
        is_wider = other.reads_images and not first.reads_images
        config = other.config["text_config"] if is_wider else other.config
        for key in _ARCHITECTURE:
            if (a := first.config.get(key)) and (b := config.get(key)) and a != b:
                raise InputError(f"The architectures differ: `{key}` is {a} in {first.name}, and {b} in {other.name}.")
        for name in everyone[0] | ({} if is_wider else theirs):
            a, b = (list(each[name].shape) if name in each else "missing" for each in (everyone[0], theirs))
            if a != b:
                raise InputError(f"The shapes differ: `{name}` is {a} in {first.name}, and {b} in {other.name}.")
    return {
        name: Layout(layout.shape, functools.reduce(torch.promote_types, (each[name].dtype for each in everyone)))
        for name, layout in everyone[0].items()
    }


def _tokenizer(model: SavedModel) -> Any:
    from transformers import AutoTokenizer

    folder = next((each for each in (model.folder, model.base_folder) if any(each.glob("tokenizer*"))), None)
    try:
        return folder and AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # each file format has its own
        raise load_failure(str(folder), error) from error


def require_one_tokenizer(models: list[SavedModel], base: SavedModel | None) -> None:
    """The base may have another template, as training adds a tool format to one that lacks it."""
    found = [(model, tokenizer) for model in filter(None, [*models, base]) if (tokenizer := _tokenizer(model))]
    trained = [(model, tokenizer) for model, tokenizer in found if base is None or model.folder != base.folder]
    for other, theirs in found[1:]:
        if differing := found[0][1].get_vocab().items() ^ theirs.get_vocab().items():
            token = min(differing, key=lambda pair: pair[1])[0]
            raise InputError(f"The tokenizers of {found[0][0].name} and {other.name} differ, first in {token!r}.")
    for other, theirs in trained[1:]:
        if theirs.chat_template != trained[0][1].chat_template:
            raise InputError(
                f"The chat templates of {trained[0][0].name} and {other.name} differ, so they write calls "
                "differently. Train both with one `model.tool_format`."
            )
