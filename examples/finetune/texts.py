"""Turns shards of text into sequences of tokens, and scores a model on them."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

import pyarrow.parquet
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

LENGTH = 64
BATCH = int(os.environ.get("BATCH", "8"))
# The most batches of each shard that are scored.
SCORED = int(os.environ.get("SCORED", "8"))


def batches(shards: Iterable[Path], tokenizer: PreTrainedTokenizerBase) -> torch.Tensor:
    """The texts end to end, cut into whole batches."""
    texts = pyarrow.parquet.read_table(list(shards))["text"].to_pylist()
    encoded = tokenizer([text + tokenizer.eos_token for text in texts], verbose=False)["input_ids"]
    tokens = torch.tensor([token for text in encoded for token in text])
    return tokens[: len(tokens) - len(tokens) % (BATCH * LENGTH)].view(-1, BATCH, LENGTH)


def loss(model: PreTrainedModel, batch: torch.Tensor) -> torch.Tensor:
    batch = batch.to(next(model.parameters()).device)
    logits = model(batch, use_cache=False).logits[:, :-1]
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


def score(model: PreTrainedModel, held_out: torch.Tensor) -> float:
    with torch.no_grad():
        losses = [loss(model.eval(), batch).item() for batch in held_out[:SCORED]]
    return float(sum(losses) / len(losses))
