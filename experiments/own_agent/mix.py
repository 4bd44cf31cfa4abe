"""The agent of agent.py, beside lists of words to reverse from reasoning-gym."""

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
    words = {
        "env": "reasoning_gym",
        "env_args": {"dataset": "word_sequence_reversal", "min_words": 2, "max_words": 2},
        "system_prompt": "Be brief.",
        "answer_format": "plain",
        "max_turn_tokens": 12,
    }
    return arl.make_env("mix", parcels=parcels, words=words)
