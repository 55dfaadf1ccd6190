"""Tells a real win from noise, by measuring two models in turn."""

from collections.abc import Callable

_ROUNDS, _LOSSES_ALLOWED = 12, 1
"""Of two equal models, the challenger wins all these rounds but one in 3 duels of 1,000."""

_CLEAR_ROUNDS, _CLEAR_GAP = 3, 2
"""A duel ends early if the gap between the two is so many times the wider of their spreads."""


def challenger_wins(
    champion: list[float],
    challenger: list[float],
    again: Callable[[list[float]], None],
    has_time: Callable[[], bool],
) -> bool:
    """Whether the challenger's figures stay below the champion's when both are measured anew.

    `again` adds a figure to the list that it is given. Figures that repeat exactly, as counts and
    compilers' estimates do, settle it in one round. A duel that runs out of time is lost.
    """
    losses = 0
    for turn in range(1, _ROUNDS + 1):
        for figures in (champion, challenger) if turn % 2 else (challenger, champion):
            again(figures)
        losses += challenger[-1] >= champion[-1]
        recent = champion[-turn - 1 :]
        spread = max(max(each) - min(each) for each in (recent, challenger))
        gap = min(recent) - max(challenger)
        if gap > _CLEAR_GAP * spread and (turn >= _CLEAR_ROUNDS or not spread):
            return True
        if losses > _LOSSES_ALLOWED or not has_time():
            return False
    return True
