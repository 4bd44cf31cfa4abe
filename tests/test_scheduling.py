"""Which turns get the device, and when."""

import itertools
import threading

from agentrl_jax.methods.method import Growth
from agentrl_jax.rollout.engine import step_key
from tests import toys
from tests.test_rollout import TREE, says
from tests.toys import ANY, ToyEnv


def test_other_trees_finish_while_a_tool_holds_one_up():
    others_done, finished, calls = threading.Event(), itertools.count(1), itertools.count()
    env = ToyEnv(lambda query: "late" if next(calls) else str(others_done.wait(30)))
    devices, tasks = toys.replicas(), [toys.task(i) for i in range(6)]
    engine = toys.engine(devices=devices, growth=TREE, using=toys.rules(env), decode_slots=2)
    rollouts, _ = engine.grow(
        devices.share(says("<search>", "x", "</search>")),
        tasks,
        step_key(0, 1),
        training=True,
        on_tree=lambda: next(finished) == 5 and others_done.set(),
    )
    assert sum("True" in toys.text(rollout.tree.tokens) for rollout in rollouts) == 1


def test_every_tree_calls_its_first_tool_before_any_calls_its_second():
    class Env(ToyEnv):
        def tools(self, task):
            order.append(task.question)
            return super().tools(task)

    order, words = [], ("<search>", "x", "</search>")
    using = toys.rules(Env(), max_turns=2, max_response_tokens=30)
    options = {"using": using, "decode_slots": 4, "deterministic": True}
    toys.grow(says(*words, then=words[:1]), trees=4, growth=Growth(4), **options)
    assert order == 2 * [toys.task(i).question for i in range(4) for _ in range(4)]


def test_slot_use_counts_empty_slots():
    using = toys.rules(max_response_tokens=10)
    _, counts = toys.grow(toys.scripted({ANY: ["x"]}), growth=Growth(5), using=using)
    assert (counts["sampled_tokens"], counts["slot_steps"]) == (5 * 10, 8 * 10)
