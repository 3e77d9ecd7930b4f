"""Times sequential LoRA on a Hugging Face model twice: through lavis-cl, and through `Trainer`, peft and `generate`.

The last line is JSON. It needs the current stack. docs/speed.md describes the method.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from processes import apart
from speed_vlm_parts import ours, plain
from speed_vlm_parts.workload import BATCH_SIZE, Workload, write_workload

PHASES = ("train", "evaluation", "total")
LIMITS = {"fp32": (0.01, 0.95), "bf16": (0.2, 0.5)}  # the largest gap between losses; the least share of equal answers


def compare(work: Workload) -> dict[str, Any]:
    mine = apart(ours.run, work)
    theirs = apart(plain.run, work, mine.batches)
    gap = max(abs(a - b) for a, b in zip(mine.losses, theirs.losses, strict=True))
    equal = sum(mine.answers[key] == text for key, text in theirs.answers.items())
    most_gap, least_share = LIMITS[work.precision]
    return {
        **{phase: round(theirs.seconds[phase] / mine.seconds[phase], 2) for phase in PHASES},
        "seconds": {"plain": theirs.seconds, "ours": mine.seconds},
        "peak_memory_gb": {"plain": theirs.peak_memory_gb, "ours": mine.peak_memory_gb},
        "largest_loss_gap": gap,
        "equal_answers": [equal, len(mine.answers)],
        "agree": gap <= most_gap and equal >= least_share * len(mine.answers),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", choices=["smolvlm", "llava"], default="smolvlm", help="llava is scaled down, and random"
    )
    parser.add_argument("--train", type=int, default=16, help="questions per task")
    parser.add_argument("--test", type=int, default=9, help="questions per task")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda computes in bf16")
    args = parser.parse_args()
    if args.train > BATCH_SIZE and args.train % BATCH_SIZE:
        parser.error(f"--train must be a multiple of {BATCH_SIZE}, so that both sides take the same steps")
    with tempfile.TemporaryDirectory() as folder:
        result = compare(write_workload(Path(folder), args.model, args.train, args.test, args.epochs, args.device))
    print(json.dumps({"model": args.model, "device": args.device} | result))
    return 0 if result["agree"] else 1


if __name__ == "__main__":
    sys.exit(main())
