"""Generate from a `.pt2` in a process that has imported torch and nothing of edgeproof."""

import json
import sys
import time

import torch


@torch.no_grad()
def main(path: str, prompt: list[int], count: int) -> None:
    model = torch.export.load(path).module()
    tokens = list(prompt)
    fed = prompt
    times = [time.perf_counter()]
    for _ in range(count):
        logits = model(torch.tensor([fed]), torch.arange(len(tokens) - len(fed), len(tokens)))
        fed = [int(logits[0, -1].argmax())]
        tokens += fed
        times.append(time.perf_counter())
    speeds = {
        "prefill_tok_s": len(prompt) / (times[1] - times[0]),
        "decode_tok_s": (count - 1) / (times[-1] - times[1]),
    }
    print(json.dumps({"tokens": tokens[len(prompt) :], **speeds}))


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]), int(sys.argv[3]))
