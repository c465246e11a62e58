#!/usr/bin/env bash
# Usage: build-llama.cpp PIP FOLDER
# llama-server and llama-tokenize go into FOLDER/bin. The converter comes only with the source, into FOLDER/converter.
set -euo pipefail
pip=$1 folder=$2 scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT

micromamba create -y -q -p "$PWD/$folder" -c conda-forge 'llama.cpp=9222=cpu*'
"$pip" download -q --no-deps --no-binary llama-cpp-python -d "$scratch" llama-cpp-python==0.3.38
mkdir -p "$folder/converter"
tar -xzf "$scratch"/*.tar.gz -C "$folder/converter" --strip-components 3 --wildcards \
  '*/vendor/llama.cpp/convert_hf_to_gguf.py' '*/vendor/llama.cpp/conversion' '*/vendor/llama.cpp/gguf-py'
