"""The `VAE` class, and the inference of a `Spec` for a user's own networks."""
