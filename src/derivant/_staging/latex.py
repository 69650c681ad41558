"""SymPy's LaTeX, with users' names kept as text."""

import re
from typing import Any

from sympy.core.function import AppliedUndef
from sympy.core.parameters import distribute
from sympy.printing.latex import LatexPrinter, greek_letters_set

_ESCAPES = {c: f"\\{c}" for c in "#$%&_{}"} | {" ": r"\ ", "<": r"\lt ", ">": r"\gt "}
_ESCAPES |= {"\\": r"\backslash ", "^": r"\wedge ", "~": r"\sim "}


def _name(text: str) -> str:
    parts = re.fullmatch(r"([A-Za-z]+)_?([0-9]*)", text)
    if parts and (len(parts[1]) == 1 or parts[1] in greek_letters_set - {"omicron"}):
        stem = parts[1] if len(parts[1]) == 1 else f"\\{parts[1]}"
        return f"{stem}_{{{parts[2]}}}" if parts[2] else stem
    return r"\mathrm{" + "".join(_ESCAPES.get(c, c) for c in text) + "}"


class _Printer(LatexPrinter):  # type: ignore[misc]
    def _print_Symbol(self, expr: Any, style: str = "plain") -> str:
        return _name(expr.name)

    def _print(self, expr: Any, **settings: Any) -> str:
        if not isinstance(expr, AppliedUndef):
            return super()._print(expr, **settings)
        args = ", ".join(map(self._print, expr.args))
        text = f"{_name(expr.func.__name__)}{{\\left({args}\\right)}}"
        return f"{text}^{{{settings['exp']}}}" if "exp" in settings else text


def typeset(expr: Any) -> str:
    with distribute(False):
        return _Printer().doprint(expr)
