"""We delete only what we can show that we wrote. Every deletion goes through `Owned`."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from hloflow.spec.errors import InputError, some
from hloflow.storage.fs import files, local
from hloflow.storage.fs.backend import FileInfo

_PRIVATE = re.compile(r"/\.hloflow(-[0-9a-f]{16}|-series)?(/|$)")
_SYSTEM_FILES = re.compile(
    r"\.DS_Store|\._.+|Thumbs\.db|[Dd]esktop\.ini|\.directory|\.gitkeep"
    r"|\.nfs[0-9a-f]+|\.fuse_hidden[0-9a-f]+"
)


def is_system_file(path: str) -> bool:
    """A file that a file manager or file system makes. It is neither deleted nor refused."""
    return bool(_SYSTEM_FILES.fullmatch(os.path.basename(path)))


@dataclass(frozen=True)
class Owned:
    """The files below `root` that are shown to be ours. Paths are relative to it."""

    root: str
    shows: Callable[[str], object]
    folders: tuple[str, ...] = ("",)
    """Where below `root` to look."""

    @classmethod
    def listed(cls, root: str, paths: Iterable[str], folders: tuple[str, ...] = ("",)) -> Owned:
        """Those that a record of ours lists, such as a manifest, or that we have just written."""
        return cls(root, frozenset(paths).__contains__, folders)

    @classmethod
    def named(cls, root: str, names: re.Pattern[str], folders: tuple[str, ...] = ("",)) -> Owned:
        """Those with the names that we give, in a place that is known to be ours."""
        return cls(root, names.fullmatch, folders)

    @classmethod
    def private(cls, root: str) -> Owned:
        """All that is in a working folder of ours: `.hloflow`, or one named after that."""
        if not _PRIVATE.search(root):
            raise ValueError(f"{root} isn't a working folder of ours")
        return cls(root, bool)

    def __contains__(self, path: str) -> bool:
        return bool(self.shows(path) or local.PARTIAL.fullmatch(os.path.basename(path)))

    def present(self) -> dict[str, FileInfo]:
        """Our files that are there."""
        return {path: file for path, file in self._listing().items() if path in self}

    def foreign(self) -> list[str]:
        """Whatever else is there. A link to a folder is never ours, nor is what it leads to."""
        others = (path for path in self._listing() if path not in self and not is_system_file(path))
        return sorted({*others, *self._links()})

    def require_nothing_foreign(self) -> None:
        """Refuse a place whose replacement would lose somebody's files, or mix them with ours."""
        if foreign := self.foreign():
            raise InputError(
                f"{self.root} holds files that hloflow didn't write: {some(foreign)}",
                "Move them out, or choose another DEST. Not even --overwrite deletes them.",
                occupied=True,
            )

    def remove(self, path: str) -> None:
        """Delete one file, if it is there."""
        url = files.join(self.root, path)
        if path not in self or ".." in path.split("/"):
            raise ValueError(f"nothing shows that we wrote {url}")
        with files.explained("delete", url):
            files.backend(url).remove(url)

    def clear(self, keep: Collection[str] = ()) -> int:
        """Delete our files but for `keep`, and the folders left empty; give the size that is kept.

        No writer may be at work there, since what killed ones left goes too.
        """
        present = self.present()
        for path in present:
            if path not in keep:
                self.remove(path)
        self.tidy()
        return sum(file.size for path, file in present.items() if path in keep)

    def tidy(self) -> None:
        """Delete only what killed writers of our files left, and empty folders."""
        for folder in self.folders:
            url = files.join(self.root, folder).rstrip("/")
            if not os.path.islink(url):
                with files.explained("clean up", url):
                    files.backend(url).tidy(url, lambda u: u.removeprefix(f"{self.root}/") in self)

    def _listing(self) -> dict[str, FileInfo]:
        return {
            f"{folder}/{path}".lstrip("/"): file
            for folder in self.folders
            if not (folder and os.path.islink(files.join(self.root, folder)))
            for path, file in files.list_files(files.join(self.root, folder).rstrip("/")).items()
        }

    def _links(self) -> list[str]:
        if files.is_remote(self.root):
            return []
        tops = [files.join(self.root, folder) for folder in self.folders]
        below = (
            os.path.join(parent, name)
            for top in tops
            if not os.path.islink(top)
            for parent, names, _ in os.walk(top)
            for name in names
        )
        return [os.path.relpath(p, self.root) for p in (*tops, *below) if os.path.islink(p)]
