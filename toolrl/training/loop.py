"""The training loop. RL and the warm start both run it, with episodes of different origins."""

from toolrl.algorithms.advantages import assign_advantages
from toolrl.guidance.explore import Explorer
from toolrl.guidance.imitation import mark_imitated
from toolrl.training.batch import to_training_batch
from toolrl.training.budget import Phase
from toolrl.training.checkpoints import Checkpoints
from toolrl.training.learner import Learner
from toolrl.training.monitor import Monitor
from toolrl.training.rollouts import Rollouts
from toolrl.training.teachers import Teachers


def train_loop(
    steps: Phase,
    rollouts: Rollouts,
    explorer: Explorer,
    teachers: Teachers,
    learner: Learner,
    monitor: Monitor,
    checkpoints: Checkpoints,
) -> None:
    """Every rank runs this, and sees the same groups. They divide the sampling and the backward pass between them."""
    with checkpoints.saving_on_interrupt():
        for step in steps:
            rollouts.load_weights(learner.model, learner.version)
            rollouts.record_into(learner.forward_record)  # so that the learner need not repeat the sampler's products
            groups = rollouts.next_groups(step)  # the model alone; or in the warm start, demonstrations
            explorer.explore(groups, step)  # adds guided episodes to the tasks that the model failed
            further = explorer.search_further(groups, step)  # batches of further tasks, each with one guided episode
            searched = [group for each in further for group in each]
            rollouts.sleep()  # the sampler gives its memory to the learner

            for group in groups:
                assign_advantages(group, learner.recipe.train)  # to the model's own episodes
            teachers.add_advantages(groups)  # to those same episodes, by token
            mark_imitated(groups + searched, learner.log_likelihoods)  # picks a guided episode for each task
            examples = explorer.examples_to_imitate(groups)  # the recipe's own, a few times each, early in the run

            batch = to_training_batch(groups + examples, keep_zeros=learner.is_regularized)
            metrics = learner.step(batch)  # the policy gradient on its own episodes, and imitation of the others
            metrics |= learner.imitate_further([to_training_batch(each) for each in further], batch.imitation)

            metrics |= rollouts.metrics() | explorer.metrics() | teachers.metrics()
            metrics = monitor.log_step(step, groups + searched, metrics)
            metrics |= monitor.check(step, groups)  # validation and alarms
            learner.log_to_trackers(metrics)
            checkpoints.save_if_due(step)
            if monitor.has_nothing_to_gain():
                break
