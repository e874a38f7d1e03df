"""Tells a file that was cut short from a whole one.

FFmpeg plays as much of a cut file as it can, without an error, and a header's frame count is too often wrong to judge
by. The lengths in bytes that containers state are dependable, so those are compared with the file's size.
"""

import mmap
import re
import struct
from pathlib import Path
from typing import BinaryIO

_MP4_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"free", b"wide")
_MATROSKA = b"\x1a\x45\xdf\xa3"
_TRANSPORT_PACKET = 188
_GIF_TAIL = 4096
_JPEG_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd8-\xfe]")  # all but the restart markers inside a scan


def is_truncated(path: Path) -> bool:
    """Whether an MP4, Matroska, AVI, WebP, MPEG-TS, GIF, PNG or JPEG file ends early. The decoder judges others."""
    size = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(2 * _TRANSPORT_PACKET + 1)
        if head[4:8] in _MP4_FIRST_BOXES:
            return _mp4_is_cut(file, size)
        if head.startswith(_MATROSKA):
            return _matroska_is_cut(head, size)
        if head.startswith(b"RIFF"):
            stated = int.from_bytes(head[4:8], "little")
            return stated != 0xFFFFFFFF and stated + 8 > size
        if head[::_TRANSPORT_PACKET] == b"GGG":
            return size % _TRANSPORT_PACKET != 0
        if head.startswith(b"\x89PNG"):
            return _png_is_cut(file, size)
        if head.startswith(b"\xff\xd8\xff"):
            return _jpeg_is_cut(file)
        if head.startswith(b"GIF8"):
            file.seek(max(size - _GIF_TAIL, 0))
            return not file.read().rstrip(b"\0\r\n").endswith(b"\0;")
    return False


def _png_is_cut(file: BinaryIO, size: int) -> bool:
    """Walks the chunks, each a length, a name, the contents and a checksum, to the one that ends the picture."""
    start = 8
    while start + 12 <= size:
        file.seek(start)
        length, kind = struct.unpack(">I4s", file.read(8))
        if kind == b"IEND":
            return False
        if not kind.isalpha():
            break
        start += 12 + length
    return True


def _jpeg_is_cut(file: BinaryIO) -> bool:
    """Walks the segments to the end of the picture or the start of another. Their lengths lead past any thumbnail."""
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        start = 2
        while marker := _JPEG_MARKER.search(data, start):
            if marker[0] in (b"\xff\xd8", b"\xff\xd9"):
                return False
            start = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
    return True


def _mp4_is_cut(file: BinaryIO, size: int) -> bool:
    """Walks the top-level boxes. Phones append data of their own, so only the boxes that matter must fit."""
    start, has_index = 0, False
    while start + 8 <= size:
        file.seek(start)
        length, kind, long_length = struct.unpack(">I4sQ", file.read(16).ljust(16, b"\xff"))
        length = long_length if length == 1 else length
        if length < 8:  # Zero means "to the end of the file".
            return False
        start += length
        if start > size and kind in (b"mdat", b"moov", b"moof"):
            return True
        has_index |= kind in (b"moov", b"meta")
    return not has_index


def _matroska_is_cut(head: bytes, size: int) -> bool:
    """The file is two elements, a header and a segment: each a four-byte name, a length and its contents."""
    start = 0
    for _ in range(2):
        start += 4
        if start >= len(head):
            return start >= size
        width = 9 - head[start].bit_length()
        unknown = (1 << 7 * width) - 1
        length = int.from_bytes(head[start : start + width]) & unknown
        if length == unknown:  # A live recording.
            return False
        start += width + length
    return start > size
