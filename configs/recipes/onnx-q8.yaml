description: Transformers.js, 8-bit weights
format: onnx
bits: 8
budget: 8bit
