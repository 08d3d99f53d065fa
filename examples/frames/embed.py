"""Embeds text with a model from Hugging Face, which each worker loads once, and then searches it.

pip install torch transformers
python examples/frames/embed.py --query "a pet that sleeps" [--input 'texts/*.parquet'] [--gpus 0.5]
"""

from __future__ import annotations

import argparse

import pyarrow as pa

import runyard.data

SAMPLES = [
    "The cat naps on the windowsill all afternoon.",
    "Interest rates rose for the third quarter in a row.",
    "Knead the dough until it is smooth, and let it rise.",
    "The striker scored twice in the second half.",
    "A compiler turns source code into machine instructions.",
    "The glacier has retreated by a kilometre in ten years.",
]


class Embedder:
    def __init__(self, name: str) -> None:
        import torch
        from transformers import AutoModel, AutoTokenizer

        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModel.from_pretrained(name).to(self.device).eval()
        print(f"loaded {name} on {self.device}")

    def __call__(self, table: pa.Table) -> pa.Table:
        import torch

        texts = table["text"].to_pylist()
        tokens = self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        with torch.inference_mode():
            states = self.model(**tokens.to(self.device)).last_hidden_state
        sums = (states * tokens["attention_mask"].unsqueeze(-1)).sum(dim=1)
        vectors = torch.nn.functional.normalize(sums).float().cpu().numpy()
        column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
        return table.append_column("embedding", column)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--input", help="Parquet files with a column `text`")
parser.add_argument("--output", default="embeddings")
parser.add_argument("--query", default="a pet that sleeps")
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--partitions", type=int, default=6)
parser.add_argument("--gpus", type=float, default=0, help="for each task")
args = parser.parse_args()

with runyard.data.init() as session:

    def embedded(texts: runyard.data.DataFrame) -> runyard.data.DataFrame:
        return texts.map_batches(
            Embedder, fn_constructor_args=[args.model], batch_size=64, gpus=args.gpus
        )

    samples = session.from_items([{"text": text} for text in SAMPLES])
    texts = session.read_parquet(args.input) if args.input else samples
    texts = texts.repartition(args.partitions, by_rows=True).filter("text is not null")
    embedded(texts).write_parquet(args.output, mode="overwrite")

    # A frame of one partition goes to every partition of the other.
    scores = session.partial_sql(
        "select t.text, list_dot_product(t.embedding, q.embedding) as score from {0} t, {1} q "
        "order by score desc limit 3",
        session.read_parquet(args.output).repartition(args.partitions),
        embedded(session.from_items([{"text": args.query}])),
    )
    for row in scores.sort("score desc", 1).take(3):
        print("{score:.2f} {text}".format(**row))
