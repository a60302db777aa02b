# Its text half is converted.
name: qwen3.5-0.8b
models: Qwen/Qwen3.5-0.8B
recipes: [xnnpack-8da4w, onnx-q4, gguf-q4]
context: 2048
targets:
  - to: ~/edgeproof-releases/{model}/{recipe}
    max_regression: 0.25
