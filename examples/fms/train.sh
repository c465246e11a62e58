#!/usr/bin/env bash
# fms-hf-tuning's own flags, on a CPU. Run it from the repository's root.
python -m tokguard.integrations.fms \
  --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct \
  --data_config_path examples/fms/data.yaml \
  --peft_method lora --target_modules q_proj v_proj \
  --max_steps 2 --per_device_train_batch_size 2 --learning_rate 1e-3 \
  --output_dir out/fms --save_model_dir out/fms/final \
  --use_flash_attn false --torch_dtype float32 --use_cpu \
  --tokguard '{severity: {truncated: error}}'
