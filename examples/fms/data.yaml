dataprocessor:
  type: default
datasets:
  - name: conversions
    data_paths: [examples/conversions.jsonl]
    data_handlers:
      - name: tokenize_and_apply_chat_template_with_masking
        arguments:
          remove_columns: all
          num_proc: 1
