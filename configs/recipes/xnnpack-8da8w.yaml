description: "Phones, closest to the original: ExecuTorch with 8-bit weights"
format: executorch
bits: 8
budget: 8bit
methods: [awq]
calibration_tokens: 1024
