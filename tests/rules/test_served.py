"""Each rule that holds a row against a server's prompt: its fault, a sound near miss, and its help applied."""

import http.server
import json
import threading

import pytest
import transformers
from datasets import Dataset
from trl import SFTTrainer

from tokguard import TokGuardCallback

import kit
from kit import ask, chat_row, dataset, pair_row, reply, text_row
from rules.chats import FAMILIES, TOOLS, encoded, masked_row, masked_rows, rendered, tool, tool_use
from rules.trials import CHATML, advice, assert_quiet, cause, chatty, judged, rules_in, small, trainer, verdict

AS_GIVEN = {"dataset_kwargs": {"skip_prepare_dataset": True}}
ALL = ("warning", list(range(20)), 24, 24)
ONE = ("warning", [7], 1, 24)
THINKING = CHATML.replace("assistant\n{% endif %}", "assistant\n<think>\n{% endif %}")
ALPACA = (
    "{% for m in messages %}{% if m.role == 'user' %}### Instruction:\n{{ m.content }}\n\n"
    "{% else %}### Response:\n{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}### Response:\n{% endif %}"
)


@pytest.fixture(params=FAMILIES)
def tok(request):
    return FAMILIES[request.param]()


def alarms(tok, rows, **options):
    return kit.alarms(judged(tok, rows, **options))


def excerpts(report, rule):
    return dict(kit.finding(report, rule).excerpts)


def by_callback(tok, rows, **options):
    callback = TokGuardCallback(tok)
    SFTTrainer(**kit.sft(tok, rows, callbacks=[callback], **options)).train()
    return callback.report


class TestPromptMismatch:
    def test_rows_in_another_format_than_the_saved_templates(self, tok):
        report = judged(tok, rendered(tok, ALPACA))
        assert kit.alarms(report) == {"prompt-mismatch"}
        assert verdict(report, "prompt-mismatch") == ALL
        assert "###" in excerpts(report, "prompt-mismatch")["trained"].replace(" ", "")

    def test_either_half_of_the_help_clears_it(self, tok):
        assert not alarms(tok, rendered(tok))
        tok.chat_template = ALPACA
        assert not alarms(tok, rendered(tok))

    def test_plain_documents_on_a_chat_model_are_no_alarm(self, tok):
        assert not alarms(tok, dataset(text_row))

    @pytest.mark.parametrize("options", [{}, {"packing": True, "max_length": 256}], ids=["rows", "packed"])
    def test_nor_are_documents_among_conversations(self, tok, options):
        def make_row(i):
            document = [*tok.encode(text_row(i)["text"]), tok.eos_token_id]
            return {"input_ids": document if i % 3 else encoded(tok, chat_row(i)["messages"])}

        assert not alarms(tok, dataset(make_row), **options)

    def test_bare_prompts_on_a_chat_model_until_they_are_messages(self, tok):
        assert "not in the chat template" in cause(judged(tok, dataset(pair_row)), "prompt-mismatch")
        pairs = dataset(
            lambda i: dict(zip(("prompt", "completion"), ([m] for m in chat_row(i)["messages"]), strict=True))
        )
        assert not alarms(tok, pairs)

    def test_a_formatter_with_a_format_of_its_own(self, tok):
        def alpaca(row):
            return f"### Instruction:\n{row['question']}\n\n### Response:\n{row['answer']}"

        rows = dataset(lambda i: {"question": ask(i), "answer": reply(i)})
        assert verdict(judged(tok, rows, formatting_func=alpaca), "prompt-mismatch") == ALL

    def test_a_think_block_that_only_the_server_opens_shows_both_sides(self):
        report = judged(chatty(THINKING), dataset(chat_row))
        assert verdict(report, "prompt-mismatch") == ALL
        assert cause(report, "prompt-mismatch") == "the generation prompt opens a think block, and no answer has one"
        sides = excerpts(report, "prompt-mismatch")
        assert "assistant ↵ After" in sides["trained"]
        assert "assistant ↵ <" in sides["served"]

    def test_answers_with_reasoning_clear_that(self):
        assert_quiet(
            chatty(THINKING), dataset(lambda i: {"messages": kit.dialogue(ask(i), "<think>\nSo.</think>Yes.")})
        )

    def test_an_option_that_explains_the_rows_is_named_and_setting_it_clears_it(self):
        optional = THINKING.replace("<think>\n", "{% if enable_thinking is not false %}<think>\n{% endif %}")
        setting = "{% set enable_thinking = False %}"
        assert setting in advice(judged(chatty(optional), dataset(chat_row)), "prompt-mismatch")
        assert_quiet(chatty(setting + optional), dataset(chat_row))

    @pytest.mark.parametrize("unread", [{}, {"source": "web"}])
    def test_a_row_that_does_not_fit_its_own_option_is_named_and_shown(self, unread):
        tok = chatty(THINKING.replace("<think>\n", "{% if enable_thinking is false %}<think></think>{% endif %}"))

        def row(i, thinks, answer):
            options = {"enable_thinking": thinks} | unread
            return {"messages": kit.dialogue(ask(i), answer), "chat_template_kwargs": options}

        def sound(i):
            return row(i, False, f"<think></think>{reply(i)}") if i % 2 else row(i, True, "<think>So.</think>Yes.")

        report = judged(tok, dataset(sound, swap={7: row(7, False, "<think>What?</think>Yes.")}))
        assert verdict(report, "prompt-mismatch") == ONE
        assert "?" in excerpts(report, "prompt-mismatch")["trained"]
        assert_quiet(tok, dataset(sound))

    def test_rows_that_lack_the_default_system_prompt(self):
        tok = kit.tokenizer()
        report = judged(tok, rendered(tok, CHATML))
        assert cause(report, "prompt-mismatch") == "the rows do not start as the chat template starts a conversation"

    def test_a_system_prompt_of_ones_own_is_no_alarm(self):
        tok, system = kit.tokenizer(), {"role": "system", "content": "Count."}
        assert not alarms(tok, dataset(lambda i: {"input_ids": encoded(tok, [system, *chat_row(i)["messages"]])}))

    def test_a_generation_prompt_that_was_left_on(self):
        tok = chatty()
        rows = dataset(lambda i: {"input_ids": encoded(tok, chat_row(i)["messages"], add_generation_prompt=i == 7)})
        report = judged(tok, rows)
        assert verdict(report, "prompt-mismatch") == ONE
        assert cause(report, "prompt-mismatch") == "the rows end in the header of another answer"

    @pytest.mark.parametrize("options", [{}, {"packing": True, "max_length": 256}], ids=["rows", "packed"])
    def test_one_header_that_is_missing_in_an_earlier_round(self, options):
        tok = chatty()

        def make_row(i):
            text = tok.apply_chat_template(kit.dialogue(ask(i), reply(i), ask(i + 1), reply(i + 1)), tokenize=False)
            return {"input_ids": tok.encode(text.replace("<|im_start|>assistant\n", "", i == 7))}

        assert verdict(judged(tok, dataset(make_row), **options), "prompt-mismatch") == ONE

    def test_a_role_of_ones_own_is_no_alarm_where_headers_are_words(self):
        words = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
        words += "{{ 'assistant:' if add_generation_prompt }}"
        tok, aside = small(words), {"role": "referee", "content": "Think it over first."}
        rows = dataset(
            lambda i: {"input_ids": encoded(tok, [kit.dialogue(ask(i))[0], aside, chat_row(i)["messages"][1]])}
        )
        assert_quiet(tok, rows)

    def test_blocks_cut_from_joined_conversations_are_no_alarm(self, tok):
        joined = [masked_row(tok, i, rounds=1 + i % 3) for i in range(60)]
        whole = {name: [value for row in joined for value in row[name]] for name in joined[0]}
        blocks = dataset(lambda i: {name: values[i * 101 : (i + 1) * 101] for name, values in whole.items()}, 16)
        assert not alarms(tok, blocks)

    @pytest.mark.parametrize("options", [{}, {"packing": True, "max_length": 256}], ids=["rows", "packed"])
    def test_the_callback_sees_it_too(self, options):
        assert kit.alarms(by_callback(chatty(THINKING), dataset(chat_row), **options)) == {"prompt-mismatch"}
        assert not kit.alarms(by_callback(chatty(), dataset(chat_row), **options))

    def test_it_is_skipped_for_a_template_that_marks_nothing(self):
        unmarked = "{% for m in messages %}{{ m.content }} {% endfor %}{{ eos_token if not add_generation_prompt }}"
        assert "prompt-mismatch" in dict(judged(small(unmarked), dataset(chat_row)).skipped)

    def test_a_preview_marks_where_the_servers_prompt_ends(self):
        assert "assistant ↵ ▶ After" in " ".join(str(trainer(chatty(), dataset(chat_row)).preview(rows=[0])).split())


class TestDeclaredOptions:
    SWITCH = CHATML.replace(
        "assistant\n{% endif %}", "assistant\n{% if thinks is false %}(no thoughts){% endif %}{% endif %}"
    )

    def rows(self, start, options):
        return dataset(lambda i: {"messages": kit.dialogue(ask(i), start + reply(i)), "chat_template_kwargs": options})

    def test_answers_that_do_not_fit_the_option_which_their_rows_name(self):
        report = judged(kit.tokenizer(template=self.SWITCH), self.rows("Let me see. ", {"thinks": False}))
        assert verdict(report, "prompt-mismatch") == ALL
        assert "thinks=False" in cause(report, "prompt-mismatch")

    @pytest.mark.parametrize(("start", "thinks"), [("(no thoughts) ", False), ("Let me see. ", True)])
    def test_either_half_of_the_help_clears_it(self, start, thinks):
        assert not alarms(kit.tokenizer(template=self.SWITCH), self.rows(start, {"thinks": thinks}))


def test_a_missing_header_is_shown_after_the_question():
    tok = kit.tokenizer()
    rows = dataset(lambda i: {"text": tok.apply_chat_template(kit.dialogue(ask(i)), tokenize=False) + reply(i)})
    assert "? [<|im_end|>] ↵ After" in excerpts(judged(tok, rows), "prompt-mismatch")["trained"]


def test_a_line_break_after_the_last_stop_token_is_no_missing_header():
    tok = FAMILIES["SentencePiece"]()
    assert not alarms(tok, rendered(tok).map(lambda row: {"text": row["text"] + "\n"}))


@pytest.mark.parametrize(("answer", "found"), [("It is <s>old</s>", set()), ("It is old.</s>", {"stray-token"})])
def test_a_closing_html_tag_is_no_end_marker(answer, found):
    rows = dataset(chat_row, swap={7: {"messages": kit.dialogue(ask(7), answer)}})
    assert alarms(kit.tokenizer(), rows) == found


@pytest.mark.parametrize(("nullable", "found"), [(True, set()), (False, {"bad-tool-call"})])
def test_a_null_fits_an_argument_that_transformers_calls_nullable(nullable, found):
    tools = json.dumps([tool(a={"type": "string", "enum": ["x"], "nullable": nullable})])
    rows = dataset(lambda i: {"messages": tool_use(i, arguments='{"a": null}'), "tools": tools})
    assert alarms(kit.tokenizer(template=TOOLS), rows) & {"bad-tool-call"} == found


class TestMaskMisplaced:
    def test_the_first_token_of_one_answer(self, tok):
        report = judged(tok, masked_rows(tok, {"more": 1}))
        assert kit.alarms(report) == {"mask-misplaced"}
        assert verdict(report, "mask-misplaced") == ONE
        assert "After | trained:" in excerpts(report, "mask-misplaced")["row 7"]

    @pytest.mark.parametrize("rounds", [1, 3])
    def test_masking_as_many_ids_as_the_prompt_has_clears_it(self, tok, rounds):
        assert not alarms(tok, masked_rows(tok, rounds=rounds))

    def test_training_on_the_header_too_is_a_choice(self, tok):
        assert not alarms(tok, masked_rows(tok, more=-2))

    def test_a_mask_that_ends_inside_the_question(self):
        report = judged(chatty(), masked_rows(chatty(), more=-8))
        assert kit.finding(report, "mask-misplaced").message == "the mask ends inside a prompt"

    def test_swapped_question_and_answer_give_one_finding(self, tok):
        def turned(row):
            return {
                "labels": [i if label < 0 else -100 for i, label in zip(row["input_ids"], row["labels"], strict=True)]
            }

        report = judged(tok, masked_rows(tok).map(turned))
        assert kit.alarms(report) == {"mask-misplaced"}
        assert "the answers are masked" in kit.finding(report, "mask-misplaced").message

    @pytest.mark.parametrize(("masked", "found"), [("<think>So.</think>", set()), ("Yes", {"mask-misplaced"})])
    def test_reasoning_may_be_masked_and_the_word_after_it_may_not(self, masked, found):
        tok = chatty()
        tok.add_tokens(["<think>", "</think>"])

        def make_row(i):
            text = tok.apply_chat_template(kit.dialogue(ask(i), "<think>So.</think>Yes it is."), tokenize=False)
            before, hidden, after = map(tok.encode, text.partition(masked))
            return {"input_ids": before + hidden + after, "labels": before + [-100] * len(hidden) + after}

        assert alarms(tok, dataset(make_row)) == found

    def test_a_tools_result_that_is_taught_until_the_templates_mask_is_used(self):
        tok = chatty(TOOLS)

        def after_the_question(i):
            ids, edge = encoded(tok, tool_use(i)), len(encoded(tok, tool_use(i)[:1], add_generation_prompt=True))
            return {"input_ids": ids, "labels": [-100] * edge + ids[edge:]}

        def by_the_template(i):
            made = tok.apply_chat_template(tool_use(i), return_dict=True, return_assistant_tokens_mask=True)
            pairs = zip(made["input_ids"], made["assistant_masks"], strict=True)
            return {"input_ids": made["input_ids"], "labels": [index if on else -100 for index, on in pairs]}

        assert "tool's result" in kit.finding(judged(tok, dataset(after_the_question)), "mask-misplaced").message
        assert_quiet(tok, dataset(by_the_template))

    @pytest.mark.parametrize(("more", "found"), [(0, set()), (1, {"mask-misplaced"})])
    def test_without_a_template_the_shared_text_is_the_header(self, more, found):
        tok = kit.tokenizer(kit.GPT2, pad_token="<|endoftext|>")

        def make_row(i):
            prompt = tok.encode(f"{ask(i)}\n### Answer:")
            ids = prompt + tok.encode(f" {i + 1} is next.<|endoftext|>")
            return {"input_ids": ids, "labels": [-100] * (len(prompt) + more) + ids[len(prompt) + more :]}

        assert alarms(tok, dataset(make_row)) == found

    def test_a_collator_that_masks_too_much(self):
        tok = chatty()

        def collate(rows):
            late = [row | {"labels": [-100, *row["labels"][:-1]]} for row in rows]
            for row in late:
                row["labels"] = [
                    i if label >= 0 else -100 for i, label in zip(row["input_ids"], row["labels"], strict=True)
                ]
            return transformers.DataCollatorForSeq2Seq(tok)(late)

        assert alarms(tok, masked_rows(tok), data_collator=collate, **AS_GIVEN) == {"mask-misplaced"}

    def test_the_callback_sees_it_too(self):
        report = by_callback(chatty(), masked_rows(chatty(), {"more": 2}))
        assert verdict(report, "mask-misplaced") == ONE


class TestStrayToken:
    @pytest.fixture(params=["byte-level", "SentencePiece"])
    def framing(self, request):
        return small(frame="<s> $A") if request.param == "byte-level" else kit.tokenizer(kit.MISTRAL, pad_token="<unk>")

    def in_two_parts(self, tok, *, framed):
        def make_row(i):
            return {
                "input_ids": [*tok.encode(ask(i)), *tok.encode(reply(i), add_special_tokens=framed), tok.eos_token_id]
            }

        return dataset(make_row)

    def test_a_bos_before_the_answer_until_it_is_tokenized_without(self, framing):
        assert verdict(judged(framing, self.in_two_parts(framing, framed=True)), "stray-token") == ALL
        assert_quiet(framing, self.in_two_parts(framing, framed=False))

    def test_a_bos_after_a_stop_token_is_no_alarm(self, framing):
        assert_quiet(framing, dataset(lambda i: {"input_ids": [*framing.encode(ask(i)), framing.eos_token_id] * 2}))

    def test_another_models_end_marker_until_it_is_removed(self, framing):
        rows = dataset(text_row, swap={7: {"text": f"{ask(7)} {reply(7)}<|eot_id|>"}})
        report = judged(framing, rows)
        assert verdict(report, "stray-token") == ONE
        assert "<|eot_id|>" in kit.finding(report, "stray-token").message
        assert_quiet(framing, rows.map(lambda row: {"text": row["text"].removesuffix("<|eot_id|>")}))

    def test_a_marker_that_is_talked_about_is_no_alarm(self, framing):
        assert_quiet(framing, dataset(lambda i: {"text": f"Model {i} ends its turns in <|eot_id|>, they say."}))


class TestAttentionMasked:
    def judged(self, tok, attends):
        def collate(rows):
            rows = [row | {"attention_mask": attends(row["input_ids"])} for row in rows]
            return transformers.DataCollatorForSeq2Seq(tok)(rows)

        return judged(tok, masked_rows(tok, rounds=2), data_collator=collate, **AS_GIVEN)

    def test_a_mask_by_id_where_pad_ends_the_turns_until_it_is_made_by_length(self, tok):
        tok.pad_token = tok.eos_token
        report = self.judged(tok, lambda ids: [int(index != tok.pad_token_id) for index in ids])
        assert verdict(report, "attention-masked") == ALL
        assert not kit.alarms(self.judged(tok, lambda ids: [1] * len(ids)))

    def test_a_hidden_last_token_is_no_alarm(self):
        tok = FAMILIES["SentencePiece"]()
        tok.pad_token = tok.eos_token
        assert not kit.alarms(self.judged(tok, lambda ids: [1] * (len(ids) - 1) + [0]))


@kit.needs("trl", (1, 0), "tools as JSON text")
class TestBadToolCall:
    def judged(self, odd_turns=None, odd_tools=None):
        def make_row(i):
            turns, tools = (odd_turns if i == 7 else None) or tool_use(i), (odd_tools if i == 7 else None) or [tool()]
            return {"messages": turns, "tools": json.dumps(tools)}

        return judged(chatty(TOOLS), Dataset.from_list([*map(make_row, range(24))], on_mixed_types="use_json"))

    @pytest.mark.parametrize(
        ("turns", "words"),
        [
            (tool_use(7, "subtract"), "does not declare"),
            (tool_use(7, arguments="{a: 7"), "not a JSON object"),
            (tool_use(7, arguments={"a": "seven"}), "another type"),
            (tool_use(7, arguments={"b": 7}), "lack an argument"),
        ],
    )
    def test_a_call_that_does_not_fit(self, turns, words):
        report = self.judged(turns)
        assert verdict(report, "bad-tool-call") == ONE
        assert words in kit.finding(report, "bad-tool-call").message

    def test_declaring_the_tool_clears_it(self):
        assert rules_in(self.judged(tool_use(7, "subtract"), [tool(), tool("subtract")])) == []

    def test_calls_in_rows_that_declare_no_tools_are_no_alarm(self):
        rows = Dataset.from_list([{"messages": tool_use(i)} for i in range(24)], on_mixed_types="use_json")
        assert not alarms(chatty(TOOLS), rows)

    def test_a_schema_in_a_dialect_of_its_own_proves_nothing(self):
        assert rules_in(self.judged(odd_tools=[tool(a={"type": "int, optional"})])) == []

    def test_nulls_that_arrow_merged_in_until_the_rows_are_json(self):
        def make_row(i):
            key = "ab"[i % 2]
            return {"messages": tool_use(i, key, {key: i}), "tools": [tool(key, **{key: {"type": "integer"}})]}

        rows = [*map(make_row, range(24))]
        assert "use_json" in advice(judged(chatty(TOOLS), Dataset.from_list(rows)), "bad-tool-call")
        assert_quiet(chatty(TOOLS), Dataset.from_list(rows, on_mixed_types="use_json"))

    def test_a_reference_is_never_fetched(self):
        asked = []

        class Noting(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                asked.append(self.path)
                self.send_error(404)

        with http.server.HTTPServer(("127.0.0.1", 0), Noting) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            report = self.judged(odd_tools=[tool(a={"$ref": f"http://127.0.0.1:{server.server_port}/a.json"})])
            server.shutdown()
        assert (asked, rules_in(report)) == ([], [])


class TestEvalLeak:
    def test_a_training_row_in_the_evaluation_set_until_it_is_removed(self, tok):
        held_out = dataset(lambda i: chat_row(100 + i), swap={7: chat_row(3)})
        report = judged(tok, dataset(chat_row), eval_dataset=held_out)
        assert verdict(report, "eval-leak") == ONE
        assert "row 3 of the training set" in dict(kit.finding(report, "eval-leak").details)["the first is"]
        assert not alarms(tok, dataset(chat_row), eval_dataset=held_out.select([*range(7), *range(8, 24)]))

    def test_the_same_question_with_another_answer_is_no_alarm(self):
        assert_quiet(
            chatty(), dataset(chat_row), eval_dataset=dataset(lambda i: {"messages": kit.dialogue(ask(i), "No.")})
        )

    def test_rows_that_differ_only_in_their_order_of_tokens_are_no_alarm(self):
        assert_quiet(
            small(),
            dataset(lambda i: {"text": f"x {i} a b y"}),
            eval_dataset=dataset(lambda i: {"text": f"x {i} b a y"}),
        )
