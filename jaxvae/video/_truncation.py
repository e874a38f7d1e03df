"""Tells a file that was cut short from a whole one.

FFmpeg plays as much of a cut file as it can, without an error, and a header's frame count is too often wrong to judge
by. The lengths in bytes that containers state are dependable, but FFmpeg does not pass them on.
"""

import struct
from pathlib import Path

_TRANSPORT_PACKETS = (188, 192, 204)
_TRANSPORT_SYNC = b"\x47"


def truncated(path: Path) -> ValueError:
    return ValueError(f"{path} is truncated: the file ends before its contents do; copy or download it again")


def is_truncated(path: Path) -> bool:
    """Tells whether an MP4, AVIF, Matroska, AVI or WebP file is shorter than its own structure says."""
    size = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(256)
    if head[4:8] in (b"ftyp", b"moov", b"mdat", b"wide", b"free"):
        return _mp4_length(path) > size
    if head.startswith(b"\x1a\x45\xdf\xa3"):
        return _matroska_length(head) > size
    stated = int.from_bytes(head[4:8], "little")
    return head.startswith(b"RIFF") and stated != 0xFFFFFFFF and stated + 8 > size


def ends_inside_a_packet(path: Path) -> bool:
    """Tells whether an MPEG-TS file stops in the middle of a packet. A recording may also start inside one."""
    size = path.stat().st_size
    with path.open("rb") as file:
        file.seek(max(size - 3 * max(_TRANSPORT_PACKETS), 0))
        tail = file.read()
    # A packet of 192 bytes starts with a time of 4 bytes, before its sync byte.
    syncs = (tail[-(188 if packet == 192 else packet) :: -packet][:3] for packet in _TRANSPORT_PACKETS)
    return all(size % packet for packet in _TRANSPORT_PACKETS) and 3 * _TRANSPORT_SYNC not in syncs


def _mp4_length(path: Path) -> int:
    """Returns where the last box that matters ends. Phones append data of their own, which need not be a box."""
    start = end = 0
    with path.open("rb") as file:
        while len(head := file.read(16)) >= 8:
            length, kind, long_length = struct.unpack(">I4sQ", head.ljust(16, b"\0"))
            length = long_length if length == 1 else length
            if not 8 <= length < 1 << 48:  # Zero means "to the end of the file".
                break
            start += length
            end = start if kind in (b"ftyp", b"meta", b"mdat", b"moov", b"moof") else end
            file.seek(start)
    return end


def _matroska_length(head: bytes) -> int:
    """Returns where a file ends. It is a header and a segment, each a four-byte name, a length and contents."""
    end = 0
    for _ in range(2):
        start = end + 4
        width = 9 - int.from_bytes(head[start : start + 1]).bit_length()
        unknown = (1 << 7 * width) - 1
        length = int.from_bytes(head[start : start + width]) & unknown
        if length == unknown:  # A live recording.
            return 0
        end = start + width + length
    return end
