description: "Ollama, LM Studio and llama.cpp, small and fast: GGUF with calibrated 4- to 8-bit weights"
format: gguf
bits: 4
budget: 4bit
methods: [search, awq, gptq]
