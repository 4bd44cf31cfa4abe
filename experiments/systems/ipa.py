"""The preset `ipa` on five rooms of `doors`, where one episode in a thousand succeeds by chance.

The check is ours: the policy learns to go the whole way alone. Without the mechanism, every chain
starts at the beginning.
"""

from harness import evaluate, main
from toys import doors
from warm_starts import novice

import agentrl_jax as arl


def measure(trial):
    env = doors(rooms=5)
    method = arl.preset("ipa") if trial.is_on else arl.preset("ipa", stage="none")
    trial.train(novice(), env, method, steps=32, max_turns=8)
    return {"success": evaluate(trial.folder, env, max_turns=8)["em"]}


def passes(success):
    return success > 0.3


if __name__ == "__main__":
    main(measure, passes)
