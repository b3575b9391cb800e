from tests.support.recipes import Listener
from toolrl.rollout.runner import run_episode


def test_it_learns_from_turns_that_are_at_most_so_old(sums):
    listener, train = Listener(), {"steps": 16, "max_staleness": 2, "learning_rate": 3e-4}
    result = sums.train(observer=listener, train=train, eval={"samples": 12, "temperature": 1.0})
    assert result.before.metrics["accuracy"].mean < 0.65 < 0.75 < result.after.metrics["accuracy"].mean
    lines, version = sums.metrics(), 0
    for line, episodes in zip(lines, listener.episodes, strict=True):
        ages = [version - turn.policy_version for episode in episodes for turn in episode.turns]
        assert len(episodes) == 12 and 0 <= min(ages) <= max(ages) == line["staleness_max"] <= 2
        if line.get("logprob_gap") is not None and not max(ages):
            assert line["logprob_gap_max"] < 1e-4
        version += line["flat_share"] < 1
    assert any(line["staleness"] and line.get("logprob_gap_max", 0) > 1e-3 for line in lines)
    assert any(line["clipped_share"] for line in lines) and not lines[0]["clipped_share"]
    assert {"dropped", "seconds/trainer_idle", "seconds/sampler_idle"} <= lines[0].keys()


def test_a_group_that_a_slow_tool_has_made_too_old_is_dropped_and_counted(sums):
    metrics = sums.folder / "run/metrics.jsonl"
    sums.write(
        "reward.py",
        f"""
        import os, time
        def held_up(answer):
            try:
                os.mkdir({str(sums.folder / "once")!r})
                while open({str(metrics)!r}).read().count('"train"') < 4:
                    time.sleep(0.01)
            except FileExistsError:
                pass
            return os.urandom(1)[0]
        """,
    )
    rewards = {"outcome": [{"type": "function", "ref": "reward.py:held_up", "timeout": 200}]}
    sums.train(env={"rewards": rewards}, train={"steps": 8, "max_staleness": 1, "learning_rate": 1e-5})
    assert sum(line["dropped"] for line in sums.metrics()) >= 6
    assert {(line["groups"], line["staleness_max"] <= 1) for line in sums.metrics()} == {(2, True)}


def test_the_groups_in_flight_share_one_limit(sums, monkeypatch):
    playing, counts = set(), []

    async def counted(policy, session, rewards):
        playing.add(session)
        counts.append(len(playing))
        try:
            return await run_episode(policy, session, rewards)
        finally:
            playing.remove(session)

    monkeypatch.setattr("toolrl.rollout.runner.run_episode", counted)
    sums.train(generation={"max_batch": 8}, train={"max_staleness": 2, "steps": 3})
    assert max(counts) == 8
