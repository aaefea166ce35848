"""Plain typed data that every other package shares: the settings and the layout of a row."""
