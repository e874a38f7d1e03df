"""Random small PyTorch networks, made of the things that people write by hand."""

import random

import torch
from einops import rearrange
from torch import nn
from torch.nn import functional

from tests.translation.autoencoders import randomised


class Apply(nn.Module):
    """Calls `fn(self, x)`, with the given layers and parameters as attributes."""

    def __init__(self, fn, **members):
        super().__init__()
        self.fn = fn
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.fn(self, x)


def by_frame(fn, x):
    return rearrange(fn(rearrange(x, "b c t h w -> (b t) c h w")), "(b t) c h w -> b c t h w", b=x.shape[0])


def by_pixel(fn, x):
    b, c, t, h, w = x.shape
    y = fn(x.permute(0, 3, 4, 1, 2).reshape(b * h * w, c, t))
    return y.reshape(b, h, w, y.shape[1], -1).permute(0, 3, 4, 1, 2)


def _conv(r, c):
    padding_mode = r.choice(["zeros", "replicate", "reflect", "circular"])
    options = dict(dilation=r.choice([1, 2]), groups=r.choice([1, 2]), bias=r.random() < 0.7)
    return nn.Conv2d(c, c, 3, padding=r.choice([2, (1, 2)]), padding_mode=padding_mode, **options)


def _padded_conv(r, c):
    amounts, mode = [r.randint(0, 2) for _ in range(4)], r.choice(["constant", "replicate", "reflect"])
    conv = nn.Conv2d(c, c, 2, padding=r.randint(0, 1))
    return Apply(lambda m, x: m.conv(functional.pad(x, amounts, mode)), conv=conv)


def _residual(r, c):
    layers = {"norm": nn.GroupNorm(2, c), "conv": nn.Conv2d(c, c, 3, padding="same"), "skip": nn.Conv2d(c, c, 1)}

    def forward(m, x):
        h = m.norm(x)
        h = m.conv(h * torch.sigmoid(h))
        h += m.skip(x)
        return h

    return Apply(forward, **layers)


def _attention(r, c):
    style = r.choice(["bmm", "einsum", "fused"])

    def forward(m, x):
        b, _, h, w = x.shape
        q, k, v = m.qkv(x).reshape(b, 3 * c, h * w).chunk(3, 1)
        if style == "bmm":
            weights = functional.softmax(torch.bmm(q.permute(0, 2, 1), k) * c**-0.5, dim=2)
            y = torch.bmm(v, weights.permute(0, 2, 1))
        elif style == "einsum":
            y = torch.einsum("bts,bcs->bct", torch.einsum("bct,bcs->bts", q * 0.3, k).softmax(-1), v)
        else:
            heads = (each.reshape(b, 2, c // 2, -1).transpose(2, 3) for each in (q, k, v))
            y = functional.scaled_dot_product_attention(*heads).transpose(2, 3)
        return x + y.reshape(b, c, h, w)

    return Apply(forward, qkv=nn.Conv2d(c, 3 * c, 1))


def _shuffle(r, c):
    order = r.choice(["c i j", "i j c", "j c i"])
    pattern = f"b ({order}) h w -> b c (h i) (w j)"

    def forward(m, x):
        y = m.inner(rearrange(m.up(x), pattern, i=2, j=2))
        return m.down(functional.pixel_unshuffle(y, 2))

    return Apply(forward, up=nn.Conv2d(c, 4 * c, 1), inner=nn.Conv2d(c, c, 3, padding=1), down=nn.Conv2d(4 * c, c, 1))


def _resample(r, c):
    up = r.choice(
        [
            nn.Upsample(scale_factor=2),
            nn.Upsample(scale_factor=2, mode="bilinear", align_corners=r.random() < 0.5),
            nn.ConvTranspose2d(c, c, 4, 2, 1, groups=2),
        ]
    )
    down = r.choice([nn.AvgPool2d(3, 2, 1, count_include_pad=False), nn.MaxPool2d(2), nn.Conv2d(c, c, 3, 2, 1)])
    return nn.Sequential(up, nn.Conv2d(c, c, 3, padding=1), down)


def _norm(r, c):
    gain = nn.Parameter(torch.ones(c, 1, 1))
    return r.choice(
        [
            nn.BatchNorm2d(c),
            nn.InstanceNorm2d(c, affine=r.random() < 0.5),
            Apply(lambda m, x: m.norm(x.movedim(1, -1)).movedim(-1, 1), norm=nn.LayerNorm(c)),
            Apply(lambda m, x: functional.silu(functional.normalize(x, dim=1) * c**0.5 * m.gamma), gamma=gain),
            Apply(lambda m, x: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-3) * m.gamma, gamma=gain),
        ]
    )


def _activation(r, c):
    return r.choice([nn.GELU(), nn.GELU("tanh"), nn.LeakyReLU(0.1), nn.ELU(), nn.Mish(), nn.PReLU(c), nn.Softplus()])


def _gate(r, c):
    return r.choice(
        [
            Apply(lambda m, x: x * m.linear(x.mean((2, 3))).sigmoid()[:, :, None, None], linear=nn.Linear(c, c)),
            Apply(lambda m, x: torch.cat([x[:, c // 2 :].tanh(), x[:, : c // 2].detach() * x[:, -1:]], 1)),
            Apply(lambda m, x: x.unflatten(1, (2, -1)).softmax(2).transpose(1, 2).flatten(1, 2) + x.flip(3)),
            Apply(
                lambda m, x: functional.conv2d(x, m.weight / m.weight.std((1, 2, 3), keepdim=True) / 6, padding=1),
                weight=nn.Parameter(torch.randn(c, c, 3, 3)),
            ),
        ]
    )


def _causal_conv(r, c):
    before = r.choice(
        [
            lambda x: torch.cat([x[:, :, :1].repeat(1, 1, 2, 1, 1), x], 2),
            lambda x: torch.cat([torch.zeros_like(x[:, :, :2]), x], 2),
            lambda x: functional.pad(x, (0, 0, 0, 0, 2, 0)),
        ]
    )
    return Apply(lambda m, x: m.conv(before(x)), conv=nn.Conv3d(c, c, 3, padding=(0, 1, 1)))


def _along_time(r, c):
    def attend(m, x):
        tokens = m.linear(x.transpose(1, 2))[:, None]
        return functional.scaled_dot_product_attention(tokens, tokens.sin(), tokens, is_causal=causal)[:, 0].mT

    causal = r.random() < 0.5
    inner = r.choice([nn.Conv1d(c, c, 3, padding=1), Apply(attend, linear=nn.Linear(c, c))])
    return Apply(lambda m, x: by_pixel(m.inner, x), inner=inner)


_FOR_PICTURES = (_conv, _padded_conv, _residual, _attention, _shuffle, _resample, _norm, _activation, _gate)


def random_network(seed, channels=4):
    """Returns a network, and whether it takes videos. Each seed starts with another kind of block."""
    r = random.Random(seed)
    torch.manual_seed(seed)
    kinds = [_FOR_PICTURES[seed % len(_FOR_PICTURES)], *r.sample(_FOR_PICTURES, 2)]
    blocks = [kind(r, channels) for kind in kinds]
    if is_video := seed % 2:
        blocks = [Apply(lambda m, x: by_frame(m.block, x), block=block) for block in blocks[:2]]
        blocks += [_causal_conv(r, channels), _along_time(r, channels)]
    r.shuffle(blocks)
    return randomised(nn.Sequential(*blocks, (nn.Conv3d if is_video else nn.Conv2d)(channels, 3, 1)), seed), is_video
