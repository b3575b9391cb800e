import asyncio

from toolrl.engines.base import GenerationRequest


def generate(engine, prompts, max_tokens=12, stops=(600,), temperature=1.0, seeds=None, hints=(), **rules):
    async def one(number, prompt):
        seed = seeds[number] if seeds else number
        with engine.episode(number):
            return await engine.generate(
                GenerationRequest(number, prompt, max_tokens, frozenset(stops), temperature, seed, hints, **rules)
            )

    async def together():
        return await asyncio.gather(*(one(number, prompt) for number, prompt in enumerate(prompts)))

    return asyncio.run(together())
