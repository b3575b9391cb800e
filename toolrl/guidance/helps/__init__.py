"""The kinds of help, in the order that they are tried. A new one is a module here, and a line in `HELPS`."""

from toolrl.guidance.failure import Help
from toolrl.guidance.helps import examples, fork, grammar, reference, retry, search

HELPS: list[tuple[str, Help]] = [
    ("reference", reference.starts),
    ("search", search.starts),
    *[("retry", retry.starts), ("search", search.starts)] * 2,  # a conversation may go wrong more than once
    ("examples", examples.starts),
    ("grammar", grammar.starts),
    ("fork", fork.starts),
    ("search", search.starts),  # again, from the episodes that the others have added
]
