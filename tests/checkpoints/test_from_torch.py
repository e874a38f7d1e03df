"""`from_torch` copies a module as it is found in the wild."""

import copy
import functools

import pytest
import torch
from flax import nnx

import jaxvae
from jaxvae.checkpoints import export_tensors
from tests import reference
from tests.checkpoints.layouts import assert_same_tensors, diffusers_skeleton


@pytest.fixture
def model():
    return copy.deepcopy(reference.tiny("wan2.1")[0])


def weights_of(model):
    return {name: tensor.float().numpy().copy() for name, tensor in model.state_dict().items()}


def test_a_half_precision_channels_last_module_in_training_is_copied(model):
    model = model.bfloat16().train().requires_grad_(True)
    model.decoder.conv_in.to(memory_format=torch.channels_last_3d)
    assert_same_tensors(dict(export_tensors(jaxvae.from_torch(model))), weights_of(model))
    assert model.training and model.dtype == torch.bfloat16


def test_the_copy_shares_no_memory(model):
    vae, before = jaxvae.from_torch(model), weights_of(model)
    for parameter in model.parameters():
        parameter.zero_()
    assert_same_tensors(dict(export_tensors(vae)), before)


def test_subclasses_and_wrappers_are_seen_through(model):
    model.__class__ = type("Mine", (type(model),), {})
    wrapped = torch.compile(torch.nn.DataParallel(model), backend="eager")
    assert_same_tensors(dict(export_tensors(jaxvae.from_torch(wrapped))), weights_of(model))


def test_modules_that_cannot_be_copied(model):
    with pytest.raises(ValueError, match=r"Got a Linear.*pipe\.vae"):
        jaxvae.from_torch(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="meta device"):
        jaxvae.from_torch(diffusers_skeleton(reference.config("wan2.1")))
    model.decoder.adapter = torch.nn.Linear(1, 1, bias=False)
    with pytest.raises(ValueError, match=r"1 unused: decoder\.adapter\.weight"):
        jaxvae.from_torch(model)
    with pytest.raises(ValueError, match="float8_e4m3fn"):
        jaxvae.from_torch(model.to(torch.float8_e4m3fn))


@pytest.fixture
def image_model():
    return copy.deepcopy(reference.tiny("sdxl")[0])


def seamless(model):
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Conv3d):
            layer.padding_mode = "circular"
    return model


@pytest.mark.slow
def test_a_seamless_model_wraps_round_on_a_mesh_too(image_model, tmp_path):
    x, z = reference.random(2, 10, 6, 3), reference.random(2, 5, 3, 4)
    plain = reference.torch_decode(image_model, z)
    vae, expected = jaxvae.from_torch(seamless(image_model)), reference.torch_decode(image_model, z)
    assert reference.relative_error(plain, expected) > 0.1
    reference.assert_exact(vae.decode(z, mesh=reference.mesh(height=2, width=2)), expected)
    reference.assert_exact(vae.encode(x).mean, reference.torch_encode(image_model, x)[0])
    with pytest.raises(ValueError, match=r"no place for that: decoder\.conv_in\.padding_mode"):
        jaxvae.save(vae, tmp_path)
    unchanged = jaxvae.models.build(vae.config, rngs=nnx.Rngs(0))  # This is the way out that the error gives.
    nnx.update(unchanged, nnx.state(vae))
    jaxvae.save(unchanged, tmp_path)
    assert_same_tensors(dict(export_tensors(jaxvae.load(tmp_path))), weights_of(image_model))


def test_a_model_that_a_patched_constructor_made_seamless(monkeypatch):
    constructor = functools.partialmethod(torch.nn.Conv2d.__init__, padding_mode="circular")
    monkeypatch.setattr(torch.nn.Conv2d, "__init__", constructor)
    model, z = reference.torch_model(reference.config("sdxl")), reference.random(2, 5, 3, 4)
    assert model.decoder.conv_in.padding_mode == "circular"
    reference.assert_exact(jaxvae.from_torch(model).decode(z), reference.torch_decode(model, z))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ltx-2", "cogvideox"])
def test_a_seamless_video_model(name):
    model, z = seamless(copy.deepcopy(reference.tiny(name)[0])), reference.random(1, 3, 2, 3, 4)
    reference.assert_exact(jaxvae.from_torch(model).decode(z), reference.torch_decode(model, z))


def test_a_convolution_that_pads_for_itself_is_not_made_seamless(model):
    with pytest.raises(ValueError, match=r"encoder\.conv_in\.padding_mode is 'circular', not 'zeros'"):
        jaxvae.from_torch(seamless(model))


class Processor:
    def __call__(self, attention, x, **_):
        return x


def with_stale_fused_weights(model):
    model.fuse_qkv_projections()
    model.decoder.mid_block.attentions[0].to_q.weight.zero_()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: setattr(m.decoder.conv_norm_out, "eps", 0.1), r"decoder\.conv_norm_out\.eps is 0\.1, not 1e-06"),
        (lambda m: setattr(m.decoder.conv_in, "dilation", (2, 2)), r"conv_in\.dilation is \(2, 2\)"),
        (lambda m: setattr(m.decoder, "conv_act", torch.nn.ReLU()), r"decoder\.conv_act is ReLU, not SiLU"),
        (lambda m: setattr(m.decoder.conv_in, "_conv_forward", max), r"conv_in\._conv_forward was replaced"),
        (lambda m: setattr(m, "decode", max), ": decode was replaced"),
        (lambda m: m.decoder.up_blocks[0].upsamplers.append(torch.nn.Tanh()), r"upsamplers\.1 was added"),
        (lambda m: m.decoder.conv_out.register_forward_hook(max), "has the hook max"),
        (lambda m: m.set_attn_processor(Processor()), "processor is Processor"),
        (lambda m: m.register_to_config(norm_num_groups=1), "num_groups is 2, not 1"),
        (with_stale_fused_weights, "to_qkv was fused from other weights"),
    ],
)
def test_other_changes_to_a_live_module_are_named(image_model, change, message):
    change(image_model)
    with pytest.raises(ValueError, match=message):
        jaxvae.from_torch(image_model)


def test_changes_that_leave_the_result_alone_are_taken(image_model, tmp_path):
    import accelerate

    expected = weights_of(image_model)
    image_model.fuse_qkv_projections()
    image_model.enable_slicing()
    image_model.enable_gradient_checkpointing()
    image_model.register_to_config(a_note="which the class does not read")
    image_model.config.scaling_factor = 0.25
    accelerate.hooks.add_hook_to_module(image_model.encoder, accelerate.hooks.ModelHook())
    image_model.decode = torch.compile(image_model.decode, backend="eager")
    image_model.decoder.conv_in = torch.nn.DataParallel(image_model.decoder.conv_in)
    image_model.decoder = torch.compile(image_model.decoder, backend="eager")
    vae = jaxvae.from_torch(image_model)
    assert vae.config.scaling_factor == 0.25
    assert_same_tensors(dict(export_tensors(vae)), expected)

    torch.save(image_model.state_dict(), tmp_path / "vae.pt")
    assert_same_tensors(dict(export_tensors(jaxvae.load(tmp_path / "vae.pt", config={"norm_num_groups": 2}))), expected)


def test_tiling_is_dropped_with_a_word(image_model):
    image_model.enable_tiling()
    with pytest.warns(UserWarning, match="tiling on"):
        jaxvae.from_torch(image_model)
