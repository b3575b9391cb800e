"""A warehouse's MCP server, and questions about its stock."""

import random
import zlib
from collections.abc import Iterator

_QUESTIONS = ("How many of part {} are in stock?", "What is the stock of {}?", "Count the units of part {}.")


def stock(part: str) -> int:
    """Get the number of units of a part."""
    return 100 + zlib.crc32(part.encode()) % 900


def write_off(part: str) -> str:
    """Remove a part from the books."""
    return f"{part} is written off."


def tasks(count: int, seed: int) -> Iterator[dict[str, str]]:
    rng = random.Random(seed)
    for number in rng.sample(range(10_000, 10_000 + 30 * count), count):
        part = f"{rng.choice('ABCDEF')}{number}"
        yield {"prompt": rng.choice(_QUESTIONS).format(part), "answer": str(stock(part))}


if __name__ == "__main__":
    from mcp.server import MCPServer
    from mcp.types import ToolAnnotations

    server = MCPServer("warehouse", log_level="WARNING")
    server.add_tool(stock, annotations=ToolAnnotations(read_only_hint=True))
    server.add_tool(write_off, annotations=ToolAnnotations(destructive_hint=True))
    server.run()
