import gzip
import json
import resource

import pytest

from tests import fuzz
from tests.support.recipes import call
from toolrl.chat.calls import JSON_IN_TAGS, XML_PARAMETERS


@pytest.mark.parametrize("target", fuzz.TARGETS)
def test_damaged_input_is_read_or_refused(target, tmp_path):
    assert sum(fuzz.accepted(target, seed, tmp_path) for seed in range(150)) > 5


@pytest.mark.parametrize("seed", [1012668, 1021063], ids=["no sheet", "Parquet that is not UTF-8"])
def test_what_fuzzing_has_found_is_refused(seed, tmp_path):
    assert not fuzz.accepted("tasks", seed, tmp_path)


def capped():
    resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9,) * 2)


def aliases(first):
    return f"a0: &a0 {first}\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 12))


def endless_row(path):
    path.write_bytes(gzip.compress(b'{"prompt": "') + gzip.compress(b"x" * 10**7) * 300)


def sparse(path):
    with path.open("wb") as file:
        file.truncate(5 * 10**9)


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("big.yaml", lambda: "#" * 2_000_001, "over 2,000,000 bytes"),
        ("deep.yaml", lambda: "a: " + "[" * 70 + "]" * 70, "64 levels"),
        ("laughs.yaml", lambda: aliases("x"), "200,000 values"),
        ("long.yaml", lambda: aliases("x" * 10**5), "10,000,000 characters"),
        ("wide.csv", lambda: "prompt,answer\nq," + "x" * 10_000_001, "row 2: the row is over 10,000,000"),
        ("deep.jsonl", lambda: '{"prompt": "q", "answer": ' + "[" * 200 + "]" * 200 + "}", "more than 100 deep"),
        ("long.jsonl", lambda: json.dumps({"prompt": "a " * 10**6, "answer": 1}), "1,999,999 characters"),
        ("bomb.jsonl.gz", endless_row, "a row is over 10,000,000"),
        ("huge.json", sparse, "over 4 GB"),
    ],
)
@pytest.mark.slow
def test_past_a_limit_is_a_clear_refusal_within_2_gb(project, name, content, reason):
    content(project.folder / name) if content in (endless_row, sparse) else project.write(name, content())
    recipe = name if name.endswith("yaml") else project.recipe(env={"tasks": name})
    ended = project.run("rollout", recipe, "--dry-run", preexec_fn=capped)
    assert (ended.returncode, "Traceback" in ended.stderr) == (2, False) and reason in ended.stderr


@pytest.mark.parametrize(
    ("syntax", "text", "reason"),
    [
        (JSON_IN_TAGS, call("f", a="x" * 500_000), "over 500,000 bytes"),
        (JSON_IN_TAGS, call("f") * 257, "at most 256 calls"),
        (JSON_IN_TAGS, call("f", a=json.loads("[" * 65 + "]" * 65)), "too deeply"),
        (XML_PARAMETERS, "<tool_call><function=f><parameter=a>" * 2000, "at most 256 calls"),
    ],
    ids=["size", "count", "depth", "unclosed"],
)
def test_a_call_past_a_limit_is_the_models_error(syntax, text, reason):
    turn = syntax.parse(text, [])
    assert reason in turn.problem and not turn.calls
