# Gemma is gated: accept its terms on the Hub, then run `hf auth login`.
# This checkpoint is multimodal, and its text half is converted.
name: gemma3-4b
models: google/gemma-3-4b-it
recipes: [xnnpack-8da4w, awq]
context: 2048
schedule: "0 3 * * *"
targets:
  - to: ~/edgeproof-releases/{model}/{recipe}
    max_regression: 0.25
