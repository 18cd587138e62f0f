"""The `rxhash tinker` command, which runs checks on a Tinker server."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Callable
from typing import Any, TypedDict, Unpack

import click

from .._base.parsing import JsonObject
from .._base.text import first_line, printable, quoted
from .._errors import FormatError, MismatchError
from .flags import Command, examples, json_flag
from .lora import gate_flags, print_report
from .output import MISMATCH, print_json

_COUNT = click.IntRange(min=1)


# The commands import `rxhash.tinker` only when they run, so that --help is quick and needs no extra.


class _BatchFlags(TypedDict):
    """The values that `batch_flags` gives a command, apart from the renderer and the tokenizer."""

    conversations: str | None
    limit: int | None
    fewshot: bool


class _PreflightFlags(TypedDict):
    """The flags that go to `rxhash.tinker.preflight` as they are."""

    base_model: str | None
    out: str | None
    replay: str | None
    prompts: str | None
    groups: int
    group_size: int
    max_tokens: int
    temperature: float
    atol: float
    rtol: float
    rank: int
    seed: int
    renderer: str | None
    tokenizer: str | None
    fewshot: bool


def _headers(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    matches = [re.fullmatch(r"\s*([\w-]+)\s*[:=]\s*(.*?)\s*", value, re.S) for value in values]
    if not all(matches):  # The value may be a secret, so it is not repeated.
        raise click.BadParameter("write it as 'Name: value'.")
    return {match[1]: match[2] for match in matches if match}


def _function(spec: str) -> Callable[..., Any]:
    """Load `file.py:name` or `module:name`."""
    place, _, name = spec.rpartition(":")
    try:
        is_file = place.endswith(".py")
        sys.path.insert(0, os.path.dirname(os.path.abspath(place)) if is_file else os.getcwd())
        module_name = f"rxhash-user:{os.path.abspath(place)}" if is_file else place
        if is_file and module_name not in sys.modules:
            found = importlib.util.spec_from_file_location(module_name, place)
            # Python has a loader for every name that ends with .py.
            assert found is not None
            assert found.loader is not None
            sys.modules[module_name] = importlib.util.module_from_spec(found)
            found.loader.exec_module(sys.modules[module_name])
        function: Callable[..., Any] = getattr(
            sys.modules.get(module_name) or importlib.import_module(place), name
        )
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise FormatError(
            f"{quoted(spec)} can't be loaded: {first_line(error)}. Give FILE.py:FUNCTION."
        ) from None
    if is_file and getattr(function, "__module__", None) == module_name:
        function.__module__ = os.path.basename(place).removesuffix(".py")
    return function


def _report_of(check: Callable[..., JsonObject], *arguments: object, **options: object) -> JsonObject:
    """The report of a check, whether it passes or fails."""
    try:
        return check(*arguments, **options)
    except MismatchError as error:
        if error.report is None:  # It comes from the user's own estimator.
            raise
        return error.report


header_flag = click.option(
    "--header",
    "headers",
    multiple=True,
    metavar="'NAME: VALUE'",
    callback=_headers,
    help="Send this HTTP header with each request to the API. Repeat it for more.",
)


def renderer_flags(command: Command) -> Command:
    for flag in (
        click.option(
            "--fewshot", is_flag=True, help="Put tinker-cookbook's few-shot prefix before GSM8K questions."
        ),
        click.option(
            "--tokenizer",
            metavar="MODEL",
            help="Use the tokenizer of this model's name or folder. Default: the base model's.",
        ),
        click.option(
            "--renderer",
            metavar="NAME",
            help="The tinker-cookbook renderer that turns chats into tokens, such as qwen3.",
        ),
    ):
        command = flag(command)
    return command


def batch_flags(command: Command) -> Command:
    conversations = click.option(
        "--conversations",
        metavar="JSONL",
        help="A file of chats or GSM8K rows to run the model on. Default: a built-in chat.",
    )
    limit = click.option("--limit", type=_COUNT, metavar="N", help="Take only the first N conversations.")
    return conversations(limit(renderer_flags(command)))


def lora_flags(command: Command) -> Command:
    rank = click.option(
        "--rank", type=_COUNT, default=32, show_default=True, help="The rank of the new LoRA."
    )
    return rank(
        click.option(
            "--seed",
            type=int,
            default=0,
            show_default=True,
            help="The seed of the new LoRA, and of any sampling.",
        )(command)
    )


@click.group(
    "tinker",
    epilog=examples(
        (
            "Make a LoRA, and record it.",
            "rxhash tinker init --model Qwen/Qwen3-8B --renderer qwen3 -o init.json",
        ),
        ("Check that its checkpoint loads back the same.", "rxhash tinker restore init.json"),
    ),
)
def command() -> None:
    """Check LoRAs, restores and estimators on a Tinker server.

    The connection comes from TINKER_BASE_URL and TINKER_API_KEY, and from MODAL_PROXY_TOKEN_ID and
    MODAL_PROXY_TOKEN_SECRET if they are set.
    """


@command.command(
    epilog=examples(
        (
            "Make a LoRA, and record it.",
            "rxhash tinker init --model Qwen/Qwen3-8B --renderer qwen3 -o init.json",
        ),
    ),
)
@click.option("--model", required=True, help="The base model, by its name on the server.")
@click.option("-o", "--out", required=True, metavar="RECORD", help="A new JSON file for the record.")
@lora_flags
@batch_flags
@header_flag
@json_flag
def init(
    model: str,
    out: str,
    rank: int,
    seed: int,
    headers: dict[str, str],
    as_json: bool,
    renderer: str | None,
    tokenizer: str | None,
    **batch: Unpack[_BatchFlags],
) -> None:
    """Make a new LoRA, and record its digests and outputs.

    It saves the LoRA as a checkpoint on the server, and writes a record that `rxhash tinker restore`
    checks that checkpoint against. --renderer is required.
    """
    if not renderer:
        raise click.UsageError(
            "Missing option '--renderer'. Name the tinker-cookbook renderer for this model's chat "
            "format, such as qwen3 or role_colon."
        )
    from ..tinker import create_init, fixed_batch
    from ..tinker._sdk import open_session

    fixed = fixed_batch(renderer=renderer, tokenizer=tokenizer or model, **batch)
    with open_session(headers) as session:
        record = create_init(
            session.service, model, renderer=renderer, rank=rank, seed=seed, batch=fixed, out=out
        )
        session.status = "success"
    if as_json:
        return print_json(record)
    print(f"checkpoint      {printable(record['checkpoint_uri'])}")
    print(f"adapter_sha256  {record['adapter']['adapter_sha256'] if record['adapter'] else 'unavailable'}")
    print(f"batch_sha256    {record['batch_sha256']}")
    return print(f"fingerprint     {record['fingerprint']}")


@command.command(
    epilog=examples(
        ("Check that a recorded checkpoint loads back the same.", "rxhash tinker restore init.json"),
        (
            "Also check that the server saves and loads the optimizer's state.",
            "rxhash tinker restore init.json --optimizer",
        ),
    ),
)
@click.argument("record")
@click.option(
    "--atol", type=click.FloatRange(min=0), default=0.0, help="Absolute tolerance for outputs. Default: 0."
)
@click.option(
    "--rtol", type=click.FloatRange(min=0), default=0.0, help="Relative tolerance for outputs. Default: 0."
)
@click.option(
    "--optimizer", is_flag=True, help="Also prove, on a copy, that the optimizer's state survives a restore."
)
@batch_flags
@header_flag
@json_flag
def restore(
    record: str,
    atol: float,
    rtol: float,
    optimizer: bool,
    headers: dict[str, str],
    as_json: bool,
    renderer: str | None,
    tokenizer: str | None,
    **batch: Unpack[_BatchFlags],
) -> int:
    """Check that a checkpoint loads back as it was recorded.

    RECORD is the file that `rxhash tinker init` wrote. Its checkpoint is loaded into a new client,
    whose weights and outputs must match the record. It fails if the weights can't be checked. So
    does an older record, which has the key init_checkpoint_uri and no digest of the weights. For a
    report on its outputs, give the --conversations and --renderer that it was made with.

    Exits with 1 unless the weights are proved equal, and the outputs are within the tolerances.
    """
    from ..tinker import fixed_batch, verify_restore
    from ..tinker._init import base_model_of, describe_restore
    from ..tinker._records import read_record
    from ..tinker._sdk import open_session

    expected = read_record(record)
    with open_session(headers) as session:
        fixed = None
        if expected.batch is None and renderer:
            tokenizer = tokenizer or base_model_of(session.service, expected.checkpoint_uri)
            fixed = fixed_batch(renderer=renderer, tokenizer=tokenizer, **batch)
        report = _report_of(
            verify_restore, session.service, record, batch=fixed, atol=atol, rtol=rtol, optimizer=optimizer
        )
        session.status = "success" if report["passed"] else "errored"
    if as_json:
        print_json(report)
    else:
        print(describe_restore(report))
    return 0 if report["passed"] else MISMATCH


@command.command(
    epilog=examples(
        (
            "Check that a saved adapter has been trained.",
            "rxhash tinker adapter tinker://RUN_ID/weights/final --expect trained",
        ),
    ),
)
@click.argument("path")
@header_flag
@gate_flags
def adapter(path: str, headers: dict[str, str], expect: str | None, rank: int | None, as_json: bool) -> int:
    """Report on an adapter that is saved on the server.

    PATH is a checkpoint's tinker:// path. The report is that of `rxhash lora`.

    Exits with 1 if --expect or --rank is not met.
    """
    from ..tinker import adapter_hash
    from ..tinker._sdk import open_session

    with open_session(headers) as session:
        status = print_report(adapter_hash(path, service=session.service), expect, rank, as_json)
        session.status = "errored" if status else "success"
    return status


@command.command(
    epilog=examples(
        (
            "Sample a batch, and check the estimator in mine.py on it.",
            "rxhash tinker preflight --model Qwen/Qwen3-8B --renderer qwen3 -o out\n"
            "--candidate mine.py:candidate --reference mine.py:reference",
        ),
        (
            "Check it again on the same batch, with no server.",
            "rxhash tinker preflight --replay out\n"
            "--candidate mine.py:candidate --reference mine.py:reference",
        ),
    ),
)
@click.option(
    "--candidate",
    required=True,
    metavar="FILE.py:NAME",
    help="The estimator to check: a function that is called with (groups, enabled).",
)
@click.option(
    "--reference",
    required=True,
    metavar="FILE.py:NAME",
    help="A trusted version of the estimator, which is called with (groups).",
)
@click.option("--model", "base_model", help="The base model, by its name on the server.")
@click.option(
    "-o", "--out", metavar="FOLDER", help="Where to write the batch, the forward output and the report."
)
@click.option(
    "--replay", metavar="FOLDER", help="Use the batch that an earlier preflight wrote, with no server."
)
@click.option(
    "--prompts",
    metavar="JSONL",
    help="A file of GSM8K rows or chats to sample replies to. Default: built-in arithmetic.",
)
@click.option(
    "--reward",
    metavar="FILE.py:NAME",
    help="A function that scores a reply, called with (text, row). Default: the cookbook's math grader.",
)
@click.option("--groups", type=_COUNT, default=8, show_default=True, help="How many prompts to use.")
@click.option("--group-size", type=_COUNT, default=8, show_default=True, help="Replies to each prompt.")
@click.option("--max-tokens", type=_COUNT, default=256, show_default=True, help="The most tokens in a reply.")
@click.option(
    "--temperature",
    type=click.FloatRange(min=0),
    default=1.0,
    show_default=True,
    help="The sampling temperature.",
)
@click.option(
    "--atol",
    type=click.FloatRange(min=0),
    default=1e-6,
    show_default=True,
    help="Absolute tolerance for each gradient.",
)
@click.option(
    "--rtol",
    type=click.FloatRange(min=0),
    default=1e-5,
    show_default=True,
    help="Relative tolerance for each gradient.",
)
@lora_flags
@renderer_flags
@header_flag
@json_flag
def preflight(
    headers: dict[str, str],
    as_json: bool,
    candidate: str,
    reference: str,
    reward: str | None,
    **options: Unpack[_PreflightFlags],
) -> int:
    """Check a new advantage estimator before a training run.

    It samples one batch from a new LoRA, and compares the loss and each token's gradient. With
    enabled=False, the candidate must agree with the cookbook's own advantages. With
    enabled=True, it must agree with the reference.

    Exits with 1 if a gradient or the loss is outside the tolerances, or if all gradients are zero.
    """
    if not options["replay"] and not (options["base_model"] and options["renderer"] and options["out"]):
        raise click.UsageError(
            "To sample a new batch, give all of --model, --renderer and --out. To reuse the batch of an "
            "earlier preflight, give its folder as --replay."
        )
    from ..tinker import preflight as run_preflight
    from ..tinker._preflight import describe_preflight
    from ..tinker._sdk import open_session

    # What the user's code prints must not land in the middle of the result.
    with contextlib.redirect_stdout(sys.stderr):
        run = functools.partial(
            run_preflight,
            candidate=_function(candidate),
            reference=_function(reference),
            reward=_function(reward) if reward else None,
            **options,
        )
        if options["replay"]:
            report = _report_of(run)
        else:
            with open_session(headers) as session:
                report = _report_of(run, session.service)
                session.status = "success" if report["passed"] else "errored"
    if as_json:
        print_json(report)
    else:
        print(describe_preflight(report))
    return 0 if report["passed"] else MISMATCH
