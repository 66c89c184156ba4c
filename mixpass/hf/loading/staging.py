"""Replaces several files of a folder at once. After an error or a kill, readers find all the old or all the new.

The new files are written to `new/` in a hidden folder, and the old ones get hard links in `old/`. Each name then
becomes a symbolic link through `current`, which leads to `old/`. One rename points `current` at `new/`, and the links
give way to the files that they lead to. Unlike swapping two folders, this works in a mount point and on NFS.
"""

import errno
import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

PREFIX = ".mixpass-saving-"
NO_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EXDEV)  # as FAT and mounted buckets answer


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _locked(folder: Path, wait: bool = True) -> Iterator[bool]:
    """Whether it has the lock, which the system frees if the process is killed. Some file systems have no locks."""
    with _opened(folder) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            locked = False
        else:
            locked = True
        yield locked


def _flush(folder: Path) -> None:
    for path in *folder.rglob("*"), folder:
        with _opened(path) as descriptor:
            try:
                os.fsync(descriptor)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network shares cannot flush a folder.
                    raise


def _files(folder: Path) -> set[Path]:
    return {path.relative_to(folder) for path in folder.rglob("*") if not path.is_dir()}


def _point(link: Path, target: Path, stage: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    os.symlink(os.path.relpath(target, link.parent), stage / "link")
    os.replace(stage / "link", link)


def _switch(folder: Path, stage: Path, names: list[Path]) -> None:
    old = [name for name in names if (folder / name).exists()]
    try:
        for name in old:
            (kept := stage / "old" / name).parent.mkdir(parents=True, exist_ok=True)
            (os.symlink if (folder / name).is_symlink() else os.link)((folder / name).resolve(), kept)
        _point(stage / "current", stage / "old", stage)
    except OSError as error:
        if error.errno not in NO_LINKS:
            raise
        return _switch_without_links(folder, stage, old)
    for name in names:
        _point(folder / name, stage / "current" / name, stage)
    return _point(stage / "current", stage / "new", stage)


def _switch_without_links(folder: Path, stage: Path, old: list[Path]) -> None:
    """The configs leave first and arrive last, so that no mix of the two sets can be loaded."""

    def configs_first(names: Iterable[Path]) -> list[Path]:
        return sorted(names, key=lambda name: name.name not in ("config.json", "adapter_config.json"))

    moves = [(folder / name, stage / "moved" / name) for name in configs_first(old)]
    moves += [(stage / "new" / name, folder / name) for name in configs_first(_files(stage / "new"))[::-1]]
    with ExitStack() as undo:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            os.replace(source, target)
            undo.callback(os.replace, target, source)
        undo.pop_all()
    shutil.rmtree(stage / "moved", ignore_errors=True)


def _settle(folder: Path, stage: Path) -> None:
    """Finishes a switch or undoes it, whichever way `current` points."""
    for name in _files(stage / "old") | _files(stage / "new"):
        link, target = folder / name, stage / "current" / name
        if link.is_symlink() and stage.name in link.readlink().parts:
            os.replace(target, link) if target.exists() else link.unlink()
    if not _files(stage / "moved"):  # Otherwise it has the only copy of a file.
        shutil.rmtree(stage)


@contextmanager
def replacing(folder: Path, outdated: Callable[[Path], Iterable[Path]]) -> Iterator[Path]:
    """Gives an empty folder to write to. `outdated(that)` names the files of `folder` that go with no replacement."""
    (folder := folder.resolve()).mkdir(parents=True, exist_ok=True)
    with ExitStack() as in_use:
        with _locked(folder):
            for earlier in folder.glob(f"{PREFIX}*"):
                with _locked(earlier, wait=False) as abandoned:
                    if abandoned:
                        _settle(folder, earlier)
            stage = Path(tempfile.mkdtemp(prefix=PREFIX, dir=folder))
            in_use.enter_context(_locked(stage))
        try:
            with suppress(OSError):
                shutil.copymode(folder, stage)  # Other users read through it.
            (new := stage / "new").mkdir()
            yield new
            gone = {name for name in outdated(new) if (folder / name).exists()}
            _flush(new)
            in_use.enter_context(_locked(folder))
            _switch(folder, stage, sorted(gone | _files(new)))
        finally:
            _settle(folder, stage)
