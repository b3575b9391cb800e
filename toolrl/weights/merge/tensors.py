"""Safetensors files, read and written a block at a time. A mapped file would count as memory once it was read."""

import json
import math
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from toolrl.errors import InputError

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
