"""The adapter that stands in as `pipe.vae`."""

import copy
import inspect
import json
import pickle
import subprocess
import sys

import accelerate
import diffusers
import jax
import numpy as np
import pytest
import torch
from flax import nnx

import jaxvae
from jaxvae.diffusers import PipelineVAE
from jaxvae.diffusers._settings import tiles_of
from jaxvae.families import abstract_model
from tests import reference
from tests.reference import assert_exact

SIDES = ("height", "width")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def wan_pipeline(vae):
    """A real WanPipeline with a tiny transformer. It is given embeddings, so it needs no text encoder."""
    torch.manual_seed(0)
    transformer = diffusers.WanTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=12,
        in_channels=4,
        out_channels=4,
        text_dim=8,
        freq_dim=8,
        ffn_dim=16,
        num_layers=1,
        rope_max_seq_len=8,
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = diffusers.WanPipeline(None, None, vae, scheduler, transformer)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def sana_pipeline(vae):
    torch.manual_seed(0)
    heads = {"num_attention_heads": 2, "attention_head_dim": 12}
    cross = {"num_cross_attention_heads": 2, "cross_attention_head_dim": 12, "cross_attention_dim": 24}
    transformer = diffusers.SanaVideoTransformer3DModel(
        in_channels=4, out_channels=4, num_layers=1, caption_channels=8, rope_max_seq_len=8, **heads, **cross
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = diffusers.SanaVideoPipeline(None, None, vae, transformer, scheduler)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def generate(pipe, **arguments):
    generator = torch.Generator().manual_seed(1)
    embeddings = torch.randn(2, 3, 8, generator=generator).to(pipe._execution_device)
    video = pipe(
        prompt_embeds=embeddings,
        guidance_scale=1.0,
        height=32,
        width=64,
        num_inference_steps=2,
        generator=generator,
        output_type="np",
        **(arguments or {"num_frames": 5}),
    ).frames
    assert video.std() > 0.05 and np.isin(video, (0, 1)).mean() < 0.05
    return video


def test_a_wan_pipeline_gives_the_video_of_its_own_vae():
    theirs, ours = reference.tiny("wan2.1")
    pipe = wan_pipeline(theirs)
    expected = generate(pipe)
    pipe.vae = PipelineVAE(ours)
    assert_exact(generate(pipe.to("cpu")), expected)
    assert_exact(generate(wan_pipeline(PipelineVAE(ours))), expected)


def test_a_pipeline_that_tests_the_class_of_its_vae_denormalises():
    theirs, ours = reference.tiny("wan2.1")
    arguments = {"frames": 5, "use_resolution_binning": False, "prompt_attention_mask": torch.ones(2, 3)}
    actual, expected = (generate(sana_pipeline(vae), **arguments) for vae in (PipelineVAE(ours), theirs))
    assert_exact(actual, expected)


def test_a_pipeline_saves_it_takes_it_as_an_argument_and_hands_it_on(tmp_path):
    theirs, ours = reference.tiny("wan2.1")
    adapter, expected = PipelineVAE(ours), generate(wan_pipeline(theirs))
    wan_pipeline(adapter).save_pretrained(tmp_path)
    absent = {"tokenizer": None, "text_encoder": None}

    reloaded = diffusers.WanPipeline.from_pretrained(tmp_path, **absent)
    assert not isinstance(reloaded.vae, PipelineVAE)
    np.testing.assert_array_equal(generate(reloaded), expected)

    pipe = diffusers.WanPipeline.from_pretrained(tmp_path, vae=adapter, **absent)
    assert diffusers.WanVideoToVideoPipeline.from_pipe(pipe).vae is adapter
    assert_exact(generate(pipe), expected)


@pytest.mark.slow
def test_a_pipeline_may_offload_it():
    theirs, ours = reference.tiny("wan2.1")
    pipe, expected = wan_pipeline(PipelineVAE(ours)), generate(wan_pipeline(theirs))
    pipe.enable_model_cpu_offload(device="cpu")
    assert_exact(generate(pipe), expected)
    layer_by_layer = accelerate.cpu_offload(PipelineVAE(ours), "cpu")
    assert_exact(generate(wan_pipeline(layer_by_layer)), expected)


def test_slices_copies_and_pickles_give_the_same():
    theirs, ours = reference.tiny("wan2.1")
    adapter, x = PipelineVAE(ours), reference.to_torch(reference.random(2, 1, 8, 12, 3))
    assert adapter.enable_slicing() is None
    for each in (adapter, copy.deepcopy(adapter), pickle.loads(pickle.dumps(adapter))):
        assert each.use_slicing and isinstance(each, PipelineVAE) and isinstance(each, type(theirs))
        assert_exact(each(x).sample, theirs(x).sample)
    assert adapter.disable_slicing() is None


def test_a_mesh_decodes_for_a_pipeline():
    theirs, ours = reference.tiny("wan2.1")
    z = reference.to_torch(reference.random(2, 1, 4, 3, 4))
    (y,) = PipelineVAE(ours, mesh=reference.mesh(height=2)).decode(z, False)
    assert y.is_contiguous()
    assert_exact(y, theirs.decode(z).sample)


def test_encode_gives_diffusers_distribution():
    theirs, ours = reference.tiny("wan2.1")
    x = reference.to_torch(reference.random(2, 1, 8, 12, 3))
    actual, expected = PipelineVAE(ours).encode(x).latent_dist, theirs.encode(x).latent_dist
    assert_exact(actual.mode(), expected.mode())
    assert_exact(*(d.sample(torch.Generator().manual_seed(0)) for d in (actual, expected)))
    assert_exact(PipelineVAE(ours)._encode(x), theirs._encode(x))  # AnyFlow's pipelines call it.


def test_to_sets_the_dtype_of_the_tensors_and_leaves_the_model_alone():
    theirs, ours = reference.tiny("wan2.1")
    adapter = PipelineVAE(ours).to(torch.bfloat16)
    assert (adapter.dtype, adapter.vae.dtype) == (torch.bfloat16, np.float32)
    z = reference.to_torch(reference.random(2, 1, 4, 3, 4)).bfloat16()
    y = adapter.decode(z).sample
    assert y.dtype == torch.bfloat16
    torch.testing.assert_close(y.float(), theirs.decode(z.float()).sample, rtol=2**-8, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(reference.TINY))
def test_it_has_what_pipelines_read_from_a_vae(name):
    theirs, ours = reference.tiny(name)
    adapter = PipelineVAE(ours)
    assert isinstance(adapter, type(theirs)) and (adapter.dtype, adapter.device) == (theirs.dtype, theirs.device)
    for field, value in vars(theirs).items():
        if not field.startswith(("_", "use_framewise")):
            assert json.dumps(getattr(adapter, field)) == json.dumps(value), field
    for field, buffer in theirs.named_buffers():
        if field in theirs.state_dict():  # The others only serve the arithmetic.
            torch.testing.assert_close(adapter.get_buffer(field), buffer, rtol=0, atol=0)
    fields = {field: theirs.config[field] for field in inspect.signature(type(theirs)).parameters}
    assert json.dumps({field: adapter.config[field] for field in fields}) == json.dumps(fields)
    assert {parameter.numel() for parameter in adapter.parameters()} == {1}
    torch.testing.assert_close(adapter.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_ltx_2_takes_causal_and_ignores_a_timestep_as_in_diffusers():
    theirs, ours = reference.tiny("ltx-2")
    adapter, z = PipelineVAE(ours), reference.to_torch(reference.random(2, 2, 2, 3, ours.latent_channels))
    causal, default = theirs.decode(z, causal=True).sample, theirs.decode(z, torch.ones(2), False).sample
    assert (causal - default).abs().max() > 0.1
    assert_exact(adapter.decode(z, causal=True).sample, causal)
    assert_exact(adapter.decode(z, torch.ones(2), False).sample, default)
    x = reference.to_torch(reference.random(2, 1, 8, 16, 3))
    assert_exact(*(vae.encode(x, causal=True).latent_dist.mean for vae in (adapter, theirs)))


@pytest.mark.slow
def test_a_timestep_for_each_sample_reaches_ltx():
    theirs, ours = reference.tiny("ltx-video")
    z, timestep = reference.to_torch(reference.random(2, 1, 2, 3, ours.latent_channels)), torch.tensor([0.05, 0.5])
    assert theirs.config.timestep_conditioning
    assert_exact(PipelineVAE(ours).decode(z, timestep, return_dict=False)[0], theirs.decode(z, timestep).sample)


@pytest.mark.slow
def test_a_half_precision_sdxl_pipeline_upcasts_it_like_its_own():
    theirs, ours = reference.tiny("sdxl")
    adapter = PipelineVAE(ours).to(torch.float16)
    assert adapter.config.force_upcast and adapter.dtype == torch.float16
    adapter.to(dtype=torch.float32)
    adapter.fuse_qkv_projections()
    assert adapter.decoder.mid_block.attentions[0].processor  # AnimateDiff looks at it before it upcasts.
    z = reference.to_torch(reference.random(2, 2, 3, ours.latent_channels))
    z = z.to(next(iter(adapter.post_quant_conv.parameters())).dtype)
    assert_exact(adapter.decode(z, return_dict=False, generator=None)[0], theirs.decode(z).sample)


def diffusers_default(name):
    """The diffusers model with its class's own switches, which the shared one has turned off."""
    theirs, ours = reference.tiny(name)
    fresh = type(theirs).from_config(theirs.config).eval().requires_grad_(False)
    fresh.load_state_dict(theirs.state_dict())
    fresh.spatial_compression_ratio = ours.space_ratio  # Wan takes it on trust, and the tiny one has a stage fewer.
    return fresh


def assert_both_ways(adapter, theirs, x):
    expected = theirs.encode(x).latent_dist
    assert_exact(adapter.encode(x).latent_dist.parameters, expected.parameters)
    assert_exact(adapter.decode(expected.mean).sample, theirs.decode(expected.mean).sample)


@pytest.mark.parametrize(
    ("name", "shape", "settings"),
    [
        ("sdxl", (2, 12, 6), {"tile_sample_min_size": 8, "tile_latent_min_size": 4}),
        pytest.param(
            "wan2.1",
            (2, 1, 16, 8),
            {f"tile_sample_{field}_{side}": n for field, n in (("min", 12), ("stride", 8)) for side in SIDES},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "cogvideox",
            (1, 1, 24, 12),
            {
                f"tile_{field}_{side}": n
                for field, n in (("sample_min", 16), ("overlap_factor", 0.25))
                for side in SIDES
            },
            marks=pytest.mark.slow,
        ),
    ],
)
def test_enable_tiling_gives_diffusers_tiled_result(name, shape, settings):
    theirs, adapter = diffusers_default(name), PipelineVAE(reference.tiny(name)[1])
    x = reference.to_torch(reference.random(*shape, 3))
    untiled = theirs.encode(x).latent_dist.mean
    for vae in (theirs, adapter):
        if name == "sdxl":  # Its enable_tiling takes no sizes.
            vae.enable_tiling()
            vars(vae).update(settings)
        else:
            vae.enable_tiling(**settings)
    assert (theirs.encode(x).latent_dist.mean - untiled).abs().max() > 0.01
    assert_both_ways(adapter, theirs, x)
    adapter.disable_tiling()
    assert tiles_of(adapter, adapter.vae, "encode") is False


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(reference.TINY))
def test_a_bare_enable_tiling_is_the_models_own_tiles(name):
    vae = abstract_model(reference.config(name, published=True))
    shell = getattr(diffusers, vae.config["_class_name"])
    with torch.device("meta"):
        shell = shell.from_config(reference.config(name, published=True))
    shell.enable_tiling()
    assert tiles_of(shell, vae, "decode").axes == [
        (size, stride or (size and size * 3 // 4)) for size, stride in vae.tiles.axes
    ]


@pytest.mark.slow
def test_hunyuan_video_is_tiled_in_time_by_default_as_in_diffusers():
    theirs, adapter = diffusers_default("hunyuan-video"), PipelineVAE(reference.tiny("hunyuan-video")[1])
    assert_both_ways(adapter, theirs, reference.to_torch(reference.random(1, 22, 4, 8, 3)))


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("wan2.1", (2, 3, 8, 12)),
        ("sdxl", (2, 7, 9)),
        pytest.param("wan2.1", (1, 6, 10, 13), marks=pytest.mark.slow),
        pytest.param("cogvideox", (1, 21, 4, 8), marks=pytest.mark.slow),
        pytest.param("cogvideox", (1, 6, 6, 9), marks=pytest.mark.slow),
        pytest.param("hunyuan-video", (1, 7, 6, 9), marks=pytest.mark.slow),
    ],
)
def test_it_encodes_the_lengths_and_sizes_that_diffusers_does(name, shape, caplog):
    theirs, ours = reference.tiny(name)
    x = reference.to_torch(reference.random(*shape, 3))
    assert_exact(PipelineVAE(ours).encode(x).latent_dist.parameters, theirs.encode(x).latent_dist.parameters)
    assert ("reach no latent" in caplog.text) == (name == "wan2.1")


def test_a_vae_of_ones_own_has_the_common_interface_and_keeps_its_lengths():
    rngs, nn = nnx.Rngs(0), jaxvae.nn
    encoder, decoder = (
        nn.Conv(3, 4, (2, 2, 2), 2, padding=0, rngs=rngs),
        nn.ConvTranspose(2, 3, (2, 2, 2), 2, rngs=rngs),
    )
    vae = jaxvae.VAE(encoder, decoder, latent_channels=2)
    adapter, x = PipelineVAE(vae), reference.random(1, 2, 4, 6, 3)
    z = adapter.encode(reference.to_torch(x)).latent_dist.mean
    assert_exact(reference.from_torch(adapter.decode(z, False)[0]), vae.decode(vae.encode(x).mean))


def set_padding(module, mode):
    for layer in module.modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Conv3d):
            layer.padding_mode = mode
    return module


def test_a_padding_mode_takes_effect_and_can_be_taken_back():
    plain, ours = reference.tiny("sdxl")
    seamless, z = set_padding(copy.deepcopy(plain), "circular"), reference.to_torch(reference.random(2, 5, 3, 4))
    adapter = set_padding(PipelineVAE(ours), "circular")
    assert_both_ways(adapter, seamless, reference.to_torch(reference.random(2, 10, 6, 3)))
    assert_exact(PipelineVAE(ours).decode(z).sample, plain.decode(z).sample)  # The jaxvae model is as it was.

    adapter = PipelineVAE(jaxvae.from_torch(seamless))
    assert_exact(adapter.decode(z).sample, seamless.decode(z).sample)
    assert_exact(set_padding(adapter, "zeros").decode(z).sample, plain.decode(z).sample)


@pytest.mark.slow
def test_a_causal_call_keeps_the_padding_mode():
    theirs = set_padding(copy.deepcopy(reference.tiny("ltx-2")[0]), "circular")
    adapter, z = PipelineVAE(jaxvae.from_torch(theirs)), reference.to_torch(reference.random(1, 2, 2, 3, 4))
    assert_exact(adapter.decode(z, causal=True).sample, theirs.decode(z, causal=True).sample)


def test_to_float32_makes_a_half_precision_model_compute_in_float32():
    theirs = copy.deepcopy(reference.tiny("sdxl")[0]).bfloat16()
    adapter, z = (
        PipelineVAE(jaxvae.from_torch(theirs, dtype="bfloat16")),
        reference.to_torch(reference.random(2, 5, 3, 4)),
    )
    assert_exact(adapter.to(torch.float32).decode(z).sample, theirs.float().decode(z).sample)


def tiled(**settings):
    return lambda vae: vars(vae).update(use_tiling=True, **settings)


def scale_a_weight(vae):
    vae.decoder.conv_out.weight.data = 2 * vae.decoder.conv_out.weight.data


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("sdxl", tiled(tile_sample_min_size=8), "tile_sample_min_size is 8 and tile_latent_min_size is 512"),
        ("sdxl", tiled(tile_latent_min_size=4), "tile_sample_min_size is 1024 and tile_latent_min_size is 4"),
        ("sdxl", tiled(tile_overlap_factor=0.3), "start 716 apart but cover 717"),
        ("sdxl", tiled(tile_sample_min_size=0), "not known"),
        ("sdxl", scale_a_weight, r"decoder\.conv_out\.weight was written to"),
        ("sdxl", lambda vae: vae.decoder.conv_in.bias.zero_(), r"decoder\.conv_in\.bias was written to"),
        ("sdxl", lambda vae: vae.decoder.requires_grad_(), "requires a gradient"),
        ("sdxl", lambda vae: setattr(vae.decoder.conv_norm_out, "eps", 0.1), r"conv_norm_out\.eps is 0\.1"),
        ("sdxl", lambda vae: setattr(vae.decoder, "conv_act", torch.nn.ReLU()), "conv_act is ReLU"),
        ("sdxl", lambda vae: setattr(vae.decoder.conv_in, "_conv_forward", max), "_conv_forward was replaced"),
        ("sdxl", lambda vae: vae.decoder.register_forward_hook(max), "has the hook max"),
        ("sdxl", lambda vae: setattr(vae, "tiled_decode", max), "tiled_decode was replaced"),
        ("sdxl", lambda vae: vae.register_to_config(use_post_quant_conv=False), "use_post_quant_conv is False"),
        ("sdxl", lambda vae: setattr(vae, "vae", reference.tiny("flux.1")[1]), "another config"),
        ("sdxl", lambda vae: vae.double(), "float64"),
        ("wan2.1", lambda vae: set_padding(vae, "circular"), r"conv_in\.padding_mode is 'circular'"),
        ("wan2.1", tiled(tile_overlap_factor=0.5), "tile_overlap_factor is no setting of AutoencoderKLWan"),
        ("cogvideox", lambda vae: setattr(vae, "num_latent_frames_batch_size", 1), "batch_size is 1, not 2"),
        ("ltx-2", lambda vae: setattr(vae, "use_framewise_decoding", True), "use_framewise_decoding is True"),
    ],
)
def test_a_setting_that_cannot_take_effect_is_refused_by_name(name, change, message):
    ours = reference.tiny(name)[1]
    change(adapter := PipelineVAE(ours))
    with pytest.raises(ValueError, match=message):
        adapter.decode(torch.zeros(1, 4, *(1,) * ours.is_video, 2, 2))


def test_what_only_pipelines_read_may_be_set_and_is_saved_but_a_lost_weight_is_not():
    theirs, ours = reference.tiny("flux.2")
    adapter = PipelineVAE(ours).train()
    adapter.config.batch_norm_eps, adapter.note = 1e-5, "mine"
    adapter.decoder = torch.compile(adapter.decoder, backend="eager")
    adapter.bn.running_mean.fill_(3)
    expected = theirs.state_dict() | {"bn.running_mean": torch.full((16,), 3.0)}
    torch.testing.assert_close(adapter.state_dict(), expected, rtol=0, atol=0)
    adapter.quant_conv.weight.data.mul_(2)
    with pytest.raises(ValueError, match=r"quant_conv\.weight was written to"):
        adapter.state_dict()


def test_mistakes_are_named():
    theirs, ours = reference.tiny("wan2.1")
    with pytest.raises(ValueError, match="from_torch"):
        PipelineVAE(theirs)
    with pytest.raises(ValueError, match="tiling"):
        PipelineVAE(ours, tiling=True)
    with pytest.raises(ValueError, match=r"\(batch, 4, time, height, width\)"):
        PipelineVAE(ours).decode(torch.zeros(1, 1, 2, 2, 4))
    with pytest.raises(ValueError, match="PyTorch tensor"):
        PipelineVAE(ours).decode(np.zeros((1, 4, 1, 2, 2)))
    with pytest.raises(ValueError, match="post_quant_conv of a PipelineVAE cannot be called alone"):
        PipelineVAE(ours).post_quant_conv(torch.zeros(1, 4, 1, 2, 2))
    with pytest.raises(ValueError, match="gradient"):
        PipelineVAE(ours).decode(torch.zeros(1, 4, 1, 2, 2, requires_grad=True))


def test_jaxvae_alone_imports_neither_torch_nor_diffusers():
    code = "import sys, jaxvae; sys.exit(any(name in sys.modules for name in ('torch', 'diffusers')))"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.gpu
@needs_gpu
def test_on_a_gpu_the_pipeline_agrees_and_nothing_visits_the_host(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    pipe = wan_pipeline(copy.deepcopy(reference.tiny("wan2.1")[0])).to("cuda")
    expected = generate(pipe)
    pipe.vae = PipelineVAE(jaxvae.from_torch(pipe.vae, precision="highest"))
    assert pipe.vae.device.type == "cuda"
    assert_exact(generate(pipe), expected)

    def refuse(*args, **kwargs):
        raise AssertionError("a tensor was copied to the host")

    def from_dlpack(array):
        platforms.extend(device.platform for device in array.devices())
        return real_from_dlpack(array)

    z, platforms, real_from_dlpack = torch.randn(2, 4, 2, 2, 4, device="cuda"), [], torch.from_dlpack
    monkeypatch.setattr(torch.Tensor, "cpu", refuse)
    monkeypatch.setattr(torch, "from_dlpack", from_dlpack)
    with jax.transfer_guard_host_to_device("disallow_explicit"), jax.transfer_guard_device_to_host("disallow_explicit"):
        y = pipe.vae.decode(z).sample
    assert y.is_cuda and platforms == ["gpu"]


def test_loading_weights_into_it_is_refused_with_the_way_out():
    adapter = PipelineVAE(reference.tiny("sdxl")[1])
    with pytest.raises(ValueError, match="new PipelineVAE"):
        adapter.load_state_dict(adapter.state_dict())
