"""What a compiled decode program moves without need, read from its HLO text."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax

_COMPUTATION = re.compile(r"^(?:ENTRY )?%([\w.\-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"%([\w.\-]+) = (.*?) ([a-z][\w\-]*)\((.*)")
_ARRAY = re.compile(r"[a-z]+(\d+)\[([\d,]*)\]")
_NAME = re.compile(r"%([\w.\-]+)")
_CALLED = re.compile(r"(?:body|condition|calls|to_apply)=%([\w.\-]+)")
_PASSING_ON = ("parameter", "get-tuple-element", "bitcast", "tuple", "while", "call", "opt-barrier")


class _Instruction(NamedTuple):
    """`shape` and `size`, in bytes, are those of the largest array in its result."""

    name: str
    op: str
    shape: tuple[int, ...]
    size: int
    operands: list[str]
    called: list[str]
    is_product: bool


def audit_decode(hlo: str, weights: Any, cache: Any) -> dict[str, float]:
    """Counts copies of the KV pool, and the weights that the decode loop rewrites at each step.

    Args:
      hlo: the optimised program.
      weights, cache: the shapes of one device's arrays.

    Returns:
      "pool_copies", and "weight_traffic": the bytes of weights that a step moves, over their size.
      That is 1 if it only reads them. Gathering or joining them adds a write and another read.
    """
    computations = {name: list(_parse(body)) for name, body in _COMPUTATION.findall(hlo)}
    pool_sizes = {_bytes(pool) for pool in jax.tree.leaves(cache)}
    pool_copies = sum(
        instruction.size in pool_sizes and instruction.op in ("copy", "copy-start", "transpose")
        for instructions in computations.values()
        for instruction in instructions
    )
    read = {name: x for name, x in weights.items() if not name.startswith("embed_tokens")}
    matrices = [x for x in jax.tree.leaves(read) if x.ndim >= 2]
    shapes = {matrix.shape for matrix in matrices}
    rewritten = sum(_rewritten(computations[name], shapes) for name in _in_loops(computations))
    traffic = 1 + 2 * rewritten / sum(map(_bytes, matrices))
    return {"pool_copies": pool_copies, "weight_traffic": round(traffic, 3)}


def _parse(body: str) -> Iterator[_Instruction]:
    for name, result, op, rest in _INSTRUCTION.findall(body):
        arrays = [(0, ())]
        for bits, dimensions in _ARRAY.findall(result):
            shape: Any = tuple(int(n) for n in dimensions.split(",") if n)
            arrays.append((math.prod(shape) * int(bits) // 8, shape))
        size, shape = max(arrays)
        operands = _NAME.findall(rest.partition("), ")[0])
        is_product = op in ("dot", "custom-call") or "gemm" in name or "kind=kCustom" in rest
        yield _Instruction(name, op, shape, size, operands, _CALLED.findall(rest), is_product)


def _in_loops(computations: Mapping[str, list[_Instruction]]) -> set[str]:
    """The computations that loops run, but for the insides of fusions, which write no memory."""
    loops = [x for instructions in computations.values() for x in instructions if x.op == "while"]
    to_visit = [name for loop in loops for name in loop.called]
    found = set()
    while to_visit:
        name = to_visit.pop()
        if name not in found:
            found.add(name)
            to_visit += [y for x in computations[name] if x.op != "fusion" for y in x.called]
    return found


def _rewritten(instructions: list[_Instruction], weight_shapes: set[tuple[int, ...]]) -> int:
    """The bytes that are written by instructions which take a weight, and make one no smaller."""
    weight_sizes: dict[str, int] = {}
    total = 0
    for x in instructions:
        taken = [weight_sizes[name] for name in x.operands if name in weight_sizes]
        is_input = x.op in ("parameter", "get-tuple-element") and x.shape in weight_shapes
        if is_input or (x.op == "bitcast" and taken):
            weight_sizes[x.name] = x.size
        elif taken and x.size >= min(taken) and x.op not in _PASSING_ON and not x.is_product:
            total += x.size
    return total


def _bytes(array: Any) -> int:
    return math.prod(array.shape) * array.dtype.itemsize
