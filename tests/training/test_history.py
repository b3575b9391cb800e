"""On Qwen3's real template, every turn is trained in the context that it was sampled in."""

import pytest
import torch
from transformers import AutoTokenizer

import toolrl
from tests.support import tiny
from tests.support.recipes import call
from tests.support.training import make_learner
from toolrl.chat.transcript import SHORTENED
from toolrl.modeling.loading import load_model
from toolrl.modeling.source import ModelSource
from toolrl.training.batch import TrainingBatch, episode_samples

POLICIES = {
    "keep": {"history": "keep"},
    "template": {"history": "template"},
    "drop": {"history": "drop"},
    "shorten": {"history": "keep", "when_full": "shorten"},
}


def sampled_with(sums, policy):
    """Episodes with a long tool result and a user who speaks again, so that each policy has something to rewrite."""
    sums.write(
        "tools.py",
        "def calculator(expression: str):\n    'Evaluate an arithmetic expression.'\n    return '4   ' + '#' * 60",
    )
    env = {"tools": ["tools.py:calculator" if policy == "shorten" else "calculator"], "max_turns": 5}
    env["user"] = {"script": ["Question 3", "Question 5"]}
    generation = POLICIES[policy]
    if policy == "shorten":
        opening = toolrl.dry_run(sums.recipe(env=env)).envs[0].prompt_tokens
        generation = generation | {"max_context": opening + 240}
    groups = toolrl.sample(sums.recipe(env=env, generation=generation), tasks=2, guided=False)
    return [episode for group in groups for episode in group.episodes]


@pytest.mark.parametrize("policy", POLICIES)
def test_the_trainers_logprobs_equal_the_samplers(sums, caller, policy):
    episodes = sampled_with(sums, policy)
    model = load_model(ModelSource.find(caller), torch.device("cpu"), torch.float32)
    learner = make_learner(model, AutoTokenizer.from_pretrained(caller), sums.folder)
    rows = [row for episode in episodes for row in episode_samples(episode)]
    sampled = sum(turn.sampled_tokens for episode in episodes for turn in episode.turns)
    metrics = learner.backward(TrainingBatch(rows, sampled))
    assert metrics["tokens_trained"] == sampled  # discarded thinking too, and nothing twice
    assert metrics["logprob_gap_max"] < 1e-4
    assert (len(rows) == len(episodes)) == (policy == "keep")

    # The usual way: one sequence, in which every turn follows all that came before it.
    worst = 0.0
    for episode in (each for each in episodes if len(each.turns) > 1):
        joined = list(episode.turns[0].prompt_ids)
        for turn in episode.turns:
            if turn is not episode.turns[0]:
                last_stop = [n for n, token in enumerate(turn.prompt_ids) if token == 600][-2]
                joined += turn.prompt_ids[last_stop + 1 :]
            joined += turn.output_ids
            found = tiny.plain_logprobs(model, joined)[-len(turn.output_ids) :]
            worst = max(worst, (found - torch.tensor(turn.logprobs)).abs().max().item())
    assert worst < 1e-4 if policy == "keep" else worst > 1e-2


def trained_text(tokenizer, row):
    return tokenizer.decode([row.ids[position] for position in row.trained])


def test_reasoning_that_the_template_drops_is_still_trained(sums, caller):
    tokenizer = AutoTokenizer.from_pretrained(caller)
    (episode,) = sums.play(["<think>a</think>b", "c"], env={"user": {"script": ["more"]}})
    first, second = episode_samples(episode)
    assert trained_text(tokenizer, first) == "<think>a</think>b<|im_end|>"
    assert second.ids == episode.turns[1].prompt_ids + episode.turns[1].output_ids
    rendered = tokenizer.apply_chat_template(episode.messages[:-1], [tiny.CALCULATOR], add_generation_prompt=True)
    assert episode.turns[1].prompt_ids == rendered["input_ids"]
    assert "<think>" not in tokenizer.decode(episode.turns[1].prompt_ids)


@pytest.mark.parametrize(("history", "kept"), [("keep", True), ("template", True), ("drop", False)])
def test_what_each_policy_keeps_between_calls(sums, caller, history, kept):
    (episode,) = sums.play(
        ["<think>zebra</think>" + call("calculator", expression="2+2"), "4"], generation={"history": history}
    )
    assert ("zebra" in AutoTokenizer.from_pretrained(caller).decode(episode.turns[1].prompt_ids)) == kept
    assert len(episode_samples(episode)) == (1 if kept else 2)


def test_a_thought_is_dropped_only_once_it_has_been_acted_on(project, plain_model):
    replies = [call("think", thought="zebra"), call("calculator", expression="3+4"), "7"]
    (episode,) = project.play(replies, env={"tools": ["think", "calculator"]}, generation={"history": "drop"})
    prompts = [AutoTokenizer.from_pretrained(plain_model).decode(turn.prompt_ids) for turn in episode.turns]
    assert ["zebra" in prompt for prompt in prompts] == [False, True, False]
    assert "3+4" in prompts[2] and episode.correct


def test_the_dry_run_shows_where_rows_split(project):
    calls = [
        {"name": "think", "arguments": {"thought": "Add."}},
        {"name": "calculator", "arguments": {"expression": "1+2"}},
    ]
    env = {"tools": ["think", "calculator"], "examples": [{"prompt": "1 and 2?", "calls": calls, "answer": "3"}]}
    report = toolrl.dry_run(project.recipe(env=env, generation={"history": "drop"}))
    assert len(report.envs[0].rows) == 2
    assert "2 rows" in next(finding.message for finding in report.findings if finding.code == "split_rows")


@pytest.mark.parametrize(
    ("history", "options", "rows"), [("drop", {}, 2), ("template", {}, 1), ("drop", {"enable_thinking": False}, 1)]
)
def test_the_dry_run_shows_where_a_reasoning_models_rows_split(sums, history, options, rows):
    example = {
        "prompt": "1 and 2?",
        "calls": [{"name": "calculator", "arguments": {"expression": "1+2"}}],
        "answer": "3",
    }
    sections = {"env": {"examples": [example]}, "model": {"template_options": options}}
    report = toolrl.dry_run(sums.recipe(generation={"history": history}, **sections))
    assert len(report.envs[0].rows) == rows
    assert any("its thinking" in text for text, loss in report.envs[0].rows[0] if loss) == (rows > 1)


def test_a_thought_that_is_never_closed_still_costs(project):
    thought = "so long " * 20
    whole = call("think", thought=thought)
    env = {"tools": ["think", "calculator"], "rewards": {"turn": ["thinking_cost"]}}
    closed, broken = project.play([whole], [whole[: whole.index(thought) + len(thought)]], env=env)
    assert broken.turns[0].malformed
    assert broken.turns[0].thinking_tokens == closed.turns[0].thinking_tokens > 0
    assert broken.turns[0].reward == closed.turns[0].reward < 0


@pytest.mark.parametrize(
    ("train", "told"),
    [
        ({"advantage": "mt_grpo"}, True),
        ({}, False),
        ({"advantage": "grpo_merged"}, False),
        ({"advantage": "mt_grpo", "scale_advantages": False}, False),
    ],
)
def test_the_dry_run_says_when_a_small_cost_is_scaled_up(project, train, told):
    report = toolrl.dry_run(project.recipe(env={"rewards": {"turn": ["thinking_cost"]}}, train=train))
    assert any(finding.code == "scaled_costs" for finding in report.findings) == told


def test_the_dry_run_shortens_old_results_as_training_does(sums):
    sums.write("tools.py", "def look(page: int):\n    'Read a page.'\n    return str(page) * 150")
    calls = [{"name": "look", "arguments": {"page": page}} for page in (1, 2)]
    env = {"tools": ["tools.py:look"], "max_turns": 3, "examples": [{"prompt": "Read", "calls": calls, "answer": "3"}]}
    (whole,) = toolrl.dry_run(sums.recipe(env=env)).envs[0].examples
    generation = {"when_full": "shorten", "max_context": len(whole.turns[-1].prompt_ids) - 1}
    report = toolrl.dry_run(sums.recipe(env=env, generation=generation))
    first, second = ("".join(text for text, _ in row) for row in report.envs[0].rows)
    assert "1" * 150 in first
    assert "1" * 150 not in second and SHORTENED in second and "2" * 150 in second
    assert any(finding.code == "split_rows" for finding in report.findings)
