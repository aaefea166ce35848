"""Turns a click log into training data: splits it, fits the encoder and stores the encoded rows."""
