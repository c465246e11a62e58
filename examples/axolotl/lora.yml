# A guarded LoRA run on a CPU. The paths start at the repository's root.
plugins:
  - tokguard.integrations.axolotl.TokGuardPlugin
tokguard:
  severity: {rows-dropped: error}

base_model: HuggingFaceTB/SmolLM2-135M-Instruct
special_tokens: {pad_token: <|endoftext|>}
datasets:
  - {path: examples/conversions.jsonl, type: chat_template}
sequence_len: 128
dataset_prepared_path: out/axolotl-prepared
dataset_num_proc: 1
output_dir: out/axolotl

adapter: lora
lora_target_modules: [q_proj, v_proj]
lora_r: 8
lora_alpha: 16

max_steps: 2
save_steps: 2
micro_batch_size: 2
gradient_accumulation_steps: 1
optimizer: adamw_torch
learning_rate: 1.0e-3
bf16: false
fp16: false
