"""The handlers that fms-hf-tuning ships raise no false alarm."""

import pytest

from tokguard import guarded_map

import kit

handlers = pytest.importorskip("tuning.data.data_handlers", reason="fms-hf-tuning is not installed")

ARGUMENTS = {
    "tokenize": {"text_column_name": "prompt", "max_length": 5},
    "apply_custom_jinja_template": {"formatted_text_column_name": "text", "template": "Q: {{prompt}} {{messages}}"},
    "tokenize_and_apply_input_masking": {"input_column_name": "prompt", "output_column_name": "completion"},
    "apply_tokenizer_chat_template": {"formatted_text_column_name": "text", "conversation_column_name": "messages"},
    "tokenize_and_apply_chat_template_with_masking": {"max_seq_length": 128},
    "duplicate_columns": {"existing_column_name": "prompt", "new_column_name": "copy"},
}


@pytest.mark.parametrize("name", ARGUMENTS)
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("removed", [None, ["prompt", "completion", "messages"]])
def test_a_built_in_handler_gives_what_map_gives(name, stream, removed, capsys):
    handler = handlers.AVAILABLE_DATA_HANDLERS[name]
    data = kit.dataset(lambda i: kit.pair_row(i) | kit.chat_row(i), 12)
    data = data.to_iterable_dataset() if stream else data
    for batched in {False, handler.allows_batching}:
        keywords = ARGUMENTS[name] | {"tokenizer": kit.tokenizer(), "processor": None}
        options = {"batched": batched, "remove_columns": removed, "fn_kwargs": keywords}
        assert repr(list(guarded_map(data, handler.op, **options))) == repr(list(data.map(handler.op, **options)))
    assert "[handler-" not in capsys.readouterr().err
