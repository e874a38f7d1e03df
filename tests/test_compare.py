"""`compare` on models of a user's own: it passes a right port, and locates and explains a wrong one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from torch.nn import functional
from torch.nn.utils import parametrizations

from jaxvae import nn
from jaxvae.checkpoints import load_state_dict
from jaxvae.testing import assert_parity, compare
from tests import reference

X = reference.random(2, 8, 12, 3)


class TorchBlock(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.GroupNorm(2, 4, eps=1e-5)
        self.conv = parametrizations.weight_norm(torch.nn.Conv2d(4, 4, 3, padding=1, padding_mode="replicate"))

    def forward(self, x):
        return x + self.conv(functional.silu(self.norm(x)))


class TorchNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.down = torch.nn.Conv2d(3, 4, 3, 2, padding=1)
        self.bn = torch.nn.BatchNorm2d(4)
        self.block = TorchBlock()
        self.mix = torch.nn.Linear(4, 4)
        self.attention = torch.nn.MultiheadAttention(4, 2, batch_first=True)
        self.up = torch.nn.ConvTranspose2d(4, 8, 2, 2)
        self.head = torch.nn.Sequential(torch.nn.Conv2d(8, 8, 1), torch.nn.ReLU(inplace=True), torch.nn.PixelShuffle(2))

    def forward(self, x):
        x = self.block(self.bn(self.down(x)))
        tokens = self.mix(functional.gelu(x).flatten(2).transpose(1, 2))
        tokens = self.attention(tokens, tokens, tokens)[0]
        return self.head(self.up(x + tokens.transpose(1, 2).reshape(x.shape)))


class Block(nnx.Module):
    def __init__(self, rngs, epsilon=1e-5, groups=2, padding_mode="replicate", skip=1):
        self.norm = nn.GroupNorm(4, groups, epsilon=epsilon, silu=True)
        self.conv = nn.Conv(4, 4, (3, 3), padding_mode=padding_mode, rngs=rngs)
        self.skip = skip

    def __call__(self, x):
        return self.skip * x + self.conv(self.norm(x))


def shuffle(x, order=(0, 1, 4, 2, 5, 3)):
    batch, height, width, _ = x.shape
    return x.reshape(batch, height, width, -1, 2, 2).transpose(order).reshape(batch, 2 * height, 2 * width, -1)


def exact_gelu(x):
    return jax.nn.gelu(x, approximate=False)


class Net(nnx.Module):
    """The port. Each keyword is a place for a mistake."""

    def __init__(self, padding=1, activation=exact_gelu, heads=2, last=shuffle, **block):
        rngs = nnx.Rngs(0)
        self.down = nnx.Conv(3, 4, (3, 3), 2, padding=padding, rngs=rngs)
        self.bn = nnx.BatchNorm(4, use_running_average=True, rngs=rngs)
        self.block = Block(rngs, **block)
        self.mix = nnx.Linear(4, 4, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(heads, 4, decode=False, rngs=rngs)
        self.up = nnx.ConvTranspose(4, 8, (2, 2), 2, rngs=rngs)
        self.head = nn.Chain(nn.Conv(8, 8, (1, 1), rngs=rngs), jax.nn.relu, last)
        self.activation = activation

    def __call__(self, x):
        x = self.block(self.bn(self.down(x)))
        tokens = self.attention(self.mix(self.activation(x).reshape(len(x), -1, 4)))
        return self.head(self.up(x + tokens.reshape(x.shape)))


def randomised(module):
    """Fresh gains, biases and statistics are 1 and 0, and would hide mistakes."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(-0.8, 0.8, generator=generator).add_(1.0 if name.endswith("running_var") else 0.0)
    return module


@functools.cache
def torch_net():
    return randomised(TorchNet())


def ported(spoil=None, **settings):
    model = Net(**settings)
    load_state_dict(model, torch_net())
    if spoil:
        path, change = spoil
        variable = functools.reduce(getattr, path.split("."), model)
        variable.set_value(jnp.asarray(change(np.asarray(variable[...]))))
    return model


def test_a_right_port_agrees_in_every_layer_and_gradient():
    before = {name: tensor.clone() for name, tensor in torch_net().state_dict().items()}
    report = compare(ported(), torch_net(), X, every_block=True, gradients=True)
    assert report.ok and not report.hints and not report.weights
    layers = "down bn block.norm block.conv block mix attention up head.0 head.1 head.2 head"
    assert list(report.blocks) == layers.split() and max(report.blocks.values()) < 1e-5
    order = list(report.gradients)
    assert {"block.conv.weight", "attention.key.weight"} < set(order) and "bn.running_mean" not in order
    assert order[0].startswith("head.0.") and order[-1] == "input"

    torch.testing.assert_close(torch_net().state_dict(), before, rtol=0, atol=0)
    assert torch_net().training and all(parameter.grad is None for parameter in torch_net().parameters())
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in torch_net().modules())


def slow(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.slow)


MISTAKES = [
    pytest.param({"spoil": ("mix.kernel", np.transpose)}, "mix", "mix.weight is transposed", id="transposed"),
    pytest.param({"spoil": ("up.kernel", lambda k: k[::-1, ::-1])}, "up", "up.weight is flipped", id="flipped"),
    pytest.param({"spoil": ("down.kernel", lambda k: k.swapaxes(0, 1))}, "down", "rows and columns", id="axes"),
    pytest.param({"spoil": ("bn.var", np.ones_like)}, "bn", "running_var is all 1", id="not loaded"),
    pytest.param({"spoil": ("block.norm.scale", lambda s: s + 1)}, "block.norm", "PyTorch's plus 1", id="offset"),
    pytest.param({"epsilon": 1e-2}, "block.norm", "behaves like eps=0.01", id="epsilon"),
    pytest.param({"padding_mode": "zeros"}, "block.conv", "like padding_mode='zeros'", id="padding mode"),
    slow({"padding": "SAME"}, "down", 'pads as "SAME" does', id="SAME"),
    slow({"groups": 4}, "block.norm", "behaves like num_groups=4", id="groups"),
    slow({"heads": 1}, "attention", "behaves like num_heads=1", id="heads"),
    slow({"activation": jax.nn.silu}, "mix", "applies silu where PyTorch applies gelu(approximate=False)", id="act"),
    slow({"last": lambda x: jnp.tanh(shuffle(x))}, "head.2", "applies tanh where PyTorch applies no", id="extra"),
    slow({"skip": 0}, "block", "PyTorch adds the input", id="shortcut"),
    slow({"last": lambda x: shuffle(x, (0, 1, 5, 2, 4, 3))}, "head.2", "in another order", id="shuffle"),
    slow({"last": lambda x: shuffle(x)[:, 1:]}, "head.2", "The shapes differ", id="crop"),
    slow({"last": lambda x: shuffle(x) / 2}, "head.2", "0.5 times PyTorch's", id="factor"),
]


@pytest.mark.parametrize(("mistake", "layer", "why"), MISTAKES)
def test_a_planted_mistake_is_located_and_explained(mistake, layer, why):
    report = compare(ported(**mistake), torch_net(), X)
    assert report.first_difference == layer
    assert why in " ".join(report.hints)


@pytest.mark.slow
def test_flaxs_default_gelu_is_found_even_where_it_starts_within_the_tolerance():
    report = compare(ported(activation=jax.nn.gelu), torch_net(), X, tolerance=1e-5)
    assert "gelu(approximate=True) where PyTorch applies gelu(approximate=False)" in " ".join(report.hints)


@pytest.mark.slow
def test_a_mistake_in_the_backward_pass_alone_is_located_from_a_mesh():
    model = ported(activation=lambda x: jax.lax.stop_gradient(exact_gelu(x)))
    report = compare(model, torch_net(), X, gradients=True, mesh=reference.mesh(height=2))
    assert report.outputs["output"] < 1e-5 and report.gradients["mix.weight"] < 1e-5
    assert report.first_difference.startswith("block.conv.") and "stop_gradient" in str(report)


def test_settings_that_leave_the_outputs_equal_are_still_named():
    module = randomised(torch.nn.Sequential(torch.nn.BatchNorm2d(3), torch.nn.GroupNorm(1, 3)))
    model = nn.Chain(nnx.BatchNorm(3, rngs=nnx.Rngs(0)), nn.GroupNorm(3, 1))
    load_state_dict(model, module)
    report = compare(model, module, 10 * X)
    assert report.ok and report.hints[0] == "1 has epsilon=1e-06, but PyTorch's has eps=1e-05."
    assert "model.eval()" in report.hints[1] and not model.layers[0].fn.use_running_average


class Padded(torch.nn.Module):
    """The usual way to write a causal convolution in PyTorch."""

    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv3d(3, 3, 3)

    def forward(self, x):
        return self.conv(functional.pad(x, (1, 1, 1, 1, 2, 0), mode="replicate"))


@pytest.mark.parametrize(
    ("conv", "why"),
    [
        (functools.partial(nn.CausalConv, padding_mode="replicate"), "the first 2 of 5 frames"),
        slow(functools.partial(nn.Conv, padding_mode="replicate"), "frames come 1 earlier", id="not causal"),
    ],
)
def test_a_renamed_layer_is_paired_with_the_module_that_pads_for_it(conv, why):
    module = randomised(torch.nn.Sequential(torch.nn.Tanh(), Padded()))
    model = nn.Chain(jnp.tanh, causal=conv(3, 3, (3, 3, 3), rngs=nnx.Rngs(0)))
    rename = {"1.conv.weight": "causal.weight", "1.conv.bias": "causal.bias"}.__getitem__
    load_state_dict(model, module, rename=rename)
    report = compare(model, module, reference.random(1, 5, 4, 6, 3), rename=rename)
    assert report.first_difference == "causal" and why in " ".join(report.hints)


def test_a_weightless_layer_is_paired_by_its_kind_even_in_a_compiled_module():
    module = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.AvgPool2d(3, 2, 1, count_include_pad=False))
    model = nn.Chain(jnp.tanh, pool=nn.AvgPool((3, 3), 2, padding=1))
    report = compare(model, torch.compile(module, backend="eager"), X)
    assert report.first_difference == "pool" and "like count_include_pad=True" in report.hints[0]


class TorchTwice(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.linear = torch.nn.Embedding(5, 3), torch.nn.Linear(3, 3)

    def forward(self, x, labels):
        first = self.linear(x + self.embed(labels))
        return {"first": first, "second": self.linear(first.tanh()), "more": x}


class Twice(nnx.Module):
    def __init__(self):
        self.embed, self.linear = nnx.Embed(5, 3, rngs=nnx.Rngs(0)), nnx.Linear(3, 3, rngs=nnx.Rngs(0))

    def __call__(self, x, labels):
        first = self.linear(x + self.embed(labels))
        return {"second": self.linear(first), "first": first}


def test_several_inputs_and_outputs_and_a_layer_used_twice():
    module, model = randomised(TorchTwice()), Twice()
    load_state_dict(model, module)
    report = compare(model, module, (reference.random(2, 4, 3), np.array([[0, 1, 2, 3], [4, 3, 2, 1]])))
    assert report.outputs["output.first"] < 1e-6 and report.first_difference == "linear (call 2)"
    assert "applies no activation where PyTorch applies tanh" in report.hints[1] and "output.more" in report.hints[-1]


def test_models_whose_tensors_do_not_match_are_still_compared():
    module = torch.nn.Sequential(torch.nn.Linear(3, 3, bias=False), torch.nn.Tanh())
    model = nn.Chain(nnx.Linear(3, 3, rngs=nnx.Rngs(0)), jnp.tanh)
    report = compare(model, module, X, torch_x=X)
    assert report.first_difference == "0" and "weights were not compared" in report.hints[-1]
    model.layers[0].fn.kernel.set_value(jnp.asarray(module[0].weight.detach().numpy().T))
    assert_parity(model, module, X, torch_x=torch.tensor(X), gradients=True)


def test_a_report_reads_in_a_terminal_and_in_a_notebook():
    report = compare(ported(spoil=("mix.kernel", np.transpose)), torch_net(), X)
    lines = str(report).splitlines()
    assert lines[0].startswith("The models differ: output") and repr(report) == str(report)
    assert [line[:6] for line in lines[-3:]] == ["   blo", "-> mix", "   att"]
    page = report._repr_html_()
    assert "<details open>" in page and "<b>mix</b>" in page and page.count("<tr>") == len(report.blocks)


def test_mistakes_of_the_caller():
    with pytest.raises(ValueError, match="x is missing"):
        compare(ported(), torch_net())
    with pytest.raises(ValueError, match="x is a PyTorch tensor"):
        compare(ported(), torch_net(), torch.zeros(1, 3, 8, 8))
    with pytest.raises(ValueError, match=r"\['mehs'\] are unknown; choose among \('mesh'"):
        compare(ported(), torch_net(), X, mehs=None)
