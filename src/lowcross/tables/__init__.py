"""Reads files and frames as chunks of Arrow columns, and says what a cell means whatever its type."""
