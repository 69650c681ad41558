"""The operations of one run at the values that they saw, and runs that tamper with some."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from derivant._backends.check import Handler, InterceptedCall
from derivant._check.problem import Direction, Problem
from derivant._check.subject import Subject
from derivant._ir.specs import Array
from derivant._util.source import Line


class Site(NamedTuple):
    name: str
    line: Line | None


Key = tuple[Site, int]
"""A site, and how often it ran before. It names the same call in another run."""

Tamper = Callable[[Key, InterceptedCall], Sequence[Array]]


def tampered(subject: Subject, tamper: Tamper) -> Subject:
    def handlers() -> Handler:
        counts = Counter[Site]()

        def handler(call: InterceptedCall) -> Sequence[Array]:
            site = Site(call.name, call.line)
            counts[site] += 1
            return tamper((site, counts[site] - 1), call)

        return handler

    return subject.intercepted(handlers)


def watch(problem: Problem, tamper: Tamper, shift: Direction | None = None) -> Sequence[Array]:
    """Run f itself once, whichever derivative of it `problem` is about."""
    subject = tampered(problem.subject.undifferentiated(), tamper)
    count = len(subject.inputs)
    return subject.prepare(subject.function, problem.written[:count])(problem.arrays(shift)[:count])


class Step(NamedTuple):
    key: Key
    call: InterceptedCall
    outputs: Sequence[Array]


def record(problem: Problem, shift: Direction | None = None) -> list[Step]:
    """The calls that carry a derivative."""
    calculus, steps = problem.calculus, []

    def copies(arrays: Sequence[Array]) -> list[Array]:
        return [calculus.like(calculus.split(x)[0], x) for x in arrays]

    def tamper(key: Key, call: InterceptedCall) -> Sequence[Array]:
        if not any(call.active):
            return call.run(call.inputs)
        inputs = copies(call.inputs)  # before a later operation overwrites them
        outputs = call.run(call.inputs)
        if outputs:
            steps.append(Step(key, call._replace(inputs=inputs), copies(outputs)))
        return outputs

    watch(problem, tamper, shift)
    return steps


def alone(subject: Subject, step: Step) -> Subject:
    """One operation as a subject, with the inputs that carry no derivative held fixed."""
    calculus, call = subject.calculus, step.call
    positions = [i for i, active in enumerate(call.active) if active]

    def function(arrays: Sequence[Array]) -> Sequence[Array]:
        given = dict(zip(positions, arrays, strict=True))
        inputs = (given.get(i, x) for i, x in enumerate(call.inputs))
        return call.run([calculus.like(x, x) for x in inputs])

    return replace(
        subject.undifferentiated(),
        function=function,
        inputs=[call.inputs[i] for i in positions],
        input_names=[f"input {i}" for i in positions],
        output_names=[f"output {i}" for i in range(len(step.outputs))],
        output_specs=list(map(calculus.core.spec, step.outputs)),
        project=None,
        reference=None,
        compiled=call.defined is not None,  # a rule may hold loops, which compile on each call
    )


def holding(subject: Subject, steps: Sequence[Step]) -> Subject:
    """With the results of `steps` fixed at their recorded values, wherever the inputs move."""
    held, calculus = {step.key: step.outputs for step in steps}, subject.calculus

    def tamper(key: Key, call: InterceptedCall) -> Sequence[Array]:
        outputs = call.run(call.inputs)
        return list(map(calculus.like, held[key], outputs)) if key in held else outputs

    return tampered(subject, tamper)
