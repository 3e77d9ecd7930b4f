"""The parts of `check_kills.py`."""
