"""These fail when PEFT changes how it wraps an embedding."""

import pytest
from peft import LoraConfig, get_peft_model

from tokguard.evidence.tokenizer.flags import shipped_tokens
from tokguard.upstream import weights

import kit
from rules.trials import small


@pytest.mark.parametrize(
    ("settings", "trainable"),
    [
        ({}, set()),
        ({"modules_to_save": ["embed_tokens"]}, None),
        ({"target_modules": ["embed_tokens"]}, None),
        ({"trainable_token_indices": [4, 5]}, {4, 5}),
    ],
    ids=["frozen", "saved", "adapted", "chosen tokens"],
)
def test_the_size_and_the_trainable_rows_show_through_each_wrapper(settings, trainable):
    tok = small()
    model = kit.model_for(tok, tie_word_embeddings=True)
    wrapped = get_peft_model(model, LoraConfig(**{"r": 2, "target_modules": ["v_proj"]} | settings))
    assert weights.base_model(wrapped) is model
    assert weights.trainable_rows(model.get_input_embeddings()) == trainable
    assert weights.row_count(model.get_input_embeddings()) == len(tok)
    assert weights.row_count(model.get_output_embeddings()) == len(tok)


def test_shipped_tokens_leave_out_those_added_since():
    tok = kit.tokenizer()
    tok.add_tokens(["<new>"], special_tokens=True)
    assert {"<|im_end|>", "<new>"} & shipped_tokens(tok) == {"<|im_end|>"}
