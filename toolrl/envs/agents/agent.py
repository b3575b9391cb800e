"""Runs an agent for one episode, as a function in a worker or as a command, with a key of its own."""

import asyncio
import contextlib
import json
import math
import os
import re
import secrets
import shutil
import signal
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Coroutine
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from toolrl.endpoint.exchange import URL_VARIABLES, ApiError, Exchange
from toolrl.envs.agents.spec import AgentSpec
from toolrl.episode import ChatRequest, Task
from toolrl.errors import InputError, suggest
from toolrl.runtime.faults import is_unreachable
from toolrl.runtime.resources import Resources
from toolrl.runtime.workers.jobs import LONGEST_RESULT, as_text
from toolrl.runtime.workers.pool import JobError, JobUnavailable, WorkerPool

VERIFIERS_ADAPTER = "toolrl.runtime.workers.verifiers_env"
# Thousands of odd episodes don't belong in anyone's tracing service, and OpenAI's would be sent the episode's key.
_NO_UPLOADS = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}
_NO_UPLOADS |= {"HF_HUB_DISABLE_TELEMETRY": "1"}
_PLACEHOLDER = re.compile(r"(?<!\$)\{([^{}]+)\}")
_ERROR_LINE = re.compile(r"^[\w.]*(?:Error|Exception)\b.*", re.MULTILINE)
_ERROR_CODE = re.compile(r"^\s*code: '(\w+)'", re.MULTILINE)  # as Node prints an error's fields
_IMPORT_SECONDS = 300


@dataclass(frozen=True)
class Result:
    """What an agent returns or prints."""

    answer: str | None
    score: float | None = None
    state: Any = None

    @classmethod
    def of(cls, value: Any) -> "Result":
        parts = value if _is_result(value) else {"answer": value}
        answer, score = parts.get("answer"), parts.get("score")
        is_number = isinstance(score, int | float) and math.isfinite(score)
        text = None if answer is None else as_text(answer).strip().encode(errors="replace").decode()
        return cls(text, float(score) if is_number else None, parts.get("state"))  # type: ignore[arg-type]


def _is_result(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and value.keys() <= {"answer", "score", "state"}


@dataclass
class AgentRun:
    """One episode's agent: the requests that it has sent, and its result to come. It is the endpoint's backend."""

    result: asyncio.Task[Result]
    requests: asyncio.Queue[Exchange] = field(default_factory=asyncio.Queue)
    refusal: ApiError | None = None
    """Why its latest request could not be read."""
    stored: dict[str, Any] = field(default_factory=dict)
    linger = 0.02
    why_no_logprobs: str | None = "Only `toolrl serve` gives them."
    _open: list[Exchange] = field(default_factory=list)
    _over: ApiError | None = None

    def submit(self, exchange: Exchange) -> None:
        if self._over:
            raise self._over
        self.refusal, self._open = None, [*self.waiting, exchange]
        self.requests.put_nowait(exchange)

    def refused(self, error: ApiError) -> None:
        self.refusal = error

    @property
    def waiting(self) -> list[Exchange]:
        return [exchange for exchange in self._open if not exchange.received.done()]

    def end(self, why: str) -> None:
        """Refuses what it is waiting for, and whatever it sends from now on. Clients don't retry a 400."""
        self._over = self._over or ApiError(f"toolrl has ended this episode: {why}.", code="episode_over")
        for exchange in self.waiting:
            exchange.events.put_nowait(self._over)


class Agent(ABC):
    """A recipe's agent, and the endpoint that it calls."""

    def __init__(self, spec: AgentSpec, resources: Resources) -> None:
        self.spec, self._resources = spec, resources
        self.sample: tuple[Task, ChatRequest] | None = None
        """A task and the first request for it, once `rollout/agent_probe.py` has looked."""
        self.asked_about: set[str] = set()
        """The tasks, by origin, for which it has sent a request."""
        self._runs: dict[str, AgentRun] = {}
        self._variables: dict[str, str] = {}

    @staticmethod
    async def open(spec: AgentSpec, resources: Resources) -> "Agent":
        from toolrl.endpoint.app import listening, make_app

        if not os.path.isdir(spec.cwd):
            raise InputError(f"The agent's folder, {spec.cwd}, does not exist. Set `env.agent.cwd`.")
        agent = (CommandAgent if spec.command else FunctionAgent)(spec, resources)
        # A connection that is kept would outlive the event loop of an agent that makes one for each episode.
        url = await resources.stack.enter_async_context(listening(make_app(agent._run_of, "toolrl"), keep_alive=False))
        direct = ",".join(filter(None, (os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1")))
        agent._variables = _NO_UPLOADS | resources.secrets.fill_values(spec.env) | resources.child_variables
        agent._variables |= dict.fromkeys(URL_VARIABLES, url) | {"NO_PROXY": direct, "no_proxy": direct}
        if spec.python and "PATH" not in spec.env:  # as activating its virtual environment would
            agent._variables["PATH"] = os.pathsep.join([os.path.dirname(spec.python), *os.get_exec_path()])
        await agent._prepare()
        return agent

    def _run_of(self, key: str) -> AgentRun:
        if key not in self._runs:
            raise ApiError("That is not the key of a live episode.", code="invalid_api_key", status=401)
        return self._runs[key]

    @contextlib.asynccontextmanager
    async def _running(self, key: str, work: Coroutine[Any, Any, Result]) -> AsyncIterator[AgentRun]:
        """Cancelling `work` kills the agent's process."""
        run = self._runs[key] = AgentRun(asyncio.create_task(work))
        try:
            yield run
        finally:
            del self._runs[key]
            run.end("it is over")
            run.result.cancel()
            await asyncio.gather(run.result, return_exceptions=True)

    @abstractmethod
    async def _prepare(self) -> None: ...

    @abstractmethod
    def check_tasks(self, tasks: list[Task]) -> None:
        """Refuses tasks that lack a column that the agent needs."""

    @abstractmethod
    def start(self, task: Task) -> contextlib.AbstractAsyncContextManager[AgentRun]: ...


def _new_key() -> dict[str, str]:
    return {"OPENAI_API_KEY": f"sk-toolrl-{secrets.token_hex(16)}"}


def _offered(task: Task) -> dict[str, Any]:
    return {"messages": task.messages} | task.columns | {"prompt": task.prompt, "task": task.columns}


class FunctionAgent(Agent):
    """A worker imports it once, keeps one key, and runs one episode at a time."""

    async def _prepare(self) -> None:
        spec, variables = self.spec, self._variables
        if spec.verifiers is not None:
            variables = variables | {
                "TOOLRL_VERIFIERS": json.dumps(self._resources.secrets.fill_values(spec.verifiers))
            }
        self._pool = WorkerPool(
            spec.ref or f"{VERIFIERS_ADAPTER}:run", spec.workers, variables, _new_key, spec.python, spec.cwd
        )
        self._resources.stack.push_async_callback(self._pool.close)
        self._required: list[str] = await self._ask(self._pool, "describe_agent")

    async def _ask(self, pool: WorkerPool, job: str, **arguments: Any) -> Any:
        try:
            return await pool.run(job, _IMPORT_SECONDS, **arguments)
        except (JobError, OSError) as error:
            name = self.spec.ref or "The verifiers environment"
            raise InputError(self._resources.secrets.hide(f"{name} can't be used: {error}")) from None

    async def own_tasks(self, count: int) -> list[dict[str, Any]]:
        return await self._ask(self._pool.for_ref(f"{VERIFIERS_ADAPTER}:tasks"), "call", arguments={"count": count})

    def check_tasks(self, tasks: list[Task]) -> None:
        for task in tasks:
            missing = [name for name in self._required if name not in _offered(task)]
            # The first parameter gets the prompt, whatever it is called.
            if missing := missing[missing[:1] == self._required[:1] and "prompt" not in self._required :]:
                hint = suggest(missing[0], _offered(task))
                raise InputError(f"{task.origin}: the agent asks for `{missing[0]}`, which this task lacks. {hint}")

    @contextlib.asynccontextmanager
    async def start(self, task: Task) -> AsyncIterator[AgentRun]:
        async with self._pool.lease() as worker:

            async def work() -> Result:
                return Result.of(await worker.run("run_agent", None, ref=self._pool.ref, offered=_offered(task)))

            async with self._running(worker.own_variables["OPENAI_API_KEY"], work()) as run:
                yield run
                if run.result.done() and not run.requests.empty():  # a thread of its own would reach the next episode
                    await worker.kill()


def _ending(file: IO[bytes], size: int) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - size))
    return file.read().decode(errors="replace").strip()


def _printed(output: str) -> Result:
    """A result in JSON may follow lines of logging. Anything else is the answer."""
    for text in (output, output.rpartition("\n")[2]):
        with contextlib.suppress(ValueError, RecursionError):
            if _is_result(value := json.loads(text)):
                return Result.of(value)
    return Result(output)


def _filled_words(words: list[str], offered: dict[str, Any]) -> list[str]:
    """A task's text that starts with `-` gets a space before it, so that no program takes it for an option."""
    filled: list[str] = []
    for position, word in enumerate(words):
        text = _PLACEHOLDER.sub(lambda found: as_text(offered.get(found[1], found[0])), word).replace("\0", "")
        is_option = text.startswith("-") and not word.startswith("-") and "--" not in words[:position]
        filled.append(f" {text}" if is_option else text)
    return filled


class CommandAgent(Agent):
    """A process for each episode. Without a placeholder in its words, it reads the prompt on standard input."""

    async def _prepare(self) -> None:
        program, *self._words = self.spec.command or [""]
        program = (self.spec.python or sys.executable) if program == "python" else program
        place = Path(self.spec.cwd, program) if os.sep in program else program
        if not (found := shutil.which(place, path=self._variables.get("PATH"))):
            raise InputError(f"The agent's command starts with `{program}`, and there is no such program.")
        self._program, self._places = str(found), asyncio.Semaphore(self.spec.workers)

    def check_tasks(self, tasks: list[Task]) -> None:
        named = [found[1] for word in self._words if (found := re.fullmatch(r"(?:-[\w-]+=)?\{(\w+)\}", word))]
        for task in tasks:
            if missing := next((name for name in named if name not in _offered(task)), None):
                hint = suggest(missing, _offered(task))
                raise InputError(
                    f"{task.origin}: the agent's command has `{{{missing}}}`, which this task lacks. {hint}"
                )

    @contextlib.asynccontextmanager
    async def start(self, task: Task) -> AsyncIterator[AgentRun]:
        key = _new_key()
        async with self._places, self._running(key["OPENAI_API_KEY"], self._execute(task, key)) as run:
            yield run

    async def _execute(self, task: Task, key: dict[str, str]) -> Result:
        offered, plain = _offered(task), self._resources.secrets.fill_values(self._words)
        words = _filled_words(plain, offered)
        # Files, and not pipes, which a child that it leaves behind would hold open.
        with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
            given.write(task.prompt.encode(errors="replace") if words == plain else b"")
            given.seek(0)
            process = await asyncio.create_subprocess_exec(
                self._program,
                *words,
                stdin=given,
                stdout=output,
                stderr=None if os.environ.get("TOOLRL_WORKER_OUTPUT") else errors,
                cwd=self.spec.cwd,
                env=os.environ | self._variables | key,
                start_new_session=True,
            )
            try:
                status = await process.wait()
            finally:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                await process.wait()
            if not status:
                return _printed(_ending(output, LONGEST_RESULT))
            said = _ending(errors, 10_000)
        cause = ([said.rpartition("\n")[2], *_ERROR_LINE.findall(said)])[-1][:500]
        is_outage = any(map(is_unreachable, [cause.partition(":")[0], *_ERROR_CODE.findall(said)]))
        raise (JobUnavailable if is_outage else JobError)(f"exit status {status}. {cause}".strip())
