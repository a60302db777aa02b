description: ExecuTorch, calibrated 4-bit weights, 8-bit activations
format: executorch
bits: 4
budget: 4bit
methods: [search, awq, gptq]
head_bits: 4
