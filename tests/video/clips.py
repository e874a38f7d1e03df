"""Small media files made without jaxvae's writer, so that its reader is checked against something else."""

from fractions import Fraction

import av
import numpy as np

BARS = np.array([[r, g, b] for g in (191, 16) for r in (191, 16) for b in (191, 16)], np.uint8)


def colour_bars(frames=2):
    """`(frames, 16, 256, 3)`: eight upright bars, 32 pixels wide."""
    return np.broadcast_to(np.repeat(BARS, 32, axis=0), (frames, 16, 256, 3))


def bar_colours(frame):
    return frame[8, 16::32].astype(int)


def moving_pattern(frames, height, width):
    """Smooth uint8 frames that differ from each other, and from their turns and mirror images."""
    t, y, x = np.meshgrid(np.arange(frames), np.arange(height), np.arange(width), indexing="ij")
    waves = [np.sin(x / 7 + t / 2), np.cos(y / 5 + t / 3), np.sin((x + 2 * y) / 11 - t / 4)]
    return (127.5 + 100 * np.stack(waves, axis=-1)).astype(np.uint8)


def make_video(path, frames, *, codec="libx264", pix_fmt="yuv444p", rate=25, times=None, prepare=None, **open_options):
    """Encodes RGB arrays or `av.VideoFrame`s. `times` are in milliseconds; `prepare(container, stream)` runs first."""
    frames = [f if isinstance(f, av.VideoFrame) else av.VideoFrame.from_ndarray(f.copy(), "rgb24") for f in frames]
    with av.open(f"file:{path}", "w", **open_options) as container:
        quality = {"qp": "0" if times is None else "1"}  # Lossless coding would leave the frames in order.
        stream = container.add_stream(codec, rate=rate, options=quality if codec == "libx264" else {})
        encoder = stream.codec_context
        encoder.height, encoder.width, encoder.pix_fmt = frames[0].height, frames[0].width, pix_fmt
        if times is not None:
            encoder.time_base = Fraction(1, 1000)
        if prepare is not None:
            prepare(container, stream)
        for index, frame in enumerate(frames):
            if times is not None:
                frame.pts, frame.time_base = times[index], Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def largest_difference(a, b):
    assert np.shape(a) == np.shape(b)
    return np.abs(np.asarray(a, float) - np.asarray(b, float)).max()


def numbered(count, height, width):
    """Flat frames, each of which shows its index."""
    return np.broadcast_to((10 + 5 * np.arange(count, dtype=np.uint8))[:, None, None, None], (count, height, width, 3))


def numbers(reader):
    return [round((frame.mean() - 10) / 5) for frame in reader]


def add_tones(container, _=None, codec="aac", rate=44100, layout="mono"):
    """Two seconds of sound: 440 Hz in the first and 1320 Hz in the second."""
    sound, time = container.add_stream(codec, rate=rate, layout=layout), np.arange(2 * rate) / rate
    wave = 0.5 * np.sin(2 * np.pi * np.where(time < 1, 440, 1320) * time)
    frame = av.AudioFrame.from_ndarray(
        np.tile(wave, (sound.codec_context.layout.nb_channels, 1)).astype(np.float32), "fltp", layout
    )
    frame.sample_rate, frame.pts, frame.time_base = rate, 0, Fraction(1, rate)
    container.mux([*sound.encode(frame), *sound.encode()])


def pitches(path):
    """The loudest frequency in each whole tenth of a second."""
    with av.open(str(path)) as container:
        sound = np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
        tenth = container.streams.audio[0].rate // 10
    return [10 * np.abs(np.fft.rfft(sound[at - tenth : at])).argmax() for at in range(tenth, len(sound) + 1, tenth)]
