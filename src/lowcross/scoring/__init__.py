"""Scores raw rows with a trained model, and measures it, all without PyTorch."""
