"""Run an ONNX folder in onnxruntime, Node and a browser."""
