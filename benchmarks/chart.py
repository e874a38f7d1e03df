"""Draws the chart in docs/performance.md from that page's first table.

python -m benchmarks.chart
"""

import re
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(r"^\| (.+?) \| `.+?` \| ([\d.]+) s \| ([\d.]+) s \|", re.M)


def main() -> None:
    first_section = (DOCS / "performance.md").read_text().split("\n## ")[1]
    rows = ROW.findall(first_section)
    figure = Figure(figsize=(8, 0.9 + 0.33 * len(rows)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        [work.replace("`", "") for work, _, _ in rows], [float(theirs) / float(ours) for _, ours, theirs in rows]
    )
    axes.bar_label(bars, fmt="%.1fx", padding=3)
    axes.axvline(1, color="black", linewidth=1, linestyle="--")
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.set_xlabel("speed relative to diffusers (dashed), on one H100")
    axes.spines[["top", "right"]].set_visible(False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jaxvae"}):
        figure.savefig(DOCS / "images" / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
