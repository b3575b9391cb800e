"""Runs a GGUF file in the real `llama-server`: to check its prompts, and to measure it beside its checkpoint."""

import contextlib
import os
import secrets
import shlex
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import httpx

from toolrl.chat.format import ChatFormat
from toolrl.chat.templates import SAMPLE_EXCHANGE, SAMPLE_QUESTION, SAMPLE_TOOLS
from toolrl.episode import ToolSchema
from toolrl.errors import InputError, WorkError
from toolrl.evaluation.compare import compare_results
from toolrl.evaluation.evaluate import Evaluation, evaluate_with
from toolrl.evaluation.metrics import Estimate
from toolrl.evaluation.subjects import open_sampler, provenance_of
from toolrl.modeling.source import weight_files
from toolrl.recipe.schema import Recipe
from toolrl.rollout.context import open_context
from toolrl.rollout.policies import RolloutRequest
from toolrl.rollout.runner import RolloutRunner
from toolrl.rollout.served import ServedSampler, for_the_wire
from toolrl.runs.names import Checkpoint
from toolrl.runs.observer import Observer
from toolrl.runtime.faults import Patience
from toolrl.runtime.openai_client import Endpoint
from toolrl.runtime.reaper import reaping

SERVER = "llama-server"
_KEY_VARIABLE = "TOOLRL_LLAMA_KEY"
_START_SECONDS, _SLOTS, _TIMED = 600, 4, 8


def server_words(file: Path, name: str, context: int) -> list[str]:
    """llama.cpp's own defaults would sample, at 0.8."""
    return [
        SERVER,
        "--model",
        str(file),
        "--alias",
        name,
        "--host",
        "127.0.0.1",
        "--ctx-size",
        str(context),
        "--jinja",
        "--temp",
        "0",
    ]


def server_command(file: Path, name: str, context: int) -> str:
    return shlex.join(server_words(file, name, context))


@contextlib.contextmanager
def llama_server(file: Path, context: int) -> Iterator[httpx.Client]:
    import torch

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    key = os.environ.setdefault(_KEY_VARIABLE, secrets.token_hex())
    words = [*server_words(file, "model", context * _SLOTS), "--port", str(port), "--parallel", str(_SLOTS)]
    words += ["--threads", str(torch.get_num_threads()), "--cache-ram", "0"]  # as many as the checkpoint gets
    with contextlib.ExitStack() as stack:
        log, variables = stack.enter_context(tempfile.TemporaryFile()), stack.enter_context(reaping())
        process = subprocess.Popen(words, stdout=log, stderr=log, env=os.environ | variables | {"LLAMA_API_KEY": key})
        stack.callback(process.wait)
        stack.callback(process.kill)
        headers, deadline = {"Authorization": f"Bearer {key}"}, time.monotonic() + _START_SECONDS
        client = stack.enter_context(
            httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, trust_env=False)
        )
        while process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(httpx.TransportError):
                if client.get("/health").is_success:
                    break
            time.sleep(0.1)
        else:
            log.seek(0)
            raise WorkError(f"{SERVER} can't load the file:\n{log.read()[-600:].decode(errors='replace')}")
        yield client


def require_training_prompts(server: httpx.Client, chat: ChatFormat, tools: list[ToolSchema], system: str) -> None:
    """llama.cpp has a Jinja and a tokenizer of its own, and either could differ."""
    opening = [{"role": "system", "content": system}] * bool(system)
    for messages, shown in (
        (opening + SAMPLE_QUESTION, tools or SAMPLE_TOOLS),
        (opening + SAMPLE_EXCHANGE, SAMPLE_TOOLS),
    ):
        reply = server.post("/apply-template", json={"messages": for_the_wire(messages), "tools": shown}, timeout=60)
        if not reply.is_success:
            raise InputError(f"llama.cpp can't use this model's template with its tools: {reply.text[:300]}")
        body = {"content": reply.json()["prompt"], "add_special": True, "parse_special": True}
        theirs, ours = (
            server.post("/tokenize", json=body, timeout=60).json()["tokens"],
            chat.encode(chat.render(messages, shown)),
        )
        if theirs != ours:
            at = max(
                0,
                next((n for n, pair in enumerate(zip(theirs, ours, strict=False)) if len({*pair}) > 1), len(ours)) - 3,
            )
            raise InputError(
                f"llama.cpp would not give the model its training prompt: it has {chat.decode(theirs[at : at + 12])!r} "
                f"for {chat.decode(ours[at : at + 12])!r}. Leave out --format, and serve it with vLLM."
            )


@dataclass(frozen=True)
class Measured:
    """One form of a model, on the held-out tasks."""

    accuracy: Estimate
    bytes: int
    seconds: float
    """The median of an episode that runs alone."""


@dataclass(frozen=True)
class Parity:
    """A file beside its checkpoint."""

    tasks: int
    checkpoint: Measured
    file: Measured
    difference: Estimate
    model_made: str | None  # Says so if a model wrote the tasks.

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def _latency(runner: RolloutRunner) -> float:
    """The first only warms up."""
    env, seconds = runner.envs[0], []
    for task in env.eval_tasks[: _TIMED + 1]:
        started = time.perf_counter()
        runner.run([RolloutRequest(env, task, rewards=False)])
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds[1:] or seconds)


def measure_parity(server: httpx.Client, file: Path, found: Checkpoint, recipe: Recipe, observer: Observer) -> Parity:
    """The checkpoint is not evaluated again if its run did so with the same weights, tasks and settings."""
    patience = Patience(recipe.train.patience, observer.warn)
    with open_context(recipe, found.model, guides=False, patience=patience) as context:
        if writing := [name for env in context.envs for name in env.unrepeatable_tools()]:
            raise InputError(
                f"That would run tools with side effects: {', '.join(writing)}. Serve it, and use `toolrl eval URL`."
            )
        about, url = provenance_of(context), f"{str(server.base_url).rstrip('/')}/v1"
        endpoint = Endpoint(url=url, api_key=f"${{{_KEY_VARIABLE}}}", timeout=900.0, retries=0, concurrency=_SLOTS)
        served = RolloutRunner(ServedSampler(recipe, context.envs[0], endpoint), context.envs)
        of_file, file_seconds = evaluate_with(served, observer, {}, "Evaluating the file"), _latency(served)
        saved = [line for line in (found.run.metrics("eval") if found.run else ()) if line.get("provenance") == about]
        with open_sampler(context, Observer()) as sampler:
            runner = RolloutRunner(sampler, context.envs)
            own = (
                Evaluation.from_json(saved[-1])
                if saved
                else evaluate_with(runner, observer, about, "Evaluating the checkpoint")
            )
            seconds = _latency(runner)
        source = context.source
        files = {*weight_files(source.base, source.revision), *(weight_files(source.adapter) if source.adapter else ())}
    of_file = replace(of_file, provenance=about)
    return Parity(
        own.tasks,
        Measured(own.metrics["accuracy"], sum(each.stat().st_size for each in files), seconds),
        Measured(of_file.metrics["accuracy"], file.stat().st_size, file_seconds),
        compare_results(of_file, own).difference,
        own.model_made,
    )
