"""Compares the gradients of both models, for the same random direction in their outputs."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxvae.checkpoints.mapping import matched, slots
from jaxvae.testing._arrays import as_output, error_of, output_layout
from jaxvae.testing._torch_side import changed, copied, to_numpy
from jaxvae.testing._trials import Trial


def gradient_errors(
    model: nnx.Module,
    module: Any,
    trial: Trial,
    outputs: Mapping[str, tuple[str, np.ndarray]],
    rules: Mapping[str, Callable[..., Any] | None] | None,
) -> dict[str, float]:
    """The error of each input's gradient and, unless `rules` is None for want of a match, of each weight's.

    `outputs` has, for each of our outputs that is compared, PyTorch's name for it and our value.
    """
    random = np.random.default_rng(0)
    directions = {name: random.standard_normal(value.shape, np.float32) for name, (_, value) in outputs.items()}
    floats = [i for i, x in enumerate(trial.inputs) if isinstance(x, np.ndarray) and x.dtype.kind not in "iub"]
    our_weights, our_inputs = _ours(model, trial, directions, floats)
    their_weights, their_inputs = _theirs(module, trial, outputs, directions, floats)

    errors = {} if rules is None else _weight_errors(our_weights, _by_our_names(model, their_weights, **rules))
    for i, ours, theirs in zip(floats, our_inputs, their_inputs, strict=True):
        name = trial.input_name if len(trial.inputs) == 1 else f"{trial.input_name}.{i}"
        errors[name] = error_of(ours, as_output(theirs, ours))
    return errors


def _ours(
    model: nnx.Module, trial: Trial, directions: Mapping[str, np.ndarray], floats: list[int]
) -> tuple[dict[str, np.ndarray], list[np.ndarray]]:
    def loss(model: nnx.Module, varied: dict[int, Any]) -> Any:
        outputs = trial.ours(model, *(varied.get(i, x) for i, x in enumerate(trial.inputs)), **trial.options)
        return sum(jnp.sum(outputs[name] * direction) for name, direction in directions.items())

    holder = nnx.clone(model)
    weights, inputs = nnx.jit(nnx.grad(loss, argnums=(0, 1)))(holder, {i: trial.inputs[i] for i in floats})
    nnx.update(holder, weights)
    trained = {name: slot for name, slot in slots(holder).items() if isinstance(slot.variable, nnx.Param)}
    by_name = {name: slot.read().astype(np.float32) for name, slot in trained.items()}
    return by_name, [np.asarray(inputs[i], np.float32) for i in floats]


def _theirs(
    module: Any,
    trial: Trial,
    outputs: Mapping[str, tuple[str, np.ndarray]],
    directions: Mapping[str, np.ndarray],
    floats: list[int],
) -> tuple[dict[str, np.ndarray], list[np.ndarray]]:
    import torch

    inputs = copied(trial.torch_inputs)
    trainable = [(each, "requires_grad", True) for each in module.parameters() if each.is_floating_point()]
    # While parametrisations are cached, `layer.weight` is the very tensor that the layer used.
    with torch.enable_grad(), changed(trainable), torch.nn.utils.parametrize.cached():
        varied = [inputs[i].requires_grad_() for i in floats]
        results = trial.theirs(*(x.clone() if i in floats else x for i, x in enumerate(inputs)))
        loss = 0
        for name, (their_name, value) in outputs.items():
            result = results[their_name].permute(output_layout(to_numpy(results[their_name]), value))
            loss = loss + (result.reshape(value.shape) * torch.tensor(directions[name], device=result.device)).sum()
        tensors = _tensors_in_use(module)
        weights = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
        gradients = torch.autograd.grad(loss, [*weights.values(), *varied], materialize_grads=True)

    of_weights = {name: np.zeros(tensor.shape, np.float32) for name, tensor in tensors.items()}
    of_weights |= zip(weights, map(to_numpy, gradients), strict=False)
    return of_weights, [to_numpy(gradient) for gradient in gradients[len(weights) :]]


def _tensors_in_use(module: Any) -> dict[str, Any]:
    """The state dict, with the weight that a layer computes in place of the parts from which it does."""
    stored = module.state_dict(keep_vars=True)
    tensors: dict[str, Any] = {}
    for name, tensor in stored.items():
        whole = re.sub(r"parametrizations\.(\w+)\..*|(\w+)_(?:v|g|u|orig|mask)$", r"\1\2", name)
        owner, _, attribute = whole.rpartition(".")
        computed = None if whole in stored else getattr(module.get_submodule(owner), attribute, None)
        tensors |= {whole: computed} if hasattr(computed, "grad_fn") else {name: tensor}
    return {name: tensor for name, tensor in tensors.items() if hasattr(tensor, "grad_fn")}


def _by_our_names(model: nnx.Module, gradients: dict[str, np.ndarray], rename: Any, convert: Any) -> Mapping[str, Any]:
    return matched(model, gradients, rename=rename, convert=convert and functools.partial(_linear_part, convert))


def _linear_part(convert: Callable[..., Any], name: str, gradient: np.ndarray) -> np.ndarray:
    """A rule that rearranges a weight rearranges its gradient, but one that adds to it does not add."""
    return np.asarray(convert(name, gradient)) - np.asarray(convert(name, np.zeros_like(gradient)))


def _weight_errors(ours: Mapping[str, np.ndarray], theirs: Mapping[str, Any]) -> dict[str, float]:
    """Each is relative to the largest gradient in its layer: that of a bias before a norm is nothing but rounding."""
    expected = {name: np.asarray(theirs[name]).reshape(value.shape) for name, value in ours.items()}
    own = {name: max(float(np.abs(value).max(initial=0)), 1e-30) for name, value in expected.items()}
    largest: dict[str, float] = {}
    for name, size in own.items():
        layer = name.rpartition(".")[0]
        largest[layer] = max(largest.get(layer, 0.0), size)
    return {
        name: error_of(value, expected[name]) * own[name] / largest[name.rpartition(".")[0]]
        for name, value in ours.items()
    }
