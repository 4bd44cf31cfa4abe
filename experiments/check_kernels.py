"""Compares each attention kernel, on this machine's GPU or TPU, with the plain XLA that CPUs run.

    python experiments/check_kernels.py

It prints the relative errors as JSON.
"""

import dataclasses
import json
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from agentrl_jax.models.description import Attention
from agentrl_jax.models.layers import paged_attention as paged
from agentrl_jax.models.layers.experts import mix
from agentrl_jax.models.layers.rope import Rope
from agentrl_jax.models.layers.tree_attention import tree_attention
from agentrl_jax.parallel.hardware import Chip, local_chip
from agentrl_jax.parallel.replicas import unstack
from agentrl_jax.tree.packing import pack
from agentrl_jax.tree.tree import Node, Tree

TOLERANCE = {"float32": 1e-4, "bfloat16": 2e-2}
KV_HEADS, GROUP = 3, 3


def tree_error(chip: Chip, dtype: str, head: int, window: int | None) -> float:
    """The largest relative error in the output and the three gradients, on a random tree."""
    rng = np.random.default_rng(0)
    nodes = {i: Node(parent) for i, parent in enumerate([-1, 0, 0, 1, 1, 2, 2, 0])}
    for i, size in enumerate((200, 90, 300, 1, 270, 40, 70, 110)):
        nodes[i].add_sampled([i] * size, [0.0] * size)  # Equal tokens would be merged.
    (packed,) = unstack(pack([Tree.build(nodes, len(nodes))], budget=1100).sequences[0])
    q, k, v = _inputs(rng, len(packed.tokens), head)
    cotangent = rng.normal(size=q.shape).astype(np.float32)

    def run(chip: Chip | None) -> tuple:
        def attend(*qkv: jax.Array) -> jax.Array:
            return tree_attention(
                *qkv,
                packed.subtree_end,
                window=window and (packed.positions, window),
                dtype=dtype,
                chip=chip,
            )

        out, backward = jax.vjp(attend, q, k, v)
        return out, backward(cotangent)

    return _error(*(jax.jit(run, static_argnums=0)(which) for which in (chip, None)))


def paged_error(chip: Chip, dtype: str, chunk: int, head: int, window: int | None) -> float:
    """The same for `chunk` new tokens on two paths that share pages, with an idle slot between."""
    rng, shared, ends = np.random.default_rng(0), 256, {0: 630, 2: 261}
    earlier, new = np.full((3, 640), paged.NO_POSITION), np.full((4, chunk), paged.NO_POSITION)
    earlier[0, : ends[0]] = range(ends[0])
    earlier[2, : ends[2] - shared] = range(shared, ends[2])
    for slot, end in ends.items():
        new[slot] = end + np.arange(chunk)
    calls = [(_inputs(rng, where.size, head), where) for where in (earlier, new)]
    spec = Attention(heads=KV_HEADS, kv_heads=KV_HEADS, head_size=head, scale=1, rope=Rope())

    def run(chip: Chip) -> jax.Array:
        entries = 1024 // chip.page
        tables = np.random.default_rng(0).permutation(4 * entries).reshape(4, entries)
        tables[2, : shared // chip.page] = tables[0, : shared // chip.page]
        cache = paged.empty_pages(spec, tables.size, dtype, chip)
        for qkv, where in calls:
            out, cache = paged.paged_attention(
                *qkv,
                cache,
                window,
                tables=tables[: len(where)],
                positions=where,
                dtype=dtype,
                chip=chip,
            )
        return out[np.flatnonzero(new != paged.NO_POSITION)]

    plain = dataclasses.replace(chip, kernels=None)
    return _error(*(jax.jit(run, static_argnums=0)(which) for which in (chip, plain)))


def experts_error(chip: Chip, dtype: str, tokens: int) -> float:
    """The same for a mixture of 16 experts, in its output and its four gradients."""
    rng = np.random.default_rng(0)
    experts = jnp.array(rng.random((tokens, 16)).argsort(axis=1)[:, :4])
    shapes = (tokens, 256), (tokens, 4), (16, 384, 256), (16, 256, 192), (tokens, 256)
    *inputs, cotangent = (jnp.float32(rng.normal(0, 0.3, shape)) for shape in shapes)

    def run(chip: Chip) -> Any:
        def mixed(x: Any, weights: Any, gate_up: Any, down: Any) -> jax.Array:
            settings = {"activation": jax.nn.silu, "dtype": dtype, "chip": chip}
            return mix(x, experts, weights, gate_up=gate_up, down=down, **settings)

        out, pull_back = jax.vjp(mixed, *inputs)
        return out, pull_back(cotangent)

    plain = dataclasses.replace(chip, kernels=None)
    return _error(*(jax.jit(run, static_argnums=0)(which) for which in (chip, plain)))


def _inputs(rng: np.random.Generator, tokens: int, head: int) -> tuple[jax.Array, ...]:
    q = rng.normal(size=(tokens, KV_HEADS, GROUP, head)) * 2 / np.sqrt(head)
    return tuple(jnp.float32(x) for x in (q, *rng.normal(size=(2, tokens, KV_HEADS, head))))


def _error(got: Any, wanted: Any) -> float:
    errors = jax.tree.map(lambda a, b: np.linalg.norm(a - b) / np.linalg.norm(b), got, wanted)
    return float(np.max(jax.tree.leaves(errors)))


def main() -> None:
    chip = local_chip()
    if not chip.kernels:
        sys.exit(f"JAX found a {jax.devices()[0].device_kind}, which runs no kernels.")
    errors, wrong = {}, []
    # The last is like Gemma's.
    cases = [("float32", 64, None), ("bfloat16", 128, None), ("bfloat16", 256, 100)]
    for dtype, head, window in cases:
        by_kernel = {
            "tree": tree_error(chip, dtype, head, window),
            "decode": paged_error(chip, dtype, 1, head, window),
            "prefill": paged_error(chip, dtype, 32, head, window),
        }
        for kernel, error in by_kernel.items():
            name = f"{kernel}, {dtype}, heads of {head}"
            errors[name] = error
            if not error < TOLERANCE[dtype]:
                wrong.append(name)
    for tokens in (8, 600):
        name = f"experts, bfloat16, {tokens} tokens"
        errors[name] = experts_error(chip, "bfloat16", tokens)
        if not errors[name] < TOLERANCE["bfloat16"]:
            wrong.append(name)
    print(json.dumps(errors))
    if wrong:
        sys.exit(f"A kernel is wrong: {'; '.join(wrong)}. AGENTRL_KERNELS=0 trains without them.")


if __name__ == "__main__":
    main()
