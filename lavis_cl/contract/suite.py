"""Every check on each backbone, as lines for the terminal."""

import logging
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from lavis_cl.contract import ranks
from lavis_cl.contract.checks import CHECKS, Broken, Case
from lavis_cl.contract.fixtures import write_projects
from lavis_cl.errors import UserError


def check_method(name: str, options: Sequence[str], say: Callable[[str], None]) -> None:
    """An exception in the method's own code keeps its traceback."""
    logging.getLogger("lavis_cl").setLevel(logging.ERROR)
    failures = 0
    with tempfile.TemporaryDirectory() as temporary:
        folder, chosen = Path(temporary), [f"model.method.name={name}", *options]
        cases = {key: Case(project, chosen, folder / "runs" / key) for key, project in write_projects(folder).items()}
        for case in cases.values():
            _ = case.unbroken  # most faults show here, with a plainer traceback than under the launcher
        ranks.launch([case.job for case in cases.values()])
        for backbone, case in cases.items():
            for check in CHECKS:
                try:
                    check(case)
                    say(f"ok      {backbone}: {name} {check.__doc__}")
                except Broken as error:
                    failures += 1
                    say(f"FAILED  {backbone}: {name} {check.__doc__}: {error}")
    if failures:
        raise UserError(f"{name} fails {failures} of {len(cases) * len(CHECKS)} checks")
