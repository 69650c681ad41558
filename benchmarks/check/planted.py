"""The scoreboard on the corpus of planted bugs, in one framework."""

import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable

import jax

import derivant as dv
from benchmarks.check import corpus
from benchmarks.check.sides import MOST_FOR_FULL_MODE, SIDES, Side

CASES = {"jax": 420, "torch": 210}
"""210 hold each bug at each size. PyTorch fuses nothing, so its largest cases take minutes."""


def score(side: Side, case: corpus.Case) -> Counter[str]:
    """What Derivant makes of one case."""
    f, args = corpus.build(side, case)
    report = dv.check(f, *args)
    counts = _counted(case, report.verdict)
    if counts["found"]:
        blamed = {finding.op for finding in report.findings} - {None}
        counts["blamed"] = int(blamed == {corpus.culprit(side, case)})
    if counts["missed"]:
        counts["overclaimed"] = int(corpus.size_of_bug(side, case) > report.sensitivity)
    unblamed = counts["found"] - counts["blamed"]
    if unblamed or counts["alarms"] or counts["overclaimed"] or counts["undecided"]:
        print(f"{case}\n{report}", file=sys.stderr)
    return counts


def _counted(case: corpus.Case, verdict: str) -> Counter[str]:
    if case.bug == "none":
        outcomes = {"correct": "passed", "undecided": "undecided"}
        return Counter(["sound", outcomes.get(verdict, "alarms")])
    outcomes = {"correct": "missed", "wrong": "found"}
    return Counter(["bugs", outcomes.get(verdict, "undecided")])


def rows(side: Side, cases: Iterable[corpus.Case]) -> Iterable[str]:
    totals = defaultdict[tuple[str, str], Counter[str]](Counter)
    for case in cases:
        totals[case.dtype, "Derivant"] += score(side, case)
        for checker in side.checkers:
            if checker != "gradcheck" or 2 * case.side**2 <= MOST_FOR_FULL_MODE:
                passed = side.passes(checker, *corpus.build(side, case))
                totals[case.dtype, checker] += _counted(case, "correct" if passed else "wrong")
        jax.clear_caches()
    for (dtype, checker), n in sorted(totals.items()):
        ours = checker == "Derivant"
        cells = [side.name, dtype, checker, f"{n['alarms']} of {n['sound']}"]
        cells += [f"{n['found']} of {n['bugs']}", n["blamed"] if ours else "", n["missed"]]
        cells += [n["overclaimed"], n["undecided"]] if ours else ["", ""]
        yield f"| {' | '.join(map(str, cells))} |"


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    warnings.filterwarnings("ignore", "Input #. requires gradient and is not a double")
    print("\n".join(rows(SIDES[sys.argv[1]], corpus.cases(CASES[sys.argv[1]]))))
