"""JAX setup: meshes, compilation and multi-host initialization."""
