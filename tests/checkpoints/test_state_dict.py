"""Any Flax model takes PyTorch's weights and computes the same, and gives them back."""

import copy
import json
import subprocess
import sys

import jax
import numpy as np
import pytest
import torch
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from safetensors.torch import save_file
from torch.nn.utils import parametrizations, parametrize, prune

import jaxvae
from jaxvae import nn
from jaxvae.checkpoints import CheckpointError, load_state_dict, state_dict
from tests import reference
from tests.checkpoints.layouts import assert_same_tensors, in_original_layout, narrow_config, narrow_weights
from tests.reference import assert_exact, random

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")


def randomised(module):
    generator = torch.Generator().manual_seed(0)
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point() and not name.endswith("mask"):
            tensor.uniform_(0.5 if name.endswith("var") else -1, 1, generator=generator)
    return module.eval().requires_grad_(False)


def load_back(module, arrays):
    """Into a zeroed `module`, so that nothing is left from before."""
    for tensor in module.state_dict().values():
        tensor.zero_()
    module.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()}, strict=True)
    return module


def weights_of(module):
    return {name: tensor.numpy().copy() for name, tensor in module.state_dict().items()}


def channels_first(module, x):
    return reference.from_torch(module(reference.to_torch(x)))


def channels_last(module, x):
    return module(torch.tensor(x)).detach().numpy()


T = torch.nn
IMAGE, VIDEO = random(2, 5, 4, 4), random(2, 3, 5, 4, 4)

# Every weight is square, so only the layer's kind can tell how it lies.
LAYERS = {
    "linear": (lambda: T.Linear(4, 4), lambda r: nnx.Linear(4, 4, rngs=r), channels_last, IMAGE),
    "linear as 1x1": (lambda: T.Linear(4, 4), lambda r: nn.Conv(4, 4, (1, 1), rngs=r), channels_last, IMAGE),
    "general": (lambda: T.Linear(4, 4), lambda r: nnx.LinearGeneral(4, 4, rngs=r), channels_last, IMAGE),
    "1-D": (lambda: T.Conv1d(4, 4, 3, padding=1), lambda r: nnx.Conv(4, 4, 3, rngs=r), channels_first, IMAGE[0]),
    "grouped": (
        lambda: T.Conv2d(4, 4, 3, padding=1, groups=2),
        lambda r: nnx.Conv(4, 4, (3, 3), feature_group_count=2, rngs=r),
        channels_first,
        IMAGE,
    ),
    "3-D": (lambda: T.Conv3d(4, 4, 3, padding=1), lambda r: nn.Conv(4, 4, (3, 3, 3), rngs=r), channels_first, VIDEO),
    "3-D as 2-D": (
        lambda: T.Conv3d(4, 4, (1, 3, 3), padding=(0, 1, 1)),
        lambda r: nn.Conv(4, 4, (3, 3), rngs=r),
        channels_first,
        VIDEO,
    ),
    "transposed": (
        lambda: T.ConvTranspose2d(4, 4, 3, 2),
        lambda r: nnx.ConvTranspose(4, 4, (3, 3), (2, 2), padding="VALID", rngs=r),
        channels_first,
        IMAGE,
    ),
    "transpose_kernel": (
        lambda: T.ConvTranspose2d(4, 4, 3, 2),
        lambda r: nnx.ConvTranspose(4, 4, (3, 3), (2, 2), padding="VALID", transpose_kernel=True, rngs=r),
        channels_first,
        IMAGE,
    ),
    "ours transposed": (
        lambda: T.ConvTranspose2d(4, 4, 3, 2, 1),
        lambda r: nn.ConvTranspose(4, 4, (3, 3), 2, padding=1, rngs=r),
        channels_first,
        IMAGE,
    ),
    "ours transposed in groups": (
        lambda: T.ConvTranspose3d(4, 6, 2, 2, groups=2),
        lambda r: nn.ConvTranspose(4, 6, (2, 2, 2), 2, feature_group_count=2, rngs=r),
        channels_first,
        VIDEO,
    ),
    "embedding": (lambda: T.Embedding(4, 4), lambda r: nnx.Embed(4, 4, rngs=r), channels_last, np.array([3, 0, 1])),
    "batch norm": (
        lambda: T.BatchNorm2d(4),
        lambda r: nnx.BatchNorm(4, use_running_average=True, rngs=r),
        channels_first,
        IMAGE,
    ),
    "layer norm": (lambda: T.LayerNorm(4, 1e-6), lambda r: nnx.LayerNorm(4, rngs=r), channels_last, IMAGE),
    "RMS norm": (lambda: T.RMSNorm(4, 1e-6), lambda r: nnx.RMSNorm(4, rngs=r), channels_last, IMAGE),
    "group norm": (lambda: T.GroupNorm(2, 4, 1e-6), lambda r: nnx.GroupNorm(4, 2, rngs=r), channels_first, IMAGE),
    "instance norm": (
        lambda: T.InstanceNorm2d(4, 1e-6, affine=True),
        lambda r: nnx.InstanceNorm(4, rngs=r),
        channels_first,
        IMAGE,
    ),
    "PReLU": (T.PReLU, lambda r: nnx.PReLU(), channels_last, IMAGE),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_each_kind_of_layer(kind):
    theirs, ours, run, x = LAYERS[kind]
    theirs, ours = randomised(theirs()), nnx.eval_shape(lambda: ours(nnx.Rngs(0)))
    before = weights_of(theirs)
    load_state_dict(ours, theirs)
    assert_exact(nnx.jit(lambda layer: layer(x))(ours), run(theirs, x))
    arrays = state_dict(ours, like=theirs if " as " in kind else None)
    assert_same_tensors(weights_of(load_back(theirs, arrays)), before)


@pytest.mark.parametrize("kind", ["3-D", "transposed"])
@pytest.mark.parametrize(
    "reparametrise",
    [
        T.utils.weight_norm,
        lambda layer: T.utils.weight_norm(layer, dim=None),
        lambda layer: parametrizations.weight_norm(layer, dim=1),
        T.utils.spectral_norm,
        parametrizations.spectral_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
)
def test_weights_kept_in_parts_are_folded_and_come_back(kind, reparametrise):
    theirs, ours, run, x = LAYERS[kind]
    theirs, ours = randomised(reparametrise(theirs())), nnx.eval_shape(lambda: ours(nnx.Rngs(0)))
    load_state_dict(ours, theirs)
    assert_exact(ours(x), run(theirs, x))
    ours.kernel.set_value(ours.kernel[...] + random(*ours.kernel.shape))
    assert_exact(run(load_back(theirs, state_dict(ours, like=theirs)), x), ours(x))


def then(parametrization, first=lambda layer: layer):
    return lambda layer: parametrize.register_parametrization(first(layer), "weight", parametrization)


class EveryOther(prune.BasePruningMethod):
    def compute_mask(self, t, default_mask):
        return default_mask * (torch.arange(t.numel()).reshape(t.shape) % 2)


UNUSUAL = {
    "stacked": then(T.ReLU(), parametrizations.spectral_norm),
    "stacked on weight norm": then(T.Tanh(), parametrizations.weight_norm),
    "with weights of its own": then(T.Linear(4, 4)),
    "orthogonal": parametrizations.orthogonal,
    "weight norm of a pruned part": lambda layer: prune.l1_unstructured(T.utils.weight_norm(layer), "weight_v", 3),
}


@pytest.mark.parametrize("how", UNUSUAL)
def test_a_live_module_gives_the_weight_that_it_computes(how):
    torch.manual_seed(0)
    theirs, ours = T.Sequential(UNUSUAL[how](T.Linear(4, 4))), nnx.Sequential(nnx.Linear(4, 4, rngs=nnx.Rngs(0)))
    before = weights_of(theirs)
    load_state_dict(ours, T.DataParallel(theirs))
    assert all(layer.training for layer in theirs.modules())
    assert_same_tensors(weights_of(theirs), before)
    assert_exact(ours(IMAGE), channels_last(theirs.eval(), IMAGE))
    with pytest.raises(CheckpointError, match=r"0\.weight has a parametrization that cannot be inverted"):
        state_dict(ours, like=theirs)


@pytest.mark.parametrize("outputs", [4, 6])
@pytest.mark.parametrize("spectral_norm", [T.utils.spectral_norm, parametrizations.spectral_norm])
def test_spectral_norm_along_another_axis_is_found_in_a_state_dict_too(spectral_norm, outputs):
    torch.manual_seed(0)
    theirs, ours = spectral_norm(T.Linear(4, outputs), dim=1), nnx.Linear(4, outputs, rngs=nnx.Rngs(0))
    theirs(torch.ones(4))  # The older one first iterates when it is trained.
    for source in (theirs.eval(), theirs.state_dict()):
        ours.kernel[...] = 0 * ours.kernel[...]
        load_state_dict(ours, source)
        assert_exact(ours(IMAGE), channels_last(theirs, IMAGE))
    ours.kernel[...] = ours.kernel[...] + random(4, outputs)
    assert_exact(channels_last(load_back(theirs, state_dict(ours, like=theirs)), IMAGE), ours(IMAGE))


def test_from_torch_takes_parametrizations_and_any_kind_of_pruning():
    theirs, z = copy.deepcopy(reference.tiny("sdxl")[0]), random(1, 3, 2, 4)
    then(T.Tanh(), parametrizations.weight_norm)(theirs.decoder.conv_in)
    EveryOther.apply(theirs.decoder.conv_out, "weight")
    assert_exact(jaxvae.from_torch(theirs).decode(z), reference.torch_decode(theirs, z))


def test_projections_that_were_changed_after_fusing_are_refused():
    theirs, ours = (copy.deepcopy(each) for each in reference.tiny("sdxl"))
    theirs.fuse_qkv_projections()
    theirs.decoder.mid_block.attentions[0].to_q.weight.zero_()
    with pytest.raises(CheckpointError, match="to_qkv was fused from other weights"):
        load_state_dict(ours, theirs)


@pytest.mark.parametrize("key_width", [8, 6])
def test_multi_head_attention(key_width):
    theirs = randomised(T.MultiheadAttention(8, 2, kdim=key_width, vdim=key_width, batch_first=True))
    ours = nnx.MultiHeadAttention(2, 8, in_kv_features=key_width, decode=False, rngs=nnx.Rngs(0))
    query, key, before = random(2, 3, 8), random(2, 5, key_width), weights_of(theirs)
    load_state_dict(ours, theirs)
    assert_exact(ours(query, key), theirs(*map(torch.tensor, (query, key, key)))[0])
    assert_same_tensors(weights_of(load_back(theirs, state_dict(ours))), before)


@pytest.mark.parametrize("fused_qkv", [True, False])
def test_our_attention_takes_projections_fused_or_apart(fused_qkv):
    fused = weights_of(randomised(T.MultiheadAttention(4, 1)))
    apart = {name.replace("out_proj", "to_out.0"): fused[name] for name in ("out_proj.weight", "out_proj.bias")}
    for last in ("weight", "bias"):
        apart |= zip((f"{role}_proj.{last}" for role in "qkv"), np.split(fused[f"in_proj_{last}"], 3), strict=True)
    tokens = torch.tensor(IMAGE).flatten(1, 2).transpose(0, 1)
    attended = randomised(T.MultiheadAttention(4, 1))(tokens, tokens, tokens)[0].transpose(0, 1)
    for source in (fused, apart):
        ours = nn.Attention(4, nn.Chain(), fused_qkv=fused_qkv, rngs=nnx.Rngs(0))
        load_state_dict(ours, source)
        assert_exact(ours(IMAGE), IMAGE + attended.reshape(IMAGE.shape).numpy())
        assert_same_tensors(state_dict(ours, like=source), source)


class Net(nnx.Module):
    def __init__(self, param_dtype=np.float32):
        rngs = nnx.Rngs(0)
        conv = nn.Conv(4, 4, (3, 3), param_dtype=param_dtype, rngs=rngs)
        self.stem = nn.Chain(
            jaxvae.parallel.unsplit(conv), jax.nn.relu, nnx.BatchNorm(4, use_running_average=True, rngs=rngs)
        )
        self.heads = nnx.Dict(main=nnx.Sequential(nnx.Dropout(0.0, rngs=rngs), nnx.Linear(4, 4, rngs=rngs)))
        self.table = nnx.Param(np.zeros((4, 4), np.float32))


@pytest.fixture
def theirs():
    net = T.Module()
    net.stem = T.Sequential(T.Conv2d(4, 4, 3), T.ReLU(), T.BatchNorm2d(4))
    net.heads = T.ModuleDict({"main": T.Sequential(T.Dropout(), T.Linear(4, 4))})
    net.table = T.Parameter(torch.empty(4, 4))
    return randomised(net)


def write_shards(folder, tensors):
    shard_of = {name: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        save_file({name: tensors[name] for name in tensors if shard_of[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))


@pytest.mark.parametrize(
    "write",
    [
        lambda folder, tensors: save_file(tensors, folder / "model.safetensors"),
        lambda folder, tensors: torch.save(tensors, folder / "pytorch_model.bin"),
        lambda folder, tensors: torch.save({"model": tensors, "epoch": 3}, folder / "last.ckpt"),
        lambda folder, tensors: torch.save(
            {"state_dict": {f"module.net.{k}": v for k, v in tensors.items()}, "rng": torch.ones(2)}, folder / "a.pt"
        ),
        write_shards,
    ],
)
def test_files_as_people_save_them(tmp_path, theirs, write):
    (tmp_path / "config.json").write_text('{"_class_name": "Mine"}')
    write(tmp_path, theirs.state_dict())
    ours = nnx.eval_shape(Net)
    load_state_dict(ours, tmp_path)
    assert_same_tensors(state_dict(ours), weights_of(theirs))


@pytest.mark.slow
def test_a_file_needs_no_torch(tmp_path):
    torch.save(randomised(parametrizations.weight_norm(T.Linear(2, 3))).bfloat16().state_dict(), tmp_path / "a.pth")
    program = (
        "import sys; sys.modules['torch'] = None; from flax import nnx; from jaxvae.checkpoints import *;"
        "m = nnx.Linear(2, 3, rngs=nnx.Rngs(0)); load_state_dict(m, 'a.pth'); print(state_dict(m)['weight'].shape)"
    )
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert result.stdout == "(3, 2)\n", result.stderr


def test_a_users_rules_and_wrappers(theirs):
    expected, ours = weights_of(theirs), nnx.eval_shape(Net)
    outer = T.ModuleDict({"trunk": theirs, "classifier": T.Linear(4, 2)})
    theirs.stem = torch.compile(theirs.stem, backend="eager")
    before = weights_of(outer)

    def rename(name):
        return name.removeprefix("trunk.") if name.startswith("trunk.") else None

    with pytest.raises(CheckpointError, match=r"lie under 'trunk'.*prefix="):
        load_state_dict(ours, outer)
    load_state_dict(ours, outer, prefix="trunk", convert=lambda name, array: array.T if name == "table" else array)
    assert_same_tensors(state_dict(ours), expected | {"table": expected["table"].T})
    load_state_dict(ours, outer, rename=rename)
    assert_same_tensors(state_dict(ours, like=outer, rename=rename), before)


def test_faults_are_listed_together_and_the_model_is_untouched(theirs):
    ours, tensors = Net(), weights_of(theirs)
    before = state_dict(ours)
    tensors["heads.mian.1.weight"] = tensors.pop("heads.main.1.weight")
    tensors |= {"stem.0.weight": np.ones((4, 4, 3, 3, 1)), "table": np.ones((4, 4), np.int8)}
    with pytest.raises(CheckpointError) as error:
        load_state_dict(ours, tensors)
    assert str(error.value).splitlines()[:5] == [
        "The tensors of the dict do not fit this Net.",
        "  1 missing: heads.main.1.weight (nearest: heads.mian.1.weight).",
        "  1 unused: heads.mian.1.weight (nearest: heads.main.1.weight).",
        "  1 misshapen: stem.0.weight is (4, 4, 3, 3, 1), not (4, 4, 3, 3).",
        "  1 quantised or of the wrong dtype: table is int8.",
    ]
    assert_same_tensors(state_dict(ours), before)


def test_a_fault_in_the_values_leaves_it_untouched_too(theirs):
    ours = Net(np.float16)
    before = state_dict(ours)
    with pytest.raises(CheckpointError, match=r"stem\.0\.bias holds a value of size 1e\+06"):
        load_state_dict(ours, weights_of(theirs) | {"stem.0.bias": np.full(4, 1e6)})
    assert_same_tensors(state_dict(ours), before)


def test_only_unnamed_layers_lose_their_lists_name():
    norm = nn.RMSNorm(4)
    assert list(state_dict(nn.Chain(nn.Chain(layers=[norm])))) == ["0.layers.0.weight"]


def test_a_layer_that_is_used_twice():
    shared, layer = randomised(T.Linear(4, 4)), nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    theirs, ours = T.Sequential(shared, shared), nnx.Sequential(layer, layer)
    load_state_dict(ours, T.Sequential(shared))
    assert_exact(ours(IMAGE), channels_last(theirs, IMAGE))
    assert_same_tensors(state_dict(ours), weights_of(theirs))
    assert_same_tensors(state_dict(ours, like=theirs), weights_of(theirs))
    with pytest.raises(CheckpointError, match=r"one variable for 0\.weight and 1\.weight"):
        load_state_dict(ours, randomised(T.Sequential(shared, copy.deepcopy(shared))))


def test_weights_go_straight_to_a_mesh_and_keep_a_split(theirs):
    ours, mesh = nnx.eval_shape(Net), reference.mesh(height=2, width=2)
    load_state_dict(ours, theirs, mesh=mesh)
    leaves = jax.tree.leaves(nnx.state(ours, nnx.Any(nnx.Param, nnx.BatchStat)))
    assert all(leaf.sharding.mesh == mesh and leaf.is_fully_replicated for leaf in leaves)
    split = NamedSharding(mesh, PartitionSpec("width"))
    ours.table.set_value(jax.device_put(np.zeros((4, 4), np.float32), split))
    for options in ({}, {"mesh": mesh}):
        load_state_dict(ours, theirs, **options)
        assert ours.table.get_value().sharding == split
    assert_same_tensors(state_dict(ours), weights_of(theirs))


def test_a_familys_model_takes_the_authors_names_and_gives_diffusers():
    vae, weights = jaxvae.families.abstract_model(narrow_config("wan2.1")), narrow_weights("wan2.1")
    authors = in_original_layout("wan2.1", weights)
    load_state_dict(vae, authors)
    assert_same_tensors(state_dict(vae), weights)
    assert_same_tensors(state_dict(vae, like=authors), authors)
    assert_same_tensors(state_dict(nnx.Dict(vae=vae)), {f"vae.{name}": weight for name, weight in weights.items()})


def test_the_functions_for_families_point_here(tmp_path, theirs):
    torch.save(theirs.state_dict(), tmp_path / "mine.pt")
    for call in (lambda: jaxvae.load(tmp_path / "mine.pt"), lambda: jaxvae.from_torch(theirs)):
        with pytest.raises(ValueError, match=r"jaxvae\.checkpoints\.load_state_dict"):
            call()
    with pytest.raises(ValueError, match=r"jaxvae\.checkpoints\.state_dict"):
        jaxvae.save(Net(), tmp_path / "out")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ours, theirs: load_state_dict(theirs, ours), "takes a Flax nnx.Module first"),
        (lambda ours, theirs: load_state_dict(ours, [1]), "but is a list"),
        (lambda ours, theirs: load_state_dict(ours, theirs, rename={"a": "b"}), "rename must be a function"),
        (lambda ours, theirs: load_state_dict(ours, theirs, rename=lambda name: "a"), "holds a twice"),
        (
            lambda ours, theirs: load_state_dict(ours, theirs, convert=lambda name, x: None),
            "convert must give an array",
        ),
        (lambda ours, theirs: load_state_dict(ours, theirs, prefix="net"), "no tensor under prefix='net'"),
        (lambda ours, theirs: load_state_dict(ours, theirs, revision="v1"), "does not apply"),
        (lambda ours, theirs: state_dict(ours, rename=str), "like="),
    ],
)
def test_misuse(theirs, call, message):
    with pytest.raises(ValueError, match=message):
        call(nnx.eval_shape(Net), theirs)
