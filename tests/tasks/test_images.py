"""Rows with images, through a real processor."""

from pathlib import Path

import pytest
from datasets import Image
from peft import LoraConfig

from tokguard import TokGuardCallback, check_data, clean_data
from tokguard.upstream import families

import kit
from rules.trials import advice, rules_in, verdict
from tasks import runs
from tasks.runs import picture, said

pytestmark = kit.needs("trl", (1, 20), "this collator for images")


def parts(text, images=0):
    return [{"type": "image", "text": None}] * images + [{"type": "text", "text": text}]


def card(i, places=1, images=None, text="What is it?"):
    return {
        "prompt": said("user", parts(text, places)),
        "completion": said("assistant", parts(kit.reply(i))),
        "images": [picture(i)] if images is None else images,
    }


def as_messages(i):
    return {"messages": card(i)["prompt"] + card(i)["completion"], "images": card(i)["images"]}


def cards(make_row=card, size=12, swap=None):
    return kit.dataset(make_row, size, swap).cast_column("images", [Image()])


def judged(rows, family="sft", **options):
    processor = runs.processor()
    return runs.judged(family, processor, rows, model=runs.llava(processor), **options)


def assert_quiet(rows, **options):
    report = judged(rows, train=True, **options)
    assert (rules_in(report), report.complete) == ([], True), str(report)


def test_no_one_or_two_images_of_any_mode_are_sound():
    assert_quiet(cards(lambda i: card(i, i % 3, [picture(i, "JPEG", "L"), picture(i, mode="RGBA")][: i % 3])))


def test_a_question_that_is_a_string_gets_its_placeholders_from_trl():
    rows = cards(lambda i: card(i) | {"prompt": said("user", "What?"), "completion": said("assistant", kit.reply(i))})
    assert_quiet(rows)


@pytest.mark.parametrize(
    "row", [card(7, 2), card(7, 0), card(7, 1, []), card(7, 1, [picture(7)] * 2), card(7, text="<image> What?")]
)
def test_a_row_whose_images_and_placeholders_differ_is_named(row):
    report = judged(cards(swap={7: row}))
    assert (rules_in(report), verdict(report, "image-mismatch")) == (["image-mismatch"], ("error", [7], 1, 12))


def test_one_large_row_among_many_is_found_and_fits_the_advised_length():
    rows = cards(size=200, swap={101: card(101, 12, [picture(1)] * 12)})
    report = judged(rows, max_length=48)
    assert verdict(report, "image-mismatch")[:2] == ("error", [101])
    assert_quiet(rows, max_length=int(advice(report, "image-mismatch").split()[3]))


def test_a_cut_behind_the_images_is_a_truncation():
    long = card(5) | {"completion": said("assistant", parts("and so on " * 30))}
    report = judged(cards(swap={5: long}), max_length=48)
    assert (rules_in(report), verdict(report, "truncated")[1]) == (["truncated"], [5])


@pytest.mark.parametrize(
    "image",
    [
        {"bytes": picture(1, "JPEG")["bytes"][:-200], "path": None},
        {"bytes": picture(1)["bytes"][:100], "path": None},
        {"bytes": b"<html>", "path": None},
        {"bytes": None, "path": "gone.png"},
    ],
)
def test_a_broken_file_is_named_before_step_1(image):
    assert verdict(judged(cards(swap={9: card(9, images=[image])})), "bad-row") == ("error", [9], 1, 12)


def test_short_of_time_it_samples_and_says_so(monkeypatch):
    monkeypatch.setattr("tokguard.evidence.rows.images.MOST_SECONDS", 0)
    report = judged(cards(lambda i: card(0), size=300))
    assert "the images of 128 rows (of 128 rows, their headers and ends)" in report.checked


def test_without_pillow_the_files_are_skipped(monkeypatch):
    monkeypatch.setattr("tokguard.evidence.rows.image_files.find_spec", lambda name: None)
    assert ("bad-row", "Pillow is not installed") in judged(cards()).skipped


def test_images_under_another_name_are_stopped_until_it_is_changed():
    rows = cards().rename_column("images", "photos")
    assert "'photos' never reach" in kit.finding(judged(rows), "image-mismatch").message
    assert_quiet(rows.rename_column("photos", "images"))


def test_image_tokens_as_targets_are_a_warning_and_do_not_stop_lora():
    report = judged(cards(as_messages), peft_config=LoraConfig(target_modules=["q_proj"]))
    assert (rules_in(report), verdict(report, "padding-trained")[0]) == (["padding-trained"], "warning")


def test_the_callback_lets_a_lora_run_through_whose_image_token_was_never_trained():
    processor, callback = runs.processor(), TokGuardCallback()
    model = runs.llava(processor)
    model.get_input_embeddings().weight.data[processor.image_token_id] = 0
    options = {"model": model, "peft_config": LoraConfig(target_modules=["q_proj"]), "callbacks": [callback]}
    families.trainer_class("sft")(**runs.arguments("sft", processor, cards(), **options)).train()
    assert (kit.alarms(callback.report), callback.report.complete) == (set(), True)


def test_a_collator_of_the_users_may_read_any_columns():
    processor = runs.processor()

    def collate(rows):
        chats = [said("user", parts(row["ask"], 1)) + said("assistant", parts(row["say"])) for row in rows]
        texts = [processor.apply_chat_template(chat) for chat in chats]
        batch = processor(images=[row["images"][0] for row in rows], text=texts, padding=True, return_tensors="pt")
        hidden = (batch.attention_mask == 0) | (batch.input_ids == processor.image_token_id)
        return {**batch, "labels": batch.input_ids.masked_fill(hidden, -100)}

    rows = cards(lambda i: {"ask": "What?", "say": kit.reply(i), "images": [picture(i)]})
    options = {
        "data_collator": collate,
        "remove_unused_columns": False,
        "dataset_kwargs": {"skip_prepare_dataset": True},
    }
    assert_quiet(rows, **options)


def test_pairs_with_images_are_counted_and_compared():
    def pair(i, **cells):
        answers = {"chosen": card(i)["completion"], "rejected": card(i + 1)["completion"]}
        return {"prompt": card(i)["prompt"], "images": card(i)["images"]} | answers | cells

    assert_quiet(cards(pair), family="dpo")
    assert verdict(judged(cards(pair, swap={3: pair(3, images=[])}), "dpo"), "image-mismatch")[1] == [3]
    same = pair(3, rejected=card(3)["completion"])
    assert verdict(judged(cards(pair, swap={3: same}), "dpo"), "pair-identical")[1] == [3]


def test_the_preflight_names_and_cleaning_drops_the_rows():
    folder = runs.llava(runs.processor()).name_or_path
    Path("half.png").write_bytes(picture(1)["bytes"][:100])
    rows = cards(swap={2: card(2, 2), 9: card(9, images=[{"bytes": None, "path": "half.png"}])})
    report = check_data(folder, rows)
    assert (verdict(report, "image-mismatch")[1], verdict(report, "bad-row")[1]) == ([2], [9])
    kept, _ = clean_data(folder, rows)
    assert len(kept) == 10
    assert_quiet(kept)
