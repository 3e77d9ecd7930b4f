"""The two sides of `speed_vlm.py`, and the work that both do."""
