"""The user's arguments, results, `vjp`, `jvp` and `project`, in terms of flat lists of arrays."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from derivant._backends.check import CheckBackend, FlatFunction
from derivant._backends.core import Tree
from derivant._backends.numpy_check import is_host_array
from derivant._check.findings import MalformedError, Mode, ShapeChangedError
from derivant._check.problem import GivenRule
from derivant._ir.specs import Array, Spec, is_inexact
from derivant._util.errors import BadStateError, BadValueError
from derivant._util.source import definition
from derivant._util.text import counted, described


def _is_floating(backend: CheckBackend, leaf: Any) -> bool:
    return backend.core.owns(leaf) and is_inexact(backend.core.spec(leaf).dtype)


class Variable(NamedTuple):
    """An input that is differentiated."""

    name: str
    original: Any
    values: Array
    """Dense, also if the original is sparse."""
    rebuild: Callable[[Array], Any]
    """From such values to a fresh argument like the original."""
    is_packed: bool
    """Whether `values` has another layout than the original, and so cannot stand in for it."""
    argument: int | None = None
    """The position of its argument. `None` for a parameter that f closes over."""
    leaf: int = 0
    """Its position among the leaves of that argument."""


def as_variable(
    backend: CheckBackend, call: str, name: str, leaf: Any, *, masked: bool = True
) -> Variable:
    array = leaf if backend.core.owns(leaf) else backend.from_host(leaf)
    try:
        values, rebuild = backend.split(array, masked=masked)
    except RuntimeError as error:
        fix = "call it on concrete arrays, outside any transform."
        raise BadStateError._at(call, f"{name} cannot be checked: {error}", fix) from None
    is_sparse = backend.core.spec(values).shape != backend.core.spec(array).shape
    name = f"{name}.values()" if is_sparse else name
    return Variable(name, leaf, values, rebuild, is_packed=not backend.is_dense(array))


class Arguments:
    """The arguments of f, split into variables and constants."""

    def __init__(
        self,
        backend: CheckBackend,
        call: str,
        args: Sequence[Any],
        names: Sequence[str],
        chosen: Callable[[int, Any], bool],
        *,
        masked: bool,
    ) -> None:
        """`chosen` says whether a floating leaf of an argument is differentiated."""
        self._backend = backend
        self.names = names
        self.variables: list[Variable] = []
        self._trees: list[Tree] = []
        self._copiers: list[list[Callable[[], Any] | None]] = []
        """For each leaf of each argument, what copies it if it is a constant."""
        for argument, tree in enumerate(args):
            leaves, structure = backend.core.flatten(tree)
            paths = backend.core.paths(tree)
            copiers: list[Callable[[], Any] | None] = []
            for position, (leaf, path) in enumerate(zip(leaves, paths, strict=True)):
                if (_is_floating(backend, leaf) or is_host_array(leaf)) and chosen(argument, leaf):
                    name = names[argument] + path
                    variable = as_variable(backend, call, name, leaf, masked=masked)
                    self.variables.append(variable._replace(argument=argument, leaf=position))
                    copiers.append(None)
                else:
                    copiers.append(backend.copier(leaf))
            self._trees.append(structure)
            self._copiers.append(copiers)

    def build(self, arrays: Sequence[Array]) -> tuple[Any, ...]:
        """Fresh arguments, which f may overwrite."""
        rebuilt = (v.rebuild(x) for v, x in zip(self.variables, arrays, strict=True))
        return self._unflatten(rebuilt, lambda constant: constant)

    def tangents(self, arrays: Sequence[Array]) -> tuple[Any, ...]:
        """Trees like the arguments, with zeros or `None` where nothing is differentiated."""

        def zero(constant: Any) -> Any:
            if _is_floating(self._backend, constant):
                return self._backend.zeros_like(constant)
            return constant * 0 if is_host_array(constant) else None

        return self._unflatten(iter(arrays), zero)

    def _unflatten(
        self, variables: Iterator[Any], for_constant: Callable[[Any], Any]
    ) -> tuple[Any, ...]:
        trees = []
        for tree, copiers in zip(self._trees, self._copiers, strict=True):
            leaves = [next(variables) if copy is None else for_constant(copy()) for copy in copiers]
            trees.append(tree.unflatten(leaves))
        return tuple(trees)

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


class ResultTree:
    """The structure of what f returns, which may not change."""

    def __init__(self, backend: CheckBackend, call: str, value: Any) -> None:
        self._backend, self._call = backend, call
        leaves, self._tree = backend.core.flatten(value)
        self._count, self.kind = len(leaves), type(value).__name__
        self._shapes = self._shapes_of(leaves)
        self.positions = list(self._shapes)
        """Those of the leaves that are checked."""
        self._paths = backend.core.paths(value)
        self._floating = {i: backend.core.spec(leaves[i]) for i in self.positions}
        self.has_arrays = any(map(backend.core.owns, leaves))

    @property
    def names(self) -> list[str]:
        return [f"f{self._paths[position]}" for position in self.positions]

    @property
    def specs(self) -> list[Spec]:
        return [self._floating[position] for position in self.positions]

    def drop(self, outputs: Collection[int]) -> list[str]:
        """Stop checking these outputs, and give their names."""
        names = [name for i, name in enumerate(self.names) if i in outputs]
        self.positions = [p for i, p in enumerate(self.positions) if i not in outputs]
        return names

    def _shapes_of(self, leaves: Sequence[Any]) -> dict[int, tuple[int, ...]]:
        backend = self._backend
        return {
            i: backend.core.spec(y).shape for i, y in enumerate(leaves) if _is_floating(backend, y)
        }

    def arrays(self, value: Any) -> list[Array]:
        leaves = self._backend.core.flatten(value)[0]
        shapes = self._shapes_of(leaves)
        if shapes != self._shapes:
            raise ShapeChangedError._at(
                self._call,
                f"the result of f changes shape, from {list(self._shapes.values())} to "
                f"{list(shapes.values())}, between calls at or very near this point",
                "return the same shapes each time (mask with `where`), or check at another point.",
            )
        return [self._backend.dense(leaves[position]) for position in self.positions]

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


def _copies(arrays: Sequence[Array]) -> list[Array]:
    """For code of the user's that may overwrite them. Adding zero copies in every framework."""
    return [array + 0 for array in arrays]


def given_rules(
    backend: CheckBackend,
    arguments: Arguments,
    results: ResultTree,
    vjp: Callable[..., Any] | None,
    jvp: Callable[..., Any] | None,
) -> dict[Mode, GivenRule]:
    """Each takes the primals, and then the cotangents or tangents. A result of `None` is zero."""
    count, argument_count = len(arguments.variables), len(arguments.names)

    def as_array(value: Any) -> Array:
        if backend.core.owns(value):
            return backend.dense(value)
        if not is_host_array(value):
            raise MalformedError("dtype", f"the rule gave a {type(value).__name__} for an array")
        return backend.from_host(value)

    def reverse(arrays: Sequence[Array]) -> Sequence[Array]:
        assert vjp is not None
        primals, cotangent = arrays[:count], results.build(_copies(arrays[count:]))
        gradients = vjp(arguments.build(primals), cotangent)
        if not isinstance(gradients, tuple | list):
            gradients = [gradients]
        if len(gradients) != argument_count:
            returned = counted(len(gradients), "gradient")
            problem = f"vjp returned {returned} for {counted(argument_count, 'argument')}"
            raise MalformedError("size", problem)
        leaves = []
        for position, tree in enumerate(gradients):
            leaves += arguments.leaves_of(position, tree, "gradient")
        return [
            backend.zeros_like(primal) if gradient is None else as_array(gradient)
            for primal, gradient in zip(primals, leaves, strict=True)
        ]

    def forward(arrays: Sequence[Array]) -> Sequence[Array]:
        assert jvp is not None
        tangents = arguments.tangents(_copies(arrays[count:]))
        leaves = results.leaves_of(jvp(arguments.build(arrays[:count]), tangents))
        return [
            backend.from_host(np.zeros(spec.shape), spec.dtype) if leaf is None else as_array(leaf)
            for spec, leaf in zip(results.specs, leaves, strict=True)
        ]

    rules = {}
    if vjp is not None:
        rules[Mode.REVERSE] = GivenRule(reverse, _name(vjp, "vjp"), definition(vjp))
    if jvp is not None:
        rules[Mode.FORWARD] = GivenRule(forward, _name(jvp, "jvp"), definition(jvp))
    return rules


def _name(rule: Callable[..., Any], label: str) -> str:
    name = getattr(rule, "__name__", "<lambda>")
    return label if name == "<lambda>" else name


def given_projection(
    backend: CheckBackend,
    call: str,
    arguments: Arguments,
    project: Mapping[int, Callable[[Any], Any]],
) -> FlatFunction:
    """It projects the tangents of the arguments, and passes those of the parameters through."""
    count, core = len(arguments.variables), backend.core

    def failed(error: Exception) -> BadValueError:
        return BadValueError._at(
            call,
            f"project failed: {described(error)}",
            "map a direction of one argument to another of the same shape. To constrain only "
            "some arguments, pass a dict from their positions to such functions.",
        )

    def function(arrays: Sequence[Array]) -> Sequence[Array]:
        projected: list[Array] = []
        for position, tree in enumerate(arguments.tangents(_copies(arrays[:count]))):
            leaves = arguments.leaves_of(position, tree, "direction")
            if leaves and position in project:
                try:
                    leaves = arguments.leaves_of(position, project[position](tree), "direction")
                except Exception as error:  # the user's code, or the tree that it gave
                    raise failed(error) from error
            projected += leaves
        for new, old, variable in zip(projected, arrays[:count], arguments.variables, strict=True):
            if not core.owns(new) or core.spec(new).shape != core.spec(old).shape:
                raise failed(ValueError(f"its result for {variable.name} is not of the same shape"))
        return [*projected, *arrays[count:]]

    return function
