import os
import pickle
import subprocess
import sys

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, ByT5Tokenizer, PreTrainedTokenizerFast

from tokguard import check_tokenizer

import folders
import kit


@pytest.mark.parametrize(
    "name", [kit.CHAT, kit.GPT2, kit.T5, kit.BERT, pytest.param(kit.MISTRAL, marks=kit.needs_sentencepiece)]
)
def test_real_tokenizers_raise_no_alarm(name):
    report = check_tokenizer(kit.tokenizer(name))
    assert not kit.alarms(report)
    assert not report.skipped


def test_byte_tokenizers_raise_no_alarm(tmp_path):
    for tok in (ByT5Tokenizer(extra_ids=4), folders.byte_rewriter(tmp_path, {"74 68 65": "52 85"})):
        assert not kit.alarms(check_tokenizer(tok))


def test_checking_leaves_no_trace_on_the_tokenizer():
    tok = folders.loaded()
    tok.model_max_length = 4
    tok("some words", truncation=True, padding="max_length")
    before = pickle.dumps(tok)
    check_tokenizer(tok)
    assert pickle.dumps(tok) == before


@pytest.mark.slow
def test_a_fork_after_checking_keeps_its_threads():
    script = (
        "import os, signal, sys; sys.modules['torch'] = None\n"
        "import tokguard, transformers\n"
        "tok = transformers.AutoTokenizer.from_pretrained('model'); tokguard.save_tokenizer(tok, 'again')\n"
        "tokguard.check_tokenizer(tok)\n"
        "if not os.fork(): signal.alarm(20); tok(['a b'] * 64); os._exit(0)\n"
        "sys.exit(os.wait()[1] != 0 or os.environ['TOKENIZERS_PARALLELISM'] != 'true')"
    )
    folders.saved()
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"TOKENIZERS_PARALLELISM": "true"}, check=True)


def test_something_that_is_no_tokenizer_is_refused():
    with pytest.raises(TypeError, match="check_checkpoint"):
        check_tokenizer("a/folder")


def test_a_missing_eos_is_an_error_until_it_is_set():
    tok = folders.small(eos_token=None, chat_template=None)
    assert kit.finding(check_tokenizer(tok), "token-missing").severity == "error"
    tok.eos_token = "<|end|>"
    assert not kit.alarms(check_tokenizer(tok))


def test_a_token_that_the_template_needs_is_missing_until_it_is_set():
    tok = folders.small(chat_template="{{ bos_token + '' }}" + folders.TURNS)
    assert "bos_token" in kit.finding(check_tokenizer(tok), "token-missing").message
    tok.bos_token = "<|turn|>"
    assert not kit.alarms(check_tokenizer(tok))


@pytest.mark.parametrize("role", ["eos_token", "bos_token", "pad_token"])
def test_a_mistyped_token_is_split_until_it_is_added(role):
    tok = folders.loaded()
    setattr(tok, role, "<|typo|>")
    assert kit.alarms(check_tokenizer(tok)) == {"token-split"}
    tok.add_tokens(["<|typo|>"], special_tokens=True)
    assert not kit.alarms(check_tokenizer(tok))


def test_a_terminator_from_another_model_is_split_but_a_role_marker_may_be():
    foreign = folders.small(chat_template=folders.TURNS.replace("<|done|>", "<|eot|>"))
    assert "<|eot|>" in kit.finding(check_tokenizer(foreign), "token-split").message
    assert not kit.alarms(check_tokenizer(folders.small(chat_template=folders.TURNS.replace("<|turn|>", "<|who|>"))))


def test_an_added_word_that_decodes_to_other_text_is_found():
    tok = folders.small()
    tok.add_tokens(["gadget", "你好"])
    assert not kit.alarms(check_tokenizer(tok))
    tok.add_tokens(["naïve"])
    assert "naïve" in str(kit.finding(check_tokenizer(tok), "round-trip"))


def test_a_decoder_that_does_not_fit_is_found():
    tok = folders.small()
    tok.backend_tokenizer.decoder = decoders.Fuse()
    assert "round-trip" in kit.alarms(check_tokenizer(tok))


def test_a_tokenizer_that_drops_spaces_is_found():
    tok = folders.small()
    rust = tok.backend_tokenizer
    rust.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), rust.pre_tokenizer])
    assert "round-trip" in kit.alarms(check_tokenizer(tok))


def test_cleaning_up_spaces_is_found_until_it_is_switched_off():
    tok = ByT5Tokenizer(extra_ids=0, clean_up_tokenization_spaces=True)
    assert "clean_up_tokenization_spaces" in kit.finding(check_tokenizer(tok), "round-trip").help
    tok.clean_up_tokenization_spaces = False
    assert not kit.alarms(check_tokenizer(tok))


@pytest.mark.parametrize("merges", [{"7a 7a 79": "52 85", "71 71 78": "52 85"}, {"7a 7a 79": "71 78"}])
def test_a_byte_map_that_is_not_reversible_is_found(tmp_path, merges):
    assert "byte map" in kit.finding(check_tokenizer(folders.byte_rewriter(tmp_path, merges)), "round-trip").message


def test_a_batch_that_disagrees_with_single_calls_is_found():
    class TrimsBatches(ByT5Tokenizer):
        def __call__(self, text, *args, **kwargs):
            return super().__call__([t.strip() for t in text] if isinstance(text, list) else text, *args, **kwargs)

    assert "in a batch" in kit.finding(check_tokenizer(TrimsBatches(extra_ids=0)), "round-trip").message


def test_a_vocabulary_without_unk_is_a_finding_not_a_crash():
    rust = Tokenizer(models.WordLevel({"</s>": 0, "a": 1, "b": 2}))
    rust.pre_tokenizer = pre_tokenizers.Whitespace()
    report = check_tokenizer(PreTrainedTokenizerFast(tokenizer_object=rust, eos_token="</s>"))
    assert "raises" in str(kit.finding(report, "round-trip"))


def test_a_decoder_that_rewrites_across_tokens_breaks_streaming_until_that_step_is_removed():
    tok = folders.small()
    tok.backend_tokenizer.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Replace(" ?", "?")])
    assert "stream-decode" in kit.alarms(check_tokenizer(tok))
    tok.backend_tokenizer.decoder = decoders.Sequence([decoders.ByteLevel()])
    assert not kit.alarms(check_tokenizer(tok))


@kit.needs("transformers", (5, 0), "classes that rebuild the pipeline")
def test_a_class_that_ignores_its_file_is_found_and_loading_the_file_clears_it():
    folder = folders.saved()
    folders.edit(folder, "tokenizer.json", normalizer={"type": "Lowercase"})
    folders.edit(folder, "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    assert kit.alarms(check_tokenizer(AutoTokenizer.from_pretrained(folder))) == {"pipeline-mismatch"}
    assert not kit.alarms(check_tokenizer(PreTrainedTokenizerFast.from_pretrained(folder)))


def test_a_spare_space_before_a_special_token_is_no_alarm_where_whitespace_is_folded():
    assert not kit.alarms(check_tokenizer(kit.tokenizer("google/flan-t5-small")))


def test_what_the_user_changed_after_loading_is_no_pipeline_mismatch():
    tok = kit.tokenizer(kit.GPT2, add_prefix_space=True)
    tok.add_tokens(["plain"])
    assert not kit.alarms(check_tokenizer(tok))
