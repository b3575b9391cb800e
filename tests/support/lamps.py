"""Requests so plain that a tiny model learns them in seconds."""

TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "", "parameters": {"type": "object", "properties": {}}},
    }
    for name in ("on", "off", "dim")
]
WORDS = {"on": "light up", "off": "kill", "dim": "SOFTEN THE GLOW OF"}


def lamp_tasks(rng, count, names):
    chosen = zip(rng.choices(names, k=count), rng.sample(range(1000, 9999), count), strict=True)
    return [
        {"prompt": f"{number} {WORDS[name]}", "calls": [{"name": name, "arguments": {}}]} for name, number in chosen
    ]
