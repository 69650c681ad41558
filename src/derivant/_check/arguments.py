"""The user's arguments and results as flat lists of floating arrays, and back."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from derivant._backends.check import CheckBackend
from derivant._backends.numpy_check import is_host_array
from derivant._check.gauge import ShapeChangedError
from derivant._check.rows import MalformedError
from derivant._ir.specs import Array, Spec, is_inexact
from derivant._util.errors import BadStateError


def is_floating(calculus: CheckBackend, leaf: Any) -> bool:
    return calculus.core.owns(leaf) and is_inexact(calculus.core.spec(leaf).dtype)


class Variable(NamedTuple):
    name: str
    original: Any
    values: Array
    rebuild: Callable[[Array], Any]
    argument: int | None = None
    """`None` for a parameter that f closes over."""
    leaf: int = 0


def variable(
    calculus: CheckBackend, call: str, name: str, leaf: Any, *, masked: bool = True
) -> Variable:
    array = leaf if calculus.core.owns(leaf) else calculus.from_host(leaf)
    try:
        values, rebuild = calculus.split(array, masked=masked)
    except RuntimeError as error:
        fix = "call it on concrete arrays, outside any transform."
        raise BadStateError._at(call, f"{name} cannot be checked: {error}", fix) from None
    sparse = calculus.core.spec(values).shape != calculus.core.spec(array).shape
    return Variable(name + ".values()" * sparse, leaf, values, rebuild)


class Arguments:
    def __init__(
        self,
        calculus: CheckBackend,
        call: str,
        args: Sequence[Any],
        names: Sequence[str],
        chosen: Callable[[int, Any], bool],
        *,
        masked: bool,
    ) -> None:
        """`chosen` says whether a floating leaf of an argument is differentiated."""
        self._calculus = calculus
        self.names = names
        self.variables: list[Variable] = []
        self._trees, self._sources = [], []
        for argument, tree in enumerate(args):
            leaves, structure = calculus.core.flatten(tree)
            sources: list[Callable[[], Any] | None] = []
            for position, (leaf, path) in enumerate(
                zip(leaves, calculus.core.paths(tree), strict=True)
            ):
                if (is_floating(calculus, leaf) or is_host_array(leaf)) and chosen(argument, leaf):
                    found = variable(calculus, call, names[argument] + path, leaf, masked=masked)
                    self.variables.append(found._replace(argument=argument, leaf=position))
                    sources.append(None)
                else:
                    sources.append(calculus.keep(leaf))
            self._trees.append(structure)
            self._sources.append(sources)

    def build(self, arrays: Sequence[Array]) -> tuple[Any, ...]:
        """Fresh arguments, which f may overwrite."""
        given = (v.rebuild(x) for v, x in zip(self.variables, arrays, strict=True))
        return tuple(
            tree.unflatten([next(given) if source is None else source() for source in sources])
            for tree, sources in zip(self._trees, self._sources, strict=True)
        )

    def directions(self, arrays: Sequence[Array]) -> tuple[Any, ...]:
        """Trees like the arguments, with zeros or `None` where nothing is differentiated."""
        calculus, given = self._calculus, iter(arrays)

        def rest(leaf: Any) -> Any:
            if is_floating(calculus, leaf):
                return calculus.zeros_like(leaf)
            return leaf * 0 if is_host_array(leaf) else None

        return tuple(
            tree.unflatten(
                [next(given) if source is None else rest(source()) for source in sources]
            )
            for tree, sources in zip(self._trees, self._sources, strict=True)
        )

    def leaves_of(self, argument: int, tree: Any, noun: str) -> list[Any]:
        """The parts of `tree`, which is shaped like an argument, that belong to its variables."""
        wanted = [v.leaf for v in self.variables if v.argument == argument]
        if tree is None or not wanted:
            return [None] * len(wanted)
        try:
            leaves = self._trees[argument].flatten_up_to(tree)
        except (ValueError, TypeError, KeyError) as error:
            name = self.names[argument]
            problem = f"the {noun} of {name} is not the same tree as {name} ({error})"
            raise MalformedError("shape", problem, name) from None
        return [leaves[position] for position in wanted]


class Results:
    """The structure of what f returns, which may not change."""

    def __init__(self, calculus: CheckBackend, call: str, value: Any) -> None:
        self._calculus, self._call = calculus, call
        leaves, self._tree = calculus.core.flatten(value)
        self._count, self.kind = len(leaves), type(value).__name__
        self._shapes = self._shapes_of(leaves)
        self.positions = list(self._shapes)
        self._paths = calculus.core.paths(value)
        self._floating = {i: calculus.core.spec(leaves[i]) for i in self.positions}
        self.has_arrays = any(map(calculus.core.owns, leaves))

    @property
    def names(self) -> list[str]:
        return [f"f{self._paths[position]}" for position in self.positions]

    @property
    def specs(self) -> list[Spec]:
        return [self._floating[position] for position in self.positions]

    def drop(self, outputs: Collection[int]) -> list[str]:
        names = [name for i, name in enumerate(self.names) if i in outputs]
        self.positions = [p for i, p in enumerate(self.positions) if i not in outputs]
        return names

    def _shapes_of(self, leaves: Sequence[Any]) -> dict[int, tuple[int, ...]]:
        calculus = self._calculus
        return {
            i: calculus.core.spec(y).shape for i, y in enumerate(leaves) if is_floating(calculus, y)
        }

    def arrays(self, value: Any) -> list[Array]:
        leaves = self._calculus.core.flatten(value)[0]
        if (shapes := self._shapes_of(leaves)) != self._shapes:
            raise ShapeChangedError._at(
                self._call,
                f"the result of f changes shape, from {list(self._shapes.values())} to "
                f"{list(shapes.values())}, between calls at or very near this point",
                "return the same shapes each time (mask with `where`), or check at another point.",
            )
        return [self._calculus.dense(leaves[position]) for position in self.positions]

    def build(self, arrays: Sequence[Array]) -> Any:
        given = dict(zip(self.positions, arrays, strict=True))
        return self._tree.unflatten([given.get(i) for i in range(self._count)])

    def leaves_of(self, tree: Any) -> list[Any]:
        try:
            leaves = self._tree.flatten_up_to(tree)
        except (ValueError, TypeError, KeyError) as error:
            problem = f"the tangent is not the same tree as the result of f ({error})"
            raise MalformedError("shape", problem) from None
        return [leaves[position] for position in self.positions]
