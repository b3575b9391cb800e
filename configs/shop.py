"""A shop's order desk. An order can be changed only by its number, which takes a call to find."""

import random
from collections.abc import Iterator
from typing import Any

_SYLLABLES = ("ka", "lo", "mi", "ra", "ten", "vo", "su", "dan", "el", "bri")
_REQUESTS = {
    "cancelled": (
        "Cancel the order of {customer}.",
        "Please cancel the order placed by {customer}.",
        "{customer} wants to cancel.",
    ),
    "shipped": (
        "Ship the order of {customer}.",
        "Please ship the order placed by {customer}.",
        "{customer} has paid, so ship it.",
    ),
}


def _account(rng: random.Random) -> str:
    return rng.choice(_SYLLABLES) + rng.choice(_SYLLABLES) + str(rng.randint(10, 99))


def tasks(count: int, seed: int) -> Iterator[dict[str, Any]]:
    rng = random.Random(seed)
    for _ in range(count):
        customer, wanted = _account(rng), rng.choice(list(_REQUESTS))
        prompt = rng.choice(_REQUESTS[wanted]).format(customer=customer)
        yield {"prompt": prompt, "customer": customer, "wanted": wanted, "order": rng.randint(1000, 9999)}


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

    def cancel_order(self, number: int) -> str:
        """Cancel an order."""
        return self._change(number, "cancelled")

    def ship_order(self, number: int) -> str:
        """Ship an order."""
        return self._change(number, "shipped")

    def _change(self, number: int, status: str) -> str:
        if number not in self._numbers.values():
            raise LookupError("no such order")
        self.changed[number] = status
        self.done = True
        return status

    def score(self, order: int, wanted: str) -> bool:
        return self.changed == {order: wanted}
