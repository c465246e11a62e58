dataprocessor:
  type: default
  streaming: true
datasets:
  - name: conversions
    data_paths: [examples/conversions.jsonl]
    data_handlers:
      - name: be_brief
        arguments:
          batched: true
      - name: apply_tokenizer_chat_template
        arguments:
          fn_kwargs: {conversation_column_name: messages, formatted_text_column_name: text}
          remove_columns: [messages]
