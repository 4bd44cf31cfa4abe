"""What `--model` names: a hub model, a Hugging Face folder or a run folder."""

import atexit
import dataclasses
import functools
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from etils import epath

from agentrl_jax.base.errors import UsageError
from agentrl_jax.models import huggingface, tensors
from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.decoder import Params
from agentrl_jax.runs.folder import RunFolder
from agentrl_jax.runs.storage import is_remote, write_whole
from agentrl_jax.text.chat import TEXT_FILES, Chat
from agentrl_jax.training.saved_weights import SavedWeights


@dataclasses.dataclass(frozen=True)
class Policy:
    """A model whose weights are not read yet.

    Attributes:
      folder: holds its tokenizer's files.
      tensors: reads the weights one by one, with any adapter merged in.
      saved: if it is a run's.
    """

    config: ModelConfig
    chat: Chat
    folder: Path
    tensors: Callable[[], tensors.Tensors]
    saved: SavedWeights | None = None

    def read_params(self) -> Params:
        """Float32 weights on the host."""
        return tensors.gather(self.tensors(), self.config)

    def describe(self, folder: epath.PathLike, dtype: str = "float32") -> None:
        """Writes all of a Hugging Face folder but the weights."""
        folder = epath.Path(folder)
        for name, text in huggingface.config_files(self.config, self.chat.token_ids, dtype).items():
            write_whole(folder / name, text)
        for name in TEXT_FILES:
            if (self.folder / name).exists():
                write_whole(folder / name, (self.folder / name).read_bytes())
            elif (folder / name).exists():
                (folder / name).unlink()


def open_config(name: str) -> ModelConfig:
    """A model's shape, without fetching its weights."""
    return huggingface.read_config(local_folder(name, with_weights=False))


def open_policy(name: str, step: int | None = None, *, with_weights: bool = True) -> Policy:
    """A run folder stands for the checkpoint of `step`, or else its latest."""
    is_run = (run := RunFolder(name)).command()
    if is_run and not (step := step or max(run.saved_steps(), default=None)):
        raise UsageError(f"The run in {run.path} has no checkpoint yet.")
    config = huggingface.read_config(folder := local_folder(name, with_weights=with_weights))
    chat = Chat.load(folder)
    # Gemma 3's tokenizer has a special token for images, which its text models lack.
    if set(range(config.vocab_size, chat.tokenizer.size)) - {*chat.tokenizer.special.values()}:
        raise UsageError(
            f"The tokenizer in {folder} has {chat.tokenizer.size} tokens, "
            f"but its model has only {config.vocab_size}."
        )
    if is_run and step:
        return Policy(
            config, chat, folder, (saved := SavedWeights(run, step, config)).merged, saved
        )
    return Policy(config, chat, folder, functools.partial(tensors.read, folder, config))


def local_folder(name: str, *, with_weights: bool) -> Path:
    """Where the model's files are. Those of a remote run are copied for the life of the process."""
    if not (run := RunFolder(name)).command():
        return huggingface.find_folder(name, "--model", with_weights=with_weights)
    if not is_remote(run.model):
        return Path(run.model)
    atexit.register(shutil.rmtree, copy := Path(tempfile.mkdtemp()), ignore_errors=True)
    for file in run.model.glob("*.*"):
        (copy / file.name).write_bytes(file.read_bytes())
    return copy
