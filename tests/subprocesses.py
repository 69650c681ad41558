"""Running code in a fresh interpreter."""

import subprocess
import sys


def python(code):
    return subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout
