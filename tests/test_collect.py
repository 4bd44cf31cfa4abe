"""Collecting episodes, rounds of collecting and fitting, and merging."""

import json

import chex
import jax
import pytest

import agentrl_jax as arl
from agentrl_jax.agents.conversations import Transcriber
from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import defaults_of
from agentrl_jax.data.conversations import parse_conversation
from agentrl_jax.envs import Environment, Episode, Move, Role, Task
from agentrl_jax.evaluation.choosing import ChoiceOptions, Scored, records_of
from agentrl_jax.evaluation.transcripts import Transcript, transcripts_of
from agentrl_jax.training import collect, rounds
from agentrl_jax.training.conversations import make_renderer
from agentrl_jax.training.setup import GROUPS
from tests import toys
from tests.commands import LOOKUP, agentrl, refusal, weights
from tests.servers import serving
from tests.test_conversations import ASKED, record, said
from tests.test_preferences import QUICK, metrics_of

ENGINE = {name: value for name, value in LOOKUP.items() if name != "env"}


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def checksum(task, episode):
    return sum("".join(episode.texts("assistant")).encode())


def chosen(layout, *episodes, **options):
    scored = [
        Scored(7, sample, reward, [Transcript([ASKED], [said("assistant", text)], {})])
        for sample, (text, reward) in enumerate(episodes)
    ]
    return list(records_of(scored, ChoiceOptions(layout=layout, **options)))


def test_each_layout_keeps_its_own_episodes():
    episodes = [("a", 0.5), ("b", 1), ("b", 1), ("c", -1), ("d", 2)]
    assert [x["sample"] for x in chosen("conversations", *episodes)] == [1, 4]
    assert [x["sample"] for x in chosen("conversations", *episodes, min_reward=0)] == [0, 1, 4]
    assert [x["label"] for x in chosen("labels", *episodes)] == [False, True, True, False, True]
    (pair,) = chosen("pairs", *episodes)
    assert (pair["chosen"][0]["content"], pair["rejected"][0]["content"]) == ("d", "c")
    assert not chosen("pairs", ("a", 1), ("b", 1)) and not chosen("pairs", ("a", 0), ("b", -1))


@pytest.mark.parametrize(
    ("protocol", "segments"),
    [
        ("tags", ["<search>a</search>", "<search>b</search>", "Paris, unmarked"]),
        (
            "json",
            [Move("search", {"query": "a"}), Move("search", {"query": "b"}), "\\boxed{Paris}"],
        ),
    ],
)
def test_an_episode_is_trained_on_in_the_tokens_in_which_it_was_played(protocol, segments):
    """The second call is one too many."""
    env = toys.toy_env(protocol=protocol, instruction="Be brief.", system_prompt=None)
    rules = toys.roomy(env, max_turns=1)
    step = rules.start(toys.task())
    played = [(False, list(step.tokens))]
    for segment in segments:
        tokens = rules.dialogue.tokens_of(segment, "")
        step = rules.after_segment(step.state, tokens, stopped=True)
        if step.state.requests and not step.tokens and not step.state.episode.end:
            step = rules.resume(step.state, toys.run_jobs(step.request.jobs))
        played += [(True, tokens), (False, list(step.tokens))]
    (transcript,) = transcripts_of(rules, step.state.episode)
    assert ("tool_calls" in transcript.completion[0]) == (protocol == "json")

    conversation = parse_conversation(record(transcript._asdict() | transcript.columns))
    without_env = make_renderer(None, defaults_of(*GROUPS), toys.model()).transcriber
    for transcriber in (Transcriber(env, toys.chat()), without_env):
        spans = transcriber.spans(conversation)
        assert [(span.trained, list(span.tokens)) for span in spans] == played[:-1]


def test_sft_reads_what_was_collected_and_a_stop_loses_one_part(
    warm, tmp_path, monkeypatch, capsys
):
    flags = ENGINE | {"model": warm, "prompts": 8, "samples": 4, "deterministic": True}
    flags |= {"env": "lookup", "reward": "tests.test_collect:checksum"}
    monkeypatch.setattr(collect, "_EPISODES_PER_PART", 16)
    parts, play = [], collect.play_here

    def play_and_count(*arguments):
        parts.append(len(arguments[2]))
        if len(parts) == 2:
            raise KeyboardInterrupt
        return play(*arguments)

    monkeypatch.setattr(collect, "play_here", play_and_count)
    file = tmp_path / "pairs.jsonl"
    with pytest.raises(SystemExit):
        agentrl("collect", output=file, **flags)
    assert "--seed was 0 and is now 1" in refusal(capsys, "collect", output=file, seed=1, **flags)
    assert "Nothing is written" in refusal(capsys, "collect", output=file, min_reward=1e9, **flags)
    result = agentrl("collect", output=file, layout="pairs", **flags)
    assert parts == [4, 4, 4] and [path.name for path in tmp_path.iterdir()] == [file.name]
    assert result["episodes"] == 32 and result["records"] == len(lines(file)) > 0
    assert "exists" in refusal(capsys, "collect", output=file, **flags)

    tasks = arl.load_tasks(arl.make_env("lookup")).batch(1, size=8)
    for pair in lines(file):
        task = tasks[pair["task"]]
        assert pair["prompt"] == [said("user", task.question)]
        best, worst = (checksum(task, Episode(messages=pair[x])) for x in ("chosen", "rejected"))
        assert (best, worst) == (pair["chosen_reward"], pair["rejected_reward"]) and best > worst
    assert agentrl("inspect", str(file), model=warm)["kind"] == "pairs"
    training = LOOKUP | {"model": warm, "train_data": file, "steps": 1, "prompts_per_step": 2}
    assert agentrl("sft", run_dir=tmp_path / "dpo", objective="dpo", **training)["margin"] == 0


def test_an_endpoint_is_collected_from(toy_folder, tmp_path):
    def answer(body):
        text = "<answer>Paris</answer>" if len(requests) % 2 else "<answer>Rome</answer>"
        event = {"choices": [{"text": text, "finish_reason": "stop"}]}
        return f"data: {json.dumps(event)}\n\ndata: [DONE]\n\n".encode()

    env = Environment(system_prompt="", answer_format="answer_tag")
    with serving(answer) as (url, requests):
        options = {"endpoint": url, "samples": 2, "layout": "pairs", "decode_slots": 1}
        (pair,) = arl.collect(toy_folder, env, [Task("Where?", ("Paris",))], **options)["records"]
    assert pair["chosen"] == [said("assistant", "<answer>Paris</answer>")]
    assert (pair["chosen_reward"], pair["rejected_reward"]) == (1, 0)


def test_a_program_gives_a_record_for_each_reply_and_counts_its_failures(toy_folder):
    def program(task, team):
        assert task.answers
        plan = team.ask("planner", task.question)
        team.ask("worker", "Go.")
        team.ask("planner", "Done.", after=plan)
        return 1

    roles = {"planner": Role(instruction="Plan.", max_tokens=2), "worker": Role(max_tokens=2)}
    env, tasks = Environment(program=program, roles=roles), [Task("A?"), Task("B?", ("b",))]
    result = arl.collect(toy_folder, env, tasks, samples=1, speaker="planner", **ENGINE)
    assert (result["episodes"], result["failed_episodes"]) == (1, 1)
    first, second = (x["messages"] for x in result["records"])
    assert first[:2] == [said("system", "Plan."), said("user", "B?")]
    assert second[:4] == [*first[:2], first[2] | {"weight": 0}, said("user", "Done.")]
    with pytest.raises(UsageError, match="layout=labels"):
        arl.collect(toy_folder, env, tasks, layout="pairs")


def test_rounds_resume_inside_a_round_and_report_an_empty_one(
    toy_folder, tmp_path, monkeypatch, caplog
):
    gathered, fits, fit = [], [], rounds.supervise

    def gather(round):
        gathered.append((round.number, round.model))
        return [{"prompt": "?", "completion": "a" * round.number}] * (0 if round.number == 2 else 3)

    def fit_and_count(model, **settings):
        fits.append((model, len(settings["tasks"]), settings["steps"]))
        if len(fits) == 2:
            fit(model, **settings | {"steps": 1})
            raise KeyboardInterrupt
        return fit(model, **settings)

    monkeypatch.setattr(rounds, "supervise", fit_and_count)
    options = QUICK | {"run_dir": tmp_path, "accumulate": True, "prompts_per_step": 2}
    options["score"] = lambda model: {"of": model}
    with pytest.raises(KeyboardInterrupt):
        arl.train_in_rounds(toy_folder, gather, **options)
    summaries = arl.train_in_rounds(toy_folder, gather, **options)

    first, third = (str(tmp_path / f"round-{number}/policy/fit") for number in (1, 3))
    assert gathered == [(1, str(toy_folder)), (2, first), (3, first)]
    assert fits == [(str(toy_folder), 1, 2), (first, 2, 3), (first, 2, 3)]
    assert [(x["records"], x["scores"]["of"]) for x in summaries] == [
        (3, first),
        (0, first),
        (3, third),
    ]
    assert "Round 2 has no records" in caplog.text
    with pytest.raises(UsageError, match=r"`epochs` was 1\.0 and is now 2"):
        arl.train_in_rounds(toy_folder, gather, epochs=2, **options)
    with pytest.raises(UsageError, match="holds something else"):
        arl.train_in_rounds(toy_folder, gather, **options | {"run_dir": tmp_path / "round-1"})


@pytest.mark.slow
def test_the_command_runs_rounds_on_the_models_own_task(warm, tmp_path):
    flags = ENGINE | {"model": warm, "run_dir": tmp_path, "prompts": 8, "limit": 8, "restart": True}
    result = agentrl("rounds", rounds=2, layout="labels", **flags)
    assert [(x["records"], x["scores"]["n"]) for x in result["rounds"]] == [(32, 8), (32, 8)]
    second = tmp_path / "round-2/policy"
    assert lines(second / "records.jsonl") != lines(tmp_path / "round-1/policy/records.jsonl")
    assert [x["loss"] for x in metrics_of(second / "fit")][::4] == [pytest.approx(0.5)]
    settings = (second / "fit/config.flags").read_text().splitlines()
    assert {f"--model={warm}", "--env=lookup", "--learning_rate=1e-06"} <= set(settings)
    assert agentrl("rounds", rounds=2, layout="labels", **flags) == result


def test_a_merge_is_the_weighted_sum(tmp_path, capsys, warm):
    a, b, base = params = [toys.random_params(seed) for seed in range(3)]
    for name, each in zip("abc", params, strict=True):
        (tmp_path / name).mkdir()
        toys.write_folder(tmp_path / name, params=each)
    models = [str(tmp_path / "a"), str(tmp_path / "b")]
    agentrl("merge", *models, output=tmp_path / "mean")
    wanted = jax.tree.map(lambda a, b: (a + b) / 2, a, b)
    chex.assert_trees_all_close(weights(tmp_path / "mean"), wanted, atol=1e-6)
    agentrl("merge", *models, output=tmp_path / "sum", shares="1,0.5", base=tmp_path / "c")
    wanted = jax.tree.map(lambda a, b, base: base + (a - base) + (b - base) / 2, a, b, base)
    chex.assert_trees_all_close(weights(tmp_path / "sum"), wanted, atol=1e-6)
    card = (tmp_path / "sum/README.md").read_text()
    assert '{"model": "c", "share": -0.5}' in card and str(tmp_path) not in card

    output = {"output": tmp_path / "refused"}
    assert "pass a --base" in refusal(capsys, "merge", *models, shares="1,1", **output)
    assert "each of the 2" in refusal(capsys, "merge", *models, shares="1", **output)
    assert "differ in their shape" in refusal(capsys, "merge", models[0], str(warm), **output)
    assert not output["output"].exists()


def test_a_run_merges_with_a_folder_and_keeps_a_task_that_all_share(warm, tmp_path):
    export = arl.export(warm, tmp_path / "export")["output"]
    arl.merge([warm, export], tmp_path / "merged")
    chex.assert_trees_all_close(weights(tmp_path / "merged"), weights(warm), atol=1e-7)
    assert json.loads((tmp_path / "merged/agent.json").read_text())["flags"]["env"] == "lookup"
