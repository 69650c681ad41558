"""The leading eigenvectors of a Hermitian matrix, without holding the interpreter's lock.

SciPy's own wrapper holds it, so threads would take turns. The routine is called through the
function pointer that SciPy publishes for compiled code.
"""

import ctypes
from functools import cache
from typing import Any

import numpy as np
from scipy import linalg
from scipy.linalg import cython_lapack

_PARTIAL_SHARE = 0.15
"""Above this share of the spectrum, it is quicker to compute all."""
_NAMES = {"float32": "ssyevr", "float64": "dsyevr"}


@cache
def _routine(name: str) -> Any:
    """`None` unless it has the expected signature."""
    capsule, api = getattr(cython_lapack, "__pyx_capi__", {}).get(name), ctypes.pythonapi
    if capsule is None:
        return None
    signature = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    text = signature(capsule)
    if not text.startswith(b"void (char *, char *, char *, int *,") or text.count(b",") != 20:
        return None
    address = pointer(("PyCapsule_GetPointer", api))(capsule, text)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 21)(address)


def leading(matrix: Any, count: int) -> Any:
    """As columns, the largest eigenvalue's first. `matrix` is overwritten."""
    size, name = len(matrix), _NAMES.get(matrix.dtype.name)
    if name is None or count > _PARTIAL_SHARE * size:
        return np.linalg.eigh(matrix)[1][:, : -count - 1 : -1]
    if (routine := _routine(name)) is None:
        return linalg.eigh(matrix, subset_by_index=[size - count, size - 1])[1][:, ::-1]

    def integers(*values: int) -> list[Any]:
        return [np.array(value, np.intc) for value in values]

    n, first, found, work, integer_work, info = integers(
        size, size - count + 1, 0, 72 * size, 10 * size, 0
    )
    zero, vectors = np.zeros((), matrix.dtype), np.empty((count, size), matrix.dtype)
    arguments = [
        *(np.array(flag) for flag in (b"V", b"I", b"L")),
        *(n, np.ascontiguousarray(matrix), n, zero, zero, first, n, zero, found),
        *(np.empty(size, matrix.dtype), vectors, n, np.empty(2 * size, np.intc)),
        *(np.empty(work, matrix.dtype), work, np.empty(integer_work, np.intc), integer_work, info),
    ]
    routine(*(x.ctypes.data for x in arguments))
    if info or found != count:
        raise np.linalg.LinAlgError(f"{name} found {found} of {count} eigenvectors")
    return vectors[::-1].T
