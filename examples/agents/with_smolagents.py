"""The order desk in smolagents, which rewrites its history for each request. It traces nothing unless instrumented."""

from typing import Any

from desk import INSTRUCTIONS, Desk
from smolagents import LogLevel, OpenAIModel, ToolCallingAgent, tool

model = OpenAIModel("gpt-4.1")


def run(prompt: str, customer: str, order: int, action: str) -> dict[str, Any]:
    desk = Desk(customer, order)

    @tool
    def find_order(customer: str) -> str:
        """Get a customer's order number.

        Args:
            customer: Their name.
        """
        return desk.find(customer)

    @tool
    def change_order(number: int, action: str) -> str:
        """Act on an order.

        Args:
            number: The order's.
            action: cancel, ship or refund.
        """
        return desk.change(number, action)

    agent = ToolCallingAgent([find_order, change_order], model, instructions=INSTRUCTIONS, verbosity_level=LogLevel.OFF)
    return {"answer": agent.run(prompt), "score": desk.has_only(order, action)}
