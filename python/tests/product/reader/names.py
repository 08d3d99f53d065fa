"""What the manual's Python takes for granted."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet
from torchx import specs

Path("in").mkdir(exist_ok=True)
pyarrow.parquet.write_table(pyarrow.table({"key": [1, 2, 1], "x": [3, 4, 5]}), "in/a.parquet")
Path("posts.jsonl").write_text('{"id": 1, "text": "a"}\n{"id": \n')
app = specs.AppDef("train", [specs.Role("train", "", entrypoint="python3", args=["train.py"])])
loader, loss, manifest = range(3), 0.5, Path("manifest.txt")
load, embed = str.upper, len
model = SimpleNamespace(state_dict=dict, load_state_dict=print)


def learn(rollout):
    sys.exit(rollout != "rollout")
