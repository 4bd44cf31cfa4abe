"""Any optax optimiser is right on every mesh, and the settings name the usual ones."""

import dataclasses
import json

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import agentrl_jax as arl
from agentrl_jax.learner.optimizers import OptimizerOptions
from agentrl_jax.runs.folder import RunFolder
from agentrl_jax.training.checkpoints import Checkpoints, Progress, restore
from tests import toys
from tests.commands import LOOKUP, agentrl, refusal, weights

MIX = "data=2,fsdp=2,tensor=2"
# Each computes over whole arrays, or has a state that is unlike the weights.
OPTIMIZERS = {
    "clipped": lambda: optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1)),
    "adafactor": lambda: optax.adafactor(0.1, min_dim_size_to_factor=8),
    "lamb": lambda: optax.lamb(0.1),
    "muon": lambda: OptimizerOptions(optimizer="muon").build(),
    "bfloat16": lambda: optax.adam(0.1, mu_dtype=jnp.bfloat16),
    "noisy": lambda: optax.noisy_sgd(0.1, key=jax.random.key(0)),
    "schedule_free": lambda: optax.contrib.schedule_free_adamw(0.1),
}


def learner_on(mesh, optimizer):
    model = toys.model(toys.random_params(), devices=toys.replicas(mesh))
    return arl.Learner(model, arl.preset("at2po").objective, optimizer)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_sharded_step_is_optaxs_own_also_across_a_checkpoint(name, tmp_path):
    optimizer, gradients = OPTIMIZERS[name](), [toys.random_params(seed) for seed in (1, 2)]
    extra = {"learning_rate": 0.1} if name == "muon" else {}
    wanted = toys.random_params()
    optimizer_state = optimizer.init(wanted)
    for gradient in gradients:
        changes, optimizer_state = jax.jit(optimizer.update)(
            gradient, optimizer_state, wanted, **extra
        )
        wanted = optax.apply_updates(wanted, changes)

    first, second = learner_on(MIX, optimizer), learner_on("fsdp=4", optimizer)
    state, _ = first.apply_on_mesh(first.init(), gradients[0], 0.0, extra)
    with Checkpoints(RunFolder(tmp_path), 1, toys.CONFIG) as checkpoints:
        checkpoints.save(state, Progress(1))
    state, _ = restore(RunFolder(tmp_path), 1, second.abstract_state())
    state, _ = second.apply_on_mesh(state, gradients[1], 0.0, extra)
    chex.assert_trees_all_close(jax.device_get(state.params), wanted, atol=2e-5)


def one_step(gradient=(3.0, -4.0), steps=1, **settings):
    """The weights (1, -2) after steps at a rate of 0.1 and a decay of 0.5."""
    optimizer = OptimizerOptions(weight_decay=0.5, **settings).build()
    params = {"w": jnp.array([1.0, -2.0])}
    state = optimizer.init(params)
    for scale in (1, 0)[:steps]:
        scaled = {"w": scale * jnp.array(gradient)}
        changes, state = optimizer.update(scaled, state, params, learning_rate=0.1)
        params = optax.apply_updates(params, changes)
    return params["w"]


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        # The gradient is clipped to (0.6, -0.8), and decay alone gives (0.95, -1.9).
        ({"optimizer": "sgd"}, [0.89, -1.82]),
        ({"optimizer": "sgd", "max_grad_norm": 10}, [0.65, -1.5]),
        ({"optimizer": "lion"}, [0.85, -1.8]),
        ({}, [0.85, -1.8]),
        ({"adam_epsilon": 0.2}, [0.95 - 0.075, -1.9 + 0.08]),
        # Adafactor's step is the sign, times the weights' root mean square.
        ({"optimizer": "adafactor"}, [0.95 - 0.1 * 2.5**0.5, -1.9 + 0.1 * 2.5**0.5]),
        ({"optimizer": "optax:sgd"}, [0.94, -1.92]),  # It takes no decay.
        ({"optimizer": optax.sgd, "optimizer_args": {"momentum": 0.5}, "steps": 2}, [0.91, -1.88]),
        # With a second gradient of 0, the moments are g/3 and g²/5.
        (
            {"adam_beta1": 0.5, "adam_beta2": 0.25, "steps": 2},
            [0.85 * 0.95 - 0.1 * 5**0.5 / 3, -1.8 * 0.95 + 0.1 * 5**0.5 / 3],
        ),
    ],
)
def test_the_named_optimisers_by_hand(settings, wanted):
    np.testing.assert_allclose(one_step(**settings), wanted, atol=1e-5)


def test_muon_orthogonalises_each_layers_matrix():
    params, gradient = toys.random_params(), toys.random_params(1)
    optimizer = OptimizerOptions(optimizer="muon", weight_decay=0).build()
    changes, _ = optimizer.update(gradient, optimizer.init(params), params, learning_rate=1.0)
    singular = np.linalg.svd(changes["layers"]["k_proj"], compute_uv=False)
    assert singular.shape == (2, 16) and 0.6 < singular.min() < singular.max() < 1.25
    embedding = np.abs(changes["embed_tokens"])  # Adam's first step has one size everywhere.
    assert np.quantile(embedding, 0.05) == pytest.approx(embedding.max(), rel=1e-3)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 0.7, 0.4, 0.1, 0.1]),
        ("cosine", [0.5, 1, 0.775, 0.325, 0.1, 0.1]),
    ],
)
def test_the_schedules_by_hand(schedule, rates):
    options = OptimizerOptions(learning_rate=1, warmup_steps=2, min_learning_rate=0.1)
    options = dataclasses.replace(options, lr_schedule=schedule).over(4)
    np.testing.assert_allclose([options.rate(step) for step in range(1, 7)], rates)


def test_a_schedule_keeps_its_length_when_a_run_is_continued(warm, tmp_path):
    flags = LOOKUP | {"model": warm, "optimizer": "lion", "learning_rate": 1e-3}
    flags |= {"lr_schedule": "linear", "min_learning_rate": 2e-4, "run_dir": tmp_path / "a"}
    agentrl("sft", steps=2, **flags)
    agentrl("sft", run_dir=tmp_path / "a", steps=3)
    lines = (tmp_path / "a/metrics.jsonl").read_text().splitlines()
    rates = [json.loads(line)["learning_rate"] for line in lines]
    np.testing.assert_allclose(rates, [1e-3, 6e-4, 2e-4])
    agentrl("sft", steps=3, decay_steps=2, **flags | {"run_dir": tmp_path / "b"})
    chex.assert_trees_all_equal(weights(tmp_path / "a"), weights(tmp_path / "b"))


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--optimizer=adam", "--optimizer=adam: use adamw"),
        ("--optimizer=math:sqrt", "not an optimiser"),
        ('--optimizer_args={"beta":1}', "--optimizer_args"),
        ("--min_learning_rate=1", "--min_learning_rate"),
    ],
)
def test_a_bad_optimiser_is_refused_before_the_run_begins(flag, message, tmp_path, capsys):
    flags = {"model": "unread", "env": "lookup", "run_dir": tmp_path / "run"}
    assert message in refusal(capsys, "train", flag, **flags)
    assert not (tmp_path / "run").exists()
