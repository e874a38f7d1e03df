"""Writes the code that moves a tensor's factors to the axes where an operation needs them."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence

from jaxvae.translation._builder import Builder, Filled
from jaxvae.translation._errors import Unsupported
from jaxvae.translation._program import Array, Call, Code
from jaxvae.translation._sizes import Size
from jaxvae.translation._tensor import Factor, Group, Tensor, joined, size_of, solid


def arrange(b: Builder, x: Tensor, axes: Iterable[Group], space: int = 0) -> Tensor:
    """Returns the same tensor as a view of an array with these axes."""
    axes = tuple(axes)
    old, new = list(map(solid, x.axes)), list(map(solid, axes))
    result = Tensor(Array(tuple(map(size_of, axes))), axes, x.dims, space)
    if old == new:
        return dataclasses.replace(result, array=x.array)
    if isinstance(x.array.origin, Filled):
        return b.fill(result, x.array.origin.value)
    order = [joined(old).index(factor) for factor in joined(new)]
    if x.array.value is not None:
        value = x.array.value.reshape([int(factor.size) for factor in joined(old)]).transpose(order)
        result.array.value = value.reshape([int(size) for size in result.array.shape])
        return result
    if space and x.space == space and old[:space] != new[:space] and (shuffled := _shuffle(b, x, axes)):
        return arrange(b, shuffled, axes, space)
    if order == sorted(order) and all(size.is_fixed for size in result.array.shape):
        return b.write(result, "{0}.reshape({1})", x, Code(", ".join(str(int(n)) for n in result.array.shape) or "()"))
    if len(old) == len(new) and all(old) and set(old) == set(new):
        return b.write(result, "{0}.transpose({1})", x, Code(", ".join(str(old.index(axis)) for axis in new)))
    if [axis for axis in old if axis] == [axis for axis in new if axis] and all(old):
        return b.write(result, "{0}[{1}]", x, Code(", ".join(":" if axis else "None" for axis in new)))
    return _rearrange(b, x, result)


def _rearrange(b: Builder, x: Tensor, result: Tensor) -> Tensor:
    letters = {4: "bthw", 3: "bhw", 0: "ijklmnopqrs"}[x.space] + "cdefgxyz"
    names = {
        factor: letter + (str(index) if len(solid(axis)) > 1 else "")
        for letter, axis in zip(letters, x.axes, strict=False)
        for index, factor in enumerate(solid(axis), 1)
    }

    def pattern(axes: Sequence[Group]) -> str:
        groups = ([names[factor] for factor in solid(axis)] or ["1"] for axis in axes)
        return " ".join(group[0] if len(group) == 1 else f"({' '.join(group)})" for group in groups)

    # einops works out one factor of each axis, which had better be one that varies.
    given = [f for axis in x.axes for f in sorted(solid(axis), key=lambda f: (f.size.is_fixed, -int(f.size)))[1:]]
    sizes = "".join(f", {names[factor]}={{{index}}}" for index, factor in enumerate(given, 2))
    text = f"{pattern(x.axes)} -> {pattern(result.axes)}"
    return b.write(result, f"rearrange({{0}}, {{1}}{sizes})", x, text, *(factor.size for factor in given))


def _shuffle(b: Builder, x: Tensor, axes: Sequence[Group]) -> Tensor | None:
    """Moves cells of pixels into the channels or out of them, by a layer that keeps a mesh's split, if asked to."""
    old, new = ([solid(axis) for axis in each[1 : x.space]] for each in (x.axes, axes))
    channels = solid(joined(x.axes[x.space :]))
    for is_folding, (long, short) in ((True, (old, new)), (False, (new, old))):
        cells = [whole[len(start) :] for whole, start in zip(long, short, strict=True)]
        fits = all(whole == start + cell for whole, start, cell in zip(long, short, cells, strict=True))
        if not fits or solid(x.axes[0]) != solid(axes[0]) or not size_of(joined(cells)).is_fixed:
            continue
        if not is_folding and not set(joined(cells)) <= set(channels):
            continue
        factors = tuple(int(size_of(cell)) for cell in cells)
        factors = factors[1:] if len(factors) == 3 and factors[0] == 1 else factors
        rest = tuple(factor for factor in solid(joined(axes[x.space :])) if factor not in joined(cells))
        before, after = (channels, channels + joined(cells)) if is_folding else (rest + joined(cells), rest)
        x = arrange(b, x, (*x.axes[: x.space], before), x.space)
        target = (*axes[: x.space], after)
        argument = factors[0] if factors == factors[:1] * 2 else factors
        layer = Call("nn.PixelUnshuffle" if is_folding else "nn.PixelShuffle", {"factors": argument}, 1)
        return b.apply(Tensor(Array(tuple(map(size_of, target))), target, x.dims, x.space), layer, x)
    return None


def plain(b: Builder, x: Tensor) -> Tensor:
    """Returns the tensor as an array in PyTorch's own layout."""
    dims = tuple(dim or (Factor(Size.of(1)),) for dim in x.dims)
    return arrange(b, x.with_dims(dims), dims)


def settle(b: Builder, x: Tensor) -> Tensor:
    """Carries out any shuffle of pixels or of channels that the tensor's dimensions describe."""
    return arrange(b, x, x.settled_axes(), x.space) if x.space else x


def channels_last(b: Builder, x: Tensor) -> Tensor:
    """Returns (batch, channels, *space) as an array of (batch, *space, channels)."""
    return arrange(b, x, (x.dims[0], *x.dims[2:], x.dims[1]), x.ndim - 1 if x.ndim in (4, 5) else 0)


def reshape(b: Builder, x: Tensor, shape: Sequence[Size]) -> Tensor:
    if not all(int(size) for size in shape):
        raise Unsupported("it reshapes an empty tensor")
    if view := x.reshaped(shape) or (x := settle(b, x)).reshaped(shape):
        return view
    # The two shapes share no factors, so only an array in PyTorch's order can have both.
    flat = plain(b, x)
    free = next((axis for axis, size in enumerate(shape) if not size.is_fixed), None)
    sizes = tuple(-1 if axis == free else size for axis, size in enumerate(shape))
    return Tensor.of(b.compute(shape, "{0}.reshape({1})", flat, sizes))


def _first_layout(b: Builder, x: Tensor, is_good: Callable[[Tensor], bool]) -> Tensor:
    """Returns the tensor in the first layout that `is_good`, of those that stray ever further from a video."""
    if is_good(x):
        return x
    if x.space:
        settled = x.settled_axes()
        parts = [tuple(factor for factor in dim if factor in settled[-1]) for dim in x.dims]
        for axes in (settled, (*settled[:-1], *filter(None, parts))):
            if is_good(dataclasses.replace(x, axes=axes)):
                return arrange(b, x, axes, x.space)
    return plain(b, x)


def isolate(b: Builder, x: Tensor, *dims: int) -> tuple[Tensor, list[int]]:
    """Returns the tensor in a layout where each of these dimensions is an axis, and those axes."""
    for dim in dims:
        if not solid(x.dims[dim]) and x.axis_of(dim) is None:  # It was added by a view.
            unit = (Factor(Size.of(1)),)
            x = x.with_dims(unit if index == dim % x.ndim else group for index, group in enumerate(x.dims))
            spare = [axis for axis, group in enumerate(x.axes) if not set(group) & set(joined(x.dims))]
            index = spare[0] if spare else len(x.axes) if x.space else 0
            x = arrange(b, x, (*x.axes[:index], unit, *x.axes[index + bool(spare) :]), x.space)
    x = _first_layout(b, x, lambda y: all(y.axis_of(dim) is not None for dim in dims))
    return x, [axis for dim in dims if (axis := x.axis_of(dim)) is not None]


def separate(b: Builder, x: Tensor, dims: Iterable[int]) -> tuple[Tensor, tuple[int, ...]]:
    """Returns the tensor in a layout where some axes make up just these dimensions, in any order, and those axes."""
    factors = set(solid(joined(x.dims[dim] for dim in dims)))
    x = _first_layout(b, x, lambda y: all(len({f in factors for f in solid(axis)}) < 2 for axis in y.axes))
    return x, tuple(axis for axis, group in enumerate(x.axes) if factors & set(group))


def conform(b: Builder, x: Tensor, lead: Tensor, *, keep_rank: bool = False) -> Tensor:
    """Lays `x` out so that JAX broadcasts it against `lead` as PyTorch does. No dimension of it may be longer."""
    shape = (Size.of(1),) * (lead.ndim - x.ndim) + x.shape
    wanted = [f for size, dim in zip(shape, lead.dims, strict=True) if not size.is_one for f in solid(dim)]
    x = reshape(b, x, [factor.size for factor in wanted])
    own = dict(zip(wanted, x.dims, strict=True))
    axes = []
    for axis in lead.axes:
        if missing := [f for f in solid(axis) if f not in own] if own.keys() & set(axis) else []:
            x, more = _repeated(b, x, missing)
            own |= more
        axes.append(joined(own.get(factor, ()) for factor in axis))
    if not keep_rank and not joined(axes) and len(x.axes) <= len(axes):
        return x
    if not keep_rank and not x.space:
        axes = list(itertools.dropwhile(lambda axis: not axis, axes))
    return arrange(b, x, axes, lead.space if len(axes) == len(lead.axes) else 0)


def _repeated(b: Builder, x: Tensor, factors: Sequence[Factor]) -> tuple[Tensor, dict[Factor, Group]]:
    """Broadcasts along new factors, for an axis of which the tensor has only a part."""
    new: dict[Factor, Group] = {factor: (Factor(factor.size),) for factor in factors}
    x = arrange(b, x, (*x.axes, *[()] * len(new)), x.space)
    axes = (*x.axes[: -len(new)], *new.values())
    like = Tensor(Array(tuple(map(size_of, axes))), axes, (*x.dims, *new.values()), x.space)
    sizes = tuple(factor.size for factor in factors)
    return b.write(like, "jnp.tile({0}, {1})", x, sizes), new


def broadcast(b: Builder, operands: Sequence[Tensor], shape: Sequence[Size]) -> tuple[Tensor, list[Tensor]]:
    """Returns a layout for an elementwise result of this shape, and the operands laid out to match."""
    index = max(range(len(operands)), key=lambda i: (operands[i].space, sum(size_of(joined(operands[i].dims)).values)))
    lead = operands[index]
    lead = lead.with_dims(((),) * (len(shape) - lead.ndim) + lead.dims)
    if sum(bool(x.space) for x in operands) > 1:
        lead = settle(b, lead)
    short = [dim for dim, size in enumerate(shape) if lead.shape[dim] != size]
    lead, axes = isolate(b, lead, *short)
    like = lead.resized((dim, axis, shape[dim]) for dim, axis in zip(short, axes, strict=True))
    return like, [lead if i == index else conform(b, x, like) for i, x in enumerate(operands)]
