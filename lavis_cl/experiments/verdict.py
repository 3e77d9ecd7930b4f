"""Scores a model on its old tests before and after a step, and says whether anything got worse."""

from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path

from lavis_cl.errors import UserError, error_context
from lavis_cl.experiments import driver
from lavis_cl.experiments.old_tests import OldTest, OldTests
from lavis_cl.metrics.predictions import Prediction, accuracy
from lavis_cl.metrics.scorers import scored
from lavis_cl.metrics.uncertainty import TaskScores, paired_interval
from lavis_cl.models.continual import ContinualModel
from lavis_cl.ranks import barrier, from_first_rank
from lavis_cl.reports.answers import Answers, ByName, Scored, question_key
from lavis_cl.runners.batches import BatchSource
from lavis_cl.runners.config import Config
from lavis_cl.runners.scoring import batching_order, predict, with_images
from lavis_cl.storage.checkpoint import Checkpoint
from lavis_cl.storage.stored_run import StoredRun
from lavis_cl.storage.verdict import Change, Verdict

_ROW_ALONE = {"run.shuffled_control": False, "run.score_experts": False}


class Examiner:
    """Asks the old tests of one checkpoint after another. The bare backbone answers only once."""

    def __init__(self, old: OldTests, config: Config) -> None:
        """`config` has the settings of the model and the device."""
        self._old, self._config = old, config
        self._first: list[StoredRun] = []
        self.bare_general: ByName = {}

    def score(self, checkpoint: Checkpoint, out: Path, is_final: bool = False) -> Scored:
        """Writes an evaluation for each test into the run's folder `out`. Only a final model gets the controls."""
        evaluations = [
            self.evaluate(test, checkpoint, out, self._first[number] if self._first else None, is_final)
            for number, test in enumerate(self._old.tests)
        ]
        self._first = self._first or evaluations
        return Scored(evaluations, self._general(checkpoint))

    def evaluate(
        self, test: OldTest, checkpoint: Checkpoint, out: Path, other: StoredRun | None = None, is_final: bool = False
    ) -> StoredRun:
        fixed = {"run.output_dir": str(out), **({} if is_final else _ROW_ALONE)}
        with error_context(f"scoring the old tasks with {checkpoint.folder}"):
            folder = driver.evaluation(self._old.config(test, checkpoint, fixed), other=other)[1]
        barrier()  # the first rank has written it
        return StoredRun(folder.path)

    def _general(self, checkpoint: Checkpoint) -> ByName:
        if not self._old.general:
            return {}
        model = driver.build_model(self._config)
        source = BatchSource(model, self._config.image_processors["eval"], self._old.cache_dir, self._config.run)
        self.bare_general = self.bare_general or self._answer_general(model, source, checkpoint)
        model.restore(checkpoint)
        return self._answer_general(model, source, checkpoint)

    def _answer_general(self, model: ContinualModel, source: BatchSource, checkpoint: Checkpoint) -> ByName:
        answer, found = partial(predict, model, decoding=model.decoding_up_to(checkpoint.answer_tokens(None))), {}
        scorers = {name: one.scorer for name, one in self._old.general.items()}
        for name, (part, _) in self._old.general.items():
            places = batching_order(part.records, model.backbone.shares_images)
            records = [part.records[row] for row in sorted(range(len(places)), key=places.__getitem__)]
            lines = with_images(source.map(answer, part.images, records, name), part.images)
            found[name] = from_first_rank(partial(scored, lines, scorers.__getitem__, checkpoint.styles, tidied=True))
        return found


def require_something_to_check(old: OldTests) -> None:
    if not old.tests and not old.general:
        reasons = "".join(f"; {name}: {reason}" for name, reason in old.skipped.items())
        raise UserError(f"--fail-if-worse needs test questions of the old tasks, and none were found{reasons}")


def judge(before: Answers, after: Answers, tasks: Collection[str], skipped: dict[str, str]) -> Verdict:
    """`tasks` are those that the model had, and still has."""
    changes = [_change(task, before.tasks.get(task, []), after.tasks.get(task, []), False) for task in tasks]
    changes += [_change(name, before.general[name], after.general[name], True) for name in after.general]
    made = [change for change in changes if change]
    unscored = (task for task in tasks if task not in {change.name for change in made if not change.is_general})
    return Verdict(changes=made, skipped=dict.fromkeys(unscored, "it has no test questions") | skipped)


def _change(name: str, before: Sequence[Prediction], after: Sequence[Prediction], is_general: bool) -> Change | None:
    earlier = {question_key(line): line for line in before}
    second = [line for line in after if question_key(line) in earlier]
    first = [earlier[question_key(line)] for line in second]
    if not second:
        return None
    _, low, high = paired_interval([TaskScores.of([second]).minus(TaskScores.of([first]))])
    if low is not None and high is not None:
        low, high = max(low, -100), min(high, 100)
    figures = {"questions": len(second), "before": accuracy(first), "after": accuracy(second), "low": low, "high": high}
    return Change.model_validate({"name": name, "is_general": is_general, **figures})
