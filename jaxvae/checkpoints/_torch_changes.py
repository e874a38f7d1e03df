"""Finds what was changed on a live diffusers module after it was built, beyond its weights.

The module is compared with a new one of the same config. A convolution's padding mode carries over; whatever else could
change the result is refused by name.
"""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from flax import nnx

from jaxvae.checkpoints._conversions import without_wrappers
from jaxvae.checkpoints._errors import CheckpointError, listing
from jaxvae.checkpoints._parametrizations import is_weight_hook
from jaxvae.checkpoints._tensors import TorchModule
from jaxvae.checkpoints._variables import flax_modules
from jaxvae.nn import Conv

# Settings that leave the untiled result of evaluation as it is, by how their names begin.
_HARMLESS = (
    *("training", "gradient_checkpointing", "inplace", "dropout", "upcast_", "fused_projections"),
    *("use_slicing", "use_tiling", "use_framewise_", "tile_"),
)
_METHODS = ("forward", "_conv_forward", "encode", "decode", "_encode", "_decode")
_PLAIN_ATTENTION = tuple(
    f"{kind}AttnProcessor{version}" for kind in ("", "Fused", "Sliced", "XFormers") for version in ("", "2_0")
)
_OFFLOADED = ("_hf_hook", "_diffusers_hook")  # by accelerate and by diffusers
_PLAIN = (bool, int, float, str, tuple, list, type(None))

Paddings = Mapping[str, Sequence[str | None]]
"""Maps each convolution that may pad with other than zeros to the mode of each dimension that it pads."""


def live_config(module: TorchModule, cls: type) -> dict[str, Any]:
    """Returns the fields that the class `cls` reads. They are read as attributes, which is how people assign them."""
    fields = inspect.signature(cls).parameters
    return {name: getattr(module.config, name) for name in module.config if name in fields}


def changed_paddings(module: TorchModule, cls: type) -> Paddings:
    """Returns the padding modes, which can be carried over, and refuses any other change."""
    with sys.modules["torch"].device("meta"):
        fresh = cls(**live_config(module, cls))
    changes, paddings = layer_changes(module, fresh)
    changes = [*_changes(module, fresh, (), is_weight_hook), *changes]
    if getattr(fresh, "use_tiling", False):  # The tiles are then part of the model.
        tiling = {name: value for name, value in vars(fresh).items() if name.startswith(("use_tiling", "tile_"))}
        changes += [
            f"{name} is {getattr(module, name)!r}, not {value!r} (jaxvae takes other tiles as tiles= in each call)"
            for name, value in tiling.items()
            if getattr(module, name) != value
        ]
    if changes:
        raise CheckpointError(
            f"This {cls.__name__} was changed after it was built, in ways that jaxvae cannot copy: "
            f"{listing(changes, 6)}. Undo that. Or, to go without the changes, call its "
            "save_pretrained(folder) and then jaxvae.load(folder)."
        )
    if getattr(module, "use_tiling", False) and not fresh.use_tiling:
        message = "The module has tiling on, which does not carry over. For diffusers' tiled result, call with tiles=."
        warnings.warn(message, stacklevel=3)
    return paddings


def is_as_built(module: TorchModule) -> bool:
    """Returns whether a diffusers module's config and weights would bring it back, as far as its results go."""
    with sys.modules["torch"].device("meta"):
        fresh = type(module)(**live_config(module, type(module)))
    changes, paddings = layer_changes(module, fresh)
    shapes = [{name: x.shape for name, x in each.state_dict().items()} for each in (module, fresh)]
    changes += _changes(module, fresh, (), is_weight_hook)
    return not changes and paddings == layer_changes(fresh, fresh)[1] and shapes[0] == shapes[1]


def layer_changes(
    module: TorchModule, fresh: TorchModule, harmless_hook: Callable[[object], bool] = is_weight_hook
) -> tuple[list[str], Paddings]:
    """Compares the layers of `module` with those of a `fresh` one.

    Returns:
        A phrase for each change that jaxvae cannot copy, and the padding modes, which it can.
    """
    live, built = _layers(module), _layers(fresh)
    changes = [f"{name} was added" for name, part in live.items() if name not in built and _only_computes(name, part)]
    paddings = {}
    for name, original in built.items():
        part = live.get(name)
        if not isinstance(part, type(original)):
            changes.append(f"{name} is {type(part).__name__}, not {type(original).__name__}")
            continue
        skipped = ("padding_mode",) if _obeys_padding_mode(part) else ()
        # Some scripts patch the constructor of every convolution, so that the fresh module's mode is changed too.
        if skipped and any(part.padding) and {part.padding_mode, original.padding_mode} != {"zeros"}:
            paddings[name] = [part.padding_mode if size else None for size in part.padding]
        changes += [f"{name}.{change}" for change in _changes(part, original, skipped, harmless_hook)]
    return changes, paddings


def copy_paddings_to_flax(vae: nnx.Module, paddings: Paddings) -> None:
    """Gives a jaxvae model's convolutions the padding modes of a diffusers module's."""
    found = flax_modules(vae) if paddings else {}
    for name, modes in paddings.items():
        layer = found.get(name)
        try:
            if not isinstance(layer, Conv):
                raise ValueError("It is no convolution here.")
            layer._pad_with(modes)
        except ValueError as error:
            problem = f"{name} has padding_mode={modes[-1]!r}, which jaxvae cannot copy."
            raise CheckpointError(f"{problem} {error}") from error


def copy_paddings_to_torch(vae: nnx.Module, module: TorchModule) -> None:
    """Gives a diffusers module's convolutions the padding modes of a jaxvae model's."""
    found = flax_modules(vae)
    for name, part in _layers(module).items():
        layer = found.get(name)
        if isinstance(layer, Conv) and _obeys_padding_mode(part) and part.padding[-1]:
            part.padding_mode = layer._windows[-1].mode


def _layers(module: TorchModule) -> dict[str, TorchModule]:
    """Returns the modules inside `module` by name. A wrapper comes before what it wraps, which takes its place."""
    named = module.named_modules(remove_duplicate=False)
    return {inner: part for name, part in named if (inner := without_wrappers(name))}


def _obeys_padding_mode(part: TorchModule) -> bool:
    """Returns whether `padding_mode` applies. It pads by the original amounts, which a causal layer may replace."""
    amounts = vars(part).get("_reversed_padding_repeated_twice")
    return amounts is not None and tuple(amounts[::-2]) == part.padding


def _changes(
    part: TorchModule, original: TorchModule, skipped: tuple[str, ...], harmless_hook: Callable[[object], bool]
) -> Iterator[str]:
    for name, value in vars(original).items():
        is_skipped = name != "_padding" and name.startswith(("_", *_HARMLESS, *skipped))
        is_dropout_rate = name == "p" and "Dropout" in type(part).__name__
        if (
            isinstance(value, _PLAIN)
            and not (is_skipped or is_dropout_rate)
            and (now := getattr(part, name, None)) != value
        ):
            yield f"{name} is {now!r:.60}, not {value!r}"
    for name in _METHODS:
        if hasattr(original, name) and _function(part, name) is not getattr(type(original), name):
            yield f"{name} was replaced"
    for hook in (*part._forward_pre_hooks.values(), *part._forward_hooks.values()):
        if not harmless_hook(hook):
            yield f"forward has the hook {getattr(hook, '__name__', type(hook).__name__)}"
    processor = type(getattr(part, "processor", None)).__name__
    if processor not in (type(getattr(original, "processor", None)).__name__, *_PLAIN_ATTENTION):
        yield f"processor is {processor}"


def _function(part: TorchModule, name: str) -> object:
    """Returns the function that a method runs, seen through compiling and offloading."""
    method = getattr(part, name)
    while hasattr(method, "_torchdynamo_orig_callable"):
        method = method._torchdynamo_orig_callable
    if isinstance(method, functools.partial) and any(hasattr(part, mark) for mark in _OFFLOADED):
        return getattr(type(part), name)
    return getattr(method, "__func__", method)


def _only_computes(name: str, part: TorchModule) -> bool:
    """Returns whether a new module has no weights. One that has is reported with those."""
    return "parametrizations" not in name and not part.state_dict()
