"""The server engine. Tests marked `vllm` start real servers with `toolrl serve`."""

import contextlib
import itertools
import sys
from types import SimpleNamespace

import httpx
import psutil
import pytest
import torch

import toolrl
from tests.support import tiny
from tests.support.recipes import Listener
from tests.support.servers import free_port, listening, web_server
from toolrl.distributed.process_group import ProcessGroup
from toolrl.engines.vllm.server import ServerEngine, VllmClient
from toolrl.recipe.schema import Servers


def serving(recipe, port):
    return listening([sys.executable, "-m", "toolrl", "serve", recipe, "--port", port], port)


_TEXT_ONLY = SimpleNamespace(is_multimodal=False)


def through(*ports, **server):
    return {
        "engine": "server",
        "max_context": 512,
        "server": {"urls": [f"http://127.0.0.1:{n}" for n in ports]} | server,
    }


@pytest.mark.vllm
def test_a_killed_server_loses_no_episode_and_rejoins_with_the_current_weights(sums, monkeypatch):
    monkeypatch.setenv("SERVER_KEY", "sesame")
    ports, turns, real_sample, answered = (free_port(), free_port()), itertools.count(), VllmClient.sample, []
    sums.base["generation"] |= through(*ports, api_key="${SERVER_KEY}")
    sums.base["train"] |= {"steps": 12, "learning_rate": 4e-4}
    sums.base["eval"] = {"samples": 6, "temperature": 1.0}
    with contextlib.ExitStack() as stack:
        doomed, _ = (stack.enter_context(serving(sums.recipe(), port)) for port in ports)
        assert httpx.post(f"http://127.0.0.1:{ports[0]}/collective_rpc", json={}).status_code == 401

        class Restarter(Listener):
            def step(self, metrics, episodes):
                super().step(metrics, episodes)
                if metrics["step"] == 4:
                    stack.enter_context(serving(sums.recipe(), ports[0]))

        async def sample(link, request):
            if len(listener.episodes) == 1 and next(turns) == 15:  # among the second turns of step 2
                for process in (*psutil.Process(doomed.pid).children(recursive=True), doomed):
                    process.kill()
            found = await real_sample(link, request)
            answered.append((len(listener.episodes) + 1, link.url, request.episode, request.seed))
            return found

        monkeypatch.setattr(VllmClient, "sample", sample)
        result = sums.train(observer=(listener := Restarter()))
        lines = sums.metrics()
        assert [line["servers_up"] for line in lines[:5]] == [2, 1, 1, 1, 2] and lines[1]["turns_retried"] > 0
        assert {len(episodes) for episodes in listener.episodes} == {12} and not any(e["unscored"] for e in lines)
        second = [each[2:] for each in answered if each[0] == 2]
        assert len(second) == len(set(second)) == sum(len(episode.turns) for episode in listener.episodes[1])
        assert len({each[1:3] for each in answered if each[0] == 6}) == 12  # an episode stays on one server
        assert len({each[1] for each in answered if each[0] == 6}) == 2
        assert max(line.get("logprob_gap_max", 0) for line in lines) < 1e-3
        assert result.before.metrics["accuracy"].mean < 0.65 < 0.8 < result.after.metrics["accuracy"].mean

        stale = sums.train("stale", train={"max_staleness": 2})
        assert stale.before.metrics == result.before.metrics
        assert stale.after.metrics["accuracy"].mean > 0.7 and any(line["staleness"] for line in sums.metrics("stale"))


@pytest.mark.vllm
def test_an_adapter_goes_alone(sums):
    port = free_port()
    sums.base["model"] |= {"lora": True, "dtype": "bfloat16"}
    sums.base["generation"] |= through(port)
    with serving(sums.recipe(), port):
        sums.train(train={"steps": 8})
    assert max(line.get("logprob_gap", 0) for line in sums.metrics()) < 0.02


def test_no_server_gets_a_remedy(sums):
    with pytest.raises(toolrl.WorkError, match="Start one with `toolrl serve"):
        sums.train(generation=through(free_port(), patience=0.2))


@pytest.mark.slow
def test_it_listens_on_loopback_and_warns_of_anything_else(sums):
    assert "--host 127.0.0.1" in sums.run("serve", sums.recipe(), "--print").stdout
    assert "can load weights" in sums.run("serve", "config.yaml", "--print", "--host", "0.0.0.0").stderr


def test_something_else_on_the_port_is_named(sums):
    with web_server(lambda *_: "<html>") as (url, _), pytest.raises(toolrl.WorkError, match="is not vLLM"):
        sums.train(generation=through(url.rpartition(":")[2]))


@pytest.mark.parametrize(("patience", "sends", "up"), [(60, 3, 1), (1e-9, 1, 0)])
def test_weights_go_by_nccl_again_until_a_server_has_them_or_patience_ends(tmp_path, monkeypatch, patience, sends, up):
    """NCCL needs GPUs, so the link is a stand-in, on which the third broadcast arrives."""
    sent, model = [], tiny.model()

    async def load(link, weights):
        link.holds = weights if len(sent) >= 3 else None

    monkeypatch.setattr(
        VllmClient, "broadcast", lambda link, weights, shapes, tensors, port: sent.append(dict(tensors))
    )
    monkeypatch.setattr(VllmClient, "load", load)
    monkeypatch.setattr("toolrl.engines.vllm.server._PROBE_SECONDS", 0.01)
    settings = Servers(urls=[f"http://127.0.0.1:{free_port()}"], sync="nccl", patience=patience)
    with contextlib.closing(ServerEngine(settings, _TEXT_ONLY, tmp_path, torch.float32, ProcessGroup(), 1)) as engine:
        engine.load_weights(model, 1)
        assert (len(sent), engine.metrics()["servers_up"]) == (sends, up)
        assert sent[-1].keys() == dict(model.named_parameters()).keys()
        assert not list(tmp_path.iterdir())


def test_a_broken_nccl_link_to_a_live_server_is_reported_at_once(tmp_path, monkeypatch):
    class Broken:
        def __init__(self, *arguments, **options):
            raise RuntimeError("NCCL error: duplicate GPU detected")

    monkeypatch.setattr("trl.generation.vllm_client.VLLMClient", Broken)
    with web_server(lambda *_: {"weight_version": "old", "data": [{"id": "m"}]}) as (url, _):
        settings = Servers(urls=[url], sync="nccl", patience=600)
        engine = ServerEngine(settings, _TEXT_ONLY, tmp_path, torch.float32, ProcessGroup(), 1)
        with contextlib.closing(engine), pytest.raises(toolrl.WorkError, match=r"by NCCL: .*duplicate GPU"):
            engine.load_weights(tiny.model(), 1)
