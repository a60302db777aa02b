description: AutoAWQ's GEMM layout, for transformers with gptqmodel
format: awq-gemm
bits: 4
budget: awq-gemm
methods: [search, awq, gptq]
