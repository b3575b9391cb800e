"""One-step word problems whose numbers are too long for a small model to do unaided."""

import random
from collections.abc import Iterator
from typing import Any

from toolrl.tasks.generators.wordings import varied_wording

_TRAINING = {
    "+": [
        "What is {a} plus {b}?",
        "Add {a} and {b}.",
        "Compute {a} + {b}.",
        "Find the sum of {a} and {b}.",
        "Increase {a} by {b}.",
        "A shop sold {a} pens in May and {b} in June. How many did it sell in all?",
        "A tank holds {a} litres and {b} more are poured in. How many litres are there now?",
    ],
    "-": [
        "What is {a} minus {b}?",
        "Take {a} and subtract {b}.",
        "Compute {a} - {b}.",
        "Find the difference between {a} and {b}.",
        "Decrease {a} by {b}.",
        "A depot had {a} boxes and shipped {b}. How many are left?",
        "A fund of {a} dollars loses {b} dollars. How much remains?",
    ],
    "*": [
        "What is {a} times {b}?",
        "Multiply {a} by {b}.",
        "Compute {a} * {b}.",
        "Find the product of {a} and {b}.",
        "There are {a} crates with {b} apples each. How many apples are there?",
        "A hall has {a} rows of {b} seats. How many seats does it have?",
    ],
    "/": [
        "What is {a} divided by {b}?",
        "Divide {a} by {b}.",
        "Compute {a} / {b}.",
        "Split {a} coins equally among {b} people. How many does each get?",
    ],
}
# For measuring only: no shipped recipe trains on these.
_UNSEEN = {
    "+": [
        "How much do {a} and {b} make together?",
        "Give the total of {a} and {b}.",
        "A town of {a} people gains {b} newcomers. What is its population?",
    ],
    "-": [
        "How much is {a} less {b}?",
        "Reduce {a} by {b}.",
        "A library owns {a} books and lends out {b}. How many stay on the shelves?",
    ],
    "*": [
        "Work out {a} multiplied by {b}.",
        "Tell me {a} x {b}.",
        "A press prints {a} pages an hour for {b} hours. How many pages is that?",
    ],
    "/": [
        "Give the quotient of {a} and {b}.",
        "Work out {a} over {b}.",
        "{a} eggs are divided into {b} equal batches. How big is a batch?",
    ],
}
WORDINGS = {"training": _TRAINING, "unseen": _UNSEEN}
_NEW_SHARE = 0.8  # of the `varied` wordings. The rest are the `training` ones.


def generate(count: int, seed: int, wordings: str = "training") -> Iterator[dict[str, Any]]:
    if wordings not in (*WORDINGS, "varied"):
        raise ValueError(f"`wordings` must be one of {', '.join(WORDINGS)}, varied")
    choices = [(operator, text) for operator, texts in WORDINGS.get(wordings, _TRAINING).items() for text in texts]
    rng = random.Random(seed)
    for _ in range(count):
        operator, text = rng.choice(choices)
        if wordings == "varied" and rng.random() < _NEW_SHARE:
            text = varied_wording(operator := rng.choice("+-*/"), rng)
        a, b = (rng.randint(100, rng.choice((999, 9999))) for _ in range(2))
        if operator == "-":
            a, b = max(a, b), min(a, b)
        elif operator == "/":
            a *= b
        answer = {"+": a + b, "-": a - b, "*": a * b, "/": a // b}[operator]
        yield {"prompt": text.format(a=a, b=b), "answer": str(answer), "expression": f"{a}{operator}{b}"}
