"""`lavis-cl export`."""

from argparse import Namespace

from lavis_cl.commands import say
from lavis_cl.reports.export import export
from lavis_cl.storage.stored_run import StoredRun


def run(args: Namespace) -> None:
    count = export(StoredRun.finished(args.run), args.format, args.out, args.compositional)
    say(f"Wrote {count} predictions to {args.out}")
