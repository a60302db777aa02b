description: "Plain torch: a torch.export program with its cache inside"
format: pt2
bits: 32
budget: fp32
