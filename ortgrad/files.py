"""Writing files atomically."""

from __future__ import annotations

import contextlib
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from ortgrad.errors import OrtgradError


def write_whole(path: Path, data: bytes, mode: int = 0o666) -> None:
    """Write a temporary file and rename it, so that no reader sees a partial file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        temporary.touch(mode)
        temporary.write_bytes(data)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def drafts(folder: Path, sources: Iterable[Path] = ()) -> Iterator[Path]:
    """Yield a scratch folder. At the end, either all of its files move to `folder`, or none does.

    A file that would overwrite one of `sources` is an error.
    """
    created = [parent for parent in (folder, *folder.parents) if not parent.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".draft", dir=folder) as scratch:
            yield Path(scratch)
            _publish(Path(scratch), folder, list(sources))
        created = []
    except OSError as error:
        raise OrtgradError(f"Cannot write to {folder}: {error.strerror or error}.") from error
    finally:
        for parent in created:
            with contextlib.suppress(OSError):
                parent.rmdir()


def refuse_overwriting(target: Path, sources: Iterable[Path]) -> None:
    if target.is_dir():
        raise OrtgradError(f"Cannot write {target}: it is a folder.")
    if target.exists() and any(map(target.samefile, sources)):
        raise OrtgradError(f"{target} is an input, and is never overwritten. Choose another name.")


def _publish(scratch: Path, folder: Path, sources: list[Path]) -> None:
    """Move the scratch folder's files to `folder`, and restore the old files if that fails."""
    names = sorted(entry.name for entry in scratch.iterdir())
    for name in names:
        refuse_overwriting(folder / name, sources)
    backup = Path(tempfile.mkdtemp(dir=scratch))
    with contextlib.ExitStack() as undo:
        for name in names:
            if len(names) > 1 and (folder / name).exists():
                (folder / name).replace(backup / name)
                undo.callback((backup / name).replace, folder / name)
        for name in names:
            (scratch / name).replace(folder / name)
            undo.callback((folder / name).unlink)
        undo.pop_all()
