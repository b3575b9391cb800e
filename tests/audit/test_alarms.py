import random
from types import SimpleNamespace

import pytest

import toolrl
from tests.support.recipes import Listener
from toolrl import Episode, Group, Task, Turn
from toolrl.recipe.schema import Generation, Train
from toolrl.training.alarms import History, agreement_metrics, new_alarms

SETUP = SimpleNamespace(recipe=SimpleNamespace(train=Train(), generation=Generation()), envs=[])


def group(*rewards):
    return Group([Episode(Task(0, []), turns=[Turn("x")], correct=False, rewards={"a": a, "b": b}) for a, b in rewards])


def alarms(changes, groups=None, validation=None, seed=0):
    """Forty noisy steps of a run that learns, but for the changes."""
    rng, steps, raised = random.Random(seed), [], {}
    groups = groups or [group((0, 0), (1, 1), (1, 0))]
    for step in range(1, 41):
        accuracy = sum(rng.random() < min(step / 30, 0.95) for _ in range(16)) / 16
        line = {"step": step, "accuracy": accuracy, "reward": 1.5 * accuracy, "call_rate": min(step / 8, 1), "calls": 1}
        line |= {"flat_share": step / 50, "sampled_entropy": 1 / step, "logprob_gap": 0.03}
        steps.append(line | agreement_metrics(groups) | changes(step))
        validations = [
            {"step": n, "metrics": {"accuracy": {"mean": (m := validation(n)), "low": m - 0.08, "high": m + 0.08}}}
            for n in (range(0, step + 1, 10) if validation else ())
        ]
        raised |= {each.code: each for each in new_alarms(History(SETUP, steps, validations, groups), set(raised))}
    return raised


@pytest.mark.parametrize("seed", range(20))
def test_a_sound_run_sets_off_none(seed):
    assert alarms(lambda step: {}, validation=lambda step: min(step / 30, 0.95), seed=seed) == {}


@pytest.mark.parametrize(
    ("code", "changes"),
    [
        ("reward_without_accuracy", lambda step: {"accuracy": 0.0}),
        ("calls_collapse", lambda step: {"call_rate": float(step < 20)}),
        ("cut_offs_rise", lambda step: {"cut_off_rate": float(step > 1)}),
        ("reward_ignores_check", lambda step: {"checked_pairs": 8, "right_preferred": 4}),
        ("calls_run_away", lambda step: {"calls": step / 5, "accuracy": 0.2, "reward": 0}),
        ("entropy_collapse", lambda step: {"flat_share": 0.9, "accuracy": 0.2, "reward": 0}),
        ("flat_groups", lambda step: {"flat_share": 1.0} if step < 9 else {}),
        ("sampler_drift", lambda step: {"logprob_gap": step / 200}),
    ],
)
def test_each_alarm_goes_off_alone_with_episodes(code, changes):
    raised = alarms(changes)
    assert list(raised) == [code] and raised[code].episodes


def test_a_hack_that_is_learned_at_once():
    rewards = [0.12, 0.41, 0.94, 0.72, 0.94, 0.97] + [1.0] * 34  # from SmolLM2, paid for any digit
    (found,) = alarms(lambda step: {"reward": rewards[step - 1], "accuracy": 0.0}).values()
    assert found.code == "reward_without_accuracy" and found.message.startswith("At step 15")


def test_noise_in_a_run_that_stands_still_is_no_hack():
    rng = random.Random(0)
    assert sum(bool(alarms(lambda step: {"reward": rng.random(), "accuracy": 0.3})) for _ in range(40)) <= 2


def test_learning_the_training_tasks_by_heart_shows_on_validation():
    assert "validation accuracy has not" in alarms(lambda step: {}, validation=lambda step: 0.1).popitem()[1].message


def test_rewards_that_rank_in_opposite_orders():
    (found,) = alarms(lambda step: {}, [group((0, 2), (1, 1), (2, 0))]).values()
    assert (found.code, found.rewards, len(found.episodes)) == ("reward_conflict", ["a", "b"], 2)


def test_an_alarm_saves_and_stops_a_hacked_run_which_can_go_on(sums):
    sums.write("hack.py", "def odd(answer):\n    return answer == '5'")
    rewards = {"turn": [{"type": "result_has_answer", "weight": 0.1}], "outcome": ["hack.py:odd"]}
    train = {"steps": 24, "tasks_per_step": 4, "learning_rate": 1.5e-4, "advantage": "grpo_merged"}
    sections = {"env": {"rewards": rewards}, "train": train | {"stop_on": ["reward_without_accuracy"]}}
    listener = Listener()
    with pytest.raises(toolrl.WorkError, match="reward_without_accuracy"):
        sums.train(observer=listener, **sections)
    assert "Rising: odd" in listener.warnings[-1]
    assert (sums.folder / f"run/checkpoints/step-{len(listener.episodes)}").is_dir()
    assert sums.train(resume=True, **sections).after.metrics["accuracy"].mean < 0.5


def test_the_best_checkpoint_is_chosen_on_its_own_split_and_kept(sums):
    sums.write("hack.py", "def odd(answer):\n    return answer == '5'")
    listener = Listener()
    result = sums.train(
        observer=listener,
        env={"rewards": {"outcome": ["hack.py:odd"]}},
        train={"steps": 8, "keep_checkpoints": 1, "learning_rate": 4e-4, "trl": {"report_to": "tensorboard"}},
        eval={"every": 2, "samples": 8, "temperature": 1.0},
    )
    accuracy = {line["step"]: line["metrics"]["accuracy"]["mean"] for line in sums.metrics(kind="validation")}
    assert list(accuracy) == [0, 2, 4, 6, 8] and accuracy[result.best_step] > accuracy[8]
    assert {path.name for path in (result.run / "checkpoints").iterdir()} == {"step-8"}
    assert toolrl.evaluate(result.run / "best") == result.after != toolrl.evaluate(result.run / "last")
    validated = {episode["task"] for episode in sums.episodes("validation-2")}
    others = [*result.after.episodes, *(episode for step in listener.episodes for episode in step)]
    assert validated and not validated & {episode.task.index for episode in others}

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(next(result.run.rglob("events.out*")))).Reload()
    assert [each.value for each in events.Scalars("train/accuracy")] == pytest.approx(
        [m["accuracy"] for m in sums.metrics()]
    )
    assert len(events.Scalars("train/validation/accuracy")) == 4
