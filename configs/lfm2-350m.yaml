name: lfm2-350m
models: LiquidAI/LFM2-350M
recipes: [xnnpack-8da4w, onnx-q4, gguf-q4]
context: 2048
targets:
  - to: ~/edgeproof-releases/{model}/{recipe}
    max_regression: 0.25
