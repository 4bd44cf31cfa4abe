"""`--env=sokoban`: generated puzzles in which boxes are pushed onto goals."""

import collections
import functools
import random
from collections.abc import Iterator
from typing import NamedTuple

from agentrl_jax.base.errors import UsageError
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.builtin.splits import belongs
from agentrl_jax.envs.environment import Environment, Move
from agentrl_jax.envs.worlds import ACTION, Step

Cell = complex  # column + row × i
MOVES = {"up": -1j, "down": 1j, "left": -1 + 0j, "right": 1 + 0j}
_INSTRUCTION = (
    "Push every box onto a goal. You cannot pull.\n"
    "# wall, _ floor, O goal, X box, * box on a goal, P you, + you on a goal"
)
_MOVE_COST, _BOX_REWARD, _SOLVED_REWARD = 0.1, 1.0, 10.0
_WALL_SHARE = 0.15
_ATTEMPTS = 20_000


class Board(NamedTuple):
    floor: frozenset[Cell]
    goals: frozenset[Cell]
    boxes: frozenset[Cell]
    player: Cell

    @classmethod
    def parse(cls, text: str) -> "Board":
        rows = enumerate(text.strip().replace(" ", "").split("\n"))
        marks = {complex(x, y): mark for y, row in rows for x, mark in enumerate(row)}
        floor, goals, boxes, players = (
            frozenset(cell for cell, mark in marks.items() if mark in kinds)
            for kinds in ("_OX*P+", "O*+", "X*", "P+")
        )
        if len(players) != 1 or len(boxes) != len(goals) or set(marks.values()) - set("#_OX*P+"):
            raise UsageError(f"{text!r:.80} is no board with one P and a goal for each box.")
        return cls(floor, goals, boxes, *players)

    def draw(self) -> str:
        def mark(cell: Cell) -> str:
            marks = "P+" if cell == self.player else "X*" if cell in self.boxes else "_O"
            return marks[cell in self.goals] if cell in self.floor else "#"

        width = int(max(cell.real for cell in self.floor)) + 2
        height = int(max(cell.imag for cell in self.floor)) + 2
        rows = ((mark(complex(x, y)) for x in range(width)) for y in range(height))
        return "\n".join(map(" ".join, rows))

    def after(self, move: str) -> "Board":
        ahead, beyond = self.player + MOVES[move], self.player + 2 * MOVES[move]
        if ahead in self.boxes and beyond in self.floor and beyond not in self.boxes:
            return self._replace(player=ahead, boxes=self.boxes - {ahead} | {beyond})
        return self._replace(player=ahead) if ahead in self.floor - self.boxes else self

    def solution(self, most_moves: int) -> tuple[str, ...] | None:
        """A shortest one."""
        queue, seen = collections.deque[tuple[Board, tuple[str, ...]]]([(self, ())]), {self}
        while queue:
            board, moves = queue.popleft()
            if board.boxes == board.goals:
                return moves
            for move in MOVES if len(moves) < most_moves else ():
                if (later := board.after(move)) not in seen:
                    seen.add(later)
                    queue.append((later, (*moves, move)))
        return None


class Sokoban:
    """A task's question is its board."""

    def reset(self, task: Task, seed: int) -> str:
        self._board = Board.parse(task.question)
        return ""

    def step(self, action: str) -> Step:
        """Moves you one cell: up, down, left or right."""
        if (move := action.strip().lower()) not in MOVES:
            return Step(f"That is no move.\n{self._board.draw()}", -_MOVE_COST, invalid=True)
        before, board = self._board, self._board.after(move)
        self._board, solved = board, board.boxes == board.goals
        placed = len(board.boxes & board.goals) - len(before.boxes & board.goals)
        reward = _BOX_REWARD * placed + _SOLVED_REWARD * solved - _MOVE_COST
        return Step(board.draw(), reward, done=solved, solved=solved)


def sokoban(size: int = 6, boxes: int = 1, moves: int = 5, rebuild: bool = False) -> Environment:
    """Boards of `size` × `size`, walls included, that can be solved within `moves`.

    With `rebuild`, each turn sees only the present board.
    """
    if not (5 <= size <= 12 and 1 <= boxes <= min(4, moves) and moves <= 30):
        raise UsageError("Sokoban takes a size of 5 to 12, 1 to 4 boxes, and up to 30 moves.")

    def demonstrate(task: Task, rng: random.Random) -> Iterator[Move]:
        for move in Board.parse(task.question).solution(moves) or ():
            yield Move(ACTION, {ACTION: move})

    return Environment(
        instruction=_INSTRUCTION,
        world=Sokoban,
        context=(lambda task, episode: episode.texts("tool")[-1]) if rebuild else None,
        generate=functools.partial(_generate, size, boxes, moves),
        demonstrate=demonstrate,
    )


def _generate(size: int, boxes: int, moves: int, name: str) -> Task:
    """Walks backwards from a solved board, and pulls any box that it walks away from."""
    rng, inner = random.Random(name), range(1, size - 1)
    for _ in range(_ATTEMPTS):
        cells = [complex(x, y) for x in inner for y in inner if rng.random() > _WALL_SHARE]
        if len(cells) <= boxes:
            continue
        player, *goals = rng.sample(cells, 1 + boxes)
        floor, placed = frozenset(cells), frozenset(goals)
        for step in rng.choices(list(MOVES.values()), k=moves):
            if player + step in floor - placed:
                if player - step in placed:
                    placed = placed - {player - step} | {player}
                player += step
        board = Board(floor, frozenset(goals), placed, player)
        if not placed & board.goals and belongs(name, board.draw()):
            return Task(board.draw(), source=f"{len(board.solution(moves) or ())}_moves")
    raise UsageError(f"No board with {boxes} boxes needs only {moves} moves. Allow more moves.")
