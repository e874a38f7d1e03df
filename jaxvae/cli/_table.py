"""Lays out scores for a person."""

from collections.abc import Mapping, Sequence
from typing import Any

_COLUMNS = {
    "psnr": ("PSNR", "{:.2f} dB"),
    "ssim": ("SSIM", "{:.4f}"),
    "lpips": ("LPIPS", "{:.4f}"),
    "flicker": ("flicker", "{:.2f}"),
    "compression": ("compression", "{:.1f}x"),
    "frames_per_second": ("frames/s", "{:.2f}"),
    "dtype": ("dtype", "{}"),
}


def score_table(results: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    """Returns a heading and a row for each model. A score that was not measured has no column."""
    shown = {key: column for key, column in _COLUMNS.items() if results[0][key] is not None}
    rows = [[result["model"], *(form.format(result[key]) for key, (_, form) in shown.items())] for result in results]
    return [["model", *(title for title, _ in shown.values())], *rows]


def as_text(table: list[list[str]]) -> list[str]:
    first, *others = (max(map(len, column)) for column in zip(*table, strict=True))
    return ["  ".join([name.ljust(first), *map(str.rjust, cells, others)]) for name, *cells in table]


def in_a_line(scores: Mapping[str, Any]) -> str:
    measured = [key for key in ("psnr", "ssim", "lpips", "flicker") if scores.get(key) is not None]
    return ", ".join(f"{_COLUMNS[key][0]} {_COLUMNS[key][1].format(scores[key])}" for key in measured)
