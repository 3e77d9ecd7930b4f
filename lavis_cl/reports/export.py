"""The final predictions, in the formats that the official evaluators read."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lavis_cl.errors import UserError
from lavis_cl.files import write_json
from lavis_cl.metrics.disjoint import restore
from lavis_cl.metrics.predictions import by_task
from lavis_cl.metrics.tally import COMPOSITIONAL
from lavis_cl.reports.stored import StoredRun

logger = logging.getLogger(__name__)


def _vqa_entry(id: str, answer: str) -> dict[str, Any]:
    if not id.isdecimal() or str(int(id)) != id:
        raise UserError(f"VQA's format needs whole numbers as question ids, not '{id}'; use --format gqa")
    return {"question_id": int(id), "answer": answer}


FORMATS: dict[str, Callable[[str, str], dict[str, Any]]] = {
    "vqa": _vqa_entry,
    "gqa": lambda id, answer: {"questionId": id, "prediction": answer},
}


def export(run: StoredRun, format: str, out: Path, compositional_test: str | None = None) -> int:
    """Returns the number of questions written."""
    if out.is_dir() or (out.name == "results.json" and out.exists()):
        raise UserError(f"{out} is a folder or a run's results; choose another --out")
    groups = run.final_predictions
    if compositional_test:
        if compositional_test not in (tests := run.results["compositional"]):
            raise UserError(f"{run.path} has no test '{compositional_test}'; it has: {', '.join(tests) or 'none'}")
        groups = {compositional_test: by_task(run.predictions(COMPOSITIONAL))[compositional_test]}
    answers = {p.id: p.prediction for predictions in groups.values() for p in predictions}
    if styles := run.results["benchmark"]["disjoint_answers"]:
        logger.warning("The answers are written without their tasks' prefixes and codes, so wrong ones go unpunished.")
        answers = {id: restore(answer, styles) for id, answer in answers.items()}
    write_json(out, [FORMATS[format](id, answer) for id, answer in answers.items()])
    return len(answers)
