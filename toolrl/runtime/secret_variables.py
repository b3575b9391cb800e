"""Which variables of the environment hold secrets. A user's function may read any of them, and put it in an error."""

import contextlib
import re
from collections.abc import Mapping
from urllib.parse import unquote, urlsplit

_SECRET_NAME = re.compile(
    r"(?:KEY|TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|COOKIE|SIGNATURE|WEBHOOK)(?:_|\d*$)"
    r"|(?:^|_)(?:PASS|PAT|AUTH|BEARER|DSN|APP_?ID)(?:_|$)",
    re.IGNORECASE,
)
# Whatever its name: a long run of letters and digits that is no word, version or path.
_RANDOM = re.compile(r"(?=.*(?=[A-Za-z0-9]{12})(?:[A-Za-z]*\d+[A-Za-z]+\d|\d+[A-Za-z]+\d))[\w+/=.~-]{16,}")
_SHORTEST = 6  # Shorter values are settings such as `true`, and striking those out would garble results.
_LONGEST = 8192


def secrets_in(variables: Mapping[str, str]) -> dict[str, str]:
    """The variables' names, by the secret values."""
    found = {}
    for name, value in variables.items():
        if not _SHORTEST <= len(value) <= _LONGEST or value.startswith(("/", "~/", "./")):
            continue
        if _SECRET_NAME.search(name) or _RANDOM.fullmatch(value):
            found[value] = name
        with contextlib.suppress(ValueError):
            if len(password := urlsplit(value).password or "") >= _SHORTEST:
                found[unquote(password)] = name
    return found
