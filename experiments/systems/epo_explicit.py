"""EPO with explicit strategies (DAMO-ConvAI) on `doors`, where only the strategist sees the sign.

Before each turn the strategist gives a frozen actor a hint. Our judge is a script, which marks the
hints after which a door opened. Without the mechanism, every hint has the weight 1.
"""

import random

from harness import episodes, evaluate, load, main, warm_start_on
from toys import COLOURS, DOORS, RULE

from agentrl_jax.envs import Environment, Role, Task

ROOMS = 3


def hint_weights(marked, outcome, gamma=0.99):
    """Each hint's return over the largest. A marked hint earns 1, and else the last the outcome."""
    rewards = [*map(float, marked[:-1]), 1.0 if marked[-1] else outcome]
    returns = [sum(r * gamma**i for i, r in enumerate(rewards[t:])) for t in range(len(rewards))]
    largest = max(map(abs, returns))
    return [each / largest if largest else 0.0 for each in returns]


def rows_of(hints, weights):
    """An episode's loss is the mean over its turns, so each row has that part of its weight."""
    return [x | {"weight": weight / len(hints)} for x, weight in zip(hints, weights, strict=True)]


def doors(actor, shuffled=False):
    """If `shuffled`, the hints are those for other rooms."""

    def walk(task, team):
        signs = task.columns["signs"]
        for room, sign in enumerate(signs):
            hint = team.ask("strategist", signs[room - 1] if shuffled else sign)
            if team.ask("actor", f"hm{hint.text}").text != RULE[sign]:
                return 0.0
        return 1.0

    def generate(name):
        return Task("?", columns={"signs": random.Random(name).sample(COLOURS, ROOMS)})

    roles = {"strategist": Role(max_tokens=2), "actor": Role(max_tokens=2, model=load(actor))}
    return Environment(program=walk, roles=roles, generate=generate)


def converse(rng):
    """The strategist guesses, and the actor obeys."""
    door = rng.choice(DOORS)
    return [rng.choice(COLOURS) if rng.random() < 0.5 else f"hm{door}", door]


def measure(trial):
    first = warm_start_on("hints", converse, steps=100)

    def gather(model, seed):
        rows = []
        for hints in episodes(model, doors(first), prompts=256, seed=seed, speaker="strategist"):
            outcome = hints[0]["reward"]
            marked = [True] * (len(hints) - 1) + [False]
            weights = hint_weights(marked, outcome) if trial.is_on else [1.0] * len(hints)
            rows += rows_of(hints, weights)
        return rows

    *_, last = trial.in_rounds(first, gather, rounds=2, epochs=3, objective="weighted")
    return {
        "success": evaluate(last["model"], doors(first))["reward"],
        "shuffled": evaluate(last["model"], doors(first, shuffled=True))["reward"],
    }


def passes(success, shuffled):
    return success > 0.6 and shuffled < 0.1


if __name__ == "__main__":
    main(measure, passes)
