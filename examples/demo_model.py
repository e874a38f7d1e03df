"""The demo network, with a start and an optimiser that let it learn from scratch in about two minutes."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxvae

CONFIG = {
    "_class_name": "AutoencoderKLWan",
    "base_dim": 16,
    "dim_mult": (1, 2, 3, 3),
    "num_res_blocks": 1,
    "z_dim": 16,
    "latents_mean": (0.0,) * 16,
    "latents_std": (1.0,) * 16,
}


def untrained(dtype: str, seed: int) -> jaxvae.VAE:
    """The network with random weights.

    Residual branches start almost shut and kernels on their centre tap, so the network begins shallow and local.
    The last layer starts small, because the decoder's clamp passes no gradient from outside [-1, 1].
    """
    vae = nnx.eval_shape(lambda: jaxvae.models.build(CONFIG, dtype=dtype, param_dtype="float32", rngs=nnx.Rngs(0)))
    random = np.random.default_rng(seed)
    for path, parameter in nnx.to_flat_state(nnx.state(vae, nnx.Param)):
        value = np.full(parameter.shape, path[-1] == "scale", np.float32)
        if path[-1] == "kernel":
            taps = value.shape[:-2]
            centre = value if {"resample", "time"} & set(path) else value[(-1, *(n // 2 for n in taps[1:]))]
            gain = 0.1 if path[-2] in ("conv2", "proj") or path[:2] == ("decoder", "conv_out") else 1
            centre[...] = gain * random.normal(size=centre.shape) / math.sqrt(centre[..., 0].size)
        elif path[-2:] == ("quant_conv", "bias"):
            value[vae.latent_channels :] = -8  # the log-variance: sampling starts with little noise
        elif path[-2:] == ("conv_in", "bias"):
            value[...] = random.normal(size=value.shape)  # an offset lets brightness survive the RMS norms
        parameter.set_value(jax.device_put(value))
    return vae


def optimizer(params: nnx.State) -> optax.GradientTransformation:
    """Muon for the kernels and Adam for the rest; the caller applies the learning rate.

    Neighbouring pixels are so alike that a few directions swamp each gradient. Muon weighs all directions equally.
    """
    labels = nnx.map_state(lambda path, _: "kernel" if path[-1] == "kernel" else "other", params)
    kernels = [path for path, label in nnx.to_flat_state(labels) if label == "kernel"]
    gains = [0.2 if path[:2] == ("decoder", "conv_out") else 1.0 for path in kernels]
    adam = optax.flatten(optax.chain(optax.scale_by_adam(b2=0.97), optax.scale(0.2)))
    return optax.partition({"kernel": _stacked_muon(gains), "other": adam}, labels)


def _stacked_muon(gains: list[float]) -> optax.GradientTransformation:
    """Muon on all kernels as one batch of zero-padded matrices, which spares a GPU a thousand tiny products a step."""
    muon = optax.contrib.scale_by_muon(beta=0.9, weight_dimension_numbers=optax.contrib.MuonDimensionNumbers(1, 2))

    def stack(tree: Any) -> jax.Array:
        matrices = [kernel.reshape(-1, kernel.shape[-1]) for kernel in jax.tree.leaves(tree)]
        rows, columns = np.max([m.shape for m in matrices], 0)
        return jnp.stack([jnp.pad(m, ((0, rows - len(m)), (0, columns - m.shape[1]))) for m in matrices])

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        stacked, state = muon.update(stack(gradients), state)
        kernels, structure = jax.tree.flatten(gradients)
        updates = [
            gain * matrix[: math.prod(kernel.shape[:-1]), : kernel.shape[-1]].reshape(kernel.shape)
            for gain, matrix, kernel in zip(gains, stacked, kernels, strict=True)
        ]
        return jax.tree.unflatten(structure, updates), state

    return optax.GradientTransformation(lambda params: muon.init(stack(params)), update)
