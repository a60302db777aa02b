description: "Phones, smallest: ExecuTorch with calibrated 4-bit weights"
format: executorch
bits: 4
budget: 4bit
methods: [search, awq, rotate, gptq]
head_bits: 4
