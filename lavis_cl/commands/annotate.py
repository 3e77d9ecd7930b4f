"""`lavis-cl annotate`."""

from argparse import Namespace

from lavis_cl.commands import say
from lavis_cl.reports.annotation import write_form
from lavis_cl.runners.experiment import Experiment


def run(args: Namespace) -> None:
    builder = Experiment(args.cfg_path, args.options).builder
    shown, parts = write_form(builder, args.images, args.part, args.out)
    say(
        f"Wrote {args.out}: part {args.part} of {parts}, with {shown} images. Open it in a browser. Give the file that "
        f"it saves as {builder.key}.compositional_file."
    )
