"""The recipes that come with toolrl."""

from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def shipped_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(CONFIGS.glob("*.yaml"))}


def summary(path: Path) -> str:
    """A shipped recipe's first line says what it does."""
    return path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
