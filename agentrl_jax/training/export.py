"""Writing a model as a folder that other programs load."""

import contextlib
import dataclasses
import itertools
import json
import logging
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from agentrl_jax.agents import agent_file
from agentrl_jax.base.arguments import path_text
from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import Options, build, names_of, option, refuse_unknown
from agentrl_jax.base.paths import expanded
from agentrl_jax.envs.roles import POLICY
from agentrl_jax.methods.stores import text_stores
from agentrl_jax.models import huggingface, peft, tensors
from agentrl_jax.parallel import hardware
from agentrl_jax.runs.card import base_model_of, model_card
from agentrl_jax.runs.folder import RunFolder
from agentrl_jax.runs.settings import IN_PYTHON
from agentrl_jax.text import tool_template
from agentrl_jax.text.chat import Chat
from agentrl_jax.text.native import knows_tools
from agentrl_jax.training.checkpoints import stage_states
from agentrl_jax.training.models import CheckpointOptions, describe, dtype_name
from agentrl_jax.training.policy import Policy, open_policy, saved_policies
from agentrl_jax.training.saved_weights import SavedWeights

_log = logging.getLogger(__name__)
_CARD = "README.md"
_STORES = "stores.json"
_STORES_FORMAT = 1
_CONFIGURATIONS = ("config.json", peft.CONFIG)
_OF_A_NEW_DISK = "lost+found"


@dataclasses.dataclass(frozen=True)
class FileOptions(Options):
    dtype: str = option("float32", "The type of the exported weights.", choices=hardware.DTYPES)
    shard_mib: int = option(
        2048, "The size of one weight file, which bounds the memory that is needed.", low=1
    )


@dataclasses.dataclass(frozen=True)
class ExportOptions(FileOptions):
    adapter: bool = option(False, "Write a LoRA run as a PEFT adapter, and not as merged weights.")
    policy: str = option(POLICY, "Of a run whose roles trained several policies, this one.")


def export(run_dir: str | os.PathLike, output: str | os.PathLike, **options: Any) -> dict[str, Any]:
    """Writes a run's weights as a Hugging Face folder, with its tokenizer and a model card.

    The folder is read back and checked. It appears whole or not at all, and replaces nothing.

        export("out/mine", "out/served", dtype="bfloat16")

    Args:
      run_dir: a run folder. A Hugging Face folder or a name on the hub is converted.
      output: a local folder, which must be new or empty.
      **options:
        step: this saved step, and not the latest.
        best: the saved step with the best evaluation score of this name, such as "em".
        dtype: of the weights, "float32" (the default) or "bfloat16".
        adapter: of a LoRA run, write a PEFT adapter, and not merged weights.
        policy: of a run whose roles trained several policies, this one, and not the main one.
        shard_mib: the size of a weight file (2048), which bounds the memory that is needed.

    Returns:
      The folder as "output", and the "step" that it holds.
    """
    refuse_unknown(options, names_of(ExportOptions, CheckpointOptions), "export")
    if "dtype" in options:
        options["dtype"] = dtype_name(options["dtype"])
    export_options = build(ExportOptions, options)
    source = path_text(run_dir, "run_dir")
    folder = local_output(output)
    if not RunFolder(source).command():
        huggingface.find_folder(source, "run_dir")  # So that a mistake names this argument.
    step = build(CheckpointOptions, options).choose(source)
    policy = open_policy(source, step, policy=export_options.policy)
    write_export(policy, folder.resolve(), export_options)
    if left := [name for name in saved_policies(source, step) if name != export_options.policy]:
        _log.info("The run also has the policies %s. Export each with `policy`.", ", ".join(left))
    return {"output": str(folder), "step": step}


def local_output(output: str | os.PathLike) -> Path:
    output = path_text(output, "output")
    if "://" in output:
        raise UsageError(f"`output={output}`: it must be a local folder.")
    return expanded(output)


def write_export(
    policy: Policy,
    output: Path,
    options: ExportOptions,
    *,
    copied: Sequence[str] = (agent_file.AGENT_FILE, _CARD, _STORES),
    card: str | None = None,
) -> None:
    """Fills a hidden folder, and moves it to `output` once it is checked.

    The `copied` files are taken from the policy's folder. `card` replaces the usual model card.
    """
    if options.adapter and not (policy.saved and policy.saved.config.lora_rank):
        raise UsageError("`adapter` needs a run that was trained with `lora_rank`.")
    try:
        _check_unused(output, policy)
        with _staged(output) as folder:
            _write_all_but_weights(policy, folder, options, copied)
            if card:
                (folder / _CARD).write_text(card, "utf-8")
            if policy.saved and options.adapter:
                _write_adapter(policy.saved, folder, options.dtype)
            else:
                _write_merged(policy, folder, options)
            written = _speech(Chat.load(folder))
            _check(written, _speech(policy.chat), "chat template and stop tokens")
    except OSError as error:
        raise UsageError(f"Cannot write `output={output}`: {error.strerror}.") from error


def _check_unused(output: Path, policy: Policy) -> None:
    if policy.folder.resolve().is_relative_to(output):
        problem = "holds the model that is to be exported"
    elif output.is_dir():
        held = sorted({path.name for path in output.iterdir()} - {_OF_A_NEW_DISK})
        problem = f"exists, and holds {held[0]}" if held else ""
    else:
        problem = "exists, and is no folder" if output.exists() else ""
    if problem:
        raise UsageError(f"`output={output}` {problem}. Choose a new or empty folder.")


@contextlib.contextmanager
def _staged(output: Path) -> Iterator[Path]:
    """Yields a folder to fill, on the disk of `output`, which then gets its content.

    An `output` that exists may be a mount point or a shell's working folder, so it stays. Its
    configuration comes last, since loaders take a folder that has one for a whole model.
    """
    is_there = output.exists()
    place = output if is_there else output.parent
    place.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{output.name}.", dir=place) as scratch:
        folder = Path(scratch) / "model"
        yield folder
        if is_there:
            for path in sorted(folder.iterdir(), key=lambda path: path.name in _CONFIGURATIONS):
                path.replace(output / path.name)
        else:
            folder.replace(output)


def _write_all_but_weights(
    policy: Policy, folder: Path, options: ExportOptions, copied: Sequence[str]
) -> None:
    describe(policy, folder, options.dtype)
    for name in copied:
        if (policy.folder / name).exists():
            (folder / name).write_bytes((policy.folder / name).read_bytes())
    if policy.saved:
        _write_stores(policy.saved, folder)
    if agent_file.is_for_an_endpoint(agent_file.read(folder)) and not knows_tools(policy.chat):
        tool_template.add_to(folder)
    if policy.saved or not (folder / _CARD).exists():
        source = (policy.saved.run, policy.saved.step) if policy.saved else None
        base = policy.saved.config.lora_base if policy.saved else None
        (folder / _CARD).write_text(model_card(source, adapter=options.adapter, base=base), "utf-8")


def _write_stores(saved: SavedWeights, folder: Path) -> None:
    states = stage_states(saved.run, saved.step)
    stores = dict(found for name, state in states.items() for found in text_stores(state, name))
    if stores:
        content = {"format_version": _STORES_FORMAT, "stores": stores}
        (folder / _STORES).write_text(json.dumps(content, indent=2) + "\n")


def _write_merged(policy: Policy, folder: Path, options: ExportOptions) -> None:
    named = itertools.chain(policy.tensors(), policy.other_parts())
    checksums = tensors.write(folder, named, options.dtype, options.shard_mib << 20)
    config = huggingface.read_config(folder)
    _check(config, policy.config, "configuration")
    read = itertools.chain(tensors.read(folder, config), tensors.other_parts(folder, config))
    _check(_checksums(read), checksums, "weights")


def _write_adapter(saved: SavedWeights, folder: Path, dtype: str) -> None:
    base = saved.config.lora_base or base_model_of(saved.run)
    if base is None or base == IN_PYTHON:
        raise UsageError("The run does not name the adapter's base. Export merged weights.")
    family = saved.config.family
    if RunFolder(base).command() or peft.Adapter.find(expanded(base)):
        _log.warning(
            "The adapter's base, %s, is itself a run or an adapter. Export that too, to serve "
            "them. With `continue_adapter`, training gives one adapter on the first base.",
            base,
        )
    elif family.multimodal_type and not family.stays_whole and huggingface.has_images(base):
        raise UsageError(
            f"PEFT would look for other names in {base}, which has images. Export merged weights."
        )
    checksums = peft.write(folder, saved.adapter(), saved.config, base, dtype)
    (folder / "config.json").unlink()  # Loaders would take the folder for a whole model.
    _check(_checksums(tensors.read_files([folder / peft.WEIGHTS])), checksums, "weights")


def _checksums(named: Iterable[tuple[str, np.ndarray]]) -> dict[str, Any]:
    return {name: tensors.checksum(tensor) for name, tensor in named}


def _speech(chat: Chat) -> tuple:
    """A sample of what a chat's files decide."""
    return chat.prompt([{"role": "user", "content": "Zoë?"}]), chat.eos_ids


def _check(read: object, written: object, what: str) -> None:
    if read != written:
        raise UsageError(f"The export's {what} did not read back as written, so it was not kept.")
