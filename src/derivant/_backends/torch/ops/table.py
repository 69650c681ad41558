"""The table of ATen operators, and the kinds of record that most of its entries start from."""

from derivant._ir.operations import FIRST, Facts, FactTable

FACTS = FactTable()
"""By the operator's name, without the underscore of an in-place variant."""

ELEMENTWISE = Facts(elementwise=True, any_strides=True, drops=False)
"""Such as `log`, whose slope may be infinite."""
SMOOTH = Facts(elementwise=True, any_strides=True, drops=False, bounded=True)
PIECEWISE_LINEAR = Facts(elementwise=True, any_strides=True, flat=True, bounded=True)
STEP = Facts(elementwise=True, any_strides=True, constant=True, bounded=True)
INDEX_MAP = Facts(linear_in=FIRST, moves=True, any_strides=True, drops=False, bounded=True)
BACKWARD_KERNEL = Facts(linear_in=FIRST)
"""Linear in the cotangent, which is its first argument."""
