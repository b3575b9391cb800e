"""OpenEnv servers, made with the openenv package. It runs in a virtual environment of its own."""

import sys

import uvicorn
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Guess(Action):
    """Guess the number."""

    number: int


class Hint(Observation):
    hint: str


class Game(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, **others):
        self._secret, self._steps = seed + 10, 0
        return Hint(hint="Guess my number.", metadata={"secret": self._secret})

    def step(self, action, **others):
        self._steps += 1
        if action.number < 0:
            raise ValueError("no negatives")
        won = action.number == self._secret
        return Hint(
            hint="right" if won else "higher" if action.number < self._secret else "lower", reward=won, done=won
        )

    @property
    def state(self):
        return State(step_count=self._steps)


class Echo(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self):
        tools = FastMCP("echo")

        @tools.tool
        def shout(text: str) -> str:
            """Shout a text."""
            return text.upper()

        super().__init__(tools)

    def reset(self, **others):
        return Observation()

    def _step_impl(self, action, **others):
        return Observation()

    @property
    def state(self):
        return State()


class Use(Action):
    """Use a tool. This has a `tool_name`, as in finqa_env and calendar_env, and is not MCP."""

    tool_name: str
    tool_args: dict = {}  # noqa: RUF012


class Desk(Game):
    def step(self, action, **others):
        return Hint(hint=f"{action.tool_name} ran")

    def reset(self, **others):
        self._steps = 0
        return Hint(hint="Ready.")


kinds = {"desk": (Desk, Use, Hint), "game": (Game, Guess, Hint), "echo": (Echo, CallToolAction, CallToolObservation)}
app = create_fastapi_app(*kinds[sys.argv[1]], max_concurrent_envs=2)
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[2]), log_level="critical")
