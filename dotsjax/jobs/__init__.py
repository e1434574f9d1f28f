"""Resumable multi-host jobs and their manifests. Nothing here imports JAX."""
