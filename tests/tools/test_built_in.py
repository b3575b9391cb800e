import pytest

from tests.support.recipes import call
from tests.support.servers import running_children
from toolrl.errors import ToolError
from toolrl.tools.calculator import calculate


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("5120+786", "5906"),
        ("98376/4099", "24"),
        ("0.1+0.2", "0.3"),
        ("2^10", "1024"),
        ("7 × -3", "-21"),
        ("sqrt(16)", "4"),
    ],
)
def test_the_calculator(expression, result):
    assert calculate(expression) == result


@pytest.mark.parametrize(
    "expression",
    ["7**7**7**7", "3999999**3999999", "1/0", "'a'*9", "().__class__", "1<<9**9", "(-8)**0.5", "", "9" * 5000],
)
def test_the_calculator_refuses(expression):
    with pytest.raises(ToolError):
        calculate(expression)


def test_search_ranks_passages_and_drops_those_that_do_not_match(project):
    project.write(
        "corpus.csv",
        "title,text\nFjords,Norway has fjords and more fjords\nCheese,Norway has brown cheese\nTea,It is hot\n",
    )
    tool = {"type": "search", "corpus": {"path": "corpus.csv", "text": "{title}: {text}"}, "k": 50}
    found = project.calls(tool, *(call("search", query=query) for query in ("cheese in Norway", "zebra", "")))
    assert [each.result for each in found] == [
        "Cheese: Norway has brown cheese\n\nFjords: Norway has fjords and more fjords",
        "No results.",
        "No results.",
    ]


def run_python(project, *programs):
    tool = {"type": "python", "timeout": 1, "max_memory_mb": 16}
    return project.calls(tool, *(call("python", code=code) for code in programs))


def test_python_gives_what_is_printed_and_the_last_value(project):
    calls = run_python(project, "x = 6\nprint('hei')\nx * 7", "x", "def f(:", "pass")
    assert [each.result for each in calls] == ["hei\n42", None, None, "No output."]
    assert calls[1].error.startswith("NameError") and calls[2].error.startswith("SyntaxError")


def test_python_is_limited_and_has_no_files_or_network(project):
    secret = project.write("secret.txt", "hidden")
    programs = [
        "while True: pass",
        "x = [0] * 10**9",
        f"open({str(secret)!r}).read()",
        "import socket",
        "import os\nos.environ['PATH']",
    ]
    *refused, fine = run_python(project, *programs, "while True: print('x' * 999)", "1 + 1")
    assert all(each.error for each in refused) and fine.result == "2"
    assert "Timeout" in refused[0].error and "Memory" in refused[1].error
    assert running_children() == []
