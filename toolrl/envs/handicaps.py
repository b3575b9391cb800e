"""Ways to take a model's tools from it. If it is still right, it was not using them."""

import random
import re
import string
from typing import Literal

Handicap = Literal["no_tools", "corrupted_results"]


def corrupted(result: str) -> str:
    """The same shape with other content: every digit and letter changes, apart from a JSON object's keys."""
    rng = random.Random(result.encode(errors="replace"))

    def other(match: re.Match[str]) -> str:
        if len(character := match[0]) > 1:
            return character
        kind = "123456789" if character.isdigit() else string.ascii_lowercase
        changed = rng.choice(kind.replace(character.lower(), ""))
        return changed.upper() if character.isupper() else changed

    return re.sub(r'"\w{1,100}"\s?:|[^\W_]', other, result)
