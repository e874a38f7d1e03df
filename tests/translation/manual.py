"""Reads the manual's page on translation. It needs no PyTorch."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "translation.md"


def decoder_source():
    """Returns the listing of Stable Diffusion's decoder."""
    (listing,) = re.findall(r'^```python\n("""A PyTorch model in Flax.*?)^```$', PAGE.read_text(), re.M | re.S)
    return listing


def table_row(name):
    """Returns what the table says of a class: the length of its clips, and whether each half streams."""
    (cells,) = re.findall(rf"^\| `{name}` \|(.*)\|$", PAGE.read_text(), re.M)
    return [cell.strip() for cell in cells.split("|")[:3]]
