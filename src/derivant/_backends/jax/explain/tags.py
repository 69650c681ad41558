"""Giving each operation of a function a region, and a tag that its derivative inherits."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import jax

from derivant._backends.explain import recorded_by
from derivant._backends.jax.core import internals, markers
from derivant._backends.jax.core.jaxprs import TRACED, evaluate, open_up
from derivant._backends.jax.core.values import is_floating
from derivant._ir.execution import Region
from derivant._ir.specs import Array
from derivant._util.source import Line, calling_line, in_package

KINDS = {"scan": "scan", "while": "while", "cond": "cond"}
KINDS |= dict.fromkeys(internals.CHECKPOINTS, "checkpoint")


def is_librarys(jaxpr: Any) -> bool:
    file = internals.file_of(jaxpr)
    return file is not None and in_package(file, "jax")


def branch(region: Region, number: int) -> Region:
    return region.child(number, "branch", f"branch {number}", region.line)


class Tagger:
    def __init__(self, root: Region, *, adjoints: bool, eager: bool) -> None:
        self.eager = eager
        self.regions: list[Region] = []
        self.labels: dict[int, tuple[Array, str]] = {}
        """Of arrays that are not traced, by identity."""
        self.home = calling_line()
        self._root, self._adjoints = root, adjoints
        self._entries: list[Any] = []
        """Kept alive, because their identities tell one `with` from the next."""

    def call(self, f: Callable[..., Any], args: Sequence[Any]) -> Any:
        outer = len(internals.current_scopes())

        def listen(primitive: Any, operands: Sequence[Array], params: dict[str, Any]) -> Any:
            def bind() -> Sequence[Array]:
                results = primitive.bind(*operands, **internals.with_own_lines(params))
                return results if primitive.multiple_results else [results]

            parent = self.within(self._root, internals.current_scopes()[outer:])
            with trace.suspended():
                results = self._step(primitive.name, params, operands, bind, parent, calling_line())
            return list(results) if primitive.multiple_results else results[0]

        trace = internals.Listening(listen)
        with recorded_by(self), trace.installed():
            return f(*args)

    def within(self, region: Region, entries: Sequence[Any]) -> Region:
        for entry in entries:
            if not entry.name.startswith(markers.PREFIX):
                self._entries.append(entry)
                region = region.child(id(entry), "scope", entry.name)
        return region

    def _body(self, region: Region, closed: Any, inputs: Sequence[Array]) -> Sequence[Array]:
        def step(eqn: Any, operands: Sequence[Array]) -> Sequence[Array]:
            entries = internals.scope_entries(eqn.source_info)
            bind = partial(
                internals.bind_equation, eqn, operands, internals.with_own_lines(eqn.params)
            )
            line = internals.users_line(eqn, closed) or region.line
            with ExitStack() as stack:
                if entries and entries[-1].name.startswith(markers.LABEL):
                    stack.enter_context(jax.named_scope(entries[-1].name))
                parent = self.within(region, entries)
                return self._step(eqn.primitive.name, eqn.params, operands, bind, parent, line)

        return evaluate(*internals.opened(closed), inputs, step)

    def _step(
        self,
        name: str,
        params: dict[str, Any],
        operands: Sequence[Array],
        bind: Callable[[], Sequence[Array]],
        parent: Region,
        line: Line | None,
    ) -> Sequence[Array]:
        region = parent.new(*_described(name, params), line)
        self.regions.append(region)

        def run(closed: Any, inputs: Sequence[Array]) -> Sequence[Array]:
            if name != "cond":
                return self._body(region, closed, inputs)
            number = [body is closed for body in params["branches"]].index(True)
            return self._body(branch(region, number), closed, inputs)

        if region.kind == "jit":
            return run(internals.body_of(name, params), operands)
        with markers.tagged(len(self.regions) - 1):
            results: Sequence[Array] | None = None
            if region.kind == "checkpoint":
                again = jax.checkpoint(
                    lambda *inputs: run(params["jaxpr"], inputs), policy=params["policy"]
                )
                results = again(*operands)
            elif name in KINDS and params.get("branches_platforms") is None:
                results = open_up(name, params, operands, run, TRACED)
            results = bind() if results is None else results
            if self._adjoints and name != "copy":
                return [_followed(y, position) for position, y in enumerate(results)]
            return results


def _followed(array: Array, position: int) -> Array:
    floating = is_floating(jax.typeof(array))
    return markers.labelled(array, "", position) if floating else array


def _described(name: str, params: dict[str, Any]) -> tuple[str, str]:
    """A primitive's kind of region, and its name."""
    if name in KINDS:
        return KINDS[name], KINDS[name]
    if (body := internals.body_of(name, params)) is not None:
        title = str(params.get("name", name))
        return ("op", title.strip("_")) if is_librarys(body) else ("jit", title)
    if name.startswith(internals.CUSTOM):
        title, file = internals.custom_function(params)
        return "op" if file is not None and in_package(file, "jax") else "custom", title
    return "op", name
