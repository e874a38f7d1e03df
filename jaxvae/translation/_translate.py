"""Translates a PyTorch module: exports it, writes the source, runs that, loads the weights, and compares."""

import dataclasses
import itertools
import linecache
import math
import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

from jaxvae.checkpoints import TorchModule, TorchTensor, is_torch_module, load_state_dict, named_variables
from jaxvae.files import OutputExistsError, atomic_write
from jaxvae.translation._errors import TranslationError
from jaxvae.translation._export import Forward, export, plain_copy
from jaxvae.translation._fuse import simplify
from jaxvae.translation._interpret import ChannelsFirst, interpret
from jaxvae.translation._operations import OPERATIONS, Rule
from jaxvae.translation._source import Network, axis_name, run_source, write_source
from jaxvae.translation._verify import Reference, other_sizes, resized
from jaxvae.translation._weights import Weights

Operations = Mapping[str, Rule] | None
SourcePath = str | os.PathLike[str] | None


def translate(module: TorchModule, x: Any, *, source: SourcePath = None, operations: Operations = None) -> nnx.Module:
    """Returns a PyTorch module as a Flax one with the same weights, which is checked against it at several sizes.

    The module is read as in evaluation and in float32, and is left as it was. The model takes and gives channels-last
    arrays, and refuses a size at which PyTorch's code would do something else.

    Args:
        module: Any module that `torch.export` can trace, on any device.
        x: An example of the Flax model's input, channels-last, or a tuple of its arguments. An axis of size 1, other
            than the batch, stays at 1. Arguments that are not arrays are built into the model.
        source: A new file for the model's source, which defines `Model(rngs)` and needs no PyTorch.
        operations: More rules, by the names of PyTorch's operations, from `elementwise` or `in_torch_layout`.

    Raises:
        TranslationError: A `ValueError`. An operation has no translation, or the result differs from PyTorch's.
        FileExistsError: `source` exists with other contents, which may be your edits.
    """
    check_module("translate", module)
    check_source(source)
    arguments = x if isinstance(x, tuple) else (x,)
    moves = channel_rule(module)
    inputs = [example_tensor(each, moves) for each in arguments if hasattr(each, "shape")]
    if not inputs:
        raise ValueError(f"x is a {type(x).__name__}, but must be a channels-last array, or a tuple that holds one.")

    def forward(module: TorchModule, *tensors: TorchTensor) -> Any:
        given = iter(tensors)
        return module(*(next(given) if hasattr(each, "shape") else each for each in arguments))

    translator = Translator(module, operations)
    job = Job(Reference(module, forward, moves), inputs)
    (model,) = translator.models({"Model": (job, translator.network(job, forward))}, as_layers=True)
    warn_if_fixed(translator.fixed_axes)
    save_source(model, source)
    return model


def source_of(model: nnx.Module) -> str:
    """Returns the source file of a model from `translate`, or of a translated `VAE`."""
    name = type(getattr(model, "decoder", None) if hasattr(model, "latent_shape") else model).__module__
    if not name.startswith("jaxvae_translated_"):
        raise ValueError(f"This {type(model).__name__} was not made by jaxvae.translate in this process.")
    return "".join(linecache.getlines(str(sys.modules[name].__file__)))


def check_source(source: SourcePath) -> None:
    """Refuses a file in a folder that does not exist, before minutes are spent on its contents."""
    if source is not None and not (folder := Path(os.path.expanduser(source)).parent).is_dir():
        raise FileNotFoundError(f"source={os.fspath(source)!r} lies in {folder}, which is no folder. Make it first.")


def save_source(model: nnx.Module, source: SourcePath) -> None:
    if source is None:
        return
    path, text = Path(os.path.expanduser(source)), source_of(model).encode()
    if path.exists() and (path.is_dir() or path.read_bytes() not in (b"", text)):
        raise OutputExistsError(f"{path} exists with other contents, which may be your edits. Move or delete it first.")
    with atomic_write(path) as draft:
        draft.write_bytes(text)


def check_module(function: str, module: object) -> None:
    if isinstance(module, type):
        raise ValueError(f"{function} takes a torch.nn.Module first, but got the class {module.__name__}. Build one.")
    if not is_torch_module(module):
        raise ValueError(f"{function} takes a torch.nn.Module first, but got a {type(module).__name__}.")


def channel_rule(module: TorchModule) -> ChannelsFirst:
    """Returns the rule of `compare`: floats of four or more axes have channels, as do three under a 1-D convolution."""
    import torch

    has_sequences = any(isinstance(layer, torch.nn.Conv1d | torch.nn.ConvTranspose1d) for layer in module.modules())
    return lambda x: x.is_floating_point() and x.ndim > 3 - has_sequences


def example_tensor(x: Any, moves: ChannelsFirst) -> TorchTensor:
    import torch

    if hasattr(x, "detach"):
        raise ValueError(
            "The example is a PyTorch tensor. Give the Flax input, a channels-last NumPy or JAX array. For a tensor, "
            "that is tensor.movedim(1, -1).numpy()."
        )
    x = np.asarray(x)
    if not x.size:
        raise ValueError(f"The example has the shape {x.shape}, but no axis of it may be empty.")
    tensor = torch.tensor(x.astype({"i": np.int64, "b": bool, "u": x.dtype}.get(x.dtype.kind, np.float32)))
    return tensor.movedim(-1, 1).contiguous() if moves(tensor) else tensor


def warn_if_fixed(axes: Sequence[str], stacklevel: int = 3) -> None:
    if axes:
        warnings.warn(
            f"PyTorch's code {' and '.join(dict.fromkeys(axes))}, as a loop over frames or len(x) does, so the "
            "translation takes no other. If a network runs inside such a loop, translate that network instead.",
            stacklevel=stacklevel,
        )


@dataclasses.dataclass(frozen=True)
class Job:
    """A computation to translate, with an example of its inputs in PyTorch's layout."""

    reference: Reference
    inputs: Sequence[TorchTensor]
    multiples: Sequence[int] = ()
    """For each dimension of the first input, the steps between the sizes that matter."""


class Translator:
    """Translates computations of one module into one source file."""

    def __init__(self, module: TorchModule, operations: Operations = None) -> None:
        if not all(callable(rule) for rule in (operations or {}).values()):
            raise ValueError(
                f"operations={operations!r} must map names to rules, like "
                "{'aten.hardshrink': jaxvae.translation.elementwise('jnp.where(jnp.abs({0}) > {1}, {0}, 0)')}."
            )
        self.module = plain_copy(getattr(module, "_orig_mod", module))
        self.weights, self.rules = Weights(self.module), {**OPERATIONS, **(operations or {})}
        self.fixed_axes: list[str] = []
        """A phrase for each axis that the examples left free, but the module's code does not."""

    def network(self, job: Job, forward: Forward, *, one_sample: bool = False) -> Network:
        """Exports `forward`, which is the job's own or claims to equal it, and writes its statements."""
        moves = job.reference.moves
        job.reference.check_takes(job.inputs)
        if functions := job.reference.custom_gradients(job.inputs):
            raise TranslationError(
                f"The module calls {' and '.join(functions)}, a torch.autograd.Function. An export loses its backward, "
                "so the translation's gradients would be wrong. Write it with plain operations; a straight-through "
                "estimator is x + (f(x) - x).detach()."
            )
        axes = [[0, *range(2, x.ndim), 1] if moves(x) else list(range(x.ndim)) for x in job.inputs]
        channels = [
            own[-1] if x.is_floating_point() and x.ndim > 1 else None for x, own in zip(job.inputs, axes, strict=True)
        ]
        exported = export(self.module, forward, job.inputs, channels, one_sample=one_sample)
        program = simplify(interpret(exported, self.weights, self.rules, moves))
        network = Network(program, exported.guards, axes, forward)
        network.singles = {
            axis for axis in (0, 1)[: 1 + (len(axes[0]) == 5)] if axes[0] and len(network.sizes(0, axis)[0]) > 1
        }
        return network

    def models(self, jobs: Mapping[str, tuple[Job, Network]], *, as_layers: bool) -> list[nnx.Module]:
        """Returns a model for each job, once all agree with PyTorch."""
        networks = {name: network for name, (_, network) in jobs.items()}
        claimed = {name: set(network.singles) for name, network in networks.items()}
        models = self._build(networks, as_layers)
        for model, (half, (job, network)) in zip(models, jobs.items(), strict=True):
            try:
                _verify(model, job, network)
            except _OneSampleDiffers:
                again = self.network(job, network.forward, one_sample=True)
                return self.models({**jobs, half: (job, again)}, as_layers=as_layers)
            shape, where = job.inputs[0].shape, f" in {half}" * (len(jobs) > 1)
            for axis, dim in enumerate(network.axes[0][: -1 if len(shape) > 1 else None]):
                sizes, name = network.guards.allowed(0, dim), axis_name(axis, len(shape))
                if shape[dim] > 1 and len(sizes) == 1:
                    self.fixed_axes.append(f"fixes {name} at {shape[dim]}{where}")
                elif shape[dim] > 1 and name == "time" and sizes.stop < sys.maxsize:
                    self.fixed_axes.append(f"limits time to {sizes[-1]}{where}")
        is_narrowed = any(network.singles != claimed[name] for name, network in networks.items())
        return self._build(networks, as_layers) if is_narrowed else models

    def agrees(self, job: Job, network: Network, limit: int) -> bool:
        """Returns whether a network without a loop over frames equals the job, also far beyond the loop's `limit`."""
        (model,) = self._build({"Model": network}, True)
        guards, lengths = network.guards, network.sizes(0, 1)[-1]
        own, step = job.inputs[0].shape[2], math.lcm(lengths.step, *job.multiples[2:3])
        longer = own + math.ceil(3 * limit / step) * step
        shapes = guards.shapes_at({**guards.samples[0], str(guards.shapes[0][2]): longer})
        return not any(job.reference.difference(model, x) for x in (job.inputs, list(resized(job.inputs, shapes))))

    def _build(self, networks: Mapping[str, Network], as_layers: bool) -> list[nnx.Module]:
        source = run_source(write_source(networks, self.weights, as_layers=as_layers))
        models = [nnx.eval_shape(lambda name=name: getattr(source, name)(nnx.Rngs(0))) for name in networks]
        for model in models:
            if wanted := named_variables(model):
                load_state_dict(model, {name: self.weights.tensors[name] for name in wanted}, rename=lambda name: name)
        return models


class _OneSampleDiffers(Exception):
    """The example has one sample, and the export of two does not hold for it."""


def _verify(model: nnx.Module, job: Job, network: Network) -> None:
    """Raises unless the model agrees at two sizes. An axis may have a size of 1 only if it agrees there too."""
    guards, reference = network.guards, job.reference
    symbols = {axis: str(guards.shapes[0][network.axes[0][axis]]) for axis in network.singles}
    other = guards.shapes_at(other_sizes(guards, job.multiples))
    is_doubled = guards.shapes_at(guards.samples[0])[0] != job.inputs[0].shape
    for inputs in (job.inputs, list(resized(job.inputs, other))):
        if difference := reference.difference(model, inputs):
            if is_doubled and inputs is job.inputs:
                raise _OneSampleDiffers
            raise TranslationError(
                f"The translation of this {type(reference.module).__name__} is refused: for an input that PyTorch gets "
                f"as {tuple(inputs[0].shape)}, {difference}. Either the module does something that an export does not "
                "record, such as drawing random numbers, or a rule is at fault. Translate its submodules to find where."
            )
    for count in (1, 2):
        for axes in itertools.combinations(sorted(network.singles), count):
            sizes = {**guards.samples[0], **{symbols[axis]: 1 for axis in axes}}
            inputs = list(resized(job.inputs, guards.shapes_at(sizes)))
            try:
                agrees = inputs[0].shape == job.inputs[0].shape or not reference.difference(model, inputs)
            except Exception:  # Either model may refuse the size in any way.
                agrees = False
            network.singles -= set() if agrees else {axes[-1]}
