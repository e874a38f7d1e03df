"""Studies a model once, at the start of a clip, for how its frames go from layer to layer."""

import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxvae.nn._layer import NotStreamable
from jaxvae.nn.streaming._flow import Flow, Reading
from jaxvae.nn.streaming._listener import describe
from jaxvae.nn.streaming._trace import Trace, fingerprint, trace
from jaxvae.parallel.mesh import name_of

_LENGTHS = (480, 961, 1440, 1921)
"""Two long clips for a model that takes multiples of some number of frames, and two for one that takes a frame more.

They lie far apart, so that they still differ in length after a layer that downsamples time.
"""


class Script(NamedTuple):
    """What a model does with any number of frames."""

    calls: tuple[tuple[str, Reading | None], ...]
    results: tuple[Reading, ...]
    paces: tuple[tuple[int, int, int], ...]
    """(source, group, frames). The sources of a group are combined, so each must give a like multiple of its frames."""
    fingerprint: int

    def to_text(self) -> str:
        """As a dictionary's key, a script travels with a state that `jax.export` and Orbax can still serialise."""
        return json.dumps(self)

    @classmethod
    def from_text(cls, text: str) -> "Script":
        calls, results, paces, fingerprint = json.loads(text)
        calls = tuple((name, reading and Reading(*reading)) for name, reading in calls)
        return cls(calls, tuple(Reading(*reading) for reading in results), paces, fingerprint)


def study(fn: Callable[..., Any], x: Any, path: str) -> Script:
    name, (first, *others) = describe(path, name_of(fn)), long_traces(fn, x, path)
    if not others:
        raise NotStreamable(f"{name} cannot be streamed: of clips of {_LENGTHS} frames, it takes only one.")
    flow, *_ = [Flow(name, first.program, other.program) for other in others]
    groups = {source: frozenset([source]) for source in flow.counts}
    for a, b in flow.joins:
        groups |= dict.fromkeys(merged := groups[a] | groups[b], merged)
    paces = tuple(
        (source, min(group), flow.counts[source] // math.gcd(*(flow.counts[member] for member in group)))
        for source, group in groups.items()
    )
    return Script(tuple(flow.calls), tuple(flow.results), paces, fingerprint(first.program))


def long_traces(fn: Callable[..., Any], x: Any, path: str) -> list[Trace]:
    traces, errors = [], []
    for length in _LENGTHS:
        try:
            traces.append(trace(fn, jax.ShapeDtypeStruct((len(x), length, *x.shape[2:]), x.dtype), path))
        except NotStreamable:
            raise
        except Exception as error:  # A model may refuse a length in any way.
            errors.append(error)
    if not traces:
        raise NotStreamable(
            f"{describe(path, name_of(fn))} cannot be streamed: it fails on a long clip of such frames, with "
            f"{type(errors[0]).__name__}: {errors[0]}"
        ) from errors[0]
    return traces
