"""The flags that choose a model and the devices that run it."""

import dataclasses

from agentrl_jax import hardware
from agentrl_jax.options import Options, option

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
