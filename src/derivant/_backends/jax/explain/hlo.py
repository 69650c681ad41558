"""XLA's optimised program, from its text, as an `Execution`."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from derivant._backends.jax.core import markers
from derivant._ir.execution import Execution, Region, Value
from derivant._ir.specs import Spec
from derivant._util.source import Line, line_behind

_HEADER = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%(\S+) = (.+?) ([\w-]+)\(([^)]*)\)(.*)")
_SHAPE = re.compile(r"(\w+)\[([^\]]*)\]")
_STRING = r'"((?:[^"\\]|\\.)*)"'
_PLUMBING = re.compile(r"while|body|cond|closed_call|branch_\d+_fun|checkpoint|jit\(.*\)|")
_FAMILIES = {"f": "float", "bf": "bfloat", "s": "int", "u": "uint", "c": "complex"}
_MOVES = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "broadcast")


class _Instruction(NamedTuple):
    root: bool
    name: str
    shape: str
    opcode: str
    operands: str
    rest: str

    def attribute(self, pattern: str) -> str:
        found = re.search(pattern, self.rest)
        return found.group(1) if found else ""


def _unescaped(text: str) -> str:
    return text.encode().decode("unicode_escape").encode("latin-1").decode(errors="replace")


def _untransformed(scope: str) -> str:
    while found := re.fullmatch(r"(?:vmap|jvp|transpose)\((.*)\)", scope):
        scope = found.group(1)
    return scope


def _specs(shape: str) -> list[Spec]:
    specs = []
    for dtype, sizes in _SHAPE.findall(shape):
        dtype = re.sub(r"^(bf|[fsuc])(?=\d)", lambda m: _FAMILIES[m.group()], dtype)
        dimensions = tuple(map(int, re.findall(r"\d+", sizes)))
        specs.append(Spec(dimensions, "bool" if dtype == "pred" else dtype))
    return specs


def _leaves(tree: Any) -> Iterator[Value]:
    if isinstance(tree, list):
        for part in tree:
            yield from _leaves(part)
    elif tree is not None:
        yield tree


def _lines(text: str) -> dict[str, Line]:
    """For each stack frame, the innermost line of the user's."""
    head = text.partition("\nFunctionNames")[0]
    files = {key: _unescaped(name) for key, name in re.findall(rf"(?m)^(\d+) {_STRING}$", head)}
    found = re.findall(r"(?m)^(\d+) \{file_name_id=(\d+) function_name_id=\d+ line=(\d+)", text)
    places = {key: Line(files[file], int(number)) for key, file, number in found}
    frames = re.findall(r"(?m)^(\d+) \{file_location_id=(\d+) parent_frame_id=(\d+)", text)
    stacks: dict[str, list[Line]] = {}
    for key, place, parent in frames:
        # The first frame has no parent, which shows what this XLA adds to a parent's number.
        stacks[key] = [places[place], *stacks.get(str(int(parent) - int(frames[0][2])), [])]
    return {key: line for key, stack in stacks.items() if (line := line_behind(stack))}


class _Reader:
    def __init__(self, text: str) -> None:
        self.execution, self._lines = Execution(), _lines(text)
        self._computations: dict[str, list[_Instruction]] = {}
        self.entry, current = "", list[_Instruction]()
        for row in text.splitlines():
            if header := _HEADER.match(row):
                self._computations[header.group(2)] = current = []
                self.entry = header.group(2) if header.group(1) else self.entry
            elif found := _INSTRUCTION.match(row):
                current.append(_Instruction(bool(found.group(1)), *found.groups()[1:]))

    def computation(self, name: str, inputs: Sequence[Any], outer: Region) -> Any:
        values: dict[str, Any] = {}
        result, opened = None, list[Region]()
        for step in self._computations[name]:
            operands = [values[key] for key in re.findall(r"%([^\s,]+)", step.operands)]
            if step.opcode == "parameter":
                found = inputs[int(step.operands)]
            elif step.opcode == "tuple":
                found = operands
            elif step.opcode == "get-tuple-element":
                whole, index = operands[0], int(step.attribute(r"index=(\d+)"))
                found = whole[min(index, len(whole) - 1)] if isinstance(whole, list) else whole
            elif step.opcode == "constant":
                found = None
            else:
                found = self._operation(step, operands, self._scoped(step, outer, opened))
            values[step.name] = found
            result = found if step.root else result
        return result

    def _scoped(self, step: _Instruction, outer: Region, opened: list[Region]) -> Region:
        """Scheduling interleaves scopes, so each unbroken run is a region."""
        path = _unescaped(step.attribute(f"op_name={_STRING}")).partition(";")[0]
        if outer.kind == "fusion" or not path:
            return opened[-1] if opened else outer
        parts = map(_untransformed, path.split("/")[:-1])
        names = [p for p in parts if not _PLUMBING.fullmatch(p) and markers.PREFIX not in p]
        names = names[len(outer.scope.split("/")) if outer.scope else 0 :]
        same = 0
        while same < min(len(names), len(opened)) and opened[same].name == names[same]:
            same += 1
        del opened[same:]
        for name in names[same:]:
            opened.append((opened[-1] if opened else outer).new("scope", name))
        return opened[-1] if opened else outer

    def _operation(self, step: _Instruction, operands: list[Any], region: Region) -> Any:
        line = self._lines.get(step.attribute(r"stack_frame_id=(\d+)"))
        if step.opcode == "call":
            return self.computation(step.attribute(r"to_apply=%([^\s,]+)"), operands, region)
        if step.opcode == "fusion":
            name = step.attribute(r"calls=%([^\s,]+)")
            work = [s.opcode for s in self._computations[name] if s.opcode not in _MOVES]
            title = ", ".join(dict.fromkeys(work)) or "copy"
            fused = region.new("fusion", title, line)
            result = self.computation(name, operands, fused)
            fused.kind = "fusion" if len(work) > 1 else "op"
            fused.result = next(_leaves(result), None)
            return result
        if step.opcode == "while":
            loop = region.new("while", "while", line)
            loop.times = int(step.attribute(r'"known_trip_count":\{"n":"(\d+)"') or 1)
            self.computation(step.attribute(r"condition=%([^\s,]+)"), operands, loop)
            return self.computation(step.attribute(r"body=%([^\s,]+)"), operands, loop)
        if step.opcode == "conditional":
            region = region.new("cond", "cond", line)
            names = re.findall(r"%([^\s,}]+)", step.rest.partition("metadata=")[0])
            operands[1:] = [
                self.computation(name, [x], region.new("branch", f"branch {number}", line))
                for number, (name, x) in enumerate(zip(names, operands[1:], strict=True))
            ]
        name = step.attribute(f"custom_call_target={_STRING}") or step.opcode
        op = self.execution.op(name, region, line or region.line, "forward", [*_leaves(operands)])
        op.outputs = [self.execution.value(spec, spec.nbytes, op) for spec in _specs(step.shape)]
        return list(op.outputs) if step.shape.startswith("(") else next(iter(op.outputs), None)


def read(text: str, inputs: Sequence[tuple[str, Spec]]) -> Execution:
    reader = _Reader(text)
    execution = reader.execution
    for name, spec in inputs:
        execution.value(spec, spec.nbytes, None, given=True).name = name
    result = reader.computation(reader.entry, list(execution.inputs), execution.root)
    execution.results = list(_leaves(result))
    return execution
