"""The manual's links lead somewhere, its commands parse, its recipes load, and its walk-throughs run."""

import json
import re
import shlex
from pathlib import Path

import pytest
from typer.main import get_command

import toolrl
from scripts import reference
from toolrl.cli import app
from toolrl.recipe.load import read_recipe
from toolrl.recipe.shipped import shipped_recipes

ROOT = Path(__file__).parents[1]
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def test_the_recipe_reference_is_in_step_with_the_code():
    assert reference.PAGE.read_text(encoding="utf-8") == reference.page(), "run: python scripts/reference.py"


def test_the_manual_stays_short():
    words = sum(len(page.read_text(encoding="utf-8").split()) for page in MANUAL if page != reference.PAGE)
    assert len(MANUAL) <= 14 and words <= 20_000


def test_every_command_and_flag_is_documented():
    text = (ROOT / "docs/commands.md").read_text(encoding="utf-8")
    for name, command in get_command(app).commands.items():
        flags = [flag for parameter in command.params for flag in parameter.opts if flag.startswith("--")]
        assert [word for word in (f"toolrl {name}", *flags) if word not in text] == []


def test_every_public_name_exists():
    assert all(getattr(toolrl, name).__name__ == name for name in toolrl.__all__)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


@each_page
def test_commands_parse_and_their_shipped_recipes_load(page):
    commands = [line.partition(" > ")[0] for block in blocks(page, "sh") for line in block.splitlines()]
    lines = [shlex.split(command, comments=True) for command in commands]
    for program, name, *words in (line for line in lines if len(line) > 1):
        if program == "toolrl" and not name.startswith("--"):
            given = get_command(app).commands[name].make_context(name, words).params
            if given.get("recipe") in shipped_recipes():
                toolrl.load_recipe(given["recipe"], given["overrides"] or ())
    assert all((ROOT / line[0]).is_file() for line in lines if line and line[0].startswith("scripts/"))


@each_page
def test_recipes_load(page):
    from toolrl.yaml_document import Document, to_yaml

    for block in blocks(page, "yaml"):
        shown = Document.parse(block, "docs").value
        tasks = {"tasks": {"path": "tasks.csv", "reference": "steps"}}
        env = {} if "envs" in shown else {"env": tasks | shown.get("env", {})}
        read_recipe(to_yaml({"model": "a/b"} | shown | env), Path("recipe.yaml"), check_files=False)


def write_the_guides_files(project):
    guide = ROOT / "docs/guide.md"
    project.write("tools.py", blocks(guide, "python")[0])
    rows = [f"What does item {n} cost?,{100 + n * 7 % 900}" for n in range(40)]
    project.write("questions.csv", "\n".join([blocks(guide, "csv")[0].splitlines()[0], *rows]))
    project.write("logs.jsonl", "".join(blocks(guide, "json")[0].replace("Oslo", f"Town{n}") for n in range(20)))
    return guide


def test_the_user_in_python_passes_its_own_example(project):
    page = ROOT / "docs/tools.md"
    write_the_guides_files(project)
    project.write("guest.py", blocks(page, "python")[0])
    (shown,) = [block for block in blocks(page, "yaml") if "guest.py" in block]
    tasks = project.tasks([{"prompt": f"Price item {name}.", "item": n} for n, name in enumerate("abcdefghijkl")])
    rest = f"  tasks: {json.dumps(tasks)}\n  tools: [tools.py:price]\nmodel: {project.base['model']['name']}\n"
    report = toolrl.dry_run(toolrl.load_recipe(project.write("config.yaml", shown + rest), ["train.audit=false"]))
    assert [example.correct for example in report.envs[0].examples] == [True]


@pytest.mark.slow
def test_the_guides_two_paths_run_to_a_chat(project, plain_model):
    guide = write_the_guides_files(project)
    small = [f"model={plain_model}", "generation.max_new_tokens=8", "train.steps=1", "train.audit=false"]
    lines = [shlex.split(line, comments=True)[1:] for block in blocks(guide, "sh")[1:-1] for line in block.splitlines()]
    for words in lines:
        options = [word for each in small for word in ("--set", each)] if words[0] in ("train", "rollout") else []
        ended = project.run(*words, *options, input="Hello\n")
        assert ended.returncode == 0, (words, ended.stderr[-2000:])
        if words[:2] == ["init", "--tasks"]:
            project.write("config.yaml", blocks(guide, "yaml")[0])
    assert [words[0] for words in lines].count("chat") == 2
