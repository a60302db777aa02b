# Open chat models: this runs as it is.
name: smollm2
models:
  - HuggingFaceTB/SmolLM2-135M-Instruct
  - model: HuggingFaceTB/SmolLM2-360M-Instruct
    context: 4096
recipes: [xnnpack-8da8w, xnnpack-8da4w]
targets: ~/edgeproof-releases/{model}/{recipe}
