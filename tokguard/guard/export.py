"""Checking what is served: a GGUF file, or a running server."""

from __future__ import annotations

import os
from dataclasses import replace

from tokguard.config import GuardConfig, as_config
from tokguard.evidence.checkpoint.damage import Damage
from tokguard.evidence.export import file, gguf, server
from tokguard.evidence.export.connection import TIMEOUT, Connection
from tokguard.evidence.export.departures import Export
from tokguard.evidence.export.engines import recognize
from tokguard.evidence.export.trained import Trained
from tokguard.evidence.export.vocabulary import Vocabulary
from tokguard.evidence.folder.files import Unreadable
from tokguard.guard.base import Location, open_base
from tokguard.guard.judge import Judge, skip
from tokguard.report import Report, merged
from tokguard.upstream.tokenizer import undisturbed


def check_server(
    url: str,
    base: Location | None = None,
    config: GuardConfig | None = None,
    *,
    model: str | None = None,
    timeout: float = TIMEOUT,
    trust_remote_code: bool = False,
) -> Report:
    """Ask llama-server, vLLM, SGLang, TGI or Ollama how it tokenizes, and compare that with the trained folder `base`.

    Only tokguard's own probes are sent, and nothing is generated. An API key is read from TOKGUARD_API_KEY.
    `timeout` is in seconds, for each request.
    """
    judge = Judge(as_config(config))
    if not (base := base or judge.config.base):
        raise TypeError("check_server needs base=, the folder that was trained")
    try:
        return judge_server(url, base, judge, model=model, timeout=timeout, trust_remote_code=trust_remote_code)
    except Unreadable as error:
        return not_checked(error, judge, "the server")


def judge_server(
    url: str, base: Location, judge: Judge, *, model: str | None, timeout: float, trust_remote_code: bool
) -> Report:
    """Raises Unreadable."""
    connection = Connection(url, timeout)
    with undisturbed():
        trained, running = Trained(open_base(base, trust_remote_code)), recognize(connection, model)
        export = server.against(running, trained)
    return _judged(export, judge, f"{running.engine} at {connection.url}, against {trained.name}")


def judge_file(path: Location, base: Location | None, judge: Judge, *, trust_remote_code: bool) -> Report:
    """Raises Unreadable."""
    name = os.fspath(path)
    vocabulary = Vocabulary(gguf.read_keys(path), os.path.basename(name))
    with undisturbed():
        if not base:
            return _judged(file.by_itself(vocabulary), judge, name)
        trained = Trained(open_base(base, trust_remote_code))
        return _judged(file.against(vocabulary, trained), judge, f"{name}, against {trained.name}")


def not_checked(error: Unreadable, judge: Judge, name: str) -> Report:
    parts = [judge(Damage([error])), skip("nothing could be compared", Export)]
    return replace(merged(parts), checked=[name], complete=False)


def _judged(export: Export, judge: Judge, name: str) -> Report:
    return merged([judge(export), *(skip(reason, Export) for reason in export.unseen), Report(checked=[name])])
