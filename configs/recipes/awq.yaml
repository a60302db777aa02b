description: "Servers: compressed-tensors W4A16, for transformers and vLLM"
format: awq
bits: 4
budget: 4bit
methods: [search, awq, gptq]
