"""Rewrites that work on one point, where a term is the same at all points.

A jet starts from unit vectors, which stay that way through a network's first linear layer.
"""

from derivant._ir.specs import Spec, with_size
from derivant._ir.terms import TUPLE, Term
from derivant._symbolic.builder import Rewrite, RewriteRule, Rewrites, TermBuilder
from derivant._symbolic.rewrites import LOCAL

_RULE = RewriteRule("broadcast last", False)


def _is_uniform(term: Term, axis: int) -> bool:
    if term.op != "broadcast" or term.spec.shape[axis] < 2:
        return False
    source = term.args[0].spec.shape
    from_end = len(term.spec.shape) - axis
    return from_end > len(source) or source[-from_end] == 1


def _narrow(spec: Spec, axis: int) -> Spec:
    return Spec(with_size(spec.shape, axis, 1), spec.dtype)


def _one_of(builder: TermBuilder, term: Term, axis: int) -> Term:
    return builder.fit(term.args[0], _narrow(term.spec, axis))


def _through_move(builder: TermBuilder, term: Term) -> Term | None:
    (x,) = term.args
    if term.op == "transpose":
        places = [(axis, position) for position, axis in enumerate(term.attr)]
    else:
        places = [(0, 0)] if x.spec.shape and x.spec.shape[:1] == term.spec.shape[:1] else []
    for before, after in places:
        if _is_uniform(x, before):
            one = _one_of(builder, x, before)
            return builder.make(term.op, [one], _narrow(term.spec, after), term.attr)
    return None


def _through_call(builder: TermBuilder, term: Term) -> Term | None:
    call = term.args[0]
    native, count = call.attr, len(call.args)
    if native.effect or all(x.op != "broadcast" for x in call.args) or not (axes := native.axes):
        return None
    for label in axes[count + term.attr]:
        places = [own.index(label) if label in own else None for own in axes]
        along = [(x, axis) for x, axis in zip(call.args, places, strict=False) if axis is not None]
        if label is None or not along or not all(_is_uniform(x, axis) for x, axis in along):
            continue
        args = [
            x if axis is None else _one_of(builder, x, axis)
            for x, axis in zip(call.args, places, strict=False)
        ]
        specs = [
            spec if axis is None else _narrow(spec, axis)
            for spec, axis in zip(native.specs, places[count:], strict=True)
        ]
        if (smaller := native.resized([x.spec for x in args], specs)) is not None:
            other = builder.make("call", args, TUPLE, smaller)
            return builder.make("pick", [other], specs[term.attr], term.attr)
    return None


_ADDED: dict[str, Rewrite] = {
    "reshape": _through_move,
    "transpose": _through_move,
    "pick": _through_call,
}
FOR_JETS: Rewrites = LOCAL | {op: [*LOCAL[op], (_RULE, rule)] for op, rule in _ADDED.items()}
