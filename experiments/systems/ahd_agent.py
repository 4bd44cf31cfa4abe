"""Our variant of AHD Agent (arXiv 2605.08756), of which we know only the abstract.

The agent may look at an instance and evaluate three heuristics, and then submits one. A heuristic
is a rule for an item's priority from its value v and its weight w. It is parsed, and never run as
code. The reward is the relative gain over the rule `v` on unseen instances, or −1 if the rule is
invalid. Without the mechanism, every valid rule earns 0.
"""

import ast
import operator
import random

import numpy as np
from harness import evaluate, main, warm_start

import agentrl_jax as arl
from agentrl_jax.envs import Environment, EpisodeState, Move, Task, ToolError

ITEMS, INSTANCES, EVALUATIONS, LONGEST_RULE = 10, 16, 3, 80
BASELINE = "v"
OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
OPERATORS[ast.Div] = operator.truediv
# From a generator and the weights, the values. The last is held out.
DISTRIBUTIONS = {
    "even": lambda rng, w: rng.uniform(1, 10, w.shape),
    "loose": lambda rng, w: np.maximum(w + rng.uniform(-4, 4, w.shape), 1),
    "skewed": lambda rng, w: 1 + rng.exponential(2, w.shape),
}


def packed_value(v, w):
    """A knapsack that holds a third of the weight takes each item that still fits."""
    room, total = w.sum(axis=1) / 3, 0
    for value, weight in zip(v.T, w.T, strict=True):
        fits = weight <= room
        room, total = room - fits * weight, total + fits * value
    return total.mean()


def early_value(v, w):
    """Jobs of length w run in turn, and the later one ends, the less of its value is left."""
    return (v * (1 - w.cumsum(axis=1) / w.sum(axis=1, keepdims=True))).mean()


FAMILIES = {"knapsack": packed_value, "queue": early_value}


def priorities(node, names):
    match node:
        case ast.Name(id=name) if name in names:
            return names[name]
        case ast.Constant(value=int() | float() as number):
            return np.full_like(names["v"], number)
        case ast.BinOp(left, op, right) if type(op) in OPERATORS:
            return OPERATORS[type(op)](priorities(left, names), priorities(right, names))
    raise ToolError("use only v, w, numbers and + - * /")


def instances(task, part):
    rng = np.random.default_rng([task.columns["seed"], part])
    w = rng.uniform(1, 10, (INSTANCES, ITEMS))
    return {"v": DISTRIBUTIONS[task.columns["distribution"]](rng, w), "w": w}


def gain(task, rule, part):
    items = instances(task, part)

    def value_under(rule):
        try:
            parsed = ast.parse(rule.strip() if len(rule) <= LONGEST_RULE else "", mode="eval")
        except (SyntaxError, ValueError):
            raise ToolError("that is no rule") from None
        with np.errstate(all="ignore"):
            order = np.argsort(-priorities(parsed.body, items), axis=1, kind="stable")
        return FAMILIES[task.source](*(np.take_along_axis(items[x], order, 1) for x in "vw"))

    return value_under(rule) / value_under(BASELINE) - 1


def look(task: Task) -> str:
    """Shows the value and the weight of some items."""
    items = instances(task, part=0)
    return " ".join(f"{items['v'][0, i]:.0f},{items['w'][0, i]:.0f}" for i in range(2))


def score(task: Task, state: EpisodeState, rule: str) -> str:
    """Shows a rule's gain over the baseline, in percent. It works three times."""
    state["evaluations"] = state.get("evaluations", 0) + 1
    if state["evaluations"] > EVALUATIONS:
        return "unavailable"
    return f"{100 * gain(task, rule, part=0):.0f}"


def reward(task, episode):
    try:
        return {"reward": gain(task, episode.answer or "", part=1), "invalid": 0}
    except ToolError:
        return {"reward": -1, "invalid": 1}


def generate(name):
    rng = random.Random(name)
    *trained_on, held_out = DISTRIBUTIONS
    distribution = held_out if name.startswith("eval/") else rng.choice(trained_on)
    family, seed = rng.choice(list(FAMILIES)), rng.getrandbits(32)
    return Task(f"{family}?", source=family, columns={"distribution": distribution, "seed": seed})


def demonstrate(task, rng):
    """Each of its rules joins v and w at random."""
    rules = [rng.choice("+-*/").join(rng.sample("vw", 2)) for _ in range(3)]
    looks = [Move("look")] * rng.randrange(2)
    tries = [Move("score", {"rule": rule}) for rule in rules[: rng.randrange(3)]]
    return [*looks, *tries, Move(answer=rules[-1])]


def design(reward):
    settings = {"system_prompt": "", "answer_format": "answer_tag", "generate": generate}
    return Environment(tools=[look, score], reward=reward, demonstrate=demonstrate, **settings)


def measure(trial):
    words = [*FAMILIES, "<look>", "</look>", "<score>", "</score>"]
    env = design(reward)
    model = warm_start("rules", env, steps=150, words=words)
    trained_in = env if trial.is_on else design(lambda *scored: -reward(*scored)["invalid"])
    method = arl.preset("grpo", chains=8, kl_weight=0)
    trial.train(model, trained_in, method, steps=40, learning_rate=5e-4, max_turns=4)
    before, after = (evaluate(x, env, max_turns=4)["reward"] for x in (model, trial.folder))
    return {"before": before, "gain_over_baseline": after}


def passes(before, gain_over_baseline):
    return gain_over_baseline > 0.02


if __name__ == "__main__":
    main(measure, passes)
