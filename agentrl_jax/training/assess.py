"""Evaluating a named model, on the task that it was trained for unless another is named."""

from typing import Any

from agentrl_jax.base.arguments import path_text
from agentrl_jax.base.options import (
    Values,
    build,
    defaults_of,
    names_of,
    refuse_unknown,
    report_unread,
    require,
)
from agentrl_jax.base.progress import progress
from agentrl_jax.evaluation.evaluator import (
    EvalOptions,
    check_samples,
    evaluate,
    evaluate_served,
)
from agentrl_jax.evaluation.predictions_file import check_predictions, write_predictions
from agentrl_jax.parallel.replicas import MeshReplicas
from agentrl_jax.rollout.options import EngineOptions
from agentrl_jax.rollout.sampling import Sampling
from agentrl_jax.serving import endpoint
from agentrl_jax.training import roles
from agentrl_jax.training.models import CheckpointOptions, ModelOptions, load_model
from agentrl_jax.training.policy import open_policy
from agentrl_jax.training.recorded_task import with_recorded_task
from agentrl_jax.training.setup import DATA_SETTINGS, GROUPS, Setup

EVAL_GROUPS = (
    ModelOptions,
    CheckpointOptions,
    endpoint.EndpointOptions,
    *GROUPS,
    EvalOptions,
    Sampling,
    EngineOptions,
)
EVAL_DEFAULTS: Values = {"temperature": 0.0}


def assess(**settings: Any) -> dict[str, Any]:
    """Scores the model that `model` names. The settings are those of `EVAL_GROUPS`.

    Returns:
      The scores, and counts of what the tasks' files hold.
    """
    refuse_unknown(settings, names_of(*EVAL_GROUPS), "assess")
    values = defaults_of(*EVAL_GROUPS) | EVAL_DEFAULTS | with_recorded_task(settings)
    values["model"] = path_text(require(values, "model"), "model")

    # What is quick to check comes before files are indexed and weights are fetched.
    options = build(EvalOptions, values)
    check_samples(options.samples, build(Sampling, values))
    if build(Sampling, values).is_greedy:
        for name in ("top_k", "top_p"):
            if values[name] != getattr(Sampling, name):
                report_unread(f"At `temperature=0`, nothing reads `{name}={values[name]}`.")
    build(EngineOptions, values)
    MeshReplicas.parse(build(ModelOptions, values).mesh)
    step = build(CheckpointOptions, values).choose(values["model"])
    check_predictions(options.predictions, inputs=[values[name] for name in DATA_SETTINGS])

    setup = Setup(values)
    if build(endpoint.EndpointOptions, values).endpoint:
        summary = _score_on_server(values, setup, step)
    else:
        summary = _score_here(values, setup, step)
    return summary | setup.report


def _score_here(values: Values, setup: Setup, step: int | None) -> dict[str, Any]:
    env, tasks = setup.evaluation()
    model = load_model(values["model"], mesh=values["mesh"], dtype=values["dtype"], step=step)
    options = {name: values[name] for name in names_of(EvalOptions, Sampling, EngineOptions)}
    program = setup.program(env, model)
    options["frozen"] = roles.frozen_roles(program, model)
    return evaluate(model, program, tasks, **options)


def _score_on_server(values: Values, setup: Setup, step: int | None) -> dict[str, Any]:
    env, tasks = setup.evaluation()
    rules = setup.rules(env, open_policy(values["model"], step, with_weights=False))
    server = endpoint.connect(values, rules)
    assert server
    options = build(EvalOptions, values)
    engine_options = build(EngineOptions, values)
    with progress("eval", len(tasks)) as advance:
        evaluation = evaluate_served(rules, server, tasks, engine_options, options.samples, advance)
    write_predictions(options.predictions, evaluation.predictions)
    return evaluation.summary
