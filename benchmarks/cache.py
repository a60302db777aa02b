"""An 8-bit cache beside an fp32 one, at position 8,000: `python -m benchmarks.cache MODEL`."""

import argparse
from statistics import median

from benchmarks.building import build, plan_of
from benchmarks.quality import KINDS, figures, print_head, print_row, spread
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.formats.executorch.running.stock_runner import Session, run_stock

POSITION, CONTEXT, NEW_TOKENS = 8000, 8192, 48


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    files = {}
    for bits in (32, 8):
        plan = plan_of(args.model, {"base": "xnnpack-8da8w", "cache_bits": bits}, CONTEXT)
        files[bits] = build(plan, checks=False)["lower"].folder / "model.pte"
    tokenizer = Tokenizer(files[32].parent)
    tokens = tokenizer.encode(KINDS["prose"].read_text(encoding="utf-8") * 20)[:POSITION]
    prompts = [(tokenizer.decode(tokens), NEW_TOKENS)]
    sessions: dict[int, list[Session]] = {bits: [] for bits in files}
    for _ in range(args.rounds):
        for bits, file in files.items():
            sessions[bits].append(run_stock(file, tokenizer.path, prompts))
    print_head("cache_bits", "RAM MB", "prefill tok/s", "decode tok/s", "KL")
    for bits, file in files.items():
        replies = [session.replies[0] for session in sessions[bits]]
        print_row(
            bits,
            f"{median(session.ram_mb for session in sessions[bits]):.0f}",
            spread([reply.prefill_tok_s for reply in replies]),
            spread([reply.decode_tok_s for reply in replies], 1),
            f"{figures(file, args.model, {'prose': KINDS['prose']})['prose']['kl']:.4f}",
        )


if __name__ == "__main__":
    main()
