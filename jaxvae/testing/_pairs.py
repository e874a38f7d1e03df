"""Pairs the tensors and the modules of a Flax model with PyTorch's, and says how a tensor that differs is wrong."""

import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxvae import checkpoints, nn
from jaxvae.testing._arrays import error_of
from jaxvae.testing._patterns import scaled
from jaxvae.testing._torch_reference import HALF, coarsest, dtype_name

# Beside convolutions, the parts of a diffusers autoencoder whose output is the same thing in both libraries.
_BLOCK = re.compile(
    r".*\.(?:(?:resnets|attentions|down_blocks|up_blocks)\.\d+|mid_block"
    r"|(?:down|up)_blocks\.\d+\.\d+(?:\.attn|\.conv_out)?)"  # DC-AE's, which end in their norms.
)

_WEIGHTLESS = (
    (nn.MaxPool, "MaxPool"),
    (nn.AvgPool, "AvgPool"),
    (nn.Resize, "Upsampl"),
    (nn.PixelShuffle, "PixelShuffle"),
    (nn.PixelUnshuffle, "PixelUnshuffle"),
)

Counterparts = dict[str, list[str]]
"""Maps a Flax module's name to the names of the PyTorch modules that may be the same one, likeliest first."""


_ROUNDING = 1e-6
"""A weight that PyTorch folded in float32 may differ by this share from the same one folded here."""


@dataclasses.dataclass(frozen=True)
class WeightPairs:
    """Holds the tensors of both models, under the Flax model's names and in PyTorch's layouts.

    Attributes:
        rename: The rule that leads from PyTorch's names to the Flax model's.
        convert: The rule that leads from PyTorch's values to the Flax model's.
        mismatch: Why the tensors could not be paired, in which case `theirs` is empty.
        rounding: The share by which PyTorch's weights may have been rounded after the Flax model got its own.
    """

    ours: Mapping[str, checkpoints.MappedVariable]
    theirs: Mapping[str, checkpoints.LazyTensor]
    rename: checkpoints.Rename | None
    convert: checkpoints.Convert | None
    mismatch: str | None = None
    rounding: float = _ROUNDING

    @classmethod
    def of(cls, model: nnx.Module, module: checkpoints.TorchModule, *, must_fit: bool, **rules: Any) -> "WeightPairs":
        ours = checkpoints.named_variables(model)
        try:
            theirs = checkpoints.matched_tensors(model, module, **rules)
        except checkpoints.CheckpointError as error:
            if must_fit:
                raise
            return cls(ours, {}, mismatch=str(error), **rules)
        dtype = coarsest(map(dtype_name, module.parameters()))
        rounding = 2 * float(jnp.finfo(dtype).eps) if dtype in HALF else _ROUNDING
        return cls(ours, {name: theirs[name] for name in ours}, rounding=rounding, **rules)

    @functools.cached_property
    def differing(self) -> tuple[str, ...]:
        return tuple(name for name in self.theirs if not _equal(*self._values(name, name), self.rounding))

    def _values(self, ours: str, theirs: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns two tensors in float32. PyTorch's is first rounded to the dtype in which Flax's is stored."""
        value = self.ours[ours].read()
        other = np.asarray(self.theirs[theirs]).astype(value.dtype).reshape(value.shape)
        return value.astype(np.float32), other.astype(np.float32)

    def explain(self, name: str) -> str:
        """Returns a sentence on what is wrong with a tensor that differs."""
        return f"{name} {next(self._guesses(name))}"

    def _guesses(self, name: str) -> Iterator[str]:
        ours, theirs = self._values(name, name)
        space = tuple(range(2, ours.ndim))
        arrangements = {}
        if ours.ndim >= 2:
            arrangements["is transposed: its input and output channels are swapped."] = ours.swapaxes(0, 1)
        if space:
            arrangements["is flipped along the axes of its kernel."] = np.flip(ours, space)
            arrangements["is both transposed and flipped."] = np.flip(ours, space).swapaxes(0, 1)
        if len(space) > 1:
            arrangements |= {f"is flipped along axis {axis - 2} of its kernel.": np.flip(ours, axis) for axis in space}
            arrangements["has its rows and columns swapped."] = ours.swapaxes(-1, -2)
        yield from (fault for fault, arranged in arrangements.items() if _equal(arranged, theirs))
        if _equal(np.sort(ours, None), np.sort(theirs, None)):
            yield "has the right values in another order, as after a reshape in place of a transpose."
        for other in self.theirs:
            if self.ours[other].torch_shape == ours.shape and _equal(*self._values(name, other)) and np.ptp(ours):
                yield f"holds the values that belong in {other}."
        if not np.ptp(ours) and ours.flat[0] in (0, 1):
            yield f"is all {ours.flat[0]:g}, as when it was made: it seems not to have been loaded."
        yield from (f"differs. {sentence}" for sentence in scaled(ours, theirs, 10 * _ROUNDING))
        yield f"has other values, by {error_of(ours, theirs):.1e}."


def _equal(ours: np.ndarray, theirs: np.ndarray, rounding: float = _ROUNDING) -> bool:
    return error_of(ours, theirs) <= rounding


def pair_autoencoder_modules(vae: nnx.Module, theirs: Mapping[str, checkpoints.TorchModule]) -> Counterparts:
    spelling = {checkpoints.without_wrappers(name): name for name in theirs}
    blocks = (
        name
        for name, ours in checkpoints.flax_modules(vae).items()
        if isinstance(ours, nn.Conv) or _BLOCK.fullmatch(name)
    )
    return {name: [spelling[name]] for name in blocks if name in spelling}


def pair_modules(
    model: nnx.Module, theirs: Mapping[str, checkpoints.TorchModule], weights: WeightPairs
) -> Counterparts:
    """Pairs the modules that hold the same weights, or that have the same name inside paired modules.

    Weights leave a choice where PyTorch wraps a layer, as in a module that pads for a convolution.
    """
    owners = {name: _owner(tensor.name, theirs) for name, tensor in weights.theirs.items()}
    holders: dict[frozenset[str], list[str]] = {}
    for name in reversed(list(theirs)):
        holders.setdefault(frozenset(owner for owner in owners.values() if is_inside(owner, name)), []).append(name)

    ours, found = checkpoints.flax_modules(model), {"": [""]}
    spelling = {checkpoints.without_wrappers(name): name for name in theirs}
    for name in list(ours)[1:]:
        parent = next(outer for outer in ancestors(name) if outer in found)
        key = name.removeprefix(parent).lstrip(".")
        namesakes = (
            spelling.get(checkpoints.without_wrappers(f"{outer}.{key}".lstrip("."))) for outer in found[parent]
        )
        candidates = [namesake for namesake in namesakes if namesake is not None]
        if held := frozenset(owner for tensor, owner in owners.items() if is_inside(tensor, name)):
            is_container = any(other != name and is_inside(other, name) for other in ours)
            same_weights = [other for other in holders.get(held, []) if not is_container or _has_layers(theirs[other])]
            candidates = sorted(same_weights, key=lambda other: other not in candidates)
        elif owners:
            candidates = [other for other in candidates if other in holders.get(frozenset(), [])]
        if candidates:
            found[name] = candidates
    return found | _by_kind(ours, theirs, found)


def _by_kind(
    ours: Mapping[str, nnx.Module], theirs: Mapping[str, checkpoints.TorchModule], found: Counterparts
) -> Counterparts:
    """Pairs the weightless layers that are left in order, if both models have as many of a kind."""
    taken = {name for names in found.values() for name in names}
    pairs: Counterparts = {}
    for kind, torch_name in _WEIGHTLESS:
        mine = [name for name, layer in ours.items() if isinstance(layer, kind) and name not in found]
        others = [name for name, layer in theirs.items() if name not in taken and _is_a(layer, torch_name)]
        if len(mine) == len(others):
            pairs |= {name: [other] for name, other in zip(mine, others, strict=True)}
    return pairs


def _is_a(module: checkpoints.TorchModule, start_of_name: str) -> bool:
    classes = type(module).__mro__
    return any(cls.__name__.startswith(start_of_name) and cls.__module__.startswith("torch.") for cls in classes)


def _has_layers(module: checkpoints.TorchModule) -> bool:
    return any(name != "parametrizations" for name, _ in module.named_children())


def is_inside(name: str, outer: str) -> bool:
    """Returns whether the module or tensor `name` is `outer` or lies in it."""
    return f"{name}.".startswith(f"{outer}.") or not outer


def ancestors(name: str) -> list[str]:
    """Returns the names of the enclosing modules, from the nearest to the model itself, whose name is empty."""
    parts = name.split(".") if name else []
    return [".".join(parts[:count]) for count in reversed(range(len(parts)))]


def _owner(tensor: str, theirs: Mapping[str, checkpoints.TorchModule]) -> str:
    """Returns the layer that uses a tensor, even if a parametrisation keeps it."""
    return next(name for name in ancestors(tensor) if name in theirs and "parametrizations" not in name.split("."))
