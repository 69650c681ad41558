"""The operation that a fault is laid to."""

from dataclasses import replace
from typing import NamedTuple

from derivant._backends.check import InterceptedCall, Role
from derivant._check.findings import Fault
from derivant._util.source import Line

_ROLE_NAMES = {
    Role.BUILT_IN: "built-in operation",
    Role.CUSTOM: "custom rule",
    Role.HOOK: "gradient hook",
    Role.CUT: "gradient cut by",
}
CUT_HINT = (
    "The derivative through it is lost. If you mean that, give assert_gradients allow={'cut'}."
)


class Culprit(NamedTuple):
    name: str
    role: Role
    line: Line | None
    defined: Line | None = None
    hint: str | None = None

    @classmethod
    def of(cls, call: InterceptedCall, hint: str | None = None) -> "Culprit":
        defined = None if call.role is Role.BUILT_IN or call.defined == call.line else call.defined
        return cls(call.name, call.role, call.line, defined, hint)


def with_culprit(fault: Fault, culprit: Culprit) -> Fault:
    name, role, line, defined, hint = culprit
    finding = replace(
        fault.finding,
        kind=role.value if fault.finding.kind == "mismatch" else fault.finding.kind,
        op=name,
        file=line and line.file,
        line=line and line.number,
        hint=hint or fault.finding.hint,
    )
    text = f"{_ROLE_NAMES[role]} `{name}`" + (f" at {line}" if line else "")
    if defined:
        text += f", defined at {defined}"
    return replace(fault, finding=finding, culprit=text)
