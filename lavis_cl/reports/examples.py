"""Questions with their images, for the report's page."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from lavis_cl.errors import UserError
from lavis_cl.reports.comparison import Comparison, grouped
from lavis_cl.reports.entry import Entry


class Card(NamedTuple):
    jpeg: bytes | None  # thumbnails may have been deleted
    question: str
    facts: dict[str, str]


class Gallery(NamedTuple):
    title: str
    groups: dict[str, list[Card]]  # by heading


def galleries(comparison: Comparison) -> Iterator[Gallery]:
    """From the first run of each variant."""
    for variant in comparison.variants:
        run = variant.runs[0]
        if not run.is_evaluation and (written := _generated(run)):
            yield Gallery(f"Questions written for the images of the last task: {variant.label}", written)
        if wrong := _wrong(run):
            yield Gallery(f"Wrong answers: {variant.label}", wrong)


def _thumbnail(run: Entry, name: str) -> bytes | None:
    path = (run.path / name).resolve()
    if not path.is_relative_to(run.path.resolve()):
        raise UserError(f"{run.results_file} names a thumbnail outside its folder: {name}")
    return path.read_bytes() if path.is_file() else None


def _generated(run: Entry) -> dict[str, list[Card]]:
    report, groups = run.results.training[-1].report, {}
    for source, examples in grouped(report.get("examples", ()), lambda example: example["source"]).items():
        heading = source
        if counts := report.get("generated_questions", {}).get(source):
            heading += ": {generated} written, {distinct} distinct, {kept} kept".format(**counts)
        groups[heading] = [
            Card(_thumbnail(run, e["thumbnail"]), e["question"], {"kept, answered": e["answer"]} if e["answer"] else {})
            for e in examples
        ]
    return groups


def _wrong(run: Entry) -> dict[str, list[Card]]:
    groups = {}
    for task, chosen in grouped(run.results.wrong_answers, lambda example: example.task).items():
        by_id, cards = {p.id: p for p in run.final_predictions[task]}, []
        for example in chosen:
            if (p := by_id[example.id]).score == 0:  # it may be right under another scorer
                expected = ", ".join(answer for answer, _ in Counter(filter(str.strip, p.references)).most_common(3))
                facts = {"answered": p.prediction, "expected": expected}
                if p.expert not in (None, task):
                    facts["routed to"] = str(p.expert)
                cards.append(Card(_thumbnail(run, example.thumbnail), p.question, facts))
        if cards:
            groups[task] = cards
    return groups
