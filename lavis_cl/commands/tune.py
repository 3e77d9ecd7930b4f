"""`lavis-cl tune`: chooses each method's settings on validation data, and then tests only the winners."""

import shlex
from argparse import Namespace
from collections.abc import Sequence
from itertools import product

from lavis_cl.commands.report import look_of, report
from lavis_cl.config.project_file import refuse_options
from lavis_cl.errors import UserError
from lavis_cl.reports.markup import Cell, Table
from lavis_cl.runners import series
from lavis_cl.runners.experiment import Experiment
from lavis_cl.runners.process_group import process_group
from lavis_cl.storage.stored_run import StoredRun


def run(args: Namespace) -> None:
    trials = {method: _trials(method, args.tried) for method in args.methods}
    if len(counts := {len(own) for own in trials.values()}) > 1:
        listed = ", ".join(f"{method.split()[0]} {len(own)}" for method, own in trials.items())
        raise UserError(f"each method must have as many trials as the others, for a fair table; they have: {listed}")
    if counts == {1}:
        raise UserError("there is nothing to choose; give a list of values, as in --try run.init_lr=1e-4,5e-4")
    refuse_options([*args.options, *args.while_tuning, *(o for m in trials for o in shlex.split(m))], "run.eval_split")
    own_keys = {o.partition("=")[0] for own in trials.values() for o in series.method_options(own[0])}
    for key in own_keys & {option.partition("=")[0] for option in args.while_tuning}:
        raise UserError(f"{key} is set both for a method and under --while-tuning; leave one out")

    def plan(methods: Sequence[str], is_trial: bool) -> list[Experiment]:
        options = [*args.options, *args.while_tuning * is_trial, f"run.eval_split={'val' if is_trial else 'test'}"]
        repeats = slice(1 if is_trial else None)
        out = args.out / "tuning" if is_trial else args.out
        return series.plan(
            args.cfg_path, methods, args.seeds[repeats], args.orders[repeats], options, out, args.rerun_stale
        )

    every = [*dict.fromkeys(trial for own in trials.values() for trial in own)]
    tried = plan(every, is_trial=True)
    look = look_of(args, plan(every, is_trial=False))  # so that a slip in the final runs shows before the trials
    with process_group(tried[0].device):
        series.run_all(tried)
        scores = {
            trial: StoredRun(one.output_dir).results.metrics["ap"] or 0.0
            for trial, one in zip(every, tried, strict=True)
        }
        winners = [max(own, key=scores.__getitem__) for own in trials.values()]
        series.run_all(final := plan(winners, is_trial=False))
    rows: list[list[Cell]] = [[trial, scores[trial], "yes" if trial in winners else ""] for trial in every]
    caption = (
        f"Each method had {counts.pop()} trials, on the validation split and with one seed"
        f"{', under ' + ' '.join(args.while_tuning) if args.while_tuning else ''}. The first of equals wins."
    )
    tuning = Table("tuning", "Choice of settings", caption, ["Trial", "Validation AP", "Chosen"], rows)
    report([experiment.output_dir for experiment in final], args.out / "report", look=look, further=[tuning])


def _trials(method: str, shared: Sequence[str]) -> list[str]:
    """Each combination of the values, as `compare` takes a method. A value in brackets is one value."""
    series.method_options(method)  # refuses what is no method
    name, *own = shlex.split(method)
    settings = dict(setting.partition("=")[::2] for setting in (*shared, *own))
    choices = [
        [f"{key}={value}" for value in ([text] if text[:1] in "[{" else dict.fromkeys(map(str.strip, text.split(","))))]
        for key, text in settings.items()
    ]
    return [shlex.join([name, *chosen]) for chosen in product(*choices)]
