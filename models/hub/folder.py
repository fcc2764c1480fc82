"""Replacing a saved folder, so that neither a mistake nor an interruption loses anything."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import safetensors

from .files import WEIGHTS

_LISTING = "saved_files"


def listing(files: Iterable[str]) -> dict[str, str]:
    """Metadata for the weights' file, by which a later save knows what it may replace."""
    return {_LISTING: json.dumps(sorted(files))}


def check_replaceable(folder: str | Path) -> Path:
    """The folder itself, with links followed. It must be new, empty, or just as a save left it."""
    path = Path(folder).expanduser().resolve()
    if not (nearest := next(x for x in (path, *path.parents) if x.exists())).is_dir():
        raise NotADirectoryError(f"Cannot save to {folder}: {nearest} is a file.")
    if path.exists():
        held = {x.relative_to(path).as_posix() for x in path.iterdir()}
        ours = _saved_paths(path)
        held |= {x.relative_to(path).as_posix() for inner in held & ours for x in (path / inner).rglob("*")}
        if others := held - ours:
            raise FileExistsError(f"{folder} holds {min(others)}, which no save wrote. Give a new or empty folder.")
        if path.is_mount() or Path.cwd().is_relative_to(path):
            raise OSError(f"{folder} is a mount point or in use as the working folder. Give a folder inside it.")
    if not os.access(writable := path.parent if path.exists() else nearest, os.W_OK):
        raise PermissionError(f"Cannot save to {folder}: {writable} is not writable.")
    return path


def _saved_paths(folder: Path) -> set[str]:
    try:
        with safetensors.safe_open(folder / WEIGHTS, framework="numpy") as stored:
            files = json.loads((stored.metadata() or {}).get(_LISTING, "[]"))
    except (OSError, safetensors.SafetensorError):
        return set()
    return {x.as_posix() for file in files for x in (Path(file), *Path(file).parents)}


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """An empty folder to fill, which takes the place of `folder` only once it is whole and on the disk."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    work = Path(tempfile.mkdtemp(prefix=f"{folder.name}.saving-", dir=folder.parent))
    new, old = work / "new", work / "old"
    try:
        new.mkdir()
        yield new
        for file in filter(Path.is_file, new.rglob("*")):
            with file.open("r+b") as opened:
                os.fsync(opened.fileno())
        if check_replaceable(folder).exists():
            shutil.copymode(folder, new)
            folder.rename(old)
        new.rename(folder)
    finally:
        if old.exists() and new.exists():
            old.rename(folder)
        shutil.rmtree(work)
