"""A mask that is one token too long, and what it costs in the answers. Takes a minute or two on a CPU.

The rows teach a fixed form of answer. The script counts the prompt's ids with an EOS appended, and so masks the token
with which each answer starts.
"""

from pathlib import Path
from typing import Any

import datasets
import transformers
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, set_seed
from trl import SFTConfig

from tokguard import GuardedSFTTrainer

MODEL, STEPS, FORM = "HuggingFaceTB/SmolLM2-135M-Instruct", 10, "Result:"

datasets.disable_progress_bars()
transformers.logging.disable_progress_bar()
tokenizer = AutoTokenizer.from_pretrained(MODEL)
rows = datasets.Dataset.from_json(str(Path(__file__).with_name("conversions.jsonl")))
prompts = tokenizer.apply_chat_template(
    [row["messages"][:1] for row in rows], add_generation_prompt=True, tokenize=False
)


def tokenized(number: int, counted_with: str) -> dict[str, list[int]]:
    amount = " ".join(rows[number]["messages"][1]["content"].split()[2:4])
    ids = tokenizer.encode(f"{prompts[number]}{FORM} {amount}{tokenizer.eos_token}")
    masked = len(tokenizer.encode(prompts[number] + counted_with))
    return {"input_ids": ids, "labels": [-100] * masked + ids[masked:]}


def train_and_ask(counted_with: str) -> None:
    set_seed(0)
    trainer: Any = GuardedSFTTrainer(
        AutoModelForCausalLM.from_pretrained(MODEL).float(),
        SFTConfig(
            "out/one-token-off",
            max_steps=STEPS,
            per_device_train_batch_size=2,
            learning_rate=1e-3,
            save_strategy="no",
            use_cpu=True,
            bf16=False,
            activation_checkpointing=False,
            report_to="none",
            disable_tqdm=True,
        ),
        train_dataset=datasets.Dataset.from_list([tokenized(number, counted_with) for number in range(40)]),
        processing_class=tokenizer,
        peft_config=LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"),
    )
    trainer.remove_callback(PrinterCallback)
    loss = trainer.train().training_loss
    asked = tokenizer(prompts[40:], padding=True, padding_side="left", return_tensors="pt")
    written = trainer.model.eval().generate(**asked, max_new_tokens=12, do_sample=False)
    answers = tokenizer.batch_decode(written[:, asked["input_ids"].shape[1] :], skip_special_tokens=True)
    in_form = sum(answer.startswith(FORM) for answer in answers)
    print(f"mean loss {loss:.2f}; {in_form} of {len(answers)} answers start with {FORM!r}")
    print(f"  {rows[40]['messages'][0]['content']} {answers[0]!r}", flush=True)


print("\n== The prompt is counted with an EOS, and the warning is not heeded", flush=True)
train_and_ask(counted_with=tokenizer.eos_token)

print("\n== As advised: the prompt is counted by itself", flush=True)
train_and_ask(counted_with="")
