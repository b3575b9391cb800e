"""The converters and worlds of `wikisql` and `alchemy`, on files in their makers' layout."""

import io
import json
import tarfile

import toolrl
from tests.support.recipes import call


def played(project, recipe, option, place, *episodes):
    changes = [f"model={project.base['model']['name']}", "train={steps: 1}"]
    changes += [f"env.{key}.options.{option}={place}" for key in ("tasks", "eval_tasks")]
    script = project.write("s.jsonl", "".join(json.dumps({"task": 0, "replies": each}) + "\n" for each in episodes))
    return toolrl.play(toolrl.load_recipe(recipe, changes), script)


def test_wikisql_reads_the_official_archive_and_hides_the_gold_query(project):
    table = {"id": "t", "header": ["Team", "Wins"], "rows": [["Nan", 3], ["Owls", "1,200"], ["Foxes", 7]]}
    questions = [
        {"table_id": "t", "question": "None?", "sql": {"sel": 0, "agg": 0, "conds": [[0, 0, "Bats"]]}},
        {"table_id": "t", "question": "Most wins under 100?", "sql": {"sel": 1, "agg": 1, "conds": [[1, 2, 100]]}},
    ]
    with tarfile.open(archive := project.folder / "data.tar.bz2", "w:bz2") as file:
        for split in ("train", "test"):
            for name, rows in ((f"{split}.jsonl", questions), (f"{split}.tables.jsonl", [table])):
                data, member = "\n".join(map(json.dumps, rows)).encode(), tarfile.TarInfo(f"data/{name}")
                member.size = len(data)
                file.addfile(member, io.BytesIO(data))
    replies = [[call("query", column="wins", where={"Wins": "<100"}, aggregate=each)] for each in ("max", "min")]
    right, wrong = played(project, "wikisql", "source", archive, *replies)
    assert (right.correct, wrong.correct, right.task.columns["expected"]) == (True, False, [7])
    assert right.task.prompt == "Columns: team | wins\nMost wins under 100?" and "sql" not in right.task.columns


def test_alchemy_gives_one_instruction_a_turn_and_ends_at_a_wrong_state(project):
    for split in ("train", "test"):
        project.write(f"alchemy-{split}.tsv", "a\t1:gg 2:r\tpour 2 into 1\t1:ggr 2:_\tmix it\t1:bbb 2:_\n")
    pour = call("pour", source=2, target=1)
    episodes = [pour, call("mix", beaker=1)], [pour, call("drain", beaker=1, units=1), call("mix", beaker=1)]
    right, wrong = played(project, "alchemy", "folder", project.folder, *episodes)
    assert right.opening[-1]["content"].endswith("two green #1, one red #2\npour 2 into 1")
    assert right.tool_calls[0].result == "two green one red #1, empty #2\nmix it"
    assert right.correct and not wrong.correct and [turn.reward for turn in wrong.turns] == [0.2, 0]
