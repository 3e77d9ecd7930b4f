"""Writes the tables, the figures and the page that holds them all."""

import base64
import logging
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jinja2

from lavis_cl.errors import UserError
from lavis_cl.reports import plots
from lavis_cl.reports.across import by_answers, by_backbone
from lavis_cl.reports.comparison import Entry, compare
from lavis_cl.reports.examples import galleries
from lavis_cl.reports.figures import Chart, charts
from lavis_cl.reports.markup import Table, cell_text, to_csv, to_latex, to_markdown
from lavis_cl.reports.published import published
from lavis_cl.reports.tables import tables
from lavis_cl.storage.report_folder import replace_report

_PRINTED = ("by_backbone", "main", "published", "corrected", "general")
logger = logging.getLogger(__name__)


def write_report(locations: Sequence[Path], out: Path, with_published: bool = False) -> str:
    """Returns the main tables as Markdown."""
    runs = {run.path.resolve(): run for run in map(Entry.finished, locations)}
    _check_scorers(list(runs.values()))
    comparisons = compare(list(runs.values()))
    for remark in dict.fromkeys(remark for comparison in comparisons for remark in comparison.remarks):
        logger.warning(remark)

    files: dict[str, bytes] = {}
    sections = []
    for number, comparison in enumerate(comparisons, 1):
        made, suffix = tables(comparison), f"-{number}" if number > 1 else ""
        if with_published and (beside := published(comparison)).rows:
            made.insert(1, beside)
        elif with_published:
            logger.warning("%s", beside.caption)
            comparison.remarks.append(beside.caption)
        own = {"comparison": comparison, "galleries": list(galleries(comparison))}
        sections.append(own | _write(made, charts(comparison), suffix, files))
    overview = _write(list(by_backbone(comparisons)), by_answers(comparisons), "", files)
    pages = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    pages.filters |= {"cell_text": cell_text, "base64": lambda data: base64.b64encode(data).decode()}
    template = pages.from_string(Path(__file__).with_name("page.html").read_text("utf-8"))
    files["index.html"] = template.render(sections=sections, overview=overview).encode()
    replace_report(out, files)
    shown = (table for part in (overview, *sections) for table in part["tables"] if table.name in _PRINTED)
    return "\n".join(map(to_markdown, shown))


def _check_scorers(runs: Sequence[Entry]) -> None:
    """Scores of version 0.1 stand as they were, but not beside those of the corrected scorers."""
    any_corrected = any(run.versions("lavis-cl") != {"0.1.0"} or run.results.rescored_from for run in runs)
    for run in filter(Entry.outdated_stages, runs):
        problem = (
            f"{run.path} has scores that the corrected scorer '{run.results.scorer}' would change; "
            f"`lavis-cl rescore` with that scorer writes a copy to report in its place"
        )
        if any_corrected:
            raise UserError(problem)
        logger.warning("%s.", problem)


def _write(made: Sequence[Table], drawn: Iterable[Chart], suffix: str, files: dict[str, bytes]) -> dict[str, Any]:
    """Adds the tables and figures to `files`, and returns them as the page needs them."""
    for index, table in enumerate(made):
        name = f"tables/{table.name}{suffix}"
        name += f".{index}" if f"{name}.md" in files else ""
        files[f"{name}.md"], files[f"{name}.tex"] = to_markdown(table).encode(), to_latex(table).encode()
        files[f"{name}.csv"] = to_csv(table).encode("utf-8-sig")  # the mark is for Excel
    pictures: list[tuple[str, str, bytes]] = []
    with plots.style():
        for chart in drawn:
            name = re.sub(r"[^a-z0-9_]+", "-", chart.name.lower())[:80].strip("-") + suffix
            if f"figures/{name}.png" in files:  # long labels can shorten to the same name
                name += f".{len(pictures)}"
            for format in ("png", "pdf"):
                files[f"figures/{name}.{format}"] = plots.encode(chart.figure, format)
            pictures.append((name, chart.caption, files[f"figures/{name}.png"]))
    return {"tables": made, "pictures": pictures}
