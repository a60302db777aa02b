description: "Ollama, LM Studio and llama.cpp, close to the original: GGUF with 8-bit weights"
format: gguf
bits: 8
budget: 8bit
