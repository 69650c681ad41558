"""The table of JAX's primitives, and the kinds of record that most of its entries start from."""

from derivant._ir.operations import FIRST, Facts, FactTable

FACTS = FactTable()
"""By the primitive's name. A function that JAX itself gives a custom rule goes by that rule's."""

ELEMENTWISE = Facts(elementwise=True, drops=False)
"""Such as `log`, whose slope may be infinite."""
SMOOTH = Facts(elementwise=True, drops=False, bounded=True)
PIECEWISE_LINEAR = Facts(elementwise=True, flat=True, bounded=True)
STEP = Facts(elementwise=True, constant=True, bounded=True)
INDEX_MAP = Facts(linear_in=FIRST, moves=True, drops=False, bounded=True)
