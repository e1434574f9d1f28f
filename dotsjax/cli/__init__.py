"""The `dotsjax` command."""
