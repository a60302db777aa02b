description: "Browsers and Node, closest to the original: 8-bit weights for Transformers.js"
format: onnx
bits: 8
budget: 8bit
