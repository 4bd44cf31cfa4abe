"""The preset `dgpo` on five rooms of `doors`, where nearly every episode fails at first.

The check is ours: the teacher's pull on the failures gets the student through. Without it, this is
PPO with a critic. The student is not distilled first, so that only the pull can teach it.
"""

from harness import evaluate, main
from toys import doors
from warm_starts import novice, teacher

import agentrl_jax as arl


def measure(trial):
    env = doors(rooms=5)
    pull = {"guidance": 0.1 if trial.is_on else 0.0}
    method = arl.preset(
        "dgpo", teacher=str(teacher()), chains=8, critic_learning_rate=1e-3, stage_args=pull
    )
    trial.train(novice(), env, method, steps=24, mini_batch_prompts=4, max_turns=8)
    return {"success": evaluate(trial.folder, env, max_turns=8)["em"]}


def passes(success):
    return success > 0.3


if __name__ == "__main__":
    main(measure, passes)
