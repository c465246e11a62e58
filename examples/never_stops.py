"""A fine-tune that looks fine and never stops: a base model, ChatML and LoRA. Takes a few minutes on a CPU.

SmolLM2's base model has never seen <|im_end|>, and LoRA leaves its embedding frozen.
"""

from pathlib import Path
from typing import Any

import datasets
import transformers
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, set_seed
from trl import SFTConfig, SFTTrainer

from tokguard import GuardedSFTTrainer, GuardError

MODEL, STEPS, LIMIT = "HuggingFaceTB/SmolLM2-135M", 30, 40
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PLAIN_WORDS = (
    "{% for m in messages %}{{ m.role }}:\n{{ m.content }}{{ eos_token if m.role == 'assistant' }}{{ '\n' }}"
    "{% endfor %}{% if add_generation_prompt %}assistant:\n{% endif %}"
)

datasets.disable_progress_bars()
transformers.logging.disable_progress_bar()
rows = datasets.Dataset.from_json(str(Path(__file__).with_name("conversions.jsonl")))
train_rows, questions = rows.select(range(40)), [row["messages"][:1] for row in rows.select(range(40, 48))]


def build(kind: Any, template: str, eos: str) -> Any:
    set_seed(0)
    trainer = kind(
        AutoModelForCausalLM.from_pretrained(MODEL).float(),
        SFTConfig(
            "out/never-stops",
            max_steps=STEPS,
            per_device_train_batch_size=2,
            learning_rate=2e-3,
            save_strategy="no",
            use_cpu=True,
            bf16=False,
            activation_checkpointing=False,
            report_to="none",
            disable_tqdm=True,
        ),
        train_dataset=train_rows,
        processing_class=AutoTokenizer.from_pretrained(MODEL, chat_template=template, eos_token=eos, pad_token=eos),
        peft_config=LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"),
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def train_and_ask(trainer: Any) -> None:
    loss, tokenizer = trainer.train().training_loss, trainer.processing_class
    texts = tokenizer.apply_chat_template(questions, add_generation_prompt=True, tokenize=False)
    prompts = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt")
    stop = tokenizer.eos_token_id
    written = trainer.model.eval().generate(**prompts, max_new_tokens=LIMIT, eos_token_id=stop, pad_token_id=stop)
    answers = written[:, prompts["input_ids"].shape[1] :].tolist()
    stopped = sum(stop in answer for answer in answers)
    print(f"mean loss {loss:.2f}; {stopped} of {len(answers)} answers stop within {LIMIT} tokens")
    print(f"  {questions[0][0]['content']} {tokenizer.decode(answers[0], skip_special_tokens=True)!r}", flush=True)


print("\n== Unguarded", flush=True)
train_and_ask(build(SFTTrainer, CHATML, "<|im_end|>"))

print("\n== The same run, guarded", flush=True)
try:
    build(GuardedSFTTrainer, CHATML, "<|im_end|>")
except GuardError:
    print("stopped before step 1")

print("\n== With the advised template", flush=True)
train_and_ask(build(GuardedSFTTrainer, PLAIN_WORDS, "<|endoftext|>"))
