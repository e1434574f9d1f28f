"""`dotsjax batch`: generates the rows of a manifest."""
