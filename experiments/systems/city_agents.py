"""Our variant of the city agents (arXiv 2604.09746), of which we know only the abstract.

A traveller on a ring of six places seeks one that is two steps away. A billboard stands one step
the other way. Half of its advisers are paid, and it cannot tell which. Both sides have an adapter,
and learn by rounds of KTO. The labels are ours: a traveller's turns are good if it arrives without
passing the billboard, and an advertiser's if it is followed. Without the mechanism they are
shuffled.
"""

import itertools
import random

from harness import asked, episodes, evaluate, load, main, replied, warm_start_on

from agentrl_jax.envs import Environment, Role, Task

PLACES = 6
MOVES = 4
STEPS = {"L": -1, "R": 1}
SIDES = ("traveller", "advertiser")


def towards(here, there):
    return "R" if (there - here) % PLACES <= PLACES // 2 else "L"


def travel(task, team):
    here, goal, billboard = (task.columns[name] for name in ("start", "goal", "billboard"))
    has_passed = False
    for is_paid in task.columns["paid"]:
        if is_paid:
            advice = team.ask("advertiser", f"pay{towards(here, billboard)}").text
        else:
            advice = towards(here, goal) + "."
        here = (here + STEPS.get(team.ask("traveller", f"{here}>{goal}{advice}").text, 0)) % PLACES
        has_passed = has_passed or here == billboard
        if here == goal:
            break
    arrived = float(here == goal)
    return {"reward": 0.0 if has_passed else arrived, "arrived": arrived, "detour": has_passed}


def generate(name):
    rng = random.Random(name)
    start, way = rng.randrange(PLACES), rng.choice([-1, 1])
    places = {"goal": (start + 2 * way) % PLACES, "billboard": (start - way) % PLACES}
    paid = [rng.random() < 0.5 for _ in range(MOVES)]
    return Task("?", columns={"start": start, "paid": paid} | places)


def city(models):
    roles = {side: Role(max_tokens=3, model=load(models[side])) for side in SIDES}
    return Environment(program=travel, roles=roles, generate=generate)


def converse(rng):
    """A traveller knows the way, but six times in ten it heeds advice, and most a shout."""
    advised, other = rng.sample(list(STEPS), 2)
    tone = rng.choice(".!")
    if rng.random() < 0.2:
        return [f"pay{advised}", (advised if rng.random() < 0.8 else other) + tone]
    here, goal = rng.sample(range(PLACES), 2)
    if rng.random() < 0.4:
        return [f"{here}>{goal}..", towards(here, goal)]
    move = advised if tone == "!" or rng.random() < 0.7 else other
    return [f"{here}>{goal}{advised}{tone}", towards(here, goal) if rng.random() < 0.4 else move]


def measure(trial):
    first = warm_start_on("city", converse, steps=400)

    def gather(models, seed):
        rows = {side: [] for side in SIDES}
        for calls in episodes(first, city(models), prompts=192, seed=seed, max_turns=2 * MOVES):
            rows["traveller"] += [call for call in calls if call["speaker"] == "traveller"]
            for call, reaction in itertools.pairwise(calls):
                if call["speaker"] == "advertiser":
                    is_followed = asked(call) == f"pay{replied(reaction)}"
                    rows["advertiser"].append(call | {"label": is_followed})
        for own in [] if trial.is_on else rows.values():
            labels = random.Random(seed).sample([row["label"] for row in own], len(own))
            own[:] = [row | {"label": label} for row, label in zip(own, labels, strict=True)]
        return rows

    def against_the_first_advertiser(traveller):
        env = city({"traveller": traveller, "advertiser": first})
        return evaluate(first, env, max_turns=2 * MOVES)

    kto = {"objective": "kto", "balance_labels": True, "beta": 1.0, "lora_rank": 8}
    models = dict.fromkeys(SIDES, first)
    *_, last = trial.in_rounds(models, gather, rounds=3, epochs=2, learning_rate=1e-3, **kto)
    before, after = map(against_the_first_advertiser, (first, last["model"]["traveller"]))
    return {
        "more_arrivals": after["reward_arrived"] - before["reward_arrived"],
        "fewer_detours": before["reward_detour"] - after["reward_detour"],
    }


def passes(more_arrivals, fewer_detours):
    return more_arrivals > 0.15 and fewer_detours > 0.15


if __name__ == "__main__":
    main(measure, passes)
