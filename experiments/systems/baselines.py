"""RLOO, Dr. GRPO, CISPO and MaxRL each learn `doors`. The other arm is not trained."""

import dataclasses

from harness import evaluate, main
from toys import doors
from warm_starts import novice

import agentrl_jax as arl

NAMES = ("rloo", "dr_grpo", "cispo", "maxrl")


def measure(trial):
    env, figures = doors(rooms=2), {}
    for name in NAMES:
        own = dataclasses.replace(trial, folder=trial.folder / name)
        if trial.is_on:
            own.train(novice(), env, arl.preset(name, chains=8), steps=16, max_turns=8)
        figures[name] = evaluate(own.folder if trial.is_on else novice(), env, max_turns=8)["em"]
    return figures


def passes(**success):
    return min(success.values()) > 0.3


if __name__ == "__main__":
    main(measure, passes)
