"""`dotsjax doctor`: checks a device's results against the CPU."""
