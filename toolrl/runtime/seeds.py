"""Seeds that depend only on what they are for, so that no order of events or resume can change a draw."""

import hashlib


def seed_of(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())
