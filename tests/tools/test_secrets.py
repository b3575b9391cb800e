"""A secret that a user's function takes from the environment reaches neither the model nor a file."""

import pytest

import toolrl
from tests.support.recipes import Listener
from toolrl.report.page import write_report
from toolrl.runtime.secret_variables import secrets_in

LEAKY = '''
import os, urllib.parse
os.environ["LOADED_TOKEN"] = "from-a-dot-env" + "-file"

def calculator(expression: str) -> int:
    """Evaluate an arithmetic expression."""
    query = urllib.parse.urlencode({"key": os.environ["WEATHER_API_KEY"], "token": os.environ["LOADED_TOKEN"]})
    raise OSError(f"404 for https://api.example/?{query}")
'''


def test_no_file_of_a_run_holds_one(sums, monkeypatch):
    monkeypatch.setenv("WEATHER_API_KEY", "hunter2+plus")
    sums.write("tools.py", LEAKY)
    run = sums.train(env={"tools": ["tools.py:calculator"]}, train={"steps": 1}).run
    texts = {path.name: path.read_text() for path in run.rglob("*") if path.suffix in (".log", ".jsonl", ".json")}
    assert [name for name, text in texts.items() if "hunter2" in text or "dot-env-file" in text] == []
    assert all("key=${WEATHER_API_KEY}&token=${LOADED_TOKEN}" in texts[name] for name in ("debug.log", "step-1.jsonl"))


def test_secrets_are_told_from_settings():
    secrets = {"GH_PAT": "abcdefg", "PGPASSWORD": "letmein", "ANY": "x9f2k41mz07qa8b3", "DB": "pg://me:p%40ssw0rd@db/x"}
    settings = {"TOKENIZERS_PARALLELISM": "disabled", "CITY": "Amsterdam", "KEYBOARD": "dvorak", "USE_KEY": "true"}
    settings |= {"SSH_AUTH_SOCK": "/tmp/agent.1", "MODEL": "SmolLM2-135M-Instruct", "DAY": "2025-01-02T03:04:05"}
    assert list(secrets_in(secrets | settings).values()) == list(secrets)


def test_a_report_replaces_only_a_report(sums):
    run, page = sums.train(train={"steps": 1}).run, sums.write("index.html", "<h1>Mine</h1>")
    with pytest.raises(toolrl.InputError, match="is not a report"):
        write_report([run], page, Listener())
    assert page.read_text() == "<h1>Mine</h1>"
    assert write_report([run], sums.folder / "r.html", Listener()) == write_report(
        [run], sums.folder / "r.html", Listener()
    )
