"""The report, in Chromium."""

import contextlib
import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import toolrl
from tests.support.logs import visit
from tests.support.recipes import Listener
from toolrl.report.page import write_report

HOSTILE = "</script><script>window.ran = 1</script><img src=x onerror='window.ran = 1'>"
_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextlib.contextmanager
def opened(path):
    """Fails if the page makes a request or an error, or runs a run's text."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=_QUIET).new_page()
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", errors.append)
        page.on("console", lambda message: errors.append(message.text) if message.type == "error" else None)
        expect.set_options(timeout=60_000)
        page.goto(path.as_uri())
        yield page
        assert (requests, errors, page.evaluate("window.ran")) == ([path.as_uri()], [], None)


def test_it_shows_results_curves_findings_and_episodes_as_text(sums):
    tasks = sums.tasks([{"prompt": f"Question {n} {HOSTILE}", "answer": 4} for n in range(40)], "hostile.jsonl")
    run = sums.train(env={"tasks": tasks, "system": HOSTILE}, train={"audit": True}, eval={"every": 1}).run
    other = sums.train("<b>other").run
    assert sums.run("report", run, other, "--out", "report.html").returncode == 0
    with opened(sums.folder / "report.html") as page:
        expect(page.locator(".big")).to_have_count(2)
        expect(page.locator("canvas")).to_have_count(8)
        expect(page.locator("main")).to_contain_text("measured with different tasks")
        expect(page.locator(".finding").first).to_contain_text("constant_answer")
        page.get_by_label("Kind").select_option("Training")
        page.get_by_label("Search the text").fill("onerror")
        trained = sum(len(sums.episodes(f"step-{step}")) for step in (1, 2))
        expect(page.locator(".count")).to_have_text(f"1 to 20 of {trained}")
        expect(page.locator(".list .episode[open]")).to_contain_text(HOSTILE)
        expect(page.locator(".list .episode[open]")).to_contain_text("advantage")
        page.get_by_text("Older").click()
        expect(page.locator(".list .episode")).to_have_count(trained - 20)
        assert page.locator("main img, main script, main b").count() == 0


def test_of_100000_episodes_only_a_page_is_laid_out_and_any_can_be_found(project):
    (episode,) = project.play(["7"])
    (project.folder / "run/episodes").mkdir(parents=True)
    project.write("run/run.json", '{"format_version": 1}')
    for step in range(1, 101):
        lines = [json.dumps(episode.to_json() | {"prompt": f"[{step} {n}]"}) for n in range(1000)]
        project.write(f"run/episodes/step-{step}.jsonl", "\n".join([*lines, "damaged"] if step == 3 else lines))
    listener = Listener()
    assert write_report([project.folder / "run"], project.folder / "report.html", listener) == 100_000
    assert "step-3.jsonl, line 1001" in listener.warnings[0]
    with opened(project.folder / "report.html") as page:
        expect(page.locator(".count")).to_have_text("1 to 20 of 100,000")
        assert page.locator("main *").count() < 1000
        page.get_by_label("Search the text").fill("[37 512]")
        expect(page.locator(".list")).to_contain_text("step 37")


def test_it_overwrites_no_other_file(project):
    with pytest.raises(toolrl.InputError, match="not a report"):
        write_report([project.folder], project.folder / "tasks.jsonl", Listener())


def test_a_run_on_logs_opens_on_the_trained_model_with_whole_conversations_and_a_loss_curve(project):
    tasks = project.tasks([visit(n) for n in range(30)], "logs.jsonl") | {"conversations": "messages"}
    project.base["env"] = {"tasks": tasks, "holdout": 0.2}
    sections = {"warm_start": {"epochs": 1}, "train": {"steps": 0, "audit": False}, "generation": {"max_new_tokens": 4}}
    write_report([project.train(**sections).run], project.folder / "report.html", Listener())
    with opened(project.folder / "report.html") as page:
        expect(page.locator(".warm canvas")).to_have_count(1)
        expect(page.locator(".big")).to_contain_text("score")
        expect(page.locator("table").first).to_contain_text("Calls match")
        expect(page.locator("table").first).to_contain_text("Replies' score")
        first = page.locator(".list .episode[open]")
        expect(first).to_contain_text("held-out after the warm start")
        for earlier in ("A visit in Town", "Which day?", "book(", "Dr Ames", "Thanks."):
            expect(first).to_contain_text(earlier)
        expect(page.locator("main")).not_to_contain_text("No step has finished")
