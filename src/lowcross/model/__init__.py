"""A trained model: its network, its scores, its folder and its metrics."""
