"""A guarded LoRA fine-tune of SmolLM2-135M-Instruct on a CPU, with two faults on the way."""

from pathlib import Path
from typing import Any

import datasets
import transformers
from peft import LoraConfig
from transformers import AddedToken, AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig

from tokguard import GuardedSFTTrainer, GuardError, check_checkpoint, guarded_map, per_row

MODEL, OUTPUT = "HuggingFaceTB/SmolLM2-135M-Instruct", "out/demo"


def be_brief(row: dict[str, Any]) -> dict[str, Any]:
    return {"messages": [{"role": "system", "content": "Be brief."}, *row["messages"]]}


def act(title: str) -> None:
    print(f"\n== {title}\n", flush=True)


datasets.disable_progress_bars()
transformers.logging.disable_progress_bar()
rows = datasets.Dataset.from_json(str(Path(__file__).with_name("conversions.jsonl")))

act("A handler written for one row is run on batches")
try:
    guarded_map(rows, be_brief, batched=True)
except GuardError:
    print("\nStopped. With per_row(be_brief) it runs.")
rows = guarded_map(rows, per_row(be_brief), batched=True)

act("A special token has flags that eat whitespace")
tokenizer = AutoTokenizer.from_pretrained(MODEL)
tokenizer.add_tokens([AddedToken("<|im_end|>", lstrip=True, rstrip=True, special=True)], special_tokens=True)
trainer = GuardedSFTTrainer(
    AutoModelForCausalLM.from_pretrained(MODEL).float(),
    SFTConfig(
        OUTPUT,
        max_steps=4,
        save_steps=4,
        logging_steps=1,
        per_device_train_batch_size=2,
        learning_rate=1e-3,
        use_cpu=True,
        bf16=False,
        report_to="none",
        disable_tqdm=True,
    ),
    train_dataset=rows,
    processing_class=tokenizer,
    peft_config=LoraConfig(task_type="CAUSAL_LM"),
)

act("What the model is trained on")
trainer.preview(rows=[0])

act("A clean run")
trainer.train()

act("The checkpoint, read back from disk")
report = check_checkpoint(f"{OUTPUT}/checkpoint-4")
report.raise_for_errors()
print(f"{OUTPUT}/checkpoint-4: {len(report.findings)} findings; {'; '.join(report.summary)}")
