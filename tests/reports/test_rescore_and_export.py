import hashlib
import json
import shutil

import pytest

from lavis_cl.cli import main
from lavis_cl.metrics.disjoint import PREFIXES, styles_for
from tests.made_up_files import write_json
from tests.tiny_runs import TASKS, predictions, results


@pytest.fixture
def run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


def edit_predictions(run, **changes):
    """Makes every stage's lines those of a VQA run."""
    stored = results(run)
    for stage in stored["stages"]:
        lines = (line | {"id": str(n)} | changes for n, line in enumerate(predictions(run, stage), 1))
        (run / f"predictions/{stage}.jsonl").write_text(text := "".join(f"{json.dumps(line)}\n" for line in lines))
        stored["stages_sha256"][stage] = hashlib.sha256(text.encode()).hexdigest()
    write_json(run / "results.json", stored)


def test_rescoring_with_the_runs_own_scorer_changes_nothing(run):
    assert main(["rescore", str(run), "--scorer", "gqa"]) == 0
    assert results(run / "rescored/gqa") == results(run) | {"rescored_from": str(run)}


def test_the_two_vqa_scorers_from_the_same_predictions(run):
    edit_predictions(run, prediction="two", references=["2"] * 10)
    for scorer, accuracy in (("vqa", 100), ("vqa_official", 0)):
        assert main(["rescore", str(run), "--scorer", scorer]) == 0
        rescored = results(run / "rescored" / scorer)
        assert (rescored["scorer"], rescored["metrics"]["ap"]) == (scorer, accuracy)
        assert rescored["zero_shot"] == rescored["experts"]["oracle"] == [accuracy] * 3


def test_nothing_is_overwritten_and_no_unfit_scorer_or_format_is_used(run, finished_run, capsys):
    for arguments, message in (
        (["rescore", run, "--scorer", "text", "--out", run], "holds results already"),
        (["rescore", run, "--scorer", "vqa"], "needs 4 answers"),
        (["export", run, "--format", "gqa", "--out", run / "results.json"], "choose another --out"),
        (["export", run, "--format", "vqa", "--out", run / "vqa.json"], "needs whole numbers"),
    ):
        assert main(list(map(str, arguments))) == 1 and message in capsys.readouterr().err
    assert results(run) == results(finished_run)


@pytest.mark.lavis
def test_lavis_own_evaluator_reads_the_vqa_export(run):
    from lavis.common.vqa_tools.vqa import VQA
    from lavis.common.vqa_tools.vqa_eval import VQAEval

    edit_predictions(run, prediction="red")
    assert main(["export", str(run), "--format", "vqa", "--out", str(run / "vqa.json")]) == 0
    ids = [{"question_id": n, "image_id": n} for n in range(1, 22)]
    answers = [{"answer": answer, "answer_id": n} for n, answer in enumerate(["red"] * 2 + ["blue"] * 8)]
    header = dict.fromkeys(["info", "task_type", "data_type", "data_subtype", "license"], "")
    write_json(run / "q.json", header | {"questions": ids})
    write_json(
        run / "a.json", {"annotations": [i | {"answers": answers, "question_type": "", "answer_type": ""} for i in ids]}
    )
    truth = VQA(run / "a.json", run / "q.json")
    evaluator = VQAEval(truth, truth.loadRes(run / "vqa.json", run / "q.json"))
    evaluator.evaluate()
    assert evaluator.accuracy["overall"] == 60


def test_the_gqa_export_undoes_disjoint_answers(run):
    edit_predictions(run, prediction="003")
    stored = results(run)
    stored["benchmark"]["disjoint_answers"] = styles_for(TASKS, PREFIXES)
    write_json(run / "results.json", stored)
    out = run / "gqa.json"
    assert main(["export", str(run), "--format", "gqa", "--out", str(out), "--compositional", "composed"]) == 0
    exported = json.loads(out.read_text())
    assert exported[0] == {"questionId": "1", "prediction": "no"} and len(exported) == stored["stages"]["compositional"]
