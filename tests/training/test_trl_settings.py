import dataclasses

import pytest
import torch
from trl import GRPOConfig

import toolrl
from tests.support.recipes import Listener
from tests.training.test_run import weights
from toolrl.recipe.trl_settings import RL_KEYS

UNUSED = {
    "shuffle_dataset": False,
    "vllm_tensor_parallel_size": 2,
    "importance_sampling_level": "sequence",
    "top_entropy_quantile": 0.2,
    "epsilon": 0.1,
}


def test_every_key_that_is_said_to_work_is_trls():
    assert set(RL_KEYS) <= {field.name for field in dataclasses.fields(GRPOConfig)}


def test_keys_without_an_effect_load_with_a_warning_and_change_nothing(sums):
    plain, odd = sums.train("plain"), sums.train("odd", observer=(listener := Listener()), train={"trl": UNUSED})
    assert [key for key in UNUSED if not any(f"`train.trl.{key}` has no effect" in w for w in listener.warnings)] == []
    torch.testing.assert_close(weights(odd.run / "final"), weights(plain.run / "final"), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("sections", "unused"),
    [
        ({"train": {"max_staleness": 1, "trl": {"epsilon": 0.1, "beta": 0.1, "weight_decay": 0.1}}}, []),
        ({"train": {"trl": {"lr_scheduler_type": "reduce_lr_on_plateau"}}}, ["train.trl.lr_scheduler_type"]),
        (
            {"warm_start": {"teacher": "http://127.0.0.1:9", "trl": {"max_grad_norm": 2, "padding_free": True}}},
            ["warm_start.trl.padding_free"],
        ),
    ],
)
def test_the_dry_run_names_just_those(project, sections, unused):
    findings = toolrl.dry_run(project.recipe(**sections)).findings
    assert [each.message.split("`")[1] for each in findings if each.code == "unused_setting"] == unused
