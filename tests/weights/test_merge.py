import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from peft.utils import merge_utils
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import toolrl
from tests.support import tiny
from toolrl.modeling.source import ModelSource
from toolrl.weights.merge.method import Merge


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr("toolrl.weights.merge.saved.BLOCK", 3000)


def loaded(folder):
    return AutoModelForCausalLM.from_pretrained(folder).state_dict()


def moved(folder, seed, shard="1GB", dtype=torch.float32, tokenizer=None, **changes):
    model = tiny.model(**changes)
    torch.manual_seed(seed)
    for weight in model.parameters():
        weight.data += 0.01 * torch.randn_like(weight)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    (tokenizer or tiny.tokenizer()).save_pretrained(folder)
    return str(folder)


def adapter(folder, base, seed, **settings):
    torch.manual_seed(seed)
    config = LoraConfig(**{"target_modules": "all-linear", "init_lora_weights": False} | settings)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    model.save_pretrained(folder)
    return model.merge_and_unload().state_dict()


@pytest.mark.parametrize("method", ["average", "task_arithmetic", "ties"])
def test_block_by_block_across_shards_equals_whole_tensors(tmp_path, plain_model, method, monkeypatch):
    monkeypatch.setattr("toolrl.weights.merge.saved._SHARD_BYTES", 200_000)
    folders = [moved(tmp_path / name, n, shard) for n, (name, shard) in enumerate({"a": "60KB", "b": "1GB"}.items())]
    toolrl.merge(folders, tmp_path / "out", method, weights=[3, 1], base=plain_model, density=0.3)
    base, parents, weights = loaded(plain_model), list(map(loaded, folders)), torch.tensor([3.0, 1.0])
    for name, found in loaded(tmp_path / "out").items():
        updates = [each[name] - base[name] for each in parents]
        change = {
            "average": merge_utils.task_arithmetic(updates, weights / 4),
            "task_arithmetic": merge_utils.task_arithmetic(updates, weights),
            "ties": merge_utils.ties(updates, weights, 0.3),
        }[method]
        torch.testing.assert_close(found, base[name] + change, atol=1e-6, rtol=0)
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 1


def test_dare_drops_a_share_and_scales_up_the_rest(tmp_path, plain_model):
    one, name = moved(tmp_path / "a", 1), "lm_head.weight"
    toolrl.merge([one, plain_model], tmp_path / "out", "dare", base=plain_model, density=0.25)
    update, change = (loaded(each)[name] - loaded(plain_model)[name] for each in (one, tmp_path / "out"))
    kept = change != 0
    assert kept.float().mean() == pytest.approx(0.25, abs=0.01)
    torch.testing.assert_close(change[kept], 4 * update[kept])


def test_an_average_needs_no_base_and_keeps_the_dtype(project):
    a, b = (moved(project.folder / name, n, dtype=torch.bfloat16) for n, name in enumerate("ab"))
    assert project.run("merge", a, b, "--out", "out").returncode == 0
    for name, found in load_file(project.folder / "out/model.safetensors").items():
        assert torch.equal(found, ((loaded(a)[name].float() + loaded(b)[name].float()) / 2).bfloat16())


def test_adapters_merge_by_their_products(tmp_path, plain_model):
    a = adapter(tmp_path / "a", plain_model, 1, r=4, use_rslora=True, alpha_pattern={"q_proj": 3})
    b = adapter(tmp_path / "b", plain_model, 2, r=8, target_modules=["v_proj", "embed_tokens"])
    assert toolrl.merge([tmp_path / "a", tmp_path / "b"], tmp_path / "out").base == plain_model
    for name, found in loaded(tmp_path / "out").items():
        torch.testing.assert_close(found, (a[name] + b[name]) / 2)


def test_orthogonality_is_by_layer(tmp_path):
    layers = {"base": [[0, 0, 0, 0]] * 2, "a": [[1, 1, 0, 0], [1, 2, 0, 0]], "b": [[1, -1, 5, 0], [-2, -4, 0, 0]]}
    for name, rows in layers.items():
        (tmp_path / name).mkdir()
        tensors = {f"layers.{n}.w": torch.tensor(row).float() for n, row in enumerate(rows)}
        save_file(tensors, tmp_path / name / "model.safetensors")
    (pair,) = toolrl.merge([tmp_path / "a", tmp_path / "b"], tmp_path / "o", base=str(tmp_path / "base")).orthogonality
    assert pair["layers"] == {
        "layers.0": {"cosine": 0, "sign_conflicts": 0.5},
        "layers.1": {"cosine": -1, "sign_conflicts": 1},
    }
    assert (pair["cosine"], pair["sign_conflicts"]) == (pytest.approx(-10 / (7 * 47) ** 0.5), 0.75)


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        (lambda: {"intermediate_size": 32}, "shapes differ: `model.layers.0.mlp"),
        (lambda: {"num_hidden_layers": 3}, "is missing in"),
        (lambda: {"hidden_act": "gelu"}, "architectures differ"),
        (lambda: {"tokenizer": tiny.tokenizer(special=["<other>"])}, "tokenizers"),
        (lambda: {"tokenizer": tiny.tokenizer(tiny.CHATML + " ")}, "chat templates"),
    ],
)
def test_unlike_models_are_refused_with_the_reason(tmp_path, plain_model, other, reason):
    with pytest.raises(toolrl.InputError, match=reason):
        toolrl.merge([plain_model, moved(tmp_path / "b", 1, **other())], tmp_path / "out")
    assert not list(tmp_path.glob("*out"))


def test_bases_must_hold_the_same_weights_wherever_they_lie(tmp_path, plain_model):
    for name, base in {"a": plain_model, "b": shutil.copytree(plain_model, tmp_path / "copy")}.items():
        adapter(tmp_path / name, str(base), 1)
    toolrl.merge([tmp_path / "a", tmp_path / "b"], tmp_path / "fine", "ties")
    adapter(tmp_path / "c", moved(tmp_path / "other", 1), 1)
    with pytest.raises(toolrl.InputError, match="no common base"):
        toolrl.merge([tmp_path / "a", tmp_path / "c"], tmp_path / "out")


@pytest.mark.parametrize(
    ("settings", "reason"),
    [("{}", "name its base"), ('{"base_model_name_or_path": null}', "name its base"), ("{", "damaged")],
)
def test_an_adapter_must_name_its_base(tmp_path, plain_model, settings, reason):
    adapter(tmp_path / "a", str(plain_model), 1)
    (tmp_path / "a/adapter_config.json").write_text(settings)
    with pytest.raises(toolrl.InputError, match=reason):
        toolrl.merge([tmp_path / "a", plain_model], tmp_path / "out")
    with pytest.raises(toolrl.InputError, match=reason):
        ModelSource.find(str(tmp_path / "a"))


def test_an_adapters_alpha_must_be_a_number(tmp_path, plain_model):
    adapter(tmp_path / "a", str(plain_model), 1)
    path = tmp_path / "a/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"lora_alpha": "16"}))
    with pytest.raises(toolrl.InputError, match="is '16', not a number"):
        toolrl.merge([tmp_path / "a", plain_model], tmp_path / "out")


def test_pickles_damage_and_a_folder_in_use_are_refused(tmp_path, plain_model):
    both, weights = [plain_model, moved(tmp_path / "b", 1)], tmp_path / "b/model.safetensors"
    with pytest.raises(toolrl.InputError, match="not an empty folder"):
        toolrl.merge(both, both[1])
    with pytest.raises(toolrl.InputError, match="Give --base"):
        toolrl.merge(both, tmp_path / "out", "ties")
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(toolrl.InputError, match="damaged"):
        toolrl.merge(both, tmp_path / "out")
    weights.rename(weights.with_name("pytorch_model.bin"))
    with pytest.raises(toolrl.InputError, match="pickles"):
        toolrl.merge(both, tmp_path / "out")


@pytest.mark.slow
def test_runs_know_their_base_and_are_scored_on_each_others_tasks(sums):
    sums.train("full")
    sums.train("lora", model={"lora": True}, env={"holdout": 0.5})
    ended = sums.run("merge", "full", "lora", "--out", "both", "--method", "ties", "--eval", "--json")
    assert ended.returncode == 0, ended.stderr
    scores = json.loads(ended.stdout)["eval"]
    models = ["(base)", "full", "lora", "(merge)"]
    assert {env: list(each["accuracy"]) for env, each in scores.items()} == {"full": models, "lora": models}
    own = toolrl.evaluate(sums.folder / "both").envs["env-2"].metrics["accuracy"].mean
    assert own == scores["lora"]["accuracy"]["(merge)"]["mean"]


def test_models_whose_names_collide_all_count(tmp_path):
    models = [moved(tmp_path / place, seed) for seed, place in enumerate(("a/q", "b/q", "q-2"))]
    assert toolrl.merge(models, tmp_path / "out", weights=[1, 2, 3]).weights == [1, 2, 3]


def test_the_language_model_of_a_base_that_reads_images_merges(tmp_path):
    text = {"vocab_size": 640, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
    text |= {"layer_types": ["full_attention"], "num_attention_heads": 2, "num_key_value_heads": 1}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config, base = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision), tmp_path / "base"
    AutoModelForImageTextToText.from_config(config).save_pretrained(base)
    trained = AutoModelForCausalLM.from_pretrained(base)
    for weight in trained.parameters():
        weight.data += 0.5
    trained.save_pretrained(tmp_path / "full")
    adapted = adapter(tmp_path / "lora", str(base), 1)
    for order in (["full", "lora"], ["lora", "full"]):
        toolrl.merge([tmp_path / each for each in order], tmp_path / f"from-{order[0]}", "task_arithmetic", base=base)
        torch.testing.assert_close(loaded(tmp_path / f"from-{order[0]}"), {k: v + 0.5 for k, v in adapted.items()})


@pytest.mark.parametrize(("cosine", "said"), [(0.3, "overlap"), (-0.3, "conflict")])
def test_the_warning_tells_updates_that_overlap_from_those_that_conflict(tmp_path, cosine, said):
    pairs = [{"models": ["a", "b"], "cosine": cosine}, {"models": ["a", "c"], "cosine": 0.01}]
    merge = Merge(tmp_path, "average", "base", {name: name for name in "abc"}, [1 / 3] * 3, pairs)
    assert f"a and b {said}, with a cosine of {cosine:.2f}" in merge.warning
