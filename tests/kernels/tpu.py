"""Compiles for a TPU v5e on a machine that has none. Run as a script, since the settings must precede JAX's start."""

import os

# With these set, the TPU library asks no metadata server where it is.
WITHOUT_A_TPU = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",
    "TPU_WORKER_HOSTNAMES": "localhost",
}


def main():
    os.environ |= WITHOUT_A_TPU
    import jax
    import numpy as np
    from flax import nnx
    from jax.experimental import topologies
    from jax.sharding import NamedSharding
    from jax.sharding import PartitionSpec as P

    import jaxvae
    from jaxvae.kernels.cat_pad import api, mosaic_tpu
    from tests import reference

    mesh = jax.sharding.Mesh(np.array(topologies.get_topology_desc("v5e:2x4", "tpu").devices), "height")

    def compile(fn, *arguments, spec):
        sharding = NamedSharding(mesh, spec)
        arguments = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments)
        return jax.jit(fn).lower(*arguments).compile().as_text()

    def cat_pad(x, cache):
        return api._run(x, cache, ((2, 0), (1, 1), (1, 1)), mosaic_tpu.cat_pad)

    rows = P(None, None, "height")
    for dtype in ("bfloat16", "float32"):
        x, cache = (jax.ShapeDtypeStruct((1, frames, 480, 832, 96), dtype) for frames in (4, 2))
        text = compile(
            jax.shard_map(cat_pad, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False), x, cache, spec=rows
        )
        assert "tpu_custom_call" in text

    vae = jax.eval_shape(lambda: jaxvae.models.build(reference.config("wan2.1"), dtype="bfloat16", rngs=nnx.Rngs(0)))
    z = jax.ShapeDtypeStruct((1, 3, 12, 64, 4), "bfloat16")  # Wide enough to be cut into strips.
    assert "collective-permute" in compile(lambda vae, z: vae.decode(z, mesh=mesh), vae, z, spec=P())


if __name__ == "__main__":
    main()
