"""Plain typed data that every other package shares: the settings, the layout of a row and the network."""
