"""Projects a run's time. The method's own hooks run on all records, but of each pass and each task's training only the
first few batches are computed, and the rest are counted."""

import math
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

import torch
from torch import Tensor

from lavis_cl.datasets.records import Record, Sample
from lavis_cl.datasets.unlabelled import UNLABELLED
from lavis_cl.methods.base import Batch, Step
from lavis_cl.methods.experts import promises_final_experts
from lavis_cl.metrics.tally import COMPOSITIONAL
from lavis_cl.models.continual import ContinualModel
from lavis_cl.planning.workload import Part, Workload
from lavis_cl.runners.batch_sizes import EVAL, TRAIN
from lavis_cl.runners.batches import BatchSource, batch_sources, chunks
from lavis_cl.runners.experiment import Experiment
from lavis_cl.runners.optimization import Objective, build_optimizer, fit_batch_size
from lavis_cl.runners.reading import Images
from lavis_cl.runners.scoring import batching_order, predict
from lavis_cl.runners.task_data import CurrentTask

T = TypeVar("T")
SECONDS_PER_TRIAL = 1.0  # no further batch of a pass is begun after this
MOST_BATCHES = 12
PHASES = ("images", "methods", "training", "scoring")


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


class Rehearsal:
    def __init__(
        self, experiment: Experiment, work: Workload, model: ContinualModel, scratch: Path, cached: float
    ) -> None:
        """`cached` is the share of the images that the feature cache has room for."""
        self.seconds: dict[str, float] = dict.fromkeys(PHASES, 0.0)  # of one rank's share
        self.steps = 0
        self.sources = batch_sources(model, experiment.image_processors, scratch, experiment.run)
        self._work, self._model, self._run, self._cached = work, model, experiment.run, cached
        self._encoding: dict[int, tuple[float, int]] = defaultdict(lambda: (0.0, 0))  # by source: seconds, and images
        self._seen: set[tuple[int, str]] = set()
        self._uses: dict[int, float] = defaultdict(float)  # by source: the images of all batches
        self._spent = 0.0  # on trials, which so can be told from the rest of a hook
        sizes = self.sources["eval"].sizes.sizes
        sizes[TRAIN] = min(sizes[TRAIN], math.ceil(self._run.step_size(work.ranks) / work.ranks))
        self._score([*work.of(self._run.eval_split), *work.of(COMPOSITIONAL)])

    def learn(self, tasks: Sequence[str]) -> None:
        """Learns and scores the tasks that the model has just added."""
        model, work = self._model, self._work
        unlabelled = [Sample(r, part.images[r.image]) for part in work.of(UNLABELLED) for r in part.records]
        current = _RehearsedTask(" + ".join(tasks), work.of("train", tasks), unlabelled, model, self.sources)
        current.rehearsal = self
        with self._hook():
            records = model.method.begin_task(current)
        self._train(current, records, work.steps(tasks, records))
        with self._hook():
            model.method.end_task(current)
        is_final = promises_final_experts(model.method)
        self._score(work.of(self._run.eval_split, tasks if is_final else model.method.tasks))

    def finish(self) -> None:
        """The finished model's measurements, and the image encoder's work."""
        tests, compositional = self._work.of(self._run.eval_split), self._work.of(COMPOSITIONAL)
        self._score(compositional + tests * self._run.shuffled_control)
        if self._run.score_experts and self._model.method.has_experts:
            experts, known = len(self._model.method.tasks), promises_final_experts(self._model.method)
            self._score(tests, experts - known, expert=0)
            self._score(compositional, experts, expert=0)
        for key, source in {id(source): source for source in self.sources.values()}.items():
            seconds, images = self._encoding[key]
            once = self._cached if source.caches else 0.0
            count = once * len(self._work.images) + (1 - once) * self._uses[key]
            self.seconds["images"] += seconds / max(1, images) * count / self._work.ranks

    def sampled_map(
        self,
        function: Callable[[Batch], list[T]],
        images: Images,
        records: Sequence[Record],
        phase: str,
        times: float = 1,
    ) -> list[T]:
        """What the first batches give, repeated for the others."""
        source, results = self.sources["eval"], list[T]()

        def run(batch: Batch) -> None:
            with torch.no_grad(), source.sizes.advising(EVAL):
                results.extend(function(batch))

        if source.sizes.is_auto(EVAL):
            source.map(function, images, records[: source.sizes[EVAL]], phase)  # finds the size
        batches = chunks(records, source.sizes[EVAL])
        done = self._trial(
            source, images, random.Random(0).sample(batches, len(batches)), run, phase, times * len(records)
        )
        return list(islice(cycle(results), math.ceil(len(results) * len(records) / max(1, done))))

    def _score(self, parts: Sequence[Part], times: float = 1, expert: int | None = None) -> None:
        for part in parts:
            places = batching_order(part.records, self._model.backbone.shares_images)
            records = [part.records[row] for row in sorted(range(len(places)), key=places.__getitem__)]
            self.sampled_map(partial(predict, self._model, expert=expert), part.images, records, "scoring", times)

    def _train(self, task: CurrentTask, records: Sequence[Record], steps: int) -> None:
        model, source = self._model.train(), self.sources["train"]
        fit_batch_size(model, task, source.sizes, records)
        optimizer = build_optimizer(model, self._run)
        objective, taken = Objective(model, optimizer), iter(range(1, MOST_BATCHES + 1))

        def step(batch: Batch) -> None:
            notes = []
            for update in range(len(model.method.updates())):
                with source.sizes.advising(TRAIN):
                    notes += objective.backward([(source.with_targets(batch), 1.0)], update)[1]
                optimizer.step()
                optimizer.zero_grad()
            with torch.no_grad():
                model.method.after_step(Step(batch.records, notes, next(taken), max(steps, MOST_BATCHES)))

        batches = chunks(random.Random(0).sample(records, len(records)), source.sizes[TRAIN])
        self._trial(source, task.images, batches, step, "training", self._run.max_epoch * len(records))
        self.steps += steps
        model.eval()

    def _trial(
        self,
        source: BatchSource,
        images: Images,
        batches: Sequence[Sequence[Record]],
        work: Callable[[Batch], None],
        phase: str,
        total: float,
    ) -> int:
        """Adds to the phase what `total` records will take. Returns how many were tried."""
        began, rates, done = _now(), list[float](), 0
        for records in batches[:MOST_BATCHES]:
            samples = [Sample(record, images[record.image]) for record in records]
            loading, batch = self._load(source, samples)
            started = _now()
            work(batch)
            rates.append((_now() - started + loading) / len(records))
            done += len(records)
            if sum(rates) / len(rates) * done > SECONDS_PER_TRIAL * (3 if len(rates) == 1 else 1):
                break  # a first batch also warms the device up, so it stands alone only if it is long
        if rates:
            self.seconds[phase] += median(rates[1:] or rates) * total / self._work.ranks
            self._uses[id(source)] += total * len({record.image for record in batches[0]}) / len(batches[0])
        self._spent += _now() - began
        return done

    def _load(self, source: BatchSource, samples: Sequence[Sample]) -> tuple[float, Batch]:
        """Notes the time that new images take. Returns that of reading the batch from the cache."""
        keys = {(id(source), sample.image.sha256) for sample in samples}
        started, batch, encoded = _now(), source.fetch(samples), _now()
        seconds, count = self._encoding[id(source)]
        if new := keys - self._seen if source.caches else keys:
            self._encoding[id(source)] = (seconds + encoded - started, count + len(new))
        self._seen |= keys
        if not source.caches or self._run.num_workers:
            return 0.0, batch
        batch = source.fetch(samples)
        return _now() - encoded, batch

    @contextmanager
    def _hook(self) -> Iterator[None]:
        """What a hook does outside its passes, such as fitting a router, runs in full."""
        started = _now() - self._spent
        yield
        self.seconds["methods"] += _now() - self._spent - started

    def sampled_gradient(
        self, measure: Callable[[Sequence[Record]], Tensor], task: CurrentTask, records: Sequence[Record]
    ) -> Tensor:
        found: list[Tensor] = []
        batches = chunks(records, 1)
        self._trial(
            self.sources["eval"],
            task.images,
            batches,
            lambda b: found.append(measure(b.records)),
            "methods",
            len(records),
        )
        return found[0]


class _RehearsedTask(CurrentTask):
    rehearsal: Rehearsal

    def map(self, function: Callable[[Batch], list[T]], records: Sequence[Record], description: str) -> list[T]:
        return self.rehearsal.sampled_map(self._model.autocast()(function), self.images, records, "methods")

    def mean_gradient(self, objective: Any, parameters: Any, records: Sequence[Record], measure: Any) -> Tensor:
        whole = super().mean_gradient
        return self.rehearsal.sampled_gradient(lambda few: whole(objective, parameters, few, measure), self, records)
