# Its text half is converted.
name: gemma4-e2b
models: google/gemma-4-E2B-it
recipes: [xnnpack-8da4w, onnx-q4f16, gguf-q4]
context: 2048
targets:
  - to: ~/edgeproof-releases/{model}/{recipe}
    max_regression: 0.25
