"""Holds a `wikisql` run against the gold calls that it never saw: how much of what it imitated was luck."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table

from toolrl.display.text import make_console
from toolrl.runtime.workers.jobs import load_ref

_RECIPE_CODE = Path(__file__).parents[1] / "configs" / "wikisql.py"
_AGGREGATES = (None, "max", "min", "count", "sum", "avg")
Arguments = dict[str, Any]


def _of_recipe(name: str) -> Any:
    return load_ref(f"{_RECIPE_CODE}:{name}")


def _as_asked(value: object, question: str) -> str:
    """In the question's letter case, as a model would copy it."""
    text = str(value).removesuffix(".0") if isinstance(value, float) else str(value)
    at = question.lower().find(text.lower())
    return question[at : at + len(text)] if at >= 0 else text


def _gold_by_prompt(source: str, split: str) -> dict[str, Arguments]:
    read = _of_recipe("_rows")
    headers = {each["id"]: list(map(str.lower, each["header"])) for each in read(source, f"{split}.tables.jsonl")}
    gold = {}
    for row in read(source, f"{split}.jsonl"):
        header, sql, question = headers[row["table_id"]], row["sql"], row["question"]
        where = {header[at]: ("", ">", "<")[sign] + _as_asked(value, question) for at, sign, value in sql["conds"]}
        aggregate = {"aggregate": _AGGREGATES[sql["agg"]]} if sql["agg"] else {}
        gold[f"Columns: {' | '.join(header)}\n{question}"] = {"column": header[sql["sel"]], "where": where} | aggregate
    return gold


def tasks(count: int, seed: int, source: str, split: str) -> Iterator[dict[str, Any]]:
    """The recipe's tasks, with the gold call in the column `gold`, for a warm start to imitate."""
    gold = _gold_by_prompt(source, split)
    for task in _of_recipe("tasks")(count, seed, source, split):
        yield task | {"gold": [{"name": "query", "arguments": gold[task["prompt"]]}]}


def _difference(made: Arguments, gold: Arguments) -> str:
    plain, value = _of_recipe("_plain"), _of_recipe("_value")

    def conditions(call: Arguments) -> set[tuple[str, str, Any]]:
        signs = {name: text[0] if text.startswith((">", "<")) else "" for name, text in call["where"].items()}
        return {(plain(name), sign, value(call["where"][name].removeprefix(sign))) for name, sign in signs.items()}

    if not conditions(made) <= conditions(gold):
        return "Another condition"
    if plain(made["column"]) != plain(gold["column"]):
        return "Another column"
    if conditions(made) != conditions(gold):
        return "A condition left out"
    return "The gold call" if made.get("aggregate") == gold.get("aggregate") else "Another aggregate, or none"


def luck(
    run: Annotated[Path, typer.Argument(help="A run of the recipe `wikisql`.")],
    source: Annotated[str, typer.Argument(help="WikiSQL's archive, or a folder with its files.")],
) -> None:
    """Count a run's questions, and how the calls that it imitated differ from the gold ones."""
    gold = _gold_by_prompt(source, "train")
    lines = (line for file in run.glob("episodes/step-*.jsonl") for line in file.read_text().splitlines())
    episodes = list(map(json.loads, lines))
    kinds = Counter(
        _difference(each["turns"][0]["calls"][0]["arguments"], gold[each["prompt"]])
        for each in episodes
        if each["origin"] == "guided" and each["correct"] and each["turns"][0]["advantage"]
    )
    table = Table("Imitated calls", "Count", "Share", title=f"{len({each['task'] for each in episodes})} questions")
    for kind, count in kinds.most_common():
        table.add_row(kind, str(count), f"{count / kinds.total():.1%}")
    make_console(False).print(table)
