"""`lavis-cl learn`: adds the tasks of a user's file to a finished run, and scores the old tasks before and after."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lavis_cl.errors import UserError
from lavis_cl.models.checkpoint import Checkpoint
from lavis_cl.reports.stored import StoredRun
from lavis_cl.runners import commands
from lavis_cl.runners.config import ContinualConfig
from lavis_cl.runners.devices import barrier, choose_device, process_group

# What the new data's section takes over from the old run's.
_CARRIED = ("vis_processor", "unlabelled", "cache_dir", "encoding")
Results = dict[str, Any]


@dataclass
class Lesson:
    train: Path
    test: Path | None = None
    task: str | None = None  # for files that have no `task` column
    images: Path | None = None  # by default, they are beside each file
    old_tests: Sequence[Path] = ()
    old_benchmarks: bool = False  # whether to score the test sets that the old run itself was scored on


def learn(
    run: Path, lesson: Lesson, out: Path, options: Sequence[str] = ()
) -> tuple[Results, list[tuple[Results, Results]]]:
    """With the old run's settings, except for `options`. The old run is only read.

    Returns the new run's results, and for each old test set its evaluations before and after.
    """
    base = Checkpoint.find(run)
    if base.run_folder.samefile(run):
        StoredRun.finished(run)
    project = base.project()
    (stored,) = project["datasets"].values()
    carried = {key: stored[key] for key in _CARRIED if key in stored}
    split = "test" if lesson.test else "train"
    files = _files(lesson, train_file=lesson.train, test_file=lesson.test) | {"task": lesson.task}
    project["run"] |= {"continue_from": str(base.folder), "output_dir": str(out), "eval_split": split}
    config = ContinualConfig(project | {"datasets": {"custom": carried | files}}, options)

    sections = [{"custom": carried | _files(lesson, test_file=file)} for file in lesson.old_tests]
    if lesson.old_benchmarks:
        sections += [earlier["datasets"] for earlier in base.lineage if earlier["split"] != "train"]
    shared = [option for option in options if not option.startswith("datasets.")]

    def scoring(datasets: dict[str, Any], checkpoint: Path) -> ContinualConfig:
        scored = [f"model.checkpoint={checkpoint}", f"run.output_dir={out}", "run.eval_split=test"]
        return ContinualConfig(project | {"datasets": datasets}, [*shared, *scored])

    commands.training_data(config)  # its faults show before anything is scored
    with process_group(choose_device(config.run.device)):
        before = [commands.evaluate(scoring(datasets, base.folder)) for datasets in sections]
        results = commands.train(config)
        barrier()
        after = [commands.evaluate(scoring(datasets, out)) for datasets in sections]
    return results, list(zip(before, after, strict=True))


def _files(lesson: Lesson, **files: Path | None) -> dict[str, str]:
    """The keys of the `custom` benchmark that name these files."""
    given = {key: path.absolute() for key, path in files.items() if path}
    for path in given.values():
        if not path.is_file():
            raise UserError(f"{path} is not a file")
    section = {"root": next(iter(given.values())).parent, "images": lesson.images.absolute() if lesson.images else "."}
    return {key: str(value) for key, value in (section | given).items()}
