"""IterResearch (arXiv 2511.07327), from digests of the paper, on questions for two facts.

A turn sees only the question, its last report, and its last search with the result. Each turn is a
sample with the reward γ^(turns that follow)·R. That these are standardised over all turns of a task
is our choice. The check uses γ = 0.8 for the paper's 0.995, and without the mechanism γ is 1.
"""

import dataclasses
import functools
import random

from harness import Watch, evaluate, main, mean_of, warm_start, with_stages
from toys import NAMES, VALUES, search, thought_of

import agentrl_jax as arl
from agentrl_jax.envs import Environment, Move, Task


def workspace(task, episode, *, shows_report=True):
    """A turn's thought is its report."""
    last_turn = episode.texts("assistant")[-1]
    report = thought_of(last_turn) if shows_report else ""
    query = last_turn.partition("<search>")[2].partition("</search>")[0]
    return f"{task.question}{report}|{query}={episode.texts('tool')[-1]}"


def reward(task, episode):
    """It is never negative, or the discount would favour long failures."""
    return float(episode.answer in task.answers)


def generate(name):
    rng = random.Random(name)
    facts = dict(zip(rng.sample(NAMES, 2), rng.choices(VALUES, k=2), strict=True))
    return Task(f"{' '.join(facts)}?", (" ".join(facts.values()),), columns={"facts": facts})


def demonstrate(task, rng):
    """It often repeats its second search."""
    (first, value), (second, _) = task.columns["facts"].items()
    yield Move("search", {"query": first})
    for _ in range(min(1 + int(rng.expovariate(0.7)), 5)):
        yield Move("search", {"query": second}, thought=value)
    yield Move(answer=task.answers[0])


ENV = Environment(
    tools=[search],
    context=workspace,
    reward=reward,
    generate=generate,
    demonstrate=demonstrate,
    system_prompt="",
    answer_format="answer_tag",
)


def lengths(batch):
    """The calls of a success, and how much more the later turns see than the third."""
    calls, seen = [], {"third": [], "later": []}
    for rollout in batch:
        tree = rollout.tree
        calls += [rollout.episodes[leaf].calls for leaf in tree.leaves if tree.reward[leaf] > 0]
        for node, path in tree.paths.items():
            if len(path) > 3:
                context = tree.length[list(tree.contexts[node])].sum() - tree.sampled_counts[node]
                seen["third" if len(path) == 4 else "later"].append(int(context))
    metrics = {"calls_of_a_success": sum(calls) / len(calls)} if calls else {}
    if seen["later"]:
        third, later = (sum(sizes) / len(sizes) for sizes in seen.values())
        metrics["context_growth"] = later / third
    return metrics


def measure(trial):
    model = warm_start("two_facts", ENV, steps=400)
    credit = {"credit": "return", "invalid_cost": 0, "gamma": 0.8 if trial.is_on else 1.0}
    loss = {"loss": "turn", "aggregation": "turn-mean", "clip_low": 0.2, "clip_high": 0.2}
    method = with_stages(arl.preset("gspo", chains=4, **credit, **loss), Watch(lengths))
    records = trial.train(model, ENV, method, steps=20, max_turns=8, learning_rate=4e-4)
    blanked = dataclasses.replace(ENV, context=functools.partial(workspace, shows_report=False))
    return {
        "context_growth": mean_of(records, "context_growth"),
        "calls_of_a_success": mean_of(records[-4:], "calls_of_a_success"),
        "success": evaluate(trial.folder, ENV, max_turns=8)["em"],
        "without_report": evaluate(trial.folder, blanked, max_turns=8)["em"],
    }


def passes(context_growth, calls_of_a_success, success, without_report):
    return context_growth < 1.1 and calls_of_a_success < 2.3 and without_report < success / 2


if __name__ == "__main__":
    main(measure, passes)
