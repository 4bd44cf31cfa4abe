"""ActGuide-RL (AMAP-ML/ActGuide-RL) on five rooms of `doors`.

A task on which every chain fails is shown as few of its reference actions as it needs. Its guided
chains are then trained as if they had not seen them. Without the mechanism, this is GRPO.
"""

import dataclasses
import statistics

from harness import evaluate, main, mean_of, with_stages
from toys import doors, notes_on
from warm_starts import novice

import agentrl_jax as arl
from agentrl_jax import estimators


def fewest_actions(counts, probe, rounds):
    """Bisects for all tasks at once, and returns how many actions to show each.

    Args:
      counts: each task's number of reference actions.
      probe: from {a task's index: actions to show} to the rewards of each one's probes.
      rounds: the most calls of `probe`.
    """
    low, high = [0] * len(counts), list(counts)
    for _ in range(rounds):
        middles = {i: (low[i] + high[i]) // 2 for i in range(len(counts)) if low[i] < high[i]}
        if not middles:
            break
        for (i, middle), rewards in zip(middles.items(), probe(middles), strict=True):
            if max(rewards, default=0) > 0:
                high[i] = middle
            else:
                low[i] = middle + 1
    return low


@dataclasses.dataclass(frozen=True)
class Guide(arl.Stage):
    """`count(task)` is its number of reference actions, and `shown(task, k)` shows the first k."""

    count: object
    shown: object
    rounds: int = 5
    probes: int = 2

    def apply(self, batch, state, context):
        failed = [i for i, rollout in enumerate(batch) if max(_rewards(rollout), default=1) <= 0]
        if not failed:
            return batch.with_metrics(shown_actions=0), state
        tasks = [batch[i].task for i in failed]

        def probe(middles):
            guided = [self.shown(tasks[i], k) for i, k in middles.items()]
            starts = [[arl.Start()] * self.probes] * len(guided)
            return map(_rewards, context.grow(guided, starts=starts))

        counts = fewest_actions(list(map(self.count, tasks)), probe, self.rounds)
        rollouts = list(batch)
        guided = context.grow(list(map(self.shown, tasks, counts)))
        for i, rollout in zip(failed, guided, strict=True):
            rollouts[i] = rollout.with_prompt_of(batch[i])
        shown = statistics.fmean(counts) * len(failed) / len(batch)
        return batch.with_rollouts(rollouts).with_metrics(shown_actions=shown), state


def loss(logprobs, old_logprobs, advantages, turn_ids, weights, *, sampler_logprobs):
    """The ratio is to the policy as it sampled, which may have been under a guided prompt."""
    return estimators.ppo_loss(logprobs, sampler_logprobs, advantages, turn_ids, weights)


def _rewards(rollout):
    return [score.reward for score in rollout.scores.values()]


def with_first_doors(task, count):
    return dataclasses.replace(task, question=f"{notes_on(task.columns['signs'][:count])}?")


def measure(trial):
    env, method = doors(rooms=5), arl.preset("grpo", chains=8, loss=loss)
    if trial.is_on:
        method = with_stages(method, Guide(lambda x: len(x.columns["signs"]), with_first_doors))
    records = trial.train(novice(), env, method, steps=24, max_turns=8)
    fewer = mean_of(records[:4], "shown_actions") - mean_of(records[-4:], "shown_actions")
    return {"success": evaluate(trial.folder, env, max_turns=8)["em"], "fall_in_k": fewer}


def passes(success, fall_in_k):
    return success > 0.2 and fall_in_k > 1


if __name__ == "__main__":
    main(measure, passes)
