import errno
import os
import pickle
from pathlib import Path

import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from tokguard import check_checkpoint
from tokguard.evidence.tokenizer.template import Template
from tokguard.guard.judge import Judge
from tokguard.guard.tokenizer_guard import TokenizerGuard
from tokguard.host import Host

import folders
import kit


def started(tok, model=None, **options):
    guard = TokenizerGuard(tok, Judge(host=Host(**options)))
    reports = guard.repair_flags(), guard.check(causal=True, template=Template(tok)), guard.trial_save(model)
    return guard, [finding for report in reports for finding in report.findings]


def chat_ids(tok):
    text = tok.apply_chat_template(kit.chat_row(1)["messages"], tokenize=False)
    return [tok(text)["input_ids"]]


def test_a_sound_run_is_silent_and_leaves_the_tokenizer_as_it_was():
    tok = folders.loaded()
    tok("some words", truncation=True, max_length=4)
    before, model = pickle.dumps(tok), kit.model_for(tok)
    guard, findings = started(tok, model)
    assert findings == []
    assert pickle.dumps(tok) == before

    assert not guard.before_save().findings
    model.save_pretrained("step")
    tok.save_pretrained("step")
    assert not guard.after_save("step", model).findings
    assert not check_checkpoint("step").findings
    assert folders.read("step", "tokguard.json")["stop_ids"] == [folders.DONE]


def test_an_unchanged_tokenizer_is_not_reloaded(monkeypatch):
    guard, _ = started(tok := folders.loaded())
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", None)
    tok.save_pretrained("step")
    for _ in range(2):
        assert not guard.after_save("step", None).findings


def test_flags_spoiled_during_training_go_back_in_the_tokenizer_and_in_the_folder():
    guard, _ = started(tok := folders.small())
    kit.set_flags(tok, "<|done|>", rstrip=True).save_pretrained("step")
    report = guard.after_save("step", None)
    assert (folders.fixed(report), kit.alarms(report)) == ({"token-flags"}, set())
    assert not folders.flags_on(tok, "<|done|>")
    assert not folders.stores_strip_flags("step")


def test_another_change_during_training_is_reported():
    guard, _ = started(tok := folders.small())
    tok.add_tokens(["plain"])
    tok.save_pretrained("step")
    assert "after training began" in kit.finding(guard.after_save("step", None), "reload-mismatch").message


@pytest.mark.parametrize(("token", "flag"), [("<|done|>", "rstrip"), ("<|turn|>", "lstrip")])
def test_rows_that_lost_whitespace_are_an_error_and_the_flags_stay(token, flag):
    tok = kit.set_flags(folders.loaded(), token, **{flag: True})
    rows = chat_ids(tok)
    report = TokenizerGuard(tok, Judge()).judge_flags_after_data(lambda: rows, Template(tok))
    assert kit.finding(report, "token-flags").severity == "error"
    assert "fix_tokenizer" in kit.finding(report, "token-flags").help
    assert folders.flags_on(tok, token) == {flag}


def test_pretokenized_rows_are_judged_by_the_flags_that_were_repaired():
    sound, tok = chat_ids(folders.small()), kit.set_flags(folders.loaded(), "<|done|>", rstrip=True)
    spoiled, guard = chat_ids(tok), TokenizerGuard(tok, Judge())
    guard.repair_flags()
    assert not guard.judge_flags_after_data(lambda: spoiled, Template(tok)).ok
    assert not kit.alarms(guard.judge_flags_after_data(lambda: sound, Template(tok)))


def test_rows_without_proof_get_a_warning_and_the_tokenizer_is_repaired():
    tok = kit.set_flags(folders.loaded(), "<|done|>", rstrip=True)
    rows = [tok("Plain text.<|done|>")["input_ids"]]
    report = TokenizerGuard(tok, Judge()).judge_flags_after_data(lambda: rows, Template(tok))
    assert report.ok
    assert kit.alarms(report) == {"token-flags"}
    assert not folders.flags_on(tok, "<|done|>")


def test_rows_are_not_read_when_the_flags_are_safe():
    tok = folders.loaded()
    assert not TokenizerGuard(tok, Judge()).judge_flags_after_data(pytest.fail, Template(tok)).findings


@kit.needs("transformers", (5, 0), "the saved forms of version 5")
@kit.needs_sentencepiece
def test_the_callback_alone_notes_what_it_cannot_reach_and_prepares_what_it_can():
    guard, findings = started(tok := kit.tokenizer(kit.MISTRAL, legacy=True), sees_every_save=False)
    (note,) = [finding for finding in findings if not finding.fixed]
    assert (note.rule, note.severity) == ("not-portable", "note")
    assert "save_tokenizer" in note.help
    guard.before_save()
    tok.save_pretrained("unreached")
    assert AutoTokenizer.from_pretrained("unreached")("a</s>b") == tok("a</s>b")
    assert not guard.after_save("unreached", None).findings


@pytest.mark.parametrize(("stops", "kept"), [([folders.END], False), ([folders.END, folders.DONE], True)])
def test_an_adapter_keeps_a_stop_id_that_its_base_lacks(stops, kept):
    tok = folders.small(eos_token="<|end|>")
    kit.model_for(tok).save_pretrained("base")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained("base"), LoraConfig(target_modules=["q_proj"]))
    model.generation_config.eos_token_id = stops
    guard, findings = started(tok, model)
    assert [(finding.rule, finding.fixed) for finding in findings] == [("stop-not-configured", True)] * kept
    model.save_pretrained("adapter")
    tok.save_pretrained("adapter")
    guard.after_save("adapter", model)
    assert Path("adapter/generation_config.json").exists() == kept
    if kept:
        assert GenerationConfig.from_pretrained("adapter").eos_token_id == stops
        assert not kit.alarms(check_checkpoint("adapter"))


def test_a_full_disk_is_a_finding_and_the_folder_still_loads(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    guard, _ = started(tok := folders.small())
    tok.save_pretrained("step")
    before = folders.contents("step")
    monkeypatch.setattr(Path, "rename", full)
    assert "No space" in kit.finding(guard.after_save("step", None), "checkpoint-unreadable").message
    assert folders.contents("step") == before


def test_without_a_text_tokenizer_every_rule_is_skipped():
    guard = TokenizerGuard(None, Judge())
    for report in (guard.repair_flags(), guard.trial_save(None), guard.before_save()):
        assert report.skipped
        assert not report.findings
