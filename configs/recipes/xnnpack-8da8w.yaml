description: ExecuTorch, 8-bit weights and activations
format: executorch
bits: 8
budget: 8bit
methods: [awq]
calibration_tokens: 1024
