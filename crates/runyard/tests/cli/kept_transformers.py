"""A stock script for Transformers' Trainer, in which every kind of state matters to the result.

Each fault is `STEP:MOMENT`, and the Nth kills the last rank in attempt N.
"""

import argparse
import hashlib
import os
import signal

import torch
from transformers import (
    EarlyStoppingCallback,
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

parser = argparse.ArgumentParser()
parser.add_argument("faults", nargs="*")
parser.add_argument("--find-batch-size", action="store_true")
args = parser.parse_args()

rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
fault = [*args.faults, ""][min(int(os.environ["RUNYARD_ATTEMPT"]), len(args.faults))]
folder = f"{os.environ['RUNYARD_OUTPUT_DIR']}/checkpoints"


def reach(moment):
    if fault == f"{trainer.state.global_step}:{moment}" and rank == ranks - 1:
        os.kill(os.getpid(), signal.SIGKILL)


def say(line):
    if rank == 0:
        print(f"{line}\n", end="", flush=True)


class Collator:
    """Like that for masked language models, it draws random numbers, some of them its own."""

    def __init__(self):
        self.generator = torch.Generator().manual_seed(7)

    def __call__(self, samples):
        tokens = torch.stack([it["input_ids"] for it in samples])
        if tokens.min() > 0:
            say("a batch")
        draws = torch.rand(tokens.shape) + torch.rand(tokens.shape, generator=self.generator)
        return {"input_ids": tokens * (draws > 0.4), "labels": tokens}


def score(_):
    reach("evaluation")
    return {"score": -abs(trainer.state.global_step - 8)}


class Faults(TrainerCallback):
    def on_epoch_begin(self, *_, **__):
        torch.rand(1)

    def on_optimizer_step(self, *_, **__):
        reach("step")

    def on_evaluate(self, *_, **__):
        if fault == f"{trainer.state.global_step}:saving":
            os.makedirs(f"{folder}/checkpoint-{trainer.state.global_step}", exist_ok=True)
            reach("saving")

    def on_epoch_end(self, *_, **__):
        reach("epoch")


set_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_positions=8, n_embd=16, n_layer=1, n_head=2))
arguments = TrainingArguments(
    folder,
    use_cpu=True,
    ddp_backend="gloo" if ranks > 1 else None,
    ddp_find_unused_parameters=False,
    num_train_epochs=9,
    learning_rate=0.01,
    per_device_train_batch_size=4,
    auto_find_batch_size=args.find_batch_size,
    gradient_accumulation_steps=2,
    logging_steps=5,
    eval_strategy="steps",
    eval_steps=4,
    save_steps=4,
    save_total_limit=2,
    load_best_model_at_end=True,
    metric_for_best_model="score",
    disable_tqdm=True,
    report_to=[],
)
trainer = Trainer(
    model,
    arguments,
    Collator(),
    train_dataset=[{"input_ids": it} for it in torch.randint(1, 16, (44 * ranks, 8))],
    eval_dataset=[{"input_ids": torch.arange(8)}] * ranks,
    compute_metrics=score,
    callbacks=[Faults(), EarlyStoppingCallback(2)],
)
if os.path.isdir(folder) and os.listdir(folder):
    result = trainer.train(resume_from_checkpoint=True)
else:
    result = trainer.train()
reach("end")

keys = ("step", "loss", "eval_loss", "learning_rate", "train_loss", "total_flos")
history = [[entry.get(key) for key in keys] for entry in trainer.state.log_history]
weights = b"".join(it.numpy().tobytes() for it in model.state_dict().values())
digest = hashlib.sha256(weights + repr(history).encode()).hexdigest()[:16]
say(f"result {digest} at {result.global_step}, {result.training_loss} {sorted(os.listdir(folder))}")
