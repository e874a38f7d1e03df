"""Follows a clip's frames through two traces of a model at different lengths, and refuses whatever mixes them."""

import itertools
import re
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np
from jax.extend import core, source_info_util

from jaxvae.nn._layer import NotStreamable
from jaxvae.nn.streaming._rules import CALLS, SIZE_PARAMETERS, is_independent, reshaped_runs
from jaxvae.nn.streaming._trace import stand_in
from jaxvae.parallel.mesh import TIME

INPUT = -1
"""As a source of frames: the model's input. The other sources are the calls of layers, by their index."""

_LENGTH = (
    "what it does depends on the number of frames or on a frame's position, which a chunk does not tell it. Write it "
    "as a jaxvae.nn.Layer, whose advance() can keep a state"
)


class Frames(NamedTuple):
    """Along `axis` of an array lie `runs` runs of `length` frames, such as one for each sample; a frame may be long."""

    axis: int
    runs: int
    length: int
    source: int | None
    """None for frames that are all alike, such as those of a broadcast bias."""


class Reading(NamedTuple):
    """A video that has `rate` frames for each frame of `source`."""

    source: int
    rate: int


class Flow:
    """Reads two traces side by side. An axis whose size differs between them is the one that holds the frames."""

    def __init__(self, name: str, program: Any, other: Any) -> None:
        self.counts = {INPUT: program.in_avals[0].shape[TIME]}
        """The frames of each source, in the first trace."""
        self.joins: list[tuple[int, int]] = []
        """Sources whose frames meet in an operation, and so must keep pace."""
        self.calls: list[tuple[str, Reading | None]] = []
        """Each layer that is called on a video, and what it reads; None if its time is not the clip's."""
        self._name, self._stack = name, list[Any]()
        results = self._through(program, other, [Frames(TIME, 1, self.counts[INPUT], INPUT)])
        self.results = [self._reading(*pair, "result") for pair in zip(results, program.out_avals, strict=True)]

    def _through(self, program: Any, other: Any, operands: list[Frames | None]) -> list[Frames | None]:
        fixed, other_fixed = _constants(program), _constants(other)
        program, other = getattr(program, "jaxpr", program), getattr(other, "jaxpr", other)
        known = dict(zip(program.invars, operands, strict=True))

        def read(variables: list[Any]) -> list[Frames | None]:
            return [None if isinstance(x, core.Literal) else known.get(x) for x in variables]

        for eqn, counterpart in itertools.zip_longest(program.eqns, other.eqns):
            self._stack.append(eqn or counterpart)
            if eqn is None or counterpart is None or eqn.primitive != counterpart.primitive:
                self._refuse(_LENGTH)
            if not _same(fixed(eqn.invars), other_fixed(counterpart.invars)):
                self._refuse(_LENGTH)
            known.update(zip(eqn.outvars, self._apply(eqn, counterpart, read(eqn.invars)), strict=True))
            self._stack.pop()
        if not _same(fixed(program.outvars), other_fixed(other.outvars)):
            self._refuse(_LENGTH)
        return read(program.outvars)

    def _apply(self, eqn: Any, counterpart: Any, operands: list[Frames | None]) -> list[Frames | None]:
        name = eqn.primitive.name
        mixes = (
            f"it applies {name} across frames. To mix frames, use the layers of jaxvae.nn, such as CausalConv, Pad "
            "(which also crops), AvgPool, Resize and GroupNorm(per_frame=True), or write a Layer"
        )
        axes = [_varying(x.aval, y.aval) for x, y in zip(eqn.outvars, counterpart.outvars, strict=False)]
        given = [(x, v.aval.shape[x.axis]) for x, v in zip(operands, eqn.invars, strict=True) if x is not None]
        if eqn.primitive is stand_in and eqn.params["index"] is not None:
            return [self._call(eqn, operands[0])]
        if name in CALLS or not (given or any(axes)):
            if not _same(_settings(eqn), _settings(counterpart)):
                self._refuse(_LENGTH)
            results: list[Frames | None] = [None] * len(axes)
            for inner, inner_counterpart in zip(_programs(eqn), _programs(counterpart), strict=True):
                nothing: list[Frames | None] = [None] * len(getattr(inner, "jaxpr", inner).invars)
                passed = self._through(inner, inner_counterpart, operands if name in CALLS else nothing)
                results = passed if name in CALLS else results
            return results
        if not axes:
            return []
        if any(len(found) != 1 for found in axes):
            self._refuse(mixes)
        sizes = [y.aval.shape[axis] for y, (axis,) in zip(eqn.outvars, axes, strict=True)]
        if not given:
            if name != "broadcast_in_dim" and (name != "iota" or (eqn.params["dimension"],) == axes[0]):
                self._refuse(_LENGTH)
            return [Frames(axes[0][0], 1, sizes[0], None)]
        lead = self._joined(given, mixes)
        if name == "reshape":
            runs = reshaped_runs(eqn, lead.axis, axes[0][0], lead.runs, lead.length) or self._refuse(mixes)
            return [lead._replace(axis=axes[0][0], runs=runs)]
        held = [None if x is None else x.axis for x in operands]
        is_apart = set(held) <= {0, None} if eqn.primitive is stand_in else is_independent(eqn, held)
        if not is_apart or len({*sizes, *(size for _, size in given)}) > 1:
            self._refuse(mixes)
        if not _same(_settings(eqn), _settings(counterpart)):
            self._refuse(_LENGTH)
        return [lead._replace(axis=axis) for (axis,) in axes]

    def _joined(self, given: list[tuple[Frames, int]], reason: str) -> Frames:
        """The operand with the longest frames, if each of the others' lies within one of those."""
        lead = min((x for x, _ in given), key=lambda x: (x.source is None, x.length))
        for x, size in given:
            is_constant = x.source is None and x.length == size
            if not is_constant and (x.runs != lead.runs or x.length % lead.length):
                self._refuse(reason)
            if x.source is not None and lead.source is not None:
                self.joins.append((lead.source, x.source))
        return lead

    def _call(self, eqn: Any, x: Frames | None) -> Frames | None:
        name, index = eqn.params["name"], eqn.params["index"]
        if len(self._stack) > 1:
            self._refuse(f"it calls {name} inside jit, remat or a loop, which no state can leave. Call it directly")
        if x is None or (x.axis == 0 and not eqn.params["opaque"]):
            self.calls.append((name, None))
            return x
        if eqn.params["refusal"]:
            raise NotStreamable(eqn.params["refusal"])
        self.calls.append((name, self._reading(x, eqn.invars[0].aval, f"input to {name}")))
        self.counts[index] = eqn.params["shape"][TIME]
        return Frames(TIME, 1, self.counts[index], index)

    def _reading(self, x: Frames | None, array: Any, what: str) -> Reading:
        if x is None or x.source is None or (x.axis, x.runs) != (TIME, 1):
            self._refuse(f"its {what} does not have the clip's frames, in order, along axis 1. Keep them there")
        return Reading(x.source, array.shape[TIME] // x.length)

    def _refuse(self, reason: str) -> NoReturn:
        scopes = re.findall("<(.*?)>", "".join(str(eqn.source_info.name_stack) for eqn in self._stack))
        line = source_info_util.summarize(self._stack[0].source_info) if self._stack else ""
        where = f" The code is at {line}." if line else ""
        raise NotStreamable(f"{scopes[-1] if scopes else self._name} cannot be streamed: {reason}.{where}")


def _varying(array: Any, other: Any) -> tuple[int, ...]:
    shapes = getattr(array, "shape", ()), getattr(other, "shape", ())
    return tuple(axis for axis, (a, b) in enumerate(itertools.zip_longest(*shapes)) if a != b)


def _programs(eqn: Any) -> list[Any]:
    values = (x for value in eqn.params.values() for x in (value if isinstance(value, tuple) else (value,)))
    return [x for x in values if isinstance(x, core.Jaxpr | core.ClosedJaxpr)]


def _constants(program: Any) -> Callable[[list[Any]], list[Any]]:
    """A reader of the values that were fixed when `program` was traced. It gives 0 for any other."""
    captured = dict(zip(program.jaxpr.constvars, program.consts, strict=True)) if hasattr(program, "consts") else {}
    return lambda variables: [x.val if isinstance(x, core.Literal) else captured.get(x, 0) for x in variables]


def _settings(eqn: Any) -> list[Any]:
    """The numbers among an operation's parameters."""
    values = [value for name, value in eqn.params.items() if name not in SIZE_PARAMETERS]
    return [x for x in jax.tree.leaves(values) if isinstance(x, int | float)]


def _same(values: list[Any], others: list[Any]) -> bool:
    def same(a: Any, b: Any) -> bool:
        if a is b or isinstance(a, jax.core.Tracer) or isinstance(b, jax.core.Tracer):
            return a is b
        a, b = np.asarray(a), np.asarray(b)
        return a.shape == b.shape and a.tobytes() == b.tobytes()

    return len(values) == len(others) and all(map(same, values, others))
