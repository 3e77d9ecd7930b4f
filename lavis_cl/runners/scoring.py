"""Scores the model as it stands on the held-out split, and stores the predictions."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from lavis_cl.datasets.base import COMPOSITIONAL
from lavis_cl.datasets.shards import ShardSet, StoredImage
from lavis_cl.models.continual import ContinualModel
from lavis_cl.runners.batches import BatchSource
from lavis_cl.runners.run_folder import RunFolder
from lavis_cl.seeds import stable_hash
from lavis_cl.tasks.continual_vqa import ContinualVQATask, Prediction, accuracy, routing_accuracy


def shuffle_images(images: Mapping[str, StoredImage]) -> dict[str, StoredImage]:
    """Gives every name another name's image."""
    names = sorted(images, key=partial(stable_hash, "shuffle"))
    return {name: images[names[index - 1]] for index, name in enumerate(names)}


class Scoring:
    def __init__(
        self,
        model: ContinualModel,
        task: ContinualVQATask,
        shards: Mapping[str, ShardSet],
        source: BatchSource,
        folder: RunFolder,
    ) -> None:
        self._step = partial(task.valid_step, model)
        self._shards, self._source, self._folder = shards, source, folder

    def zero_shot(self, tasks: Sequence[str]) -> dict[str, Any]:
        predictions = self._predict("zero_shot", tasks, compositional=True)
        composed = None
        if group := predictions.get(COMPOSITIONAL):
            composed = {"questions": len(group), "zero_shot": accuracy(group), "accuracy": None}
        return {"zero_shot": [accuracy(predictions[task]) for task in tasks], "compositional": composed}

    def row(self, stage: str, tasks: Sequence[str], closing: dict[str, Any] | None = None) -> tuple[list[float], Any]:
        """Accuracy and routing accuracy per task. The results in `closing` also get the final measurements."""
        predictions = self._predict(stage, tasks, compositional=closing is not None)
        if closing is not None:
            if COMPOSITIONAL in predictions:
                closing["compositional"]["accuracy"] = accuracy(predictions[COMPOSITIONAL])
            for task in tasks:
                closing["thumbnails"] |= (
                    self._folder.write_thumbnails(predictions[task], self._shards[task].images) or {}
                )
        routing = [routing_accuracy(predictions[task]) for task in tasks]
        return [accuracy(predictions[task]) for task in tasks], None if None in routing else routing

    def with_shuffled_images(self, tasks: Sequence[str]) -> list[float]:
        """The control for answers that come from the question alone."""
        predictions = self._predict("shuffled_images", tasks, shuffled=True)
        return [accuracy(predictions[task]) for task in tasks]

    def _predict(
        self, stage: str, tasks: Sequence[str], compositional: bool = False, shuffled: bool = False
    ) -> dict[str, list[Prediction]]:
        predictions = {}
        for task in [*tasks, COMPOSITIONAL] if compositional and COMPOSITIONAL in self._shards else tasks:
            shards = self._shards[task]
            images = shuffle_images(shards.images) if shuffled else shards.images
            if records := [record for record in shards.records if set(record.combines) <= set(tasks)]:
                predictions[task] = self._source.map(self._step, images, records, f"{stage}: {task}")
        self._folder.write_predictions(stage, predictions)
        return predictions
