"""Convolutions of any geometry, on one device or split over a mesh."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from jaxvae.kernels.conv.fusion_hints import FusionHints
from jaxvae.kernels.conv.pointwise import Pointwise
from jaxvae.kernels.conv.problem import Weights
from jaxvae.nn._geometry import (
    Ints,
    PaddingLike,
    check_groups,
    check_kernel_size,
    check_streams,
    padding_pair,
    per_dimension,
    window_refusal,
)
from jaxvae.nn._layer import (
    Activations,
    Epilogue,
    FusedLayer,
    Prologue,
    State,
    Step,
    add_shortcut,
    arithmetic,
    as_float,
    check_channels,
)
from jaxvae.nn._norm import RMSNorm
from jaxvae.parallel.mesh import settings
from jaxvae.parallel.windows import Window, convolve

_LECUN_NORMAL = nnx.initializers.lecun_normal()


class Conv(FusedLayer):
    """A 2-D or 3-D convolution, with `.kernel` and `.bias` laid out as in `nnx.Conv`.

    A 2-D one takes images, or videos frame by frame. Under a mesh, each device convolves its own block and fetches the
    rows, columns and frames that it lacks from whichever devices hold them.

    Args:
        in_features: The input's channels.
        out_features: The result's channels.
        kernel_size: (height, width) or (time, height, width).
        strides: One number, or one for each dimension of the kernel.
        padding: "SAME", "VALID", one number, or for each dimension a number or a pair (before, after).
        kernel_dilation: One number, or one for each dimension of the kernel.
        feature_group_count: The number of groups of channels that are convolved separately.
        padding_mode: "zeros", "replicate", "reflect" or "circular", as in PyTorch; or one for each dimension.
        upsample: Whether to repeat every row and column first. The repeat is folded into the kernel, which must be 3x3
            in space, with stride 1 and a border of 1 that is not reflected.
        use_bias: Whether to add a bias.
        dtype: The dtype of the operands and the result; by default the input's. Sums are taken in float32.
        param_dtype: The dtype of the stored weights.
        precision: As in `jax.lax`; by default what `jax.default_matmul_precision` says.
        kernel_init: The kernel's initialiser, as in `nnx.Conv`.
        bias_init: The bias's initialiser.
        rngs: The random streams for the initialisers.

    Examples:
        >>> conv = nn.Conv(3, 8, (3, 3), 2, padding=1, padding_mode="circular", rngs=nnx.Rngs(0))
        >>> conv(jnp.ones((2, 10, 6, 3))).shape
        (2, 5, 3, 8)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: Sequence[int],
        strides: Ints = 1,
        *,
        padding: PaddingLike = "SAME",
        kernel_dilation: Ints = 1,
        feature_group_count: int = 1,
        padding_mode: str | Sequence[str] = "zeros",
        upsample: bool = False,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: jax.lax.PrecisionLike = None,
        kernel_init: nnx.Initializer = _LECUN_NORMAL,
        bias_init: nnx.Initializer = nnx.initializers.zeros,
        rngs: nnx.Rngs,
    ) -> None:
        rank = check_kernel_size(kernel_size)
        check_groups(feature_group_count, in_features, out_features)
        pairs = per_dimension("padding", padding, rank)
        self._same = tuple(pair == "SAME" for pair in ("VALID",) * (3 - rank) + pairs)
        geometry = (
            kernel_size,
            per_dimension("strides", strides, rank),
            per_dimension("kernel_dilation", kernel_dilation, rank),
            map(padding_pair, pairs),
            per_dimension("padding_mode", padding_mode, rank),
        )
        self._windows = (Window(),) * (3 - rank) + tuple(Window(*fields) for fields in zip(*geometry, strict=True))
        self.in_features, self.out_features, self.kernel_size = in_features, out_features, tuple(kernel_size)
        self.feature_group_count, self.upsample = feature_group_count, upsample
        self.dtype, self.precision = dtype, precision
        if upsample:
            self._check_foldable()
        shape = (*kernel_size, in_features // feature_group_count, out_features)
        self.kernel = nnx.Param(kernel_init(rngs.params(), shape, param_dtype))
        self.bias = nnx.Param(bias_init(rngs.params(), (out_features,), param_dtype)) if use_bias else None

    def _check_rank(self, x: jax.Array) -> None:
        if len(self.kernel_size) == 3 and x.ndim != 5:
            raise ValueError(f"A 3-D convolution takes (batch, time, height, width, channels), but got {x.shape}.")
        super()._check_rank(x)

    def _fused(
        self,
        inputs: Activations,
        state: State,
        step: Step,
        following: Prologue,
        residual: jax.Array | None,
        norm: RMSNorm | None = None,
        silu_before: bool = False,
        epilogue: Epilogue | None = None,
    ) -> tuple[Activations, State]:
        normed = norm is not None and inputs.activated is not None
        x = inputs.activated if normed else inputs.raw
        assert x is not None
        check_channels(self, x, self.in_features)
        dtype, is_scaled = arithmetic(self.dtype, x, self.kernel.dtype)
        # A kernel takes its operands in one dtype, so a shortcut or a norm's input that may not fit it stays outside.
        # So does the shortcut after an activation, which may be of any shape that broadcasts.
        if residual is not None and (_is_wider(residual, dtype) or (epilogue and epilogue.norm_weights is None)):
            y, state = self._fused(inputs, state, step, Prologue(), None, norm, silu_before, epilogue)
            return Activations(add_shortcut(y.raw, residual, step)), state
        if silu_before and x.dtype != dtype:
            x, silu_before = jax.nn.silu(x), False
            inputs = Activations(x)
        pointwise = Pointwise(silu_before, epilogue and epilogue.function)
        following = following if pointwise == Pointwise() else Prologue()
        if norm is not None and not normed and _may_overflow(x, dtype):
            x, normed = norm.advance(x, None, step)[0], True
        hints = inputs.hints if x.dtype == dtype and not (normed or silu_before) else FusionHints()
        check_streams(self, step)
        (time, rows, columns), last = self._windows_for(x.shape[1:4]), step.last
        if state is None and not step.first and time.stride == time.reach:
            # The previous chunk ended with a window, and so left no history. That is not the start of a clip.
            time = dataclasses.replace(time, padding=(0, time.padding[1]))
            last = last and x.shape[1] + time.padding[1] >= time.reach
        weights = Weights(
            self.kernel[...] if len(self.kernel_size) == 3 else self.kernel[...][None],
            None if self.bias is None else self.bias[...],
            None if norm is None else norm._gain,
            following.gain,
        )
        if epilogue is not None and epilogue.norm_weights is not None:
            weights = weights._replace(next_gain=epilogue.norm_weights[0][...], bias=epilogue.norm_weights[1][...])
        # Normed frames need no scaling, so a stream keeps them in half the memory. Their gradients would underflow.
        is_narrow = is_scaled and settings().is_host_driven and (norm is not None or hints.bound is not None)
        state_dtype = state.dtype if state is not None else jnp.float16 if is_narrow else dtype
        raw, activated, state, hints = convolve(
            x.astype(dtype),
            weights,
            (time, rows, columns),
            hints=hints if norm is None else hints._replace(bound=None),
            pointwise=pointwise,
            history=state.astype(dtype) if is_scaled and state is not None else state,
            last=last,
            residual=None if residual is None else as_float(residual),
            groups=self.feature_group_count,
            upsample=self.upsample,
            norm=None if norm is None else norm._norm,
            normed=normed,
            next_norm=following.norm,
            next_kernel_shape=following.kernel_shape,
            keep_raw=following.needs_raw,
            needs_moments=following.needs_moments and (is_scaled or jnp.dtype(dtype).itemsize == 2),
            fuses_relu=following.is_relu and not following.needs_raw,
            precision=self.precision or jax.default_matmul_precision.value,
            scales_to_float16=is_scaled,
        )
        if is_scaled and state is not None:
            state = state.astype(state_dtype)
        return Activations(raw, activated, hints), state

    @property
    def _lag(self) -> int | None:
        time = self._windows_for((1, 1, 1))[0]
        return time.padding[1] if time.stride == 1 else None

    def _windows_for(self, sizes: Sequence[int]) -> tuple[Window, Window, Window]:
        def resolve(window: Window, size: int) -> Window:
            (padding,) = lax.padtype_to_pads([size], [window.reach], [window.stride], "SAME")
            return dataclasses.replace(window, padding=(int(padding[0]), int(padding[1])))

        windows = zip(self._windows, sizes, self._same, strict=True)
        time, rows, columns = (resolve(window, size) if same else window for window, size, same in windows)
        return time, rows, columns

    def _pad_with(self, modes: Sequence[str | None]) -> None:
        """Changes the padding mode of the last dimensions. None leaves one as it is."""
        windows = zip(self._windows, (None, None, None, *modes)[-3:], strict=True)
        self._windows = tuple(dataclasses.replace(window, mode=mode or window.mode) for window, mode in windows)
        if self.upsample:
            self._check_foldable()

    def _check_foldable(self) -> None:
        foldable = [Window(3, padding=(1, 1), mode=mode) for mode in ("zeros", "replicate", "circular")]
        if self.feature_group_count > 1 or any(window not in foldable for window in self._windows_for((1, 1, 1))[1:]):
            raise ValueError(
                "upsample=True needs an ungrouped kernel of 3x3 in space, with stride 1 and a border of one pixel that "
                f"is not reflected, but got {self._windows[1:]}. Put an Upsample layer before it instead."
            )

    def _stream_refusal(self) -> str | None:
        time = self._windows[0]
        if time.stride > 1 and self._same[0]:
            return 'with a stride in time, its "SAME" padding depends on the length of the clip. Give it as numbers'
        return window_refusal(self._windows_for((1, 1, 1))[0])


class CausalConv(Conv):
    """A 3-D `Conv` in which no frame sees a later one, because all the padding in time goes in front.

    With a kernel of 3 and the frames `a b c d` in two chunks, the state holds the frames left of the bar:

        0 0 | a b    ->    a b | c d

    The arguments are those of `Conv`, except for these.

    Args:
        kernel_size: One number, or (time, height, width).
        padding: As for `Conv`, but for height and width only.
        padding_mode: As for `Conv`, but for height and width only.
        time_padding_mode: What precedes a clip: "zeros", or "replicate" for copies of its first frame.

    Examples:
        >>> nn.CausalConv(3, 8, 3, (2, 1, 1), rngs=nnx.Rngs(0))(jnp.ones((1, 9, 6, 4, 3))).shape
        (1, 5, 6, 4, 8)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: Ints = 3,
        strides: Ints = 1,
        *,
        padding: PaddingLike = "SAME",
        kernel_dilation: Ints = 1,
        feature_group_count: int = 1,
        padding_mode: str | Sequence[str] = "zeros",
        time_padding_mode: str = "zeros",
        upsample: bool = False,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: jax.lax.PrecisionLike = None,
        kernel_init: nnx.Initializer = _LECUN_NORMAL,
        bias_init: nnx.Initializer = nnx.initializers.zeros,
        rngs: nnx.Rngs,
    ) -> None:
        if time_padding_mode not in ("zeros", "replicate"):
            raise ValueError(f"time_padding_mode={time_padding_mode!r} is not causal; choose 'zeros' or 'replicate'.")
        kernel_size = per_dimension("kernel_size", kernel_size, 3)
        past = (kernel_size[0] - 1) * per_dimension("kernel_dilation", kernel_dilation, 3)[0]
        super().__init__(
            in_features,
            out_features,
            kernel_size,
            strides,
            padding=((past, 0), *per_dimension("padding", padding, 2)),
            kernel_dilation=kernel_dilation,
            padding_mode=(time_padding_mode, *per_dimension("padding_mode", padding_mode, 2)),
            feature_group_count=feature_group_count,
            upsample=upsample,
            use_bias=use_bias,
            dtype=dtype,
            param_dtype=param_dtype,
            precision=precision,
            kernel_init=kernel_init,
            bias_init=bias_init,
            rngs=rngs,
        )


def _is_wider(x: jax.Array, dtype: DTypeLike) -> bool:
    return jnp.promote_types(as_float(x).dtype, dtype) != dtype


def _may_overflow(x: jax.Array, dtype: DTypeLike) -> bool:
    return jnp.dtype(dtype) == jnp.float16 and x.dtype != jnp.float16
