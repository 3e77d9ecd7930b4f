"""`lavis-cl prepare`: counts a benchmark's questions, and builds its shards ahead of a run."""

from argparse import Namespace
from collections.abc import Mapping, Sequence

from lavis_cl.commands import say
from lavis_cl.datasets.selection import SPLITS, Selection
from lavis_cl.metrics.tally import COMPOSITIONAL
from lavis_cl.reports.markup import Cell
from lavis_cl.reports.text import aligned
from lavis_cl.runners.experiment import Experiment


def run(args: Namespace) -> None:
    experiment = Experiment(args.cfg_path, args.options)
    builder = experiment.builder
    chosen = builder.select(experiment.run.eval_split)
    say(builder.info(chosen.eval_split).note)
    say(format_counts(chosen, builder.tasks, builder.PUBLISHED_COUNTS))
    if builder.held_out and chosen.eval_split == "test":
        say("The val questions are among the train ones, and leave them only with run.eval_split=val.")
    if not args.counts_only:
        builder.build_benchmark(chosen)


def format_counts(chosen: Selection, tasks: Sequence[str], published: Mapping[str, Mapping[str, int]]) -> str:
    """Questions per task and split, with the published counts where there are any."""

    def count(split: str, task: str, used: int) -> str:
        available = chosen.available.get((split, task), 0)
        return str(used) if used == available else f"{used} of {available}"

    columns: list[list[Cell]] = [["task", *tasks]]
    for split in SPLITS:
        columns.append([split, *(count(split, task, len(chosen.records.get((split, task), ()))) for task in tasks)])
        if split in published:
            columns.append(["published", *(published[split][task] for task in tasks)])
    lines = [aligned(list(zip(*columns, strict=True)))]
    for name, test in chosen.compositional.items():
        known = published.get(COMPOSITIONAL, {}).get(name) if chosen.eval_split == "test" else None
        used = count(COMPOSITIONAL, name, len(test.records))
        lines.append(f"Compositional test {name}: {used} questions" + (f", published {known}" if known else ""))
    return "\n".join(lines)
