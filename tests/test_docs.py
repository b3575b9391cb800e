import re
from pathlib import Path

import pytest
from typer.main import get_command

import toolrl
from scripts import reference
from toolrl.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_recipe_reference_is_in_step_with_the_code():
    assert reference.PAGE.read_text(encoding="utf-8") == reference.page(), "run: python scripts/reference.py"


def test_every_command_and_flag_is_documented():
    text = (ROOT / "docs/commands.md").read_text(encoding="utf-8")
    for name, command in get_command(app).commands.items():
        flags = [flag for parameter in command.params for flag in parameter.opts if flag.startswith("--")]
        assert [word for word in (f"toolrl {name}", *flags) if word not in text] == []


def test_every_public_name_exists():
    assert all(getattr(toolrl, name).__name__ == name for name in toolrl.__all__)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
