"""Finds the changes that were made to a jaxvae model after it was built from its config."""

import functools
import inspect
import types
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxvae.checkpoints._errors import listing
from jaxvae.families import abstract_model, family_of
from jaxvae.models import VAE

# The first three follow from `load`'s arguments. `train()` and `eval()` set the others, which no family reads.
_NOT_PART_OF_THE_MODEL = ("_declared", "dtype", "precision", "use_running_average", "deterministic")
_FLAX_RECORDS = "_pytree__"


def check_unchanged(vae: VAE) -> None:
    """Refuses a model that its config and weights would not bring back, since a checkpoint holds nothing else."""
    if family_of(vae) is None:  # Its networks' classes make all their layers themselves.
        networks = {"encoder": vae.encoder, "decoder": vae.decoder}
        if changed := [f"{name}.{path}" for name, network in networks.items() for path in _changes(network)]:
            raise ValueError(
                f"This {vae.family} was changed after it was built, and a checkpoint has no place for that: "
                f"{listing(changed, 4)}. jaxvae.checkpoints.state_dict(vae) gives its weights."
            )
        return
    built = abstract_model(vae.config, dtype=vae.dtype, precision=vae.precision)
    if changed := differences(vae, built):
        raise ValueError(
            f"This {vae.family} was changed after it was built, and a checkpoint has no place for that: "
            f"{listing(changed, 4)}. To save the weights without the changes, make plain = "
            "jaxvae.models.build(vae.config, rngs=nnx.Rngs(0)), call nnx.update(plain, nnx.state(vae)), and save plain."
        )


def _changes(network: Any) -> list[str]:
    if list(inspect.signature(type(network).__init__).parameters) != ["self", "rngs"]:
        return ["__class__"]
    return differences(network, nnx.eval_shape(lambda: type(network)(nnx.Rngs(0))))


def differences(model: nnx.Module, built: nnx.Module) -> list[str]:
    """Returns the attribute paths at which two models differ in anything but the values and dtypes of weights."""
    return list(dict.fromkeys(path.lstrip(".") or "its class" for path in _differences(model, built, "")))


def _differences(now: object, built: object, path: str) -> Iterator[str]:
    if now is built:
        return
    if isinstance(now, nnx.Variable) and isinstance(built, nnx.Variable):
        if now.shape != built.shape:
            yield f"the shape of {path[1:]}"
    elif type(now) is not type(built):
        yield path
    elif (parts := _parts(now)) is None or (built_parts := _parts(built)) is None:
        is_array = isinstance(now, np.ndarray | jax.Array)
        if not (np.array_equal(np.asarray(now), np.asarray(built)) if is_array else now == built):
            yield path
    else:
        for name in {**built_parts, **parts}:
            if name not in built_parts and not _matters(now, name, parts[name]):
                continue
            is_shared = name in parts and name in built_parts
            found = _differences(parts[name], built_parts[name], f"{path}.{name}") if is_shared else [f"{path}.{name}"]
            yield from (_readable(each) for each in found)


def _parts(value: object) -> Mapping[object, object] | None:
    """Returns what a module, container or function is made of, or None for a value that is compared whole."""
    if isinstance(value, nnx.List | list | tuple):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return value
    if isinstance(value, types.FunctionType):  # Each build makes its own lambdas, from the same code.
        return {"_code": value.__code__, "_closure": [cell.cell_contents for cell in value.__closure__ or ()]}
    if isinstance(value, functools.partial):
        return {"_function": value.func, "_arguments": value.args, "_keywords": value.keywords}
    if isinstance(value, types.MethodType):
        return {"_function": value.__func__, "_self": value.__self__}
    if isinstance(value, jax.custom_jvp | jax.stages.Wrapped):  # A deep copy of a model has its own JAX activations.
        return {"_values": np.asarray(value(np.linspace(-8, 8, 32, dtype=np.float32)))}
    if isinstance(value, type) or not hasattr(value, "__dict__"):
        return None
    skipped = (*_NOT_PART_OF_THE_MODEL, _FLAX_RECORDS) if isinstance(value, nnx.Pytree) else ()
    return {name: part for name, part in vars(value).items() if not name.startswith(skipped)}


def _matters(owner: object, name: object, added: object) -> bool:
    """Returns False for a plain attribute that the user added to a module, which nothing reads."""
    if not isinstance(owner, nnx.Module) or isinstance(owner, nnx.List):
        return True
    return hasattr(type(owner), str(name)) or isinstance(added, nnx.Pytree | nnx.Variable)


def _readable(path: str) -> str:
    """Cuts a path short before its first private attribute, apart from saying that a padding mode is meant."""
    public, _, private = path.partition("._")
    if private.startswith("windows") and private.endswith(".mode"):
        return f"{public}.padding_mode"
    return public or path
