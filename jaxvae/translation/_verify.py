"""Compares a translation with its PyTorch module, at the example's size and at others."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxvae.checkpoints import TorchModule, TorchTensor
from jaxvae.parallel import shard
from jaxvae.parallel.mesh import Layout, using
from jaxvae.translation._errors import TranslationError
from jaxvae.translation._export import Forward, as_tree, working_copy
from jaxvae.translation._guards import Guards
from jaxvae.translation._interpret import ChannelsFirst

_TOLERANCE = 1e-4
_ROUNDINGS = 4
"""A larger error passes up to this many times PyTorch's own distance from float64, as in `jaxvae.testing.compare`."""
_MOST_ROUNDING = 1e-2


@dataclasses.dataclass(frozen=True)
class Reference:
    """The PyTorch computation that a translation must equal."""

    module: TorchModule
    forward: Forward
    moves: ChannelsFirst

    def run(self, inputs: Sequence[TorchTensor], dtype: str = "float32") -> Any:
        """Returns the result in PyTorch's layout, from a copy, so that no call sees another's caches."""
        import torch

        tensors = [x.to(getattr(torch, dtype) if x.is_floating_point() else x.dtype, copy=True) for x in inputs]
        with torch.no_grad():
            return as_tree(self.forward(working_copy(self.module, dtype), *tensors))

    def check_takes(self, inputs: Sequence[TorchTensor]) -> None:
        """Refuses an example on which the module fails in PyTorch."""
        try:
            self.run(inputs)
        except TranslationError:
            raise
        except Exception as error:  # The module's own code runs here, and may fail in any way.
            given = " and ".join(f"{tuple(x.shape)} in {str(x.dtype).removeprefix('torch.')}" for x in inputs)
            raise TranslationError(
                f"This {type(self.module).__name__} fails in PyTorch on the example, which it gets as {given}: "
                f"{error}\nThe example must be channels-last, with a batch axis and with floats for pixels."
            ) from error

    def custom_gradients(self, inputs: Sequence[TorchTensor]) -> list[str]:
        """Returns the names of the `torch.autograd.Function`s that the result depends on."""
        import torch

        with torch.inference_mode(False), torch.enable_grad():  # The caller's mode must not hide them.
            module = working_copy(self.module)
            tensors = [x.clone() for x in inputs]
            for x in (*module.parameters(), *tensors):
                x.requires_grad_(x.is_floating_point())
            try:
                results = jax.tree.leaves(as_tree(self.forward(module, *(x.clone() for x in tensors))))
            except RuntimeError:  # PyTorch has no gradient for it, so none can differ.
                return []
        seen, waiting = set(), [x.grad_fn for x in results]
        while waiting:
            if (node := waiting.pop()) is not None and node not in seen:
                seen.add(node)
                waiting += [source for source, _ in node.next_functions]
        custom = (node for node in seen if isinstance(node, torch.autograd.function.BackwardCFunction))
        return sorted({node.name().removesuffix("Backward") for node in custom})

    def arrays(self, tree: Any) -> list[np.ndarray]:
        return [(x.movedim(1, -1) if self.moves(x) else x).numpy() for x in jax.tree.leaves(tree)]

    def difference(self, model: nnx.Module, inputs: Sequence[TorchTensor]) -> str | None:
        """Returns how the model differs from PyTorch on these inputs, or None if only by rounding."""
        expected = self.arrays(self.run(inputs))
        with jax.default_matmul_precision("highest"), using(layout=Layout()):
            actual = jax.tree.leaves(shard(model, implementation="reference")(*self.arrays(list(inputs))))
        if (shapes := [x.shape for x in actual]) != (wanted := [x.shape for x in expected]):
            return f"it gives the shapes {shapes}, and PyTorch {wanted}"
        errors = list(map(_error, actual, expected))
        limits = [_TOLERANCE] * len(errors)
        if max(errors, default=0) > _TOLERANCE:
            try:
                roundings = map(_error, expected, self.arrays(self.run(inputs, "float64")))
                limits = [max(_TOLERANCE, _ROUNDINGS * own * (own < _MOST_ROUNDING)) for own in roundings]
            except RuntimeError:  # The module's code insists on float32, so its rounding excuses nothing.
                pass
        worst = max((error for error, limit in zip(errors, limits, strict=True) if not error <= limit), default=None)
        return None if worst is None else f"its result is off by {worst:.1e} of PyTorch's largest value"


def is_close(actual: TorchTensor, expected: TorchTensor) -> bool:
    return _error(actual.numpy(), expected.numpy()) <= _TOLERANCE


def _error(actual: Any, expected: np.ndarray) -> float:
    wide = np.complex128 if np.iscomplexobj(expected) else np.float64
    actual, expected = np.asarray(actual, wide), expected.astype(wide)
    finite = np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True) or not np.isfinite(actual[finite]).all():
        return np.inf
    largest = np.abs(expected[finite]).max(initial=0)
    return float(np.abs(actual[finite] - expected[finite]).max(initial=0) / (largest or 1))


def other_sizes(guards: Guards, multiples: Sequence[int]) -> dict[str, int]:
    """Returns a size for each symbol that is near the exported one, and differs from it wherever the guards allow.

    The first input's dimensions change by `multiples`, if those are given.
    """
    sizes, steps = dict(guards.samples[0]), dict(zip(guards.shapes[0], multiples, strict=False))
    for order, (symbol, allowed) in enumerate(guards.ranges.items()):
        own, step = sizes[str(symbol)], math.lcm(allowed.step, steps.get(symbol, 1))
        # A change of a fifth reaches most of the smaller maps inside a network too.
        far = step * (1 + order % 2 + own // 5 // step) if order else step
        options = (size for size in (own + far, own - far, own + step, own - step) if size in allowed)
        sizes[str(symbol)] = next((size for size in options if guards.admits({**sizes, str(symbol): size})), own)
    return sizes


def resized(inputs: Sequence[TorchTensor], shapes: Sequence[tuple[int, ...]]) -> Iterator[TorchTensor]:
    """Yields inputs of other shapes, drawn from the examples' own entries so that they suit the module."""
    import torch

    generator = torch.Generator().manual_seed(0)
    for x, shape in zip(inputs, shapes, strict=True):
        if x.is_floating_point() and x.numel() > 1 and x.min() == x.max():  # Zeros would hide most mistakes.
            yield x.flatten()[0] + torch.rand(shape, generator=generator)
        else:
            yield x.flatten()[torch.randint(x.numel(), shape, generator=generator)]
