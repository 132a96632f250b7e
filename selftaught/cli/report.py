"""`selftaught report`."""

import argparse
import logging
from pathlib import Path

from selftaught.errors import UserError, explained
from selftaught.files.storage import write_atomically
from selftaught.machine.console import Meter

log = logging.getLogger(__name__)
_RUN_LIMIT = 100


def run(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "selftaught report", description="Write one self-contained HTML page about runs, finished or not."
    )
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="A run directory. Several are overlaid.")
    parser.add_argument(
        "--out", type=Path, help="The default is report.html, in the run directory if there is one run."
    )
    given = parser.parse_args(arguments)
    paths = [path.expanduser() for path in given.runs]
    if len(paths) > _RUN_LIMIT:
        raise UserError(f"That is {len(paths)} runs, and a report takes at most {_RUN_LIMIT}.")
    out = (given.out or (paths[0] if len(paths) == 1 else Path()) / "report.html").expanduser()
    if out.exists() and (not out.is_file() or out.suffix.lower() not in (".html", ".htm")):
        raise UserError(f"{out} exists and is not an HTML file. Give another --out.")

    from selftaught.report.page import page
    from selftaught.report.runs import read_runs

    runs = read_runs(paths)
    with Meter("Drawing") as meter:
        text = page(runs, meter.update)
    with explained(f"Cannot write {out}", remedy="Give another --out."):
        write_atomically(out, text)
    log.info("Wrote %s.", out)
