"""`dv.check` beside the built-in checkers: speed, planted bugs, and PyTorch's operators."""

HEADERS = {
    "check": "Framework | Result of f | Checker | Time | Derivant's speed-up | One wrong entry",
    "solver": "Solver | Precision | Time | Verdict | Sensitivity",
    "planted": "Framework | Precision | Checker | False alarms | Bugs found | Rightly blamed | "
    "Bugs passed | Passed, though above the sensitivity | Undecided",
    "operators": "Precision | Checker | Operators | Samples | Correct | Called wrong | "
    "Wrong, and confirmed | Nonsmooth | Nonfinite | Undecided",
}
