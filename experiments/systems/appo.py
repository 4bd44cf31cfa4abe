"""The preset `appo` on `doors`. Without its branches, it is PPO on a standardised outcome.

The check is ours: forks at single tokens tell a failed episode's right doors from its wrong one.
"""

import numpy as np
from harness import Watch, evaluate, main, mean_of, with_stages
from toys import doors
from warm_starts import novice

import agentrl_jax as arl


def credit_gap(batch):
    """In failed episodes, the advantage of the doors that opened, less that of the last door."""
    gaps = []
    for rollout in batch:
        tree = rollout.tree
        by_token = rollout.per_token.get("advantage", np.zeros(len(tree.tokens)))
        for leaf in tree.leaves:
            turns = [node for node in tree.paths[leaf][1:] if tree.sampled_counts[node] > 1]
            if tree.reward[leaf] == 0 and len(turns) > 1:
                at_doors = [tree.at_sampled(node, by_token)[1] for node in turns]
                at_doors += rollout.per_turn["advantage"][turns]
                gaps.append(at_doors[:-1].mean() - at_doors[-1])
    return {"credit_gap": float(np.mean(gaps))} if gaps else {}


def measure(trial):
    env = doors(rooms=2)
    method = arl.preset("appo") if trial.is_on else arl.preset("appo", stage="none")
    method = with_stages(method, Watch(credit_gap))
    records = trial.train(novice(), env, method, steps=16, max_turns=8)
    success = evaluate(trial.folder, env, max_turns=8)["em"]
    return {"credit_gap": mean_of(records, "credit_gap"), "success": success}


def passes(credit_gap, success):
    return credit_gap > 0.05 and success > 0.3


if __name__ == "__main__":
    main(measure, passes)
