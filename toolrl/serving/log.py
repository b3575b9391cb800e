"""The log of served exchanges, which `toolrl init --logs` reads, and the count of who answered them."""

import json
import os
import time
from collections import Counter
from pathlib import Path

from toolrl.endpoint.exchange import Answered
from toolrl.episode import Message
from toolrl.errors import InputError
from toolrl.runs.observer import Observer

_SECONDS_BETWEEN_NOTES = 5.0


def _as_openai(message: Message, is_target: bool = False) -> Message:
    """`weight: 0` is how OpenAI's fine-tuning files mark a reply that must not be imitated."""
    if message["role"] != "assistant":
        return message
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | ({"tool_calls": calls} if calls else {}) | {"weight": int(is_target)}


class ExchangeLog:
    """JSON Lines that only grow. Only a fallback's whole answer is marked for imitation, on the line that it ends."""

    def __init__(self, path: Path, observer: Observer) -> None:
        self._path = path
        self._observer = observer
        self._has_failed = False
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            # What people ask is private, so only its owner may read a new file.
            self._file = open(path, "a+b", buffering=0, opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
            size = self._file.seek(0, os.SEEK_END)
            self._is_mid_line = bool(size) and os.pread(self._file.fileno(), 1, size - 1) != b"\n"
        except OSError as error:
            raise InputError(f"--log: can't write to {path}: {error.strerror}.") from error

    def add(self, answered: Answered) -> None:
        """One write a line, so that a kill can spoil only the last. A full disk stops no answer."""
        if answered.request is None or answered.message is None:
            return
        is_target = answered.by == "fallback" and not answered.is_cut_off
        messages = [*map(_as_openai, answered.request.opening), _as_openai(answered.message, is_target)]
        record = {"messages": messages, "tools": answered.request.tools, "answered_by": answered.by}
        line = ("\n" * self._is_mid_line + json.dumps(record | {"confidence": answered.confidence}) + "\n").encode()
        try:
            self._is_mid_line = self._file.write(line) != len(line)
        except OSError as error:
            if not self._has_failed:
                self._observer.warn(f"Exchanges are not being logged: {self._path}: {error.strerror}.")
            self._has_failed = True

    def close(self) -> None:
        self._file.close()


class Tally:
    """Tells the observer the share that the model has kept, every few seconds at most."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._counts: Counter[str] = Counter()
        self._told_at = -_SECONDS_BETWEEN_NOTES
        self._told_of = 0

    def add(self, answered: Answered) -> None:
        self._counts[answered.by] += 1
        if time.monotonic() - self._told_at >= _SECONDS_BETWEEN_NOTES:
            self.tell()

    def tell(self) -> None:
        if (total := self._counts.total()) > self._told_of:
            self._observer.note("Kept", f"{self._counts['model'] / total:.0%} of {total:,} requests so far")
            self._told_at = time.monotonic()
            self._told_of = total
