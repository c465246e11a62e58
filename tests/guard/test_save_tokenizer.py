import json
import os
import subprocess
from pathlib import Path

import pytest
import transformers
from tokenizers import Tokenizer, normalizers
from transformers import AutoTokenizer, ByT5Tokenizer

from tokguard import GuardConfig, check_checkpoint, save_tokenizer

import folders
import kit

TEXTS = ["<s>[INST] Hi [/INST] there</s>Next", " Lead 123\n\tgo", "日本 🙂"]
version_5 = kit.needs("transformers", (5, 0), "the saved forms of version 5")


def ids(tok):
    return [dict(tok(text)) for text in TEXTS]


def test_a_sound_save_is_sealed_and_checks_clean():
    tok = folders.small()
    assert not kit.alarms(save_tokenizer(tok, "out"))
    assert ids(AutoTokenizer.from_pretrained("out")) == ids(tok)
    report = check_checkpoint("out")
    assert not report.findings
    assert report.summary == ["the seal holds"]


def test_saving_twice_gives_the_same_files():
    save_tokenizer(folders.small(), "out")
    first = folders.contents("out")
    save_tokenizer(folders.small(), "out")
    assert folders.contents("out") == first


def test_truncation_of_the_last_call_is_not_saved():
    tok = folders.small()
    tok("some words", truncation=True, max_length=4, padding="max_length")
    assert "baked-truncation" in kit.alarms(save_tokenizer(tok, "plain", GuardConfig(repair=False)))
    assert "baked-truncation" in folders.fixed(save_tokenizer(tok, "out"))
    served = Tokenizer.from_file("out/tokenizer.json")
    assert (served.truncation, served.padding) == (None, None)


def test_unsafe_flags_are_not_saved():
    save_tokenizer(kit.set_flags(folders.loaded(), "<|done|>", rstrip=True), "out")
    assert not folders.stores_strip_flags("out")


@version_5
@kit.needs_sentencepiece
def test_a_forgotten_setting_is_put_back_and_the_class_stays():
    tok = kit.tokenizer(kit.MISTRAL, legacy=True)
    assert kit.finding(save_tokenizer(tok, "plain", GuardConfig(repair=False)), "reload-mismatch").severity == "error"
    assert "reload-mismatch" in folders.fixed(save_tokenizer(tok, "out"))
    assert folders.read("out", "tokenizer_config.json")["tokenizer_class"] == "LlamaTokenizer"
    assert ids(AutoTokenizer.from_pretrained("out")) == ids(tok)


@version_5
def test_changing_the_class_is_the_last_resort():
    tok = kit.tokenizer(kit.BERT)
    tok.backend_tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Replace("Hello", "bye"), normalizers.Lowercase()]
    )
    assert "reload-mismatch" in folders.fixed(save_tokenizer(tok, "out"))
    assert AutoTokenizer.from_pretrained("out")("Hello", "you") == tok("Hello", "you")


def test_a_difference_that_no_repair_removes_is_an_error():
    tok = folders.small()
    tok.pad_token = "w"  # A piece of the vocabulary, which a reload turns into an added token.
    assert kit.alarms(save_tokenizer(tok, "out")) == {"reload-mismatch"}
    assert "reload-mismatch" in kit.alarms(check_checkpoint("out"))


def test_files_of_an_earlier_save_do_not_overrule_the_new_one():
    folder = folders.saved("out")
    stale = {"content": "<|end|>", "lstrip": True, "rstrip": True}
    folders.edit(folder, "special_tokens_map.json", eos_token=stale)
    assert not kit.alarms(save_tokenizer(folders.small(chat_template=None), folder))
    reloaded = AutoTokenizer.from_pretrained(folder)
    assert (reloaded.eos_token, reloaded.chat_template) == ("<|done|>", None)
    assert not folders.stores_strip_flags(folder)


def test_a_link_is_replaced_not_written_through():
    Path("blob").write_text("{}")
    Path("out").mkdir()
    Path("out/tokenizer_config.json").symlink_to(Path("blob").absolute())
    save_tokenizer(folders.small(), "out")
    assert Path("blob").read_text() == "{}"


def test_byte_tokenizers_survive_with_their_flags(tmp_path):
    for name, tok in {"byt5": ByT5Tokenizer(), "myt5": folders.byte_rewriter(tmp_path, {"74 68 65": "52 85"})}.items():
        assert not kit.alarms(save_tokenizer(tok, name))
        reloaded = AutoTokenizer.from_pretrained(name)
        assert ids(reloaded) == ids(tok)
        assert folders.flags_on(reloaded, "</s>") >= {"lstrip", "rstrip"}
        assert not kit.alarms(check_checkpoint(name))


def test_a_processor_is_saved_whole_with_its_own_template():
    tok = kit.set_flags(folders.loaded(), "<|done|>", rstrip=True)
    images = transformers.CLIPImageProcessor()
    processor = transformers.LlavaProcessor(images, tok, chat_template="Seen. " + folders.TURNS)
    report = save_tokenizer(processor, "out")
    assert "token-flags" in folders.fixed(report)
    assert not kit.alarms(report) | kit.alarms(check_checkpoint("out"))
    assert Path("out/chat_template.jinja").read_text().startswith("Seen.")


def test_named_templates_are_sealed():
    save_tokenizer(folders.small(chat_template={"default": folders.TURNS, "tools": "T" + folders.TURNS}), "out")
    assert not check_checkpoint("out").findings
    Path("out/additional_chat_templates/tools.jinja").write_text("other")
    assert kit.alarms(check_checkpoint("out")) == {"reload-mismatch"}


_ON_VERSION_4 = """
import json, sys
sys.modules["torch"] = None
import tokguard, transformers
from tokguard.upstream.portability import FAST_IN_4
assert transformers.__version__.startswith("4.")
assert all(hasattr(transformers, f"{name}TokenizerFast") for name in FAST_IN_4)
assert tokguard.fix_checkpoint("stock").ok
result = {}
for name in sys.argv[2:]:
    tok, report = transformers.AutoTokenizer.from_pretrained(name), tokguard.check_checkpoint(name)
    alarms = [finding.rule for finding in report.findings if finding.severity != "note"]
    result[name] = [[tok(text)["input_ids"] for text in json.loads(sys.argv[1])], alarms, report.summary]
print(json.dumps(result))
"""


@pytest.mark.slow
@version_5
@pytest.mark.across_stacks
@pytest.mark.skipif(not os.environ.get("TOKGUARD_OLD_PYTHON"), reason="TOKGUARD_OLD_PYTHON names no transformers 4")
@kit.needs_sentencepiece
def test_saves_load_on_transformers_4_with_the_same_ids_and_their_seal_holds():
    toks = {name.rpartition("/")[2]: kit.tokenizer(name) for name in (kit.CHAT, kit.T5, kit.BERT, kit.ROBERTA)}
    toks["mistral"] = kit.tokenizer(kit.MISTRAL)
    toks["legacy"] = kit.tokenizer(kit.MISTRAL, legacy=True, add_bos_token=False, add_eos_token=True)
    toks["no-space"] = kit.tokenizer(kit.MISTRAL, add_prefix_space=False)
    toks["spaced"] = kit.tokenizer(kit.GPT2, add_prefix_space=True)
    toks |= {"generic": folders.small(extra_special_tokens=["<|turn|>"]), "bytes": ByT5Tokenizer()}
    for name, tok in toks.items():
        assert not kit.alarms(save_tokenizer(tok, name)), name
    toks["generic"].save_pretrained("stock")
    python = kit.ROOT / os.environ["TOKGUARD_OLD_PYTHON"]
    command = [python, "-c", _ON_VERSION_4, json.dumps(TEXTS), "stock", *toks]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    expected = {name: [[row["input_ids"] for row in ids(tok)], [], ["the seal holds"]] for name, tok in toks.items()}
    expected["legacy"][1] = ["double-eos"]  # It was saved with add_eos_token on.
    assert json.loads(run.stdout) == expected | {"stock": [expected["generic"][0], [], []]}
