"""The `lavis-cl` command."""

import argparse
import json
import logging
import os
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from lavis_cl.errors import Stopped, UserError
from lavis_cl.files import user_path
from lavis_cl.metrics.answers import SCORERS
from lavis_cl.models.peft_export import NAMINGS, export_adapter
from lavis_cl.progress import is_first_process
from lavis_cl.reports.export import FORMATS, export
from lavis_cl.reports.rescore import rescore
from lavis_cl.reports.text import format_change, format_results
from lavis_cl.runners import ask_command, commands, later, native, sweep
from lavis_cl.runners.config import ContinualConfig
from lavis_cl.runners.native_config import NativeConfig, is_native
from lavis_cl.runners.preparing import prepare
from lavis_cl.stored import StoredRun
from lavis_cl.version import VERSION

QUICKSTART = Path(__file__).parent / "configs/quickstart.yaml"
_SEVERAL: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}


def _say(text: str) -> None:
    if is_first_process():
        print(text, flush=True)


def _train(args: argparse.Namespace) -> None:
    """learn the tasks in order, or resume, and print the accuracy matrix"""
    _say(format_results(commands.train(ContinualConfig(args.cfg_path, args.options))))


def _evaluate(args: argparse.Namespace) -> None:
    """score model.checkpoint, also with LAVIS's own vqa or gqa task"""
    if is_native(args.cfg_path, args.options):
        _say(json.dumps(native.evaluate(NativeConfig(args.cfg_path, args.options))))
    else:
        _say(format_results(commands.evaluate(ContinualConfig(args.cfg_path, args.options))))


def _ask(args: argparse.Namespace) -> None:
    """have a trained model answer questions about images, or write them"""
    for line in ask_command.ask(args.run, _from_flags(ask_command.Request, args), args.options):
        _say(line)


def _learn(args: argparse.Namespace) -> None:
    """add the tasks of a file to a finished run, without its training data"""
    results, old = later.learn(args.run, _from_flags(later.Lesson, args), args.out, args.options)
    _say("\n\n".join([format_results(results), *(format_change(*test) for test in old)]))


def _export_adapter(args: argparse.Namespace) -> None:
    """write one expert as a peft adapter folder"""
    export_adapter(args.run, args.name, args.out, args.writer, args.names)
    _say(f"Wrote {args.out}")


def _prepare(args: argparse.Namespace) -> None:
    """print the number of questions per task, and build the shards"""
    prepare(ContinualConfig(args.cfg_path, args.options), args.counts_only, _say)


def _quickstart(args: argparse.Namespace) -> None:
    """train the tiny BLIP-2 on the built-in synthetic benchmark, offline, and write its report"""
    config = ContinualConfig(QUICKSTART, args.options)
    _say(format_results(commands.train(config)))
    if is_first_process():
        _write_report([config.output_dir], config.output_dir / "report")


def _compare(args: argparse.Namespace) -> None:
    """train several methods, seeds and task orders, skip the finished runs, and write one report"""
    configs = sweep.plan(args.cfg_path, args.methods, args.seeds, args.orders, args.options, args.out)
    sweep.run_all(configs)
    if is_first_process():
        _write_report([config.output_dir for config in configs], args.out / "report", show_table=True)


def _check_method(args: argparse.Namespace) -> None:
    """run a method, such as your own, through the contract suite"""
    from lavis_cl.contract.suite import check_method

    check_method(args.name, args.options, _say)


def _write_report(runs: Sequence[Path], out: Path, show_table: bool = False) -> None:
    from lavis_cl.reports.report import write_report  # Matplotlib is slow to import

    table = write_report(runs, out)
    _say(f"{table if show_table else ''}\nReport: {out / 'index.html'}")


def _report(args: argparse.Namespace) -> None:
    """write tables, figures and a web page from finished runs"""
    _write_report(args.runs, args.out, show_table=True)


def _rescore(args: argparse.Namespace) -> None:
    """score a run's stored predictions with another scorer"""
    run = StoredRun.finished(args.run)
    out = args.out or run.path / "rescored" / args.scorer
    _say(f"{format_results(rescore(run, args.scorer, out))}\n\nWrote {out}")


def _export(args: argparse.Namespace) -> None:
    """write a run's final predictions in an official result format"""
    count = export(StoredRun.finished(args.run), args.format, args.out, args.compositional)
    _say(f"Wrote {count} predictions to {args.out}")


def _from_flags(kind: Any, args: argparse.Namespace) -> Any:
    return kind(**{field.name: getattr(args, field.name) for field in fields(kind)})


def _path(text: str) -> Path:
    return user_path(text)


def _add_ask_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("--image", type=_path, metavar="FILE")
    what = command.add_mutually_exclusive_group(required=True)
    what.add_argument("--question", metavar="TEXT")
    what.add_argument(
        "--questions", type=_path, metavar="FILE", help="one per line in .txt, or CSV, JSON or JSON Lines"
    )
    what.add_argument("--write-as", metavar="TASK", help="have this task's expert write questions about the image")
    command.add_argument("--details", action="store_true", help="print the expert and its confidence too, as JSON")
    command.add_argument("--count", type=int, default=5, help="the most questions to write (default: 5)")
    command.add_argument("--encoding", help="of the file of questions, if it is not Unicode")


def _add_learn_flags(command: argparse.ArgumentParser) -> None:
    file: dict[str, Any] = {"type": _path, "metavar": "FILE"}
    command.add_argument("--train", required=True, help="the new task's questions: CSV, JSON or JSON Lines", **file)
    command.add_argument("--test", help="default: the training questions are scored", **file)
    command.add_argument("--task", metavar="NAME", help="for files without a task column")
    command.add_argument("--images", type=_path, metavar="DIR", help="default: beside each file")
    command.add_argument("--old-test", help="questions of old tasks, to score before and after", **file, **_SEVERAL)
    command.add_argument("--old-benchmark", action="store_true", help="the same, with the old run's own test set")
    command.add_argument("--out", required=True, type=_path, metavar="DIR", help="the new run's folder")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lavis-cl", description="Continual visual question answering for LAVIS.")
    parser.add_argument("--version", action="version", version=VERSION)
    subparsers = parser.add_subparsers(dest="command", required=True)

    def add(action: Callable[[argparse.Namespace], None]) -> argparse.ArgumentParser:
        name = action.__name__[1:].replace("_", "-")
        command = subparsers.add_parser(name, help=action.__doc__, description=action.__doc__)
        command.set_defaults(action=action)
        return command

    for action in (_quickstart, _train, _evaluate, _prepare, _compare, _ask, _learn, _check_method):
        command = add(action)
        if action in (_ask, _learn):
            command.add_argument("run", type=_path, metavar="RUN", help="a run's folder, or one of its checkpoints")
            (_add_ask_flags if action is _ask else _add_learn_flags)(command)
        elif action not in (_quickstart, _check_method):
            command.add_argument("--cfg-path", required=True, help="a project's YAML file")
        command.add_argument("--options", metavar="KEY=VALUE", help="override keys of the configuration", **_SEVERAL)
        if action is _prepare:
            command.add_argument("--counts-only", action="store_true", help="build no shards, and need no images")
        if action is _check_method:
            command.add_argument("name", help="the method; its file goes in --options model.method_file=FILE")
        if action is _compare:
            command.add_argument("--methods", required=True, help='each a name, or "name key=value ..."', **_SEVERAL)
            command.add_argument("--seeds", type=int, help="default: the project's", **_SEVERAL)
            command.add_argument("--orders", help="each a published order's name, or a,b,c", **_SEVERAL)
            command.add_argument("--out", required=True, type=_path, metavar="DIR")

    command = add(_report)
    command.add_argument("runs", nargs="+", type=_path, metavar="RUN", help="the folder of a run or an evaluation")
    command.add_argument("--out", required=True, type=_path, metavar="DIR")

    command = add(_rescore)
    command.add_argument("run", type=_path, metavar="RUN")
    command.add_argument("--scorer", required=True, choices=SCORERS)
    command.add_argument("--out", type=_path, metavar="DIR", help="default: RUN/rescored/SCORER")

    command = add(_export)
    command.add_argument("run", type=_path, metavar="RUN")
    command.add_argument("--format", required=True, choices=FORMATS)
    command.add_argument("--out", required=True, type=_path, metavar="FILE")
    command.add_argument("--compositional", metavar="TEST", help="export this test in place of the tasks")

    command = add(_export_adapter)
    command.add_argument("run", type=_path, metavar="RUN")
    command.add_argument("name", nargs="?", metavar="NAME", help="a task or an adapter; default: the method's one")
    command.add_argument("--writer", action="store_true", help="the expert's adapter that writes questions")
    command.add_argument("--names", choices=NAMINGS, default="lavis", help="the library whose model will load it")
    command.add_argument("--out", required=True, type=_path, metavar="DIR")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("lavis_cl").setLevel(logging.INFO if is_first_process() else logging.ERROR)
    warnings.filterwarnings("ignore", category=FutureWarning, module="huggingface_hub|transformers")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # or it warns whenever a loader starts its workers
    try:
        args = _parser().parse_args(argv)
        args.action(args)
    except (UserError, OSError) as error:
        rank = [] if is_first_process() else [f"rank {os.environ['RANK']}:"]
        print("error:", *rank, *(line.strip() for line in str(error).splitlines()), file=sys.stderr)
        return 1
    except Stopped as stop:
        _say(f"{stop}; the same command carries on.")
        return 128 + stop.signal
    except KeyboardInterrupt:
        _say("Interrupted.")
        return 128 + signal.SIGINT
    return 0
