from typing import Any


def outside_compiler(f: Any) -> Any:
    return f
