"""Describes a folder so fully that any change to it shows."""

from pathlib import Path


def contents(folder, *, with_identity=False):
    """`with_identity` also tells a file from a copy that was put in its place."""

    def describe(path):
        held = str(path.readlink()) if path.is_symlink() else None if path.is_dir() else path.read_bytes()
        status = path.lstat()
        identity = status.st_ino, status.st_mode, None if held is None else (status.st_mtime_ns, status.st_ctime_ns)
        return (held, identity) if with_identity else held

    return {str(path.relative_to(folder)): describe(path) for path in Path(folder).rglob("*")}
