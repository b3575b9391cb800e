"""Draws one of many allowed tokens from vLLM, whose GPU runner dies on a list of over 1,024."""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from toolrl.engines.base import Completion, GenerationRequest
from toolrl.runtime.seeds import seed_of

_MOST_ALLOWED = 1024
_MOST_REDRAWS = 32


async def generate_allowed(
    generate: Callable[[GenerationRequest], Awaitable[Completion]], request: GenerationRequest
) -> Completion:
    """Inside a JSON string nearly every token is allowed. So it draws freely, and bans each miss in turn.

    That is an exact sample of the allowed ones. A model that keeps missing gets the first of them, the commonest.
    """
    if request.allowed is None or len(request.allowed) <= _MOST_ALLOWED:
        return await generate(request)
    allowed = set(request.allowed)
    misses: tuple[int, ...] = ()
    while len(misses) < _MOST_REDRAWS:
        completion = await generate(replace(request, allowed=None, missed=misses, seed=seed_of(request.seed, *misses)))
        if completion.ids[0] in allowed:
            return completion
        misses += (completion.ids[0],)
    return await generate(replace(request, allowed=request.allowed[:_MOST_ALLOWED]))
