"""The agent of agent.py, beside sums from reasoning-gym. The warm start has seen no sum."""

import os

from agent import solve

import agentrl_jax as arl

DATA = os.environ.get("OUT", "out/own_agent")


def env():
    parcels = {
        "agent": solve,
        "train_data": f"{DATA}/train.jsonl",
        "eval_data": f"{DATA}/test.jsonl",
    }
    sums = {
        "weight": 3,
        "env": "reasoning_gym",
        "env_args": {"dataset": "chain_sum", "max_terms": 2, "max_digits": 1},
        "system_prompt": "Reply with the number only.",
        "answer_format": "plain",
        "max_turn_tokens": 4,
    }
    return arl.make_env("mix", parcels=parcels, sums=sums)
