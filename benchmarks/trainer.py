"""Fine-tune pretrained models through transformers' Trainer: `python -m benchmarks.trainer`.

The texts are paragraphs of Python's own help, so their lengths are mixed. Dropout is off, so that
the losses can be compared with eager's.
"""

import argparse
import copy
import itertools
import os
import tempfile
import time
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers as tr
from peft import LoraConfig, get_peft_model
from rich.console import Console
from rich.table import Table
from torch import nn

from benchmarks.speed import turn_dropout_off
from benchmarks.timing import ENGINES

BATCH, LONGEST, WARM_UP = 8, 128, 4
PARAGRAPHS = [" ".join(p.split()) for text in topics.values() for p in text.split("\n\n")]
TEXTS = [text for text in PARAGRAPHS if len(text) > 80]
Job = tuple[nn.Module, list[dict[str, Any]], Any]


def distilbert() -> Job:
    """Tell whether a paragraph quotes code."""
    name = "distilbert/distilbert-base-uncased"
    tokenizer = tr.AutoTokenizer.from_pretrained(name)
    rows = [
        {**tokenizer(text, truncation=True, max_length=LONGEST), "labels": int('"' in text)}
        for text in TEXTS
    ]
    model = tr.AutoModelForSequenceClassification.from_pretrained(name)
    return model, rows, tr.DataCollatorWithPadding(tokenizer)


def smollm2_lora() -> Job:
    """Go on from the first third of a paragraph, with adapters of rank 8."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = tr.AutoTokenizer.from_pretrained(name)
    rows = [dict(tokenizer(text, truncation=True, max_length=LONGEST)) for text in TEXTS]
    for row in rows:
        prompt = len(row["input_ids"]) // 3
        row["labels"] = [-100] * prompt + row["input_ids"][prompt:]
    model = tr.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False)
    settings = LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=["q_proj", "v_proj"])
    return get_peft_model(model, settings), rows, tr.DataCollatorForSeq2Seq(tokenizer)


JOBS = {job.__name__: job for job in (distilbert, smollm2_lora)}


class Clock(tr.TrainerCallback):
    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.times.append(time.perf_counter())


def train(job: Job, engine: str, steps: int) -> tuple[list[float], list[float]]:
    """Each step's loss and seconds."""
    model, rows, collator = job
    with tempfile.TemporaryDirectory() as folder:
        arguments = tr.TrainingArguments(
            folder, max_steps=steps, per_device_train_batch_size=BATCH, logging_steps=1,
            save_strategy="no", report_to=[], use_cpu=True, disable_tqdm=True,
        )  # fmt: skip
        wrapped, clock = ENGINES[engine](copy.deepcopy(model)), Clock()
        trainer = tr.Trainer(wrapped, arguments, collator, rows, callbacks=[clock])
        trainer.remove_callback(tr.PrinterCallback)
        trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return losses, [b - a for a, b in itertools.pairwise(clock.times)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", choices=JOBS, help="run this one alone")
    parser.add_argument("--steps", type=int, default=16, help=f"more than {WARM_UP}")
    args = parser.parse_args()
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    table = Table("job", "eager s a step", "speed", "s to compile", "losses differ by")
    for name in [args.job] if args.job else JOBS:
        torch.manual_seed(0)
        job = JOBS[name]()
        turn_dropout_off(job[0])
        (expected, eager), (losses, ours) = (
            train(job, e, args.steps) for e in ("eager", "ortgrad")
        )
        speed = sum(eager[WARM_UP:]) / sum(ours[WARM_UP:])
        compiling = sum(ours[:WARM_UP]) - sum(eager[:WARM_UP]) / speed
        error = max(abs(a / b - 1) for a, b in zip(losses, expected, strict=True))
        each = sum(eager[WARM_UP:]) / (args.steps - WARM_UP)
        table.add_row(name, f"{each:.2f}", f"{speed:.2f}", f"{compiling:.0f}", f"{error:.0e}")
    Console().print(table)


if __name__ == "__main__":
    main()
