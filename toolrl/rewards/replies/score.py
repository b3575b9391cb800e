"""A reply's score, from 0 to 1, with the reasons for all that it lost."""

import statistics

from toolrl.episode import Episode, ReplyScore, Turn
from toolrl.rewards.base import OutcomeReward
from toolrl.rewards.replies.facts import Fact, Known
from toolrl.rewards.replies.wording import asks, content_stems, refuses, sentences, stems
from toolrl.tasks.records import word_breaks

# What is kept of the score for each fault. A false fact costs most, as it does the most harm.
_INVENTED = 0.25
_UNFOUNDED = 0.6
_EXTRA = 0.8
_NO_QUESTION = 0.7
_NEEDLESS_QUESTION = 0.95
_OTHER_OUTCOME = 0.8
_OTHER_WORDS = 0.4  # with no fact to go by, and no word in common with the log
_OLD_FACT = 0.5  # what a fact that was given in an earlier reply counts for
_MOST_NEW_WORDS = 3  # in a sentence that gives a fact, or asks
_LONGEST = 2.5  # times the logged reply's words, and
_SPARE_WORDS = 15


def _quoted(facts: list[Fact]) -> str:
    return ", ".join(f'"{fact.text[:60]}"' for fact in facts[:5])


def _unfounded(reply: str, facts: list[Fact], familiar: set[str]) -> list[str]:
    """Its sentences in words that neither the log nor the conversation has. Without a fact, a few of those suffice."""
    found = []
    for sentence in sentences(reply):
        words = content_stems(sentence[0])
        has_fact = any(sentence.start() <= fact.start < sentence.end() for fact in facts if fact.is_sure)
        new = len(words - familiar)
        is_mostly_new = words and not has_fact and 2 * new >= len(words)
        if (is_mostly_new and not asks(sentence[0])) or new > _MOST_NEW_WORDS:
            found.append(sentence[0].strip())
    return found


def _against_the_log(reply: str, logged: str, said: list[Fact], has_facts: bool, known: Known) -> ReplyScore:
    """What is left after comparing all but their facts."""
    score = ReplyScore()
    if asks(logged) and not asks(reply):
        score.lose(_NO_QUESTION if has_facts else 0.0, "it doesn't ask, where the log does")
    if asks(reply) and not asks(logged):
        score.lose(_NEEDLESS_QUESTION if has_facts else _OTHER_WORDS, "it asks, where the log doesn't")
    if refuses(reply) != refuses(logged):
        reason = "it refuses, where the log doesn't" if refuses(reply) else "the log refuses, and it doesn't"
        score.lose(_OTHER_OUTCOME if has_facts else _OTHER_WORDS, reason)
    for sentence in _unfounded(reply, said, known.stems | stems(logged) | stems(" ".join(fact.text for fact in said))):
        score.lose(_UNFOUNDED, f'nothing supports "{sentence[:60]}"')
    most = _LONGEST * len(word_breaks(logged)) + _SPARE_WORDS
    if (length := len(word_breaks(reply))) > most:
        score.lose(most / length, "it is far longer than the log's")
    if not has_facts:
        ours = stems(reply)
        theirs = stems(logged)
        shared = len(ours & theirs) / max(1, len(ours), len(theirs))
        score.lose(min(1.0, _OTHER_WORDS + shared * 1.2), "its words are not the log's")
    return score


def score_reply(reply: str, known: Known, logged: str | None = None, answer: str = "") -> ReplyScore:
    """With no `logged` reply, it need only invent nothing, and give the facts of the task's `answer`."""
    if not word_breaks(reply):
        return ReplyScore(0.0, ["it is empty"])
    if logged is None:
        known.accept(answer)
    else:
        known.expect(logged)
    said = known.facts_in(reply)
    allowed = known.facts_in(answer if logged is None else logged)
    wanted = [fact for fact in allowed if fact.is_sure and known.holds(fact)]
    others = [fact for fact in said if fact.is_sure and not fact.is_in(allowed)]
    score = ReplyScore() if logged is None else _against_the_log(reply, logged, said, bool(wanted), known)
    if missing := [fact for fact in wanted if not fact.is_in(said)]:
        worth = {fact: _OLD_FACT if known.is_old(fact) else 1.0 for fact in wanted}
        score.lose(1 - sum(map(worth.__getitem__, missing)) / sum(worth.values()), f"it leaves out {_quoted(missing)}")
        score.missing += [fact.text for fact in missing]
    if invented := [fact for fact in others if not known.holds(fact)]:
        score.lose(_INVENTED ** len(invented), f"it invents {_quoted(invented)}")
        score.invented += [fact.text for fact in invented]
    if extra := [fact for fact in others if logged is not None and known.holds(fact)]:
        score.lose(_EXTRA ** len(extra), f"it adds {_quoted(extra)}")
    return score


def _is_reply(turn: Turn) -> bool:
    return not (turn.calls or turn.malformed)


def _by_turn(episode: Episode, logged: str | None) -> list[ReplyScore]:
    known = Known()
    for message in episode.opening or episode.task.messages:
        known.hear(message)
    scores = []
    for turn in episode.turns:
        if turn.cut_off:
            scores.append(ReplyScore(0.0, ["it is cut off"]))
        elif _is_reply(turn):
            answers = episode.task.accepted_answers[:1] if turn is episode.turns[-1] else []
            scores.append(score_reply(turn.content, known, logged, "".join(map(str, answers))))
        results = [{"role": "tool", "content": call.result} for call in turn.calls if call.result]
        for message in (turn.to_message(), *(turn.observations or results)):
            known.hear(message)
    return scores


def score_replies(episode: Episode) -> ReplyScore | None:
    """The mean over its replies. None if it has none, and none was due."""
    logged = episode.task.logged
    if logged and logged[-1].calls:
        return None
    has_replies = any(map(_is_reply, episode.turns))
    scores = _by_turn(episode, logged[-1].content if logged else None) if has_replies else []
    if logged and not scores:
        return ReplyScore(0.0, ["it doesn't get as far as a reply"])
    if logged and episode.task.expected_calls and not episode.tool_calls:
        return ReplyScore(0.0, ["it replies without the call"], scores[0].invented)
    if not scores:
        return None
    reasons = list(dict.fromkeys(reason for each in scores for reason in each.reasons))
    invented = [fact for each in scores for fact in each.invented]
    missing = [fact for each in scores for fact in each.missing]
    return ReplyScore(statistics.fmean(each.value for each in scores), reasons, invented, missing)


class Reply(OutcomeReward):
    """From 0 to 1 for replies that give the log's facts, invent none, and ask where it asks. It needs no judge."""

    def score(self, episode: Episode) -> float:
        found = episode.reply or score_replies(episode)
        return found.value if found else 0.0
