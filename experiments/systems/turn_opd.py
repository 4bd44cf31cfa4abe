"""The preset `turn_opd` on `doors` with cellars, where a lost student uses up all its eight turns.

The check is ours: between probes the episodes are shorter, and the student still learns the rule.
Without the mechanism, it is on-policy distillation at full depth.
"""

from harness import evaluate, main, mean_of
from toys import doors
from warm_starts import novice, teacher

import agentrl_jax as arl


def measure(trial):
    env = doors(cellars=True)
    settings = {"stage_args": {"even_until": 16}} if trial.is_on else {"stage": "none"}
    method = arl.preset("turn_opd", teacher=str(teacher()), chains=4, **settings)
    records = trial.train(novice(), env, method, steps=48, max_turns=8)
    return {
        "turns_in_steps_4_to_7": mean_of(records[3:7], "calls_per_path"),
        "success": evaluate(trial.folder, env, max_turns=8)["em"],
    }


def passes(turns_in_steps_4_to_7, success):
    return turns_in_steps_4_to_7 < 5 and success > 0.6


if __name__ == "__main__":
    main(measure, passes)
