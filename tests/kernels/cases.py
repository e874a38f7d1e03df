"""Convolutions that every back end must get right. Imports no torch, so that any JAX environment can run them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxvae.compilation.target import Target, default_target
from jaxvae.kernels.conv import choose, winograd
from jaxvae.kernels.conv.fusion_hints import Affine, FusionHints, Interior, Modulation, Moments, Products
from jaxvae.kernels.conv.problem import Operands, Problem, Weights, applies_relu
from jaxvae.kernels.norm import Norm

H100 = Target("gpu", (9, 0), 132)
HAS_MOSAIC_GPU = jax.__version_info__ >= (0, 11, 2)

needs_mosaic_gpu = pytest.mark.skipif(not HAS_MOSAIC_GPU, reason="needs JAX 0.11.2 or later")


def skip_without_hopper():
    if default_target().capability != (9, 0) or not HAS_MOSAIC_GPU:
        pytest.skip("needs a Hopper GPU")


@dataclasses.dataclass(frozen=True)
class Case:
    """`shape` is the result's (batch, time, height, width), then the channels in and out."""

    shape: tuple
    time_taps: int = 3
    residual: bool = False
    options: tuple = ()
    lead: int = 0
    """Frames that come in `x` and not as history, as when a clip's start lies in this call."""
    source: object = None
    """What `x` is made from: "affine", a modulation's factor, or "products" with the m of their tiles."""
    border: str | None = None
    """The mode in which the operands are made from an interior, whose last frame is repeated too."""

    def problem(self, dtype, target):
        options = dict(self.options)
        if self.border:
            options |= {"has_interior": True, "normed": True}
            options |= {} if self.border == "zeros" else {"halos": (1, 1), "padding": VALID}
        if "halos" in options:
            options.setdefault("padding", ((0, 0), (0, 0), (1, 1)))
        return Problem(self.shape[:4], (self.time_taps, 3, 3, *self.shape[4:]), jnp.dtype(dtype), target, **options)

    def arrays(self, dtype, gain=1.0):
        if self.border:
            return self._with_border(*dataclasses.replace(self, border=None).arrays(dtype, gain))
        problem, rng = self.problem(dtype, None), np.random.default_rng(0)
        batch, frames, height, width, inputs, outputs = self.shape

        def draw(*shape, scale=1.0, mean=0.0):
            return (mean + scale * rng.standard_normal(shape, np.float32)).astype(dtype) if all(shape) else None

        past, scale = self.time_taps - 1, 2 if problem.upsample else 1
        rows = height + 2 - sum(problem.padding[1]) - sum(problem.halos)
        columns = width + 2 - sum(problem.padding[2])
        operands = Operands(
            draw(batch, self.lead + frames, rows, columns, inputs, scale=gain if problem.normed else 1),
            draw(batch, past - self.lead, rows, columns, inputs, scale=gain / 2),
            *(draw(batch, past + frames, count, columns, inputs, scale=gain / 2) for count in problem.halos),
            draw(batch, frames, scale * height, scale * width, outputs) if self.residual else None,
        )
        weights = Weights(
            draw(*problem.kernel_shape, scale=(9 * self.time_taps * inputs) ** -0.5),
            draw(outputs),
            problem.norm and draw(inputs, scale=0.2 * gain, mean=gain),
            problem.next_norm and draw(outputs, scale=0.2, mean=1),
        )
        return self._with_source(operands, draw, gain), weights

    def _with_border(self, operands, weights):
        x, norm, source = operands.x[:, :-1], dict(self.options).get("norm"), operands.hints.source
        source = source and dataclasses.replace(source, raw=source.raw[:, :-1])
        hints = operands.hints._replace(source=source, interior=Interior(x, operands.history, self.border, False))
        x, past = np.asarray(norm(x, weights.gain)) if norm else x, operands.history.shape[1]
        video, above, below = np.concatenate([operands.history, x, x[:, -1:]], 1), None, None
        if self.border != "zeros":
            mode = {"replicate": "edge"}.get(self.border, self.border)
            above, video, below = np.split(np.pad(video, [(0, 0), (0, 0), (1, 1), (1, 1), (0, 0)], mode), [1, -1], 2)
        return Operands(video[:, past:], video[:, :past], above, below, operands.residual, hints), weights

    def _with_source(self, operands, draw, gain):
        if self.source is None:
            return operands
        (batch, frames, height, width, channels), dtype = operands.x.shape, operands.x.dtype
        kind, size = self.source if isinstance(self.source, tuple) else (self.source, 0)
        if kind == "products":
            tiles, mixing = -(-frames // (size or 1)), winograd.transforms(size).outputs if size else np.ones((1, 1))
            parts = tuple(draw(batch, tiles, height, width, channels) for _ in mixing.T)
            source = Products(parts, *(np.float32(draw(1, 1, 1, 1, channels)) for _ in range(2)))
            x = np.einsum("fp,pbthwc->btfhwc", mixing, np.float32(parts)).reshape(batch, -1, height, width, channels)
            return operands._replace(
                x=(x[:, :frames] * source.scale + source.bias).astype(dtype), hints=FusionHints(source)
            )
        source = Affine(operands.x, *(np.float32(draw(batch, 1, 1, 1, channels, scale=gain)) for _ in range(2)))
        x = np.float32(source.raw) * source.scale + source.shift
        if kind == "modulated":
            modulation = Modulation(*(draw(batch, frames, height // size, width // size, channels) for _ in range(2)))
            scale, shift = (np.float32(part).repeat(size, 2).repeat(size, 3) for part in modulation)
            x, source = x * scale + shift, dataclasses.replace(source, modulation=modulation)
        x = x * (0.5 + 0.5 * np.tanh(x / 2))
        bound = np.linalg.norm(x, axis=4, keepdims=True).max((1, 2, 3), keepdims=True)
        return operands._replace(x=x.astype(dtype), hints=FusionHints(source, bound))


def case(*shape, time_taps=3, residual=False, lead=0, source=None, border=None, **options):
    return Case(shape, time_taps, residual, tuple(options.items()), lead, source, border)


NORM, VALID = Norm(), ((0, 0), (0, 0), (0, 0))
AFTER_GROUP_NORM = {"bounded": True, "needs_moments": True}

CASES = {
    "ragged": case(2, 3, 45, 77, 96, 96),
    "fused": case(1, 4, 150, 200, 96, 96, residual=True, next_norm=NORM),
    "activated only": case(1, 1, 170, 200, 32, 192, next_norm=Norm(epsilon=1e-3, silu=False), keep_raw=False),
    "first frame": case(2, 1, 9, 11, 64, 160, time_taps=1, residual=True, norm=NORM),
    "minor": case(1, 1, 33, 20, 96, 96, time_taps=1, residual=True, norm=NORM, next_norm=NORM, minor=True),
    "odd channels": case(1, 2, 5, 7, 7, 10, residual=True, next_norm=NORM),
    "stacked": case(2, 4, 45, 77, 3, 96, halos=(1, 1), next_norm=NORM),
    "rectified": case(2, 1, 45, 77, 64, 64, time_taps=1, residual=True, fuses_relu=True),
    "sixteens": case(1, 1, 170, 200, 144, 144, time_taps=1, residual=True, next_norm=NORM),
    "upsample onto a residual": case(2, 2, 19, 23, 64, 48, time_taps=1, residual=True, upsample=True),
    "narrow": case(2, 2, 37, 21, 96, 3),
    "narrow, in patches": case(1, 2, 37, 21, 128, 12, norm=NORM),
    "narrow with halos": case(1, 2, 37, 21, 40, 3, halos=(1, 1), padding=VALID),
    "projected": case(2, 5, 24, 40, 96, 3, norm=NORM),
    "projected at an odd size": case(2, 2, 37, 21, 96, 3, norm=NORM),
    "projected with halos": case(1, 1, 12, 48, 64, 2, residual=True, norm=NORM, halos=(1, 1)),
    "halos": case(2, 2, 45, 40, 96, 96, residual=True, halos=(1, 1), next_norm=NORM),
    "thin halos": case(1, 2, 2, 9, 32, 32, halos=(1, 1)),
    "upsample": case(2, 2, 19, 23, 64, 96, time_taps=1, residual=True, upsample=True, next_norm=NORM),
    "upsample with halos": case(1, 2, 19, 23, 32, 64, upsample=True, halos=(1, 1), padding=VALID),
    "winograd": case(1, 8, 64, 60, 384, 192, residual=True, norm=NORM),
    "winograd combined when normed": case(2, 2, 44, 40, 512, 512, norm=NORM, normed=True),
    "winograd of two": case(1, 2, 30, 52, 512, 512, norm=NORM),
    "winograd of two over two axes": case(1, 2, 44, 80, 1024, 1024, norm=NORM),
    "winograd with halos": case(1, 3, 45, 64, 512, 512, residual=True, norm=NORM, halos=(1, 1)),
    "winograd at an odd size": case(1, 4, 45, 51, 384, 384, residual=True, norm=NORM),
    "winograd combined": case(2, 8, 150, 200, 96, 96, norm=NORM),
    "winograd combined in tall tiles": case(1, 4, 120, 208, 192, 384, residual=True, norm=NORM),
    "winograd combined with halos": case(1, 4, 90, 168, 192, 192, residual=True, norm=NORM, halos=(1, 1)),
    "winograd combined of two": case(1, 2, 60, 104, 192, 384, residual=True, norm=NORM, lead=1),
    "winograd combined, with frames to spare": case(2, 7, 96, 120, 128, 128, residual=True, norm=NORM),
    "winograd combined, reflected": case(1, 11, 96, 120, 128, 128, residual=True, norm=NORM, lead=1, border="reflect"),
    "winograd of an input that is measured": case(1, 7, 32, 48, 512, 1024, residual=True, lead=1, border="zeros"),
    "winograd over two axes": case(1, 8, 46, 154, 512, 512, residual=True, norm=NORM, next_norm=NORM),
    "upsample, replicated": case(2, 3, 19, 23, 64, 96, upsample=True, border="replicate", needs_moments=True),
    "winograd combined after a group norm": case(2, 8, 96, 120, 128, 128, source="affine", **AFTER_GROUP_NORM),
    "winograd combined when modulated": case(2, 4, 96, 120, 256, 128, source=("modulated", 4), **AFTER_GROUP_NORM),
    "winograd modulated pixel by pixel": case(1, 3, 60, 90, 512, 512, source=("modulated", 1), **AFTER_GROUP_NORM),
    "winograd combined from products": case(1, 8, 150, 200, 96, 96, norm=NORM, source=("products", 4)),
    "wide picture": case(2, 2, 45, 77, 512, 384, time_taps=1, residual=True, source="affine", **AFTER_GROUP_NORM),
    "picture after a group norm": case(2, 1, 45, 77, 128, 256, time_taps=1, source="affine", **AFTER_GROUP_NORM),
}


WITH_HALOS = ["halos", "winograd combined with halos", "projected with halos"]


def solve(choice):
    return jax.jit(choice.solve)


def truth(case, operands, weights):
    """The reference in true float32, with every result."""
    problem = dataclasses.replace(case.problem("float32", default_target()), precision="highest")
    operands, weights = jax.tree.map(lambda x: x.astype("float32"), (operands, weights))
    result = solve(choose(problem, "reference"))(operands, weights)
    return result._replace(activated=problem.next_norm and problem.next_norm(result.raw, weights.next_gain))


def assert_close(actual, expected, tolerance):
    """Overall, and at the worst element: an edge that is wrong would vanish in a norm."""
    actual, expected = np.asarray(actual, np.float32), np.asarray(expected, np.float32)
    assert actual.shape == expected.shape
    assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)
    assert np.abs(actual - expected).max() <= 2 * tolerance * np.abs(expected).max()


# A few roundings to the dtype. Winograd's are float16's, amplified about twofold.
TOLERANCE = {"float32": 1e-5, "float16": 3 * 2.0**-11, "bfloat16": 2.0**-8}


def check(case, choice, dtype, **draw):
    operands, weights = case.arrays(dtype, **draw)
    result, expected = solve(choice)(operands, weights), truth(case, operands, weights)
    assert result.raw is not None or (result.activated is not None and not choice.method.problem.keep_raw)
    assert (result.history is None) == (expected.history is None)
    if applies_relu(choice.method):
        expected = expected._replace(raw=jax.nn.relu(expected.raw))
    for actual, wanted in zip(result[:3], expected[:3], strict=True):
        if actual is not None:
            assert actual.dtype == dtype
            assert_close(actual, wanted, TOLERANCE[dtype])
    if result.hints.moments is not None:
        jax.tree.map(lambda a, b: assert_close(a, b, 1e-4), result.hints.moments, Moments.of(result.raw))
    if result.hints.squares is not None:
        assert_close(result.hints.squares.sum(-1), np.square(np.float32(result.raw)).sum(-1), 1e-5)
    return result


def check_scaled(case, implementation, size):
    """Float32 operands in float16, with a kernel and a result that are `size` times the usual."""
    problem = dataclasses.replace(case.problem("float32", default_target()), scales_to_float16=True)
    return check_scaled_choice(case, choose(problem, implementation), size)


def check_scaled_choice(case, choice, size):
    operands, weights = case.arrays("float32")
    weights = weights._replace(kernel=size * weights.kernel, bias=size * weights.bias)
    if operands.residual is not None:
        operands = operands._replace(residual=size * operands.residual)
    if (source := operands.hints.source) is not None:  # As another scaled layer leaves it.
        source = dataclasses.replace(source, raw=np.float16(source.raw))
        operands = operands._replace(hints=operands.hints._replace(source=source))
    elif choice.method.problem.norm is None:  # The samples differ by more than float16's whole range.
        sizes = np.float32([1e-6, 1e9])[: len(operands.x)].reshape(-1, 1, 1, 1, 1)
        operands = jax.tree.map(lambda video: video * sizes, operands)
        weights = weights._replace(bias=1e-6 * weights.bias)
    result, expected = solve(choice)(operands, weights), truth(case, operands, weights)
    assert result.raw.dtype == "float32"
    for actual, wanted in zip(np.float64(result.raw), np.float64(expected.raw), strict=True):
        assert_close(actual / abs(wanted).max(), wanted / abs(wanted).max(), TOLERANCE["float16"])
    if expected.history is not None:  # Normed frames are kept in float16.
        is_normed = choice.method.problem.norm is not None or choice.method.problem.bounded
        assert_close(result.history, expected.history, TOLERANCE["float16" if is_normed else "float32"])
    if choice.method.problem.needs_moments:
        source = result.hints.source
        assert source.raw.dtype == "float16"
        np.testing.assert_allclose(
            source.raw * source.scale + getattr(source, "shift", 0), result.raw, 1e-5, 1e-6 * size
        )
        moments = Moments.of(result.raw)
        assert_close(result.hints.moments.sums, moments.sums, 1e-3)
        assert_close(result.hints.moments.squares / moments.squares, np.ones(moments.squares.shape), 1e-3)
        assert (result.hints.moments.peaks >= 0.999 * moments.peaks).all()


def loss(result, like):
    return sum(
        (y.astype("float32") ** 2).sum() for y, kept in zip(result[:3], like[:3], strict=True) if kept is not None
    )


def in_shard_map(choice, devices):
    mesh = jax.sharding.Mesh(np.array(devices), "samples")
    return jax.shard_map(solve(choice), mesh=mesh, in_specs=(jax.P("samples"), jax.P()), out_specs=jax.P("samples"))
