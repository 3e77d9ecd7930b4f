"""Runs benchmarks/speed.py."""

import os
import sys
from pathlib import Path

os.execv(sys.executable, [sys.executable, str(Path(__file__).parents[1] / "benchmarks/speed.py"), *sys.argv[1:]])
