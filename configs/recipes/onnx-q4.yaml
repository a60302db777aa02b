description: Transformers.js, calibrated 4-bit weights
format: onnx
bits: 4
budget: 4bit
methods: [search, awq, gptq]
