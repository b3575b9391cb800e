import torch

from toolrl.engines.hardware import Hardware
from toolrl.engines.team import Team
from toolrl.recipe.schema import Recipe
from toolrl.training.trainer import Trainer
from toolrl.training.trl_configs import grpo_config


def make_trainer(model, tokenizer, folder, temperature=1.0, dtype=torch.float32, team=None, **train):
    """A trainer with no run around it, for `backward` alone."""
    keys = {"model": "any", "env": {"tasks": {"generator": "seeds"}}, "generation": {"temperature": temperature}}
    recipe, hardware = Recipe.model_validate(keys | {"train": train}), Hardware(torch.device("cpu"), dtype)
    return Trainer(model, tokenizer, grpo_config(recipe, hardware, folder), recipe, hardware, None, team or Team())


def gradient(model):
    found = torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])
    model.zero_grad()
    return found
