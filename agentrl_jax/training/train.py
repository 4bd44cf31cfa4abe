"""Reinforcement learning, from the settings to the last checkpoint."""

import contextlib
import dataclasses
import os
from typing import Any

from agentrl_jax.agents.limits import Limits
from agentrl_jax.agents.playing import EnvProgram
from agentrl_jax.agents.program import try_start
from agentrl_jax.base.arguments import wrong_type
from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import (
    Values,
    build,
    keeping_warnings,
    names_of,
    report_unread,
    setting_warnings,
    warn_of_setting,
)
from agentrl_jax.base.progress import shown_by_default
from agentrl_jax.envs.environment import refuse_side_effects
from agentrl_jax.envs.mix import Mix
from agentrl_jax.learner.correction import Corrected
from agentrl_jax.learner.objective import CriticError
from agentrl_jax.learner.scoring import Scorer
from agentrl_jax.methods.credit import CreditRule
from agentrl_jax.methods.method import Method
from agentrl_jax.methods.options import MethodOptions
from agentrl_jax.methods.presets import method_of
from agentrl_jax.methods.stages.curriculum import Curriculum, CurriculumOptions, MixMetrics
from agentrl_jax.methods.stages.policies import EachPolicy
from agentrl_jax.methods.stages.stage import Frozen, Situation, as_saved, lacking
from agentrl_jax.models.model import Model
from agentrl_jax.rollout.capacity import weight_bytes
from agentrl_jax.rollout.carrying import training_sampler
from agentrl_jax.rollout.options import EngineOptions
from agentrl_jax.rollout.sampling import Sampling
from agentrl_jax.runs.settings import IN_PYTHON
from agentrl_jax.runs.store import Store
from agentrl_jax.training import roles
from agentrl_jax.training.launch import Launch
from agentrl_jax.training.loop import Loop
from agentrl_jax.training.models import load_model
from agentrl_jax.training.options import TrainOptions
from agentrl_jax.training.policy import saved_policies
from agentrl_jax.training.reinforce import Reinforce
from agentrl_jax.training.settings import TRAIN

# A `Method` that was put together by hand has these in its parts.
_OF_THE_METHOD = names_of(MethodOptions) - {"critic_learning_rate"}


def train(
    model: Any,
    env: Any,
    tasks: Any,
    method: Any,
    *,
    run_dir: str | os.PathLike,
    steps: int | None,
    optimizer: Any = None,
    **options: Any,
) -> dict[str, Any]:
    """Trains a model by reinforcement learning, as `agentrl train` does, and to the same weights.

    Each step grows trees, applies the method's stages, gives credit and updates the weights. The
    run folder gets checkpoints, metrics and a report. If it holds a run, that run resumes, and any
    argument that is None is taken from its record.

        train("Qwen/Qwen3-4B", "search", "train.jsonl", "at2po", run_dir="out/mine", steps=400,
              corpus="wiki.jsonl", learning_rate=1e-6, eval_every=50, eval_data="dev.jsonl")

    Args:
      model: from `load_model`, or a name that it takes.
      env: an `Environment`, or a name that `make_env` takes. None, if `model` is a run: the new run
        then takes that one's environment, and its tasks unless others are given.
      tasks: from `load_tasks`, or anything that it takes. None, if the environment generates them.
        A run has one seed: the keyword `seed`, or else that of the tasks.
      method: from `preset`, or a name that it takes.
      run_dir: a local folder or a gs:// path.
      steps: in total, so raising it continues a finished run.
      optimizer: an optax optimiser, which is used as it is. Or a name such as "lion", or a function
        from the learning rate to an optimiser; those get the settings' clipping and schedule.
        None is AdamW.
      **options: any flag of `agentrl train`, but for those that choose devices and hosts. A
        setting that nothing would read is an error.

    Returns:
      The metrics of the last step, with its "step" and the "run_dir".
    """
    named = {"run_dir": run_dir, "steps": steps, "optimizer": optimizer}
    given = _method_settings(method, options) | options
    given |= {name: value for name, value in named.items() if value is not None}
    with shown_by_default(), keeping_warnings(setting_warnings()), contextlib.ExitStack() as stack:
        launch = Launch(TRAIN, model, env, tasks, given)
        is_by_hand = launch.values["method"] == IN_PYTHON
        if not is_by_hand:
            method = method_of(launch.values, launch.given)
        trainer, other_bytes = _assemble(launch, method, stack)
        evaluator = launch.evaluator(other_bytes=other_bytes, frozen=trainer.sampler.frozen)
        writer = launch.writer(omitted=_OF_THE_METHOD if is_by_hand else ())
        budget = trainer.options.token_budget
        return Loop(trainer, writer, launch.options, evaluator, budget).run("train")


def _method_settings(method: Any, options: Values) -> Values:
    """What the argument `method` says of the run's settings."""
    if method is None:
        return {}
    if isinstance(method, str):
        return {"method": method}
    if not isinstance(method, Method):
        raise wrong_type("method", "what preset returns, or the name of a preset", method)
    if method.settings:
        return dict(method.settings)
    for name in sorted(_OF_THE_METHOD & options.keys()):
        report_unread(f"`method` has a replaced part, so `{name}` is not read. Pass it to preset.")
    settings = {"method": IN_PYTHON, **method.run_settings, **method.growth.defaults}
    for term in method.objective.terms:
        if isinstance(term, CriticError) and term.learning_rate is not None:
            settings["critic_learning_rate"] = term.learning_rate
    return settings


def _assemble(launch: Launch, method: Method, stack: contextlib.ExitStack) -> tuple[Reinforce, int]:
    """Returns the trainer, and the bytes of each device that its stages' models take.

    It checks what is quick to check before it reads a model. `stack` closes the sampler.
    """
    values = launch.values
    options, sampling = build(TrainOptions, values), build(Sampling, values)
    env, tasks = launch.setup.training(launch.options.seed)
    situation = Situation(
        env=env,
        task=tasks.at(0),
        limits=build(Limits, values),
        prompts_per_step=options.prompts_per_step,
        evaluates=launch.options.eval_every > 0,
    )
    _check_needs(method, situation)
    is_corrected = any(isinstance(term, Corrected) for term in method.objective.terms)
    if options.max_staleness and not is_corrected and values["correction"] != "none":
        warn_of_setting("`max_staleness` has no `correction` in this method. Pass one to preset.")

    model = launch.model
    program = launch.setup.program(env, model)
    method = _with_the_runs_stages(method, program, build(CurriculumOptions, values))
    if not launch.folder.saved_steps() and len(saved_policies(values["model"])) > 1:
        warn_of_setting("`model` has several policies. All of this run start from its main one.")
    engine = dataclasses.asdict(build(EngineOptions, values))
    carrying: Values = {"tasks": tasks.at, "max_staleness": options.max_staleness}
    drawing: Values = {"sampling": sampling, "frozen": roles.frozen_roles(program, model)}
    sampler = stack.enter_context(
        training_sampler(model, program, method.growth, **drawing, **carrying, **engine)
    )
    try_start(program, situation.task, values["tool_timeout"])  # Before the run is begun.
    others = {
        name: _frozen_model(name, source, model)
        for stage in method.stages
        for name, source in stage.frozen_models().items()
    }
    other_bytes = sum(weight_bytes(x.config, x.dtype, x.replicas).whole for x in others.values())
    sampler.reserve(options.prompts_per_step, other_bytes)
    frozen = {
        name: Frozen(Scorer(other, values["micro_batch_tokens"]), other.weights())
        for name, other in others.items()
    }
    trainer = Reinforce(
        method=method,
        sampler=sampler,
        learner=launch.learner(method.objective, program.other_policies),
        tasks=tasks.at,
        options=options,
        optimizer_args=launch.optimizer_args,
        seed=launch.options.seed,
        frozen=frozen,
        store=Store(launch.folder),
    )
    return trainer, other_bytes


def _with_the_runs_stages(
    method: Method, program: EnvProgram, curriculum: CurriculumOptions
) -> Method:
    """Adds the stages that follow from the environment and the curriculum."""
    stages = list(method.stages)
    if curriculum.is_on:
        stages.append(Curriculum(curriculum))
    if isinstance(program.env, Mix):
        stages.append(MixMetrics(program.env))
    if program.policies:
        stages.append(EachPolicy(program.policies))
    return dataclasses.replace(method, stages=tuple(stages))


def _check_needs(method: Method, situation: Situation) -> None:
    env = situation.env
    if method.growth.rounds:
        refuse_side_effects(env)
    if method.growth.retries and (env.world or not env.feedback):
        raise lacking("`feedback`, and no world")
    if method.growth.retries and env.context:
        raise lacking("a context that grows, and this one is rebuilt each turn")
    needs_scores = isinstance(method.credit, CreditRule) and method.credit.needs_scores
    if needs_scores and not (env.annotate or env.world):
        raise lacking("an environment that scores turns")
    names = set()
    for stage in method.stages:
        if stage.name in names:
            raise UsageError(f"Two `stages` are called {stage.name!r}. Give one another `name`.")
        names.add(stage.name)
        as_saved(stage, stage.init())
        stage.check(situation)


def _frozen_model(name: str, source: Any, policy: Model) -> Model:
    """A stage's model, on the policy's devices."""
    model = source if isinstance(source, Model) else load_model(source)
    if model.chat.tokenizer.token_texts() != policy.chat.tokenizer.token_texts():
        raise UsageError(f"`{name}={source}` has another tokenizer than `model`.")
    return dataclasses.replace(model, dtype=policy.dtype, replicas=policy.replicas)
