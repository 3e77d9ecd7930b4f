"""`lavis-cl compare`: runs several methods, seeds and task orders of one project, and reports them together."""

from argparse import Namespace

from lavis_cl.commands.report import look_of, report
from lavis_cl.runners.series import plan, run_all


def run(args: Namespace) -> None:
    experiments = plan(args.cfg_path, args.methods, args.seeds, args.orders, args.options, args.out, args.rerun_stale)
    look = look_of(args, experiments)
    run_all(experiments)
    if not args.no_report:
        report([experiment.output_dir for experiment in experiments], args.out / "report", look=look)
