"""A PEFT folder as a model, and training that continues an adapter."""

import json
import shutil

import chex
import jax
import numpy as np
import pytest

import agentrl_jax as arl
from agentrl_jax.base.errors import UsageError
from agentrl_jax.models import naming, tensors
from agentrl_jax.training.policy import open_policy
from tests import toys
from tests.commands import host_params

MODULE = "base_model.model.model.layers.1.self_attn.v_proj"
DOWN, UP = (np.float32(np.random.default_rng(0).normal(0, 0.1, x)) for x in ((2, 32), (16, 2)))
QUICK = {"mesh": "data=1", "tensorboard": False, "prompts_per_step": 2, "chains": 4, "max_turns": 2}


def adapter_folder(folder, base, module=MODULE, **changes):
    folder.mkdir()
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "base_model_name_or_path": str(base)}
    (folder / "adapter_config.json").write_text(json.dumps(settings | changes))
    halves = {f"{module}.lora_A.weight": DOWN, f"{module}.lora_B.weight": UP}
    tensors.write_file(folder / "adapter_model.safetensors", halves)
    return folder


def test_an_adapter_is_added_to_its_base_on_any_mesh(toy_folder, tmp_path):
    folder = adapter_folder(tmp_path / "adapter", toy_folder)
    wanted = toys.searcher()
    wanted["layers"]["v_proj"][1] += 3 * UP @ DOWN
    on_mesh = jax.device_get(arl.load_model(folder, mesh="fsdp=2,tensor=2").weights())
    chex.assert_trees_all_close(on_mesh, host_params(open_policy(str(folder))), wanted, atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"rank_pattern": {"v_proj": 4}}, "rank_pattern"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"base_model_name_or_path": "./nowhere"}, "base was not found"),
        ({"module": MODULE.replace("v_proj", "q_proj")}, "q_proj.weight, which does not fit"),
    ],
)
def test_an_adapter_that_we_would_misread_is_refused_by_name(toy_folder, tmp_path, changes, named):
    with pytest.raises(UsageError, match=named):
        arl.load_model(adapter_folder(tmp_path / "adapter", toy_folder, **changes)).weights()


def test_only_an_adapter_of_the_same_rank_is_continued(toy_folder, tmp_path):
    with pytest.raises(UsageError, match="needs a `model` that is a LoRA run"):
        arl.load_model(toy_folder, continue_adapter=True)
    with pytest.raises(UsageError, match="`lora_rank=4`: the adapter to continue has 2"):
        arl.load_model(
            adapter_folder(tmp_path / "a", toy_folder), continue_adapter=True, lora_rank=4
        )


def test_two_runs_in_a_row_give_one_adapter_on_the_first_base(toy_folder, tmp_path):
    def train(model, name, steps):
        options = QUICK | {"continue_adapter": True, "learning_rate": 1e-2, "kl_weight": 0.1}
        tasks, folder = [toys.task(1), toys.task(2)], tmp_path / name
        return arl.train(
            model, toys.toy_env(), tasks, "grpo", run_dir=folder, steps=steps, **options
        )

    train(adapter_folder(tmp_path / "adapter", toy_folder), "warm", 1)
    first_step = train(tmp_path / "warm", "run", 1)
    assert first_step["kl"] < 1e-9  # The reference is the warm start, and not the base.
    warm = arl.load_model(tmp_path / "warm", continue_adapter=True).weights()["layers"]
    for name in ("adapter", "warm"):
        shutil.rmtree(tmp_path / name)
    assert train(None, "run", 2)["kl"] > 1e-7

    arl.export(tmp_path / "run", tmp_path / "out", adapter=True)
    settings = json.loads((tmp_path / "out/adapter_config.json").read_text())
    assert (settings["base_model_name_or_path"], settings["r"]) == (str(toy_folder), 2)
    exported = dict(tensors.read_files([tmp_path / "out/adapter_model.safetensors"]))
    moved = np.abs(exported[f"{MODULE}.lora_B.weight"] - warm["v_proj_b"][1]).max()
    assert 0 < moved < 0.03 < np.abs(UP).max()
    of_run, of_export = (dict(open_policy(str(tmp_path / x)).tensors()) for x in ("run", "out"))
    assert of_run.keys() == dict(naming.named(toys.searcher(), toys.CONFIG)).keys()
    chex.assert_trees_all_close(of_run, of_export, atol=1e-6)
