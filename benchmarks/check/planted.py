"""The scoreboard on the corpus of planted bugs, in one framework.

Cases are independent and nothing is timed, so they are shared among one process for each core.
"""

import os
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from multiprocessing import get_context
from typing import Any
from unittest import mock

import jax
import torch
from threadpoolctl import threadpool_limits

import derivant as dv
from benchmarks.check import corpus, kernels
from benchmarks.check.sides import MOST_FOR_FULL_MODE, SIDES, Side

CASES = {"jax": 420, "torch": 210}
"""Of chains. 210 hold each bug at each size."""
_CASES_PER_PROCESS = 60
"""JAX keeps all that it compiles, so a process is replaced after this many."""
_ONE_THREAD = ("--xla_cpu_multi_thread_eigen=false", "--xla_cpu_parallel_codegen_split_count=1")
_QUICK_COMPILES = ["--xla_backend_optimization_level=0"]
if jax.__version_info__ < (0, 11):  # a later XLA aborts at this flag
    _QUICK_COMPILES.append("--xla_cpu_use_fusion_emitters=false")
_LARGEST_UNOPTIMISED = 100
"""Up to this side, a case in JAX spends most of its time on compiling."""

Scores = dict[tuple[str, str], Counter[str]]
"""By precision and checker."""


def _score_chain(side: Side, case: corpus.Case) -> Scores:
    f, args = corpus.build(side, case)
    report = dv.check(f, *args)
    counts = _judged(case, report, corpus.culprit(side, case))
    if counts["missed"] and corpus.size_of_bug(side, case) > report.sensitivity:
        counts["overclaimed"] = 1
        print(f"{case}\n{report}", file=sys.stderr)
    return {(case.dtype, "Derivant"): counts} | _built_in(side, case, f, args)


def _score_kernel(side: Side, case: kernels.KernelCase) -> Scores:
    f, args, reference = kernels.build(side, case)
    report = dv.check(f, *args, reference=reference)
    counts = _judged(case, report, case.kernel)
    if counts["missed"]:
        counts["overclaimed"] = int(any(e.error > e.allowed for e in report.errors))
        print(f"{case}\n{report}", file=sys.stderr)
    return {(case.dtype, "Derivant"): counts} | _built_in(side, case, f, args)


def score(framework: str, case: corpus.Case | kernels.KernelCase) -> Scores:
    """What each checker makes of one case."""
    if isinstance(case, corpus.Case):
        return _score_chain(SIDES[framework], case)
    return _score_kernel(SIDES[framework], case)


def _judged(case: Any, report: Any, culprit: str) -> Counter[str]:
    counts = _counted(case.bug, report.verdict)
    if counts["found"]:
        counts["blamed"] = int({finding.op for finding in report.findings} - {None} == {culprit})
    if counts["found"] > counts["blamed"] or counts["alarms"] or counts["undecided"]:
        print(f"{case}\n{report}", file=sys.stderr)
    return counts


def _built_in(side: Side, case: Any, f: Any, args: tuple[Any, ...]) -> Scores:
    is_small = sum(x.flatten().shape[0] for x in args) <= MOST_FOR_FULL_MODE
    scores = {}
    for checker in side.checkers:
        if checker != "gradcheck" or is_small:
            verdict = "correct" if side.passes(checker, f, args) else "wrong"
            scores[case.dtype, checker] = _counted(case.bug, verdict)
    return scores


def _counted(bug: str, verdict: str) -> Counter[str]:
    if bug == "none":
        outcomes = {"correct": "passed", "undecided": "undecided"}
        return Counter(["sound", outcomes.get(verdict, "alarms")])
    outcomes = {"correct": "missed", "wrong": "found"}
    return Counter(["bugs", outcomes.get(verdict, "undecided")])


def rows(framework: str, scores: Iterable[Scores]) -> Iterator[str]:
    totals: Scores = defaultdict(Counter)
    for of_case in scores:
        for key, counts in of_case.items():
            totals[key] += counts
    for (dtype, checker), n in sorted(totals.items()):
        ours = checker == "Derivant"
        cells = [framework, dtype, checker, f"{n['alarms']} of {n['sound']}"]
        cells += [f"{n['found']} of {n['bugs']}", n["blamed"] if ours else "", n["missed"]]
        cells += [n["overclaimed"], n["undecided"]] if ours else ["", ""]
        yield f"| {' | '.join(map(str, cells))} |"


def _start_process() -> None:
    torch.set_num_threads(1)
    threadpool_limits(1)
    jax.config.update("jax_enable_x64", True)
    warnings.filterwarnings("ignore", "Input #. requires gradient and is not a double")


def _scores(framework: str, cases: Sequence[Any], xla_flags: Sequence[str]) -> list[Scores]:
    flags = " ".join([os.environ.get("XLA_FLAGS", ""), *xla_flags])
    with (
        mock.patch.dict(os.environ, XLA_FLAGS=flags),
        get_context("spawn").Pool(None, _start_process, (), _CASES_PER_PROCESS) as pool,
    ):
        return list(pool.imap_unordered(partial(score, framework), cases))


def main(framework: str) -> None:
    # The longest go first, and those of one size share what JAX has compiled.
    chains = sorted(corpus.cases(CASES[framework]), key=lambda case: (-case.side, case.dtype))
    large = [case for case in chains if case.side > _LARGEST_UNOPTIMISED]
    scores = _scores(framework, [*large, *kernels.cases(SIDES[framework])], _ONE_THREAD)
    scores += _scores(framework, chains[len(large) :], [*_ONE_THREAD, *_QUICK_COMPILES])
    print("\n".join(rows(framework, scores)))


if __name__ == "__main__":
    main(sys.argv[1])
