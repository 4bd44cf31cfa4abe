"""Other people's environments, tools that keep state, and worlds with typed actions."""

import random
import shutil

import pytest

import agentrl_jax as arl
from agentrl_jax.agents.demonstrations import begin
from agentrl_jax.base.errors import UsageError
from agentrl_jax.envs import Environment, Episode, EpisodeState, Step, ToolError, tool
from agentrl_jax.tools.waiting import resolve
from tests import toys
from tests.toys import END, json_call

needs_a_sandbox = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")


def add(item: str, basket: EpisodeState) -> str:
    """Adds an item."""
    basket.setdefault("items", []).append(item)
    if item == "bad":
        raise ToolError("not sold")
    return "+".join(basket["items"])


def test_a_tools_state_belongs_to_its_path():
    rules = toys.roomy(Environment(tools=[add], protocol="json"))
    assert list(rules.dialogue.schemas[0].parameters["properties"]) == ["item"]
    fork = toys.play(rules, json_call("add", item="a") + END).state
    calls = "".join(json_call("add", item=item) for item in ("b", "bad", "c"))
    one = toys.play(rules, calls + END, state=fork).state.episode
    other = toys.play(rules, json_call("add", item="d") + END, state=fork).state.episode
    assert one.texts("tool") == ["a", "a+b", "Error: not sold", "a+b+c"]
    assert other.state == {"items": ["a", "d"]} and fork.episode.state == {"items": ["a"]}


class Counter:
    def reset(self, task, seed):
        self.value = 0
        return "0"

    @tool
    def add(self, amount: int, times: int = 1) -> Step:
        """Adds."""
        self.value += amount * times
        return Step(str(self.value))

    @tool
    def stop(self) -> Step:
        """Ends."""
        return Step("Over", reward=self.value, done=True)


@pytest.mark.parametrize("fork", ["copy", "replay"])
def test_a_world_has_several_typed_actions(fork):
    rules = toys.roomy(Environment(world=Counter, protocol="json", fork=fork))
    assert [schema.name for schema in rules.dialogue.schemas] == ["add", "stop"]
    start = toys.play(rules, json_call("add", amount="2", times=3) + END).state
    for amount, total in ((1, 7), (10, 16), ("many", 6)):
        moves = [json_call("add", amount=amount) + END, json_call("stop") + END]
        step = toys.play(rules, *moves, state=start)
        assert toys.score(rules, step).reward == total
    assert step.state.episode.texts("tool")[1].startswith("Error: amount: ")


@needs_a_sandbox
def test_reasoning_gym_holds_questions_out_and_pays_only_for_a_full_score():
    env = arl.make_env("reasoning_gym", dataset="chain_sum", max_terms=2, max_digits=1)
    tasks = arl.load_tasks(env)
    trained = {tasks.at(position).question for position in range(1000)}
    assert len(trained) > 100 and not trained & {task.question for task in tasks}
    task = tasks.at(0)
    right = str(eval(task.question.rpartition(":")[2].strip(" =")))
    rewards = [resolve(env.reward(task, Episode(answer=x))) for x in (right, right + "00", None)]
    assert rewards == [1, 0, 0]
    with pytest.raises(UsageError, match="not registered"):
        arl.make_env("reasoning_gym", dataset="no_such")


@needs_a_sandbox
def test_an_answer_that_reasoning_gym_evaluates_stays_in_the_sandbox(tmp_path):
    env = arl.make_env("reasoning_gym", dataset="string_insertion")
    task = env.generate("train/0/0")
    writes = f"[print(1.0), open({str(tmp_path / 'file')!r}, 'w')]"
    for answer in (writes, "__import__('os')._exit(0)"):
        assert resolve(env.reward(task, Episode(answer=answer))) == 0
    assert not list(tmp_path.iterdir())
    assert resolve(env.reward(task, Episode(answer=task.answers[0]))) == 1


def test_textarena_has_its_own_random_numbers_and_pays_no_forfeit():
    env = arl.make_env("textarena", id="GuessTheNumber-v0")
    rules = toys.roomy(env)
    task = env.generate("train/0/0")
    assert task.columns["seed"] < 2**30 <= env.generate("eval/0").columns["seed"]
    secret = random.Random(task.columns["seed"]).randint(1, 20)
    near = secret - 1 or 2
    outside = random.getstate()
    start = begin(rules, task).state
    assert random.getstate() == outside

    def played(*moves):
        step = toys.play(rules, *(f"<action>{move}</action>" for move in moves), state=start)
        return toys.score(rules, step), step.state.episode.texts("tool")

    score, seen = played(near, f"[{secret}]")
    assert (score.reward, score.em) == (1, 1)
    assert seen[0] == f"The target number is {'higher' if near < secret else 'lower'}."
    score, seen = played(near, "no", "no")  # The game itself would pay 18/19.
    assert score.reward == 0 and "Invalid Move" in seen[2]
    with pytest.raises(UsageError, match="one player"):
        arl.make_env("textarena", id="TicTacToe-v0")
