"""Our variant of LSPO (arXiv 2502.04686), of which we know only an outline.

Each round samples three utterances per turn, clusters the distinct ones by k-means on their word
counts, and solves the game over the clusters by tabular CFR. DPO then prefers the candidate whose
cluster is most under-played. Each round has one more cluster. The game is rock-paper-scissors with
synonyms, from a start that favours rock. Without the mechanism, the clusters are ranked at random.
"""

import functools

import cfr
import numpy as np
from harness import episodes, in_turn, main, replied, warm_start_on
from scipy.cluster import vq

from agentrl_jax.envs import Environment, Task

# Each move beats the one before it.
SYNONYMS = (("rock", "stone", "flint"), ("paper", "sheet", "page"), ("blades", "shears", "snips"))
WORDS = [word for words in SYNONYMS for word in words]
CANDIDATES = 3
TURNS = 192
GAME = Environment(
    reward=lambda task, episode: 0.0,
    generate=lambda name: Task("?"),
    system_prompt="",
    answer_format="plain",
)


def move_of(utterance):
    """The first word decides."""
    first = utterance.partition(" ")[0]
    return next((move for move, words in enumerate(SYNONYMS) if first in words), None)


def payoff(mine, theirs):
    """What is no move loses."""
    mine, theirs = move_of(mine), move_of(theirs)
    if mine is None or theirs is None:
        return (theirs is None) - (mine is None)
    return (0, 1, -1)[(mine - theirs) % 3]


def utterances(model, seed):
    played = episodes(model, GAME, prompts=TURNS, samples=CANDIDATES, seed=seed)
    return [replied(record) for (record,) in played]


def exploitability(model, seed):
    said = utterances(model, seed)
    return max(np.mean([payoff(words[0], other) for other in said]) for words in SYNONYMS)


def shortfalls(said, clusters, seed):
    """Each cluster's share of the solution less its share of `said`, and each one's cluster."""
    distinct, numbers, counts = np.unique(said, return_inverse=True, return_counts=True)
    vectors = np.array([[x.split().count(word) for word in WORDS] for x in distinct], float)
    centres, _ = vq.kmeans(vectors, clusters, seed=seed)
    cluster_of, _ = vq.vq(vectors, centres)
    members = np.array([counts * (cluster_of == each) for each in range(len(centres))])
    within = members / members.sum(axis=1, keepdims=True)
    payoffs = np.array([[payoff(mine, theirs) for theirs in distinct] for mine in distinct])
    solution = cfr.solve(cfr.matrix_game(within @ payoffs @ within.T), 500)["row"]
    return solution - members.sum(axis=1) / len(said), cluster_of[numbers]


def converse(rng):
    (words,) = rng.choices(SYNONYMS, [0.75, 0.15, 0.1])
    return ["?", " ".join([words[0], rng.choice(words)])]


@functools.cache
def value_of_kuhn_poker():
    return cfr.value(cfr.kuhn_poker(), cfr.solve(cfr.kuhn_poker(), 1000))


def measure(trial):
    first = warm_start_on("throws", converse, steps=80, words=WORDS)

    def gather(model, seed):
        said = utterances(model, seed)
        lacking, cluster_of = shortfalls(said, clusters=2 + seed % 100, seed=seed)
        if not trial.is_on:
            lacking = np.random.default_rng(seed).permutation(lacking)
        pairs = []
        for turn in np.arange(len(said)).reshape(-1, CANDIDATES):
            worst, *_, best = sorted(turn, key=lambda i: lacking[cluster_of[i]])
            if lacking[cluster_of[best]] > lacking[cluster_of[worst]] + 0.1:
                sides = {"chosen": said[best], "rejected": said[worst]}
                pairs.append({side: in_turn("?", text) for side, text in sides.items()})
        return pairs

    fit = {"objective": "dpo", "beta": 1.0, "learning_rate": 1e-4, "steps": 4}
    *_, last = trial.in_rounds(first, gather, rounds=4, **fit)
    return {
        "kuhn_poker": value_of_kuhn_poker(),
        "exploitability_before": exploitability(first, trial.seed),
        "exploitability": exploitability(last["model"], trial.seed),
    }


def passes(kuhn_poker, exploitability_before, exploitability):
    return abs(kuhn_poker + 1 / 18) < 0.003 and exploitability < exploitability_before / 2


if __name__ == "__main__":
    main(measure, passes)
