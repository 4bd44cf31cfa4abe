"""The preset `dagger` on `doors` with cellars, into which the expert itself never falls.

The check is ours: the student finds its way out of a cellar at the first try. Without the
mechanism the expert takes every turn, which is behaviour cloning.
"""

import dataclasses

from harness import evaluate, main
from toys import RULE, doors
from warm_starts import novice

import agentrl_jax as arl


def expert(messages):
    sign = messages[-1]["content"].split()[-1]
    return f"<action>{RULE[sign]}</action>"


def measure(trial):
    env = doors(cellars=True)
    labels = {"expert": expert, "fade_steps": 4 if trial.is_on else 10**9}
    method = arl.preset("dagger", chains=2, stage_args=labels)
    trial.train(novice(), env, method, steps=24, mini_batch_prompts=4, max_turns=8)
    tasks = arl.load_tasks(env, limit=256).all()
    jammed = [dataclasses.replace(x, columns={**x.columns, "jammed": True}) for x in tasks]
    return {
        "success": evaluate(trial.folder, env, max_turns=8)["em"],
        "recovery": evaluate(trial.folder, env, jammed, max_turns=5)["em"],  # No turn to spare.
    }


def passes(success, recovery):
    return success > 0.8 and recovery > 0.5


if __name__ == "__main__":
    main(measure, passes)
