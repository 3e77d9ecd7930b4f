"""The manual against the code: its generated pages, its commands, its keys and its links."""

import re
import shlex
from unittest.mock import patch

import pytest

from docs.generate import on_page_markdown
from lavis_cl.catalogue import catalogue, project_files, project_name
from lavis_cl.cli import main
from lavis_cl.commands.arguments import COMMANDS, example, make_parser
from lavis_cl.metrics.scorers import SCORER_NAMES
from lavis_cl.storage.checkpoint import Checkpoint
from tests.made_up_files import write_photo
from tests.tiny_runs import CHECKOUT, SMALL, predictions, results, scored_pictures

WRITTEN = [
    *(CHECKOUT / name for name in ("README.md", "CONTRIBUTING.md", "benchmarks/README.md")),
    *sorted(path for path in CHECKOUT.glob("docs/**/*.md") if not path.is_symlink()),
]
each_page = pytest.mark.parametrize("page", WRITTEN, ids=lambda path: str(path.relative_to(CHECKOUT)))


def without_python(page):
    return re.sub(r"```python.*?```", "", page.read_text("utf-8"), flags=re.S)


@pytest.fixture(scope="module")
def reference():
    return {page.stem: on_page_markdown(page.read_text("utf-8")) for page in CHECKOUT.glob("docs/reference/*.md")}


def test_the_reference_is_filled_from_the_source(reference):
    assert not any("](../../" in text for text in reference.values())
    assert "| `init_lr` | `1e-05` | The learning rate at its peak. | training |" in reference["settings"]
    assert "Choices: `qformer`, `language_model`, `both`. | adapters |" in reference["backbones"]
    assert "| `question_decoding.max_new_tokens` | `32` |" in reference["methods"]
    assert "| Images of one question. | 32 |" in reference["files"]
    assert "| `matrix` | Row i " in reference["formats"]
    assert "| None |" not in reference["commands"]


def test_the_reference_has_everything_that_ships(reference):
    assert sorted(catalogue()["scorers"]) == sorted(SCORER_NAMES)
    for page, names in (("methods", catalogue()["methods"]), ("benchmarks", catalogue()["benchmarks"])):
        assert all(f"\n## {name}\n" in reference[page] for name in names)
    assert reference["backbones"].count("| `model_type` of") == len(catalogue()["backbones"])
    assert f"all {len(catalogue()['methods'])}." in (CHECKOUT / "docs/concepts.md").read_text("utf-8")


@each_page
def test_its_commands_parse_and_its_projects_ship(page):
    text = page.read_text("utf-8").replace("\\\n", "")
    text = re.sub(r"^python (?:.* )?(train|evaluate)\.py", r"lavis-cl \1", text, flags=re.M)
    text = text.replace("$PROJECT", "--cfg-path any.yaml")
    for line in re.findall(r"^(?:\$ )?lavis-cl (.*)", text, re.M):
        assert make_parser().parse_args(shlex.split(line.partition(" > ")[0], comments=True)).command in COMMANDS
    assert set(map(project_name, re.findall(r"projects/\w+/\w+\.yaml", text))) <= project_files().keys()


@each_page
def test_its_keys_are_in_the_reference(page, reference):
    text = without_python(page)
    for section, listed_in, others in (
        ("run", "settings", {"dist_url", "cache_root"}),  # those two are LAVIS's own
        ("model", "backbones", {"arch", "model_type", "checkpoint", "method_file", "backbone_file"}),
        (r"model\.method", "methods", {"name"}),
        (r"datasets\.\w+", "benchmarks", set()),
    ):
        declared = set(re.findall(r"^\| `([\w.]+)` \|", reference[listed_in], re.M))
        assert set(re.findall(rf"(?<![\w./]){section}\.(?!method\.)(\w+(?:\.\w+)*)", text)) <= declared | others


@each_page
def test_its_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", without_python(page))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.slow
@pytest.mark.usefixtures("no_figures")
def test_the_examples_of_the_commands_run_in_their_order(tmp_path, monkeypatch):
    """Serving and the contract have tests of their own, so here those two commands only have to be reached."""
    monkeypatch.chdir(tmp_path)
    (photos := tmp_path / "my_photos").mkdir()
    rows = {
        "train": [f"{number}.jpg,How many boats are there?,{number % 2},count" for number in range(20)],
        "test": ["dock.jpg,How many boats are there?,1,count", "dock.jpg,What colour is it?,red,colour"],
        "weather": ["sky.jpg,Is it raining?,no,weather"],
    }
    rows["train"] += [f"{number}.jpg,What colour is it?,red,colour" for number in range(20)]
    for name, lines in rows.items():
        (photos / f"{name}.csv").write_text("\n".join(["image,question,answer,task", *lines]))
    for number, name in enumerate([*range(20), "dock", "sky"]):
        write_photo(photos / f"{name}.jpg", 11 * number)
    assert main(["init", "method"]) == 0
    with (
        patch("lavis_cl.commands.serve.run", return_value=0),
        patch("lavis_cl.commands.check_method.run", return_value=0),
    ):
        for name in COMMANDS:
            smaller = ["--options", *SMALL] if name == "quickstart" else []
            assert main([*shlex.split(example(name))[1:], *smaller]) == 0, name
    assert results(tmp_path / "my_model")["tasks"] == ["count", "colour"]
    assert Checkpoint.find(tmp_path / "with_weather").tasks == ["count", "colour", "weather"]
    assert Checkpoint.find(tmp_path / "packed").tasks == ["count", "colour"]


@pytest.mark.parametrize(
    ("page", "index"), [("using", 0), pytest.param("lavis", 1, marks=pytest.mark.lavis)], ids=["ours", "LAVIS's"]
)
def test_the_examples_that_load_a_model_print_its_answer(page, index, finished_run, tmp_path, capsys):
    line = predictions(finished_run, "task_03")[0]
    photo = scored_pictures(tmp_path) / line["image"]
    code = re.findall(r"```python\n(.*?)```", (CHECKOUT / f"docs/{page}.md").read_text("utf-8"), re.S)[index]
    code = re.sub(r'"output/[\w/]+"', repr(str(finished_run)), code).replace('"material"', '"count"')
    code = re.sub(r'"(photo.jpg|scene.png)"', repr(str(photo)), code)
    exec(re.sub(r'"(What is the table made of|How many circles are there)\?"', repr(line["question"]), code), {})
    assert re.search(rf"[ ']{line['prediction']}[ ']", capsys.readouterr().out)
