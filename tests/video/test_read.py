import gc
import os
import struct
import subprocess
import sys
import zlib
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

from jaxvae.video import VideoReader, read_video, write_video
from tests.video.clips import (
    BARS,
    bar_colours,
    colour_bars,
    largest_difference,
    make_video,
    moving_pattern,
    numbered,
    numbers,
)

PATTERN = moving_pattern(6, 24, 40)


def read(path):
    return np.stack(list(VideoReader(path)))


def tagged_bars(path, matrix, full_range):
    """Colour bars converted by the standards' own formulas."""
    red_weight, blue_weight, tag = {"bt601": (0.299, 0.114, 6), "bt709": (0.2126, 0.0722, 1)}[matrix]
    r, g, b = np.moveaxis(colour_bars()[0] / 255, -1, 0)
    y = red_weight * r + (1 - red_weight - blue_weight) * g + blue_weight * b
    u, v = (b - y) / (2 - 2 * blue_weight), (r - y) / (2 - 2 * red_weight)
    planes = [255 * y, 128 + 255 * u, 128 + 255 * v] if full_range else [16 + 219 * y, 128 + 224 * u, 128 + 224 * v]
    frame = av.VideoFrame.from_ndarray(np.rint(planes).astype(np.uint8), "yuv444p")
    frame.colorspace, frame.color_range = tag, 2 if full_range else 1

    def add_tags(container, stream):
        stream.codec_context.colorspace, stream.codec_context.color_range = frame.colorspace, frame.color_range

    return make_video(path, [frame], prepare=add_tags)


@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize("matrix", ["bt601", "bt709"])
def test_colours_do_not_drift_over_eight_cycles(tmp_path, matrix, full_range):
    frames = read(tagged_bars(tmp_path / "bars.mp4", matrix, full_range))
    assert largest_difference(bar_colours(frames[0]), BARS) <= 1
    for _ in range(8):
        write_video(tmp_path / "again.mp4", frames)
        frames = read(tmp_path / "again.mp4")
    assert largest_difference(bar_colours(frames[0]), BARS) <= 3
    # Subsampling blurs the edge between the first two bars, where only blue changes, but must not move it.
    assert frames[0, 8, 28:36, 2].mean() == pytest.approx((191 + 16) / 2, abs=8)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_rotation_metadata_is_applied(tmp_path, turns, mirrored):
    path = make_video(tmp_path / "a.mov", PATTERN, prepare=lambda _, s: s.set_display_rotation(90 * turns, mirrored))
    expected = np.rot90(PATTERN, turns, axes=(1, 2))[:, :, :: -1 if mirrored else 1]
    clip = VideoReader(path).clip
    assert (clip.height, clip.width) == expected.shape[1:3]
    assert largest_difference(read(path), expected) <= 2


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_as_pillow_turns_it(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(PATTERN[0]).save(tmp_path / "a.jpg", exif=exif, quality=98, subsampling=0)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / "a.jpg")))
    assert largest_difference(read(tmp_path / "a.jpg")[0], expected) <= 3


@pytest.mark.parametrize(
    ("name", "codec", "pix_fmt", "tolerance"),
    [
        ("ten_bit.mp4", "libx264", "yuv444p10le", 2),
        ("alpha.mov", "png", "rgba", 0),
        ("alpha.mkv", "ffv1", "yuva444p", 2),
        ("deep.mov", "png", "rgb48be", 1),
        ("stream.ts", "libx264", "yuv444p", 2),
        ("raw.h264", "libx264", "yuv444p", 2),
        ("old.avi", "mjpeg", "yuvj444p", 24),
    ],
)
def test_pixel_formats_and_containers_give_rgb(tmp_path, name, codec, pix_fmt, tolerance):
    frames = read(make_video(tmp_path / name, PATTERN, codec=codec, pix_fmt=pix_fmt))
    assert frames.dtype == np.uint8
    assert largest_difference(frames, PATTERN) <= tolerance


def test_grey_fills_three_channels(tmp_path):
    grey = [av.VideoFrame.from_ndarray(frame[..., 0].copy(), "gray") for frame in PATTERN]
    path = make_video(tmp_path / "a.mov", grey, codec="png", pix_fmt="gray")
    np.testing.assert_array_equal(read(path), PATTERN[..., :1].repeat(3, axis=-1))


def test_pieces_of_a_transport_stream_may_be_joined(tmp_path):
    path = make_video(tmp_path / "a.ts", PATTERN)
    path.write_bytes(path.read_bytes() * 3)
    reader = VideoReader(path)
    assert (reader.clip.rate, reader.expected_frames) == (25, 18)
    assert largest_difference(list(reader), np.tile(PATTERN, (3, 1, 1, 1))) <= 2
    assert largest_difference(list(VideoReader(path, start=0.4, frames=4)), PATTERN[[4, 5, 0, 1]]) <= 2


def test_a_recording_may_start_between_key_frames(tmp_path):
    frames = moving_pattern(30, 24, 40)
    path = make_video(tmp_path / "a.ts", frames, prepare=lambda _, stream: setattr(stream, "gop_size", 10))
    with av.open(str(path)) as container:
        fourth = [packet.pos for packet in container.demux()][3]
    path.write_bytes(path.read_bytes()[fourth:])
    assert VideoReader(path).expected_frames == 20
    assert largest_difference(read(path), frames[10:]) <= 2


def test_frames_that_need_what_was_cut_off_are_not_counted(tmp_path):
    """In an open group of pictures, the frames just before a key frame are stored after it."""

    def prepare(_, stream):
        stream.codec_context.options = {"qp": "1", "x264-params": "keyint=10:b-adapt=0:scenecut=0:open-gop=1"}

    path = make_video(tmp_path / "a.ts", numbered(30, 16, 16), prepare=prepare)
    with av.open(str(path)) as container:
        second_key = [packet.pos for packet in container.demux() if packet.is_keyframe][1]
    path.write_bytes(path.read_bytes()[second_key:])
    assert (numbers(VideoReader(path)), VideoReader(path).expected_frames) == (list(range(10, 30)), 20)


def test_every_picture_of_scikit_image_that_pillow_opens():
    skimage = pytest.importorskip("skimage")
    folder = Path(skimage.data.__file__).parent
    for path in (path for suffix in ("png", "jpg", "gif", "tif") for path in folder.glob(f"*.{suffix}")):
        if path.name == "multipage_rgb.tif":  # It holds 64-bit floats.
            with pytest.raises(ValueError, match="not a video or a picture in a supported format"):
                VideoReader(path)
            continue
        with Image.open(path) as picture:
            assert read(path).shape == (getattr(picture, "n_frames", 1), picture.height, picture.width, 3)


def test_a_size_that_changes_is_scaled_to_the_first_as_ffmpeg_does(tmp_path):
    small, large = (make_video(tmp_path / "a.ts", PATTERN.repeat(n, 1).repeat(n, 2)).read_bytes() for n in (1, 2))
    (tmp_path / "a.ts").write_bytes(small + large)
    assert largest_difference(read(tmp_path / "a.ts"), np.tile(PATTERN, (2, 1, 1, 1))) <= 6


def test_a_colour_matrix_that_cannot_be_converted_is_named(tmp_path):
    frame = av.VideoFrame.from_ndarray(np.full((3, 24, 40), 128, np.uint8), "yuv444p")
    path = make_video(tmp_path / "a.mp4", [frame], prepare=lambda _, stream: setattr(stream, "colorspace", 8))
    with pytest.raises(ValueError, match="colour matrix YCgCo"):
        VideoReader(path)


def test_a_video_whose_frames_carry_a_colour_profile_is_read(tmp_path):
    """Asking PyAV for the side data of such a frame kills the process."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.fromarray(PATTERN[0]).save(tmp_path / "a.png", icc_profile=profile)
    with av.open(str(tmp_path / "a.png")) as picture, av.open(str(tmp_path / "a.mov"), "w") as video:
        stream = video.add_stream_from_template(picture.streams.video[0])
        packet = next(picture.demux())
        packet.stream = stream
        video.mux(packet)
    np.testing.assert_array_equal(read(tmp_path / "a.mov"), PATTERN[:1])
    gc.collect()


def add_sound(container, _=None):
    sound = container.add_stream("aac", rate=8000, layout="mono")
    silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.float32), "fltp", "mono")
    silence.sample_rate = 8000
    container.mux([*sound.encode(silence), *sound.encode()])


def test_a_longer_audio_track_changes_neither_length_nor_rate(tmp_path):
    path = make_video(tmp_path / "a.mp4", PATTERN, rate=30, prepare=add_sound)
    frames, rate = read_video(path)
    assert rate == 30
    assert frames.dtype == np.float32
    assert largest_difference((frames + 1) * 127.5, PATTERN) <= 2.01


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts", "avi"])
def test_the_rate_stays_a_fraction(tmp_path, suffix):
    reader = VideoReader(make_video(tmp_path / f"a.{suffix}", PATTERN, rate=Fraction(30000, 1001)))
    assert (reader.clip.rate, reader.expected_frames) == (Fraction(30000, 1001), 6)


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_variable_rate_keeps_every_frame_and_the_duration(tmp_path, suffix):
    reader = VideoReader(make_video(tmp_path / f"a.{suffix}", PATTERN, times=[0, 40, 80, 400, 920, 960]))
    assert largest_difference(np.stack(list(reader)), PATTERN) <= 8
    assert 6 / reader.clip.rate == pytest.approx(1, abs=0.05)


def test_a_header_that_overstates_the_count_is_ignored(tmp_path):
    path = make_video(tmp_path / "a.avi", PATTERN, codec="mjpeg", pix_fmt="yuvj444p")
    data = bytearray(path.read_bytes())
    struct.pack_into("<I", data, data.index(b"avih") + 24, 600)
    struct.pack_into("<I", data, data.index(b"strh") + 40, 600)
    path.write_bytes(data)
    with av.open(str(path)) as container:
        assert container.streams.video[0].frames == 600
    reader = VideoReader(path)
    assert (len(list(reader)), reader.expected_frames, reader.clip.rate) == (6, 6, 25)


def test_a_folder_is_read_in_natural_order(tmp_path):
    for number, frame in zip([1, 2, 9, 10, 11, 100], PATTERN, strict=True):
        write_video(tmp_path / f"shot{number}.png", frame[None])
    (tmp_path / "notes.txt").write_text("not a frame")
    write_video(tmp_path / "preview.gif", PATTERN)
    (tmp_path / "._shot1.png").write_text("a resource fork")
    reader = VideoReader(tmp_path, rate=12)
    assert (reader.clip.rate, reader.expected_frames) == (12, 6)
    np.testing.assert_array_equal(np.stack(list(reader)), PATTERN)


def test_a_folder_of_mixed_sizes_or_of_nothing_is_refused(tmp_path):
    with pytest.raises(ValueError, match="holds no images"):
        VideoReader(tmp_path)
    write_video(tmp_path / "1.png", PATTERN[:1])
    write_video(tmp_path / "2.png", PATTERN[:1, :20])
    with pytest.raises(ValueError, match=r"2\.png has a frame of height 20.*height 24"):
        read(tmp_path)


@pytest.mark.parametrize("kept", [0.6, 0.95])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("index_last.mp4", {}),
        ("index_first.mp4", {"container_options": {"movflags": "faststart"}}),
        ("a.mkv", {}),
        ("a.avi", {}),
        ("a.ts", {}),
        ("a.gif", {"codec": "gif", "pix_fmt": "rgb8"}),
        ("a.png", None),
        ("a.jpg", None),
    ],
)
def test_a_truncated_file_is_refused(tmp_path, name, options, kept):
    path = tmp_path / name
    write_video(path, PATTERN[:1]) if options is None else make_video(path, PATTERN, **options)
    assert len(read(path)) == (1 if options is None else 6)
    os.truncate(path, int(path.stat().st_size * kept))
    with pytest.raises(ValueError, match=f"{name} is .*truncated"):
        read(path)


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_is_refused_wherever_it_is_cut(tmp_path, progressive):
    """The decoder alone takes a progressive picture's first scans for all of it, and makes up any picture's end."""
    path, pixels = tmp_path / "a.jpg", np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)
    Image.fromarray(pixels).save(path, progressive=progressive, comment=b"\xff\xd8 a thumbnail \xff\xd9")
    assert len(read(path)) == 1
    for size in range(path.stat().st_size - 1, 2, -1):
        os.truncate(path, size)
        with pytest.raises(ValueError, match=r"a\.jpg is .*truncated"):
            read(path)


def test_data_after_the_end_is_not_truncation(tmp_path):
    for name, frames in [("a.mp4", PATTERN), ("a.jpg", PATTERN[:1]), ("a.png", PATTERN[:1])]:
        write_video(tmp_path / name, frames)
        with (tmp_path / name).open("ab") as file:
            file.write(b"a phone's own trailer" * 500)
        assert len(read(tmp_path / name)) == len(frames)


def test_a_recording_may_start_inside_a_packet(tmp_path):
    path = make_video(tmp_path / "a.ts", PATTERN)
    path.write_bytes(path.read_bytes()[-100:] + path.read_bytes())
    assert largest_difference(read(path), PATTERN) <= 2


@pytest.mark.parametrize("name", ["a.gif", "a.jpg", "a.webp", "a.mkv", "a.txt"])
def test_a_file_is_read_by_its_contents_whatever_its_suffix(tmp_path, name):
    for real, frames in [("b.mp4", PATTERN), ("b.webm", PATTERN), ("b.gif", PATTERN), ("b.png", PATTERN[:1])]:
        write_video(tmp_path / real, frames)
        (tmp_path / name).write_bytes((tmp_path / real).read_bytes())
        np.testing.assert_array_equal(read(tmp_path / name), read(tmp_path / real))


def test_a_second_picture_inside_a_photo_is_not_a_frame(tmp_path):
    write_video(tmp_path / "a.jpg", PATTERN[:1])
    write_video(tmp_path / "depth.jpg", PATTERN[:1, :8, :8])
    (tmp_path / "a.jpg").write_bytes((tmp_path / "a.jpg").read_bytes() + (tmp_path / "depth.jpg").read_bytes())
    assert read(tmp_path / "a.jpg").shape == (1, 24, 40, 3)


def test_a_title_that_is_not_utf8_does_no_harm(tmp_path):
    path = make_video(tmp_path / "a.avi", PATTERN, prepare=lambda container, _: container.metadata.update(title="cafe"))
    path.write_bytes(path.read_bytes().replace(b"cafe", "café".encode("latin-1")))
    assert len(read(path)) == 6


def test_files_that_are_not_videos_are_refused(tmp_path):
    make_video(tmp_path / "real.mp4", PATTERN)
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "notes.txt").write_text("Some words.\n" * 500)
    (tmp_path / "noise.mp4").write_bytes(np.random.default_rng(0).bytes(5000))
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile real.mp4\n")
    os.mkfifo(tmp_path / "pipe.mp4")
    with av.open(str(tmp_path / "sound.m4a"), "w") as container:
        add_sound(container)
    with av.open(str(tmp_path / "sound.aac"), "w") as container:
        add_sound(container)
    (tmp_path / "page.jpg").write_text("<html>Not found</html>")
    (tmp_path / "word.png").write_text("none")
    for name, reason in [
        ("empty.mp4", "is empty"),
        ("notes.txt", "is not a video"),
        ("noise.mp4", "is not a video"),
        ("list.mp4", "is not a video"),
        ("pipe.mp4", "is not a regular file"),
        ("sound.m4a", "has no video stream"),
        ("sound.aac", "is not a video"),
        ("page.jpg", "is not a video"),
        ("word.png", "is not a video"),
    ]:
        with pytest.raises(ValueError, match=f"{name} {reason}") as caught:
            VideoReader(tmp_path / name)
        assert "truncated" not in str(caught.value) and "damaged" not in str(caught.value)
    with pytest.raises(FileNotFoundError):
        VideoReader(tmp_path / "missing.mp4")


def black_png(path, height, width):
    """A valid one-bit PNG: a few kilobytes on disk, whatever it takes once decoded."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0))
    rows = chunk(b"IDAT", zlib.compress(bytes(height * (1 + (width + 7) // 8)), 1))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + rows + chunk(b"IEND", b""))
    return path


@pytest.mark.parametrize(("height", "width"), [(8, 16385), (8193, 8192), (16000, 16000)])
def test_a_picture_over_the_limit_is_refused(tmp_path, height, width):
    with pytest.raises(ValueError, match=r"over the limit of .*67108864"):
        VideoReader(black_png(tmp_path / "a.png", height, width))


def test_a_picture_at_the_limit_is_accepted(tmp_path):
    clip = VideoReader(black_png(tmp_path / "a.png", 4096, 16384)).clip
    assert (clip.height, clip.width) == (4096, 16384)


def test_importing_jaxvae_needs_neither_av_nor_typer():
    code = "import sys; from jaxvae import *; sys.exit(any(name in sys.modules for name in ('av', 'typer')))"
    assert subprocess.run([sys.executable, "-c", code], timeout=300).returncode == 0
