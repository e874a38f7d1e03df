"""Convolution and attention along time against PyTorch: whole, on a mesh and in a stream."""

import jax
import numpy as np
import pytest
from einops import rearrange
from flax import nnx

import jaxvae
from jaxvae import nn
from jaxvae.checkpoints import load_state_dict, state_dict
from tests import reference
from tests.reference import assert_exact, random

torch = pytest.importorskip("torch")

X = random(2, 5, 3, 2, 12)


def by_pixel(fn, x):
    y = fn(rearrange(torch.as_tensor(x), "b t h w c -> (b h w) t c"))
    return rearrange(y, "(b h w) t c -> b t h w c", b=len(x), h=x.shape[2])


def attention(x, causal):
    q, k, v = rearrange(x, "p t (three n c) -> three p n t c", three=3, n=2)
    return rearrange(
        torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal), "p n t c -> p t (n c)"
    )


@pytest.mark.parametrize(
    ("options", "before", "after"),
    [({"padding": "CAUSAL", "kernel_dilation": 2}, 4, 0), ({"padding": 1, "strides": 2}, 1, 1)],
)
def test_temporal_conv(options, before, after):
    theirs = torch.nn.Conv1d(12, 4, 3, options.get("strides", 1), dilation=options.get("kernel_dilation", 1))
    ours = nn.TemporalConv(12, 4, 3, **options, padding_mode="replicate", rngs=nnx.Rngs(0))
    load_state_dict(ours, theirs)
    np.testing.assert_array_equal(state_dict(ours)["weight"], theirs.weight.detach())
    expected = by_pixel(lambda x: theirs(torch.nn.functional.pad(x.mT, (before, after), "replicate")).mT, X).detach()
    assert_exact(jaxvae.shard(ours, reference.mesh(time=2, height=2))(X), expected)
    assert_exact(np.concatenate(reference.stream(jaxvae.stream(ours), X, [3, 2]), 1), expected)


@pytest.mark.parametrize("causal", [False, True])
def test_temporal_attention_and_its_gradient_on_a_mesh(causal):
    x = torch.tensor(X, requires_grad=True)
    expected = by_pixel(lambda x: attention(x, causal), x)
    expected.square().sum().backward()

    def run(x):
        y, pull_back = jax.vjp(nn.TemporalAttention(2, causal=causal), x)
        return y, pull_back(2 * y)[0]

    y, gradient = jaxvae.shard(run, reference.mesh(time=2, height=2))(X)
    assert_exact(y, expected.detach())
    assert_exact(gradient, x.grad)


def test_causal_attention_streams_as_far_as_it_has_room():
    step = jaxvae.stream(nn.TemporalAttention(2, causal=True), reference.mesh(height=2), max_frames=4)
    first, second, beyond = reference.stream(step, X, [2, 2, 1])
    assert_exact(np.concatenate([first, second], 1), by_pixel(lambda x: attention(x, True), X[:, :4]))
    assert np.isnan(beyond).all()


@pytest.mark.parametrize(
    ("layer", "options", "message"),
    [
        (nn.TemporalAttention(2), {"max_frames": 5}, "sees the later ones"),
        (nn.TemporalAttention(2, causal=True), {}, "max_frames"),
        (nn.TemporalAttention(2, causal=True), {"max_frames": 0}, "at least 1"),
        (nn.TemporalAttention(3, causal=True), {"max_frames": 5}, "3 heads"),
        (lambda x: nn.attend(x, x, x, over="clip"), {}, "whole clip"),
        (lambda x: nn.attend(x, x, x, over="space"), {}, "choose 'frame', 'time' or 'clip'"),
    ],
)
def test_what_cannot_stream_is_refused(layer, options, message):
    with pytest.raises(ValueError, match=message):
        jaxvae.stream(layer, **options)(X)


@pytest.mark.parametrize("causal", [False, True])
def test_attention_over_the_clip(causal):
    q, k, v = torch.tensor(X).flatten(1, 3).chunk(3, -1)
    frames = torch.arange(5).repeat_interleave(6)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, frames[:, None] >= frames if causal else None)
    attend = jaxvae.shard(lambda *qkv: nn.attend(*qkv, over="clip", causal=causal), reference.mesh(height=2))
    assert_exact(attend(*np.split(X, 3, -1)), expected.unflatten(1, (5, 3, 2)))
