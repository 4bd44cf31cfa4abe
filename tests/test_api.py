"""The Python API, as a researcher uses it."""

import ast
import dataclasses
import json
import logging
import re
import signal
import subprocess
import sys
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import agentrl_jax as arl
from agentrl_jax import estimators, testing
from agentrl_jax.base import progress
from agentrl_jax.base.options import unread_settings_warn
from agentrl_jax.rollout.engine import step_key
from experiments.pmap_lookup import pmap_update
from tests import reference, toys
from tests.commands import agentrl, refusal, weights

TREE = {"chains": 3, "rounds": 1, "branches": 2}
ENGINE = {"decode_slots": 16, "deterministic": True}
LIMITS = {"max_turns": 3, "max_prompt_tokens": 64}
STEP = {"prompts_per_step": 4, "mini_batch_prompts": 2, "micro_batch_tokens": 256}
TASKS = [toys.task(i) for i in range(8)]


@pytest.fixture(scope="module")
def model(toy_folder):
    return arl.load_model(toy_folder, mesh="data=1", dtype="float32")


@pytest.fixture(scope="module")
def batch(model):
    """Four trees with credit, sampled at a temperature that the learner is not told."""
    method = arl.preset("at2po", **TREE, temperature=0.8)
    sampler = arl.Sampler(model, toys.toy_env(), method.growth, limits=LIMITS, **ENGINE)
    grown = sampler.grow(model.weights(), TASKS[:4], jax.random.key(0))
    return arl.give_credit(grown, method.credit)


def learner_for(model, optimizer=None, **settings):
    objective = arl.preset("at2po", **settings).objective
    return arl.Learner(model, objective, optimizer or optax.sgd(0.1), micro_batch_tokens=256)


def train(model, folder, method="at2po", steps=2, **settings):
    settings = LIMITS | STEP | ENGINE | settings
    if isinstance(method, str):
        settings = TREE | settings
    return arl.train(model, toys.toy_env(), TASKS, method, run_dir=folder, steps=steps, **settings)


def own_loop(model, folder, steps, optimizer):
    method, tasks = arl.preset("at2po", **TREE), arl.load_tasks(TASKS)
    sampler = arl.Sampler(model, toys.toy_env(), method.growth, limits=LIMITS, **ENGINE)
    learner = arl.Learner(model, method.objective, optimizer, micro_batch_tokens=256)
    with arl.Run(folder, model) as run:
        state, done = run.restore(learner.init())
        for step in range(done + 1, steps + 1):
            batch = sampler.grow(state.policy, tasks.batch(step, size=4), step_key(0, step))
            batch = arl.give_credit(batch, method.credit)
            parts = [learner.score(state.policy, p, "old") for p in learner.pack(batch, trees=2)]
            for part in parts:
                state, metrics = learner.update(state, part)
            run.log(step, batch.metrics | metrics | {"mine": jnp.float32(step)}, batch)
            run.save(step, state)
    return done


def records(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_importing_loads_no_jax_and_sets_no_signal_handler():
    code = """if True:
        import signal, sys
        handlers = lambda: [signal.getsignal(number) for number in signal.valid_signals()]
        before = handlers()
        import agentrl_jax as arl
        assert not {"jax", "numpy"} & set(sys.modules)
        assert all(callable(getattr(arl, name)) for name in arl.__all__)
        assert handlers() == before and not sys.modules["jax"]._src.xla_bridge._backends
    """
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[1])


def test_no_flag_is_named_outside_the_command_line():
    from agentrl_jax.cli.main import COMMANDS

    modules = [__import__(f"agentrl_jax.cli.{name}", fromlist=["FLAGS"]) for name in COMMANDS]
    flags = {name for module in modules for name in module.FLAGS.defaults}
    package = Path(arl.__file__).parent
    found = {
        (path.name, name)
        for path in package.rglob("*.py")
        if "cli" not in path.relative_to(package).parts
        for name in re.findall(r"--(\w+)(?![\w-])", path.read_text())
        if name in flags
    }
    assert "learning_rate" in flags and found == set()


def test_the_step_fits_on_a_screen():
    source = (Path(arl.__file__).parent / "training/reinforce.py").read_text()
    (step,) = [x for x in ast.walk(ast.parse(source)) if getattr(x, "name", "") == "step"]
    assert step.end_lineno - step.lineno < 40
    assert not re.search("replay|corridor|signal|schedule|teacher|critic", source, re.IGNORECASE)


def test_train_gives_the_commands_weights_bit_for_bit_and_the_command_resumes_it(warm, tmp_path):
    settings = STEP | ENGINE | {"learning_rate": 1e-3, "warmup_steps": 2, "seed": 3}
    model_flags, method_flags = {"mesh": "data=1", "dtype": "float32"}, TREE | {"kl_weight": 0.1}
    flags = settings | model_flags | method_flags
    agentrl("train", model=warm, env="lookup", run_dir=tmp_path / "command", steps=3, **flags)

    env, method = arl.make_env("lookup"), arl.preset("at2po", **method_flags)
    model, folder = arl.load_model(warm, **model_flags), tmp_path / "python"
    last = arl.train(model, env, arl.load_tasks(env), method, run_dir=folder, steps=2, **settings)
    assert last["step"] == 2 and last["grad_norm"] > 0
    agentrl("train", run_dir=folder, steps=3)
    chex.assert_trees_all_equal(weights(folder), weights(tmp_path / "command"))


def test_a_loop_of_ones_own_resumes_exports_and_equals_train(model, tmp_path):
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(1e-2, momentum=0.9))
    assert [own_loop(model, tmp_path / "own", steps, optimizer) for steps in (1, 2)] == [0, 1]
    handler = signal.getsignal(signal.SIGTERM)
    train(model, tmp_path / "train", optimizer=optimizer)
    assert signal.getsignal(signal.SIGTERM) is handler

    arl.export(tmp_path / "own", tmp_path / "served")
    moved = weights(tmp_path / "served")
    chex.assert_trees_all_close(moved, weights(tmp_path / "train"), atol=1e-6)
    assert np.abs(moved["lm_head"] - toys.searcher()["lm_head"]).max() > 1e-4
    assert [record["mine"] for record in records(tmp_path / "own")] == [1, 2]
    assert "<search>" in (tmp_path / "own/trees/2.json").read_text()
    assert (tmp_path / "own/report.html").exists()
    with pytest.raises(ValueError, match="another optimiser"):
        own_loop(model, tmp_path / "own", 3, optax.adam(1e-3))


def test_a_run_with_python_objects_does_not_resume_without_them(model, tmp_path, capsys):
    train(model, tmp_path, steps=1, optimizer=optax.sgd(1e-3))
    assert "--optimizer" in refusal(capsys, "train", run_dir=tmp_path, steps=2)
    assert train(model, tmp_path, optimizer=optax.sgd(1e-3))["step"] == 2


def test_the_pure_steps_under_pmap_take_the_update_that_the_mesh_takes(toy_folder, batch):
    model = arl.load_model(toy_folder, mesh="data=8", dtype="float32")
    learner = learner_for(model)
    sampled_with = jax.tree.map(lambda x: 1.001 * x, model.weights())
    (minibatch,) = learner.pack(batch, trees=4)
    got, mapped = pmap_update(learner)(learner.init(), sampled_with, minibatch)
    scored = learner.score(sampled_with, minibatch, "old")
    wanted, metrics = learner.update(learner.init(), scored)
    chex.assert_trees_all_close(*jax.device_get((got.params, wanted.params)), atol=1e-6)
    assert mapped["grad_norm"] == pytest.approx(metrics["grad_norm"], rel=1e-4)
    assert mapped["loss"] == pytest.approx(metrics["loss"], abs=1e-5) and metrics["grad_norm"] > 0


def inquisitive_loss(
    logprobs, old, advantages, turn_ids, weights, *, entropy, reference_logprobs, sampler_logprobs
):
    output = estimators.turn_loss(logprobs, old, advantages, turn_ids, weights)
    metrics = {"entropy": entropy, "reference": reference_logprobs, "sampler": sampler_logprobs}
    return output, metrics | {"constant": 3.0}


def test_a_loss_gets_the_arrays_that_it_asks_for_and_reports_its_own_metrics(model, batch):
    testing.check_loss(inquisitive_loss)
    learner = learner_for(model, loss=inquisitive_loss)
    frozen = toys.random_params()
    state = learner.init()._replace(reference=model.replicas.share(frozen))
    (minibatch,) = learner.pack(batch, trees=4)
    _, metrics = learner.update(state, minibatch, on_policy=True)

    wanted = {"entropy": [], "reference": [], "sampler": []}
    for tree in batch.trees:
        for leaf in tree.leaves:
            tokens, sampled = toys.path(tree, leaf), toys.path(tree, leaf, "sampled")
            logits = reference.logits(toys.CONFIG, toys.searcher(), np.resize(tokens, 128))
            table = np.asarray(jax.nn.log_softmax(logits / 0.8))[np.flatnonzero(sampled) - 1]
            wanted["entropy"] += list(-(np.exp(table) * table).sum(axis=1))
            wanted["reference"] += list(
                reference.logprobs(toys.CONFIG, frozen, tokens, 0.8)[sampled]
            )
            wanted["sampler"] += list(toys.path(tree, leaf, "logprobs")[sampled])
    for name, values in wanted.items():
        assert metrics[f"loss_{name}"] == pytest.approx(np.mean(values), rel=1e-4), name
    assert len(minibatch.micro_batches) > 1 and metrics["loss_constant"] == pytest.approx(3)
    assert metrics["logprob_gap"] < 1e-5


def test_a_released_loss_keeps_its_own_setting_called_entropy():
    def loss(logprobs, old, advantages, turn_ids, weights, entropy=0.01): ...

    assert arl.preset("at2po", loss=loss).objective.columns == {"advantage", "old"}


class CountTrees(arl.Stage):
    def init(self):
        return 0

    def apply(self, batch, state, context):
        total = state + len(batch)
        return batch.with_rollouts(batch.rollouts[:1]).with_metrics(trees_so_far=total), total


def test_a_stage_of_ones_own_edits_batches_and_its_state_resumes(model, tmp_path):
    method = dataclasses.replace(arl.preset("at2po", **TREE), stages=[CountTrees()])
    for steps in (1, 2):
        train(model, tmp_path, method, steps)
    seen = [(record["trees_so_far"], record["dropped_trees"]) for record in records(tmp_path)]
    assert seen == [(4, 3), (8, 3)]


def test_a_stage_that_returns_no_state_is_named(model, tmp_path):
    class Forgetful(arl.Stage):
        def apply(self, batch, state, context):
            return batch

    method = dataclasses.replace(arl.preset("at2po", **TREE), stages=[Forgetful()])
    with pytest.raises(ValueError, match="stage forgetful must return a batch and its state"):
        train(model, tmp_path, method, steps=1)


def test_a_preset_with_a_replaced_part_keeps_its_other_settings(model, tmp_path):
    (tmp_path / "slow.py").write_text(f"SLOW = {TREE | {'learning_rate': 0.25}}")
    method = dataclasses.replace(arl.preset(f"{tmp_path}/slow.py:SLOW"), stages=[CountTrees()])
    assert train(model, tmp_path / "run", method, steps=1)["learning_rate"] == 0.25


def test_a_critic_without_targets_stays_untrained_on_the_command_line(model, batch, caplog):
    learner = learner_for(model, signal="critic", credit=own_credit)
    with unread_settings_warn():
        (minibatch,) = learner.pack(batch, trees=4)
    assert "`credit` gives no value_target" in caplog.text
    assert not any(micro.per_token["value_weight"].any() for micro in minibatch.micro_batches)


def test_a_state_prints_briefly(model):
    count = sum(x.size for x in jax.tree.leaves(model.weights()))
    state = learner_for(model).init()
    assert repr(state) == f"TrainState(params={count:,} numbers, optimizer=0, reference=0)"


def test_a_loop_that_leaves_out_a_methods_stages_is_told(model, batch):
    learner = arl.Learner(model, arl.preset("dapo").objective, optax.sgd(0.1))
    with pytest.warns(UserWarning, match="refill, the stage length_penalty") as caught:
        learner.pack(batch, trees=4)
    assert caught[0].filename == __file__
    with pytest.raises(ValueError, match="scoring pass"):
        arl.give_credit(batch, arl.preset("igpo").credit)


def test_an_unread_setting_is_an_error_in_python_and_a_warning_as_a_flag(caplog):
    with pytest.raises(ValueError, match="`dual_clip=10"):
        arl.preset("at2po", dual_clip=10)
    with caplog.at_level(logging.WARNING):
        agentrl("plan", model="Qwen/Qwen3-4B", topology="h100:8", dual_clip=10)
    assert "dual_clip=10" in caplog.text


def consumed(learner, batch):
    state, (minibatch,) = learner.init(), learner.pack(batch, trees=4)
    learner.update(state, minibatch, on_policy=True)
    learner.update(state, minibatch, on_policy=True)


def own_credit(turns):
    return estimators.grpo_credit(turns)


MISTAKES = {
    "`chain`. Did you mean `chains`": lambda m, b, f: arl.preset("grpo", chain=3),
    "`method=gpro`": lambda m, b, f: arl.preset("gpro"),
    "`chains=many`": lambda m, b, f: arl.preset("grpo", chains="many"),
    "`objective`": lambda m, b, f: arl.Learner(m, arl.preset("grpo"), optax.sgd(1)),
    "`optimizer`": lambda m, b, f: arl.Learner(m, arl.preset("grpo").objective, optax.sgd),
    "`credit_fn`": lambda m, b, f: arl.give_credit(b, "grpo"),
    "estimators.Credit": lambda m, b, f: arl.give_credit(b, lambda turns: turns.reward),
    "`trees=0`": lambda m, b, f: learner_for(m).pack(b, trees=0),
    "give_credit": lambda m, b, f: learner_for(m).pack(
        b.with_rollouts(dataclasses.replace(x, per_turn={}) for x in b), trees=2
    ),
    "no column 'old'": lambda m, b, f: learner_for(m).update(
        learner_for(m).init(), learner_for(m).pack(b, trees=4)[0]
    ),
    "`minibatch`": lambda m, b, f: learner_for(m).score(m.weights(), b, "old"),
    "`state` has been consumed": lambda m, b, f: consumed(learner_for(m), b),
    "`with` block": lambda m, b, f: arl.Run(f, m).log(1, {}),
    "Did you mean `learning_rate`": lambda m, b, f: train(m, f, learningrate=1),
    "`learning_rate=0.1`": lambda m, b, f: train(m, f, optimizer=optax.sgd(1), learning_rate=0.1),
    "`lora_rank=4`.*load_model": lambda m, b, f: train(m, f, lora_rank=4),
    "`protocol=json`.*make_env": lambda m, b, f: train(m, f, protocol="json"),
    "`method` must": lambda m, b, f: train(m, f, arl.preset("grpo").growth),
    "`steps=0`": lambda m, b, f: train(m, f, steps=0),
    "`growth` must": lambda m, b, f: dataclasses.replace(arl.preset("grpo"), growth=4),
    "`stages` must": lambda m, b, f: dataclasses.replace(arl.preset("grpo"), stages=CountTrees()),
    "`credit` must": lambda m, b, f: dataclasses.replace(arl.preset("grpo"), credit="gigpo"),
    "`objective` must.*loss=": lambda m, b, f: dataclasses.replace(
        arl.preset("grpo"), objective=estimators.ppo_loss
    ),
    "`seed` must": lambda m, b, f: learner_for(m).init(jax.random.key(0)),
    "`weights` lacks": lambda m, b, f: learner_for(m).score(
        {}, learner_for(m).pack(b, trees=4)[0], "old"
    ),
    "`credit` gives no value_target": lambda m, b, f: learner_for(
        m, signal="critic", credit=own_credit
    ).pack(b, trees=4),
    "`run_dir=/": lambda m, b, f: arl.export(f, f / "served"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_names_the_argument(message, model, batch, tmp_path):
    with pytest.raises(ValueError, match=message):
        MISTAKES[message](model, batch, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_batch_and_a_tree_print_briefly_and_draw_themselves(batch):
    assert repr(batch).startswith("Batch(4 trees, 20 paths,") and len(repr(batch)) < 100
    assert re.fullmatch(r"Tree\(5 paths, \d+ turns, \d+ tokens\)", repr(batch.trees[0]))
    for drawn in (batch._repr_html_(), batch[0]._repr_html_()):
        assert "&lt;search&gt;" in drawn and "<search>" not in drawn
    assert "tokens]" in batch.trees[0]._repr_html_()


def test_a_long_silence_is_broken_with_what_is_running_and_compiling(model, caplog, monkeypatch):
    def speak_while_compiling(program):
        set_compiling(program)
        if program:
            progress.break_silence(progress._status.last_line + 1)  # Too soon.
            progress.break_silence(progress._status.last_line + 1000)

    set_compiling = progress.set_compiling
    monkeypatch.setattr(progress, "set_compiling", speak_while_compiling)

    @jax.jit
    def slow_program():
        return jnp.zeros(3)

    with caplog.at_level(logging.INFO, "agentrl_jax"), progress.activity("step 1 of 9"):
        slow_program()
    (line,) = caplog.messages
    assert re.fullmatch(r"step 1 of 9, compiling .*slow_program.* \(1000 s so far\)", line)
