"""The network: its spec, and the backends that run it."""
