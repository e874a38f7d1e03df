"""Describes a job that both models are given, and makes the job of calling any two modules on the same input."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxvae.parallel import shard
from jaxvae.runtime.options import precision_name
from jaxvae.testing._arrays import layouts
from jaxvae.testing._outputs import named_outputs
from jaxvae.testing._torch_side import to_tensor

_CALL_OPTIONS = ("mesh", "split", "implementation", "remat", "precision")


@dataclasses.dataclass(frozen=True)
class Trial:
    """One job for both models, each of which gives its outputs by name.

    Attributes:
        ours: Takes the Flax model, `inputs`, and `options` as keywords.
        theirs: Takes the PyTorch module and `torch_inputs`.
        layer_by_layer: Stands in for `ours` when layers are recorded, if that would cut the input into chunks.
        is_chunked: Whether each model cuts the input in its own way, so that a layer's calls are compared joined.
        keeps_sequences: Whether PyTorch is known to lay out an array of three axes as the Flax model does.
    """

    ours: Callable[..., dict[str, Any]]
    theirs: Callable[..., dict[str, Any]]
    inputs: tuple[Any, ...]
    torch_inputs: tuple[Any, ...]
    options: Mapping[str, Any]
    input_name: str = "input"
    layer_by_layer: Callable[..., Any] | None = None
    is_chunked: bool = False
    keeps_sequences: bool = False

    def run_flax(self, model: Any) -> dict[str, Any]:
        return self.ours(model, *self.inputs, **self.options)

    def run_for_recording(self, model: Any) -> Any:
        """Runs the Flax model on one device."""
        options = {name: value for name, value in self.options.items() if name not in ("mesh", "split")}
        return (self.layer_by_layer or self.ours)(model, *self.inputs, **options)

    def run_torch(self, module: Any) -> dict[str, Any]:
        return self.theirs(module, *self.tensors_for(module))

    def tensors_for(self, module: Any) -> list[Any]:
        """Returns copies of PyTorch's inputs, in the module's dtype and on its device."""
        return [to_tensor(each, module) for each in self.torch_inputs]

    def output_layouts(self, rank: int) -> list[tuple[int, ...]]:
        """Returns the orders of axes that may take one of PyTorch's outputs to the Flax model's layout."""
        return [(0, 1, 2)] if rank == 3 and self.keeps_sequences else layouts(rank)

    def scaled(self, factor: float) -> "Trial":
        """Returns the same job with its floating-point inputs multiplied by `factor`."""
        inputs = tuple((x * np.float32(factor)).astype(x.dtype) if is_float_array(x) else x for x in self.inputs)
        tensors = (x * factor if hasattr(x, "detach") and x.is_floating_point() else x for x in self.torch_inputs)
        return dataclasses.replace(self, inputs=inputs, torch_inputs=tuple(tensors))


def is_float_array(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype.kind not in "iub"


def call_trial(module: Any, x: Any, torch_x: Any, options: Mapping[str, Any]) -> Trial:
    """Returns the job of running `model(*x)` beside `module(*torch_x)`."""
    if unknown := sorted(options.keys() - set(_CALL_OPTIONS)):
        raise ValueError(f"The options {unknown} are unknown; choose among {_CALL_OPTIONS}.")
    if x is None:
        raise ValueError("x is missing. Give the Flax input: a channels-last array, or a tuple of its arguments.")
    inputs = tuple(map(checked_input, x if isinstance(x, tuple) else (x,)))
    has_sequence_convolution = _convolves_sequences(module)
    channels_first = [is_float_array(each) and each.ndim > 3 - has_sequence_convolution for each in inputs]
    keeps_sequences = torch_x is None and not has_sequence_convolution and not any(channels_first)
    if torch_x is None:
        torch_x = tuple(np.moveaxis(x, -1, 1) if moves else x for x, moves in zip(inputs, channels_first, strict=True))
    tensors = tuple(to_tensor(each, module) for each in (torch_x if isinstance(torch_x, tuple) else (torch_x,)))
    return Trial(call, _call_torch, inputs, tensors, options, keeps_sequences=keeps_sequences)


def checked_input(x: Any) -> Any:
    """Returns an argument of the Flax model, on the host if it is an array."""
    if hasattr(x, "detach"):
        raise ValueError(
            "x is a PyTorch tensor. Give the Flax input, a channels-last NumPy or JAX array. For a tensor, that is "
            "tensor.movedim(1, -1).numpy()."
        )
    return np.asarray(x) if isinstance(x, jax.Array) else x


def call(model: Any, *inputs: Any, mesh: Any = None, precision: Any = "highest", **options: Any) -> dict[str, Any]:
    """Calls a Flax module through `jaxvae.shard`, and returns its outputs by name."""
    name = precision_name(precision)
    with jax.default_matmul_precision(name) if name else contextlib.nullcontext():
        return shard(_call_flax, mesh, **options)(model, *inputs)


def _call_flax(model: Any, *inputs: Any) -> dict[str, Any]:
    return collections.OrderedDict(named_outputs(model(*inputs)))  # `jax.jit` would sort the keys of a plain dict.


def _call_torch(module: Any, *tensors: Any) -> dict[str, Any]:
    return named_outputs(module(*tensors))


def _convolves_sequences(module: Any) -> bool:
    import torch

    return any(isinstance(member, torch.nn.Conv1d | torch.nn.ConvTranspose1d) for member in module.modules())
