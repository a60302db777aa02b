"""ONNX folders for Transformers.js."""
