"""Multi-turn, tool-using reinforcement learning for LLM agents in JAX.

The public interface is the `agentrl` command, and the `__all__` of this package and of its
`estimators`, `envs`, `testing` and `client`. Everything else is private and may change. A name is
imported when it is first used, so importing the package is quick and starts no device.

Axis letters, used in every shape comment:

    B  trees in a batch          N  node slots of a tree      T  tokens of a tree
    R  rows (one per leaf)       W  width of a row            L  tokens of a packed sequence
    S  slots of a sampler call   C  tokens per slot           M  entries of a page table
    D  hidden size               V  vocabulary                E  size of an attention head
    K  key-value heads           G  query heads per key-value head
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from agentrl_jax.base.errors import ToolError
    from agentrl_jax.envs.environment import Environment
    from agentrl_jax.envs.factory import make_env
    from agentrl_jax.envs.tasks import Tasks, load_tasks
    from agentrl_jax.evaluation.evaluator import evaluate
    from agentrl_jax.learner.learner import Learner
    from agentrl_jax.learner.minibatch import MiniBatch
    from agentrl_jax.learner.state import TrainState
    from agentrl_jax.methods.credit import give_credit
    from agentrl_jax.methods.experts import Expert
    from agentrl_jax.methods.method import Method
    from agentrl_jax.methods.predictors import Predictor
    from agentrl_jax.methods.presets import preset
    from agentrl_jax.methods.stages.stage import Stage
    from agentrl_jax.methods.stores import TextStore
    from agentrl_jax.models.model import Model
    from agentrl_jax.rollout.batch import Batch
    from agentrl_jax.rollout.sampler import Sampler
    from agentrl_jax.rollout.starts import Start
    from agentrl_jax.training.collect import collect
    from agentrl_jax.training.export import export
    from agentrl_jax.training.merge import merge
    from agentrl_jax.training.models import load_model
    from agentrl_jax.training.rounds import train_in_rounds
    from agentrl_jax.training.run import Run
    from agentrl_jax.training.supervise import supervise
    from agentrl_jax.training.train import train

__version__ = "0.2.0"
__all__ = [
    "Batch",
    "Environment",
    "Expert",
    "Learner",
    "Method",
    "MiniBatch",
    "Model",
    "Predictor",
    "Run",
    "Sampler",
    "Stage",
    "Start",
    "Tasks",
    "TextStore",
    "ToolError",
    "TrainState",
    "collect",
    "evaluate",
    "export",
    "give_credit",
    "load_model",
    "load_tasks",
    "make_env",
    "merge",
    "preset",
    "supervise",
    "train",
    "train_in_rounds",
]

_MODULE_OF = {
    "Batch": "rollout.batch",
    "Environment": "envs.environment",
    "Expert": "methods.experts",
    "Learner": "learner.learner",
    "Method": "methods.method",
    "MiniBatch": "learner.minibatch",
    "Model": "models.model",
    "Predictor": "methods.predictors",
    "Run": "training.run",
    "Sampler": "rollout.sampler",
    "Stage": "methods.stages.stage",
    "Start": "rollout.starts",
    "Tasks": "envs.tasks",
    "TextStore": "methods.stores",
    "ToolError": "base.errors",
    "TrainState": "learner.state",
    "collect": "training.collect",
    "evaluate": "evaluation.evaluator",
    "export": "training.export",
    "give_credit": "methods.credit",
    "load_model": "training.models",
    "load_tasks": "envs.tasks",
    "make_env": "envs.factory",
    "merge": "training.merge",
    "preset": "methods.presets",
    "supervise": "training.supervise",
    "train": "training.train",
    "train_in_rounds": "training.rounds",
}
_PUBLIC_MODULES = ("client", "envs", "estimators", "testing")


def __getattr__(name: str) -> Any:
    if name in _MODULE_OF:
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    if name in _PUBLIC_MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_PUBLIC_MODULES, "__version__"]
