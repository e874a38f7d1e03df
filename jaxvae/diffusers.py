"""Stands in as `pipe.vae` in a diffusers pipeline. It needs PyTorch, so `import jaxvae` leaves it out."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from diffusers.configuration_utils import FrozenDict
from diffusers.models.autoencoders.vae import DecoderOutput, DiagonalGaussianDistribution
from diffusers.models.modeling_outputs import AutoencoderKLOutput
from diffusers.utils import logging

from jaxvae.models import VAE

__all__ = ["PipelineVAE"]

_OPTIONS = ("mesh", "split", "chunk", "implementation", "precision")


class PipelineVAE(torch.nn.Module):
    """A jaxvae model behind diffusers' interface: `pipe.vae = PipelineVAE(jaxvae.from_torch(pipe.vae))`.

    Tensors are channels-first, and results have the device and dtype of the input. Where JAX and the tensor share a
    device, data passes by DLPack and never visits the host. It is for inference: no gradient reaches PyTorch.

    `.to()` sets the `.device` and `.dtype` to which a pipeline brings its tensors. It leaves the jaxvae model alone,
    whose devices and arithmetic were chosen when it was loaded.

    Args:
        vae: Any jaxvae model; kept as `.vae`.
        options: `mesh`, `split`, `chunk`, `implementation` and `precision`, passed to every `encode` and `decode`.
    """

    def __init__(self, vae: VAE, **options: Any) -> None:
        super().__init__()
        if not isinstance(vae, VAE):
            raise ValueError(f"Got a {type(vae).__name__}, but need a jaxvae model: pass jaxvae.from_torch(pipe.vae).")
        if unknown := sorted(options.keys() - set(_OPTIONS)):
            raise ValueError(f"The options {unknown} are unknown; choose among {_OPTIONS}.")
        self.vae, self.options, self.config = vae, options, FrozenDict(vae.config)

        # Pipelines learn a VAE's device and dtype from its parameters; SDXL's looks for them under this name.
        device = _home(vae, options)
        shared = device.platform == "gpu" and torch.cuda.is_available()
        marker = torch.empty(
            0, dtype=getattr(torch, vae.dtype.name), device=f"cuda:{device.local_hardware_id}" if shared else "cpu"
        )
        self.post_quant_conv = torch.nn.ParameterList([torch.nn.Parameter(marker, requires_grad=False)])

        # What pipelines read from the module and not from its config.
        self.spatial_compression_ratio, self.temporal_compression_ratio = vae.space_ratio, vae.time_ratio
        if "temperal_downsample" in vae.config:
            self.temperal_downsample = list(vae.config.temperal_downsample)
        for name in ("latents_mean", "latents_std"):
            if hasattr(vae, name):
                self.register_buffer(name, torch.tensor(np.asarray(getattr(vae, name)[...], np.float32)))

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def encode(self, x: torch.Tensor, return_dict: bool = True) -> Any:
        """Pixels (batch, 3, [time,] height, width) to an output with a `latent_dist`."""
        posterior = self.vae.encode(self._to_jax(x, self.vae.pixel_channels), **self.options)
        moments = jnp.concatenate([posterior.mean, posterior.logvar], -1)
        distribution = DiagonalGaussianDistribution(_to_torch(moments, like=x))
        return AutoencoderKLOutput(latent_dist=distribution) if return_dict else (distribution,)

    def decode(
        self, z: torch.Tensor, temb: torch.Tensor | None = None, return_dict: bool = True, generator: Any = None
    ) -> Any:
        """Raw latents to an output with a `sample`. `temb` is LTX's timestep; diffusers ignores `generator` too."""
        if isinstance(temb, bool):  # Only LTX has `temb`, so other families' callers put `return_dict` second.
            return_dict, temb = temb, None
        timestep = None if temb is None else np.array(torch.as_tensor(temb).tolist(), np.float32)
        y = self.vae.decode(self._to_jax(z, self.vae.latent_channels), timestep=timestep, **self.options)
        sample = _to_torch(y, like=z)
        return DecoderOutput(sample=sample) if return_dict else (sample,)

    def enable_tiling(self, *args: Any, **kwargs: Any) -> None:
        """Only warns: tiles change the result, and a mesh or a smaller `chunk` saves memory without doing so."""
        logging.get_logger("diffusers").warning("jaxvae does not tile. To save memory, give it a mesh or chunk=1.")

    def disable_tiling(self) -> None:
        """Does nothing: tiling is always off."""

    def _to_jax(self, tensor: torch.Tensor, channels: int) -> jax.Array:
        """The tensor, channels-last, on the model's device."""
        if not isinstance(tensor, torch.Tensor):
            raise ValueError(f"Got a {type(tensor).__name__}, but need a PyTorch tensor. For arrays, call .vae itself.")
        if tensor.ndim != 4 + self.vae.is_video or tensor.shape[1] != channels:
            expected = f"(batch, {channels}, {'time, ' if self.vae.is_video else ''}height, width)"
            raise ValueError(f"Got a tensor of shape {tuple(tensor.shape)}, but need {expected}, as in diffusers.")
        if tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                "The tensor requires a gradient, but none can pass from JAX to PyTorch. Detach it, or call under "
                "torch.no_grad(). To train through the VAE, use jax.grad."
            )
        device = _home(self.vae, self.options)
        if not (tensor.is_cuda and device.platform == "gpu"):
            tensor = tensor.cpu()
        return jax.device_put(jnp.from_dlpack(tensor.detach().movedim(1, -1).contiguous()), device)


def _home(vae: VAE, options: dict[str, Any]) -> Any:
    """The device through which tensors enter: the first of the mesh, or else of the weights."""
    mesh = options.get("mesh")
    devices = mesh.local_devices if isinstance(mesh, jax.sharding.Mesh) else jax.tree.leaves(vae)[0].devices()
    return min(devices, key=lambda device: device.id)


def _to_torch(array: jax.Array, like: torch.Tensor) -> torch.Tensor:
    """The array, channels-first, with the device and dtype of `like`."""
    device = min(array.devices(), key=lambda device: device.id)
    if not (like.is_cuda and device.platform == "gpu"):
        device = jax.local_devices(backend="cpu")[0]
    tensor = torch.from_dlpack(jax.device_put(array, device)).movedim(-1, 1)
    # One copy lays the result out as PyTorch's own, and lets the pipeline write to it.
    return torch.empty(tensor.shape, dtype=like.dtype, device=like.device).copy_(tensor)
