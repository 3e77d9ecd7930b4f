"""A run's results under another scorer, from its stored predictions."""

import logging
import shutil
from pathlib import Path
from typing import Any

from lavis_cl.errors import UserError
from lavis_cl.metrics.answers import fewest_references
from lavis_cl.metrics.tally import ZERO_SHOT, score_stage, tally
from lavis_cl.stored import StoredRun

logger = logging.getLogger(__name__)


def _has_normalized_votes(results: dict[str, Any]) -> bool:
    is_voted = results["benchmark"]["name"] == "custom" and fewest_references(results["scorer"]) > 1
    return is_voted and results["versions"]["lavis-cl"] == "0.1.0"


def rescore(run: StoredRun, scorer: str, out: Path) -> dict[str, Any]:
    """Writes a folder that `report` takes as it takes the run's own. Compositional tests keep their scorers."""
    copy = StoredRun(out)
    if copy.results_file.exists() and ("rescored_from" not in copy.results or out.samefile(run.path)):
        raise UserError(f"{out} holds results already; choose another --out")
    results = run.results | {"scorer": scorer, "rescored_from": str(run.path)}
    stages = {stage: score_stage(stage, run.predictions(stage), results) for stage in results["stages"]}
    if min(len(p.references) for p in stages[ZERO_SHOT]) < (needed := fewest_references(scorer)):
        raise UserError(f"the scorer '{scorer}' needs {needed} answers per question, and {run.path} has fewer")
    if _has_normalized_votes(run.results) and scorer != run.results["scorer"]:
        problem = f"{run.path} holds your votes in normalised form, as version 0.1 stored them"
        if needed == 1:
            raise UserError(f"{problem}; evaluate it with the scorer '{scorer}'")
        logger.warning("%s. To score against the votes as you gave them, evaluate it with '%s'.", problem, scorer)
    copy.claim()
    results |= tally(stages, results)
    for stage, predictions in stages.items():
        copy.write_predictions(stage, predictions)
    results["stages_sha256"] = {stage: copy.predictions_sha256(stage) for stage in stages}
    if (run.path / "thumbnails").is_dir():
        shutil.copytree(run.path / "thumbnails", out / "thumbnails", dirs_exist_ok=True)
    for path in run.path.glob("evaluations/*/results.json"):  # the report takes experts from these
        evaluation = StoredRun(path.parent)
        if evaluation.results["complete"] and evaluation.results["benchmark"] == results["benchmark"]:
            rescore(evaluation, scorer, out / path.parent.relative_to(run.path))
    copy.write_results(results)
    return results
