"""What a model's name stands for: a Hugging Face folder, a PEFT adapter or a run folder."""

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
from agentrl_jax.models import huggingface, lora, peft, tensors
from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.decoder import Params
from agentrl_jax.models.tensors import Tensors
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
      read_shards: reads those onto the devices, in float32. Each host reads only its shards.
      other_parts: as in `tensors.other_parts`.
      adapted: if it has an adapter, the configuration with which that is continued.
      read_adapted: as `read_shards`, but with the adapter beside its base.
      saved: if it is a run's.
    """

    config: ModelConfig
    chat: Chat
    folder: Path
    tensors: Callable[[], Tensors]
    read_shards: Callable[[Replicas], Params]
    other_parts: Callable[[], Tensors]
    adapted: ModelConfig | None = None
    read_adapted: Callable[[Replicas], Params] | None = None
    saved: SavedWeights | None = None


def open_config(name: str) -> ModelConfig:
    """A model's shape, without fetching its weights."""
    folder = local_folder(name, with_weights=False)
    if adapter := peft.Adapter.find(folder):
        folder = _base_folder(adapter, with_weights=False)
    return huggingface.read_config(folder)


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
    if adapter := peft.Adapter.find(folder):
        return _with_adapter(adapter, _base_folder(adapter, with_weights=with_weights))
    plain = _in_folder(folder, folder)
    if saved_step is None:
        return plain
    saved = SavedWeights(run, saved_step, plain.config, policy)
    return dataclasses.replace(
        plain,
        tensors=saved.merged,
        read_shards=saved.merged_shards,
        adapted=saved.continued(),
        read_adapted=saved.adapted_shards,
        saved=saved,
    )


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


def _in_folder(folder: Path, text_folder: Path) -> Policy:
    config = huggingface.read_config(folder)
    chat = Chat.load(text_folder, folder)
    _check_vocabulary(config, chat, text_folder)
    return Policy(
        config=config,
        chat=chat,
        folder=text_folder,
        tensors=functools.partial(tensors.read, folder, config),
        read_shards=functools.partial(tensors.read_onto, folder=folder, config=config),
        other_parts=functools.partial(tensors.other_parts, folder, config),
    )


def _with_adapter(adapter: peft.Adapter, base_folder: Path) -> Policy:
    has_tokenizer = any((adapter.folder / f"tokenizer.{end}").exists() for end in ("json", "model"))
    base = _in_folder(base_folder, adapter.folder if has_tokenizer else base_folder)
    config = base.config
    adapted = dataclasses.replace(
        config, lora_rank=adapter.rank, lora_alpha=adapter.alpha, lora_base=adapter.base
    )

    def read_adapted(replicas: Replicas) -> Params:
        shared = replicas.share(adapter.as_params(adapted))
        return lora.attach(base.read_shards(replicas), shared)

    return dataclasses.replace(
        base,
        tensors=lambda: tensors.read(base_folder, config, adapter.changes()),
        read_shards=lambda devices: tensors.read_onto(
            devices, base_folder, config, adapter.changes()
        ),
        adapted=adapted,
        read_adapted=read_adapted,
    )


def _base_folder(adapter: peft.Adapter, *, with_weights: bool) -> Path:
    where = f"base_model_name_or_path in {adapter.folder / peft.CONFIG}"
    if RunFolder(adapter.base).command():
        raise UsageError(
            f"{where} is a run, {adapter.base}. Export that, and name the export there."
        )
    try:
        return huggingface.find_folder(adapter.base, with_weights=with_weights)
    except UsageError as error:
        raise UsageError(f"The adapter's base was not found. See {where}. {error}") from error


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
