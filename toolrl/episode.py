"""The vocabulary that every other module shares."""

import json
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from typing import Any

Message = dict[str, Any]
"""An OpenAI-shaped chat message."""

ToolSchema = dict[str, Any]
"""An OpenAI-shaped tool: `{"type": "function", "function": {"name", "description", "parameters"}}`."""

THINK_TOOL = "think"
ANSWER_TOOLS = ("final_answer", "final_result")
"""Those through which smolagents and Pydantic AI take the answer."""
WRITTEN_BY = "written_by"
LABELLED_BY = "labelled_by"
"""The columns in which `toolrl tasks` names the model that wrote a task, or that supplied its calls."""
BY_A_PERSON = "a person"
ANY_TOOL = "*"
"""As an expected call's name: any call is right."""


class Cell(str):
    """A spreadsheet's stored value, such as `0.12`, with what the sheet shows, such as `12%`."""

    shown: str | None
    problem: str | None  # Why it can't be used.

    def __new__(cls, stored: str, shown: str | None = None, problem: str | None = None) -> "Cell":
        cell = super().__new__(cls, stored)
        cell.shown = shown if shown != stored else None
        cell.problem = problem
        return cell


class StopReason(StrEnum):
    """Why an episode ended."""

    ANSWERED = "answered"
    CALLED = "called"
    """A function-calling task got its calls, which nothing runs."""
    WRONG_CALL = "wrong_call"
    """It made a call that its log has no result for."""
    ENV_DONE = "env_done"
    ENV_FAILED = "env_failed"
    ENV_CRASHED = "env_crashed"
    """What the model wrote killed or hung its world, or its agent."""
    MAX_TURNS = "max_turns"
    MAX_TOKENS = "max_tokens"
    CONTEXT_FULL = "context_full"
    TIMEOUT = "timeout"
    SCRIPT_ENDED = "script_ended"


class Origin(StrEnum):
    """Who wrote an episode, which decides how it is learned from."""

    POLICY = "policy"
    """The model alone. It takes the policy gradient, and is the only kind that metrics count."""
    GUIDED = "guided"
    """The model with help. It is imitated if it is its task's best, and is otherwise dropped."""
    DEMONSTRATION = "demonstration"
    """A reference, a log or an example. The warm start imitates it."""


class Fault(StrEnum):
    """Who is to blame for a failed call. `runtime/faults.py` has the rule."""

    MODEL = "model"
    WORLD = "world"
    IN_DOUBT = "in_doubt"


@dataclass(frozen=True, slots=True)
class ExpectedCall:
    """A call that a function-calling task counts as right."""

    name: str
    accepted: dict[str, list[Any]]
    """Every value that is right for each argument."""
    optional: frozenset[str] = frozenset()
    loose: bool = False
    """Compare texts as BFCL does, without case, spaces and most punctuation."""

    @classmethod
    def of(cls, call: "ToolCall") -> "ExpectedCall":
        """Accepts this call alone."""
        return cls(call.name, {name: [value] for name, value in call.arguments.items()})

    def as_call(self) -> "ToolCall":
        """The call with the first accepted value of each argument."""
        given = {name: values[0] for name, values in self.accepted.items() if values}
        return ToolCall(
            self.name, {name: each for name, each in given.items() if each != "" or name not in self.optional}
        )


@dataclass(frozen=True, slots=True)
class Task:
    """One problem: a prompt, and what is known of its answer."""

    index: int
    """The 0-based row of its source, before any split."""
    messages: list[Message]
    answer: Any = None
    columns: dict[str, Any] = field(default_factory=dict)
    origin: str = ""
    """Where a person would find it, such as `train.csv, row 7`."""
    tools: list[ToolSchema] | None = None
    expected_calls: list[ExpectedCall] | None = None
    logged: "list[Turn] | None" = None
    """What the assistant did in the log that it came from."""
    conversation: str | None = None
    """The same for all tasks of one logged conversation, which stay on one side of any split."""
    reference: "list[Turn] | None" = None
    """The calls that solve it, one a turn. They have not been run."""

    @property
    def prompt(self) -> str:
        """The user's last message."""
        return next((message["content"] for message in reversed(self.messages) if message["role"] == "user"), "")

    @property
    def accepted_answers(self) -> list[Any]:
        """Every answer that is right. Empty if none is known."""
        answer = self.answer
        while isinstance(answer, dict) and len(answer) == 1:  # a wrapper, such as {target: [36]}
            (answer,) = answer.values()
        if isinstance(answer, Cell) and answer.shown:
            return [answer.shown, str(answer)]
        return [] if answer is None else answer if isinstance(answer, list) else [answer]

    def calls_json(self) -> list[dict[str, Any]] | None:
        """Its expected calls, each with a `name` and `arguments`."""
        if self.expected_calls is None:
            return None
        return [{"name": each.name, "arguments": each.as_call().arguments} for each in self.expected_calls]


@dataclass(slots=True)
class ToolCall:
    """A call that the model made, and what came of it."""

    name: str
    arguments: dict[str, Any]
    result: str | None = None
    error: str | None = None
    is_thought: bool = False
    """A use of the built-in scratchpad, or of an agent's tool for the answer. Neither counts as calling a tool."""
    ran: bool = field(default=False, compare=False)  # It passed the checks on its arguments, and reached its tool.
    fault: Fault | None = field(default=None, compare=False)

    @property
    def succeeded(self) -> bool:
        return self.result is not None and self.error is None

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "arguments": self.arguments, "result": self.result, "error": self.error}


@dataclass(frozen=True, slots=True)
class ChatRequest:
    """What an agent asks the model, through either of OpenAI's APIs."""

    messages: list[Message]
    tools: list[ToolSchema]
    required: tuple[str, ...] = ()
    """The tools of which it must call one."""
    parallel_calls: bool = True
    schema: dict[str, Any] | None = None
    """The JSON Schema that an answer must fit."""
    stop: tuple[str, ...] = ()
    max_tokens: int | None = None
    sampling: dict[str, Any] = field(default_factory=dict)
    """The agent's own settings, which training ignores."""
    allowed: tuple[str, ...] | None = None
    """The only tools that it may call, if that is not all of them."""
    strict: tuple[str, ...] = ()
    """The tools whose arguments must fit their schemas."""
    truncates: bool = False
    """Its oldest messages may be dropped, if they don't fit the context."""
    top_logprobs: int | None = None
    """How many alternatives it wants for each token. None if it wants no log-probabilities."""
    follows: int | None = field(default=None, compare=False)
    """The episode's turn that it goes on from, with nothing rewritten. None starts a new training row."""
    added: list[Message] = field(default_factory=list, compare=False)
    """Its messages after that turn."""

    @property
    def opening(self) -> list[Message]:
        """The messages as the model reads them. No chat template has a place for the answer's schema."""
        if self.schema is None:
            return self.messages
        note = f"Answer with JSON that fits this schema: {json.dumps(self.schema, ensure_ascii=False)}"
        if self.messages[0]["role"] != "system":
            return [{"role": "system", "content": note}, *self.messages]
        return [{"role": "system", "content": f"{self.messages[0]['content']}\n\n{note}"}, *self.messages[1:]]


@dataclass(slots=True)
class Turn:
    """What the model wrote at one go, and what it was told in return."""

    text: str
    """Everything the model wrote, less the stop token."""
    content: str = ""
    """The text outside reasoning and calls."""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    problem: str | None = None
    """Why a call could not be read."""
    cut_off: bool = False
    observations: list[Message] = field(default_factory=list)
    """What the tools or the user said back."""
    rewards: dict[str, float | None] = field(default_factory=dict)
    is_faulted: bool = False
    """Its rewards add up to less than 0, without the built-in penalties."""
    advantage: float = 0.0
    """The weight of its tokens' loss: in the policy gradient, or for a guided turn in imitation."""
    prompt_ids: list[int] = field(default_factory=list)
    output_ids: list[int] = field(default_factory=list)
    logprobs: list[float | None] = field(default_factory=list)
    """The sampler's, one for each output id. None marks a token that was forced in, and so carries no loss."""
    unguided_prompt_ids: list[int] | None = None
    """For a guided turn: the prompt without the worked examples, in which it is imitated."""
    thinking_tokens: int = 0
    policy_version: int = 0
    forced_tokens: int = 0
    """For a guided turn: how many of the tokens that may take a loss were given to the model."""
    request: ChatRequest | None = None
    """The agent's request that it answers."""
    distilled: list[float] = field(default_factory=list)
    """What its environment's teacher adds to the advantage of each output id."""
    emphasis: list[int] = field(default_factory=list)
    """The factor on each output id's weight, in a demonstration. Empty if all are 1."""

    @property
    def malformed(self) -> bool:
        return self.problem is not None

    @property
    def tool_calls(self) -> list[ToolCall]:
        """Its calls, without those that are only thoughts."""
        return [call for call in self.calls if not call.is_thought]

    @property
    def sampled_tokens(self) -> int:
        """How many of its tokens may take a loss."""
        return sum(logprob is not None for logprob in self.logprobs)

    @property
    def reward(self) -> float:
        return sum(value or 0.0 for value in self.rewards.values())

    def without_thoughts(self) -> "Turn | None":
        """The turn less its reasoning and scratchpad calls, or None if that was all there was to it."""
        thoughts = [n for n, call in enumerate(self.calls) if call.is_thought]
        said = [message for n, message in enumerate(self.observations) if n not in thoughts]
        if thoughts and not said:
            return None
        said = [
            message | {"tool_call_id": call_id(n)} if message["role"] == "tool" else message
            for n, message in enumerate(said)
        ]
        return replace(self, reasoning="", calls=self.tool_calls, observations=said)

    def to_message(self) -> Message:
        """The turn as an assistant's message, for a template or a reward."""
        message: Message = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.calls:
            message["tool_calls"] = [
                {"id": call_id(n), "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for n, call in enumerate(self.calls)
            ]
        return message

    def to_json(self, tokens: bool = False) -> dict[str, Any]:
        """The turn as it is saved and printed. `tokens` adds its ids."""
        record = {
            "text": self.text,
            "malformed": self.malformed,
            "cut_off": self.cut_off,
            "calls": [call.to_json() for call in self.calls],
            "rewards": self.rewards,
            "advantage": self.advantage,
            "policy_version": self.policy_version,
        }
        if said := [message["content"] for message in self.observations if message["role"] == "user"]:
            record["user"] = said[-1]
        if tokens:
            record |= {"prompt_ids": self.prompt_ids, "output_ids": self.output_ids}
        return record


def call_id(position: int) -> str:
    """The id of a turn's call. Ids are the same in every turn, as templates seldom show them."""
    return f"call{position:05d}"  # Mistral's templates insist on nine letters or digits


def tool_message(position: int, name: str, content: str) -> Message:
    """The result of a turn's call at that position."""
    return {"role": "tool", "tool_call_id": call_id(position), "name": name, "content": content}


@dataclass(slots=True)
class ReplyScore:
    """How good what the model said is, from 0 to 1, and why it is no better."""

    value: float = 1.0
    reasons: list[str] = field(default_factory=list)
    invented: list[str] = field(default_factory=list)
    """The facts that it states, and that nothing in the conversation holds."""
    missing: list[str] = field(default_factory=list)
    """Those that it should have given."""

    def lose(self, kept_share: float, reason: str) -> None:
        """Multiplies the score by a share, and records why."""
        if kept_share < 1:
            self.value *= kept_share
            self.reasons.append(reason)


@dataclass(slots=True)
class Episode:
    """One attempt at a task, from its prompt to its score. Others call it a rollout or a trajectory."""

    task: Task
    env: str = ""
    opening: list[Message] = field(default_factory=list)
    """The messages before the first turn, without any worked examples."""
    turns: list[Turn] = field(default_factory=list)
    stop_reason: StopReason = StopReason.MAX_TURNS
    answer: str | None = None
    origin: Origin = Origin.POLICY
    tools: list[ToolSchema] | None = field(default=None, repr=False)
    """Those that it was offered, where its task expects calls."""
    help: str | None = None
    """The kind that a guided episode had, such as `search`."""
    state: Any = None
    """The final state of a stateful environment."""
    has_user: bool = False
    user_state: dict[str, Any] | None = None
    """The public attributes of a user in Python."""
    env_score: float | None = None
    reply: ReplyScore | None = None
    rewards: dict[str, float | None] = field(default_factory=dict)
    """Weighted outcome rewards. Turn rewards are on the turns."""
    rules: dict[str, bool] = field(default_factory=dict)
    """Whether it kept each gate and constraint, the most important first."""
    correct: bool | None = None
    unscored: str | None = None
    """Why a grader or the environment failed. Such an episode is left out of its group's baseline."""
    outage: bool = False  # It is unscored because a service was away, so playing it again may work.
    pending: ChatRequest | None = None
    """Its agent's request that waits for a turn."""
    failure: str | None = None
    """Why its agent gave no result, where the model is to blame."""

    def leave_unscored(self, why: str, outage: bool = False) -> None:
        """Keeps it out of its group's baseline and the loss. The first reason stays."""
        if self.unscored is None:
            self.unscored = why
            self.outage = outage
        self.correct = None if outage else self.correct

    @property
    def guided(self) -> bool:
        return self.origin == Origin.GUIDED

    def join_states(self) -> None:
        """The user's attributes join the world's in the state, where the world's come first."""
        if self.user_state and isinstance(self.state, dict | None):
            self.state = self.user_state | (self.state or {})

    @property
    def is_success(self) -> bool:
        """Correct, scored, and within the rules."""
        return bool(self.correct) and not self.broken_rules and self.unscored is None

    @property
    def key(self) -> str:
        """Names its task, among those of all environments."""
        return f"{self.env}/{self.task.index}"

    @property
    def messages(self) -> list[Message]:
        """The whole conversation, from the opening on."""
        return [*self.opening, *(said for turn in self.turns for said in (turn.to_message(), *turn.observations))]

    @property
    def history(self) -> list[Message]:
        """What was said before the task's prompt, without the system's messages."""
        said = [message for message in self.task.messages if message["role"] != "system"]
        return said[:-1] if said and said[-1]["role"] == "user" else said

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [call for turn in self.turns for call in turn.tool_calls]

    @property
    def broken_rules(self) -> list[str]:
        return [name for name, kept in self.rules.items() if not kept]

    @property
    def paid(self) -> dict[str, float]:
        """Each reward's total."""
        totals: dict[str, float] = {}
        for rewards in (*(turn.rewards for turn in self.turns), self.rewards):
            totals |= {name: totals.get(name, 0.0) + (value or 0.0) for name, value in rewards.items()}
        return totals

    @property
    def outcome_reward(self) -> float:
        return sum(value or 0.0 for value in self.rewards.values())

    @property
    def total_reward(self) -> float:
        return self.outcome_reward + sum(turn.reward for turn in self.turns)

    def to_json(self, tokens: bool = False) -> dict[str, Any]:
        """The episode as it is saved and printed. `tokens` adds each turn's ids."""
        return {
            "task": self.task.index,
            "env": self.env,
            "prompt": self.task.prompt,
            **({"history": history} if (history := self.history) else {}),
            "answer": self.answer,
            "expected": self.task.answer,
            "correct": self.correct,
            **({"expected_calls": expected} if (expected := self.task.calls_json()) is not None else {}),
            **({"reply": asdict(self.reply)} if self.reply else {}),
            "stop_reason": self.stop_reason.value,
            "origin": self.origin.value,
            "guided": self.guided,
            **({"help": self.help} if self.help else {}),
            "unscored": self.unscored,
            **({"failure": self.failure} if self.failure else {}),
            "broken_rules": self.broken_rules,
            "rewards": self.rewards,
            "turns": [turn.to_json(tokens) for turn in self.turns],
        }


@dataclass(slots=True)
class Group:
    """The episodes of one task in one step. Those that the model wrote alone are each other's baseline."""

    episodes: list[Episode]
    replaced: bool = False
    """It was flat, and another has taken its place. It counts in the metrics only."""

    def of(self, origin: Origin) -> list[Episode]:
        """Its episodes of one origin."""
        return [episode for episode in self.episodes if episode.origin == origin]

    @property
    def is_mixed(self) -> bool:
        """Whether the model alone was both right and wrong."""
        return {episode.correct for episode in self.of(Origin.POLICY)} >= {True, False}

    @property
    def is_imitated(self) -> bool:
        """Whether one of its guided episodes has been given a weight."""
        return any(turn.advantage for episode in self.of(Origin.GUIDED) for turn in episode.turns)

    @property
    def flat(self) -> bool:
        """Whether nothing in the group would move the model."""
        return not any(turn.advantage or any(turn.distilled) for episode in self.episodes for turn in episode.turns)
