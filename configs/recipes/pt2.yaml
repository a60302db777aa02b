description: torch.export program with its cache inside, for plain torch
format: pt2
bits: 32
budget: fp32
