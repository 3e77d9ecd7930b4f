"""Times one sequence of tasks twice: through lavis-cl, and through a plain implementation on LAVIS's stock calls.

A GPU gets the full-size BLIP-2 and a CPU a scaled-down one, both with random weights. The last line is JSON. The exit
status is 1 if the two sides disagree. README.md has the method.
"""

import argparse
import json
import math
import sys
import tempfile
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from processes import apart
from speed_parts import ours, workload
from speed_parts.workload import Outcome

from lavis_cl.models.devices import choose_device, choose_dtype
from lavis_cl.stack import HAS_LAVIS, needs_lavis

STAGES = ("train", "fusion", "evaluation")
# The least share of equal texts, and the largest gap in a loss. Random weights have near-ties, which rounding breaks.
TOLERANCES = {torch.float32: (0.95, 1e-3), torch.bfloat16: (0.5, 0.1)}


def overlap(first: Collection[Any], second: Collection[Any]) -> float:
    return round(len(set(first) & set(second)) / max(len(first), len(second)), 4)


def answers_by_kind(outcome: Outcome) -> dict[str, list[Any]]:
    """Kept apart, so that a fault in the few answers after a change of route cannot hide among the rest."""
    kinds = defaultdict(list)
    first_expert: dict[str, str] = {}
    for stage, id, expert, text in outcome.answers:
        if expert is None:
            kind = "zero_shot_answers"
        elif first_expert.setdefault(id, expert) != expert:
            kind = "rerouted_answers"
        else:
            kind = "first_experts_answers" if expert == next(iter(workload.TASKS)) else "later_experts_answers"
        kinds[kind].append((stage, id, expert, text))
    return kinds


def agreement(mine: Outcome, theirs: Outcome) -> tuple[dict[str, float], dict[str, float]]:
    """The shares of equal texts, and the largest gaps between numbers."""
    my_answers, their_answers = answers_by_kind(mine), answers_by_kind(theirs)
    shares = {
        **{kind: overlap(my_answers[kind], their_answers[kind]) for kind in my_answers | their_answers},
        "generated_questions": overlap(mine.generated, theirs.generated),
        "fused_samples": overlap(mine.fused, theirs.fused),
    }
    both = mine.generated.keys() & theirs.generated.keys()
    gaps = {
        "loss": max(abs(a - b) for a, b in zip(mine.losses, theirs.losses, strict=True)),
        "confidence": max((abs(mine.generated[key] - theirs.generated[key]) for key in both), default=math.inf),
    }
    return shares, gaps


def seconds(outcome: Outcome, test_per_train: float) -> dict[str, float]:
    """The test set is oversized, to fill batches. In `total`, evaluation weighs only as much as it does in VQACL."""
    excess = outcome.seconds["evaluation"] * (1 - workload.TEST_QUESTIONS / workload.TRAIN_QUESTIONS / test_per_train)
    return {stage: outcome.seconds[stage] for stage in STAGES} | {"total": outcome.seconds["all"] - excess}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train-images", type=int, default=100)
    parser.add_argument("--test-images", type=int, default=60)
    parser.add_argument("--tasks", type=int, default=10, choices=range(2, 11), metavar="2..10")
    parser.add_argument("--device", default="auto", choices=["auto", "cpu", "cuda"])
    parser.add_argument("--precision", default="auto", choices=["auto", "fp32", "bf16"])
    given = parser.parse_args()
    if not HAS_LAVIS:
        parser.error(str(needs_lavis("the side that we are compared with")))
    from speed_parts import plain

    if min(given.train_images, given.test_images) < 1:
        parser.error("each split needs at least one image")
    device = choose_device(given.device)
    dtype = choose_dtype(given.precision, device)

    with tempfile.TemporaryDirectory() as folder:
        workload.write(Path(folder), given.train_images, given.test_images, given.tasks, device.type == "cuda")
        work = workload.Workload(Path(folder), [f"run.device={given.device}", f"run.precision={given.precision}"])
        mine, handover = apart(ours.run, work)
        theirs = apart(plain.run, work, handover)

    counts = {split: sum(map(len, handover.records[split].values())) for split in ("train", "test")}
    times = {side: seconds(o, counts["test"] / counts["train"]) for side, o in (("ours", mine), ("plain", theirs))}
    shares, gaps = agreement(mine, theirs)
    least_share, largest_gap = TOLERANCES[dtype]
    agree = all(share >= least_share for share in shares.values()) and all(gap <= largest_gap for gap in gaps.values())
    if not agree:
        print("error: the two sides disagree, so their times cannot be compared", file=sys.stderr)
    trained = (counts["train"] + len(mine.fused)) * workload.EPOCHS
    report = {
        **{stage: round(times["plain"][stage] / times["ours"][stage], 2) for stage in times["ours"]},
        "peak_gb": {"ours": mine.peak_gb, "plain": theirs.peak_gb},
        "seconds": {side: {stage: round(s, 1) for stage, s in stages.items()} for side, stages in times.items()},
        "our_training_samples_per_second": round(trained / times["ours"]["train"], 1),
        "our_hours_at_vqacl_size": round(times["ours"]["total"] / counts["train"] * workload.TRAIN_QUESTIONS / 3600, 1),
        "agreement": {"passed": agree, "equal": shares, "largest_gap": gaps},
        "work": {
            "questions": counts | {"generated": len(mine.generated), "fused": len(mine.fused)},
            "router_accuracy": round(handover.router_accuracy, 1),
            "answers": {kind: len(answers) for kind, answers in answers_by_kind(mine).items()},
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
            "precision": str(dtype).removeprefix("torch."),
            "threads": torch.get_num_threads(),
        },
    }
    print(json.dumps(report))
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
