"""What a model's name stands for: a hub model, a Hugging Face folder or a run folder."""

import atexit
import dataclasses
import functools
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from etils import epath

from agentrl_jax.base.errors import UsageError
from agentrl_jax.envs.roles import POLICY
from agentrl_jax.models import huggingface, tensors
from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.decoder import Params
from agentrl_jax.parallel.replicas import Replicas
from agentrl_jax.runs.folder import RunFolder
from agentrl_jax.runs.storage import is_remote, write_whole
from agentrl_jax.text.chat import Chat
from agentrl_jax.training import checkpoints
from agentrl_jax.training.saved_weights import SavedWeights


@dataclasses.dataclass(frozen=True)
class Policy:
    """A model's files. Unlike a `Model`, it has no devices, and is read a tensor at a time.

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

    def read_shards(self, replicas: Replicas) -> Params:
        """Float32 weights on the devices. Each host reads only its shards, as they are stored."""
        if self.saved:
            return self.saved.merged_shards(replicas)
        return tensors.read_onto(replicas, self.folder, self.config)


def open_config(name: str) -> ModelConfig:
    """A model's shape, without fetching its weights."""
    return huggingface.read_config(local_folder(name, with_weights=False))


def saved_policies(name: str, step: int | None = None) -> list[str]:
    """The names of the policies that a model has. Only a run can have more than the main one."""
    run = RunFolder(name)
    if not run.command():
        return [POLICY]
    with checkpoints.reading(run, step or _latest_step(run)) as record:
        return [POLICY, *record.get("policies", ())]


def open_policy(
    name: str, step: int | None = None, *, with_weights: bool = True, policy: str = POLICY
) -> Policy:
    """A run folder stands for the checkpoint of `step`, or else its latest."""
    if policy != POLICY and policy not in (known := saved_policies(name, step)):
        raise UsageError(f"`policy={policy}` is not among the model's: {', '.join(known)}.")
    run = RunFolder(name)
    saved_step = (step or _latest_step(run)) if run.command() else None
    folder = local_folder(name, with_weights=with_weights)
    config = huggingface.read_config(folder)
    chat = Chat.load(folder)
    _check_vocabulary(config, chat, folder)
    if saved_step is None:
        return Policy(config, chat, folder, tensors=functools.partial(tensors.read, folder, config))
    saved = SavedWeights(run, saved_step, config, policy)
    return Policy(config, chat, folder, tensors=saved.merged, saved=saved)


def local_folder(name: str, *, with_weights: bool) -> Path:
    """Where the model's files are. Those of a remote run are copied for the life of the process."""
    run = RunFolder(name)
    if not run.command():
        return huggingface.find_folder(name, "model", with_weights=with_weights)
    if not is_remote(run.model):
        return Path(run.model)
    copy = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, copy, ignore_errors=True)
    for file in (*run.model.glob("*.*"), *run.model.glob("*/*.*")):
        write_whole(epath.Path(copy) / file.relative_to(run.model), file.read_bytes())
    return copy


def _latest_step(run: RunFolder) -> int:
    steps = run.saved_steps()
    if not steps:
        raise UsageError(f"The run in {run.path} has no checkpoint yet.")
    return max(steps)


def _check_vocabulary(config: ModelConfig, chat: Chat, folder: Path) -> None:
    # Gemma 3's tokenizer has a special token for images, which its text models lack.
    unknown = set(range(config.vocab_size, chat.tokenizer.size))
    if unknown - set(chat.tokenizer.special.values()):
        raise UsageError(
            f"The tokenizer in {folder} has {chat.tokenizer.size} tokens, "
            f"but its model has only {config.vocab_size}."
        )
