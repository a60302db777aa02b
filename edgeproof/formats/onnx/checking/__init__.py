"""The runtime gate of an ONNX folder."""
