"""Layers in sequence. A chain looks one layer ahead, which lets a kernel fuse across layers."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from flax import nnx

from jaxvae.nn._conv import Conv
from jaxvae.nn._norm import RMSNorm
from jaxvae.nn.layer import FusedLayer, Layer, Opening, Signal, State, Step
from jaxvae.parallel.mesh import settings
from jaxvae.parallel.windows import delay

LayerLike = Callable[[jax.Array], jax.Array]


class Chain(FusedLayer):
    """Applies layers in the order given: positional ones, kept in `.layers`, then named ones, kept under their names.

    A name may hold a list of layers, or None. A function or module that is not a `Layer` must treat frames
    independently. An `RMSNorm` next to a `Conv`, even across nested chains, is offered to the convolution's kernel,
    as is the addition that ends a `Residual`.
    """

    def __init__(self, *layers: LayerLike, **named: LayerLike | Sequence[LayerLike] | None) -> None:
        members = {"layers": layers or None, **named} if layers else named
        self._order = tuple(name for name, member in members.items() if member is not None)
        for name in self._order:
            member: Any = members[name]
            is_list = isinstance(member, list | tuple)
            setattr(self, name, nnx.List(map(_as_layer, member)) if is_list else _as_layer(member))

    def _links(self) -> list["_Link"]:
        links: list[_Link] = []
        for name in self._order:
            member = getattr(self, name)
            for i, layer in enumerate(member if isinstance(member, nnx.List) else [member]):
                key = f"{name}.{i}" if isinstance(member, nnx.List) else name
                norm = links[-1].layer if links else None
                if isinstance(layer, Conv) and type(norm) is RMSNorm and norm.num_features == layer.in_features:
                    links[-1] = _Link(key, layer, norm)
                else:
                    links.append(_Link(key, layer))
        return links

    @property
    def _lag(self) -> int:
        return sum(link.layer._lag for link in self._links())

    def _opening(self) -> Opening:
        links = self._links()
        return links[0].opening() if links else Opening()

    def _fused(
        self, signal: Signal, state: State, step: Step, following: Opening, residual: jax.Array | None
    ) -> tuple[Signal, State]:
        links, next_state = self._links(), {}
        if not links and residual is not None:
            return Signal(signal.raw + residual), {}
        for link, after in zip(links, [*links[1:], None], strict=False):
            ending = (following, residual) if after is None else (after.opening(), None)
            with jax.named_scope(link.name):
                signal, next_state[link.name] = link.run(signal, state and state[link.name], step, *ending)
        return signal, next_state


class Residual(Chain):
    """`shortcut(x) + Chain(...)(x)`; without a shortcut, `x + Chain(...)(x)`. The unit of rematerialisation."""

    def __init__(
        self, *layers: LayerLike, shortcut: LayerLike | None = None, **named: LayerLike | Sequence[LayerLike] | None
    ) -> None:
        super().__init__(*layers, **named)
        self.shortcut = None if shortcut is None else _as_layer(shortcut)

    def _opening(self) -> Opening:
        return super()._opening()._replace(needs_raw=True)

    def _fused(
        self, signal: Signal, state: State, step: Step, following: Opening, residual: jax.Array | None
    ) -> tuple[Signal, State]:
        def block(signal: Signal, state: State, residual: jax.Array | None) -> tuple[Signal, State]:
            skip, skip_state = signal.raw, None
            lag = 0 if step.last else self._lag - (0 if self.shortcut is None else self.shortcut._lag)
            if lag < 0:
                raise ValueError("A shortcut that looks further ahead than its block cannot take a clip in chunks.")
            if self.shortcut is not None:
                skip, skip_state = self.shortcut.advance(skip, state and state["shortcut"], step)
            skip, held = delay(skip, state and state["shortcut.held"], lag)
            signal, state = Chain._fused(
                self, signal, state, step, following, skip if residual is None else skip + residual
            )
            return signal, {**state, "shortcut": skip_state, "shortcut.held": held}

        return (jax.checkpoint(block) if settings().remat else block)(signal, state, residual)


class _Link(NamedTuple):
    """One layer, or a convolution with the norm before it."""

    name: str
    layer: Any
    norm: RMSNorm | None = None

    def opening(self) -> Opening:
        if self.norm is None:
            return self.layer._opening()
        return Opening(self.norm, needs_raw=False, kernel_shape=(1, *self.layer.kernel.shape)[-5:])

    def run(self, *args: Any) -> tuple[Signal, State]:
        return self.layer._fused(*args) if self.norm is None else self.layer._fused(*args, norm=self.norm)


class _Framewise(Layer):
    def __init__(self, fn: LayerLike) -> None:
        self.fn = fn

    def advance(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        return self.fn(x), None


def _as_layer(layer: LayerLike) -> Layer:
    if not callable(layer):
        raise ValueError(f"{layer!r} cannot be part of a chain: it is neither a layer nor a function.")
    return layer if isinstance(layer, Layer) else _Framewise(layer)
