"""Samples groups as a training step does, and says what they show."""

import asyncio
import statistics
from collections import defaultdict

from toolrl.audit.alarms import agreement_metrics
from toolrl.envs.environment import Environment
from toolrl.episode import Episode, Group, Task
from toolrl.evaluation.metrics import means
from toolrl.recipe.schema import Recipe, Train
from toolrl.rollout.guidance import Fading
from toolrl.rollout.lanes import Job, seed_of
from toolrl.rollout.loop import Player
from toolrl.rollout.setup import Setup
from toolrl.training.advantages import assign_advantages


def group_jobs(recipe: Recipe, tasks: list[tuple[Environment, Task]], fading: Fading, key: object) -> list[Job]:
    """`key` makes the draws differ from another call's."""
    size = recipe.train.group_size
    return [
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


def sample_groups(player: Player, tasks: list[tuple[Environment, Task]], fading: Fading, key: object) -> list[Group]:
    size, episodes = player.recipe.train.group_size, player.play(group_jobs(player.recipe, tasks, fading, key))
    groups = [Group(episodes[start : start + size]) for start in range(0, len(episodes), size)]
    # Once for all processes, as a judge need not say the same twice.
    return player.team.from_main(lambda: weigh_groups(player.setup, groups))


async def weigh_group(env: Environment, group: Group, settings: Train) -> None:
    """Add the rewards that need a whole group, and then the advantages."""
    await env.rubric.score_group(group.episodes)
    assign_advantages(group, settings)


def weigh_groups(setup: Setup, groups: list[Group]) -> list[Group]:
    envs = {env.name: env for env in setup.envs}

    async def weigh() -> None:
        await asyncio.gather(*(weigh_group(envs[each.episodes[0].env], each, setup.recipe.train) for each in groups))

    setup.envs[0].background.wait_for(weigh())
    return groups


def _reward_means(episodes: list[Episode]) -> dict[str, float]:
    values: dict[str, list[float]] = defaultdict(list)
    for episode in (episode for episode in episodes if episode.unscored is None):
        values["reward"].append(episode.total_reward)
        for name, total in episode.paid.items():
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
    logprobs = [value for episode in unguided for turn in episode.turns for value in turn.logprobs if value is not None]
    return (
        metrics
        | agreement_metrics(groups)
        | {
            "sampled_entropy": -statistics.fmean(logprobs or [0.0]),
            "groups": len(groups),
            "flat_share": statistics.fmean(group.flat for group in groups),
            "guided_share": 1 - len(unguided) / len(episodes),
            "unscored": sum(episode.unscored is not None for episode in episodes),
            "tokens_sampled": sum(turn.sampled_tokens for episode in episodes for turn in episode.turns),
        }
    )
