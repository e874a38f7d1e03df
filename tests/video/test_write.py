import errno
import os
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import av
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

from jaxvae.video import Clip, VideoReader, _sinks, check_not_an_input, video_writer, write_video
from tests.video.clips import largest_difference, make_video, moving_pattern

PATTERN = moving_pattern(6, 24, 40)
OUTPUTS = ["a.mp4", "a.mkv", "a.webm", "a.gif", "a.png", "frames"]


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("size", [(24, 40), (23, 37), (1, 1)])
@pytest.mark.parametrize(("name", "tolerance"), [("a.mp4", 4), ("a.MOV", 4), ("a.webm", 4), ("a.mkv", 0), ("a", 0)])
def test_size_length_and_rate_are_kept(tmp_path, name, tolerance, size):
    frames, rate = moving_pattern(6, *size), Fraction(30000, 1001)
    with video_writer(tmp_path / name, Clip(*size, rate)) as write:
        write(frames[:1])
        write(frames[1:])
    reader = VideoReader(tmp_path / name)
    assert reader.clip == Clip(*size, rate if "." in name else 25)
    assert np.abs(np.stack(list(reader)) - frames.astype(int)).mean() <= tolerance
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize(("name", "tolerance"), [("a.png", 0), ("a.jpg", 10)])
def test_an_image_holds_one_frame(tmp_path, name, tolerance):
    write_video(tmp_path / name, PATTERN[:1])
    with pytest.raises(ValueError, match="only one frame"):
        write_video(tmp_path / name, PATTERN[1:])
    assert largest_difference(list(VideoReader(tmp_path / name)), PATTERN[:1]) <= tolerance


@pytest.mark.parametrize("name", ["a.mp4", "a.webm"])
def test_the_matrix_and_range_are_tagged(tmp_path, name):
    write_video(tmp_path / name, PATTERN)
    with av.open(str(tmp_path / name)) as container:
        frame = next(container.decode(video=0))
    assert (frame.format.name, frame.colorspace, frame.color_range) == ("yuv420p", 1, 1)


def test_h264_gives_the_frames_of_x264s_plain_code(tmp_path, monkeypatch):
    frames, options = moving_pattern(12, 480, 832), _sinks._H264.options
    write_video(tmp_path / "a.mp4", frames)
    monkeypatch.setitem(options, "x264-params", "asm=0")
    write_video(tmp_path / "plain.mp4", frames)
    assert largest_difference(*(np.stack(list(VideoReader(tmp_path / name))) for name in ("a.mp4", "plain.mp4"))) == 0


def test_pixel_aspect_and_hdr_tags_are_kept(tmp_path):
    clip = Clip(24, 40, pixel_aspect=Fraction(4, 3), primaries=9, transfer=18)
    with video_writer(tmp_path / "a.mp4", clip) as write:
        write(PATTERN)
    assert VideoReader(tmp_path / "a.mp4").clip == clip


def test_floats_are_rounded_and_clamped(tmp_path):
    write_video(tmp_path / "a.png", np.array([[[[-1, 0.003, 1], [-7, -0.003, 7]]]]))
    assert next(iter(VideoReader(tmp_path / "a.png"))).tolist() == [[[0, 128, 255], [0, 127, 255]]]


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_non_finite_frames_are_an_error(tmp_path, value):
    frames = np.zeros((3, 8, 8, 3), np.float32)
    frames[2, 7, 7, 2] = value
    with pytest.raises(ValueError, match="frame 2 holds NaN or infinite"):
        write_video(tmp_path / "a.mp4", frames)
    assert not contents(tmp_path)


@pytest.mark.parametrize(
    ("name", "frames", "message"),
    [
        ("a.mp4", PATTERN[None], "no batch axis"),
        ("a.mp4", PATTERN[:0], "no frames"),
        ("a.mp4", PATTERN.astype(int), "uint8, or floats"),
        ("a.doc", PATTERN, r"one of \.mp4"),
    ],
)
def test_mistakes_are_named(tmp_path, name, frames, message):
    with pytest.raises(ValueError, match=message):
        write_video(tmp_path / name, frames)
    assert not contents(tmp_path)


@pytest.mark.parametrize(
    "name", ["my clip.mp4", "été 夏.mp4", "12:30.mp4", "concat:a|b.mp4", "100%.mp4", "%03d.png", "*.png", "-", "%d:x"]
)
def test_odd_paths_are_just_paths(tmp_path, monkeypatch, name):
    folder = tmp_path / "a%d:b"
    folder.mkdir()
    monkeypatch.chdir(folder)
    write_video(name, PATTERN[:1])
    assert os.listdir() == [name]
    assert np.abs(np.stack(list(VideoReader(name))) - PATTERN[:1].astype(int)).mean() <= 4


@pytest.mark.parametrize("name", OUTPUTS)
def test_ctrl_c_leaves_everything_as_it_was(tmp_path, name):
    if "." in name:
        (tmp_path / name).write_bytes(b"precious")
    before = contents(tmp_path)
    with pytest.raises(KeyboardInterrupt), video_writer(tmp_path / name, Clip(24, 40), overwrite=True) as write:
        write(PATTERN[:1])
        raise KeyboardInterrupt
    assert contents(tmp_path) == before


KILLED_WHILE_WRITING = """
import os, signal, numpy as np
from jaxvae.video import Clip, video_writer
with video_writer("old.mp4", Clip(64, 64), overwrite=True) as a, video_writer("new.mkv", Clip(64, 64)) as b:
    with video_writer("frames", Clip(64, 64)) as c:
        for write in (a, b, c):
            write(np.random.default_rng(0).uniform(-1, 1, (100, 64, 64, 3)))
        os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.slow
def test_sigkill_leaves_only_hidden_drafts(tmp_path):
    (tmp_path / "old.mp4").write_bytes(b"precious")
    process = subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING], cwd=tmp_path, timeout=300)
    visible = {name: data for name, data in contents(tmp_path).items() if not name.endswith(".partial")}
    assert (process.returncode, visible) == (-signal.SIGKILL, {"old.mp4": b"precious"})


@contextmanager
def room_for(size):
    """Makes writes past `size` bytes fail, as they do on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("share", [0.01, 0.5, 0.999])
@pytest.mark.parametrize("name", OUTPUTS)
def test_a_full_disk_leaves_everything_as_it_was(tmp_path, name, share):
    noise = np.random.default_rng(0).integers(0, 256, (1 if name == "a.png" else 3, 32, 32, 3), np.uint8)
    write_video(tmp_path / name, noise)
    size = max(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
    before, target = contents(tmp_path), tmp_path / (name if "." in name else "more")
    with pytest.raises(OSError) as caught, room_for(int(size * share)):
        write_video(target, noise)
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(target))
    assert contents(tmp_path) == before


def test_replacing_follows_a_link_and_keeps_the_mode(tmp_path):
    (tmp_path / "real.mkv").touch(mode=0o600)
    (tmp_path / "link.mkv").symlink_to("real.mkv")
    write_video(tmp_path / "link.mkv", PATTERN)
    assert (tmp_path / "link.mkv").is_symlink()
    assert (tmp_path / "real.mkv").stat().st_mode & 0o777 == 0o600
    assert VideoReader(tmp_path / "real.mkv").expected_frames == 6


@pytest.mark.parametrize("name", ["a.mp4", "a.mov", "a.mkv", "a.webm", "a.gif", "a.png", "a.jpg"])
def test_only_an_earlier_output_of_the_same_origin_is_replaced(tmp_path, name):
    def write(frames, **options):
        with video_writer(tmp_path / name, Clip(24, 40), **options) as append:
            append(frames)
        return contents(tmp_path)

    first = write(PATTERN[:1], origin="/secret/cat.mp4")
    assert b"secret" not in first[name] and VideoReader(tmp_path / name).expected_frames == 1
    second = write(PATTERN[1:2], origin="/secret/cat.mp4")
    assert second != first
    for origin in ("/secret/dog.mp4", ""):
        with pytest.raises(FileExistsError, match="overwrite=True"):
            write(PATTERN[:1], origin=origin)
    assert contents(tmp_path) == second != write(PATTERN[:1], overwrite=True)


def test_a_file_of_another_program_is_kept_even_if_it_appears_during_the_work(tmp_path):
    with pytest.raises(FileExistsError), video_writer(tmp_path / "a.mp4", Clip(24, 40)) as write:
        write(PATTERN)
        theirs = make_video(tmp_path / "a.mp4", PATTERN).read_bytes()
    with pytest.raises(FileExistsError):
        write_video(tmp_path / "a.mp4", PATTERN)
    assert contents(tmp_path) == {"a.mp4": theirs}
    write_video(tmp_path / "a.mp4", PATTERN[:2], overwrite=True)
    assert VideoReader(tmp_path / "a.mp4").expected_frames == 2


def test_a_folder_with_contents_is_never_replaced(tmp_path):
    (tmp_path / "keep.txt").touch()
    with pytest.raises(ValueError, match="not an empty folder"):
        write_video(tmp_path, PATTERN)
    with pytest.raises(FileNotFoundError, match="No such folder"):
        write_video(tmp_path / "missing" / "a.mp4", PATTERN)
    assert os.listdir(tmp_path) == ["keep.txt"]


def test_the_input_is_recognised_under_any_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.png").touch()
    Path("other.png").touch()
    os.symlink("a.png", "soft.png")
    os.link("a.png", "hard.png")
    for source, target in [("a.png", tmp_path / "a.png"), ("a.png", "soft.png"), ("a.png", "hard.png")]:
        with pytest.raises(ValueError, match="would overwrite the input"):
            check_not_an_input(Path(target), [Path(source)])
    check_not_an_input(Path("other.png"), [Path("a.png")])


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.webm", "a.gif", "frames"])
def test_a_buffer_may_be_refilled_as_soon_as_it_is_written(tmp_path, name):
    buffer = np.empty_like(PATTERN[:1])
    with video_writer(tmp_path / name, Clip(24, 40)) as write:
        for frame in PATTERN:
            buffer[0] = frame
            write(buffer)
        buffer[...] = 0
    write_video(tmp_path / f"whole {name}", PATTERN)
    np.testing.assert_array_equal(list(VideoReader(tmp_path / name)), list(VideoReader(tmp_path / f"whole {name}")))


@pytest.mark.parametrize("dtype", [">f4", ">f8", ">f2", jnp.bfloat16])
def test_floats_of_any_width_and_byte_order_are_converted(tmp_path, dtype):
    write_video(tmp_path / "a.mkv", (PATTERN / 127.5 - 1).astype(dtype))
    assert largest_difference(list(VideoReader(tmp_path / "a.mkv")), PATTERN) == 0


@pytest.mark.parametrize("dtype", [bool, np.int8, ">u2", np.complex64, object])
def test_other_dtypes_are_refused(tmp_path, dtype):
    with pytest.raises(ValueError, match="uint8, or floats"):
        write_video(tmp_path / "a.mkv", PATTERN.astype(dtype))


def test_floats_up_to_255_are_refused_and_an_overshoot_is_not(tmp_path):
    write_video(tmp_path / "a.mkv", PATTERN / 100)
    with pytest.raises(ValueError, match=r"floats up to 227 .* x / 127\.5 - 1"):
        write_video(tmp_path / "a.mkv", PATTERN.astype(np.float32))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("aspect", "shown"), [(Fraction(3, 2), (24, 60)), (Fraction(2, 3), (36, 40))])
@pytest.mark.parametrize("name", [*OUTPUTS, "a.mov", "a.jpg"])
def test_pixels_that_are_not_square_keep_their_shape(tmp_path, name, aspect, shown):
    with video_writer(tmp_path / name, Clip(24, 40, pixel_aspect=aspect)) as write:
        write(PATTERN[:1])
    clip = VideoReader(tmp_path / name).clip
    assert clip.width * clip.pixel_aspect / clip.height == Fraction(shown[1], shown[0])
    (frame,) = VideoReader(tmp_path / name, size=shown)
    assert np.abs(frame - np.asarray(Image.fromarray(PATTERN[0]).resize(shown[::-1]), int)).mean() <= 6


def test_hdr_is_converted_for_a_format_that_cannot_tag_it(tmp_path):
    """Level 128 of PQ is 94 cd/m2, of the 203 that are white: level 185 at BT.1886's exponent of 2.4."""
    for name, level in [("a.png", 185), ("a.gif", 185), ("a.mkv", 128)]:
        with video_writer(tmp_path / name, Clip(8, 8, primaries=9, transfer=16)) as write:
            write(np.full((1, 8, 8, 3), 128, np.uint8))
        assert largest_difference(list(VideoReader(tmp_path / name)), np.full((1, 8, 8, 3), level)) <= 1


def test_a_gif_keeps_repeated_frames_and_its_rate(tmp_path):
    frames = PATTERN.repeat(2, axis=0)
    write_video(tmp_path / "a.gif", frames, rate=12)
    reader = VideoReader(tmp_path / "a.gif")
    assert reader.clip.rate == pytest.approx(12, abs=0.15)
    assert np.abs(np.stack(list(reader)) - frames.astype(int)).mean() <= 6  # With only 256 colours.
    with pytest.raises(ValueError, match="at most 50 frames a second"):
        write_video(tmp_path / "a.gif", frames, rate=60)


@pytest.mark.parametrize("size", [(24, 40), (23, 37)])
@pytest.mark.parametrize(("name", "tolerance"), [("a.mkv", 0), ("a.png", 0), ("a", 0), ("a.mov", 3), ("a.webm", 5)])
def test_alpha_is_kept_where_the_format_has_it(tmp_path, name, tolerance, size):
    colours = moving_pattern(1 if name == "a.png" else 3, *size)
    frames = np.concatenate([colours, colours[:, ::-1, :, :1]], axis=-1)
    write_video(tmp_path / name, frames)
    errors = np.abs(np.stack(list(VideoReader(tmp_path / name, alpha=True))) - frames.astype(int))
    assert errors.mean((0, 1, 2)).max() <= tolerance


def test_a_gif_keeps_what_is_clear_in_each_frame(tmp_path):
    frames = np.concatenate([PATTERN, np.where(PATTERN[..., :1] > 128, 255, 0).astype(np.uint8)], axis=-1)
    write_video(tmp_path / "a.gif", frames)
    np.testing.assert_array_equal(np.stack(list(VideoReader(tmp_path / "a.gif", alpha=True)))[..., 3], frames[..., 3])


@pytest.mark.parametrize("name", ["a.mp4", "a.jpg"])
def test_alpha_that_a_format_cannot_hold_is_put_on_white(tmp_path, name):
    alpha = PATTERN[:1, ..., :1]
    with pytest.warns(UserWarning, match="alpha is put on white"):
        write_video(tmp_path / name, np.concatenate([PATTERN[:1], alpha], axis=-1))
    frames = np.stack(list(VideoReader(tmp_path / name, alpha=True)))
    assert np.abs(frames[..., :3] - (PATTERN[:1] * (alpha / 255) + (255 - alpha))).mean() <= 4
    assert frames[..., 3].min() == 255
