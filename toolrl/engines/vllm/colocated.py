"""vLLM in this process, beside the trainer, driven one step at a time."""

import contextlib
import gc
import itertools
import os
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from toolrl.distributed.fsdp import adapter_rank
from toolrl.engines.base import Completion, GenerationRequest, default_max_batch
from toolrl.engines.batching import BatchingEngine
from toolrl.engines.vllm.allowed import generate_allowed
from toolrl.engines.vllm.flags import QUIET_VLLM, max_lora_rank, place_vllm, sampler_options
from toolrl.engines.vllm.weights import save_for_vllm, served_weights
from toolrl.errors import WorkError, describe
from toolrl.modeling.hardware import Hardware
from toolrl.modeling.shape import Shape
from toolrl.modeling.source import ModelSource

_ENVIRONMENT = QUIET_VLLM | {
    "VLLM_CONFIGURE_LOGGING": "0",  # so that its warnings reach the debug log
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",  # standard output may be promised to --json
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # its weights must be in reach of the trainer's
}


_WORKSPACE_BYTES = 8e9  # vLLM's own activations and CUDA graphs


@dataclass(frozen=True)
class StepSize:
    """What one step asks of the GPU."""

    sampled_tokens: int  # The most that its episodes can hold at once.
    micro_batch_tokens: int
    later_copies: float = 2.0
    """Of the trained weights, still to be allocated: Adam's two moments, and any reference model or DDP buckets."""


def _gpu_options(hardware: Hardware, shape: Shape, step: StepSize, trained: Any, may_sleep: bool) -> dict[str, Any]:
    """The trainer's weights are on the GPU by now, but their `later_copies` are still to come."""
    from vllm.device_allocator.cumem import CuMemAllocator

    gc.collect()
    torch.cuda.empty_cache()
    trained_bytes = sum(each.nbytes for each in trained.parameters() if each.requires_grad) if trained else 0
    free = hardware.free_memory - step.later_copies * trained_bytes
    # vLLM refuses sleep mode while an earlier engine of this process holds any of its pool.
    is_first = CuMemAllocator.instance is None or not CuMemAllocator.instance.get_current_usage()
    size = 2 if hardware.vllm_dtype(False) != "float32" else 4
    needed = size * shape.parameters + step.sampled_tokens * shape.cached_bytes(size) + _WORKSPACE_BYTES
    # The gradients, and every layer's activations, as if none were recomputed.
    activations = (
        step.micro_batch_tokens * 4 * (shape.layers * (8 * shape.width + 3 * shape.mlp_width) + shape.vocabulary)
    )
    backward = trained_bytes + activations if trained else 0
    can_sleep = trained is not None and may_sleep and is_first
    share, sleeps = place_vllm(free, hardware.memory, needed, backward, can_sleep)
    return {"gpu_memory_utilization": share, "enable_sleep_mode": sleeps}


class VllmEngine(BatchingEngine):
    """Colocated vLLM, which sleeps during the backward pass where both would not fit."""

    def __init__(
        self,
        source: ModelSource,
        settings: dict[str, Any],
        context: int,
        hardware: Hardware,
        trained: Any = None,
        step: StepSize | None = None,
    ) -> None:
        super().__init__()
        for name, value in _ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        import vllm

        rank = source.lora_rank if trained is None else adapter_rank(trained)
        options = sampler_options(source, context, hardware.vllm_dtype(rank is not None), hardware.is_cuda)
        # A multimodal model's processor won't start without its tokenizer.
        options |= {"skip_tokenizer_init": not source.is_multimodal, "use_tqdm_on_load": False}
        if hardware.is_cuda:
            step = step or StepSize(context * default_max_batch(True), context)
            options |= _gpu_options(
                hardware, Shape.of(source.config), step, trained, settings.get("enable_sleep_mode", True)
            )
        if rank is not None:
            options |= {"enable_lora": True, "max_lora_rank": max_lora_rank(rank)}
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:  # each process has its own, in the trainer's process group
            options["distributed_executor_backend"] = "external_launcher"
        options |= settings
        try:
            with contextlib.redirect_stdout(sys.stderr):
                self._llm = vllm.LLM(source.base, **options)
        except Exception as error:
            raise WorkError(
                f"vLLM did not start: {describe(error)}\nSee `generation.vllm`, or use the local engine."
            ) from error
        self.max_batch = default_max_batch(hardware.is_cuda)
        self._core, self._source = self._llm.llm_engine, source
        self._can_sleep, self._asleep = bool(options.get("enable_sleep_mode")), False
        self._uses_adapter, self._loaded = rank is not None, False
        self._adapter: Any = None
        self._scratch = Path(tempfile.mkdtemp(prefix="toolrl-"))
        self._numbers = itertools.count(1)
        self._requests: dict[str, GenerationRequest] = {}
        if trained is None and source.adapter:
            self._use_adapter(source.adapter)

    async def generate(self, request: GenerationRequest) -> Completion:
        return await generate_allowed(super().generate, request)

    def _admit(self, request: GenerationRequest) -> None:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        parameters = SamplingParams(
            temperature=request.temperature,
            seed=request.seed,
            max_tokens=request.max_tokens,
            stop_token_ids=sorted(request.stop_ids),
            logit_bias=request.logit_bias,
            allowed_token_ids=request.allowed,
            top_p=request.top_p,
            logprobs=0,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        name = str(next(self._numbers))
        self._requests[name] = request
        self._core.add_request(name, {"prompt_token_ids": request.prompt_ids}, parameters, lora_request=self._adapter)

    def _step(self) -> dict[int, Completion]:
        ended = {}
        try:
            outputs = self._core.step()
        except Exception as error:
            remedy = "If it ran out of memory, lower `generation.max_batch`. Go on with --resume."
            raise WorkError(f"vLLM has failed: {describe(error)[:300]}\n{remedy}") from error
        for output in outputs:
            if output.finished and (request := self._requests.pop(output.request_id, None)):
                ids, found = list(output.outputs[0].token_ids), output.outputs[0].logprobs
                logprobs = [choices[token].logprob for token, choices in zip(ids, found, strict=True)]
                ended[request.episode] = Completion(
                    ids, logprobs, ids[-1] in request.stop_ids, self.version, output.num_cached_tokens or 0
                )
        return ended

    def _forget(self, episode: int) -> None:
        for name in [name for name, request in self._requests.items() if request.episode == episode]:
            self._core.abort_request([name])
            del self._requests[name]

    def load_weights(self, model: Any, version: int) -> None:
        if self._asleep:
            torch.cuda.empty_cache()
            self._llm.wake_up()
            self._asleep = False
        if version != self.version or not self._loaded:
            if self._uses_adapter:  # the base weights are never touched, so no rounding builds up in them
                folder = self._scratch / str(next(self._numbers))
                save_for_vllm(model, self._source, folder)
                self._use_adapter(str(folder))
            else:
                weights = served_weights(model, self._source)
                self._llm.apply_model(lambda target: len(target.load_weights(weights) or ()))
            if not self._llm.reset_prefix_cache():
                raise WorkError("vLLM kept its prefix cache, which was made with the old weights.")
            self._loaded = True
        self._start_version(version)

    def _use_adapter(self, folder: str) -> None:
        from vllm.lora.request import LoRARequest

        if self._adapter is not None:
            self._core.remove_lora(self._adapter.lora_int_id)
            shutil.rmtree(self._adapter.lora_path)
        number = next(self._numbers)
        self._adapter = LoRARequest(f"policy-{number}", number, folder)

    def sleep(self) -> None:
        if self._can_sleep and not self._asleep:
            self._llm.sleep(level=1)  # keeps the weights in host memory, and drops the KV cache
            self._asleep = True

    def close(self) -> None:
        """Gives all of its memory back, as `sweep`, `rounds` and `eval --against` start another."""
        shutil.rmtree(self._scratch, ignore_errors=True)
        if self._asleep:  # or its pool would be unmapped twice
            torch.cuda.empty_cache()
            self._llm.wake_up()
        self._core.engine_core.shutdown()
        del self._llm, self._core
        gc.collect()
        torch.cuda.empty_cache()
