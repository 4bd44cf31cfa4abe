"""What `--model` names: a hub model, a Hugging Face folder or a run folder. And its export."""

import atexit
import dataclasses
import functools
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from etils import epath

from agentrl_jax.errors import UsageError
from agentrl_jax.models import huggingface
from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.decoder import Params, param_shapes
from agentrl_jax.runs.folder import RunFolder
from agentrl_jax.runs.storage import is_remote, write_whole
from agentrl_jax.text.chat import TEXT_FILES, Chat
from agentrl_jax.training.checkpoints import restore_params


@dataclasses.dataclass(frozen=True)
class Policy:
    """A model whose weights are not read yet.

    Attributes:
      folder: holds its tokenizer's files.
      read_params: returns float32 weights on the host.
    """

    config: ModelConfig
    chat: Chat
    folder: Path
    read_params: Callable[[], Params]

    def describe(self, folder: epath.PathLike, dtype: str = "float32") -> None:
        """Writes all of a Hugging Face folder but the weights."""
        folder = epath.Path(folder)
        for name, text in huggingface.config_files(self.config, self.chat.eos_ids, dtype).items():
            write_whole(folder / name, text)
        for name in TEXT_FILES:
            if (self.folder / name).exists():
                write_whole(folder / name, (self.folder / name).read_bytes())
            elif (folder / name).exists():
                (folder / name).unlink()


def open_config(name: str) -> ModelConfig:
    """A model's shape, without fetching its weights."""
    run = RunFolder(name)
    return huggingface.read_config(
        _local(run.model)
        if run.command()
        else huggingface.find_folder(name, "--model", with_weights=False)
    )


def open_policy(name: str, step: int | None = None, *, with_weights: bool = True) -> Policy:
    """A run folder stands for the checkpoint of `step`, or else its latest."""
    if (run := RunFolder(name)).command():
        if not (steps := run.saved_steps()):
            raise UsageError(f"The run in {run.path} has no checkpoint yet.")
        config = huggingface.read_config(folder := _local(run.model))
        read = functools.partial(restore_params, run, step or steps[-1], param_shapes(config))
    else:
        config = huggingface.read_config(
            folder := huggingface.find_folder(name, "--model", with_weights=with_weights)
        )
        read = functools.partial(huggingface.read_weights, folder, config)
    chat = Chat.load(folder)
    if chat.tokenizer.size > config.vocab_size:
        raise UsageError(
            f"The tokenizer in {folder} has {chat.tokenizer.size} tokens, "
            f"but its model has only {config.vocab_size}."
        )
    return Policy(config, chat, folder, read)


def export(policy: Policy, output: Path, dtype: str = "float32") -> None:
    """Writes a Hugging Face folder. It appears whole or not at all, and replaces nothing."""
    try:
        if output.exists() and (not output.is_dir() or any(output.iterdir())):
            raise UsageError(f"--output={output} exists. Remove it, or choose another folder.")
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{output.name}.", dir=output.parent) as scratch:
            policy.describe(partial := Path(scratch) / "model", dtype)
            huggingface.write_weights(partial, policy.read_params(), dtype)
            partial.replace(output)
    except OSError as error:
        raise UsageError(f"Cannot write --output={output}: {error.strerror}.") from error


def _local(folder: epath.Path) -> Path:
    """The folder, or a copy that lasts as long as the process: tokenizers read only local files."""
    if not is_remote(folder):
        return Path(folder)
    atexit.register(shutil.rmtree, copy := Path(tempfile.mkdtemp()), ignore_errors=True)
    for file in folder.glob("*.*"):
        (copy / file.name).write_bytes(file.read_bytes())
    return copy
