"""A small OpenEnv server. After `pip install openenv-core`, start it with:

uvicorn server:app --port 8000
"""

import random
from typing import Any

from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Guess(Action):
    number: int


class Hint(Observation):
    text: str


class Game(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed: int | None = None, episode_id: str | None = None, **_: Any) -> Hint:
        self.secret = random.Random(seed).randint(1, 9)
        return Hint(text="Guess my number, from 1 to 9.")

    def step(self, action: Guess, timeout_s: float | None = None, **_: Any) -> Hint:
        if action.number == self.secret:
            return Hint(text="Right.", reward=1.0, done=True)
        return Hint(text="Lower." if action.number > self.secret else "Higher.")

    @property
    def state(self) -> State:
        return State()


# Every episode under way holds a connection, and OpenEnv's default is one.
app = create_fastapi_app(Game, Guess, Hint, max_concurrent_envs=1024)
