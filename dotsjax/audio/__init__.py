"""Reading, writing and preparing waveforms, in NumPy."""
