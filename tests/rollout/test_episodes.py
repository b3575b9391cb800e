import asyncio
import threading

import pytest
from transformers import AutoTokenizer

import toolrl
from tests.support import tiny
from tests.support.recipes import call
from toolrl.engines.base import Completion, Engine, ScriptedEngine
from toolrl.errors import InputError
from toolrl.recipe.load import load_recipe
from toolrl.rollout.context import open_context
from toolrl.rollout.engine_policy import EngineSampler
from toolrl.rollout.policies import RolloutRequest
from toolrl.rollout.runner import RolloutRunner
from toolrl.rollout.task_sampler import TaskSampler
from toolrl.training.batch import episode_samples

ADD = call("calculator", expression="3+4")


class Typist(Engine):
    """Types a text, and stops at the request's cap as a model would."""

    def __init__(self, chat, *texts):
        self._texts = iter(chat.encode(text) for text in texts)

    async def generate(self, request):
        ids = next(self._texts)[: request.max_tokens]
        return Completion(ids, [-1.0] * len(ids), ids[-1] in request.stop_ids)


def typed(project, *texts, **sections):
    with open_context(load_recipe(project.recipe(**sections))) as context:
        return RolloutRunner(EngineSampler(context, Typist(context.chat, *texts)), context.envs).run(
            [RolloutRequest(context.envs[0], context.envs[0].tasks[0])]
        )[0], context.chat


def test_sampled_ids_are_never_encoded_again(project):
    assert tiny.downloaded_tokenizer(tiny.SMOL).encode("table") == [6413]
    with open_context(load_recipe(project.recipe(model=tiny.SMOL))) as context:
        replies = [[[4165, 854, *context.chat.encode(ADD), 2], [*context.chat.encode("7"), 2]]]
        (episode,) = RolloutRunner(EngineSampler(context, ScriptedEngine(replies)), context.envs).run(
            [RolloutRequest(context.envs[0], context.envs[0].tasks[0])]
        )
    (row,) = episode_samples(episode)
    assert row.ids[row.trained[0] : row.trained[0] + 2] == [4165, 854]
    assert episode.correct


def test_only_sampled_tokens_carry_loss_and_the_result_is_in_their_context(project, plain_model):
    (episode,) = project.play([ADD, "7"])
    (row,) = episode_samples(episode)
    tokenizer = AutoTokenizer.from_pretrained(plain_model)
    assert tokenizer.decode([row.ids[n] for n in row.trained]) == f"{ADD}<|im_end|>7<|im_end|>"
    assert "<tool_response>\n7\n</tool_response>" in tokenizer.decode(row.ids[: row.trained[-2]])


def test_a_call_that_the_cap_cuts_off_does_not_run(project):
    episode, chat = typed(project, f"{ADD * 3}<|im_end|>", generation={"max_new_tokens": 40})
    assert (episode.stop_reason, episode.tool_calls, episode.answer) == ("max_tokens", [], None)
    assert ADD in episode.turns[0].text and episode.turns[0].cut_off
    (row,) = episode_samples(episode)
    assert len(row.trained) == 40 and row.ids[-1] != chat.end_of_turn


def test_a_model_that_calls_for_ever_is_stopped_and_scored(project):
    (episode,) = project.play(
        [ADD] * 9, env={"max_turns": 3, "rewards": {"outcome": ["no_answer"], "turn": ["call_ok"]}}
    )
    assert (episode.stop_reason, len(episode.turns), episode.correct) == ("max_turns", 3, False)
    assert episode.rewards == {"no_answer": -0.2}
    assert [turn.rewards["call_ok"] for turn in episode.turns] == [1, 0, 0]


def test_a_full_context_and_the_clock_end_an_episode(project):
    assert (
        project.play([ADD] * 30, env={"max_turns": 30}, generation={"max_context": 400})[0].stop_reason
        == "context_full"
    )
    assert project.play([ADD] * 3, env={"max_seconds": 1e-9})[0].stop_reason == "timeout"
    assert project.play([ADD])[0].stop_reason == "script_ended"


def test_mistakes_go_back_to_the_model(project):
    replies = ["<tool_call>{oops}</tool_call>", call("calculater"), call("calculator", expression=7) + ADD, "7"]
    (episode,) = project.play(replies)
    told = [message["content"] for turn in episode.turns for message in turn.observations]
    assert "not valid JSON" in told[0] and "Did you mean `calculator`" in told[1] and "not of type 'string'" in told[2]
    assert told[3] == "7" and episode.correct


def test_each_episode_goes_on_from_its_own_history(project, plain_model):
    episodes = project.play(
        ["1"], [call("calculator", expression="111*3"), "2"], ["3"], [call("calculator", expression="111*5"), "4"]
    )
    prompts = [AutoTokenizer.from_pretrained(plain_model).decode(each.turns[-1].prompt_ids) for each in episodes]
    assert [("333" in each, "555" in each) for each in prompts] == [
        (False, False),
        (True, False),
        (False, False),
        (False, True),
    ]
    assert [each.answer for each in episodes] == ["1", "2", "3", "4"]


def test_a_slow_tool_holds_up_only_its_own_episode(sums):
    """The first call returns only when every other episode is over."""
    from toolrl.api import open_sampler

    others_done, finished = threading.Event(), []
    with open_context(load_recipe(sums.recipe())) as context, open_sampler(context, toolrl.Observer()) as sampler:
        (env,), execute = context.envs, context.envs[0].executors["calculator"].execute

        async def slow_for_one(made, task):
            if task.index == 0:
                await asyncio.to_thread(others_done.wait, 60)
            await execute(made, task)

        def note(episode):
            finished.append(episode.task.index)
            if len(finished) == 3:
                others_done.set()

        env.executors["calculator"].execute = slow_for_one
        RolloutRunner(sampler, context.envs).run([RolloutRequest(env, task) for task in env.tasks[:4]], note)
    assert finished[-1] == 0 and len(finished) == 4


def test_a_prompt_longer_than_the_context_is_told_at_load_time(project):
    rows = [{"prompt": f"Task {n} " + "long " * 400 * (n == 6), "answer": 1} for n in range(9)]
    with pytest.raises(InputError, match=r"long.jsonl, line 7: .* the context holds 500"):
        project.play(["1"], env={"tasks": project.tasks(rows, "long.jsonl")}, generation={"max_context": 500})


def test_a_reasoning_block_is_closed_at_its_budget_without_loss(project):
    limits = {"max_thinking_tokens": 10, "max_new_tokens": 40}
    episode, chat = typed(
        project, "<think>" + "hm " * 99, "7<|im_end|>", generation=limits, env={"rewards": {"turn": ["thinking_cost"]}}
    )
    (row,), (turn,) = episode_samples(episode), episode.turns
    assert episode.answer == "7" and "</think>" in turn.text
    assert "</think>" not in chat.decode([row.ids[n] for n in row.trained])
    assert len(row.trained) == 12
    assert turn.rewards["thinking_cost"] == pytest.approx(-0.001 * turn.thinking_tokens) and turn.thinking_tokens > 5


def test_a_scratchpad_call_is_closed_at_the_same_budget(project):
    rambling = call("think", thought="hm " * 99)
    limits = {"max_thinking_tokens": 40, "max_new_tokens": 80}
    episode, _ = typed(project, rambling, "7<|im_end|>", generation=limits, env={"tools": ["think"]})
    assert episode.turns[0].calls[0].result == "Noted."
    assert episode.turns[0].sampled_tokens == 40 < len(episode.turns[0].output_ids)
    assert episode.correct


def test_thinking_never_passes_as_a_call_or_an_answer(project):
    env = {"tools": ["think", "calculator"], "rewards": {"turn": ["call_ok", "result_has_answer"]}}
    episodes = project.play([call("think", thought="7"), "8"], [f"<think>{ADD} 7</think>"], ["<think>7"], env=env)
    assert [(each.correct, each.tool_calls, each.total_reward) for each in episodes] == [(False, [], 0)] * 3


def test_the_schedule_goes_on_from_where_it_was(project):
    with open_context(load_recipe(project.recipe())) as context:
        whole, count = TaskSampler(context.envs, 0), len(context.envs[0].train_tasks)
        order = [whole.take()[1].index for _ in range(2 * count)]
        assert sorted(order[:count]) == sorted(order[count:]) == [task.index for task in context.envs[0].train_tasks]
        assert TaskSampler(context.envs, 0, {"env": 4}).take()[1].index == order[4]


def test_the_api_works_inside_a_running_event_loop(project):
    async def notebook_cell():
        return project.play(["7"])

    assert asyncio.run(notebook_cell())[0].correct


@pytest.mark.parametrize(
    ("line", "cause"),
    [('{"task": 99, "replies": ["x"]}', "0 to 19"), ('{"task": 0, "replies": "x"}', "list of texts"), ("{", "JSON")],
)
def test_a_bad_script_line_is_named(project, line, cause):
    script = project.write("script.jsonl", '{"task": 0, "replies": ["7"]}\n' + line)
    with pytest.raises(InputError, match=f"script.jsonl, line 2: .*{cause}"):
        toolrl.play(project.recipe(), script)
