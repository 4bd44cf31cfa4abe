"""The prompts and reward of w1, for the peers' drivers."""

import random
import zlib

WORDS = (
    "the river town keeps a small market where people trade bread fish salt and"
    " wood every morning before they walk home over an old stone bridge"
).split()


def make_prompt(tokenizer, length, seed):
    """Text of exactly `length` tokens, the first of them BOS."""
    rng = random.Random(seed)
    text = tokenizer.bos_token + "".join(" " + rng.choice(WORDS) for _ in range(length))
    ids = tokenizer.encode(text, add_special_tokens=False)[:length]
    text = tokenizer.decode(ids)
    assert len(ids) == length and tokenizer.encode(text, add_special_tokens=False) == ids
    return text


def reward(prompts, completions, **_):
    """Free to compute and varied, so that advantages are not zero."""
    return [zlib.crc32(c.encode()) / 2**32 for c in completions]
