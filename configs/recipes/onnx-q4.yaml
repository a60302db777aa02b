description: "Browsers and Node, smallest: calibrated 4-bit weights for Transformers.js"
format: onnx
bits: 4
budget: 4bit
methods: [search, awq, gptq]
