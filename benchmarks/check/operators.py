"""The scoreboard on the operator database that PyTorch tests itself with."""

import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree

import derivant as dv
from benchmarks.check.sides import MOST_FOR_FULL_MODE, SIDES, Function

VERDICTS = ("correct", "wrong", "confirmed", "nonsmooth", "nonfinite", "undecided")
SAMPLES = 4
"""Per operator, spread over those that the database has."""


def is_claimed(op: Any, dtype: torch.dtype) -> bool:
    """Whether PyTorch itself holds the gradient to be right."""
    if not op.supports_autograd or dtype not in op.supported_backward_dtypes("cpu"):
        return False
    exceptions = (d for d in op.decorators if hasattr(d, "is_active"))
    return not any(
        d.is_active("TestBwdGradients", "test_fn_grad", "cpu", torch.float64, {})
        and any(word in repr(d.decorators) for word in ("skip", "expectedFailure"))
        for d in exceptions
    )


def problem(op: Any, sample: Any) -> tuple[Function, tuple[torch.Tensor, ...]]:
    leaves, tree = _pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    positions = [i for i, x in enumerate(leaves) if getattr(x, "requires_grad", False)]

    def f(*tensors: torch.Tensor) -> Any:
        given = dict(zip(positions, tensors, strict=True))
        first, args, kwargs = tree.unflatten([given.get(i, x) for i, x in enumerate(leaves)])
        result = op.gradcheck_wrapper(op.get_op(), first, *args, **kwargs)
        return sample.output_process_fn_grad(result)

    return f, tuple(leaves[i] for i in positions)


def problems(op: Any, dtype: torch.dtype) -> list[tuple[Function, tuple[torch.Tensor, ...]]]:
    """Those with something to differentiate."""
    found = []
    for sample in islice(op.sample_inputs("cpu", dtype, requires_grad=True), 64):
        f, args = problem(op, sample)
        try:
            results = _pytree.tree_leaves(f(*(x.clone() for x in args)))
        except RuntimeError:
            continue  # it reads memory outside its arguments
        tracked = [y for y in results if getattr(y, "requires_grad", False)]
        if any(y.numel() for y in tracked) and any(x.numel() for x in args):
            found.append((f, args))
    return found[:: -(-len(found) // SAMPLES)] if found else []


def contradicts_itself(f: Function, args: tuple[torch.Tensor, ...], finding: Any) -> bool:
    """Whether PyTorch's plain reverse mode differs from its way that `finding` is about."""

    def flat(*tensors: torch.Tensor) -> torch.Tensor:
        results = _pytree.tree_leaves(f(*tensors))
        return torch.cat([y.flatten() for y in results if y.is_floating_point()])

    def spread(x: torch.Tensor) -> torch.Tensor:
        axes = list(reversed(range(x.ndim)))
        return torch.stack([x.permute(axes)] * 2, -1)[..., 0].permute(axes)

    plain, every = torch.autograd.functional.jacobian(flat, args), tuple(range(len(args)))
    if finding.kind == "strides":
        try:
            other = torch.autograd.functional.jacobian(lambda *xs: flat(*map(spread, xs)), args)
        except RuntimeError:
            return True
    elif finding.kind == "vmap" and finding.mode == "reverse mode":
        other = torch.func.jacrev(flat, every)(*args)
    elif finding.mode == "forward mode":
        other = torch.func.jacfwd(flat, every)(*args)
    else:
        return False
    tolerance = max(1e-6, 16 * torch.finfo(args[0].dtype).eps)
    return not all(
        ((a - b).abs() <= tolerance * a.abs().max()).all()
        for a, b in zip(plain, other, strict=True)
        if a.numel()
    )


def verdicts(f: Function, args: tuple[torch.Tensor, ...]) -> Iterator[tuple[str, str, Any]]:
    report = dv.check(f, *args)
    confirmed = report.verdict == "wrong" and contradicts_itself(f, args, report.findings[0])
    yield "Derivant", "confirmed" if confirmed else report.verdict, report
    for checker in SIDES["torch"].checkers:
        if checker == "gradcheck" and sum(x.numel() for x in args) > MOST_FOR_FULL_MODE:
            continue
        try:
            passed = SIDES["torch"].passes(checker, f, args)
        except Exception:
            passed = False
        yield checker, "correct" if passed else "wrong", None


def rows(dtype: torch.dtype) -> Iterator[str]:
    totals, operators = defaultdict[str, Counter[str]](Counter), 0
    for op in op_db:
        found = problems(op, dtype) if is_claimed(op, dtype) else []
        operators += bool(found)
        for f, args in found:
            for checker, verdict, report in verdicts(f, args):
                totals[checker][verdict] += 1
                if report is not None and not report.ok:
                    print(f"{op.full_name}, {verdict}\n{report}", file=sys.stderr)
    for checker, counts in totals.items():
        shown = VERDICTS if checker == "Derivant" else VERDICTS[:2]
        cells = [str(dtype).removeprefix("torch."), checker, operators, counts.total()]
        cells += [counts[verdict] if verdict in shown else "" for verdict in VERDICTS]
        yield f"| {' | '.join(map(str, cells))} |"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print("\n".join(rows(getattr(torch, sys.argv[1]))))
