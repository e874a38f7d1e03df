"""Carries data between PyTorch, channels-first, and JAX, channels-last."""

import jax
import jax.numpy as jnp
import torch
from jax.sharding import Mesh

from jaxvae.models import VAE


def entry_device(vae: VAE, mesh: Mesh | None) -> jax.Device:
    """The device through which tensors enter: the first of the mesh, or else of the weights."""
    devices = mesh.local_devices if isinstance(mesh, Mesh) else jax.tree.leaves(vae)[0].devices()
    return min(devices, key=lambda device: device.id)


def torch_device(device: jax.Device) -> str:
    """The same GPU if PyTorch can use it, and otherwise the host."""
    return f"cuda:{device.local_hardware_id}" if device.platform == "gpu" and torch.cuda.is_available() else "cpu"


def check_tensor(tensor: torch.Tensor, channels: int, *, is_video: bool) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise ValueError(f"Got a {type(tensor).__name__}, but need a PyTorch tensor. For arrays, call .vae itself.")
    if tensor.ndim != 4 + is_video or tensor.shape[1] != channels:
        expected = f"(batch, {channels}, {'time, ' if is_video else ''}height, width)"
        raise ValueError(f"Got a tensor of shape {tuple(tensor.shape)}, but need {expected}, as in diffusers.")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "The tensor requires a gradient, but none can pass from JAX to PyTorch. Detach it, or call under "
            "torch.no_grad(). To train through the VAE, use jax.grad."
        )


def to_jax(tensor: torch.Tensor, device: jax.Device) -> jax.Array:
    if not (tensor.is_cuda and device.platform == "gpu"):
        tensor = tensor.cpu()
    return jax.device_put(jnp.from_dlpack(tensor.detach().movedim(1, -1).contiguous()), device)


def to_torch(array: jax.Array, like: torch.Tensor) -> torch.Tensor:
    """The array with the device and dtype of `like`."""
    device = min(array.devices(), key=lambda device: device.id)
    if not (like.is_cuda and device.platform == "gpu"):
        device = jax.local_devices(backend="cpu")[0]
    tensor = torch.from_dlpack(jax.device_put(array, device)).movedim(-1, 1)
    # One copy lays the result out as PyTorch's own, and lets the pipeline write to it.
    return torch.empty(tensor.shape, dtype=like.dtype, device=like.device).copy_(tensor)
