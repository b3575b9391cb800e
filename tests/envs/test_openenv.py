import os
from pathlib import Path

import pytest

import toolrl
from tests.support.recipes import call
from tests.support.servers import free_port, listening
from toolrl.errors import InputError

pytestmark = pytest.mark.openenv


def served(kind):
    port = free_port()
    with listening(
        [os.environ["OPENENV_PYTHON"], Path(__file__).parents[1] / "support/openenv_server.py", kind, port], port
    ):
        yield {"tasks": {"generator": "seeds", "count": 20}, "tools": [], "world": f"http://127.0.0.1:{port}"}


@pytest.fixture(scope="module")
def game():
    yield from served("game")


@pytest.fixture(scope="module")
def echo():
    yield from served("echo")


def test_episodes_have_their_own_sessions_and_wait_for_room(project, game):
    win, lose = [call("act", number=5), call("act", number=13), "ignored"], [call("act", number=20), "I give up"]
    episodes = project.play(*[win, lose] * 4, task=3, env=game)
    assert [episode.correct for episode in episodes] == [True, False] * 4
    won = episodes[0]
    assert won.opening == [{"role": "user", "content": "Guess my number."}]  # without the secret in its metadata
    assert [each.result for each in won.tool_calls] == ["higher", "right"]
    assert (won.stop_reason, won.state["step_count"], won.turns[0].advantage > 0) == ("env_done", 2, True)


def test_a_refused_action_is_an_error_that_the_model_reads(project, game):
    (episode,) = project.play([call("act", number=-1), call("act", number="x"), call("act", number=10)], env=game)
    assert "no negatives" in episode.tool_calls[0].error and "not of type 'integer'" in episode.tool_calls[1].error
    assert episode.correct


def test_an_environments_mcp_tools_are_listed_and_called(project, echo):
    (episode,) = project.play([call("shout", text="hei"), "done"], env=echo)
    assert episode.tool_calls[0].result == "HEI"


@pytest.fixture
def desk():
    yield from served("desk")


def test_an_action_with_a_tool_name_is_not_taken_for_mcp(project, desk):
    (episode,) = project.play([call("act", tool_name="sql_query", tool_args={"q": 1}), "done"], env=desk)
    assert episode.tool_calls[0].result == "sql_query ran"


def test_a_model_trains_against_it(project, game):
    result = project.train(env=game, train={"steps": 1, "group_size": 2}, generation={"max_new_tokens": 4})
    assert "unscored_rate" not in result.after.metrics


def test_a_server_that_is_not_there_is_named(project, game):
    with pytest.raises(InputError, match="did not answer as an OpenEnv server"):
        toolrl.dry_run(project.recipe(env=game | {"world": f"{game['world']}/elsewhere"}))
