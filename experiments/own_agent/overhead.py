"""Times 256 agents on the endpoint, beside the same episodes in the built-in loop.

    python experiments/own_agent/overhead.py out/own_agent

It needs the warm start and the tasks that run.sh has put into that folder.
"""

import functools
import json
import statistics
import sys
import time

import agent
import jax
import openai

import agentrl_jax as arl
from agentrl_jax.cli import process
from agentrl_jax.envs.environment import tools_of

TREES, CHAINS, ROUNDS = 32, 8, 3
COUNTS = ("sampled_tokens", "decoded_tokens", "prefilled_tokens", "slot_steps")
LIMITS = {"max_prompt_tokens": 256, "max_response_tokens": 256, "max_turns": 3}


def look_up(task, number: int) -> str:
    """Describes a parcel."""
    return agent.look_up(task, {"number": number})


BUILT_IN = arl.Environment(
    tools=[look_up], system_prompt="Be brief.", protocol="json", answer_format="plain"
)
TOOLS = [{"type": "function", "function": tools_of(BUILT_IN)["look_up"].schema._asdict()}]


def loop(task, base_url, api_key, http_client=None):
    """Without an `http_client`, the SDK makes one, and reads all trusted certificates for it."""
    messages = [agent.SYSTEM, {"role": "user", "content": task.question}]
    client = openai.OpenAI(base_url=base_url, api_key=api_key, http_client=http_client)
    while True:
        reply = client.chat.completions.create(model="policy", messages=messages, tools=TOOLS)
        message = reply.choices[0].message
        if not message.tool_calls:
            return 0.0
        messages.append(message)
        for call in message.tool_calls:
            page = agent.look_up(task, json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": page})


def main(folder):
    process.prepare()
    model = arl.load_model(f"{folder}/warm_start")
    weights, tasks = model.weights(), arl.load_tasks(f"{folder}/train.jsonl")
    growth = arl.preset("grpo", chains=CHAINS).growth
    shared = functools.partial(loop, http_client=openai.DefaultHttpxClient())
    envs = {
        "built_in": BUILT_IN,
        "own_clients": arl.Environment(agent=loop),
        "shared_client": arl.Environment(agent=shared),
    }
    samplers = {name: arl.Sampler(model, env, growth, limits=LIMITS) for name, env in envs.items()}
    seconds = {name: [] for name in envs}
    for step in range(1, ROUNDS + 1):
        for name, sampler in samplers.items():
            began = time.perf_counter()
            batch = sampler.grow(weights, tasks.batch(step, TREES), jax.random.key(step))
            seconds[name].append(round(time.perf_counter() - began, 1))
            counts = {key: batch.counts[key] for key in COUNTS}
            print(json.dumps({"arm": name, "seconds": seconds[name][-1], **counts}), flush=True)
    medians = {name: statistics.median(each[1:]) for name, each in seconds.items()}
    print(json.dumps({name: median / medians["built_in"] for name, median in medians.items()}))


if __name__ == "__main__":
    main(sys.argv[1])
