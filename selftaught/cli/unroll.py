"""`selftaught unroll`: tune one C file, and write it with unroll pragmas."""

import argparse
import logging
import os
import shlex
import shutil
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

from selftaught.cli import configs
from selftaught.console import Meter, printable
from selftaught.errors import UserError, require_at_least
from selftaught.storage import replacing
from selftaught.unroll import tuning
from selftaught.unroll.program_files import Program, program_of
from selftaught.unroll.settings import METHODS, Settings
from selftaught.unroll.subject import Subject

if TYPE_CHECKING:
    from selftaught.rl.adaptation import Adaptation
    from selftaught.rl.policy import Policy

_SHORT_SECONDS = 0.002
log = logging.getLogger(__name__)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "selftaught unroll",
        usage="%(prog)s FILE.c --out TUNED.c [options] [-- compiler flags and further sources]",
        description="Find unroll factors that make a C program faster than -O3, and write them as pragmas.",
        allow_abbrev=False,
    )
    parser.add_argument("source", metavar="FILE.c")
    parser.add_argument("--out", help="The tuned source. The default is FILE.tuned.c.")
    parser.add_argument("--overwrite", action="store_true", help="Let --out be FILE.c itself.")
    add = parser.add_argument_group("running the program").add_argument
    add("--driver", help="A C file with main, for a file that has none.")
    add("--args", help="Its arguments, as one string: --args='-n 5 data.txt'.")
    add("--stdin", help="A file for its standard input.")
    add("--cwd", help="Its working directory. The default is this one.")
    add(
        "--compare",
        action="append",
        help="stdout, stderr or a file that it writes; repeatable (default: both streams).",
    )
    add("--ignore", metavar="PATTERN", help="Lines of output that match this regular expression are not compared.")
    add("--timeout", type=float, default=Settings.timeout, help="Seconds for one run (default: %(default)s).")
    add = parser.add_argument_group("searching").add_argument
    add("--budget", type=int, default=16, help="Distinct builds that may be measured (default: %(default)s).")
    add("--method", choices=METHODS, default=METHODS[0], help="The default is %(default)s.")
    add("--policy", help="A run directory, checkpoint or exported .zip, in place of the bundled policy.")
    add("--seed", type=int, default=0)
    add("--max_loops", type=int, default=Settings.max_loops, help="The hottest so many (default: %(default)s).")
    add = parser.add_argument_group("compiling and measuring").add_argument
    add("--compiler", help="A clang, 14 or later. The default is clang, or else the newest clang-N on PATH.")
    add("--arch", help="A target triple, such as aarch64-linux-gnu. The default is this machine.")
    add("--cpu", help="The processor to compile for and to model, such as cortex-a55.")
    add("--runner", help="A command that is given an executable and its arguments, and runs it on the target.")
    add("--reward", choices=("auto", "timed", "modelled"), default="auto", help="auto models another architecture.")
    add("--pairs", type=int, default=Settings.pairs, help="Paired runs in a measurement (default: %(default)s).")
    add("--size_penalty", type=float, default=Settings.size_penalty, help="For each KiB added, if modelled.")
    add("--store", help="The folder for measurements. The default is in selftaught's cache.")
    return parser


def run(arguments: list[str]) -> None:
    end = arguments.index("--") if "--" in arguments else len(arguments)
    given, flags = _parser().parse_args(arguments[:end]), arguments[end + 1 :]
    require_at_least(0, budget=given.budget, seed=given.seed)
    settings = Settings(**{each.name: getattr(given, each.name) for each in fields(Settings)})
    entry = {key: getattr(given, key) for key in ("source", "driver", "args", "stdin", "cwd", "compare", "ignore")}
    program = program_of(entry | {"flags": flags}, Path())
    out = Path(given.out).expanduser() if given.out else Path(given.source).with_suffix(".tuned.c")
    _require_writable(out, program, [], given.overwrite)
    subject = Subject(program, settings)
    _require_writable(out, program, [*subject.builder.further, *subject.builder.source.headers], given.overwrite)
    if subject.runner.first.seconds < _SHORT_SECONDS and not settings.modelled:
        log.warning("A run takes under 2 ms, much of which is starting the process. Give the program more work.")

    from selftaught.unroll import search  # torch takes seconds to import

    policy, adaptation = policy_of(given.policy)
    with Meter("Measuring") as meter:
        spending = search.Search(subject, given.budget, lambda spent: meter.update(spent / (given.budget + 2)))
        outcome = tuning.conclude(subject, search.run(spending, given.method, policy, adaptation, given.seed))
    try:
        with replacing(out.resolve()) as temporary:
            temporary.write_bytes(outcome.text)
            if out.exists():
                shutil.copymode(out, temporary)
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error.strerror}.") from error
    print(printable(tuning.report(subject, outcome, list(spending.measured.values()), out)))
    if any(outcome.choice):
        print(printable(f"Build it with: {shlex.join(_build_command(subject, out, given.driver, flags))}"))


def _require_writable(out: Path, program: Program, others: list[Path | str], overwrite: bool) -> None:
    if out.exists():
        if not out.is_file():
            raise UserError(f"--out names {out}, which is not a plain file.")
        if out.samefile(program.source) and not overwrite:
            raise UserError(f"--out names the source itself, {out}. Choose another file, or add --overwrite.")
        named = [program.stdin, *others, *(program.cwd / word for word in (*program.args, *program.compare))]
        if any(path and os.path.isfile(path) and out.samefile(path) for path in named):
            raise UserError(f"--out names {out}, which the program needs. Choose another file.")
    folder = next(each for each in out.resolve().parents if each.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UserError(f"Cannot write {out}: {folder} is not a folder that you may write to.")


def _build_command(subject: Subject, out: Path, driver: str | None, flags: list[str]) -> list[str]:
    def as_file(path: str | Path) -> str:
        return f"./{path}" if str(path).startswith(("-", "@")) else str(path)

    toolchain, source = subject.builder.toolchain, subject.program.source
    moved = out.resolve().parent != source.resolve().parent
    beside = ["-iquote", as_file(os.path.relpath(source.parent))] * (moved and b'"' in b"".join(_includes(subject)))
    rest = [word for word in flags if Path(os.path.abspath(word)) != source]
    files = [as_file(each) for each in (out, driver) if each]
    compiler = subject.settings.compiler or Path(toolchain.clang).name
    return [compiler, "-O3", *toolchain.target, *beside, *files, *rest, *["-lm"] * ("-lm" not in rest)]


def _includes(subject: Subject) -> list[bytes]:
    return [line for line in subject.builder.source.text.splitlines() if b"include" in line]


def policy_of(where: str | None) -> tuple["Policy", "Adaptation"]:
    """A policy that has no inner loop of its own gets that of the `unroll` recipe."""
    from selftaught.rl.adaptation import Adaptation
    from selftaught.unroll import policies

    adaptation = Adaptation(**configs.read(configs.find("unroll"))["model"]["init_args"]["adaptation"])
    if where is None or where.endswith(".zip"):
        return policies.from_archive(Path(where).expanduser() if where else policies.BUNDLED), adaptation

    from selftaught.cli.commands import trained_module

    module = trained_module(Path(where).expanduser())
    policy = policies.checked(getattr(module, "policy", None), where)
    return policy, getattr(module, "adaptation", adaptation)
