"""Small tasks that several recipes share. Their demonstrations leave RL something to learn."""

import dataclasses
import random

from agentrl_jax.envs import Environment, Move, Step, Task

DOORS = ["1", "2", "3", "4"]
COLOURS = ["red", "blue", "green", "gold", "pink", "grey", "teal", "plum"]
CELLARS = ["damp", "dusty", "cold", "dim"]
RULE = {sign: DOORS[number % 4] for number, sign in enumerate(COLOURS + CELLARS)}
NAMES = [f"n{number}" for number in range(8)]
VALUES = [f"v{number}" for number in range(8)]
# Each is one token of the tiny model.
WORDS = [
    *RULE,
    *(sign + door for sign in COLOURS for door in DOORS),
    *(f"no{door}" for door in DOORS),
    *NAMES,
    *VALUES,
    *map(str, range(10, 40)),
    *("<action>", "</action>", "<ask>", "</ask>", "hm", "dark", "higher", "lower", "unavailable"),
    *("login", "find", "price", "cart", "pay", "ship"),
]


def act(action, thought=""):
    return Move("action", {"action": action}, thought=thought)


def action_of(turn):
    return turn.partition("<action>")[2].partition("</action>")[0]


def thought_of(turn):
    return turn.partition("<think>")[2].partition("</think>")[0]


def notes_on(signs, rule=RULE):
    """A note such as "red1" says that a red sign means door 1."""
    return " ".join(sign + rule[sign] for sign in signs)


class Doors:
    """A row of rooms, in each of which the colour of a sign decides which of four doors opens.

    A wrong door ends the episode. With `cellars` it leads to a cellar instead, whose own sign says
    which door leads back. In a task that is "jammed", the first door leads there in any case.
    """

    def __init__(self, cellars, beside):
        self._has_cellars, self._beside = cellars, beside

    def reset(self, task, seed):
        self._task, self._rng = task, random.Random(seed)
        self._signs = list(task.columns["signs"])
        self._is_jammed = task.columns.get("jammed", False)
        return self._view()

    def step(self, action):
        """Opens a door."""
        sign = self._signs[0]
        if action == self._task.columns.get("rule", RULE)[sign] and not self._is_jammed:
            del self._signs[0]
        elif not self._has_cellars:
            return Step("dark", done=True)
        elif sign not in CELLARS:
            self._signs.insert(0, self._rng.choice(CELLARS))
        self._is_jammed = False
        return Step(self._view()) if self._signs else Step("out", 1.0, done=True, solved=True)

    def _view(self):
        return f"{self._beside(self._task, self._signs[0])} {self._signs[0]}".strip()


def doors(
    rooms=3, *, colours=COLOURS, cellars=False, beside=lambda task, sign: "", thought=lambda rng: ""
):
    """The question holds any notes. `beside` adds text to a sign. Demonstrations are right."""

    def generate(name):
        return Task("?", columns={"signs": random.Random(name).sample(colours, rooms)})

    def demonstrate(task, rng):
        rule = task.columns.get("rule", RULE)
        return [act(rule[sign], thought(rng)) for sign in task.columns["signs"]]

    return Environment(
        world=lambda: Doors(cellars, beside),
        fork="replay",
        generate=generate,
        demonstrate=demonstrate,
        system_prompt="",
        idle_reward=0.0,
    )


def random_doors(**settings):
    """Each task has a rule of its own, so a model learns to obey notes, and otherwise to guess."""

    def generate(name):
        rng = random.Random(name)
        rule = {sign: rng.choice(DOORS) for sign in COLOURS}
        signs = rng.sample(COLOURS, rng.choice([1, 2, 2, 2, 3, 3, 3, 4, 5, 6, 8]))
        others = rng.choice([0, 0, 0.3, 1])
        noted = [sign for sign in COLOURS if rng.random() < (0.85 if sign in signs else others)]
        noted = rng.sample(noted, len(noted)) if rng.random() < 0.8 else []
        beside = {}
        for sign in signs:
            wrong = rng.choice([door for door in DOORS if door != rule[sign]])
            hints = [notes_on([rng.choice([sign, *signs])], rule), notes_on([sign], rule)]
            hints = [hint for hint in (*hints, f"no{wrong}") if rng.random() < 0.5 and not noted]
            beside[sign] = " ".join(hints) if rng.random() < 0.5 else ""
        columns = {"signs": signs, "rule": rule, "beside": beside}
        return Task(f"{notes_on(noted, rule)}?", columns=columns)

    env = doors(beside=lambda task, sign: task.columns["beside"][sign], **settings)
    return dataclasses.replace(env, generate=generate)


def search(task: Task, query: str) -> str:
    """Shows the value of a name."""
    return task.columns["facts"].get(query, "unknown")


def sum_task(name):
    """Two numbers from 10 to 13."""
    first, second = random.Random(name).choices(range(10, 14), k=2)
    return Task(f"{first}+{second}?", (str(first + second),))


def rough_answer(task, rng):
    """It is right a third of the time."""
    return str(int(task.answers[0]) + rng.choice([0, 0, -2, -1, 1, 2]))
