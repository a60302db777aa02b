description: "Browsers with WebGPU: calibrated 4-bit weights, fp16 where it is safe"
format: onnx
bits: 4
budget: 4bit
methods: [search, awq, gptq]
half: true
