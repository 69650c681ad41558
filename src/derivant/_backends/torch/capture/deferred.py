"""Slots that are computed only when something reads them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from weakref import ref

from torch import Tensor

from derivant._backends.operators import Linearization, RecordingChangedError
from derivant._backends.torch.capture.pulling import naming_a_freed_graph
from derivant._backends.torch.capture.staleness import StalenessCheck
from derivant._backends.torch.core import internals, reads
from derivant._backends.torch.core.internals import autograd
from derivant._backends.torch.ops.recurrent import outside_checkpoint
from derivant._util.errors import BadStateError


class LateRecording(NamedTuple):
    linearization: Linearization
    is_as_expected: bool
    unchanged: Tensor | None
    """A test that the parts of `f` which ran again still do what they did."""


class DeferredSlots(Sequence[Tensor]):
    """Its length is known at once."""

    def __init__(
        self,
        count: int,
        record: Callable[[], LateRecording],
        derive: Callable[[], list[Tensor]] | None,
        saved: Sequence[Tensor],
        watch: StalenessCheck,
        call: str,
    ) -> None:
        """`derive` gives them without a recording, which then serves only for its source lines."""
        self._derive = derive
        self._tracked = [(x, x.is_leaf) for x in saved if x.requires_grad]
        """The tensors that autograd has saved with a history, and whether each is a leaf."""
        self._derived: list[Tensor] | None = None
        self._count, self._record, self._watch, self._call = count, record, watch, call
        self._recorded: LateRecording | None = None
        self._sessions = 0
        """How many are open. Each has checked that the point still stands."""
        self._was_used = False
        self._handles: list[Any] = []

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, position: Any) -> Any:
        return self.tensors()[position]

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.tensors())

    @property
    def pending(self) -> bool:
        return self._recorded is None and self._derived is None

    @property
    def is_mistaken(self) -> bool:
        return self._recorded is not None and not self._recorded.is_as_expected

    @contextmanager
    def session(self, call: str) -> Iterator[None]:
        self._sessions += 1
        self._was_used |= call != self._call  # a member's, and not a test while it is made
        try:
            yield
        finally:
            self._sessions -= 1

    @contextmanager
    def _as_at_the_forward_pass(self) -> Iterator[None]:
        """Slots belong to that moment, and not to what is going on now."""
        if not self._sessions:
            self._watch.check(self._call)
        with internals.at_top_level(), outside_checkpoint(), ExitStack() as stack:
            for tensor, was_leaf in self._tracked:
                if tensor.requires_grad:
                    continue
                if not was_leaf:
                    raise BadStateError._at(
                        self._call,
                        "a tensor that this operator uses has been detached in place",
                        "use `detach`, and not `detach_`.",
                    )
                stack.callback(tensor.requires_grad_().requires_grad_, False)  # frozen since
            yield

    def tensors(self) -> Sequence[Tensor]:
        """The slots: derived from the saved tensors if they can be, and otherwise recorded."""
        if self._derive is None or self._recorded is not None:
            return self.expected().slots
        if self._derived is None:
            with self._as_at_the_forward_pass():
                self._derived = self._derive()
        return self._derived

    def recorded(self) -> Linearization:
        """Records the backward pass, once. Its slots take the place of any derived ones."""
        if self._recorded is None:
            with self._as_at_the_forward_pass(), naming_a_freed_graph(self._call):
                self._recorded, self._derived = self._record(), None
            for handle in self._handles:
                handle.remove()
        linearization, _, unchanged = self._recorded
        if unchanged is not None and not reads.holds(unchanged):
            raise BadStateError._at(
                self._call,
                "a checkpointed part of f computes other values than when the operator was made",
                "call dv.jacobian again after a change to what f reads, such as model.eval().",
            )
        return linearization

    def expected(self) -> Linearization:
        """The recording, which must be the derivative that plans were made for."""
        recorded = self.recorded()
        if self.is_mistaken:
            raise RecordingChangedError
        return recorded

    def record_before_freeing(self, results: Sequence[Tensor]) -> None:
        """A backward pass of the user's from `results` frees what a recording would read.

        An operator that has served without its slots is left alone: in a training step, that
        recording would be paid for every time, and never read.
        """
        this = ref(self)  # the graph must not keep the operator alive

        def hook(_: Any) -> None:
            slots = this()
            if slots is not None and not slots._was_used and not autograd.keeps_graph():
                slots._record_if_fresh()

        nodes = {autograd.node_of(y) for y in results} - {None}
        self._handles = [node.register_prehook(hook) for node in nodes]

    def _record_if_fresh(self) -> None:
        self._was_used = True
        try:
            self.recorded()
        except BadStateError:
            return  # the next member raises it, and the user's own pass has no need to
