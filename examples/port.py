"""Ports a causal video autoencoder from PyTorch: imports its weights, proves parity, shards it and streams it.

    python examples/port.py

It needs PyTorch. `port` is all that there is to do beyond writing the model in Flax.
"""

import jax
import numpy as np
import torch
from flax import nnx
from torch.nn import functional
from torch.nn.utils.parametrizations import weight_norm

import jaxvae
from jaxvae import nn
from jaxvae.checkpoints import load_state_dict

WIDTH, LATENTS, GROUPS, HEADS = 16, 4, 4, 4

# The model in PyTorch, on (batch, channels, time, height, width).


class TorchCausalConv(torch.nn.Conv3d):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(functional.pad(x, (1, 1, 1, 1, 2, 0), mode="replicate"))


class TorchFrameNorm(torch.nn.GroupNorm):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        frames = super().forward(x.transpose(1, 2).flatten(0, 1))
        return frames.unflatten(0, (len(x), -1)).transpose(1, 2)


class TorchBlock(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = TorchFrameNorm(GROUPS, WIDTH)
        self.conv = weight_norm(TorchCausalConv(WIDTH, WIDTH, 3))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.conv(functional.silu(self.norm(x)))


class TorchAttention(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = TorchFrameNorm(GROUPS, WIDTH)
        self.qkv, self.proj = torch.nn.Linear(WIDTH, 3 * WIDTH), torch.nn.Linear(WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = self.norm(x).movedim(1, -1).flatten(2, 3)
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(2, 3) for part in self.qkv(tokens).chunk(3, -1))
        attended = functional.scaled_dot_product_attention(q, k, v).transpose(2, 3).flatten(3)
        return x + self.proj(attended).movedim(-1, 1).reshape(x.shape)


class TorchShuffle(torch.nn.PixelShuffle):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


class TorchAutoencoder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = torch.nn.Sequential(
            weight_norm(TorchCausalConv(3, WIDTH, 3, stride=(1, 2, 2))),
            torch.nn.AvgPool3d(2),
            TorchBlock(),
            torch.nn.AvgPool3d((1, 2, 2)),
            TorchAttention(),
            torch.nn.Conv3d(WIDTH, LATENTS, 1),
        )
        self.decoder = torch.nn.Sequential(
            torch.nn.ConvTranspose3d(LATENTS, WIDTH, (2, 4, 4), stride=2, padding=(0, 1, 1)),
            TorchBlock(),
            torch.nn.Upsample(scale_factor=(1, 2, 2), mode="trilinear"),
            TorchCausalConv(WIDTH, 3 * 4, 3),
            TorchShuffle(2),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.decoder(self.encoder(x)).tanh()


# The same in Flax, on (batch, time, height, width, channels). Equal attribute names make equal tensor names.


def causal_conv(before: int, after: int, rngs: nnx.Rngs, strides: int | tuple[int, ...] = 1) -> nn.CausalConv:
    modes = {"padding_mode": "replicate", "time_padding_mode": "replicate"}
    return nn.CausalConv(before, after, 3, strides, padding=1, rngs=rngs, **modes)


def frame_norm() -> nn.GroupNorm:
    return nn.GroupNorm(WIDTH, GROUPS, epsilon=1e-5, per_frame=True)


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.norm, self.conv = frame_norm(), causal_conv(WIDTH, WIDTH, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x + self.conv(jax.nn.silu(self.norm(x)))


class Autoencoder(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.encoder = nn.Chain(
            causal_conv(3, WIDTH, rngs, strides=(1, 2, 2)),
            nn.AvgPool((2, 2, 2), 2),
            Block(rngs),
            nn.AvgPool((2, 2), 2),
            nn.Attention(WIDTH, frame_norm(), num_heads=HEADS, rngs=rngs),
            nn.Conv(WIDTH, LATENTS, (1, 1, 1), rngs=rngs),
        )
        self.decoder = nn.Chain(
            nn.ConvTranspose(LATENTS, WIDTH, (2, 4, 4), 2, padding=(0, 1, 1), rngs=rngs),
            Block(rngs),
            nn.Resize((2, 2), method="linear"),
            causal_conv(WIDTH, 3 * 4, rngs),
            nn.PixelShuffle(2),
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        return jax.nn.tanh(self.decoder(self.encoder(x)))


def port(
    model: nnx.Module, original: torch.nn.Module, video: np.ndarray, mesh: jax.sharding.Mesh
) -> tuple[jaxvae.testing.Report, jax.Array, list[jax.Array]]:
    load_state_dict(model, original)
    report = jaxvae.testing.compare(model, original, video)
    sharded = jaxvae.shard(model, mesh)(video)
    start, state = jaxvae.stream(model, mesh)(video[:, :4], None)
    rest, state = jaxvae.stream(model, mesh)(video[:, 4:], state, last=True)
    return report, sharded, [start, rest]


def main() -> dict[str, float]:
    """Prints the report, and gives the errors of the whole, sharded and streamed results against PyTorch's."""
    torch.manual_seed(0)
    original = TorchAutoencoder().requires_grad_(False)
    for parameter in original.parameters():  # As if trained: fresh gains of 1 and biases of 0 would hide mistakes.
        parameter += 0.1 * torch.randn_like(parameter)
    video = np.random.default_rng(0).uniform(-1, 1, (2, 10, 24, 40, 3)).astype(np.float32)
    expected = original(torch.from_numpy(video).movedim(-1, 1)).movedim(1, -1).numpy()

    mesh = jax.make_mesh((2, 2), ("height", "width"), devices=jax.devices("cpu")[:4])
    report, sharded, pieces = port(Autoencoder(nnx.Rngs(0)), original, video, mesh)
    print(report)
    results = {"sharded": np.asarray(sharded), "streamed": np.concatenate(pieces, axis=1)}
    errors = {name: float(np.abs(y - expected).max() / np.abs(expected).max()) for name, y in results.items()}
    return {"whole": report.outputs["output"], **errors}


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)  # A CPU can pose as several devices.
    for name, error in main().items():
        print(f"{name}: {error:.1e}")
