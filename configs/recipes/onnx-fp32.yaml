description: "Debugging in Transformers.js: not quantised"
format: onnx
bits: 32
budget: fp32
