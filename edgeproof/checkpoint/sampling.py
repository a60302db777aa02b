"""Text that a model writes itself, for calibration and for probes longer than the shipped text."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from edgeproof.process.count import between, counted

BATCH = 96
BLOCK = 256


def draw(logits: Tensor, generator: torch.Generator) -> Tensor:
    """One token for each row. Choosing a block first is far quicker over a large vocabulary."""
    tokens = []
    # On a CPU, few enough to stay in its cache. The generator is the CPU's on any device.
    for rows in logits.split(4 if logits.is_cpu else BATCH):
        weights = torch.nn.functional.pad(rows.softmax(-1), (0, -rows.shape[-1] % BLOCK))
        blocks = weights.unflatten(-1, (-1, BLOCK))
        block = torch.multinomial(blocks.sum(-1).cpu(), 1, generator=generator)[:, 0]
        chosen = blocks[torch.arange(len(block)), block.to(blocks.device)].cpu()
        within = torch.multinomial(chosen, 1, generator=generator)
        tokens += (block * BLOCK + within[:, 0]).tolist()
    return torch.tensor(tokens)


@torch.inference_mode()
def continue_texts(
    model: PreTrainedModel,
    prompts: list[list[int]],
    length: int,
    seed: int,
    temperature: float = 0.9,
    banned: Sequence[int] = (),
) -> Tensor:
    """Extend each prompt to `length` tokens, none of them `banned`. Returns [prompts, length]."""
    generator = torch.Generator().manual_seed(seed)
    texts = torch.full((len(prompts), length), -1)
    for row, prompt in zip(texts, prompts, strict=True):
        row[: len(prompt)] = torch.tensor(prompt[:length])
    # Eager attention copies the cache for each query head, but torch's own has no soft-cap.
    if model._supports_sdpa and not getattr(model.config, "attn_logit_softcapping", None):
        model.config._attn_implementation = "sdpa"
    try:
        for start in range(0, len(texts), BATCH):
            batch = texts[start : start + BATCH]
            with between(start / len(texts), (start + len(batch)) / len(texts)):
                _fill(model, batch, temperature, banned, generator)
    finally:
        model.config._attn_implementation = "eager"
    return texts


def _fill(
    model: PreTrainedModel,
    batch: Tensor,
    temperature: float,
    banned: Sequence[int],
    generator: torch.Generator,
) -> None:
    """Rows advance together, with no padding: one still in its prompt ignores what was drawn."""
    cache = DynamicCache(config=model.config)
    for position in counted(range(1, batch.shape[1])):
        logits = model(batch[:, position - 1 : position], cache=cache).logits[:, 0]
        if banned:
            logits[:, list(banned)] = -torch.inf
        given = batch[:, position]
        given.copy_(torch.where(given < 0, draw(logits.div_(temperature), generator), given))
