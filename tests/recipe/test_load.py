import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolrl.errors import InputError
from toolrl.recipe.catalogue import recipe_schema
from toolrl.recipe.load import dump_recipe, load_recipe, overridden_keys
from toolrl.recipe.shipped import shipped_recipes
from toolrl.yaml_document import Document, to_yaml

START = "model: org/model\nenv:\n  tasks: {generator: arithmetic}\n"


def load(tmp_path, text, *overrides):
    (tmp_path / "r.yaml").write_text(text, encoding="utf-8")
    return load_recipe(tmp_path / "r.yaml", overrides)


def test_values_mean_what_was_typed(tmp_path):
    answers = ["no", "010", "1:30", "1.50", "true", "2026-01-02"]
    examples = "".join(f"    - answer: {answer}\n" for answer in answers)
    recipe = load(tmp_path, f"{START}  examples:\n{examples}train:\n  learning_rate: 1e-5\n")
    assert recipe.train.learning_rate == 1e-5
    assert [example.answer for example in recipe.env.examples] == answers


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  steps: 1\n  steps: 2\n", "r.yaml:6: `steps` is given twice, on lines 5 and 6"),
        ("train:\n  lerning_rate: 1\n", "r.yaml:5: train.lerning_rate: unknown key. Did you mean `learning_rate`"),
        ("steps: 3\n", "belongs under `train`"),
        ("train: {steps: many}\n", "r.yaml:4: train.steps: expected a whole number, got 'many'"),
        ("train: {group_size: 1}\n", "greater than or equal to 2"),
        ("  tools:\n    - calculater\n", "r.yaml:5: .*Did you mean `calculator`"),
        ("  tools:\n    - {type: function, ref: gone.py:f}\n", "gone.py does not exist"),
        ("  rewards: {turn: [exact_match]}\n", "belongs under `outcome`"),
        ("generation: {top_p: 0.9}\n", "whole distribution"),
        ("train: {trl: {loss_type: grpo}}\n", "dapo, cispo"),
        ("train: {trl: {max_steps: 3}}\n", "Use `train.steps`"),
        ("\ttrain: {}\n", "Indent with spaces"),
        ("train: !!python/object:os.system x\n", "tags"),
        ("a: &a [*a]\n", "aliases"),
    ],
)
def test_an_error_gives_the_place_and_the_remedy(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, START + text)


def test_the_keys_that_overrides_set_are_those_of_the_section_itself():
    overrides = ["train={steps: 3, trl: {seed: 1}}", " train.minutes=2", "train.guidance.probes=1", "eval.seed=1"]
    assert overridden_keys(overrides, "train") == {"steps", "trl", "minutes", "guidance"}
    assert overridden_keys(overrides, "env") == set()


def test_overrides(tmp_path):
    overrides = (
        "train.steps=3",
        "model.lora.r=4",
        "env.tools.0.timeout=2",
        "env.tasks={generator: seeds}",
        "env.system=no",
    )
    recipe = load(tmp_path, START.replace("arithmetic", "arithmetic, count: 5") + "  tools: [calculator]\n", *overrides)
    assert (recipe.train.steps, recipe.model.name, recipe.model.lora.r, recipe.env.system) == (3, "org/model", 4, "no")
    assert recipe.env.tools[0].timeout == 2
    assert recipe.env.tasks.count != 5  # a mapping replaces the old one whole


@pytest.mark.parametrize(
    "override", ["train.step=3", "train.steps", "train.steps=x", "env.tools.4.type=sql", "trian.steps=1"]
)
def test_a_bad_override_is_named(tmp_path, override):
    with pytest.raises(InputError, match=f"--set {override}"):
        load(tmp_path, START, override)


@pytest.mark.parametrize("name", shipped_recipes())
def test_a_shipped_recipe_loads_fits_the_schema_and_survives_being_saved(tmp_path, name):
    recipe = load_recipe(name)
    assert load(tmp_path, dump_recipe(recipe)) == recipe
    for text in (shipped_recipes()[name].read_text(), dump_recipe(recipe)):
        jsonschema.validate(Document.parse(text, name).value, recipe_schema())


@pytest.mark.parametrize(
    "text",
    [
        "warm_start: false",
        "train: {guidance: false, stop_on: all}",
        "train: {stop_on: flat_groups}",
        "generation: {server: {urls: 'http://127.0.0.1:8001'}}",
    ],
)
def test_the_schema_takes_the_short_forms_that_the_loader_does(tmp_path, text):
    load(tmp_path, START + text)
    jsonschema.validate(Document.parse(START + text, "").value, recipe_schema())


@pytest.mark.parametrize(
    "text", ["train: {lerning_rate: 1}", "  tools: [calculater]", "  tools: [{type: sql}]", "  world: shop.py"]
)
def test_the_schema_refuses_what_the_loader_does(text):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(Document.parse(START + text, "").value, recipe_schema())


@given(st.recursive(st.text() | st.integers(-9, 9) | st.floats(-1e9, 1e9) | st.booleans() | st.none(), st.lists))
def test_what_is_saved_is_read_back(value):
    assert Document.parse(to_yaml({"key": value}), "").value == {"key": value}


@given(st.integers(0, 1100), st.integers(0, 30), st.text("{}[]:,-&*!#'\"\n 01a.", max_size=5))
def test_a_damaged_recipe_loads_or_is_refused(tmp_path_factory, position, removed, junk):
    text = shipped_recipes()["quickstart"].read_text()
    try:
        assert load(tmp_path_factory.getbasetemp(), text[:position] + junk + text[position + removed :]).environments
    except InputError as error:
        assert "r.yaml" in str(error)
