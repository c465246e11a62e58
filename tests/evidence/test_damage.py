import codecs
import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from tokguard import check_checkpoint, fix_checkpoint, save_tokenizer
from tokguard.evidence.folder.files import MAX_BYTES

import folders
import kit

JSON_FILES = ["tokenizer.json", "tokenizer_config.json", "config.json", "generation_config.json", "tokguard.json"]
DAMAGE = {
    "cut off": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
    "byte order mark": lambda data: codecs.BOM_UTF8 + data,
    "UTF-16": lambda data: data.decode().encode("utf-16"),
    "Git LFS": lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "not a JSON object": lambda data: b"[1]",
    "nested deeper": lambda data: b'{"a":' * 100_000 + b"1" + b"}" * 100_000,
}


@pytest.fixture(scope="module")
def intact(tmp_path_factory):
    folder = tmp_path_factory.mktemp("intact")
    folders.edit(folder, "config.json", model_type="llama", architectures=["LlamaForCausalLM"], vocab_size=320)
    folders.edit(folder, "generation_config.json", eos_token_id=[folders.DONE])
    folders.edit(folder, "adapter_config.json", base_model_name_or_path="/nowhere", task_type="CAUSAL_LM")
    folders.edit(folder, "special_tokens_map.json", eos_token={"content": "<|done|>", "lstrip": False})
    save_file({"model.embed_tokens.weight": np.zeros((320, 2), np.float32)}, folder / "model.safetensors")
    save_tokenizer(folders.small(), folder)
    assert not check_checkpoint(folder).findings
    return folder


@pytest.fixture
def folder(intact):
    return Path(shutil.copytree(intact, "model"))


def unreadable(folder, **options):
    return kit.finding(check_checkpoint(folder, **options), "checkpoint-unreadable").message


@pytest.mark.parametrize("cause", DAMAGE)
@pytest.mark.parametrize("name", JSON_FILES)
def test_a_damaged_file_is_named_with_the_cause(folder, name, cause):
    (folder / name).write_bytes(DAMAGE[cause]((folder / name).read_bytes()))
    message = unreadable(folder)
    assert message.startswith(name)
    assert cause in message


@pytest.mark.parametrize("cause", ["byte order mark", "UTF-16"])
@pytest.mark.parametrize("name", [*JSON_FILES, "chat_template.jinja"])
def test_fix_restores_the_encoding(folder, name, cause):
    original = (folder / name).read_bytes()
    (folder / name).write_bytes(DAMAGE[cause](original))
    assert folders.fixed(fix_checkpoint(folder)) == {"checkpoint-unreadable"}
    assert (folder / name).read_bytes() == original


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("tokenizer_config.json", "eos_token", 2),
        ("tokenizer_config.json", "model_max_length", "long"),
        ("tokenizer_config.json", "added_tokens_decoder", []),
        ("tokenizer.json", "truncation", 512),
        ("generation_config.json", "eos_token_id", "2"),
        ("config.json", "vocab_size", "big"),
    ],
)
def test_a_value_of_the_wrong_type_is_named(folder, name, key, value):
    folders.edit(folder, name, **{key: value})
    assert name in (message := unreadable(folder))
    assert key in message


def test_paths_that_are_no_folder_are_findings(folder, tmp_path):
    assert "does not exist" in unreadable(tmp_path / "gone")
    assert "not a folder" in unreadable(folder / "tokenizer.json")
    assert "does not exist" in unreadable(folder, base=tmp_path / "gone")
    Path("empty").mkdir()
    assert "no tokenizer files" in unreadable("empty")


def test_a_template_that_does_not_compile_is_named(folder):
    (folder / "chat_template.jinja").write_text("{% for m in messages %}")
    assert "chat_template.jinja has a chat template that does not compile" in unreadable(folder)


def test_a_folder_without_its_vocabulary_is_unreadable(folder):
    (folder / "tokenizer.json").unlink()
    folders.edit(folder, "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    assert "no vocabulary" in unreadable(folder)
    (folder / "vocab.json").write_text("{}")
    assert "merges.txt is missing" in unreadable(folder)
    (folder / "merges.txt").write_text("#version: 0.2\n")
    assert "empty vocabulary" in unreadable(folder)


def test_a_cut_sentencepiece_model_is_an_error_only_where_it_is_needed(folder):
    cut = (kit.mistral_folder() / "tokenizer.model").read_bytes()[:50_001]
    (folder / "tokenizer.model").write_bytes(cut)
    assert check_checkpoint(folder).ok
    assert "tokenizer.model is cut off" in unreadable(folder)
    (folder / "tokenizer.json").unlink()
    assert not check_checkpoint(folder).ok


def test_cut_weights_and_missing_shards_are_named(folder):
    folders.edit(folder, "model.safetensors.index.json", weight_map={"a": "model-2.safetensors"})
    (folder / "model.safetensors").rename(folder / "model-1.safetensors")
    assert unreadable(folder) == "model-2.safetensors is missing"
    (folder / "model-1.safetensors").rename(folder / "model.safetensors")
    (folder / "model.safetensors.index.json").unlink()
    os.truncate(folder / "model.safetensors", 500)
    assert "model.safetensors is cut off" in unreadable(folder)


def test_a_file_beyond_the_size_limit_is_refused(folder):
    os.truncate(folder / "tokenizer.json", MAX_BYTES + 1)
    assert "limit" in unreadable(folder)


def test_code_in_the_folder_runs_only_when_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder, mark = folders.saved(), tmp_path / "ran"
    code = (
        f"import transformers\nopen({str(mark)!r}, 'w').close()\nclass Own(transformers.PreTrainedTokenizerFast): ..."
    )
    (folder / "own.py").write_text(code)
    folders.edit(folder, "tokenizer_config.json", tokenizer_class="Own", auto_map={"AutoTokenizer": [None, "own.Own"]})
    assert "run code" in unreadable(folder)
    assert not mark.exists()
    assert not kit.alarms(check_checkpoint(folder, trust_remote_code=True))
    assert mark.exists()


def spoil(file, rng):
    """Damage the bytes, or put a value of another type somewhere in the JSON."""
    data = file.read_bytes()
    if file.suffix != ".json" or rng.random() < 0.25:
        at = rng.randrange(len(data))
        file.write_bytes(rng.choice([data[:at], data[:at] + rng.randbytes(3) + data[at + 3 :], data[at:]]))
        return
    root = node = json.loads(data)
    while True:
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not isinstance(node[key], dict | list) or not node[key] or rng.random() < 0.35:
            break
        node = node[key]
    if rng.random() < 0.2:
        del node[key]
    else:
        node[key] = rng.choice([None, -1, 7, 1.5, True, "", "text", [], [None], {}, {"a": 1}, 10**12])
    file.write_text(json.dumps(root))


def test_no_damage_gives_a_traceback_and_fix_loses_nothing(intact):
    for seed in range(int(os.environ.get("TOKGUARD_DAMAGE_ROUNDS", "80"))):
        rng, folder = random.Random(seed), Path(shutil.copytree(intact, f"damaged-{seed}"))
        for file in rng.sample(sorted(folder.iterdir()), rng.choice([1, 1, 2])):
            file.unlink() if rng.random() < 0.1 else spoil(file, rng)
        before = folders.contents(folder)
        for report in (check_checkpoint(folder), fix_checkpoint(folder)):
            assert all(finding.message and finding.help for finding in report.findings), seed
        assert set(before.values()) <= set(folders.contents(folder).values()), seed
