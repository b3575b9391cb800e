import os

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

import pytest
from hypothesis import settings

from tests.support import tiny
from tests.support.recipes import Project

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_record_of_trust(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def plain_model(tmp_path_factory):
    """A random Llama whose template, like SmolLM2's, knows nothing of tools."""
    return tiny.save(tmp_path_factory.mktemp("plain"), tiny.model("llama"), tiny.tokenizer())


@pytest.fixture(scope="session")
def caller(tmp_path_factory):
    """A Qwen3 that thinks, calls the calculator and answers. It is right about half the time."""
    return tiny.save(tmp_path_factory.mktemp("caller"), *tiny.taught_caller())


@pytest.fixture
def project(tmp_path, plain_model):
    return Project(tmp_path, plain_model)


@pytest.fixture
def sums(tmp_path, caller):
    """The recipe that `caller` was taught on."""
    project = Project(tmp_path, caller)
    project.base["env"] |= {
        "tasks": project.tasks([{"prompt": tiny.question(n), "answer": 4} for n in range(40)]),
        "holdout": 0.25,
        "max_turns": 2,
        "rewards": {"turn": [{"type": "result_has_answer", "weight": 0.5}]},
    }
    project.base["generation"] = {"max_new_tokens": 60}
    project.base["train"] = {"steps": 2, "tasks_per_step": 2, "group_size": 6, "learning_rate": 1e-3, "audit": False}
    return project
