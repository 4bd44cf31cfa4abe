"""Tabular counterfactual regret minimisation, for small zero-sum games of two players.

A game is a tree. A leaf is the first player's payoff, a list is a uniform draw among subtrees, and
a `Choice` is a player's move.
"""

import itertools
from typing import NamedTuple

import numpy as np


class Choice(NamedTuple):
    """`knows` is equal for the states that the player cannot tell apart."""

    player: int
    knows: object
    subtrees: list


def solve(game, iterations):
    """The average strategy, by what a player knows. Each plays in proportion to positive regret."""
    regrets, totals = {}, {}

    def walk(node, reach, strategies):
        """`reach` has the chances that each player, and luck, give to getting here."""
        if isinstance(node, list):
            thinned = reach * [1, 1, 1 / len(node)]
            return np.mean([walk(subtree, thinned, strategies) for subtree in node])
        if not isinstance(node, Choice):
            return node
        strategy = strategies.get(node.knows, _proportions(np.zeros(len(node.subtrees))))
        is_own = np.arange(3) == node.player
        reached = [reach * np.where(is_own, chance, 1) for chance in strategy]
        values = np.array(list(map(walk, node.subtrees, reached, itertools.repeat(strategies))))
        gains = (values - strategy @ values) * (-1 if node.player else 1)
        regrets[node.knows] = regrets.get(node.knows, 0) + reach[~is_own].prod() * gains
        totals[node.knows] = totals.get(node.knows, 0) + reach[node.player] * strategy
        return strategy @ values

    for _ in range(iterations):
        walk(game, np.ones(3), {knows: _proportions(x) for knows, x in regrets.items()})
    return {knows: _proportions(total) for knows, total in totals.items()}


def value(node, strategies):
    """The first player's expected payoff."""
    if isinstance(node, list):
        return np.mean([value(subtree, strategies) for subtree in node])
    if not isinstance(node, Choice):
        return node
    return strategies[node.knows] @ [value(subtree, strategies) for subtree in node.subtrees]


def matrix_game(payoffs):
    """Both move at once."""
    return Choice(0, "row", [Choice(1, "column", list(row)) for row in payoffs])


def kuhn_poker():
    """Three cards, an ante of 1 and one bet of 1. Its value is −1/18."""

    def dealt(first, second):
        showdown = 1 if first > second else -1
        answer = Choice(0, (first, "checked, then a bet"), [-1, 2 * showdown])
        after_check = Choice(1, (second, "a check"), [showdown, answer])
        after_bet = Choice(1, (second, "a bet"), [1, 2 * showdown])
        return Choice(0, (first, "nothing"), [after_check, after_bet])

    return list(itertools.starmap(dealt, itertools.permutations(range(3), 2)))


def _proportions(weights):
    weights = np.maximum(weights, 0)
    return weights / weights.sum() if weights.any() else np.full(len(weights), 1 / len(weights))
