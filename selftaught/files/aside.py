"""Keeping a file or a folder that is in the way under another name."""

import itertools
import os
import shutil
from pathlib import Path

from selftaught.files.storage import replacing, writing


def set_aside(path: Path, *, copy: bool = False) -> Path:
    """Rename or copy it to a free name with `.superseded` in it, and return that.

    A checkpoint loses its suffix, so that nothing resumes from it by mistake.
    """
    suffix = "" if path.suffix == ".ckpt" else path.suffix
    marks = (f"-{number}" * (number > 1) for number in itertools.count(1))
    names = (path.with_name(f"{path.stem}.superseded{mark}{suffix}") for mark in marks)
    aside = next(name for name in names if not os.path.lexists(name))
    if copy:
        with replacing(aside) as temporary:
            shutil.copyfile(path, temporary)
    else:
        with writing(aside):
            path.rename(aside)
    return aside
