"""PyTorch's tensors as views of channels-last JAX arrays.

A permutation or a reshape writes no code. It only changes which factors of the array's axes make up each of the
tensor's dimensions. Frames that PyTorch folds into the batch thus stay where they are:

    the array's axes          (batch) (time) (height) (width) (channels)
    the tensor's dimensions   (batch time) (channels) (height) (width)

Data moves only when an operation needs the factors in another place.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence

from jaxvae.translation._program import Array
from jaxvae.translation._sizes import Size, product


@dataclasses.dataclass(frozen=True, eq=False)
class Factor:
    """An axis of an array, or one of the parts into which a reshape has split it."""

    size: Size


Group = tuple[Factor, ...]
"""The factors of one axis or dimension, the slowest first."""


def joined(groups: Iterable[Group]) -> Group:
    return tuple(itertools.chain.from_iterable(groups))


def solid(group: Iterable[Factor]) -> Group:
    """Returns the factors other than those of size 1, which may lie anywhere."""
    return tuple(factor for factor in group if not factor.size.is_one)


def size_of(group: Iterable[Factor]) -> Size:
    return product(factor.size for factor in group)


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    array: Array
    axes: tuple[Group, ...]
    dims: tuple[Group, ...]
    space: int = 0
    """How many axes come before the channels: 4 in a video, 3 in images, and 0 in any other array."""

    @classmethod
    def of(cls, array: Array, *, channels_last: bool = False) -> "Tensor":
        """Returns the tensor that has an array's axes in order, or else with the last one second."""
        axes = tuple((Factor(size),) for size in array.shape)
        if not channels_last:
            return cls(array, axes, axes)
        return cls(array, axes, (axes[0], axes[-1], *axes[1:-1]), len(axes) - 1 if len(axes) in (4, 5) else 0)

    @property
    def ndim(self) -> int:
        return len(self.dims)

    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple(map(size_of, self.dims))

    def with_dims(self, dims: Iterable[Group]) -> "Tensor":
        return dataclasses.replace(self, dims=tuple(dims))

    def permuted(self, order: Iterable[int]) -> "Tensor":
        return self.with_dims(self.dims[dim] for dim in order)

    def axis_of(self, dim: int) -> int | None:
        """Returns the axis that is exactly this dimension, if there is one."""
        group = self.dims[dim]
        if solid(group):
            return next((axis for axis, own in enumerate(self.axes) if solid(own) == solid(group)), None)
        return next((axis for axis, own in enumerate(self.axes) if not solid(own) and set(own) & set(group)), None)

    def resized(self, changes: Iterable[tuple[int, int, Size]]) -> "Tensor":
        """Returns a new array in this layout, in which each (dimension, axis, size) has changed its size."""
        axes, dims = list(self.axes), list(self.dims)
        for dim, axis, size in changes:
            axes[axis] = dims[dim] = (Factor(size),)
        return Tensor(Array(tuple(map(size_of, axes))), tuple(axes), tuple(dims), self.space)

    def reshaped(self, shape: Sequence[Size]) -> "Tensor | None":
        """Returns a view of this shape, or None if that would cut across factors."""
        merged = self._merged()
        axes, waiting, dims = merged.axes, list(joined(merged.dims)), []
        for size in shape:
            group: list[Factor] = []
            if size.is_one and waiting and waiting[0].size.is_one:
                group.append(waiting.pop(0))
            while not (left := size // size_of(group)).is_one:
                if not waiting:
                    return None
                factor = waiting.pop(0)
                if not factor.size.divides(left):
                    if not left.divides(factor.size):
                        return None
                    parts = Factor(left), Factor(factor.size // left)
                    axes = _substituted(axes, {factor: parts})
                    factor, waiting = parts[0], [parts[1], *waiting]
                group.append(factor)
            dims.append(tuple(group))
        return Tensor(self.array, axes, tuple(dims), self.space)

    def _merged(self) -> "Tensor":
        """Joins the factors that are neighbours both in the array and in the tensor."""
        neighbours = {pair for axis in self.axes for pair in itertools.pairwise(solid(axis))}
        for a, b in itertools.pairwise(solid(joined(self.dims))):
            if (a, b) in neighbours:
                table = {a: (Factor(a.size * b.size),), b: ()}
                axes, dims = _substituted(self.axes, table), _substituted(self.dims, table)
                return Tensor(self.array, axes, dims, self.space)._merged()
        return self

    def settled_axes(self) -> tuple[Group, ...]:
        """Returns the axes of the video that the tensor's dimensions describe, after any shuffle of pixels."""
        starts = {solid(axis)[0]: index for index, axis in enumerate(self.axes[: self.space]) if solid(axis)}
        axes = [self.axes[0], *(() if solid(axis) else axis for axis in self.axes[1 : self.space])]
        channels: list[Factor] = []
        for dim in self.dims:
            index = 0
            for factor in dim:
                index = starts.get(factor, index)
                if index and not factor.size.is_one and factor not in self.axes[0]:
                    axes[index] += (factor,)
                elif factor not in joined(axes) and not (
                    factor.size.is_one and factor in joined(self.axes[: self.space])
                ):
                    channels.append(factor)
        return (*axes, tuple(channels))


def _substituted(groups: Iterable[Group], table: dict[Factor, Group]) -> tuple[Group, ...]:
    return tuple(joined(table.get(factor, (factor,)) for factor in group) for group in groups)
