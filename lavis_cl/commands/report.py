"""`lavis-cl report`."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from lavis_cl.commands import say
from lavis_cl.ranks import is_first_process
from lavis_cl.reports.report import write_report


def run(args: Namespace) -> None:
    report(args.runs, args.out, published=args.published)


def report(runs: Sequence[Path], out: Path, show_table: bool = True, published: bool = False) -> None:
    if is_first_process():
        table = write_report(runs, out, published)
        say(f"{table if show_table else ''}\nReport: {out / 'index.html'}")
