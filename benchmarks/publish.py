"""Writes one run of the speed benchmark into the manual, as the performance page's first table and its chart."""

import re
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

from benchmarks.bench import Row
from benchmarks.works import WORKS

DOCS = Path(__file__).parents[1] / "docs"
COLUMNS = {
    "seconds": ("jaxvae", "{:#.3g} s"),
    "compiled_seconds": ("diffusers, compiled", "{:#.3g} s"),
    "diffusers_seconds": ("diffusers", "{:#.3g} s"),
    "working_gib": ("working memory", "{:.1f} GiB"),
    "diffusers_peak_gib": ("diffusers' peak", "{:.1f} GiB"),
    "error": ("error", "{:.1e}"),
    "diffusers_error": ("diffusers' error", "{:.1e}"),
}


def publish(rows: list[Row], docs: Path = DOCS) -> None:
    page = docs / "performance.md"
    text = page.read_text()
    page.write_text(re.sub(r"(^\|.*\n)+", lambda _: table(rows), text, count=1, flags=re.M))
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jaxvae"}):
        chart(rows, text).savefig(docs / "images" / "speed.svg", metadata={"Date": None, "Creator": None})


def title(row: Row) -> str:
    name, _, variant = row["work"].partition(":")
    return WORKS[name].title + (f", {variant}" if variant != "default" else "")


def table(rows: list[Row]) -> str:
    lines = [["workload", "name", *(heading for heading, _ in COLUMNS.values())], ["---"] * (2 + len(COLUMNS))]
    for row in rows:
        cells = (style.format(row[name]) if name in row else "" for name, (_, style) in COLUMNS.items())
        lines.append([title(row), f"`{row['work'].removesuffix(':default')}`", *cells])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def peers(row: Row, page: str) -> list[tuple[float, str]]:
    """Returns the seconds and name of each peer that the page lists for a row, and diffusers' seconds with no name."""
    listed = re.findall(rf"^\| {re.escape(title(row))} \| ([^`|]+) \| ([\d.]+) s \|", page, re.M)
    times = [(float(seconds), peer.split()[0]) for peer, seconds in listed]
    return times + [(row[key], "") for key in ("compiled_seconds", "diffusers_seconds") if key in row]


def chart(rows: list[Row], page: str) -> Figure:
    """Draws each default call's speed relative to its fastest peer, which is named unless it is diffusers."""
    rows = [row for row in rows if row["work"].endswith(":default") and peers(row, page)]
    figure = Figure(figsize=(8, 0.9 + 0.25 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for row in rows:
        seconds, peer = min(peers(row, page))
        ratio, colour = seconds / row["seconds"], "C1" if "-encode" in row["work"] else "C0"
        axes.bar_label(axes.barh(title(row), ratio, color=colour), [f"{ratio:.1f}x {peer}"], padding=3)
    axes.axvline(1, color="black", linewidth=1, linestyle="--")
    axes.invert_yaxis()
    axes.margins(x=0.15, y=0.01)
    axes.set_xlabel("speed relative to the fastest peer: diffusers, unless named")
    axes.spines[["top", "right"]].set_visible(False)
    return figure
