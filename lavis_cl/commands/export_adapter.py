"""`lavis-cl export-adapter`."""

from argparse import Namespace

from lavis_cl.commands import say
from lavis_cl.models.peft_export import export_adapter


def run(args: Namespace) -> None:
    export_adapter(args.run, args.name, args.out, args.writer, args.names, args.merge, args.options)
    say(f"Wrote {args.out}")
