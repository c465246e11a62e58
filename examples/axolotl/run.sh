#!/usr/bin/env bash
# Prepare, train and merge, then undo what the merge did to the tokenizer. Run it from the repository's root.
set -euo pipefail
export AXOLOTL_DO_NOT_TRACK=1
config=examples/axolotl/lora.yml

axolotl preprocess $config
axolotl train $config --launcher python
axolotl merge-lora $config

tokguard check out/axolotl/merged --base out/axolotl --strict ||
  tokguard fix out/axolotl/merged --base out/axolotl
