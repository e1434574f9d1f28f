"""Speech measurement: alignment, pitch and recognition."""
