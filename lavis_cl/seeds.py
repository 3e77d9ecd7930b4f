"""Random choices that depend only on what they are for, never on what ran before."""

import hashlib
import json
import random

import numpy as np
import torch


def stable_hash(*parts: str | int) -> int:
    """A 63-bit number that is the same in every process and on every machine."""
    return int.from_bytes(hashlib.sha256(json.dumps(parts).encode()).digest()[:8], "big") >> 1


def seed_everything(*parts: str | int) -> None:
    seed = stable_hash(*parts)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
