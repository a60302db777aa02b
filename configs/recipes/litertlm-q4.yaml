description: "Phones' CPUs and GPUs, smallest: LiteRT-LM with calibrated 4-bit weights"
format: litertlm
bits: 4
budget: 4bit
methods: [search, awq, rotate, gptq]
