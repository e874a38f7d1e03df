"""Turns a decoded picture into what a viewer shows: upright, in 8-bit sRGB, and on a white background."""

import functools
import io
from pathlib import Path

import numpy as np
from jaxtyping import UInt8
from PIL import ExifTags, Image, ImageCms, ImageFile

_ORIENTATIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# The white level of a grey TIFF, by its bits per sample and its sample format (1 is unsigned, 2 is signed).
_TIFF_WHITES = {(12, 1): 2**12 - 1, (16, 2): 2**15 - 1, (32, 1): 2**32 - 1}
_WHITE_IS_ZERO = 0


def upright(page: Image.Image) -> Image.Image:
    """Returns a copy of a page that is turned as its EXIF orientation says.

    `ImageOps.exif_transpose` also writes the EXIF data again, which fails if any unrelated field has the wrong type.
    """
    try:
        turn = _ORIENTATIONS.get(page.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers ignore EXIF data that they cannot parse. Pillow raises errors of many classes for it.
        turn = None
    return page.copy() if turn is None else page.transpose(turn)


def in_eight_bits(page: Image.Image, path: Path) -> Image.Image:
    """Scales a deep grey page to 8 bits, where `Image.convert` would clip it. Any other page is returned as it is."""
    if not page.mode.startswith(("I", "F")):
        return page
    tags = getattr(page, "tag_v2", {})
    (bits, *_), (kind, *_) = tags.get(ExifTags.Base.BitsPerSample, [16]), tags.get(ExifTags.Base.SampleFormat, [1])
    values, white = np.asarray(page), 1 if page.mode == "F" else _TIFF_WHITES.get((bits, kind), 2**16 - 1)
    if (bits, kind) == (32, 1):  # Pillow holds these as signed numbers.
        values = values.view(np.uint32)
    if not (values.min() >= 0 and values.max() <= white):
        raise ValueError(
            f"{path} holds values from {values.min()} to {values.max()}, where black is 0 and white is {white}; "
            "scale it to 8 or 16 bits first"
        )
    levels = np.rint(values * (255 / white)).astype(np.uint8)
    grey = Image.fromarray(
        255 - levels if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO else levels
    )
    grey.info = dict(page.info)
    if "transparency" in grey.info:
        grey.putalpha(Image.fromarray(values != grey.info.pop("transparency")).convert("L"))
    return grey


def scale_colour_key(image: ImageFile.ImageFile) -> None:
    """Scales the transparent colour of a PNG that was just opened to 8 bits, as Pillow scales only its pixels."""
    key = image.info.get("transparency")
    if image.format != "PNG" or key is None:
        return
    match image.tile[0].args:
        case "L;2" if key < 4:
            image.info["transparency"] = key * 85
        case "L;4" if key < 16:
            image.info["transparency"] = key * 17
        case "RGB;16B":
            image.info["transparency"] = tuple(value >> 8 for value in key)


def in_srgb(page: Image.Image) -> UInt8[np.ndarray, "height width channels"]:
    """Returns the pixels of an 8-bit page in RGB, or in RGBA if it has transparency, after its ICC profile."""
    shown = page.convert("RGBA" if page.has_transparency_data else "RGB")
    pixels, mode = np.array(shown), {"L": "L", "LA": "L", "CMYK": "CMYK"}.get(page.mode, "RGB")
    profile = page.info.get("icc_profile")
    if isinstance(profile, bytes) and (transform := _to_srgb(profile, mode)):
        pixels[..., :3] = np.asarray(transform.apply((page if mode == "CMYK" else shown).convert(mode)))
    return pixels


@functools.lru_cache(16)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Returns None for a profile that is broken or made for other channels, which viewers ignore too."""
    try:  # Threads share the transform, so it must not remember the last pixel.
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB", flags=ImageCms.Flags.NOCACHE)
    except ImageCms.PyCMSError:
        return None


def on_white(pixels: UInt8[np.ndarray, "height width 4"]) -> UInt8[np.ndarray, "height width 3"]:
    """Returns RGBA pixels as they look in front of a white background."""
    picture = Image.fromarray(pixels)
    background = Image.new("RGB", picture.size, "white")
    background.paste(picture, mask=picture)
    return np.array(background)
