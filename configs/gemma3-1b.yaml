# Gemma is gated: accept its terms on the Hub, then run `hf auth login`.
name: gemma3-1b
models: google/gemma-3-1b-it
recipes: [xnnpack-8da4w, onnx-q4, awq]
context: 2048
schedule: "0 3 * * *"
targets:
  - to: ~/edgeproof-releases/{model}/{recipe}
    max_regression: 0.25
