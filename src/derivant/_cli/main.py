"""`derivant explain`, `derivant check` and `derivant svd`."""

import argparse
import sys
import traceback
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

from derivant._backends import for_explain
from derivant._check.api import check
from derivant._cli import explain, inputs, targets
from derivant._cli.inputs import UsageError
from derivant._util.errors import DerivantError
from derivant._util.text import printable

PASSED, FAILED, UNUSABLE = range(3)
INTERRUPTED = 130
_FORCE = "replace the output file even if this command did not write it"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="derivant", description="Examine a function's gradient, or factor a checkpoint."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    summaries = {
        "explain": "write one page with the graph, the memory report and the gradient check",
        "check": "check the gradient: exit with 0 if it is correct, 1 if not, 2 on an error",
    }
    for name, summary in summaries.items():
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument("target", metavar="FILE.py:FUNCTION")
        command.add_argument(
            "--arg",
            action="append",
            default=[],
            metavar="SPEC",
            help="an argument, such as 'f32[64,784]', 64x784, 'i64[64]:0..10' or x.npy; "
            "repeat it for each",
        )
        command.add_argument(
            "--wrt",
            action="append",
            type=int,
            metavar="N",
            help="differentiate only this argument, counted from 0; may be repeated",
        )
        command.add_argument("--framework", choices=targets.FRAMEWORKS, help="if the file has both")
        command.add_argument(
            "--reference",
            metavar="[FILE.py:]FUNCTION",
            help="a trusted function of the same arguments, to compare with",
        )
        if name == "explain":
            command.add_argument("-o", "--output", default="report.html", metavar="FILE.html")
            command.add_argument("--force", action="store_true", help=_FORCE)
    summary = "write low-rank factors of a safetensors checkpoint, or an adapter for peft"
    _add_svd_arguments(commands.add_parser("svd", help=summary, description=summary))
    return parser


def _add_svd_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", metavar="MODEL", help="a file, a folder, or a name in the Hugging Face cache")
    add("--base", metavar="MODEL", help="factor the difference from this one")
    add("-o", "--output", required=True, help="a .safetensors file, or with --peft a folder")
    add("--rank", type=int, help="the most singular values to keep of each matrix")
    add(
        "--energy",
        type=float,
        metavar="SHARE",
        help="take the lowest rank that keeps this share of each squared norm, such as 0.95",
    )
    for option, verb in ("--only", "take only"), ("--skip", "leave out"):
        add(
            option,
            action="append",
            default=[],
            metavar="PATTERN",
            help=f"{verb} the tensors that match, such as q_proj or 'h.*.mlp'; may be repeated",
        )
    add("--peft", action="store_true", help="write a LoRA adapter that peft loads")
    add(
        "--architecture",
        metavar="FILE.py:FUNCTION",
        help="with --peft: a function that builds the model, if it has no config.json",
    )
    add(
        "--factor",
        action="append",
        default=[],
        metavar="PATTERN",
        help="with --peft: factor these heads or tied weights, which are otherwise kept whole",
    )
    add("--memory", metavar="AMOUNT", help="the most working memory, such as 2GB")
    add(
        "--force",
        action="store_true",
        help=f"{_FORCE}; with --peft, also accept models whose weights are unrelated",
    )


class _Loaded(NamedTuple):
    f: Callable[..., Any]
    args: list[Any]
    reference: Callable[..., Any] | None


def _load(options: argparse.Namespace) -> _Loaded:
    arguments = inputs.load_arguments(options.arg)
    f, module = targets.load_function(options.target)
    framework = options.framework or targets.framework_of(f, module)
    if not find_spec(framework):
        raise UsageError(f"{framework} is not installed: pip install {framework}")
    import_module(framework)
    args = [for_explain(framework).array(values, dtype) for values, dtype in arguments]
    targets.require_arguments(f, len(args), "function")
    reference = None
    if options.reference is not None:
        reference, _ = targets.load_function(options.reference, beside=module)
        targets.require_arguments(reference, len(args), "reference")
    return _Loaded(f, args, reference)


def _check(options: argparse.Namespace) -> int:
    f, args, reference = _load(options)
    report = check(f, *args, wrt=options.wrt, reference=reference)
    print(report)
    return PASSED if report.ok else FAILED


def _explain(options: argparse.Namespace) -> int:
    output = explain.page_at(options.output, options.force)
    f, args, reference = _load(options)
    explain.run(f, args, options.wrt, reference, output, options.output)
    return PASSED


def _svd(options: argparse.Namespace) -> int:
    from derivant._cli.svd.command import run
    from derivant._cli.svd.request import Request

    run(Request(*(getattr(options, field) for field in Request._fields)))
    return PASSED


_COMMANDS = {"check": _check, "explain": _explain, "svd": _svd}


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _COMMANDS[options.command](options)
    except KeyboardInterrupt:
        print("derivant: interrupted", file=sys.stderr)
        return INTERRUPTED
    except SystemExit as exit:  # its status would pass for our verdict
        problem = (
            f"the function called sys.exit({printable(repr(exit.code))}), so there is no result"
        )
        print(f"derivant: {problem}", file=sys.stderr)
    except (UsageError, DerivantError, OSError) as error:
        lines = [line for line in str(error).splitlines() if not line.startswith("  Called at")]
        message = "\n".join(map(printable, lines))
        if not message.startswith("derivant "):
            message = f"derivant: {message}"
        print(message, file=sys.stderr)
    except Exception:  # the user's code may raise anything, and Python would exit with FAILED
        print("\n".join(map(printable, traceback.format_exc().splitlines())), file=sys.stderr)
    return UNUSABLE
