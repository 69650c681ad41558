"""Starting a recorder, and completing what it has written down."""

from collections.abc import Iterator
from contextlib import contextmanager

from derivant._backends.torch.explain.recorder import ExecutionRecorder, numbers
from derivant._ir.execution import BACKWARD, Op
from derivant._util.source import raised_at
from derivant._util.text import printable


@contextmanager
def recording(recorder: ExecutionRecorder) -> Iterator[None]:
    """Installs the recorder, inside a run that has been entered, and completes its execution."""
    run, ledger = recorder.run, recorder.ledger
    request = run.request
    try:
        for tensor in run.argument_copies.values():
            value = ledger.read(tensor)
            value.numbers = numbers(tensor) if request.values else ""
        with recorder.installed():
            yield
    except RuntimeError as error:  # NotImplementedError is one
        lacks_values = any(word in str(error).lower() for word in ("meta", "data-dependent"))
        if not (run.meta and lacks_values):
            raise
        fix = "pass real tensors for what that value comes from. The others may stay on meta."
        raise request.needs_values(f"f reads a value at {raised_at(error)}", fix) from error
    finally:
        ledger.close()
    for value, tensor in ledger.given.items():
        value.name = printable(run.sandbox.names.get(tensor, ""))
    for op in recorder.sums:
        _add_in_place(op)
    if run.assumed_masks and run.known_entries.were_read:
        masks = " and ".join(map(printable, run.assumed_masks))
        recorder.execution.notes.append(
            f"On meta, {masks} is taken to mask nothing. Pass a real one to count its padding."
        )


def _add_in_place(op: Op) -> None:
    """Count a sum of gradients as in place, if autograd would do it so without a mode watching.

    It adds into a gradient that nothing else holds. A view holds its base.
    """
    first = op.inputs[0]
    buffer = first.buffer
    is_sole_holder = first is buffer.value or (first.maker and first.maker.name == "_unsafe_view")
    maker = buffer.value.maker if buffer.value else None
    is_last_use = maker is not None and maker.phase in BACKWARD and buffer.died == op.index + 1
    if is_sole_holder and is_last_use and buffer.nbytes == op.outputs[0].buffer.nbytes:
        buffer.died = op.index
