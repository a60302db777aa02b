description: "Ollama, LM Studio and llama.cpp, smallest: GGUF with calibrated 3- to 8-bit weights"
format: gguf
bits: 4
mixture: Q3_K_M
budget: 4bit
methods: [search, awq, gptq]
