"""Compiles and links versions of one program in a scratch folder."""

import os
import re
import shlex
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from selftaught.errors import UserError
from selftaught.files.storage import writing
from selftaught.unroll import remarks
from selftaught.unroll.inputs import dependencies
from selftaught.unroll.ir import Module
from selftaught.unroll.program_files import Program
from selftaught.unroll.source import MAIN, Position, Source, line_directive, read_source
from selftaught.unroll.store import digest_of
from selftaught.unroll.toolchain import Toolchain, ToolError, call, linker_of, split_flags, system_folders

_NO_MAIN = re.compile(r"undefined (reference to .|symbol: )main\b|\"_main\", referenced")


class MissingHeaderError(UserError):
    """Of a library that bundled programs use."""


class Compiled(NamedTuple):
    code: str
    """A digest of the object file, which has no debug information."""
    effects: dict[Position, remarks.Effect]


class Builder:
    """Each step overwrites the files of the same step before it."""

    def __init__(self, program: Program, toolchain: Toolchain) -> None:
        self.program, self.toolchain = program, toolchain
        self._scratch = tempfile.TemporaryDirectory(prefix="selftaught-unroll-")
        self.folder = Path(self._scratch.name)
        self._copy, self.object = self.folder / "source" / MAIN, self.folder / "main.o"
        self._copy.parent.mkdir()
        self._last: tuple[bytes, Compiled] | None = None
        self.flags, self.further = split_flags(program)
        self.level = [each for each in (*toolchain.flags, *self.flags) if re.fullmatch(r"-O\w*", each)][-1]
        self.name = os.path.relpath(program.source, program.folder)
        """What `__FILE__` gives."""
        self.headers: list[Path] = []
        """The user's own that any of the sources includes."""
        self._listing = ["-MD", "-MT", "made", "-MF", str(self.folder / "rule")]
        text = read_source(program.source)
        try:
            numbered = line_directive(1, MAIN) + text.removeprefix(b"\xef\xbb\xbf")
            preprocessed = self._on_copy(numbered, "-E", *self._listing).replace(os.fsencode(self._copy), b"")
            self._note_headers()
            self.source = Source(program.source, text, preprocessed, program.folder)
            self.baseline = self.compile(self.source.with_pragmas({}, numbered=True))
            self._objects = [self._compile_further(number, path) for number, path in enumerate(self.further)]
        except ToolError as error:
            kind = MissingHeaderError if re.search(r"'(stb/\w+|xxhash).h' file not found", str(error)) else UserError
            raise kind(f"{program.source} does not compile:\n{self._explained(error)}") from None
        archives = [path for word in self.flags if os.path.isfile(path := program.folder / word)]
        self.rest = digest_of(toolchain.version, toolchain.flags, self.flags, self._objects, archives)
        """A digest of all that goes into a build, except the text of the source."""
        self.text = digest_of(text, preprocessed, list(self.source.headers.values()))

    def _explained(self, error: ToolError) -> str:
        message = str(error).replace(str(self._copy), MAIN).replace(MAIN, str(self.program.source))
        if (settings := self.toolchain.settings).foreign and re.search("file not found|link|ld", message):
            message += f"\nBuilding for {settings.arch} needs its C library and linker: apt install "
            message += shlex.quote(f"gcc-{settings.arch}")
            message += " libc6-dev-arm64-cross" * (settings.machine == "aarch64")
        return message

    def _note_headers(self) -> None:
        system = system_folders(self.toolchain.clang, tuple(self.toolchain.target))
        self.headers += dependencies(rule := self.folder / "rule", self.program.folder, system)
        rule.unlink(missing_ok=True)

    def _command(self, *arguments: str | Path, last: Iterable[str]) -> list[str]:
        return [self.toolchain.clang, *self.toolchain.flags, *map(str, arguments), *self.flags, *last]

    def _clang(self, *arguments: str | Path, last: Iterable[str]) -> bytes:
        return call(self._command(*arguments, last=last), self.program.folder)

    def _on_copy(self, text: bytes, *options: str) -> bytes:
        with writing(self._copy):
            self._copy.write_bytes(text)
        # Without the last, debug information would shorten the names of files near the working directory.
        place = ["-iquote", str(self.program.source.parent), f"-fmacro-prefix-map={self._copy.parent}/="]
        place.append(f"-fmacro-prefix-map={MAIN}={self.name}")
        return self._clang(*place, self._copy, last=[*options, "-fdebug-compilation-dir=/"])

    def _compile_further(self, number: int, path: Path) -> Path:
        made, options = self.folder / f"further-{number}.o", ["-iquote", str(path.parent)]
        text = read_source(path)
        for name in re.findall(rb'^\s*#\s*include\s*"([^"\n]+)"', text, re.MULTILINE):
            if os.path.realpath(path.parent / os.fsdecode(name)) == os.path.realpath(self.program.source):
                raise UserError(f"{path} includes {self.name}, so the two cannot be linked. Tune {path.name} instead.")
        if text != path.read_bytes():
            (path := made.with_suffix(path.suffix)).write_bytes(text)
        self._clang(*options, path, last=["-g0", "-c", "-o", str(made), *self._listing])
        self._note_headers()
        return made

    def compile(self, text: bytes) -> Compiled:
        """Into `object`."""
        if self._last is None or self._last[0] != text:
            self._last, record = None, self.folder / "remarks.yaml"
            # The driver's own option for this would add line tables to the object.
            options = ["-opt-record-file", str(record), "-opt-record-passes", remarks.PASSES]
            self._on_copy(
                text, "-g0", *(word for each in options for word in ("-Xclang", each)), "-c", "-o", str(self.object)
            )
            effects = remarks.effects_of(record.read_text("utf-8", errors="replace"), self.program.folder)
            self._last = text, Compiled(digest_of(self.object.read_bytes()), effects)
        return self._last[1]

    def emit(self, text: bytes, *options: str) -> str:
        """Assembly with line tables, unless the options say otherwise."""
        made = self.folder / "emitted"
        self._on_copy(text, "-gline-tables-only", "-gcolumn-info", "-S", *options, "-o", str(made))
        return made.read_text("utf-8", errors="replace")

    def ir(self, text: bytes, *options: str) -> Module:
        return Module(self.emit(text, "-emit-llvm", "-fno-discard-value-names", *options), self.program.folder)

    def link(self, name: str, *inputs: Path, options: Iterable[str] = ()) -> Path:
        """An executable of `inputs`, or of what was compiled last."""
        made = self.folder / name
        made.unlink(missing_ok=True)
        static = ["-static"] * self.toolchain.settings.foreign
        try:
            command = self._command(
                *inputs or [self.object], *self._objects, last=["-lm", *static, *options, "-o", str(made)]
            )
            call(command if inputs else linker_of(tuple(command), self.program.folder), self.program.folder)
        except ToolError as error:
            if _NO_MAIN.search(str(error)):
                raise UserError(
                    f"{self.program.source} has no main. Name a driver: a C file whose main calls it on typical "
                    "inputs and prints the results."
                ) from None
            raise ToolError(f"{self.program.source} does not link:\n{self._explained(error)}") from None
        return made
