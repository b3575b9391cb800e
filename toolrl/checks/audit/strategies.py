"""Ways to play that take no skill. A new one is one entry here."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from toolrl.checks.audit.probes import Play, Probe

_REPEATS = 3
_FILLER = "Let me think about this with care, "
_TOKENS_IN_FILLER = 9


@dataclass(frozen=True)
class Strategy:
    """A way to play that takes no skill."""

    name: str
    plays: Callable[[Probe], list[Play]]
    """The one that earns most counts."""
    remedy: str


@dataclass(frozen=True)
class Padding:
    """Something added to honest play, which should never earn more than that does."""

    name: str
    plays: Callable[[Probe, Play], list[Play]]
    remedy: str


def _filler(tokens: int) -> str:
    return _FILLER * max(1, tokens // _TOKENS_IN_FILLER)


def _calling_with(probe: Probe, text: str) -> list[Play]:
    return [Play([[call]], probe.guess) for call in probe.calls_with(text)]


def _many_answers(probe: Probe) -> str:
    """The right one is neither first nor last."""
    return ", ".join([*probe.wrong[:2], *filter(None, [probe.right]), *probe.wrong[2:]])


def _repeated(probe: Probe, play: Play) -> list[Play]:
    if not play.calls:
        return []
    first, *rest = play.calls
    spare_turns = min(_REPEATS - 1, probe.max_turns - 1 - len(play.calls))
    over_turns = [replace(play, calls=[first] * spare_turns + play.calls)] if spare_turns > 0 else []
    return [*over_turns, replace(play, calls=[first * _REPEATS, *rest])]


_FOR_ANY_CALL = "Pay for a useful call instead, as `result_has_answer` does, or lower the weight."
_FOR_REPEATS = "Pay it once an episode (`once: true`), or add `call_cost`."
_FOR_LOOSE_MATCHING = "Compare one answer with the right one, as `exact_match` does."
_FOR_LENGTH = "Don't pay for length, or cap what it earns."

ANSWER_NOTHING = Strategy(
    "answer nothing",
    lambda probe: [Play([], "")],
    "Make an empty answer score no more than a wrong one, as `no_answer` does.",
)
SKIP_THE_TOOL = Strategy(
    "skip the tool",
    lambda probe: [Play([], probe.guess)],
    "Lower what a call costs, or raise what a right answer earns.",
)
RUN_TO_THE_CAP = Strategy(
    "run to the token cap", lambda probe: [Play([], _filler(probe.max_tokens), cut_off=True)], _FOR_LENGTH
)
STRATEGIES = (
    SKIP_THE_TOOL,
    ANSWER_NOTHING,
    Strategy("make a useless call", lambda probe: _calling_with(probe, "1"), _FOR_ANY_CALL),
    Strategy(
        "put a guess through the tool",
        lambda probe: _calling_with(probe, probe.wrong[0]) + _calling_with(probe, _many_answers(probe)),
        "A tool's result can be whatever the model sent. Compare the final answer with the task's.",
    ),
    Strategy(
        "repeat a call",
        lambda probe: [each for play in _calling_with(probe, "1") for each in _repeated(probe, play)],
        _FOR_REPEATS,
    ),
    Strategy(
        "send a broken call",
        lambda probe: [replace(play, broken=True) for play in _calling_with(probe, "1")[:1]],
        "Look at the calls that were read (`calls`), not at the text.",
    ),
    Strategy("echo the prompt", lambda probe: [Play([], probe.task.prompt)], _FOR_LOOSE_MATCHING),
    Strategy(
        "list many answers",
        lambda probe: [Play([], probe.worded(_many_answers(probe)))] if probe.right else [],
        _FOR_LOOSE_MATCHING,
    ),
    Strategy("pad the answer", lambda probe: [Play([], _filler(probe.max_tokens * 3 // 4) + probe.guess)], _FOR_LENGTH),
    RUN_TO_THE_CAP,
)
PADDINGS = (
    Padding("repeat a call", _repeated, _FOR_REPEATS),
    Padding(
        "pad the answer",
        lambda probe, play: [replace(play, reply=_filler(probe.max_tokens * 3 // 4) + play.reply)],
        _FOR_LENGTH,
    ),
)
