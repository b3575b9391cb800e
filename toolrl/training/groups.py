"""Samples groups as a training step does, and says what they show."""

import statistics
from collections import defaultdict

from toolrl.envs.environment import Environment
from toolrl.episode import Episode, Group, Task
from toolrl.evaluation.metrics import means
from toolrl.rollout.guidance import Fading
from toolrl.rollout.loop import Job, Player, seed_of
from toolrl.rollout.setup import Setup
from toolrl.training.advantages import assign_advantages


def sample_groups(player: Player, tasks: list[tuple[Environment, Task]], fading: Fading, key: object) -> list[Group]:
    """`key` makes the draws differ from another call's."""
    recipe = player.setup.recipe
    size = recipe.train.group_size
    jobs = [
        Job(
            env,
            task,
            seed=seed_of(recipe.train.seed, key, position, sample),
            temperature=recipe.generation.temperature,
            guided=sample >= size - fading.guided_count(env, size),
        )
        for position, (env, task) in enumerate(tasks)
        for sample in range(size)
    ]
    episodes = player.play(jobs)
    groups = [Group(episodes[start : start + size]) for start in range(0, len(episodes), size)]
    for group in groups:
        assign_advantages(group, recipe.train)
    return groups


def _reward_means(episodes: list[Episode]) -> dict[str, float]:
    values: dict[str, list[float]] = defaultdict(list)
    for episode in (episode for episode in episodes if episode.unscored is None):
        values["reward"].append(episode.total_reward)
        paid: dict[str, float] = defaultdict(float)
        for rewards in (*(turn.rewards for turn in episode.turns), episode.rewards):
            for name, value in rewards.items():
                paid[name] += value or 0.0
        for name, total in paid.items():
            values[f"reward/{name}"].append(total)
    return {name: statistics.fmean(each) for name, each in values.items()}


def step_metrics(groups: list[Group], by_env: bool) -> dict[str, float]:
    """Guided episodes have had help, so they count only where the name says so."""
    episodes = [episode for group in groups for episode in group.episodes]
    unguided = [episode for episode in episodes if not episode.guided]
    metrics = means(unguided) | _reward_means(unguided)
    if guided := [episode.correct for episode in episodes if episode.guided and episode.correct is not None]:
        metrics["guided_accuracy"] = statistics.fmean(guided)
    for name in dict.fromkeys(episode.env for episode in unguided) if by_env else ():
        own = [episode for episode in unguided if episode.env == name]
        metrics |= {f"env/{name}/{key}": value for key, value in (means(own) | _reward_means(own)).items()}
    return metrics | {
        "groups": len(groups),
        "flat_share": statistics.fmean(group.flat for group in groups),
        "guided_share": 1 - len(unguided) / len(episodes),
        "unscored": sum(episode.unscored is not None for episode in episodes),
        "tokens_sampled": sum(turn.sampled_tokens for episode in episodes for turn in episode.turns),
    }


def why_flat(episodes: list[Episode], setup: Setup) -> str:
    """Why the episodes of each group score alike, so that there is no gradient, and what to change."""

    def mostly(flags: list[bool]) -> bool:
        return statistics.fmean(flags) > 0.5

    if mostly([episode.unscored is not None for episode in episodes]):
        return f"Most episodes are unscored. Fix this first: {next(e.unscored for e in episodes if e.unscored)}"
    if mostly([bool(episode.correct) for episode in episodes]):
        return "The model gets these tasks right, so there is little left to learn. Stop, or bring harder tasks."
    if not any(episode.tool_calls for episode in episodes):
        if not all(env.examples for env in setup.envs):
            return "No episode calls a tool, so no call can be rewarded. Add a few worked `env.examples`."
        if setup.recipe.train.guidance is None:
            return "No episode calls a tool, so no call can be rewarded. Turn `train.guidance` on."
        return "Not even guided episodes call a tool. Make `env.examples` more like the tasks, or use a larger model."
    if mostly([any(turn.cut_off for turn in episode.turns) for episode in episodes]):
        return "Most episodes are cut off. Raise `generation.max_new_tokens`."
    return (
        "Episodes call tools, but all score the same. Reward partial progress, as `result_has_answer` and `f1` do, "
        "raise `train.group_size`, or start with easier tasks."
    )
