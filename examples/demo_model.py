"""The demo network, with a start and an optimiser that let it learn from scratch even on a CPU."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxvae
from jaxvae import nn

CONFIG = {
    "_class_name": "AutoencoderKLWan",
    "base_dim": 16,
    "dim_mult": (1, 3, 4),
    "temperal_downsample": (True, True),
    "patch_size": 2,  # the outer layers then see a quarter of the positions
    "in_channels": 12,
    "out_channels": 12,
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


def framewise(vae: jaxvae.VAE) -> jaxvae.VAE:
    """A copy without attention, whose causal convolutions see only the present frame; resampling still mixes frames.

    It has far less arithmetic, and can learn from small, short clips. The whole network cannot: it comes to rely
    on the zeros before a clip's start, and fails from the first frame beyond the length that it was trained on.
    """

    def thin(layer: Any) -> Any:
        if isinstance(layer, nn.Attention):
            return nn.Chain()
        if isinstance(layer, nn.CausalConv) and layer.kernel_size[0] > 1:
            shape = layer.in_features, layer.out_features, (1, *layer.kernel_size[1:])
            flat = nnx.eval_shape(lambda: nn.CausalConv(*shape, rngs=nnx.Rngs(0)))
            flat.kernel, flat.bias = nnx.Param(jax.device_put(np.asarray(layer.kernel[...])[-1:])), layer.bias
            return flat
        if isinstance(layer, nnx.List):
            return nnx.List(map(thin, layer))
        if isinstance(layer, nnx.Module):
            for name, child in list(nnx.iter_children(layer)):
                setattr(layer, name, thin(child))
        return layer

    # The copy shares buffers with `vae`, and training donates them; `graft` replaces each without reading it.
    return thin(nnx.clone(vae))


def graft(vae: jaxvae.VAE, trained: jaxvae.VAE) -> None:
    """Makes `vae` compute what a trained `framewise(vae)` does, by zeros in the weights that the copy lacked."""
    learned = dict(nnx.to_flat_state(nnx.state(trained, nnx.Param)))
    for path, parameter in nnx.to_flat_state(nnx.state(vae, nnx.Param)):
        value = np.zeros(parameter.shape, np.float32)
        if path in learned:
            value[-len(learned[path]) :] = learned[path][...]
        elif path[-2] != "proj":  # Attention is shut at its last layer only, so that it can learn later.
            continue
        parameter.set_value(jax.device_put(value))


def optimizer(params: nnx.State) -> optax.GradientTransformation:
    """Muon for the kernels and Adam for the rest; the caller applies the learning rate.

    Neighbouring pixels are so alike that a few directions swamp each gradient. Muon weighs all directions equally.
    """
    labels = nnx.map_state(lambda path, _: "kernel" if path[-1] == "kernel" else "other", params)
    kernels = [path for path, label in nnx.to_flat_state(labels) if label == "kernel"]
    gains = [0.2 if path[:2] == ("decoder", "conv_out") else 1.0 for path in kernels]
    adam = optax.flatten(optax.chain(optax.scale_by_adam(b2=0.97), optax.scale(0.2)))
    return optax.partition({"kernel": _muon(gains, stacked=jax.default_backend() != "cpu"), "other": adam}, labels)


def _muon(gains: list[float], stacked: bool) -> optax.GradientTransformation:
    """Stacking the kernels as one batch of zero-padded matrices spares a GPU a thousand tiny products a step."""
    numbers = optax.contrib.MuonDimensionNumbers
    axes = numbers(1, 2) if stacked else [numbers(0, 1)] * len(gains)
    muon = optax.contrib.scale_by_muon(beta=0.9, weight_dimension_numbers=axes)

    def matrices(tree: Any) -> Any:
        flat = [kernel.reshape(-1, kernel.shape[-1]) for kernel in jax.tree.leaves(tree)]
        if not stacked:
            return flat
        rows, columns = np.max([m.shape for m in flat], 0)
        return jnp.stack([jnp.pad(m, ((0, rows - len(m)), (0, columns - m.shape[1]))) for m in flat])

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        directions, state = muon.update(matrices(gradients), state)
        kernels, structure = jax.tree.flatten(gradients)
        updates = [
            gain * matrix[: math.prod(kernel.shape[:-1]), : kernel.shape[-1]].reshape(kernel.shape)
            for gain, matrix, kernel in zip(gains, directions, kernels, strict=True)
        ]
        return jax.tree.unflatten(structure, updates), state

    return optax.GradientTransformation(lambda params: muon.init(matrices(params)), update)
