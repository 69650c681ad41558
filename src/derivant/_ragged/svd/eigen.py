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
_ARGUMENT_COUNT = 21
_SIGNATURE_START = b"void (char *, char *, char *, int *,"


@cache
def _routine(name: str) -> Any:
    """A LAPACK routine as a C function, or `None` unless it has the expected signature."""
    capsule, api = getattr(cython_lapack, "__pyx_capi__", {}).get(name), ctypes.pythonapi
    if capsule is None:
        return None
    signature = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    text = signature(capsule)
    argument_count = text.count(b",") + 1
    if not text.startswith(_SIGNATURE_START) or argument_count != _ARGUMENT_COUNT:
        return None
    address = pointer(("PyCapsule_GetPointer", api))(capsule, text)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * _ARGUMENT_COUNT)(address)


def leading_eigenvectors(matrix: Any, count: int) -> Any:
    """`count` eigenvectors as columns, the largest eigenvalue's first. `matrix` is overwritten."""
    size, name = len(matrix), _NAMES.get(matrix.dtype.name)
    if name is None or count > _PARTIAL_SHARE * size:
        return np.linalg.eigh(matrix).eigenvectors[:, ::-1][:, :count]
    if (routine := _routine(name)) is None:
        _, ascending = linalg.eigh(matrix, subset_by_index=[size - count, size - 1])
        return ascending[:, ::-1]

    def integer(value: int) -> Any:
        return np.array(value, np.intc)

    # By LAPACK's names, and in its order.
    arguments = {
        "jobz": np.array(b"V"),  # compute vectors
        "range": np.array(b"I"),  # choose them by index, from `il` to `iu`
        "uplo": np.array(b"L"),
        "n": integer(size),
        "a": np.ascontiguousarray(matrix),
        "lda": integer(size),
        "vl": np.zeros((), matrix.dtype),
        "vu": np.zeros((), matrix.dtype),
        "il": integer(size - count + 1),
        "iu": integer(size),
        "abstol": np.zeros((), matrix.dtype),
        "m": integer(0),
        "w": np.empty(size, matrix.dtype),
        "z": np.empty((count, size), matrix.dtype),
        "ldz": integer(size),
        "isuppz": np.empty(2 * size, np.intc),
        "work": np.empty(72 * size, matrix.dtype),
        "lwork": integer(72 * size),
        "iwork": np.empty(10 * size, np.intc),
        "liwork": integer(10 * size),
        "info": integer(0),
    }
    routine(*(array.ctypes.data for array in arguments.values()))
    if arguments["info"] or arguments["m"] != count:
        raise np.linalg.LinAlgError(f"{name} found {arguments['m']} of {count} eigenvectors")
    return arguments["z"][::-1].T
