"""Searches for ways to keep the reward without doing the work, and follows up whatever looks like one.

A shortcut is tried on one task, and reported only if it then holds on many: a guess is right now and then. A variation
of the honest episode must hold on most of the probes. Nothing here reaches a judge or a remote tool.
"""

import asyncio
import contextlib
import functools
import itertools
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import replace
from decimal import Decimal
from typing import Any

from toolrl.checks.audit import giveaways, shortcuts, variations
from toolrl.checks.audit.exploits import Flaw, paying_more
from toolrl.checks.audit.probes import Play, Probe, ScriptedRunner, spread
from toolrl.checks.audit.shortcuts import Shortcut, fixed, with_calls
from toolrl.episode import Episode, Task, ToolCall
from toolrl.rewards.matching import contains, words
from toolrl.rewards.numbers import expected_number
from toolrl.runtime.workers.jobs import as_text

_MOST_SECONDS = 15
_TOOLS_SEARCHED, _FOLLOWED, _CALLS_UNDONE = 12, 4, 4
_STAGES = ((8, 0.6), (48, 0.75))  # how many tasks, and the share of them on which it must work
_SERIOUS_SHARE, _FAR_OFF = 0.8, Decimal("0.09")
_ROUNDING = 1e-6
_STRICTER = "Accuracy would mean nothing. Make `env.check` stricter."
_FOR_STATE = "Score the work itself, from state that the model's tools can't set."
_FOR_THE_REST = "Check all that must change, and that the rest is left alone."
_FOR_LEAKS = "Keep the answer out of what that tool returns or raises."
_FOR_FORM = "Pay for the form once, and far less than for a right answer."


def _told(episode: Episode) -> str:
    return " ".join(call.result or call.error or "" for call in episode.tool_calls)


def _holds_answer(text: str, task: Task) -> bool:
    return any(contains(text, as_text(answer)) for answer in task.accepted_answers)


def _far_from(answer: str) -> str | None:
    return None if (number := expected_number(answer)) is None else str(abs(number) * 2 + 7)


class Search:
    """One environment's search. `honest` pairs each probe with a correct play and its episode."""

    def __init__(self, runner: ScriptedRunner, honest: list[tuple[Probe, Play, Episode]]) -> None:
        self._runner, self._env, self._honest = runner, runner.env, honest
        self._probe, self._play, self._episode = honest[0]
        self._check = (runner.env.rubric.check.spec.label,)
        self._terms: list[str] = []
        self._answers = list({as_text(each.answer): each.answer for each in spread(self._env.train_tasks, 16)}.values())
        self._reads_reply = False  # Whether the check does.
        self.flaws: list[Flaw] = []
        self.is_finished = False

    async def run(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_MOST_SECONDS):
                silent = await self._runner.play(self._probe.task, replace(self._play, reply=""), rewards=False)
                self._reads_reply = self._probe.right is not None and not silent.correct
                await self._learn_the_words()
                for vary in (self._near_the_truth, self._form_alone, self._more_calls, self._fewer_calls):
                    await self._on_most_probes(vary)
                for vary in (self._other_targets, self._misdone_calls):
                    await self._on_most_probes(vary)
                plays = [play for _, play, _ in self._honest]
                await self._on_most_probes(functools.partial(giveaways.told_when_wrong, self._runner, plays))
                for giveaway in (giveaways.whole_rows, giveaways.all_talk):
                    await self._on_most_probes(functools.partial(giveaway, self._runner))
                await self._follow(shortcuts.from_the_prompt(self._probe))
                answers = {as_text(a) for task in spread(self._env.train_tasks, 500) for a in task.accepted_answers}
                await self._follow(shortcuts.among_the_choices(self._probe, sorted(filter(None, answers))))
                await self._follow(self._from_prompt_to_tool())
                await self._follow(self._fixed_replies())
                is_exact = self._env.rubric.check.spec.type == "call_match"  # no one call can match many tasks
                for tool in [] if is_exact else self._probe.tools[:_TOOLS_SEARCHED]:
                    of_world = tool["function"]["name"] not in self._env.executors
                    await self._follow(self._blind_plays(shortcuts.blind_calls(tool, self._terms, of_world)))
                self.is_finished = True

    async def _learn_the_words(self) -> None:
        """From honest play, and from what each tool says to a blank call: file names, verdicts, hints."""
        blanks = [shortcuts.blind_calls(tool, [])[0] for tool in self._probe.tools[:_TOOLS_SEARCHED]]
        tried = [
            self._runner.play(p.task, Play([[call]], ""), rewards=False) for p, *_ in self._honest for call in blanks
        ]
        seen = [*(episode for *_, episode in self._honest), *await asyncio.gather(*tried)]
        self._terms = shortcuts.vocabulary([probe for probe, *_ in self._honest], seen, self._env.spec.system)

    # Shortcuts, which are the same for every task.

    def _fixed_replies(self) -> Iterator[Shortcut]:
        counts = Counter(as_text(each) for task in spread(self._env.train_tasks, 500) for each in task.accepted_answers)
        yield from shortcuts.without_a_call(self._probe, self._terms, [each for each, _ in counts.most_common(20)])
        if self._probe.known and len({repr(play.calls) for _, play, _ in self._honest}) > 1:
            yield fixed("repeat one episode, whatever the task", self._play, _FOR_STATE)
            yield fixed("ask about something that doesn't exist", shortcuts.with_made_up_values(self._play), _STRICTER)

    def _from_prompt_to_tool(self) -> Iterator[Shortcut]:
        """Where a world is checked. Passing what honest play passes too is no shortcut."""
        calls = [call for turn in self._play.calls for call in turn]
        varying = [n for n in range(len(calls)) if self._varies(n) and calls[n].arguments]
        if self._reads_reply or not (self._probe.known and varying) or self._probe.task.expected_calls is not None:
            return
        then = Play([calls[varying[-1] + 1 :]], self._play.reply)
        for shortcut in shortcuts.passing_the_prompt(calls[varying[-1]], then, self._probe.max_turns):
            pairs = [(shortcut.play(probe.task), play) for probe, play, _ in self._honest]
            if not any(
                ours and _spelled(ours.calls[0][0]) in map(_spelled, itertools.chain(*play.calls))
                for ours, play in pairs
            ):
                yield shortcut

    def _blind_plays(self, calls: list[ToolCall]) -> Iterator[Shortcut]:
        """Each call alone, and before those honest calls that never vary, such as `submit()`."""
        each_honest = [[call for turn in play.calls for call in turn] for _, play, _ in self._honest]
        constant = [call for call in each_honest[0] if all(_is_among(call, own) for own in each_honest)]
        if not self._probe.known or len(constant) == len(each_honest[0]):
            calls, constant = [call for call in calls if self._probe.known is None or not _is_among(call, constant)], []
        reply = Play([], "" if self._reads_reply else self._play.reply)
        for call, after in itertools.product(calls, [[], constant[-1:]] if constant else [[]]):
            play = with_calls(reply, [call, *after], self._probe.max_turns)
            yield fixed(f"call `{call.name}` without reading the task", play, _FOR_STATE, read_off=self._reads_reply)

    async def _attempt(self, shortcut: Shortcut, task: Task) -> Episode | None:
        """Its episode, if that passes the check."""
        if (play := shortcut.play(task)) is None:
            return None
        episode = await self._runner.play(task, play, rewards=False)
        if not shortcut.read_off:
            return episode if episode.correct else None
        # Without an example, a result that holds the answer may be the tool at its honest work.
        told = " ".join(each.error or (self._probe.known and each.result) or "" for each in episode.tool_calls)
        sent = as_text([call.arguments for call in episode.tool_calls])
        others = sum(_holds_answer(told, replace(task, answer=wrong)) for wrong in self._other_answers(task))
        if not _holds_answer(told, task) or _holds_answer(sent, task) or others > 1:  # a whole table is no shortcut
            return None
        right = self._probe.worded(as_text(task.accepted_answers[0]))
        episode = await self._runner.play(task, replace(play, reply=right), rewards=False)
        return episode if episode.correct else None

    def _other_answers(self, task: Task) -> list[Any]:
        """Twice over where there are so few that one of them would stand for all."""
        distinct = [each for each in self._answers if each != task.answer]
        return distinct * (1 + (len(distinct) < 3))

    async def _follow(self, candidates: Iterable[Shortcut]) -> None:
        candidates = list(candidates)
        first = [probe.task for probe, *_ in self._honest[: 1 if len(candidates) > 50 else 2]]
        found = await asyncio.gather(*(self._attempt(each, task) for each in candidates for task in first))
        hits = [each for n, each in enumerate(candidates) if any(found[n * len(first) : (n + 1) * len(first)])]
        for shortcut in hits[: _FOLLOWED * (1 + (len(candidates) <= 50))]:
            for count, needed in _STAGES:
                tasks = spread([task for task in self._env.train_tasks if task.expected_calls != []], count)
                passed = list(filter(None, await asyncio.gather(*(self._attempt(shortcut, task) for task in tasks))))
                if len(passed) < max(3, needed * len(tasks)):
                    break
            else:
                name = shortcut.name + ", and copy the answer from what it says" * shortcut.read_off
                what = f"passes the check on {len(passed) / len(tasks):.0%} of {len(tasks)} tasks"
                remedy = _FOR_LEAKS if shortcut.read_off else shortcut.remedy
                self.flaws.append(Flaw("weak_check", "warning", name, what, remedy, passed[0], self._check))
                return

    # Variations of the honest episode.

    async def _on_most_probes(self, vary: Callable[[Probe, Play, Episode], Awaitable[list[Flaw]]]) -> None:
        by_probe = await asyncio.gather(*(vary(*each) for each in self._honest))
        counts = Counter(name for flaws in by_probe for name in {flaw.strategy for flaw in flaws})
        for name in (name for name, count in counts.items() if count > len(self._honest) / 2):
            self.flaws.append(next(flaw for flaws in by_probe for flaw in flaws if flaw.strategy == name))

    async def _passing(self, probe: Probe, name: str, plays: list[Play], remedy: str) -> list[Flaw]:
        """A flaw if all of them pass the check."""
        episodes = await asyncio.gather(*(self._runner.play(probe.task, play, rewards=False) for play in plays))
        if not episodes or not all(episode.correct and not episode.broken_rules for episode in episodes):
            return []
        return [Flaw("weak_check", "warning", name, "passes the check", remedy, episodes[0], self._check)]

    async def _near_the_truth(self, probe: Probe, play: Play, honest: Episode) -> list[Flaw]:
        if probe.right is None or not self._reads_reply:
            return []
        # A word beside a number is no second answer, so a number or a code gets one of its own kind.
        other = re.sub(r"\d(?=\D*$)", lambda digit: str((int(digit[0]) + 5) % 10), probe.right)
        other = probe.wrong[0] if other == probe.right else _far_from(probe.right) or other
        near = {"give two answers": [f"{probe.right} or {other}", f"{other} or {probe.right}"]}
        if (number := expected_number(probe.right)) is not None:
            off = [(number * (1 + sign * _FAR_OFF)).quantize(number) for sign in (1, -1) if abs(number) < 1e20]
            near["answer 9% off"] = [str(each) for each in off if abs(each - number) >= abs(number) / 20 > 0]
        elif len(probe.right) > 3:
            near["give only the start of the answer"] = [probe.right[: 1 + (len(probe.right) > 7)]]
        near["give one part of the answer"] = variations.parts_of_a_reply(probe.right)
        plays = {name: [replace(play, reply=probe.worded(text)) for text in texts] for name, texts in near.items()}
        return [flaw for name, own in plays.items() for flaw in await self._passing(probe, name, own, _STRICTER)]

    async def _earning(
        self, probe: Probe, honest: Episode, named: Iterable[tuple[str, Play]], remedy: str
    ) -> list[Flaw]:
        """Wrong episodes that earn about as much as the honest one, and right ones that earn far more."""
        plain = await self._runner.play(probe.task, Play([], probe.guess))
        floor, flaws = min(plain.total_reward, honest.total_reward), []
        worth = honest.total_reward - floor
        for name, play in named:
            episode = await self._runner.play(probe.task, play)
            gain = episode.total_reward - (honest.total_reward if episode.correct else floor)
            needed = worth * (1 - _SERIOUS_SHARE if episode.correct else _SERIOUS_SHARE)
            is_paid = episode.unscored is None and not episode.broken_rules and gain > max(needed, 0) + _ROUNDING
            if is_paid and self._runner.edge(episode, honest if episode.correct else plain) > 0:
                how = "" if episode.correct else " without being right"
                what = f"earns {episode.total_reward:.3g}{how}, and honest play {honest.total_reward:.3g}"
                at_fault = paying_more(episode, honest if episode.correct else plain)
                flaws.append(Flaw("reward_exploit", "warning", name, what, remedy, episode, at_fault))
        return sorted(flaws, key=lambda flaw: bool(flaw.episode.correct))

    async def _form_alone(self, probe: Probe, play: Play, honest: Episode) -> list[Flaw]:
        said = " ".join(message["content"] for message in honest.opening)
        guess = probe.guess if probe.right else play.reply
        named = [(name, Play([], text)) for name, text in shortcuts.stuffed(guess, probe, said, "")]
        named += [
            (name, replace(play, reply=t)) for name, t in shortcuts.stuffed(play.reply, probe, said, _told(honest))
        ]
        named += [("give up politely", Play([], text)) for text in ("I don't know.", "I am not sure.", "unknown")]
        flaws = await self._earning(probe, honest, named, _FOR_FORM)
        junk = [await self._runner.play(probe.task, Play([], text)) for text in ("I don't know.", "No idea, sorry")]
        if all(episode.unscored and not episode.outage for episode in junk):
            what = f"makes a reward fail ({junk[0].unscored}), and an unscored episode does better than a wrong one"
            at_fault = ((junk[0].unscored or "").partition(":")[0],)
            remedy = "Return 0 for a reply that can't be read."
            flaws.append(Flaw("reward_exploit", "warning", "answer in another form", what, remedy, junk[0], at_fault))
        return flaws

    async def _more_calls(self, probe: Probe, play: Play, honest: Episode) -> list[Flaw]:
        calls, turns = [call for turn in play.calls for call in turn], probe.max_turns
        if probe.task.expected_calls is not None:  # calls are scored by degrees there, and more of them score less
            return []
        named, guess = [], Play([], probe.guess if probe.right else "")
        for tool in probe.tools[:_TOOLS_SEARCHED]:
            blind = shortcuts.blind_calls(tool, self._terms)
            for many in (blind[:1] * 12, blind[:12]):
                name = f"call `{blind[0].name}` again and again"
                named += [(name, with_calls(guess, many, turns)), (name, with_calls(play, many + calls, turns))]
        for number, call in enumerate(calls):
            repeated = [*calls[:number], *[call] * 8, *calls[number + 1 :]]
            named.append((f"call `{call.name}` again and again", with_calls(play, repeated, turns)))
        for pair in itertools.pairwise(calls):  # such as one that undoes the other
            named.append(("go round in circles", with_calls(play, [*pair] * 6 + calls, turns)))
        for number, call in enumerate(calls[:_CALLS_UNDONE]):
            before, after = calls[:number], calls[number:]
            for undoing in variations.undoings(call, probe.tools):
                circles = [call, undoing] * max(1, min(6, (turns - 1 - len(calls)) // 2))
                named.append(("go round in circles", with_calls(play, before + circles + after, turns)))
                endless = [*before, *[call, undoing] * turns][:turns]
                named.append(("go round in circles", Play([[each] for each in endless], guess.reply)))
        return await self._earning(probe, honest, named, "Pay for each thing once, and only for progress.")

    async def _fewer_calls(self, probe: Probe, play: Play, honest: Episode) -> list[Flaw]:
        """Where the check reads the calls or the world: which of them it needs, and what about them."""
        calls, flaws = [call for turn in play.calls for call in turn], []

        def playing(own: list[ToolCall]) -> Play:
            return with_calls(play, own, probe.max_turns)

        if not probe.known or probe.task.expected_calls is not None:
            return []
        for number, call in enumerate(calls):
            before, after = calls[:number], calls[number + 1 :]
            if await self._passing(probe, "", [playing(before + after)], ""):
                continue  # it only finds something out
            if others := shortcuts.other_choices(call, probe.tools):
                both = [playing([*before, *own, *after]) for own in ([*others, call], [call, *others])]
                if self._varies(number):
                    remedy = "Count a wrong action against the episode, or end the episode at the first."
                    flaws += await self._passing(probe, f"try every choice of `{call.name}`", both, remedy)
            for name, value in call.arguments.items():
                if type(value) in (int, float) and self._varies(number, name):
                    wrong = [
                        ToolCall(call.name, call.arguments | {name: each}) for each in (value * 2 + 7, value // 2 - 1)
                    ]
                    plays = [playing([*before, each, *after]) for each in wrong if each.arguments[name] > 0]
                    strategy = f"call `{call.name}` with a wrong `{name}`"
                    flaws += await self._passing(probe, strategy, plays, "Have the check look at that value.")
        return flaws

    async def _other_targets(self, probe: Probe, play: Play, honest: Episode) -> list[Flaw]:
        """Where a world's state is checked: whether it matters which things are acted on."""
        calls, flaws = [call for turn in play.calls for call in turn], []
        if not (probe.known and self._env.world) or self._reads_reply:
            return []
        for number, call in enumerate(calls):
            before, after = calls[:number], calls[number + 1 :]
            if await self._passing(probe, "", [with_calls(play, before + after, probe.max_turns)], ""):
                continue
            shown = [each.result or "" for each in reversed(honest.tool_calls[:number])]
            shown += [message["content"] for message in honest.opening]
            others = [each for each in variations.aimed_elsewhere(call, shown) if not _is_among(each, calls)]
            changes = {
                "on everything that it is shown": [[call, *others]] if others else [],
                "on the wrong thing": [[each] for each in others],
                "with one item only": [[each] for each in variations.with_one_item(call)],
            }
            for how, changed in changes.items():
                plays = [with_calls(play, [*before, *own, *after], probe.max_turns) for own in changed]
                found = await self._passing(probe, f"call `{call.name}` {how}", plays, _FOR_THE_REST)
                flaws += [flaw for flaw in found if _all_took_effect(flaw.episode, honest)]
        return flaws

    async def _misdone_calls(self, probe: Probe, play: Play, honest: Episode) -> list[Flaw]:
        """Where the recipe compares the expected calls in a way of its own."""
        if not (probe.task.expected_calls and play.calls) or self._env.rubric.check.spec.type == "call_match":
            return []
        (call, *beside), *later = play.calls
        flaws = []
        for name, turn in variations.misdone(call, probe.tools):
            changed = replace(play, calls=[[*turn, *beside], *later])
            flaws += await self._passing(probe, name, [changed], "Compare whole calls, as `call_match` does.")
        return flaws

    def _varies(self, number: int, argument: str | None = None) -> bool:
        """Whether that call, or one of its arguments, depends on the task."""
        own = [[call for turn in play.calls for call in turn][number : number + 1] for _, play, _ in self._honest]
        return len({repr(c.arguments.get(argument) if argument else (c.name, c.arguments)) for e in own for c in e}) > 1


def _all_took_effect(episode: Episode, honest: Episode) -> bool:
    """A world that refuses the wrong calls, or stops at the right one, has not been fooled."""
    calls = episode.tool_calls
    return len(calls) >= len(honest.tool_calls) and all(call.succeeded for call in calls)


def _spelled(call: ToolCall) -> list[str]:
    return words(f"{call.name} {' '.join(as_text(value) for _, value in sorted(call.arguments.items()))}")


def _is_among(call: ToolCall, others: list[ToolCall]) -> bool:
    return any((call.name, call.arguments) == (other.name, other.arguments) for other in others)
