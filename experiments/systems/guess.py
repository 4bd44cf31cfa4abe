"""The task `guess`: find a number from 0 to 7 in three tries, told "higher" or "lower"."""

import functools
import random

from toys import act

from agentrl_jax.envs import Environment, Step, Task

NUMBERS = tuple(range(8))
TRIES = 3
HEEDING = 0.3
GAMMA = 0.95  # Of the exact values.


class Guess:
    def reset(self, task, seed):
        self._number = str(task.columns["number"])
        return ""

    def step(self, action):
        """Names a number."""
        if action == self._number:
            return Step("out", 1.0, done=True, solved=True)
        return Step("higher" if action < self._number else "lower")


def narrowed(possible, guess, is_higher):
    return tuple(x for x in possible if x != guess and (x > guess) == is_higher)


def demonstrate(task, rng):
    """Some guesses heed what has been said, and the others are random."""
    possible = NUMBERS
    for _ in range(TRIES):
        guess = rng.choice(possible if rng.random() < HEEDING and possible else NUMBERS)
        possible = narrowed(possible, guess, task.columns["number"] > guess)
        yield act(str(guess))


@functools.cache
def exact_value(possible, tries):
    """Of the demonstrations' policy, which the warm start imitates."""
    value = 0.0
    for guess in NUMBERS if tries and possible else ():
        chance = (1 - HEEDING) / len(NUMBERS) + HEEDING * (guess in possible) / len(possible)
        rests = [narrowed(possible, guess, is_higher) for is_higher in (False, True)]
        later = sum(len(rest) * exact_value(rest, tries - 1) for rest in rests)
        value += chance * ((guess in possible) + GAMMA * later) / len(possible)
    return value


def value_of(history):
    possible = NUMBERS
    for guess, seen in zip(history[::2], history[1::2], strict=True):
        possible = (
            narrowed(possible, int(guess), seen == "higher") if guess.isdecimal() else possible
        )
    return exact_value(possible, TRIES - len(history) // 2)


def task_of(number):
    return Task("?", columns={"number": number})


ENV = Environment(
    world=Guess,
    generate=lambda name: task_of(random.Random(name).randrange(8)),
    demonstrate=demonstrate,
    system_prompt="",
    idle_reward=0.0,
)
