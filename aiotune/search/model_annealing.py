"""Finds the points that a model likes best in a space too large to score whole."""

from collections.abc import Callable, Sequence
from random import Random

import numpy as np

from aiotune.search.features import MAX_TABULATED
from aiotune.search.knob_rules import KnobPoint
from aiotune.search.knob_space import KnobSpace
from aiotune.search.protocols import Features
from aiotune.search.surrogate.gp import Array

_NEAR_SHARE = 0.6
_WIDENED = 6


def anneal(
    space: KnobSpace,
    score: Callable[[Features], Array],
    starts: Sequence[KnobPoint],
    steps: int,
    rng: Random,
) -> dict[KnobPoint, float]:
    """Run a chain from each start, all in step, towards high scores. Gives each point scored.

    A step changes one knob of each chain. One that breaks a constraint leaves the chain in place.
    """
    encoder, chains = space.encoder, np.arange(len(starts))
    random = np.random.default_rng(rng.getrandbits(64))
    palettes = [_palette(space, at, starts, rng) for at in encoder.varied]
    tables = [encoder.table(*pair) for pair in zip(encoder.varied, palettes, strict=True)]
    sizes = np.array([len(palette) for palette in palettes])
    picks = np.array(
        [
            [palette.index(start[at]) for start in starts]
            for at, palette in zip(encoder.varied, palettes, strict=True)
        ]
    )
    points = list(starts)
    scores = np.array(score(encoder.look_up(tables, picks, points)), float)
    found = dict(zip(points, scores.tolist(), strict=True))
    hottest = (scores.max() - np.median(scores)) / 4
    odds = np.log(sizes + 1) / np.log(sizes + 1).sum()
    for step, knobs in enumerate(random.choice(len(sizes), (steps, len(starts)), p=odds)):
        near, side, far, luck = random.random((4, len(starts)))
        size = sizes[knobs]
        strides = np.where(side < 0.5, -1, 1) * np.maximum(size / 4, 1) ** far
        jumps = np.where(near < _NEAR_SHARE, strides, 1 + far * (size - 1))
        targets = (picks[knobs, chains] + jumps.astype(np.intp)) % size
        children = [
            space.rules.moved(point, encoder.varied[knob], palettes[knob][target])
            for point, knob, target in zip(points, knobs.tolist(), targets.tolist(), strict=True)
        ]
        valid = [child for child in children if child is not None]
        if not valid:
            continue
        movers = np.flatnonzero([child is not None for child in children])
        moved = picks[:, movers]
        moved[knobs[movers], np.arange(len(movers))] = targets[movers]
        news = score(encoder.look_up(tables, moved, valid))
        found.update(zip(valid, news.tolist(), strict=True))
        temperature = hottest * (1 - step / steps) ** 2
        taken = np.flatnonzero(news >= scores[movers] + temperature * np.log1p(-luck[movers]))
        picks[:, movers[taken]], scores[movers[taken]] = moved[:, taken], news[taken]
        for chain, at in zip(movers[taken].tolist(), taken.tolist(), strict=True):
            points[chain] = valid[at]
    return found


def _palette(space: KnobSpace, at: int, starts: Sequence[KnobPoint], rng: Random) -> Sequence[int]:
    """The positions that the chains may give a knob: all, or of many those around the starts.

    Chains hold indices into palettes, since a position may not fit in 64 bits.
    """
    size = list(space.knobs.values())[at].size
    if size <= MAX_TABULATED:
        return range(size)
    held = list(dict.fromkeys(start[at] for start in starts))
    around = (space.moves.alternatives(at, position, rng) for position in held[:_WIDENED])
    return sorted(set(held).union(*around))
