"""Tables from the authors', ComfyUI's and legacy tensor names to diffusers' present ones.

A name has up to two parts that change: the block that it begins with, and the layer inside that block. Each is looked
up once, in its own table, so no rule ever sees another's output:

    decoder.up.3.block.0 . nin_shortcut . weight  ->  decoder.up_blocks.0.resnets.0 . conv_shortcut . weight

Patterns match whole dotted parts. `{i}` and `{j}` stand for numbers, and `{half}` for "encoder" or "decoder". A name
that matches no block stays as it is: diffusers' own pass through, and strays are reported as the file spells them.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Mapping

from jaxvae.checkpoints._errors import CheckpointError
from jaxvae.checkpoints._tensor import LazyTensor, Tensors

# A pattern, and what it becomes: a template, or a function of the pattern's fields where indices need arithmetic.
_Rules = Mapping[str, str | Callable[..., str]]
_Table = tuple[_Rules, _Rules]  # blocks, layers


def indices(names: Collection[str], pattern: str) -> list[int]:
    """The values that `{i}` takes in the names that begin with `pattern`, in order."""
    matches = map(_compile(pattern).match, names)
    return sorted({int(match["i"]) for match in matches if match})


def _wan(names: Collection[str]) -> _Table:
    blocks = {
        "conv1": "quant_conv",
        "conv2": "post_quant_conv",
        "{half}.conv1": "{half}.conv_in",
        "{half}.middle.0": "{half}.mid_block.resnets.0",
        "{half}.middle.1": "{half}.mid_block.attentions.0",
        "{half}.middle.2": "{half}.mid_block.resnets.1",
        "{half}.head.0": "{half}.norm_out",
        "{half}.head.2": "{half}.conv_out",
    }
    layers = {
        "residual.0": "norm1",
        "residual.2": "conv1",
        "residual.3": "norm2",
        "residual.6": "conv2",
        "shortcut": "conv_shortcut",
    }
    is_nested = indices(names, "decoder.upsamples.{i}.upsamples")
    return {**blocks, **(_wan22_stages(names) if is_nested else _wan21_stages(names))}, layers


def _wan21_stages(names: Collection[str]) -> _Rules:
    """The authors number the decoder's blocks straight through; diffusers groups them, ending at each upsampler."""
    upsamplers = indices(names, "decoder.upsamples.{i}.resample")
    period = upsamplers[0] + 1 if upsamplers else len(names)
    return {
        "encoder.downsamples.{i}": "encoder.down_blocks.{i}",
        "decoder.upsamples.{i}": lambda i: (
            f"decoder.up_blocks.{i // period}.{'upsamplers.0' if i in upsamplers else f'resnets.{i % period}'}"
        ),
    }


def _wan22_stages(names: Collection[str]) -> _Rules:
    """A stage's resampler is numbered after its residual blocks."""
    down = indices(names, "encoder.downsamples.{j}.downsamples.{i}.resample")
    up = indices(names, "decoder.upsamples.{j}.upsamples.{i}.resample")
    return {
        "encoder.downsamples.{i}.downsamples.{j}": lambda i, j: (
            f"encoder.down_blocks.{i}.{'downsampler' if j in down else f'resnets.{j}'}"
        ),
        "decoder.upsamples.{i}.upsamples.{j}": lambda i, j: (
            f"decoder.up_blocks.{i}.{'upsampler' if j in up else f'resnets.{j}'}"
        ),
    }


def _latent_diffusion(names: Collection[str], *, reverse_decoder: bool, blocks: _Rules, layers: _Rules) -> _Table:
    """The layout of the original Stable Diffusion, which several families inherit with small changes."""
    last = len(indices(names, "decoder.up.{i}")) - 1

    def up(i: int) -> str:
        return f"decoder.up_blocks.{last - i if reverse_decoder else i}"

    shared_blocks: _Rules = {
        "encoder.down.{i}.block.{j}": "encoder.down_blocks.{i}.resnets.{j}",
        "encoder.down.{i}.downsample": "encoder.down_blocks.{i}.downsamplers.0",
        "{half}.mid.block_1": "{half}.mid_block.resnets.0",
        "{half}.mid.attn_1": "{half}.mid_block.attentions.0",
        "{half}.mid.block_2": "{half}.mid_block.resnets.1",
        "decoder.up.{i}.block.{j}": lambda i, j: f"{up(i)}.resnets.{j}",
        "decoder.up.{i}.upsample": lambda i: f"{up(i)}.upsamplers.0",
    }
    shared_layers = {"nin_shortcut": "conv_shortcut", "q": "to_q", "k": "to_k", "v": "to_v"}
    return {**shared_blocks, **blocks}, {**shared_layers, **layers}


_stable_diffusion = functools.partial(
    _latent_diffusion,
    reverse_decoder=True,
    blocks={
        "{half}.norm_out": "{half}.conv_norm_out",
        "{half}.mid_block.attentions.0": "{half}.mid_block.attentions.0",  # diffusers' block, with its legacy layers
    },
    layers={
        "norm": "group_norm",
        "proj_out": "to_out.0",
        "query": "to_q",
        "key": "to_k",
        "value": "to_v",
        "proj_attn": "to_out.0",
    },
)


def _ltx(names: Collection[str]) -> _Table:
    """The authors alternate residual groups (even) and resamplers (odd). diffusers' mid blocks are the innermost."""
    innermost = max(indices(names, "encoder.down_blocks.{i}.res_blocks"), default=None)

    def down(i: int) -> str:
        return "encoder.mid_block" if i == innermost else f"encoder.down_blocks.{i // 2}"

    def up(i: int) -> str:
        return "decoder.mid_block" if i == 0 else f"decoder.up_blocks.{(i - 1) // 2}"

    blocks: _Rules = {
        "per_channel_statistics.mean-of-means": "latents_mean",
        "per_channel_statistics.std-of-means": "latents_std",
        "encoder.down_blocks.{i}.res_blocks": lambda i: f"{down(i)}.resnets",
        "encoder.down_blocks.{i}.conv": lambda i: f"{down(i)}.downsamplers.0.conv",
        "decoder.up_blocks.{i}.res_blocks": lambda i: f"{up(i)}.resnets",
        "decoder.up_blocks.{i}.time_embedder": lambda i: f"{up(i)}.time_embedder",
        "decoder.up_blocks.{i}.conv": lambda i: f"{up(i)}.upsamplers.0.conv",
        "decoder.last_time_embedder": "decoder.time_embedder",
        "decoder.last_scale_shift_table": "decoder.scale_shift_table",
    }
    # Both layouts have an `up_blocks.{i}.time_embedder`, numbered differently, so diffusers' must not meet these rules.
    return (blocks if innermost is not None else {}), {}


_TABLES: Mapping[str, Callable[[Collection[str]], _Table]] = {
    "wan": _wan,
    "autoencoder-kl": _stable_diffusion,
    "hunyuan-video": _stable_diffusion,
    "hunyuan-video-1.5": functools.partial(_latent_diffusion, reverse_decoder=False, blocks={}, layers={}),
    "cogvideox": functools.partial(_latent_diffusion, reverse_decoder=True, blocks={}, layers={}),
    "ltx": _ltx,
}

# Attention matrices that the authors store as 1x1 convolutions, and diffusers as linear layers.
_LINEAR = re.compile(r".*\.attentions\.0\.(to_[qkv]|to_out\.0)\.weight")
_HAS_LINEAR_ATTENTION = ("autoencoder-kl", "hunyuan-video")


def to_diffusers(tensors: Tensors, architecture: str) -> dict[str, LazyTensor]:
    """Gives a VAE's tensors diffusers' names and shapes, reading none of them."""
    blocks, layers = _TABLES[architecture](tensors.keys())
    renamed: dict[str, LazyTensor] = {}
    for old, tensor in tensors.items():
        block, rest = _apply(blocks, old)
        new = ".".join(filter(None, (block, *_apply(layers, rest)))) if block else old
        if new in renamed:
            raise CheckpointError(
                f"The checkpoint holds {new} twice, as {renamed[new].name!r} and {tensor.name!r}. Remove one of them."
            )
        if architecture in _HAS_LINEAR_ATTENTION and _LINEAR.fullmatch(new) and set(tensor.shape[2:]) == {1}:
            tensor = dataclasses.replace(tensor, shape=tensor.shape[:2])
        renamed[new] = tensor
    return renamed


def _apply(rules: _Rules, name: str) -> tuple[str, str]:
    """Splits a name into its rewritten beginning, empty if no rule matches, and the rest."""
    for pattern, target in rules.items():
        if match := _compile(pattern).match(name):
            fields = {key: value if key == "half" else int(value) for key, value in match.groupdict().items()}
            return target.format(**fields) if isinstance(target, str) else target(**fields), name[match.end() :]
    return "", name


@functools.cache
def _compile(pattern: str) -> re.Pattern[str]:
    fields = {"half": "(?P<half>encoder|decoder)", "i": "(?P<i>[0-9]{1,4})", "j": "(?P<j>[0-9]{1,4})"}
    return re.compile(pattern.replace(".", r"\.").format(**fields) + r"(?:\.|$)")
