"""Renders the results of `jaxvae evaluate` as one HTML page, which has no script and loads nothing."""

import base64
import io
from html import escape
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from jaxvae.cli._evaluation import Evaluation, Facts
from jaxvae.cli._table import in_a_line, score_table
from jaxvae.metrics import flattened
from jaxvae.video import to_uint8

_WORST, _TYPICAL = 3, 2
_SIDE, _GAIN = 320, 4
_PLOTS = {
    "psnr": "PSNR in dB (higher is better)",
    "ssim": "SSIM (higher is better)",
    "lpips": "LPIPS (lower is better)",
}
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; margin: 2rem; color: #1c1c1c; background: white; }
h1, h3, td, figcaption { overflow-wrap: anywhere; }
h1 { font-size: 1.5rem; } h3 { font-size: 1rem; margin: 1.5rem 0 0; }
p { max-width: 60rem; margin: .4rem 0; } p, figcaption { color: #555; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin-bottom: 1rem; }
th, td { padding: .35rem .8rem; border-bottom: 1px solid #ddd; text-align: right; white-space: nowrap; }
th:first-child, td:first-child { text-align: left; white-space: normal; }
.plot { max-width: 100%; } .case { display: flex; gap: .6rem; overflow-x: auto; }
figure { margin: 0; flex: 0 0 320px; font-size: .85rem; }
figure img { display: block; margin-bottom: .3rem; image-rendering: pixelated; }
"""


class _Case(NamedTuple):
    """A frame to show, with the position of its file among the results."""

    kind: str
    file: int
    frame: int


def render(data: Path, results: list[Facts], notes: list[str], evaluation: Evaluation, tag: str) -> str:
    """Returns the page. The models run again on the few files that it shows, so no picture is kept until then."""
    heading, *rows = score_table([r | {"model": f"{i}. {r['model']}"} for i, r in enumerate(results, start=1)])
    cases, files = _choose(results), results[0]["files"]
    frames = [(files[case.file]["file"], case.frame) for case in cases]
    pairs = [[_levels(*pair) for pair in evaluation.pictures(result["model"], frames)] for result in results]
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        f'<meta name="generator" content="{tag}"><meta name="viewport" content="width=device-width">',
        f"<title>jaxvae evaluate: {escape(str(data))}</title><style>{_STYLE}</style>",
        f"<h1>Autoencoders on {escape(str(data))}</h1>",
        f"<table>{_row('th', heading)}{''.join(_row('td', row) for row in rows)}</table>",
        "<p>Each score is taken on every frame, and averaged over a file's frames and then over the files. Compression "
        "is the number of RGB values for each latent value. Flicker, for videos, is the mean change of the error from "
        "one frame to the next, in 8-bit levels.</p>",
        *(f"<p>{escape(note)}</p>" for note in notes),
        "<h2>Quality against compression</h2>",
        f'<img class="plot" alt="Each score against compression, by the numbers above" src="{_plot(results)}">',
    ]
    for kind in dict.fromkeys(case.kind for case in cases):
        parts.append(f"<h2>{kind} cases, by PSNR</h2>")
        parts += [_case(case, results, [of[i] for of in pairs]) for i, case in enumerate(cases) if case.kind == kind]
    if reasons := [*evaluation.failed.values(), *evaluation.short.values()]:
        parts += ["<h2>Files that were left out</h2>", *(f"<p>{escape(reason)}</p>" for reason in reasons)]
    return "\n".join([*parts, "</html>\n"])


def _choose(results: list[Facts]) -> list[_Case]:
    """Takes the worst frame of each model's worst file and of the worst overall, and the middle of median files."""
    psnr = np.array([[file["psnr"] for file in result["files"]] for result in results])
    order = np.argsort(psnr.mean(0), kind="stable").tolist()
    worst = {*psnr.argmin(1).tolist(), *order[: min(_WORST, len(order) // 2)]}
    others = [index for index in order if index not in worst]
    typical = sorted(others, key=lambda index: abs(order.index(index) - (len(order) - 1) / 2))[:_TYPICAL]
    files = results[0]["files"]
    if not typical and files[order[-1]]["frames"] > 1:
        typical = order[-1:]
    return [
        *(_Case("Worst", i, results[psnr[:, i].argmin()]["files"][i]["worst_frame"]) for i in order if i in worst),
        *(_Case("Typical", index, files[index]["frames"] // 2) for index in typical),
    ]


def _levels(original: np.ndarray, copy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    first, second = (to_uint8(np.asarray(flattened(x)), "a frame") for x in (original / np.float32(127.5) - 1, copy))
    return first, second


def _case(case: _Case, results: list[Facts], pairs: list[tuple[np.ndarray, np.ndarray]]) -> str:
    """Shows the original, and each model's result above its difference. A large frame is cropped, never scaled."""
    errors = [np.abs(np.subtract(*pair, dtype=np.int16)) for pair in pairs]
    file, total = results[0]["files"][case.file], np.sum([error.sum(-1) for error in errors], axis=0)
    top, left = (_window(total.sum(axis), is_worst=case.kind == "Worst") for axis in (1, 0))
    crop = np.s_[top : top + _SIDE, left : left + _SIDE]
    figures = [f"{_picture(pairs[0][0][crop], 'original')}<figcaption>original</figcaption>"]
    for number, (result, (_, copy), error) in enumerate(zip(results, pairs, errors, strict=True), start=1):
        difference = np.minimum(_GAIN * error[crop], 255).astype(np.uint8)
        caption = f"<b>{number}. {escape(result['model'])}</b><br>{in_a_line(result['files'][case.file])}"
        pictures = _picture(copy[crop], "reconstruction") + _picture(difference, "difference")
        figures.append(f"{pictures}<figcaption>{caption}</figcaption>")
    about = f"Height {file['height']}, width {file['width']}"
    if max(total.shape) > _SIDE:
        about += f", of which the part from row {top} and column {left} is shown"
    if file["frames"] > 1:
        about += f". This is frame {case.frame + 1} of {file['frames']}, and the scores are of all of them"
    return (
        f"<h3>{escape(file['file'])}</h3><p>{about}. Below each result is its difference, times {_GAIN}.</p>"
        f'<div class="case">{"".join(f"<figure>{figure}</figure>" for figure in figures)}</div>'
    )


def _window(errors: np.ndarray, *, is_worst: bool) -> int:
    """Returns where the part to show starts along one side: where the errors are largest, or else in the middle."""
    if len(errors) <= _SIDE:
        return 0
    return int(np.convolve(errors, np.ones(_SIDE), "valid").argmax()) if is_worst else (len(errors) - _SIDE) // 2


def _plot(results: list[Facts]) -> str:
    shown = {key: title for key, title in _PLOTS.items() if results[0][key] is not None}
    figure, file = Figure((3.7 * len(shown), 3), layout="constrained"), io.BytesIO()
    for axes, (key, title) in zip(figure.subplots(1, len(shown)), shown.items(), strict=True):
        for number, result in enumerate(results, start=1):
            point = result["compression"], result[key]
            axes.plot(*point, "o", markersize=8)
            axes.annotate(str(number), point, (7, 0), textcoords="offset points", va="center")
        axes.set(xlabel="compression", ylabel=title, xlim=(0, 1.2 * max(r["compression"] for r in results)))
        axes.margins(y=0.2)
        axes.grid(alpha=0.3)
    figure.savefig(file, format="svg")
    return _inline("image/svg+xml", file)


def _picture(levels: np.ndarray, description: str) -> str:
    Image.fromarray(levels).save(file := io.BytesIO(), "PNG")
    width = levels.shape[1] * (_SIDE // max(levels.shape[:2]))  # Only a whole factor shows every pixel alike.
    return f'<img alt="{description}" width="{width}" src="{_inline("image/png", file)}">'


def _inline(media_type: str, file: io.BytesIO) -> str:
    return f"data:{media_type};base64,{base64.b64encode(file.getvalue()).decode()}"


def _row(cell: str, texts: list[str]) -> str:
    return f"<tr>{''.join(f'<{cell}>{escape(text)}</{cell}>' for text in texts)}</tr>"
