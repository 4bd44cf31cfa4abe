"""Trains `lookup` with AT²PO, with the learner's pure steps under `jax.pmap`.

    JAX_NUM_CPU_DEVICES=2 python experiments/pmap_lookup.py --model=out/quickstart/warm_start

It uses only public names, and the quick start's settings. It prints each step's metrics, and
writes no run folder.
"""

import argparse
import functools
import json

import jax
import jax.numpy as jnp
import optax

import agentrl_jax as arl

AXIS = "devices"


def pmap_update(learner):
    """Returns `update(state, sampled_with, minibatch)`, which is data-parallel over the devices."""

    @functools.partial(jax.pmap, axis_name=AXIS, in_axes=(None, None, 0), out_axes=None)
    def gradient_of(state, sampled_with, micro_batch):
        old = learner.logprobs(sampled_with, micro_batch)
        gradient_and_loss = learner.gradient(state, micro_batch.with_column("old", old))
        return jax.lax.psum(gradient_and_loss, AXIS)

    apply = jax.jit(learner.apply)

    def update(state, sampled_with, minibatch):
        total = jax.tree.map(jnp.zeros_like, state.params), 0.0
        for micro_batch in minibatch.micro_batches:
            total = jax.tree.map(jnp.add, total, gradient_of(state, sampled_with, micro_batch))
        gradient, loss = total
        state, metrics = apply(state, gradient, loss)
        return state, {"loss": float(loss), "grad_norm": float(metrics["grad_norm"])}

    return update


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--steps", type=int, default=30)
    arguments = parser.parse_args()

    # With one replica per device, each micro-batch has one sequence per device.
    model = arl.load_model(arguments.model, mesh="data=-1", dtype="float32")
    env = arl.make_env("lookup")
    tasks = arl.load_tasks(env)
    method = arl.preset("at2po", chains=4, branches=2, clip_low=0.2, clip_high=0.2)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(5e-4, weight_decay=0.01))
    sampler = arl.Sampler(model, env, method.growth, limits={"max_turns": 4, "max_turn_tokens": 16})
    learner = arl.Learner(model, method.objective, optimizer, micro_batch_tokens=768)
    update = pmap_update(learner)

    state = learner.init()
    for step in range(1, arguments.steps + 1):
        sampled_with = state.policy
        batch = sampler.grow(sampled_with, tasks.batch(step, size=16), jax.random.key(step))
        batch = arl.give_credit(batch, method.credit)
        metrics = {}
        for minibatch in learner.pack(batch, trees=8):
            state, metrics = update(state, sampled_with, minibatch)
        print(json.dumps({"step": step, "reward": batch.metrics["reward"], **metrics}), flush=True)


if __name__ == "__main__":
    main()
