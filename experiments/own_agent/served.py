"""Runs the agent, unchanged, against any server: python served.py BASE_URL test.jsonl > FILE.

It prints the rewards in the form that gain.py reads.
"""

import json
import sys

from agent import solve

import agentrl_jax as arl

for task in arl.load_tasks(sys.argv[2]):
    reward = solve(task, sys.argv[1], api_key="none")
    print(json.dumps({"source": task.source, "scores": {"reward": reward}}))
