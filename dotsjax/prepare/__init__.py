"""`dotsjax prepare`: encodes corpora into training shards."""
