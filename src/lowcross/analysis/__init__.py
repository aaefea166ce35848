"""Questions about a model or a table: which crosses matter, which model is best, which settings."""
