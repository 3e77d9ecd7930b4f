"""Does learning suffer when the Q-Former runs in bf16? Trains the tiny BLIP-2 three ways, with small updates.

The last line is JSON, with means over the seeds. It trains on the synthetic task `count`, and scores
validation questions. Products in bf16 are summed in fp32 and then rounded, as on a GPU.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import fmean

from bf16 import Emulation

from lavis_cl.experiments import driver
from lavis_cl.experiments.loading import load_config

PROJECT = Path(__file__).parents[1] / "projects/scenes/blip2_tiny.yaml"
WAYS = {
    "fp32": ["run.precision=fp32"],
    "bf16": ["run.precision=bf16", "model.qformer_fp32=false"],
    "bf16, Q-Former in fp32": ["run.precision=bf16"],
}
SHARED = [
    *("model.lora.rank=64", "model.lora.scale=0.1", "model.lora.dropout=0.1", "model.method.name=vanilla"),
    *("datasets.scenes.task_order=[count]", "run.eval_split=val", "run.shuffled_control=false"),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-5, 3e-4])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    args, means = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as folder, Emulation():
        for rate in args.rates:
            for way, options in WAYS.items():
                runs = []
                for seed in args.seeds:
                    own = [f"run.init_lr={rate}", f"run.seed={seed}", f"run.output_dir={folder}/{rate} {way} {seed}"]
                    runs.append(driver.train(load_config(PROJECT, [*SHARED, *options, *own])))
                losses = [run.training[0].epoch_losses for run in runs]
                means[f"rate {rate:g}, {way}"] = {
                    "fall_of_loss": round(fmean(epochs[0] - epochs[-1] for epochs in losses), 4),
                    "last_loss": round(fmean(epochs[-1] for epochs in losses), 4),
                    "accuracy": round(fmean(run.matrix[0][0] for run in runs), 2),
                }
    print(json.dumps(means))


if __name__ == "__main__":
    main()
