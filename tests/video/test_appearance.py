"""A picture reads as a viewer shows it, whatever its depth, transparency or metadata."""

import struct
import zlib

import av
import numpy as np
import pytest
from PIL import Image, ImageCms

from jaxvae.video import VideoReader, write_video
from tests.video.clips import largest_difference, make_video, moving_pattern

WHITE = [255] * 3


def first_frame(path, **options):
    return next(iter(VideoReader(path, **options)))


def drawing():
    """A black square on a clear background, whose hidden colour is green."""
    pixels = np.full((32, 32, 4), (0, 255, 0, 0), np.uint8)
    pixels[8:24, 8:24] = 0, 0, 0, 255
    return pixels


@pytest.mark.parametrize("name", ["a.png", "a.webp", "a.tiff", "a.gif", "a.mkv", "a.mov", "frames"])
def test_transparency_goes_on_white_and_hidden_colours_never_show(tmp_path, name):
    path = tmp_path / name
    if path.suffix in (".mkv", ".mov", ""):
        write_video(path, drawing()[None])
    else:
        Image.fromarray(drawing()).save(path, lossless=True, exact=True)
    assert largest_difference(first_frame(path), 255 - drawing()[..., 3:].repeat(3, -1)) <= 2
    for size in [(12, 12), (50, 50)]:
        frame, clear = first_frame(path, size=size), first_frame(path, size=size, alpha=True)
        assert frame[0, 0].min() >= 254 and frame[size[0] // 2, size[0] // 2].max() <= 2
        assert np.ptp(frame, axis=-1).max() <= 3  # Only greys.
        assert (clear[..., :3] * (clear[..., 3:] / 255)).max() <= 3 and clear[0, 0, 3] == 0


def test_the_alpha_that_webm_keeps_beside_the_picture_goes_on_white(tmp_path):
    write_video(tmp_path / "a.webm", drawing()[None])
    assert largest_difference(first_frame(tmp_path / "a.webm")[(2, 16), 16], [WHITE, [0] * 3]) <= 4


def test_partial_transparency_is_blended(tmp_path):
    Image.new("RGBA", (2, 2), (200, 100, 0, 51)).save(tmp_path / "a.png")
    assert first_frame(tmp_path / "a.png")[0, 0].tolist() == [244, 224, 204]


def test_the_padding_byte_of_an_uncompressed_avi_is_not_alpha(tmp_path):
    frame = av.VideoFrame.from_ndarray(np.full((4, 4, 4), (10, 20, 30, 0), np.uint8), "bgra")
    path = make_video(tmp_path / "a.avi", [frame], codec="rawvideo", pix_fmt="bgra")
    assert first_frame(path)[0, 0].tolist() == [30, 20, 10]


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png(path, depth, colour_type, row, extra):
    """A picture of two pixels."""
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 2, 1, depth, colour_type, 0, 0, 0))
    rows = chunk(b"IDAT", zlib.compress(b"\0" + row))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + extra + rows + chunk(b"IEND", b""))
    return path


def words(*values):
    return struct.pack(f">{len(values)}H", *values)


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "key"),
    [
        (2, 0, b"\x60", words(1)),
        (4, 0, b"\x5a", words(5)),
        (16, 0, words(30000, 170 * 257), words(30000)),
        (16, 2, words(30000, 300, 20000, *[170 * 257] * 3), words(30000, 300, 20000)),
    ],
)
def test_a_transparent_colour_at_any_depth(tmp_path, depth, colour_type, row, key):
    path = png(tmp_path / "a.png", depth, colour_type, row, chunk(b"tRNS", key))
    assert first_frame(path)[0].tolist() == [WHITE, [170] * 3]


UNTIDY = {
    "long text": chunk(b"zTXt", b"key\0\0" + zlib.compress(bytes(3 << 20))),
    "wrong checksum": chunk(b"tEXt", b"key\0value")[:-4] + bytes(4),
    "short resolution": chunk(b"pHYs", b"\0"),
    "no EXIF in the EXIF": chunk(b"eXIf", b"some other data"),
    "no profile in the profile": chunk(b"iCCP", b"name\0\0" + zlib.compress(b"some other data")),
}


@pytest.mark.parametrize("fault", UNTIDY)
def test_a_png_with_untidy_metadata(tmp_path, fault):
    assert first_frame(png(tmp_path / "a.png", 8, 0, b"\x0a\xc8", UNTIDY[fault]))[0, :, 0].tolist() == [10, 200]


def test_a_picture_that_pillow_declines_is_not_called_damaged(tmp_path):
    path = png(tmp_path / "a.png", 8, 0, b"ab", b"")
    path.write_bytes(path.read_bytes()[:-12] + UNTIDY["long text"] + chunk(b"IEND", b""))
    with pytest.raises(ValueError, match=r"a\.png cannot be decoded: Pillow says .*MAX_TEXT_CHUNK"):
        VideoReader(path)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_a_photo_is_turned_although_another_exif_field_has_the_wrong_type(tmp_path, suffix):
    turn, resolution_as_text = struct.pack("<HHII", 274, 3, 1, 6), struct.pack("<HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + turn + resolution_as_text + bytes(4)
    pixels, path = moving_pattern(1, 16, 32)[0], tmp_path / f"a.{suffix}"
    Image.fromarray(pixels).save(path, exif=exif, dpi=(72, 72), quality=98, subsampling=0, lossless=True)
    assert largest_difference(first_frame(path), np.rot90(pixels, -1)) <= 4


@pytest.mark.parametrize(
    ("bits", "sample_format", "black_is_zero", "data"),
    [
        (12, 1, 1, b"\x33\x3f\xff\0"),
        (16, 1, 0, struct.pack("<2H", 204 * 257, 0)),
        (16, 2, 1, struct.pack("<2h", 6553, 32767)),
        (32, 1, 1, struct.pack("<2I", 0x33333333, 0xFFFFFFFF)),
    ],
)
def test_a_grey_tiff_of_any_depth(tmp_path, bits, sample_format, black_is_zero, data):
    tags = {256: 2, 257: 1, 258: bits, 259: 1, 262: black_is_zero, 273: 8, 278: 1, 279: len(data), 339: sample_format}
    fields = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    start = b"II*\0" + struct.pack("<I", 8 + len(data))
    (tmp_path / "a.tif").write_bytes(start + data + struct.pack("<H", len(tags)) + fields + bytes(4))
    assert first_frame(tmp_path / "a.tif")[0, :, 0].tolist() == [51, 255]


@pytest.mark.parametrize(("mode", "suffix"), [("RGB", "jpg"), ("RGBA", "png"), ("P", "png"), ("RGB", "tiff")])
def test_a_colour_profile_is_applied(tmp_path, mode, suffix):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"####").replace(b"bXYZ", b"rXYZ").replace(b"####", b"bXYZ")
    picture = Image.new("RGB", (8, 8), (204, 102, 51)).convert(mode)
    picture.save(tmp_path / f"a.{suffix}", icc_profile=swapped)
    assert largest_difference(first_frame(tmp_path / f"a.{suffix}")[0, 0], [51, 102, 204]) <= 2
