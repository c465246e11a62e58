"""Seeded agent traces: one to three tools, one to six rounds, parallel calls, and reasoning on some turns."""

import json
import random
from importlib.resources import files

import datasets

_WORDS = [
    "harbour",
    "lantern",
    "orchard",
    "ledger",
    "summit",
    "meadow",
    "copper",
    "signal",
    "voyage",
    "thistle",
    "granite",
    "ember",
    "willow",
]
_KINDS = {
    "string": lambda r: r.choice(_WORDS),
    "integer": lambda r: r.randrange(999),
    "boolean": lambda r: r.random() < 0.5,
}


def template(name="qwen3"):
    return files("trl").joinpath(f"chat_templates/{name}.jinja").read_text()


def tool(number):
    kinds = list(_KINDS)
    properties = {
        f"{_WORDS[(number + at) % len(_WORDS)]}_{at}": {"type": kinds[(number + at) % 3], "description": "What to use"}
        for at in range(1 + number % 3)
    }
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    function = {
        "name": f"find_{number}",
        "description": f"Looks up the {_WORDS[number % 13]}",
        "parameters": parameters,
    }
    return {"type": "function", "function": function}


def trace(number):
    seeded = random.Random(number)

    def text(most):
        return " ".join(seeded.choices(_WORDS, k=seeded.randint(most // 2, most))) + f" {seeded.randrange(10**6)}."

    def answer(content, **more):
        reasoning = {"reasoning_content": text(16)} if seeded.random() < 0.4 else {}
        return {"role": "assistant", "content": content, **reasoning, **more}

    def call():
        function = seeded.choice(tools)["function"]
        arguments = {key: _KINDS[kind["type"]](seeded) for key, kind in function["parameters"]["properties"].items()}
        return {"type": "function", "function": {"name": function["name"], "arguments": arguments}}

    tools = [tool(each) for each in seeded.sample(range(200), seeded.randint(1, 3))]
    messages = [{"role": "system", "content": text(10)}] * (seeded.random() < 0.5)
    for at in range(rounds := seeded.randint(1, 6)):
        if not at or messages[-1]["role"] == "assistant":
            messages.append({"role": "user", "content": text(16)})
        calls = [call() for _ in range(seeded.choice((1, 1, 2, 3)))]
        messages.append(answer(text(8) if seeded.random() < 0.3 else "", tool_calls=calls))
        messages += [{"role": "tool", "content": json.dumps({"found": text(10)})} for _ in calls]
        if at == rounds - 1 or seeded.random() < 0.4:
            messages.append(answer(text(24)))
    return {"messages": messages, "tools": tools}


def stored(rows):
    """As JSON, so that no tool gains the keys of another."""
    features = datasets.Features({name: datasets.List(datasets.Json()) for name in ("messages", "tools")})
    return datasets.Dataset.from_list(rows, features)
