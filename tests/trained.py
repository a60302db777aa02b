"""Tiny models that have learnt some text, in seconds. Their errors behave as a real model's do."""

from copy import deepcopy
from functools import cache

import torch
from tokenizers import Tokenizer

from edgeproof.checks.probes import passage
from tests.models import BOS, _trained_tokenizer, tiny_model

LENGTH = 32
STEPS = 150
BATCH = 8
RATE = 3e-3
"""Low enough for every CPU to reach the same weights. At 1e-2, their roundings grow apart."""
MIXTURE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SETTINGS = {"llama": {}, "qwen3_moe": MIXTURE | {"norm_topk_prob": True}}


@cache
def _tokens():
    return torch.tensor(Tokenizer.from_str(_trained_tokenizer()).encode(passage("filler")).ids)


def text_rows(count, seed):
    """Windows of the text that the models learn, each after BOS, [count, LENGTH]."""
    generator = torch.Generator().manual_seed(seed)
    starts = torch.randint(len(_tokens()) - LENGTH, (count, 1), generator=generator)
    rows = _tokens()[starts + torch.arange(LENGTH)]
    rows[:, 0] = BOS
    return rows


@cache
@torch.enable_grad()
def _train(family, seed):
    model = tiny_model(family, seed, initializer_range=0.05, **SETTINGS[family])
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.05, STEPS)
    for batch in text_rows(STEPS * BATCH, seed).split(BATCH):
        model(batch, labels=batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model.requires_grad_(False)


def trained_model(family="llama", seed=0):
    return deepcopy(_train(family, seed))
