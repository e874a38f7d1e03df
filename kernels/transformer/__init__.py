"""The fused operations of a transformer's block, each with a reference in plain JAX and a GPU kernel."""
