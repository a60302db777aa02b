description: "Debugging on phones: LiteRT-LM, not quantised"
format: litertlm
bits: 32
budget: fp32
