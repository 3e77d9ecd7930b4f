"""`lavis-cl report`."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from lavis_cl.commands import say
from lavis_cl.ranks import is_first_process
from lavis_cl.reports.look import Look
from lavis_cl.reports.markup import Table
from lavis_cl.reports.report import write_report


def run(args: Namespace) -> None:
    report(args.runs, args.out, look=look_of(args))


def look_of(args: Namespace) -> Look:
    return Look(dict(args.label), args.columns, args.published)


def report(
    runs: Sequence[Path], out: Path, show_table: bool = True, look: Look | None = None, further: Sequence[Table] = ()
) -> None:
    if is_first_process():
        table = write_report(runs, out, look, further)
        say(f"{table if show_table else ''}\nReport: {out / 'index.html'}")
