import json
import signal
from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM

import toolrl
from tests.support import logs, tiny
from tests.support.recipes import Listener
from tests.support.servers import completion, web_server
from tests.training.test_run import StopAt, weights
from toolrl.episode import Episode, Task
from toolrl.rollout.context import open_context
from toolrl.tasks.records import LeftOut
from toolrl.training.rollouts import ReferenceRollouts
from toolrl.training.sft_data import logged_episodes, tokenized_rows


@pytest.fixture
def logged(project):
    tasks = project.tasks([logs.openai(f"Town {n}") for n in range(8)], "logs.jsonl") | {"conversations": "messages"}
    project.base |= {"env": {"tasks": tasks, "holdout": 0.3}, "generation": {"max_new_tokens": 8}}
    project.base |= {"warm_start": {"learning_rate": 3e-3}, "train": {"steps": 1, "group_size": 2, "audit": False}}
    return project


def test_the_automatic_rate_follows_the_weights_and_is_lower_for_a_model_that_calls(logged):
    def highest_rate(name, scale, template):
        model = tiny.model(initializer_range=0.02 * scale)
        base = tiny.save(logged.folder / f"{name}-base", model, tiny.tokenizer(template))
        logged.train(name, model={"name": str(base)}, warm_start={"learning_rate": "auto"}, train={"steps": 0})
        return max(line["learning_rate"] for line in logged.metrics(name, kind="warm_start"))

    plain = highest_rate("plain", 1, tiny.CHATML)
    assert plain == pytest.approx(0.0015 * 0.02, rel=0.05)
    assert highest_rate("larger", 4, tiny.CHATML) == pytest.approx(4 * plain)
    assert highest_rate("native", 1, tiny.bundled_template("qwen2_5")) == pytest.approx(plain / 3)


def test_loss_is_on_the_assistants_tokens_and_no_held_out_task_is_learned(logged):
    recipe = toolrl.load_recipe(logged.recipe(warm_start={"logs": logged.base["env"]["tasks"]}))
    with open_context(recipe) as context:
        for settings in (recipe.warm_start, recipe.warm_start.model_copy(update={"logs": None})):
            rows = tokenized_rows(context, logged_episodes(context, settings, LeftOut()), LeftOut())
            seen = "".join(context.chat.decode(row.ids) for row in rows)
            assert not any(task.messages[1]["content"] in seen for task in context.envs[0].eval_tasks)
        first = context.chat.decode([rows[0].ids[n] for n in rows[0].trained])
    assert first.startswith("<tool_call>") and first.endswith("</tool_call><|im_end|>Oslo.<|im_end|>Welcome.<|im_end|>")
    assert "snow" not in first


@pytest.mark.parametrize(("when_full", "row_count"), [("stop", 0), ("shorten", 2)])
def test_a_long_exchange_is_learned_if_old_results_may_be_shortened(project, when_full, row_count):
    project.write("tools.py", "def look(page: int):\n    'Read a page.'\n    return str(page) * 400")
    calls = [{"name": "look", "arguments": {"page": page}} for page in (1, 2)]
    env = {"tools": ["tools.py:look"], "max_turns": 3, "examples": [{"prompt": "Read", "calls": calls, "answer": "3"}]}
    (whole,) = toolrl.dry_run(project.recipe(env=env)).envs[0].examples
    generation = {"when_full": when_full, "max_context": len(whole.turns[-1].prompt_ids) - 1, "max_new_tokens": 8}
    with open_context(toolrl.load_recipe(project.recipe(env=env, generation=generation))) as context:
        rows = tokenized_rows(context, context.envs[0].examples, left_out := LeftOut())
    assert len(rows) == row_count and bool(left_out) == (not rows)


@pytest.mark.parametrize("lora", [False, True])
def test_one_run_does_both_stages_and_evaluates_after_each(logged, lora):
    result = logged.train(model={"lora": lora}, warm_start={"epochs": 4})
    assert [line["phase"] for line in logged.metrics(kind="eval")] == ["before", "warm_start", "after"]
    losses = [line["loss"] for line in logged.metrics(kind="warm_start")]
    assert losses[-1] < losses[0] - 0.3
    assert toolrl.evaluate(result.run / "warm_start").metrics == result.warm_start.metrics
    assert result.warm_start.provenance["model"] != result.before.provenance["model"]


def test_a_teacher_plays_the_real_tools_and_is_asked_once_even_across_a_resume(sums):
    def teacher(request, number):
        *_, last = messages = request.body["messages"]
        if last["role"] == "tool":
            return completion(last["content"])
        wrong = int(messages[0]["content"].split()[1]) % 2
        return completion(None, ("calculator", json.dumps({"expression": "2+3" if wrong else "2+2"})))

    with web_server(teacher) as (url, seen):
        warm, listener = {"teacher": {"url": url, "model": "m"}, "learning_rate": 2e-4, "epochs": 1}, Listener()
        whole = sums.train("whole", observer=listener, warm_start=warm)
        with pytest.raises(KeyboardInterrupt):
            sums.train("broken", observer=StopAt(1), warm_start=warm)
        asked, resumed = len(seen), sums.train("broken", resume=True, warm_start=warm)
        assert len(seen) == asked
    kept = sums.episodes("teacher-0", "whole")
    assert 0 < len(kept) < asked / 4 and {each["turns"][0]["calls"][0]["result"] for each in kept} == {"4"}
    expected = weights(whole.run / "final")
    assert all(torch.equal(expected[name], value) for name, value in weights(resumed.run / "final").items())


class StopWarmStartAt(Listener):
    def __init__(self, update, stop):
        super().__init__()
        self._update, self._stop = update, stop

    def warm_start_step(self, metrics):
        if metrics["update"] == self._update:
            self._stop()


def crash():
    raise KeyboardInterrupt


@pytest.mark.parametrize(("lora", "stop", "saved"), [(False, crash, 4), (True, lambda: signal.raise_signal(2), 5)])
def test_a_stopped_warm_start_goes_on_from_its_checkpoint_bit_for_bit(logged, lora, stop, saved):
    sections = {"model": {"lora": lora}, "warm_start": {"batch_size": 3, "epochs": 3}, "train": {"save_every": 2}}
    whole, listener = logged.train("whole", **sections), Listener()
    with pytest.raises(KeyboardInterrupt):
        logged.train(observer=StopWarmStartAt(5, stop), **sections)
    assert [path.name for path in (logged.folder / "run/checkpoints").iterdir()] == [f"warm-{saved}"]
    run = logged.train(resume=True, observer=listener, **sections).run
    assert listener.notes["Resuming"] == f"the warm start from update {saved}"
    torch.testing.assert_close(weights(run / "warm_start"), weights(whole.run / "warm_start"), atol=0, rtol=0)
    ours, theirs = ([(e["update"], e["loss"]) for e in logged.metrics(out, "warm_start")] for out in ("run", "whole"))
    assert ours == theirs and [path.name for path in (run / "checkpoints").iterdir()] == ["step-1"]


def test_an_update_is_the_weighted_mean_cross_entropy_and_computes_shared_prefixes_once(logged):
    logged.base["warm_start"] = {"epochs": 1, "batch_size": 99, "learning_rate": 0.1}
    logged.base["generation"]["temperature"] = 0.5  # which is RL's alone
    run = logged.train(warm_start={"trl": {"optim": "sgd", "max_grad_norm": 0}}).run
    with open_context(recipe := toolrl.load_recipe(run)) as context:
        rows = tokenized_rows(context, logged_episodes(context, recipe.warm_start, LeftOut()), LeftOut())
    model, (line,) = AutoModelForCausalLM.from_pretrained(recipe.model.name), logged.metrics(kind="warm_start")
    logprobs = torch.cat([tiny.plain_logprobs(model, row.ids)[[n - 1 for n in row.trained]] for row in rows])
    emphasis = torch.tensor([weight for row in rows for weight in row.weights])
    loss = -(logprobs * emphasis).sum() / emphasis.sum()
    loss.backward()
    expected = {name: weight.detach() - 0.1 * weight.grad for name, weight in model.named_parameters()}
    torch.testing.assert_close(weights(run / "warm_start"), expected, atol=1e-5, rtol=0)
    assert line["loss"] == pytest.approx(loss.item()) and line["tokens_computed"] < line["num_tokens"] * 0.7


def test_environments_share_an_epoch_by_their_weights():
    episodes = [Episode(Task(n, []), env) for env, count in (("large", 502), ("small", 27)) for n in range(count)]
    rollouts = ReferenceRollouts(episodes, {"large": 1, "small": 1, "empty": 5}, 8, 0, {})
    steps = range(1, 2 * rollouts.steps_per_epoch + 1)
    drawn = [group.episodes[0] for step in steps for group in rollouts.next_groups(step)]
    assert Counter(each.env for each in drawn) == {"large": 528, "small": 528}
    assert len({each.key for each in drawn}) == 529
