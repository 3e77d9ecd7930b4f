"""Every method on the synthetic benchmark: three settings each on validation data, then the best on the test data.

python run_scripts/compare_scenes.py OUT [KEY=VALUE ...]
"""

import sys
from pathlib import Path

from lavis_cl.cli import main

PROJECT = str(Path(__file__).parents[1] / "projects/scenes/baselines.yaml")
MEMORY = "memory_size=250"
RATES = ("run.init_lr", (0.005, 0.002, 0.01))
# dual_moe_plus is left out: both routers are always right on these tasks, so its AP is that of dual_moe.
# Fixed settings -> the tuned key and its values. The first is the default, and wins a tie.
GRID: dict[str, tuple[str, tuple[float, ...]]] = {
    "vanilla": RATES,
    "joint": RATES,
    "ewc importance_samples=32": ("strength", (100, 10, 1)),
    "mas importance_samples=32": ("strength", (1, 0.1, 0.01)),
    "lwf": ("strength", (1, 3, 10)),
    f"er {MEMORY}": RATES,
    f"der {MEMORY}": ("alpha", (0.3, 1, 3)),
    f"derpp {MEMORY}": ("beta", (0.5, 1, 2)),
    f"cls_er {MEMORY}": ("stable_decay", (0.999, 0.95, 0.8)),
    f"vs {MEMORY}": ("beta", (1, 0.1, 0.01)),
    f"vqacl {MEMORY}": RATES,
    f"gab {MEMORY} max_images=250": ("generator_lr_scale", (1, 2, 4)),
    "zaf": ("momentum", (0.85, 0.7, 0.5)),
    "madq_star questions_per_task=50": ("momentum", (0.85, 0.7, 0.5)),
    "madq questions_per_task=50": ("momentum", (0.85, 0.7, 0.5)),
    "layered_lora": RATES,
    "moe_adapters experts=8 width=16": ("scale", (0.1, 0.3, 1)),
    "cl_moe rank=16 alpha=32 profile_samples=32": ("gamma", (0.7, 0.5, 0.3)),
    "dual_moe fusion_max_images=100 question_decoding.num_beams=1 question_decoding.temperature=1 "
    "router_width=64 router_steps=100": RATES,
}


def compare(folder: Path, given: list[str]) -> int:
    methods = [f"{method} {key}={','.join(map(str, values))}" for method, (key, values) in GRID.items()]
    (folder / "tuning").mkdir(parents=True, exist_ok=True)
    for answers in ("original", "disjoint"):  # both take the settings that were chosen with the original answers
        (folder / answers).mkdir(exist_ok=True)
        if not (trials := folder / answers / "tuning").exists():
            trials.symlink_to("../tuning")
        runs = ["--methods", *methods, "--seeds", "0", "1", "2", "--while-tuning", "datasets.scenes.answers=original"]
        options = ["--options", *given, f"datasets.scenes.answers={answers}"]
        if status := main(["tune", "--cfg-path", PROJECT, "--out", str(folder / answers), *runs, *options]):
            return status
    return 0


if __name__ == "__main__":
    sys.exit(compare(Path(sys.argv[1]), sys.argv[2:]) if len(sys.argv) > 1 else __doc__)
