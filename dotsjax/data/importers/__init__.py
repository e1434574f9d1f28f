"""Readers of corpus formats, one module for each."""
