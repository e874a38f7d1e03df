"""Layers in sequence. A chain looks one layer ahead, which lets a kernel fuse across layers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from flax import nnx

from jaxvae.nn._adapter import Adapter, LayerLike, as_layer
from jaxvae.nn._conv import Conv
from jaxvae.nn._layer import Activations, FusedLayer, Opening, State, Step, add_shortcut, feed, fuses, is_whole
from jaxvae.nn._norm import RMSNorm
from jaxvae.nn._remat import rematerialised
from jaxvae.parallel.mesh import TIME, settings
from jaxvae.parallel.windows import delay, held_frames


class Chain(FusedLayer):
    """Applies layers in the order given: positional ones, kept in `.layers`, then named ones, kept under their names.

    A name may hold a list of layers, or None. Any function or module will do as a layer: it sees images as images,
    and may change the rank. An `RMSNorm` next to a `Conv`, even across nested chains, is offered to the
    convolution's kernel, as are `jax.nn.relu` after it and the addition that ends a `Residual`.

    >>> rngs = nnx.Rngs(0)
    >>> trunk = nn.Chain(nn.Conv(3, 8, (3, 3), rngs=rngs), jax.nn.relu, lambda x: x.mean((1, 2)))
    >>> trunk(jnp.ones((2, 6, 4, 3))).shape
    (2, 8)
    """

    def __init__(self, *layers: LayerLike, **named: LayerLike | Sequence[LayerLike] | None) -> None:
        members = {"layers": layers or None, **named} if layers else named
        self._has_unnamed = bool(layers)
        self._order = tuple(name for name, member in members.items() if member is not None)
        for name in self._order:
            member: Any = members[name]
            is_list = isinstance(member, list | tuple)
            setattr(self, name, nnx.List(map(as_layer, member)) if is_list else as_layer(member))

    def _links(self) -> list["_Link"]:
        links: list[_Link] = []
        for name in self._order:
            member = getattr(self, name)
            for i, layer in enumerate(member if isinstance(member, nnx.List) else [member]):
                key = f"{name}.{i}" if isinstance(member, nnx.List) else name
                norm = links[-1].layer if links else None
                absorbs = isinstance(layer, Conv) and fuses(layer)
                if absorbs and type(norm) is RMSNorm and norm.num_features == layer.in_features:
                    links[-1] = _Link(key, layer, norm)
                else:
                    links.append(_Link(key, layer))
        return links

    @property
    def _lag(self) -> int | None:
        lags = [link.layer._lag for link in self._links()]
        return None if None in lags else sum(lags)

    @property
    def _takes_anything(self) -> bool:
        return fuses(self)

    def _opening(self) -> Opening:
        links = self._links()
        return links[0].opening() if links else Opening()

    def _fused(
        self, activations: Activations, state: State, step: Step, following: Opening, residual: jax.Array | None
    ) -> tuple[Activations, State]:
        links, next_state = self._links(), {}
        if not links and residual is not None:
            return Activations(add_shortcut(activations.raw, residual, step)), {}
        for link, after in zip(links, [*links[1:], None], strict=False):
            ending = (following, residual) if after is None else (after.opening(), None)
            with jax.named_scope(link.name):
                activations, next_state[link.name] = link.run(activations, state and state[link.name], step, *ending)
        return activations, next_state


class Residual(Chain):
    """`shortcut(x) + Chain(...)(x)`; without a shortcut, `x + Chain(...)(x)`. The unit of rematerialisation.

    In a stream, whichever of the two branches is ahead waits for the other.

    >>> block = nn.Residual(nn.RMSNorm(4, silu=True), nn.CausalConv(4, 4, rngs=nnx.Rngs(0)))
    >>> block(jnp.ones((1, 5, 6, 4, 4))).shape
    (1, 5, 6, 4, 4)
    """

    def __init__(
        self, *layers: LayerLike, shortcut: LayerLike | None = None, **named: LayerLike | Sequence[LayerLike] | None
    ) -> None:
        super().__init__(*layers, **named)
        self.shortcut = None if shortcut is None else as_layer(shortcut)

    @property
    def _lag(self) -> int | None:
        block, shortcut = super()._lag, 0 if self.shortcut is None else self.shortcut._lag
        return None if block is None or shortcut is None or shortcut > block else block

    def _opening(self) -> Opening:
        return super()._opening()._replace(needs_raw=True)

    def _fused(
        self, activations: Activations, state: State, step: Step, following: Opening, residual: jax.Array | None
    ) -> tuple[Activations, State]:
        def block(
            self: Residual, activations: Activations, state: State, residual: jax.Array | None
        ) -> tuple[Activations, State]:
            skip, skip_state = activations.raw, None
            if self.shortcut is not None:
                skip, skip_state = feed(self.shortcut, skip, state and state["shortcut"], step)
            held = state and state["shortcut.held"]
            if is_whole(step) or self._lag is not None:
                skip, held = delay(skip, held, 0 if step.last else self._shortcut_wait())
                skip = add_shortcut(skip, residual, step)
                activations, state = Chain._fused(self, activations, state, step, following, skip)
            else:
                activations, state = Chain._fused(self, activations, state, step, Opening(), None)
                (y, skip), held = _in_step((activations.raw, skip), held, last=step.last)
                activations = Activations(add_shortcut(add_shortcut(y, skip, step), residual, step))
            return activations, {**state, "shortcut": skip_state, "shortcut.held": held}

        if settings().remat:
            return rematerialised(block, self, activations, state, residual)
        return block(self, activations, state, residual)

    def _shortcut_wait(self) -> int:
        return (self._lag or 0) - (0 if self.shortcut is None else self.shortcut._lag or 0)


def _in_step(branches: Sequence[jax.Array], held: Any, *, last: bool) -> tuple[Sequence[jax.Array], Any]:
    """The frames that both branches have reached, and what each must hold until the other catches up."""
    pairs = list(zip(branches, held or (None, None), strict=True))
    counts = [held_frames(old) + new.shape[TIME] for new, old in pairs]
    delayed = [delay(*pair, 0 if last else count - min(counts)) for pair, count in zip(pairs, counts, strict=True)]
    due, held = zip(*delayed, strict=True)
    return due, held


class _Link(NamedTuple):
    """One layer, or a convolution with the norm before it."""

    name: str
    layer: Any
    norm: RMSNorm | None = None

    @property
    def is_relu(self) -> bool:
        return type(self.layer) is Adapter and self.layer.fn is jax.nn.relu  # A subclass may do more.

    def opening(self) -> Opening:
        if self.is_relu:
            return Opening(needs_raw=False, is_relu=True)
        if self.norm is None:
            return self.layer._opening() if fuses(self.layer) else Opening()
        kernel_shape = (1, *self.layer.kernel.shape)[-5:]
        return Opening(self.norm._norm, self.norm._gain, needs_raw=False, kernel_shape=kernel_shape)

    def run(
        self, activations: Activations, state: State, step: Step, following: Opening, residual: jax.Array | None
    ) -> tuple[Activations, State]:
        if self.is_relu:
            y = jax.nn.relu(activations.raw) if activations.activated is None else activations.activated
            return Activations(add_shortcut(y, residual, step)), None
        options = {} if self.norm is None else {"norm": self.norm}
        return self.layer._feed(activations, state, step, following, residual, **options)
