"""Tells a real win from noise, by measuring two models in turn."""

_ROUNDS, _LOSSES_ALLOWED = 12, 1
"""Of two equal models, the challenger wins all these rounds but one in 3 duels of 1,000."""

_CLEAR_ROUNDS, _CLEAR_GAP = 3, 2
"""A duel ends early if the gap between the two is so many times the wider of their spreads."""


def challenger_wins(champion: list[float], challenger: list[float]) -> bool | None:
    """Whether the challenger's figures stay below the champion's, or None if it takes more rounds.

    Each list has the figure from before the duel, and then one for each round. Figures that repeat
    exactly, as counts and compilers' estimates do, settle it in one round.
    """
    rounds = len(challenger) - 1
    spread = max(max(each) - min(each) for each in (champion, challenger))
    gap = min(champion) - max(challenger)
    if gap > _CLEAR_GAP * spread and (rounds >= _CLEAR_ROUNDS or not spread):
        return True
    if sum(new >= old for old, new in zip(champion[1:], challenger[1:])) > _LOSSES_ALLOWED:
        return False
    return True if rounds == _ROUNDS else None
