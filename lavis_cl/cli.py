"""The `lavis-cl` command."""

import argparse
import logging
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from lavis_cl import __version__
from lavis_cl.errors import UserError
from lavis_cl.progress import is_first_process
from lavis_cl.reports.text import format_counts, format_results
from lavis_cl.runners import commands
from lavis_cl.runners.config import ContinualConfig

QUICKSTART = Path(__file__).parent / "configs/quickstart.yaml"
_COMMANDS = {
    "train": "learn the tasks in order, or resume, and print the accuracy matrix",
    "evaluate": "score model.checkpoint",
    "prepare": "build the shards and print their counts",
    "quickstart": "train the tiny BLIP-2 on the built-in synthetic benchmark, offline",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lavis-cl", description="Continual visual question answering for LAVIS.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        if name == "quickstart":
            subparser.set_defaults(cfg_path=QUICKSTART)
        else:
            subparser.add_argument("--cfg-path", required=True, help="a project's YAML file")
        subparser.add_argument(
            "--options",
            nargs="+",
            action="extend",
            default=[],
            metavar="KEY=VALUE",
            help="override the file's settings",
        )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("lavis_cl").setLevel(logging.INFO if is_first_process() else logging.ERROR)
    warnings.filterwarnings("ignore", category=FutureWarning, module="huggingface_hub|transformers")
    try:
        config = ContinualConfig(args.cfg_path, args.options)
        if args.command == "prepare":
            output = format_counts(commands.prepare(config))
        else:
            output = format_results(commands.evaluate(config) if args.command == "evaluate" else commands.train(config))
    except (UserError, OSError) as error:
        print("error:", " ".join(line.strip() for line in str(error).splitlines()), file=sys.stderr)
        return 1
    if is_first_process():
        print(output)
    return 0
