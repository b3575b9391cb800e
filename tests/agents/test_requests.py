"""How an agent's requests become turns and training rows."""

import json

import pytest

import toolrl
from tests.support import tiny
from tests.support.agents import with_agent
from tests.support.recipes import call
from toolrl.training.batch import episode_samples

ADD = call("calculator", expression="3+4")
ODDLY_SPACED = '<tool_call> {"name":"calculator",  "arguments":{ "expression" :"3+4"}}</tool_call>'


def rows(episode):
    return episode_samples(episode)


def test_an_agents_episode_has_the_tokens_and_rewards_of_a_native_one(project):
    rewards = {"rewards": {"turn": ["result_has_answer"]}}
    (native,) = project.play([ODDLY_SPACED, "7"], env=rewards)
    (own,) = with_agent(project).play([ODDLY_SPACED, "7"], env=rewards)
    assert own.correct and own.to_json(tokens=True) == native.to_json(tokens=True)


def test_streamed_and_plain_requests_give_the_same_row(project):
    (plain,) = with_agent(project).play([ODDLY_SPACED, "7"])
    (streamed,) = with_agent(project, "run = lambda prompt: solve(prompt, stream=True)").play([ODDLY_SPACED, "7"])
    assert streamed.correct and len(rows(plain)) == 1 and rows(streamed) == rows(plain)


def test_other_spacing_ids_and_empty_fields_still_extend_the_row(project):
    source = """
    def reworded(message):
        if message["role"] == "tool":
            return message | {"tool_call_id": "mine", "content": [{"type": "text", "text": message["content"]}]}
        if message["role"] == "assistant":
            function = message["tool_calls"][0]["function"]
            arguments = json.dumps(json.loads(function["arguments"]) | {"n": 1}, indent=4, sort_keys=True)
            calls = [{"id": "mine", "function": function | {"arguments": arguments}}]
            return {"role": "assistant", "content": "", "refusal": None, "name": "desk", "tool_calls": calls}
        return message

    def run(prompt):
        return solve(prompt, lambda messages: [*map(reworded, messages)])
    """
    (episode,) = with_agent(project, source).play(
        ["<think>hm</think>" + call("calculator", n=1.0, expression="3+4"), "7"]
    )
    assert episode.correct and len(rows(episode)) == 1


def test_a_rewritten_history_starts_a_row_and_its_result_is_still_read(project):
    source = """
    def run(prompt):
        return solve(prompt, lambda messages: [{"role": "system", "content": f"{len(messages)} so far"}, *messages])
    """
    (episode,) = with_agent(project, source).play([ADD, "7"])
    assert [row.ids for row in rows(episode)] == [turn.prompt_ids + turn.output_ids for turn in episode.turns]
    assert episode.turns[0].calls[0].result == "7"


def test_a_sub_agents_requests_join_the_history_that_they_extend(project):
    source = """
    def run(prompt):
        parent, child = [user(prompt)], [user("Add 1 and 1.")]
        for messages in (parent, child):
            messages += [reply := ask(messages), *results(reply)]
        answer = ask(parent)["content"]
        ask(child)
        return answer
    """
    (episode,) = with_agent(project, source).play([ADD, call("calculator", expression="1+1"), "7", "2"])
    a1, b1, a2, b2 = episode.turns
    assert episode.correct and [row.ids for row in rows(episode)] == [t.prompt_ids + t.output_ids for t in (a2, b2)]
    assert [len(row.trained) for row in rows(episode)] == [
        len(a1.output_ids + a2.output_ids),
        len(b1.output_ids + b2.output_ids),
    ]
    assert [turn.calls[0].result for turn in (a1, b1)] == ["7", "2"]


def test_a_deliberate_repeat_is_sampled_afresh(project):
    source = "run = lambda prompt: ' '.join(ask([user(prompt)])['content'] for _ in range(2))"
    (episode,) = with_agent(project, source).play(["one", "two"])
    assert episode.answer == "one two" and len(rows(episode)) == 2


@pytest.mark.parametrize(
    "loses_one",
    [
        "stream = send([user(prompt)], stream=True).getresponse(); stream.readline(); stream.close(); retry = {}",
        "ask([user(prompt)]); retry = {'x-stainless-retry-count': '1'}",
    ],
)
def test_a_reply_that_never_arrived_is_not_trained(project, monkeypatch, loses_one):
    monkeypatch.setattr("toolrl.envs.agents.agent.AgentRun.linger", 0.5)
    source = f"def run(prompt):\n    {loses_one}\n    return ask([user(prompt)], headers=retry)['content']"
    (episode,) = with_agent(project, source).play(["lost", "7"], env={"max_turns": 1})
    assert episode.correct and [turn.text for turn in episode.turns] == ["7"]


@pytest.mark.slow
def test_with_64_at_once_and_dropped_streams_no_turn_lands_in_another_episode(project):
    source = """
    from pathlib import Path

    def run(prompt):
        Path(f"here-{os.getpid()}").touch()
        while len([*Path().glob("here-*")]) < 64:
            time.sleep(0.1)
        heard = []
        for n in range(3):
            dropped = send([user(f"{prompt} dropped {n}")], stream=True).getresponse()
            dropped.readline()
            dropped.close()
            heard.append(ask([user(f"{prompt} kept {n}")], stream=n == 1)["content"])
        return {"answer": "x", "state": heard}
    """
    with_agent(project, source, workers=64)
    tasks = project.tasks([{"prompt": f"Task {n}:", "answer": n} for n in range(64)])
    lines = [{"task": n, "replies": [f"{n}/{turn}" for turn in range(6)]} for n in range(64)]
    script = project.write("script.jsonl", "\n".join(map(json.dumps, lines)))
    episodes = toolrl.play(project.recipe(env={"tasks": tasks, "max_turns": 6}), script)
    for n, episode in enumerate(episodes):
        asked = {turn.text: turn.request.messages[0]["content"] for turn in episode.turns}
        assert all(text.startswith(f"{n}/") and prompt.startswith(f"Task {n}:") for text, prompt in asked.items())
        assert [asked[text] for text in episode.state] == [f"Task {n}: kept {turn}" for turn in range(3)]


def test_the_agents_sampling_settings_dont_bend_the_distribution(sums):
    def sampled(settings):
        with_agent(sums, f"run = lambda prompt: solve(prompt, **{settings})", workers=4)
        (group,) = toolrl.sample(sums.recipe())
        return [[turn.output_ids for turn in episode.turns] for episode in group.episodes]

    free = sampled({})
    assert len(set(map(repr, free))) > 1
    assert sampled({"temperature": 0, "top_p": 0.01, "seed": 1, "frequency_penalty": 2, "logit_bias": {"1": 9}}) == free


def test_tokens_that_a_schema_forces_carry_no_loss_and_the_rest_keep_their_probabilities(project):
    schema = {"type": "object", "properties": {"n": {"type": "string", "maxLength": 9}}, "required": ["n"]}
    form = {"type": "json_schema", "json_schema": {"schema": schema | {"additionalProperties": False}}}
    with_agent(project, f"run = lambda prompt: solve(prompt, tools=[], response_format={form})", workers=2)
    (group,) = toolrl.sample(project.recipe())
    turns, model = [episode.turns[0] for episode in group.episodes], tiny.model("llama")
    assert all([*json.loads(episode.answer)] == ["n"] for episode in group.episodes)
    assert 0 < sum(turn.sampled_tokens for turn in turns) < sum(len(turn.output_ids) for turn in turns)
    for turn in turns:
        plain = tiny.plain_logprobs(model, turn.prompt_ids + turn.output_ids)[-len(turn.output_ids) :].tolist()
        assert all(
            ours in (None, pytest.approx(each, abs=1e-3)) for ours, each in zip(turn.logprobs, plain, strict=True)
        )


def test_one_call_only_and_stop_sequences_cut_the_trained_tokens_too(project):
    (whole,) = with_agent(project).play([ADD, "7"])
    with_agent(project, "run = lambda prompt: solve(prompt, parallel_tool_calls=False, stop=['!'])")
    (episode,) = project.play([ADD + ADD, "7! And more"])
    assert episode.answer == "7" and episode.turns[0].output_ids == whole.turns[0].output_ids
    assert episode.turns[0].logprobs[-1] is None and len(episode.turns[1].output_ids) == 2
