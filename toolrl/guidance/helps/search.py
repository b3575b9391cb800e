"""Help from search: the calls that it found are forced, and the model writes whatever must follow them."""

from dataclasses import replace

from toolrl.chat.quotes import quote_apart
from toolrl.envs.replay import names_its_calls
from toolrl.episode import Episode, Turn
from toolrl.errors import InputError
from toolrl.guidance.failure import Failure
from toolrl.guidance.search.conversation import ConversationSearch
from toolrl.rollout.policies import Start

_LONGEST_REPLY = 60  # characters


async def starts(failure: Failure) -> list[Start]:
    """Some successes are luck, so several are played, and the model's likeliest is the one that is imitated."""
    expected = failure.task.expected_calls
    # Where no call is right there is nothing to find, and where any is, what it found would be nonsense.
    if failure.search is None or (expected is not None and not (expected and names_its_calls(failure.task))):
        return []
    try:
        if isinstance(failure.search, ConversationSearch):
            return await _mended(failure, failure.search)
        return [_start(failure, tried) for tried in await failure.search.improve(failure.episodes)]
    except InputError:  # the chat template refuses it
        return []


async def _mended(failure: Failure, search: ConversationSearch) -> list[Start]:
    """The conversation up to the call that was mended. What was said after that may no longer be true."""
    base = failure.furthest
    if (found := await search.mend(base)) is None:
        return []
    number, calls = found
    turn = replace(base.turns[number], calls=calls)
    chat = failure.context.chat
    ids = [part for each in chat.ids_of(turn, failure.env.schemas(failure.task)) for part in quote_apart(chat, each)]
    return [Start(forced=(*(each.output_ids for each in base.turns[:number]), ids))]


def _turns_to_force(tried: Episode) -> list[Turn]:
    """The reply is forced only where the last result passes the check as it stands, and is as short as an answer."""
    return [turn for turn in tried.turns if turn.calls or (tried.correct and len(turn.content) <= _LONGEST_REPLY)]


def is_whole(tried: Episode) -> bool:
    return bool(tried.correct) and len(_turns_to_force(tried)) == len(tried.turns)


def _start(failure: Failure, tried: Episode) -> Start:
    tools = failure.env.schemas(failure.task)
    turns = _turns_to_force(tried)
    forced = tuple(failure.context.chat.ids_of(_with_thinking(failure, n, turn), tools) for n, turn in enumerate(turns))
    return Start(forced=forced, examples=not (is_whole(tried) or failure.knows_the_form))


def _with_thinking(failure: Failure, number: int, turn: Turn) -> Turn:
    """A model that reasons makes its call after the reasoning that it wrote for that turn, which takes no loss."""
    own = (each.turns[number] for each in failure.episodes if len(each.turns) > number)
    alike = (each for each in own if each.reasoning and bool(each.calls) == bool(turn.calls) and not each.cut_off)
    return replace(turn, reasoning=next((each.reasoning for each in alike), ""))
