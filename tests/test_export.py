"""What `agentrl export` writes, and LoRA runs."""

import dataclasses
import json
import shutil

import chex
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy

from agentrl_jax.base.errors import UsageError
from agentrl_jax.models import tensors
from agentrl_jax.runs.folder import RunFolder
from agentrl_jax.training.export import export
from tests import toys
from tests.commands import SMALL, agentrl, refusal, weights


@pytest.fixture(scope="module")
def adapted(warm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapted")
    flags = SMALL | {"lora_rank": 2, "lora_alpha": 6, "learning_rate": 3e-3, "save_every": 1}
    agentrl("train", model=warm, run_dir=folder, steps=2, eval_every=2, limit=16, **flags)
    return folder


def stored(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {name: x for file in files for name, x in safetensors.numpy.load_file(file).items()}


def saved_numbers(folder):
    """How many numbers the arrays in an Orbax folder hold, without its counters."""
    with ocp.StandardCheckpointer() as checkpointer:
        arrays = jax.tree.leaves(checkpointer.restore(folder))
    return sum(array.size for array in arrays if array.ndim)


def test_a_lora_run_trains_and_saves_only_its_adapter_and_resumes(adapted, warm, tmp_path):
    first, second = RunFolder(adapted).read_metrics()
    assert 0 < first["kl"] < second["kl"] and second["logprob_gap"] < 1e-5
    # Of rank 2, in two layers: four projections of 64 by 64, and three of 64 by 192.
    adapter = 2 * 2 * (4 * (64 + 64) + 3 * (64 + 192))
    assert saved_numbers(adapted / "checkpoints/2/params") == adapter
    assert saved_numbers(adapted / "checkpoints/2/optimizer") == 2 * adapter  # Adam's moments.
    chex.assert_trees_all_equal(weights(adapted)["embed_tokens"], weights(warm)["embed_tokens"])
    shutil.copytree(adapted, cut := tmp_path / "cut")
    shutil.rmtree(cut / "checkpoints/2")
    agentrl("train", run_dir=cut, eval_every=0)
    chex.assert_trees_all_equal(weights(cut), weights(adapted))


def test_the_merged_weights_are_the_base_plus_the_adapter(adapted, warm, tmp_path, capsys):
    for name, flags in {"merged": {}, "adapter": {"adapter": True}}.items():
        agentrl("export", model=adapted, output=tmp_path / name, **flags)
    merged, adapter = stored(tmp_path / "merged"), stored(tmp_path / "adapter")
    a, b = (adapter[f"base_model.model.model.layers.1.mlp.up_proj.lora_{x}.weight"] for x in "AB")
    change = merged["model.layers.1.mlp.up_proj.weight"] - weights(warm)["layers"]["up_proj"][1]
    assert (a.shape, b.shape, len(adapter)) == ((2, 64), (192, 2), 2 * 7 * 2) and b.any()
    np.testing.assert_allclose(change, 6 / 2 * b @ a, atol=1e-7)
    flags = {"model": tmp_path / "merged", "output": tmp_path / "again"}
    assert "--lora_rank" in refusal(capsys, "export", adapter=True, **flags)
    assert "is a run" in refusal(capsys, "export", **flags | {"model": tmp_path / "adapter"})


def test_an_export_says_what_it_is_and_names_no_local_folder(adapted, tmp_path):
    agentrl("export", model=adapted, output=tmp_path, dtype="bfloat16")
    card, agent = (
        (tmp_path / "README.md").read_text(),
        json.loads((tmp_path / "agent.json").read_text()),
    )
    assert all(text in card for text in ('"base_model": "sft"', '"at2po"', "--chains=3", '"n": 16'))
    assert str(adapted.parent) not in card + str(agent)
    assert [agent[k] for k in ("protocol", "stop_strings", "flags")] == [
        "tags",
        ["</search>"],
        {"env": "lookup"},
    ]
    assert agent["tools"][0]["parameters"]["required"] == ["query"]
    assert {x.dtype.name for x in stored(tmp_path).values()} == {"bfloat16"}
    assert json.loads((tmp_path / "generation_config.json").read_text())["eos_token_id"] == 2
    assert agentrl("inspect", model=tmp_path)["prompt"].startswith("<s>")


def test_a_folder_from_elsewhere_cannot_bring_code(adapted, tmp_path, capsys):
    agentrl("export", model=adapted, output=tmp_path)
    agent = json.loads((tmp_path / "agent.json").read_text())
    agent["flags"] = {"env": "os:abort", "tools": "os:abort", "reward": "os:abort"}
    (tmp_path / "agent.json").write_text(json.dumps(agent))
    assert "--env is required" in refusal(capsys, "chat", model=tmp_path)


@pytest.mark.parametrize("tied", [True, False])
def test_shards_have_their_index_and_a_head_only_if_it_is_untied(tied, tmp_path, monkeypatch):
    config = dataclasses.replace(toys.CONFIG, tie_word_embeddings=tied)
    start = toys.write_folder(tmp_path / "start", config, params := toys.random_params(0, config))
    write = tensors.write

    def write_small_shards(folder, named, dtype, shard_bytes):
        assert shard_bytes == 2**20
        return write(folder, named, dtype, 40_000)

    monkeypatch.setattr(tensors, "write", write_small_shards)
    out = tmp_path / "out"
    assert export(start, out, shard_mib=1) == {"output": str(out), "step": None}
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert {*index["weight_map"].values()} == {file.name for file in out.glob("*.safetensors")}
    assert max(file.stat().st_size for file in out.glob("*.safetensors")) < 42_000
    assert index["metadata"]["total_size"] == sum(x.nbytes for x in jax.tree.leaves(params))
    assert json.loads((out / "config.json").read_text())["tie_word_embeddings"] == tied
    assert ("lm_head.weight" in stored(out)) != tied
    chex.assert_trees_all_equal(weights(out), params)


@pytest.mark.parametrize("fault", ["read back", "No space"])
def test_an_export_that_fails_leaves_nothing(fault, toy_folder, tmp_path, monkeypatch):
    def write_file(path, shard):
        if fault == "No space":
            raise OSError(28, "No space")
        original(path, {name: -x for name, x in shard.items()})

    original = tensors.write_file
    monkeypatch.setattr(tensors, "write_file", write_file)
    with pytest.raises(UsageError, match=fault):
        export(toy_folder, tmp_path / "out")
    assert not [*tmp_path.iterdir()]


def test_a_checkpoint_with_other_numbers_is_not_exported(adapted, tmp_path, capsys):
    shutil.copytree(adapted, run := tmp_path / "run")
    shutil.copytree(run / "checkpoints/1/params", run / "checkpoints/2/params", dirs_exist_ok=True)
    assert "numbers that were saved" in refusal(capsys, "export", model=run, output=tmp_path / "o")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_the_folder_meets_what_vllm_documents(adapted, tmp_path):
    agentrl("export", model=adapted, output=tmp_path)
    config, generation = (
        json.loads((tmp_path / f"{n}config.json").read_text()) for n in ("", "generation_")
    )
    assert config["architectures"] == ["LlamaForCausalLM"] and config["torch_dtype"] == "float32"
    assert [file.name for file in tmp_path.glob("*.safetensors*")] == ["model.safetensors"]
    assert not generation.keys() & {"temperature", "top_k", "top_p", "repetition_penalty"}
    with safetensors.safe_open(tmp_path / "model.safetensors", "np") as file:
        assert file.metadata() == {"format": "pt"}


def test_a_run_resumes_and_exports_at_an_awkward_relative_path(adapted, tmp_path, monkeypatch):
    name = "é 50%20#|]"
    shutil.copytree(adapted, tmp_path / name)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    steps = RunFolder(adapted).saved_steps()[-1] + 1
    agentrl("train", run_dir=f"../{name}", steps=steps)
    agentrl("export", model=f"../{name}", output=f"../{name}.export")
    assert RunFolder(tmp_path / name).saved_steps()[-1] == steps
    assert (tmp_path / f"{name}.export/model.safetensors").exists()


@pytest.mark.parametrize("wildcard", "*?[")
def test_a_path_that_reads_as_a_pattern_is_refused(wildcard, adapted, warm, tmp_path, capsys):
    shutil.copytree(adapted, moved := tmp_path / f"{wildcard}a]")
    (arm := tmp_path / "arm.flags").write_text("--steps=1")
    new = {"model": warm, "run_dir": tmp_path / f"{wildcard}b]", "env": "lookup", "steps": 1}
    for command, flags in [
        ("train", {"run_dir": moved}),
        ("export", {"model": moved, "output": tmp_path / "export"}),
        ("report", {"run_dir": moved}),
        ("sft", new),
        ("study", new | {"arms": arm}),
    ]:
        assert f"cannot hold '{wildcard}'" in refusal(capsys, command, **flags)
    assert RunFolder(moved).read_metrics() == RunFolder(adapted).read_metrics()
    assert not new["run_dir"].exists()
