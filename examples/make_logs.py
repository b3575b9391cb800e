"""Prints 200 OpenAI-style conversations about a SQLite file: `python examples/make_logs.py DATABASE > logs.jsonl`.

They stand in for a large model's logs. The questions and queries come from templates, and the results from the data.
"""

import itertools
import json
import sys
from typing import Any

from toolrl.tasks.generators.sql_questions import generate

_PARAMETERS = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
_TOOL = {"type": "function", "function": {"name": "sql", "description": "Run a query.", "parameters": _PARAMETERS}}


def conversation(task: dict[str, Any]) -> dict[str, Any]:
    function = {"name": "sql", "arguments": json.dumps({"query": task["sql"]})}
    messages = [
        {"role": "developer", "content": "Query the database, then answer."},
        {"role": "user", "content": task["prompt"]},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "c1", "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": "c1", "content": str(task["answer"])},
        {"role": "assistant", "content": str(task["answer"])},
    ]
    return {"messages": messages, "tools": [_TOOL]}


if __name__ == "__main__":
    for each in itertools.islice(generate(count=200, seed=0, database=sys.argv[1]), 200):
        print(json.dumps(conversation(each)))
