"""Runs both models with every pair of layers recorded, and measures each pair."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxvae.checkpoints import modules
from jaxvae.testing import _jax_side, _torch_side
from jaxvae.testing._arrays import as_activation, error_of
from jaxvae.testing._jax_side import FlaxCall
from jaxvae.testing._pairs import Counterparts, ancestors
from jaxvae.testing._precision import TorchModel
from jaxvae.testing._torch_side import TorchCall
from jaxvae.testing._trials import Trial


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
    """This is the name, with the call's number if the layer is used again."""
    layer: Any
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
        """Our norms may end in the SiLU that PyTorch applies after its own."""
        ends_in_silu = getattr(getattr(self.layer, "_norm", self.layer), "silu", False) is True
        readings = [theirs, np.asarray(jax.nn.silu(theirs))] if ends_in_silu else [theirs]
        return min(error_of(self.output.ours, reading) for reading in readings)


def measure(
    model: nnx.Module, torch_model: TorchModel, trial: Trial, pairs: Counterparts, tolerance: float
) -> list[LayerCall]:
    """Returns the layers' calls in the order in which the Flax model finishes them.

    A layer is left out if it differs only because the two models draw its bounds differently.
    """
    ours = _jax_side.record(model, pairs.keys(), trial.run_for_recording)
    with torch_model.running_in() as module:
        wanted = {name: module.get_submodule(name) for names in pairs.values() for name in names}
        theirs = _torch_side.record(wanted, lambda: trial.run_torch(module), keep_inputs=not trial.is_chunked)
    layers = {name: layer for name, (_, layer) in modules(model).items()}
    if trial.is_chunked:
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
    return [each for i, each in enumerate(measured) if not _heals(each, measured[i + 1 :], tolerance)]


def _measured(call: FlaxCall, torch_call: TorchCall, label: str, layer: Any) -> LayerCall:
    x, torch_x = call.input, torch_call.input
    inputs = None if x is None or torch_x is None else ActivationPair(x, as_activation([torch_x], x))
    outputs = ActivationPair(call.output, as_activation([torch_call.output], call.output))
    return LayerCall(call.name, label, layer, torch_call, inputs, outputs)


def _input_agrees(layer: LayerCall, tolerance: float) -> bool:
    return layer.input is not None and layer.input.error <= tolerance


def _heals(layer: LayerCall, later: Sequence[LayerCall], tolerance: float) -> bool:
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
    ours: Sequence[FlaxCall], theirs: dict[str, list[TorchCall]], pairs: Counterparts, layers: dict[str, Any]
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
