# Gemma is gated: accept its terms on the Hub, then run `hf auth login`.
name: gemma3-270m
models: google/gemma-3-270m-it
recipes: [xnnpack-8da8w, xnnpack-8da4w, onnx-q4]
context: 2048
schedule: "0 3 * * *"
targets:
  - to: ~/edgeproof-releases/{model}/{recipe}
    max_regression: 0.25
