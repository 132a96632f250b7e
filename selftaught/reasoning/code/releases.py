"""Where the problems with a name are: ours in the package, and EvalPlus's on this machine or at their release."""

import gzip
import hashlib
import logging
import os
import urllib.request
import zlib
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple

from selftaught.errors import UserError, did_you_mean
from selftaught.files.storage import cache_root, write_atomically

log = logging.getLogger(__name__)
BUNDLED = "starter"
_LARGEST_DOWNLOAD = 32 * 2**20


class Release(NamedTuple):
    file: str
    override: str
    """EvalPlus's own variable for a local copy."""
    url: str
    sha256: str
    """Of the decompressed file."""


RELEASES = {
    "humaneval": Release(
        "HumanEvalPlus.jsonl.gz",
        "HUMANEVAL_OVERRIDE_PATH",
        "https://github.com/evalplus/humanevalplus_release/releases/download/v0.1.10/HumanEvalPlus.jsonl.gz",
        "42526ec0e7d5f3ee0b06d6ced98f8c8bae3d76519151bfb3d36f79010645bd7f",
    ),
    "mbpp": Release(
        "MbppPlus.jsonl.gz",
        "MBPP_OVERRIDE_PATH",
        "https://github.com/evalplus/mbppplus_release/releases/download/v0.2.0/MbppPlus.jsonl.gz",
        "b54e762755248ca411b523c917fa9f93c07b5ff2966bf60b3917b853926a3dad",
    ),
}


def locate(problems: str) -> Path:
    """The file that a name or a path stands for."""
    if problems == BUNDLED:
        return Path(__file__).with_name("starter.jsonl")
    if problems in RELEASES:
        return _local_copy(RELEASES[problems])
    if not os.path.isfile(path := Path(problems).expanduser()):
        names = [BUNDLED, *RELEASES]
        hint = did_you_mean(problems.lower(), names) or f"The named sets are {', '.join(names)}."
        raise UserError(f"There is no problem file at {path}. {hint}")
    return path


def _local_copy(release: Release) -> Path:
    if override := os.environ.get(release.override):
        if not os.path.isfile(path := Path(override).expanduser()):
            raise UserError(f"{release.override} names {path}, which is not a file.")
        return path
    cached = cache_root() / "problems" / release.file
    folders = [Path(folder).expanduser() for folder in [os.environ.get("SELFTAUGHT_DATA")] if folder]
    copies = [folder / name for folder in folders for name in (release.file, release.file.removesuffix(".gz"))]
    if found := next(filter(Path.is_file, [*copies, cached]), None):
        return found
    log.info("Downloading %s.", release.url)
    remedy = f"Put a copy of {release.file} in the folder that SELFTAUGHT_DATA names, or set {release.override}."
    try:
        with urllib.request.urlopen(release.url, timeout=60) as response:
            packed = response.read(_LARGEST_DOWNLOAD)
        digest = hashlib.sha256(gzip.decompress(packed)).hexdigest()
        if digest != release.sha256:
            raise UserError(f"The download from {release.url} has the wrong checksum, and was not kept. {remedy}")
        write_atomically(cached, packed)
    except (OSError, EOFError, HTTPException, zlib.error) as error:
        raise UserError(f"Cannot download {release.url} to {cached.parent}: {error}. {remedy}") from error
    return cached
