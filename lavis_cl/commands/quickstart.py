"""`lavis-cl quickstart`."""

from argparse import Namespace

from lavis_cl.catalogue import PROJECTS
from lavis_cl.commands import say
from lavis_cl.commands.report import report
from lavis_cl.reports.text import format_results
from lavis_cl.runners import driver
from lavis_cl.runners.experiment import Experiment

QUICKSTART = PROJECTS / "scenes/blip2_tiny.yaml"


def run(args: Namespace) -> None:
    experiment = Experiment(QUICKSTART, args.options)
    say(format_results(driver.train(experiment)))
    report([experiment.output_dir], experiment.output_dir / "report", show_table=False)
