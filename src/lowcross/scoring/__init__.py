"""Runs and measures a trained model, and reads and writes its folder, all without PyTorch."""
