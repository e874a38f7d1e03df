"""Which blocks of a transformer become the calls that have kernels, and that those calls equal PyTorch's code."""

import inspect

import jax
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import jaxvae
from jaxvae.checkpoints import state_dict
from jaxvae.translation import source_of
from jaxvae.translation._translate import Job, Translator, channel_rule, example_tensor
from jaxvae.translation._verify import Reference
from tests import reference
from tests.reference import assert_exact, random
from tests.translation import test_transformer_kernels
from tests.translation.autoencoders import randomised
from tests.translation.checks import assert_passes_ruff
from tests.translation.networks import Apply


def in_torch(module, x):
    return reference.from_torch(module(reference.to_torch(x)))


def rotate_half(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


class Block(nn.Module):
    """Has the arithmetic of MiniMax-H3's block, and rotates 12 of a head's 16 channels."""

    def __init__(self):
        super().__init__()
        self.to_q, self.to_k, self.to_v = (nn.Linear(64, 64) for _ in range(3))
        self.norm, self.up, self.down = nn.RMSNorm(16, 1e-2, False), nn.Linear(64, 512), nn.Linear(256, 64)

    def forward(self, x, cos, sin):
        q, k, v = (to(x).unflatten(2, (4, 16)) for to in (self.to_q, self.to_k, self.to_v))
        q, k = (y.split([12, 4], -1) for y in (self.norm(q), self.norm(k)))
        q, k = (torch.cat([y * cos + rotate_half(y) * sin, rest], -1) for y, rest in (q, k))
        x = x + functional.scaled_dot_product_attention(*(y.transpose(1, 2) for y in (q, k, v))).transpose(
            1, 2
        ).flatten(2)
        value, gate = self.up(x).chunk(2, -1)
        return x + self.down(value * functional.silu(gate))


class Decoder(nn.Module):
    """Each sample shifts its pixels' positions, and so has angles of its own."""

    def __init__(self):
        super().__init__()
        self.proj_in, self.block, self.register = nn.Linear(2, 64), Block(), nn.Parameter(torch.randn(1, 1, 64))

    def forward(self, z):
        tokens, (batch, _, height, width) = z.flatten(2).mT, z.shape
        grid = torch.stack(torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy"), -1).flatten(0, 1)
        positions = functional.pad(grid + tokens, (0, 0, 0, 1))
        angles = (positions[..., None] * torch.tensor([1, 0.3, 0.1])).flatten(2).tile(2).unsqueeze(2)
        x = torch.cat([self.proj_in(tokens), self.register.expand(batch, -1, -1)], 1)
        return self.block(x, angles.cos(), angles.sin())[:, :-1].mT.unflatten(2, (height, width))


@pytest.fixture(scope="module")
def decoder():
    torch.manual_seed(0)
    module = randomised(Decoder())
    return module, jaxvae.translate(module, random(2, 3, 4, 2))


def test_a_decoder_gets_both_calls_and_keeps_its_names(decoder):
    module, model = decoder
    assert inspect.getsource(test_transformer_kernels.Block) in source_of(model)
    assert state_dict(model).keys() == module.state_dict().keys()
    assert_passes_ruff(source_of(model))


def test_its_result_and_gradient_on_a_mesh_that_divides_nothing(decoder):
    (module, model), z = decoder, random(3, 5, 3, 2)
    sharded = jaxvae.shard(model, reference.mesh(batch=2, height=3))
    leaf = reference.to_torch(z).requires_grad_()
    expected = module(leaf)
    (gradient,) = torch.autograd.grad(expected.square().sum(), leaf)
    y, pull_back = jax.vjp(sharded, z)
    assert_exact(y, reference.from_torch(expected.detach()))
    assert_exact(pull_back(2 * y)[0], reference.from_torch(gradient))


def attention(embed=None, embed_keys=None, **options):
    """Returns attention among pixels, whose `embed(m, x, angles)` gets (batch, heads, tokens, 4) and (tokens, 2)."""

    def forward(m, x):
        q = x.flatten(2).mT.unflatten(2, (2, 4)).transpose(1, 2)
        angles = torch.arange(q.shape[2])[:, None] * torch.tensor([1, 0.3])
        queries, keys = (embed or rotated)(m, q, angles), (embed_keys or embed or rotated)(m, q.flip(3), angles)
        return functional.scaled_dot_product_attention(queries, keys, q, **options).mT.reshape(x.shape)

    return forward


def rotated(m, x, angles, *, gain=None, eps=None, sin=torch.sin, sign=1):
    first, second = functional.rms_norm(x, [4], gain, eps).chunk(2, 3)
    cos, sin = angles.cos(), sin(angles).view(1, 1, -1, 2)
    return torch.cat([first * cos - second * sin, cos * second + sign * sin * first], 3)


def gated(combine):
    return lambda m, x: combine(m.up(x.movedim(1, -1))).movedim(-1, 1)


def with_parts(forward):
    torch.manual_seed(0)
    return Apply(forward, up=nn.Linear(8, 6, bias=False), gain=nn.Parameter(torch.rand(4)))


def calls(forward):
    """Returns the code of a translation's statements. Only they are made, which spares compiling the model."""
    module = with_parts(forward)
    moves, run = channel_rule(module), lambda module, x: module(x)
    job = Job(Reference(module, run, moves), [example_tensor(random(2, 3, 5, 8), moves)])
    return str([(each.template, each.wrapper) for each in Translator(module).network(job, run).program.statements])


def test_another_spelling_with_angles_that_the_samples_share():
    module, x = with_parts(attention()), random(1, 5, 4, 8)
    model = jaxvae.translate(module, random(2, 3, 5, 8))
    assert "nn.rotary_attention(" in source_of(model)
    assert_exact(jax.jit(model)(x), in_torch(module, x))


NO_ROTARY_ATTENTION = {
    "a gain": attention(lambda m, *args: rotated(m, *args, gain=m.gain)),
    "a sine of other angles": attention(lambda *args: rotated(*args, sin=lambda angles: (2 * angles).sin())),
    "a wrong sign": attention(lambda *args: rotated(*args, sign=-1)),
    "keys with other angles": attention(embed_keys=lambda m, x, angles: rotated(m, x, -angles)),
    "keys with another epsilon": attention(embed_keys=lambda *args: rotated(*args, eps=0.1)),
    "another scale": attention(scale=1.0),
    "a mask": attention(is_causal=True),
}


@pytest.mark.parametrize("forward", NO_ROTARY_ATTENTION.values(), ids=NO_ROTARY_ATTENTION)
def test_attention_that_the_kernel_would_get_wrong(forward):
    code = calls(forward)
    assert "jnp.cos" in code and "rotary_attention" not in code


def test_a_gate_that_comes_first_streams():
    module, x = with_parts(gated(lambda h: functional.silu(h[..., :3]) * h[..., 3:])), random(1, 3, 2, 2, 8)
    model = jaxvae.translate(module, random(2, 2, 2, 3, 8))
    assert "nn.swiglu_with(self.up, gate_first=True)" in source_of(model)
    assert_exact(np.concatenate(reference.stream(jaxvae.stream(model), x, [1, 2]), 1), in_torch(module, x))


def test_a_block_that_is_gated_in_two_ways():
    def forward(m, x):
        value, gate = m.halves(x.movedim(1, -1))
        gate, value = m.halves(value * functional.silu(gate))
        return (value * functional.silu(gate)).movedim(-1, 1)

    module, x = Apply(forward, halves=Apply(lambda m, x: m.up(x).chunk(2, -1), up=nn.Linear(4, 8))), random(2, 3, 5, 4)
    assert_exact(jax.jit(jaxvae.translate(module, x))(x), in_torch(module, x))


NO_SWIGLU = {
    "a product that is read again": lambda h: h[..., :3] * functional.silu(h[..., 3:]) + h.mean(),
    "one half twice": lambda h: h[..., :3] * functional.silu(h[..., :3]),
}


@pytest.mark.parametrize("combine", NO_SWIGLU.values(), ids=NO_SWIGLU)
def test_gating_that_is_left_as_it_is(combine):
    code = calls(gated(combine))
    assert "silu" in code and "swiglu_with" not in code
