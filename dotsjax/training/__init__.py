"""Training: losses, the sharded step, and the loop around it."""
