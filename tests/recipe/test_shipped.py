"""Every shipped recipe and example trains, with a tiny model, on its own URLs' paths served on loopback."""

import functools
import http.server
import io
import json
import re
import shutil
import subprocess
import sys
import tarfile
import threading
from pathlib import Path

import pytest

import toolrl
from tests.support import tiny
from tests.support.recipes import public_data
from toolrl.recipe.shipped import shipped_recipes

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
EXAMPLES = ["examples/logs.yaml", "examples/skills.yaml", "examples/agents/shop.yaml"]
NEED_AN_EXTRA = ("mcp", "textworld")
GORILLA = "ShishirPatil/gorilla/6ea57973c7a6097fd7c5915698c54c17c5b1b6c8"
# Where each source keeps its files, and the local copy of that folder.
SOURCES = {
    f"{GORILLA}/berkeley-function-call-leaderboard/bfcl_eval/data": "bfcl",
    "junzeye/neural-meaning-representation/f0b5357bce8816c36c5219e34f4116497d1bcc55/rlong": "scone",
    "openai/grade-school-math/3101c7d5/grade_school_math/data": "gsm8k",
    "nelson-liu/lost-in-the-middle/29b8a6d0/qa_data": "nq-open-oracle",
    "monologg/JointBERT/00324f60/data/snips": "snips",
    "lerocha/chinook-database/7f677725/ChinookDatabase/DataSources": "chinook",
    "arkilpatel/SVAMP/689d7cca/data/mawps-asdiv-a_svamp": "svamp",
    "arkilpatel/SVAMP/689d7cca/SVAMP.json": "svamp/SVAMP.json",
}
WIKISQL = "salesforce/WikiSQL/raw/7857cfd8aefcc9823245c370f9e39ecd55745ea6/data.tar.bz2"
DIALOGUES = "google-research-datasets/dstc8-schema-guided-dialogue/e852981a"


def write_dialogues(root):
    """The data set's own layout, in which a dialogue's id starts with its file's number."""
    source = Path(public_data("sgd/Services_1"))
    for split in ("train", "test"):
        (root / split).mkdir(parents=True)
        shutil.copy(source / "schema.json", root / split)
        by_file = {}
        for dialogue in json.loads((source / f"{split}.json").read_bytes()):
            by_file.setdefault(int(dialogue["dialogue_id"].partition("_")[0]), []).append(dialogue)
        for number, dialogues in by_file.items():
            (root / split / f"dialogues_{number:03}.json").write_text(json.dumps(dialogues))


def write_wikisql(path):
    """The official archive's layout, with one table."""
    table = '{"id": "t", "header": ["name", "age"], "rows": [["ann", 3], ["bo", 4]]}\n'
    question = (
        '{{"table_id": "t", "question": "{} age {}?", "sql": {{"sel": 1, "agg": 0, "conds": [[0, 0, "ann"]]}}}}\n'
    )
    path.parent.mkdir(parents=True)
    with tarfile.open(path, "w:bz2") as archive:
        for split in ("train", "test"):
            questions = "".join(question.format(split, n) for n in range(20))
            for name, text in {f"{split}.tables.jsonl": table, f"{split}.jsonl": questions}.items():
                member = tarfile.TarInfo(f"data/{name}")
                member.size = len(text)
                archive.addfile(member, io.BytesIO(text.encode()))


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The recipes, with their hosts replaced, and a tiny model with room for their prompts."""
    folder = tmp_path_factory.mktemp("clone")
    for path, local in SOURCES.items():
        (folder / "web" / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / "web" / path).symlink_to(public_data(local))
    write_wikisql(folder / "web" / WIKISQL)
    write_dialogues(folder / "web" / DIALOGUES)
    tiny.save(folder / "model", tiny.model("llama", max_position_embeddings=8192), tiny.tokenizer())
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder / "web")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for name in ("configs", "examples"):
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("node_modules"))
        for recipe in folder.glob("*/**/*.yaml"):
            text = re.sub(r"https://[\w.]*github[\w.]*/", f"http://127.0.0.1:{server.server_port}/", recipe.read_text())
            recipe.write_text(text)
        command = [sys.executable, folder / "examples/make_logs.py", public_data("chinook/Chinook_Sqlite.sqlite")]
        (folder / "examples/logs.jsonl").write_bytes(subprocess.run(command, capture_output=True, check=True).stdout)
        yield folder
        server.shutdown()


def small(clone, name):
    recipe = toolrl.load_recipe(clone / name)
    changes = [f"model.name={clone / 'model'}", "model.dtype=float32", "model.device=cpu", "generation.engine=local"]
    changes += ["generation.max_new_tokens=8", "generation.max_thinking_tokens=null", "generation.max_context=8192"]
    changes += ["train.steps=2", "train.tasks_per_step=2", "train.group_size=2", "train.audit=false"]
    changes += ["train.max_staleness=0", "eval={tasks: 2, validation_tasks: 2}"]
    changes += ["train.minutes=null"]
    if recipe.warm_start:  # one pass over a few tasks
        changes += ["env.tasks.limit=24", "warm_start.epochs=1", "warm_start.share=null"]
        changes += ["warm_start.logs.limit=3"] * bool(recipe.warm_start.logs)
    if "textworld" in name:  # each game takes seconds to compile
        changes += ["env.tasks.count=4", "env.eval_tasks.count=2"]
    return toolrl.load_recipe(clone / name, changes)


@pytest.mark.parametrize("name", [f"configs/{name}.yaml" for name in shipped_recipes()] + EXAMPLES)
def test_it_trains_for_two_steps(clone, name, tmp_path):
    run = toolrl.train(small(clone, name), tmp_path / "run").run
    assert (run / "checkpoints/step-2").is_dir() and (run / "final").is_dir()


BASE_ONLY = """
import sys
from importlib import metadata
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

def closure(name, extras, found):
    for needed in map(Requirement, metadata.requires(name) or ()):
        key = canonicalize_name(needed.name), *sorted(needed.extras)
        if key not in found and (not needed.marker or any(needed.marker.evaluate({"extra": e}) for e in ("", *extras))):
            found.add(key)
            closure(needed.name, needed.extras, found)
    return found

base = {key[0] for key in closure("toolrl", (), {("toolrl",)})}
for module, owners in metadata.packages_distributions().items():
    if module not in sys.modules and not base & set(map(canonicalize_name, owners)):
        sys.modules[module] = None

import toolrl
from toolrl.envs.environment import open_environments
for path in sys.argv[1:]:
    with open_environments(toolrl.load_recipe(path).environments) as envs:
        print(len(envs[0].train_tasks))
"""


def test_their_data_loads_with_only_the_base_installs_packages(clone, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    paths = [clone / f"configs/{name}.yaml" for name in shipped_recipes() if name not in NEED_AN_EXTRA]
    ended = subprocess.run([sys.executable, "-c", BASE_ONLY, *paths], capture_output=True, text=True)
    assert [int(count) > 0 for count in ended.stdout.split()] == [True] * len(paths), ended.stderr
