"""Counts the work that Python does for a GPU in `projects/vqacl/blip2_flant5xl_fast.yaml`. It needs no GPU.

The model has BLIP-2's full depth and a tiny width, which leaves the number of operations as it is. The batches are
those that fit one 80 GB GPU by the full-size shapes. With `--model llava`, it counts a step of
`projects/ucit/llava_7b.yaml`. The last line is JSON. README.md describes the method.
"""

import argparse
import json
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from bf16 import emulated
from omegaconf import OmegaConf
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from lavis_cl.experiments import driver
from lavis_cl.experiments.loading import load_config
from lavis_cl.runners.batch_sizes import EVAL, LARGEST_EVAL, SPARE, TRAIN
from lavis_cl.runners.training import Training

FAST = Path(__file__).parents[1] / "projects/vqacl/blip2_flant5xl_fast.yaml"
UCIT, LLAVA_LAYERS = Path(__file__).parents[1] / "projects/ucit/llava_7b.yaml", 32
TINY = {
    "model_type": "random_flant5xl",
    "t5_model": "lavis_cl:assets/tiny/t5",
    "vit_config": {"embed_dim": 8, "depth": 1, "num_heads": 1, "patch_size": 112},  # its features are cached
    "qformer_config": {"hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8},
    "t5_config": {"vocab_size": 512, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_heads": 2},
    "lora": {"rank": 2},
    "method": {"router_steps": 1},
}
# Flan-T5-XL, and the lengths of VQA v2's longer questions in tokens
LAYERS, WIDTH, FEED_FORWARD, HEADS, VOCABULARY, QUERIES, PROMPT, TARGET = 24, 2048, 5120, 32, 32128, 32, 30, 20
RESIDENT_GB = 9.5  # the frozen weights, twenty adapters and the optimiser
# Each makes the host wait: it returns a number, or a tensor whose shape depends on the values.
WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "unique_consecutive", "bincount"}
TO_THE_HOST = {"tolist", "numpy", "__array__"}


def sizes_that_fit(gpu_gb: float, step_size: int, beams: int, new_tokens: int) -> dict[str, int]:
    room, source = (gpu_gb * (1 - SPARE) - RESIDENT_GB) * 1e9, QUERIES + PROMPT
    kept = 24 * WIDTH + 6 * FEED_FORWARD  # bytes per token and layer: two norms, attention, and the gated layers
    per_target = LAYERS * (kept + 8 * WIDTH + 4 * HEADS * WIDTH) + 10 * VOCABULARY
    qformer = 12 * (QUERIES * 30 * 768 + 257 * 768) * 4
    training = 2 * (source * LAYERS * kept + TARGET * per_target + qformer)  # to answer, and to ask
    caches = 2 * 2 * LAYERS * WIDTH * (source + beams * new_tokens)
    writing = caches + 4 * 4 * beams * VOCABULARY + 10 * new_tokens * VOCABULARY + qformer
    return {TRAIN: min(step_size, int(room / training)), EVAL: min(LARGEST_EVAL["cuda"], int(room / writing))}


@dataclass
class Count:
    operations: int = 0
    views: int = 0  # which only describe a tensor anew, and give the device nothing to do
    waits: int = 0
    calls: int = 0
    samples: int = 0


class _Operations(TorchDispatchMode):
    def __init__(self, count: Count) -> None:
        super().__init__()
        self._count = count

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name = function.overloadpacket.__name__
        by_mask = name == "index" and any(index is not None and index.dtype == torch.bool for index in arguments[1])
        self._count.operations += not function.is_view
        self._count.views += function.is_view
        self._count.waits += name in WAITING or by_mask
        return emulated(function, arguments, keywords or {})


class _Reads(TorchFunctionMode):
    def __init__(self, count: Count) -> None:
        super().__init__()
        self._count = count

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        self._count.waits += getattr(function, "__name__", "") in TO_THE_HOST
        return function(*arguments, **(keywords or {}))


@contextmanager
def counting(count: Count) -> Iterator[None]:
    with _Operations(count), _Reads(count):
        yield


class _Done(Exception):
    """All has been counted."""


def counted(function: Callable[..., Any], count: Count, samples: Callable[..., int], skip: int = 0) -> Any:
    """Counts one call, after `skip` others, and ends the run."""

    def call(*arguments: Any) -> Any:
        count.calls += 1
        if count.calls <= skip:
            return function(*arguments)
        count.samples = samples(*arguments)
        with counting(count):
            function(*arguments)
        raise _Done

    return call


def second_step(runner: Any) -> Count:
    """Without the loading of its batches. The first step also makes the optimiser's state."""
    count = Count()
    step = counted(Training._step, count, lambda *given: sum(len(batch) for batch, _ in given[2]()), skip=1)
    with patch.object(Training, "_step", step), suppress(_Done):
        runner.train()
    return count


def measure_llava(folder: Path, changes: list[str]) -> Count:
    """A step of 16 samples, each with an image of its own that the model has not read before."""
    from lavis_cl.backbones.transformers.vlm.small_llava import llava_parts, transformer, write_random

    vision = transformer(8, 8, 2, 1) | {"image_size": 32, "patch_size": 16}
    model = write_random(folder / "llava", *llava_parts([], transformer(8, 8, LLAVA_LAYERS, 2), vision))
    project: Any = OmegaConf.merge(
        OmegaConf.load(UCIT), {"model": model | {"chat_template": "own", "random_weights": True}}
    )
    project.run.update(output_dir=str(folder / "run"), device="cpu", precision="bf16", num_workers=0)
    project.run.update(global_batch_size=16, batch_size_train=16, batch_size_eval=16)
    project.model.update(lora={"rank": 2}, decoding={"max_new_tokens": 1})
    scenes = {"task_order": ["shape"], "train_scenes": 48, "test_scenes": 1}
    project.datasets = {"scenes": scenes | {"cache_dir": str(folder)}}
    experiment = load_config(project, changes)
    with driver.training_runner(experiment, driver.training_data(experiment)) as runner:
        return second_step(runner)


def measure(folder: Path, gpu_gb: float, changes: list[str]) -> tuple[dict[str, int], Count, Count]:
    project: Any = OmegaConf.merge(OmegaConf.load(FAST), {"model": TINY})
    project.run.update(output_dir=str(folder / "run"), device="cpu", precision="bf16", num_workers=0)
    scenes = {"task_order": ["shape"], "train_scenes": 2 * project.run.global_batch_size, "test_scenes": 1}
    project.datasets = {"scenes": scenes | {"cache_dir": str(folder)}}
    asked = load_config(project, changes)
    decoding = asked.model.method.question_decoding
    sizes = sizes_that_fit(gpu_gb, asked.run.step_size(1), decoding.num_beams, decoding.max_new_tokens)
    sizes |= {key: size for key in sizes if isinstance(size := getattr(asked.run, key), int)}
    experiment = load_config(project, [*changes, *(f"run.{key}={size}" for key, size in sizes.items())])

    writing = Count()
    with driver.training_runner(experiment, driver.training_data(experiment)) as runner:
        training = second_step(runner)
        model, shards = runner.model.eval(), runner.benchmark.splits["train"]["shape"]
        method: Any = model.method
        method.answer_tables.append(Counter(record.target for record in shards.records))
        write = counted(model.autocast()(lambda batch: method.write_as(0, batch.features)), writing, len)
        with suppress(_Done):
            runner.sources["eval"].map(write, shards.images, [*islice(cycle(shards.records), sizes[EVAL])], "writing")
    return sizes, training, writing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu-gb", type=float, default=80.0)
    parser.add_argument("--options", nargs="+", default=[], metavar="KEY=VALUE", help="changes to the project file")
    parser.add_argument("--model", choices=["blip2", "llava"], default="blip2", help="llava needs the current stack")
    args = parser.parse_args()
    if args.model == "llava":
        with tempfile.TemporaryDirectory() as folder:
            step = measure_llava(Path(folder), args.options)
        print(
            f"A training step of {step.samples}: {step.operations} operations, {step.views} views, {step.waits} waits."
        )
        per_sample = round(step.operations / step.samples, 1)
        print(json.dumps({"train_ops_per_sample": per_sample, "train_waits_per_step": step.waits}))
        return
    with tempfile.TemporaryDirectory() as folder:
        sizes, training, writing = measure(Path(folder), args.gpu_gb, args.options)
    print(f"Batch sizes for {args.gpu_gb:g} GB: {sizes[TRAIN]} in training, and {sizes[EVAL]} in writing questions.")
    for name, count in (("A training step", training), ("Writing a batch", writing)):
        print(f"{name} of {count.samples}: {count.operations} operations, {count.views} views, {count.waits} waits.")
    ratios = {
        "train_ops_per_sample": round(training.operations / training.samples, 1),
        "train_waits_per_step": training.waits,
        "write_ops_per_question": round(writing.operations / writing.samples, 1),
        "write_waits_per_question": round(writing.waits / writing.samples, 3),
    }
    print(json.dumps(ratios | sizes))


if __name__ == "__main__":
    main()
