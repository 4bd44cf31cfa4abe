"""A game on OpenEnv's own server, which allows one session: python openenv_server.py PORT."""

import os
import sys

os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Add(Action):
    """Adds to the total."""

    amount: int


class Seen(Observation):
    text: str


class ReachTen(Environment):
    def reset(self, seed=None, **_):
        self.total = seed % 5
        return Seen(text=f"The total is {self.total}.")

    def step(self, action, **_):
        self.total += action.amount
        done = self.total >= 10
        return Seen(text=f"{self.total}", done=done, reward=1.0 if self.total == 10 else None)

    @property
    def state(self):
        return State()


if __name__ == "__main__":
    app = create_fastapi_app(ReachTen, Add, Seen)
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="critical")
