"""Keeping generated puzzles for evaluation apart from those for training."""

import zlib


def belongs(name: str, puzzle: str) -> bool:
    """Whether a task of this name may be this puzzle. One in four is for evaluation only."""
    is_held_out = zlib.crc32(puzzle.encode()) % 4 == 0
    return name.startswith("eval/") == is_held_out


def seed_for(name: str) -> int:
    """A seed below 2³¹ for the task with this name. Those for evaluation have the upper half."""
    half = 2**30
    seed = zlib.crc32(name.encode()) % half
    return half + seed if name.startswith("eval/") else seed
