"""A long task with one reward at its end, in which few turns matter.

    python experiments/trees/maze.py FOLDER   # Writes an untrained tiny model for it.

An episode passes through eight rooms, and each shows its number and a sign. There are three kinds:

    lock      Of three doors only one leads towards the exit. The sign decides which, in all mazes.
    hall      All three doors lead to the same room. Its sign looks like that of a lock.
    passage   There is only the way on.

A wrong door leads to another wing, whose rooms look as plausible and which has no exit. The
demonstrations choose doors at random, so they teach the protocol and nothing about the signs.
"""

import random
import sys

import agentrl_jax as arl
from agentrl_jax.envs import Environment, Move, Step, Task

ROOMS = ["lock"] * 2 + ["hall"] * 3 + ["passage"] * 3
DOORS = ["left", "middle", "right"]
ONWARD = "on"
SIGNS = {
    "lock": ["red", "blue", "green", "gold", "pink", "grey"],
    "hall": ["oak", "elm", "ash", "fir", "yew", "pine"],
    "passage": [ONWARD],
}
RIGHT_DOOR = {sign: DOORS[number % len(DOORS)] for number, sign in enumerate(SIGNS["lock"])}


class Maze:
    def reset(self, task, seed):
        self._name = task.columns["name"]
        self._rooms = task.columns["rooms"]
        self._number = 0
        self._wrong_doors = ()
        return self._view()

    def step(self, action):
        """Takes a door."""
        if self._rooms[self._number] == "lock" and action != RIGHT_DOOR[self._sign()]:
            self._wrong_doors += (action,)
        self._number += 1
        if self._number < len(self._rooms):
            return Step(self._view())
        is_out = not self._wrong_doors
        return Step("end", float(is_out), done=True, solved=is_out)

    def _sign(self):
        rng = random.Random(f"{self._name}/{self._number}/{self._wrong_doors}")
        return rng.choice(SIGNS[self._rooms[self._number]])

    def _view(self):
        return f"{self._number}{self._sign()}"


def generate(name):
    rooms = random.Random(name).sample(ROOMS, len(ROOMS))
    return Task("?", columns={"name": name, "rooms": rooms})


def demonstrate(task, rng):
    for room in task.columns["rooms"]:
        yield Move("action", {"action": ONWARD if room == "passage" else rng.choice(DOORS)})


def maze():
    return Environment(
        world=Maze, generate=generate, demonstrate=demonstrate, system_prompt="", idle_reward=0.0
    )


if __name__ == "__main__":
    signs = [sign for own in SIGNS.values() for sign in own]
    arl.testing.tiny_model(sys.argv[1], [*DOORS, *signs, "end", "<action>", "</action>"])
