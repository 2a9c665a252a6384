"""Learns run times from finished tasks, and guesses those of tasks to come.

A keeper's `Predictor` condenses its samples into a `Forecast`, which any agent reads without numpy.
"""

import math
import zlib
from collections import deque
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from bagflow_proto.v1.peer_pb2 import Forecast

# These bound the time of one fit, and with it the size of a forecast.
MAX_SAMPLES = 512
MAX_VALUES = 16
# Longer values are neither parameters nor names, and only their start is looked at.
MAX_VALUE_BYTES = 1024
# With fewer samples, no trait is tried, and `--estimate` still bounds the high guess from below.
FEW_SAMPLES = 5
# A new fit is due once the samples have grown by this share.
REFIT_GROWTH = 0.125
# The share of tasks that should end within their high guess.
HIGH_QUANTILE = 0.9
# Run times within this factor of each other leave nothing to explain.
ALIKE = 1.25
# Added to the margin of a single sample, and less with each further one: a guess, of about twice the time.
FIRST_MARGIN = 0.7
SHORTEST_S = 1e-4
# Bounds that keep the arithmetic finite: about 300 years, and numbers that can be squared.
MAX_LOG_S = 23.0
MAX_NUMBER = 1e100


class Traits(NamedTuple):
    """All that is known of a task before it runs."""

    keys: tuple[int, ...]
    numbers: tuple[float, ...]  # NaN where a trait is not a number


class Guess(NamedTuple):
    """How long one task is expected to run."""

    typical_s: float  # half of the tasks take longer
    high_s: float  # few do


def traits_of(values: Iterable[bytes], input_bytes: int) -> Traits:
    texts = [b"%d" % input_bytes, *(value[:MAX_VALUE_BYTES] for value in islice(values, MAX_VALUES))]
    return Traits(tuple(map(zlib.crc32, texts)), tuple(map(_as_number, texts)))


def _as_number(text: bytes) -> float:
    try:
        number = float(text)
    except ValueError:
        return math.nan
    return number if abs(number) < MAX_NUMBER else math.nan


class Predictor:
    """Keeps the latest samples of one command's tasks, and fits a forecast to them."""

    def __init__(self) -> None:
        self.forecast = Forecast()
        self.mean_to_typical = 1.0  # sums of run times need the mean
        self._traits: deque[Traits] = deque(maxlen=MAX_SAMPLES)
        self._logs: deque[float] = deque(maxlen=MAX_SAMPLES)
        self._wall_s: deque[float] = deque(maxlen=MAX_SAMPLES)
        self._seen = 0

    def learn(self, traits: Traits, seconds: float, speed: float = 1.0) -> None:
        if self._traits and len(traits.keys) != len(self._traits[0].keys):
            return
        self._traits.append(traits)
        self._logs.append(min(MAX_LOG_S, math.log(max(seconds * speed, SHORTEST_S))))
        self._wall_s.append(seconds)
        self._seen += 1

    @property
    def is_due(self) -> bool:
        return self._seen - self.forecast.samples > REFIT_GROWTH * min(self.forecast.samples, MAX_SAMPLES)

    def fit(self, use_traits: bool = True) -> None:
        """Renew the forecast. Only `use_traits` can cost the import of numpy."""
        residuals, forecast = list(self._logs), Forecast(samples=self._seen)
        if use_traits and self.has_something_to_explain():
            from bagflow_agent.core.prediction.fit import fit_terms

            terms, residuals = fit_terms(self._traits, residuals, 1 / MAX_NUMBER)
            forecast.terms.extend(terms)
        residuals.sort()
        forecast.base = _quantile(residuals, 0.5)
        forecast.margin = max(0.0, _quantile(residuals, HIGH_QUANTILE) - forecast.base) + FIRST_MARGIN / len(residuals)
        self.forecast = forecast
        ratios = [math.exp(min(residual - forecast.base, MAX_LOG_S)) for residual in residuals]
        self.mean_to_typical = sum(ratios) / len(ratios)

    def has_something_to_explain(self) -> bool:
        if len(self._logs) < FEW_SAMPLES or all(traits.keys == self._traits[0].keys for traits in self._traits):
            return False
        # On the clock, because a benchmark makes equal tasks look unequal if they do not compute.
        wall_s = sorted(self._wall_s)
        return _quantile(wall_s, 0.98) > ALIKE * _quantile(wall_s, 0.02)


def _quantile(ascending: list[float], share: float) -> float:
    position = share * (len(ascending) - 1)
    below, above = ascending[math.floor(position)], ascending[math.ceil(position)]
    return below + (above - below) * (position % 1)


class Model:
    """A forecast, ready to be asked."""

    def __init__(self, forecast: Forecast) -> None:
        self.forecast = forecast
        self._base = forecast.base
        self._terms = [
            (term.trait, term.scale, term.centre, term.slope, dict(zip(term.keys, term.effects, strict=True)))
            for term in forecast.terms
        ]

    def unit_s(self, traits: Traits) -> float:
        """The typical run time at speed 1."""
        log_s, (keys, numbers) = self._base, traits
        for trait, scale, centre, slope, effects in self._terms:
            if trait < len(keys):
                log_s += effects.get(keys[trait], 0.0)
                if slope and not math.isnan(numbers[trait]):
                    log_s += slope * (math.asinh(numbers[trait] / scale) - centre)
        return math.exp(min(log_s, MAX_LOG_S))

    def guess(self, traits: Traits, speed: float = 1.0, estimate_s: float = 0.0, limit_s: float = 0.0) -> Guess | None:
        """None if nothing is known. `estimate_s` is the user's, and at `limit_s` a task is killed; 0 is neither."""
        samples, limit_s = self.forecast.samples, limit_s or math.inf
        if samples:
            typical_s = self.unit_s(traits) / speed
            high_s = max(typical_s * math.exp(self.forecast.margin), estimate_s if samples < FEW_SAMPLES else 0.0)
        elif estimate_s:
            typical_s = high_s = estimate_s
        else:
            return None
        return Guess(min(typical_s, limit_s), min(high_s, limit_s))


def check_forecast(forecast: Forecast) -> None:
    figures = [forecast.base]
    sound = 0 <= forecast.margin <= 4 * MAX_LOG_S and len(forecast.terms) <= MAX_VALUES + 1
    for term in forecast.terms:
        figures += (term.centre, term.slope, *term.effects)
        sound &= len(term.keys) == len(term.effects) and (not term.slope or term.scale >= 1 / MAX_NUMBER)
    if not (sound and all(map(math.isfinite, figures))):
        raise ValueError("a forecast has a figure that is missing, out of range or not a number")
