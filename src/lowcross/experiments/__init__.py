"""`compare` and `tune`, which train many models on one set of encoded rows."""
