"""Local and bucket files: paths, atomic writes, ownership, checksums and locks."""
