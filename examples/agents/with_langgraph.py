"""The order desk in LangGraph, on Chat Completions."""

from typing import Any, Literal

from desk import INSTRUCTIONS, Desk
from langchain.agents import create_agent
from langchain.tools import ToolRuntime, tool
from langchain_openai import ChatOpenAI
from langsmith import tracing_context


@tool
def find_order(customer: str, runtime: ToolRuntime[Desk]) -> str:
    """Get a customer's order number."""
    return runtime.context.find(customer)


@tool(return_direct=True)
def change_order(number: int, action: Literal["cancel", "ship", "refund"], runtime: ToolRuntime[Desk]) -> str:
    """Act on an order."""
    return runtime.context.change(number, action)


graph = create_agent(ChatOpenAI(model="gpt-4.1", temperature=0), [find_order, change_order], system_prompt=INSTRUCTIONS)


def run(prompt: str, customer: str, order: int, action: str) -> dict[str, Any]:
    desk = Desk(customer, order)
    with tracing_context(enabled=False):
        result = graph.invoke({"messages": [{"role": "user", "content": prompt}]}, context=desk)
    return {"answer": result["messages"][-1].text, "score": desk.has_only(order, action)}
