"""Random pictures and clips, as other programs write them, come back with the right size, count and rate."""

import os
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

from jaxvae.video import VideoReader, write_video
from tests.video.clips import largest_difference, make_video, moving_pattern, numbered, numbers

PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
MODES = {
    "png": ["RGB", "RGBA", "L", "LA", "P", "1"],
    "jpg": ["RGB", "L", "CMYK"],
    "webp": ["RGB", "RGBA"],
    "avif": ["RGB", "RGBA"],
    "tiff": ["RGB", "RGBA", "L", "P", "CMYK"],
    "gif": ["P", "L"],
    "bmp": ["RGB", "L", "P"],
    "ppm": ["RGB", "L"],
}
RATES = [Fraction(24), Fraction(25), Fraction(30), Fraction(50), Fraction(30000, 1001)]
CODECS = {
    "mp4": "libx264",
    "mov": "libx264",
    "mkv": "libx264",
    "webm": "libvpx-vp9",
    "avi": "mpeg4",
    "ts": "libx264",
    "m2ts": "libx264",
    "mpg": "mpeg2video",
    "flv": "libx264",
    "wmv": "wmv2",
    "ogv": "libvpx",
    "mxf": "mpeg2video",
    "nut": "ffv1",
    "ivf": "libvpx",
    "y4m": "rawvideo",
    "h264": "libx264",
}


def pick(random, choices):
    return choices[random.integers(len(choices))]


@pytest.mark.parametrize("suffix", MODES)
def test_a_still_picture_with_any_tags(tmp_path, suffix):
    random = np.random.default_rng(0)
    for _ in range(12):
        picture = Image.fromarray(moving_pattern(1, *random.integers(1, 40, 2))[0]).convert(pick(random, MODES[suffix]))
        exif = Image.Exif()
        exif[0x0112] = int(random.integers(1, 9))
        tags = {"icc_profile": PROFILE, "dpi": (72, 300), "exif": exif.tobytes(), "comment": b"caf\xe9"}
        tags = {name: value for name, value in tags.items() if random.random() < 0.6}
        path = tmp_path / f"a.{pick(random, [suffix, suffix.upper()])}"
        picture.save(path, **tags, **({"quality": 98, "subsampling": "4:4:4"} if suffix in ("jpg", "avif") else {}))
        if "exif" in tags and suffix not in ("gif", "bmp", "ppm"):
            picture.info["exif"] = tags["exif"]
            picture = ImageOps.exif_transpose(picture)
        reader = VideoReader(path)
        assert (reader.clip.width, reader.clip.height, reader.expected_frames) == (*picture.size, 1)
        (frame,) = reader
        assert np.abs(frame - np.asarray(picture.convert("RGB"), int)).mean() <= (
            6 if suffix in ("jpg", "webp", "avif") else 0
        )


@pytest.mark.parametrize("suffix", ["png", "webp", "avif", "gif", "tiff"])
def test_an_animation(tmp_path, suffix):
    random, path = np.random.default_rng(1), tmp_path / f"a.{suffix}"
    for _ in range(3):
        frames, delay = moving_pattern(random.integers(2, 9), *random.integers(16, 40, 2)), pick(random, [20, 40, 70])
        first, *rest = map(Image.fromarray, frames)
        first.save(path, save_all=True, append_images=rest, duration=delay, icc_profile=PROFILE)
        reader = VideoReader(path)
        assert (reader.expected_frames, reader.clip.rate) == (
            len(frames),
            25 if suffix == "tiff" else Fraction(1000, delay),
        )
        assert np.abs(np.stack(list(reader)) - frames.astype(int)).mean() <= 7


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize("suffix", ["png", "webp", "avif", "gif", "tiff"])
def test_a_cut_animation_is_refused_or_has_every_pixel(tmp_path, suffix):
    path, (first, *rest) = tmp_path / f"a.{suffix}", map(Image.fromarray, moving_pattern(3, 6, 8))
    first.save(path, save_all=True, append_images=rest)
    whole = list(VideoReader(path))
    reasons = []
    for size in range(path.stat().st_size - 1, 16, -3):
        os.truncate(path, size)
        try:
            frames = list(VideoReader(path))
        except ValueError as error:
            reasons.append(str(error))
        else:
            np.testing.assert_array_equal(frames, whole)
    # Where the cut falls in the 8 bytes that open one of an AVIF's three boxes, nothing says what should follow.
    assert len([reason for reason in reasons if "truncated" not in reason]) <= (9 if suffix == "avif" else 0)


@pytest.mark.parametrize(
    ("name", "dtype", "white"),
    [("a.png", "<u2", 65535), ("a.tiff", ">u2", 65535), ("a.pgm", "<u2", 65535), ("a.tiff", "f4", 1)],
)
def test_deep_grey_is_scaled_and_not_clipped(tmp_path, name, dtype, white):
    grey = moving_pattern(1, 8, 12)[0, ..., 0]
    Image.fromarray((grey * (white / 255)).astype(dtype)).save(tmp_path / name)
    assert largest_difference(list(VideoReader(tmp_path / name)), grey[None, ..., None].repeat(3, -1)) == 0


def test_a_picture_is_known_by_its_contents_and_previews_are_not_frames(tmp_path):
    first, second = map(Image.fromarray, moving_pattern(2, 8, 12))
    first.save(tmp_path / "no suffix", "PNG")
    first.save(tmp_path / "webp.jpg", "WEBP")
    first.save(tmp_path / "stereo.jpg", "MPO", save_all=True, append_images=[second])
    second.save(tmp_path / "poster.png", save_all=True, append_images=[first], default_image=True)
    for path in tmp_path.iterdir():
        assert np.abs(np.stack(list(VideoReader(path))) - np.asarray(first, int)[None]).mean() < 6, path


@pytest.mark.parametrize("suffix", CODECS)
def test_a_clip_in_each_container_and_any_part_of_it(tmp_path, suffix):
    random = np.random.default_rng(2)

    def prepare(_, stream):
        if CODECS[suffix] == "libx264":
            stream.codec_context.options = {"qp": "1", "x264-params": "keyint=7:b-adapt=0:scenecut=0:open-gop=1"}
        else:
            stream.codec_context.options = {"qmin": "1", "qmax": "1"} if CODECS[suffix].startswith("mpeg") else {}
            stream.gop_size, stream.max_b_frames = 7, 2 if CODECS[suffix].startswith("mpeg") else 0

    for _ in range(2):
        count, (height, width) = int(random.integers(20, 45)), 2 * random.integers(8, 24, 2)
        rate = pick(random, RATES[:4] if suffix in ("flv", "wmv") else RATES)  # Their clocks count milliseconds.
        path = tmp_path / f"a.{suffix}"
        make_video(
            path, numbered(count, height, width), codec=CODECS[suffix], pix_fmt="yuv420p", rate=rate, prepare=prepare
        )
        reader = VideoReader(path)
        assert (reader.clip.height, reader.clip.width, reader.clip.rate) == (height, width, rate)
        assert (reader.expected_frames, numbers(reader)) == (count, list(range(count)))
        for first in random.integers(1, count, 4).tolist():
            part = VideoReader(path, start=first / rate, frames=9)
            assert numbers(part) == list(range(first, count))[:9]
            assert part.expected_frames == min(9, count - first)


@pytest.mark.parametrize("suffix", ["mp4", "mov", "mkv", "webm", "gif"])
def test_a_clip_in_each_container_that_jaxvae_writes(tmp_path, suffix):
    random = np.random.default_rng(3)
    for _ in range(4):
        count, (height, width) = int(random.integers(1, 12)), random.integers(1, 40, 2).tolist()
        rate = pick(random, [10, 25, 50] if suffix == "gif" else RATES)
        write_video(tmp_path / f"a.{suffix}", numbered(count, height, width), rate)
        reader = VideoReader(tmp_path / f"a.{suffix}")
        assert (reader.clip.height, reader.clip.width, numbers(reader)) == (height, width, list(range(count)))
        assert reader.clip.rate == rate or count == 1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", [*MODES, "mp4", "mkv", "avi", "ts"])
def test_a_file_with_random_bytes_changed_is_read_or_refused_by_name(tmp_path, suffix):
    random, path = np.random.default_rng(4), tmp_path / f"a.{suffix}"
    if suffix in MODES:
        exif = Image.Exif()
        exif[0x0112] = 6
        Image.fromarray(moving_pattern(1, 8, 12)[0]).save(path, exif=exif.tobytes(), icc_profile=PROFILE)
    else:
        make_video(path, numbered(3, 16, 16), codec=CODECS[suffix], pix_fmt="yuv420p")
    whole, refused = np.frombuffer(path.read_bytes(), np.uint8), 0
    for _ in range(40):
        data = whole.copy()
        data[random.integers(len(data), size=1 + len(data) // 100)] = random.integers(256)
        data[random.integers(min(len(data), 64))] ^= 1
        path.write_bytes(data)
        try:
            assert len(list(VideoReader(path, size=(8, 8), frames=4))) > 0
        except ValueError as error:
            assert str(path) in str(error)
            refused += 1
    assert refused
