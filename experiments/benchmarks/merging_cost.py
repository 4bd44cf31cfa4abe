"""What looking for equal turns costs when there are none.

    python experiments/benchmarks/merging_cost.py --workload=w1 --layers=2 --steps=24

It takes the flags of `agentrl bench`. Two players take each step in turn, and one of them has all
merging patched out. Their tokens are random, so nothing repeats but the prompt.
"""

import contextlib
import json
import statistics
import sys
from unittest import mock

from scipy import stats

from agentrl_jax.cli import bench, process
from agentrl_jax.planning.bench.players import make_player
from agentrl_jax.tree.merging import Runs

WITHOUT_MERGING = {
    "agentrl_jax.rollout.turn.Turn.text": lambda turn: turn,
    "agentrl_jax.rollout.turn.Equals.align": lambda equals, turn: None,
    "agentrl_jax.rollout.programs.path_capacity": lambda slots: slots,
    "agentrl_jax.rollout.scheduler.path_capacity": lambda slots: slots,
    "agentrl_jax.tree.cutting.entry_capacity": lambda length: length,
    "agentrl_jax.tree.merging.Runs._add_text": Runs._new_run,
}


def step_seconds(player, patches):
    with contextlib.ExitStack() as stack:
        for name, replacement in patches.items():
            stack.enter_context(mock.patch(name, replacement))
        return player.play()["step_s"]


def main():
    process.prepare()
    values = bench.FLAGS.parse(sys.argv[1:])
    arms = {"merging": {}, "plain": WITHOUT_MERGING}
    players = {name: make_player(values) for name in arms}
    seconds = {name: [] for name in arms}
    for step in range(values["steps"]):
        for name in sorted(arms, reverse=step % 2 == 1):  # Each goes first in half of the steps.
            seconds[name].append(step_seconds(players[name], arms[name]))
    merging, plain = (seconds[name][values["discard"] :] for name in arms)
    costs = [a / b - 1 for a, b in zip(merging, plain, strict=True)]
    low, high = stats.ttest_1samp(costs, 0).confidence_interval()
    result = {"cost": statistics.fmean(costs), "interval": [low, high], "per_step": seconds}
    print(json.dumps(result))


if __name__ == "__main__":
    main()
