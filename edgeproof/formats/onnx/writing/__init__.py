"""Write a graph and its weights as ONNX."""
