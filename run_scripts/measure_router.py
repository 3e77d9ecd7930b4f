"""Runs benchmarks/router.py."""

import os
import sys
from pathlib import Path

os.execv(sys.executable, [sys.executable, str(Path(__file__).parents[1] / "benchmarks/router.py"), *sys.argv[1:]])
