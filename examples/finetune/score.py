"""Scores a model on one shard."""

from __future__ import annotations

import argparse
import json
import math
from pathlib import Path

import texts
from transformers import AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shard", type=Path)
    parser.add_argument(
        "--model", required=True, help="a folder, or a name on the Hugging Face Hub"
    )
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()

    batches = texts.batches([args.shard], AutoTokenizer.from_pretrained(args.model))
    perplexity = math.exp(texts.score(AutoModelForCausalLM.from_pretrained(args.model), batches))
    result = json.dumps({"shard": args.shard.name, "perplexity": perplexity})
    (args.out / f"{args.shard.stem}.json").write_text(f"{result}\n")
    print(f"perplexity {perplexity:.1f}")


if __name__ == "__main__":
    main()
