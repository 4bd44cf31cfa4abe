"""The models that the recipes on `doors` start from."""

import dataclasses
import random

from harness import warm_start
from toys import RULE, doors, random_doors

from agentrl_jax.envs import Task


def novice():
    """It obeys notes, and otherwise guesses."""
    return warm_start("novice", random_doors(), steps=2000)


def teacher():
    """It knows the rule, also that of the cellars."""

    def generate(name):
        return Task("?", columns={"signs": random.Random(name).choices(list(RULE), k=8)})

    env = dataclasses.replace(doors(), generate=generate)
    return warm_start("teacher", env, steps=100, model=novice())
