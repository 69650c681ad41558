"""Which buffers of an execution follow from which."""

from derivant._ir.execution import BACKWARD, Buffer, Execution, Value


def after_backward(execution: Execution) -> set[Buffer]:
    """What a backward pass computes, and all that follows from that."""
    buffers: set[Buffer] = set()
    for op in execution.ops:
        made = {y.buffer for y in op.outputs}
        if any(sources(x) & buffers for x in op.inputs):
            buffers |= made
        elif op.phase in BACKWARD:  # a view of a weight is no result of the pass
            buffers |= made - {x.buffer for x in op.inputs}
    # The result of a loop has a buffer of its own, which stands for that of its last step.
    return buffers | {b for b in execution.buffers if b.value and sources(b.value) & buffers}


def sources(value: Value) -> set[Buffer]:
    """Its own buffer, and that of the value which it stands for."""
    return {value.buffer, value.origin.buffer}
