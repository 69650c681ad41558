"""The recorder, made to follow x through the forward pass as autograd does."""

from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import enable_reentrant_dispatch

from derivant._backends.torch.capture.recorder import Recorder
from derivant._backends.torch.core import internals
from derivant._backends.torch.core.calls import resolves_view, tensors_in, tensors_within
from derivant._backends.torch.core.tensors import is_floating, is_plain, spec_of
from derivant._backends.torch.ops.operation import Hole, HostCall, Number, Operator, template
from derivant._backends.torch.ops.table import FACTS
from derivant._ir.graph import Mark, Node

aten = torch.ops.aten

_RESHAPES = ("view", "_unsafe_view", "_reshape_alias")
"""They need the strides that their operand had, which it may lack when it is computed again."""
_ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)
_UNREPEATABLE = (
    "as_strided",
    "batch_norm",
    "layer_norm",
    "group_norm",
    "rms_norm",
    "rnn",
    "resize",
    "pack_padded",
)
_HOOKS = ("register_hook", "grad_fn")


class ForwardRecorder(Recorder):
    """A tensor depends on x if it lies in a storage that does, and autograd tracks it."""

    def __init__(self) -> None:
        super().__init__(forward=True)
        self.inputs: list[int] = []
        self.stops = False
        """Whether anything that depends on x is used as a constant."""
        self._resolved: dict[int, tuple[Tensor, Tensor]] = {}
        """Each copy that `resolves_view` tells of, and its original."""
        self.nodes.append(Node(HostCall("x"), (), ()))

    def starting_from(self, inputs: Sequence[Tensor]) -> "ForwardRecorder":
        self.inputs = [self.values.define(x, varying=True, zero=False) for x in inputs]
        return self

    def depends_on_x(self, tensors: Sequence[Tensor]) -> bool:
        """False once there is an obstacle, since nothing is followed after that."""
        return not self.obstacles and self.values.may_vary(tensors, {})

    def is_active(self, tensor: Tensor) -> bool:
        if not self.values.may_vary([tensor], {}):
            return False
        active = torch.is_grad_enabled() and (tensor.requires_grad or id(tensor) in self._resolved)
        if active and tensor.requires_grad and tensor.is_leaf:
            self._object("a tensor that depends on x is made a leaf")
        self.stops |= not active and tensor.is_floating_point()
        return active

    def _object(self, problem: str, caller: FrameType | None = None) -> None:
        self.obstacles.append(f"{problem} at {self.site(caller).line}")

    def attribute(self, name: str, caller: FrameType) -> None:
        if name in _HOOKS:
            self._object("a backward hook may be registered", caller)

    def _constant(self, array: Any) -> int:
        array = self._resolved.get(id(array), (None, array))[1]
        value = self.values.new(spec_of(array) if isinstance(array, Tensor) else array.spec)
        self.held[value] = array
        if isinstance(array, Tensor):
            self.versions[value] = internals.version(array)
        return value

    def dispatch(self, func: Any, args: Any, kwargs: Any, caller: FrameType | None) -> Any:
        values, schema = self.values, internals.schema(func)
        if self.obstacles:
            return func(*args, **kwargs)
        if not values.may_vary(args, kwargs):
            result = func(*args, **kwargs)
            if resolves_view(schema.name, args):
                self._resolved[id(result)] = result, args[0]
            return result
        if FACTS.fixed(schema.name).shape_only and not schema.written:
            return func(*args, **kwargs)
        given = schema.bound(args, kwargs)
        written = [tensor for name in schema.written for tensor in tensors_within(given.get(name))]
        active = {id(x) for x in tensors_in(args, kwargs) if self.is_active(x)}
        if any(id(x) not in active and values.may_vary([x], {}) for x in written):
            self._object("what depends on x is overwritten behind autograd's back", caller)
        if not active or self.obstacles:
            return func(*args, **kwargs)
        if func is aten.native_dropout.default:
            return self._dropout(given, caller)
        for tensor in written:
            if id(tensor) not in active:
                self._adopt(internals.base_of(tensor))
                active.add(id(tensor))

        op, arrays = _operator(func, schema, given)
        inputs = [values.read(x) if id(x) in active else self._constant(x) for x in arrays]
        result = func(*args, **kwargs)
        results = written or tensors_within(result)
        if schema.views and len(results) == 1 and values.is_known(results[0]):
            return result  # only an alias
        if not any(is_floating(y) for y in results):
            return result
        if isinstance(result, tuple | list) and len(tensors_within(result)) < len(result):
            op = op._replace(returned=tuple(isinstance(y, Tensor) for y in result))
        outputs = [
            values.new(spec_of(y), varying=True)
            if written
            else values.define(y, varying=True, zero=False)
            for y in results
        ]
        if resolves_view(schema.name, args):
            self._resolved[id(result)] = result, args[0]
        marks = Mark.EFFECT if written else Mark.NONE
        self.nodes.append(node := Node(op, tuple(inputs), tuple(outputs), self.site(caller), marks))
        for tensor, value in zip(written, outputs, strict=False):
            values.overwrite(tensor, value)
        tensors = [x for x in [*arrays, *results] if isinstance(x, Tensor)]
        converts = (
            len({x.dtype for x in [*written, *tensors] if x.ndim and x.is_floating_point()}) > 1
        )
        if (
            schema.functional is None
            or schema.draws(given)
            or (written and converts)
            or any(word in schema.name for word in _UNREPEATABLE)
            or not all(map(is_plain, tensors))
            or len({x.device for x in tensors if x.ndim}) > 1
        ):
            self.obstacles.append(f"{node.describe()} cannot be run again")
        if self._has_false_gradient(node):
            self.obstacles.append(
                f"the backward pass of {node.describe()} may not be its derivative"
            )
        return result

    def _has_false_gradient(self, node: Node) -> bool:
        test = node.op.facts.has_false_gradient
        return test is not None and test(node.call(self.values.specs))

    def _dropout(self, given: dict[str, Any], caller: FrameType | None) -> Any:
        """An accelerator's fused dropout is a product with the mask that it has drawn."""
        y, mask = aten.native_dropout.default(**given)
        kept = 1.0 if given["train"] is False else 1 - given["p"]
        arguments = (
            ("grad_output", Hole(0)),
            ("mask", Hole(1)),
            ("scale", 1 / kept if kept else 0.0),
        )
        op = Operator(aten.native_dropout_backward.default, arguments)
        inputs = self.values.read(given["input"]), self._constant(mask)
        output = self.values.define(y, varying=True, zero=False)
        self.nodes.append(Node(op, inputs, (output,), self.site(caller)))
        return y, mask

    def _adopt(self, base: Tensor) -> None:
        """Keep a constant, with its history, before what depends on x is written to it."""
        with enable_reentrant_dispatch():
            copy = base.clone()
        self.held[self.values.define(base, varying=True, zero=False)] = copy


def _operator(
    func: Any, schema: internals.Schema, given: dict[str, Any]
) -> tuple[Operator, list[Any]]:
    """An operator that overwrites nothing and takes any strides, and the arrays that it reads."""
    arrays: list[Any] = []
    func = schema.functional or func
    source = {"copy": given.get("src"), "fill": given.get("value")}.get(schema.name)
    if isinstance(source, Tensor):
        func, given = aten.expand.default, {"self": source, "size": given["self"].shape}
    elif schema.name in _RESHAPES and "size" in given:
        func, given = aten.reshape.default, {"self": given["self"], "shape": given["size"]}
    arguments = {name: template(x, arrays) for name, x in given.items()}
    if func in _ARITHMETIC and type(given["other"]) is float and given["self"].ndim:
        # The number is data, not structure: it may be a time that keeps changing.
        arguments["other"] = Hole(len(arrays))
        arrays.append(Number.beside(given["self"], given["other"]))
    return Operator(func, tuple(arguments.items())), arrays
