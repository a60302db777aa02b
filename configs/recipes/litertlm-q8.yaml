description: "Phones' CPUs and GPUs, closest to the original: LiteRT-LM with 8-bit weights"
format: litertlm
bits: 8
budget: 8bit
methods: [awq]
calibration_tokens: 1024
