"""Running `agentrl` from tests."""

import contextlib
import io
import json

import chex
import jax
import numpy as np
import pytest

from agentrl_jax.cli.main import main
from agentrl_jax.models import naming
from agentrl_jax.models.decoder import param_shapes
from agentrl_jax.runs.settings import as_arguments
from agentrl_jax.training.policy import open_policy

LOOKUP = {"env": "lookup", "mesh": "data=1", "dtype": "float32", "decode_slots": 16}
SMALL = LOOKUP | {
    "prompts_per_step": 4,
    "mini_batch_prompts": 2,
    "chains": 3,
    "rounds": 1,
    "branches": 2,
    "learning_rate": 1e-3,
    "kl_weight": 0.1,
    "deterministic": True,
}


def agentrl(command, *arguments, **flags):
    """Runs a command in this process, and returns the JSON on its last line."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main([command, *arguments, *as_arguments(flags)])
    return json.loads(output.getvalue().splitlines()[-1])


def weights(model):
    """They must be finite, because chex and NumPy take NaN to equal NaN."""
    params = host_params(open_policy(str(model)))
    chex.assert_tree_all_finite(params)
    return params


def refusal(capsys, *arguments, **flags):
    """The message with which a command exits with status 2."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        agentrl(*arguments, **flags)
    assert stop.value.code == 2
    return capsys.readouterr().err.splitlines()[-1]


def gathered(named_tensors, config):
    """Float32 weights on the host, from a stream that has them all."""
    params = jax.tree.map(lambda x: np.empty(x.shape, np.float32), param_shapes(config))
    places = {place.name: place for place in naming.places(params, config)}
    places |= {place.name: place for place in naming.places(params, config, split_experts=True)}
    for name, tensor in named_tensors:
        place = places[name]
        place.array_in(params)[place.where] = place.as_ours(tensor)
    return params


def host_params(policy):
    return gathered(policy.tensors(), policy.config)
