"""One conversation, as each kind of client would log it."""

import json

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Today's weather.", "parameters": PARAMETERS}


def openai(city="Tromsø"):
    calls = [
        {"id": f"c{n}", "type": "function", "function": {"name": "weather", "arguments": json.dumps({"city": each})}}
        for n, each in enumerate((city, "Oslo"))
    ]
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": f"{city} or Oslo?"}]},
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "c1", "content": "sun"},
        {"role": "tool", "tool_call_id": "c0", "content": [{"type": "text", "text": "snow"}]},
        {"role": "assistant", "content": "Oslo.", "tool_calls": None},
        {"role": "user", "content": "Thanks"},
        {"role": "assistant", "content": "Welcome."},
    ]
    return {"messages": messages, "tools": [{"type": "function", "function": WEATHER}]}


def anthropic(city="Tromsø"):
    uses = [{"type": "tool_use", "id": each, "name": "weather", "input": {"city": each}} for each in (city, "Oslo")]
    results = [
        {"type": "tool_result", "tool_use_id": k, "content": v} for k, v in {city: "snow", "Oslo": "sun"}.items()
    ]
    said = [f"{city} or Oslo?", [{"type": "thinking", "thinking": "hm"}, *uses], results, "Oslo.", "Thanks", "Welcome."]
    return {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [{"role": ("user", "assistant")[n % 2], "content": each} for n, each in enumerate(said)],
        "tools": [{"name": "weather", "description": "Today's weather.", "input_schema": PARAMETERS}],
    }


def sharegpt(city="Tromsø"):
    calls = json.dumps([{"name": "weather", "arguments": {"city": each}} for each in (city, "Oslo")])
    said = [("system", "Be brief."), ("human", f"{city} or Oslo?"), ("function_call", calls), ("observation", "snow")]
    said += [("observation", "sun"), ("gpt", "Oslo."), ("human", "Thanks"), ("gpt", "Welcome.")]
    return {"messages": [{"from": who, "value": text} for who, text in said], "tools": json.dumps([WEATHER])}


def visit(number):
    """Three exchanges: a question back, a call with a value from each of the user's messages, and thanks."""
    arguments = json.dumps({"day": "2019-03-05", "town": f"Town{number}"})  # not in the schema's order
    messages = [
        {"role": "system", "content": "Today is 2019-03-01."},
        {"role": "user", "content": f"A visit in Town{number}, please."},
        {"role": "assistant", "content": "Which day?"},
        {"role": "user", "content": "The 5th."},
        {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "book", "arguments": arguments}}]},
        {"role": "tool", "tool_call_id": "c", "content": json.dumps({"doctor": "Dr Ames", "number": 700 + number})},
        {"role": "assistant", "content": f"You see Dr Ames on the 5th. Your number is {700 + number}."},
        {"role": "user", "content": "Thanks."},
        {"role": "assistant", "content": "You are welcome."},
    ]
    parameters = {"type": "object", "properties": {"town": {"type": "string"}, "day": {"type": "string"}}}
    return {"messages": messages, "tools": [{"name": "book", "description": "Book a visit.", "parameters": parameters}]}
