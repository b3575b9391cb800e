"""The kinds of help, in the order that they are tried. A new one is a module here, and a line in `HELPS`."""

from toolrl.guidance.failure import Help
from toolrl.guidance.helps import examples, fork, grammar, reference, retry, search

HELPS: list[tuple[str, Help]] = [
    ("reference", reference.starts),
    ("search", search.starts),
    ("examples", examples.starts),
    ("grammar", grammar.starts),
    ("fork", fork.starts),
    ("retry", retry.starts),
    ("search", search.starts),  # again, from the episodes that the others have added
    ("retry", retry.starts),  # a conversation may go wrong more than once
    ("search", search.starts),
]
