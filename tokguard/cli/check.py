"""`tokguard check`."""

from typing import Annotated

import typer

from tokguard.cli import options, run_options
from tokguard.cli.page import Html, require_writable, write_page
from tokguard.config import GuardConfig
from tokguard.evidence.export.connection import KEY, TIMEOUT
from tokguard.evidence.export.gguf import is_gguf
from tokguard.evidence.folder.origin import locate
from tokguard.guard.checkpoint import check_checkpoint
from tokguard.guard.export import judge_file, judge_server
from tokguard.guard.judge import Judge
from tokguard.preflight.plan import Plan
from tokguard.report import Report


def check(
    context: typer.Context,
    model: Annotated[
        str | None,
        typer.Argument(help="A folder, a run's output folder, a GGUF file, or a model on the Hub.", show_default=False),
    ] = None,
    data: run_options.Data = None,
    eval_data: run_options.EvalData = None,
    split: run_options.Split = None,
    eval_split: run_options.EvalSplit = None,
    subset: run_options.Subset = None,
    text_column: run_options.TextColumn = None,
    messages_column: run_options.MessagesColumn = None,
    prompt_column: run_options.PromptColumn = None,
    completion_column: run_options.CompletionColumn = None,
    formatter: run_options.Formatter = None,
    limit: run_options.Limit = None,
    encoding: run_options.Encoding = None,
    config: run_options.Config = None,
    task: run_options.Task = None,
    max_length: run_options.MaxLength = None,
    packing: run_options.Packing = False,
    assistant_only_loss: run_options.AssistantOnlyLoss = False,
    chat_template: run_options.ChatTemplate = None,
    base: options.Base = None,
    server: Annotated[
        str | None,
        typer.Option(metavar="URL", help=f"Compare this running server with --base. A key is read from {KEY}."),
    ] = None,
    served: Annotated[str | None, typer.Option("--model", metavar="NAME", help="Which of the server's models.")] = None,
    timeout: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", min=0.001, max=3600, help=f"For each request; default {TIMEOUT:g}."),
    ] = None,
    strict: options.Strict = False,
    ignore: options.Ignore = None,
    as_json: options.AsJson = False,
    html: Html = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Check a saved tokenizer, or with --data a whole fine-tune before it starts. No weights are loaded.

    Before training: tokguard check MODEL --data train.jsonl --max-length 1024

    After training: tokguard check FOLDER

    Before serving: tokguard check FILE.gguf --base FOLDER, or tokguard check --server URL --base FOLDER
    """
    settings = options.configuration(ignore)
    require_writable(html)
    if server and (model or data or config or not base):
        options.give_up("a server is checked by itself, against the trained folder: --server URL --base FOLDER")
    if (served or timeout) and not server:
        options.give_up("--model and --timeout are for a server; pass --server too, or give the folder by itself")
    if data or config:
        with options.running(needs_torch=True):
            report = _preflight(run_options.planned(context), settings.model_copy(update={"base": base}), html)
        options.conclude(report, as_json=as_json, strict=strict)
    if misplaced := [name for name in run_options.NEED_DATA if name in run_options.given(context)]:
        options.give_up(f"--{misplaced[0].replace('_', '-')} needs rows to work on; pass --data too")
    if not (name := server or model):
        options.give_up("there is nothing to check; pass a folder or a Hub name, or see --help")
    if context.args:
        options.give_up(f"one model is checked at a time; if {context.args[0]} holds rows, put --data before it")
    with options.running(needs_torch=trust_remote_code):
        if server and base:
            report = judge_server(
                server,
                base,
                Judge(settings),
                model=served,
                timeout=timeout or TIMEOUT,
                trust_remote_code=trust_remote_code,
            )
        elif is_gguf(name):
            report = judge_file(name, base, Judge(settings), trust_remote_code=trust_remote_code)
        else:
            for folder in filter(None, (name, base)):
                locate(folder)
            report = check_checkpoint(name, base, settings, trust_remote_code=trust_remote_code)
        if html:
            write_page(html, report.checked[0] if server else name, report)
    options.conclude(report, as_json=as_json, strict=strict)


def _preflight(plan: Plan, settings: GuardConfig, html: str | None) -> Report:
    with options.preflight(plan, settings) as preflight:
        run = preflight.check()
        if html:
            write_page(html, plan.model, run.report, run)
        return run.report
