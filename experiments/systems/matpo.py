"""MATPO (mzf666/MATPO): one model is the planner and its workers, and only workers search.

A question asks for the name two links from another. A worker starts with an empty context, and
the planner gets only its summary. GRPO on the program gives each worker its planner's advantage.
Without the mechanism, the workers' tokens are not trained.
"""

import random
import re
import statistics

from harness import evaluate, load, main, warm_start_on
from toys import NAMES, VALUES

import agentrl_jax as arl
from agentrl_jax.envs import Environment, Role, Task

HOPS = 2


def team_reward(correct, planner_format, worker_formats, accuracy_weight=0.9, format_weight=0.1):
    """A format is an episode's share of well-formed calls, or 1 if it made none."""
    of_workers = statistics.fmean(worker_formats or [0])
    return accuracy_weight * correct + format_weight * (planner_format + of_workers) / 2


def within(tag, text):
    found = re.fullmatch(f"<{tag}>(.+)</{tag}>", text)
    return found and found[1]


def solve(task, team):
    pages, seen, formats, is_faithful = task.columns["pages"], [], [], []

    def work(request):
        said = team.ask("worker", f"find{request}")
        query = within("search", said.text)
        formats.append(float(bool(query) or "<search>" not in said.text))
        if not query:
            return said.text
        seen.append(pages.get(query, "unknown"))
        summary = team.ask("worker", seen[-1], after=said).text
        is_faithful.append(seen[-1].startswith(f"{summary},"))
        return summary

    said, calls = team.ask("planner", task.question), []
    while "<ask>" in said.text and len(calls) < HOPS:
        request = within("ask", said.text)
        calls.append(bool(request))
        said = team.ask("planner", work(request) if request else "unknown", after=said)
    correct = float(within("answer", said.text) in task.answers)
    return {
        "reward": team_reward(correct, statistics.fmean(calls or [1]), formats),
        "correct": correct,
        "faithful": statistics.fmean(is_faithful or [0]),
        "leaked": float(any(page in x.text for page in seen for x in said.messages if "," in page)),
    }


def generate(name):
    """A page has the next name, and then a value that is of no use."""
    rng = random.Random(name)
    links = dict(zip(NAMES, rng.sample(NAMES, len(NAMES)), strict=True))
    pages = {each: f"{link},{rng.choice(VALUES)}" for each, link in links.items()}
    start = rng.choice(NAMES)
    return Task(f"{start}?", (links[links[start]],), columns={"pages": pages})


def converse(rng):
    """Half of the workers report the useless value, and a third of the planners stop early."""
    first, second, third = rng.choice(NAMES), *rng.choices(NAMES + VALUES, k=2)
    if rng.random() < 0.5:
        page = [rng.choice(NAMES), rng.choice(VALUES)]
        return [f"find{second}", f"<search>{second}</search>", ",".join(page), rng.choice(page)]
    asked = [f"{first}?", f"<ask>{first}</ask>", second]
    if rng.random() < 1 / 3:
        return [*asked, f"<answer>{second}</answer>"]
    return [*asked, f"<ask>{second}</ask>", third, f"<answer>{third}</answer>"]


def measure(trial):
    model = warm_start_on("planner", converse, steps=300)
    worker = Role(max_tokens=4, model=None if trial.is_on else load(model))
    roles = {"planner": Role(max_tokens=4), "worker": worker}
    env = Environment(program=solve, roles=roles, generate=generate)
    method = arl.preset("grpo", chains=8, kl_weight=0)
    trial.train(model, env, method, steps=12, prompts_per_step=8, learning_rate=5e-4, max_turns=6)
    scores = evaluate(trial.folder, env, max_turns=6)
    return {name: scores[f"reward_{name}"] for name in ("correct", "faithful", "leaked")}


def passes(correct, faithful, leaked):
    return correct > 0.6 and faithful > 0.8 and leaked == 0


if __name__ == "__main__":
    main(measure, passes)
