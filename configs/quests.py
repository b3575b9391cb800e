"""Quests from TextWorld (Microsoft, MIT licence): generated text games, in which each command needs the one before.

A game takes about two seconds to generate and compile, so they are kept in the user's cache folder.
"""

import contextlib
import importlib.util
import json
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import platformdirs

_GAMES = platformdirs.user_cache_path("toolrl") / "textworld"
_SUBGOAL = re.compile(r"\(Step \d+ of \d+ is done\.\)$")


def _generate(folder: Path, seed: int, length: int) -> None:
    """Some seeds give no quest of that length, or one with a shortcut. Their `quest.json` holds null."""
    import textworld

    options, quest = textworld.GameOptions(), None
    options.seeds, options.nb_rooms, options.nb_objects, options.quest_length = seed, 4, 6, length
    options.grammar.include_adj = False
    _GAMES.mkdir(parents=True, exist_ok=True)
    partial = Path(tempfile.mkdtemp(dir=_GAMES))
    options.path = str(partial / "game.z8")
    try:
        game = textworld.generator.make_game(options)
        path = textworld.generator.compile_game(game, options)
        shortest = textworld.start(path, textworld.EnvInfos(policy_commands=True)).reset().policy_commands
        quest = {"prompt": game.objective, "commands": shortest} if len(shortest) == length else None
    except textworld.generator.QuestGenerationError:
        pass
    (partial / "quest.json").write_text(json.dumps(quest))
    with contextlib.suppress(OSError):  # another process has made the same game meanwhile
        partial.rename(folder)


def tasks(count: int, seed: int, length: int = 6, solved: int = 64) -> Iterator[dict[str, Any]]:
    """The first `solved` come with their walkthrough."""
    if importlib.util.find_spec("textworld") is None:
        raise ImportError('these tasks need TextWorld. In your clone of toolrl, run: pip install ".[textworld]"')
    number, made = seed * 100_000, 0
    while made < count:
        folder, number = _GAMES / f"{length}-{number}", number + 1
        if not folder.exists():
            print(f"Generating game {made + 1} of {count}", end="\r", file=sys.stderr)
            _generate(folder, number, length)
        if quest := json.loads((folder / "quest.json").read_text()):
            calls = [{"name": "play", "arguments": {"command": command}} for command in quest["commands"]]
            yield {"prompt": quest["prompt"], "game": folder.name, "walkthrough": calls if made < solved else None}
            made += 1


def subgoal(calls: list[dict[str, Any]]) -> int:
    """A turn reward: how many steps of the quest this turn reached for the first time."""
    return sum(bool(_SUBGOAL.search(call["result"] or "")) for call in calls)


class Quest:
    """One game, in TextWorld's own interpreter. It ends at the first command that brings the goal no nearer."""

    def __init__(self, game: str) -> None:
        import textworld

        wanted = textworld.EnvInfos(policy_commands=True, won=True, inventory=True)
        self._game = textworld.start(str(_GAMES / game / "game.z8"), wanted)
        start = self._game.reset()
        self._steps = self._left = len(start.policy_commands)
        self._inventory: str = start.inventory
        self.won = self.done = False

    def reset(self) -> str:
        """A quest may need a key that it doesn't name, because the player has it."""
        return self._inventory.strip()

    def play(self, command: str) -> str:
        """Type one command, such as `go north` or `take key`."""
        # The interpreter's own commands, such as `save` and `script`, would write files.
        if not re.fullmatch(
            r"(?i)(?!.*\b(save|restore|restart|script|transcript|quit|q|then)\b)[a-z0-9 '-]{1,100}", command
        ):
            raise ValueError("that is not a move in the game")
        state, _, self.done = self._game.step(command)
        self.won, left = bool(state.won), len(state.policy_commands)
        said = state.feedback.strip().partition("\n")[0]  # the rest describes the room, at length
        if self.won or 0 < left < self._left:
            self._left = left
            return f"{said} (Step {self._steps - left} of {self._steps} is done.)"
        self.done = True  # a small model seldom recovers, and its wandering would be most of a step's tokens
        return said

    def score(self) -> bool:
        return self.won

    def close(self) -> None:
        self._game.close()
