"""`lavis-cl rescore`."""

from argparse import Namespace

from lavis_cl.commands import say
from lavis_cl.reports.rescore import rescore
from lavis_cl.reports.sequence import check_joined, with_old_tasks
from lavis_cl.reports.text import format_results
from lavis_cl.storage.stored_run import StoredRun


def run(args: Namespace) -> None:
    stored = StoredRun.finished(args.run)
    check_joined(stored)
    out = args.out or stored.path / "rescored" / args.scorer
    say(f"{format_results(rescore(with_old_tasks(stored), args.scorer, out))}\n\nWrote {out}")
