"""Live features: what has lately happened to a user, an item and their pairs."""
