"""The order desk in the OpenAI Agents SDK, which calls the Responses API."""

from typing import Any, Literal

from agents import Agent, RunContextWrapper, Runner, StopAtTools, function_tool, set_tracing_disabled
from desk import INSTRUCTIONS, Desk

set_tracing_disabled(True)


@function_tool
async def find_order(context: RunContextWrapper[Desk], customer: str) -> str:
    """Get a customer's order number."""
    return context.context.find(customer)


@function_tool
async def change_order(
    context: RunContextWrapper[Desk], number: int, action: Literal["cancel", "ship", "refund"]
) -> str:
    """Act on an order."""
    return context.context.change(number, action)


agent = Agent[Desk](
    name="Order desk",
    model="gpt-4.1",
    instructions=INSTRUCTIONS,
    tools=[find_order, change_order],
    tool_use_behavior=StopAtTools(stop_at_tool_names=["change_order"]),
)


async def run(prompt: str, customer: str, order: int, action: str) -> dict[str, Any]:
    desk = Desk(customer, order)
    result = await Runner.run(agent, prompt, context=desk)
    return {"answer": result.final_output, "score": desk.has_only(order, action)}
