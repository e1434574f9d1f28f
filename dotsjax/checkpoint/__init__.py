"""Checkpoints: the PyTorch layout, the Orbax format and the Hub."""
