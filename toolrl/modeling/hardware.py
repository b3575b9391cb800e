"""Where a model runs, and in which number format."""

import ctypes
import functools
import mmap
import os
import platform
import shutil
import time
from dataclasses import dataclass

import psutil
import torch

from toolrl.errors import InputError

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@dataclass(frozen=True)
class Hardware:
    """A device, and the dtype that passes compute in."""

    device: torch.device
    dtype: torch.dtype

    @classmethod
    def detect(cls, dtype: str = "auto", device: str = "auto", several: bool = False) -> "Hardware":
        """MPS compiles a graph for each shape, and shapes change with every pass, so it is never the default."""
        kind = device if device != "auto" else "cuda" if torch.cuda.is_available() else "cpu"
        if kind == "cuda" and not torch.cuda.is_available():
            raise InputError(f"`model.device` is cuda, but {why_no_cuda()}.")
        if kind == "mps" and (several or not torch.backends.mps.is_available()):
            why = "several processes can't share it" if several else "this machine or this torch has none"
            raise InputError(f"`model.device` is mps, but {why}.")
        if kind == "cuda":  # cuDNN plans each shape of attention anew, and a tree's are nearly all different
            torch.backends.cuda.enable_cudnn_sdp(False)
        if dtype == "auto":
            dtype = "bfloat16" if _has_fast_bfloat16(kind) else "float32"
        return cls(torch.device(kind), getattr(torch, dtype))

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def memory(self) -> int:
        return torch.cuda.mem_get_info()[1] if self.is_cuda else min(psutil.virtual_memory().total, _container_limit())

    @property
    def free_memory(self) -> int:
        """A desktop, or another job, may hold some of a GPU."""
        if not self.is_cuda:
            return self.memory
        return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()

    @property
    def forward_record_bytes(self) -> int:
        """The room for the sampler's forward pass. Only on a CPU do the products cost far more than a copy."""
        return min(self.memory // 16, 2**30) if self.device.type == "cpu" else 0

    def vllm_dtype(self, lora: bool) -> str:
        """vLLM's LoRA kernels need 16 bits, and on a card without bfloat16 its float32 is very slow."""
        if self.dtype == torch.float32 and self.is_cuda and not _has_fast_bfloat16("cuda"):
            return "float16"
        return "bfloat16" if lora else self.dtype_name

    def peak_flops(self) -> float:
        """Of the fastest of several large matrix products."""
        size = 8192 if self.is_cuda else 1024
        matrix, times = torch.randn(size, size, dtype=self.dtype, device=self.device), []
        for _ in range(12):
            started = time.perf_counter()
            float((matrix @ matrix)[0, 0])
            times.append(time.perf_counter() - started)
        return 2 * size**3 / min(times)

    def usable_flops(self) -> float:
        """AMX multiplies ten times as fast as float32 does, but the rest of a pass gains nothing by it."""
        if self.is_cuda or self.dtype == torch.float32:
            return self.peak_flops()
        return min(self.peak_flops(), 2.5 * Hardware(self.device, torch.float32).peak_flops())

    def __str__(self) -> str:
        return f"{self.device.type} in {self.dtype_name}"


def gpu_count() -> int:
    return torch.cuda.device_count()


def why_no_cuda() -> str:
    if not shutil.which("nvidia-smi"):
        return "there is no NVIDIA GPU"
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built without CUDA. Install a build with it"
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides every GPU"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        cause = str(error).split(". ")[0]
        return (
            f"torch's CUDA {torch.version.cuda} can't start ({cause}). Update the driver, or take an older CUDA build"
        )
    return "torch finds no GPU"


def describe_devices() -> list[str]:
    cpu = f"CPU, {torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [
        f"{cpu}, {Hardware(torch.device('cpu'), torch.float32).memory / 1e9:.0f} GB",
        *(f"{gpu.name}, {gpu.total_memory / 1e9:.0f} GB" for gpu in gpus),
        *["Apple GPU (MPS)"] * torch.backends.mps.is_available(),
    ]


def _has_fast_bfloat16(kind: str) -> bool:
    """Without instructions for it, bfloat16 is emulated and slower than float32."""
    if kind == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    has = torch.cpu.get_capabilities().get
    # Without AMX, Intel's bfloat16 products have half the speed of its float32 ones. Only AMD's CPUs have SSE4a.
    return kind == "cpu" and bool(has("amx_bf16") or (has("avx512_bf16") and has("sse4a")))


def _container_limit() -> int:
    try:
        with open("/sys/fs/cgroup/memory.max") as limit:
            return int(limit.read())
    except (OSError, ValueError):
        return 2**63


def computing_in(dtype: torch.dtype, device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16, cache_enabled=False)


@functools.cache
def tune_memory() -> None:
    """Have glibc reuse large blocks, on huge pages. By default each big tensor is mapped afresh, page by page."""
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "128")  # shapes seldom come back, and 1,024 kernels take half a gigabyte
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    libc.malloc.restype = ctypes.c_void_p
    # The heap grows now, untouched and so at no cost, because only memory that exists can be advised.
    size = min(psutil.virtual_memory().total // 2, 2**34)
    if start := libc.malloc(ctypes.c_size_t(size)):
        libc.madvise(ctypes.c_void_p(start - start % mmap.PAGESIZE), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))
