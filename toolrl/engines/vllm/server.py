"""Samples from stock `vllm serve` instances, token ids in and out."""

import asyncio
import contextlib
import shutil
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import torch

from toolrl.distributed.fsdp import adapter_rank
from toolrl.distributed.process_group import ProcessGroup
from toolrl.engines.base import Busy, Completion, Engine, GenerationRequest
from toolrl.engines.vllm.allowed import generate_allowed
from toolrl.engines.vllm.weights import save_for_vllm, served_name, served_weights
from toolrl.errors import OutageError, WorkError, describe
from toolrl.modeling.source import ModelSource
from toolrl.recipe.schema import Servers
from toolrl.runtime.event_loop import EventLoopThread
from toolrl.runtime.files import PARTIAL
from toolrl.runtime.secrets import Secrets

_WHOLE, _ADAPTER = "toolrl-model-", "toolrl-adapter-"
_CONNECT_SECONDS = 10.0
_HEALTH_SECONDS = 3.0
_HOW_TO_START = "Start it with `toolrl serve RECIPE`, which sets the flags that training needs."


class ServerDown(Exception):
    """This server can't be used now, though another may."""


@dataclass(frozen=True)
class Weights:
    """One version of the policy, as servers get it."""

    name: str
    version: int
    folder: Path | None  # None if they go by NCCL.
    is_adapter: bool

    @property
    def label(self) -> str:
        return (_ADAPTER if self.is_adapter else _WHOLE) + self.name


class VllmClient:
    """One server's routes. The server is labelled with the weights that it holds, so a restart can't go unnoticed."""

    def __init__(self, url: str, api_key: str, timeout: float) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._client = httpx.AsyncClient(
            headers=self._headers,
            timeout=httpx.Timeout(timeout, connect=_CONNECT_SECONDS),
            limits=httpx.Limits(max_connections=None, keepalive_expiry=2),  # the server hangs up after 5 s
        )
        self._loading, self._model = asyncio.Lock(), ""
        self._nccl: Any = None
        self.nccl_error: str | None = None  # Of the last broadcast.
        self.holds: Weights | None = None
        self.problem = "it has not been tried"

    @property
    def is_loading(self) -> bool:
        return self._loading.locked()

    def _down(self, problem: str) -> ServerDown:
        self.holds, self.problem = None, problem
        return ServerDown(problem)

    async def _call(self, route: str, body: Any = None, method: str = "POST") -> httpx.Response:
        try:
            reply = await self._client.request(method, self.url + route, json=body)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise self._down(describe(error)) from None
        said = f"HTTP {reply.status_code} from {route}: {reply.text[:300]}" if reply.is_error else ""
        if (
            reply.is_server_error
            or reply.status_code == 429
            or (reply.status_code == 404 and route == "/v1/completions")
        ):
            raise self._down(said)
        if reply.is_error:
            remedy = "Set `generation.server.api_key`." if reply.status_code == 401 else _HOW_TO_START
            self._down(said)
            raise WorkError(f"{self.url} refuses: {said}\n{remedy}")
        return reply

    async def _label(self) -> str:
        reply = await self._call("/weight_info", method="GET")
        try:
            return str(reply.json()["weight_version"])
        except (ValueError, LookupError, TypeError):
            raise WorkError(f"What answers at {self.url} is not vLLM. {_HOW_TO_START}") from None

    async def answers(self) -> bool:
        """Asked briefly, so that a frozen server doesn't hold up every step."""
        try:
            await self._client.get(f"{self.url}/health", timeout=_HEALTH_SECONDS)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            self._down(describe(error))
            return False
        return True

    async def load(self, weights: Weights) -> None:
        """Afterwards `holds` says whether it worked."""
        if self.holds is None and not await self.answers():
            return
        async with self._loading:
            with contextlib.suppress(ServerDown):
                self.holds, label = None, await self._label()
                names = [each["id"] for each in (await self._call("/v1/models", method="GET")).json()["data"]]
                if label != weights.label:
                    await (
                        self._load_adapter(weights, label, names) if weights.is_adapter else self._load_model(weights)
                    )
                    await self._call("/update_weight_version", {"new_version": weights.label})
                self.holds, self._model = weights, weights.label if weights.is_adapter else names[0]

    async def _load_adapter(self, weights: Weights, label: str, names: list[str]) -> None:
        if label.startswith(_WHOLE):
            raise WorkError(f"{self.url} holds another run's weights, and an adapter needs the base's. Restart it.")
        for name in (name for name in names if name.startswith(_ADAPTER)):
            await self._call("/v1/unload_lora_adapter", {"lora_name": name})
        await self._call("/v1/load_lora_adapter", {"lora_name": weights.label, "lora_path": str(weights.folder)})

    async def _load_model(self, weights: Weights) -> None:
        if weights.folder is None:
            raise self._down("it gets the weights with the next update")
        await self._call("/pause?mode=wait")
        try:
            reload = {"method": "reload_weights", "kwargs": {"weights_path": str(weights.folder)}}
            await self._call("/collective_rpc", reload)
            if not (await self._call("/reset_prefix_cache")).json()["success"]:
                raise self._down("it kept its prefix cache, which was made with the old weights")
        except ServerDown as error:
            self.problem = f"{error}. Can it read {weights.folder}?"
            raise
        finally:
            await self._call("/resume")

    def broadcast(
        self, weights: Weights, shapes: list[Any], tensors: Iterator[tuple[str, torch.Tensor]], port: int
    ) -> None:
        """Through TRL's client. A server that fails gets a new NCCL group when it is next tried."""
        from trl.generation.vllm_client import VLLMClient

        headers, self.nccl_error = self._headers, None

        class Client(VLLMClient):
            def check_server(self, *arguments: Any) -> None:  # the first thing that it does with its session
                self.session.headers.update(headers)
                super().check_server(*arguments)

        try:
            if self._nccl is None:
                self._nccl = Client(self.url, group_port=port)
                self._nccl.init_communicator(torch.cuda.current_device())
            self._nccl.update_named_params(shapes, tensors)
            self._nccl.reset_prefix_cache()
            self._nccl._post(f"{self.url}/update_weight_version", json={"new_version": weights.label})
        except Exception as error:  # requests, TRL and NCCL each have their own
            self._nccl, self.nccl_error = None, describe(error)
            self._down(self.nccl_error)

    async def sample(self, request: GenerationRequest) -> Completion:
        weights = self.holds
        assert weights is not None
        body = {
            "model": self._model,
            "prompt": request.prompt_ids,
            "max_tokens": request.max_tokens,
            "temperature": request.temperature,
            "seed": request.seed,
            "stop_token_ids": sorted(request.stop_ids),
            "logit_bias": request.logit_bias,
            "allowed_token_ids": request.allowed,
            "logprobs": 0,
            "return_token_ids": True,
            **{"top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0},  # the model's own would apply
        }
        choice = (await self._call("/v1/completions", body)).json()["choices"][0]
        if choice["finish_reason"] not in ("stop", "length"):
            raise self._down(f"it ended a turn with `{choice['finish_reason']}`")
        if await self._label() != weights.label:
            raise self._down("its weights changed: it has restarted, or another run is using it")
        ids = choice["token_ids"]
        return Completion(ids, choice["logprobs"]["token_logprobs"], ids[-1] in request.stop_ids, weights.version)

    async def close(self) -> None:
        await self._client.aclose()


_EPISODES_A_SERVER = 256
_PROBE_SECONDS = 1.0
_ATTEMPTS_A_SERVER = 3


class ServerEngine(Engine):
    """A server gets turns only while it is known to hold the current weights."""

    def __init__(
        self,
        settings: Servers,
        source: ModelSource,
        folder: Path,
        dtype: torch.dtype,
        ranks: ProcessGroup,
        sharers: int,
    ) -> None:
        """`sharers` is how many processes share the servers."""
        fill = Secrets().fill
        self._clients = [VllmClient(fill(url), fill(settings.api_key or ""), settings.timeout) for url in settings.urls]
        self._settings, self._source, self._dtype, self._ranks = settings, source, dtype, ranks
        self._name = ranks.broadcast(lambda: uuid.uuid4().hex[:8])
        self._folder = Path(settings.folder or folder).absolute() / f"{PARTIAL}weights-{self._name}"
        self.max_batch = max(1, _EPISODES_A_SERVER * len(self._clients) // sharers)
        self._weights: Weights | None = None
        self._homes: dict[int, VllmClient] = {}
        self._busy, self._retried = Busy(), 0
        self._event_loop = EventLoopThread()
        self._event_loop.start(self._bring_back())

    @contextlib.contextmanager
    def episode(self, number: int) -> Iterator[None]:
        try:
            yield
        finally:
            self._homes.pop(number, None)

    async def generate(self, request: GenerationRequest) -> Completion:
        with self._busy.working(self):
            return await self._event_loop.run(generate_allowed(self._generate, request))

    async def _generate(self, request: GenerationRequest) -> Completion:
        for _ in range(_ATTEMPTS_A_SERVER * len(self._clients)):
            client = await self._home(request.episode)
            try:
                return await client.sample(request)
            except ServerDown:
                self._retried += 1
        raise WorkError(f"A turn has failed again and again, last on {client.url}: {client.problem}. See its log.")

    async def _home(self, episode: int) -> VllmClient:
        """An episode stays on one server, which has its context cached."""
        deadline = time.monotonic() + self._settings.patience
        while not (ready := [client for client in self._clients if client.holds is self._weights is not None]):
            if time.monotonic() > deadline:
                problems = "".join(f"\n  {client.url}: {client.problem}" for client in self._clients)
                raise OutageError(
                    f"No vLLM server has answered for {self._settings.patience:g} s:{problems}\n"
                    "Start one with `toolrl serve RECIPE`, and go on with --resume."
                )
            await asyncio.sleep(0.1)
        if self._homes.get(episode) not in ready:
            load = Counter(list(self._homes.values()))
            self._homes[episode] = min(ready, key=lambda client: load[client])
        return self._homes[episode]

    async def _bring_back(self) -> None:
        while True:
            await asyncio.sleep(_PROBE_SECONDS)
            lost = [client for client in self._clients if client.holds is not self._weights and not client.is_loading]
            if self._weights is not None:
                await asyncio.gather(*(client.load(self._weights) for client in lost), return_exceptions=True)

    def load_weights(self, model: Any, version: int) -> None:
        weights, self._weights = self._weights, None
        if weights is None or weights.version != version:
            is_adapter = adapter_rank(model) is not None
            by_nccl = self._settings.sync == "nccl" and not is_adapter
            folder = None if by_nccl else self._folder / str(version)
            if folder is not None:
                save_for_vllm(model, self._source, folder if self._ranks.is_main else None, self._dtype)
            old, weights = weights, Weights(f"{self._name}-{version}", version, folder, is_adapter)
            if old and old.folder and self._ranks.is_main:
                shutil.rmtree(old.folder, ignore_errors=True)
        if weights.folder is None:
            self._broadcast(model, weights)
        else:
            self._ranks.broadcast(lambda: self._load(weights))
        if not self._ranks.is_main:
            self._load(weights)  # which finds them there
        self._weights = weights

    def _load(self, weights: Weights) -> None:
        async def everywhere() -> None:
            await asyncio.gather(*(client.load(weights) for client in self._clients))

        self._event_loop.wait_for(everywhere())

    def _broadcast(self, model: Any, weights: Weights) -> None:
        """Repeated until a server has them. A server can fetch a folder later, but by NCCL they can go only now."""
        deadline = time.monotonic() + self._settings.patience
        kind = str(self._dtype).removeprefix("torch.")
        shapes = [
            (served_name(name, model, self._source), kind, [*each.shape]) for name, each in model.named_parameters()
        ]

        def settled() -> bool:
            self._load(weights)
            if any(client.holds for client in self._clients):
                return True
            for client in self._clients:  # one that is up has failed for a reason that waiting won't mend
                if client.nccl_error and self._event_loop.wait_for(client.answers()):
                    remedy = "Check that it has GPUs of its own, or set `generation.server.sync: folder`."
                    raise WorkError(f"The weights did not reach {client.url} by NCCL: {client.nccl_error}\n{remedy}")
            return time.monotonic() > deadline

        while True:
            for number, client in enumerate(self._clients):
                tensors = served_weights(model, self._source)
                if self._ranks.is_main:
                    client.broadcast(weights, shapes, tensors, self._settings.nccl_port + number)
                for _ in tensors:  # every process must gather every shard, even if the server has died
                    pass
            if self._ranks.broadcast(settled):
                return
            time.sleep(_PROBE_SECONDS)

    def metrics(self) -> dict[str, float]:
        retried, self._retried = self._retried, 0
        return {"servers_up": sum(client.holds is self._weights for client in self._clients), "turns_retried": retried}

    def close(self) -> None:
        async def hang_up() -> None:
            await asyncio.gather(*(client.close() for client in self._clients))

        self._weights = None
        self._event_loop.wait_for(hang_up())
        self._event_loop.close()
        if self._ranks.is_main:
            shutil.rmtree(self._folder, ignore_errors=True)
