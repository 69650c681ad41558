"""A simplified function as text, LaTeX or SymPy."""

from collections import Counter
from collections.abc import Callable, Mapping
from fractions import Fraction
from functools import cached_property
from itertools import dropwhile
from math import isfinite
from typing import Any

import numpy as np
import sympy
from sympy.codegen import cfunctions
from sympy.core.parameters import distribute

from derivant._ir.functions import COMPARISONS, FUNCTIONS
from derivant._ir.terms import LEAVES, Term, in_order
from derivant._staging.arguments import named_arrays
from derivant._staging.latex import typeset
from derivant._staging.tracing import StagedTrace, Staging
from derivant._util.reachable import reachable
from derivant._util.text import Printed, printable

_SHORT, _LONGEST = 40, 24
"""In symbols and operations: a formula that needs no names, and the most in one line otherwise."""
_UNSEEN = ("stop", "label", "saturate", "broadcast")


def _number(value: Any, dtype: str) -> Any:
    if isinstance(value, bool | int | complex) or not isfinite(value):
        return sympy.sympify(value)
    simple = Fraction(value).limit_denominator(1000)
    narrow = np.float32 if dtype == "float32" else np.float64
    if abs(value) < 1e15 and narrow(simple.numerator / simple.denominator) == value:
        return sympy.Rational(simple.numerator, simple.denominator)
    return sympy.Float(str(narrow(value)), 15 if narrow is np.float64 else 8)


def _product(x: Any, y: Any) -> Any:
    """SymPy would cancel x/x and 0·log x, which changes the domain."""

    def signs(z: Any) -> set[tuple[Any, bool]]:
        powers = (factor.as_base_exp() for factor in sympy.Mul.make_args(z) if not factor.is_number)
        return {(base, bool(exponent.is_negative)) for base, exponent in powers}

    cancels = any((base, not negative) in signs(y) for base, negative in signs(x))
    return sympy.Mul(x, y, evaluate=not cancels and 0 not in (x, y))


def _named(name: str, *args: Any) -> Any:
    args = tuple(
        x if isinstance(x, sympy.Expr) else sympy.Piecewise((1, x), (0, True)) for x in args
    )
    return sympy.Function(printable(name))(*args)


def _is_guard(term: Term) -> bool:
    """Whether it is `where(e == 0, 0, p * e)`, which says only what to do when e underflows."""
    which, zero, product = term.args
    tests = which.op == "eq" and zero.op == "number" and zero.attr == 0 and which.args[1] is zero
    return tests and which.args[0].op == "exp" and which.args[0] in product.args


def _native(term: Term, args: list[Any], variants: dict[str, list[Any]]) -> Any:
    """Operations that differ never look alike, or SymPy would merge them."""
    call = term.args[0]
    native, args = call.attr, list(args)
    if native.index and args[0].is_Symbol:
        return sympy.Symbol(args[0].name + native.index)
    for position, number in native.settings:
        args.insert(position, _number(number, "float64"))
    seen = variants.setdefault(f"{native.name}{native.settings}", [])
    if (key := call if native.effect else native.key) not in seen:
        seen.append(key)
    name = native.name if key == seen[0] else f"{native.name}_{seen.index(key) + 1}"
    return _named(f"{name}[{term.attr}]" if len(native.specs) > 1 else name, *args)


def _convert(term: Term, args: list[Any], variants: dict[str, list[Any]]) -> Any:
    op, x, y = term.op, args[0] if args else None, args[-1] if args else None
    if op == "number":
        return _number(term.attr, term.spec.dtype)
    if op in _UNSEEN or (op == "reshape" and _trailing(term) == _trailing(term.args[0])):
        return x
    if op in ("reshape", "transpose"):
        if op == "transpose" and len(term.attr) <= 2:
            return _named(op, x)
        sizes = term.spec.shape if op == "reshape" else term.attr
        return _named(op, x, *map(sympy.Integer, sizes))
    if op == "call":
        return args
    if op == "pick":
        return _native(term, args[0], variants)
    if op == "where":
        condition = (
            x
            if isinstance(x, sympy.logic.boolalg.Boolean) and not args[0].is_Symbol
            else sympy.Ne(x, 0)
        )
        return (
            y
            if _is_guard(term)
            else sympy.Piecewise((args[1], condition), (y, True), evaluate=False)
        )
    if op in _ALGEBRA:
        return _ALGEBRA[op](x, term.attr if op == "power" else y)
    name = FUNCTIONS[op].symbol if op in FUNCTIONS else ""
    function = getattr(sympy, name, None) or getattr(cfunctions, name, None)
    return function(*args, evaluate=False) if function else _named(op, *args)


def _trailing(term: Term) -> list[int]:
    """Leading axes of size 1 make no difference under broadcasting."""
    return list(dropwhile(lambda size: size == 1, term.spec.shape))


_ALGEBRA: dict[str, Callable[[Any, Any], Any]] = {
    "add": lambda x, y: x + y,
    "sub": lambda x, y: sympy.Add(x, -y, evaluate=x != y),
    "neg": lambda x, y: -x,
    "mul": _product,
    "div": lambda x, y: _product(x, 1 / y),
    "power": lambda x, n: sympy.Pow(x, n, evaluate=not x.is_Pow or x.exp.is_Integer),
    "pow": lambda x, y: sympy.Pow(x, y, evaluate=False),
    "rsqrt": lambda x, y: sympy.Pow(x, sympy.Rational(-1, 2), evaluate=False),
    "logistic": lambda x, y: 1 / (1 + sympy.exp(-x, evaluate=False)),
    "tanh_slope": lambda g, y: g * (1 - y**2),
    "logistic_slope": lambda g, y: g * y * (1 - y),
}


class Formula(Printed):
    """It prints as text, and renders in a notebook."""

    def __init__(self, staging: Staging, trace: StagedTrace) -> None:
        self._expression, self._results = trace.expression, staging.results
        self._names = staging.input_names
        closed_over = named_arrays(staging.backend, reachable({"f": staging.request.f}))
        self._constants = {id(value): name for name, value in reversed(list(closed_over))}

    def _converted(self, named: bool) -> tuple[list[tuple[Any, Any]], list[Any]]:
        """Definitions, and then the results."""
        terms, outputs = self._expression.terms, self._expression.outputs
        uses = Counter(x for term in terms for x in term.args) + Counter(outputs)
        last = set(
            in_order(outputs, lambda t: t.op in _UNSEEN or (t.op == "where" and _is_guard(t)))
        )
        sizes: dict[Term, int] = {}
        for term in terms:
            sizes[term] = min(10**6, _size(term, sizes))
        is_long = named and sum(sizes[y] for y in outputs) > _SHORT
        taken = {*self._names, *self._constants.values()}
        taken |= {term.attr for term in terms if term.op == "label"}
        claimed: set[str] = set(self._names)

        def fresh(stem: str) -> Any:
            name = next(n for i in range(1, 10**9) if (n := f"{stem}{i}") not in taken)
            taken.add(name)
            return sympy.Symbol(name)

        values: dict[Term, Any] = {}
        definitions, variants = [], dict[str, list[Any]]()
        labels = {t.args[0]: t.attr for t in terms if t.op == "label"}
        for term in terms:
            if term.op in ("input", "constant"):
                name = (
                    self._names[term.attr]
                    if term.op == "input"
                    else self._constants.get(id(term.attr))
                )
                values[term] = sympy.Symbol(printable(name)) if name else fresh("c")
                sizes[term] = 1
                continue
            with distribute(False):
                values[term] = _convert(term, [values[x] for x in term.args], variants)
            sizes[term] = _size(term, sizes)
            nameable = term.op not in (*LEAVES, *COMPARISONS, "call") and term not in last
            symbol = None
            label = term.attr if term.op == "label" else labels.get(term)
            if term.op == "label" and term.args[0].op not in LEAVES:
                label = label if label != labels[term.args[0]] else None
            if named and label and term.op != "number" and values[term] != sympy.Symbol(label):
                symbol = fresh(label) if label in claimed else sympy.Symbol(label)
                claimed.add(label)
            elif is_long and nameable and sizes[term] > (2 if uses[term] > 1 else _LONGEST // 2):
                symbol = fresh("t")
            if symbol is not None:
                definitions.append((symbol, values[term]))
                values[term], sizes[term] = symbol, 1
        return definitions, [values[y] for y in outputs]

    @cached_property
    def _lines(self) -> list[tuple[Any, Any]]:
        """Left and right sides. A lone result has no left side."""
        definitions, results = self._converted(True)
        if len(results) == 1 and not definitions:
            return [(None, results[0])]
        names = (sympy.Symbol(printable("result" + path)) for path in self._results.paths)
        return [*definitions, *zip(names, results, strict=True)]

    def sympy(self) -> Any:
        """An expression in the arguments for each result, in the structure that `f` returns."""
        return self._results.rebuild(self._converted(False)[1])

    def latex(self) -> str:
        if len(self._lines) == 1 and self._lines[0][0] is None:
            return typeset(self._lines[0][1])
        rows = (f"{typeset(left)} &= {typeset(right)}" for left, right in self._lines)
        return "\\begin{aligned}\n" + " \\\\\n".join(rows) + "\n\\end{aligned}"

    def _repr_latex_(self) -> str:
        return f"$\\displaystyle {self.latex()}$"

    def __repr__(self) -> str:
        with distribute(False):
            rows = [
                str(right) if left is None else f"{left} = {right}" for left, right in self._lines
            ]
        return "\n".join(rows)


def _size(term: Term, sizes: Mapping[Term, int]) -> int:
    """The operations that are printed for it, given the `sizes` of its arguments."""
    own = 0 if term.op in _UNSEEN else 1
    return own + sum(sizes[x] for x in term.args)
