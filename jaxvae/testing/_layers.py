"""Runs both models with every pair of layers recorded, and measures each pair."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from jaxvae.checkpoints import flax_modules
from jaxvae.nn import Layer
from jaxvae.testing._arrays import as_activation, error_of, first_array, to_numpy
from jaxvae.testing._cases import ParityCase
from jaxvae.testing._pairs import Counterparts, ancestors
from jaxvae.testing._torch_reference import TorchCall, TorchModel, record_torch


class FlaxCall(NamedTuple):
    """The first array that a module took, if any, and the first that it gave."""

    name: str
    input: np.ndarray | None
    output: np.ndarray


def _record_flax(model: nnx.Module, names: Collection[str], run: Callable[[Any], Any]) -> list[FlaxCall]:
    """Returns the calls of the modules `names` during `run(model)`, in the order in which they finish.

    It runs a copy of the model on one device, since the order of records is kept only there.
    """
    calls: list[FlaxCall] = []

    def keep(name: str, x: Any, y: Any) -> None:
        calls.append(FlaxCall(name, None if x is None else to_numpy(x), to_numpy(y)))

    with jax.set_mesh(None):
        graph, state = nnx.split(model)
        copy = nnx.merge(graph, jax.tree.map(_on_one_device, state))
        for name, module in flax_modules(copy).items():
            if name in names and callable(module):
                _add_recording(module, functools.partial(keep, name))
        run(copy)
    jax.effects_barrier()
    return calls


def _on_one_device(weight: Any) -> Any:
    is_spread = isinstance(weight, jax.Array) and len(weight.sharding.device_set) > 1
    if not is_spread:
        return weight
    return weight.addressable_data(0) if weight.is_fully_replicated else jax.device_put(np.asarray(weight))


def _add_recording(module: Any, keep: Callable[[Any, Any], None]) -> None:
    """Changes the module's class in place, so that whoever holds it still finds its attributes."""
    cls: Any = type(module)
    only_advances = isinstance(module, Layer) and cls.__call__ is Layer.__call__
    recording = _recording_layer(cls, module._takes_anything) if only_advances else _recording_module(cls)
    object.__setattr__(module, "__class__", recording)
    module._send = lambda x, y: jax.debug.callback(keep, x, y, ordered=True)


def _report(module: Any, inputs: Any, outputs: Any) -> None:
    if (y := first_array(outputs)) is not None:
        module._send(first_array(inputs), y)


@functools.cache
def _recording_module(cls: Any) -> type:
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = cls.__call__(self, *args, **kwargs)
        _report(self, (args, kwargs), outputs)
        return outputs

    return type(cls)(cls.__name__, (cls,), {"__call__": __call__})


@functools.cache
def _recording_layer(cls: Any, takes_anything: bool) -> type:
    """Returns a subclass with an `advance` of its own. It is not fused with its neighbours, so its output exists."""

    def advance(self: Any, x: jax.Array, state: Any, step: Any) -> tuple[jax.Array, Any]:
        y, state = cls.advance(self, x, state, step)
        _report(self, x, y)
        return y, state

    return type(cls)(cls.__name__, (cls,), {"advance": advance, "_takes_anything": takes_anything})


@dataclasses.dataclass(frozen=True)
class ActivationPair:
    """The same activation in both models, channels-last."""

    ours: np.ndarray
    theirs: np.ndarray

    @functools.cached_property
    def error(self) -> float:
        return error_of(self.ours, self.theirs)


@dataclasses.dataclass(frozen=True)
class LayerCall:
    """One call of a layer in both models. `input` is None where it cannot be compared."""

    name: str
    label: str
    """The name, with the call's number if the layer is used again."""
    layer: nnx.Module
    torch_call: TorchCall
    input: ActivationPair | None
    output: ActivationPair

    @functools.cached_property
    def error(self) -> float:
        return self._error(self.output.theirs)

    def error_against(self, tensor: np.ndarray) -> float:
        """Returns the error if PyTorch's layer had given `tensor`."""
        return self._error(as_activation([tensor], self.output.ours))

    def _error(self, theirs: np.ndarray) -> float:
        """Returns the error against `theirs`, or against its SiLU if the Flax layer is a norm that ends in one."""
        ends_in_silu = getattr(getattr(self.layer, "_norm", self.layer), "silu", False) is True
        readings = [theirs, np.asarray(jax.nn.silu(theirs))] if ends_in_silu else [theirs]
        return min(error_of(self.output.ours, reading) for reading in readings)


def measure(
    model: nnx.Module, torch_model: TorchModel, case: ParityCase, pairs: Counterparts, tolerance: float
) -> list[LayerCall]:
    """Returns the layers' calls in the order in which the Flax model finishes them.

    A layer is left out if it differs only because the two models draw its bounds differently.
    """
    ours = _record_flax(model, pairs.keys(), case.run_for_recording)
    with torch_model.running_in() as module:
        wanted = {name: module.get_submodule(name) for names in pairs.values() for name in names}
        theirs = record_torch(wanted, lambda: case.run_torch(module), keep_inputs=not case.is_chunked)
    layers = flax_modules(model)
    if case.is_chunked:
        return _joined(ours, theirs, pairs, layers)

    counts, seen, measured = collections.Counter(call.name for call in ours), collections.Counter[str](), []
    for call in ours:
        index = seen[call.name]
        seen[call.name] += 1
        candidates = [
            theirs[name][index] for name in pairs[call.name] if len(theirs.get(name, ())) == counts[call.name]
        ]
        label = f"{call.name} (call {index + 1})" if index else call.name
        if options := [_measured(call, candidate, label, layers[call.name]) for candidate in candidates]:
            measured.append(min(options, key=lambda m: (m.error > tolerance, not _input_agrees(m, tolerance))))
    return [each for i, each in enumerate(measured) if not _is_harmless(each, measured[i + 1 :], tolerance)]


def _measured(call: FlaxCall, torch_call: TorchCall, label: str, layer: nnx.Module) -> LayerCall:
    x, torch_x = call.input, first_array((torch_call.args, torch_call.kwargs))
    inputs = None if x is None or torch_x is None else ActivationPair(x, as_activation([to_numpy(torch_x)], x))
    outputs = ActivationPair(call.output, as_activation([torch_call.output], call.output))
    return LayerCall(call.name, label, layer, torch_call, inputs, outputs)


def _input_agrees(layer: LayerCall, tolerance: float) -> bool:
    return layer.input is not None and layer.input.error <= tolerance


def _is_harmless(layer: LayerCall, later: Sequence[LayerCall], tolerance: float) -> bool:
    """Returns whether a layer that differs does no harm: the module round it agrees, or a layer that it feeds."""
    if layer.error <= tolerance:
        return False
    for outer in ancestors(layer.name):
        enclosing = next((each for each in later if each.name == outer), None)
        if enclosing is not None and enclosing.error <= tolerance:
            return True
    result = layer.output.ours.ravel()
    fed = (each for each in later if each.input is not None and np.array_equal(each.input.ours.ravel(), result))
    return any(each.error <= tolerance or _input_agrees(each, tolerance) for each in fed)


def _joined(
    ours: Sequence[FlaxCall], theirs: dict[str, list[TorchCall]], pairs: Counterparts, layers: dict[str, nnx.Module]
) -> list[LayerCall]:
    """Joins each layer's outputs for all the chunks of time into one call."""
    chunks: dict[str, list[np.ndarray]] = collections.defaultdict(list)
    for call in ours:
        chunks[call.name].append(call.output)
    measured = []
    for name, parts in chunks.items():
        if calls := theirs.get(pairs[name][0]):
            output = np.concatenate(parts, axis=1)
            values = ActivationPair(output, as_activation([call.output for call in calls], output))
            # Other shapes mean another order of work, such as convolving frames before repeating them. The enclosing
            # block covers it.
            if values.theirs.shape == output.shape:
                measured.append(LayerCall(name, name, layers[name], calls[0], None, values))
    return measured
