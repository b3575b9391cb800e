import torch

from toolrl.algorithms.losses import LossKind
from toolrl.distributed.process_group import ProcessGroup
from toolrl.modeling.hardware import Hardware
from toolrl.recipe.schema import Recipe
from toolrl.training.batch import TrainingSample
from toolrl.training.learner import Learner
from toolrl.training.trl_config import rl_config


def make_learner(model, tokenizer, folder, temperature=1.0, dtype=torch.float32, ranks=None, **train):
    """A learner with no run around it, for `backward` alone."""
    keys = {"model": "any", "env": {"tasks": {"generator": "seeds"}}, "generation": {"temperature": temperature}}
    recipe, hardware = Recipe.model_validate(keys | {"train": train}), Hardware(torch.device("cpu"), dtype)
    return Learner(model, tokenizer, rl_config(recipe, hardware, folder), recipe, hardware, ranks or ProcessGroup())


def gradient(model):
    found = torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])
    model.zero_grad()
    return found


def sampled(ids, trained, advantages, logprobs, version=0):
    """A row of the policy gradient."""
    return TrainingSample(
        ids, trained, advantages, logprobs, [LossKind.POLICY_GRADIENT] * len(trained), [version] * len(trained)
    )
