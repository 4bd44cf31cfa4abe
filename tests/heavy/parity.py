"""Comparing our decoder and our exports with transformers and PEFT."""

import dataclasses
import json
import subprocess
from pathlib import Path

import jax
import numpy as np

from agentrl_jax.agents.demonstrations import Span
from agentrl_jax.agents.program import TRAINING
from agentrl_jax.learner.forward import tree_pass
from agentrl_jax.learner.scoring import Scorer
from agentrl_jax.models import decoder
from agentrl_jax.models.layers.logprobs import capped
from agentrl_jax.parallel.replicas import unstack
from agentrl_jax.planning.bench.workloads import FixedRules, Workload
from agentrl_jax.rollout.growth import Growth
from agentrl_jax.training.examples import chain
from agentrl_jax.training.policy import open_policy
from agentrl_jax.tree.packing import pack
from tests import families, toys
from tests.commands import agentrl, host_params

HERE = Path(__file__).parent
PYTHONS = {
    5: HERE.parents[1] / ".venv-torch/bin/python",
    4: HERE.parents[1] / ".venv-torch4/bin/python",
}
MESSAGES = [
    {"role": "user", "content": "Which river runs through Kraków?"},
    {"role": "assistant", "content": "The Vistula."},
    {"role": "user", "content": "And where does it end?"},
]
FAMILIES = families.OLDER


def theirs(folder, scratch, version=5, **request):
    (scratch / "request.json").write_text(json.dumps(request, default=str))
    files = scratch / "request.json", scratch / "reply.npz"
    subprocess.run([PYTHONS[version], HERE / "transformers_side.py", folder, *files], check=True)
    return dict(np.load(files[1]))


def their_random_model(family, scratch, version):
    config = families.settings(family) | {"eos_token_id": toys.chat().eos_ids}
    theirs(folder := scratch / "start", scratch, version, config=config)
    toys.write_text_files(folder)
    assert (folder / "model.safetensors.index.json").exists()
    return folder


def our_logits(policy, params, tokens):
    tree = chain([Span(tokens[:1], False), Span(tokens[1:], True)])
    (stacked,) = pack([tree], budget=4 * len(tokens), chunks=True).sequences
    config = policy.config

    @jax.jit
    def logits(params, packed):
        current = tree_pass(packed, "float32", None)
        hidden, _ = decoder.forward(config, params, packed.tokens, current, dtype="float32")
        products = jax.numpy.dot(hidden, decoder.output_weights(params).T, precision="highest")
        return capped(products, config.ends.logit_cap)

    return np.asarray(logits(params, *unstack(stacked)))[: len(tokens)]


def train_a_little(model, scratch, rate, **flags):
    """The run folder after two updates."""
    (data := scratch / "chat.json").write_text(json.dumps({"messages": MESSAGES[:2]}))
    flags |= {"steps": 2, "prompts_per_step": 1, "micro_batch_tokens": 256, "mesh": "data=1"}
    run = agentrl(
        "sft", model=model, train_data=data, run_dir=scratch / "run", learning_rate=rate, **flags
    )
    return run["run_dir"]


def assert_tree_matches(model, folder, scratch, version=5, tolerance=1e-4, **request):
    """Grows a tree past position 1,000 with `model`, whose export or source is `folder`.

    Prefill and decode give the sampler's log-probabilities, and the packed pass the trainer's.
    """
    policy = open_policy(str(model))
    config, params = policy.config, host_params(policy)
    rules = FixedRules(Workload("at2po", {}, 1, 1000, 6, 3, 15), min(config.vocab_size, 4000))
    engine = toys.engine(
        devices=(devices := toys.replicas()),
        config=config,
        growth=Growth(2, 1, 2, lambda turns, key, count: np.array([2, 3])),
        using=rules,
        decode_slots=2,
        kv_tokens=2048,
    )
    engine.load(devices.share(params))
    engine.submit({0: rules.task(0)}, np.zeros(2, "u4"), TRAINING)
    tree = engine.collect().rollouts[0].tree
    paths = [toys.path(tree, leaf).tolist() for leaf in tree.leaves]
    wanted = theirs(folder, scratch, version, paths=paths, **request)
    scorer = Scorer(toys.model(params, config, devices), 1280, rematerialize=False)
    (scored,) = scorer.trees(params, [tree], temperature=1.0)
    rescored = dataclasses.replace(tree, logprobs=scored)
    for row, leaf in enumerate(tree.leaves):
        sampled = toys.path(tree, leaf, "sampled")[1000:]
        expected = wanted[f"logprobs_{row}"][999:]
        for source in (tree, rescored):
            got = toys.path(source, leaf, "logprobs")[1000:]
            np.testing.assert_allclose(got[sampled], expected[sampled], rtol=0, atol=tolerance)
    return wanted | {"errors": np.abs(our_logits(policy, params, paths[0]) - wanted["logits"])}
