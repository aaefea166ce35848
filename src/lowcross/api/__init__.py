"""The public functions and `Model`, which tie the parts together. Import them from `lowcross` itself."""
