"""The convolution, with the work around it that a back end may fuse. Internal: layers reach it through `jaxvae.nn`."""
