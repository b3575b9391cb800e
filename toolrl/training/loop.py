"""The training loop. RL and the warm start both run it, with different rollouts and signals."""

from toolrl.training.batch import Signal, to_training_batch
from toolrl.training.budget import Phase
from toolrl.training.checkpoints import Checkpoints
from toolrl.training.learner import Learner
from toolrl.training.monitor import Monitor
from toolrl.training.rollouts import Rollouts


def train_loop(
    steps: Phase, rollouts: Rollouts, signal: Signal, learner: Learner, monitor: Monitor, checkpoints: Checkpoints
) -> None:
    """Every rank runs this, and sees the same groups. They divide the sampling and the backward pass between them."""
    with checkpoints.saving_on_interrupt():
        for step in steps:
            rollouts.load_weights(learner.model, learner.version)
            groups = rollouts.next_groups(step)  # scored episodes, with their advantages
            batch = to_training_batch(groups, signal, learner.is_regularized)  # a kind of loss and a weight by token
            if batch.samples:
                rollouts.sleep()
            metrics = learner.step(batch)  # the forward and backward pass, and the optimizer
            metrics = monitor.log_step(step, groups, metrics | rollouts.metrics())
            metrics |= monitor.check(step, groups)  # validation and alarms
            learner.log_to_trackers(metrics)
            checkpoints.save_if_due(step)
