description: "Ollama, LM Studio and llama.cpp, unquantised: GGUF in fp16"
format: gguf
bits: 16
budget: fp16
