description: "Servers that need AutoAWQ's GEMM layout, such as transformers with gptqmodel"
format: awq-gemm
bits: 4
budget: awq-gemm
methods: [search, awq, gptq]
