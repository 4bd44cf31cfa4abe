"""The recipe's RL as a loop in Python: loop.py WARM_START DATA_FOLDER RUN_FOLDER [STEPS]."""

import sys

import jax
import optax

import agentrl_jax as arl

start, data, out, steps = [*sys.argv[1:], "70"][:4]
limits = {"max_turns": 2, "max_turn_tokens": 64, "max_observation_tokens": 128}
limits |= {"max_prompt_tokens": 128, "max_response_tokens": 448}

model = arl.load_model(start)
prompt = "Search, then answer."
env = arl.make_env("search", corpus=f"{data}/corpus.jsonl", search_results=2, system_prompt=prompt)
tasks = arl.load_tasks(f"{data}/train.jsonl")
method = arl.preset("at2po", chains=2, rounds=2, branches=2)
adamw = optax.adamw(optax.linear_schedule(1e-5, 3e-5, 2), weight_decay=0.01)
sampler = arl.Sampler(model, env, method.growth, limits=limits)
learner = arl.Learner(model, method.objective, optax.chain(optax.clip_by_global_norm(1.0), adamw))

with arl.Run(out, model) as run:
    state, done = run.restore(learner.init())
    for step in range(done + 1, int(steps) + 1):
        batch = sampler.grow(state.policy, tasks.batch(step, size=12), jax.random.key(step))
        batch = arl.give_credit(batch, method.credit)
        (minibatch,) = learner.pack(batch, trees=12)
        state, metrics = learner.update(state, minibatch, on_policy=True)
        run.log(step, batch.metrics | metrics, batch)
        run.save(step, state)

scores = arl.evaluate(
    model, env, arl.load_tasks(f"{data}/test.jsonl"), weights=state.policy, **limits
)
print(f"Exact match: {scores['em']:.3f} of {scores['n']}")
arl.export(out, f"{out}/export")
