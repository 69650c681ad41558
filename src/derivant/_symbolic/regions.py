"""Which terms depend on a jet's variables, and which are elementwise functions of another."""

from collections.abc import Iterable
from typing import NamedTuple

from derivant._ir.functions import FUNCTIONS
from derivant._ir.specs import is_complex, is_real
from derivant._ir.terms import RESHAPES, Term, carries_tangents, in_order, operation_of
from derivant._symbolic.singularities import has_bounded_slope

_PIECEWISE_LINEAR = (*RESHAPES, "add", "sub", "neg", "where", "abs", "max", "min", "sign")


class ElementwiseRegion(NamedTuple):
    """All between a term and its source. A term that is no such function is its own source."""

    source: Term
    nonlinearities: frozenset[Term] = frozenset()
    """At least two of them, if there are several."""
    is_bounded: bool = True


class Regions:
    def __init__(self, variables: Iterable[Term]) -> None:
        self._known: dict[Term, ElementwiseRegion | None] = {
            x: ElementwiseRegion(x) for x in variables
        }

    def __call__(self, term: Term) -> ElementwiseRegion | None:
        """`None` if it does not depend on the variables."""
        known = self._known
        if term not in known:
            for part in in_order([term], lambda part: part not in known):
                if part not in known:
                    known[part] = self._new(part)
        return known[term]

    def _new(self, term: Term) -> ElementwiseRegion | None:
        moving = [region for x in operation_of(term).args if (region := self._known[x])]
        if not moving or not carries_tangents(term):
            return None
        source = moving[0].source
        has_one_source = all(region.source is source for region in moving)
        if not (has_one_source and is_elementwise(term) and term.spec.dtype == source.spec.dtype):
            return ElementwiseRegion(term)
        behind = frozenset().union(*(region.nonlinearities for region in moving))
        is_bounded = all(region.is_bounded for region in moving)
        is_scaling = len(moving) == 1 and (
            term.op == "mul" or (term.op == "div" and self._known[term.args[1]] is None)
        )
        if is_scaling or is_flat(term):
            return ElementwiseRegion(source, behind, is_bounded)
        is_bounded = is_bounded and has_bounded_slope(operation_of(term))
        return ElementwiseRegion(source, behind if len(behind) > 1 else behind | {term}, is_bounded)


def is_elementwise(term: Term) -> bool:
    """And real. A complex function need not have a slope."""
    operation = operation_of(term)
    dtypes = {x.spec.dtype for x in (term, *operation.args)} - {"bool"}
    if len(dtypes) != 1 or not is_real(term.spec.dtype):
        return False
    if term.op != "pick":
        return term.op in FUNCTIONS
    native = operation.attr
    return native.facts.elementwise and len(native.specs) == 1 and not native.effect


def is_flat(term: Term) -> bool:
    """Whether it is linear piece by piece."""
    operation = operation_of(term)
    if any(is_complex(x.spec.dtype) for x in operation.args):
        return False
    if term.op != "pick":
        return term.op in _PIECEWISE_LINEAR
    facts = operation.attr.facts
    return facts.flat or facts.constant or len(operation.attr.linear) == 1
