"""Run folders with chosen contents, for the report."""

from agentrl_jax.runs.folder import RunFolder, write_lines

MARKUP = '</script><img src=x onerror="window.ran=1"><b>{{7*7}}</b><!--'
HEALTHY = {
    "reward": 0.5,
    "entropy": 1.0,
    "equal_reward_trees": 0.3,
    "logprob_gap": 1e-6,
    "sampled_tokens": 100,
    "tool_calls": 7,
    "step_s": 2.0,
    "tool_failures": 0,
}


def write_run(path, records, seed=0, answers=None, **flags):
    """`answers` maps each source to its questions' exact matches."""
    run, flags = RunFolder(path), {"seed": seed, "dtype": "float32", "run_dir": path} | flags
    run.begin("train", "".join(f"--{name}={value}\n" for name, value in flags.items()))
    write_lines(run.metrics, ({"step": i} | HEALTHY | own for i, own in enumerate(records, 1)))
    if answers:
        scored = [(source, em) for source, own in answers.items() for em in own]
        rows = (
            {"task": i, "source": s, "question": f"q{i}", "scores": {"em": em}, "tool_calls": i}
            for i, (s, em) in enumerate(scored)
        )
        run.add_predictions(len(records), rows)
    return run


def tree(text="Lima"):
    """A search, then a right and a wrong answer; and a chain that answers at once."""

    def node(id_, parent, sampled, given, entropy, advantage, reward=None):
        parts = [{"sampled": True, "text": sampled}, {"sampled": False, "text": given}]
        numbers = {"entropy": entropy, "value": 0.0, "advantage": advantage, "reward": reward}
        rest = {"turn_reward": 0.0, "fresh": False, "end": None if reward is None else "finished"}
        return (
            {"id": id_, "parent": parent, "parts": [p for p in parts if p["text"]]} | numbers | rest
        )

    nodes = [
        node(0, None, "", "Capital?", 0, 0),
        node(1, 0, "<search>Peru</search>", f"<result>{text}</result>", 0.5, 0.25),
        node(2, 1, f"<answer>{text}</answer>", "", 0.2, 1.0, 1.0),
        node(3, 1, "<answer>Cusco</answer>", "", 0.6, -0.5, 0.0),
        node(4, 0, "Quito", "", 1.5, -1.0, -1.0),
    ]
    return {"question": f"Capital? {text}", "answers": [text], "nodes": nodes}
