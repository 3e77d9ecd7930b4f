"""Times sequential LoRA on a Hugging Face model through lavis-cl, and through TRL, peft and `generate`.

The last line is JSON. It needs the current stack and the extra `test`. README.md describes the method.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from processes import apart
from speed_vlm_parts import ours, plain
from speed_vlm_parts.counting import peak_rate
from speed_vlm_parts.workload import BATCH_SIZE, Workload, write_workload

PHASES = ("train", "evaluation", "total")
LIMITS = {"fp32": (0.01, 0.95), "bf16": (0.2, 0.5)}  # the largest gap between losses; the least share of equal answers


def compare(work: Workload) -> dict[str, Any]:
    mine = apart(ours.run, work)
    theirs = apart(plain.run, work, mine.batches)
    text_only = apart(ours.run, work, True)
    sides, rate = {"plain": theirs, "ours": mine, "text_only": text_only}, peak_rate(work.device, work.precision)
    gap = max(abs(a - b) for a, b in zip(mine.losses, theirs.losses, strict=True))
    equal = sum(mine.answers[key] == text for key, text in theirs.answers.items())
    most_gap, least_share = LIMITS[work.precision]
    return {
        **{phase: round(theirs.seconds[phase] / mine.seconds[phase], 2) for phase in PHASES},
        "train_text_only": round(theirs.seconds["train"] / text_only.seconds["train"], 2),
        "seconds": {name: side.seconds for name, side in sides.items()},
        "activations_gb": {name: round(max(side.activations) / 1e9, 4) for name, side in sides.items()},
        "peak_memory_gb": {name: side.peak_memory_gb for name, side in sides.items()},
        "peak_gflops": round(rate / 1e9),
        "share_of_peak": {
            name: round(sum(side.products) / side.seconds["train"] / rate, 2) for name, side in sides.items()
        },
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
    parser.add_argument("--questions-per-image", type=float, default=1.0, help="VQA v2 has 5.4")
    parser.add_argument("--across-tasks", action="store_true", help="spreads an image's questions over the tasks")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--precision", choices=list(LIMITS), help="by default fp32 on a CPU, and bf16 on a GPU")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()
    if args.train > BATCH_SIZE and args.train % BATCH_SIZE:
        parser.error(f"--train must be a multiple of {BATCH_SIZE}, so that both sides take the same steps")
    if args.questions_per_image < 1:
        parser.error("--questions-per-image must be at least 1")
    args.precision = args.precision or ("fp32" if args.device == "cpu" else "bf16")
    with tempfile.TemporaryDirectory() as folder:
        sizes = args.train, args.test, args.questions_per_image, args.epochs
        work = write_workload(Path(folder), args.model, *sizes, args.device, args.precision, args.across_tasks)
        result = compare(work)
    print(json.dumps({"settings": vars(args)} | result))
    return 0 if result["agree"] else 1


if __name__ == "__main__":
    sys.exit(main())
