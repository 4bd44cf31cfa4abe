"""What `--model` names: a hub model, a Hugging Face folder or a run folder. And its export."""

import dataclasses
import functools
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from agentrl_jax.errors import UsageError
from agentrl_jax.models import huggingface
from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.decoder import Params, param_shapes
from agentrl_jax.runs.folder import RunFolder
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

    def describe(self, folder: Path, dtype: str = "float32") -> None:
        """Writes all of a Hugging Face folder but the weights."""
        folder.mkdir(exist_ok=True)
        huggingface.write_config(folder, self.config, self.chat.eos_ids, dtype)
        for name in TEXT_FILES:
            (folder / name).unlink(missing_ok=True)
            if (self.folder / name).exists():
                shutil.copyfile(self.folder / name, folder / name)


def open_policy(name: str) -> Policy:
    """A run folder stands for its latest checkpoint."""
    folder = Path(name).expanduser()
    if (run := RunFolder(folder)).command():
        if not (steps := run.saved_steps()):
            raise UsageError(f"The run in {folder} has no checkpoint yet.")
        folder, config = run.model, huggingface.read_config(run.model)
        read = functools.partial(restore_params, run, steps[-1], param_shapes(config))
    else:
        if not folder.is_dir():
            if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
                raise UsageError(f"--model={name} is neither a folder nor a name on the hub.")
            folder = huggingface.download(name)
        config = huggingface.read_config(folder)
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
