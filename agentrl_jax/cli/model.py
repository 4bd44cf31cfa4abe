"""The flags that choose a model and the devices that run it."""

import dataclasses
import logging

from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import Options, option
from agentrl_jax.models.config import ModelConfig
from agentrl_jax.parallel import hardware
from agentrl_jax.runs.folder import RunFolder, scores_by_step

_log = logging.getLogger(__name__)
MODEL_HELP = "A hub name, a Hugging Face folder, or a run folder (its latest checkpoint)."


@dataclasses.dataclass(frozen=True)
class ModelOptions(Options):
    model: str | None = option(None, MODEL_HELP)
    dtype: str | None = option(
        None, "Of matrix products. Unset: the hardware's fastest.", choices=hardware.DTYPES
    )
    mesh: str | None = option(
        None, "Such as data=2,fsdp=-1,tensor=4; -1 is the rest. Unset: data=-1."
    )

    @property
    def compute_dtype(self) -> str:
        return self.dtype or hardware.fastest_dtype()


@dataclasses.dataclass(frozen=True)
class CheckpointOptions(Options):
    step: int | None = option(None, "Of a run: this saved step, and not the latest.", low=1)
    best: str | None = option(None, "Of a run: the saved step with the best such score, as em.")

    def choose(self, model: str) -> int | None:
        """The step to read, if `model` is a run."""
        if self.step and self.best:
            raise UsageError("Pass --step or --best, not both.")
        if not (run := RunFolder(model)).command():
            if self.step or self.best:
                raise UsageError(f"--step and --best need a run, and --model={model} is none.")
            return None
        saved = run.saved_steps()
        if self.step and self.step not in saved:
            raise UsageError(f"--step={self.step} is not among the saved steps, {saved}.")
        if not self.best:
            return self.step or max(saved, default=None)
        scores = scores_by_step(run.read_metrics(), self.best)
        if not (kept := {step: score for step, score in scores.items() if step in saved}):
            raise UsageError(
                f"No saved step of {run.path} has the score {self.best!r}. See --eval_every."
            )
        step, top = max(kept, key=kept.__getitem__), max(scores, key=scores.__getitem__)
        _log.info("Step %d has the best %s of the saved steps: %.4f.", step, self.best, kept[step])
        if scores[top] > kept[step]:
            _log.warning("Step %d had %.4f, but was not kept. See --keep_best.", top, scores[top])
        return step


@dataclasses.dataclass(frozen=True)
class LoraOptions(Options):
    lora_rank: int = option(0, "Train adapters of this rank. 0: all the weights.", low=0, high=1024)
    lora_alpha: float | None = option(
        None, "Over the rank, their scale. Unset: twice it.", low=1e-6
    )

    def adapt(self, config: ModelConfig) -> ModelConfig:
        if self.lora_alpha and not self.lora_rank:
            raise UsageError("--lora_alpha needs a --lora_rank.")
        alpha = self.lora_alpha or 2 * self.lora_rank
        return dataclasses.replace(config, lora_rank=self.lora_rank, lora_alpha=alpha)
