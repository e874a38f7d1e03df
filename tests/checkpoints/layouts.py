"""The published configs and key tables, and narrow models with the same tensor names, in every layout."""

import csv
import functools
import json
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save_file

from jaxvae.checkpoints import Contents, LazyTensor
from jaxvae.checkpoints._read import interpret
from jaxvae.checkpoints._sources import OpenedCheckpoint

DATA = Path(__file__).parent.parent / "data"

# Widths that keep each published model's depth and shortcuts, so that its key table still applies.
_WAN = {"base_dim": 2}
_KL = {"block_out_channels": [32, 64, 96, 96]}
_LTX = {"latent_channels": 4, "decoder_block_out_channels": [8, 16, 32]}
NARROW = {
    "wan2.1": _WAN,
    "wan2.2": {"base_dim": 4, "decoder_base_dim": 8},
    "qwen-image": _WAN,
    "hunyuan-video": _KL,
    "hunyuan-video-1.5": {"block_out_channels": [8, 16, 16, 32, 32], "latent_channels": 4},
    "ltx-video": {**_LTX, "block_out_channels": [4, 8, 16, 32, 64]},
    "ltx-2": {**_LTX, "block_out_channels": [8, 16, 32, 64]},
    "cogvideox": {"block_out_channels": [32, 64, 64, 96]},
    "flux.1": _KL,
    "sdxl": _KL,
}
MODELS = tuple(NARROW)
TABLES = (*MODELS, "variants/hunyuan-video.comfy")


class Row(NamedTuple):
    name: str
    shape: tuple[int, ...]
    original_name: str
    original_shape: tuple[int, ...]


def model_of(table):
    return table.removeprefix("variants/").removesuffix(".comfy")


@functools.cache
def rows(table):
    with (DATA / "keys" / f"{table}.tsv").open() as file:
        _, *lines = csv.reader(file, delimiter="\t")
    return tuple(Row(a, tuple(json.loads(b)), c, tuple(json.loads(d))) for a, b, c, d in lines)


def published_config(model):
    return json.loads((DATA / "configs" / f"{model}.json").read_text())


def narrow_config(model):
    return published_config(model) | NARROW[model]


def diffusers_skeleton(config):
    """The diffusers model of a config, with no memory behind its tensors."""
    import diffusers
    import torch

    with torch.device("meta"):
        return getattr(diffusers, config["_class_name"]).from_config(config)


@functools.cache
def narrow_weights(model):
    """Random weights for `narrow_config`, by diffusers' names. Shared between tests: do not change them."""
    weights = {}
    for name, tensor in diffusers_skeleton(narrow_config(model)).state_dict().items():
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        weights[name] = np.asarray(rng.random(tuple(tensor.shape), np.float32) + np.float32(0.5))
    return weights


def in_original_layout(table, weights):
    return {
        row.original_name: weights[row.name].reshape(weights[row.name].shape + row.original_shape[len(row.shape) :])
        for row in rows(table)
    }


def published_shapes(table, layout):
    return {row.name: row.shape for row in rows(table)} if layout == "diffusers" else dict(r[2:] for r in rows(table))


def unreadable(shapes):
    """Tensors of these shapes that fail the test if anything reads them."""

    def read():
        raise AssertionError("a tensor was read")

    return {name: LazyTensor(tuple(shape), "float32", read, name) for name, shape in shapes.items()}


def interpret_shapes(shapes, *, stated=None, metadata=None, **options):
    return interpret(
        OpenedCheckpoint(Contents(unreadable(shapes), metadata or {}), stated or {}, "model.file"), **options
    )


def write_folder(folder, model="wan2.1", name="diffusion_pytorch_model.safetensors"):
    """A diffusers folder that holds the narrow model."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(narrow_config(model)))
    if name:
        save_file(narrow_weights(model), folder / name)
    return folder


def write_shards(folder, weights, index="diffusion_pytorch_model.safetensors.index.json", tag=""):
    files = [f"diffusion_pytorch_model{tag}-0000{i}-of-00002.safetensors" for i in (1, 2)]
    shard_of = {name: files[i % 2] for i, name in enumerate(weights)}
    for file in files:
        save_file({name: weights[name] for name in weights if shard_of[name] == file}, folder / file)
    (folder / index).write_text(json.dumps({"weight_map": shard_of}))
    return files


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    different = [name for name in expected if not np.array_equal(np.asarray(actual[name]), expected[name])]
    assert not different
