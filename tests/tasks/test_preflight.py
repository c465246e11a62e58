"""`check_data`, `clean_data` and the command line choose a task, and say which."""

from pathlib import Path

import pytest
import trl

from tokguard import GuardError, check_data, clean_data

import kit
from rules import trials
from rules.trials import rules_in, verdict
from tasks import runs
from tasks.runs import chats, said

pytestmark = runs.knows_pairs
FAULTY = {
    3: chats(3, rejected=kit.reply(3)),
    8: chats(8) | {"rejected": None},
    11: chats(11) | {"chosen": said("gpt", "So.")},
}


@pytest.fixture(scope="module")
def folder():
    tok = trials.chatty()
    return runs.saved(kit.model_for(tok), tok).name_or_path


def task_in(report):
    return next(line for line in report.summary if line.startswith("checked for")).removeprefix("checked for ")


def voted(i, label):
    return {"prompt": chats(i)["prompt"], "completion": chats(i)["chosen"], "label": label}


@pytest.mark.parametrize(
    ("make_row", "task"),
    [
        (chats, "DPO"),
        (runs.whole_chats, "DPO"),
        (lambda i: voted(i, i % 2), "KTO"),
        (runs.asking, "GRPO"),
        (lambda i: kit.chat_row(i) | runs.whole_chats(i), "SFT"),
        (lambda i: voted(i, i % 2) | {"completion": said("assistant", ("Odd.", "Even.")[i % 2])}, "SFT"),
    ],
)
def test_the_columns_choose_the_task(folder, make_row, task):
    report = check_data(folder, kit.dataset(make_row))
    assert (task_in(report), rules_in(report), report.complete) == (f"{task}, going by the columns", [], True)


def test_an_answer_under_another_name_does_not_make_prompts_of_the_rows(folder):
    report = check_data(folder, kit.dataset(lambda i: {"prompt": kit.ask(i), "sql": "select 1"}))
    assert (task_in(report), rules_in(report)) == ("SFT, going by the columns", ["bad-columns"])


@pytest.mark.parametrize("name", ["DPO", "KTO", "Reward"])
def test_the_configs_class_chooses_the_task_and_all_faults_come_in_one_round(folder, name):
    report = check_data(folder, kit.dataset(chats, swap=FAULTY), getattr(trl, f"{name}Config")(**kit.QUICK))
    assert task_in(report) == f"{name}, going by {name}Config"
    assert [verdict(report, rule)[1] for rule in ("pair-identical", "bad-row", "unknown-role")] == [[3], [8], [11]]


def test_the_preflight_holds_a_loaded_reference_model_against_the_tokenizer(folder):
    reference = runs.saved(kit.model_for(runs.mistral()), runs.mistral())
    assert rules_in(check_data(folder, kit.dataset(chats), ref_model=reference)) == ["tokenizer-mismatch"]


def test_cleaned_pairs_pass_a_guarded_run(folder):
    kept, report = clean_data(folder, kit.dataset(chats, swap=FAULTY))
    assert "22 of 24 rows are kept: 1 mended, 2 dropped" in report.summary
    runs.assert_quiet("dpo", trials.chatty(), kept)


def test_labels_of_plus_and_minus_one_are_not_cured_by_dropping_a_class(folder):
    with pytest.raises(GuardError, match="negative"):
        clean_data(folder, kit.dataset(lambda i: voted(i, -1 if i % 4 == 0 else 1)))


def test_the_command_takes_the_task_and_the_column_of_prompts(cli, jsonl, folder):
    jsonl(
        name="data/train.jsonl",
        make_row=lambda i: {"question": chats(i)["prompt"]} | {side: chats(i)[side] for side in ("chosen", "rejected")},
    )
    assert "--prompt-column" in kit.finding(cli.report(folder, "--data", "data"), "bad-columns").help
    report = cli.report(folder, "--data", "data", "--prompt-column", "question", "--task", "Reward")
    assert (task_in(report), rules_in(report)) == ("Reward, going by --task", [])
    assert "◆" in cli("preview", folder, "--data", "data", "--prompt-column", "question", "--rows", "2").stdout
    assert "no setting `packing`" in cli.refusal("check", folder, "--data", "data", "--task", "dpo", "--packing")


@pytest.mark.parametrize(
    ("make_row", "keys", "task", "rules"),
    [
        (chats, "beta: 0.1\nmax_length: 20", "DPO, going by the columns", {"truncated"}),
        (chats, "desirable_weight: 2", "KTO, going by run.yaml", set()),
        (runs.asking, "reward_funcs: [accuracy_reward]\nnum_generations: 4", "GRPO, going by the columns", set()),
    ],
)
def test_the_yaml_of_each_command_is_read(cli, jsonl, folder, make_row, keys, task, rules):
    jsonl(make_row, "data/train.jsonl")
    Path("run.yaml").write_text(f"model_name_or_path: {folder}\ndataset_name: data\n{keys}")
    report = cli.report("--config", "run.yaml")
    assert (task_in(report), kit.alarms(report)) == (task, rules)
    assert not any("ignored" in line for line in report.summary)
