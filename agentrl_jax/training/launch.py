"""What `train` and `supervise` share: from their arguments to a model, a task and a learner."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import optax

from agentrl_jax.base.arguments import is_path, path_text, paths_text
from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import Values, build, names_of, refuse_unknown, report_unread
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs import options as env_options
from agentrl_jax.envs.environment import Environment
from agentrl_jax.envs.factory import settings_of
from agentrl_jax.envs.recorded import is_lost, recordable, refuse_lost
from agentrl_jax.envs.tasks import Tasks
from agentrl_jax.evaluation.evaluator import Evaluator
from agentrl_jax.learner.learner import Learner, LearnerOptions
from agentrl_jax.learner.objective import Objective
from agentrl_jax.learner.optimizers import OptimizerOptions
from agentrl_jax.learner.several import LearnerOfSeveral
from agentrl_jax.methods.options import LossOptions
from agentrl_jax.models.decoder import Params
from agentrl_jax.models.model import Model
from agentrl_jax.parallel.replicas import MeshReplicas
from agentrl_jax.rollout.options import EngineOptions
from agentrl_jax.rollout.sampling import Sampling
from agentrl_jax.runs.folder import Fingerprints
from agentrl_jax.runs.settings import IN_PYTHON
from agentrl_jax.training import fingerprints, loop, setup
from agentrl_jax.training.models import LoraOptions, ModelOptions, dtype_name, load_model
from agentrl_jax.training.options import RunOptions
from agentrl_jax.training.settings import Command, recorded_settings, resolve, with_absolute_paths
from agentrl_jax.training.tracking import TrackingOptions
from agentrl_jax.training.writer import RunWriter

# An environment that is passed as an object has all its other settings already.
_OF_THE_ENV = names_of(*env_options.GROUPS) - {"env", "chat_template_args", "rebuild_context"}


class Launch:
    """One call of `train` or `supervise`. Making it checks the settings, and does nothing slow.

    Args:
      command: the kind of run.
      model, env, tasks: objects or their names. None leaves them to the settings or the record.
      options: all other settings that are given.

    Attributes:
      values: every setting.
      given: those that the caller chose.
      folder: the run's.
    """

    def __init__(self, command: Command, model: Any, env: Any, tasks: Any, options: Values):
        refuse_unknown(options, command.defaults, command.name)
        self._command = command
        self._model = model if isinstance(model, Model) else None
        self._env = env if isinstance(env, Environment) else None
        self._tasks = None
        self._eval_tasks: Sequence[Task] = ()
        self.given = with_absolute_paths(options)
        if "dtype" in options:
            self.given["dtype"] = dtype_name(options["dtype"])
        self._add_model(model)
        self._add_env(env)
        self._add_tasks(tasks)
        self.values, self.folder = resolve(command, self.given, has_tasks=tasks is not None)
        for name in command.defaults.keys() - names_of(*setup.GROUPS) - self.given.keys():
            refuse_lost(self.values[name], name)
        self.options = build(RunOptions, self.values)
        self._optimizer = self._optimizer_options()
        for group in (LoraOptions, LearnerOptions, EngineOptions, TrackingOptions):
            build(group, self.values)
        MeshReplicas.parse(build(ModelOptions, self.values).mesh)

    @functools.cached_property
    def setup(self) -> setup.Setup:
        tasks = self._tasks
        if isinstance(tasks, Tasks):
            tasks = dataclasses.replace(tasks, seed=self.options.seed)
        return setup.Setup(self.values, env=self._env, tasks=tasks)

    @functools.cached_property
    def model(self) -> Model:
        """A run with a checkpoint no longer needs the model that it began with."""
        if self._model:
            return self._model
        name = self.folder.path if self.folder.saved_steps() else self.values["model"]
        settings = names_of(ModelOptions, LoraOptions) - {"model"}
        return load_model(name, **{key: self.values[key] for key in settings})

    def learner(self, objective: Objective, other_policies: Sequence[str] = ()) -> Learner:
        if self._optimizer:
            has_critic = "values" in objective.columns
            critic_rate = build(LossOptions, self.values).critic_learning_rate
            optimizer = self._optimizer.build(critic_rate if has_critic else None)
        else:
            optimizer = self.values["optimizer"]
        options = dataclasses.asdict(build(LearnerOptions, self.values))
        objective = dataclasses.replace(objective, left_to_train=())
        if other_policies:
            options["others"] = other_policies
            return LearnerOfSeveral(self.model, objective, optimizer, **options)
        return Learner(self.model, objective, optimizer, **options)

    def optimizer_args(self, step: int) -> dict[str, float]:
        """What the optimiser is told at a step, and the step records. A user's needs nothing."""
        return self._optimizer.at_step(step) if self._optimizer else {}

    def evaluator(
        self,
        *,
        has_env: bool = True,
        other_bytes: int = 0,
        frozen: Mapping[str, Params] | None = None,
    ) -> loop.Evaluator | None:
        """Its KV pool leaves `other_bytes` of each device to other models. `frozen` is by role."""
        if not self.options.eval_every:
            if self.values["eval_data"]:
                raise UsageError(
                    "`eval_data` is read only with `eval_every=N`. Set it, or remove the data."
                )
            return None
        if not has_env:
            raise UsageError("`eval_every` needs an `env`.")
        env, tasks = self.setup.evaluation()
        program, engine = self.setup.program(env, self.model), build(EngineOptions, self.values)
        self._eval_tasks = tasks
        greedy = Sampling(temperature=0)
        evaluator = Evaluator(
            self.model, program, tasks, greedy, engine, frozen=frozen, reserved_bytes=other_bytes
        )
        return lambda state: evaluator(state.policies)

    def writer(self, *, has_env: bool = True, omitted: Collection[str] = ()) -> RunWriter:
        """The run folder, ready to be entered. Call it after `evaluator`.

        The `omitted` settings are not recorded.
        """
        settings = {name: recordable(value) for name, value in self.values.items()}
        settings |= {"dtype": self.model.dtype, "profile": None} | dict.fromkeys(omitted)
        if not self._optimizer:
            settings |= dict.fromkeys(names_of(OptimizerOptions)) | {"optimizer": IN_PYTHON}
        settings |= self.setup.settings if has_env else {}
        data = found = self._fingerprints(settings, has_env)
        if self.folder.saved_steps():
            recorded = recorded_settings(self._command, self.folder)
            data = fingerprints.continued(self.folder, recorded, settings, found)
        return RunWriter(
            self.folder,
            self._command.name,
            self.model,
            settings,
            keep_checkpoints=self.options.keep_checkpoints,
            tracking=build(TrackingOptions, self.values),
            agent=self.setup.agent if has_env else None,
            data_report=self.setup.report if has_env else {},
            fingerprints=data,
            eval_set=data.eval_sets.index(found.eval_sets[0]) if found.eval_sets else 0,
        )

    def _fingerprints(self, settings: Values, has_env: bool) -> Fingerprints:
        digests = {name: fingerprints.of_files(settings[name]) for name in fingerprints.TRAINED_ON}
        if has_env and (listed := self.setup.unnamed_tasks()):
            digests["train_data"] = fingerprints.of_tasks(listed)
        trained_on = {name: digest for name, digest in digests.items() if digest}
        if self._eval_tasks:
            evaluated_on: str | None = fingerprints.of_tasks(self._eval_tasks)
        else:  # Conversations, or nothing.
            evaluated_on = fingerprints.of_files(settings["eval_data"])
        return Fingerprints(trained_on=trained_on, eval_sets=[evaluated_on] if evaluated_on else [])

    def _add_model(self, model: Any) -> None:
        if isinstance(model, Model):
            self._add_settings_of("model", dict(model.settings), "load_model")
        elif model not in (None, ""):
            self.given |= with_absolute_paths({"model": path_text(model, "model")})

    def _add_env(self, env: Any) -> None:
        if isinstance(env, Environment):
            made_with = settings_of(env) or {"env": IN_PYTHON}
            settings = {
                name: made_with.get(name, self._command.defaults[name]) for name in _OF_THE_ENV
            }
            self._add_settings_of("env", settings | {"env": made_with["env"]}, "make_env")
            if made_with.get("rebuild_context"):
                self.given["rebuild_context"] = True
        elif env is not None:
            self.given |= with_absolute_paths({"env": env})

    def _add_tasks(self, tasks: Any) -> None:
        if tasks is None:
            return
        if self.given.get("train_data"):
            raise UsageError("Pass `tasks` or `train_data`, not both.")
        if is_path(tasks) or (isinstance(tasks, list) and tasks and all(map(is_path, tasks))):
            self.given |= with_absolute_paths({"train_data": paths_text(tasks, "tasks")})
            return
        self._tasks = tasks
        if isinstance(tasks, Tasks):
            columns = dataclasses.asdict(tasks.columns)
            self._add_settings_of("tasks", columns | {"limit": tasks.limit}, "load_tasks")
            if tasks.seed:  # A run has one seed.
                self._add_settings_of("tasks", {"seed": tasks.seed}, "load_tasks")
            if tasks.files:
                self.given |= with_absolute_paths({"train_data": tasks.files})

    def _add_settings_of(self, argument: str, settings: Values, maker: str) -> None:
        """Takes over the settings of an object. A keyword that contradicts one is an error."""
        for name, value in settings.items():
            if name in self.given and recordable(self.given[name]) != value:
                raise UsageError(
                    f"`{name}={self.given[name]}` is not what `{argument}` was made with. "
                    f"Pass it to {maker}."
                )
        self.given |= settings

    def _optimizer_options(self) -> OptimizerOptions | None:
        """None if the caller has passed an optimiser, which is then used as it is."""
        values, defaults = self.values, self._command.defaults
        options, unread = (
            None,
            names_of(OptimizerOptions) - {"optimizer"} | {"critic_learning_rate"},
        )
        if not isinstance(values["optimizer"], optax.GradientTransformation):
            options = build(OptimizerOptions, values).over(self.options.steps)
            if options.decay_steps != values["decay_steps"] and values.get("token_budget"):
                raise UsageError("With a `token_budget`, `lr_schedule` needs `decay_steps`.")
            values["decay_steps"] = options.decay_steps  # It is recorded, since `steps` may grow.
            options.build()
            unread = options.unread()
        for name in sorted(unread & self.given.keys()):
            if values[name] != defaults[name] and not is_lost(values[name]):
                report_unread(f"This optimiser and schedule do not read `{name}={values[name]}`.")
        return options
