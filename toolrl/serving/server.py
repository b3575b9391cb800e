"""Opens a model, its confidence, its fallback and its log, and serves them."""

import contextlib
import hmac
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import httpx
from starlette.types import ASGIApp

from toolrl.chat.format import ChatFormat
from toolrl.endpoint.app import listening, make_app
from toolrl.endpoint.exchange import Answered, ApiError
from toolrl.endpoint.fallback import Fallback
from toolrl.endpoint.local_only import LocalOnly
from toolrl.errors import InputError
from toolrl.evaluation.calibrate import calibration_of, stored_calibration
from toolrl.evaluation.confidence import DEFAULT_PRECISION, Gate
from toolrl.evaluation.subjects import choose_recipe, open_sampler
from toolrl.modeling.source import ModelSource
from toolrl.recipe.load import load_recipe, read_recipe
from toolrl.rollout.context import RolloutContext, open_context
from toolrl.rollout.runner import RolloutRunner
from toolrl.runs.names import Checkpoint, find_checkpoint
from toolrl.runs.observer import Observer
from toolrl.runs.trust import require_trust
from toolrl.runtime.event_loop import EventLoopThread
from toolrl.runtime.faults import Patience
from toolrl.runtime.http import is_loopback
from toolrl.serving.backend import CONVERSATIONS_KEPT, ModelBackend
from toolrl.serving.log import ExchangeLog, Tally
from toolrl.settings import is_url


@dataclass(frozen=True)
class FallbackSettings:
    """The server that answers what the model is not sure of."""

    url: str
    model: str | None = None
    key: str = field(default="", repr=False)
    precision: float = DEFAULT_PRECISION
    timeout: float = 60.0

    def __post_init__(self) -> None:
        with contextlib.suppress(httpx.InvalidURL):
            if is_url(self.url) and httpx.URL(self.url).host:
                return
        raise InputError("--fallback takes an http:// or https:// URL, such as http://localhost:8001/v1.")


def _open_context(found: Checkpoint, overrides: Sequence[str], trust: bool) -> RolloutContext:
    """Of the model's recipe, only how it samples is used. No tool, agent or task file is opened."""
    if found.recipe:
        recipe = load_recipe(found.recipe, overrides, check_files=False)
        own = load_recipe(found.recipe, check_files=False)
        if own.model.trust_remote_code or own.generation.vllm:
            require_trust(found.recipe, trust)
    else:
        recipe = read_recipe("{model: any, env: {tasks: {generator: seeds}}}", Path("recipe.yaml"), overrides)
    source = ModelSource.find(found.model, None, recipe.model.trust_remote_code)
    chat = ChatFormat(source.tokenizer, source.stop_ids, recipe.model.tool_format, recipe.model.template_options, None)
    return RolloutContext(recipe, source, chat, [], source.context(recipe.generation.max_context))


def _open_gate(found: Checkpoint, precision: float, overrides: Sequence[str], trust: bool, observer: Observer) -> Gate:
    """The first time, this plays the tasks that the run set aside."""
    if (calibration := stored_calibration(found.model)) is None:
        if found.recipe is None:
            raise InputError(f"{found.model} has no calibrated confidence, and no recipe to get one from. Serve a run.")
        recipe = choose_recipe(found.recipe, None, overrides, trust)
        patience = Patience(recipe.train.patience, observer.warn)
        with open_context(recipe, found.model, guides=False, patience=patience) as opened:
            if writing := [name for env in opened.envs for name in env.writing_tools()]:
                raise InputError(
                    f"Calibrating the model's confidence plays episodes, and these may have side effects: "
                    f"{', '.join(writing)}. To go ahead, first run: toolrl eval {found.model} --precision {precision}"
                )
            with open_sampler(context := opened.as_trained(), observer, inspects=True) as sampler:
                calibration = calibration_of(found.model, RolloutRunner(sampler, context.envs), sampler, observer)
    gate = calibration.gate(precision)
    (observer.warn if gate.promised is None else lambda text: observer.note("Confidence", text))(str(gate))
    return gate


@contextlib.contextmanager
def serve_model(
    checkpoint: str | Path,
    host: str = "127.0.0.1",
    port: int = 0,
    key: str = "",
    overrides: Sequence[str] = (),
    trust: bool = False,
    observer: Observer | None = None,
    fallback: FallbackSettings | None = None,
    log: Path | None = None,
) -> Iterator[str]:
    """Serves on threads of its own, and gives the base URL."""
    if not key and not is_loopback(host):
        raise InputError(
            f"Anyone who can reach {host} could use the model. Give it a key, with --api-key-env VARIABLE."
        )
    observer = observer or Observer()
    found = find_checkpoint(checkpoint, observer)
    context = _open_context(found, overrides, trust)
    with contextlib.ExitStack() as stack:
        listeners: list[ExchangeLog | Tally] = []
        if log:
            listeners.append(stack.enter_context(contextlib.closing(ExchangeLog(log, observer))))
        gate = _open_gate(found, fallback.precision, overrides, trust, observer) if fallback else None
        engine = stack.enter_context(open_sampler(context, observer, inspects=gate is not None)).engine
        engine.keep_prompts(CONVERSATIONS_KEPT)
        # A forward pass holds up its loop, so connections are served on another.
        backend = ModelBackend(context, engine, stack.enter_context(contextlib.closing(EventLoopThread())), gate)
        http = stack.enter_context(contextlib.closing(EventLoopThread()))
        opened = contextlib.AsyncExitStack()
        other = None
        if fallback:
            other = Fallback(fallback.url, fallback.model, fallback.key, fallback.timeout)
            opened.push_async_callback(other.close)
            listeners.append(tally := Tally(observer))
            stack.callback(tally.tell)

        def backend_for(sent: str) -> ModelBackend:
            if key and not hmac.compare_digest(sent.encode(errors="replace"), key.encode(errors="replace")):
                raise ApiError("That is not this server's key.", code="invalid_api_key", status=401)
            return backend

        def on_answer(answered: Answered) -> None:
            for listener in listeners:
                listener.add(answered)

        app: ASGIApp = make_app(backend_for, Path(checkpoint).name or "toolrl", on_answer, other)
        stack.callback(lambda: http.wait_for(opened.aclose()))
        stack.callback(lambda: http.wait_for(backend.shut_down()))
        yield http.wait_for(opened.enter_async_context(listening(app if key else LocalOnly(app), host, port)))
