"""Giving each operation of a function a region, and a tag that its derivative inherits.

A tag is a `named_scope` that holds the region's number. JAX copies it to the equations of the
derivative, so `unfold.py` can put each of those in the region of its forward operation.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import jax

from derivant._backends.explain import recorded_by, running_lines
from derivant._backends.jax.core import internals, markers
from derivant._backends.jax.core.jaxprs import TRACED, evaluate, open_up
from derivant._backends.jax.core.values import is_floating
from derivant._ir.execution import NAMED, Region
from derivant._ir.specs import Array
from derivant._util.source import LibraryFrame, Line, calling_line, in_package, library_frames

CONTROL_KINDS = {"scan": "scan", "while": "while", "cond": "cond"}
CONTROL_KINDS |= dict.fromkeys(internals.CHECKPOINTS, "checkpoint")
"""The kind of region for each primitive of control flow."""


def is_jaxs_own(jaxpr: Any) -> bool:
    file = internals.file_of(jaxpr)
    return file is not None and in_package(file, "jax")


def branch_region(region: Region, number: int) -> Region:
    branch = region.child(number, "branch", f"branch {number}", region.line)
    branch.lines = region.lines
    return branch


class _Stack(NamedTuple):
    """Where a primitive is bound. The fields are those of a `Region`."""

    line: Line | None
    lines: tuple[Line, ...]
    frames: tuple[LibraryFrame, ...]


class Tagger:
    def __init__(self, root: Region, *, adjoints: bool, eager: bool) -> None:
        """With `adjoints`, each floating result is marked, so that its adjoint can be found."""
        self.eager = eager
        self.regions: list[Region] = []
        """By the number in their tags."""
        self.has_seen_backward = False
        """Whether the function runs a backward pass itself."""
        self.call_line = calling_line()
        """Where the user called Derivant."""
        self._constant_labels: dict[int, tuple[Array, list[str]]] = {}
        """By identity. The array is kept alive, so that no other gets its id."""
        self._root, self._adjoints = root, adjoints
        self._entries: list[Any] = []
        """Kept alive, because their identities tell one `with` from the next."""

    def label_constant(self, array: Array, name: str) -> None:
        _, names = self._constant_labels.setdefault(id(array), (array, []))
        names.append(name)

    def labels_of_constant(self, array: Array) -> list[str]:
        _, names = self._constant_labels.get(id(array), (None, []))
        return names

    def call(self, function: Callable[[], Any]) -> Any:
        outer_depth = len(internals.current_scopes())

        def listen(primitive: Any, operands: Sequence[Array], params: dict[str, Any]) -> Any:
            def bind() -> Sequence[Array]:
                results = primitive.bind(*operands, **internals.with_own_lines(params))
                return results if primitive.multiple_results else [results]

            parent = self.within(self._root, internals.current_scopes()[outer_depth:])
            line = calling_line()
            stack = _Stack(line, running_lines(line, Tagger.call.__code__), library_frames(line))
            self.has_seen_backward |= internals.is_transposing()
            with trace.suspended():
                results = self._step(primitive.name, params, operands, bind, parent, stack)
            return list(results) if primitive.multiple_results else results[0]

        trace = internals.Listening(listen)
        with recorded_by(self), trace.installed():
            return function()

    def within(self, region: Region, entries: Sequence[Any]) -> Region:
        """The region of scopes and modules among the name stack's `entries`, inside `region`."""
        for entry in entries:
            if not entry.name.startswith(markers.PREFIX):
                self._entries.append(entry)
                region = region.child(id(entry), "scope", entry.name)
            elif module := markers.module_in(entry.name):
                self._entries.append(entry)
                named = next((r for r in region.lineage() if r.kind in NAMED), region)
                joint = "." if module.is_part and named.kind == "module" else "/"
                region = region.child(id(entry), "module", module.name, joint=joint)
                region.rule = module.class_name
        return region

    def _body(self, region: Region, closed: Any, inputs: Sequence[Array]) -> Sequence[Array]:
        def step(eqn: Any, operands: Sequence[Array]) -> Sequence[Array]:
            entries = internals.scope_entries(eqn.source_info)
            bind = partial(
                internals.bind_equation, eqn, operands, internals.with_own_lines(eqn.params)
            )
            line = internals.users_line(eqn, closed) or region.line
            lines = (*region.lines, *internals.lines_in_body(eqn, line))
            self.has_seen_backward |= internals.is_transposed(eqn)
            with ExitStack() as stack:
                if entries and entries[-1].name.startswith(markers.LABEL):
                    stack.enter_context(jax.named_scope(entries[-1].name))
                parent = self.within(region, entries)
                place = _Stack(line, lines, library_frames(line, internals.stack_of(eqn)))
                return self._step(eqn.primitive.name, eqn.params, operands, bind, parent, place)

        return evaluate(*internals.opened(closed), inputs, step)

    def _step(
        self,
        name: str,
        params: dict[str, Any],
        operands: Sequence[Array],
        bind: Callable[[], Sequence[Array]],
        parent: Region,
        stack: _Stack,
    ) -> Sequence[Array]:
        region = parent.new(*_kind_and_name(name, params), stack.line)
        region.lines, region.frames = stack.lines, stack.frames
        self.regions.append(region)

        def run(closed: Any, inputs: Sequence[Array]) -> Sequence[Array]:
            if name != "cond":
                return self._body(region, closed, inputs)
            number = next(i for i, body in enumerate(params["branches"]) if body is closed)
            return self._body(branch_region(region, number), closed, inputs)

        if region.kind == "jit":
            return run(internals.body_of(name, params), operands)
        with markers.tagged(len(self.regions) - 1):
            results: Sequence[Array] | None = None
            if region.kind == "checkpoint":
                checkpointed = jax.checkpoint(
                    lambda *inputs: run(params["jaxpr"], inputs), policy=params["policy"]
                )
                results = checkpointed(*operands)
            elif name in CONTROL_KINDS and params.get("branches_platforms") is None:
                results = open_up(name, params, operands, run, TRACED)
            if results is None:
                results = bind()
            if self._adjoints and name != "copy":
                return [_marked_if_floating(y, position) for position, y in enumerate(results)]
            return results


def _marked_if_floating(array: Array, position: int) -> Array:
    floating = is_floating(jax.typeof(array))
    return markers.labelled(array, "", position) if floating else array


def _kind_and_name(name: str, params: dict[str, Any]) -> tuple[str, str]:
    """A primitive's kind of region, and its name."""
    if name in CONTROL_KINDS:
        return CONTROL_KINDS[name], CONTROL_KINDS[name]
    if (body := internals.body_of(name, params)) is not None:
        title = str(params.get("name", name))
        return ("op", title.strip("_")) if is_jaxs_own(body) else ("jit", title)
    if name.startswith(internals.CUSTOM):
        title, file = internals.custom_function(params)
        kind = "op" if file is not None and in_package(file, "jax") else "custom"
        return kind, title
    return "op", name
