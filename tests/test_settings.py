"""A method's setting that is given is used, or named."""

import re
from pathlib import Path

import numpy as np
import pytest

from agentrl_jax import estimators
from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import (
    defaults_of,
    fields_of,
    kind_of,
    setting_warnings,
    unread_settings_warn,
)
from agentrl_jax.cli import train
from agentrl_jax.methods.blocks import KINDS
from agentrl_jax.methods.credit import give_credit
from agentrl_jax.methods.named_stages import STAGES
from agentrl_jax.methods.options import MethodOptions
from agentrl_jax.methods.presets import PRESETS, method_of, preset
from agentrl_jax.runs import settings as flag_file
from agentrl_jax.runs.folder import RunFolder
from agentrl_jax.runs.storage import write_whole
from agentrl_jax.runs.warnings import read_warnings, record_warnings
from agentrl_jax.training.examples import batch_of
from agentrl_jax.training.settings import TRAIN, resolve
from tests import toys

OTHER_TEXTS = {"teacher": "other", "similarity": "mine:f", "turn_caps": "2,3"}


def other_values(name, field, usual):
    """Values that the setting may take, other than `usual`."""
    if name in KINDS or field.metadata["choices"]:
        values = field.metadata["choices"] or KINDS[name].blocks
    elif name == "stage":
        values = ["none", *STAGES]
    elif name.endswith("_args"):
        values = [{"x": 1}]
    elif kind_of(field) is str:
        values = [OTHER_TEXTS[name]]
    elif kind_of(field) is bool:
        values = [True, False]
    elif kind_of(field) is int:
        values = [(usual or 0) + 1]
    else:
        values = [(field.metadata["low"] or 0) + 0.37]
    return [value for value in values if value != usual]


def behaviour(method):
    rates = [getattr(term, "learning_rate", None) for term in method.objective.terms]
    return method, rates


@pytest.mark.parametrize("name", PRESETS)
def test_each_changed_setting_changes_the_method_or_is_named(name):
    usual, plain = MethodOptions(**settings_of(name)), behaviour(preset(name))
    assert behaviour(preset(name)) == plain
    silent, used = [], set()
    for setting, field in fields_of(MethodOptions).items():
        if_unset = {"signal": usual.scoring_pass, "correction": "none"}
        before = if_unset.get(setting, getattr(usual, setting))
        for value in other_values(setting, field, before):
            try:
                changed = preset(name, **{setting: value})
            except UsageError:
                continue
            used.add(setting)
            if behaviour(changed) == plain:
                silent.append((setting, value))
    assert not silent
    assert {"chains", "kl_weight"} <= used


def settings_of(name):
    return {key: x for key, x in PRESETS[name].items() if key in defaults_of(MethodOptions)}


@pytest.mark.parametrize(
    ("name", "others", "setting", "value"),
    [
        ("at2po", {}, "divide_by_std", False),
        ("at2po", {}, "dual_clip", 10.0),
        ("grpo", {}, "value_mode", "leaf_mean"),
        ("at2po", {"advantage_mode": "vanilla"}, "normalize_leaves", False),
        ("arpo", {}, "rounds", 3),
        ("grpo", {"turn_caps": "3"}, "cap_steps", 7),
        ("grpo", {"loss": estimators.turn_loss}, "dual_clip", 10.0),
    ],
)
def test_an_unread_setting_is_an_error_in_python_and_else_a_warning(name, others, setting, value):
    message = f"Nothing in this method reads `{setting}={value}`."
    with pytest.raises(UsageError, match=re.escape(message)):
        preset(name, **others, **{setting: value})
    with unread_settings_warn():
        preset(name, **others, **{setting: value})
        assert setting_warnings() == [message]


@pytest.mark.parametrize("name", PRESETS)
def test_a_runs_record_gives_every_setting_and_draws_no_warning(name):
    recorded = defaults_of(MethodOptions) | settings_of(name)
    assert preset(name, **recorded) == preset(name)


IDLE_PRESET = {"method": "grpo", "value_mode": "leaf_mean"}


def test_an_unread_setting_of_a_users_preset_is_named():
    with unread_settings_warn():
        preset(f"{__name__}:IDLE_PRESET")
        (warning,) = setting_warnings()
    assert "its preset's `value_mode=leaf_mean`" in warning


def loss(logprobs, old, advantages, ids, weights, *, clip_low, clip_high=0.2, dual_clip=None):
    return {"clip_low": clip_low, "clip_high": clip_high, "dual_clip": dual_clip}


def credit(turns, gamma=0.5, divide_by_std=True, temperature=(1, 2)):
    return {"gamma": gamma, "divide_by_std": divide_by_std, "temperature": temperature}


def branching(turns, key, *, count, penalty=0.3, branch_damping=0.0):
    return {"penalty": penalty, "branch_damping": branch_damping}


def seen_by_loss(method):
    return method.objective.terms[0].loss(*[None] * 5)


WIDE_PRESET = {"method": "grpo", "loss": loss, "clip_high": 0.6}


@pytest.mark.parametrize(
    ("name", "settings", "seen"),
    [
        ("at2po", {}, (0.003, 0.2, None)),
        ("dapo", {}, (0.2, 0.2, None)),
        ("at2po", {"clip_high": 5, "clip_low": 0.1, "dual_clip": 10}, (0.1, 5, 10)),
        ("at2po", {"clip_high": 0.004}, (0.003, 0.004, None)),  # Our default is given.
        ("at2po", {"loss_args": {"clip_high": 7, "clip_low": 0.5}}, (0.5, 7, None)),
        (f"{__name__}:WIDE_PRESET", {}, (0.2, 0.6, None)),
    ],
)
def test_a_users_loss_gets_what_is_given_and_keeps_its_other_defaults(name, settings, seen):
    assert tuple(seen_by_loss(preset(name, loss=loss, **settings)).values()) == seen


def test_a_users_credit_and_branching_get_their_settings():
    plain = preset("sampo", credit=credit, rounds=1, branching=branching)
    assert plain.credit.function(None) == credit(None)
    assert plain.growth.branching(None, None, count=1) == {"penalty": 0.3, "branch_damping": 0}
    settings = {"gamma": 0.9, "divide_by_std": False, "gate_temperature": 2.0}
    settings |= {"branch_penalty": 0.05, "branch_damping": 0.4}
    changed = preset("at2po", credit=credit, branching=branching, **settings)
    assert changed.credit.function(None) == credit(None, 0.9, False, 2.0)
    assert changed.growth.branching(None, None, count=1) == {"penalty": 0.05, "branch_damping": 0.4}


def test_an_input_is_no_setting_whatever_it_is_called():
    method = preset("at2po", credit=lambda band: band)
    assert method.credit.function("the turns") == "the turns"


@pytest.mark.parametrize(
    "settings", [{"clip_high": 5, "loss_args": {"clip_high": 7}}, {"dual_clip": 3.0}]
)
def test_a_setting_that_cannot_reach_a_users_loss_is_named(settings):
    with pytest.raises(UsageError, match=f"does not get `{next(iter(settings))}=.*`loss_args`"):
        preset("at2po", loss=loss, **settings)


def launched(folder, **given):
    """The settings that a run records, and what its loss sees."""
    values, _ = resolve(TRAIN, {"run_dir": str(folder)} | given)
    return values, seen_by_loss(method_of(values, given))


@pytest.mark.parametrize(("given", "clip_high"), [({}, 0.2), ({"clip_high": 5.0}, 5)])
def test_a_run_records_what_its_loss_sees_and_resumes_with_that(given, clip_high, tmp_path):
    values, seen = launched(tmp_path, model="m", env="lookup", loss=f"{__name__}:loss", **given)
    assert values["clip_high"] == seen["clip_high"] == clip_high
    RunFolder(tmp_path).begin("train", "\n".join(flag_file.as_arguments(values)))
    (tmp_path / "checkpoints/1").mkdir(parents=True)
    assert launched(tmp_path)[1] == seen


def test_a_run_of_format_1_resumes_with_the_defaults_that_its_loss_saw(tmp_path):
    write_whole(RunFolder(tmp_path).path / "run.json", '{"format_version": 1, "command": "train"}')
    settings = {"model": "m", "loss": f"{__name__}:loss", "clip_high": 0.004}
    (tmp_path / "config.flags").write_text("\n".join(flag_file.as_arguments(settings)))
    (tmp_path / "checkpoints/1").mkdir(parents=True)
    values, seen = launched(tmp_path)
    assert values["clip_high"] == seen["clip_high"] == 0.2


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda turns: turns.reward, "must return an estimators.Credit, not"),
        (lambda turns: estimators.Credit(turns.reward, None, turns.reward), "no turn_advantage"),
    ],
)
def test_a_credit_function_that_returns_something_else_is_told_so(function, message):
    batch = batch_of([toys.random_tree(np.random.default_rng(0))], 96)
    with pytest.raises(UsageError, match=f"The credit function failed.*{message}"):
        give_credit(batch, function)


def test_a_run_keeps_its_warnings_when_it_resumes_but_not_when_it_starts_afresh(tmp_path):
    folder = RunFolder(tmp_path).path

    def recorded(*, resumes, **settings):
        with unread_settings_warn():
            preset("at2po", **settings)
            record_warnings(folder, resumes=resumes)
        return re.findall(r"`(\w+)=", " ".join(read_warnings(folder)))

    assert recorded(resumes=False) == [] and not list(tmp_path.iterdir())
    assert recorded(resumes=False, dual_clip=10) == ["dual_clip"]
    assert recorded(resumes=True, dual_clip=10, band=0.5) == ["dual_clip", "band"]
    assert recorded(resumes=True) == ["dual_clip", "band"]
    assert recorded(resumes=False) == []


def test_the_flags_on_the_page_for_verl_and_trl_exist_and_take_those_values():
    page = (Path(__file__).parents[1] / "docs/reference/verl-and-trl.md").read_text()
    flags = re.findall(r"(?<![\w-])--[a-z]\w*(?:=[^\s`]+)?", page)
    assert len(flags) > 50
    for flag in flags:
        name, _, value = flag.removeprefix("--").partition("=")
        assert name.removeprefix("no") in train.FLAGS.defaults
        if value and not re.search("[A-Z]", value):  # Capitals stand for the reader's own value.
            given = train.FLAGS.given([flag])
            for group in TRAIN.groups:
                group(**{key: x for key, x in given.items() if key in fields_of(group)})
            with unread_settings_warn():
                preset(given.get("method", "grpo"), **{x: given[x] for x in given if x in KINDS})
