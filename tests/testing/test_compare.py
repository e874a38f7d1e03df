"""`compare` on models of a user's own: it passes a right port, and locates and explains a wrong one."""

import dataclasses
import functools
import threading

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
def test_flaxs_default_gelu_is_found():
    report = compare(ported(activation=jax.nn.gelu), torch_net(), X)
    assert not report.ok
    assert "gelu(approximate=True) where PyTorch applies gelu(approximate=False)" in " ".join(report.hints)


@pytest.mark.slow
def test_a_mistake_in_the_backward_pass_alone_is_located_from_a_mesh():
    model = ported(activation=lambda x: jax.lax.stop_gradient(exact_gelu(x)))
    report = compare(model, torch_net(), X, gradients=True, mesh=reference.mesh(height=2))
    assert report.outputs["output"] < 1e-5 and report.gradients["mix.weight"] < 1e-5
    assert report.first_difference.startswith("block.conv.") and "stop_gradient" in str(report)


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
    with pytest.raises(ValueError, match="tolerance=nan must be a finite number"):
        compare(ported(), torch_net(), X, tolerance=float("nan"))
    with pytest.raises(ValueError, match=r"\['mehs'\] are unknown; choose among \('mesh'"):
        compare(ported(), torch_net(), X, mehs=None)


def linear_pair(torch_forward=None, flax_call=None, features=4):
    """A linear layer in both libraries, with the same weights. Each function takes the layer and the input."""

    class TorchLinear(torch.nn.Linear):
        def forward(self, x):
            return torch_forward(super().forward, x) if torch_forward else super().forward(x)

    class Linear(nnx.Linear):
        def __call__(self, x):
            return flax_call(super().__call__, x) if flax_call else super().__call__(x)

    module, model = randomised(TorchLinear(features, features)), Linear(features, features, rngs=nnx.Rngs(0))
    load_state_dict(model, module)
    return model, module


ROWS = reference.random(2, 3, 4)


@dataclasses.dataclass
class Extras:
    logvar: object


@pytest.mark.parametrize(
    ("theirs", "ours", "name", "why"),
    [
        (lambda f, x: (f(x), x.exp()), None, "output.1", "PyTorch gives output.1, which the Flax model does not"),
        (None, lambda f, x: (f(x), x), "output.1", "The Flax model gives output.1, which PyTorch does not"),
        (lambda f, x: {"y": f(x), "kl": x}, lambda f, x: {"y": f(x)}, "output.kl", "PyTorch gives output.kl"),
        (lambda f, x: (f(x), x), lambda f, x: (f(x), None), "output.1", "PyTorch gives output.1"),
        (lambda f, x: (f(x), Extras(x)), None, "output.1.logvar", "PyTorch gives output.1.logvar"),
        (lambda f, x: (f(x), torch.distributions.Normal(x, 1)), None, "output.1.loc", "output.1.loc, output.1.scale"),
        (lambda f, x: (f(x), x.sum().item()), None, "output.1", "PyTorch gives output.1"),
        (lambda f, x: f(x)[..., :1], lambda f, x: f(x)[..., 0], "output", "(2, 3) in Flax, but (2, 3, 1) in PyTorch"),
        (None, lambda f, x: f(x).swapaxes(0, 1), "output", "(3, 2, 4) in Flax, but (2, 3, 4) in PyTorch"),
        (None, lambda f, x: f(x).swapaxes(1, 2), "output", "(2, 4, 3) in Flax, but (2, 3, 4) in PyTorch"),
        (lambda f, x: f(x) + 1j * x, lambda f, x: f(x) - 1j * x, "output.imag", ""),
        (lambda f, x: (x > 0) + 10**8, lambda f, x: (x < 0) + 10**8, "output", ""),
    ],
    ids=[
        *("missing", "extra", "missing key", "None", "in a dataclass", "in an object", "a number"),
        *("unit axis", "sequence first", "channels second", "imaginary part", "large integers"),
    ],
)
@pytest.mark.filterwarnings("ignore:Casting complex values")
def test_an_output_that_is_missing_extra_or_misshapen_fails(theirs, ours, name, why):
    report = compare(*linear_pair(theirs, ours), ROWS)
    assert report.first_difference == name and why in " ".join(report.hints)


def test_a_missing_output_fails_at_any_tolerance_until_pytorch_drops_it_too():
    model, module = linear_pair(lambda f, x: (f(x), x.exp()))
    with pytest.raises(AssertionError, match="register_forward_hook"):
        assert_parity(model, module, ROWS, tolerance=1e9)
    module.register_forward_hook(lambda _, inputs, outputs: outputs[0])
    assert_parity(model, module, ROWS)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (lambda f, x: (f(x), x), lambda f, x: {"mean": f(x), "logvar": x}),
        (lambda f, x: (f(x), None, x, -x), lambda f, x: (f(x), x, -x)),
        (lambda f, x: (f(x), f(x).argmax(-1), 0.1), lambda f, x: (f(x), f(x).argmax(-1), 0.1)),
        (lambda f, x: f(x).masked_fill(x > 0, -np.inf), lambda f, x: jnp.where(x > 0, -np.inf, f(x))),
    ],
    ids=["a dict in its own order", "None", "integers and numbers", "infinities"],
)
def test_the_same_outputs_in_another_container_pass(theirs, ours):
    assert_parity(*linear_pair(theirs, ours), ROWS, gradients=True)


@pytest.mark.parametrize("tolerance", [None, 1e9])
def test_a_batch_norm_in_training_mode_fails_and_is_left_as_it_was(tolerance):
    module, model = randomised(torch.nn.BatchNorm2d(3)), nnx.BatchNorm(3, rngs=nnx.Rngs(0))
    load_state_dict(model, module)
    report = compare(model, module, X, tolerance=tolerance)
    assert not report.ok and "model.eval()" in report.hints[0]
    np.testing.assert_array_equal(model.mean[...], module.running_mean)
    assert module.training and not model.use_running_average
    model.eval()
    assert_parity(model, module, X, tolerance=tolerance)


@pytest.mark.parametrize(("rate", "ok"), [(0.5, False), (1e-7, False), (0, True)])
def test_dropout_in_training_mode_fails_even_if_it_happens_to_drop_nothing(rate, ok):
    report = compare(nn.Chain(nnx.Dropout(rate, rngs=nnx.Rngs(0))), torch.nn.Sequential(torch.nn.Dropout(rate)), X)
    assert report.ok == ok and ("model.eval()" in str(report)) != ok


def test_an_epsilon_that_this_input_does_not_show_fails():
    module, model = randomised(torch.nn.Sequential(torch.nn.GroupNorm(1, 3))), nn.Chain(nn.GroupNorm(3, 1))
    load_state_dict(model, module)
    report = compare(model, module, 10 * X)
    assert report.outputs["output"] < 1e-6 and report.first_difference == "0"
    assert report.hints == ("0 has epsilon=1e-06, but PyTorch's has eps=1e-05.",)
    assert compare(model, module, 10 * X, tolerance=1e-5).ok


def test_a_weight_that_this_input_does_not_reach_fails():
    module, model = randomised(torch.nn.Embedding(5, 3)), nnx.Embed(5, 3, rngs=nnx.Rngs(0))
    load_state_dict(model, module)
    model.embedding[4] = 0
    report = compare(model, module, np.array([[0, 1, 2]]))
    assert report.outputs == {"output": 0} and report.first_difference == "weight"


def test_a_mistake_under_1e_4_fails_where_pytorch_rounds_far_less():
    model, module = linear_pair(lambda f, x: functional.gelu(f(x)) + 6 * x, lambda f, x: jax.nn.gelu(f(x)) + 6 * x)
    report = compare(model, module, ROWS)
    assert report.tolerance < report.outputs["output"] < 1e-4 and not report.ok


def cancelling(mistake=1.0):
    """Both models lose three digits to an offset, each in its own way. PyTorch's code names float32."""
    return linear_pair(
        lambda f, x: (f(x.float() + 3000) - f(torch.full((4,), 3000.0))) @ torch.eye(4, dtype=torch.float32),
        lambda f, x: mistake * (f(x + 5000) - f(jnp.full(4, 5000.0))),
    )


def test_an_error_that_pytorchs_own_rounding_explains_passes_and_a_larger_one_fails():
    model, module = cancelling()
    before = [(parameter.data_ptr(), parameter.dtype) for parameter in module.parameters()]
    report = compare(model, module, ROWS)
    assert report.ok and 1e-4 < report.outputs["output"] <= report.tolerance < 3e-3
    assert [(parameter.data_ptr(), parameter.dtype) for parameter in module.parameters()] == before
    assert torch.get_default_dtype() == torch.float32
    assert not compare(*cancelling(1.005), ROWS).ok
    assert not compare(model, module, ROWS, tolerance=1e-4).ok


@pytest.mark.parametrize(("offset", "ok"), [(400, True), (40_000, False)])
def test_the_flax_model_may_round_worse_than_pytorch_but_only_up_to_1e_4(offset, ok):
    report = compare(*linear_pair(None, lambda f, x: f(x + offset) - f(jnp.full(4, offset)) + f(0 * x)), ROWS)
    assert report.ok == ok and report.outputs["output"] > 1e-5


def test_noise_in_pytorch_is_not_taken_for_its_rounding():
    report = compare(*linear_pair(lambda f, x: f(x) + 1e-4 * torch.randn_like(x)), ROWS)
    assert not report.ok and "another result each time" in report.hints[-1]


def test_a_jump_in_pytorch_is_not_taken_for_its_rounding():
    report = compare(*linear_pair(lambda f, x: f(x) + (x + 1e-10 > x), lambda f, x: 1.1 * f(x)), ROWS)
    assert not report.ok and "too far to excuse" in report.hints[-1]


def test_a_module_that_cannot_be_copied_fails_with_the_way_out():
    model, module = cancelling()
    module.lock = threading.Lock()
    report = compare(model, module, ROWS)
    assert not report.ok and "Pass tolerance=" in report.hints[-1] and "lock" in report.hints[-1]


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
def test_the_older_weight_norm_and_a_compiled_module_run_in_float64():
    model, module = cancelling()
    assert_parity(model, torch.compile(torch.nn.utils.weight_norm(module), backend="eager"), ROWS, gradients=True)


def test_pytorch_in_half_precision_does_not_loosen_the_limit_for_a_float32_port():
    model, module = linear_pair()
    assert compare(model, module.bfloat16(), ROWS).outputs["output"] < 1e-6
    model, module = linear_pair(None, lambda f, x: 1.001 * f(x))
    assert not compare(model, module.bfloat16(), ROWS).ok
    assert module.weight.dtype == torch.bfloat16


def test_autocasting_round_the_call_does_not_loosen_the_limit():
    with torch.autocast("cpu", torch.bfloat16):
        assert compare(*linear_pair(), ROWS).outputs["output"] < 1e-6


@pytest.mark.parametrize(("dtype", "mistake"), [("bfloat16", 1.05), ("float16", 1.01)])
def test_half_precision_is_held_to_pytorchs_own_error_in_it(dtype, mistake):
    module = randomised(torch.nn.Sequential(torch.nn.Conv3d(3, 8, 1), torch.nn.AvgPool3d(2), torch.nn.Conv3d(8, 3, 1)))
    for factor in (1, mistake):
        first, last = (nnx.Conv(*sizes, (1, 1, 1), dtype=dtype, rngs=nnx.Rngs(0)) for sizes in ((3, 8), (8, 3)))
        model = nn.Chain(first, nn.AvgPool((2, 2, 2)), last, functools.partial(jnp.multiply, factor))
        load_state_dict(model, module)
        assert compare(model, module, reference.random(2, 4, 4, 6, 3), gradients=True).ok == (factor == 1)


def test_one_output_in_half_precision_does_not_loosen_the_limit_for_another():
    pair = linear_pair(lambda f, x: (f(x), f(x)), lambda f, x: (f(x).astype(jnp.bfloat16), 1.001 * f(x)))
    assert compare(*pair, ROWS).first_difference == "output.1"


def test_a_float32_output_may_pass_through_half_precision_only_if_pytorchs_does():
    model, module = linear_pair(None, lambda f, x: f(x).astype(jnp.float32))
    model.dtype = jnp.bfloat16
    assert not compare(model, module, ROWS).ok
    assert compare(model, module.bfloat16(), ROWS).ok


class TorchBranches(torch.nn.Module):
    """The norm undoes the scale, so its gradient is zero but for rounding. That of the faint branch is only small."""

    def __init__(self):
        super().__init__()
        self.scale, self.faint = torch.nn.PReLU(), torch.nn.Linear(4, 4)
        self.main = torch.nn.Linear(4, 4)

    def forward(self, x):
        return self.main(functional.normalize(self.scale.weight * x, dim=-1)) + 1e-8 * self.faint(x)


class Branches(nnx.Module):
    def __init__(self, faint=lambda y: y, kind=nnx.Param):
        self.scale, self.through = nnx.Dict(weight=kind(jnp.ones(1))), faint
        self.faint, self.main = (nnx.Linear(4, 4, rngs=nnx.Rngs(0)) for _ in range(2))

    def __call__(self, x):
        scaled = self.scale["weight"][...] * x
        unit = scaled * jax.lax.rsqrt(jnp.square(scaled).sum(-1, keepdims=True))
        return self.main(unit) + 1e-8 * self.through(self.faint(x))


def test_a_tiny_gradient_passes_if_it_is_rounding_and_fails_if_it_is_lost():
    module, reports = randomised(TorchBranches()), []
    for model in (Branches(), Branches(jax.lax.stop_gradient)):
        load_state_dict(model, module)
        reports.append(compare(model, module, ROWS, gradients=True))
    assert reports[0].ok and reports[0].gradients["scale.weight"] > 1e-2
    assert reports[1].first_difference.startswith("faint.")


def test_a_gradient_that_jumps_because_one_value_is_rounded_across_a_kink_passes():
    kink = float(ROWS[0, 0, 0])
    just_below = float(np.nextafter(ROWS[0, 0, 0], np.float32(0)))
    pair = linear_pair(lambda f, x: f((x - kink).relu()), lambda f, x: f(jax.nn.relu(x - just_below)))
    assert not compare(*pair, ROWS, gradients=True, tolerance=1e-2).ok
    assert_parity(*pair, ROWS, gradients=True)


def test_a_weight_that_pytorch_trains_and_flax_would_not_is_a_lost_gradient():
    model, module = linear_pair()
    model.bias = nnx.Variable(model.bias[...])
    assert compare(model, module, ROWS, gradients=True).first_difference == "bias"
    module.bias.requires_grad_(False)
    assert_parity(model, module, ROWS, gradients=True)


def test_gradients_that_cannot_be_paired_are_not_passed_over():
    model, module = linear_pair()
    named, module = nnx.Sequential(jnp.tanh, model), torch.nn.Sequential(module)
    module.register_forward_pre_hook(lambda _, inputs: inputs[0].tanh())
    assert_parity(named, module, ROWS)
    with pytest.raises(ValueError, match=r"gradients of PyTorch's 0\.weight.*rename="):
        compare(named, module, ROWS, gradients=True)
