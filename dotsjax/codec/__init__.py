"""Runs the VAE and the speaker encoder in fixed shapes."""
