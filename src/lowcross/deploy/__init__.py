"""Putting a model to work: the ONNX export and the server. Each needs its extra."""
