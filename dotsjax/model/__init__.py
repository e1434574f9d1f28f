"""The networks. No I/O happens here.

A constructor builds a shape-only module: every weight is a `jax.ShapeDtypeStruct` until a checkpoint fills it.
"""
