"""The generation API: requests in, results out."""
