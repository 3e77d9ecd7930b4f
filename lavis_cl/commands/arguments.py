"""The commands and their flags. `--help` and the manual are both made from this."""

import argparse
from typing import Any

from lavis_cl.config.paths import user_path
from lavis_cl.metrics.scorers import SCORER_NAMES
from lavis_cl.version import VERSION

_MINE = "--cfg-path my_project.yaml --options datasets.custom.root=my_photos"
# What each does, and the arguments of an example. The examples run in this order, each on what the earlier ones wrote.
COMMANDS = {
    "quickstart": ("train the tiny BLIP-2 on the built-in synthetic benchmark, offline, and write its report", ""),
    "list": ("show the methods, backbones, benchmarks and project files, or the settings of one", "vqacl"),
    "init": (
        "copy a project file, or a method or backbone to start from, into this folder",
        "custom/blip2_tiny --out my_project.yaml",
    ),
    "plan": (
        "print the settings, steps, downloads, disk space and GPU memory of a run, or with --time its hours",
        _MINE,
    ),
    "prepare": (
        "print the number of questions per task, build the shards, and with --weights fetch the model",
        _MINE,
    ),
    "train": ("learn the tasks in order, or resume, and print the accuracy matrix", f"{_MINE} run.output_dir=my_model"),
    "evaluate": (
        "score model.checkpoint or the bare backbone, also with LAVIS's own vqa or gqa task",
        f"{_MINE} model.checkpoint=my_model",
    ),
    "compare": (
        "train several methods, seeds and task orders, skip the finished runs, and write one report",
        f"{_MINE} --methods vanilla er --seeds 0 1 --out comparison",
    ),
    "tune": (
        "choose each method's settings on validation data, test the best over seeds, and write one report",
        f"{_MINE} --methods vanilla --try run.init_lr=0.001,0.003 --out tuned",
    ),
    "check-method": (
        "run a method, such as your own, through the contract suite",
        "my_method --options model.method_file=my_method.py",
    ),
    "ask": (
        "have a trained model answer questions about images, or write them",
        'my_model --image my_photos/dock.jpg --question "How many boats are there?"',
    ),
    "serve": ("answer over HTTP, through OpenAI's chat interface and a web page", "my_model --port 8080"),
    "learn": (
        "teach a finished run new tasks, or correct or add to old ones, without its training data",
        "my_model --train my_photos/weather.csv --task weather --out with_weather",
    ),
    "forget": (
        "withdraw a task from a finished run, as if it had never been learned",
        "with_weather --task weather --out without_weather",
    ),
    "report": ("write tables, figures and a web page from finished runs", "my_model --mistakes --out report"),
    "annotate": (
        "write a page on which people write compositional questions about the test images",
        f"{_MINE} --out form.html",
    ),
    "rescore": ("score a run's stored predictions with another scorer", "my_model --scorer gqa"),
    "export": (
        "write a run's final predictions in an official result format",
        "my_model --format gqa --out answers.json",
    ),
    "export-adapter": (
        "write one expert as a peft adapter folder, or as a whole model",
        "my_model count --out count_adapter",
    ),
    "pack": ("write all that was learned, with a model card, as a folder to share", "my_model --out packed"),
}
_SEVERAL: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
_FILE: dict[str, Any] = {"type": user_path, "metavar": "FILE"}


def _add_ask_flags(command: argparse.ArgumentParser) -> None:
    image = command.add_mutually_exclusive_group()
    image.add_argument(
        "--image", type=user_path, action="append", default=[], metavar="FILE", help="repeat it for several images"
    )
    image.add_argument("--no-image", action="store_true", help="for hf_vlm_cl: a question may have no image")
    command.add_argument("--instruction", metavar="TEXT", help="in place of the model's, such as a task's own")
    what = command.add_mutually_exclusive_group(required=True)
    what.add_argument("--question", metavar="TEXT", help="one question, whose answer alone is printed")
    what.add_argument(
        "--questions", type=user_path, metavar="FILE", help="one per line in .txt, or a table with question and image"
    )
    what.add_argument("--write-as", metavar="TASK", help="have this task's expert write questions about the image")
    command.add_argument("--details", action="store_true", help="print the expert and its confidence too, as JSON")
    command.add_argument("--count", type=int, default=5, help="the most questions to write (default: 5)")
    command.add_argument("--encoding", help="of the file of questions, if it is not Unicode")


def _add_serve_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--host", default="127.0.0.1", help="default: 127.0.0.1; one that others can reach needs an API key"
    )
    command.add_argument("--port", type=int, default=8000, help="default: 8000; with 0, any free one")
    command.add_argument("--api-key", metavar="KEY", help="that clients must send; default: $LAVIS_CL_API_KEY")
    command.add_argument("--instruction", metavar="TEXT", help='in place of the model\'s; with "", none is added')


def _add_learn_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("--train", required=True, help="the questions to learn, in any of our formats", **_FILE)
    command.add_argument("--test", help="questions to score them by; without it, a learned task keeps its own", **_FILE)
    command.add_argument(
        "--val", help="validation questions; default: held-out training images, if any are needed", **_FILE
    )
    command.add_argument("--task", metavar="NAME", help="for files without a task column")
    kind = command.add_mutually_exclusive_group()
    choice: dict[str, Any] = {"dest": "if_learned", "action": "store_const", "default": "refuse"}
    kind.add_argument("--replace", const="replace", help="the file is now all the data of its tasks", **choice)
    kind.add_argument("--more", const="more", help="the file has further questions of its tasks", **choice)


def _add_forget_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("--task", required=True, metavar="NAME", help="the task to withdraw")
    command.add_argument("--purge", action="store_true", help="delete the cache's entries that only this task used")


def _add_verdict_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("--out", required=True, type=user_path, metavar="DIR", help="the new run's folder")
    command.add_argument(
        "--old-test",
        help="old tasks' questions, in place of their own tests unless you add --old-benchmark",
        **_FILE,
        **_SEVERAL,
    )
    command.add_argument(
        "--images", type=user_path, metavar="DIR", help="the images' folder; default: beside each file"
    )
    command.add_argument(
        "--old-benchmark", action="store_true", help="stop if an old test is missing, and allow those from the hub"
    )
    command.add_argument("--no-verdict", action="store_true", help="do not score the old tasks before and after")
    command.add_argument("--fail-if-worse", action="store_true", help="exit with 3 if anything got clearly worse")


def _add_compare_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("--methods", required=True, help='each a name, or "name key=value ..."', **_SEVERAL)
    command.add_argument("--seeds", type=int, help="default: the project's", **_SEVERAL)
    command.add_argument("--orders", help="each a published order's name, or a,b,c", **_SEVERAL)
    command.add_argument("--out", required=True, type=user_path, metavar="DIR", help="for the runs and the report")
    command.add_argument(
        "--rerun-stale", action="store_true", help="run again those whose code you have edited, and keep the old"
    )


def _add_tune_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("--try", dest="tried", metavar="KEY=A,B", help="values for every method to try", **_SEVERAL)
    command.add_argument("--while-tuning", metavar="KEY=VALUE", help="options for the trials alone", **_SEVERAL)


def _add_report_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("--published", action="store_true", help="set the papers' figures beside yours")
    command.add_argument("--own-photos", action="store_true", help="show your own images in the page's examples")
    command.add_argument("--columns", metavar="NAME", help="of the main table, such as: tasks AP AF", **_SEVERAL)
    command.add_argument(
        "--label", nargs=2, action="append", default=[], metavar=("METHOD", "TEXT"), help="your own name for a row"
    )


def example(name: str) -> str:
    return f"lavis-cl {name} {COMMANDS[name][1]}".strip()


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lavis-cl", description="Continual visual question answering for LAVIS.")
    parser.add_argument("--version", action="version", version=VERSION)
    subparsers = parser.add_subparsers(dest="command", required=True)

    commands = {
        name: subparsers.add_parser(
            name,
            help=text,
            description=text,
            epilog=f"example:\n  {example(name)}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        for name, (text, _) in COMMANDS.items()
    }

    for name in ("rescore", "export", "export-adapter"):
        commands[name].add_argument("run", type=user_path, metavar="RUN", help="a run's folder")
    for name in ("ask", "serve", "learn", "forget", "pack"):
        commands[name].add_argument(
            "run", type=user_path, metavar="RUN", help="a run's folder, a checkpoint, or a packed model or its hub name"
        )
    _add_ask_flags(commands["ask"])
    _add_serve_flags(commands["serve"])
    _add_learn_flags(commands["learn"])
    _add_forget_flags(commands["forget"])
    for name in ("learn", "forget"):
        _add_verdict_flags(commands[name])
    for name in ("train", "evaluate", "plan", "prepare", "compare", "tune", "annotate"):
        commands[name].add_argument("--cfg-path", required=True, help="a project's YAML file")
    for name in (
        "quickstart",
        "train",
        "evaluate",
        "plan",
        "prepare",
        "compare",
        "tune",
        "annotate",
        "ask",
        "serve",
        "learn",
        "forget",
        "check-method",
        "export-adapter",
        "pack",
    ):
        commands[name].add_argument(
            "--options", metavar="KEY=VALUE", help="override keys of the configuration", **_SEVERAL
        )
    commands["evaluate"].add_argument("--bare", action="store_true", help="score the backbone alone, untrained")
    commands["prepare"].add_argument("--counts-only", action="store_true", help="build no shards, and need no images")
    commands["prepare"].add_argument("--weights", action="store_true", help="download the backbone's weights too")
    either = commands["plan"].add_mutually_exclusive_group()
    either.add_argument("--time", action="store_true", help="time a few steps of each phase on this device")
    either.add_argument("--gpu-gb", type=float, metavar="GB", help="name the settings that fit a GPU with this memory")
    commands["plan"].add_argument("--ranks", type=int, default=1, help="the processes that will run (default: 1)")
    commands["plan"].add_argument("--json", action="store_true", help="end with a line of JSON")
    commands["check-method"].add_argument("name", help="the method; its file goes in --options model.method_file=FILE")

    commands["list"].add_argument(
        "name", nargs="?", metavar="NAME", help="a method, backbone, benchmark or project; run; or published"
    )
    commands["init"].add_argument("name", metavar="NAME", help="method, backbone, or a project such as custom/blip_cpu")
    commands["init"].add_argument("--out", type=user_path, metavar="FILE", help="default: its own name, here")

    for command in (commands["compare"], commands["tune"]):
        _add_compare_flags(command)
    commands["compare"].add_argument("--no-report", action="store_true", help="only train, for a later report")
    _add_tune_flags(commands["tune"])
    for name in ("compare", "tune", "report"):
        _add_report_flags(commands[name])

    command = commands["annotate"]
    command.add_argument("--out", required=True, type=user_path, metavar="FILE", help="the page, such as form.html")
    command.add_argument("--images", type=int, default=100, metavar="N", help="how many it shows (default: 100)")
    command.add_argument("--part", type=int, default=1, help="which N images: each part has others (default: 1)")

    command = commands["report"]
    command.add_argument("runs", nargs="+", type=user_path, metavar="RUN", help="the folder of a run or an evaluation")
    command.add_argument("--out", required=True, type=user_path, metavar="DIR", help="the report's folder")
    command.add_argument("--mistakes", action="store_true", help="add a page of the last run's answers and images")

    command = commands["rescore"]
    command.add_argument("--scorer", required=True, choices=SCORER_NAMES, metavar="NAME", help="such as vqa_official")
    command.add_argument("--out", type=user_path, metavar="DIR", help="default: RUN/rescored/SCORER")

    command = commands["export"]
    command.add_argument("--format", required=True, choices=["vqa", "gqa"], help="the evaluator that will read it")
    command.add_argument("--out", required=True, type=user_path, metavar="FILE", help="the JSON file to write")
    command.add_argument("--compositional", metavar="TEST", help="export this test in place of the tasks")

    command = commands["pack"]
    command.add_argument("--out", required=True, type=user_path, metavar="DIR", help="a new or empty folder")

    command = commands["export-adapter"]
    command.add_argument("name", nargs="?", metavar="NAME", help="a task or an adapter; default: the method's one")
    command.add_argument("--merge", action="store_true", help="for hf_vlm_cl: write a whole model, which needs no peft")
    command.add_argument("--writer", action="store_true", help="the expert's adapter that writes questions")
    command.add_argument(
        "--names",
        choices=["lavis", "transformers"],
        default="lavis",
        help="the library that will load a BLIP or BLIP-2; default: lavis",
    )
    command.add_argument("--out", required=True, type=user_path, metavar="DIR", help="a new or empty folder")
    return parser
