"""A GRPO run whose reward can never see the answer. It is stopped, and trains after the advised fix.

The prompts are conversations, so each completion is a list of messages, and no string is ever `in` that list.
"""

from collections.abc import Callable
from typing import Any

from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

from tokguard import GuardError, guarded

CAPITALS = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Peru": "Lima"}


def blind(completions: list[Any], city: list[str], **kwargs: Any) -> list[float]:
    return [float(right in completion) for completion, right in zip(completions, city, strict=True)]


def seeing(completions: list[Any], city: list[str], **kwargs: Any) -> list[float]:
    return [float(right in completion[-1]["content"]) for completion, right in zip(completions, city, strict=True)]


def train(reward: Callable[..., list[float]]) -> None:
    rows = [
        {"prompt": [{"role": "user", "content": f"What is the capital of {land}? Answer in one word."}], "city": city}
        for land, city in CAPITALS.items()
    ]
    sizes = {"per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 16}
    settings = GRPOConfig(
        "out/grpo", max_steps=1, logging_steps=1, save_strategy="no", use_cpu=True, bf16=False, **sizes
    )
    model, lora = "HuggingFaceTB/SmolLM2-135M-Instruct", LoraConfig(task_type="CAUSAL_LM")
    guarded(GRPOTrainer)(model, reward, settings, Dataset.from_list(rows), peft_config=lora).train()


try:
    train(blind)
except GuardError:
    print("\n== Stopped before the first update. As advised, the reward reads the text", flush=True)
train(seeing)
