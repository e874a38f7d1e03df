"""What the speed benchmark runs."""

import dataclasses
from collections.abc import Mapping
from typing import Any

DEFAULT: Mapping[str, Mapping[str, Any]] = {"default": {}}
BACK_ENDS = {**DEFAULT, "triton": {"implementation": "triton"}, "xla": {"implementation": "xla"}}
WITH_FLOAT16 = {**BACK_ENDS, "float16": {"dtype": "float16"}}
MODELS = {
    "wan2.1": "Wan 2.1",
    "wan2.2": "Wan 2.2",
    "cogvideox": "CogVideoX",
    "hunyuan-video": "HunyuanVideo",
    "hunyuan-video-1.5": "HunyuanVideo 1.5",
    "ltx-video": "LTX-Video",
    "ltx-2": "LTX-2",
    "taehv": "TAEHV",
    "minimax-h3": "MiniMax-H3",
    "qwen-image": "Qwen-Image",
    "qwen-image-2.1": "Qwen-Image 2.1",
    "flux.1": "FLUX.1",
    "flux.2": "FLUX.2",
    "dc-ae": "DC-AE",
    "taesd": "TAESD",
}


@dataclasses.dataclass(frozen=True)
class Work:
    config: str
    direction: str
    size: tuple[int, ...]
    """Of the pixels: frames, height and width; or height and width for an image model."""
    checked_latents: int | None = None
    """The error is taken over this many latent frames at the start, which later ones cannot change; or over all."""
    variants: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=BACK_ENDS.copy)
    """For each row of results, the options of the call; `dtype`, `step` and `jit` are the benchmark's own."""
    dtype: str = "bfloat16"
    compare: bool = True
    """False where diffusers cannot hold the work, or has no class for the model."""
    is_published: bool = True
    """False for a second size of a model, which the manual's table leaves out."""
    drawn_on: str = "cpu"
    """PyTorch's device for drawing the weights. Billions take a while on a CPU."""

    @property
    def title(self) -> str:
        dtype = "" if self.dtype == "bfloat16" else f", in {self.dtype}"
        return f"{MODELS[self.config]} {self.direction}, {'x'.join(map(str, self.size))}{dtype}"


WORKS = {
    "wan2.1-480p": Work(
        "wan2.1",
        "decode",
        (81, 480, 832),
        5,
        {
            **BACK_ENDS,
            "chunk-4": {"chunk": 4},
            "float16": {"dtype": "float16"},
            "step": {"step": True},
            "jit-step": {"step": True, "jit": True},
        },
    ),
    "wan2.1-720p": Work("wan2.1", "decode", (81, 720, 1280), 2, is_published=False),
    "wan2.1-float32": Work("wan2.1", "decode", (81, 480, 832), 2, DEFAULT, dtype="float32"),
    "wan2.2": Work("wan2.2", "decode", (121, 704, 1280), 2),
    "cogvideox": Work("cogvideox", "decode", (49, 480, 720), 3),
    "hunyuan-video": Work("hunyuan-video", "decode", (17, 480, 832)),
    "hunyuan-video-large": Work(
        "hunyuan-video", "decode", (153, 480, 832), variants=DEFAULT, compare=False, is_published=False
    ),
    "hunyuan-video-1.5": Work("hunyuan-video-1.5", "decode", (17, 480, 832), 2),
    "ltx-video": Work("ltx-video", "decode", (121, 512, 768)),
    "ltx-2": Work("ltx-2", "decode", (121, 512, 768)),
    "taehv": Work("taehv", "decode", (81, 480, 832), compare=False),
    "minimax-h3": Work("minimax-h3", "decode", (22, 768, 1344), variants=DEFAULT, drawn_on="cuda"),
    "qwen-image": Work("qwen-image", "decode", (1, 1328, 1328)),
    "qwen-image-2.1": Work("qwen-image-2.1", "decode", (1, 1024, 1024)),
    "flux.1": Work("flux.1", "decode", (1024, 1024), variants=WITH_FLOAT16),
    "flux.2": Work("flux.2", "decode", (1024, 1024)),
    "dc-ae": Work("dc-ae", "decode", (1024, 1024), variants=WITH_FLOAT16),
    "taesd": Work("taesd", "decode", (1024, 1024), variants=WITH_FLOAT16),
    "wan2.1-encode": Work("wan2.1", "encode", (81, 480, 832), 5),
}
WORKS |= {
    f"{name}-encode": dataclasses.replace(WORKS[name], direction="encode", variants=DEFAULT)
    for name in MODELS
    if name in WORKS
}
# diffusers runs this encoder in float32 whatever it is asked for, and so does `dtype="auto"`.
WORKS["minimax-h3-encode"] = dataclasses.replace(WORKS["minimax-h3-encode"], dtype="float32")

ALSO_PUBLISHED = {"wan2.1-480p": ("triton", "float16", "step"), "flux.1": ("triton", "float16")}
"""The variants that the manual shows, beside each work's default."""

CPU_WORKS = {"wan2.1-cpu": Work("wan2.1", "decode", (17, 96, 128), variants=DEFAULT, dtype="float32")}
