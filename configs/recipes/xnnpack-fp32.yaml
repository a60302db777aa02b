description: "Debugging on phones: ExecuTorch, not quantised"
format: executorch
bits: 32
budget: fp32
