"""The fitted encoder, which turns raw columns into the ids and values that a network reads."""
