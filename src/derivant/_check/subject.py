"""A function of flat lists of arrays at one point, and its derivatives as more such functions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from derivant._backends.check import CheckBackend, FlatFunction, Handler, Setting
from derivant._check.findings import Mode
from derivant._ir.specs import Array, Spec
from derivant._util.randomness import Randomness
from derivant._util.source import Line


class Given(NamedTuple):
    """A rule that the user passed in place of the framework's."""

    function: FlatFunction
    name: str
    line: Line | None


@dataclass(frozen=True, eq=False)
class Subject:
    """`function` differentiated once for each mode of `nesting`, the innermost first.

    Each derivative takes the inputs of the one before, and then its cotangents or tangents.
    """

    calculus: CheckBackend
    setting: Setting
    randomness: Randomness
    function: FlatFunction
    inputs: Sequence[Array]
    input_names: Sequence[str]
    output_names: Sequence[str]
    output_specs: Sequence[Spec]
    rules: Mapping[Mode, Given] = field(default_factory=dict)
    project: FlatFunction | None = None
    """Maps directions for all the inputs of `function` onto the user's constraint."""
    reference: "Subject | None" = None
    compiled: bool = True
    nesting: tuple[Mode, ...] = ()
    counts: tuple[int, ...] = ()
    """How many inputs there were before each derivative was taken."""

    @property
    def modes(self) -> tuple[Mode, ...]:
        if self.rules and not self.nesting:
            return tuple(mode for mode in Mode if mode in self.rules)
        return tuple(Mode)

    def title(self, mode: Mode) -> str:
        if not self.nesting:
            return f"{mode.value} mode"
        return " over ".join(inner.value for inner in (mode, *reversed(self.nesting)))

    def value(self, inputs: Sequence[Array]) -> Sequence[Array]:
        if not self.nesting:
            return self.function(inputs)
        count = self.counts[-1]
        inner = replace(
            self, inputs=self.inputs[:count], nesting=self.nesting[:-1], counts=self.counts[:-1]
        )
        return inner.derivative(self.nesting[-1], nested=True)(inputs)

    def pullback(self, inputs: Sequence[Array], *, nested: bool = False) -> FlatFunction:
        if self.rules and not self.nesting:
            return lambda cotangents: self.rules[Mode.REVERSE].function([*inputs, *cotangents])
        return self.calculus.vjp(self.value, inputs, nested=nested)[1]

    def derivative(self, mode: Mode, *, nested: bool = False) -> FlatFunction:
        count, over_forward = len(self.inputs), Mode.FORWARD in self.nesting
        if mode is Mode.REVERSE:
            return lambda xs: self.pullback(xs[:count], nested=nested)(xs[count:])
        if self.rules and not self.nesting:
            return self.rules[mode].function
        return lambda xs: self.calculus.jvp(
            self.value, xs[:count], xs[count:], over_forward=over_forward
        )

    def differentiated(self, mode: Mode, seeds: Sequence[Array]) -> "Subject":
        if mode is Mode.REVERSE:
            added = [f"cotangent of {name}" for name in self.output_names]
            names = [f"gradient of {name}" for name in self.input_names]
            specs = list(map(self.calculus.core.spec, self.inputs))
        else:
            added = [f"tangent of {name}" for name in self.input_names]
            names, specs = (
                [f"tangent of {name}" for name in self.output_names],
                [*self.output_specs],
            )
        return replace(
            self,
            inputs=[*self.inputs, *seeds],
            input_names=[*self.input_names, *added],
            output_names=names,
            output_specs=specs,
            reference=self.reference and self.reference.differentiated(mode, seeds),
            nesting=(*self.nesting, mode),
            counts=(*self.counts, len(self.inputs)),
        )

    def constrained(self) -> list[range]:
        """The runs of inputs that `project` governs: those of `function`, and their tangents."""
        runs = [range(self.counts[0] if self.counts else len(self.inputs))]
        for mode, count in zip(self.nesting, self.counts, strict=True):
            if mode is Mode.FORWARD:
                runs += [range(run.start + count, run.stop + count) for run in runs]
        return runs if self.project else []

    def intercepted(self, handlers: Callable[[], Handler]) -> "Subject":
        """With each run's operations left to a new handler."""
        function, calculus = self.function, self.calculus
        return replace(
            self,
            function=lambda xs: calculus.intercept(function, handlers())(xs),
            compiled=False,
        )

    def undifferentiated(self) -> "Subject":
        """Good for running `function` only: its outputs are not described."""
        count = self.counts[0] if self.counts else len(self.inputs)
        return replace(self, inputs=self.inputs[:count], nesting=(), counts=())

    def prepare(
        self, program: FlatFunction, specs: Sequence[Spec], widening: int = 0
    ) -> FlatFunction:
        with self.randomness.replay():  # tracing may draw numbers
            prepared = self.setting.prepare(program, specs, widening, self.compiled)
        return self.randomness.replaying(prepared)
