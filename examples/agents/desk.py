"""The shop's order desk, which every agent here works at. An order can be changed only by its number."""

import random

INSTRUCTIONS = "You run an order desk."


class Desk:
    """The orders that one request is about. A real agent would reach a database here."""

    def __init__(self, customer: str, order: int) -> None:
        others = random.Random(order).sample(range(1000, 10000), 20)
        self._numbers = {f"guest{n}": number for n, number in enumerate(others)} | {customer: order}
        self._changed: dict[int, str] = {}

    def find(self, customer: str) -> str:
        return str(self._numbers.get(customer, "Error: no such customer"))

    def change(self, number: int, action: str) -> str:
        if number not in self._numbers.values():
            return "Error: no such order"
        self._changed[number] = action
        return "Done."

    def has_only(self, order: int, action: str) -> bool:
        return self._changed == {order: action}
