import os
import struct
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from jaxvae.video import Clip, LatentHeader, LatentReader, check_output
from jaxvae.video._latents import latent_writer

# Written by release 0.1.0. Every later release must open it, so it is never regenerated.
VERSION_1 = Path(__file__).parents[1] / "data" / "latents-v1.safetensors"
CLIP = Clip(15, 21, Fraction(30000, 1001))
LATENTS = np.arange(3 * 2 * 3 * 16, dtype=np.float32).reshape(3, 2, 3, 16) / 64 - 2


def header(frames):
    return LatentHeader(CLIP, frames, "wan2.1", "demo", ())


def write(path, frame_axes=(1, -1)):
    with latent_writer(path, frame_axes, check_output) as append:
        append(header(1), LATENTS[:1], None)
        append(header(7), LATENTS[1:], None)
    return path


def test_a_version_1_file_opens():
    reader = LatentReader(VERSION_1)
    assert reader.header == LatentHeader(CLIP, 7, "wan2.1", "demo", (1, 3, 2, 3, 16))
    np.testing.assert_array_equal(list(reader), LATENTS)


@pytest.mark.parametrize("frame_axes", [(1, -1), (-1,), (-1, 1)])
def test_the_safetensors_library_reads_what_was_streamed(tmp_path, frame_axes):
    path = write(tmp_path / "é 50%:.safetensors", frame_axes)
    np.testing.assert_array_equal(load_file(path)["latents"], LATENTS.reshape(*frame_axes, 2, 3, 16), strict=True)
    np.testing.assert_array_equal(list(LatentReader(path)), LATENTS)
    assert (LatentReader(path).header.clip, LatentReader(path).header.frames) == (CLIP, 7)


def edited(path, tensors=None, **changes):
    with safe_open(VERSION_1, "numpy") as file:
        metadata = {key: value for key, value in (file.metadata() | changes).items() if value is not None}
    save_file(tensors or {"latents": LATENTS[None]}, path, metadata)
    return path


def test_a_file_saved_by_the_library_opens_and_unknown_keys_are_ignored(tmp_path):
    np.testing.assert_array_equal(list(LatentReader(edited(tmp_path / "z", caption="a cat"))), LATENTS)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"jaxvae_latents_version": "3"}, "version 3.*upgrade"),
        ({"jaxvae_latents_version": None}, "not a latent file"),
        ({"rate": None}, "lacks 'rate'"),
        ({"rate": "1/0"}, "not a ratio"),
        ({"rate": "-5"}, "positive ratio"),
        ({"rate": "1e999999999"}, "not a valid latent file"),
        ({"frames": "0"}, "claims 0 frames"),
        ({"height": "100000"}, "over the limit"),
        ({"tensors": {"latents": LATENTS.astype(np.int32)}}, "floating-point values"),
        ({"tensors": {"latents": LATENTS, "logvar": LATENTS[:1]}}, "of the same shape"),
        ({"tensors": {"latents": np.stack([LATENTS] * 2)}}, "one clip"),
        ({"tensors": {"latents": LATENTS * np.nan}}, "NaN or infinite values in latent frame 0"),
    ],
)
def test_bad_contents_are_named(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        list(LatentReader(edited(tmp_path / "z", **changes)))


def test_every_truncation_is_refused(tmp_path):
    path = write(tmp_path / "z")
    for size in range(path.stat().st_size - 1, -1, -7):
        os.truncate(path, size)
        with pytest.raises(ValueError, match=r"truncated|not a latent file|empty"):
            LatentReader(path)


def test_a_huge_header_is_refused_unread(tmp_path):
    (tmp_path / "z").write_bytes(struct.pack("<Q", 2**20 + 1) + b"{")
    with pytest.raises(ValueError, match="header of 1048577 bytes, over the limit of 1048576"):
        LatentReader(tmp_path / "z")


@pytest.mark.parametrize(
    ("latents", "message"),
    [(LATENTS * np.nan, "NaN"), (LATENTS[:, :1], "of one size"), (LATENTS.astype(int), "floating-point")],
)
def test_a_failed_write_keeps_the_old_file(tmp_path, latents, message):
    before = write(tmp_path / "z").read_bytes()
    with pytest.raises(ValueError, match=message), latent_writer(tmp_path / "z", (1, -1), check_output) as append:
        append(header(9), LATENTS, -LATENTS)
        append(header(21), latents, -LATENTS)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]
