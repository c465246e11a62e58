from pathlib import Path

import pytest

from tokguard.preflight import trl_config as recipe
from tokguard.upstream import sft_script

import folders
import kit

needs_mixtures = kit.needs("trl", (0, 22), "`datasets` in the YAML file")


def written(*lines, encoding="utf-8"):
    Path("sft.yaml").write_text("\n".join(["model_name_or_path: model", *lines, ""]), encoding=encoding)
    return "sft.yaml"


@pytest.fixture
def dataset(jsonl):
    jsonl(kit.chat_row, "set/train.jsonl")
    jsonl(kit.chat_row, "set/test.jsonl", 3)


@pytest.mark.usefixtures("model", "dataset")
def test_the_file_gives_the_model_the_data_and_the_settings(cli):
    for_a_gpu = ["bf16: true", "deepspeed: gone.json", "push_to_hub: true", "output_dir: out", "num_processes: 8"]
    report = cli.report("--config", written("dataset_name: set", "eval_strategy: epoch", "max_length: 12", *for_a_gpu))
    assert report.checked == ["all 12 rows of set and all 3 rows of set (test)"]
    assert "at 12 tokens" in kit.finding(report, "truncated").message
    assert report.summary[-1].endswith("has no such setting: num_processes")
    assert not Path("out").exists()


@pytest.mark.usefixtures("model", "dataset")
def test_options_outrank_the_file(cli, jsonl):
    file = written("dataset_name: set", "eval_strategy: no", "max_length: '12'", encoding="utf-8-sig")
    assert cli.report("--config", file).checked == ["all 12 rows of set"]
    report = cli.report(folders.saved("other"), "--config", file, "--max-length", 0, "--data", jsonl(kit.text_row))
    assert (report.findings, report.checked) == ([], ["all 12 rows of train.jsonl"])
    assert "id-out-of-range" in [entry.rule for entry in report.skipped]


@pytest.mark.usefixtures("model")
def test_null_lifts_the_limit(cli, jsonl):
    data = jsonl(kit.text_row, swap={0: {"text": "x " * 2000}})
    assert "truncated" in kit.alarms(cli.report("--config", written(), "--data", data))
    assert kit.alarms(cli.report("--config", written("max_length: null"), "--data", data)) == {"beyond-context"}


@needs_mixtures
@pytest.mark.usefixtures("model", "dataset")
def test_a_mixture_is_joined_and_its_rows_are_traced_to_their_files(cli, jsonl):
    jsonl(lambda i: kit.chat_row(i) | {"prompt": "?"}, swap={1: {"messages": kit.dialogue("Well?", " ")}})
    entries = ["- {path: set, split: test}", "- {path: json, data_files: train.jsonl, columns: [messages]}"]
    found = kit.finding(cli.report("--config", written("datasets:", *entries)), "empty-content")
    assert (found.rows, found.total, found.details[0][1]) == ((4,), 15, "train.jsonl line 2")


@kit.needs("trl", (1, 20), "stopping at the turn terminator")
@pytest.mark.usefixtures("dataset")
def test_lora_is_rehearsed_with_an_adapters_save(cli, model):
    folders.edit(model, "tokenizer_config.json", eos_token="<|end|>")
    folders.edit(model, "generation_config.json", eos_token_id=folders.END)
    assert not cli.report("--config", written("dataset_name: set")).findings
    report = cli.report("--config", written("dataset_name: set", "use_peft: true"))
    assert "a LoRA save" in kit.finding(report, "stop-not-configured").message


@pytest.mark.usefixtures("model", "dataset")
@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([], "no data was named"),
        (["packing: [", "seed: 1"], "sft.yaml line 4"),
        (["max_length: 2k"], "`max_length` must be a whole number"),
        (["max_length: true"], "`max_length` must be a whole number"),
        (["packing: maybe"], "`packing` must be true or false"),
        (["max_lenght: 8"], "did you mean `max_length`?"),
        (["assistant-only-loss: true"], "did you mean `assistant_only_loss`?"),
        (["seed: !!python/name:os.getcwd"], "not valid YAML"),
        (["seed: " + "[" * 5000], "not valid YAML"),
        (["dataset_name: set", "eos_token: <stop>"], "<stop>"),
        (["dataset_name: set", "dataset_train_split: all"], "no split 'all'"),
        pytest.param(["datasets: [{path: a.jsonl, type: alpaca}]"], "takes no `type`", marks=needs_mixtures),
        pytest.param(["datasets: [{path: json}]"], "names no file", marks=needs_mixtures),
    ],
)
def test_a_bad_file_gives_one_line_with_the_cause(cli, lines, cause):
    assert cause in cli.refusal("check", "--config", written(*lines))


def test_a_file_that_trl_cannot_open_is_refused(cli):
    assert "not UTF-8" in cli.refusal("check", "--config", written(encoding="utf-16"))
    assert "no such file" in cli.refusal("check", "--config", "gone.yaml")


@kit.needs("trl", (1, 20), "some of these settings")
def test_trl_still_has_every_key_that_is_read():
    assert recipe._KINDS.keys() - set().union(*map(sft_script.known_keys, ("sft", "dpo", "grpo"))) <= {"max_seq_length"}
