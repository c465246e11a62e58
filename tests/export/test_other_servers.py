"""Servers that cannot run here, as replies written from their source; and servers that do not answer well."""

import json
import socket
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tokguard import check_server

import folders
import kit
from export.llama import said

ENGINES = ("vLLM", "SGLang", "TGI")


@contextmanager
def listening(routes):
    """A route gives its reply, or a status and a body. Yields the address and the requests so far."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
            requests.append((self.path, self.headers.get("Authorization")))
            reply = routes.get(self.path, routes.get("*", lambda _: (404, "")))(body)
            status, content, *headers = reply if isinstance(reply, tuple) else (200, json.dumps(reply))
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(content.encode())

        def do_GET(self):
            with suppress(ConnectionError):  # The client has given up.
                self.answer()

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


def routes_of(engine, tok, *, chats=True, models=("tuned",)):
    def prompt(body):
        for call in (call for message in body["messages"] for call in message.get("tool_calls", ())):
            call["function"]["arguments"] = json.loads(str(call["function"]["arguments"]).replace("'", '"'))
        return tok.apply_chat_template(
            body["messages"], tools=body.get("tools"), tokenize=False, add_generation_prompt=True
        )

    def tokenize(body):
        if "messages" not in body:
            ids = tok.encode(body["prompt"], add_special_tokens=body.get("add_special_tokens", True))
        elif not chats:
            return 400, json.dumps({"object": "error", "message": "1 validation error: prompt: Field required"})
        elif not tok.chat_template:
            return 400, json.dumps({"error": {"message": "you must provide a chat template"}})
        else:
            ids = tok.encode(prompt(body), add_special_tokens=False)
        return {"tokens": ids, "count": len(ids), "max_model_len": 2048}

    def spans(ids):
        return [{"id": index, "text": "", "start": 0, "stop": 0} for index in ids]

    if engine == "TGI":
        return {
            "/v1/models": lambda _: {"data": [{"id": "tuned", "owned_by": "tuned"}]},
            "/info": lambda _: {"model_id": "tuned", "router": "text-generation-router"},
            "/tokenize": lambda body: spans(tok.encode(body["inputs"])),
            "/chat_tokenize": lambda body: {
                "tokenize_response": spans(tok.encode(prompt(body), add_special_tokens=False)),
                "templated_text": prompt(body),
            },
        }
    listed = [{"id": name, "owned_by": engine.lower()} for name in models]
    return {"/v1/models": lambda _: {"object": "list", "data": listed}, "/tokenize": tokenize}


def with_bos():
    return kit.tokenizer(kit.MISTRAL, template="{{ bos_token }}" + folders.TURNS.replace("<|done|>", "</s>"))


def checked(routes, tok=None, **options):
    with listening(routes) as (url, _):
        return check_server(url, base=folders.saved("trained", tok), **options)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("make", [folders.small, with_bos])
def test_a_sound_server_is_recognized_and_quiet(engine, make):
    report = checked(routes_of(engine, make()), make())
    assert (report.findings, report.checked[0].startswith(engine)) == ([], True)
    assert report.skipped == [("serving-mismatch", f"{engine} does not tell its stop tokens")]


@pytest.mark.parametrize("engine", ENGINES)
def test_another_template_is_named_with_the_servers_own_flag(engine):
    (line,) = said(checked(routes_of(engine, folders.small(chat_template=folders.TURNS.replace("\n", " ")))))
    assert line.startswith("error: the chat template writes another prompt")
    assert ("--model-id" if engine == "TGI" else "--chat-template") in line


@pytest.mark.parametrize("engine", ENGINES)
def test_flags_that_only_the_server_has_are_no_habit(engine):
    lines = said(checked(routes_of(engine, kit.set_flags(folders.small(), "<|done|>", rstrip=True))))
    assert "text gets other ids" in str(lines)


def test_a_second_bos_is_named():
    served = with_bos()
    served.chat_template = "{{ bos_token }}" + served.chat_template
    (line,) = said(checked(routes_of("vLLM", served), with_bos()))
    assert line.startswith("error: prompts get a BOS")


def test_a_server_without_a_template_is_named():
    (line,) = said(checked(routes_of("vLLM", folders.small(chat_template=None))))
    assert line.startswith("error: there is no chat template")


def test_an_older_sglang_is_skipped_for_conversations():
    report = checked(routes_of("SGLang", folders.small(), chats=False))
    assert (report.findings, "does not tokenize a conversation" in str(report.skipped)) == ([], True)


def test_of_several_models_one_must_be_chosen():
    routes = routes_of("vLLM", folders.small(), models=("one", "two"))
    assert checked(routes).findings[0].help == "pass --model with one of one, two"
    assert "does not serve 'three'" in checked(routes, model="three").findings[0].message
    assert checked(routes, model="two").findings == []


GO = "{{- range .Messages }}<|turn|>{{ .Role }}\n{{ .Content }}<|done|>\n{{ end }}<|turn|>assistant\n"


def ollama(template=GO, parameters="", **keys):
    tok = folders.small()
    merges = json.loads(tok.backend_tokenizer.to_str())["model"]["merges"]
    stored = {"model": "gpt2", "pre": "gpt-2", "eos_token_id": folders.DONE, "merges": list(map(" ".join, merges))}
    stored |= {"tokens": tok.convert_ids_to_tokens(range(len(tok))), "token_type": [3] * 3 + [1] * (len(tok) - 3)}
    info = {f"tokenizer.ggml.{key}": value for key, value in (stored | keys).items()}
    return {
        "/v1/models": lambda _: {"data": [{"id": "tuned:latest", "owned_by": "library"}]},
        "/api/tags": lambda _: {"models": [{"name": "tuned:latest"}]},
        "/api/show": lambda _: {"template": template, "parameters": parameters, "model_info": info},
    }


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({}, None),
        ({"template": folders.TURNS}, None),
        ({"template": "{{ .Prompt }}"}, "Ollama then sends the bare question"),
        ({"template": "[INST] {{ .Prompt }} [/INST]"}, "give the Modelfile a TEMPLATE"),
        ({"eos_token_id": 1}, 'add `PARAMETER stop "<|done|>"`'),
        ({"add_bos_token": True}, "gguf-set-metadata FILE tokenizer.ggml.add_bos_token false"),
    ],
)
def test_ollama_is_judged_by_what_it_shows(changes, words):
    report = checked(ollama(**changes))
    assert [words in line for line in said(report)] == [True] * bool(words)
    assert "Ollama has no route for ids" in str(report.skipped)


def test_a_stop_parameter_of_ollama_counts():
    assert checked(ollama(eos_token_id=1, parameters='stop    "<|done|>"')).ok


FAILURES = {
    "still loading": {"*": lambda _: (503, '{"error": {"message": "Loading model"}}')},
    "asks for an API key": {"*": lambda _: (401, "")},
    "did not answer /v1/models within 0.2 s": {"*": lambda _: time.sleep(0.5)},
    "empty reply to every route": {"*": lambda _: (200, "")},
    "empty reply to /tokenize": routes_of("vLLM", None) | {"/tokenize": lambda _: {"tokens": []}},
    "unknown form to /tokenize": routes_of("vLLM", None) | {"/tokenize": lambda _: {"tokens": ["a"]}},
    "with 500: out of memory": routes_of("vLLM", None) | {"/tokenize": lambda _: (500, '{"error": "out of memory"}')},
    "is not llama-server": {"*": lambda _: (200, "<html>")},
}


@pytest.mark.parametrize("words", FAILURES)
def test_each_failure_has_its_own_line(cli, words):
    timeout = 0.2 if "within" in words else 30
    with listening(FAILURES[words]) as (url, _):
        assert words in cli.refusal("check", "--server", url, "--base", folders.saved(), "--timeout", timeout)


def test_a_refused_connection_gives_an_incomplete_report():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        report = check_server(f"127.0.0.1:{closed.getsockname()[1]}", base=folders.saved())
    assert (report.ok, report.complete, "refuses the connection" in report.findings[0].message) == (False, False, True)


def test_the_key_reaches_no_other_host_and_is_never_printed(cli, monkeypatch):
    monkeypatch.setenv("TOKGUARD_API_KEY", "s3cret")
    with listening({}) as (other, stolen):
        monkeypatch.setenv("http_proxy", other)
        monkeypatch.delenv("no_proxy", raising=False)
        with listening({"*": lambda _: (307, "", ("Location", other))}) as (url, requests):
            assert "is not followed" in cli.refusal("check", "--server", url, "--base", folders.saved())
    assert (stolen, requests) == ([], [("/v1/models", "Bearer s3cret")])
    echoing = routes_of("vLLM", None) | {"/tokenize": lambda _: (400, '{"error": "bad s3cret"}')}
    assert "s3cret" not in checked(echoing).to_json()


@pytest.mark.parametrize("url", ["file:///model", "http://", "http://user:s3cret@127.0.0.1:1", "http://127.0.0.1:port"])
def test_a_wrong_address_is_refused(cli, url):
    line = cli.refusal("check", "--server", url, "--base", folders.saved())
    assert ("the server's address" in line, "s3cret" in line) == (True, False)


def test_a_server_needs_a_base(cli):
    assert "--base FOLDER" in cli.refusal("check", "--server", "http://127.0.0.1:1")
