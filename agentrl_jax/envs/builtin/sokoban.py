"""Sokoban: generated puzzles in which boxes are pushed onto goals."""

import collections
import functools
import random
from collections.abc import Iterator
from typing import NamedTuple

from agentrl_jax.base.errors import UsageError
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.builtin.splits import belongs
from agentrl_jax.envs.environment import Environment, Move
from agentrl_jax.envs.episode import Episode
from agentrl_jax.envs.worlds import ACTION, Step

Cell = complex  # column + row × i
MOVES = {"up": -1j, "down": 1j, "left": -1 + 0j, "right": 1 + 0j}
_INSTRUCTION = (
    "Push every box onto a goal. You cannot pull.\n"
    "# wall, _ floor, O goal, X box, * box on a goal, P you, + you on a goal"
)
_MOVE_COST = 0.1
_BOX_REWARD = 1.0
_SOLVED_REWARD = 10.0
_WALL_SHARE = 0.15
_ATTEMPTS = 20_000


class Board(NamedTuple):
    floor: frozenset[Cell]
    goals: frozenset[Cell]
    boxes: frozenset[Cell]
    player: Cell

    @classmethod
    def parse(cls, text: str) -> "Board":
        marks = {}
        for y, row in enumerate(text.strip().replace(" ", "").split("\n")):
            for x, mark in enumerate(row):
                marks[complex(x, y)] = mark

        def cells(kinds: str) -> frozenset[Cell]:
            return frozenset(cell for cell, mark in marks.items() if mark in kinds)

        goals = cells("O*+")
        boxes = cells("X*")
        players = list(cells("P+"))
        unknown_marks = set(marks.values()) - set("#_OX*P+")
        if len(players) != 1 or len(boxes) != len(goals) or unknown_marks:
            raise UsageError(f"{text!r:.80} is no board with one P and a goal for each box.")
        return cls(floor=cells("_OX*P+"), goals=goals, boxes=boxes, player=players[0])

    def draw(self) -> str:
        width = int(max(cell.real for cell in self.floor)) + 2
        height = int(max(cell.imag for cell in self.floor)) + 2
        rows = [" ".join(self._mark(complex(x, y)) for x in range(width)) for y in range(height)]
        return "\n".join(rows)

    def after(self, move: str) -> "Board":
        ahead = self.player + MOVES[move]
        beyond = ahead + MOVES[move]
        free = self.floor - self.boxes
        if ahead in free:
            return self._replace(player=ahead)
        if ahead in self.boxes and beyond in free:
            return self._replace(player=ahead, boxes=(self.boxes - {ahead}) | {beyond})
        return self

    def solution(self, most_moves: int) -> tuple[str, ...] | None:
        """A shortest one."""
        queue: collections.deque[tuple[Board, tuple[str, ...]]] = collections.deque([(self, ())])
        seen = {self}
        while queue:
            board, moves = queue.popleft()
            if board.boxes == board.goals:
                return moves
            if len(moves) >= most_moves:
                continue
            for move in MOVES:
                later = board.after(move)
                if later not in seen:
                    seen.add(later)
                    queue.append((later, (*moves, move)))
        return None

    def _mark(self, cell: Cell) -> str:
        if cell not in self.floor:
            return "#"
        is_goal = cell in self.goals
        if cell == self.player:
            return "+" if is_goal else "P"
        if cell in self.boxes:
            return "*" if is_goal else "X"
        return "O" if is_goal else "_"


class Sokoban:
    """A task's question is its board."""

    def reset(self, task: Task, seed: int) -> str:
        self._board = Board.parse(task.question)
        return ""

    def step(self, action: str) -> Step:
        """Moves you one cell: up, down, left or right."""
        move = action.strip().lower()
        if move not in MOVES:
            return Step(f"That is no move.\n{self._board.draw()}", -_MOVE_COST, invalid=True)
        before = self._board
        board = before.after(move)
        self._board = board
        solved = board.boxes == board.goals
        placed = len(board.boxes & board.goals) - len(before.boxes & board.goals)
        bonus = _SOLVED_REWARD if solved else 0.0
        reward = _BOX_REWARD * placed + bonus - _MOVE_COST
        return Step(board.draw(), reward, done=solved, solved=solved)


def sokoban(size: int = 6, boxes: int = 1, moves: int = 5, rebuild: bool = False) -> Environment:
    """Boards of `size` × `size`, walls included, that can be solved within `moves`.

    With `rebuild`, each turn sees only the present board.
    """
    for name, value in {"size": size, "boxes": boxes, "moves": moves}.items():
        if not isinstance(value, int):
            raise UsageError(f"`env_args`: {name} must be a whole number.")
    if not (5 <= size <= 12 and 1 <= boxes <= min(4, moves) and moves <= 30):
        raise UsageError("Sokoban takes a size of 5 to 12, 1 to 4 boxes, and up to 30 moves.")

    def demonstrate(task: Task, rng: random.Random) -> Iterator[Move]:
        for move in Board.parse(task.question).solution(moves) or ():
            yield Move(ACTION, {ACTION: move})

    return Environment(
        instruction=_INSTRUCTION,
        world=Sokoban,
        context=_present_board if rebuild else None,
        generate=functools.partial(_generate, size, boxes, moves),
        demonstrate=demonstrate,
    )


def _present_board(task: Task, episode: Episode) -> str:
    return episode.texts("tool")[-1]


def _generate(size: int, boxes: int, moves: int, name: str) -> Task:
    rng = random.Random(name)
    inner = range(1, size - 1)
    for _ in range(_ATTEMPTS):
        cells = [complex(x, y) for x in inner for y in inner if rng.random() > _WALL_SHARE]
        if len(cells) <= boxes:
            continue
        board = _scrambled(cells, boxes, moves, rng)
        if not board.boxes & board.goals and belongs(name, board.draw()):
            shortest = board.solution(moves) or ()
            return Task(board.draw(), source=f"{len(shortest)}_moves")
    raise UsageError(f"No board with {boxes} boxes needs only {moves} moves. Allow more moves.")


def _scrambled(cells: list[Cell], boxes: int, moves: int, rng: random.Random) -> Board:
    """Walks backwards from a solved board, and pulls any box that it walks away from."""
    player, *goals = rng.sample(cells, 1 + boxes)
    floor = frozenset(cells)
    placed = frozenset(goals)
    for step in rng.choices(list(MOVES.values()), k=moves):
        if player + step not in floor - placed:
            continue
        behind = player - step
        if behind in placed:
            placed = (placed - {behind}) | {player}
        player += step
    return Board(floor=floor, goals=frozenset(goals), boxes=placed, player=player)
