"""Translates both halves of a PyTorch autoencoder, and makes a `VAE` of them."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxvae.checkpoints import TorchModule, TorchTensor, is_as_built, named_variables
from jaxvae.families import Numerics
from jaxvae.models import VAE
from jaxvae.runtime.config import Config
from jaxvae.runtime.frames import FrameRatio, UniformFrames
from jaxvae.runtime.options import automatic_dtype, float_dtype, precision_name
from jaxvae.runtime.spec import Spec, Statistic
from jaxvae.translation import _results
from jaxvae.translation._diffusers import Recipe, diffusers_class, recipe_for
from jaxvae.translation._errors import TranslationError
from jaxvae.translation._export import Forward, plain_copy, working_copy
from jaxvae.translation._source import Network
from jaxvae.translation._translate import Job, Operations, Translator, example_tensor, warn_if_fixed
from jaxvae.translation._verify import Reference, is_close
from jaxvae.vae.inference import with_streaming

_APPROXIMATIONS = ("use_tiling", "use_slicing", "use_framewise_encoding", "use_framewise_decoding")
_LONGEST_LOOP = 64
"""A limit on a clip's length is taken for a loop over groups of frames, if it is no more than this."""
_FLOAT16_MAX = np.finfo(np.float16).max
_SIDES, _LENGTHS = (32, 64, 256), (9, 12, 13, 16, 17, 24, 25, 32, 33)
"""The sizes with which an autoencoder is tried, if no example is given."""


class TranslatedVAE(VAE):
    """A `VAE` whose networks hold PyTorch's attributes, and so add nothing to the names of its weights."""

    torch_omits = ("encoder", "decoder")


def _has_channels(x: TorchTensor) -> bool:
    return bool(x.ndim > 3)


def _own_recipe(module: TorchModule) -> Recipe:
    methods = [method if hasattr(module, method) else f"{method}r" for method in ("encode", "decode")]
    if not all(hasattr(module, name) for name in methods):
        raise TranslationError(
            f"Got a {type(module).__name__}, but an autoencoder has the methods encode and decode, or the attributes "
            "encoder and decoder. For a pipeline, pass pipe.vae. For any other module, use jaxvae.translate, or write "
            "it in Flax and use jaxvae.checkpoints.load_state_dict."
        )
    return Recipe(lambda module, x: getattr(module, methods[0])(x), lambda module, z: getattr(module, methods[1])(z))


def _then(forward: Forward, read: Callable[[Any], TorchTensor]) -> Forward:
    return lambda module, x: read(forward(module, x))


@dataclasses.dataclass(frozen=True)
class Halves:
    """The two computations of a PyTorch autoencoder, as a `VAE` has them."""

    encoder: Reference
    decoder: Reference
    recipe: Recipe

    @classmethod
    def of(cls, module: TorchModule) -> "Halves":
        recipe, module = recipe_for(module) or _own_recipe(module), working_copy(module)
        for layer, name in itertools.product(module.modules(), _APPROXIMATIONS):
            if name in vars(layer):
                setattr(layer, name, False)
        encode, decode = _then(recipe.encode, _results.moments), _then(recipe.decode, _results.pixels)
        return cls(Reference(module, encode, _has_channels), Reference(module, decode, _has_channels), recipe)

    def round_trip(self, x: TorchTensor) -> tuple[TorchTensor, TorchTensor]:
        """Returns the latents of `x` and their pixels. The decoder shows how many of the channels are means."""
        moments = self.encoder.run([x])
        width, errors = moments.shape[1], []
        for channels in dict.fromkeys(n for n in (width // 2 * (width % 2 == 0), width, width - 1) if n):
            try:
                z = moments[:, :channels].contiguous()
                return z, self.decoder.run([z])
            except RuntimeError as error:
                errors.append(error)
        raise TranslationError(
            f"The decoder takes neither all of the encoder's {width} channels nor the means among them: {errors[0]}"
        ) from errors[0]

    def check_against_forward(self, x: TorchTensor, y: TorchTensor) -> None:
        """Refuses bare networks between which the module's `forward` does more, as a quantiser or `quant_conv` does."""
        import torch

        class WithoutNoise(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                result = fn(*args, **(kwargs or {}))
                return result.zero_() if fn in (torch.randn, torch.randn_like, torch.Tensor.normal_) else result

        module, results = self.encoder.module, []
        if not (hasattr(module, "encode") and hasattr(module, "decode")):
            # It may have no forward, or one that wants more arguments.
            with contextlib.suppress(Exception), torch.random.fork_rng(devices=[]), WithoutNoise():
                results = jax.tree.leaves(dataclasses.replace(self.encoder, forward=lambda m, x: m(x)).run([x]))
        pictures = [result for result in results if result.shape == y.shape and not result.equal(x)]
        if pictures and not any(is_close(picture, y) for picture in pictures):
            raise TranslationError(
                f"This {type(module).__name__}'s forward gives other pixels than its encoder and then its decoder, so "
                "it does more between or round them. Give it the methods encode and decode. For the two networks "
                "alone, pass torch.nn.ModuleDict({'encoder': module.encoder, 'decoder': module.decoder})."
            )

    def example(self) -> TorchTensor:
        """Finds small pixels that come back from a round trip at their own size."""
        import torch

        module, generator = self.encoder.module, torch.Generator().manual_seed(0)
        config = getattr(module, "config", {})
        is_video = any(isinstance(layer, torch.nn.Conv3d) for layer in module.modules())
        given = (config.get(name) for name in ("in_channels", "sample_channels") if isinstance(config, Mapping))
        errors: list[Exception] = []

        def attempts(shapes: Iterable[Sequence[int | None]]) -> Iterator[tuple[TorchTensor, ...]]:
            for shape in shapes:
                x = torch.rand(1, *filter(None, shape), generator=generator) * 2 - 1
                try:
                    yield x, *self.round_trip(x)
                except Exception as error:  # A module may refuse a size in any way.
                    errors.append(error)

        lengths, widths = _LENGTHS if is_video else [None], dict.fromkeys([*filter(None, given), 3])
        for x, z, _ in attempts((c, t, side, side) for side in _SIDES for c in widths for t in lengths[:2]):
            ratio = x.shape[-1] // z.shape[-1]
            for pixels, latents, y in attempts([(x.shape[1], frames, 4 * ratio, 6 * ratio) for frames in lengths]):
                if y.shape[2:] == pixels.shape[2:] and min(latents.shape[2:]) > 2:
                    return pixels
        raise TranslationError(
            f"No picture or clip that was tried comes back from this {type(module).__name__} at its own size. Pass "
            "from_torch(module, example=pixels), or use jaxvae.translate on each half."
        ) from (errors[-1] if errors else None)


def translate_autoencoder(module: TorchModule, example: Any, numerics: Numerics, operations: Operations = None) -> VAE:
    """Returns a `VAE` whose networks are translations of the module's two halves."""
    halves = Halves.of(module)
    x = halves.example() if example is None else example_tensor(example, _has_channels)
    if x.ndim not in (4, 5):
        raise ValueError(f"The example has the shape {tuple(x.shape)}, but must be images or a video, channels-last.")
    halves.encoder.check_takes([x])
    z, y = halves.round_trip(x)
    spec = _spec(module, halves, x, z, y, numerics)
    halves.check_against_forward(x, y)
    ratios = (1, 1, *[spec.time_ratio] * spec.is_video, spec.space_ratio, spec.space_ratio)
    translator, jobs = Translator(halves.encoder.module, operations), {}
    for name, reference, tensor, read in (
        ("Encode", halves.encoder, x, _results.moments),
        ("Decode", halves.decoder, z, _results.pixels),
    ):
        job = Job(reference, [tensor], ratios if tensor is x else ())
        network = translator.network(job, _then(halves.recipe.exported(name.lower()), read))
        jobs[name] = job, _without_loop(translator, job, network, name.lower(), read)
    encoder, decoder = translator.models(jobs, as_layers=False)
    warn_if_fixed(translator.fixed_axes, stacklevel=4)
    _tie(encoder, decoder)
    stored = spec.dtype if numerics.get("param_dtype") is None else float_dtype("param_dtype", numerics["param_dtype"])
    for path, parameter in nnx.to_flat_state(nnx.state([encoder, decoder], nnx.Param)):
        value = np.asarray(parameter[...])
        if np.float16 in (stored, spec.dtype) and np.abs(value[np.isfinite(value)]).max(initial=0) > _FLOAT16_MAX:
            raise ValueError(f"{'.'.join(map(str, path[1:]))} is beyond float16's range. Use bfloat16 or float32.")
        parameter.set_value(parameter[...].astype(stored))
    return TranslatedVAE(encoder, decoder, spec=with_streaming(spec, encoder, decoder, z.shape[-2:]))


def _without_loop(translator: Translator, job: Job, network: Network, direction: str, read: Any) -> Network:
    """Returns the translation of the network inside a loop over frames, if that gives what the loop does."""
    x, module = job.inputs[0], job.reference.module
    limit = network.sizes(0, 1)[-1][-1]
    if x.ndim != 5 or x.shape[2] == 1 or limit > max(x.shape[2], _LONGEST_LOOP) or not hasattr(module, f"{direction}r"):
        return network
    names = ("encoder", "quant_conv") if direction == "encode" else ("post_quant_conv", "decoder")

    def whole(module: TorchModule, x: TorchTensor) -> TorchTensor:
        for layer in filter(None, (getattr(module, name, None) for name in names)):
            x = read(layer(x))
        return x

    with contextlib.suppress(Exception):  # The network may want other arguments, such as a cache.
        inner = translator.network(job, whole)
        if inner.sizes(0, 1)[-1][-1] > limit and translator.agrees(job, inner, limit):
            return inner
    return network


def _tie(encoder: nnx.Module, decoder: nnx.Module) -> None:
    """Gives the decoder the encoder's own variable for each weight that both read, such as a codebook."""
    own = named_variables(encoder)
    shared = {id(x.variable): own[name].variable for name, x in named_variables(decoder).items() if name in own}
    for _, layer in nnx.iter_modules(decoder):
        for name, value in list(vars(layer).items()):
            if id(value) in shared and shared[id(value)].shape == value.shape:
                setattr(layer, name, shared[id(value)])


def _spec(
    module: TorchModule, halves: Halves, x: TorchTensor, z: TorchTensor, y: TorchTensor, numerics: Numerics
) -> Spec:
    space, frames = x.shape[-1] // z.shape[-1], None
    if x.ndim == 5:
        causal, uniform = (
            FrameRatio((x.shape[2] - 1) // max(z.shape[2] - 1, 1) or 1),
            UniformFrames(x.shape[2] // z.shape[2]),
        )
        frames = causal if causal.frames_of(z.shape[2]) == x.shape[2] else uniform
    fits = frames is None or (frames.frames_of(z.shape[2]) == x.shape[2] and z.shape[2] > 1)
    if not fits or y.shape[2:] != x.shape[2:] or x.shape[-2:] != tuple(space * side for side in z.shape[-2:]):
        raise TranslationError(
            f"The example's size {tuple(x.shape[2:])} gives latents of {tuple(z.shape[2:])}, and comes back as "
            f"{tuple(y.shape[2:])}. Give one that comes back at its own size and has several latent frames. A VAE has "
            "one ratio for height and width, and makes r*n or r*(n-1)+1 frames of n; for others, use jaxvae.translate."
        )
    config, name = _fields(module), diffusers_class(module)
    is_saved = name and is_as_built(plain_copy(module))
    dtype, precision = numerics["dtype"], precision_name(numerics.get("precision"))
    if isinstance(dtype, str) and dtype == "auto":
        stored = numerics.get("param_dtype")
        dtype, precision = automatic_dtype(stored, precision, is_convolutional=True, suits_bfloat16=False)
    shift, scale = _scaling(module, config, z.shape[1])
    return Spec(
        family=f"translated {type(module).__name__}",
        config=Config({**config, "_class_name": name} if is_saved else {"torch_class": type(module).__name__}),
        space_ratio=space,
        frames=frames,
        is_framewise=frames is None,
        latent_channels=z.shape[1],
        pixel_channels=x.shape[1],
        decoded_channels=y.shape[1],
        dtype=float_dtype("dtype", dtype),
        precision=precision,
        shift=shift,
        scale=scale,
        scaling_hint="Its statistics are not one for each channel, so apply them as its pipeline does.",
    )


def _fields(module: TorchModule) -> dict[str, Any]:
    """Returns the module's config. An attribute that was assigned to it counts, as it does in a pipeline."""
    config = getattr(module, "config", None)
    fields = {**(config if isinstance(config, Mapping) else {}), **getattr(config, "__dict__", {})}
    return {name: value for name, value in fields.items() if not str(name).startswith("_")}


def _scaling(module: TorchModule, config: Mapping[str, Any], channels: int) -> tuple[Statistic, Statistic]:
    """Returns the shift and the scale, from the buffers and the fields that diffusers' pipelines read."""
    if "bn" in module._modules:  # FLUX.2 normalises patches of latents with it.
        return None, None
    stated = {**config, **{name: x.tolist() for name, x in module.named_buffers(recurse=False)}}
    mean, std, factor = stated.get("latents_mean"), stated.get("latents_std"), stated.get("scaling_factor") or 1.0
    if mean is None or std is None:
        return float(stated.get("shift_factor") or 0.0), float(factor)
    if np.size(mean) != channels or np.size(std) != channels:
        return None, None
    return tuple(np.ravel(mean).tolist()), tuple((factor / np.ravel(std)).tolist())
