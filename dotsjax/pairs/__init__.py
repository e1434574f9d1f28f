"""Edit pairs from ordinary recordings."""
