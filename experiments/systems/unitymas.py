"""The preset `unitymas`, with the rewards of UnityMAS-O's workflows (chenyiqun/UnityMAS-O).

A frozen planner guesses. Then a searcher, a summariser and an answerer each pass one word on, and
each often gets it wrong. One program is trained under three ways of sharing weights. Without the
mechanism, every role that would have a policy of its own is frozen.
"""

import random

from harness import evaluate, load, main, warm_start_on
from toys import NAMES, VALUES

import agentrl_jax as arl
from agentrl_jax.envs import Environment, Role, Task

# The policies of the searcher and of the summariser. The answerer trains the main one.
SHARING = {
    "shared": ("policy", "policy"),
    "partly_shared": ("finder", "finder"),
    "separate": ("finder", "reader"),
}


def call_reward(workflow, role, round, is_well_formed, scores, plan_score=0.0):
    """`scores` has the answer's score after each round. A malformed call loses 1."""

    def gain(round):
        return scores[round] - (scores[round - 1] if round else 0) if round < len(scores) else 0

    match workflow, role:
        case "search", "planner":
            reward = plan_score
        case "search", "answerer":
            reward = scores[round]
        case "search", "stop":
            reward = 0
        case "code", "reflector":
            reward = gain(round + 1)
        case _:
            reward = gain(round)
    return reward if is_well_formed else reward - 1


def solve(task, team):
    rumour = task.columns["rumour"]
    guess = team.ask("planner", f"a{rumour}")
    query = team.ask("searcher", f"s{task.question}")
    summary = team.ask("summariser", f"m{task.columns['pages'].get(query.text, 'unknown')}")
    answer = team.ask("answerer", f"a{summary.text}")
    scores = [float(said.text in task.answers) for said in (guess, answer)]
    for role, said in {"searcher": query, "summariser": summary, "answerer": answer}.items():
        team.reward(said, call_reward("search", role, 1, said.text in NAMES + VALUES, scores))
    return {"reward": scores[-1], "repeats_rumour": float(guess.text == rumour)}


def generate(name):
    rng = random.Random(name)
    pages = {each: ",".join(rng.sample(VALUES, 2)) for each in NAMES}
    asked = rng.choice(NAMES)
    columns = {"pages": pages, "rumour": rng.choice(VALUES)}
    return Task(asked, (pages[asked].partition(",")[0],), columns=columns)


def converse(rng):
    """Each role is right seven times in ten."""
    cue, words = rng.choice([("s", NAMES), ("m", VALUES), ("a", VALUES)])
    right, wrong = rng.sample(words, 2)
    shown = f"{right},{wrong}" if cue == "m" else right
    return [cue + shown, right if rng.random() < 0.7 else wrong]


def team_of(model, policies, trains_all):
    roles = {"planner": Role(max_tokens=2, model=load(model)), "answerer": Role(max_tokens=2)}
    for role, policy in zip(("searcher", "summariser"), policies, strict=True):
        speaker = {"policy": policy} if trains_all or policy == "policy" else {"model": load(model)}
        roles[role] = Role(max_tokens=2, **speaker)
    return Environment(program=solve, roles=roles, generate=generate)


def measure(trial):
    model, figures = warm_start_on("relay", converse, steps=200), {}
    method = arl.preset("unitymas", chains=2, critic_learning_rate=1e-3)
    sizes = {"prompts_per_step": 32, "mini_batch_prompts": 32, "max_turns": 3}
    for name, policies in SHARING.items():
        env, part = team_of(model, policies, trial.is_on), trial.part(name)
        part.train(model, env, method, steps=20, learning_rate=1e-3, **sizes)
        scores = evaluate(part.folder, env, max_turns=3)
        figures[name] = scores["reward"]
    before = evaluate(model, team_of(model, SHARING["shared"], True), max_turns=3)
    return figures | {
        "before": before["reward"],
        "frozen_change": abs(scores["reward_repeats_rumour"] - before["reward_repeats_rumour"]),
    }


def passes(shared, partly_shared, separate, before, frozen_change):
    return min(shared, partly_shared, separate) > 0.75 and frozen_change < 0.01


if __name__ == "__main__":
    main(measure, passes)
