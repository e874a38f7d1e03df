"""Comparisons with diffusers that every family's tests share."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jaxvae
from jaxvae.checkpoints import export_tensors
from jaxvae.families import abstract_model
from tests import reference
from tests.reference import assert_exact, random, relative_error, to_torch

TIMESTEPS = np.float32([0.05, 0.02, 0.0])


def inputs(vae, latents):
    """(z, x) for `latents`, which is (batch, time, height, width) or, for images, (batch, height, width)."""
    z = 2 * random(*latents, vae.latent_channels)
    return z, random(*vae.pixel_shape(z.shape), seed=1)


def timesteps(vae, batch):
    """One for each sample, as keywords, if the model takes any."""
    return {"timestep": TIMESTEPS[:batch]} if vae.config.get("timestep_conditioning") else {}


def torch_decode(model, z):
    """Takes and gives tensors. Samples go singly, since diffusers' HunyuanVideo 1.5 fails on a batch."""
    timed = model.config.get("timestep_conditioning")
    extra = [(torch.tensor([t]).to(model.dtype),) if timed else () for t in TIMESTEPS]
    z = z.to(model.device, model.dtype)
    samples = [model.decode(z[i : i + 1], *extra[i]).sample for i in range(len(z))]
    return reference.our_pixels(model, torch.cat(samples))


def torch_encode(model, x):
    """(mean, logvar). A model that gives no distribution has a logvar of minus infinity."""
    x = reference.their_pixels(model, x.to(model.device))
    posteriors = [model.encode(sample[None].to(model.dtype), return_dict=False)[0] for sample in x]
    if torch.is_tensor(posteriors[0]):
        mean = torch.cat(posteriors)
        return mean, torch.full_like(mean, -torch.inf)
    return torch.cat([p.mean for p in posteriors]), torch.cat([p.logvar for p in posteriors])


def decoded(model, z):
    return reference.unclamped(reference.from_torch(torch_decode(model, to_torch(z))))


def encoded(model, x):
    return [reference.from_torch(moment) for moment in torch_encode(model, to_torch(x))]


def check_decode(model, vae, latents, **options):
    z, _ = inputs(vae, latents)
    assert_exact(vae.decode(z, **timesteps(vae, len(z)), **options), decoded(model, z))


def check_encode(model, vae, latents, **options):
    z, x = inputs(vae, latents)
    posterior, (mean, logvar) = vae.encode(x, **options), encoded(model, x)
    assert posterior.mean.shape == vae.latent_shape(x.shape) == z.shape
    assert_exact(posterior.mean, mean)
    (np.testing.assert_array_equal if np.isneginf(logvar).all() else assert_exact)(posterior.logvar, logvar)


def check_both_ways(model, vae, latents, **options):
    check_decode(model, vae, latents, **options)
    check_encode(model, vae, latents, **options)


def variant(name, **fields):
    """(diffusers model, jaxvae model) of a tiny config with some fields changed."""
    model = reference.torch_model(reference.config(name) | fields)
    return model, jaxvae.from_torch(model)


def check_published(name, latents, **options):
    """Use at least 3 x 4 latents: below that XLA's CPU convolution takes a path that is fifty times slower."""
    model = reference.torch_model(reference.config(name, published=True))
    check_both_ways(model, jaxvae.from_torch(model), latents, **options)


def narrow_published(name, divisor=8):
    """(diffusers model, jaxvae model) with every stage and layer of a published config, at a fraction of its widths."""
    config = reference.config(name, published=True)
    for field, value in config.items():
        if field.endswith(("block_out_channels", "base_dim", "norm_num_groups")) and value:
            config[field] = (np.array(value) // divisor).tolist()
    model = reference.torch_model(config)
    return model, jaxvae.from_torch(model)


def check_gradients(model, vae, latents, **options):
    """Of a round trip, for the pixels and every weight."""
    _, x = inputs(vae, latents)
    cotangent = random(*x.shape, seed=2)

    def loss(vae, x):
        y = vae.decode(vae.encode(x, **options).mean, **timesteps(vae, len(x)), **options)
        return jnp.sum(y * cotangent)

    weights, pixels = jax.jit(jax.grad(loss, (0, 1)))(vae, x)

    model, tensor = copy.deepcopy(model).requires_grad_(), to_torch(x).requires_grad_()
    (torch_decode(model, torch_encode(model, tensor)[0]) * to_torch(cotangent)).sum().backward()
    assert_exact(pixels, reference.from_torch(tensor.grad))
    ours = dict(export_tensors(weights))
    theirs = {name: (0 * p.detach() if p.grad is None else p.grad).numpy() for name, p in model.named_parameters()}
    # Some gradients are zero but for rounding, such as that of the keys' bias, so each has a floor under its scale.
    floor = 1e-2 * np.median([np.abs(gradient).max() for gradient in theirs.values()])
    for name, gradient in theirs.items():
        assert np.abs(ours[name] - gradient).max() < 1e-3 * max(np.abs(gradient).max(), floor), name


def check_bfloat16(name, latents, **fields):
    """The error against float32 is no larger than diffusers', for each of several draws of the weights."""
    for seed in range(4):
        model = reference.torch_model(reference.config(name) | fields, seed)
        vae = jaxvae.from_torch(model, dtype="bfloat16")
        z, _ = inputs(vae, latents)
        y, truth = vae.decode(z, **timesteps(vae, len(z))), decoded(model, z)
        assert y.dtype == "bfloat16"
        assert relative_error(y, truth) <= relative_error(decoded(reference.cast(model, torch.bfloat16), z), truth)


def compiled_decode(vae, latents, **options):
    z = np.zeros((*latents, vae.latent_channels), np.float32)
    return jax.jit(lambda vae, z: vae.decode(z, **options)).lower(vae, z).compile()


def working_bytes(vae, latents, **options):
    return compiled_decode(vae, latents, **options).memory_analysis().temp_size_in_bytes


def abstract(name, published=False, **fields):
    """A model without weights, for questions about shapes and configs."""
    return abstract_model(reference.config(name, published) | fields)
