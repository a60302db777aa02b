"""Teach SmolLM2-135M three tools with a LoRA, on generated requests: `tool_calls.py FOLDER`.

It writes `train.jsonl`, `test.jsonl` and the adapter, `home-tools`. No request is in both files.
"""

import json
import random
import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "Answer with one call: set_timer, set_light or get_weather."
TRAIN, TEST, BATCH = 400, 200, 8
CITIES = "Lima Oslo Cairo Tokyo Paris Lagos Delhi Quito Perth Dublin Madrid Denver Hanoi Riga Accra"
ROOMS = "kitchen bedroom garage hallway office attic bathroom porch cellar nursery"
TOOLS: dict[str, tuple[list[str], dict[str, Any]]] = {
    "set_timer": (
        [
            "Set a {minutes} minute timer for the {label}.",
            "Check the {label} in {minutes} minutes.",
        ],
        {"minutes": range(2, 60, 3), "label": ["pasta", "laundry", "tea", "bread", "rice"]},
    ),
    "set_light": (
        ["Dim the {room} to {percent}%.", "I want the {room} lamp at {percent} percent."],
        {"room": ROOMS.split(), "percent": range(5, 101, 10)},
    ),
    "get_weather": (
        ["Will it rain in {city} on {day}?", "What is {day}'s forecast for {city}?"],
        {
            "city": CITIES.split(),
            "day": [f"{d}day" for d in ("Mon", "Tues", "Wednes", "Thurs", "Fri", "Satur", "Sun")],
        },
    ),
}


def chats() -> Iterator[list[dict[str, str]]]:
    for name, (requests, choices) in TOOLS.items():
        for request, values in product(requests, product(*choices.values())):
            arguments = dict(zip(choices, values, strict=True))
            yield [
                {"role": "system", "content": SYSTEM},
                {"role": "user", "content": request.format(**arguments)},
                {
                    "role": "assistant",
                    "content": json.dumps({"name": name, "arguments": arguments}),
                },
            ]


def train(rows: list[list[dict[str, str]]], folder: Path) -> None:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    base = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    lora = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(base, lora)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, len(rows) // BATCH)
    for start in range(0, len(rows), BATCH):
        batch = rows[start : start + BATCH]
        inputs = tokenizer.apply_chat_template(batch, padding=True, return_tensors="pt")
        labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
        for row, chat in zip(labels, batch, strict=True):  # Only the answer is learnt.
            prompt = tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True)
            row[: len(prompt["input_ids"])] = -100
        loss = model(**inputs, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        print(f"{start + len(batch)} of {len(rows)} rows, loss {loss.item():.3f}", flush=True)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def main(folder: Path) -> None:
    rows = random.Random(0).sample(list(chats()), TRAIN + TEST)
    folder.mkdir(parents=True, exist_ok=True)
    for name, part in (("train", rows[:TRAIN]), ("test", rows[TRAIN:])):
        lines = (json.dumps({"messages": chat}) + "\n" for chat in part)
        (folder / f"{name}.jsonl").write_text("".join(lines))
    train(rows[:TRAIN], folder / "home-tools")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
