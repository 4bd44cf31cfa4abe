"""What a stage is, and what it is given."""

import dataclasses
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from agentrl_jax.agents.limits import Limits
from agentrl_jax.agents.rules import Rules
from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.progress import activity
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.environment import Environment, is_plain
from agentrl_jax.learner.metrics import Metrics
from agentrl_jax.learner.scoring import Scorer
from agentrl_jax.learner.state import TrainState
from agentrl_jax.methods.stages import probes
from agentrl_jax.models.decoder import Params
from agentrl_jax.parallel import hosts
from agentrl_jax.rollout.batch import Batch, Rollout
from agentrl_jax.runs.store import Store

Update = Callable[[TrainState, Batch], tuple[TrainState, Metrics]]


class Grow(Protocol):
    """Grows trees for `tasks`, or else for the run's next ones. Each call samples differently."""

    def __call__(self, tasks: Sequence[Task] | None = None, **limits: Any) -> Batch: ...


class Frozen(NamedTuple):
    """A model that is not trained, with its weights on the devices."""

    scorer: Scorer
    weights: Params


@dataclasses.dataclass(frozen=True)
class Context:
    """What a stage may use during one step.

    Attributes:
      step: its number, from 1.
      rng: the same on every host, and after resuming.
      train_state: before the step's updates.
      scorer: `scorer.score(weights, batch, name)` writes log-probabilities into a column.
      rules: the environment, in the model's tokens. Of an agent or a mix, it has only the `env`
        and the `limits`.
      frozen: the models that the stages asked for, by name.
      store: files in the run folder, for state that is too large for a checkpoint.
      grown: all the rollouts of this step so far, also those that a stage has dropped.
      draw: `draw()` returns the run's next `prompts_per_step` tasks, to choose from or to edit.
      grow: `grow(tasks, starts=...)` grows more trees under this step's weights, as `Sampler.grow`
        does. No stage wraps it, and its rollouts count in the step's metrics.
    """

    step: int
    rng: np.random.Generator
    train_state: TrainState
    scorer: Scorer
    rules: Rules
    frozen: Mapping[str, Frozen]
    store: Store | None
    grown: Sequence[Rollout] = ()
    draw: Any = None
    grow: Any = None

    def states(self, batch: Batch) -> list[np.ndarray]:
        """Per rollout, [N, D] the policy's last hidden state after each node that has children."""
        return probes.states_after_nodes(self.scorer, self.train_state.policy, batch.trees)

    def prompt_states(self, tasks: Sequence[Task]) -> np.ndarray:
        """[tasks, D] the same after each task's prompt, before anything is sampled."""
        if not is_plain(self.rules.env):
            raise lacking("one environment with its own prompt, to score prompts")
        prompts = hosts.exchange([self.rules.prompt(task) for task in tasks])[0]
        return probes.states_after_prompts(self.scorer, self.train_state.policy, prompts)


@dataclasses.dataclass(frozen=True)
class Situation:
    """What a run offers its stages. `task` is a sample, and `evaluates` says if it evaluates."""

    env: Environment
    task: Task
    limits: Limits
    prompts_per_step: int
    evaluates: bool

    @property
    def has_answers(self) -> bool:
        return bool(self.task.answers) and not self.env.world and is_plain(self.env)


class Stage:
    """A part of a training step that edits the batch before credit, such as a filter or a bonus.

    It follows optax's pattern: `init` makes its state, and `apply` returns the new batch and the
    new state. Subclass it, override what you need, and put it among a method's `stages`. Its state
    must be JSON, since each checkpoint holds it under the stage's `name`. Every host runs it, so it
    must be deterministic.
    """

    @property
    def name(self) -> str:
        """The class's name, in snake case. The stages of one method must differ in it."""
        return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(self).__name__).lower()

    def init(self) -> Any:
        """The state before the first step."""
        return None

    def apply(self, batch: Batch, state: Any, context: Context) -> tuple[Batch, Any]:
        """Returns the edited batch and the new state. It must not change the old ones.

        Args:
          batch: from growing, or from the stage before. Metrics that are added to it are logged.
          state: from `init`, or from the last step.
          context: has the `step`, an `rng`, the `train_state`, and a `scorer` whose
            `score(weights, batch, name)` writes log-probabilities into a column.
        """
        return batch, state

    def accepts(self, task: Task, state: Any, context: Context) -> bool:
        """Whether the run's next task is to be played. If not, the one after it is looked at."""
        return True

    def around_growing(self, grow: Grow, state: Any, context: Context) -> Grow:
        """Wraps `grow(tasks=None, max_turns=..., starts=...)`, which returns a new batch."""
        return grow

    def around_updates(self, update: Update, context: Context) -> Update:
        """Wraps `update(train_state, batch)`, which returns the new state and its metrics."""
        return update

    def observe(self, state: Any, scores: Mapping[str, Any]) -> Any:
        """Returns the state after an evaluation with these scores."""
        return state

    def check(self, situation: Situation) -> None:
        """Raises, before the run begins, if it lacks something that the stage needs."""

    def frozen_models(self) -> Mapping[str, Any]:
        """The models that it needs in `context.frozen`, by name, as `load_model` takes them."""
        return {}


def lacking(need: str) -> UsageError:
    return UsageError(f"This method needs {need}.")


def applied(stage: Stage, batch: Batch, state: Any, context: Context) -> tuple[Batch, Any]:
    """The checked result of `stage.apply`."""
    with activity(f"applying the stage {stage.name}"):
        result: Any = stage.apply(batch, state, context)
    match result:
        case (Batch() as new_batch, new_state) if isinstance(result, tuple):
            return new_batch, as_saved(stage, new_state)
    raise UsageError(
        f"The stage {stage.name} must return a batch and its state, not {result!r:.60}."
    )


def as_saved(stage: Stage, state: Any) -> Any:
    """The state as a checkpoint gives it back, with lists for tuples and text for keys."""
    try:
        return json.loads(json.dumps(state))
    except (TypeError, ValueError) as error:
        raise UsageError(f"The state of the stage {stage.name} must be JSON: {error}.") from None
