"""Describes a case on which both models are run, runs them on it, and lines up their outputs."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxvae.checkpoints import TorchModule, listing
from jaxvae.parallel import shard
from jaxvae.runtime.options import precision_name
from jaxvae.testing._arrays import OutputPairs, largest, layouts, named_outputs, nearest_layout, to_numpy
from jaxvae.testing._rounding import Measurement, Score
from jaxvae.testing._torch_reference import TorchModel, dtype_name, to_tensor

_CALL_OPTIONS = ("mesh", "split", "implementation", "remat", "precision")


@dataclasses.dataclass(frozen=True)
class ParityCase:
    """One input and call for both models, each of which gives its outputs by name.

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

    def run_flax(self, model: nnx.Module) -> dict[str, Any]:
        return self.ours(model, *self.inputs, **self.options)

    def run_for_recording(self, model: nnx.Module) -> Any:
        """Runs the Flax model on one device."""
        options = {name: value for name, value in self.options.items() if name not in ("mesh", "split")}
        return (self.layer_by_layer or self.ours)(model, *self.inputs, **options)

    def run_torch(self, module: TorchModule) -> dict[str, Any]:
        return self.theirs(module, *self.tensors_for(module))

    def tensors_for(self, module: TorchModule) -> list[Any]:
        """Returns copies of PyTorch's inputs, in the module's dtype and on its device."""
        return [to_tensor(each, module) for each in self.torch_inputs]

    def output_layouts(self, rank: int) -> list[tuple[int, ...]]:
        """Returns the orders of axes that may take one of PyTorch's outputs to the Flax model's layout."""
        return [(0, 1, 2)] if rank == 3 and self.keeps_sequences else layouts(rank)

    def scaled(self, factor: float) -> Self:
        """Returns the same case with its floating-point inputs multiplied by `factor`."""
        inputs = tuple((x * np.float32(factor)).astype(x.dtype) if is_float_array(x) else x for x in self.inputs)
        tensors = (x * factor if hasattr(x, "detach") and x.is_floating_point() else x for x in self.torch_inputs)
        return dataclasses.replace(self, inputs=inputs, torch_inputs=tuple(tensors))


def is_float_array(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype.kind not in "iub"


def module_case(module: TorchModule, x: Any, torch_x: Any, options: Mapping[str, Any]) -> ParityCase:
    """Returns the case of running `model(*x)` beside `module(*torch_x)`."""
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
    return ParityCase(call, _call_torch, inputs, tensors, options, keeps_sequences=keeps_sequences)


def checked_input(x: Any) -> Any:
    """Returns an argument of the Flax model, on the host if it is an array."""
    if hasattr(x, "detach"):
        raise ValueError(
            "x is a PyTorch tensor. Give the Flax input, a channels-last NumPy or JAX array. For a tensor, that is "
            "tensor.movedim(1, -1).numpy()."
        )
    return np.asarray(x) if isinstance(x, jax.Array) else x


def call(
    model: nnx.Module, *inputs: Any, mesh: Any = None, precision: Any = "highest", **options: Any
) -> dict[str, Any]:
    """Calls a Flax module through `jaxvae.shard`, and returns its outputs by name."""
    name = precision_name(precision)
    with jax.default_matmul_precision(name) if name else contextlib.nullcontext():
        return shard(_call_flax, mesh, **options)(model, *inputs)


def _call_flax(model: nnx.Module, *inputs: Any) -> dict[str, Any]:
    return collections.OrderedDict(named_outputs(model(*inputs)))  # `jax.jit` would sort the keys of a plain dict.


def _call_torch(module: TorchModule, *tensors: Any) -> dict[str, Any]:
    return named_outputs(module(*tensors))


def _convolves_sequences(module: TorchModule) -> bool:
    import torch

    return any(isinstance(member, torch.nn.Conv1d | torch.nn.ConvTranspose1d) for member in module.modules())


@dataclasses.dataclass(frozen=True)
class SharedOutput:
    """An output that both models give. Its arrays are in float64 and in the Flax model's layout."""

    torch_name: str
    axes: tuple[int, ...]
    """The order of axes that takes PyTorch's tensor to the Flax model's layout."""
    dtype: str
    """The dtype in which the Flax model gives it."""
    actual: np.ndarray
    expected: np.ndarray

    @property
    def is_float(self) -> bool:
        return bool(jnp.issubdtype(self.dtype, jnp.floating))


class CaseResults:
    """Holds the outputs of both models for one case.

    Attributes:
        called: The copy of the Flax model that was called, with whatever the call changed in it.
        shared: The outputs that both models give, by the Flax model's names.
    """

    def __init__(self, model: nnx.Module, torch_model: TorchModel, case: ParityCase) -> None:
        self.model, self.torch_model, self.case = model, torch_model, case
        self.called = nnx.clone(model)
        ours = case.run_flax(self.called)  # It runs first, since it checks the input.
        with torch_model.running_in() as module:
            theirs = case.run_torch(module)
        self._pairs = OutputPairs.of(ours, theirs)
        self.shared: dict[str, SharedOutput] = {}
        for name, torch_name in self._pairs.shared.items():
            actual, tensor = to_numpy(ours[name], "float64"), to_numpy(theirs[torch_name], "float64")
            axes = nearest_layout(tensor, actual, case.output_layouts(tensor.ndim))
            self.shared[name] = SharedOutput(torch_name, axes, dtype_name(ours[name]), actual, tensor.transpose(axes))

    def measurement(self) -> Measurement:
        actual = {name: output.actual for name, output in self.shared.items()}
        expected = {name: output.expected for name, output in self.shared.items()}
        scales = {name: largest(y) for name, y in expected.items()}
        return Measurement(actual, expected, scales, self._ours, self._theirs)

    def unpaired_scores(self, limit: float) -> dict[str, Score]:
        """Returns an infinite error for each output that only one of the models gives."""
        missing = (f"PyTorch's {name}" if name in self.shared else name for name in self._pairs.missing)
        return dict.fromkeys((*self._pairs.extra, *missing), Score(math.inf, limit))

    def faults(self) -> Iterator[str]:
        """Yields a sentence for outputs that are missing, for those that are extra, and for each misshapen one."""
        if self._pairs.missing:
            yield (
                f"PyTorch gives {listing(self._pairs.missing)}, which the Flax model does not. To leave it out, drop "
                "it in PyTorch, as with module.register_forward_hook(lambda _, inputs, outputs: outputs[0])."
            )
        if self._pairs.extra:
            yield f"The Flax model gives {listing(self._pairs.extra)}, which PyTorch does not."
        for name, output in self.shared.items():
            if output.actual.shape != output.expected.shape:
                torch_shape = output.expected.transpose(np.argsort(output.axes)).shape
                yield f"The shape of {name} is {output.actual.shape} in Flax, but {torch_shape} in PyTorch."

    def _ours(self, factor: float) -> dict[str, np.ndarray]:
        outputs = self.case.scaled(factor).run_flax(nnx.clone(self.model))
        return {name: to_numpy(outputs[name], "float64") for name in self.shared}

    def _theirs(self, dtype: str | None, factor: float) -> dict[str, np.ndarray]:
        with self.torch_model.running_in(dtype) as module:
            outputs = self.case.scaled(factor).run_torch(module)
        return {name: to_numpy(outputs[y.torch_name], "float64").transpose(y.axes) for name, y in self.shared.items()}
