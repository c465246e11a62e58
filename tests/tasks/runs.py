"""TRL's other trainers and Seq2SeqTrainer, on small vocabularies and tiny real models."""

import io
import os
import tempfile

import pytest
import torch
import transformers as hf
from safetensors.torch import save_model

from tokguard import GuardError, guarded
from tokguard.upstream import families

import kit
from rules import trials

knows_pairs = pytest.mark.skipif(not families.is_known("kto"), reason="this TRL prepares pairs in an older way")
ONLINE = {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 8}


def mistral(template=None):
    return kit.tokenizer(kit.MISTRAL, template=template, pad_token="<unk>")


def chatty_mistral():
    turn = "{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]{% else %} {{ m.content }}</s>{% endif %}"
    return mistral(f"<s>{{% for m in messages %}}{turn}{{% endfor %}}")


CHAT_FAMILIES, PLAIN_FAMILIES = [trials.chatty, chatty_mistral], [trials.small, mistral]


def saved(model, tok=None):
    """As loaded from a folder, which is where TRL looks for a reference model and a reward model's tokenizer."""
    folder = tempfile.mkdtemp(dir=kit.SCRATCH.name)
    for part in filter(None, (model, tok)):
        part.save_pretrained(folder)
    if not os.path.exists(weights := f"{folder}/model.safetensors"):  # Only the first rank has saved it.
        model.config.to_json_file(f"{folder}/config.json")
        model.generation_config.to_json_file(f"{folder}/generation_config.json")
        save_model(model, weights, {"format": "pt"})
    return type(model).from_pretrained(folder)


def scorer(tok):
    return saved(hf.LlamaForSequenceClassification(kit.model_for(tok, num_labels=1).config), tok)


def reciting(tok, *steps):
    """A Llama that writes these tokens after any prompt, over and over. Of a tuple, it picks one by chance."""
    model, vocabulary = kit.model_for(tok), tok.get_vocab()
    steps = [[vocabulary[token] for token in ((step,) if isinstance(step, str) else step)] for step in steps]
    reads, writes = model.model.embed_tokens.weight.data, model.lm_head.weight.data
    reads.copy_(torch.eye(16)[0] + 0.2 * torch.randn(reads.shape) * (torch.arange(16) >= 8))
    for at, ids in enumerate(steps):
        writes[ids, at] += 8
        reads[ids] += torch.eye(16)[(at + 1) % len(steps)] - torch.eye(16)[0]
    return saved(model, tok)


def arguments(family, tok, rows, **options):
    """Options that the config knows go to it."""
    config = families.config_class(family)
    settings = {key: options.pop(key) for key in list(options) if key in config.__dataclass_fields__}
    if "model" not in options:
        models = {"reward": scorer, "grpo": answering, "rloo": answering}
        options["model"] = models.get(family, lambda tok: saved(kit.model_for(tok), tok))(tok)
    if family in families.ONLINE and "max_prompt_length" in config.__dataclass_fields__:
        settings.setdefault("max_prompt_length", None)  # Older releases cut prompts by default.
    args = config(**kit.QUICK | (ONLINE if family in families.ONLINE else {}) | settings)
    return {"args": args, "train_dataset": rows, "processing_class": tok, **options}


def answering(tok):
    return reciting(tok, "A", ("3", "5"), tok.eos_token)


def trainer(family, tok, rows, **options):
    return guarded(families.trainer_class(family))(**arguments(family, tok, rows, **options))


def judged(family, tok, rows, *, train=False, **options):
    """The report, whether or not the guard stopped the run. If it did, no weight was updated."""
    run = None
    try:
        run = trainer(family, tok, rows, **options)
        if train:
            run.train()
    except GuardError as stop:
        assert run is None or run.state.global_step == 0
        return stop.report
    assert run.guard_report.ok
    return run.guard_report


def assert_quiet(family, tok, rows, **options):
    report = judged(family, tok, rows, **options)
    assert trials.rules_in(report) == [], str(report)
    assert report.complete
    return report


def said(role, content):
    return [{"role": role, "content": content}]


def wrong(i):
    return f"After it comes {i + 2}."


def strings(i, **cells):
    return {"prompt": f"{kit.ask(i)}\n", "chosen": kit.reply(i), "rejected": wrong(i)} | cells


def chats(i, chosen=None, rejected=None):
    answers = {
        "chosen": kit.reply(i) if chosen is None else chosen,
        "rejected": wrong(i) if rejected is None else rejected,
    }
    return {"prompt": said("user", kit.ask(i))} | {side: said("assistant", text) for side, text in answers.items()}


def whole_chats(i):
    row = chats(i)
    return {side: row["prompt"] + row[side] for side in ("chosen", "rejected")}


def labelled(i, **cells):
    return {"prompt": f"{kit.ask(i)}\n", "completion": wrong(i) if i % 2 else kit.reply(i), "label": not i % 2} | cells


def asking(i):
    return {"prompt": said("user", kit.ask(i)), "gold": "3"}


def asking_plainly(i):
    return {"prompt": f"{kit.ask(i)}\n", "gold": "3"}


def in_text(completions, gold, **kwargs):
    return [float(right in text) for text, right in zip(completions, gold, strict=True)]


def in_content(completions, gold, **kwargs):
    return in_text([chat[-1]["content"] for chat in completions], gold)


def processor():
    """Llava's, which makes four tokens of an image."""
    tok = trials.chatty()
    tok.add_tokens(["<image>"], special_tokens=True)
    parts = "{% for part in turn.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    pixels = hf.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
    options = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return hf.LlavaProcessor(pixels, tok, chat_template=trials.CHATML.replace("{{ turn.content }}", parts), **options)


def llava(processor):
    tok = processor.tokenizer
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    eyes = hf.CLIPVisionConfig(image_size=16, patch_size=8, **shape)
    settings = hf.LlavaConfig(
        vision_config=eyes, text_config=kit.model_for(tok).config, image_token_index=processor.image_token_id
    )
    return saved(hf.LlavaForConditionalGeneration(settings), processor)


def picture(i, kind="PNG", mode="RGB"):
    from PIL import Image

    file = io.BytesIO()
    Image.effect_mandelbrot((48, 40), (-2, -1, 1 + i / 9, 1), 30).convert(mode).save(file, kind)
    return {"bytes": file.getvalue(), "path": None}
