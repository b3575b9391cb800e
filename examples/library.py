"""A small library's tools: an MCP server, or with a port a FastAPI service. A loan is written to loans.txt."""

import sys
from pathlib import Path
from typing import Any, Literal

_TITLES = "Dune, Emma, Ulysses, Beloved, Walden, Middlemarch, Dracula, Kindred, Persuasion, Solaris, Rebecca, Ivanhoe"
BOOKS = [{"book_id": 301 + 7 * n, "title": title, "shelf": "ABC"[n % 3]} for n, title in enumerate(_TITLES.split(", "))]


def list_books() -> list[dict[str, Any]]:
    """List all the books."""
    return BOOKS


def find_book(title: str) -> dict[str, Any]:
    """Look a book up by its title."""
    if found := [book for book in BOOKS if book["title"] == title]:
        return found[0]
    raise LookupError("no such book")


def lend_book(book_id: int, days: int, speed: Literal["normal", "express"] = "normal") -> str:
    """Lend a book."""
    with Path(__file__).with_name("loans.txt").open("a") as loans:
        print(book_id, days, speed, file=loans)
    return "Lent."


if sys.argv[1:]:
    import uvicorn
    from fastapi import FastAPI

    app = FastAPI()
    app.get("/books")(list_books)
    app.get("/books/{title}")(find_book)
    app.post("/books/{book_id}/loans")(lend_book)
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="critical")
else:
    from mcp.server import MCPServer
    from mcp.types import ToolAnnotations

    server = MCPServer("library", log_level="CRITICAL")
    for read in (list_books, find_book):
        server.tool(annotations=ToolAnnotations(read_only_hint=True))(read)
    server.tool()(lend_book)
    server.run()
