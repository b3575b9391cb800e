"""Secrets, which reach the services that need them and never a file, a prompt or the terminal."""

import functools
import html
import os
import re
from typing import Any, ClassVar
from urllib.parse import quote_plus

from toolrl.errors import InputError
from toolrl.runtime.secret_variables import secrets_in

VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}")
# Striking out a value such as "1" would garble every result, and hide nothing worth hiding.
_SHORTEST_SECRET = 4


@functools.cache
def _spellings(secret: str) -> re.Pattern[str]:
    """Any of its characters may come back escaped, as JSON, Python, a URL or HTML would have it, even twice over."""

    def spelled(character: str) -> str:
        code, units = ord(character), character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
        encoded = [
            "".join(rf"%(?:25)?{byte:02x}" for byte in character.encode(errors="surrogateescape")),
            "".join(rf"\\{{1,4}}u{unit}" for unit in units),
            rf"\\{{1,4}}x{code:02x}|&#0*{code};|&#x0*{code:x};",
        ]
        named = {html.escape(character), quote_plus(character), character, repr(character)[1:-1].removeprefix("\\")}
        escapes = "" if character.isalnum() else r"\\{0,7}"
        plain = "|".join(map(re.escape, sorted(named, key=len, reverse=True)))
        return f"(?:(?i:{'|'.join(encoded)})|{escapes}(?:{plain}))"

    return re.compile("".join(map(spelled, secret)))


class Secrets:
    """Fills in `${VARIABLE}`s at the last moment. Strikes those, and the environment's other secrets, from results."""

    _names: ClassVar[dict[str, str]] = {}  # by value. Shared, so that the debug log hides any command's.

    def fill(self, text: str) -> str:
        return VARIABLE.sub(lambda match: self._value(match[1]), text)

    def fill_values(self, value: Any) -> Any:
        """Fill in every text inside a mapping or a list."""
        if isinstance(value, dict):
            return {key: self.fill_values(member) for key, member in value.items()}
        if isinstance(value, list):
            return [self.fill_values(member) for member in value]
        return self.fill(value) if isinstance(value, str) else value

    def _value(self, name: str) -> str:
        value = os.environ.get(name)
        if not value:
            raise InputError(f"The recipe uses ${{{name}}}, which is not set. Run: export {name}=...")
        self.add(value, name)
        return value

    def add(self, value: str, name: str) -> None:
        if len(value) >= _SHORTEST_SECRET:
            self._names[value] = name

    def add_environment(self) -> None:
        self._names.update(secrets_in(os.environ) | self._names)

    def hide(self, text: str) -> str:
        for value in sorted(self._names, key=len, reverse=True):
            text = _spellings(value).sub(f"${{{self._names[value]}}}", text)
        return text
