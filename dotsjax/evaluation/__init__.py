"""`dotsjax score`: doteBench's metrics and the report."""
