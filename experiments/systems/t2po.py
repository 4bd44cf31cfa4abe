"""The preset `t2po` on `doors`, from a model that says "hm" a random number of times in each turn.

The check is ours: stalled thinking is closed, turns are sampled again, and the policy still learns.
Without those two rules, it is GiGPO.
"""

from harness import Watch, evaluate, main, mean_of, warm_start, with_stages
from toys import doors, random_doors, thought_of
from warm_starts import novice

import agentrl_jax as arl

RULES = {"least_tokens": 4, "window": 2, "flatness": 0.1}


def ramble(rng):
    return "hm" * min(1 + int(rng.expovariate(1 / 6)), 12)


def long_thoughts(batch):
    turns = [turn for x in batch for y in x.episodes.values() for turn in y.texts("assistant")]
    return {"long_thoughts": sum(thought_of(turn).count("hm") > 6 for turn in turns) / len(turns)}


def measure(trial):
    model = warm_start("rambler", random_doors(thought=ramble), steps=100, model=novice())
    env = doors(rooms=2)
    settings = {"stage_args": RULES} if trial.is_on else {"stage": "none"}
    method = with_stages(arl.preset("t2po", **settings), Watch(long_thoughts))
    records = trial.train(model, env, method, steps=24, max_turns=8)
    return {
        "long_thoughts": mean_of(records, "long_thoughts"),
        "resampled_turns": mean_of(records, "resampled_turns"),
        "success_in_training": mean_of(records[-4:], "em"),
        "success": evaluate(trial.folder, env, max_turns=8)["em"],  # Neither rule applies here.
    }


def passes(long_thoughts, resampled_turns, success_in_training, success):
    return long_thoughts < 0.02 and resampled_turns > 0 and success_in_training > 0.2


if __name__ == "__main__":
    main(measure, passes)
