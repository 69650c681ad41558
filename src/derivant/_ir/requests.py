"""A derivative that a traced function asked for. Its terms also hold how it was computed."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from derivant._ir.differential import Differential
from derivant._ir.terms import Term
from derivant._util.source import Line


class DerivativeRequest(NamedTuple):
    """A call of `torch.autograd.grad`, or one of ours."""

    outputs: Sequence[Term]
    variables: Sequence[Term]
    results: Sequence[Term]
    line: Line | None
    cotangents: Sequence[Term] = ()
    """For a gradient, one for each output. There is then one result for each variable."""
    operators: Sequence[Differential] = ()
    """For a call of ours, one for each output and result."""
    is_stopped: bool = False
    """Whether the results have no gradient."""

    @property
    def terms(self) -> list[Term]:
        return [*self.outputs, *self.variables, *self.results, *self.cotangents]

    def with_terms(self, change: Callable[[Term], Term]) -> "DerivativeRequest":
        return self._replace(
            outputs=list(map(change, self.outputs)),
            variables=list(map(change, self.variables)),
            results=list(map(change, self.results)),
            cotangents=list(map(change, self.cotangents)),
        )
