"""From a model's name to a `Model` on its devices."""

import dataclasses
import functools
import logging
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from etils import epath

from agentrl_jax.base.arguments import path_text
from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import Options, option
from agentrl_jax.base.paths import expanded
from agentrl_jax.models import huggingface, tensors
from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.model import Model
from agentrl_jax.parallel import hardware
from agentrl_jax.parallel.replicas import MeshReplicas
from agentrl_jax.runs.folder import RunFolder
from agentrl_jax.runs.scores import best_steps, scores_by_step
from agentrl_jax.runs.storage import write_whole
from agentrl_jax.text.chat import TEXT_FILES
from agentrl_jax.training.policy import Policy, open_policy, saved_policies

_log = logging.getLogger(__name__)
_IMAGE_FILES = (
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
)
MODEL_HELP = "A hub name, a Hugging Face or PEFT folder, or a run folder (its latest checkpoint)."


@dataclasses.dataclass(frozen=True)
class ModelOptions(Options):
    model: str | None = option(
        None,
        "A name on the Hugging Face hub, a folder in its format, a PEFT adapter, or a run "
        "folder, which stands for its latest checkpoint.",
    )
    dtype: str | None = option(
        None,
        "The type of matrix products. If unset, it is the hardware's fastest.",
        choices=hardware.DTYPES,
    )
    mesh: str | None = option(
        None,
        "How the devices are arranged, such as data=2,fsdp=-1,tensor=4. The size -1 takes the "
        "remaining devices. With experts, there is also the axis expert. If unset, it is data=-1.",
    )

    @property
    def compute_dtype(self) -> str:
        return self.dtype or hardware.fastest_dtype()


@dataclasses.dataclass(frozen=True)
class CheckpointOptions(Options):
    step: int | None = option(None, "Read this saved step of a run, and not its latest.", low=1)
    best: str | None = option(
        None, "Read the saved step of a run that has the best score of this name, such as em."
    )

    def choose(self, model: str) -> int | None:
        """The step to read, if `model` is a run."""
        if self.step and self.best:
            raise UsageError("Pass `step` or `best`, not both.")
        run = RunFolder(model)
        if not run.command():
            if self.step or self.best:
                raise UsageError(f"`step` and `best` need a run, and `model={model}` is none.")
            return None
        if self.best:
            return _best_step(run, self.best)
        saved = run.saved_steps()
        if self.step and self.step not in saved:
            raise UsageError(f"`step={self.step}` is not among the saved steps, {saved}.")
        return self.step or max(saved, default=None)


@dataclasses.dataclass(frozen=True)
class LoraOptions(Options):
    lora_rank: int = option(
        0,
        "Train LoRA adapters of this rank. With 0, all the weights are trained.",
        low=0,
        high=1024,
    )
    lora_alpha: float | None = option(
        None,
        "The adapters are scaled by this over their rank. If unset, it is twice the rank.",
        low=1e-6,
    )
    continue_adapter: bool = option(
        False,
        "Go on training the adapter that `model` has, as a LoRA run or a PEFT folder, with its own "
        "rank. The result is then one adapter on the same base. Otherwise it is merged in.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lora_alpha and not self.lora_rank:
            raise UsageError("`lora_alpha` needs a `lora_rank`.")

    def adapt(self, config: ModelConfig, adapted: ModelConfig | None = None) -> ModelConfig:
        """The configuration to train. `adapted` is as in `Policy`."""
        if not self.continue_adapter:
            alpha = self.lora_alpha or 2 * self.lora_rank
            return dataclasses.replace(config, lora_rank=self.lora_rank, lora_alpha=alpha)
        if adapted is None:
            raise UsageError("`continue_adapter` needs a `model` that is a LoRA run or an adapter.")
        for name in ("lora_rank", "lora_alpha"):
            given, found = getattr(self, name), getattr(adapted, name)
            if given and given != found:
                raise UsageError(f"`{name}={given}`: the adapter to continue has {found}.")
        return adapted


def load_model(
    name: str | os.PathLike,
    *,
    mesh: str | Mapping[str, int] | None = None,
    dtype: Any = None,
    lora_rank: int = 0,
    lora_alpha: float | None = None,
    continue_adapter: bool = False,
    step: int | None = None,
    best: str | None = None,
) -> Model:
    """Finds a model, and chooses the devices that will run it. Its weights are read when needed.

        model = load_model("Qwen/Qwen3-4B", mesh="fsdp=-1,tensor=4")
        trained = load_model("out/mine", step=200)

    Args:
      name: a name on the Hugging Face hub, a folder in its format, a PEFT adapter, or a run
        folder. A run stands for its latest checkpoint. Any adapter is merged in.
      mesh: the sizes of the axes data, fsdp, expert and tensor, as text or as a dictionary. One
        size may be -1, which takes the remaining devices. Unset: "data=-1".
      dtype: of matrix products, "float32" or "bfloat16". Unset: the hardware's fastest.
      lora_rank: train new adapters of this rank. 0: train all the weights.
      lora_alpha: divided by the rank, it scales the adapters. Unset: twice the rank.
      continue_adapter: train the adapter that `name` has, and do not merge it.
      step: of a run, this saved step.
      best: of a run, the saved step with the best evaluation score of this name, such as "em".
    """
    name = path_text(name, "name")
    if isinstance(mesh, Mapping):
        mesh = ",".join(f"{axis}={size}" for axis, size in mesh.items())
    options = ModelOptions(model=name, dtype=dtype_name(dtype), mesh=mesh)
    lora = LoraOptions(
        lora_rank=lora_rank, lora_alpha=lora_alpha, continue_adapter=continue_adapter
    )
    replicas = MeshReplicas.parse(options.mesh)
    step = CheckpointOptions(step=step, best=best).choose(name)
    policy = open_policy(name, step)
    folder = expanded(name)
    settings = {
        "model": str(folder.resolve()) if folder.exists() else name,
        "mesh": options.mesh,
        "dtype": options.compute_dtype,
        "lora_rank": lora.lora_rank,
        "lora_alpha": lora.lora_alpha,
        "continue_adapter": lora.continue_adapter,
    }
    return Model(
        config=lora.adapt(policy.config, policy.adapted),
        chat=policy.chat,
        dtype=options.compute_dtype,
        replicas=replicas,
        read_params=(lora.continue_adapter and policy.read_adapted) or policy.read_shards,
        other_parts=policy.other_parts,
        folder=policy.folder,
        settings=settings,
        other_policy=functools.partial(_reader_of, name, step, lora.continue_adapter),
    )


def _reader_of(name: str, step: int | None, keeps_adapter: bool, policy: str) -> Any:
    if policy not in saved_policies(name, step):
        return None
    opened = open_policy(name, step, policy=policy)
    return opened.read_adapted if keeps_adapter else opened.read_shards


def describe(model: Model | Policy, folder: epath.PathLike, dtype: str = "float32") -> None:
    """Writes all of a Hugging Face folder but the weights."""
    if model.folder is None:
        raise UsageError("The model has no folder with a tokenizer's files. Use load_model.")
    folder = epath.Path(folder)
    for name, text in huggingface.config_files(model.config, model.chat.token_ids, dtype).items():
        write_whole(folder / name, text)
    for name in (*TEXT_FILES, *(_IMAGE_FILES if model.config.whole else ())):
        if (model.folder / name).exists():
            write_whole(folder / name, (model.folder / name).read_bytes())
        elif (folder / name).exists():
            (folder / name).unlink()


def keep_other_parts(model: Model, folder: epath.Path) -> None:
    """Copies what an export needs and training does not, so that a run can do without its model."""
    import safetensors.numpy

    if parts := dict(model.other_parts()):
        write_whole(folder / tensors.OTHER_PARTS, safetensors.numpy.save(parts))


def dtype_name(dtype: Any) -> Any:
    """The name of such as `jnp.bfloat16`. Anything else is left for the settings' check."""
    return np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else dtype


def _best_step(run: RunFolder, score_name: str) -> int:
    """Among the saved steps that were evaluated on the same tasks as the latest of them."""
    scores = scores_by_step(run.read_metrics(), score_name)
    saved = {step: scores[step] for step in run.saved_steps() if step in scores}
    if not saved:
        raise UsageError(
            f"No saved step of {run.path} has the score {score_name!r}. See `eval_every`."
        )
    eval_set = saved[max(saved)].eval_set
    best_saved, best_ever = best_steps(saved)[eval_set], best_steps(scores)[eval_set]
    message = "Step %d has the best %s of the saved steps: %.4f."
    _log.info(message, best_saved, score_name, scores[best_saved].score)
    if scores[best_ever].merit > scores[best_saved].merit:
        message = "Step %d had %.4f, but was not kept. See `keep_best`."
        _log.warning(message, best_ever, scores[best_ever].score)
    if others := [step for step in saved if saved[step].eval_set != eval_set]:
        _log.warning("The steps %s were evaluated on other tasks, and are not compared.", others)
    return best_saved
