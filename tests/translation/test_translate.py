"""`translate` on small modules: what it writes, what it refuses, and that the result is an ordinary model."""

import copy
import runpy
import subprocess
import sys

import jax
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn
from torch.nn import functional

import jaxvae
from jaxvae.checkpoints import load_state_dict, state_dict
from jaxvae.translation import TranslationError, elementwise, in_torch_layout, source_of
from tests import reference
from tests.reference import assert_exact, random
from tests.translation.autoencoders import randomised
from tests.translation.checks import assert_passes_ruff
from tests.translation.networks import Apply, by_frame

PICTURE = random(2, 6, 8, 4)


def in_torch(module, x):
    return reference.from_torch(module(reference.to_torch(x)))


class CausalBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.GroupNorm(2, 4)
        self.conv = nn.utils.parametrizations.weight_norm(nn.Conv3d(4, 4, 3))

    def forward(self, x):
        h = by_frame(self.norm, x)
        h = h * torch.sigmoid(h)
        h = torch.cat([h[:, :, :1], h[:, :, :1], h], 2)
        return by_frame(nn.PixelUnshuffle(2), x + self.conv(functional.pad(h, (1, 1, 1, 1))))


@pytest.fixture(scope="module")
def causal(tmp_path_factory):
    torch.manual_seed(0)
    module, path = randomised(CausalBlock()), tmp_path_factory.mktemp("source") / "model.py"
    return module, jaxvae.translate(module, random(1, 3, 4, 6, 4), source=path), path


def test_what_people_write_by_hand_becomes_layers(causal):
    source = causal[2].read_text()
    assert source == source_of(causal[1])
    assert "self.norm = nn.GroupNorm(4, 2, epsilon=1e-05, silu=True, per_frame=True)" in source
    assert 'self.conv = nn.CausalConv(4, 4, 3, padding=1, time_padding_mode="replicate", rngs=rngs)' in source
    assert "nn.Residual(self.norm, self.conv), nn.PixelUnshuffle(2))" in source
    assert_passes_ruff(source)


def test_the_model_shards_and_streams(causal):
    (module, model, _), x = causal, random(2, 4, 10, 4, 4)
    step = jaxvae.stream(model, reference.mesh(height=3))
    assert_exact(np.concatenate(reference.stream(step, x, [1, 3]), 1), in_torch(module, x))


def test_the_file_takes_the_weights_and_gives_them_back(causal):
    module, model, path = causal
    again = runpy.run_path(str(path))["Model"](nnx.Rngs(1))
    load_state_dict(again, module)
    assert jax.tree.all(jax.tree.map(np.allclose, state_dict(again), state_dict(model)))
    assert state_dict(model, like=module).keys() == module.state_dict().keys()


@pytest.mark.slow
def test_the_file_runs_without_pytorch(causal):
    code = "import sys; sys.modules['torch'] = None; from flax import nnx; from model import Model; "
    code += "assert Model(nnx.Rngs(0))(__import__('numpy').ones((1, 2, 4, 4, 4))).shape == (1, 2, 2, 2, 16)"
    subprocess.run([sys.executable, "-c", f"import sys; sys.path += [{str(causal[2].parent)!r}]; {code}"], check=True)


def test_an_edited_file_is_kept(tmp_path):
    (path := tmp_path / "model.py").write_text("# mine")
    with pytest.raises(FileExistsError, match="your edits"):
        jaxvae.translate(nn.ReLU(), PICTURE, source=path)
    assert path.read_text() == "# mine"


def test_the_module_is_read_as_in_evaluation_and_left_as_it_was():
    module = randomised(nn.Sequential(nn.BatchNorm2d(4), nn.Dropout())).to(torch.bfloat16).train()
    before = copy.deepcopy(module.state_dict())
    model = jaxvae.translate(module, PICTURE)
    assert module.training and module[0].weight.dtype == torch.bfloat16
    assert all(torch.equal(before[name], x) for name, x in module.state_dict().items())
    assert_exact(model(PICTURE), in_torch(module.float().eval(), PICTURE))


def test_several_arguments_and_results_with_a_shared_layer():
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = self.second = nn.Conv2d(4, 4, 1)

        def forward(self, x, gain, condition):
            return {"y": self.second(self.first(x) * gain) + condition[:, :, None, None], "top": (x.amax((2, 3)),)}

    module = Pair()
    model = jaxvae.translate(module, (PICTURE, 3.0, random(2, 4)))
    x, condition = random(3, 5, 4, 4), random(3, 4)
    expected, actual = module(reference.to_torch(x), 3.0, torch.tensor(condition)), model(x, condition)
    assert_exact(actual["y"], reference.from_torch(expected["y"]))
    assert_exact(actual["top"][0], expected["top"][0])
    assert model.first is model.second
    with pytest.raises(ValueError, match="refuses an input with"):
        model(x, condition[:2])


BRANCHES = {
    "on parity": (lambda m, x: x + 1 if x.shape[2] % 2 else x - 1, (2, 7, 8, 4), (2, 10, 8, 4)),
    "on a large size": (lambda m, x: x + 1 if x.shape[2] > 100 else x - 1, (2, 101, 8, 4), (2, 100, 8, 4)),
    "on the area": (lambda m, x: x + 1 if x.shape[2] * x.shape[3] > 99 else x - 1, (2, 10, 10, 4), (2, 9, 11, 4)),
    "on one size": (lambda m, x: x + 1 if x.shape[2] == 5000 else x - 1, (2, 5000, 2, 4), (2, 10, 2, 4)),
    "on one sample": (lambda m, x: x + 1 if x.shape[0] == 1 else x - 1, (1, 6, 8, 4), (3, 6, 8, 4)),
    "on one row": (lambda m, x: x + 1 if x.shape[2] == 1 else x - 1, (2, 1, 8, 4), (2, 2, 8, 4)),
}


@pytest.mark.parametrize(("forward", "refused", "taken"), BRANCHES.values(), ids=BRANCHES)
def test_a_size_that_takes_another_branch_is_refused(forward, refused, taken):
    model = jaxvae.translate(Apply(forward), PICTURE)
    assert_exact(model(random(*taken)), random(*taken) - 1)
    with pytest.raises(ValueError, match="translate the module again with such an example"):
        model(random(*refused))


def test_a_branch_on_one_sample_can_be_had_with_such_an_example():
    model = jaxvae.translate(Apply(BRANCHES["on one sample"][0]), PICTURE[:1])
    assert_exact(model(random(1, 3, 5, 4)), random(1, 3, 5, 4) + 1)
    with pytest.raises(ValueError, match="batch = 1"):
        model(PICTURE)


def test_one_frame_is_checked_with_one_sample_and_with_several():
    module = Apply(lambda m, x: x + 1 if x.shape[0] > 1 and x.shape[2] == 1 else x - 1)
    with pytest.raises(ValueError, match="time = 2, 3, 4"):
        jaxvae.translate(module, random(1, 3, 4, 6, 2))(random(2, 1, 4, 6, 2))


def test_the_error_names_an_axis_that_the_code_fixes():
    module = Apply(lambda m, x: x + 1 if x.shape[2] // 2 * (x.shape[2] % 2) != 1 or x[0, 0].numel() % 3 else x - 1)
    with pytest.warns(UserWarning, match="fixes time at 3"):
        model = jaxvae.translate(module, random(2, 3, 4, 6, 2))
    with pytest.raises(ValueError, match="time = 3"):
        model(random(2, 4, 4, 5, 2))


LATE_CHANGES = {
    "a slice": lambda m, x: x[:, :, :3000] + 1,
    "a minimum": lambda m, x: x[:, :, : torch.sym_min(x.shape[2], 3000)] + 1,
    "a quotient": lambda m, x: x + x.shape[2] // 3000,
    "a remainder": lambda m, x: x + x.shape[2] % 3000,
    "a slice of all pixels": lambda m, x: x + x.flatten(2)[:, :, :6000].sum(2)[:, :, None, None],
    "a crop from the end": lambda m, x: x[:, :, -3000:] + 1,
}


@pytest.mark.parametrize("forward", LATE_CHANGES.values(), ids=LATE_CHANGES)
def test_code_that_acts_only_on_a_large_input_is_not_dropped(forward):
    model, x = jaxvae.translate(Apply(forward), PICTURE), random(2, 3001, 2, 4)
    try:
        y = model(x)
    except ValueError as error:
        assert "translate the module again" in str(error)
    else:
        assert_exact(y, in_torch(Apply(forward), x))


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_an_axis_too_short_for_a_fractional_factor_to_lengthen(mode):
    module, x = nn.Upsample(scale_factor=1.3, mode=mode), random(2, 3, 5, 4)
    model = jaxvae.translate(module, PICTURE)
    if mode == "nearest":  # PyTorch's own kernels disagree on it.
        with pytest.raises(ValueError, match="height = 4, 5, 6"):
            model(x)
    else:
        assert_exact(model(x), in_torch(module, x))


def test_a_branch_on_a_large_size_that_changes_nothing_is_no_limit():
    model = jaxvae.translate(Apply(lambda m, x: (x.contiguous() if x.shape[2] > 100 else x) * 2), PICTURE)
    assert_exact(model(random(2, 101, 2, 4)), 2 * random(2, 101, 2, 4))


def test_a_loop_over_frames_fixes_the_length_and_says_so():
    module, x = (
        Apply(lambda m, x: torch.stack([frame * i for i, frame in enumerate(x.unbind(2))], 2)),
        random(2, 3, 5, 4, 2),
    )
    with pytest.warns(UserWarning, match="fixes time at 3"):
        model = jaxvae.translate(module, random(2, 3, 4, 6, 2))
    assert_exact(model(x), in_torch(module, x))
    with pytest.raises(ValueError, match="time = 3"):
        model(random(2, 4, 4, 6, 2))


def test_integers_beyond_32_bits_are_kept_if_unread_and_refused_if_read():
    module = Apply(lambda m, x: x + 1)
    module.register_buffer("mask", 2 ** torch.arange(40))
    assert state_dict(jaxvae.translate(module, PICTURE), like=module)["mask"].tolist() == module.mask.tolist()
    module = Apply(lambda m, x: torch.where(x > 9, m.mask[-1], 0))
    module.register_buffer("mask", 2 ** torch.arange(40))
    with pytest.raises(TranslationError, match="beyond JAX's 32 bits"):
        jaxvae.translate(module, PICTURE)


def _changes_a_buffer(module, x):
    module.norm.running_mean += 1
    return x + module.norm.running_mean[:, None, None]


class Round(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.round())
    backward = staticmethod(lambda context, gradient: gradient)


REFUSED = {
    "a gradient of its own": (Apply(lambda m, x: 2 * Round.apply(x)), "calls Round, a torch.autograd.Function"),
    "a branch on values": (Apply(lambda m, x: x if x.sum() > 0 else -x), "cannot trace"),
    "a size from values": (Apply(lambda m, x: x[x > 0]), "depends on a tensor's values"),
    "noise": (Apply(lambda m, x: x + torch.randn_like(x)), "draws random numbers"),
    "a state": (Apply(_changes_a_buffer, norm=nn.BatchNorm2d(4)), "changes norm.running_mean"),
    "other code in an export": (Apply(lambda m, x: x * (1.001 if torch.compiler.is_exporting() else 1)), "is off by"),
}


@pytest.mark.parametrize(("module", "message"), REFUSED.values(), ids=REFUSED)
def test_what_cannot_be_exact_is_refused(module, message):
    with pytest.raises(TranslationError, match=message):
        jaxvae.translate(module, PICTURE)


def test_inference_mode_hides_no_gradient():
    with torch.inference_mode():
        module = Apply(lambda m, x: m.conv(x).clamp(0, 1), conv=nn.Conv2d(4, 4, 1))
        assert "jnp.where" in source_of(jaxvae.translate(module, PICTURE))
        module.fn = lambda m, x: Round.apply(m.conv(x))
        with pytest.raises(TranslationError, match="calls Round"):
            jaxvae.translate(module, PICTURE)
    with pytest.raises(TranslationError, match="calls Round"):
        jaxvae.translate(module, PICTURE)


def _with_kinks(m, x):
    """Rounded values, black pixels and still frames land exactly on these kinks."""
    return (
        *(x.clamp(-1, 1), x.clamp_min(0), x.clamp_max(0), x.clamp(1, -1), functional.hardtanh(x), x.abs()),
        *(functional.leaky_relu(x, 0.2), m.prelu(x), x.norm(dim=1), x.norm(p=1, dim=1), x.std(1)),
        torch.cdist(x.movedim(1, -1), torch.ones(3, 4)).sum(-1),
        x.clamp(torch.zeros_like(x), torch.ones_like(x)),
    )


def test_gradients_on_a_kink_are_pytorchs():
    module = Apply(_with_kinks, prelu=nn.PReLU())
    model = jaxvae.translate(module, PICTURE)
    x = np.broadcast_to(np.float32([-2, -1, 0, 0.5, 1, 2])[:, None], (2, 2, 6, 4))
    leaf = torch.tensor(x, requires_grad=True)
    gradients = jax.jit(jax.jacrev(lambda x: [y.sum() for y in model(x)]))(x)
    for actual, y in zip(gradients, module(leaf.movedim(-1, 1)), strict=True):
        np.testing.assert_allclose(actual, torch.autograd.grad(y.sum(), leaf, retain_graph=True)[0], atol=1e-5)


def test_a_hand_written_rms_norm_becomes_a_layer():
    assert "nn.RMSNorm(4" in source_of(jaxvae.translate(Apply(lambda m, x: functional.normalize(x) * 2.0), PICTURE))


class Shrink(nn.Module):
    def forward(self, x):
        return functional.hardshrink(x, 0.25)


def test_an_unknown_operation_is_named_with_its_module_and_line():
    line = Shrink.forward.__code__.co_firstlineno + 1
    with pytest.raises(
        TranslationError, match=rf"In 1 \(Shrink\), at line {line} of .*test_translate.py, aten.hardshrink"
    ):
        jaxvae.translate(nn.Sequential(nn.ReLU(), Shrink()), PICTURE)


def test_a_user_can_add_operations():
    module, x = Apply(lambda m, x: functional.hardshrink(x, 0.25).sort(2).values), random(3, 5, 4, 4)
    operations = {
        "aten.hardshrink": elementwise("jnp.where(jnp.abs({0}) > {1}, {0}, 0)"),
        "aten.sort": in_torch_layout("(jnp.sort({0}, {1}), jnp.argsort({0}, {1}))"),
    }
    assert_exact(jaxvae.translate(module, PICTURE, operations=operations)(x), in_torch(module, x))


@pytest.mark.parametrize("template", ["{0}", "jnp.where(jnp.abs({0}) > {1}, {0}, 0) * ({0}.shape[1] / 6)"])
def test_a_wrong_rule_is_caught_even_if_it_is_right_at_the_examples_size(template):
    with pytest.raises(TranslationError, match="is off by"):
        jaxvae.translate(Shrink(), PICTURE, operations={"aten.hardshrink": elementwise(template)})


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((PICTURE, nn.ReLU()), {}, "torch.nn.Module first"),
        ((nn.ReLU(), torch.ones(1, 4, 6, 8)), {}, "channels-last NumPy"),
        ((nn.ReLU(), [1.0]), {}, "must be a channels-last array"),
        ((nn.ReLU(), PICTURE[:0]), {}, "empty"),
        ((nn.ReLU(), PICTURE), {"operations": {"aten.relu": "jax.nn.relu({0})"}}, "must map names to rules"),
        ((nn.Conv2d(4, 4, 1, device="meta"), PICTURE), {}, "meta device"),
        ((nn.ReLU, PICTURE), {}, "the class ReLU"),
        ((nn.Conv2d(6, 4, 1), PICTURE), {}, r"(?s)gets as \(2, 4, 6, 8\).*must be channels-last"),
        ((nn.ReLU(), PICTURE), {"operations": {"aten.relu": elementwise("{0} * {1}")}}, "its arguments are input"),
    ],
)
def test_bad_arguments(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        jaxvae.translate(*arguments, **options)


@pytest.mark.parametrize("make", [elementwise, in_torch_layout])
def test_a_bad_template_is_refused(make):
    make("sum(y for y in map(lambda z: abs(z), [{0}]))")
    for template in ("jnp.abs({0}", "jnp.abs({x})", abs):
        with pytest.raises(ValueError, match="one Python expression"):
            make(template)
    with pytest.raises(ValueError, match="uses torch"):
        make("torch.abs({0})")


def test_a_missing_folder_is_refused_before_the_work(tmp_path):
    with pytest.raises(FileNotFoundError, match="is no folder"):
        jaxvae.translate(Shrink(), PICTURE, source=tmp_path / "missing" / "model.py")


NAMES = ['a"); raise SystemExit #', "two\nlines", "{0}{", "class", "chain", "__dunder", "né", "rngs", "it's\\"]


@pytest.mark.parametrize("name", NAMES)
def test_names_and_strings_stay_data(name):
    inner = type(name, (nn.Module,), {"forward": lambda self, x: self._modules[name](x) * self._parameters[name * 2]})()
    inner.add_module(name, nn.Conv2d(4, 4, 1))
    inner.register_parameter(name * 2, nn.Parameter(torch.rand(4, 1, 1)))
    module = Apply(lambda m, x: {name: m._modules[name](x)}, **{name: inner})
    model = jaxvae.translate(module, PICTURE)
    assert_exact(model(PICTURE)[name], reference.from_torch(inner(reference.to_torch(PICTURE))))
    assert state_dict(model).keys() == module.state_dict().keys()
    assert_passes_ruff(source_of(model))


def test_a_transformer_with_registers_attends_by_nn_attend():
    def forward(m, x):
        tokens = torch.cat([x.flatten(2).mT, m.registers.expand(x.shape[0], -1, -1)], 1)
        q, k, v = m.qkv(tokens).unflatten(2, (3, 2, 2)).permute(2, 0, 3, 1, 4)
        y = functional.scaled_dot_product_attention(q, k, v, scale=0.4).transpose(1, 2).flatten(2)
        return y[:, :-3].mT.reshape(x.shape)

    torch.manual_seed(0)
    module = Apply(forward, qkv=nn.Linear(4, 12), registers=nn.Parameter(torch.randn(1, 3, 4)))
    model, x = jaxvae.translate(module, PICTURE), random(1, 5, 4, 4)
    assert "nn.attend(" in source_of(model)
    assert_exact(jaxvae.shard(model, reference.mesh(height=2, width=2))(x), in_torch(module, x))
