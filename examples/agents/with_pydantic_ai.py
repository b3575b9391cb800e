"""The order desk in Pydantic AI, which calls the Responses API. It traces nothing unless it is instrumented."""

from typing import Any, Literal

from desk import INSTRUCTIONS, Desk
from pydantic_ai import Agent, RunContext

agent = Agent("openai-responses:gpt-4.1", deps_type=Desk, instructions=INSTRUCTIONS)


@agent.tool
def find_order(context: RunContext[Desk], customer: str) -> str:
    """Get a customer's order number."""
    return context.deps.find(customer)


@agent.tool
def change_order(context: RunContext[Desk], number: int, action: Literal["cancel", "ship", "refund"]) -> str:
    """Act on an order."""
    return context.deps.change(number, action)


async def run(prompt: str, customer: str, order: int, action: str) -> dict[str, Any]:
    desk = Desk(customer, order)
    result = await agent.run(prompt, deps=desk)
    return {"answer": result.output, "score": desk.has_only(order, action)}
