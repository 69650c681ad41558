"""XLA's optimised program, from its text, as an `Execution`."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from derivant._backends.jax.core import markers
from derivant._ir.execution import Execution, Region, Value
from derivant._ir.specs import Spec
from derivant._util.source import Line, line_behind

_HEADER = re.compile(r"(?P<entry>ENTRY )?%(?P<name>\S+) \(.*\{$")
_INSTRUCTION = re.compile(
    r"\s+(?P<root>ROOT )?%(?P<name>\S+) = (?P<shape>.+?) "
    r"(?P<opcode>[\w-]+)\((?P<operands>[^)]*)\)(?P<attributes>.*)"
)
_SHAPE = re.compile(r"(\w+)\[([^\]]*)\]")
_STRING = r'"((?:[^"\\]|\\.)*)"'
_JAXS_SCOPES = re.compile(r"while|body|cond|closed_call|branch_\d+_fun|checkpoint|jit\(.*\)|")
"""The parts of an operation's path that JAX added, and that name no scope of the user's."""
_DTYPE_PREFIXES = {"f": "float", "bf": "bfloat", "s": "int", "u": "uint", "c": "complex"}
_NO_WORK = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "broadcast")

_HloValue = Any
"""A `Value`, `None` for a constant, or a list of these for a tuple."""


class _HloInstruction(NamedTuple):
    root: str | None
    """Set if it gives its computation's result."""
    name: str
    shape: str
    opcode: str
    operands: str
    attributes: str

    def attribute(self, pattern: str) -> str:
        match = re.search(pattern, self.attributes)
        return match.group(1) if match else ""


def _unescaped(text: str) -> str:
    return text.encode().decode("unicode_escape").encode("latin-1").decode(errors="replace")


def _untransformed(scope: str) -> str:
    while match := re.fullmatch(r"(?:vmap|jvp|transpose)\((.*)\)", scope):
        scope = match.group(1)
    return scope


def _specs(shape: str) -> list[Spec]:
    specs = []
    for dtype, sizes in _SHAPE.findall(shape):
        dtype = re.sub(r"^(bf|[fsuc])(?=\d)", lambda m: _DTYPE_PREFIXES[m.group()], dtype)
        dimensions = tuple(map(int, re.findall(r"\d+", sizes)))
        specs.append(Spec(dimensions, "bool" if dtype == "pred" else dtype))
    return specs


def _leaves(tree: _HloValue) -> Iterator[Value]:
    if isinstance(tree, list):
        for part in tree:
            yield from _leaves(part)
    elif tree is not None:
        yield tree


def _user_lines(text: str) -> dict[str, Line]:
    """For each stack frame in the text's tables, the innermost line of the user's."""
    head = text.partition("\nFunctionNames")[0]
    files = {key: _unescaped(name) for key, name in re.findall(rf"(?m)^(\d+) {_STRING}$", head)}
    locations = re.findall(r"(?m)^(\d+) \{file_name_id=(\d+) function_name_id=\d+ line=(\d+)", text)
    lines = {key: Line(files[file], int(number)) for key, file, number in locations}
    frames = re.findall(r"(?m)^(\d+) \{file_location_id=(\d+) parent_frame_id=(\d+)", text)
    if not frames:
        return {}
    # Releases of XLA differ in what they add to a parent's number. The first frame has no parent,
    # so its number is that offset.
    _, _, offset = frames[0]
    stacks: dict[str, list[Line]] = {}
    for key, location, parent in frames:
        stacks[key] = [lines[location], *stacks.get(str(int(parent) - int(offset)), [])]
    return {key: line for key, stack in stacks.items() if (line := line_behind(stack))}


class _HloParser:
    def __init__(self, text: str) -> None:
        self.execution = Execution()
        self.entry = ""
        """The name of the main computation."""
        self._lines = _user_lines(text)
        self._computations: dict[str, list[_HloInstruction]] = {}
        current: list[_HloInstruction] = []
        for row in text.splitlines():
            if header := _HEADER.match(row):
                current = []
                self._computations[header["name"]] = current
                if header["entry"]:
                    self.entry = header["name"]
            elif instruction := _INSTRUCTION.match(row):
                current.append(_HloInstruction(**instruction.groupdict()))

    def computation(self, name: str, inputs: Sequence[_HloValue], outer: Region) -> _HloValue:
        """Add its operations to the execution, and give its result."""
        values: dict[str, _HloValue] = {}
        result, open_scopes = None, list[Region]()
        for step in self._computations[name]:
            operands = [values[key] for key in re.findall(r"%([^\s,]+)", step.operands)]
            if step.opcode == "parameter":
                value = inputs[int(step.operands)]
            elif step.opcode == "tuple":
                value = operands
            elif step.opcode == "get-tuple-element":
                whole, index = operands[0], int(step.attribute(r"index=(\d+)"))
                value = whole[min(index, len(whole) - 1)] if isinstance(whole, list) else whole
            elif step.opcode == "constant":
                value = None
            else:
                _update_scopes(open_scopes, step, outer)
                value = self._operation(step, operands, open_scopes[-1] if open_scopes else outer)
            values[step.name] = value
            if step.root:
                result = value
        return result

    def _operation(
        self, step: _HloInstruction, operands: list[_HloValue], region: Region
    ) -> _HloValue:
        line = self._lines.get(step.attribute(r"stack_frame_id=(\d+)"))
        if step.opcode == "call":
            return self.computation(step.attribute(r"to_apply=%([^\s,]+)"), operands, region)
        if step.opcode == "fusion":
            name = step.attribute(r"calls=%([^\s,]+)")
            work = [s.opcode for s in self._computations[name] if s.opcode not in _NO_WORK]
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
            names = re.findall(r"%([^\s,}]+)", step.attributes.partition("metadata=")[0])
            operands[1:] = [
                self.computation(name, [x], region.new("branch", f"branch {number}", line))
                for number, (name, x) in enumerate(zip(names, operands[1:], strict=True))
            ]
        name = step.attribute(f"custom_call_target={_STRING}") or step.opcode
        op = self.execution.op(name, region, line or region.line, "forward", [*_leaves(operands)])
        op.outputs = [self.execution.value(spec, spec.nbytes, op) for spec in _specs(step.shape)]
        return list(op.outputs) if step.shape.startswith("(") else next(iter(op.outputs), None)


def _update_scopes(open_scopes: list[Region], step: _HloInstruction, outer: Region) -> None:
    """Leave and enter scopes to reach those of `step`.

    Scheduling interleaves scopes, so each unbroken run of one is a region of its own.
    """
    path = _unescaped(step.attribute(f"op_name={_STRING}")).partition(";")[0]
    if outer.kind == "fusion" or not path:
        return
    scopes = map(_untransformed, path.split("/")[:-1])
    parts = (module.name if (module := markers.module_in(each)) else each for each in scopes)
    names = [p for p in parts if not _JAXS_SCOPES.fullmatch(p) and markers.PREFIX not in p]
    if outer.scope:
        names = names[len(outer.scope.split("/")) :]
    common = 0
    while common < min(len(names), len(open_scopes)) and open_scopes[common].name == names[common]:
        common += 1
    del open_scopes[common:]
    for name in names[common:]:
        parent = open_scopes[-1] if open_scopes else outer
        open_scopes.append(parent.new("scope", name))


def parse(text: str, inputs: Sequence[tuple[str, Spec]]) -> Execution:
    parser = _HloParser(text)
    execution = parser.execution
    for name, spec in inputs:
        execution.value(spec, spec.nbytes, None, given=True).name = name
    result = parser.computation(parser.entry, list(execution.inputs), execution.root)
    execution.results = list(_leaves(result))
    return execution
