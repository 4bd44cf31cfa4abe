"""Writes `files/` and `expected/`, with the released code, commit bf79244.

    mkdir /tmp/released && git archive bf79244 | tar -x -C /tmp/released
    PYTHONPATH=/tmp/released python tests/release/make.py /tmp/released

`files/` is what a user of that release has on disk. It is as the release wrote it, but for this:
the folder's own path reads /RELEASE, and TensorBoard's events, the study's report and the locks
are left out. `expected/` is what the release makes of those files.

The model chooses among a few tokens, and no run branches by entropy, whose values can tie. So
another CPU's rounding leaves the samples as they are.
"""

import dataclasses
import importlib
import json
import os
import shutil
import sys
import tempfile
import typing
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import safetensors.numpy
import signatures

import agentrl_jax
from agentrl_jax.cli.main import COMMANDS
from tests import toys
from tests.commands import agentrl

HERE = Path(__file__).resolve().parent
STEPS, MORE_STEPS = 2, 2
TOOL = '''def search(query: str) -> str:
    """Says it twice."""
    return query * 2
'''
COMMON = {"model": "start", "mesh": "data=1", "dtype": "float32", "learning_rate": 3e-3}
COMMON |= {"micro_batch_tokens": 512, "deterministic": True}
RL = COMMON | {"tools": "tool.py:search", "answer_format": "plain", "system_prompt": ""}
RL |= {"train_data": "tasks.jsonl", "prompts_per_step": 4, "mini_batch_prompts": 2, "chains": 3}
RL |= {"max_turns": 2, "max_prompt_tokens": 32, "max_response_tokens": 64}
RL |= {"decode_slots": 16, "kv_tokens": 4096, "log_trees": 1}
RUNS = {
    "full": RL
    | {"rounds": 1, "branches": 2, "branching": "random", "kl_weight": 0.1}
    | {"warmup_steps": 6, "mesh": "fsdp=2"},
    # Its first evaluation scores 1 and all others 0, so its fourth step is in the late stage.
    "lora": RL
    | {"method": "bapo", "abstention_patience": 2, "lora_rank": 2, "lora_alpha": 6, "chains": 2}
    | {"eval_every": 1, "eval_data": "easy.jsonl"},
    "critic": RL | {"method": "turn_ppo", "critic_learning_rate": 0.03},
    "replay": RL
    | {"method": "epo", "replay": 2, "chains": 2}
    | {"corridor_low": 0.5, "corridor_high": 1.5}  # A sure token's entropy is 0, or just above.
    | {"prompts_per_step": 12, "mini_batch_prompts": 6},
    "sft": COMMON | {"train_data": "chats.jsonl", "prompts_per_step": 2},
}
METRICS = ("step", "reward", "sampled_tokens", "tool_calls", "loss", "grad_norm", "kl")
METRICS += ("value_loss", "replayed_paths", "outside_corridor", "dropped_trees", "eval_em")


def write_model(folder):
    """It searches for one letter, a random number of times, and then answers b or c."""
    config = dataclasses.replace(
        toys.CONFIG,
        hidden_size=8,
        intermediate_size=16,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=4,
    )
    params = toys.random_params(0, config)
    directions = np.eye(config.hidden_size)
    params["embed_tokens"][:] = directions[0]
    params["norm"][:] = 1
    script = [
        ([], ["<search>", "b", "c"]),
        (["<search>"], ["x", "y"]),
        (["x", "y"], ["</search>"]),
        (["b", "c"], [toys.END]),
    ]
    for i, (words, followers) in enumerate(script):
        params["embed_tokens"][toys.ids(*words)] = directions[i]
        params["lm_head"][toys.ids(*followers), i] = 8
    for name in ("o_proj", "down_proj"):
        params["layers"][name] *= 0.2
    toys.write_folder(folder, config, params)


def write_lines(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


def write_inputs():
    write_model(Path("start"))
    Path("tool.py").write_text(TOOL)
    tasks = [{"question": "q" * n, "answer": answer} for n, answer in enumerate("bccd", 1)]
    write_lines("tasks.jsonl", tasks)
    write_lines("easy.jsonl", [{"question": "easy", "answer": ["b", "c"]}])
    write_lines("hard.jsonl", [{"question": "hard", "answer": "d"}])
    chats = [
        [{"role": "user", "content": "q" * n}, {"role": "assistant", "content": reply}]
        for n, reply in enumerate(["b", "c", "bc", "xb", "cy"], 1)
    ]
    write_lines("chats.jsonl", [{"messages": messages} for messages in chats])
    pages = {"Paris": "The capital of France.", "Rome": "The capital of Italy.", "Po": "A river."}
    write_lines("pages.jsonl", [{"title": title, "text": text} for title, text in pages.items()])
    Path("arm.flags").write_text("--method=grpo\n--lora_rank=1\n")


def write_files():
    write_inputs()
    for name, flags in RUNS.items():
        if name == "lora":
            agentrl("train", run_dir=name, steps=1, keep_checkpoints=1, **flags)
            agentrl("train", run_dir=name, steps=STEPS, eval_data="hard.jsonl")
        else:
            agentrl("sft" if name == "sft" else "train", run_dir=name, steps=STEPS, **flags)
    agentrl("export", model="full", output="export")
    agentrl("index", corpus="pages.jsonl", output="index", shard_size=2)
    study = RL | {"run_dir": "study", "arms": "arm.flags", "seeds": "0", "steps": 1}
    study |= {"test_data": "tasks.jsonl", "baseline": "start"}
    return {"flags": study, "differences": agentrl("study", **study)["differences"]}


def keep_files(scratch, kept):
    left_out = shutil.ignore_patterns(
        "tensorboard", "report.html", "tables", "*lock", "__pycache__"
    )
    shutil.copytree(scratch, kept, ignore=left_out)
    for path in kept.rglob("*"):
        if path.is_file() and os.fsencode(scratch) in path.read_bytes():
            path.write_text(path.read_text().replace(str(scratch), "/RELEASE"))


def exported(run, **flags):
    with tempfile.TemporaryDirectory() as folder:
        agentrl("export", model=run, output=folder, **flags)
        (file,) = Path(folder).glob("*.safetensors")
        return safetensors.numpy.load_file(file)


def adam(run):
    """Its count, and the norms of its moments."""
    state = ocp.StandardCheckpointer().restore(
        Path(run, f"checkpoints/{STEPS}/optimizer").resolve()
    )
    described = {"count": int(state["count"])}
    for moment in ("mu", "nu"):
        numbers = np.concatenate([np.ravel(x) for x in jax.tree.leaves(state[moment])])
        described[f"{moment}_norm"] = float(np.linalg.norm(numbers))
    return described


def resume(name, expected):
    """Saves the weights before and after, and returns what else the release found."""
    np.savez_compressed(expected / f"{name}.npz", **exported(name))
    if name == "lora":
        np.savez_compressed(expected / "lora_adapter.npz", **exported(name, adapter=True))
    command = "sft" if name == "sft" else "train"
    optimizer = adam(name)
    agentrl(command, run_dir=name, steps=STEPS + MORE_STEPS)
    np.savez_compressed(expected / f"{name}_resumed.npz", **exported(name))
    records = map(json.loads, Path(name, "metrics.jsonl").read_text().splitlines()[STEPS:])
    metrics = [{key: record[key] for key in METRICS if key in record} for record in records]
    return {"command": command, "adam": optimizer, "resumed": metrics}


def flags_of(command):
    flags = importlib.import_module(f"agentrl_jax.cli.{command}").FLAGS
    described = {}
    for name, field in flags._fields.items():
        kind = (typing.get_args(field.type) or [field.type])[0]
        described[name] = {"type": kind.__name__, "default": flags.defaults[name]}
        if field.metadata["choices"]:
            described[name]["choices"] = list(field.metadata["choices"])
    return described


def write_table(path, table):
    """JSON of two levels, with a line for each inner entry."""
    groups = []
    for group, entries in table.items():
        lines = [f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in entries.items()]
        groups.append(f" {json.dumps(group)}: {{\n" + ",\n".join(lines) + "\n }")
    path.write_text("{\n" + ",\n".join(groups) + "\n}\n")


def main(released):
    if not Path(agentrl_jax.__file__).is_relative_to(released):
        sys.exit(f"agentrl_jax comes from {agentrl_jax.__file__}. Set PYTHONPATH={released}.")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    files, expected = HERE / "files", HERE / "expected"
    for folder in (files, expected):
        shutil.rmtree(folder, ignore_errors=True)
    expected.mkdir()
    write_table(expected / "flags.json", {command: flags_of(command) for command in COMMANDS})
    write_table(expected / "presets.json", agentrl("methods")["flags"])
    public = {module: signatures.describe_module(module) for module in signatures.MODULES}
    write_table(expected / "signatures.json", public)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        write_table(expected / "study.json", write_files())
        keep_files(Path(scratch).resolve(), files)
        runs = {name: resume(name, expected) for name in RUNS}
    write_table(expected / "runs.json", runs)
    # A method's state must show in the resumed steps.
    assert runs["replay"]["resumed"][0]["replayed_paths"]
    assert runs["replay"]["resumed"][0]["outside_corridor"]
    assert runs["lora"]["resumed"][1]["dropped_trees"]


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
