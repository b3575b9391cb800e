"""Whether a run's checkpoints will fit on the disk."""

import shutil

from toolrl.checks.memory import trained_parameters
from toolrl.errors import InputError
from toolrl.findings import Finding
from toolrl.modeling.shape import Shape
from toolrl.rollout.context import RolloutContext
from toolrl.runs.folder import RunFolder

_BYTES_A_PARAMETER = 12  # the weight, and Adam's two moments
_FOR_THE_REST = 20e6


def check_disk(context: RolloutContext, run: RunFolder) -> list[Finding]:
    """A checkpoint is written before the one that it replaces is removed, so there must be room for two."""
    recipe, train, saved = context.recipe, context.recipe.train, run.checkpoints()
    if (done := max(saved, default=0)) >= train.most_steps > 0:
        return []
    if train.keep_checkpoints and len(saved) > train.keep_checkpoints:  # pruning them makes the room
        return []
    size = trained_parameters(recipe, Shape.of(context.source.config)) * _BYTES_A_PARAMETER
    free = shutil.disk_usage(next(each for each in (run.path, *run.path.absolute().parents) if each.exists())).free
    weights = size / 3
    beside = weights * ((recipe.warm_start is not None and not run.warm_start.exists()) + (not run.best.exists()))
    if free < (least := size * (1 if saved else 2) + beside + _FOR_THE_REST):
        remedy = "set `train.keep_checkpoints: 1`" if len(saved) > 1 else "choose another --out, or set `model.lora`"
        raise InputError(
            f"{run.path} has {free / 1e9:.2f} GB free, and the run's checkpoints need {least / 1e9:.2f} GB. "
            f"Free some room, or {remedy}."
        )
    count = min((train.most_steps - done) // train.save_every, train.keep_checkpoints or train.most_steps) + 3
    if train.keeps_several and free < count * size + beside:
        message = f"{count} checkpoints of {size / 1e9:.2f} GB won't fit in the {free / 1e9:.2f} GB that is free."
        return [Finding("disk", "warning", f"{message} Set `train.keep_checkpoints`.")]
    return []
