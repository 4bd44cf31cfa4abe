"""The preset `trace` on `lookup`, whose questions have one to three hops.

The check: more trees have both outcomes. Without the mechanism the predictor stays at ½, so the
same budget is spread evenly.
"""

from harness import Watch, evaluate, main, mean_of, warm_start, with_stages

import agentrl_jax as arl


def measure(trial):
    env = arl.make_env("lookup")
    model = warm_start("lookup", env, steps=600, max_turns=4)
    predictor = {} if trial.is_on else {"predictor_rate": 0}
    method = arl.preset("trace", clip_low=0.2, clip_high=0.2, stage_args=predictor)
    method = with_stages(method, Watch(lambda batch: {"trees": len(batch)}))
    records = trial.train(model, env, method, steps=12, max_turns=4, learning_rate=1e-4)
    gain = evaluate(trial.folder, env, max_turns=4)["em"] - evaluate(model, env, max_turns=4)["em"]
    later = records[4:]
    return {
        "mixed_trees": mean_of(later, "mixed_trees"),
        "trees": mean_of(later, "trees"),
        "gain": gain,
    }


def passes(mixed_trees, trees, gain):
    return mixed_trees > 0.75 and gain > 0


if __name__ == "__main__":
    main(measure, passes)
