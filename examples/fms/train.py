"""A guarded fms-hf-tuning run with a data handler of your own, on a stream. Run it from the repository's root."""

from typing import Any

from tuning import sft_trainer
from tuning.config import configs, peft_config
from tuning.data.data_handlers import DataHandler, DataHandlerType

from tokguard import per_row
from tokguard.integrations.fms import train


def be_brief(row: dict[str, Any], **_: Any) -> dict[str, Any]:
    return {"messages": [{"role": "system", "content": "Be brief."}, *row["messages"]]}


trainer, _, _ = train(
    configs.ModelArguments("HuggingFaceTB/SmolLM2-135M-Instruct", use_flash_attn=False, torch_dtype="float32"),
    configs.DataArguments(
        data_config_path="examples/fms/stream.yaml",
        dataset_text_field="text",
        instruction_template="<|im_start|>user\n",
        response_template="<|im_start|>assistant\n",
    ),
    configs.TrainingArguments(output_dir="out/fms-handler", max_steps=2, per_device_train_batch_size=2, use_cpu=True),
    peft_config.LoraConfig(target_modules=["q_proj", "v_proj"]),
    # Without per_row, the run stops with handler-not-batched.
    additional_data_handlers={"be_brief": DataHandler(per_row(be_brief), DataHandlerType.MAP, allows_batching=True)},
)
sft_trainer.save("out/fms-handler/final", trainer, None)
