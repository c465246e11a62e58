"""Chat models of two tokenizer families, and rows of ids as people build them by hand."""

import kit
from kit import ask, reply
from rules.trials import chatty

INST = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
TOOLS = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
HANDING_OVER = (
    "{% for m in messages %}{{ '<|im_start|>' if m.role == 'user' else '<|spare|>' }}{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|spare|>{% endif %}"
)
FAMILIES = {
    "markers": chatty,
    "a default system prompt": kit.tokenizer,
    "SentencePiece": lambda: kit.tokenizer(kit.MISTRAL, template=INST, pad_token="<unk>"),
}


def encoded(tok, messages, **options):
    return tok.encode(tok.apply_chat_template(messages, tokenize=False, **options), add_special_tokens=False)


def masked_row(tok, i, *, more=0, rounds=1):
    """The last answer is trained on. `more` further ids are masked."""
    turns = kit.dialogue(*[text for step in range(rounds) for text in (ask(i + step), reply(i + step))])
    ids, edge = encoded(tok, turns), len(encoded(tok, turns[:-1], add_generation_prompt=True)) + more
    return {"input_ids": ids, "labels": [-100] * edge + ids[edge:]}


def masked_rows(tok, odd=None, **options):
    """With `odd`, only row 7 is made with those options."""
    swap = {7: masked_row(tok, 7, **options | odd)} if odd else None
    return kit.dataset(lambda i: masked_row(tok, i, **options), swap=swap)


def rendered(tok, template=None, **options):
    def make_row(i):
        text = tok.apply_chat_template(kit.chat_row(i)["messages"], tokenize=False, chat_template=template, **options)
        return {"text": text.removeprefix(tok.bos_token if tok.bos_token == "<s>" else "").rstrip("\n")}

    return kit.dataset(make_row)


def tool(name="add", **properties):
    schema = {"type": "object", "properties": properties or {"a": {"type": "integer"}}}
    schema["required"] = list(schema["properties"])
    return {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": schema}}


def tool_use(i, name="add", arguments=None):
    call = {"type": "function", "function": {"name": name, "arguments": {"a": i} if arguments is None else arguments}}
    between = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": f"It is {i}."}]
    question, answer = kit.chat_row(i)["messages"]
    return [question, *between, answer]
