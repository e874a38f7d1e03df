"""The outcome of a comparison, and how it reads in a terminal and in a notebook."""

import dataclasses
import html
import math
import textwrap
from collections.abc import Mapping

from jaxvae.checkpoints import listing

_WIDTH = 110
_ROWS_BEFORE, _ROWS_AFTER = 3, 1
"""The layers that a terminal shows before and after the first that differs."""
_NO_CAUSE = (
    "All blocks agree when run unfused on one device, so the cause lies after the last of them, or in a mesh or a "
    "fused kernel."
)


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Says how far a Flax model is from a PyTorch one. An error is the largest difference over the largest value.

    Attributes:
        outputs: The error of each output: "output", or for an autoencoder "encode.mean", "encode.logvar" and "decode".
        blocks: The error after each layer that both models have, in the order in which they finish.
        weights: The names of the tensors that the two models do not hold alike.
        tolerance: The largest error that passes in any output.
        gradients: If asked for, the error of each weight's gradient and of the input's, from the last layer backwards.
        hints: Sentences on why the models differ, and on settings that differ even where the outputs agree.
        limits: The largest error that passes in each output, layer and gradient. It is `tolerance` for any other name.
        mismatches: The layers and tensors that are wrong whether or not this input shows it: a layer that trains, a
            weight that differs, or a norm with another epsilon.
    """

    outputs: Mapping[str, float]
    blocks: Mapping[str, float]
    weights: tuple[str, ...]
    tolerance: float
    gradients: Mapping[str, float] = dataclasses.field(default_factory=dict)
    hints: tuple[str, ...] = ()
    limits: Mapping[str, float] = dataclasses.field(default_factory=dict)
    mismatches: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether every output, and every gradient that was asked for, is within its limit, with no mismatches."""
        return self.first_difference is None

    @property
    def first_difference(self) -> str | None:
        """The first layer over its limit or, failing that, the output, gradient or mismatch. It is None if `ok`."""
        return next(iter([*self._over_limit(self._suspects()), *self.mismatches]), None)

    def _limit(self, name: str) -> float:
        return self.limits.get(name, self.tolerance)

    def _over_limit(self, errors: Mapping[str, float]) -> list[str]:
        return [name for name, error in errors.items() if not error <= self._limit(name)]

    def _suspects(self) -> Mapping[str, float]:
        """Returns the errors among which the first difference is sought."""
        if not self._over_limit(self.outputs):
            return self.gradients
        return {**self.blocks, **self.outputs}

    def _verdict(self) -> str:
        errors = [(name, error, self._limit(name)) for name, error in self.outputs.items()]
        if self.gradients:
            worst = max(self.gradients, key=lambda name: self.gradients[name] / max(self._limit(name), 1e-30))
            errors.append(("gradients", self.gradients[worst], self._limit(worst)))
        listed = ", ".join(f"{name} {error:.1e} (limit {limit:.1e})" for name, error, limit in errors)
        return f"The models {'agree' if self.ok else 'differ'}: {listed}."

    def _findings(self) -> list[str]:
        first, findings = self.first_difference, []
        if first is not None and not self._over_limit(self._suspects()):
            findings.append(f"This input does not show it, but others would: the models differ in {first}.")
        elif first is not None and self._suspects() is self.gradients:
            findings.append(f"Going backwards, the first gradient that differs is that of {first}.")
        elif first is not None and first in self.blocks:
            findings.append(f"The first block that differs is {first}, by {self.blocks[first]:.1e}.")
        elif first is not None and not self.hints:
            findings.append(_NO_CAUSE if self.blocks else "No layer could be compared, so the cause was not located.")
        findings += self.hints
        if self.weights:
            findings.append(f"Their weights differ: {listing(self.weights, 5)}.")
        return findings

    def __repr__(self) -> str:
        paragraphs = [self._verdict(), *self._findings()]
        lines = [textwrap.fill(text, _WIDTH, subsequent_indent="  ", break_long_words=False) for text in paragraphs]
        first, errors = self.first_difference, self._suspects()
        if first in self._over_limit(errors) and len(errors) > 1:
            index = list(errors).index(first)
            rows = list(errors.items())[max(index - _ROWS_BEFORE, 0) : index + _ROWS_AFTER + 1]
            width = max(len(name) for name, _ in rows)
            lines += ["", *(f"{'->' if name == first else '  '} {name:<{width}}  {error:.1e}" for name, error in rows)]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        paragraphs = [f"<p><b>{html.escape(self._verdict())}</b></p>"]
        paragraphs += [f"<p>{html.escape(finding)}</p>" for finding in self._findings()]
        return "".join([*paragraphs, self._table("blocks", self.blocks), self._table("gradients", self.gradients)])

    def _table(self, title: str, errors: Mapping[str, float]) -> str:
        """Draws each error as a bar on a logarithmic scale. The table with the first difference starts unfolded."""
        first, rows = self.first_difference, []
        for name, error in errors.items():
            decades = math.log10(min(max(error, 1e-8), 1)) + 8
            colour = "#d62728" if error > self._limit(name) else "#1f77b4"
            bar = f'<div style="width:{1 + 25 * decades:.0f}px;height:0.8em;background:{colour}"></div>'
            label = f"<b>{html.escape(name)}</b>" if name == first else html.escape(name)
            rows.append(f'<tr><td style="text-align:left">{label}</td><td>{error:.1e}</td><td>{bar}</td></tr>')
        body = f"<summary>{len(rows)} {title}</summary><table>{''.join(rows)}</table>"
        return f"<details{' open' * (first in errors)}>{body}</details>" if rows else ""
