"""Answers the calls of a diffusers autoencoder with a jaxvae model, and carries tensors between the two libraries."""

import inspect
from typing import Any, Never, NoReturn, cast

import jax
import jax.numpy as jnp
import numpy as np
import torch
from diffusers.models.autoencoders.vae import DecoderOutput
from diffusers.utils import logging
from diffusers.utils.accelerate_utils import apply_forward_hook
from jax.sharding import Mesh

from jaxvae.diffusers import _settings, _skeleton
from jaxvae.diffusers._settings import tiles_of
from jaxvae.families import family_of
from jaxvae.models import VAE, Posterior, Tiles
from jaxvae.parallel.mesh import TIME, Split
from jaxvae.runtime import dispatch
from jaxvae.runtime.frames import FixedClips
from jaxvae.runtime.pixels import PixelScale


class PipelineVAE(torch.nn.Module):
    """A jaxvae model behind diffusers' interface: `pipe.vae = PipelineVAE(jaxvae.from_torch(pipe.vae))`.

    It is also an instance of the model's class in diffusers, with that class's config, attributes and methods, so it
    can be given to `from_pretrained` as `vae=`. It tiles when and as that class would.

    Tensors are channels-first, and results have the device and dtype of the input. Where JAX and the tensor share a
    device, data passes by DLPack and never visits the host. It is for inference: no gradient reaches PyTorch.

    `.to()` sets the `.device` and `.dtype` to which a pipeline brings its tensors. The jaxvae model stays on its own
    devices, and computes in its own dtype, or in float32 after `.to(torch.float32)`.

    Tiling, slicing, the padding modes of convolutions and the config's scaling can be set as in diffusers. Any other
    change, such as to a weight or a layer, makes the next call raise a `ValueError` that names it.

    Args:
        vae: Any jaxvae model. It is kept as `.vae`, and the other arguments as `.options`.
        mesh: The mesh for every `encode` and `decode`.
        split: Its axes for each dimension, if they have other names.
        chunk: The latent frames of a step.
        implementation: The convolution's back end.
        precision: "highest" makes float32 true float32 on accelerators.
    """

    def __init__(
        self,
        vae: VAE,
        *,
        mesh: Mesh | None = None,
        split: Split | None = None,
        chunk: int | None = None,
        implementation: str | None = None,
        precision: str | jax.lax.Precision | None = None,
        **unknown: Never,
    ) -> None:
        options = dict(mesh=mesh, split=split, chunk=chunk, implementation=implementation, precision=precision)
        if not isinstance(vae, VAE):
            raise ValueError(f"Got a {type(vae).__name__}, but need a jaxvae model: pass jaxvae.from_torch(pipe.vae).")
        if unknown:
            raise ValueError(f"The options {sorted(unknown)} are unknown; choose among {tuple(options)}.")
        adapter: Any = type(self)
        self.__class__ = _skeleton.subclass(adapter, _skeleton.diffusers_class(vae))
        _skeleton.build(self, vae, _torch_device(_entry_device(vae, mesh)))
        self.vae = vae
        self.options: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        self._initial = _settings.InitialState.of(self, vae)
        self.register_state_dict_post_hook(_put_weights)

    def encode(self, *args: Any, **kwargs: Any) -> Any:
        """Encodes pixels to an output with a `latent_dist`, or with the latents alone if diffusers gives those."""
        output = _skeleton.output_without_distribution(self._original)
        return self._encode_as(output, *args, **kwargs) if output else self._original.encode(self, *args, **kwargs)

    @apply_forward_hook
    def _encode_as(self, output: Any, x: torch.Tensor, return_dict: bool = True) -> Any:
        parts = x.split(1) if self.use_slicing else [x]
        latents = torch.cat([self._encode(part)[:, : self.vae.latent_channels] for part in parts])
        return output(latents) if return_dict else (latents,)

    # diffusers' own `encode` slices the batch, calls this, and wraps the result.
    @torch.compiler.disable
    def _encode(self, x: torch.Tensor, causal: bool | None = None) -> torch.Tensor:
        """Encodes (batch, channels, [time,] height, width) to means and log-variances, joined along the channels."""
        _check_tensor(x, self.vae.pixel_channels, is_video=self.vae.is_video)
        vae = _settings.model_to_run(self, "encoder_causal" if causal else None)
        pixels, scale = self._to_jax(x), _pixel_scale(vae)
        pixels = scale.undo(pixels.astype(jnp.float32)) if scale else pixels
        posterior = _encode_any_size(vae, pixels, tiles_of(self, vae, "encode"), self.options)
        return _to_torch(jnp.concatenate([posterior.mean, posterior.logvar], -1), like=x)

    @apply_forward_hook
    def decode(self, *args: Any, **kwargs: Any) -> Any:
        """Decodes raw latents to an output with a `sample`.

        The arguments are those of the model's class in diffusers, in its order: the latents, and some of `temb`,
        `causal`, `return_dict` and `generator`.
        """
        _, latents, *others = inspect.signature(self._original.decode).parameters
        if len(args) > 1 + len(others):
            raise TypeError(f"decode got {len(args)} positional arguments, but takes {(latents, *others)}.")
        named = dict(zip(("z", *others), args, strict=False))
        return self._decode_named(**named, **{"z" if name == latents else name: v for name, v in kwargs.items()})

    @torch.compiler.disable
    def _decode_named(
        self,
        z: torch.Tensor,
        temb: torch.Tensor | None = None,
        causal: bool | None = None,
        return_dict: bool = True,
        generator: torch.Generator | None = None,  # diffusers ignores it too.
    ) -> Any:
        if isinstance(temb, bool):  # Most classes have no `temb`, so their callers put `return_dict` second.
            return_dict, temb = temb, None
        _check_tensor(z, self.vae.latent_channels, is_video=self.vae.is_video)
        vae = _settings.model_to_run(self, "decoder_causal" if causal else None)
        timesteps = None
        if temb is not None and getattr(self.config, "timestep_conditioning", True):  # If off, diffusers ignores it.
            timesteps = np.broadcast_to(np.float32(torch.as_tensor(temb).flatten().tolist()), len(z))

        samples, options = [], {**self.options, "tiles": tiles_of(self, vae, "decode")}
        for part in [slice(i, i + 1) for i in range(len(z))] if self.use_slicing else [slice(None)]:
            timestep = None if timesteps is None else timesteps[part]
            pixels, scale = vae.decode(self._to_jax(z[part]), timestep=timestep, **options), _pixel_scale(vae)
            samples.append(_to_torch(scale.apply(pixels.astype(jnp.float32)) if scale else pixels, like=z))
        sample = samples[0] if len(samples) == 1 else torch.cat(samples)
        return DecoderOutput(sample=sample) if return_dict else (sample,)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Refuses new weights, since the ones that run are those of the jaxvae model."""
        raise ValueError(
            "A PipelineVAE runs the weights of its jaxvae model, so load_state_dict would have no effect. Load them "
            "with jaxvae.load or jaxvae.from_torch, and wrap that model in a new PipelineVAE."
        )

    def _to_jax(self, tensor: torch.Tensor) -> jax.Array:
        device = _entry_device(self.vae, self.options.get("mesh"))
        tensor = tensor if tensor.is_cuda and device.platform == "gpu" else tensor.cpu()
        return jax.device_put(jnp.from_dlpack(tensor.detach().movedim(1, -1).contiguous()), device)

    def __reduce__(self) -> tuple[Any, ...]:
        return _skeleton.blank, (self._adapter, self._original), self.__getstate__()


def _pixel_scale(vae: VAE) -> PixelScale | None:
    family = family_of(vae)
    return family.pixel_scale if family else None


def _encode_any_size(vae: VAE, x: jax.Array, tiles: Tiles | bool, options: Any) -> Posterior:
    """Encodes as diffusers does, which also takes lengths and sizes that the decoder does not give back."""
    if _skeleton.diffusers_class(vae) is _skeleton.PlainAutoencoder:  # No class there says what those give.
        return vae.encode(x, tiles=tiles, **options)
    if isinstance(tiles, Tiles) and (tiles.size or x.shape[TIME] > (tiles.frames or 0)):  # They must end on latents.
        vae.latent_shape((*vae.padded_shape(x.shape)[:-3], *x.shape[-3:]))
    frames, streaming = x.shape[TIME], vae.spec.streaming("encode")
    clips = vae.spec.frames if isinstance(vae.spec.frames, FixedClips) else None
    extra = 0 if streaming.refusal or streaming.fixed else (frames - 1) % vae.time_ratio
    if clips and frames > 1:  # The last clip is cut, or filled with its last frame, to the length of a short one.
        extra = (frames - 1) % clips.multiple + 1 - clips.extra
        x = jnp.asarray(vae.pad(x)) if extra < 0 else x
    if extra > 0:
        logging.get_logger("diffusers").warning(
            f"The last {extra} of {frames} frames reach no latent, as in diffusers. {vae.family} encodes all of "
            + (f"{clips.multiple}k+{clips.extra} frames." if clips else f"{vae.time_ratio}k+1 frames.")
        )
        x = x[:, :-extra]
    return cast(Posterior, dispatch.run(vae.spec, vae, "encode", x, options, tiles, any_size=True))


def _put_weights(skeleton: PipelineVAE, tensors: dict[str, torch.Tensor], prefix: str, _metadata: object) -> None:
    """Makes `state_dict`, and so `save_pretrained`, give the jaxvae model's weights in place of the placeholders."""
    with torch.no_grad():
        _settings.checked_paddings(skeleton)
    weights, changed = _skeleton.weights_of(skeleton.vae), skeleton._initial.changed_buffers(skeleton)
    for name in [name for name in tensors if name.startswith(prefix)]:
        del tensors[name]
    tensors.update({prefix + name: changed.get(name, value) for name, value in weights.items()})


def _entry_device(vae: VAE, mesh: Mesh | None) -> jax.Device:
    """Returns the device through which tensors enter: the first of the mesh, or else of the weights."""
    devices = mesh.local_devices if isinstance(mesh, Mesh) else jax.tree.leaves(vae)[0].devices()
    return min(devices, key=lambda device: device.id)


def _torch_device(device: jax.Device) -> str:
    """Returns the same GPU if PyTorch can use it, and otherwise the host."""
    return f"cuda:{device.local_hardware_id}" if device.platform == "gpu" and torch.cuda.is_available() else "cpu"


def _check_tensor(tensor: torch.Tensor, channels: int, *, is_video: bool) -> None:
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


def _to_torch(array: jax.Array, like: torch.Tensor) -> torch.Tensor:
    """Returns the array as a channels-first tensor, with the device and dtype of `like`."""
    device = min(array.devices(), key=lambda device: device.id)
    if not (like.is_cuda and device.platform == "gpu"):
        device = jax.local_devices(backend="cpu")[0]
    tensor = torch.from_dlpack(jax.device_put(array, device)).movedim(-1, 1)
    # One copy lays the result out as PyTorch's own, and lets the pipeline write to it.
    return torch.empty(tensor.shape, dtype=like.dtype, device=like.device).copy_(tensor)
