"""Computes the gradients of both models, for the same random direction in their outputs."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxvae.checkpoints import Convert, TorchModule, listing, matched_tensors, named_variables, without_wrappers
from jaxvae.testing._arrays import as_input, largest, to_numpy
from jaxvae.testing._cases import CaseResults, is_float_array
from jaxvae.testing._pairs import WeightPairs
from jaxvae.testing._rounding import Measurement
from jaxvae.testing._torch_reference import temporarily_set


class GradientRuns:
    """Computes the gradients of the weights and of the inputs in both models, under the Flax model's names.

    A `factor` scales both the inputs and the direction, so that every sum in the backward pass is rounded anew.
    """

    def __init__(self, results: CaseResults, weights: WeightPairs) -> None:
        case = self.case = results.case
        self.model, self.torch_model, self.weights = results.model, results.torch_model, weights
        self.outputs = {name: output for name, output in results.shared.items() if output.is_float}
        normal = np.random.default_rng(0).standard_normal
        self.directions = {name: normal(output.actual.shape, np.float32) for name, output in self.outputs.items()}
        self.inputs = {
            index: case.input_name if len(case.inputs) == 1 else f"{case.input_name}.{index}"
            for index, x in enumerate(case.inputs)
            if is_float_array(x)
        }
        self._check()
        self._differentiate = nnx.jit(nnx.grad(self._loss, argnums=(0, 1)))
        self.actual = self.ours(1.0)

    def _check(self) -> None:
        if not self.outputs:
            raise ValueError("gradients=True needs an output of floating-point numbers, but the models give none.")
        sizes = [np.prod(getattr(x, "shape", -1)) for x in self.case.torch_inputs]
        if any(sizes[index : index + 1] != [self.case.inputs[index].size] for index in self.inputs):
            raise ValueError("With gradients=True, torch_x must hold the arrays of x in the same order, in any layout.")

    def measurement(self) -> Measurement:
        """Measures a weight's gradient against the largest in its layer: that of a bias before a norm is zero."""
        expected = self.theirs(None, 1.0)
        groups = {name: name if name in self.inputs.values() else f"{name.rpartition('.')[0]}." for name in expected}
        sizes: dict[str, float] = {}
        for name, gradient in expected.items():
            sizes[groups[name]] = max(sizes.get(groups[name], 0.0), largest(gradient))
        scales = {name: sizes[group] for name, group in groups.items()}
        return Measurement(self.actual, expected, scales, self.ours, self.theirs, are_gradients=True)

    def _loss(self, model: nnx.Module, varied: Mapping[int, Any], factor: float) -> Any:
        inputs = (varied.get(index, x) for index, x in enumerate(self.case.inputs))
        outputs = self.case.ours(model, *inputs, **self.case.options)
        return factor * sum(jnp.sum(outputs[name] * direction) for name, direction in self.directions.items())

    def ours(self, factor: float) -> dict[str, np.ndarray]:
        holder, inputs = nnx.clone(self.model), self.case.scaled(factor).inputs
        of_weights, of_inputs = self._differentiate(holder, {index: inputs[index] for index in self.inputs}, factor)
        nnx.update(holder, of_weights)
        found = {}
        for name, mapped in named_variables(holder).items():
            if isinstance(mapped.variable, nnx.Param):
                found[name] = mapped.read().astype(np.float32)
            elif name in self._trained_by_torch:  # Flax would never train it.
                found[name] = np.zeros(mapped.torch_shape, np.float32)
        return found | {name: np.asarray(of_inputs[index], np.float32) for index, name in self.inputs.items()}

    @functools.cached_property
    def _trained_by_torch(self) -> set[str]:
        parameters = self.torch_model.module.named_parameters(remove_duplicate=False)
        trained = {name for name, parameter in parameters if parameter.requires_grad}
        return {name for name, tensor in self.weights.theirs.items() if tensor.name in trained}

    def theirs(self, dtype: str | None, factor: float) -> dict[str, np.ndarray]:
        with self.torch_model.running_in(dtype) as module:
            of_weights, of_inputs = self._backward(module, factor)
        tensors = self._by_our_names(of_weights)
        found = {name: np.asarray(tensors[name]).reshape(y.shape) for name, y in self.actual.items() if name in tensors}
        names = self.inputs.values()
        return found | {name: as_input(y, self.actual[name]) for name, y in zip(names, of_inputs, strict=True)}

    def _backward(self, module: TorchModule, factor: float) -> tuple[dict[str, np.ndarray], list[np.ndarray]]:
        import torch

        inputs = self.case.scaled(factor).tensors_for(module)
        trainable = [(each, "requires_grad", True) for each in module.parameters() if each.is_floating_point()]
        # While parametrisations are cached, `layer.weight` is the very tensor that the layer used.
        with torch.enable_grad(), temporarily_set(trainable), torch.nn.utils.parametrize.cached():
            varied = [inputs[index].requires_grad_() for index in self.inputs]
            results = self.case.theirs(module, *(x.clone() if i in self.inputs else x for i, x in enumerate(inputs)))
            loss = torch.zeros((), requires_grad=True)
            for name, output in self.outputs.items():
                result = torch.as_tensor(results[output.torch_name]).permute(output.axes)
                loss = loss + (result * torch.tensor(self.directions[name], device=result.device)).sum()
            tensors = _tensors_in_use(module)
            weights = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
            gradients = torch.autograd.grad(factor * loss, [*weights.values(), *varied], materialize_grads=True)

        of_weights = {name: np.zeros(tensor.shape, np.float32) for name, tensor in tensors.items()}
        of_weights |= zip(weights, map(to_numpy, gradients), strict=False)
        return of_weights, [to_numpy(gradient) for gradient in gradients[len(weights) :]]

    def _by_our_names(self, gradients: dict[str, np.ndarray]) -> Mapping[str, Any]:
        rename, convert = self.weights.rename, self.weights.convert
        linear = functools.partial(_linear_part, convert) if convert else None
        if self.weights.mismatch is None:
            return matched_tensors(self.model, gradients, rename, linear)
        # The models' tensors do not all correspond, but each that has a gradient in PyTorch must have a namesake.
        renamed = {(rename or str)(without_wrappers(name)): y for name, y in gradients.items() if y.any()}
        named = {name: linear(name, y) if linear else y for name, y in renamed.items() if name is not None}
        if lost := [name for name, y in named.items() if name not in self.actual or self.actual[name].size != y.size]:
            raise ValueError(
                f"gradients=True cannot compare the gradients of PyTorch's {listing(lost)}, because the Flax model "
                "has no such parameters. Pass rename= and convert= as for load_state_dict."
            )
        return named


def _tensors_in_use(module: TorchModule) -> dict[str, Any]:
    """Returns the state dict, with the weight that a layer computes in place of the parts from which it does."""
    stored = module.state_dict(keep_vars=True)
    tensors: dict[str, Any] = {}
    for name, tensor in stored.items():
        whole = re.sub(r"parametrizations\.(\w+)\..*|(\w+)_(?:v|g|u|orig|mask)$", r"\1\2", name)
        owner, _, attribute = whole.rpartition(".")
        computed = None if whole in stored else getattr(module.get_submodule(owner), attribute, None)
        tensors |= {whole: computed} if hasattr(computed, "grad_fn") else {name: tensor}
    return {name: tensor for name, tensor in tensors.items() if hasattr(tensor, "grad_fn")}


def _linear_part(convert: Convert, name: str, gradient: np.ndarray) -> np.ndarray:
    """Applies a rule for a weight to its gradient: a rule that rearranges it does so, but one that adds does not."""
    return np.asarray(convert(name, gradient)) - np.asarray(convert(name, np.zeros_like(gradient)))
