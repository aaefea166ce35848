"""The stages that take raw rows to the inputs of the network."""
