"""Numbers of bytes as people write them."""

import re

import humanize

_PREFIXES = "KMGT"


def parse_bytes(text: str) -> int:
    """Reads `512MiB`, `1.5 GB` or `1000000`. A prefix alone, as in `12G`, is binary."""
    match = re.fullmatch(r"\s*([0-9]{1,18}(?:\.[0-9]+)?)\s*(?:([KMGT])(IB|B|)|B|)\s*", text.upper())
    if match is None:
        raise ValueError(f"{text!r} is not an amount of memory; write it like 12GiB or 800MB")
    number, prefix, ending = match.groups()
    return int(float(number) * ((1000 if ending == "B" else 1024) ** (_PREFIXES.index(prefix) + 1) if prefix else 1))


def format_bytes(size: int) -> str:
    return humanize.naturalsize(size, binary=True)
