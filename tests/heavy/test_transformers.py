"""transformers gives our logits from our exports."""

import dataclasses
import json
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest

from agentrl_jax.models import decoder
from agentrl_jax.models.tree_attention import tree_attention
from agentrl_jax.retrieval.encoder import Encoder
from agentrl_jax.training.policy import open_policy
from tests import toys
from tests.commands import agentrl

HERE = Path(__file__).parent
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
MESSAGES = [
    {"role": "user", "content": "Which river runs through Kraków?"},
    {"role": "assistant", "content": "The Vistula."},
    {"role": "user", "content": "And where does it end?"},
]


def theirs(folder, scratch, **request):
    (scratch / "request.json").write_text(json.dumps(request))
    python = HERE.parents[1] / ".venv-torch/bin/python"
    files = scratch / "request.json", scratch / "reply.npz"
    subprocess.run([python, HERE / "transformers_side.py", folder, *files], check=True)
    return np.load(files[1])


def ours(model, tokens):
    policy, size = open_policy(str(model)), len(tokens)

    def attend(q, k, v, cache):
        return tree_attention(q, k, v, np.full(size, size), dtype="float32"), cache

    @jax.jit
    def logits(params):
        arrays = np.array(tokens), np.arange(size)
        hidden = decoder.forward(policy.config, params, *arrays, attend, dtype="float32")
        return jax.numpy.dot(hidden, decoder.output_weights(params).T, precision="highest")

    return np.asarray(logits(policy.read_params()))


def train_a_little(model, scratch, rate):
    """The run folder after two updates, and its export."""
    (data := scratch / "chat.json").write_text(json.dumps({"messages": MESSAGES[:2]}))
    flags = {"steps": 2, "prompts_per_step": 1, "micro_batch_tokens": 256, "mesh": "data=1"}
    run = scratch / "run"
    agentrl("sft", model=model, train_data=data, run_dir=run, learning_rate=rate, **flags)
    return run, agentrl("export", model=run, output=scratch / "export")["output"]


@pytest.mark.parametrize(
    ("family", "tied", "head"), [("llama", False, 8), ("qwen2", False, 8), ("qwen3", True, 16)]
)
def test_random_weights_with_grouped_heads_past_position_1000(family, tied, head, tmp_path):
    changes = {"model_type": family, "head_dim": head}
    changes |= {"tie_word_embeddings": tied, "rope_theta": 5e5, "max_position_embeddings": 2048}
    config = dataclasses.replace(toys.CONFIG, **changes)
    start = toys.write_folder(tmp_path / "start", config, toys.random_params(0, config))
    run, export = train_a_little(start, tmp_path, 1e-2)
    tokens = np.random.default_rng(0).integers(256, size=1100).tolist()
    wanted = theirs(export, tmp_path, tokens=tokens)["logits"]
    np.testing.assert_allclose(ours(run, tokens), wanted, rtol=0, atol=1e-4)
    assert np.abs(ours(start, tokens) - wanted).max() > 0.1


def test_smollm2_after_training_with_its_chat_template(tmp_path):
    run, export = train_a_little(SMOLLM2, tmp_path, 1e-5)
    wanted = theirs(export, tmp_path, messages=MESSAGES)
    tokens = open_policy(SMOLLM2).chat.prompt(MESSAGES)
    assert tokens == wanted["tokens"].tolist()
    # These three million logits reach 42, where float32's own rounding comes to about 1e-4.
    errors = np.abs(ours(run, tokens) - wanted["logits"])
    assert np.quantile(errors, 0.999) < 1e-4 and errors.max() < 2e-4


def test_e5_gives_the_vectors_of_transformers(tmp_path):
    texts = ["query: Kraków's river?", "passage: " + "The Vistula flows north. " * 80, "query: "]
    wanted = theirs("intfloat/e5-small-v2", tmp_path, embed=texts)["vectors"]
    np.testing.assert_allclose(Encoder("intfloat/e5-small-v2", "float32")(texts), wanted, atol=1e-5)
