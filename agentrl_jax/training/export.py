"""Writing a policy as a folder that other programs load."""

import json
import logging
import tempfile
from pathlib import Path

import numpy as np

from agentrl_jax.agents.agent_file import AGENT_FILE
from agentrl_jax.base.errors import UsageError
from agentrl_jax.models import huggingface, tensors
from agentrl_jax.models.config import GEMMA
from agentrl_jax.parallel.sharding import PROJECTIONS
from agentrl_jax.runs.card import model_card, recorded_flags
from agentrl_jax.runs.folder import RunFolder
from agentrl_jax.text.chat import Chat
from agentrl_jax.training.policy import Policy

_log = logging.getLogger(__name__)
_ADAPTER = "adapter_model.safetensors"


def export(policy: Policy, output: Path, dtype: str, *, shard_bytes: int, adapter: bool) -> None:
    """The folder appears whole and checked, or not at all, and replaces nothing."""
    saved = policy.saved
    if adapter and not (saved and saved.config.lora_rank):
        raise UsageError("--adapter needs a run that was trained with --lora_rank.")
    try:
        if output.exists() and (not output.is_dir() or any(output.iterdir())):
            raise UsageError(f"--output={output} exists. Remove it, or choose another folder.")
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{output.name}.", dir=output.parent) as scratch:
            policy.describe(folder := Path(scratch) / "model", dtype)
            for name in (AGENT_FILE, "README.md"):
                if (policy.folder / name).exists():
                    (folder / name).write_bytes((policy.folder / name).read_bytes())
            if saved or not (folder / "README.md").exists():
                card = model_card((saved.run, saved.step) if saved else None, adapter=adapter)
                (folder / "README.md").write_text(card, "utf-8")
            if adapter:
                _write_adapter(policy, folder, dtype)
            else:
                _write_merged(policy, folder, dtype, shard_bytes)
            _check(
                _speech(Chat.load(folder)), _speech(policy.chat), "chat template and stop tokens"
            )
            folder.replace(output)
    except OSError as error:
        raise UsageError(f"Cannot write --output={output}: {error.strerror}.") from error


def _write_merged(policy: Policy, folder: Path, dtype: str, shard_bytes: int) -> None:
    sums = tensors.write(folder, policy.tensors(), dtype, shard_bytes)
    _check(config := huggingface.read_config(folder), policy.config, "configuration")
    _check({name: tensors.checksum(x) for name, x in tensors.read(folder, config)}, sums, "weights")


def _write_adapter(policy: Policy, folder: Path, dtype: str) -> None:
    assert policy.saved
    config, base = policy.saved.config, recorded_flags(policy.saved.run)["model"]
    if RunFolder(base).command():
        _log.warning("The adapter's base is a run, %s. Export that too, to serve them.", base)
    elif config.model_type == GEMMA and huggingface.has_images(base):
        raise UsageError(
            f"PEFT would look for other names in {base}, which has images. Export merged weights."
        )
    own = policy.saved.adapter()
    weights = {f"base_model.model.{name}": np.ascontiguousarray(x, dtype) for name, x in own}
    tensors.write_file(folder / _ADAPTER, weights)
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": config.lora_rank,
        "lora_alpha": config.lora_alpha,
        "target_modules": PROJECTIONS,
    }
    (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2) + "\n")
    (folder / "config.json").unlink()  # Loaders would take the folder for a whole model.
    read = {name: tensors.checksum(x) for name, x in tensors.read_files([folder / _ADAPTER])}
    _check(read, {name: tensors.checksum(x) for name, x in weights.items()}, "weights")


def _speech(chat: Chat) -> tuple:
    return chat.prompt([{"role": "user", "content": "Zoë?"}]), chat.eos_ids


def _check(read: object, written: object, what: str) -> None:
    if read != written:
        raise UsageError(f"The export's {what} did not read back as written, so it was not kept.")
