"""`lavis-cl train`."""

from argparse import Namespace

from lavis_cl.commands import say
from lavis_cl.reports.text import format_results
from lavis_cl.runners import driver
from lavis_cl.runners.experiment import Experiment


def run(args: Namespace) -> None:
    say(format_results(driver.train(Experiment(args.cfg_path, args.options))))
