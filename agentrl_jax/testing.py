"""Checks for your own environment, estimator or loss. Each raises an `AssertionError`.

There is also a tiny model, to try a method on.
"""

import dataclasses
import functools
import inspect
import os
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from agentrl_jax import estimators
from agentrl_jax.agents.demonstrations import begin, play
from agentrl_jax.agents.path_state import PathState
from agentrl_jax.agents.rules import Limits, Rules
from agentrl_jax.base.arguments import path_text
from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.paths import expanded
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.environment import Environment, Move
from agentrl_jax.envs.episode import Episode
from agentrl_jax.learner.objective import asks_of, split_result
from agentrl_jax.methods.credit import CreditRule
from agentrl_jax.text.chat import Chat
from agentrl_jax.tree.turns import NO_PICK

__all__ = ["check_branching", "check_credit", "check_environment", "check_loss", "tiny_model"]

_TREES, _NODES = 6, 12
_BATCH = "trees"
_GENERATED_TASKS = 3
_PLENTY = 2**20
_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}assistant: "


def check_environment(
    env: Environment, tasks: Sequence[Task] = (), moves: Sequence[Move] = ()
) -> list[float]:
    """Plays each task by the rules of training, without a model. Tools are really called.

    It checks that every call is valid and answered, that each episode gets a finite reward, that
    saying nothing can be scored too, and that a branch at any turn, given the same moves, sees the
    same results and earns the same. The last is left out if anything has side effects.

    Args:
      env: to check.
      tasks: unset, some that it generates.
      moves: to play in each task. Unset: its demonstration.

    Returns:
      Each task's reward.
    """
    if not tasks:
        assert env.generate, "The environment generates no tasks, so pass some."
        tasks = [env.generate(f"check/{i}") for i in range(_GENERATED_TASKS)]
        assert tasks[0] == env.generate("check/0"), "`generate` must depend only on its name."
    assert moves or env.demonstrate, "The environment has no demonstration, so pass moves."
    chat = Chat(_Characters(), _TEMPLATE, [])
    rewards = []
    try:
        for task in tasks:
            script = list(moves or _demonstration(env, task))
            limits = Limits(
                max_prompt_tokens=_PLENTY,
                max_response_tokens=_PLENTY,
                max_turns=len(script) + 1,
                max_observation_tokens=_PLENTY,
            )
            rules = Rules(env, chat, limits, model_context=2 * _PLENTY)
            rewards.append(_check_task(rules, task, script))
    except (UsageError, ValueError) as error:
        raise AssertionError(str(error)) from error
    return rewards


def check_credit(
    credit: Callable[[estimators.Turns], estimators.Credit],
    *,
    annotations: Sequence[str] = ("score",),
) -> None:
    """Checks a credit function on random trees, in which every field of `Turns` is filled in.

    It must give a `Credit` of finite [N] arrays, also for equal rewards. They must be the same
    under `jit` and `vmap`, and depend neither on unused slots nor on `reward` away from the leaves.

    Args:
      credit: to check. If it has a parameter `axis_name`, each tree is a batch of its own.
      annotations: the names that it reads in `Turns.annotations`.
    """
    alone = _on_one_tree(credit)
    mapped = jax.jit(jax.vmap(alone))
    trees = list(_trees(annotations))
    try:
        plain = alone(trees[-1])
    except KeyError as error:
        raise AssertionError(
            f"It reads {error}. If that is an annotation, name it in `annotations`."
        ) from error
    except TypeError as error:
        raise AssertionError(f"It fails: {error}.") from error

    for turns in trees:
        equal = dataclasses.replace(turns, reward=jnp.full(_NODES, 0.7))
        batch = jax.tree.map(lambda *x: np.stack(x), turns, equal, _with_noise(turns))
        results, used = jax.device_get(mapped(batch)), _used(turns)
        result, of_equal, of_noisy = (_at((row, used), results) for row in range(3))
        chex.assert_tree_all_finite(result, custom_message="A result is not finite.")
        chex.assert_tree_all_finite(of_equal, custom_message="Equal rewards fail.")
        _assert_close(of_noisy, result, "It reads unused values.")
    _assert_close(result, _at(used, jax.device_get(plain)), "`jit` and `vmap` change it.")


def check_branching(branching: Callable[..., jax.Array], count: int = 3) -> None:
    """On random trees, `branching(turns, key, count=count)` picks `count` nodes that are in use,
    or −1 for none. They are the same under `jit`, whatever the unused slots hold."""
    if "round" in inspect.signature(branching).parameters:
        branching = functools.partial(branching, round=jnp.array(1))
    compiled = jax.jit(branching, static_argnames="count")
    for key, turns in zip(jax.random.split(jax.random.key(0), _TREES), _trees(), strict=True):
        picks = branching(turns, key, count=count)
        chex.assert_shape(picks, (count,))
        chex.assert_type(picks, int)
        allowed = {NO_PICK, *np.flatnonzero(_used(turns))}
        assert set(picks.tolist()) <= allowed, "It picks an unused slot."
        again = compiled(_with_noise(turns), key, count=count)
        _assert_close(again, picks, "`jit` or the unused values change the picks.")


def check_loss(loss: Callable[..., estimators.LossOutput]) -> None:
    """Checks `loss(logprobs, old_logprobs, advantages, turn_ids, weights)` on random rows.

    It must give a finite scalar that ignores untrained tokens, is 0 without trained ones, adds up
    over any split of its rows, and raises the log-probabilities of tokens with a positive
    advantage. It gets any further arrays that it asks for, and may return its own metrics.
    """
    rng = np.random.default_rng(0)
    mask = jnp.array([[1, 1, 0, 0, 1, 1], [1, 0, 1, 1, 1, 0], [1, 1, 1, 0, 0, 0], [0] * 6], bool)
    old = jnp.asarray(-rng.random(mask.shape), jnp.float32)
    logprobs = jnp.float32(old + 0.001 * rng.normal(size=mask.shape))
    advantages = jnp.float32(rng.normal(size=mask.shape))
    ids = estimators.turn_ids_from_mask(mask)
    weights = estimators.token_weights(mask, "token-mean")

    @jax.jit
    @jax.value_and_grad
    def run(logprobs: jax.Array, old: jax.Array, *others: jax.Array) -> jax.Array:
        offered = {
            "clip_scale": 1.0,
            "entropy": -old,
            "reference_logprobs": old,
            "sampler_logprobs": old,
        }
        asked = {name: offered[name] for name in asks_of(loss)}
        output, _ = split_result(loss(logprobs, old, *others, **asked))
        return output.loss

    given = logprobs, old, advantages, ids, weights
    value, gradient = run(*given)
    chex.assert_tree_all_finite((value, gradient), custom_message="It is not finite.")

    spoilt = [jnp.where(mask, x, jnp.nan) for x in (logprobs, old, advantages)]
    with_nans = run(*spoilt, ids, weights)
    _assert_close(with_nans, (value, gradient * mask), "It reads untrained tokens.")

    empty = run(logprobs, old, advantages, jnp.full_like(ids, -1), 0 * weights)
    _assert_close(empty, (0 * value, 0 * gradient), "Without trained tokens it must be 0.")

    first_value, first_gradient = run(*(x[:1] for x in given))
    other_value, other_gradient = run(*(x[1:] for x in given))
    joined = first_value + other_value, jnp.concatenate([first_gradient, other_gradient])
    _assert_close(joined, (value, gradient), "Splitting the rows changes it; use `weights`.")

    _, rising = run(old, old, jnp.ones_like(old), ids, weights)
    assert (rising[mask] < 0).all(), "A positive advantage must raise the log-probability."


def tiny_model(folder: str | os.PathLike, words: Sequence[str], *, seed: int = 0) -> None:
    """Writes an untrained model of two layers, on which a method can be tried in seconds.

    Its prompt is the messages' bare text, and its context has 256 tokens.

    Args:
      folder: a new one, which `load_model` then reads.
      words: each becomes one token, as do the words of the environment `lookup` and the tags for
        thinking, results and answers. Other text is read by its ASCII characters.
      seed: for its weights.
    """
    from agentrl_jax.training.tiny_policy import write_tiny_policy

    folder = expanded(path_text(folder, "folder"))
    if folder.exists() and any(folder.iterdir()):
        raise UsageError(f"`folder={folder}` is not empty.")
    if isinstance(words, str) or not all(isinstance(x, str) and x.split() == [x] for x in words):
        raise UsageError("`words` must be a list of words without spaces.")
    write_tiny_policy(Path(folder), seed, context=256, words=["?", *words])


def _demonstration(env: Environment, task: Task) -> Iterable[Move]:
    assert env.demonstrate
    return env.demonstrate(task, random.Random(0))


def _check_task(rules: Rules, task: Task, moves: list[Move]) -> float:
    states = [begin(rules, task).state]
    for move in moves:
        states.append(play(rules, states[-1], [move]).state)
    whole = _play_out(rules, states[-1], [])
    _play_out(rules, states[0], [])
    has_side_effects = any(tool.side_effects for tool in rules.dialogue.tools.values())
    if rules.env.fork and not has_side_effects:
        for turn, state in enumerate(states[:-1]):
            branch = _play_out(rules, state, moves[turn:])
            assert branch == whole, f"A branch at turn {turn + 1} gave {branch}, not {whole}."
    _, reward = whole
    return reward


def _play_out(rules: Rules, state: PathState, moves: Sequence[Move]) -> tuple[Episode, float]:
    """The episode and its reward, after `moves` and then an empty turn."""
    state = play(rules, state, [*moves, Move()]).state
    assert state.episode.end, "The episode does not end."
    score = rules.scorer(state, training=True).function()
    return state.episode, score.reward


class _Characters:
    """A tokenizer with one token per character, and an end token after those."""

    _END_TEXT = "<|end|>"
    _END = 0x110000

    def __init__(self) -> None:
        self.size = self._END + 1
        self.special = {self._END_TEXT: self._END}

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        first, *others = text.split(self._END_TEXT) if special else [text]
        tokens = [ord(character) for character in first]
        for part in others:
            tokens += [self._END, *self.encode(part)]
        return tokens

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        end_text = self._END_TEXT if special else ""
        return "".join(end_text if token == self._END else chr(token) for token in ids)

    def token_texts(self) -> list[str]:
        return [self.decode([token], special=True) for token in range(self.size)]


def _on_one_tree(credit: Callable[..., estimators.Credit]) -> Callable[..., estimators.Credit]:
    """`credit` with the checks of training, as a function of one tree alone."""
    rule = CreditRule(credit)
    if "axis_name" not in inspect.signature(credit).parameters:
        return rule

    def as_batch_of_one(turns: estimators.Turns) -> estimators.Credit:
        batch = jax.tree.map(lambda x: x[None], turns)
        return _at(0, jax.vmap(functools.partial(rule, axis_name=_BATCH), axis_name=_BATCH)(batch))

    return as_batch_of_one


def _trees(annotations: Sequence[str] = ("score",)) -> Iterator[estimators.Turns]:
    """From one leaf up to nearly full, with unused slots among the used."""
    rng = np.random.default_rng(0)
    for size in np.linspace(1, _NODES - 2, _TREES, dtype=int):
        parent, used = np.full(_NODES, -1), [0]
        for node in sorted(rng.choice(range(1, _NODES), size, replace=False)):
            parent[node] = rng.choice(used)
            used.append(node)
        entropy, reward, turn_reward = (parent >= 0) * rng.random((3, _NODES), np.float32)
        turns = estimators.Turns(jnp.asarray(parent), entropy, reward, turn_reward)
        yield jax.tree.map(jnp.asarray, _filled_in(turns, annotations))


def _filled_in(turns: estimators.Turns, annotations: Sequence[str]) -> estimators.Turns:
    """With the other fields as sampling could leave them: 0 at the root and in unused slots."""
    parent = np.asarray(turns.parent)
    is_turn = parent >= 0
    is_leaf = is_turn & ~np.isin(np.arange(_NODES), parent)
    rng = np.random.default_rng(is_turn.sum())

    def numbers() -> np.ndarray:
        return is_turn * rng.random(_NODES, np.float32)

    path, origin = np.zeros((2, _NODES), int)
    paths = 0
    for node in np.flatnonzero(is_turn):
        above = parent[node]
        continues = above > 0 and above not in parent[:node]
        path[node] = path[above] if continues else paths
        origin[node] = origin[above] if above > 0 else path[node]
        paths += 0 if continues else 1
    return dataclasses.replace(
        turns,
        tokens=is_turn * rng.integers(1, 20, _NODES),
        called=is_turn & ~is_leaf,
        invalid=numbers() > 0.8,
        ended=is_leaf,
        state=is_turn * rng.integers(3, size=_NODES),
        path=path,
        round=np.where(path == origin, 0, 1),
        origin=origin,
        head_entropy=numbers(),
        signal=numbers(),
        annotations={name: numbers() for name in annotations},
        role=np.zeros(_NODES, int),
        version=np.zeros(_NODES, int),
    )


def _used(turns: estimators.Turns) -> np.ndarray:
    return (np.asarray(turns.parent) >= 0) | (np.arange(_NODES) == 0)


def _with_noise(turns: estimators.Turns) -> estimators.Turns:
    unused, inner = ~_used(turns), np.isin(np.arange(_NODES), turns.parent)
    noise = {"entropy": 9 * unused, "reward": 9 * (unused | inner), "turn_reward": 9 * unused}
    return dataclasses.replace(
        turns, **{name: getattr(turns, name) + x for name, x in noise.items()}
    )


def _at(where: Any, values: Any) -> Any:
    return jax.tree.map(lambda x: x[where], values)


def _assert_close(got: Any, wanted: Any, fault: str) -> None:
    chex.assert_trees_all_close(got, wanted, rtol=1e-4, atol=1e-5, custom_message=fault)
