"""Kills a two-rank run with SIGKILL at seeded random moments, restarts it, and compares it with an unbroken run.

Each kill gets a run of its own, from an empty cache. The last line is JSON, and the exit status is 1 if any differs.
"""

import argparse
import json
import random
import shutil
import signal
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

from faults.moments import Moment, watch
from faults.ranks import launch

from lavis_cl.models.checkpoint import Checkpoint

PROJECT = Path(__file__).parents[1] / "projects/scenes/blip2_tiny.yaml"
SMALL = (
    *("datasets.scenes.task_order=[count,location,shape]", "datasets.scenes.images_per_shard=10"),
    *("datasets.scenes.train_scenes=21", "datasets.scenes.test_scenes=7"),
    *("run.device=cpu", "run.max_epoch=2", "run.init_lr=0.01", "run.batch_size_train=4", "run.batch_size_eval=6"),
    *("run.checkpoint_steps=2", "run.shuffled_control=false", "model.lora.dropout=0.1"),
)
METHODS = {
    "dual_moe": ("router_steps=20", "router_width=16", "router_lr=0.03"),
    "er": ("memory_size=12", "reservoir=true"),  # a buffer that changes in every step
    "madq": ("questions_per_task=5",),
}


def arguments(method: str, folder: Path) -> list[str]:
    settings = [f"model.method.{setting}" for setting in (f"name={method}", *METHODS[method])]
    places = [f"run.output_dir={folder / 'run'}", f"datasets.scenes.cache_dir={folder / 'cache'}"]
    return ["train", "--cfg-path", str(PROJECT), "--options", *SMALL, *settings, *places]


def outcome(run: Path) -> dict[str, Any]:
    """All that a restart must reproduce."""
    results, checkpoint = json.loads((run / "results.json").read_text("utf-8")), Checkpoint.find(run).about
    return {
        "matrix": results["matrix"],
        "weights": checkpoint["tensors_sha256"],
        "method's state": checkpoint["method_state"],
        "training figures": [entry | {"seconds": None} for entry in results["training"]],
        "predictions": {path.name: path.read_bytes() for path in run.glob("predictions/*.jsonl")},
        "files": sorted(str(path.relative_to(run)) for path in run.rglob("*") if path.name != ".lock"),
    }


def draw_moments(trace: Path, count: int, rng: random.Random) -> list[Moment]:
    """The phases take turns. Within one, a call is drawn by its duration in the unbroken run, and then a time in it."""
    durations = defaultdict(list)
    for phase, seconds in map(json.loads, trace.read_text().splitlines()):
        durations[phase].append(seconds)
    moments = []
    for phase, _ in zip(cycle(rng.sample(sorted(durations), len(durations))), range(count), strict=False):
        (call,) = rng.choices(range(len(durations[phase])), durations[phase])
        rank = 0 if phase == "saving" else rng.randrange(2)  # only the first saves
        moments.append(Moment(rank, phase, call, rng.random() * durations[phase][call]))
    return moments


def check(method: str, kills: int, seed: int, folder: Path) -> dict[str, Any]:
    folder.mkdir()
    log = folder / "log.txt"
    if launch(2, arguments(method, folder), log, partial(watch, folder / "trace")) != [0, 0]:
        sys.exit(f"error: the unbroken run failed:\n{log.read_text()}")
    wanted, landed, faults = outcome(folder / "run"), Counter[str](), []
    for moment in draw_moments(folder / "trace", kills, random.Random(f"{seed} {method}")):
        (trial := folder / "trial").mkdir()
        command, log = arguments(method, trial), trial / "log.txt"
        codes = launch(2, command, log, partial(watch, trial / "landed", moment))
        phase = (trial / "landed").read_text() if codes[moment.rank] == -signal.SIGKILL else "missed"
        if launch(2, command, log) != [0, 0]:
            fault = f"the restart failed:\n{log.read_text()[-3000:]}"
        else:
            fault = ", ".join(f"other {key}" for key, value in outcome(trial / "run").items() if value != wanted[key])
        print(f"{method}: rank {moment.rank} killed in {phase}: {fault or 'same'}", file=sys.stderr, flush=True)
        landed[phase] += 1
        faults += [f"{moment}: {fault}"] if fault else []
        shutil.rmtree(trial)
    return {"kills": dict(landed), "faults": faults}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", default=list(METHODS), choices=METHODS)
    parser.add_argument("--kills", type=int, default=30, help="per method")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        report = {method: check(method, given.kills, given.seed, Path(folder) / method) for method in given.methods}
    print(json.dumps(report))
    return int(any(one["faults"] for one in report.values()))


if __name__ == "__main__":
    sys.exit(main())
