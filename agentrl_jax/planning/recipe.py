"""All of a run's settings that decide its memory and its compiled programs."""

import dataclasses
from pathlib import Path

from agentrl_jax.agents.limits import Limits, SizesOnly
from agentrl_jax.base.options import Values, build, require
from agentrl_jax.learner.learner import LearnerOptions
from agentrl_jax.learner.optimizers import OptimizerOptions
from agentrl_jax.methods.method import Method
from agentrl_jax.methods.presets import method_of
from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.shapes import SHAPES
from agentrl_jax.rollout.carrying import seats_for
from agentrl_jax.rollout.options import EngineOptions
from agentrl_jax.rollout.sampling import Sampling
from agentrl_jax.training.models import LoraOptions, ModelOptions
from agentrl_jax.training.options import TrainOptions
from agentrl_jax.training.policy import open_config, open_policy
from agentrl_jax.training.settings import TRAIN, with_preset


@dataclasses.dataclass(frozen=True)
class Recipe:
    config: ModelConfig
    dtype: str
    mesh: str | None
    program: SizesOnly
    method: Method
    training: TrainOptions
    sampling: Sampling
    engine: EngineOptions
    learner: LearnerOptions
    optimizer: OptimizerOptions

    @property
    def growing_trees(self) -> int:
        """In each step."""
        trees = self.training.prompts_per_step
        return seats_for(trees) if self.training.max_staleness else trees

    @classmethod
    def of(cls, given: Values) -> "Recipe":
        """From the settings of `train`. It reads neither data nor weights."""
        values = TRAIN.defaults | with_preset(given)
        name, model = require(values, "model"), build(ModelOptions, values)
        config = SHAPES[name] if name in SHAPES and not Path(name).exists() else open_config(name)
        lora = build(LoraOptions, values)
        adapted = open_policy(name, with_weights=False).adapted if lora.continue_adapter else None
        return cls(
            config=lora.adapt(config, adapted),
            dtype=model.dtype or "bfloat16",
            mesh=model.mesh,
            program=SizesOnly(build(Limits, values), config.context),
            method=method_of(values, given),
            training=build(TrainOptions, values),
            sampling=build(Sampling, values),
            engine=build(EngineOptions, values),
            learner=build(LearnerOptions, values),
            optimizer=build(OptimizerOptions, values),
        )
