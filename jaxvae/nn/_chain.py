"""Layers in sequence. A chain looks one layer ahead, which lets a kernel fuse across layers."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from flax import nnx
from jaxtyping import PyTree

from jaxvae.nn._adapter import Adapter, LayerLike, as_layer
from jaxvae.nn._conv import Conv
from jaxvae.nn._layer import (
    Activations,
    Epilogue,
    FusedLayer,
    Layer,
    Prologue,
    State,
    Step,
    add_shortcut,
    feed,
    fuses,
    is_whole,
)
from jaxvae.nn._norm import RMSNorm
from jaxvae.parallel.mesh import TIME, settings
from jaxvae.parallel.windows import delay, held_frames


class Chain(FusedLayer):
    """Applies layers in the order given: first the positional ones, then the named ones.

    Any function or module will do as a layer: it sees images as 4-D arrays, and may change the rank. A convolution's
    kernel may absorb an `RMSNorm` next to it, even across nested chains, as well as a `jax.nn.relu` or
    `jax.nn.silu` after it and the addition that ends a `Residual`.

    Args:
        *layers: Layers that are kept in the list `.layers`.
        **named: Layers that are kept under their names. A name may also hold a list of layers, or None.

    Examples:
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
                layer = layer if isinstance(layer, Layer) else as_layer(layer)  # It may have been assigned later.
                norm = links[-1].layer if links else None
                link = _Link(key, layer)
                if link.is_convolution and type(norm) is RMSNorm and norm.num_features == link.layer.in_features:
                    links[-1] = link._replace(norm=norm)
                else:
                    links.append(link)
        return _with_epilogues(_with_silus_before(links))

    @property
    def _lag(self) -> int | None:
        lags = [link.layer._lag for link in self._links()]
        return None if None in lags else sum(lags)

    @property
    def _takes_anything(self) -> bool:
        return fuses(self)

    def _prologue(self) -> Prologue:
        links = self._links()
        return links[0].prologue() if links else Prologue()

    def _fused(
        self, x: Activations, state: State, step: Step, following: Prologue, residual: jax.Array | None
    ) -> tuple[Activations, State]:
        links, next_state = self._links(), {}
        if not links and residual is not None:
            return Activations(add_shortcut(x.raw, residual, step)), {}
        for link, after in zip(links, [*links[1:], None], strict=False):
            ending = (following, residual) if after is None else (after.prologue(), None)
            with jax.named_scope(link.name):
                x, next_state[link.name] = link.run(x, state and state[link.name], step, *ending)
        return x, next_state


class Residual(Chain):
    """A residual block, `shortcut(x) + Chain(...)(x)`, which `remat=True` recomputes in the backward pass.

    In a stream, whichever of the two branches is ahead waits for the other.

    Args:
        *layers: The block's layers, as for `Chain`.
        shortcut: The layer on the other branch; by default the identity.
        **named: More of the block's layers, as for `Chain`.

    Examples:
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
        block, shortcut = super()._lag, 0 if self.shortcut is None else as_layer(self.shortcut)._lag
        return None if block is None or shortcut is None or shortcut > block else block

    def _prologue(self) -> Prologue:
        return super()._prologue()._replace(needs_raw=True)

    def _fused(
        self, x: Activations, state: State, step: Step, following: Prologue, residual: jax.Array | None
    ) -> tuple[Activations, State]:
        def block(
            self: Residual, x: Activations, state: State, residual: jax.Array | None
        ) -> tuple[Activations, State]:
            skip, skip_state = x.raw, None
            if self.shortcut is not None:
                skip, skip_state = feed(as_layer(self.shortcut), skip, state and state["shortcut"], step)
            held = state and state["shortcut.held"]
            if is_whole(step) or self._lag is not None:
                skip, held = delay(skip, held, 0 if step.last else self._shortcut_wait())
                skip = add_shortcut(skip, residual, step)
                x, state = Chain._fused(self, x, state, step, following, skip)
            else:
                x, state = Chain._fused(self, x, state, step, Prologue(), None)
                (y, skip), held = _aligned_frames((x.raw, skip), held, last=step.last)
                x = Activations(add_shortcut(add_shortcut(y, skip, step), residual, step))
            return x, {**state, "shortcut": skip_state, "shortcut.held": held}

        if settings().remat:
            return _rematerialised(block, self, x, state, residual)
        return block(self, x, state, residual)

    def _shortcut_wait(self) -> int:
        return (self._lag or 0) - (0 if self.shortcut is None else as_layer(self.shortcut)._lag or 0)


def _aligned_frames(branches: Sequence[jax.Array], held: State, *, last: bool) -> tuple[Sequence[jax.Array], State]:
    """Returns the frames that both branches have reached, and what each must hold until the other catches up."""
    pairs = list(zip(branches, held or (None, None), strict=True))
    counts = [held_frames(old) + new.shape[TIME] for new, old in pairs]
    delayed = [delay(*pair, 0 if last else count - min(counts)) for pair, count in zip(pairs, counts, strict=True)]
    due, held = zip(*delayed, strict=True)
    return due, held


class _Link(NamedTuple):
    """One link of a chain: a layer, or a convolution with the norm or SiLU before it and the epilogue after it."""

    name: str
    layer: Any
    norm: RMSNorm | None = None
    silu_before: bool = False
    epilogue: Epilogue | None = None

    @property
    def is_convolution(self) -> bool:
        return isinstance(self.layer, Conv) and fuses(self.layer)

    @property
    def is_relu(self) -> bool:
        return type(self.layer) is Adapter and self.layer.fn is jax.nn.relu  # A subclass may do more.

    def prologue(self) -> Prologue:
        if self.is_relu:
            return Prologue(needs_raw=False, is_relu=True)
        if self.norm is None:
            return self.layer._prologue() if fuses(self.layer) else Prologue()
        kernel_shape = (1, *self.layer.kernel.shape)[-5:]
        return Prologue(self.norm._norm, self.norm._gain, needs_raw=False, kernel_shape=kernel_shape)

    def run(
        self, x: Activations, state: State, step: Step, following: Prologue, residual: jax.Array | None
    ) -> tuple[Activations, State]:
        if self.is_relu:
            y = jax.nn.relu(x.raw) if x.activated is None else x.activated
            return Activations(add_shortcut(y, residual, step)), None
        options = {"norm": self.norm, "silu_before": self.silu_before, "epilogue": self.epilogue}
        return self.layer._feed(x, state, step, following, residual, **(options if self.is_convolution else {}))


def _with_silus_before(links: list[_Link]) -> list[_Link]:
    """Gives a 2-D depthwise convolution the SiLU before it. Its kernel waits for memory, and has time for that."""
    joined: list[_Link] = []
    for link in links:
        conv, before = link.layer, joined[-1].layer._as_epilogue() if joined else None
        is_depthwise = (
            link.is_convolution and len(conv.kernel_size) == 2 and conv.feature_group_count == conv.in_features
        )
        if is_depthwise and link.norm is None and before is not None and before.function == "silu":
            joined[-1] = link._replace(silu_before=True)
        else:
            joined.append(link)
    return joined


def _with_epilogues(links: list[_Link]) -> list[_Link]:
    """Gives each convolution the pointwise layer after it. Only one of the two can have a bias."""
    joined: list[_Link] = []
    for link in links:
        is_free = joined and joined[-1].is_convolution and joined[-1].epilogue is None
        epilogue = link.layer._as_epilogue() if is_free else None
        if epilogue is not None and (epilogue.norm_weights is None or joined[-1].layer.bias is None):
            joined[-1] = joined[-1]._replace(epilogue=epilogue)
        else:
            joined.append(link)
    return joined


def _rematerialised(fn: Callable[..., PyTree], module: nnx.Module, *args: PyTree) -> PyTree:
    """Calls `fn(module, *args)` so that the backward pass recomputes it, and keeps any changes to the module.

    `nnx.remat` writes every variable back, which Flax forbids inside a loop over chunks that only reads them.
    """
    graph, variables = nnx.split(module)

    def identities(tree: PyTree) -> list[int]:
        return list(map(id, jax.tree.leaves(tree)))

    @jax.checkpoint
    def pure(variables: nnx.State, *args: PyTree) -> tuple[PyTree, nnx.State]:
        before = {path: identities(value) for path, value in nnx.to_flat_state(variables)}
        inner = nnx.merge(graph, variables, copy=True)
        result = fn(inner, *args)
        after = nnx.to_flat_state(nnx.state(inner))
        changed = [(path, value) for path, value in after if identities(value) != before.get(path)]
        return result, nnx.from_flat_state(changed)

    result, changed = pure(variables, *args)
    nnx.update(module, changed)
    return result
