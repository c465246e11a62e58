"""A DPO run whose pairs hold their prompt twice. It is stopped, and trains after the advised fix.

Many preference sets store whole conversations in `chosen` and `rejected`, with the prompt once more beside them.
"""

from pathlib import Path
from typing import Any

from datasets import Dataset
from peft import LoraConfig
from trl import DPOConfig, DPOTrainer

from tokguard import GuardError, guarded


def as_a_pair(row: dict[str, Any]) -> dict[str, Any]:
    question, answer = row["messages"]
    shrug = {"role": "assistant", "content": "I do not know."}
    return {"prompt": [question], "chosen": [question, answer], "rejected": [question, shrug]}


def train(pairs: Dataset) -> None:
    settings = DPOConfig(
        "out/dpo", max_steps=2, per_device_train_batch_size=1, save_strategy="no", use_cpu=True, bf16=False
    )
    model, lora = "HuggingFaceTB/SmolLM2-135M-Instruct", LoraConfig(task_type="CAUSAL_LM")
    trainer = guarded(DPOTrainer)(model, args=settings, train_dataset=pairs, peft_config=lora)
    trainer.preview(0)
    trainer.train()


pairs = Dataset.from_json(str(Path(__file__).with_name("conversions.jsonl"))).map(as_a_pair, remove_columns="messages")
try:
    train(pairs)
except GuardError:
    print("\n== Stopped before step 1. As advised, the column `prompt` is removed", flush=True)
train(pairs.remove_columns("prompt"))
