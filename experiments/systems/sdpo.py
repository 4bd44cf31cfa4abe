"""Segment-level DPO (SDPO, DAMO-ConvAI) on `guess`.

The authors' judge finds a poor episode's faulty turn and the end of the decisive segment. We have
none: we continue five times from each turn, take the turn with the largest gain, and keep two
turns. `sft` trains a pair from the first turn in which it differs. Without the mechanism, a coin
decides which side is chosen.
"""

import json
import random

import jax
from guess import ENV, TRIES
from harness import ENGINE, LIMITS, evaluate, load, main, warm_start, write_records

import agentrl_jax as arl

CONTINUATIONS = 5
SEGMENT = 2


def cut_alike(better, worse, turns):
    """Both conversations up to the same reply: the last of `turns`, or of the shorter one."""
    replies = [
        [i for i, x in enumerate(each) if x["role"] == "assistant"] for each in (better, worse)
    ]
    count = min(turns, *map(len, replies))
    return list(better[: replies[0][count - 1] + 1]), list(worse[: replies[1][count - 1] + 1])


def best_pair(failure, retried):
    """`retried` has `CONTINUATIONS` paths from each turn of the failure, in order."""
    tree = retried.tree
    by_turn = {}
    for leaf in tree.leaves:
        by_turn.setdefault(tree.turns.path[leaf] // CONTINUATIONS, []).append(leaf)
    turn = max(by_turn, key=lambda turn: (tree.reward[by_turn[turn]].mean(), turn))
    best = max(by_turn[turn], key=lambda leaf: tree.reward[leaf])
    ((leaf, episode),) = failure.episodes.items()
    if tree.reward[best] <= failure.tree.reward[leaf]:
        return None
    return cut_alike(retried.episodes[best].messages, episode.messages, turn + SEGMENT)


def pairs_of(model, seed, count):
    model, limits = load(model), LIMITS | {"max_turns": TRIES}
    growth = arl.preset("grpo", chains=CONTINUATIONS * TRIES).growth
    sampler, weights = arl.Sampler(model, ENV, growth, limits=limits, **ENGINE), model.weights()
    first_key, second_key = jax.random.split(jax.random.key(seed))
    tasks = arl.load_tasks(ENV, seed=seed).batch(1, size=count)
    played = sampler.grow(weights, tasks, first_key, starts=[[arl.Start()]] * count)
    failures = [x for x in played if x.tree.reward[x.tree.leaves].max() < 1]
    starts = []
    for failure in failures:
        turns = failure.tree.paths[failure.tree.leaves[0]][1:]
        starts.append([failure.start_at(turn) for turn in turns for _ in range(CONTINUATIONS)])
    retried = sampler.grow(weights, [x.task for x in failures], second_key, starts=starts)
    return [pair for pair in map(best_pair, failures, retried) if pair]


def as_records(pairs):
    return [{"chosen": better, "rejected": worse} for better, worse in pairs]


def measure(trial):
    first = warm_start("guess", ENV, steps=400, max_turns=TRIES)
    held_out = as_records(pairs_of(first, seed=100 * trial.seed, count=192))
    file = write_records(trial.folder / "held_out.jsonl", held_out)

    def gather(model, seed):
        rng, pairs = random.Random(seed), pairs_of(model, seed, count=1536)
        return as_records(pairs if trial.is_on else [rng.sample(pair, 2) for pair in pairs])

    fit = {"env": ENV, "objective": "dpo", "beta": 1.0, "learning_rate": 5e-4, "steps": 180}
    validation = {"eval_data": file, "eval_every": 180}
    (only,) = trial.part("rounds").in_rounds(first, gather, rounds=1, **fit, **validation)
    with open(f"{only['model']}/metrics.jsonl") as metrics:
        last = json.loads(list(metrics)[-1])
    before, after = (evaluate(x, ENV, max_turns=TRIES)["em"] for x in (first, only["model"]))
    return {"held_out_margin": last["eval_margin"], "gain": after - before}


def passes(held_out_margin, gain):
    return held_out_margin > 0.1 and gain > 0.08


if __name__ == "__main__":
    main(measure, passes)
