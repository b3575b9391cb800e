import dataclasses

import pytest
from trl import GRPOConfig

import toolrl
from toolrl.recipe.load import dump_recipe
from toolrl.recipe.trl_settings import RL_KEYS
from toolrl.runs.migrate import HEADER
from toolrl.yaml_document import Document, to_yaml

UNUSED = {
    "shuffle_dataset": False,
    "vllm_tensor_parallel_size": 2,
    "importance_sampling_level": "sequence",
    "top_entropy_quantile": 0.2,
    "epsilon": 0.1,
    "lr_scheduler_type": "reduce_lr_on_plateau",
}
TEACHER = {"teacher": "http://127.0.0.1:9"}


def test_every_key_that_is_said_to_work_is_trls():
    assert set(RL_KEYS) <= {field.name for field in dataclasses.fields(GRPOConfig)}


@pytest.mark.parametrize("key", UNUSED)
def test_a_key_without_an_effect_is_refused_with_the_reason(project, key):
    with pytest.raises(toolrl.InputError, match=rf"train\.trl\.{key}: this would have no effect, as \w+"):
        toolrl.load_recipe(project.recipe(train={"trl": {key: UNUSED[key]}}))


def test_the_warm_start_takes_only_the_optimizers_keys(project):
    assert toolrl.load_recipe(project.recipe(train={"max_staleness": 1, "trl": {"epsilon": 0.1}})).train.trl
    assert toolrl.load_recipe(project.recipe(warm_start=TEACHER | {"trl": {"max_grad_norm": 2}})).warm_start.trl
    with pytest.raises(toolrl.InputError, match=r"warm_start\.trl\.padding_free: this would have no effect"):
        toolrl.load_recipe(project.recipe(warm_start=TEACHER | {"trl": {"padding_free": True}}))


@pytest.mark.parametrize(("lora", "rates"), [(False, (3e-5, 1e-4)), (True, (3e-4, 5e-4))])
def test_a_stored_run_loses_those_keys_and_keeps_the_rate_that_null_meant(project, lora, rates):
    today = toolrl.load_recipe(project.recipe(model={"lora": lora}, warm_start=TEACHER))
    stored = Document.parse(dump_recipe(today).removeprefix(HEADER), "stored").value
    stored["train"] |= {"learning_rate": None, "trl": UNUSED | {"beta": 0.1}}
    stored["warm_start"] |= {"learning_rate": None, "trl": {"padding_free": True}}
    recipe = toolrl.load_recipe(project.write("stored.yaml", to_yaml(stored)))
    assert (recipe.train.learning_rate, recipe.warm_start.learning_rate) == rates
    assert (recipe.train.trl, recipe.warm_start.trl) == ({"beta": 0.1}, {})
    with pytest.raises(toolrl.InputError, match="expected `auto` or a number"):
        toolrl.load_recipe(project.recipe(train={"learning_rate": None}))
