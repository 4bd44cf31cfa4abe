"""Times workload w2 as 22 flat rows in transformers, and prints one JSON line.

Each turn is one call of `generate`. The rollout is timed twice: with the KV cache kept between the
turns, which is what `step_s` counts, and without. The update needs logits only at sampled tokens.
"""

import argparse
import json
import resource
import statistics
import time

import torch
from transformers import AutoModelForCausalLM, DynamicCache

ROWS, PROMPT, TURNS, TURN, OBSERVATION = 22, 256, 4, 32, 128
SAMPLED = torch.tensor(
    [PROMPT + turn * (TURN + OBSERVATION) + i for turn in range(TURNS) for i in range(TURN)]
)


@torch.no_grad()
def rollout(model, rows, keep_cache):
    vocabulary = model.config.vocab_size
    tokens = torch.randint(vocabulary, (1, PROMPT)).repeat(rows, 1)
    cache = DynamicCache(config=model.config) if keep_cache else None
    for turn in range(TURNS):
        if turn:
            tokens = torch.cat([tokens, torch.randint(vocabulary, (rows, OBSERVATION))], 1)
        tokens = model.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            past_key_values=cache,
            do_sample=True,
            temperature=1.0,
            top_k=0,
            top_p=1.0,
            min_new_tokens=TURN,
            max_new_tokens=TURN,
        )
    assert tokens.shape == (rows, SAMPLED[-1] + 1)
    return tokens


def update(model, optimizer, tokens, micro_batch):
    advantages = torch.randn(len(tokens), 1)
    for rows, advantage in zip(
        tokens.split(micro_batch), advantages.split(micro_batch), strict=True
    ):
        logits = model(rows, logits_to_keep=SAMPLED - 1, use_cache=False).logits
        logprobs = logits.float().log_softmax(-1).gather(-1, rows[:, SAMPLED, None])[..., 0]
        ratio = (logprobs - logprobs.detach()).exp()
        loss = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(0.997, 1.004))
        (loss.mean(1).sum() / len(tokens)).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def timed(function, *arguments):
    began = time.perf_counter()
    return function(*arguments), time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--micro-batch", type=int, default=2, help="rows per backward pass")
    parser.add_argument("--steps", type=int, default=1, help="after a warm-up on one micro-batch")
    args = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=getattr(torch, args.dtype))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    update(model, optimizer, rollout(model, args.micro_batch, True), args.micro_batch)
    times = {"rollout_without_cache_s": [], "rollout_s": [], "update_s": [], "step_s": []}
    for _ in range(args.steps):
        _, without_cache = timed(rollout, model, ROWS, False)
        tokens, with_cache = timed(rollout, model, ROWS, True)
        _, updating = timed(update, model, optimizer, tokens, args.micro_batch)
        seconds = without_cache, with_cache, updating, with_cache + updating
        for series, value in zip(times.values(), seconds, strict=True):
            series.append(round(value, 2))
    peak = round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, 2)
    medians = {name: statistics.median(series) for name, series in times.items()}
    print(json.dumps({**vars(args), **medians, "peak_rss_gib": peak, "per_step": times}))


if __name__ == "__main__":
    main()
