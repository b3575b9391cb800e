"""Where a model's files are, found without loading its weights."""

import contextlib
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolrl.errors import InputError, describe
from toolrl.runtime.files import read_json

DEFAULT_CONTEXT = 8192
ADAPTER_CONFIG = "adapter_config.json"


def load_failure(name: str, error: Exception) -> InputError:
    cause = describe(error).splitlines()[0][:300]
    if "trust_remote_code" in str(error):
        return InputError(f"{name} brings its own Python. Read it, and set `model.trust_remote_code: true` to run it.")
    if type(error).__name__ == "SafetensorError":
        return InputError(f"The weights in {name} are damaged ({cause}). Use another checkpoint, or fetch them again.")
    if os.path.isabs(name):
        return InputError(f"{name} is not a model folder that transformers can load: {cause}")
    if os.environ.get("HF_HUB_OFFLINE", "0") not in ("0", ""):
        return InputError(f"Could not load the model {name}: it is not downloaded, and HF_HUB_OFFLINE is set.")
    return InputError(
        f"Could not load the model {name}: {cause}\n"
        "Check its name and your connection. For a gated model, run `hf auth login`. A folder works too."
    )


def model_folder(name: str, revision: str | None = None) -> Path:
    """For a hub id, where its files are once they are downloaded."""
    from huggingface_hub import hf_hub_download

    return Path(name) if os.path.isdir(name) else Path(hf_hub_download(name, "config.json", revision=revision)).parent


def weight_files(name: str, revision: str | None = None) -> list[Path]:
    folder = model_folder(name, revision)
    return sorted(folder.glob("*.safetensors")) or sorted(folder.glob("*model*.bin"))


@dataclass(frozen=True)
class Adapter:
    """What a LoRA folder says of itself."""

    base: str
    revision: str | None
    settings: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> "Adapter | None":
        if not (path := folder / ADAPTER_CONFIG).is_file():
            return None
        settings = read_json(path)
        base, revision = settings.get("base_model_name_or_path"), settings.get("revision")
        if not (base and isinstance(base, str)):
            raise InputError(f"{path} doesn't name its base model. Set `base_model_name_or_path` there.")
        return cls(base, str(revision) if revision else None, settings)


@dataclass(frozen=True)
class ModelSource:
    """A model's configuration and tokenizer, and where its weights are."""

    base: str  # The hub id or folder with the weights.
    revision: str | None
    adapter: str | None  # A folder with a LoRA adapter to put on top of them.
    config: Any
    tokenizer: Any
    stop_ids: list[int]
    lora_rank: int | None = None
    trust_remote_code: bool = False

    @classmethod
    def find(cls, name: str, revision: str | None = None, trust_remote_code: bool = False) -> "ModelSource":
        from transformers import AutoConfig, AutoTokenizer, GenerationConfig

        if os.path.isabs(name) and not os.path.isdir(name):
            raise InputError(f"The model folder {name} does not exist.")
        base, adapter, with_tokenizer, rank = name, None, name, None
        if lora := Adapter.read(Path(name)):
            base, revision, adapter, rank = lora.base, lora.revision, name, lora.settings.get("r")
            with_tokenizer = name if (Path(name) / "tokenizer_config.json").exists() else base
        try:
            config = AutoConfig.from_pretrained(base, revision=revision, trust_remote_code=trust_remote_code)
            tokenizer = AutoTokenizer.from_pretrained(
                with_tokenizer, revision=revision, trust_remote_code=trust_remote_code
            )
        except Exception as error:  # the hub, the network and the file formats each have their own
            raise load_failure(base, error) from error
        stops = getattr(config.get_text_config(), "eos_token_id", None)
        with contextlib.suppress(OSError, ValueError):
            stops = GenerationConfig.from_pretrained(base, revision=revision).eos_token_id or stops
        stops = [stops] if isinstance(stops, int) else stops or []
        return cls(base, revision, adapter, config, tokenizer, stops, rank, trust_remote_code)

    @property
    def is_multimodal(self) -> bool:
        """It also reads images or sound, as Qwen3.5 and the larger Gemmas do. Only its language model is trained."""
        return self.config.get_text_config() is not self.config

    def context(self, wanted: int | None) -> int:
        limit = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        if wanted and limit and wanted > limit:
            raise InputError(f"`generation.max_context` is {wanted}, but the model's limit is {limit}.")
        return wanted or min(limit or DEFAULT_CONTEXT, DEFAULT_CONTEXT)


def copy_model(source: ModelSource, target: Path) -> None:
    """Its adapter if it has one, and else its weights, with what loads them. Not its tokenizer."""
    name, revision = (source.adapter, None) if source.adapter else (source.base, source.revision)
    folder = Path(name) if source.adapter else model_folder(name, revision)
    patterns = ("config.json", "generation_config.json", ADAPTER_CONFIG, "*.index.json", "*.py")
    for file in (*weight_files(name, revision), *(file for pattern in patterns for file in folder.glob(pattern))):
        shutil.copyfile(file, target / file.name)
