"""One vLLM server's routes. It is labelled with the weights that it holds, so a restart can't go unnoticed."""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import torch

from toolrl.engines.base import Request, Sample
from toolrl.errors import WorkError, describe

_WHOLE, _ADAPTER = "toolrl-model-", "toolrl-adapter-"
_CONNECT_SECONDS = 10.0
_PROBE_SECONDS = 3.0
_HOW_TO_START = "Start it with `toolrl serve RECIPE`, which sets the flags that training needs."


class ServerDown(Exception):
    pass


@dataclass(frozen=True)
class Weights:
    name: str
    version: int
    folder: Path | None
    """None if they go by NCCL."""
    is_adapter: bool

    @property
    def label(self) -> str:
        return (_ADAPTER if self.is_adapter else _WHOLE) + self.name


class Link:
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

    async def _answers(self) -> bool:
        """Asked briefly, so that a frozen server doesn't hold up every step."""
        try:
            await self._client.get(f"{self.url}/health", timeout=_PROBE_SECONDS)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            self._down(describe(error))
            return False
        return True

    async def load(self, weights: Weights) -> None:
        """Afterwards `holds` says whether it worked."""
        if self.holds is None and not await self._answers():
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

        headers = self._headers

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
            self._nccl = None
            self._down(describe(error))

    async def sample(self, request: Request) -> Sample:
        weights = self.holds
        assert weights is not None
        body = {
            "model": self._model,
            "prompt": request.prompt_ids,
            "max_tokens": request.max_tokens,
            "temperature": request.temperature,
            "seed": request.seed,
            "stop_token_ids": sorted(request.stop_ids),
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
        return Sample(ids, choice["logprobs"]["token_logprobs"], ids[-1] in request.stop_ids, weights.version)

    async def close(self) -> None:
        await self._client.aclose()
