"""A shop's order desk. An order can be changed only by its number, which takes a call to find."""

import random
from collections.abc import Iterator
from typing import Any, Literal, get_args

Action = Literal["cancel", "ship", "refund"]

_SYLLABLES = ("ka", "lo", "mi", "ra", "ten", "vo", "su", "dan", "el", "bri")
_REQUESTS = (
    "Please {action} the order of {customer}.",
    "Find what {customer} ordered and {action} it.",
    "{customer} has an order that we must {action}.",
    "Can you {action} the order placed by {customer}?",
)


def _account(rng: random.Random) -> str:
    return rng.choice(_SYLLABLES) + rng.choice(_SYLLABLES) + str(rng.randint(10, 99))


def tasks(count: int, seed: int) -> Iterator[dict[str, Any]]:
    rng = random.Random(seed)
    for _ in range(count):
        task = {"customer": _account(rng), "action": rng.choice(get_args(Action)), "order": rng.randint(1000, 9999)}
        yield task | {"prompt": rng.choice(_REQUESTS).format(**task)}


def found_order(calls: list[dict[str, Any]], order: int) -> bool:
    """A turn reward: this turn looked up the right order."""
    return any(call["name"] == "find_order" and call["result"] == str(order) for call in calls)


class Shop:
    """One instance an episode. The parameters of `__init__` and `score` are columns of the task."""

    def __init__(self, customer: str, order: int) -> None:
        rng = random.Random(order)
        self._numbers = {_account(rng): rng.randint(1000, 9999) for _ in range(20)} | {customer: order}
        self.changed: dict[int, str] = {}
        self.done = False

    def find_order(self, customer: str) -> int:
        """Get a customer's order number."""
        if customer not in self._numbers:
            raise LookupError("no such customer")
        return self._numbers[customer]

    def change_order(self, number: int, action: Action) -> str:
        """Act on an order."""
        if number not in self._numbers.values():
            raise LookupError("no such order")
        self.changed[number] = action
        self.done = True
        return "Done."

    def score(self, order: int, action: str) -> bool:
        return self.changed == {order: action}
