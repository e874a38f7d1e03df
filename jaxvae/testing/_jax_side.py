"""Runs a jaxvae model, recording what each block gives."""

import collections
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxvae.checkpoints.mapping import modules
from jaxvae.models import VAE
from jaxvae.nn import Chain, Conv, Layer, Step

# Beside convolutions, the modules whose output is the same thing in both libraries. Norms are not: ours include the
# activation.
_BLOCK = re.compile(r".*\.(?:(?:resnets|attentions|down_blocks|up_blocks)\.\d+|mid_block)")


def run(vae: VAE, direction: str, x: np.ndarray, **options: Any) -> dict[str, np.ndarray]:
    """The outputs of "encode" or "decode", by their names in a report."""
    if direction == "decode":
        return {"decode": np.asarray(vae.decode(x, **options), np.float32)}
    posterior = vae.encode(x, **options)
    return {f"encode.{name}": np.asarray(getattr(posterior, name), np.float32) for name in ("mean", "logvar")}


def record_blocks(vae: VAE, direction: str, x: np.ndarray, **options: Any) -> dict[str, np.ndarray]:
    """Each block's output, (batch, time, height, width, channels), in the order in which the blocks finish.

    It runs a copy of the model on one device, since the order of records is kept only there.
    """
    chunks: dict[str, list[np.ndarray]] = collections.defaultdict(list)

    def recorder(name: str) -> Callable[[jax.Array], None]:
        return lambda y: chunks[name].append(np.asarray(y, np.float32))

    options = {name: value for name, value in options.items() if name not in ("mesh", "split")}
    with jax.set_mesh(None):
        copy = jax.tree.map(lambda weight: weight.addressable_data(0) if _is_spread(weight) else weight, vae)
        for name, holder, key, layer in list(_blocks(copy)):
            tap = _Tap(layer, recorder(name))
            if isinstance(key, int):
                holder[key] = tap
            else:
                setattr(holder, key, tap)
        run(copy, direction, x, **options)
    jax.effects_barrier()
    return {name: np.concatenate(parts, axis=1) for name, parts in chunks.items()}


class _Tap(Layer):
    """Passes a layer's output on, and a copy of it to the host."""

    def __init__(self, layer: Layer, record: Callable[[jax.Array], None]) -> None:
        self.layer, self.record = layer, record

    def advance(self, x: jax.Array, state: Any, step: Step) -> tuple[jax.Array, Any]:
        y, state = self.layer.advance(x, state, step)
        jax.debug.callback(self.record, y, ordered=True)
        return y, state


def _blocks(vae: VAE) -> Iterator[tuple[str, Any, str | int, Layer]]:
    """Each block's name in diffusers, the chain or list that holds it, its key there, and the block."""
    nodes = {tuple(path): node for path, node in nnx.iter_graph(vae)}
    for name, (path, layer) in modules(vae).items():
        if not (isinstance(layer, Layer) and path):
            continue
        key = path[-1]
        is_link = isinstance(nodes[path[: -2 if isinstance(key, int) else -1]], Chain)
        if is_link and (isinstance(layer, Conv) or _BLOCK.fullmatch(name)):
            yield name, nodes[path[:-1]], key, layer


def _is_spread(weight: Any) -> bool:
    return isinstance(weight, jax.Array) and len(weight.sharding.device_set) > 1
