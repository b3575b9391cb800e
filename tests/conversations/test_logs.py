"""Learning a conversation from logs: what is paid, computed, saved and shown."""

import json
import statistics

import pytest

import toolrl
from tests.support.logs import visit
from tests.support.recipes import call
from toolrl.chat.quotes import AFTER_A_QUOTE
from toolrl.evaluation.evaluate import Evaluation
from toolrl.evaluation.failures import cause_of, group_failures
from toolrl.recipe.schema import WarmStart
from toolrl.recipe.starter_logs import from_logs
from toolrl.rollout.context import open_context
from toolrl.rollout.script import Conversation
from toolrl.rollout.task_sampler import TaskSampler
from toolrl.runs.best import score
from toolrl.tasks.records import LeftOut
from toolrl.training.sft_data import logged_episodes, tokenized_rows

RIGHT = call("book", town="Town0", day="2019-03-05")
ASKS, CALLS, THANKS = 0, 1, 2


@pytest.fixture
def visits(project):
    tasks = project.tasks([visit(n) for n in range(30)], "logs.jsonl") | {"conversations": "messages"}
    project.base["env"] = {"tasks": tasks, "holdout": 0.2}
    return project


def test_a_reply_is_paid_for_what_it_says_though_the_calls_match(visits):
    replies = ["Booked: Dr Ames, March 5th, number 700.", "Nothing found. Try the Ritz, rent is $5."]
    good, bad = visits.play(*([RIGHT, each] for each in replies), task=CALLS)
    assert good.correct and bad.correct and (good.total_reward, bad.total_reward) == (2, 1)
    assert [each["kind"] for each in group_failures([good, bad])] == ["invented_fact"]
    asks, babbles = visits.play(["What day would you like?"], ["Your visit is booked. Bananas."], task=ASKS)
    assert asks.total_reward > 0.5 and babbles.total_reward == 0 and babbles.correct


def test_declining_pays_less_than_trying_and_the_headline_shows_it(visits):
    def played(*replies):
        return [visits.play([reply], task=task)[0] for task, reply in enumerate(replies)]

    never = played("Which day?", "Which day?", "You are welcome.")
    always = played(*[call("book", town="Elsewhere")] * 3)
    assert sum(each.total_reward for each in never[:2]) <= 0 < sum(each.total_reward for each in always[:2])
    metrics = Evaluation.of(never).metrics
    assert metrics["accuracy"].mean == pytest.approx(2 / 3) and metrics["accuracy_call_expected"].mean == 0
    assert metrics["score"].mean == pytest.approx(statistics.fmean([0, 1, metrics["reply_score"].mean]))


def test_training_meets_as_many_turns_with_a_call_as_without(visits):
    with open_context(toolrl.load_recipe(visits.recipe())) as context:
        sampler = TaskSampler(context.envs, 0)
        assert sum(bool(sampler.take()[1].expected_calls) for _ in range(40)) == 20


def test_validation_counts_calls_silence_and_replies_alike():
    line = {"by_task": {"a": 0, "b": 1, "c": 1, "d": 1}, "turns_without_calls": [*"bcd"], "replies": {"b": 0.5}}
    assert score(line) == 0.5


def test_a_call_that_the_log_lacks_ends_the_episode_and_is_no_tool_error(visits):
    (episode,) = visits.play([call("book", town="Town9", day="2019-03-05"), "blah"], task=CALLS)
    assert (episode.stop_reason, len(episode.turns), episode.correct) == ("wrong_call", 1, False)
    metrics = Evaluation.of([episode]).metrics
    assert "tool_error_rate" not in metrics and metrics["wrong_call_rate"].mean == 1


@pytest.mark.parametrize(
    ("task", "reply", "cause"),
    [
        (CALLS, "Which town was that?", ("asked_again", "book", None)),
        (ASKS, RIGHT, ("call_too_early", "book", None)),
        (CALLS, call("book", town="Town9", day="2019-03-05"), ("lost_value", "book", "town")),
        (CALLS, call("book", town="Town0", day="2019-03-06"), ("wrong_value", "book", "day")),
        (THANKS, RIGHT, ("needless_call", "book", None)),
    ],
)
def test_a_mistake_of_conversation_has_its_own_kind(visits, task, reply, cause):
    assert cause_of(visits.play([reply], task=task)[0]) == cause


def test_a_later_turn_is_saved_and_explained_with_all_that_came_before(visits):
    (episode,) = visits.play([RIGHT], task=THANKS)
    record = json.loads(json.dumps(episode.to_json()))
    assert [each["role"] for each in record["history"]] == [
        "user",
        "assistant",
        "user",
        "assistant",
        "tool",
        "assistant",
    ]
    assert (record["prompt"], record["expected_calls"]) == ("Thanks.", [])
    assert group_failures([episode])[0]["example"]["conversation"].startswith("user: A visit in Town0")


def rows_of(project, **sections):
    with open_context(toolrl.load_recipe(project.recipe(**sections))) as context:
        episodes = logged_episodes(context, WarmStart(), LeftOut())
        apart = [row for each in episodes for row in tokenized_rows(context, [each], LeftOut())]
        return tokenized_rows(context, episodes, LeftOut()), apart


def signals(rows):
    return sorted(tuple(row.ids[: position + 1]) for row in rows for position in row.trained)


@pytest.fixture
def usual_quotes(monkeypatch):
    """Otherwise a call has other tokens in its own row than in a later exchange's history."""
    monkeypatch.setattr("toolrl.training.sft_data.quote_apart", lambda chat, token: [token])


def test_a_dialogue_is_one_row_that_teaches_what_its_exchanges_would(visits, usual_quotes):
    whole, apart = rows_of(visits)
    assert len(apart) == 3 * len(whole) and signals(whole) == signals(apart)


def test_exchanges_stay_apart_where_the_template_rewrites_its_history(visits, caller, usual_quotes):
    whole, apart = rows_of(visits, model={"name": caller})
    assert len(whole) > len(apart) / 3 and signals(whole) == signals(apart)


def test_four_times_the_turns_compute_about_four_times_the_tokens(visits):
    def computed(turns):
        said = [{"role": ("user", "assistant")[n % 2], "content": f"line {n}"} for n in range(1, 2 * turns)]
        logs = [{"messages": [{"role": "user", "content": f"hello {n}"}, *said]} for n in range(12)]
        sections = {
            "warm_start": {"epochs": 1},
            "train": {"steps": 0, "audit": False},
            "eval": {"tasks": 1, "set_aside": False},
        }
        env = {"tasks": visits.tasks(logs) | {"conversations": "messages"}}
        visits.train(f"run{turns}", env=env, generation={"max_new_tokens": 2}, **sections)
        return sum(line["tokens_computed"] for line in visits.metrics(f"run{turns}", "warm_start"))

    assert 3 < computed(16) / computed(4) <= 4.6


def test_a_calls_closing_quotes_stand_alone_and_the_mark_after_each_counts_for_more(visits):
    with open_context(toolrl.load_recipe(visits.recipe())) as context:
        chat, (env,) = context.chat, context.envs
        episodes = logged_episodes(context, WarmStart(), LeftOut())[:3]
        (row,) = tokenized_rows(context, episodes, LeftOut())
        last = context.with_tokens(env, episodes[-1]).turns[-1]
    usual = last.prompt_ids + last.output_ids
    assert chat.decode(row.ids) == chat.decode(usual) and len(row.ids) > len(usual)
    trained = [chat.decode([row.ids[n]]) for n in row.trained]
    assert RIGHT in "".join(trained) and not any(each.startswith(('",', '"}')) for each in trained)
    heavy = [piece[0] for piece, weight in zip(trained, row.weights, strict=True) if weight > 1]
    assert heavy == [",", ",", "}"] and set(row.weights) == {1, AFTER_A_QUOTE}


def test_init_finds_the_conversations_and_its_recipe_runs(visits, plain_model):
    rows = [{"id": n, "note": "hi", "chat": (log := visit(n))["messages"], "tools": log["tools"]} for n in range(30)]
    visits.write("mine.jsonl", "{broken\n" + "".join(json.dumps(row) + "\n" for row in rows))
    assert visits.run("init", "new/config.yaml", "--logs", "mine.jsonl").returncode == 0
    recipe = toolrl.load_recipe(visits.folder / "new/config.yaml", [f"model={plain_model}", "train.minutes=0.0001"])
    findings = toolrl.dry_run(recipe).findings
    found = {each.code: each.message for each in findings}
    assert recipe.env.tasks.conversations == "chat" and "The budget covers about" in found["budget_coverage"]
    assert [each.code for each in findings if each.level != "info"] == ["unusable_rows"]


def test_init_says_why_a_file_is_no_log(project):
    with pytest.raises(toolrl.InputError, match=r"No column of .* holds conversations"):
        from_logs(project.folder / "tasks.jsonl", project.folder)


def test_chat_keeps_the_system_prompt_and_asks_for_a_result(visits):
    from toolrl.engines.base import ScriptedEngine
    from toolrl.rollout.engine_policy import EngineSampler

    with open_context(toolrl.load_recipe(visits.recipe())) as context:
        chat, (env,), turns = context.chat, context.envs, []
        replies = [[*chat.encode(text), chat.end_of_turn] for text in ("Which day?", RIGHT, "Done.")]
        sampler = EngineSampler(context, ScriptedEngine([replies]))
        conversation = Conversation(sampler, env, env.tasks[0], lambda asked: f"pasted for {asked.name}")
        assert [conversation.say(text, turns.append) for text in ("Hi", "The 5th")] == ["answered"] * 2
        prompt = chat.decode(turns[-1].prompt_ids)
        assert all(text in prompt for text in ("Today is", "Hi", "The 5th", "pasted for book"))
