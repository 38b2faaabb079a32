"""Sentiment across product categories: python -m examples.tasks.text"""

import json
from pathlib import Path
from typing import Any

import peft
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

from .training import Problem, run_example

MODEL_NAME = "sentence-transformers/all-MiniLM-L6-v2"
MAX_TOKEN_COUNT = 32


def create_problem(data: Path, source: str, target: str, uses_lora: bool = False) -> Problem:
    tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)
    model: Any = AutoModelForSequenceClassification.from_pretrained(MODEL_NAME, num_labels=2)
    if uses_lora:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", lora_alpha=32))

    def load_reviews(domain: str, **options: Any) -> DataLoader[Any]:
        lines = (data / "reviews" / f"{domain}.jsonl").read_bytes().splitlines()
        samples: Any = [
            tokenizer(review["text"], truncation=True, max_length=MAX_TOKEN_COUNT)
            | {"labels": review["label"]}
            for review in map(json.loads, lines)
        ]
        return DataLoader(samples, 16, collate_fn=DataCollatorWithPadding(tokenizer), **options)

    @torch.no_grad()
    def measure_accuracy() -> float:
        batches = load_reviews(target)
        hits = [model(**batch).logits.argmax(dim=1) == batch["labels"] for batch in batches]
        return 100 * torch.cat(hits).float().mean().item()

    return Problem(
        model,
        source=load_reviews(source, shuffle=True),
        target=load_reviews(target, shuffle=True),
        compute_loss=lambda batch: model(**batch).loss,
        measure=measure_accuracy,
        step_count=100,
        learning_rate=3e-3 if uses_lora else 2e-4,
    )


if __name__ == "__main__":
    run_example(create_problem, "books", "kitchen", "accuracy")
