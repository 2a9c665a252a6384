"""Fits an additive model of log run time. It is apart so that numpy is imported only when needed.

Each trait may have a trend, if it is a number, and an effect for each value that recurs. A part is
kept only if it explains more than chance would, so traits without signal leave tasks in their order.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from bagflow_proto.v1.peer_pb2 import Term

Vector = NDArray[np.float64]
Sample = tuple[Sequence[int], Sequence[float]]  # the key and the number of each trait

# Rounds of backfitting: each part is fitted to what the others leave unexplained.
ROUNDS = 3
# How far beyond chance, in standard deviations, a part must be. The test is repeated at every fit.
EVIDENCE = 3.0
# A part that changes run times by less than about this share is not worth a change of order.
MIN_EFFECT = 0.03
# Residuals count up to this many typical ones (Huber), so that a few stragglers bend nothing.
OUTLIER = 3.0
# Keeps a forecast, which every beacon carries, at half a kB a trait.
MAX_KEYS = 64


class _Trend:
    """The effect of a trait that is a number: a slope on the better of two curves."""

    def __init__(self, numbers: Vector, least_scale: float) -> None:
        self.fitted = np.zeros(len(numbers))
        self._figures: tuple[float, float, float] | None = None
        self._curves = []
        known = ~np.isnan(numbers)
        sizes = np.abs(numbers[known])
        sizes = sizes[sizes > 2 * least_scale]
        # asinh is a logarithm above its scale and a line below: a power law, then exponential growth.
        for scale in (float(sizes.min()) / 2, float(sizes.max())) if len(sizes) else ():
            curve = np.arcsinh(numbers / scale)
            centre = float(curve[known].mean())
            curve = np.where(known, curve - centre, 0.0)
            if (squares := float((curve * curve).sum())) > 1e-8:
                self._curves.append((scale, centre, curve, squares))

    def fit(self, target: Vector) -> None:
        self.fitted, self._figures = np.zeros(len(target)), None
        count, total = len(target), float((target * target).sum())
        best = count * MIN_EFFECT**2
        for scale, centre, curve, squares in self._curves:
            slope = float((curve * target).sum()) / squares
            explained = slope * slope * squares
            if explained > best and _beats_chance(explained, 1, total - explained, count - 2):
                best, self.fitted, self._figures = explained, slope * curve, (scale, centre, slope)

    def write(self, term: Term) -> None:
        if self._figures:
            term.scale, term.centre, term.slope = self._figures


class _Levels:
    """A random-effects model: a value's effect is its mean, shrunk the more the rarer it is."""

    def __init__(self, keys: NDArray[np.int64]) -> None:
        self.fitted = np.zeros(len(keys))
        self._keys, self._groups, self._counts = np.unique(keys, return_inverse=True, return_counts=True)
        self._effects = np.zeros(len(self._keys))

    def fit(self, target: Vector) -> None:
        counts, groups, count = self._counts, len(self._keys), len(target)
        self._effects = np.zeros(groups)
        if 1 < groups < count - 1:
            means = np.bincount(self._groups, target) / counts
            between = float((counts * means * means).sum())
            within = max(0.0, float((target * target).sum()) - between)
            noise = within / (count - groups)
            variance = (between - (groups - 1) * noise) / (count - float((counts * counts).sum()) / count)
            if variance > MIN_EFFECT**2 and _beats_chance(between, groups - 1, within, count - groups):
                self._effects = means * counts / (counts + noise / variance)
                self._effects[np.argsort(-counts * self._effects**2, kind="stable")[MAX_KEYS:]] = 0.0
        self.fitted = self._effects[self._groups]

    def write(self, term: Term) -> None:
        kept = self._effects != 0
        term.keys.extend(self._keys[kept].tolist())
        term.effects.extend(self._effects[kept].tolist())


def _beats_chance(explained: float, parameters: int, unexplained: float, freedom: int) -> bool:
    """An F-test, by Paulson's normal approximation (1942)."""
    root = (explained / parameters / max(unexplained / freedom, 1e-12)) ** (1 / 3)
    first, second = 2 / (9 * parameters), 2 / (9 * freedom)
    return bool((1 - second) * root - (1 - first) > EVIDENCE * math.sqrt(first + second * root * root))


def fit_terms(traits: Sequence[Sample], logs: Sequence[float], least_scale: float) -> tuple[list[Term], list[float]]:
    """The terms that matter, and what they leave of each log run time."""
    keys = np.array([keys for keys, _ in traits], dtype=np.int64).T
    numbers = np.array([numbers for _, numbers in traits], dtype=np.float64).T
    varying = [trait for trait, column in enumerate(keys) if column.min() != column.max()]
    parts: list[tuple[int, _Trend | _Levels]] = [(trait, _Trend(numbers[trait], least_scale)) for trait in varying]
    parts += [(trait, _Levels(keys[trait])) for trait in varying]
    residuals = np.array(logs)
    for round_number in range(ROUNDS):
        for _, part in parts:
            # The first round takes all at face value: a rare value may be what makes a task long.
            target = (_tamed(residuals) if round_number else residuals) + part.fitted
            residuals = residuals + part.fitted
            part.fit(target - target.mean())
            residuals = residuals - part.fitted
    terms = {trait: Term(trait=trait) for trait in varying}
    for trait, part in parts:
        part.write(terms[trait])
    return [term for term in terms.values() if term.slope or term.keys], residuals.tolist()


def _tamed(residuals: Vector) -> Vector:
    middle = len(residuals) // 2
    centred: Vector = residuals - np.partition(residuals, middle)[middle]
    bound = OUTLIER * max(float(np.partition(np.abs(centred), middle)[middle]), MIN_EFFECT)
    return centred.clip(-bound, bound)
