"""Turns lists of records into batches of image features."""

import random
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from lavis_cl.backbones.base import BackboneSettings
from lavis_cl.backbones.features import Features, OfOneImage, stack
from lavis_cl.config.roles import BINDING, role_of
from lavis_cl.config.run import RunSettings
from lavis_cl.datasets.images import decode_image
from lavis_cl.datasets.processors import OWN, RESIZE
from lavis_cl.datasets.records import ImageFile, Record, Sample
from lavis_cl.errors import UserError
from lavis_cl.methods.base import Batch
from lavis_cl.models.continual import ContinualModel
from lavis_cl.progress import progress
from lavis_cl.ranks import gather, get_rank, get_world_size
from lavis_cl.runners.stopping import outlive_sigterm
from lavis_cl.seeds import seed_everything, seeded
from lavis_cl.stack import HAS_LAVIS
from lavis_cl.storage.feature_cache import FeatureCache
from lavis_cl.storage.journal import Journal

T = TypeVar("T")
Images = Mapping[str, ImageFile]
_Read = tuple[dict[str, OfOneImage], dict[str, OfOneImage]] | UserError
ROUND_BATCHES = 64  # per rank, between two entries of a journal


def chunks(items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _image_settings(model: ContinualModel) -> dict[str, Any]:
    """The backbone's own keys that bind a checkpoint, since any of them may shape the features."""
    if processor := model.backbone.own_processor:  # which knows better
        return processor.describe()
    section, roles = asdict(model.settings.backbone), model.settings.roles
    own = section.keys() - {field.name for field in fields(BackboneSettings)}
    return {key: section[key] for key in own if role_of(f"model.{key}", roles) == BINDING}


class _Reading(Dataset[Any]):
    """The workers' share. Per batch and distinct image: its cached features, or else its pixels."""

    def __init__(
        self, images: Images, batches: Sequence[Sequence[Record]], transform: Any, cache: FeatureCache | None, seed: int
    ) -> None:
        self.images, self.batches, self.transform, self.cache, self.seed = images, batches, transform, cache, seed

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, index: int) -> _Read:
        features, pixels = {}, {}
        for name in dict.fromkeys(record.image for record in self.batches[index]):
            if self.cache and (cached := self.cache.get(self.images[name].sha256)) is not None:
                features[name] = cached
                continue
            try:
                with seeded(self.seed, index, name):  # so that augmentation does not depend on the workers
                    pixels[name] = self._process(name)
            except UserError as error:
                return error  # raised in a worker, it would arrive wrapped in a traceback
        return features, pixels

    def _process(self, name: str) -> OfOneImage:
        image = decode_image(self.images[name].read(), name)
        try:
            return self.transform(image)
        except ValueError as error:  # Qwen-VL's refuses a very long and thin image
            raise UserError(f"the model's processor cannot take the image {name}: {error}") from None


class BatchSource:
    def __init__(self, model: ContinualModel, processor: dict[str, Any], cache_dir: Path, run: RunSettings) -> None:
        self._model = model
        self._run = run
        self._transform = model.image_processor(processor)
        self._cache = None
        is_fixed = processor["name"] in (RESIZE, OWN) and not model.backbone.features_are_pixels
        if is_fixed and run.feature_cache_gb > 0:
            origin: dict[str, object] = {
                "weights": model.backbone.fingerprint,
                "settings": _image_settings(model),
                "processor": processor,
                "arithmetic": [model.device.type, str(model.dtype), HAS_LAVIS],
                "code": model.backbone_info.file_sha256,
            }
            self._cache = FeatureCache(cache_dir / "features", origin, run.feature_cache_gb)

    def load(
        self, images: Images, batches: Sequence[Sequence[Record]], numbers: Sequence[int] | None = None
    ) -> Generator[Batch, None, None]:
        """The batches with these numbers, or all. They depend neither on the workers nor on the batches left out."""
        numbers = range(len(batches)) if numbers is None else numbers
        loader = DataLoader(
            _Reading(images, batches, self._transform, self._cache, torch.initial_seed()),
            batch_size=None,
            sampler=numbers,
            num_workers=self._run.num_workers if numbers else 0,
            worker_init_fn=outlive_sigterm,
            generator=torch.Generator(),  # or starting the loader would draw from the global one
        )
        return (
            Batch(self._features(images, batches[number], item), list(batches[number]))
            for number, item in zip(numbers, loader, strict=True)
        )

    def fetch(self, samples: Sequence[Sample]) -> Batch:
        """One batch, read by this process. Its samples may come from data sets whose images share names."""
        images = {sample.image.sha256: sample.image for sample in samples}
        by_hash = [replace(sample.record, image=sample.image.sha256) for sample in samples]
        item = _Reading(images, [by_hash], self._transform, self._cache, random.getrandbits(63))[0]
        return Batch(self._features(images, by_hash, item), [sample.record for sample in samples])

    def with_targets(self, batch: Batch) -> Batch:
        """Applies `run.target_rule` to a batch for training."""
        if self._run.target_rule == "most_frequent":
            return batch
        return Batch(batch.features, [record.with_drawn_target() for record in batch.records])

    @torch.no_grad()
    def map(
        self,
        function: Callable[[Batch], list[T]],
        images: Images,
        records: Sequence[Record],
        label: str,
        journal: Journal | None = None,
    ) -> list[T]:
        """One result per record. Ranks take whole batches in turn, and each batch has its own seed, so every record is
        handled exactly once, and the results depend neither on the number of ranks nor on what the journal held."""
        seed, rank, ranks = random.getrandbits(63), get_rank(), get_world_size()
        batches = chunks(records, self._run.batch_size_eval)
        done = journal.begin_pass(label, [(r.id, r.image, r.question) for r in records]) if journal else []
        left = range(len(done), len(batches))
        mine = left[rank::ranks]
        with closing(self.load(images, batches, mine)) as loaded, progress(total=len(mine), desc=label) as bar:
            for numbers in chunks(left, ROUND_BATCHES * ranks):
                results = {}
                for number in numbers[rank::ranks]:
                    batch = next(loaded)
                    seed_everything(seed, number)
                    results[number] = function(batch)
                    bar.update()
                results = {number: values for share in gather(results) for number, values in share.items()}
                done += [results[number] for number in numbers]
                if journal:
                    journal.add(numbers[0], done[numbers[0] :])
        seed_everything(seed, "done")
        return [value for values in done for value in values]

    def _features(self, images: Images, records: Sequence[Record], item: _Read) -> Features:
        if isinstance(item, UserError):
            raise item
        features = {name: self._model.on_device(one) for name, one in (item[0] | self._encode(images, item[1])).items()}
        return stack([features[record.image] for record in records])

    def _encode(self, images: Images, pixels: dict[str, OfOneImage]) -> dict[str, OfOneImage]:
        features = {}
        if self._cache:  # workers read ahead, so some have been encoded since
            features = {name: f for name in pixels if (f := self._cache.get(images[name].sha256)) is not None}
        # On a CPU, one at a time costs little and gives the same bits whichever run fills the cache.
        size = 1 if self._model.device.type == "cpu" else self._run.batch_size_eval
        for names in chunks([name for name in pixels if name not in features], size):
            encoded = self._model.encode_each([pixels[name] for name in names])
            for name, value in zip(names, encoded, strict=True):
                features[name] = value
                if self._cache:
                    self._cache.put(images[name].sha256, value)
        return features
