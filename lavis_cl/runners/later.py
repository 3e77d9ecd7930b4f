"""`lavis-cl learn`: adds the tasks of a user's file to a finished run, and scores the old tasks before and after."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from lavis_cl.errors import UserError, located
from lavis_cl.models.checkpoint import Checkpoint
from lavis_cl.runners import commands
from lavis_cl.runners.config import ContinualConfig
from lavis_cl.runners.devices import barrier, choose_device, process_group
from lavis_cl.runners.project_file import refuse_options
from lavis_cl.runners.provenance import data_checksums
from lavis_cl.settings import literal
from lavis_cl.stored import StoredRun

_CARRIED = ("vis_processor", "unlabelled", "cache_dir")  # from the old run's data section to the new one's
_FOR_ALL_FILES = ("datasets.custom.encoding=", "datasets.custom.scorer=", "datasets.custom.cache_dir=")
Results = dict[str, Any]


@dataclass
class Lesson:
    train: Path
    test: Path | None
    task: str | None  # for files that have no `task` column
    images: Path | None  # by default, they are beside each file
    old_test: Sequence[Path]
    old_benchmark: bool  # whether to score the questions that the earlier runs themselves were scored on


class _OldTest(NamedTuple):
    name: str
    datasets: dict[str, Any]
    options: Sequence[str]
    checksums: dict[str, str] | None = None  # by task: what its questions must still be
    data_root: str | None = None


def learn(
    run: Path, lesson: Lesson, out: Path, options: Sequence[str]
) -> tuple[Results, list[tuple[str, Results, Results]]]:
    """With the old run's settings, except for `options`. The old run is only read.

    Returns the new run's results, and for each old test its name and its evaluations before and after.
    """
    refuse_options(options, "model.checkpoint", "run.continue_from", "run.output_dir", "run.eval_split")
    base = Checkpoint.find(run)
    if not base.folder.samefile(run):
        StoredRun.finished(run)
    project = base.project()
    (stored,) = project["datasets"].values()
    carried = {key: stored[key] for key in _CARRIED}
    files = _files(lesson, train_file=lesson.train, test_file=lesson.test) | {"task": lesson.task}
    split = "test" if lesson.test else "train"
    project["run"] |= {"continue_from": str(base.folder), "output_dir": str(out), "eval_split": split}
    config = ContinualConfig(project | {"datasets": {"custom": carried | files}}, options)
    commands.training_data(config)  # its faults show before anything is scored

    def score(test: _OldTest, checkpoint: Path) -> Results:
        shared = [option for option in options if not option.startswith("datasets.")]
        chosen = [*shared, *test.options, *literal([f"model.checkpoint={checkpoint}", f"run.output_dir={out}"])]
        with located(f"scoring {test.name}"):
            scored = ContinualConfig(project | {"datasets": test.datasets}, chosen)
            if test.checksums:
                split = scored.run.eval_split
                benchmark = commands.build_as_stored(scored, test.datasets, test.data_root, {split: test.checksums})
                if not test.checksums.items() <= data_checksums(benchmark)[split].items():
                    raise UserError("its files have changed, or its relative paths lead elsewhere from this folder")
            return commands.evaluate(scored)

    tests = _old_tests(base, lesson, carried, options)
    with process_group(choose_device(config.run.device)):
        before = [score(test, base.folder) for test in tests]
        results = commands.train(config)
        barrier()
        return results, [(test.name, first, score(test, out)) for test, first in zip(tests, before, strict=True)]


def _old_tests(base: Checkpoint, lesson: Lesson, carried: dict[str, Any], options: Sequence[str]) -> list[_OldTest]:
    if lesson.old_test and base.styles:
        raise UserError(f"{base.folder} learned disjoint answers, which --old-test lacks; use --old-benchmark")
    reading = ["run.eval_split=test", *(option for option in options if option.startswith(_FOR_ALL_FILES))]
    tests = [_OldTest(str(f), {"custom": carried | _files(lesson, test_file=f)}, reading) for f in lesson.old_test]
    for run in base.lineage if lesson.old_benchmark else ():
        if run["split"] != "train":
            name = f"the {run['split']} split of {run['benchmark']['name']} ({', '.join(run['tasks'])})"
            split = [f"run.eval_split={run['split']}"]
            tests.append(_OldTest(name, run["datasets"], split, run["scored_sha256"], run.get("data_root")))
    return tests


def _files(lesson: Lesson, **files: Path | None) -> dict[str, str]:
    """The keys of the `custom` benchmark that name these files."""
    given = {key: path.absolute() for key, path in files.items() if path}
    for path in given.values():
        if not path.is_file():
            raise UserError(f"{path} is not a file")
    section = {"root": next(iter(given.values())).parent, "images": lesson.images.absolute() if lesson.images else "."}
    return {key: str(value) for key, value in (section | given).items()}
