"""`start`, `frames`, `size` and `fps`, and the sound that goes with them."""

import functools
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from jaxvae.video import Clip, VideoReader, read_video, video_writer, write_video
from tests.video.clips import add_tones, make_video, moving_pattern, numbered, numbers, pitches


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.gif", "frames"])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"fps": 12.5}, range(0, 10, 2)),
        ({"fps": 50, "frames": 5}, [0, 0, 1, 1, 2]),
        ({"fps": 12.5, "start": 0.12}, [3, 5, 7, 9]),
        ({"fps": 1}, [0]),
        ({"rate": 10, "fps": 5, "start": 0.4}, [4, 6, 8]),
    ],
)
def test_frames_are_dropped_and_repeated_to_keep_the_speed(tmp_path, name, options, expected):
    write_video(tmp_path / name, numbered(10, 16, 16))
    reader = VideoReader(tmp_path / name, **options)
    assert (numbers(reader), reader.expected_frames) == (list(expected), len(expected))
    assert reader.clip.rate == options["fps"]


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_variable_rate_is_resampled_by_its_timestamps(tmp_path, suffix):
    path = make_video(tmp_path / f"a.{suffix}", numbered(6, 16, 16), times=[0, 100, 500, 600, 900, 1000])
    assert numbers(VideoReader(path, fps=10, frames=10)) == [0, 1, 1, 1, 1, 2, 3, 3, 3, 4]
    assert numbers(VideoReader(path, start=0.55)) == [3, 4, 5]


def test_a_still_picture_is_one_frame_at_any_rate(tmp_path):
    write_video(tmp_path / "a.png", numbered(1, 4, 4))
    assert [numbers(VideoReader(tmp_path / "a.png", fps=fps)) for fps in (1, 100)] == [[0], [0]]


@pytest.mark.parametrize("turns", [0, 1])
@pytest.mark.parametrize("size", [(12, 12), (15, 61), (50, 22)])
def test_the_picture_covers_the_size_and_its_middle_is_kept(tmp_path, size, turns):
    frames = moving_pattern(2, 24, 40)
    path = make_video(tmp_path / "a.mov", frames, prepare=lambda _, stream: stream.set_display_rotation(90 * turns))
    upright = Image.fromarray(np.rot90(frames[1], turns))
    scale = max(size[0] / upright.height, size[1] / upright.width)
    left, top = (upright.width - size[1] / scale) / 2, (upright.height - size[0] / scale) / 2
    expected = upright.resize(size[::-1], box=(left, top, upright.width - left, upright.height - top))
    result, _ = read_video(path, size=size)
    assert result.shape == (2, *size, 3)
    assert np.abs((result[1] + 1) * 127.5 - expected).mean() < 4


def test_pixels_become_square(tmp_path):
    frames = moving_pattern(1, 24, 40)
    with video_writer(tmp_path / "a.mp4", Clip(24, 20, pixel_aspect=Fraction(2))) as write:
        write(frames.reshape(1, 24, 20, 2, 3).mean(3) / 127.5 - 1)
    reader = VideoReader(tmp_path / "a.mp4", size=(24, 40))
    assert reader.clip == Clip(24, 40)
    assert np.abs(np.stack(list(reader)) - frames.astype(int)).mean() < 6


@pytest.mark.parametrize(
    "options", [{"start": -1}, {"frames": 0}, {"frames": 2.5}, {"size": 480}, {"size": "480x832"}, {"fps": 0}], ids=str
)
def test_bad_options_are_named(tmp_path, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))}="):
        VideoReader(tmp_path / "unread.mp4", **options)


def copy(reader, target):
    with video_writer(target, reader.clip, audio=reader) as write:
        write(np.stack(list(reader)))
    return target


@pytest.mark.parametrize(("source", "target"), [("mp4", "mp4"), ("ts", "mov"), ("mkv", "webm"), ("mp4", "mkv")])
def test_the_sound_is_cut_with_the_picture(tmp_path, source, target):
    path = make_video(tmp_path / f"a.{source}", numbered(20, 16, 16), rate=10, prepare=add_tones)
    assert pitches(copy(VideoReader(path), tmp_path / f"all.{target}"))[:19] == [440] * 10 + [1320] * 9
    part = copy(VideoReader(path, start=0.7, frames=10, fps=20), tmp_path / f"part.{target}")
    assert pitches(part) == [440] * 3 + [1320] * 2
    assert (VideoReader(part).clip.rate, numbers(VideoReader(part))[::2]) == (20, [7, 8, 9, 10, 11])


def test_sound_may_change_its_channels_and_rate_midway(tmp_path):
    pieces = []
    for rate, layout in [(48000, "stereo"), (32000, "mono")]:
        tones = functools.partial(add_tones, codec="ac3", rate=rate, layout=layout)
        pieces.append(make_video(tmp_path / "a.ts", numbered(20, 16, 16), rate=10, prepare=tones).read_bytes())
    (tmp_path / "a.ts").write_bytes(b"".join(pieces))
    assert pitches(copy(VideoReader(tmp_path / "a.ts"), tmp_path / "b.mp4"))[5::10] == [440, 1320, 440, 1320]


def test_sound_that_is_dropped_gets_a_warning(tmp_path):
    path = make_video(tmp_path / "a.mp4", numbered(4, 16, 16), prepare=add_tones)
    with pytest.warns(UserWarning, match=r"audio is dropped, because .*a\.gif cannot hold it"):
        copy(VideoReader(path), tmp_path / "a.gif")
    with pytest.warns(UserWarning, match="audio is dropped, because another rate"):
        assert not VideoReader(copy(VideoReader(path, rate=5), tmp_path / "slow.mp4")).has_audio
