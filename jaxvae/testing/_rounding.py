"""Tells rounding from a mistake, by measuring how far PyTorch's result is from its own in a higher precision.

A trained model can amplify one unlucky rounding twentyfold, so one measurement says little. It is repeated on inputs
that are scaled very slightly, which leaves the problem much the same but makes every rounding anew.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxvae.testing._arrays import differences
from jaxvae.testing._torch_reference import HALF

Arrays = Mapping[str, np.ndarray]

_ALWAYS_PASSES = 1e-5
"""In float32 an error below this passes without PyTorch's rounding being measured."""
MOST_OWN_ROUNDING = 1e-4
"""In float32 the Flax model may round worse than PyTorch does, but by no more than this."""
_MARGIN, _HALF_MARGIN = 4, 2
"""An error passes if it is at most this many times the rounding that was measured."""
_MOST_ROUNDING, _MOST_HALF_ROUNDING = 1e-2, 0.25
"""An output that moves further than this with the precision has jumped, as after a tie in an argmax, or overflowed."""
_STEPS, _HALF_STEPS = (0, 3, 7, 19, 131, 1031, 8209), (0, 1, 2, 3, 5, 7)
"""Each measurement shrinks the inputs by this many epsilons. The large steps reach past an offset that a model adds."""

_RANDOM = (
    "PyTorch's module gives another result each time that it is called, even in evaluation, so nothing can agree with "
    "it. Compare the part before it draws random numbers or keeps state, or give both models the noise as an input."
)
_CANNOT_RUN = (
    "The difference may be rounding, but a copy of PyTorch's module could not be run in {} and {} to measure that: {}. "
    "Pass tolerance= to set the limit yourself."
)
_UNSTABLE = (
    "PyTorch's own {} in {} is {:.1e} from that in {}, which is too far to excuse a difference as rounding. Compare on "
    "another input, or in a higher precision."
)


class Distance(NamedTuple):
    """The largest and the root-mean-square difference between two arrays, as shares of a scale."""

    largest: float
    rms: float


class Score(NamedTuple):
    """An error and the largest error that passes, both as shares of the largest value."""

    error: float
    limit: float

    @property
    def passes(self) -> bool:
        return self.error <= self.limit

    @property
    def severity(self) -> float:
        """The error as a multiple of its limit."""
        return self.error / max(self.limit, 1e-30)


@dataclasses.dataclass(frozen=True)
class Measurement:
    """Arrays that both models compute, and the means to compute them again on inputs that are scaled by a factor.

    Attributes:
        actual: The Flax model's arrays.
        expected: PyTorch's arrays, under the same names and in the same layouts.
        scales: The value against which each array's differences are measured.
        ours: Takes the factor, and gives the Flax model's arrays.
        theirs: Takes the name of a dtype, or None for that of `expected`, and the factor, and gives PyTorch's arrays.
        are_gradients: A gradient may rightly be nothing but rounding, if it is the small remainder of large terms. An
            output may not, or anything would pass for it.
    """

    actual: Arrays
    expected: Arrays
    scales: Mapping[str, float]
    ours: Callable[[float], Arrays]
    theirs: Callable[[str | None, float], Arrays]
    are_gradients: bool = False

    def scores(self, names: Collection[str], limit: float) -> dict[str, Score]:
        """Returns each array's error against a fixed limit."""
        return {name: Score(self.distance(name, self.actual, self.expected).largest, limit) for name in names}

    def distance(self, name: str, first: Arrays, second: Arrays) -> Distance:
        """Returns how far apart two versions of an array are, as shares of its scale."""
        gaps = differences(first[name], second[name]).astype(np.float64) / max(self.scales[name], 1e-30)
        return Distance(float(np.abs(gaps).max(initial=0)), math.sqrt(np.square(gaps).sum() / max(gaps.size, 1)))


def least_limit(dtype: str) -> float:
    """Returns the error that passes in a precision whatever PyTorch's rounding is."""
    if dtype in HALF:
        return float(jnp.finfo(dtype).eps)
    # A TPU approximates functions such as tanh and log more coarsely than float32 rounds.
    return MOST_OWN_ROUNDING if jax.default_backend() == "tpu" else _ALWAYS_PASSES


def judge(measurement: Measurement, names: Collection[str], dtype: str) -> tuple[dict[str, Score], list[str]]:
    """Returns the scores of arrays that the Flax model computes in `dtype`, and sentences on what stood in the way."""
    scores = measurement.scores(names, least_limit(dtype))
    doubtful = [name for name, score in scores.items() if not score.passes and math.isfinite(score.error)]
    if not doubtful:
        return scores, []
    if not measurement.are_gradients and _is_random(measurement, doubtful):
        return scores, [_RANDOM]

    rounding = _Rounding(measurement, dtype)
    for step in _HALF_STEPS if dtype in HALF else _STEPS:
        factor = 1 - step * rounding.epsilon
        try:
            rounded, exact = (measurement.theirs(each, factor) for each in (dtype, rounding.exact_dtype))
        except Exception as error:  # Copying and running the user's module can fail in any way.
            return scores, [_CANNOT_RUN.format(dtype, rounding.exact_dtype, repr(error))]
        rounding.add(doubtful, factor, rounded, exact)
        del rounded, exact  # As gradients, each is as large as the model.
        scores |= {name: rounding.score(name) for name in doubtful}
        if not (doubtful := [name for name in doubtful if not scores[name].passes]):
            break
    unstable = [name for name in doubtful if name in rounding.unstable]
    return scores, [_UNSTABLE.format(name, dtype, rounding.unstable[name], rounding.exact_dtype) for name in unstable]


def _is_random(measurement: Measurement, names: Collection[str]) -> bool:
    again = measurement.theirs(None, 1.0)
    return any(measurement.distance(name, again, measurement.expected).largest > _ALWAYS_PASSES for name in names)


class _Rounding:
    """Gathers the largest rounding that each model has shown in each array."""

    def __init__(self, measurement: Measurement, dtype: str) -> None:
        self.measurement, self.is_half, self.least = measurement, dtype in HALF, least_limit(dtype)
        self.exact_dtype, self.epsilon = "float32" if self.is_half else "float64", float(jnp.finfo(dtype).eps)
        self.errors: dict[str, Distance] = {}
        self.first_residuals: dict[str, np.ndarray] = {}
        self.theirs: dict[str, list[Distance]] = collections.defaultdict(list)
        self.ours: dict[str, list[Distance]] = collections.defaultdict(list)
        self.unstable: dict[str, float] = {}

    def add(self, names: Collection[str], factor: float, rounded: Arrays, exact: Arrays) -> None:
        """Takes PyTorch's two results for inputs that are scaled by `factor`, which is 1 the first time."""
        measurement = self.measurement
        for name in names:
            distance = measurement.distance(name, rounded, exact)
            most = math.inf if measurement.are_gradients else _MOST_HALF_ROUNDING if self.is_half else _MOST_ROUNDING
            if distance.largest < most:
                self.theirs[name].append(distance)
            else:
                self.unstable[name] = distance.largest
        if factor == 1:
            for name in names:
                references = (measurement.expected, exact)
                self.errors[name] = min(measurement.distance(name, measurement.actual, each) for each in references)
                self.first_residuals[name] = differences(measurement.actual[name], exact[name])
        elif measurement.are_gradients or not self.is_half:
            # A mistake leaves the same residual every time, so what changes in it is the Flax model's own rounding.
            actual = measurement.ours(factor)
            residuals = {name: differences(actual[name], exact[name]) for name in names}
            for name in names:
                self.ours[name].append(measurement.distance(name, residuals, self.first_residuals))
                if measurement.are_gradients:
                    # A gradient jumps where rounding takes a value across a kink, as in ReLU, but not every time.
                    self.errors[name] = min(self.errors[name], measurement.distance(name, actual, exact))

    def score(self, name: str) -> Score:
        error, margin = self.errors[name], _HALF_MARGIN if self.is_half else _MARGIN

        def allowed(rounding: Distance) -> float:
            """Rounding that is large in a few places does not excuse an error that is spread over all."""
            return margin * min(rounding.largest, rounding.rms * error.largest / max(error.rms, 1e-30))

        theirs, ours = (max(map(allowed, each[name]), default=0.0) for each in (self.theirs, self.ours))
        return Score(error.largest, max(self.least, theirs, min(ours, self._most_own_rounding(name))))

    def _most_own_rounding(self, name: str) -> float:
        """Returns the most by which the Flax model may round worse than PyTorch does.

        A gradient may be off by what float32 cannot resolve in the model's largest gradient. In half precision it may
        be off by several epsilons, because XLA sums a bias's gradient in that precision and PyTorch sums in float32.
        """
        if self.is_half:
            return 16 * self.epsilon
        scales = self.measurement.scales
        unresolved = self.epsilon * max(scales.values()) / max(scales[name], 1e-30)
        return max(MOST_OWN_ROUNDING, unresolved if self.measurement.are_gradients else 0.0)
