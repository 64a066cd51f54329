#!/usr/bin/env python3
# /// script
# requires-python = ">=3.10"
# dependencies = [
#   "packaging>=21.3",
#   "tomli; python_version < '3.11'",
#   "isal; python_version < '3.16' and sys_platform == 'linux' and platform_machine in 'x86_64 aarch64'",
#   "isal; python_version < '3.16' and sys_platform == 'darwin'",
#   "isal; python_version < '3.16' and sys_platform == 'win32' and platform_machine == 'AMD64'",
# ]
# ///
"""Work on PyTorch and its neighbours without compiling them.

The compiled files of a published wheel are linked into a checkout of the commit they
were built from. Every command that changes a tree goes the same way:

    choose a build -> fetch it into the cache -> plan -> apply, with a journal -> receipt

The file has six parts, and none uses a later one:

    1  Foundations      errors, text, files, the log, child processes, locks
    2  Values           the project table, versions, wheels, builds, the receipt
    3  Getting wheels   HTTP, indexes, downloads, archives, the cache
    4  The workspace    git, placed files, the venv, the journal, git hooks
    5  The pipeline     choosing a build, installers, planning, compiling, status, applying
    6  Commands         each command beside its flags, and `main`

Each part opens with a list of its sections: search for "# Part". A section is like a module.
A name that starts with an underscore is private to it, and the others are its interface.

docs/contributing.md gives the reasons for the design, and says where additions go.
So that `status` starts quickly, slow imports are made where they are used, and records
are named tuples: a dataclass takes ten times as long to define.
"""

from __future__ import annotations

import sys

# This comes before all that an older Python fails on. One that cannot even parse it prints the line.
if (python_found := sys.version_info[:3]) < (3, 10):  # nightly.py needs Python 3.10 or newer
    sys.exit(
        f"error: nightly.py needs Python 3.10 or newer, and {sys.executable} is {'.'.join(map(str, python_found))}\n"
        "help: Run it with a newer one, as in `python3.12 nightly.py` or `uv run nightly.py`."
    )

import argparse
import errno
import gc
import hashlib
import importlib.util
import io
import itertools
import json
import os
import re
import shlex
import shutil
import signal
import stat
import struct
import subprocess
import tempfile
import threading
import time
import zlib
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from datetime import date, datetime, timedelta, timezone
from functools import cache, cached_property, lru_cache, partial
from os.path import dirname, exists, expanduser, isdir, isfile, lexists, normpath, realpath, relpath
from pathlib import Path
from types import ModuleType, UnionType
from typing import (
    IO,
    TYPE_CHECKING,
    Annotated,
    Any,
    Generic,
    Literal,
    NamedTuple,
    NoReturn,
    Protocol,
    TypeVar,
    get_args,
    get_origin,
    get_type_hints,
)
from urllib.parse import quote, unquote, urljoin, urlsplit

if TYPE_CHECKING:
    from email.message import Message
    from http.client import HTTPResponse
    from ssl import SSLContext
    from urllib.request import BaseHandler, OpenerDirector
    from zipfile import ZipInfo

    from packaging.requirements import Requirement
    from packaging.version import Version

__version__ = "1.1.0"
__all__ = ["main"]

T = TypeVar("T")

# ######################################################################################
# Part 1: Foundations
# ######################################################################################

# They know nothing of wheels or git.
#
#   Errors and text            `Error` and its kinds, `listed` and `plural` for messages, `variable`
#   The system                 `HOST`, and all that differs on Windows; `import_or_borrow`
#   Files                      relative paths, `read_text`, `write_atomically`, `FolderScan`
#   The log                    `log`, through which all output goes; `redact`
#   Threads and processes      `Task`, `Lock`, `uninterrupted`, `run_child`

# ======================================================================================
# Errors and text
# ======================================================================================

# ---- Errors --------------------------------------------------------------------------


class Error(Exception):
    """An expected failure: its cause, and what the user can do next."""

    kind = "failure"  # for scripts
    exit_code = 1

    def __init__(self, cause: str, remedy: str | None = None, paths: Sequence[str] = ()) -> None:
        super().__init__(cause)
        self.remedy = remedy
        self.paths = paths  # in the tree, that it is about


class UsageError(Error):
    """A command line or a variable that makes no sense."""

    kind = "usage"
    exit_code = 2


class CannotRenameFolder(Error):
    """A folder that cannot be renamed, as on some network file systems, or in a container whose image holds it."""


class UnusableBuild(Error):
    """A build that was obtained, but does not work here."""

    kind = "unusable-build"


class ImportFailure(UnusableBuild):
    """The import check has failed, and nothing is wrong with the files."""

    kind = "import"


class Conflict(Error):
    """A move that git cannot make by itself."""

    kind = "conflict"


class LossyRebase(Error):
    """A rebase that would lose a change, or pass someone else's off as the user's."""

    kind = "conflict"


class InUse(Error):
    """Another run has what we need, and may be waiting for us."""


class UncommittedWork(Error):
    kind = "uncommitted-work"


@contextmanager
def explaining_os_errors(cause: str, remedy: str) -> Iterator[None]:
    """Turn an OSError into an Error whose cause ends in the system's reason."""
    try:
        yield
    except OSError as error:
        raise Error(f"{cause}: {error.strerror}", remedy) from None


def _program_name() -> str:
    """Return what the user types to run us: `nightly` once installed, else the file's name."""
    if Path(sys.argv[0]).name in ("nightly", "nightly.exe"):
        return "nightly"
    return "nightly.py"


PROGRAM = _program_name()
OWN_CODE = Path(__file__).read_bytes()  # a move of git may put another program at that path
ANOTHER_BUILD_ADVICE = f"Choose another build with --date or --wheel-version; `{PROGRAM} list` shows them."


# ---- Text ----------------------------------------------------------------------------

SHA = "[0-9a-fA-F]{40}"
MB = 1_000_000
GB = 1000 * MB


def decode_text(data: bytes, encoding: str = "utf-8") -> str:
    """Decode text as people save it: with any line ends, and any byte-order mark, which overrules the encoding."""
    if data.startswith(b"\xef\xbb\xbf"):
        encoding = "utf-8-sig"
    elif data.startswith((b"\xff\xfe", b"\xfe\xff")):
        encoding = "utf-16"
    text = data.decode(encoding, "replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def decode_exactly(data: bytes) -> str:
    """Decode any bytes to text that `encode_exactly` turns back into the same bytes."""
    return data.decode("utf-8", "surrogateescape")


def encode_exactly(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield each line's number and stripped text, skipping blank lines and comments."""
    for number, raw in enumerate(text.split("\n"), start=1):
        line = raw.strip()
        if line and not line.startswith("#"):
            yield number, line


def content_lines(text: str) -> list[str]:
    """Return the stripped lines, without blank ones and comments."""
    return [line for _, line in numbered_lines(text)]


def numbers_in(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]{1,18}", text)))


def first_number_in(text: str) -> int | None:
    return first(numbers_in(text))


def dotted(numbers: Iterable[int]) -> str:
    return ".".join(map(str, numbers))


def first(values: Iterable[T]) -> T | None:
    return next(iter(values), None)


def unique(values: Iterable[T]) -> list[T]:
    """Return each value once, in the order of first appearance."""
    return list(dict.fromkeys(values))


def grouped(pairs: Iterable[tuple[str, T]]) -> dict[str, list[T]]:
    groups: dict[str, list[T]] = {}
    for key, value in pairs:
        groups.setdefault(key, []).append(value)
    return groups


def reachable(start: Iterable[T], next_of: Callable[[T], Iterable[T]]) -> list[T]:
    """Return those values and all that they lead to, the nearest first. Values that print alike count as one."""
    found: dict[str, T] = {}
    waiting = list(start)
    for value in waiting:
        if str(value) not in found:
            found[str(value)] = value
            waiting += next_of(value)
    return list(found.values())


def with_keys(mapping: Mapping[str, T], keys: Iterable[str]) -> dict[str, T]:
    return {key: mapping[key] for key in keys if key in mapping}


def without_keys(mapping: Mapping[str, T], keys: Collection[str]) -> dict[str, T]:
    return {key: value for key, value in mapping.items() if key not in keys}


@cache
def _verbose_pattern(text: str) -> re.Pattern[str]:
    return re.compile(text, re.VERBOSE)


def matches(pattern: str, text: str) -> bool:
    return _verbose_pattern(pattern).fullmatch(text) is not None


def matching(pattern: str, texts: Iterable[str]) -> list[str]:
    """Return the texts that a verbose regular expression matches in full."""
    return list(filter(_verbose_pattern(pattern).fullmatch, texts))


def short_hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:10]


def today() -> date:
    return datetime.now(timezone.utc).date()


def plural(number: int, noun: str) -> str:
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {noun}s"


def listed(names: Iterable[object], limit: int = 6) -> str:
    """Join the names into a list that is short enough for a sentence."""
    words = [str(name) for name in names]
    if not words:
        return "none"
    text = ", ".join(words[:limit])
    if len(words) > limit:
        text += f" and {len(words) - limit:,} more"
    return text


def indented(text: str) -> str:
    """Return the last lines of a text, indented to go under the first line of a message."""
    lines = text.strip().splitlines()
    return "".join(f"\n  {line}" for line in lines[-25:])


def human_size(size: float) -> str:
    if size >= GB:
        return f"{size / GB:.1f} GB"
    if size >= MB:
        return f"{size / MB:.0f} MB"
    return f"{size / 1000:.0f} kB"


def did_you_mean(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """Return a sentence that suggests the closest choice, to start a remedy with, or "" if none is close."""
    import difflib

    return "".join(f"Did you mean {close}? " for close in difflib.get_close_matches(word, list(choices), 1, cutoff))


# ---- Environment variables -----------------------------------------------------------

_QUANTITY = r"(?P<number>[0-9]{1,15}(\.[0-9]+)?) *(?P<unit>\w*)"


def variable(name: str) -> str | None:
    """Return an environment variable's value, or None if it is blank or not set."""
    return os.environ.get(name, "").strip() or None


def number_variable(name: str, default: float, units: Mapping[str, float]) -> float:
    """Return the number in an environment variable, which may end in one of the units."""
    text = variable(name)
    if text is None:
        return default
    factors = {"": 1, **units}
    match = re.fullmatch(_QUANTITY, text.lower())
    if not match or match["unit"] not in factors:
        raise UsageError(f"{name} is {text!r}", f"Give a number, with one of these units or none: {listed(units, 20)}.")
    return float(match["number"]) * factors[match["unit"]]


def network_timeout() -> float:
    """Return the seconds for which a server may stay silent."""
    default = 30
    one_day = 86_400  # sockets refuse much longer ones
    seconds = number_variable("NIGHTLY_TIMEOUT", default, {"s": 1})
    return min(seconds or default, one_day)


# ======================================================================================
# The system
# ======================================================================================

# ---- Libraries that pip can lend -----------------------------------------------------


def pip_wheel_in(standard_library: str, distributors_folder: str | None) -> str | None:
    """Return the path of the pip wheel that came with a Python, or None if its distributor left it out."""
    folders = filter(None, [distributors_folder, f"{standard_library}/ensurepip/_bundled"])
    return first(str(wheel) for folder in folders for wheel in Path(folder).glob("pip-*.whl"))


def bundled_pip() -> str | None:
    import sysconfig

    return pip_wheel_in(dirname(os.__file__), sysconfig.get_config_var("WHEEL_PKG_DIR"))


def _is_importable(name: str) -> bool:
    spec = importlib.util.find_spec(name)
    # Without an origin, it is only a folder of that name.
    return spec is not None and spec.origin is not None


def import_or_borrow(name: str) -> ModuleType:
    """Import a library that may not be installed. If it is not, pip's copy is imported under the same name."""
    if not _is_importable(name):
        if not _is_importable("pip") and (wheel := bundled_pip()):
            sys.path.append(wheel)
        try:
            sys.modules[name] = importlib.import_module(f"pip._vendor.{name}")
        except ImportError:
            raise Error(
                f"{sys.executable} has neither `{name}` nor a pip to borrow it from",
                "Install it (on Debian and Ubuntu: `apt install python3-venv`), or use `uv run nightly.py`.",
            ) from None
    return importlib.import_module(name)


@contextmanager
def borrowing_from_pip() -> Iterator[None]:
    """Make `packaging` importable, and afterwards take away all that was borrowed."""
    path_before = list(sys.path)
    modules_before = set(sys.modules)
    try:
        import_or_borrow("packaging")
        yield
    finally:
        sys.path[:] = path_before
        new_modules = set(sys.modules) - modules_before
        borrowed = {name for name in new_modules if sys.modules[name].__name__.startswith("pip.")}
        for name in new_modules:
            top_name = name.partition(".")[0]
            if top_name == "pip" or top_name in borrowed:
                del sys.modules[name]


# ---- Operating systems ---------------------------------------------------------------


class System(NamedTuple):
    """What differs between operating systems. Folders are templates for `expand_folder`."""

    name: str
    families: tuple[str, ...]  # the kinds of build that are published for it
    cache_homes: tuple[str, ...]  # the first one whose variable is set counts
    pip_global_folders: tuple[str, ...]
    pip_user_folders: tuple[str, ...]
    pip_file: str = "pip.conf"
    scripts: str = "bin"
    site_packages: str = "lib/*/site-packages"
    exe_suffix: str = ""

    @staticmethod
    def of(platform: str) -> System:
        """Return the system that has that `sys.platform`."""
        return {"win32": WINDOWS, "darwin": MACOS}.get(platform, LINUX)


LINUX = System(
    "Linux",
    families=("cpu", "cuda", "rocm", "xpu"),
    cache_homes=("$XDG_CACHE_HOME", "~/.cache"),
    pip_global_folders=("$XDG_CONFIG_DIRS/pip", "/etc"),
    pip_user_folders=("~/.pip", "$XDG_CONFIG_HOME/pip"),
)
MACOS = System(
    "macOS",
    families=("cpu",),
    cache_homes=("~/Library/Caches",),
    pip_global_folders=("/Library/Application Support/pip",),
    pip_user_folders=("~/.pip", "~/.config/pip", "~/Library/Application Support/pip"),
)
WINDOWS = System(
    "Windows",
    families=("cpu", "cuda", "xpu"),
    cache_homes=("$LOCALAPPDATA", "~/AppData/Local"),
    pip_global_folders=("$PROGRAMDATA/pip",),
    pip_user_folders=("~/pip", "$APPDATA/pip"),
    pip_file="pip.ini",
    scripts="Scripts",
    site_packages="Lib/site-packages",
    exe_suffix=".exe",
)
_XDG_DEFAULTS = {"XDG_CONFIG_DIRS": "/etc/xdg", "XDG_CONFIG_HOME": "~/.config"}


HOST = System.of(sys.platform)


def expand_folder(template: str) -> list[Path]:
    """Return the folders that `~/x` or `$VARIABLE/x` stands for: none if the variable is not set."""
    if not template.startswith("$"):
        return [Path(expanduser(template))]
    name, _, rest = template[1:].partition("/")
    value = os.environ.get(name) or _XDG_DEFAULTS.get(name, "")
    folders = filter(None, value.split(os.pathsep))
    return [Path(expanduser(folder), rest) for folder in folders]


if sys.platform == "win32":
    import msvcrt

    def try_lock(descriptor: int) -> bool:
        try:
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        except OSError:  # which one depends on the C runtime
            return False
        return True

    def join(base: Path | str, relative: str) -> str:
        """Join paths, in the form that is exempt from the limit of 260 characters."""
        path = normpath(os.path.join(base, relative.replace("/", os.sep)))
        if path.startswith("\\\\"):
            return path
        return "\\\\?\\" + path

    def kill_group(process: subprocess.Popen[bytes]) -> None:
        command = ["taskkill", "/F", "/T", "/PID", str(process.pid)]
        subprocess.run(command, capture_output=True)
        process.kill()

    def user_id() -> int | None:
        return None

else:
    import fcntl

    def try_lock(descriptor: int) -> bool:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def join(base: Path | str, relative: str) -> str:
        """Join paths as strings: pathlib is too slow for ten thousand files."""
        return f"{base}/{relative}"

    def kill_group(process: subprocess.Popen[bytes]) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)

    def user_id() -> int | None:
        return os.geteuid()


# ======================================================================================
# Files
# ======================================================================================

# A relative path is a string with forward slashes, on every system.

CHUNK_SIZE = 1 << 20
_TEXT_FILE_LIMIT = 128 * MB
COMPILED_FILE = re.compile(r"\.(so|pyd|dll|dylib)(\.[0-9.]+)?$")
MADE_BY_US = "# Made by nightly.py"
UNDO_FOLDER = ".nightly-undo"  # replaced files wait here, on their own file system, until a run is over
NO_SUCH_FILE = (FileNotFoundError, NotADirectoryError)


def user_path(text: str) -> Path:
    """Return a path that the user gave as an absolute one, with `~` expanded."""
    return Path(expanduser(text)).absolute()


def parent_of(path: str) -> str:
    return path.rpartition("/")[0]


def name_of(path: str) -> str:
    return path.rpartition("/")[2]


def folders_of(paths: Iterable[str]) -> set[str]:
    """Return every folder above those relative paths."""
    folders: set[str] = set()
    for path in paths:
        folder = parent_of(path)
        while folder and folder not in folders:
            folders.add(folder)
            folder = parent_of(folder)
    return folders


def lstat(path: str | Path) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except NO_SUCH_FILE:
        return None


def modified_at(path: Path) -> int:
    """Return a file's time in nanoseconds, or 0 if there is no such file."""
    if status := lstat(path):
        return status.st_mtime_ns
    return 0


def is_real_folder(path: str | Path) -> bool:
    return isdir(path) and not os.path.islink(path)


def walk(base: Path, start: str = "") -> Iterator[str]:
    """Yield the files and symlinks below base/start, relative to base. Bytecode and undo data are left out."""
    try:
        entries = list(os.scandir(join(base, start)))
    except NO_SUCH_FILE:
        return
    for entry in entries:
        path = f"{start}/{entry.name}".removeprefix("/")
        if not entry.is_dir(follow_symlinks=False):
            yield path
        elif entry.name not in ("__pycache__", UNDO_FOLDER):
            yield from walk(base, path)


def _chunks_of(path: str | Path) -> Iterator[bytes]:
    with open(path, "rb") as file:
        while chunk := file.read(CHUNK_SIZE):
            yield chunk


@cache
def fastest_zlib() -> ModuleType:
    """Return isal's zlib, which has the same functions and inflates twice as fast, or else Python's own."""
    try:
        return importlib.import_module("isal.isal_zlib")
    except ImportError:
        return zlib


def crc_of(path: str) -> int:
    crc = 0
    for chunk in _chunks_of(path):
        crc = fastest_zlib().crc32(chunk, crc)
    return crc


def sha256_of(path: str | Path) -> hashlib._Hash:
    hasher = hashlib.sha256()
    for chunk in _chunks_of(path):
        hasher.update(chunk)
    return hasher


def first_bytes(path: str | Path) -> bytes:
    """Return the start of a file, which tells its kind. Anything but a file reads like an empty one."""
    if not isfile(path):
        return b""
    with open(path, "rb", buffering=0) as file:
        return file.read(1024)


def starts_with_zeros(path: str | Path) -> bool:
    """Return whether a file starts with zeros, as it does if a power cut has lost its content."""
    return set(first_bytes(path)[:512]) == {0}


def require_size(what: object, size: int, limit: int) -> None:
    if size > limit:
        raise Error(f"{what} is over {human_size(limit)}, the limit for such a file", "Check its path or URL.")


def read_existing_text(path: Path) -> str:
    require_size(path, path.stat().st_size, _TEXT_FILE_LIMIT)
    return decode_text(path.read_bytes())


def read_text(path: Path) -> str:
    """Return a text file's content. A missing file reads like an empty one."""
    try:
        return read_existing_text(path)
    except NO_SUCH_FILE:
        return ""


def read_bytes(path: Path) -> bytes:
    """Return a file's content. Anything but a file reads like an empty one."""
    if not path.is_file():
        return b""
    return path.read_bytes()


def write_atomically(path: Path, text: str) -> None:
    make_parent(path)
    temporary = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    try:
        temporary.write_bytes(encode_exactly(text))
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def make_folder(folder: str | Path) -> None:
    os.makedirs(folder, exist_ok=True)


def make_parent(path: str | Path) -> None:
    make_folder(dirname(path) or ".")


def make_ignored_folder(folder: Path) -> None:
    """Make a folder that git does not see."""
    make_folder(folder)
    gitignore = folder / ".gitignore"
    if not gitignore.exists():
        write_atomically(gitignore, f"{MADE_BY_US}\n*\n")


def link_or_copy(source: str, target: str) -> None:
    make_parent(target)
    try:
        if HOST is WINDOWS:  # which never follows a symlink here, and refuses to be told
            os.link(source, target)
        else:
            os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)


def is_text(path: str, start: bytes) -> bool:
    """Return whether a file that starts so is text. That is never hard-linked, since someone will add a print to it."""
    return b"\0" not in start[:1024] and not COMPILED_FILE.search(path)


def write_new_file(path: str, pieces: Iterable[bytes], mode: int) -> None:
    """Create a file. No file object is used, as one costs as much as inflating a wheel's small member."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
    descriptor = os.open(path, flags, mode)
    try:
        for piece in pieces:
            while piece:
                written = os.write(descriptor, piece)
                piece = piece[written:]
    finally:
        os.close(descriptor)


def make_read_only(path: str) -> None:
    if HOST is not WINDOWS:  # which could not delete it then
        os.chmod(path, os.stat(path).st_mode & ~0o222)


def remove(path: str | Path) -> None:
    """Delete a file, a link or a folder. What is in use, on Windows, stays for a later sweep."""
    if not is_real_folder(path):
        with suppress(*NO_SUCH_FILE, PermissionError):
            os.unlink(path)
        return
    folder = Path(join(Path(path), ""))
    shutil.rmtree(folder, ignore_errors=True)
    # Windows deletes nothing that is read-only, as git's objects are.
    for left in walk(folder):
        _make_writable(join(folder, left))
    shutil.rmtree(folder, ignore_errors=True)


def _make_writable(path: str) -> None:
    with suppress(OSError):
        mode = os.lstat(path).st_mode
        if stat.S_ISREG(mode) and not mode & stat.S_IWRITE:
            os.chmod(path, stat.S_IWRITE)


def remove_if_empty(folder: str | Path) -> None:
    with suppress(OSError):
        os.rmdir(folder)


def remove_bytecode(base: Path, paths: Iterable[str]) -> None:
    """Delete the bytecode of those Python files.

    Python trusts bytecode whose source has the same size and second, as two builds' `version.py` can.
    """
    sources = grouped((parent_of(path), name_of(path)) for path in paths if path.endswith(".py"))
    for parent, names in sources.items():
        folder = join(base, f"{parent or '.'}/__pycache__")
        with suppress(OSError):
            for name in os.listdir(folder):
                if f"{name.partition('.')[0]}.py" in names:
                    os.unlink(os.path.join(folder, name))
        remove_if_empty(folder)


def tidy_after(base: Path, paths: Collection[str]) -> None:
    """Remove the bytecode of files that changed or went, and the folders that they left empty.

    Python would import an empty folder as a package.
    """
    remove_bytecode(base, paths)
    for folder in sorted(folders_of(paths), reverse=True):
        if not folder.endswith("site-packages"):
            remove_if_empty(join(base, folder))


def remove_files(base: Path, paths: Collection[str]) -> None:
    for path in paths:
        remove(join(base, path))
    tidy_after(base, paths)


def link_files(source: Path, base: Path, paths: Collection[str]) -> None:
    """Link files from below source to the same paths below base, in place of any that are there."""
    remove_files(base, paths)
    for path in paths:
        link_or_copy(join(source, path), join(base, path))


def require_space(folder: Path, size: int, purpose: str) -> None:
    free = shutil.disk_usage(folder).free
    if size > free:
        raise Error(
            f"not enough disk space to {purpose}: it takes {human_size(size)}, and {folder} has {human_size(free)}",
            f"Free some space (`{PROGRAM} cache prune`), or set NIGHTLY_CACHE_DIR to a larger disk.",
        )


class FolderScan:
    """Looks at the files below a folder, and never through a symlink. It remembers the folders it has seen."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._root_text = str(root)  # which is quicker to join
        self.is_folder = cache(self._is_folder)
        self.blocker_of = cache(self._blocker_of)

    def _is_folder(self, path: str) -> bool:
        return not path or (self.is_folder(parent_of(path)) and is_real_folder(join(self.root, path)))

    def _blocker_of(self, folder: str) -> str | None:
        """Return the file or symlink that stands at or above a folder's path."""
        return first(filter(self.has_file, folders_of([f"{folder}/"])))

    def status(self, path: str) -> os.stat_result | None:
        if not self.is_folder(parent_of(path)):
            return None
        return lstat(join(self._root_text, path))

    def has_file(self, path: str) -> bool:
        """Return whether there is a file or a symlink at that path."""
        status = self.status(path)
        return status is not None and not stat.S_ISDIR(status.st_mode)

    def occupants(self, path: str) -> list[str]:
        """Return the files that are in the way of a new one: at, above or below its path."""
        if blocker := self.blocker_of(parent_of(path)):
            return [blocker]
        if not self.status(path):
            return []
        if self.is_folder(path):
            return list(walk(self.root, path))
        return [path]


# ======================================================================================
# The log
# ======================================================================================

# ---- Secrets -------------------------------------------------------------------------

_MASK = "****"

# In each pattern, `keep` stays and the rest of the match is masked.
_PASSWORD_WITH_RAW_SLASH = r"""(?x)
    (?P<keep> :// [^\s/:@\[]* : )    # the user's name
    (?! \d+ (?: [/?\#\s] | $ ) )     # not a host's port
    \S{1,2048} (?=@)
"""
_URL_LOGIN = r"""(?x)
    (?P<keep> :// )
    (?! git@ [^@\s/]* (?: [/\s] | $ ) )    # ssh's usual user is no secret
    [^\s/]* (?=@)                          # the user's name goes too, as it may be a token
"""
_QUERY_VALUE = r"""(?x)
    (?<=\S) (?P<keep> [?&] [\w.%~;\[\]-]{1,128} = )
    [^\s&"<>]*
    [^\s&"<>':,.)]    # the punctuation of the sentence around it stays
"""
_AUTHORIZATION_HEADER = r"""(?x)
    (?P<keep> (?i: authorization ) ["']? \s{0,8} [:=,] \s{0,8} )
    (?= ["']? (
        (?i: basic | bearer | digest | token | negotiate ) \ (?! [a-z]+ (\s|$) )    # a scheme, but no plain word
        | (?= \S* \d ) \S{16}                                                      # or a bare token
    ) )
    [^\r\n]+
"""
_LOGIN_IN_ARGUMENT = r"""(?xs)
    ^ (?P<keep> .*?:// | -[\w-]+= | )    # a scheme, a flag, or nothing
    [^/:=]* :                            # the user's name
    (?! [/\\] | \d+/ )                   # not a drive's letter, a scheme or a port
    .* (?=@)
"""
_GIVEN_LOGIN = r"://(?P<user>[^/:@\s]*)(:(?P<password>\S*))?@"
_SECRET_VARIABLE = r"(?i)TOKEN|PASSW|SECRET|CREDENTIAL|_KEY$"
_SECRET_PARAMETER = r"(?i)[?&][\w-]{0,64}(token|key|secret|sig|signature)=(?P<value>[^\s&#]+)"
_SHORTEST_TOKEN = 20  # such a long user name is one, as in `TOKEN:x-oauth-basic@`
_SHORTEST_SECRET = 6  # a shorter one would be found in ordinary text
_known_secrets: set[str] = set()


def remember_secret(value: str) -> None:
    """From now on, hide this value wherever it turns up."""
    for form in (value, unquote(value)):
        if len(form) >= _SHORTEST_SECRET:
            _known_secrets.add(form)


def remember_logins_in(text: str) -> None:
    """Remember the logins and tokens in a setting's URLs. All before a URL's `@` is a login, whatever it looks like."""
    for login in re.finditer(_GIVEN_LOGIN, text):
        if login["password"]:
            _known_secrets.add(f"{login['user']}:{login['password']}")
        remember_secret(login["password"] or login["user"])
        if len(login["user"]) >= _SHORTEST_TOKEN:
            remember_secret(login["user"])
    for parameter in re.finditer(_SECRET_PARAMETER, text):
        remember_secret(parameter["value"])


def remember_given_secrets(argv: Sequence[str]) -> None:
    _known_secrets.clear()
    for text in (*argv, *os.environ.values()):
        remember_logins_in(text)
    for name, value in os.environ.items():
        if re.search(_SECRET_VARIABLE, name) and not exists(value):
            remember_secret(value)


def _mask_words(words: Iterable[str], text: str) -> str:
    for word in sorted(words, key=len, reverse=True):
        text = text.replace(word, _MASK)
    return text


def _mask(pattern: str, text: str) -> str:
    return re.sub(pattern, rf"\g<keep>{_MASK}", text)


def redact(text: str) -> str:
    """Hide URL credentials, query values and authorization headers."""
    for pattern in (_PASSWORD_WITH_RAW_SLASH, _URL_LOGIN, _QUERY_VALUE, _AUTHORIZATION_HEADER):
        text = _mask(pattern, text)
    return text


def redact_argument(word: str) -> str:
    """Redact one argument, in which a password may have spaces, or lack its URL's scheme."""
    return redact(_mask(_LOGIN_IN_ARGUMENT, word))


def redacted_command(words: Iterable[str]) -> str:
    return shlex.join(map(redact_argument, words))


def public_url(url: str) -> str:
    """Return the URL as it may be stored: without credentials, query or fragment."""
    parts = urlsplit(url)
    if not parts.netloc:
        return url.partition("#")[0]
    host = parts.netloc.rpartition("@")[2]
    return f"{parts.scheme}://{host}{parts.path}"


# ---- The console and the log ---------------------------------------------------------

_RED = "1;31"
_GREEN = "1;32"
_YELLOW = "1;33"
_LABEL_WIDTH = 12
_CONTROL_CODE = r"""(?x)
    \x1b \[ [0-9;?]* [A-Za-z]    # a terminal's escape sequence
    | [\x00-\x08\x0b-\x1f\x7f]   # any control character but tab and newline
"""

_LOGS_KEPT = 1000
TIME_IN_NAMES = "%Y-%m-%d_%Hh%Mm%Ss"
_LOG_FOLDER_NAME = r"""(?x)
    \d{4}-\d\d-\d\d _ \d\dh\d\dm\d\ds                 # the time
    _ [0-9a-f]{8} (-[0-9a-f]{4}){3} -[0-9a-f]{12}     # a UUID
"""


def is_terminal(stream: IO[str] | None) -> bool:
    return stream is not None and stream.isatty()


def printable(text: str) -> str:
    """Return the text redacted, and without the control codes that a child or a server may have sent."""
    return redact(_mask_words(_known_secrets, re.sub(_CONTROL_CODE, "", text)))


class _Console:
    """Standard error, with colour and a progress line where it is a terminal."""

    def __init__(self) -> None:
        self.is_live = is_terminal(sys.stderr) and os.environ.get("TERM") != "dumb"
        self.progress_shown_at = 0.0
        self._progress = ""
        self._mutex = threading.RLock()

    @cached_property
    def _has_colour(self) -> bool:
        if not self.is_live or os.environ.get("NO_COLOR"):
            return False
        if HOST is not WINDOWS:
            return True
        # The old Windows console prints escape codes as they are. Its successors name themselves.
        return any(name in os.environ for name in ("WT_SESSION", "TERM_PROGRAM", "TERM"))

    def coloured(self, text: str, colour: str) -> str:
        if not self._has_colour:
            return text
        return f"\x1b[{colour}m{text}\x1b[0m"

    def _print(self, text: str) -> None:
        with self._mutex, suppress(OSError):
            if self._progress:
                text = f"\r{' ' * len(self._progress)}\r{text}"
            self._progress = ""
            print(text, end="", file=sys.stderr, flush=True)

    def write(self, line: str) -> None:
        self._print(f"{line}\n")

    def show_progress(self, text: str) -> None:
        """Draw the line that the next message replaces."""
        text = text[: shutil.get_terminal_size().columns - 1]
        with self._mutex:
            self._print(text)
            self._progress = text
        self.progress_shown_at = time.monotonic()


Row = tuple[str, str]  # of a table: a label and a text


class Log:
    """The console and the run's log folder. Whatever leaves the program passes through here."""

    def __init__(self) -> None:
        self.is_verbose = False
        self.is_quiet = False
        self.wants_json = False
        self.console = _Console()
        self.folder: Path | None = None
        self.on_github = os.environ.get("GITHUB_ACTIONS") == "true"
        self._file: IO[str] | None = None
        self._early_lines: list[str] = []  # from before we know where the log belongs
        self._warnings: set[str] = set()  # each is given once
        self._mutex = threading.RLock()
        self._private_words: list[str] = []

    def keep_out_of_files(self, arguments: Sequence[str]) -> None:
        """Hide the arguments of a user's command in log files. Any may be a secret, and the command may print it."""
        words = {*arguments, *(word.partition("=")[2] for word in arguments)}
        self._private_words = [word for word in words if len(word) >= _SHORTEST_SECRET]

    def _for_file(self, text: str) -> str:
        return printable(_mask_words(self._private_words, text))

    def open(self, parent: Path, argv: Sequence[str], header: Iterable[str]) -> None:
        """Start the log folder, with all that was recorded so far, and delete the oldest ones."""
        make_ignored_folder(parent)
        older = sorted(matching(_LOG_FOLDER_NAME, os.listdir(parent)))
        # The uuid module is slow to import.
        uuid = "-".join(os.urandom(size).hex() for size in (4, 2, 2, 2, 6))
        folder = parent / f"{time.strftime(TIME_IN_NAMES)}_{uuid}"
        folder.mkdir()
        with self._mutex:
            path = folder / "nightly.log"
            self._file = path.open("w", buffering=1, encoding="utf-8", errors="backslashreplace")
            self._file.writelines(f"{printable(line)}\n" for line in header)
            self._file.writelines(self._early_lines)
            self.folder = folder
        self.attach("argv", redacted_command(argv) + "\n")
        for name in older[: 1 - _LOGS_KEPT]:
            shutil.rmtree(parent / name, ignore_errors=True)

    def attach(self, name: str, text: str) -> None:
        """Put another file in the log folder."""
        if self.folder:
            with suppress(OSError):
                path = self.folder / name
                path.write_text(self._for_file(text), encoding="utf-8", errors="backslashreplace")

    def close(self) -> None:
        self.console.show_progress("")
        with self._mutex, suppress(OSError):
            if file := self._file:
                self._file = None
                file.close()

    def _record(self, text: str) -> None:
        now = datetime.now().time().isoformat("milliseconds")
        line = f"{now} {self._for_file(text)}\n"
        # A full disk must not stop the undoing of a run.
        with self._mutex, suppress(OSError):
            if self._file:
                self._file.write(line)
            else:
                self._early_lines.append(line)

    def _announce(self, kind: str, colour: str, text: str) -> None:
        self._record(f"{kind}: {text}")
        text = printable(text)
        if self.on_github:
            escaped = text.replace("%", "%25").replace("\n", "%0A")
            self.console.write(f"::{kind}::{escaped}")
        else:
            label = self.console.coloured(f"{kind}: ", colour)
            self.console.write(label + text)

    def debug(self, text: str) -> None:
        self._record(text)
        if self.is_verbose:
            self.console.write(printable(text))

    def say(self, verb: str, text: str) -> None:
        self._record(f"{verb} {text}")
        if not self.is_quiet:
            label = self.console.coloured(f"{verb:>{_LABEL_WIDTH}} ", _GREEN)
            self.console.write(label + printable(text))

    def warn(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            self._announce("warning", _YELLOW, text)

    def error(self, cause: str, remedy: str | None = None) -> None:
        if remedy:
            cause += f"\nhelp: {remedy}"
        self._announce("error", _RED, cause)
        if self.folder:
            self.console.write(printable(f"log: {self.folder / 'nightly.log'}"))

    def result(self, text: str) -> None:
        """Print a line on standard output."""
        self._record(text)
        self.console.show_progress("")
        # Results hold no secret by value, and a password may be spelled like a part of a path.
        print(redact(re.sub(_CONTROL_CODE, "", text)), flush=True)

    def table(self, rows: Iterable[Row]) -> None:
        for label, text in rows:
            self.result(f"{label:>{_LABEL_WIDTH}} {text}")

    def json(self, value: object) -> None:
        """Print a value that holds no secret: redacting the text could break its syntax."""
        print(json.dumps(value, indent=2), flush=True)

    def json_object(self, **fields: object) -> None:
        self.json({"schema_version": 1, **fields})

    @contextmanager
    def step(self, verb: str, text: str) -> Iterator[None]:
        """Announce and time a step. Under GitHub Actions, its output folds."""
        folds = self.on_github and not self.is_quiet
        if folds:
            self.console.write(printable(f"::group::{verb} {text}"))
        self.say(verb, text)
        began = time.monotonic()
        try:
            yield
        finally:
            self.debug(f"{verb} took {time.monotonic() - began:.2f} s")
            if folds:
                self.console.write("::endgroup::")

    @contextmanager
    def step_if_slow(self, verb: str, text: str) -> Iterator[None]:
        """Announce a step only once it has taken a second. This is for steps that are usually over at once."""
        timer = threading.Timer(1, self.say, (verb, text))
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    @contextmanager
    def quietly(self) -> Iterator[None]:
        """Keep the steps off the console, unless the user asked for everything."""
        before = self.is_quiet
        self.is_quiet = not self.is_verbose
        try:
            yield
        finally:
            self.is_quiet = before

    def write_step_outputs(self, outputs: Mapping[str, str]) -> None:
        """Pass values on to the later steps of a GitHub Actions job."""
        path = variable("GITHUB_OUTPUT")
        if not self.on_github or not path:
            return
        try:
            with open(path, "a", encoding="utf-8", errors="surrogateescape") as file:
                for name, value in outputs.items():
                    file.write(f"{name}={' '.join(value.splitlines())}\n")
        except OSError as error:  # the change stands, so this is no failure
            self.warn(f"cannot write the step's outputs: {error}")


log = Log()  # each call of `main` starts a new one

_STEPS_DONE = r"\[[1-9][0-9]*/[0-9]+\]"
_PROGRESS_LINE_EVERY = 5  # seconds, where there is no terminal to draw on


class Meter:
    """Shows how far some work is: in one line on a terminal, else in a new line now and then."""

    BAR_WIDTH = 24

    def __init__(self, verb: str) -> None:
        self.verb = verb
        self._began = time.monotonic()
        self._last_said = self._began
        self._last_news: object = None

    def _show(self, text: str, news: object, bar: str = "", pause: float = 0.1) -> None:
        now = time.monotonic()
        console = log.console
        if console.is_live:
            if now - console.progress_shown_at >= pause and not log.is_quiet:
                console.show_progress(f"{'':{_LABEL_WIDTH}} {bar}{text}")
        elif now - self._last_said >= _PROGRESS_LINE_EVERY and news != self._last_news:
            log.say(self.verb, text)
            self._last_said = now
            self._last_news = news

    def show_download(self, done: int, total: int | None, resumed_at: int) -> None:
        rate = max(done - resumed_at, 1) / max(time.monotonic() - self._began, 0.001)
        if not total:
            self._show(f"{human_size(done)} of ?, {human_size(rate)}/s", done)
            return
        text = f"{human_size(done)} of {human_size(total)}, {human_size(rate)}/s"
        if done == total:
            log.say(self.verb, text)
        else:
            bar = "=" * (self.BAR_WIDTH * done // total)
            self._show(f"{text}, {(total - done) / rate:.0f} s left", done, f"[{bar:{self.BAR_WIDTH}}] ")

    def show_child(self, last_line: str) -> None:
        """Show how long a child has worked, and what it said last."""
        seconds = time.monotonic() - self._began
        text = f"{seconds:.0f} s so far"
        if steps := re.match(_STEPS_DONE, last_line):
            done, total = numbers_in(steps[0])
            text += f", about {seconds / done * (total - done):.0f} s left"
        if last_line:
            text += f": {printable(last_line)[:80]}"
        self._show(text, last_line, pause=0.25)  # a download is drawn more often, and so keeps the line


# ======================================================================================
# Threads and processes
# ======================================================================================

# ---- Threads, locks and signals ------------------------------------------------------

FOREVER = float("inf")


class Task(Generic[T]):
    """Work on another thread, which never keeps the program from exiting."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._done = threading.Event()
        self._error: BaseException | None = None
        thread = threading.Thread(target=self._run, args=(work,), daemon=True)
        thread.start()

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self._value = work()
        except BaseException as error:
            self._error = error
        self._done.set()

    def wait(self, timeout: float = FOREVER) -> bool:
        """Wait for the end, and tell whether it came in time."""
        deadline = time.monotonic() + timeout
        # In slices, since Windows does not interrupt a wait for Ctrl-C.
        while (left := deadline - time.monotonic()) > 0:
            if self._done.wait(min(left, 0.2)):
                break
        return self._done.is_set()

    def result(self) -> T:
        self.wait()
        if self._error:
            raise self._error
        return self._value


class Lock(io.FileIO):
    """A lock between processes. It ends when its file is closed, here and in every child that has inherited it."""

    def __init__(self, path: Path) -> None:
        make_parent(path)
        super().__init__(path, "ab")

    def try_acquire(self) -> bool:
        remedy = "Keep the checkout and NIGHTLY_CACHE_DIR on one that has, or mount it with locking turned on."
        with explaining_os_errors(f"the file system of {self.name} has no locks", remedy):
            return try_lock(self.fileno())

    def acquire(self, subject: object, wait: bool = True, give_up_after: float = FOREVER) -> Lock:
        """Take the lock, which guards that subject. Without `wait`, raise InUse if another run has it."""
        if self.try_acquire():
            return self
        if not wait:
            self.close()
            raise InUse(f"another run is using {subject}")
        log.say("Waiting", f"for another run that is using {subject}")
        deadline = time.monotonic() + give_up_after
        while not self.try_acquire() and time.monotonic() < deadline:
            time.sleep(0.05)
        return self


@contextmanager
def on_signals(handler: Callable[[int, Any], Any]) -> Iterator[None]:
    """Handle Ctrl-C, SIGTERM and a closed terminal in this way for a while."""
    previous = {}
    if threading.current_thread() is threading.main_thread():
        for name in ("SIGINT", "SIGTERM", "SIGHUP"):
            number = getattr(signal, name, None)
            # What our parent set to be ignored, as nohup does, stays ignored.
            if number and signal.getsignal(number) is not signal.SIG_IGN:
                previous[number] = signal.signal(number, handler)
    try:
        yield
    finally:
        for number, old_handler in previous.items():
            signal.signal(number, old_handler)


def ignore_signal(number: int, frame: object) -> None:
    pass


def raise_interrupt(number: int, frame: object) -> NoReturn:
    """Raise KeyboardInterrupt only once, so that a second Ctrl-C cannot stop the undoing before it has begun."""
    for other in signal.valid_signals():
        if signal.getsignal(other) is raise_interrupt:
            signal.signal(other, ignore_signal)
    raise KeyboardInterrupt


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Keep Ctrl-C, SIGTERM and SIGHUP from stopping us or our children for a while.

    A terminal sends Ctrl-C to our children too. They inherit a blocked signal, but no handler.
    """
    with on_signals(ignore_signal), ExitStack() as stack:
        if sys.platform != "win32":
            blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, blocked)
        yield


# Exit 130 says that all was undone. So a change that stands enters `uninterrupted` here, for the rest of the run.
point_of_no_return = ExitStack()


# ---- Child processes -----------------------------------------------------------------

# Git sets these for its hooks. They would point our children at the wrong repository.
_HOOK_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
Variables = Mapping[str, str | None]  # changes to our environment; None removes a variable
_running_children: set[subprocess.Popen[bytes]] = set()


class Output(NamedTuple):
    code: int | None  # None if the child took too long, or printed too much
    data: bytes
    errors: str

    @property
    def ok(self) -> bool:
        return self.code == 0

    @property
    def text(self) -> str:
        """The standard output as text, in which a path still names the same file.

        Unlike `os.fsdecode` on Windows, this takes any bytes.
        """
        return self.data.decode(sys.getfilesystemencoding(), "surrogateescape").rstrip("\r\n")

    @property
    def ending(self) -> str:
        if self.code is None:
            return "timed out"
        return f"exit status {self.code}"

    @property
    def tail(self) -> str:
        """The end of all that the child printed, to go under an error's first line."""
        return indented(f"{self.text}\n{self.errors}")


def run_child(
    argv: Sequence[str | Path],
    *,
    cwd: Path | None = None,
    env: Variables | None = None,
    stdin: bytes = b"",
    timeout: float = 3600,
    log_output: bool = True,
    inherit: Sequence[Lock] = (),
    own_group: bool = False,
    output_limit: int | None = None,
    meter: Meter | None = None,
    log_arguments: bool = True,
) -> Output:
    """Run a child, and log it. With `own_group`, whatever it started ends with it."""
    words = [str(word) for word in argv]
    if log_arguments:
        log.debug(f"$ {redacted_command(words)}")
    environment = {**os.environ, **dict.fromkeys(_HOOK_VARIABLES), **(env or {})}
    descriptors = []
    if HOST is not WINDOWS:
        descriptors = list(map(Lock.fileno, inherit))
    # Through files: a pipe would keep us waiting for any daemon that the child leaves behind.
    with ExitStack() as stack:
        input_file, output_file, error_file = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(3)]
        input_file.write(stdin)
        input_file.seek(0)
        with explaining_os_errors(f"cannot run {words[0]}", "Check that it is installed and on PATH."):
            child = subprocess.Popen(
                words,
                cwd=cwd,
                env={name: value for name, value in environment.items() if value is not None},
                stdin=input_file,
                stdout=output_file,
                stderr=error_file,
                pass_fds=descriptors,
                start_new_session=own_group,
            )
        deadline = time.monotonic() + timeout

        def may_go_on() -> bool:
            if meter:
                meter.show_child(_last_line_of(output_file) or _last_line_of(error_file))
            printed = sum(os.fstat(file.fileno()).st_size for file in (output_file, error_file))
            return printed <= (output_limit or FOREVER) and time.monotonic() <= deadline

        code = _wait_for_child(child, may_go_on, own_group)
        output_file.seek(0)
        error_file.seek(0)
        data = output_file.read(output_limit or -1)
        errors = decode_text(error_file.read(output_limit or -1))
    if code is None and time.monotonic() > deadline:
        errors += f"\ntimed out after {timeout:g} s"
    output = Output(code, data, errors)
    lines = [f"({len(data):,} bytes)"]
    if log_output:
        lines = output.text.splitlines()
    lines += errors.splitlines()
    if code:
        lines.append(f"exit {code}")
    if lines:
        log.debug("\n".join(f"  | {line}" for line in lines))
    return output


def _last_line_of(file: IO[bytes]) -> str:
    """Return the last whole line that a child has written. In a part of a line, a secret could go unnoticed."""
    if not hasattr(os, "pread"):  # on Windows, reading would move the child's position in the file
        return ""
    start = max(os.fstat(file.fileno()).st_size - 4096, 0)
    *lines, _ = decode_text(os.pread(file.fileno(), 4096, start)).split("\n")
    if start:
        del lines[:1]
    return first(filter(None, map(str.strip, reversed(lines)))) or ""


def _wait_for_child(child: subprocess.Popen[bytes], may_go_on: Callable[[], bool], own_group: bool) -> int | None:
    """Return the child's exit code, or None if we stopped it. It is never left running, even if we are interrupted."""
    _running_children.add(child)
    # Popen's own timeout polls, which doubles the cost of a quick git call.
    waiting = Task(child.wait)
    try:
        while not waiting.wait(0.05):
            if not may_go_on():
                return None
        return waiting.result()
    finally:
        if own_group:
            kill_group(child)
        elif HOST is WINDOWS:  # Ctrl-C has reached it too, and `terminate` would not let git remove its locks
            waiting.wait(2)
        child.terminate()
        if not waiting.wait(5):
            child.kill()
            waiting.wait(5)
        _running_children.discard(child)


def stop_children() -> None:
    """End the children that other threads are still waiting for."""
    for child in list(_running_children):
        child.terminate()


# ######################################################################################
# Part 2: Values
# ######################################################################################

# Plain data, which reaches neither git nor the network.
#
#   Projects                   `PROJECTS`, a row for each; `Recipe`: the build command's macros and include folders
#   Versions and requirements  `Variant`, the order of builds, `Metadata`
#   Stored records             `Format` stores any record; `Wheel`, `Build`, `Receipt` with its `Overlay`; manifests

# ======================================================================================
# Projects
# ======================================================================================

# ---- Hosts ---------------------------------------------------------------------------

GITHUB = "https://github.com/"
DEFAULT_MIRROR = "https://download.pytorch.org/whl/nightly"


# ---- What a row can say --------------------------------------------------------------

_DEV_TOOLS = (
    "numpy",
    "cmake",
    "ninja",
    "packaging",
    "setuptools",
    "wheel",
    "ruff",
    "mypy",
    "pytest",
    "hypothesis",
    "expecttest",
    "parameterized",
    "ipython",
    "rich",
    "clang-format",
    "clang-tidy",
    "sphinx",
)

# The patterns of a row are verbose regular expressions that match a whole path.
_NATIVE_SOURCES = r"""
    .* \. (c|cc|cpp|cxx|h|hh|hpp|inl|cu|cuh|hip|m|mm|metal|S|cmake|fbs|proto)
    | .* \. (h|cpp|pyi|cmake) \.in
    | (.*/)? CMakeLists\.txt
    | (cmake|third_party) / .*
    | \.gitmodules
"""
_CMAKE_FILES = r"(.*/)? CMakeLists\.txt | .*\.cmake | cmake/.*"
_NEVER_IN_A_WHEEL = r"""
    (test|docs|benchmarks|examples|android|ios) / .*
    | .* \. (md|rst)
"""
_OWN_GPU_PACKAGES = r"rocm | rocm-sdk-.* | amd-torch.* | pytorch-triton.* | triton-(rocm|xpu)"
GPU_PACKAGES = rf"{_OWN_GPU_PACKAGES} | triton | nvidia-.* | cuda-.* | .*-cu[0-9]+"
# Builds that are published under another name than an editable install of their source has.
SOURCE_NAMES = dict.fromkeys(
    ["triton-rocm", "triton-xpu", "pytorch-triton", "pytorch-triton-rocm", "pytorch-triton-xpu"], "triton"
)
_IMPORTABLE_MEMBERS = r"""(?x)
    ( [^/]+ \.data / (pure|plat)lib / )?    # installers move these to the top
    (?! [^/]+ \. (dist-info|data) / )
    (?P<path> .+ )
"""


def look_up(table: Mapping[str, str], text: str) -> str | None:
    """Return the value of a table's first pattern that matches the text."""
    return first(value for pattern, value in table.items() if matches(pattern, text))


class _CopiedFolder(NamedTuple):
    """A folder in which the wheel has copies of tracked files. An edited file's copy becomes a symlink to it."""

    placed: str
    source: str


class _Headers(NamedTuple):
    """The placed headers, which other code is compiled against."""

    folder: str
    cache_variables: Sequence[str]  # they name the folders in which such code is kept


class _SourceKind(NamedTuple):
    """Sources that `build` compiles alike."""

    pattern: str  # for the path and, after a space, the name of the list that has it in `Recipe.source_lists`
    library: str | None = None  # that most likely holds them; None if they cannot be replaced
    families: Sequence[str] = LINUX.families  # of the builds that have them
    is_cpu_kernel: bool = False  # compiled once for each CPU capability


class CodeGenerator(NamedTuple):
    """A script that writes sources of the libraries."""

    title: str
    inputs: str  # a pattern
    table: str  # the input without which it cannot run
    module: str  # to run at the root
    flags: Sequence[str]  # each is given only if the module's source knows it


class Recipe(NamedTuple):
    """How `build` replaces single files of a wheel's libraries."""

    module: str  # a pattern for the extension module, which loads the libraries
    module_init: str  # its entry point
    libraries: Sequence[str]  # those that it loads
    source_folders: str  # separated by spaces, with all their sources, and all the generators' input
    source_lists: str  # a file that lists some sources by library
    kinds: Sequence[_SourceKind]  # the first whose pattern matches counts
    refusals: Mapping[str, str]  # patterns for files that it cannot take, each with the reason
    cmake_files: str  # a pattern for those that set the libraries' macros
    generators: Sequence[CodeGenerator]
    operator_list: str  # a pattern for the generated header that numbers the operators
    unshipped_headers: str  # a pattern for the names of the generated ones that the wheel lacks
    used_outside: str  # a pattern for the headers that the GPU libraries' submodules include
    probe: str  # Python code that prints the fields of a `_BuildConfig`
    configure: str  # Python code that writes more headers into the folder that it is given
    capability_flags: Mapping[str, Sequence[str]]  # lowest first
    capability_variable: str
    capability_function: str  # returns the position of the capability in use
    tree_includes: Sequence[str]  # the -I folders, which are read from a snapshot of the sources
    wheel_headers: str  # the folder of the placed headers
    other_includes: str  # the -isystem folders, such as the submodules': globs from the root, separated by spaces
    venv_includes: Sequence[str]  # more of those: globs from site-packages
    # These only word the remedy for a missing header, by a pattern for its name in `#include`.
    header_remedies: Mapping[str, str]  # each pattern with the remedy
    submodules: Mapping[str, str]  # each folder of third_party/ with the pattern

    def kind_of(self, text: str) -> _SourceKind:
        return first(kind for kind in self.kinds if matches(kind.pattern, text)) or _SourceKind(".*")

    def requested_capability(self) -> str | None:
        name = (variable(self.capability_variable) or "").upper()
        if name not in self.capability_flags:
            return None
        return name

    def is_generators_input(self, path: str) -> bool:
        return any(matches(generator.inputs, path) for generator in self.generators)

    def cause_of_many(self, changed: Iterable[str]) -> str:
        if matching(self.operator_list, changed):
            return ", as a new operator changes headers that nearly everything includes"
        return ""

    def remedy_for_missing(self, header: str) -> str | None:
        """Return how to get a header that is missing."""
        if name := first(name for name, pattern in self.submodules.items() if matches(pattern, header)):
            command = f"git submodule update --init --recursive --depth=1 third_party/{name}"
            return f"{header} is in a submodule: run `{command}`."
        return look_up(self.header_remedies, header)


class Project(NamedTuple):
    """A row of the table: all that differs between the projects that we serve."""

    name: str  # of its distribution
    title: str  # of its repository, for messages
    upstream: str  # on GitHub
    package: str  # what `import` calls it
    marker: str  # a path that only its checkouts track
    publishing: Literal["nightlies", "releases"] = "nightlies"  # a key of _WHEEL_SOURCES
    sync_command: str = "sync"  # the command that gives a tree the right binaries, and leaves git alone
    commands: Sequence[str] = ("checkout", "pull", "sync", "bisect")  # out of those that not every project has
    source: str = ""  # the folder that goes on sys.path, ending in a slash
    other_packages: Sequence[str] = ()  # which its wheel has beside the main one
    native_sources: str | None = _NATIVE_SOURCES  # what only a new build can reflect
    members: str = _IMPORTABLE_MEMBERS  # those to place; the group `path` lands in `source`
    built_against: str | None = None  # the distribution whose binaries its own are linked to
    minor_version_lead: int | None = None  # over the release of that distribution which it goes with
    companions: Sequence[str] = ()  # built against it, so that --with takes no version for them
    own_requirements: str = _OWN_GPU_PACKAGES  # a pattern for the names that only the build's index may supply
    manifest_key: str | None = None  # what a ROCm manifest calls it
    split_into: str | None = None  # a pattern for its distributions' names, if it has several
    required_files: Mapping[str, str] = {}  # described, with patterns; without one, the wheels' layout is unknown
    shadowing_files: Sequence[str] = ()  # globs for files that would be loaded in place of ours
    version_file: str | None = None  # where an editable install reads its version
    by_products: Sequence[str] = ("__pycache__/",)  # which its .gitignore may miss
    dev_tools: Sequence[str] = _DEV_TOOLS
    pins_its_tools: bool = True  # in files that are laid out like PyTorch's
    copied_folders: Sequence[_CopiedFolder] = ()
    headers: _Headers | None = None
    stub_generators: Mapping[str, str] = {}  # patterns for sources, each with the command that makes stubs of them
    version_rewriter: str | None = None  # what writes the package's version.py anew
    # Folders of site-packages that its GPU libraries expect beside the package, through their RPATH.
    library_folders: Sequence[str] = ("nvidia", "cusparselt", "_rocm_sdk_*")
    own_libraries: str | None = None  # the folder of its libraries, if their XPU builds need the venv's lib/
    recipe: Recipe | None = None

    def includes(self, distribution: str) -> bool:
        """Return whether that distribution is one of the project's own."""
        return matches(self.split_into or re.escape(self.name), distribution)

    @property
    def version_module(self) -> str:
        return f"{self.source}{self.package}/version.py"

    def decides_version_of(self, distribution: str) -> bool:
        """Return whether the choice of a build settles that distribution's version."""
        return self.includes(distribution) or distribution in (self.built_against, *self.companions)

    def is_native(self, path: str) -> bool:
        if self.native_sources is None:
            return False
        return matches(self.native_sources, path) and not matches(_NEVER_IN_A_WHEEL, path)

    def may_be_compiled_into(self, family: str, path: str) -> bool:
        """Return whether the libraries of that kind of build may depend on a native source."""
        if look_up(self.stub_generators, path):
            return False
        if HOST is not LINUX or not self.recipe:
            return True
        return family in self.recipe.kind_of(path).families

    def placed_copies_of(self, source: str) -> list[str]:
        """Return the paths at which the wheel may have a copy of a source."""
        folders = [folder for folder in self.copied_folders if source.startswith(folder.source)]
        return [folder.placed + source.removeprefix(folder.source) for folder in folders]

    def destinations_of(self, members: Iterable[str]) -> dict[str, str]:
        """Return where each of a wheel's members lands in the tree, for those that are placed."""
        found = map(re.compile(self.members).fullmatch, members)
        return {match.string: self.source + match["path"] for match in found if match}

    def lacking_file(self, paths: Collection[str]) -> str | None:
        """Describe the first required file that is not among those paths of the tree."""
        start = re.escape(self.source)
        return first(name for name, pattern in self.required_files.items() if not matching(start + pattern, paths))

    def generator_commands(self, changed: Iterable[str]) -> list[str]:
        """Return the commands that bring the stubs up to date with those sources."""
        return unique(filter(None, (look_up(self.stub_generators, path) for path in changed)))

    def sync_advice(self, *flags: str) -> str:
        return f"run `{shlex.join([PROGRAM, self.sync_command, *flags])}`"


# ---- The rows ------------------------------------------------------------------------

# The venv's Python runs this. CMake sets many macros for single libraries and files, and the wheel does not list them.
# So a row of `macros` has: a pattern to search for in "LIBRARY.so SOURCE" ("" for all), the macros, and a test of
# whether the wheel was built with them. If it was not, they count as known to be unset.
_TORCH_PROBE = r"""
import contextlib, json, mmap, os, re, runpy, sys, sysconfig

class StopOnceLoaded:  # the rest of the import is Python, and takes four times as long
    def find_spec(name, *_):
        if name.startswith("torch.") and hasattr(sys.modules.get("torch._C"), "_cxx_flags"):
            raise SystemExit

sys.meta_path.insert(0, StopOnceLoaded)
with contextlib.suppress(SystemExit):
    import torch
C = sys.modules["torch._C"]
package = os.path.dirname(C.__file__)
version = runpy.run_path(f"{package}/version.py")

def mentions(library, text):  # whether libLIBRARY.so has that text, as a whole name or as a part of one
    path = f"{package}/lib/lib{library}.so"
    if not os.path.exists(path):
        return False
    with open(path, "rb") as file:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return content.find(text.encode(), max(len(content) - 100_000_000, 0)) >= 0  # the symbols are at the end

config = C._show_config()
switched_on = set(re.findall(r"(USE_\w+)=(?:ON|1)\b", config))
distributed = hasattr(C, "_c10d_init")
cuda, rocm, xpu = (bool(version.get(name)) for name in ("cuda", "hip", "xpu"))
PYTHON, CUDA, CORE = "^libtorch_python", "^libtorch_cuda", "^libc10"
TORCH, GPU = "^libtorch", "^libtorch_(python|cuda)"
DRIVER = "^libc10_cuda|/(ProcessGroupNCCL|c10d/cuda/utils|intra_node_comm|CudaDMA|PeerToPeerAccess)|SymmetricMemory"
macros = [
    ("", "AT_PER_OPERATOR_HEADERS HAVE_AVX2_CPU_DEFINITION HAVE_AVX512_CPU_DEFINITION", True),
    ("", "HAVE_MMAP HAVE_SHM_OPEN HAVE_SHM_UNLINK HAVE_MALLOC_USABLE_SIZE USE_EXTERNAL_MZCRC FMT_HEADER_ONLY", True),
    ("", "_FILE_OFFSET_BITS=64 ONNX_ML ONNX_NAMESPACE=onnx_torch MINIZ_DISABLE_ZIP_READER_CRC32_CHECKS", True),
    ("", f"_GLIBCXX_USE_CXX11_ABI={C._GLIBCXX_USE_CXX11_ABI:d}", True),
    ("", "HAVE_POSIX_FALLOCATE", mentions("torch_cpu", "posix_fallocate")),
    (CORE, "SUPPORTS_BACKTRACE", mentions("c10", "backtrace_symbols")),
    (CORE, "USE_MIMALLOC", mentions("c10", "mi_malloc_aligned")),
    ("", "USE_MIMALLOC_ON_MKL", mentions("c10", "c10_mi_malloc")),
    (TORCH, "USE_DISTRIBUTED", distributed),
    (TORCH, "USE_RPC USE_TENSORPIPE", hasattr(C, "_rpc_init")),
    (TORCH, "USE_C10D_GLOO", mentions("torch_python", "N4c10d16ProcessGroupGlooE")),
    (TORCH, "USE_C10D_MPI", mentions("torch_python", "N4c10d15ProcessGroupMPIE")),
    (TORCH, "USE_C10D_UCC USE_UCC", mentions("torch_python", "N4c10d15ProcessGroupUCCE")),
    (TORCH, "TORCH_USE_LIBUV", mentions("torch_cpu", "uv_loop_init")),
    (TORCH, "TORCH_ENABLE_LLVM", C._llvm_enabled()),
    (TORCH, "MKL_HAS_SBGEMM", mentions("torch_cpu", "gemm_bf16bf16f32")),
    (TORCH, "MKL_HAS_SHGEMM", mentions("torch_cpu", "gemm_f16f16f32")),
    (TORCH, "BLAS_HAS_SBGEMM", "BLAS_INFO=mkl" not in config and mentions("torch_cpu", "sbgemm_")),
    (TORCH, "USE_ROCM __HIP_PLATFORM_AMD__", rocm),
    (PYTHON, "USE_C10D", distributed),
    (PYTHON, "USE_NUMPY", not mentions("torch_python", "compiled without NumPy")),
    (PYTHON, "USE_ITT", hasattr(C, "_itt") and C._itt.is_available()),
    (PYTHON, "USE_VALGRIND", C._valgrind_supported_platform()),
    (PYTHON, "BUILD_ONEDNN_GRAPH", hasattr(C, "_jit_set_llga_enabled") and mentions("torch_cpu", "LlgaKernel")),
    (PYTHON, "BUILDING_TESTS", os.path.exists(f"{package}/lib/libtorchbind_test.so")),
    (PYTHON, "USE_XPU", xpu),
    (PYTHON, "USE_CUDNN", "USE_CUDNN" in switched_on and cuda),
    ("cuda/Module.cpp", f"CUDA_ARCH_FLAGS={cuda and C._cuda_getArchFlags()}".replace(" ", "\t"), cuda),
    (GPU + "|frozen_conv_add_relu_fusion.cpp|codegen/cuda/interface.cpp", "USE_CUDA", cuda),
    (GPU, "USE_NCCL USE_C10D_NCCL", "USE_NCCL" in switched_on),
    (GPU, "USE_CUSPARSELT", "USE_CUSPARSELT" in switched_on and cuda),
    (GPU, "USE_CUFILE", mentions("torch_python", "cuFileRead")),
    (GPU, "USE_CUDSS", mentions("torch_cuda", "cudssCreate")),
    (GPU, "USE_NVSHMEM", mentions("torch_python", "nvshmem_extension")),
    (GPU, "TORCH_CUDA_USE_NVTX3", mentions("torch_python", "nvtxGlobals_v3")),
    (DRIVER, "PYTORCH_C10_DRIVER_API_SUPPORTED", mentions("c10_cuda", "DriverAPI")),
    (CUDA, "TORCH_CUDA_BUILD_MAIN_LIB USE_FLASH_ATTENTION USE_MEM_EFF_ATTENTION UNFUSE_FMA", cuda),
    (CUDA, "FLASH_NAMESPACE=pytorch_flash FLASHATTENTION_DISABLE_ALIBI FLASHATTENTION_DISABLE_SOFTCAP", cuda),
    (CUDA, "CUB_WRAPPED_NAMESPACE=at_cuda_detail", cuda),
    ("LinearAlgebraStubs.cpp", "BUILD_LAZY_CUDA_LINALG", mentions("torch_cuda_linalg", "ELF")),
    (r"\.cu$", "CUDA_HAS_FP16 __CUDA_NO_HALF_OPERATORS__ __CUDA_NO_HALF_CONVERSIONS__", cuda),
    (r"\.cu$", "__CUDA_NO_HALF2_OPERATORS__ __CUDA_NO_BFLOAT16_CONVERSIONS__", cuda),
]
common = [flag for flag in C._cxx_flags().split() if not flag.startswith(("-W", "-fdiagnostics"))]
common += ["-O3", "-g1", "-fopenmp", "-std=c++" + re.search(r"C\+\+ Version: 20(\d\d)", config)[1]]
common.append("-isystem" + sysconfig.get_path("include"))
flags = {"": common, r"\.cu$": ["--expt-relaxed-constexpr", "--expt-extended-lambda"]}
flags[r"\.cu$"] += [flag for line in re.findall("CUDA_FLAGS=[^,]*", config) for flag in re.findall(r"-D\S+", line)]
# What pybind11 and Dynamo declare hidden could not be shared with the library's other files.
flags[r"(?<!\.cu)$"] = ['-Dvisibility(kind)=visibility("default")']
# Unless a row above gives them, these are not set in a wheel for Linux, or make no difference to it.
absent = [
    r"AT_DISABLE_JITERATOR|USE_C10D_NCCL|USE_NVSHMEM|PYBIND11_NO_ASSERT_GIL_HELD_INCREF_DECREF",
    r"(.*_)?(MOBILE|ARM|SVE[0-9]*|VSX|ZVECTOR|WIN32|WINDOWS|VULKAN|METAL|MPS|EXPORTS?|BUILD_MAIN_LIB)(_.*)?",
    r"__CUDACC__|TEMPLATE_SELECTIVE_BUILD|CUB_WRAPPED_NAMESPACE|TORCH_API_INCLUDE_EXTENSION_H",
    r"NOMINMAX|BUILD_LITE_INTERPRETER|EDGE_PROFILER_USE_KINETO|ENABLE_RECORD_KERNEL_FUNCTION_DTYPE|USE_STATIC_CUDNN",
    r"TORCH_ASSERT_(NO|ONLY_METHOD)_OPERATORS|CPU_CAPABILITY.*|AT_EXPERIMENTAL_SINGLE_THREAD_POOL|C10_NODEPRECATED",
]
if not rocm:
    absent.append(".*(ROCM|HIP).*|USE_LAYERNORM_FAST_RECIPROCAL")
if not xpu:
    absent.append(".*(XPU|XCCL|SYCL).*")
for where, definitions, is_set in macros:
    for definition in definitions.split(" "):
        if is_set:
            flags.setdefault(where, []).append("-D" + definition.replace("\t", " "))
        else:
            absent.append(definition.partition("=")[0])
capability = C._get_cpu_capability().replace("NO AVX", "DEFAULT")
print(json.dumps({"flags": flags, "absent_macros": "|".join(absent), "capability": capability}), flush=True)
os._exit(0)  # unloading the libraries is slow
"""
# The submodules' own builds would make these headers.
_TORCH_CONFIGURE = r"""
import pathlib, re, subprocess, sys

output = pathlib.Path(sys.argv[1])
settings = dict(DNNL_CPU_RUNTIME="OMP", DNNL_CPU_THREADING_RUNTIME="OMP", DNNL_GPU_RUNTIME="NONE")
settings.update(DNNL_GPU_VENDOR="NONE", ONEDNN_BUILD_GRAPH="1", DNNL_EXPERIMENTAL_UKERNEL="1")
settings.update(GLOO_HAVE_TRANSPORT_TCP="1", GLOO_HAVE_TRANSPORT_TCP_TLS="1")

def configure(folder, pattern):
    for template in folder.glob(pattern):
        header = output / template.relative_to(folder).with_suffix("")
        if header.exists():
            continue
        text = re.sub(r"#cmakedefine01 (\w+)", r"#define \1 @\1@", template.read_text())
        text = re.sub(rf"#cmakedefine (?=({'|'.join(settings)})\b)", "#define ", text)
        text = re.sub(r"#cmakedefine .*", "", text)
        header.parent.mkdir(parents=True, exist_ok=True)
        header.write_text(re.sub(r"(?:@|\$\{)(\w+)[@}]", lambda name: settings.get(name[1], "0"), text))

for project in pathlib.Path("third_party/ideep/mkl-dnn").glob("CMakeLists.txt"):
    version = re.search(r'PROJECT_VERSION "(\d+)\.(\d+)\.(\d+)', project.read_text())
    settings.update(zip(["DNNL_VERSION_MAJOR", "DNNL_VERSION_MINOR", "DNNL_VERSION_PATCH"], version.groups()))
    configure(project.parent / "include", "oneapi/dnnl/*.h.in")
configure(pathlib.Path("third_party/gloo"), "gloo/config.h.in")
for script in pathlib.Path("third_party/onnx/onnx").glob("gen_proto.py"):
    if not (output / "onnx/onnx-data_onnx_torch.pb.h").exists():
        flags = ["-p", "onnx_torch", "-o", output / "onnx", "--ml", "onnx", "onnx-operators", "onnx-data"]
        subprocess.run([sys.executable, "-I", script, *flags])
        subprocess.run(["torch/bin/protoc", "-I", output, "--cpp_out", output, *output.glob("onnx/*_torch*.proto")])
"""
_QNNPACK = "aten/src/ATen/native/quantized/cpu/qnnpack"
_CUDA = ("cuda", "rocm")  # ROCm's libraries are made from the CUDA sources
_TORCH_RECIPE = Recipe(
    module=r"torch/_C\.[\w-]+\.so",
    module_init="PyInit__C",
    libraries=("libtorch_cpu.so", "libtorch_python.so", "libtorch_cuda.so", "libc10.so", "libc10_cuda.so"),
    source_folders="""
        aten c10 caffe2 functorch/csrc tools torchgen torch/_native/ops torch/csrc torch/headeronly torch/lib
        torch/nativert torch/custom_class.h torch/custom_class_detail.h torch/extension.h torch/library.h torch/script.h
    """,
    source_lists="build_variables.bzl",
    kinds=(
        _SourceKind(r".*/(test|benchmarks?)/.* | .*\.(bzl|bazel|mm|m|metal) | .*/(BUCK|TARGETS)", families=()),
        _SourceKind(r"(aten/src/ATen(/native)?/mps | aten/src/ATen/native/(metal|vulkan) | c10/metal)/.*", families=()),
        _SourceKind(r".*/hip/.*\.cpp\b.* | aten/src/ATen/miopen/.*\.cpp | .*\.hip", families=("rocm",)),
        _SourceKind(r".*/xpu/.*\.cpp\b.* | third_party/xpu\.txt", families=("xpu",)),
        _SourceKind(r"c10/cuda/.*\.cpp\b.*", "libc10_cuda.so", _CUDA),
        _SourceKind(r"c10/.*", "libc10.so"),
        _SourceKind(r"aten/.*/cuda/linalg/.*\.cpp", "libtorch_cuda_linalg.so", _CUDA),
        _SourceKind(r"torch/csrc/cuda/.*\ \w*python\w*", "libtorch_python.so", _CUDA),
        _SourceKind(r"(aten/.*|torch/csrc(/distributed/c10d)?)/(cuda|cudnn)/.*\.cpp\b.*", "libtorch_cuda.so", _CUDA),
        _SourceKind(r".*\.cu\b.*", "libtorch_cuda.so", _CUDA),
        _SourceKind(r"aten/.*/qnnpack/.* | torch/csrc/stub\.c"),
        _SourceKind(
            r"aten/src/ATen/ (native/cpu/|native/quantized/cpu/kernels/|UfuncCPUKernel) [^/]+",
            "libtorch_cpu.so",
            is_cpu_kernel=True,
        ),
        _SourceKind(r"torch/csrc/.*\ \w*python\w* | torch/csrc/(.*/python_\w+|itt)\.cpp", "libtorch_python.so"),
        _SourceKind(r"torch/csrc/.*\ \w*cuda\w*", "libtorch_cuda.so"),
        _SourceKind(r"(aten/src/ATen|torch/(csrc|nativert)|caffe2/(core|serialize|utils))/.*", "libtorch_cpu.so"),
    ),
    refusals={
        r"third_party/.* | \.gitmodules": "it is another project's code, which is compiled into the libraries",
        _CMAKE_FILES: "CMake may change the flags of any file, or the list of files",
        r".*\.(fbs|proto|S|in)": "only the project's own build turns it into code",
    },
    cmake_files=r"""
        (?! .*/(test|benchmark|qnnpack|libshm\w*)/ )
        ( CMakeLists\.txt | (cmake|aten|c10|caffe2|torch) / .* (CMakeLists\.txt|\.cmake) )
    """,
    generators=(
        CodeGenerator(
            "ATen's code",
            r"torchgen/.*\.py | aten/src/ATen/templates/.* | aten/src/ATen/native/(native_functions|tags)\.yaml",
            "aten/src/ATen/native/tags.yaml",
            "torchgen.gen",
            ("--install-dir=aten/src/ATen", "--headeronly-install-dir=torch/headeronly/core", "--per-operator-headers"),
        ),
        CodeGenerator(
            "autograd's code",
            r"""
                (torchgen|tools/(autograd|jit|setup_helpers)) / .*
                | aten/src/ATen/ ( native/\w+\.yaml | templates/(Lazy|DispatchKeyNative|ViewMeta).* )
            """,
            "tools/autograd/derivatives.yaml",
            "tools.setup_helpers.generate_code",
            (
                "--native-functions-path=aten/src/ATen/native/native_functions.yaml",
                "--tags-path=aten/src/ATen/native/tags.yaml",
                "--gen-lazy-ts-backend",
                "--per-operator-headers",
            ),
        ),
    ),
    operator_list=r".*/aten_interned_strings\.h",
    unshipped_headers=r"(FunctionalInverses|Lazy(Ir|NativeFunctions|NonNativeIr)|ViewMetaClasses)\.h",
    used_outside=r"aten/src/ATen/(ATen|cuda/CUDA(Context|GeneratorImpl))\.h | c10/cuda/CUDA(Guard|Stream)\.h",
    probe=_TORCH_PROBE,
    configure=_TORCH_CONFIGURE,
    capability_flags={
        "DEFAULT": (),
        "AVX2": ("-mavx2", "-mfma", "-mf16c"),
        "AVX512": ("-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq", "-mfma"),
    },
    capability_variable="ATEN_CPU_CAPABILITY",
    capability_function="_ZN2at6native18get_cpu_capabilityEv",
    tree_includes=(
        "",
        "aten/src",
        "torch/csrc/api/include",
        "torch/csrc",
        "torch/lib/libshm",
        f"{_QNNPACK}/include",
        f"{_QNNPACK}/src",
    ),
    wheel_headers="torch/include",
    other_includes="""
        torch/include  torch/include/torch/csrc/api/include  torch/include/kineto  torch/lib
        third_party  third_party/*/include  third_party/miniz-*  third_party/valgrind-headers  third_party/pocketfft
        third_party/gemmlowp/gemmlowp  third_party/fbgemm/*/asmjit/src  third_party/ideep/mkl-dnn/include
        third_party/kineto/libkineto/include  third_party/concurrentqueue  third_party/cpp-httplib  third_party/gloo
        third_party/onnx  third_party/protobuf/src  third_party/tensorpipe  third_party/cutlass/tools/util/include
        third_party/flash-attention/csrc/flash_attn/src  third_party/NVTX/c/include
        third_party/tensorpipe/third_party/libuv/include  third_party/kineto/libkineto/src
    """,
    venv_includes=("numpy/*core/include", "nvidia/*/include", "cusparselt/include", "triton/backends/nvidia/include"),
    header_remedies={
        r"mkl.*": f"MKL's headers come with `{PROGRAM} sync --with mkl-include`.",
        r"numpy/.*": f"NumPy's headers come with `{PROGRAM} sync --with numpy`.",
        r"magma.*": "MAGMA's headers are in no wheel. Install them, and add their folder to CPATH.",
        r"(crt|nv|cuda|thrust|cub)/.* | (cu|nv)[\w-]*\.h": "Install the CUDA toolkit, and set CUDA_HOME to its folder.",
    },
    submodules={
        "cpp-httplib": r"httplib\.h",
        "concurrentqueue": r"(moodycamel/)?\w*(concurrentqueue|semaphore)\.h",
        "cudnn_frontend": r"cudnn_frontend.*",
        "cutlass": r"(cutlass|cute)/.*",
        "fbgemm": r"(fbgemm|asmjit)/.*",
        "flash-attention": r"flash.* | static_switch\.h | namespace_config\.h",
        "gemmlowp/gemmlowp": r"public/gemmlowp\.h | fixedpoint/.*",
        "ideep": r"ideep.* | (oneapi/)?dnnl.*",
        "ittapi": r"ittnotify\.h",
        "NVTX": r"nvtx3/.*",
        "pocketfft": r"pocketfft.*",
        "protobuf": r"google/.*",
        **{name: rf"{name}\b.*" for name in ("flatbuffers", "fmt", "gloo", "mslk", "nlohmann", "onnx", "tensorpipe")},
        "FP16": r"fp16.*",
    },
)

PROJECTS = (
    Project(
        name="torch",
        title="PyTorch",
        upstream="pytorch/pytorch",
        package="torch",
        marker="torch/__init__.py",
        manifest_key="pytorch",
        native_sources=rf"""
            {_NATIVE_SOURCES}
            | (aten|c10|torch/csrc|torchgen|tools/autograd|tools/pyi) / .*
            | tools/setup_helpers/generate_code\.py
            | build_variables\.bzl
        """,
        companions=("torchvision", "torchaudio"),
        copied_folders=(
            _CopiedFolder(placed="torch/include/", source="aten/src/"),
            _CopiedFolder(placed="torch/include/", source=""),
            _CopiedFolder(placed="torchgen/packaged/ATen/", source="aten/src/ATen/"),
            _CopiedFolder(placed="torchgen/packaged/autograd/", source="tools/autograd/"),
        ),
        headers=_Headers("torch/include/", ("TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR")),
        other_packages=("functorch", "torchgen"),
        stub_generators={
            r".*/datapipe\.pyi\.in": "python torch/utils/data/datapipes/gen_pyi.py",
            r".*\.pyi\.in | tools/pyi/.*": "python -m tools.pyi.gen_pyi",
        },
        version_rewriter="`spin lint`",
        own_libraries="torch/lib/",
        recipe=_TORCH_RECIPE,
    ),
    Project(
        name="torchvision",
        title="torchvision",
        upstream="pytorch/vision",
        package="torchvision",
        marker="torchvision/__init__.py",
        manifest_key="pytorch_vision",
        built_against="torch",
        minor_version_lead=15,
        companions=("torchaudio",),
    ),
    Project(
        name="torchaudio",
        title="torchaudio",
        upstream="pytorch/audio",
        package="torchaudio",
        marker="src/torchaudio/__init__.py",
        manifest_key="pytorch_audio",
        source="src/",
        built_against="torch",
        companions=("torchvision",),
    ),
    Project(
        name="nvidia-cutlass-dsl",
        title="CUTLASS",
        upstream="NVIDIA/cutlass",
        package="cutlass",
        marker="python/CuTeDSL",
        publishing="releases",
        sync_command="prep-editable",
        commands=["prep-editable"],
        source="python/CuTeDSL/",
        native_sources=None,  # the source of its libraries is not public
        members=r"""(?x)
            nvidia_cutlass_dsl /
            ( \w+_packages /    # Python packages go to the top
            | (?= .+ / )        # other folders stay as they are, and lone files are left out
            )
            (?P<path> .+ )
        """,
        split_into=r"nvidia-cutlass-dsl(-libs-.*)?",
        required_files={
            "cutlass/_mlir": r"cutlass/_mlir/.+",
            "runtime library": r"(cu\d+/)? (lib|bin)/[^/]+ \.(so|dll)",
        },
        shadowing_files=("lib/*.so", "cu[0-9]*/lib/*.so"),
        version_file="VERSION.EDITABLE",
        by_products=("__pycache__/", "/python/CuTeDSL/*.egg-info/"),
        dev_tools=("pytest",),
        pins_its_tools=False,
        library_folders=(),
    ),
)


def project_named(name: str) -> Project | None:
    return first(project for project in PROJECTS if project.name == name)


class _Component(NamedTuple):
    """A project of a ROCm manifest."""

    repository: str
    nightly_branch: str | None = None  # without one, PyTorch's own files pin it
    related_row: str | None = None  # its row in a release's `related_commits`
    on_windows: bool = True  # by default


COMPONENTS = {
    "pytorch": _Component("pytorch/pytorch", "nightly"),
    "pytorch_audio": _Component("pytorch/audio", "nightly", "torchaudio"),
    "pytorch_vision": _Component("pytorch/vision", "nightly", "torchvision"),
    "triton": _Component("ROCm/triton", on_windows=False),
    "apex": _Component("ROCm/apex", "master", "apex", on_windows=False),
}


# ======================================================================================
# Versions and requirements
# ======================================================================================

# ---- Versions and variants -----------------------------------------------------------

_VARIANT_NAME = r"""(?x)
    (?P<plain> cpu | xpu )
    | (?P<family> cuda | cu | rocm ) ( [0-9]{1,4} (\.[0-9]{1,4}){0,2} )?
"""
_VARIANT_IN_VERSION = r"""(?x)
    \+ ( git [0-9a-f]+ \. )? (dev)?
    (?P<variant>
        cpu | xpu | cu[0-9]+
        | rocm [0-9]+ \. [0-9]+ (\.[1-9]$)?    # rocm6.2.4 is a variant; rocm7.14.0a20260617 is rocm7.14
    )
"""
_DATE_IN_VERSION = r"""(?x)
    (dev|a|rc)
    (?P<year> 20[0-9]{2} ) (?P<month> [0-9]{2} ) (?P<day> [0-9]{2} )
    (?! [0-9a-z] )
"""


class Variant(NamedTuple):
    """A kind of build, such as cu126. With fewer numbers, it stands for any build of that kind."""

    family: str
    numbers: tuple[int, ...] = ()

    def __str__(self) -> str:
        if self.family == "cuda" and self.numbers:
            return "cu" + "".join(map(str, self.numbers))
        return self.family + dotted(self.numbers)

    @staticmethod
    def parse(text: str) -> Variant | None:
        match = re.fullmatch(_VARIANT_NAME, text)
        if not match:
            return None
        family = match["plain"] or match["family"]
        numbers = numbers_in(text)
        if family not in ("cu", "cuda"):
            return Variant(family, numbers)
        # cu126 and cu92 leave out the dot; cu13 is a major version.
        if len(numbers) == 1 and numbers[0] >= 70:
            return Variant("cuda", divmod(numbers[0], 10))
        return Variant("cuda", numbers[:2])

    @staticmethod
    def of_version(version: str) -> Variant | None:
        """Return the variant that a version's local part names: `+cu126`, `+cpu.cxx11.abi`, `+rocm7.14.0a20260617`."""
        match = re.search(_VARIANT_IN_VERSION, version)
        if not match:
            return None
        return Variant.parse(match["variant"])

    @property
    def is_exact(self) -> bool:
        return self.family in ("cpu", "xpu") or len(self.numbers) > 1

    def covers(self, other: Variant) -> bool:
        if self.is_exact:
            return other == self
        leading = other.numbers[: len(self.numbers)]
        return other.family == self.family and leading == self.numbers


CPU = Variant("cpu")


def variants_differ(version: str, other: str) -> bool:
    """Return whether both versions name a variant, and not the same one."""
    variants = {Variant.of_version(version), Variant.of_version(other)}
    return len(variants - {None}) > 1


def parse_version(text: str) -> Version | None:
    from packaging.version import Version

    try:
        return Version(text)
    except ValueError:
        return None


def public_part(version: str) -> str:
    return version.partition("+")[0]


def local_part(version: str) -> str:
    return version.partition("+")[2]


def date_from(match: re.Match[str] | None) -> date | None:
    """Return the date in the groups `year`, `month` and `day`, or None if there is no such day."""
    if not match:
        return None
    try:
        return date(int(match["year"]), int(match["month"]), int(match["day"]))
    except ValueError:
        return None


def date_of(version: str) -> date | None:
    """Return the build date in a version such as `2.15.0.dev20260820+cpu` or `2.10.0+rocm7.14.0a20260617`."""
    return date_from(re.search(_DATE_IN_VERSION, version))


def has_dated_local_part(version: str) -> bool:
    """Return whether a version's local part has a date.

    It has on AMD's indexes, where the ROCm version is part of each night's version, and cannot be chosen.
    """
    return date_of(local_part(version)) is not None


def version_order(version: str) -> tuple[Any, ...]:
    """Return a key that sorts versions by age. The local part counts as numbers: as text, rocm10 is below rocm7."""
    return parse_version(public_part(version)), date_of(version) or date.min, numbers_in(local_part(version))


def build_order(version: str) -> tuple[date, Any]:
    """Return a key that sorts nightlies by date, since their versions can go down, or belong to several series."""
    return date_of(version) or date.min, version_order(version)


def newest_first(versions: Collection[str]) -> list[str]:
    """Sort versions newest first: by build date if all have one, and else by version."""
    order = version_order
    if all(map(date_of, versions)):
        order = build_order
    return sorted(versions, key=order, reverse=True)


def series_of(version: str) -> tuple[int, ...]:
    """Return a version's major and minor numbers."""
    return numbers_in(version)[:2]


def is_prerelease(version: str) -> bool:
    parsed = parse_version(public_part(version))
    return parsed is not None and parsed.is_prerelease


def is_release(version: str) -> bool:
    """Return whether a version is a release: neither a nightly, nor a night's build of a release branch."""
    return not is_prerelease(version) and date_of(version) is None


def version_matches(wanted: str, version: str) -> bool:
    """Return whether a version matches the wanted one as `==` does: one without a local part stands for any."""
    if wanted == version:  # which spares `status` an import
        return True
    accepted = (parse_version(version), parse_version(public_part(version)))
    return parse_version(wanted) in accepted


# ---- Requirements and metadata -------------------------------------------------------

Markers = Mapping[str, str]  # an interpreter's values for the environment markers
_NAME_AT_START = r"[\w.-]*"
_TRAILING_COMMENT = r"\s+#.*"
_ONLY_FOR_AN_EXTRA = r"""; *extra *== *["'][\w.-]+["']$"""


def canonical(name: str) -> str:
    """Return a distribution's name as indexes spell it."""
    return re.sub(r"[-_.]+", "-", name).lower()


def parse_requirement(text: str) -> Requirement:
    from packaging.requirements import Requirement

    try:
        return Requirement(text)
    except ValueError:
        raise Error(f"{text!r} is not a requirement", "A requirement looks like `scipy` or `scipy>=1.14`.") from None


def required_name(requirement: Requirement | str) -> str:
    if isinstance(requirement, str):
        requirement = parse_requirement(requirement)
    return canonical(requirement.name)


def merged_by_name(requirements: Iterable[Requirement]) -> dict[str, Requirement]:
    """Return the first requirement on each package, narrowed by the versions that the later ones allow."""
    merged: dict[str, Requirement] = {}
    for requirement in requirements:
        earlier = merged.setdefault(required_name(requirement), requirement)
        earlier.specifier &= requirement.specifier
    return merged


def leading_name(line: str) -> str:
    """Return the name that a line starts with. Unlike `required_name`, this is quick, and takes any line."""
    return canonical(re.findall(_NAME_AT_START, line)[0])


def accepts(requirement: Requirement, version: str) -> bool:
    if parse_version(version) is None:
        return not requirement.specifier
    return requirement.specifier.contains(version, prereleases=True)


def is_pinned(requirement: Requirement) -> bool:
    return any(clause.operator in ("==", "~=") for clause in requirement.specifier)


def pinned_version(requirement: Requirement) -> str | None:
    """Return the version after a requirement's `==`, if it has one."""
    return first(clause.version for clause in requirement.specifier if clause.operator == "==")


def requirements_file_entries(text: str) -> list[str]:
    """Return a requirements file's entries as pip reads them: without comments, and with continued lines joined."""
    lines = [re.sub(_TRAILING_COMMENT, "", line) for line in content_lines(text)]
    return content_lines("\n".join(lines).replace("\\\n", " "))


def applies(requirement: Requirement, markers: Markers) -> bool:
    if requirement.marker is None:
        return True
    try:
        return requirement.marker.evaluate(dict(markers))
    except (ValueError, KeyError):
        raise Error(f"cannot tell whether {str(requirement)!r} applies", ANOTHER_BUILD_ADVICE) from None


@cache
def _parse_headers(text: str) -> Message:
    from email.parser import HeaderParser

    return HeaderParser().parsestr(text)


class Metadata:
    """A distribution's METADATA file."""

    def __init__(self, text: str) -> None:
        # The description is most of the file, and the parser would read it line by line.
        headers, blank_line, self._description = text.partition("\n\n")
        self._message = _parse_headers(headers + blank_line)

    def values(self, name: str) -> list[str]:
        """Return the value of every header of that name, each on one line."""
        return [" ".join(value.split()) for value in self._message.get_all(name, [])]

    def requirements(self, markers: Markers, extras: Collection[str] = ()) -> list[Requirement]:
        """Return the requirements that apply to an interpreter, with their markers taken off."""
        environments = [{**markers, "extra": extra} for extra in ("", *extras)]
        found = []
        for text in self.values("Requires-Dist"):
            # Most lines belong to some extra, and parsing them is slow.
            if not extras and re.search(_ONLY_FOR_AN_EXTRA, text):
                continue
            requirement = parse_requirement(text)
            if any(applies(requirement, environment) for environment in environments):
                requirement.marker = None
                found.append(requirement)
        return found

    def rewritten(self, replacements: Mapping[str, list[str]]) -> str:
        """Return the file's text, with other values for some headers."""
        waiting = {name.lower(): values for name, values in replacements.items() if values != self.values(name)}
        lines = []
        for name, value in self._message.items():
            lines += [f"{name}: {new}" for new in waiting.get(name.lower(), [value])]
            if name.lower() in waiting:
                waiting[name.lower()] = []
        lines += [f"{name}: {new}" for name in replacements for new in waiting.get(name.lower(), ())]
        return "\n".join(lines) + f"\n\n{self._message.get_payload()}{self._description}"


def version_file_value(text: str, name: str) -> str | None:
    """Return the string that a `version.py` assigns to a name. The file is matched, never run."""
    assignment = rf"""(?xm)
        ^ [ \t]* {name} [ \t]*
        ( : [^=\n]* )?    # a type annotation
        = [ \t]* (?P<quote> ['"] ) (?P<value> [^'"\n]* ) (?P=quote)
    """
    return first(match["value"].strip() for match in re.finditer(assignment, text))


# ======================================================================================
# Stored records
# ======================================================================================

# ---- The codec -----------------------------------------------------------------------

# A record is stored as a JSON object, and is checked against its annotations as it is read.
# A field's key is its name, or the string in `Annotated`. A missing key stands for the
# field's default. In a union of records, the field `kind` tells which it is.
# Unknown keys are ignored, so later releases can add some.

Json = dict[str, Any]


class DamagedFile(Error):
    """A stored file that is not what its name says."""


class NewerFormat(Error):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} was written by a newer nightly.py", "Update nightly.py.")


def checked(value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"{value!r} is no {kind.__name__}")
    return value


class _StoredField(NamedTuple):
    name: str
    key: str
    kind: Any  # its annotation


@cache
def _stored_fields(record: type) -> list[_StoredField]:
    fields = []
    for name, kind in get_type_hints(record, globals(), include_extras=True).items():
        key = name
        if get_origin(kind) is Annotated:
            kind, key = get_args(kind)
        fields.append(_StoredField(name, key, kind))
    return fields


@cache
def _is_row_of_numbers(record: Any) -> bool:
    """Return whether a record has only numbers.

    Tens of thousands of those are stored, each as a list whose values are neither converted nor checked.
    """
    return hasattr(record, "_fields") and {field.kind for field in _stored_fields(record)} in ({int}, {int, bool})


def encode(value: Any) -> Any:
    """Return a value in the form that JSON holds."""
    record: type = type(value)
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    if not isinstance(value, tuple | list) or _is_row_of_numbers(record):
        return value
    if record in (tuple, list, Head):
        return list(map(encode, value))
    return {field.key: encode(getattr(value, field.name)) for field in _stored_fields(record)}


def decode(value: Any, kind: Any) -> Any:
    """Return a JSON value as that type. Raise TypeError, ValueError or LookupError if it does not fit."""
    origin = get_origin(kind)
    arguments = get_args(kind)
    if type(None) in arguments:
        if value in (None, ""):
            return None
        return decode(value, arguments[0])
    if isinstance(kind, UnionType):
        records = {record._field_defaults["kind"]: record for record in arguments}
        if checked(value["kind"], str) not in records:
            raise Error(
                f"an interrupted run left a step of the kind {value['kind']!r}, which this nightly.py cannot undo",
                "Run the nightly.py that was interrupted, or update this one.",
            )
        return _decode_record(value, records[value["kind"]])
    if origin is Literal:
        return arguments[arguments.index(value)]
    if origin is tuple:
        return tuple(decode(item, arguments[0]) for item in checked(value, list))
    if origin is Mapping and _is_row_of_numbers(record := arguments[1]):
        length = len(record._fields)
        return {key: record._make(row[:length]) for key, row in checked(value, dict).items()}
    if origin is Mapping:
        return {key: decode(item, arguments[1]) for key, item in checked(value, dict).items()}
    if issubclass(kind, tuple):
        return _decode_record(value, kind)
    return checked(value, kind)


def _decode_record(value: Any, record: Any) -> Any:
    if record is Head:
        value = dict(zip(record._fields, checked(value, list), strict=False))
    values = checked(value, dict)
    fields = {}
    for field in _stored_fields(record):
        if field.key in values:
            fields[field.name] = decode(values[field.key], field.kind)
        elif type(None) in get_args(field.kind):
            fields[field.name] = None
    decoded = record(**fields)
    if hasattr(decoded, "check"):
        decoded.check()
    return decoded


class Format(Generic[T]):
    """One kind of stored file. It is written at `version`, and read at that and every earlier one."""

    def __init__(self, name: str, version: int, record: Any) -> None:
        self.name = name
        self.version = version
        self.record = record
        self._parse = lru_cache(1)(self._parse_anew)  # a receipt is read again under the lock

    def dump(self, value: T) -> str:
        return json.dumps({"format": self.version, **encode(value)})

    def write(self, path: Path, value: T) -> None:
        write_atomically(path, self.dump(value))

    def _parse_anew(self, path: Path, text: str) -> T:
        content = json.loads(text)
        if checked(content["format"], int) > self.version:
            raise NewerFormat(path)
        value: T = decode(content, self.record)
        return value

    def read(self, path: Path) -> T | None:
        """Return the file's value, or None if there is no such file."""
        try:
            return self._parse(path, read_existing_text(path))
        except NO_SUCH_FILE:
            return None
        except (LookupError, TypeError, ValueError):
            raise DamagedFile(f"the {self.name} {path} is damaged", "Delete it, and run again.") from None

    def read_if_intact(self, path: Path) -> T | None:
        """Read a file that can be made again, treating a damaged one as missing."""
        try:
            return self.read(path)
        except DamagedFile:
            return None


# ---- Wheels and builds ---------------------------------------------------------------

_WHEEL_NAME = r"""(?xa)
    (?P<name> [\w.]+ )
    - (?P<version> [\w.+!]+ )
    ( - (?P<build_tag> [0-9][\w.]* ) )?
    - (?P<tag> [\w.]+ - [\w.]+ - [\w.]+ )
    \.whl
"""
SHA256_IN_FRAGMENT = r"(^|&)sha256=(?P<hash>[^&]*)"
_LONGEST_FILE_NAME = 255


class Wheel(NamedTuple):
    """A wheel, and where to get it."""

    filename: str
    url: str
    sha256: str | None = None  # as published, or as computed once it is cached
    listed_on: Annotated[str | None, "index"] = None

    def check(self) -> None:
        if not re.fullmatch(_WHEEL_NAME, self.filename):
            raise ValueError(f"{self.filename} is no wheel's name")

    @staticmethod
    def at(link: str, index: str | None = None) -> Wheel | None:
        """Return the wheel that a link leads to, or None if it leads to something else."""
        parts = urlsplit(link)
        filename = unquote(name_of(parts.path))
        if len(filename) > _LONGEST_FILE_NAME:
            return None
        name = re.fullmatch(_WHEEL_NAME, filename)
        if not name or not parse_version(name["version"]):
            return None
        # The CDN takes a literal `+` for a space.
        path = quote(parts.path, safe="/%:@!$&'()*,;=~", errors="surrogateescape")
        url = parts._replace(path=path, fragment="").geturl()
        sha256 = None
        if published := re.search(SHA256_IN_FRAGMENT, parts.fragment):
            sha256 = published["hash"].lower() or None
        return Wheel(filename, url, sha256, index and public_url(index))

    def is_same_as(self, other: Wheel) -> bool:
        """Return whether two wheels are one file. A name may be used again: on another index, or for a new upload."""
        if self.filename != other.filename:
            return False
        if self.sha256 and other.sha256:
            return self.sha256 == other.sha256
        if self.listed_on or other.listed_on:
            return self.listed_on == other.listed_on
        return public_url(self.url) == public_url(other.url)

    @property
    def _name_parts(self) -> re.Match[str]:
        match = re.fullmatch(_WHEEL_NAME, self.filename)
        assert match, "`at` and `check` see to the name"
        return match

    @property
    def name(self) -> str:
        return canonical(self._name_parts["name"])

    @property
    def version(self) -> str:
        return self._name_parts["version"]

    @property
    def tag(self) -> str:
        return self._name_parts["tag"]

    @property
    def build_tag(self) -> tuple[int, ...]:
        return numbers_in(self._name_parts["build_tag"] or "")

    @property
    def date(self) -> date | None:
        return date_of(self.version)

    @property
    def variant(self) -> Variant | None:
        return Variant.of_version(self.version)

    @property
    def is_nightly(self) -> bool:
        """Whether the wheel was built from upstream's nightly branch."""
        return ".dev" in self.version


class Build(NamedTuple):
    """The wheels that a tree gets its binaries from, and the choices that led to them."""

    version: str
    variant: str
    commit: str  # the source commit
    wheels: tuple[Wheel, ...]  # the project's own, which are placed in the tree
    companions: tuple[Wheel, ...] = ()  # installed in the venv, as for `--with torchvision`
    extras: tuple[str, ...] = ()  # all that --with named
    index_url: str | None = None  # the --index-url that it came from
    editable_version: str | None = None  # what the venv is told, where that is not `version`
    preferred_variant: str | None = None  # the user's choice, which a release may have left no room for
    in_place_of: str | None = None  # the version that the checkout declared, if the user chose a later one between tags

    @property
    def main_wheel(self) -> Wheel:
        """The wheel that names the build."""
        return self.wheels[0]

    @property
    def all_wheels(self) -> list[Wheel]:
        return [*self.wheels, *self.companions]

    @property
    def other_extras(self) -> list[str]:
        """The packages that --with names, except the build's own wheels, whose extras are among the requirements."""
        own_names = {wheel.name for wheel in self.all_wheels}
        return [text for text in self.extras if required_name(text) not in own_names]

    @property
    def family(self) -> str:
        return (Variant.parse(self.variant) or CPU).family

    @property
    def registered_version(self) -> str:
        return self.editable_version or self.version

    def has_binaries_of(self, other: Build | None) -> bool:
        """Return whether both builds place the same files in a tree. That is what "the same build" means."""
        if other is None or len(self.wheels) != len(other.wheels):
            return False
        return all(map(Wheel.is_same_as, self.wheels, other.wheels))

    def has_content_of(self, other: Build) -> bool:
        """Return whether both builds have the same binaries, and also give a venv the same packages."""

        def additions(build: Build) -> object:
            return [wheel.sha256 for wheel in build.companions], build.extras, build.registered_version

        return self.has_binaries_of(other) and additions(self) == additions(other)

    def pin_flags(self) -> list[str]:
        """Return the flags that ask for exactly this build's wheel."""
        wheel = self.main_wheel
        if wheel.listed_on:
            flags = ["--wheel-version", wheel.version]
        else:
            flags = ["--wheel", wheel.url]
        if self.index_url:
            flags += ["--index-url", self.index_url]
        elif wheel.listed_on and self.variant == str(CPU):
            flags.append("--cpu")  # on macOS, the version does not say so
        return flags

    def restack_advice(self) -> str:
        if is_prerelease(self.version):
            return f"`{PROGRAM} pull --restack` puts your commits on the newest build"
        return f"`git rebase --interactive {self.commit[:12]}` lets you drop their commits"


# ---- Receipts ------------------------------------------------------------------------

SYMLINK_SIZE = -1


class Fingerprint(NamedTuple):
    """What tells one file's content from another's."""

    size: int  # SYMLINK_SIZE for a symlink
    crc: int  # of the content, or of a symlink's target


Fingerprints = Mapping[str, Fingerprint]  # by path


class PlacedFile(NamedTuple):
    """A file that we put in a tree. While it has this size and time, it need not be read.

    It holds no Fingerprint, as every command makes ten thousand of these.
    """

    size: int  # SYMLINK_SIZE for a symlink
    crc: int
    mtime_ns: int

    @property
    def fingerprint(self) -> Fingerprint:
        return Fingerprint(self.size, self.crc)

    @property
    def is_symlink(self) -> bool:
        return self.size == SYMLINK_SIZE


PlacedFiles = Mapping[str, PlacedFile]  # by path


class Head(NamedTuple):
    """Where git's HEAD is."""

    branch: str | None  # None when detached
    commit: str

    def __str__(self) -> str:
        return f"{self.branch or 'detached'} at {self.commit[:12]}"


class BranchMove(NamedTuple):
    old: str
    new: str


BranchMoves = Mapping[str, BranchMove]  # by the names of the branches


class PastChange(NamedTuple):
    """What `rollback` needs to know of the last change."""

    build: Build
    before: Head
    after: Head
    created_branch: bool
    replaced_packages: Annotated[str | None, "stash"]  # the folder in the venv that holds their files
    added_packages: Annotated[tuple[str, ...], "added"]
    by_hook: bool = False
    branches: BranchMoves = {}  # the lower ones of a stack  # noqa: RUF012

    def without_packages(self) -> PastChange:
        return self._replace(replaced_packages=None, added_packages=())


class Overlay(NamedTuple):
    """The user's own sources, as `build` has put them in the place of the build's code."""

    sources: Fingerprints = {}  # noqa: RUF012
    unused: tuple[str, ...] = ()  # those of them on which no library depends
    files: Fingerprints = {}  # the placed files that it consists of  # noqa: RUF012
    compiler: str | None = None  # None counts as out of date
    debug: bool = False
    capabilities: tuple[str, ...] = ()  # those that its CPU kernels were compiled for
    node: str | None = None  # the machine that chose them


class Receipt(NamedTuple):
    """What we have done to a tree."""

    format: int = 3  # an earlier one stays until `upgrade_receipt` has run
    root: str | None = None  # where the tree was at the time
    venv: str | None = None  # relative to the tree, if it is inside
    build: Build | None = None
    previous: PastChange | None = None
    before_hooks: PastChange | None = None  # the user's last change, once a hook has made a later one
    cleaned: Build | None = None  # the build that `clean` took away, or that a new worktree takes after
    head: str | None = None  # HEAD's commit at the end of the last run
    verified: bool = False  # the import check has passed
    tools: tuple[str, ...] = ()  # the requirements for development, as the checkout last gave them
    failed_tools: tuple[str, ...] = ()  # not tried again until the build changes, or `sync` is run
    files: PlacedFiles = {}  # noqa: RUF012
    venv_state: str | None = None  # `Venv.state` when it was last seen to meet the requirements
    overlay: Overlay = Overlay()
    conflicts: tuple[str, ...] = ()  # the keys of `users_conflicts` that our changes have caused
    is_pinned: bool = True  # the user named the build, so `run` takes no newer one for the same commit

    @property
    def last_build(self) -> Build | None:
        """The build whose choices the next one inherits."""
        return self.build or self.cleaned

    @property
    def changes(self) -> Iterator[PastChange]:
        return filter(None, (self.previous, self.before_hooks))

    @property
    def replaced_packages(self) -> list[str]:
        """The folders in the venv that hold what the last changes replaced."""
        return [change.replaced_packages for change in self.changes if change.replaced_packages]

    @property
    def builds(self) -> list[Build]:
        """The build in place, and those that a hook or `rollback` returns to."""
        builds = [self.build, *(change.build for change in self.changes)]
        return list(filter(None, builds))

    @property
    def builds_with_commits(self) -> list[Build]:
        """`builds` and the cleaned build, except any that was salvaged and so has no commit."""
        return [build for build in (*self.builds, self.cleaned) if build and build.commit]

    @property
    def users_last_change(self) -> PastChange | None:
        """The change that `rollback` undoes."""
        if self.previous and self.previous.by_hook:
            return self.before_hooks
        return self.previous

    def wanted_in_venv(self, build: Build, requirements: Iterable[str]) -> list[str]:
        """Return all the requirements that we may have installed for a build."""
        return [*requirements, *build.extras, *self.tools]


RECEIPT_FORMAT = Format[Receipt]("receipt", Receipt().format, Receipt)


# ---- Manifest files ------------------------------------------------------------------

_MANIFEST_VERSION = 1


REPOSITORY_URL = r"""(?xa)
    (https?:// | ssh://git@) \w[\w.-]* (:\d+)? (/\w[\w.-]*)+ /?
    | git@ \w[\w.-]* : \w[\w.-]* (/\w[\w.-]*)*    # as scp writes it
"""


class PinnedSource(NamedTuple):
    repository: Annotated[str, "repo"]
    commit: str
    branch: str | None
    version: str

    def tidied(self) -> PinnedSource:
        return PinnedSource(self.repository.strip(), self.commit.strip().lower(), self.branch, self.version.strip())


def read_manifest(path: Path) -> dict[str, PinnedSource]:
    """Return the sources that a manifest pins, by their keys."""
    try:
        content = json.loads(read_existing_text(path))
        if checked(content["schema_version"], int) > _MANIFEST_VERSION:
            raise NewerFormat(path)
        return {key: decode(content[key], PinnedSource).tidied() for key in COMPONENTS if content.get(key)}
    except OSError as error:
        raise Error(f"cannot read the manifest {path}: {error.strerror}", "Check the path after --manifest.") from None
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise Error(
            f"{path} is not a manifest ({type(error).__name__}: {error})",
            f"Give a file that `{PROGRAM} manifest` has written.",
        ) from None


def manifest_text(sources: Mapping[str, PinnedSource]) -> str:
    """Return a manifest's text, byte for byte as TheRock's generator writes it."""
    content: Json = {"schema_version": _MANIFEST_VERSION}
    for key, source in sources.items():
        content[key] = encode(source)
        if not source.branch:
            del content[key]["branch"]
    return json.dumps(content, indent=2) + "\n"


# ######################################################################################
# Part 3: Getting wheels
# ######################################################################################

# Only a `Fetcher` downloads one.
#
#   The network                `PipSettings`; `Http`, with retries, proxies and logins; index pages, `Mirror`
#   The cache                  `Fetcher` downloads, resumes and unpacks a wheel into an `Entry` of the `CACHE`

# ======================================================================================
# The network
# ======================================================================================

# ---- URLs ----------------------------------------------------------------------------

_SLASH_BEFORE_DRIVE = r"^/(?=\w:)"


def _path_with_server(file_url: str) -> str:
    """Return a file URL's path, still quoted. That of a Windows share starts with `//server`."""
    parts = urlsplit(file_url)
    if HOST is WINDOWS and parts.netloc not in ("", "localhost"):
        return f"//{parts.netloc}{parts.path}"
    return parts.path


def path_of(file_url: str) -> Path:
    path = unquote(_path_with_server(file_url), errors="surrogateescape")
    return Path(re.sub(_SLASH_BEFORE_DRIVE, "", path))


def is_file_url(url: str) -> bool:
    return url.startswith("file:")


def _is_usable_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        if parts.scheme == "file":
            return True
        if parts.scheme not in ("http", "https") or " " in parts.netloc:
            return False
        return bool(parts.hostname) and parts.port != 0
    except ValueError:  # a port that is no number, or half an IPv6 address
        return False


def as_url(location: str) -> str:
    """Return a URL that we can fetch, for a URL or a path that the user gave."""
    location = location.strip()
    redacted = redact_argument(location)
    if "://" not in location and redacted == location:
        return user_path(location).as_uri()
    if not _is_usable_url(location):
        raise Error(
            f"{redacted} is not a usable URL",
            "Give an http(s) URL or a path. In a password, write a space, `/`, `?` and `#` as %20, %2F, %3F and %23.",
        )
    return location


def folder_url(url: str, *names: str) -> str:
    """Return the URL of a folder at or below that one. It ends in a slash, and keeps any query."""
    parts = urlsplit(url)
    path = "/".join([parts.path.rstrip("/"), *names, ""])
    return parts._replace(path=path).geturl()


# ---- pip's settings ------------------------------------------------------------------

_DEFAULT_PIP_INDEX = "https://pypi.org/simple"
CONSTRAINTS_FILE = "nightly-constraints.txt"  # in a venv, and named by its pip.conf

_OUR_CONSTRAINT = rf"file:\S*/{re.escape(CONSTRAINTS_FILE)}"
# In a section of the user's, our line has no spaces. That tells it from a section of our own.
_OUR_SECTION = rf"(?m)^\[install\]\r?\nconstraint = {_OUR_CONSTRAINT}\r?\n(?=\s*(\[|\Z))"
_OUR_LINE = rf"(?m)^[ \t]*constraint ?= ?{_OUR_CONSTRAINT}\r?\n(?![ \t]+[^\s\[])"
_OUR_WORD = rf" {_OUR_CONSTRAINT}"
_INSTALL_SECTION = r"""(?xm)
    ^ [\ufeff \t]* \[install\] .* \n
    ( (?! [ \t]* \[ ) .* \n )*
    (?= (?P<next_indent> [ \t]* ) )    # of the next section's header
"""
_CONSTRAINT_KEY = re.compile(r"^[ \t]*constraint[ \t]*[=:]", re.MULTILINE | re.IGNORECASE)


def without_our_constraint(config: str) -> str:
    """Return a pip.conf's text as it was before `with_our_constraint`."""
    if config and not config.endswith("\n"):
        return without_our_constraint(config + "\n")[:-1]
    for addition in (_OUR_SECTION, _OUR_LINE, _OUR_WORD):
        config = re.sub(addition, "", config)
    return config


def with_our_constraint(config: str, venv: Path) -> str:
    """Return a pip.conf's text with the venv's constraints file added. It is edited as text, to keep its comments."""
    if config and not config.endswith("\n"):
        return with_our_constraint(config + "\n", venv)[:-1]
    config = without_our_constraint(config)
    # As a URL, since pip splits the value at spaces.
    url = (venv / CONSTRAINTS_FILE).as_uri()
    section = re.search(_INSTALL_SECTION, config)
    if not section:
        return f"{config}[install]\nconstraint = {url}\n"
    if key := _CONSTRAINT_KEY.search(config, section.start(), section.end()):
        position = key.end()
        addition = f" {url}"
    else:
        position = section.end()
        # A header that is indented further would be read as more of our value.
        addition = f"{section['next_indent']}constraint={url}\n"
    return config[:position] + addition + config[position:]


def _pip_config_files(venv: Path) -> list[Path]:
    """Return the config files that pip reads for that venv. Later ones win."""
    chosen = os.environ.get("PIP_CONFIG_FILE", "")
    if chosen == os.devnull:
        return []
    templates = list(HOST.pip_global_folders)
    if not exists(chosen):
        templates += HOST.pip_user_folders
    folders = [folder for template in templates for folder in expand_folder(template)]
    folders += [Path(sys.prefix), venv]
    files = [folder / HOST.pip_file for folder in folders]
    files.append(Path(chosen))
    return [path for path in files if isfile(path)]  # which ignores a folder that we may not enter


def _read_pip_config(path: Path) -> dict[str, dict[str, str]]:
    """Return the settings in each section of one pip config file, apart from our own constraint."""
    import configparser
    import locale

    text = decode_text(path.read_bytes(), locale.getpreferredencoding(do_setlocale=False))  # as pip does
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read_string(without_our_constraint(text.strip("\0")))
    except configparser.Error as error:
        # The error's text is left out: it quotes lines that may hold passwords.
        raise Error(
            f"pip's settings in {path} are not valid ({type(error).__name__})",
            "Correct that file. `pip config list` names the line that is wrong.",
        ) from None
    return {name: {canonical(key).lstrip("-"): value for key, value in parser[name].items()} for name in parser}


class PipSettings(dict[str, str]):
    """What `pip install` is set to. Asking pip itself takes longer than a whole `pull` should."""

    @staticmethod
    def for_venv(venv: Path) -> PipSettings:
        files = list(map(_read_pip_config, _pip_config_files(venv)))
        general = {key: value for file in files for key, value in file.get("global", {}).items()}
        install = {key: value for file in files for key, value in file.get("install", {}).items()}
        variables = {
            canonical(name.removeprefix("PIP_")): os.environ[name] for name in os.environ if name.startswith("PIP_")
        }
        layers = (general, install, variables)
        values = {key: value.strip() for layer in layers for key, value in layer.items() if value.strip()}
        remember_logins_in(" ".join(values.values()))
        return PipSettings(values)

    def words(self, key: str) -> list[str]:
        return self.get(key, "").split()

    def is_on(self, key: str) -> bool:
        return self.get(key, "").lower() in ("1", "y", "yes", "t", "true", "on")

    @property
    def client_certificate(self) -> str | None:
        return expanduser(self.get("client-cert", "")) or None

    @property
    def main_index(self) -> str:
        return as_url(self.get("index-url", _DEFAULT_PIP_INDEX))

    @property
    def all_indexes(self) -> list[str]:
        return [self.main_index, *map(as_url, self.words("extra-index-url"))]

    def ca_bundles(self) -> list[str]:
        """Return the CA bundles that the user has given to pip."""
        bundles = (self.get("cert"), variable("REQUESTS_CA_BUNDLE"), variable("CURL_CA_BUNDLE"))
        return unique(expanduser(bundle) for bundle in bundles if bundle)


# ---- Credentials and certificates ----------------------------------------------------


_NETRC_MACRO = r"(?m)^[ \t]*macdef\b.*(\n.*\S.*)*"  # it ends at a blank line


def _parse_netrc(text: str) -> dict[str, str]:
    """Return `user:password` for each host of a netrc. The `default` entry names no host, so it goes to none."""
    import netrc

    # Its constructor takes only a path, and would stumble over a byte-order mark. Some
    # versions also misread a comment that follows a blank line.
    parser = netrc.netrc(os.devnull)
    clean = "".join(f"{line}\n" for line in content_lines(re.sub(_NETRC_MACRO, "", text)))
    try:
        parser._parse("netrc", io.StringIO(clean), False)  # type: ignore[attr-defined]
    except netrc.NetrcParseError:
        # The error's text is left out: it may quote a password.
        raise ValueError("it is not a valid netrc file") from None
    hosts = without_keys(parser.hosts, ["default"])
    return {host.lower(): f"{user}:{password or ''}" for host, (user, _, password) in hosts.items()}


class _Credentials:
    """The logins from URLs and from netrc. Each goes only to its own host."""

    def __init__(self) -> None:
        self._from_urls: dict[tuple[str, str], str] = {}

    @cached_property
    def _from_netrc(self) -> dict[str, str]:
        names = ["~/_netrc", "~/.netrc"]
        if chosen := variable("NETRC"):
            names = [chosen]
        logins = {}
        for path in map(user_path, names):
            try:
                logins.update(_parse_netrc(read_text(path)))
            except (OSError, ValueError) as error:
                log.warn(f"ignoring {path}: {error}")
        for login in logins.values():
            remember_secret(login.partition(":")[2])
        return logins

    def take_from(self, url: str) -> str:
        """Keep a URL's login for its host, and return the URL without it."""
        parts = urlsplit(url)
        login, _, host = parts.netloc.rpartition("@")
        if login:
            user, _, password = login.partition(":")
            self._from_urls[parts.scheme, host.lower()] = unquote(f"{user}:{password}")
        return parts._replace(netloc=host).geturl()

    def header_for(self, url: str) -> str | None:
        """Return the value of the Authorization header for a URL, or None if its host has no login."""
        import base64

        parts = urlsplit(url)
        login = self._from_urls.get((parts.scheme, parts.netloc.lower()))
        if login is None and parts.hostname:
            login = self._from_netrc.get(parts.hostname)
        if login is None:
            return None
        encoded = base64.b64encode(os.fsencode(login)).decode()
        remember_secret(encoded)
        return f"Basic {encoded}"


def _tls_context(settings: PipSettings, checks_server: bool) -> SSLContext:
    """Return a context that trusts what pip trusts: the system's roots, certifi's and the user's bundles.

    On macOS, the keychain's count unless the user names authorities. Threads cannot share such a context.
    """
    import ssl

    context = ssl.create_default_context()
    if HOST is MACOS and not (settings.ca_bundles() or variable("SSL_CERT_FILE") or variable("SSL_CERT_DIR")):
        with suppress(Error):
            context = import_or_borrow("truststore").SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    with suppress(Error, OSError):
        context.load_verify_locations(import_or_borrow("certifi").where())
    if not checks_server:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    # From 3.13 on, Python refuses some companies' authorities that pip accepts.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    for bundle in settings.ca_bundles():
        remedy = "Correct pip's `cert`, REQUESTS_CA_BUNDLE or CURL_CA_BUNDLE."
        with explaining_os_errors(f"cannot load the CA bundle {bundle}", remedy):
            if isdir(bundle):
                context.load_verify_locations(capath=bundle)
            else:
                context.load_verify_locations(cafile=bundle)
    if certificate := settings.client_certificate:
        remedy = "Correct it with `pip config set global.client-cert PATH`."
        with explaining_os_errors(f"cannot load the certificate {certificate}", remedy):
            context.load_cert_chain(certificate)
    return context


# ---- HTTP ----------------------------------------------------------------------------

_RETRIES = 4
_REDIRECTS = 10
_LONGEST_PAUSE = 120  # seconds of Retry-After that we wait for
_PAGE_LIMIT = 64 * MB
_SLOWEST_RATE = 1000  # bytes a second
_REAL_PROGRESS = 100_000  # bytes that a failed try must bring to be worth more tries
_GZIP_MARK = b"\x1f\x8b"
RUN_ONLINE_ADVICE = "Run once without --offline."
# S3, behind PyTorch's index, answers 403 with one of these codes for what it does not have.
_S3_MISSING = rb"<Code>(AccessDenied|NoSuchKey)<"


class HttpError(Error):
    """A request that failed."""

    kind = "network"

    status: int | None = None
    retry_after: float | None = None  # in seconds; None if another try would not help
    is_unreachable = False  # no connection came about


class NotFound(HttpError):
    """There is no such file."""

    status = 404


def _requested_pause(response: HTTPResponse) -> float:
    """Return the seconds to wait according to Retry-After, which may also hold a date."""
    from email.utils import mktime_tz, parsedate_tz

    text = response.headers.get("Retry-After", "").strip()
    if moment := parsedate_tz(text):
        return max(0, mktime_tz(moment) - time.time())
    return first_number_in(text) or 0


def _error_for_status(url: str, response: HTTPResponse) -> HttpError:
    """Explain a response that is not a success."""
    status = response.status
    cause = f"{url} answered {status} {response.reason}"
    if status in (404, 410) or (status == 403 and re.search(_S3_MISSING, response.read(4096))):
        error: HttpError = NotFound(cause, "The file is not there. Check the URL, or choose another build.")
    elif status in (401, 403, 407):
        remedy = "Access is not allowed. Check the credentials in the URL or in your netrc, and your proxy."
        error = HttpError(cause, remedy)
    elif status < 500 and status not in (408, 429):
        error = HttpError(cause, "Check the URL.")
    elif (pause := _requested_pause(response)) > _LONGEST_PAUSE:
        error = HttpError(cause, f"The server asks for a pause: try again in {pause:.0f} s.")
    else:
        error = HttpError(cause, "Try again later, or work from the cache with --offline.")
        error.retry_after = pause
    error.status = status
    return error


def _error_for_exception(url: str, error: Exception) -> HttpError:
    """Explain what the network or urllib raised."""
    import ssl
    from urllib.error import URLError

    reason: object = error
    if isinstance(error, URLError):
        reason = error.reason
    cause = f"cannot get {url}: {str(reason) or type(reason).__name__}"
    if isinstance(reason, ssl.SSLCertVerificationError):
        return HttpError(cause, "Name your CA bundle in SSL_CERT_FILE, or in pip's `cert` setting.")
    if isinstance(reason, NO_SUCH_FILE):
        return NotFound(cause, "Check the path.")
    failure = HttpError(cause, "Check the URL, your connection and your proxy, or work from the cache with --offline.")
    if not isinstance(reason, ValueError):
        failure.retry_after = 0
    failure.is_unreachable = isinstance(error, URLError) and not isinstance(reason, ConnectionResetError)
    return failure


@contextmanager
def network_errors(url: str) -> Iterator[None]:
    """Turn whatever the network raises into an HttpError."""
    from http.client import HTTPException

    try:
        yield
    except (OSError, HTTPException, ValueError, OverflowError, EOFError, zlib.error) as error:
        raise _error_for_exception(url, error) from None


def full_size(response: HTTPResponse) -> int | None:
    """Return the size of the whole file, even if the response holds only a part of it."""
    header = "Content-Length"
    if response.status == 206:
        header = "Content-Range"
    text = response.headers.get(header, "")
    if not re.search(r"[0-9]$", text):
        return None
    return numbers_in(text)[-1]


class _PacedReader(io.RawIOBase):
    """Reads a socket, and gives up on a server that sends just enough to escape the timeout."""

    def __init__(self, socket: io.RawIOBase, timeout: float) -> None:
        self._socket = socket
        self._timeout = timeout
        self._waited = 0.0
        self._received = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int | None:
        began = time.monotonic()
        size = self._socket.readinto(buffer)
        self._waited += time.monotonic() - began
        self._received += size or 0
        if self._waited > self._timeout:
            if self._received < _SLOWEST_RATE * self._waited:
                raise TimeoutError(f"the server sent only {self._received} bytes in {self._waited:.0f} s")
            self._waited = 0
            self._received = 0
        return size

    def close(self) -> None:
        self._socket.close()
        super().close()


def _paced_handler(timeout: float, tls: SSLContext | None) -> BaseHandler:
    """Return a urllib handler for http and https whose responses are read through a `_PacedReader`."""
    from http import client
    from urllib import request

    class Response(client.HTTPResponse):
        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            super().__init__(*arguments, **keywords)
            socket: Any = self.fp.detach()
            self.fp = io.BufferedReader(_PacedReader(socket, timeout))

    class Connection(client.HTTPConnection):
        response_class = Response

    class SecureConnection(client.HTTPSConnection):
        response_class = Response

    class Handler(request.AbstractHTTPHandler):
        http_request = https_request = request.AbstractHTTPHandler.do_request_

        def http_open(self, req: request.Request) -> HTTPResponse:
            return self.do_open(Connection, req)

        def https_open(self, req: request.Request) -> HTTPResponse:
            return self.do_open(SecureConnection, req, context=tls)

    return Handler()


def _gunzipped(url: str, body: bytes) -> bytes:
    """Decompress a page if it is gzipped, as some proxies send it although we do not ask for that."""
    if not body.startswith(_GZIP_MARK):
        return body
    import gzip

    text = gzip.GzipFile(fileobj=io.BytesIO(body)).read(_PAGE_LIMIT + 1)
    require_size(url, len(text), _PAGE_LIMIT)
    return text


class _Page(NamedTuple):
    text: str
    url: str  # after any redirects


class Http:
    """Requests through the user's proxy and certificates."""

    def __init__(self, settings: PipSettings, offline: bool) -> None:
        self.settings = settings
        self.offline = offline
        self.timeout = network_timeout()
        self.credentials = _Credentials()
        self._hosts_read: set[str] = set()

    def _proxy_for(self, url: str) -> str | None:
        from urllib.request import getproxies, proxy_bypass

        scheme = urlsplit(url).scheme
        if scheme == "file":
            return None
        proxy = self.settings.get("proxy")
        if not self.settings.is_on("no-proxy-env"):
            if proxy_bypass(urlsplit(url).netloc):
                return None
            proxies = getproxies()
            proxy = proxy or proxies.get(scheme) or proxies.get("all")
        if not proxy:
            return None
        if proxy.lower().startswith("socks"):
            raise Error(
                f"{proxy} is a SOCKS proxy, and nightly.py can use only HTTP proxies",
                "Name one in https_proxy, or download the wheel yourself and give it to --wheel.",
            )
        return proxy

    def _opener(self, url: str) -> OpenerDirector:
        """Return a bare opener, which follows no redirect and raises for no status."""
        from urllib import request

        opener = request.OpenerDirector()
        opener.add_handler(request.FileHandler())
        opener.add_handler(request.UnknownHandler())
        parts = urlsplit(url)
        proxy = self._proxy_for(url)
        if proxy:
            opener.add_handler(request.ProxyHandler({parts.scheme: proxy}))
        tls = None
        if parts.scheme == "https" or (proxy and proxy.startswith("https:")):  # loading the certificates is slow
            trusted_hosts = map(str.lower, self.settings.words("trusted-host"))
            names = {parts.hostname, f"{parts.hostname}:{parts.port or 443}"}
            tls = _tls_context(self.settings, checks_server=names.isdisjoint(trusted_hosts))
        opener.add_handler(_paced_handler(self.timeout, tls))
        return opener

    def _request(self, url: str, headers: Mapping[str, str]) -> HTTPResponse:
        from urllib.request import Request

        if is_file_url(url):  # urllib opens a share only in this form
            url = f"file://{_path_with_server(url)}"
        request = Request(url, headers=dict(headers))
        # The CDN is reported to refuse urllib's own name.
        request.add_header("User-Agent", f"nightly.py/{__version__}")
        if authorization := self.credentials.header_for(url):
            request.add_header("Authorization", authorization)
        response: HTTPResponse = self._opener(url).open(request, timeout=self.timeout)
        log.debug(f"GET {url} {headers.get('Range', '')} -> {response.status}")
        return response

    def open(self, url: str, headers: Mapping[str, str] = {}) -> HTTPResponse:
        """Try a GET once, following redirects."""
        if self.offline and not is_file_url(url):
            raise Error(f"{url} is not in the cache", RUN_ONLINE_ADVICE)
        for _ in range(_REDIRECTS):
            with network_errors(url):
                url = self.credentials.take_from(url)
                response = self._request(url, headers)
                if is_file_url(url) or response.status in (200, 206):
                    return response
                with response:
                    url = self._redirect_target(url, response)
        raise HttpError(f"{url} redirects in a circle", "Check the URL.")

    @staticmethod
    def _redirect_target(url: str, response: HTTPResponse) -> str:
        is_redirect = 300 <= response.status < 400 and "Location" in response.headers
        if not is_redirect:
            raise _error_for_status(url, response)
        target = urljoin(url, response.headers["Location"])
        if urlsplit(target).scheme not in ("https", urlsplit(url).scheme):
            raise HttpError(f"{url} redirects to {target}, which is less secure", "Check the URL.")
        return target

    def retrying(
        self, attempt: Callable[[], T], progress: Callable[[], int] = int, can_go_elsewhere: bool = False
    ) -> T:
        """Try again after passing faults. A try that got further than any before starts the count anew.

        `progress` tells how many bytes have arrived. By default that is always 0.
        """
        failures = 0
        furthest = 0
        while True:
            try:
                return attempt()
            except HttpError as error:
                if progress() > furthest + _REAL_PROGRESS:
                    furthest = progress()
                    failures = 0
                failures += 1
                if error.retry_after is None or failures > _RETRIES or (error.is_unreachable and can_go_elsewhere):
                    raise
                pause = max(error.retry_after, 0.125 * 2**failures)
                log.say("Retrying", f"in {pause:.1f} s: {error}")
                time.sleep(pause)

    def page(self, url: str) -> _Page:
        if is_file_url(url):
            url += "index.html"
        with log.step_if_slow("Reading", url):
            page = self.retrying(partial(self._read_page, url))
        self._hosts_read.add(urlsplit(url).netloc)
        return page

    def has_access_to(self, index: str) -> bool:
        """Return whether the index's host has served us a page, trying the index's own if it has not yet."""
        if urlsplit(index).netloc not in self._hosts_read:
            with suppress(HttpError):
                self.page(folder_url(index))
        return urlsplit(index).netloc in self._hosts_read

    def _read_page(self, url: str) -> _Page:
        deadline = time.monotonic() + 10 * self.timeout
        body = bytearray()
        with self.open(url, {"Accept": "text/html"}) as response, network_errors(url):
            expected = full_size(response) or 0
            require_size(url, expected, _PAGE_LIMIT)
            while chunk := response.read1(CHUNK_SIZE):
                body += chunk
                require_size(url, len(body), _PAGE_LIMIT)
                if time.monotonic() > deadline:
                    raise TimeoutError("the page takes too long")
            # Half a page would make an older build look like the newest.
            if len(body) < expected:
                raise ConnectionError("the page was cut short")
            if not is_file_url(url):  # of which urllib would drop a share's server
                url = response.url
            return _Page(decode_text(_gunzipped(url, bytes(body))), url)

    def links(self, index: str, *folders: str) -> list[str]:
        """Return the links on a page below an index, or none if it is missing. Some mirrors answer a bare 403 then."""
        try:
            return _links_in(self.page(folder_url(index, *folders)))
        except HttpError as error:
            if isinstance(error, NotFound) or (error.status == 403 and self.has_access_to(index)):
                return []
            raise


# ---- Indexes -------------------------------------------------------------------------

STALE_AFTER = timedelta(days=7)  # a variant that lags the others by more is no longer being built
_TAG_LIMIT = 1_000_000
_LONGEST_TAG = 1 * MB
_JSON_START = r'\s*\{\s*"'
_SIGN_IN_TITLE = r"(?i)<title>[^<]{0,200}\b(sign|log)[ -]?(in|on)\b"
_SIGN_IN_PATH = r"(?i)/(login|sign[_-]?in|sso|saml2?|oauth2?)\b"


def _not_an_index_error(page: _Page, reason: str) -> HttpError:
    return HttpError(f"{page.url} is not an index page: {reason}", "Check the URL.")


def _joined_url(base: str, link: str) -> str | None:
    try:
        return urlsplit(urljoin(base, link.strip())).geturl()
    except ValueError:
        return None


def _html_links(page: _Page) -> list[str | None]:
    from html.parser import HTMLParser

    links = []
    tags = set()
    input_types = set()

    class Collector(HTMLParser):
        base = page.url

        def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
            values = dict(attrs)
            tags.add(tag)
            input_types.add(values.get("type"))
            href = values.get("href")
            if href and tag == "base":
                self.base = _joined_url(self.base, href) or self.base
            elif href and tag == "a" and "data-yanked" not in values:
                links.append(_joined_url(self.base, href))

    if page.text.count("<") > _TAG_LIMIT:
        raise _not_an_index_error(page, f"it has more than {_TAG_LIMIT:,} tags")
    # The parser raises AssertionError for a `<![` that it does not know. To browsers, that starts a comment.
    html = page.text.replace("<![", "<!_")
    parser = Collector()
    # In pieces, as the parser takes time and memory out of all proportion for one huge tag.
    for start in range(0, len(html), _LONGEST_TAG):
        try:
            parser.feed(html[start : start + _LONGEST_TAG])
        except ValueError:  # a character reference with thousands of digits
            raise _not_an_index_error(page, "it is not valid HTML") from None
        if len(parser.rawdata) > _LONGEST_TAG:
            raise _not_an_index_error(page, f"it has a tag of over {human_size(_LONGEST_TAG)}")
    submits_itself = "form" in tags and "a" not in tags  # as for single sign-on
    is_named_so = re.search(_SIGN_IN_TITLE, html) or re.search(_SIGN_IN_PATH, urlsplit(page.url).path)
    if ".whl" not in html and ("password" in input_types or submits_itself or is_named_so):
        raise HttpError(
            f"{page.url} is a sign-in page, not an index",
            "Put a login or a token in the URL or in your netrc. On a guest network, sign in with a browser first.",
        )
    return links


def _json_links(page: _Page) -> Iterator[str | None]:
    """Yield the links of a page in the simple API's JSON form."""
    if sum(map(page.text.count, "{[,")) > _TAG_LIMIT:
        raise _not_an_index_error(page, f"it has more than {_TAG_LIMIT:,} values")
    try:
        content = json.loads(page.text)
        if "projects" in content:
            for project in content["projects"]:
                yield _joined_url(page.url, f"{project['name']}/")
            return
        for file in content["files"]:
            link = file["url"]
            if sha256 := file.get("hashes", {}).get("sha256"):
                link += f"#sha256={sha256}"
            if not file.get("yanked"):
                yield _joined_url(page.url, link)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise _not_an_index_error(page, f"it says {page.text[:200].strip()!r}") from None


def _links_in(page: _Page) -> list[str]:
    """Return the absolute links of a simple-index page, without yanked files and foreign schemes."""
    if re.match(_JSON_START, page.text):
        links = list(_json_links(page))
    else:
        links = _html_links(page)
    schemes = ("http", "https", urlsplit(page.url).scheme)
    return [link for link in links if link and urlsplit(link).scheme in schemes]


def wheels_among(links: Iterable[str], index: str, name: str) -> list[Wheel]:
    """Return the wheels of that distribution that an index's links lead to."""
    wheels = (Wheel.at(link, index) for link in links)
    return [wheel for wheel in wheels if wheel and wheel.name == name]


def last_date(wheels: Iterable[Wheel]) -> date:
    versions = {wheel.version for wheel in wheels}
    return max(filter(None, map(date_of, versions)), default=date.min)


class Mirror:
    """The nightlies of one distribution, on a mirror that has an index for each variant."""

    def __init__(self, http: Http, url: str, name: str) -> None:
        self.http = http
        self.url = url
        self.name = name
        self._pages: dict[Variant, Task[list[Wheel]]] = {}

    def page_url(self, variant: Variant) -> str:
        return folder_url(self.url, str(variant), self.name)

    @cached_property
    def variants(self) -> list[Variant]:
        """The variants that the mirror lists, highest first. Its listing mixes them with the names of packages."""
        found = set()
        for link in _links_in(self.http.page(folder_url(self.url))):
            folder = urlsplit(link).path.removesuffix("/index.html").removesuffix("/")
            name = name_of(folder)
            variant = Variant.parse(name)
            if variant and variant.is_exact and str(variant) == name:
                found.add(variant)
        return sorted(found, reverse=True)

    def _read(self, variant: Variant) -> list[Wheel]:
        links = self.http.links(self.url, str(variant), self.name)
        return [wheel for wheel in wheels_among(links, folder_url(self.url, str(variant)), self.name) if wheel.date]

    def wheels_by_variant(self, variants: Sequence[Variant]) -> dict[Variant, list[Wheel]]:
        """Return each variant's dated wheels. The pages are read in parallel, and only once."""
        for variant in variants:
            if variant not in self._pages:
                self._pages[variant] = Task(partial(self._read, variant))
        return {variant: self._pages[variant].result() for variant in variants}

    def wheels(self, variant: Variant) -> list[Wheel]:
        return self.wheels_by_variant([variant])[variant]

    def current_variants(self, kind: Variant) -> list[Variant]:
        """Return the variants of a kind that are still being built, highest first."""
        candidates = list(filter(kind.covers, self.variants))
        pages = self.wheels_by_variant([CPU, *candidates])
        newest = max(map(last_date, pages.values()))
        return [one for one in candidates if pages[one] and newest - last_date(pages[one]) <= STALE_AFTER]

    def is_stale(self, variant: Variant) -> bool:
        last = last_date(self.wheels(variant))
        if today() - last <= STALE_AFTER:
            return False
        # The whole mirror may be behind.
        with suppress(HttpError):
            if cpu_wheels := self.wheels(CPU):
                return last_date(cpu_wheels) - last > STALE_AFTER
        return True

    def no_variant_error(self, wanted: Variant) -> Error:
        """Return the error for a variant that has no builds here. It names those that have."""
        try:
            pages = self.wheels_by_variant(self.variants[::-1])
        except NotFound as error:
            return Error(
                f"found no {wanted} builds at {self.page_url(wanted)}, and {error}",
                "Check --mirror, and that you are allowed to read it.",
            )
        dates = {str(variant): last_date(wheels) for variant, wheels in pages.items() if wheels}
        offered = []
        for name, last in dates.items():
            if max(dates.values()) - last > STALE_AFTER:
                offered.append(f"{name} (until {last})")
            else:
                offered.append(name)
        remedy = did_you_mean(str(wanted), dates) + f"It has: {listed(offered, 40)}."
        if wanted.is_exact:
            return Error(f"{self.url} has no such variant as {wanted} for {self.name}", remedy)
        return Error(f"{self.url} has no current variant of {wanted} for {self.name}", remedy)


# ======================================================================================
# The cache
# ======================================================================================

# ---- Downloads -----------------------------------------------------------------------

WHEEL_LIMIT = 64 * GB
_SMALLEST_TO_READ_AHEAD = 4 * MB
_REMOTE_VERSION_FILE = "download.json"


class _RemoteVersion(NamedTuple):
    """What tells one upload of a file from the next. A download resumes only within one."""

    size: int | None = None
    validator: Annotated[str | None, "edition"] = None  # the ETag, or else the date


_REMOTE_VERSION_FORMAT = Format[_RemoteVersion]("download note", 1, _RemoteVersion)


def _remote_version_of(response: HTTPResponse) -> _RemoteVersion:
    validator = response.headers.get("ETag")
    # A weak tag does not promise the same bytes.
    if not validator or validator.startswith("W/"):
        validator = response.headers.get("Last-Modified")
    return _RemoteVersion(full_size(response), validator or None)


def _urls_for(link: str, index: str | None) -> list[str]:
    """Return the URLs to try, in order, for a file that an index lists.

    A mirror often copies pages whose links lead to the original's hosts, or to paths from its root.
    """
    if index is None or is_file_url(link):
        return [link]
    path = urlsplit(link).path
    _, is_below_index, rest = path.rpartition(f"/{name_of(index.rstrip('/'))}/")
    if not is_below_index:
        rest = name_of(path)
    under_index = folder_url(index) + rest
    if _is_pytorch_host(link) and not _is_pytorch_host(index):
        return [under_index, link]
    return unique([link, under_index])


def _is_pytorch_host(url: str) -> bool:
    """Return whether a URL is on one of the hosts that a mirror stands in for."""
    return f".{urlsplit(url).hostname}".endswith(".pytorch.org")


def _is_worth_another_url(error: HttpError, url: str, other: str) -> bool:
    """Return whether to try the other URL after that error.

    A host that says that it has no such file, or wants a login, is believed unless it is a mirror's.
    """
    is_mirrors = _is_pytorch_host(other) or urlsplit(url).netloc == urlsplit(other).netloc
    return is_mirrors or error.status not in (401, 404, 410)


class _RemoteFile(NamedTuple):
    """One upload of a file on a server, of which parts can be asked for."""

    http: Http
    url: str
    remote_version: _RemoteVersion

    @property
    def is_worth_reading_ahead(self) -> bool:
        size = self.remote_version.size or 0
        return (
            size > _SMALLEST_TO_READ_AHEAD and self.remote_version.validator is not None and not is_file_url(self.url)
        )

    def open_range(self, start: int, last: int | str = "") -> HTTPResponse | None:
        """Request some bytes of this upload. Return None if the server has another, or serves no ranges."""
        headers = {"Range": f"bytes={start}-{last}", "If-Range": self.remote_version.validator or ""}
        try:
            response = self.http.open(self.url, headers)
        except HttpError as error:
            if error.status == 416:  # the file has become shorter
                return None
            raise
        offset = first_number_in(response.headers.get("Content-Range", ""))
        # Servers may ignore If-Range.
        if response.status == 206 and offset == start and _remote_version_of(response) == self.remote_version:
            return response
        response.close()
        return None


class _Download:
    """A file arriving on another thread. It resumes, and may be read while it grows."""

    def __init__(self, http: Http, urls: Sequence[str], path: Path, stop: threading.Event) -> None:
        self.http = http
        self.url = urls[0]
        self.path = path
        self._note = path.with_name(_REMOTE_VERSION_FILE)
        self.remote_version = _REMOTE_VERSION_FORMAT.read_if_intact(self._note) or _RemoteVersion()
        self.received = 0  # the bytes on disk that are known to belong to this upload
        self._fallback_url = first(urls[1:])
        self._stop = stop
        self._task = Task(self._from_either_url)

    @property
    def remote(self) -> _RemoteFile:
        return _RemoteFile(self.http, self.url, self.remote_version)

    def wait_for(self, size: int) -> None:
        """Block until that many bytes are on disk, or all there are."""
        self._require_going_on()
        while self.received < size and not self._task.wait(0.005):
            self._require_going_on()
        if self.received < size:
            self._task.result()  # raises what ended it

    def _require_going_on(self) -> None:
        if self._stop.is_set():
            raise Error("the download was stopped")

    def sha256(self) -> str:
        """Wait for the end, and return the whole file's hash."""
        return self._task.result()

    def _from_either_url(self) -> str:
        fallback = self._fallback_url
        try:
            return self.http.retrying(self._attempt, lambda: self.received, can_go_elsewhere=fallback is not None)
        except HttpError as error:
            if fallback is None or not _is_worth_another_url(error, self.url, fallback):
                raise
            log.say("Trying", f"{fallback}, because {error}")
            self.url = fallback
            try:
                return self.http.retrying(self._attempt, lambda: self.received)
            except NotFound:
                raise error from None

    def _resume(self) -> HTTPResponse | None:
        """Request the rest of the file. Return None if there is nothing to go on from."""
        if not self.remote_version.size or not self.remote_version.validator or not first_bytes(self.path):
            return None
        # One byte is left to ask for even if all are here: the answer confirms the upload.
        start = min(self.path.stat().st_size, self.remote_version.size - 1)
        response = self.remote.open_range(start)
        if response:
            log.say("Resuming", f"after {human_size(start)}")
            os.truncate(self.path, start)
            self.received = start
        return response

    def _start_over(self) -> HTTPResponse:
        response = self.http.open(self.url)
        self.received = 0
        self.path.write_bytes(b"")
        self.remote_version = _remote_version_of(response)
        _REMOTE_VERSION_FORMAT.write(self._note, self.remote_version)
        return response

    def _attempt(self) -> str:
        with self._resume() or self._start_over() as response:
            size = self.remote_version.size or 0
            require_size(self.url, size, WHEEL_LIMIT)
            require_space(self.path.parent, size - self.received, f"download {self.path.name}")
            return self._receive(response)

    def _receive(self, response: HTTPResponse) -> str:
        hasher = sha256_of(self.path)
        meter = Meter("Downloaded")
        resumed_at = self.received
        with self.path.open("ab") as file:
            while chunk := self._read(response):
                file.write(chunk)
                file.flush()
                hasher.update(chunk)
                self.received += len(chunk)
                require_size(self.url, self.received, WHEEL_LIMIT)
                meter.show_download(self.received, self.remote_version.size, resumed_at)
        return hasher.hexdigest()

    def _read(self, response: HTTPResponse) -> bytes:
        self._require_going_on()
        size = self.remote_version.size
        with network_errors(self.url):
            chunk = response.read1(CHUNK_SIZE)
            if not chunk and size not in (None, self.received):
                raise ConnectionError(f"the download was cut after {self.received:,} of {size:,} bytes")
        return chunk


class _RangeReader:
    """A remote file as a seekable one, whose parts are fetched ahead through Range requests.

    A zip's directory is at its end. Reading it early lets unpacking, git and the installer
    all work while the rest arrives.
    """

    BLOCK_SIZE = 1 << 18

    def __init__(self, remote: _RemoteFile) -> None:
        self._remote = remote
        self._size = remote.remote_version.size or 0
        self._position = 0
        self._blocks: dict[int, bytes] = {}  # by their offsets

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int = -1, /) -> bytes:
        start = self._position
        end = self._size
        if size >= 0:
            end = min(start + size, end)
        self._position = end
        offset = self._block_with(start, end)
        return self._blocks[offset][start - offset : end - offset]

    def _block_with(self, start: int, end: int) -> int:
        """Return the offset of a block that covers those bytes, fetching it if need be."""
        for offset, block in self._blocks.items():
            if offset <= start and end <= offset + len(block):
                return offset
        offset = start - start % self.BLOCK_SIZE
        block_end = min(end + self.BLOCK_SIZE, self._size)
        response = self._remote.open_range(offset, last=block_end - 1)
        if response is None:
            raise HttpError("the server does not serve ranges")
        with response, network_errors(self._remote.url):
            self._blocks[offset] = response.read(block_end - offset)
        return offset

    def matches(self, path: Path) -> bool:
        """Return whether the parts read ahead match the downloaded file. Only then does its hash cover them."""
        with path.open("rb") as file:
            for offset, block in self._blocks.items():
                file.seek(offset)
                if file.read(len(block)) != block:
                    return False
        return True


# ---- Reading archives ----------------------------------------------------------------

_Archive = IO[bytes] | _RangeReader

_MEMBER_LIMIT = 500_000
_DIRECTORY_LIMIT = 64 * MB
_UNPACKED_LIMIT = 128 * GB
_TEXT_LIMIT = 16 * MB  # for the members that are read into memory

# The header before each member's data ends in the lengths of its name and its extra field.
_LOCAL_HEADER = struct.Struct("<26xHH")
_ENCRYPTED_FLAG = 0x1
_STORED = 0
_DEFLATED = 8
_READ_SIZE = 1 << 17

_DESCRIBING_MEMBER = r"""(?x)
    [^/]+ \.dist-info / (?P<metadata> METADATA | WHEEL | entry_points\.txt | top_level\.txt )
    | [^/]+ / version\.py
"""
_UNSAFE_PATH_PART = r"""(?xi)
    / ( [.\ ]*         # empty, `.` or `..`; Windows drops trailing dots and spaces
      | \.git [.\ ]*
      | git~\d         # Windows' short name for .git
    ) /
"""
_UNSAFE_CHARACTER = r"""(?x)
    \\               # a separator on Windows
    | ^ [^/]* :      # a drive
    | [\x00-\x1f]
    | [\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]    # macOS ignores these, also within `.git`
"""


class _Member(NamedTuple):
    """A file of a wheel."""

    size: int
    crc: int
    executable: bool

    @property
    def fingerprint(self) -> Fingerprint:
        return Fingerprint(self.size, self.crc)

    @property
    def mode(self) -> int:
        """The file's permissions, before the umask."""
        if self.executable:
            return 0o777
        return 0o666


class _MemberList(NamedTuple):
    members: Mapping[str, _Member]


class _EntryRecord(NamedTuple):
    """What describes a wheel in the cache."""

    wheel: Wheel
    texts: Mapping[str, str]  # METADATA and its neighbours by name, and `version.py` by path
    stamp: int  # the modification time of every unpacked file, so that an altered one stands out
    size: int  # of the archive and its unpacked files


class BadWheel(Error):
    def __init__(self, wheel: Wheel, fault: str) -> None:
        super().__init__(
            f"{wheel.url} is not a usable wheel: {fault}",
            "It was not cached. Run the command again, and if this stays, choose another build.",
        )


@contextmanager
def _archive_errors(wheel: Wheel) -> Iterator[None]:
    """Turn what goes wrong in reading an archive into a BadWheel."""
    try:
        yield
    except (ValueError, struct.error, fastest_zlib().error, FileExistsError) as error:
        raise BadWheel(wheel, str(error)) from None


class _LimitedReader:
    """Keeps zipfile from reading a directory of any size into memory."""

    def __init__(self, archive: _Archive) -> None:
        self._archive = archive
        self.seek = archive.seek
        self.tell = partial(archive.seek, 0, os.SEEK_CUR)

    def read(self, size: int = -1, /) -> bytes:
        if size > _DIRECTORY_LIMIT:
            raise ValueError(f"its directory is over {human_size(_DIRECTORY_LIMIT)}, the limit")
        return self._archive.read(size)


class _PackedMember(NamedTuple):
    """A member as the archive holds it."""

    header_offset: int
    packed_size: int
    is_deflated: bool
    name: str
    member: _Member


def _checked_member(info: ZipInfo, data_end: int) -> _PackedMember:
    """Return the member that a record of the zip's directory describes. Raise ValueError if it is unsafe to unpack."""
    name = info.orig_filename  # `filename` has been tidied, which would hide what is wrong with it
    mode = info.external_attr >> 16
    if not 0 <= info.header_offset <= data_end - info.compress_size:
        raise ValueError("its directory is damaged")
    is_stream = HOST is WINDOWS and ":" in name  # elsewhere, AMD's kernels have a colon in their names
    if re.search(_UNSAFE_PATH_PART, f"/{name.removesuffix('/')}/") or re.search(_UNSAFE_CHARACTER, name) or is_stream:
        raise ValueError(f"its member {name!r} has an unsafe path")
    if stat.S_ISLNK(mode):
        raise ValueError(f"its member {name!r} is a symlink")
    if info.compress_type not in (_STORED, _DEFLATED) or info.flag_bits & _ENCRYPTED_FLAG:
        raise ValueError(f"its member {name!r} is neither stored nor deflated")
    member = _Member(info.file_size, info.CRC, executable=bool(mode & 0o111))
    return _PackedMember(info.header_offset, info.compress_size, info.compress_type == _DEFLATED, name, member)


def _list_members(archive: _Archive) -> list[_PackedMember]:
    """Return the archive's files in stored order. Raise ValueError if any is unsafe to unpack."""
    import zipfile

    try:
        directory = zipfile.ZipFile(_LimitedReader(archive))
    except (zipfile.BadZipFile, NotImplementedError) as error:
        raise ValueError(str(error)) from None
    infos = directory.infolist()
    if len(infos) > _MEMBER_LIMIT:
        raise ValueError(f"it has more than {_MEMBER_LIMIT:,} members, the limit")
    records = (_checked_member(info, directory.start_dir) for info in infos)
    files = sorted(packed for packed in records if not packed.name.endswith("/"))
    if sum(packed.member.size for packed in files) > _UNPACKED_LIMIT:
        raise ValueError(f"it unpacks to more than {human_size(_UNPACKED_LIMIT)}, the limit")
    names = {packed.name for packed in files}
    if len(names) < len(files) or not names.isdisjoint(folders_of(names)):
        raise ValueError("two of its members have the same path")
    return files


class _MemberReader:
    """Reads members' contents. Unlike zipfile, it can do so while the archive is still arriving."""

    def __init__(self, archive: _Archive, download: _Download | None = None) -> None:
        self._archive = archive
        self._download = download
        self._zlib = fastest_zlib()

    def _read(self, offset: int, size: int) -> bytes:
        if self._download:
            self._download.wait_for(offset + size)
        self._archive.seek(offset)
        return self._archive.read(size)

    def _packed_pieces(self, packed: _PackedMember) -> Iterator[bytes]:
        header = self._read(packed.header_offset, _LOCAL_HEADER.size)
        name_length, extra_length = _LOCAL_HEADER.unpack(header)
        start = packed.header_offset + _LOCAL_HEADER.size + name_length + extra_length
        end = start + packed.packed_size
        for offset in range(start, end, _READ_SIZE):
            yield self._read(offset, min(_READ_SIZE, end - offset))

    def _pieces(self, packed: _PackedMember) -> Iterator[bytes]:
        if not packed.is_deflated:
            yield from self._packed_pieces(packed)
            return
        inflater = self._zlib.decompressobj(-zlib.MAX_WBITS)
        for data in self._packed_pieces(packed):
            while not inflater.eof and (piece := inflater.decompress(data, CHUNK_SIZE)):
                yield piece
                data = inflater.unconsumed_tail

    def content(self, packed: _PackedMember) -> Iterator[bytes]:
        """Yield a member's content in pieces of bounded size, and check it against the zip's directory."""
        size = 0
        crc = 0
        for piece in self._pieces(packed):
            size += len(piece)
            crc = self._zlib.crc32(piece, crc)
            if size > packed.member.size:
                break
            yield piece
        if Fingerprint(size, crc) != packed.member.fingerprint:
            raise ValueError(f"its member {packed.name!r} fails the size or CRC check")


class _WheelContents(NamedTuple):
    members: Sequence[_PackedMember]
    texts: Mapping[str, str]  # as in EntryRecord

    @property
    def by_name(self) -> dict[str, _Member]:
        return {packed.name: packed.member for packed in self.members}


def _read_contents(wheel: Wheel, archive: _Archive) -> _WheelContents:
    """Read a wheel's list of members, and the few texts that describe it."""
    with _archive_errors(wheel):
        members = _list_members(archive)
        describing = {}
        for packed in members:
            if match := re.fullmatch(_DESCRIBING_MEMBER, packed.name):
                describing[match["metadata"] or packed.name] = packed
        if "METADATA" not in describing:
            raise ValueError("it has no METADATA")
        if sum(packed.member.size for packed in describing.values()) > _TEXT_LIMIT:
            raise ValueError(f"its metadata is over {human_size(_TEXT_LIMIT)}, the limit")
        reader = _MemberReader(archive)
        texts = {name: decode_text(b"".join(reader.content(packed))) for name, packed in describing.items()}
    return _WheelContents(members, texts)


def _read_file_contents(wheel: Wheel, path: Path) -> _WheelContents:
    with path.open("rb") as archive:
        return _read_contents(wheel, archive)


# ---- Unpacking archives --------------------------------------------------------------

_UNPACKING_THREADS = max(2, min(os.cpu_count() or 1, 6))
_SMALL_MEMBER = 100_000  # packed; costs more in Python than in zlib
_BIG_MEMBER = 32 * MB  # packed; can take as long as all the others together

# The members to unpack. Each has the path of a tree's own copy, which takes the place of the cache's if it is text.
_Wanted = Mapping[str, str | None]


def _batches_of(members: Sequence[_PackedMember]) -> list[list[_PackedMember]]:
    """Split the members into batches for the unpacking threads, in the order in which to start them.

    The small members make one batch: more threads would only compete for the interpreter.
    The big ones follow, and then the others in the order of their arrival.
    """
    small = [packed for packed in members if packed.packed_size <= _SMALL_MEMBER]
    others = [packed for packed in members if packed.packed_size > _SMALL_MEMBER]
    others.sort(key=lambda packed: packed.packed_size // _BIG_MEMBER, reverse=True)
    return [small, *([packed] for packed in others)]


def _unpack(
    entry: Entry,
    folder: Path,
    members: Sequence[_PackedMember],
    wanted: _Wanted,
    download: _Download | None = None,
) -> None:
    """Check those members of the archive in that folder, and write the wanted ones, by default into its `files/`."""
    make_once = cache(make_folder)
    batches = iter(_batches_of(members))
    failures: list[Exception] = []

    def write(packed: _PackedMember, pieces: Iterator[bytes]) -> None:
        start = next(pieces, b"")
        own_copy = is_text(packed.name, start) and wanted[packed.name]
        path = own_copy or join(folder, f"files/{packed.name}")
        make_once(dirname(path))
        write_new_file(path, itertools.chain([start], pieces), packed.member.mode)
        if not own_copy:
            os.utime(path, ns=(entry.stamp_ns, entry.stamp_ns))

    def work() -> None:
        try:
            with _archive_errors(entry.wheel), open(join(folder, entry.wheel.filename), "rb") as archive:
                reader = _MemberReader(archive, download)
                for packed in itertools.chain.from_iterable(batches):
                    if failures:
                        return
                    if packed.name in wanted and entry.is_needed:
                        write(packed, reader.content(packed))
                    else:
                        for _ in reader.content(packed):
                            pass
        except Exception as error:
            failures.append(error)

    for task in [Task(work) for _ in range(_UNPACKING_THREADS)]:
        task.wait()
    if failures:
        raise failures[0]


# ---- Entries and pruning -------------------------------------------------------------

_ENTRY_FILE = "entry.json"
_MEMBERS_FILE = "members.json"
_DECIMAL_UNITS = {"m": MB, "mb": MB, "g": GB, "gb": GB, "t": 1e12, "tb": 1e12}
_BINARY_UNITS = {"mi": 2**20, "mib": 2**20, "gi": 2**30, "gib": 2**30, "ti": 2**40, "tib": 2**40}
_RESUMABLE_FOR = 3 * 86_400e9  # nanoseconds


class _Claim(NamedTuple):
    """The cache entries that a tree uses, or could roll back to."""

    root: str
    git_dir: str
    keys: tuple[str, ...]

    @property
    def is_alive(self) -> bool:
        return isdir(self.root) and isdir(f"{self.git_dir}/nightly")


_CACHE_LAYOUT = "v1"
_ENTRY_FORMAT = Format[_EntryRecord]("cache entry", 1, _EntryRecord)
_MEMBERS_FORMAT = Format[_MemberList]("member list", 1, _MemberList)
_CLAIM_FORMAT = Format[_Claim]("claim", 1, _Claim)


class WheelInfo:
    """What a wheel says of itself."""

    def __init__(self, wheel: Wheel, texts: Mapping[str, str]) -> None:
        self.wheel = wheel
        self.texts = texts

    @cached_property
    def metadata(self) -> Metadata:
        return Metadata(self.texts["METADATA"])

    def version_value(self, name: str) -> str | None:
        """Return the string that the wheel's `version.py` assigns to a name."""
        return version_file_value(self.texts.get(f"{self.wheel.name}/version.py", ""), name)

    def git_version(self) -> str:
        """Return the commit that the wheel was built from."""
        wheel = self.wheel
        git_version = self.version_value("git_version")
        if not git_version or not re.fullmatch(SHA, git_version):
            raise UnusableBuild(
                f"{wheel.filename} names no commit: {wheel.name}/version.py has no valid git_version",
                ANOTHER_BUILD_ADVICE,
            )
        return git_version.lower()


class Entry(WheelInfo):
    """One wheel in the cache: the archive and, under `files/`, the binaries and stubs that trees have needed.

    A new one is described long before it is in its folder. Its download goes on, and `finish` is put off until it is
    known which members are wanted. That checks the wheel, unpacks those members, and moves the entry into its folder.
    """

    def __init__(self, folder: Path, record: _EntryRecord) -> None:
        super().__init__(record.wheel, record.texts)
        self.folder = folder
        self.key = folder.name
        self.archive = folder / self.wheel.filename
        self.files = folder / "files"
        self.size = record.size
        self.stamp_ns = record.stamp * 10**9
        self.finish: Callable[[_Wanted], None] | None = None  # None if it was in the cache already
        self.finishing: Task[None] | None = None
        self.is_needed = True  # once a run has ended, the rest of the wheel is only checked

    @staticmethod
    def load(folder: Path) -> Entry | None:
        record = _ENTRY_FORMAT.read_if_intact(folder / _ENTRY_FILE)
        if record is None:
            return None
        return Entry(folder, record)

    def save(self) -> None:
        self.size = self.archive.stat().st_size + self.size_of(self.unpacked_among(self.members))
        record = _EntryRecord(self.wheel, self.texts, self.stamp_ns // 10**9, self.size)
        _ENTRY_FORMAT.write(self.folder / _ENTRY_FILE, record)

    @cached_property
    def members(self) -> Mapping[str, _Member]:
        if stored := _MEMBERS_FORMAT.read_if_intact(self.folder / _MEMBERS_FILE):
            return stored.members
        return _read_file_contents(self.wheel, self.archive).by_name

    @property
    def variant(self) -> Variant:
        """The variant in the wheel's name or, since PyPI allows no local part there, in its `version.py`."""
        inner_version = self.version_value("__version__") or ""
        return self.wheel.variant or Variant.of_version(inner_version) or CPU

    @property
    def last_used(self) -> float:
        return modified_at(self.folder / _ENTRY_FILE)

    def start_finishing(self, wanted: Mapping[str, str | None] = {}) -> Task[None] | None:
        if self.finish and not self.finishing:
            self.finishing = Task(partial(self.finish, wanted))
        return self.finishing

    def wait(self) -> None:
        """Wait until the entry is in its folder."""
        if task := self.start_finishing():
            task.result()

    def size_of(self, names: Iterable[str]) -> int:
        return sum(self.members[name].size for name in names)

    def unpacked_among(self, names: Iterable[str]) -> set[str]:
        return set(walk(self.files)).intersection(names)

    def is_readable(self) -> bool:
        """Return whether the entry's members can be listed, which takes the stored list or the archive."""
        path = self.folder / _MEMBERS_FILE
        if path.exists() and not starts_with_zeros(path):
            return True
        try:
            return bool(self.members)
        except (BadWheel, OSError):
            return False

    def is_intact(self, name: str, compare_content: bool) -> bool:
        """Return whether a member's file is as it was unpacked.

        Without `compare_content`, its size and time are trusted.
        """
        member = self.members[name]
        path = join(self.files, name)
        status = lstat(path)
        if status is None or status.st_size != member.size:
            return False
        lost_mode = member.executable and not status.st_mode & stat.S_IXUSR
        looks_unchanged = status.st_mtime_ns == self.stamp_ns and not lost_mode
        if looks_unchanged and not compare_content:
            return True
        if crc_of(path) != member.crc:
            return False
        # The cache may have been restored from an archive that keeps no times or modes.
        if lost_mode:
            os.chmod(path, status.st_mode | 0o111)
        if not looks_unchanged:
            os.utime(path, ns=(self.stamp_ns, self.stamp_ns))
        return True


class _Cache:
    """The wheels that all trees share. Nothing here reaches the network.

    An entry is built under `partial/`, and moved to `wheels/`. It counts once it has its entry.json.
    """

    @property
    def home(self) -> Path:
        if chosen := os.environ.get("NIGHTLY_CACHE_DIR"):
            return user_path(chosen)
        homes = [folder for template in HOST.cache_homes for folder in expand_folder(template)]
        home = first(filter(Path.is_absolute, homes))
        if home is None:
            raise Error("there is no home folder for the cache: HOME is not set", "Set HOME or NIGHTLY_CACHE_DIR.")
        return home / "nightly.py"

    @property
    def root(self) -> Path:
        return self.home / _CACHE_LAYOUT

    @property
    def size_limit(self) -> float:
        return number_variable("NIGHTLY_CACHE_MAX_SIZE", 20 * GB, _DECIMAL_UNITS | _BINARY_UNITS)

    def lock(self, name: str) -> Lock:
        """Return the cache's lock of that name.

        All writing to the cache starts with a lock, so a cache that is not writable is reported here.
        """
        remedy = "Set NIGHTLY_CACHE_DIR to a folder of your own, best on the checkout's file system."
        with explaining_os_errors(f"cannot write to the cache {self.home}", remedy):
            return Lock(self.root / "locks" / name)

    def entries(self, pattern: str = "*") -> list[Entry]:
        entries = []
        for folder in sorted(self.root.glob(f"wheels/{pattern}")):
            # A newer nightly.py may share the cache. Its entries are left to it.
            with suppress(NewerFormat):
                if entry := Entry.load(folder):
                    entries.append(entry)
        return entries

    def entries_of(self, name: str) -> list[Entry]:
        return [entry for entry in self.entries(f"{name}-*") if entry.wheel.name == name]

    def find(self, wheel: Wheel) -> Entry | None:
        entries = self.entries(f"{wheel.name}-{wheel.version}-*")
        return first(entry for entry in entries if entry.wheel.is_same_as(wheel))

    def readable_entries(self, wheels: Iterable[Wheel]) -> list[Entry]:
        return [entry for entry in map(self.find, wheels) if entry and entry.is_readable()]

    def key_for(self, wheel: Wheel) -> str:
        """Return the name of the entry that has, or will have, that wheel."""
        if entry := self.find(wheel):
            return entry.key
        origin = wheel.sha256 or wheel.listed_on or wheel.url
        return f"{wheel.name}-{wheel.version}-{short_hash(wheel.filename + origin)}"

    def compiled_code_folder(self, wheel: Wheel, git_dir: Path) -> Path:
        """Return the folder for the code that one tree compiles at run time against a wheel's headers."""
        return self.root / "compiled" / short_hash(str(git_dir)) / self.key_for(wheel)

    def source_commit(self, git_version: str) -> str | None:
        """Return the source commit behind a wheel's `git_version`, if it has been looked up before."""
        return first(re.findall(f"^{SHA}$", read_text(self.root / "commits" / git_version)))

    def remember_source_commit(self, git_version: str, commit: str) -> None:
        write_atomically(self.root / "commits" / git_version, commit)

    def write_claim(self, root: Path, git_dir: Path, builds: Iterable[Build], others: Iterable[str] = ()) -> None:
        """Keep pruning away from a tree's builds, and from the entries with those other keys."""
        entries = [self.find(wheel) for build in builds for wheel in build.all_wheels]
        keys = {*others, *(entry.key for entry in entries if entry)}
        path = self.root / "trees" / f"{short_hash(str(git_dir))}.json"
        text = _CLAIM_FORMAT.dump(_Claim(str(root), str(git_dir), tuple(sorted(keys))))
        if read_text(path) != text:
            write_atomically(path, text)

    def users(self) -> dict[str, list[str]]:
        """Return the trees that claim each entry."""
        claims = map(_CLAIM_FORMAT.read_if_intact, sorted(self.root.glob("trees/*.json")))
        return grouped((key, claim.root) for claim in claims if claim and claim.is_alive for key in claim.keys)

    def prune(
        self, size_limit: float, find_useful: Callable[[], Collection[str]], everything: bool, dry_run: bool = False
    ) -> list[Entry]:
        """Drop entries that no tree claims, longest unused first, until the rest is within the limit.

        The useful ones go last. With `everything`, all the others go in any case.
        """
        entries = self.entries()
        total = sum(entry.size for entry in entries)
        useful: Collection[str] = ()
        if everything or total > size_limit:
            useful = find_useful()
        dropped = []
        for entry in sorted(entries, key=lambda entry: (entry.key in useful, entry.last_used)):
            if total <= size_limit and (entry.key in useful or not everything):
                break
            with self.lock(entry.key) as lock:
                # A tree claims an entry before it locks it, so under the lock the claims are complete.
                if not lock.try_acquire() or entry.key in self.users():
                    continue
                if not dry_run:
                    remove(entry.folder / _ENTRY_FILE)
            total -= entry.size
            dropped.append(entry)
        if not dry_run:
            self._sweep(keep_downloads=not everything)
        return dropped

    def _sweep(self, keep_downloads: bool) -> None:
        """Remove what is not, or no longer, an entry, unless a run is working on it."""

        def is_entry(folder: Path) -> bool:
            return folder.parent.name == "wheels" and (folder / _ENTRY_FILE).exists()

        for folder in list(self.root.glob("compiled/*/*")):
            claim = _CLAIM_FORMAT.read_if_intact(self.root / "trees" / f"{folder.parent.name}.json")
            if not claim or not claim.is_alive or folder.name not in claim.keys:
                remove(folder)
                remove_if_empty(folder.parent)
        for pattern in ("wheels/*", "partial/*", "scratch/*"):
            for folder in list(self.root.glob(pattern)):
                if is_entry(folder):
                    continue
                with self.lock(folder.name) as lock:
                    if not lock.try_acquire() or is_entry(folder):
                        continue
                    if keep_downloads and modified_at(folder / _REMOTE_VERSION_FILE) > time.time_ns() - _RESUMABLE_FOR:
                        remove(folder / "files")
                    else:
                        remove(folder)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """Yield an empty temporary folder. If we are killed, the next run takes it over or deletes it."""
        for number in itertools.count():
            folder = self.root / "scratch" / f"scratch-{number}"
            with self.lock(folder.name) as lock:
                if not lock.try_acquire():
                    continue
                remove(folder)
                if folder.exists():  # an orphan of its last user is still writing there
                    continue
                folder.mkdir(parents=True)
                try:
                    yield folder
                finally:
                    remove(folder)
                return


CACHE = _Cache()


# ---- Fetching wheels into the cache --------------------------------------------------


class CachedBuild(NamedTuple):
    """A build with the cache entries of its wheels, whose files may still be arriving."""

    build: Build
    entries: Sequence[Entry]
    companion_entries: Sequence[Entry]
    # Companions that a new package of --with may turn out to need. None stands for one that the build lacks.
    possible_companions: Mapping[str, Wheel | None] = {}

    @property
    def all_entries(self) -> list[Entry]:
        return [*self.entries, *self.companion_entries]

    def wait(self) -> None:
        for entry in self.all_entries:
            entry.wait()

    def as_stored(self) -> Build:
        """Return the build with its wheels as the cache has them: once they have arrived, with hashes, no secrets."""
        return self.build._replace(
            wheels=tuple(entry.wheel for entry in self.entries),
            companions=tuple(entry.wheel for entry in self.companion_entries),
        )


def _verified_sha256(wheel: Wheel, download: _Download) -> str:
    sha256 = download.sha256()
    if wheel.sha256 not in (None, sha256):
        raise BadWheel(wheel, f"its sha256 is {sha256}, where {wheel.sha256} was expected")
    return sha256


def _describe_download(wheel: Wheel, download: _Download) -> tuple[_WheelContents, _RangeReader | None]:
    """Return a wheel's contents, and the reader that read them ahead, if any.

    They are read ahead if that is possible and worth it, and else once the wheel has arrived.
    """
    download.wait_for(1)
    if download.remote.is_worth_reading_ahead:
        reader = _RangeReader(download.remote)
        with suppress(HttpError, BadWheel):  # the whole file will tell
            return _read_contents(wheel, reader), reader
    download.sha256()
    if first_bytes(download.path).lstrip().startswith(b"<"):
        raise BadWheel(wheel, "the server sent a web page, such as one to sign in on")
    _verified_sha256(wheel, download)
    return _read_file_contents(wheel, download.path), None


@contextmanager
def _discarding_on_failure(folder: Path) -> Iterator[None]:
    """Clean up a download's folder if the block fails.

    A download that was cut short is kept, to be resumed. A bad one is not, nor one that filled the disk.
    """
    try:
        yield
    except (BadWheel, OSError):
        remove(folder)
        raise
    except BaseException:
        remove(folder / "files")
        raise


def _unpack_from_cache(entry: Entry, wanted: _Wanted) -> None:
    """Unpack all those members of a kept archive, or none. Their CRCs tell of damage, so the archive is not hashed."""
    try:
        contents = _read_file_contents(entry.wheel, entry.archive)
        if contents.by_name != entry.members:
            raise BadWheel(entry.wheel, "it has changed in the cache")
        _unpack(entry, entry.folder, [packed for packed in contents.members if packed.name in wanted], wanted)
    except (BadWheel, OSError):  # a disk that this has filled gets its space back
        remove_files(entry.files, wanted)
        for own_copy in filter(None, wanted.values()):
            remove(own_copy)
        raise


class Fetcher:
    """Brings wheels into the cache. Only code that is given this can start a download."""

    def __init__(self, http: Http, root: Path, git_dir: Path, builds: Sequence[Build]) -> None:
        self.http = http
        self.builds = builds  # which the tree goes on claiming after this run
        self._claim = partial(CACHE.write_claim, root, git_dir)
        self._keys: set[str] = set()  # which it claims during this run
        self._entries: dict[Wheel, Entry] = {}
        self._stop = threading.Event()
        self.describe = cache(self._describe)

    def fetch(self, wheel: Wheel) -> Entry:
        """Return the wheel's entry as soon as it is described. `unpack` gets its files; `Entry.wait` waits for them."""
        if wheel not in self._entries:
            self._entries[wheel] = self._load_or_download(wheel)
        return self._entries[wheel]

    def fetch_whole(self, wheel: Wheel) -> Entry:
        entry = self.fetch(wheel)
        entry.wait()
        return entry

    def _describe(self, wheel: Wheel) -> WheelInfo:
        """Return what a wheel says of itself. Of a large one, only the parts that say it are downloaded."""
        if entry := self._entries.get(wheel) or CACHE.find(wheel):
            return entry
        for url in _urls_for(wheel.url, wheel.listed_on):
            with suppress(HttpError, BadWheel):  # downloading it will tell
                with self.http.open(url, {"Range": "bytes=0-0"}) as response:
                    remote = _RemoteFile(self.http, url, _remote_version_of(response))
                if not remote.is_worth_reading_ahead:
                    break
                return WheelInfo(wheel, _read_contents(wheel, _RangeReader(remote)).texts)
        return self.fetch_whole(wheel)

    def _start_download(self, link: str, index: str | None, path: Path) -> _Download:
        make_parent(path)
        urls = _urls_for(link, index)
        log.say("Downloading", urls[0])
        return _Download(self.http, urls, path, self._stop)

    def download_file(self, link: str, index: str, folder: Path) -> Path:
        """Download a file that is no wheel, and is not cached, into a folder."""
        path = folder / unquote(name_of(urlsplit(link).path))
        url, _, fragment = link.partition("#")
        sha256 = self._start_download(url, public_url(index), path).sha256()
        published = re.search(SHA256_IN_FRAGMENT, fragment)
        if published and published["hash"].lower() != sha256:
            raise Error(
                f"the sha256 of {url} is {sha256}, where {published['hash']} was expected",
                "Run the same command again.",
            )
        return path

    def fetch_build(self, build: Build) -> CachedBuild:
        return CachedBuild(
            build,
            entries=[self.fetch(wheel) for wheel in build.wheels],
            companion_entries=[self.fetch(wheel) for wheel in build.companions],
        )

    def _locked(self, key: str, wheel: Wheel) -> Lock:
        lock = CACHE.lock(key)
        if not lock.try_acquire():
            self._start_pending()  # or two runs could each hold an entry that the other waits for
            lock.acquire(wheel.filename)
        return lock

    def _start_pending(self) -> list[Task[None]]:
        return list(filter(None, map(Entry.start_finishing, self._entries.values())))

    def _load_or_download(self, wheel: Wheel) -> Entry:
        key = CACHE.key_for(wheel)
        self._keys.add(key)
        self._claim(self.builds, self._keys)
        with ExitStack() as held:
            held.enter_context(self._locked(key, wheel))
            entry = Entry.load(CACHE.root / "wheels" / key)
            if entry and entry.is_readable():
                with suppress(OSError):
                    os.utime(entry.folder / _ENTRY_FILE)  # for `last_used`
                return entry
            return self._download(wheel, key, held)

    def _download(self, wheel: Wheel, key: str, held: ExitStack) -> Entry:
        """Start a download. The lock in `held` passes to the pending entry."""
        folder = CACHE.root / "partial" / key
        remove(folder / "files")
        began = time.monotonic()
        download = self._start_download(wheel.url, wheel.listed_on, folder / wheel.filename)
        with _discarding_on_failure(folder):
            contents, reader = _describe_download(wheel, download)
            size = download.remote_version.size or download.received
            stamp = int(time.time()) // 2 * 2  # a whole, even second survives tar and zip
            entry = Entry(CACHE.root / "wheels" / key, _EntryRecord(wheel, contents.texts, stamp, size))
            entry.members = contents.by_name
            require_space(folder, entry.size_of(entry.members) + size - download.received, f"unpack {wheel.filename}")
        lock = held.pop_all()

        def finish(wanted: _Wanted) -> None:
            with lock, _discarding_on_failure(folder):
                _unpack(entry, folder, contents.members, wanted, download)
                sha256 = _verified_sha256(wheel, download)
                if reader and not reader.matches(download.path):
                    raise BadWheel(wheel, "it changed on the server during the download")
                entry.wheel = wheel._replace(url=public_url(wheel.url), sha256=sha256)
                _MEMBERS_FORMAT.write(folder / _MEMBERS_FILE, _MemberList(entry.members))
                remove(folder / _REMOTE_VERSION_FILE)
                remove(entry.folder)  # one that had lost its entry.json
                make_parent(entry.folder)
                shutil.move(folder, entry.folder)  # which copies where a folder cannot be renamed
                entry.save()
            log.debug(f"Downloading and unpacking took {time.monotonic() - began:.2f} s; sha256 {sha256}")

        entry.finish = finish
        if size <= _SMALLEST_TO_READ_AHEAD:  # nothing is gained by putting it off
            entry.wait()
        return entry

    def unpack(self, entry: Entry, wanted: _Wanted, compare_content: bool) -> None:
        """See to it that those members are unpacked, as the wheel has them, once `Entry.wait` returns."""
        if entry.finish and not entry.finishing:
            entry.start_finishing(wanted)
        elif wanted:
            entry.wait()
            entry.finishing = Task(partial(self._unpack_what_is_lacking, entry, wanted, compare_content))

    def _unpack_what_is_lacking(self, entry: Entry, wanted: _Wanted, compare_content: bool) -> None:
        with self._locked(entry.key, entry.wheel):
            unpacked = entry.unpacked_among(wanted)
            intact = {name for name in unpacked if entry.is_intact(name, compare_content)}
            lacking = without_keys(wanted, intact)
            if not lacking:
                return
            if altered := sorted(unpacked - intact):
                log.say("Repairing", f"{plural(len(altered), 'altered file')} in the cache: {listed(altered, 3)}")
            require_space(entry.folder, entry.size_of(lacking), f"unpack {entry.wheel.filename}")
            # New files, so that what other trees have linked is left alone.
            remove_files(entry.files, altered)
            try:
                _unpack_from_cache(entry, lacking)
            except (BadWheel, FileNotFoundError):
                self._repair_archive(entry)
                _unpack_from_cache(entry, lacking)
            entry.save()

    def intact_archive(self, wheel: Wheel) -> Path:
        """Return the path of the wheel file, for an installer. A missing or damaged one is downloaded again."""
        entry = self.fetch_whole(wheel)
        if not entry.finish:
            with self._locked(entry.key, wheel):
                self._repair_archive(entry)
        return entry.archive

    def _repair_archive(self, entry: Entry) -> None:
        if entry.archive.exists() and sha256_of(entry.archive).hexdigest() == entry.wheel.sha256:
            return
        remove(entry.archive)
        download = self._start_download(entry.wheel.url, entry.wheel.listed_on, entry.archive)
        _verified_sha256(entry.wheel, download)

    def close(self) -> None:
        """Stop what is still arriving."""
        self._stop.set()
        for entry in self._entries.values():
            entry.is_needed = False
        for task in self._start_pending():
            task.wait(2)
        with suppress(OSError):
            self._claim(self.builds)


# ######################################################################################
# Part 4: The workspace
# ######################################################################################

# A checkout and its venv, and how to change them safely.
#
#   Git                        `Git` runs it, `Tree` is a checkout, `Upstream` fetches; `NativeChanges`
#   Placing files              `Placer` links or copies one `Item`; `inspect_files` finds damage
#   Venvs                      `Python`, `Venv`, `Dist`, `Registration`
#   Moving git                 `work_out_move` tries a merge or rebase aside; `Move` makes it, with --autostash
#   Earlier formats            `upgrade_receipt` and `upgrade_journal` rewrite them as today's
#   The journal                `Journal` makes the changes that a failed or killed run has to undo
#   Git hooks                  `Hooks` installs and removes their scripts; what they do is in "run and hooks"
#   Workspaces                 `Workspace`: a tree with its venv and receipt; the import check

# ======================================================================================
# Git
# ======================================================================================

# ---- Running git ---------------------------------------------------------------------

_Setting = tuple[str, str]  # a key of git's config, and its value

_GIT_SETTINGS = (
    # Maintenance would outlive the command that starts it.
    ("gc.auto", "0"),
    ("maintenance.auto", "false"),
    # This would change more than the journal can undo.
    ("submodule.recurse", "false"),
    # These keep the output as we parse it.
    ("diff.autoRefreshIndex", "true"),
    ("log.showSignature", "false"),
    ("core.longpaths", "true"),
)
_TRANSPORT_SETTINGS = r"^(http\.|credential\.|url\.|protocol\.|core\.(sshcommand|askpass|gitproxy)$)"
_OBJECT_HEADER = rb"[0-9a-f]+ (?P<kind>\w+) (?P<size>[0-9]+)\n"
_NO_OBJECT = "0" * 40
SUBMODULE_MODE = "160000"
_OLDEST_GIT = (2, 31)
_LISTING_WORDS = {"-z", "cat-file", "config", "for-each-ref", "ls-remote", "rev-list"}  # long or secret output


Versions = Mapping[str, str | None]  # None for a path that is not there


class Change(NamedTuple):
    """How a path differs between two sides of a diff. Each is a mode and an object's name, or None for no file."""

    old: str | None
    new: str | None

    @staticmethod
    def parse(record: str) -> Change:
        """Parse a record of git's raw diff format, `:old_mode new_mode old_object new_object status`."""
        old_mode, new_mode, old_object, new_object, status = record.removeprefix(":").split()
        old = f"{old_mode} {old_object}"
        new = f"{new_mode} {new_object}"
        if status == "A":
            return Change(None, new)
        if status == "D":
            return Change(old, None)
        return Change(old, new)

    @property
    def is_submodule(self) -> bool:
        return any(side.startswith(SUBMODULE_MODE) for side in self if side)


Changes = Mapping[str, Change]  # by path


def _git_environment(settings: Sequence[_Setting]) -> dict[str, str]:
    """Return the variables to run git with. Settings go there, so that other users and the log see no password."""
    defaults = {
        "GIT_HTTP_LOW_SPEED_LIMIT": "1",
        "GIT_HTTP_LOW_SPEED_TIME": f"{4 * network_timeout() + 1:.0f}",
    }
    if not is_terminal(sys.stdin):
        defaults["GIT_TERMINAL_PROMPT"] = "0"
        defaults["GCM_INTERACTIVE"] = "never"
    env = without_keys(defaults, os.environ)
    env["GIT_OPTIONAL_LOCKS"] = "0"
    env["GIT_LITERAL_PATHSPECS"] = "1"
    number = first_number_in(os.environ.get("GIT_CONFIG_COUNT", "")) or 0
    for key, value in (*_GIT_SETTINGS, *settings):
        env[f"GIT_CONFIG_KEY_{number}"] = key
        env[f"GIT_CONFIG_VALUE_{number}"] = value
        number += 1
    env["GIT_CONFIG_COUNT"] = str(number)
    return env


def _by_first_word(text: str) -> dict[str, str]:
    """Return the rest of each line, by the word that it starts with."""
    return dict(line.partition(" ")[::2] for line in text.split("\n") if line)


def nul_separated(words: Iterable[str]) -> bytes:
    return os.fsencode("".join(f"{word}\0" for word in words))


class Git(NamedTuple):
    """Git in one folder. Only output that is meant for programs is parsed, so git's language does not matter."""

    folder: Path
    settings: Sequence[_Setting] = ()
    env: Mapping[str, str] = {}
    inherit: Sequence[Lock] = ()  # which git holds too

    def but_with(self, settings: Sequence[_Setting] = (), env: Mapping[str, str] = {}) -> Git:
        return self._replace(settings=[*self.settings, *settings], env={**self.env, **env})

    def settings_against_hooks(self) -> list[_Setting]:
        """Return the settings that turn off all hooks, including those that the config can define from git 2.54 on."""
        names = [key.removesuffix(".command") for key, _ in self.config(r"^hook\..*\.command$")]
        return [("core.hooksPath", os.devnull), *((f"{name}.enabled", "false") for name in names)]

    def without_hooks(self) -> Git:
        return self.but_with(self.settings_against_hooks())

    @contextmanager
    def with_own_index(self, copy_of: Path | None = None) -> Iterator[Git]:
        with tempfile.TemporaryDirectory() as folder:
            index = os.path.join(folder, "index")
            if copy_of and copy_of.exists():
                shutil.copy2(copy_of, index)
            yield self.but_with([("core.splitIndex", "false")], env={"GIT_INDEX_FILE": index})

    def attempt(self, *arguments: str, stdin: bytes = b"") -> Output:
        """Run a command that may fail."""
        return run_child(
            ["git", *arguments],
            cwd=self.folder,
            env={**_git_environment(self.settings), **self.env},
            stdin=stdin,
            timeout=120 * network_timeout(),
            log_output=_LISTING_WORDS.isdisjoint(arguments),
            inherit=self.inherit,
        )

    def run(self, *arguments: str, stdin: bytes = b"") -> str:
        """Run a command that must succeed, and return its output."""
        output = self.attempt(*arguments, stdin=stdin)
        if not output.ok:
            raise Error(f"`git {arguments[0]}` failed in {self.folder}:{output.tail}")
        return output.text

    def ask(self, *arguments: str) -> str | None:
        """Run a command, and return its output, or None if it fails or prints nothing."""
        output = self.attempt(*arguments)
        if not output.ok:
            return None
        return output.text or None

    def records(self, command: str, *arguments: str) -> list[str]:
        """Return the records, often paths, that a command lists with `-z`."""
        text = self.run(command, "-z", *arguments)
        return [record for record in text.split("\0") if record]

    def config(self, pattern: str, *flags: str) -> list[_Setting]:
        output = self.attempt("config", *flags, "-z", "--get-regexp", pattern)
        settings = []
        for record in filter(None, output.text.split("\0")):
            key, has_value, value = record.partition("\n")
            if not has_value:
                value = "true"
            settings.append((key, value))
        return settings

    def first_setting(self, *keys: str) -> str | None:
        """Return the value of the first of those keys that is set. A boolean comes as `true` or `false`."""
        return first(filter(None, (self.ask("config", "--type=bool-or-str", key) for key in keys)))

    def transport_settings(self) -> list[_Setting]:
        """Return this clone's own settings for mirrors and credentials, for a scratch repository to use as well."""
        return self.config(_TRANSPORT_SETTINGS, "--local", "--includes")

    def head(self) -> Head:
        commit, ref, *_ = self.run("rev-parse", "HEAD", "--symbolic-full-name", "HEAD", "--").split("\n")
        if not ref.startswith("refs/"):
            return Head(None, commit)
        return Head(ref.removeprefix("refs/heads/"), commit)

    def resolve(self, name: str) -> str | None:
        return self.ask("rev-parse", "--quiet", "--verify", "--end-of-options", name)

    def commit_of(self, ref: str) -> str | None:
        return self.resolve(f"{ref}^{{commit}}")

    def commits_at(self, *patterns: str) -> list[str]:
        """Return the commits that the refs matching those globs point at."""
        return self.run("for-each-ref", "--format=%(objectname)", *patterns).split()

    def branch_tip(self, branch: str) -> str | None:
        return self.commit_of(f"refs/heads/{branch}")

    def log_subjects(self, *arguments: str) -> dict[str, str]:
        """Return the subject of each commit that `git rev-list` lists."""
        return _by_first_word(self.run("rev-list", "--pretty=oneline", *arguments, "--"))

    def subjects(self, *commits: str) -> dict[str, str]:
        """Return the subject of each of those commits that the clone has.

        Unlike cat-file, this does not make a partial clone fetch.
        """
        return self.log_subjects("--no-walk", "--ignore-missing", "--missing=allow-any", *commits)

    def has_commit(self, commit: str) -> bool:
        return bool(self.subjects(commit))

    def is_ancestor(self, older: str, newer: str) -> bool:
        return older == newer or self.attempt("merge-base", "--is-ancestor", older, newer).ok

    def has_commits_beyond(self, tips: Sequence[str], others: Sequence[str]) -> bool:
        """Return whether those tips contain a commit that none of the others contains."""
        return bool(self.run("rev-list", "--ignore-missing", "--max-count=1", *tips, "--not", *others, "--"))

    def merge_base(self, one: str, other: str) -> str | None:
        return self.ask("merge-base", one, other)

    def is_under_head(self, commit: str) -> bool:
        """Return whether HEAD contains a commit.

        A shallow clone hides HEAD's parents from merge-base, so HEAD itself is read too.
        """
        headers = self.run("cat-file", "commit", "HEAD").partition("\n\n")[0]
        return f"parent {commit}" in headers.split("\n") or self.is_ancestor(commit, "HEAD")

    def changes(self, *arguments: str) -> Changes:
        """Return the change to each path that `git diff` lists for those arguments."""
        flags = ("--raw", "--no-abbrev", "--no-renames", "--no-relative")
        records = self.records("diff", *flags, *arguments, "--")
        changes = map(Change.parse, records[::2])
        return dict(zip(records[1::2], changes, strict=True))

    def read_files(self, commit: str, paths: Sequence[str]) -> dict[str, str]:
        """Return the text of each of those files that the commit has."""
        requests = "".join(f"{commit}:{path}\n" for path in paths)
        answers = io.BytesIO(self.attempt("cat-file", "--batch", stdin=os.fsencode(requests)).data)
        texts = {}
        for path in paths:
            header = re.fullmatch(_OBJECT_HEADER, answers.readline())
            if header:
                content = answers.read(int(header["size"]) + len("\n"))
                if header["kind"] == b"blob":
                    texts[path] = decode_text(content[:-1])
        return texts

    def squash(self, base: str, tip: str, message: str = "squash") -> str:
        """Return a new commit on the base, with the tip's files."""
        return self.run("commit-tree", "-m", message, "-p", base, f"{tip}^{{tree}}")

    def conflicts(self) -> list[str]:
        return unique(record.partition("\t")[2] for record in self.records("ls-files", "--unmerged"))

    def remote_refs(self, url: str, *arguments: str) -> dict[str, str]:
        """Return the refs that `git ls-remote` lists, and what they point at."""
        output = self.attempt("ls-remote", *arguments)
        if not output.ok:
            raise Error(
                f"cannot list the refs of {url}:{indented(output.errors)}",
                "Check your connection and credentials.",
            )
        return {name: commit for commit, name in re.findall("(.*)\t(.*)", output.text)}

    def fetch(self, remote: str, refs: Sequence[str], flags: Sequence[str] = ()) -> Output:
        """Fetch objects, and nothing else: no ref, tag, submodule or FETCH_HEAD changes."""
        only_objects = ("--no-tags", "--no-recurse-submodules", "--no-write-fetch-head", "--no-prune", "--refmap=")
        return self.attempt("fetch", "--quiet", *only_objects, *flags, "--", remote, *refs)

    @staticmethod
    def checked_version() -> str:
        """Return git's version line. Refuse a git that is too old, as it would silently ignore our settings."""
        text = run_child(["git", "--version"]).text
        found = numbers_in(text)[:3]
        if found and found < _OLDEST_GIT:
            raise Error(
                f"nightly.py needs git {dotted(_OLDEST_GIT)} or newer, and {shutil.which('git')} is {dotted(found)}",
                "Install a newer one. `conda install -c conda-forge git` needs no administrator.",
            )
        return text

    @staticmethod
    def in_new_repository(folder: Path, url: str, settings: Sequence[_Setting]) -> Git:
        """Create an empty repository whose `origin` is the URL, and return a `Git` for it.

        Shallow and filtered fetches go here: in the user's clone they would change its depth
        and its config for good.
        """
        make_folder(folder / "objects")
        make_folder(folder / "refs")
        (folder / "HEAD").write_bytes(b"ref: refs/heads/scratch\n")
        (folder / "config").write_bytes(b"[core]\nrepositoryformatversion = 0\nbare = true\n")
        return Git(folder, [*settings, ("remote.origin.url", url)], env={"GIT_DIR": "."})

    def remote_urls(self) -> dict[str, str]:
        return {key.removeprefix("remote.").removesuffix(".url"): url for key, url in self.config(r"^remote\..*\.url$")}

    def stage(self, versions: Versions) -> None:
        records = [f"{version or f'0 {_NO_OBJECT}'}\t{path}" for path, version in versions.items()]
        if records:
            self.run("update-index", "-z", "--index-info", stdin=nul_separated(records))

    def branch_tips(self) -> dict[str, str]:
        return _by_first_word(self.run("for-each-ref", "--format=%(refname:lstrip=2) %(objectname)", "refs/heads"))

    def merge_base_with(self, ref: str) -> str:
        commit = self.commit_of(ref)
        if commit is None:
            raise Error(
                f"--base {ref} is not a commit of this clone",
                "Fetch it. In a pull request's workflow, check out with `fetch-depth: 2` and give `--base HEAD^`.",
            )
        if base := self.merge_base(commit, "HEAD"):
            return base
        if self.is_under_head(commit):
            return commit
        raise Error(f"{ref} and HEAD share no history in this clone", "If it is shallow, run `git fetch --deepen=100`.")


# ---- Trees ---------------------------------------------------------------------------

# What git keeps in its folder while an operation waits for the user.
_OPERATION_MARKERS = {
    "MERGE_HEAD": "merge",
    "rebase-merge": "rebase",
    "rebase-apply/applying": "am",
    "rebase-apply": "rebase",
    "CHERRY_PICK_HEAD": "cherry-pick",
    "REVERT_HEAD": "revert",
    "BISECT_START": "bisect",
}
_BRANCH_IN_USE_FILES = ("rebase-merge/head-name", "rebase-merge/update-refs", "rebase-apply/head-name", "BISECT_START")
_AUTOSTASH_FILES = ("rebase-merge/autostash", "rebase-apply/autostash", "MERGE_AUTOSTASH")
OUR_FOLDER = "nightly"  # in a checkout, for logs and saved files; in its git folder, for our state
RECEIPT_FILE = "receipt.json"
COMPILE_COMMANDS = "compile_commands.json"  # at the root; a copy in `Tree.build_dir` shows that it is ours
CALLED_FROM_OUR_GIT = "NIGHTLY_IS_RUNNING"  # a variable for any nightly.py that a hook starts


def concurrent_change_error(what: str) -> Error:
    return Error(f"{what} while nightly.py was running", "Run the same command again.")


class Tree:
    """A checkout of a known project."""

    def __init__(self, git: Git, git_dir: Path, common_dir: Path, project: Project) -> None:
        self.git = git
        self.root = git.folder
        self.git_dir = git_dir
        self.common_dir = common_dir  # shared by a clone's worktrees
        self.project = project
        self.source = self.root / project.source
        self.state_dir = git_dir / OUR_FOLDER
        self.journal_dir = self.state_dir / "journal"  # of a run that is under way
        self.build_dir = self.state_dir / "build"
        self.unpacked_dir = self.root / UNDO_FOLDER / "unpacked"  # a run's text files, until they are placed

    @staticmethod
    def around(start: Path, offline: bool = False, settings: Sequence[_Setting] = ()) -> Tree:
        """Return the checkout that holds a folder."""
        upstreams = listed(project.upstream for project in PROJECTS)
        remedy = f"Run this in a clone of {upstreams}, or name one with -C."
        found = Git(start).attempt("rev-parse", "--show-toplevel", "--absolute-git-dir", "--git-common-dir")
        if "safe.directory" in found.errors:
            raise Error(
                f"the checkout around {start} belongs to another user, so git refuses it:{found.tail}",
                "Run this as that user or, if you trust them, do as git says.",
            )
        if not found.ok:
            raise Error(f"{start} is not in a git checkout:{found.tail}", remedy)
        root, git_dir, common_dir = [(start / line).resolve() for line in found.text.split("\n")]
        env = {CALLED_FROM_OUR_GIT: "1"}
        if offline:
            env["GIT_ALLOW_PROTOCOL"] = "none"  # or a partial clone would fetch by itself
        git = Git(root, settings, env)
        markers = [project.marker for project in PROJECTS]
        tracked = git.ask("ls-tree", "--name-only", "HEAD", "--", *markers) or ""
        for project in PROJECTS:
            if project.marker in tracked.split("\n"):
                return Tree(git, git_dir, common_dir, project)
        raise Error(f"{root} is not a checkout of a project that nightly.py knows", remedy)

    def require_writable(self) -> None:
        for folder in (self.root, self.git_dir):
            if not os.access(folder, os.W_OK):
                raise Error(
                    f"you may not write to {folder}: it is another user's, or on a read-only file system",
                    "Run this as its owner, or in a clone of your own.",
                )
        owner = self.root.stat()
        if user_id() == 0 and owner.st_uid != 0:
            chown = shlex.join(["chown", "-R", f"{owner.st_uid}:{owner.st_gid}", str(self.root)])
            log.warn(f"you are root in another user's checkout; to let its owner go on afterwards, run `{chown}`")

    def lock(self) -> Lock:
        return Lock(self.state_dir / "lock")

    def read_receipt(self) -> Receipt:
        try:
            return RECEIPT_FORMAT.read(self.state_dir / RECEIPT_FILE) or Receipt()
        except DamagedFile as error:
            raise DamagedFile(str(error), f"Run `{PROGRAM} {self.project.sync_command}` to make a new one.") from None

    def has_our_compile_commands(self) -> bool:
        copy = read_text(self.build_dir / COMPILE_COMMANDS)
        return bool(copy) and copy == read_text(self.root / COMPILE_COMMANDS)

    def relative(self, path: Path) -> str:
        """Return a path as it is stored: `root / relative` finds it again after the tree has moved."""
        if path.is_relative_to(self.root):
            return path.relative_to(self.root).as_posix()
        return path.as_posix()

    @cached_property
    def _ignores_case(self) -> bool:
        return self.git.first_setting("core.ignorecase") == "true"

    @cached_property
    def has_symlinks(self) -> bool:
        """Whether the file system has symlinks, as git found when it made the clone."""
        return self.git.first_setting("core.symlinks") != "false"

    def fold(self, path: str) -> str:
        """Make equal the paths that the file system takes for the same."""
        if self._ignores_case:
            return path.lower()
        return path

    def folded(self, paths: Iterable[str]) -> set[str]:
        if self._ignores_case:
            return set(map(str.lower, paths))
        return set(paths)

    def tracked_now(self) -> set[str]:
        """Return the folded paths that git tracks."""
        return self.folded(self.git.records("ls-files"))

    def tracked_at(self, commit: str) -> set[str]:
        return self.folded(self.git.records("ls-tree", "-r", "--name-only", commit))

    def shallow_ends(self) -> list[str]:
        """Return the commits at which a shallow clone's history ends."""
        return read_text(self.common_dir / "shallow").split()

    def operation_in_progress(self) -> str | None:
        return first(name for marker, name in _OPERATION_MARKERS.items() if (self.git_dir / marker).exists())

    def commits_being_merged(self) -> list[str]:
        """Return the commits of a merge that waits for the user. The files have them, and HEAD does not."""
        return read_text(self.git_dir / "MERGE_HEAD").split()

    def branches_of_other_worktrees(self) -> set[str]:
        """Return the branches that other worktrees are on, or are rebasing or bisecting."""
        refs = []
        for record in self.git.run("worktree", "list", "--porcelain").split("\n\n"):
            facts = _by_first_word(record)
            if Path(facts["worktree"]).resolve() not in (self.root, self.git_dir):
                refs.append(facts.get("branch", ""))
        for git_dir in {self.common_dir, *self.common_dir.glob("worktrees/*")} - {self.git_dir}:
            for name in _BRANCH_IN_USE_FILES:
                refs += read_text(git_dir / name).split()
        return {ref.removeprefix("refs/heads/") for ref in refs}

    def require_movable(self, autostash: object) -> None:
        """Refuse to move git during an operation of its own, or over uncommitted work that is not to be taken along."""
        name = self.operation_in_progress()
        if name == "bisect":
            raise Error(
                "`git bisect` is in progress",
                f"End it with `git bisect reset`. To get the binaries for this step, run `{PROGRAM} sync`.",
            )
        if name:
            raise Error(
                f"`git {name}` is in progress",
                f"Finish it with `git {name} --continue`, or `git {name} --abort`.",
            )
        self.require_unlocked_index()
        if not autostash and (changed := self.uncommitted_paths()):
            raise UncommittedWork(
                f"there are uncommitted changes to {listed(changed)}",
                "Commit or stash them, or take them along with --autostash. "
                f"To update only the binaries, run `{PROGRAM} sync`.",
                changed,
            )
        if autostash and (paths := self.git.conflicts()):
            remedy = "Resolve them, and `git add` the files."
            raise Conflict(f"there are unresolved conflicts in {listed(paths)}", remedy, paths)

    def require_unlocked_index(self) -> None:
        """Refuse to go on while git's index is locked.

        A git that is killed leaves its lock files. They do not name their owner, so only the user can remove one.
        """
        index_lock = self.git_dir / "index.lock"
        if index_lock.exists():
            raise Error(
                f"another git process is running here, or has left {index_lock} behind",
                f"Let it finish. If none is running, run `{shlex.join(['rm', str(index_lock)])}`.",
            )

    def uncommitted_paths(self) -> list[str]:
        """Return the tracked paths that have uncommitted changes.

        Submodules do not count: they lag after every move, and a move leaves them alone.
        """
        flags = ("--porcelain", "--untracked-files=no", "--ignore-submodules=all", "--no-renames")
        return [record[len("XY ") :] for record in self.git.records("status", *flags)]

    def native_changes(self, commit: str, at: str | None = None) -> Changes:
        """Return the native sources that differ from a commit: in `at`, or else in the files, tracked or new."""
        if self.project.native_sources is None or at == commit:
            return {}
        if at:
            return {
                path: change for path, change in self.git.changes(commit, at).items() if self.project.is_native(path)
            }
        new_files = Task(self.new_native_files)
        # `git diff` would lock the real index to refresh it, and leave that lock if it is killed.
        with self.git.with_own_index(copy_of=self.git_dir / "index") as git:
            changes = git.changes("--ignore-submodules=untracked", commit)
        found = {}
        for path, change in changes.items():
            if change.is_submodule:
                if self._submodule_differs(path, commit):
                    found[path] = change
            elif self.project.is_native(path):
                found[path] = change
        return {**found, **new_files.result()}

    def autostashed_changes(self) -> Changes:
        """Return the native changes that git's own --autostash holds. Git runs its hooks before it puts them back."""
        for name in _AUTOSTASH_FILES:
            if stash := read_text(self.git_dir / name).strip():
                return self.native_changes(f"{stash}^", at=stash)
        return {}

    def new_native_files(self) -> Changes:
        untracked = self.git.records("ls-files", "--others", "--exclude-standard")
        addition = Change(None, f"100644 {_NO_OBJECT}")
        return dict.fromkeys(filter(self.project.is_native, untracked), addition)

    def _submodule_differs(self, path: str, commit: str) -> bool:
        """Return whether a submodule differs from the commit's.

        It does not if it only awaits `git submodule update`, as it does after every move.
        """
        built = self.git.resolve(f"{commit}:{path}")
        if built is None or built != self.git.resolve(f":{path}") or not (self.root / path).is_dir():
            return True
        return Git(self.root / path).is_ancestor(built, "HEAD")

    def remove_stale_bytecode(self, since: str) -> None:
        """Delete the bytecode of the Python files that git has rewritten since HEAD was at that commit."""
        diff = self.git.attempt("diff", "-z", "--name-only", "--no-renames", since, "HEAD", "--")
        changed = [path for path in diff.text.split("\0") if path.endswith(".py")]
        tidy_after(self.root, changed)

    def is_copy_of(self, root: str | None) -> bool:
        """Return whether another checkout still exists at the place where this one's records were written."""
        return root is not None and exists(f"{root}/.git") and not self.root.samefile(root)

    def save(self, base: Path, paths: Iterable[str], reason: str) -> None:
        """Keep copies of files that may hold someone's work, before they are removed."""
        paths = sorted(paths)
        if not paths:
            return
        saved = self.root / OUR_FOLDER / "saved"
        make_ignored_folder(saved)
        folder = Path(tempfile.mkdtemp(prefix=time.strftime(f"{TIME_IN_NAMES}_"), dir=saved))
        scan = FolderScan(base)
        for path in paths:
            for file in scan.occupants(path):
                make_parent(join(folder, file))
                shutil.copy2(join(base, file), join(folder, file), follow_symlinks=False)
        log.warn(f"{listed(paths)} {reason}; copies are in {folder}")

    def is_upstream(self, remote: _Remote) -> bool:
        """Return whether a remote is upstream, and no fork. NIGHTLY_REMOTE counts only if no URL tells."""
        urls = [url for url in (remote.url, *self.remote_urls.values()) if _is_upstream(self.project, url)]
        if urls:
            return remote.url in urls
        return variable("NIGHTLY_REMOTE") in remote

    @cached_property
    def remote_urls(self) -> dict[str, str]:
        return self.git.remote_urls()

    def upstream_remotes(self) -> list[str]:
        return [name for name, url in self.remote_urls.items() if self.is_upstream(_Remote(name, url))]

    def upstream_tips(self, built: str) -> list[str]:
        """Return a build's commit, and the tips of upstream's main branch that the clone has seen.

        A commit that none of them contains is the user's.
        """
        refs = [f"refs/remotes/{name}/{_MAIN_BRANCH}" for name in self.upstream_remotes()]
        return list(self.git.subjects(built, *refs, *_Ancestry.of(self).main_tips))

    def last_upstream_commit(self, built: str, tip: str) -> str:
        """Return the commit at which the user's own work on a branch starts."""
        return self.git.ask("merge-base", tip, *self.upstream_tips(built)) or built

    def require_shared_history(self, commit: str, other: str) -> None:
        if self.git.merge_base(commit, other):
            return
        cause = f"{commit[:12]} shares no history with upstream's commit {other[:12]}"
        if self.shallow_ends():
            raise Error(cause, "The clone is too shallow: run `git fetch --unshallow`.")
        raise Error(cause, f"Start from the build's commit with `{PROGRAM} checkout`.")

    def suggest_fetching(self, build: Build) -> None:
        """Suggest `git fetch` if upstream's remote-tracking branch is older than the build.

        We move no remote-tracking ref, so `origin/main..HEAD` may show other people's commits.
        """
        for remote in self.upstream_remotes():
            tip = self.git.commit_of(f"refs/remotes/{remote}/{_MAIN_BRANCH}")
            if tip and tip != build.commit and self.git.is_ancestor(tip, build.commit):
                log.say("Note", f"{remote}/{_MAIN_BRANCH} is older than this build; `git fetch {remote}` updates it")

    def delete_branch(self, git: Git, branch: str, at: str) -> None:
        """Delete a branch, provided that it is still at that commit, and that no other worktree is on it."""
        if branch not in self.branches_of_other_worktrees():
            git.attempt("update-ref", "-d", f"refs/heads/{branch}", at)

    def require_no_conflicts(self) -> None:
        """Raise a Conflict if git's own merge or rebase has stopped, or its autostash has left conflicts."""
        paths = self.git.conflicts()
        sync = f"`{PROGRAM} {self.project.sync_command} --offline`"
        if name := self.operation_in_progress():
            raise Conflict(
                f"`git {name}` has stopped, with conflicts in {listed(paths, 20)}; the new binaries are in place",
                f"Resolve them, `git add` the files, and run `git {name} --continue` and {sync}. "
                f"To give up, run `git {name} --abort` and `{PROGRAM} rollback`.",
                paths,
            )
        if paths:
            raise Conflict(
                f"your uncommitted changes have conflicts in {listed(paths, 20)}; git has kept them in `git stash`",
                f"Resolve them, `git add` the files, and run `git stash drop` and {sync}.",
                paths,
            )

    def has_open_journal(self) -> bool:
        """Return whether a run is under way, or an interrupted one is not yet undone."""
        return self.journal_dir.exists()


# ---- Hiding placed files from git ----------------------------------------------------

_GLOB_CHARACTER = r"[][*?\\ ]"


class ExcludeBlock:
    """One tree's marked lines in `info/exclude`, which a clone's worktrees share."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.path = tree.common_dir / "info/exclude"
        label = "main"
        if tree.git_dir != tree.common_dir:
            label = f"worktree {short_hash(tree.git_dir.name)}"
        self._start = f"# > nightly.py {label}"
        self._end = f"# < nightly.py {label}"
        self._block = re.compile(rf"{self._start}\s(?P<patterns>.*?){self._end}[ \t\r]*\n?", re.DOTALL)

    def read(self) -> list[str]:
        return content_lines("".join(self._block.findall(read_text(self.path))))

    def write(self, patterns: Sequence[str]) -> None:
        with Lock(self.tree.common_dir / OUR_FOLDER / "exclude.lock").acquire("info/exclude"):
            if self.read() == list(patterns):
                return
            text = self._block.sub("", decode_exactly(read_bytes(self.path)))  # all but our block is the user's
            if patterns:
                lines = [self._start, *patterns, self._end]
                if text and not text.endswith("\n"):
                    text += "\n"
                text += "\n".join(lines) + "\n"
            write_atomically(self.path.resolve(), text)

    @staticmethod
    def patterns_for(tree: Tree, placed: Collection[str]) -> list[str]:
        """Return patterns for the project's by-products, and one for each placed file that its .gitignore misses.

        One for a whole folder would also hide what the user adds to it later.
        """
        top_folders = sorted({path.partition("/")[0] for path in placed})
        visible = tree.git.records("ls-files", "--others", "--exclude-per-directory=.gitignore", "--", *top_folders)
        names = [path for path in visible if path in placed]
        if tree.has_our_compile_commands():
            names.append(COMPILE_COMMANDS)
        patterns = ["/" + re.sub(_GLOB_CHARACTER, r"\\\g<0>", name) for name in sorted(names)]
        return [*tree.project.by_products, *patterns]


# ---- Upstream ------------------------------------------------------------------------

_NIGHTLY_SUBJECT = rf"(?P<day>\d{{4}}-\d\d-\d\d) nightly release \((?P<source>{SHA})\)"
_MAIN_BRANCH = "main"
VERSION_FILE = "version.txt"
REVIEW_COMMITTER = "pull-request-{number}@localhost"
_HISTORY_DEPTH = 10_000  # commits, without their trees: about half a year of PyTorch


class _Ancestry(NamedTuple):
    """What a remote has told of upstream's history. The hooks cannot ask it."""

    ancestors: Mapping[str, tuple[str, ...]] = {}  # some of them, for each commit at which a shallow clone ends
    main_tips: tuple[str, ...] = ()

    @staticmethod
    def of(tree: Tree) -> _Ancestry:
        return _ANCESTRY_FORMAT.read_if_intact(tree.common_dir / _ANCESTRY_FILE) or _Ancestry()

    def write(self, tree: Tree) -> None:
        _ANCESTRY_FORMAT.write(tree.common_dir / _ANCESTRY_FILE, self)


_ANCESTRY_FILE = f"{OUR_FOLDER}/ancestry.json"
_ANCESTRY_FORMAT = Format[_Ancestry]("record of ancestry", 1, _Ancestry)


class NightlyCommit(NamedTuple):
    commit: str
    source: str  # which has the same files, but is no ancestor of it

    @staticmethod
    def under_head(git: Git) -> NightlyCommit | None:
        """Return the commit of upstream's nightly branch that HEAD is at, or a few commits beyond, if there is one.

        A checkout from a manifest is on that branch.
        """
        for commit, subject in git.log_subjects("--max-count=200", "--first-parent", "HEAD").items():
            if nightly := re.match(_NIGHTLY_SUBJECT, subject):
                return NightlyCommit(commit, nightly["source"].lower())
        return None


class _Remote(NamedTuple):
    name: str  # what to call it in the clone: a remote's name, or the URL
    url: str


def _is_upstream(project: Project, url: str) -> bool:
    return re.search(rf"(^|[:/]){re.escape(project.upstream)}(\.git)?/?$", url, re.IGNORECASE) is not None


def _find_remote(tree: Tree, chosen: str | None) -> _Remote:
    """Return what --remote names, else the clone's remote that points at upstream, else upstream's URL."""
    urls = tree.remote_urls
    upstream = first(name for name, url in urls.items() if _is_upstream(tree.project, url))
    name = chosen or upstream or f"{GITHUB}{tree.project.upstream}.git"
    if name in urls:
        if ":" in urls[name]:
            return _Remote(name, urls[name])
        return _Remote(name, str(tree.root / urls[name]))
    if exists(name):
        folder = os.path.abspath(name)
        return _Remote(folder, folder)
    if ":" not in name or name.startswith("-"):
        raise Error(
            f"--remote {name} is not a remote of this clone, a URL or a folder",
            did_you_mean(name, urls) + f"The clone's remotes are: {listed(urls)}.",
        )
    return _Remote(name, name)


class Upstream:
    """Where the clone's missing commits come from. Every method may reach the network."""

    def __init__(self, tree: Tree, head: Head, chosen_remote: str | None, offline: bool) -> None:
        self.tree = tree
        self.git = tree.git
        self.offline = offline
        self._chosen_remote = chosen_remote
        self._history = cache(self._read_history)
        self._whole_commits = {head.commit}
        if chosen_remote:  # a mistake in it shows before any download
            log.debug(f"remote: {self.remote.url}")

    @cached_property
    def remote(self) -> _Remote:
        return _find_remote(self.tree, self._chosen_remote)

    def _require_online(self, what: str) -> None:
        if self.offline:
            raise Error(f"{what} is not in the clone, and --offline forbids fetching it", RUN_ONLINE_ADVICE)

    def _remotes(self) -> Iterator[_Remote]:
        """Yield the remote, and then `origin`: a private copy's commits, or those of AMD's fork, are only there."""
        yield self.remote
        with suppress(Error):  # there is no such remote
            origin = _find_remote(self.tree, "origin")
            if origin.url != self.remote.url:
                yield origin

    def _fetch_from_any_remote(self, what: str, fetch: Callable[[_Remote], Output]) -> None:
        self._require_online(what)
        failures = []
        for remote in self._remotes():
            output = fetch(remote)
            if output.ok:
                return
            failures.append(output)
        raise Error(
            f"cannot fetch {what} from {self.remote.url}:{failures[0].tail}",
            "Check your connection, or name a repository that has it with --remote.",
        )

    def _remote_log(self, what: str, ref: str, depth: int) -> dict[str, str]:
        """Return a ref's commits and their subjects, read from a remote without any of their files."""
        subjects = {}

        def read(remote: _Remote) -> Output:
            with CACHE.scratch() as folder:
                git = Git.in_new_repository(folder, remote.url, self.git.transport_settings())
                output = git.fetch("origin", [f"{ref}:refs/heads/scratch"], [f"--depth={depth}", "--filter=tree:0"])
                if output.ok:
                    subjects.update(git.log_subjects("HEAD"))
                return output

        with log.step_if_slow("Looking up", what):
            self._fetch_from_any_remote(what, read)
        return subjects

    def source_commit(self, git_version: str) -> str:
        """Return the source commit behind a wheel's `git_version`.

        A nightly is built from a commit that names its source. A release is built from the source itself.
        """
        if known := CACHE.source_commit(git_version):
            return known
        subjects = self.git.subjects(git_version)
        if not subjects:
            subjects = self._remote_log(f"the wheel's commit {git_version}", git_version, depth=1)
        commit, subject = subjects.popitem()
        if nightly := re.match(_NIGHTLY_SUBJECT, subject):
            commit = nightly["source"].lower()
        CACHE.remember_source_commit(git_version, commit)
        return commit

    def nightly_sources(self, since: date) -> dict[str, list[str]]:
        """Return the source commits of each day, from the subjects on the `nightly` branch."""
        days = max((today() - since).days, 0)
        depth = 2 * days + 400  # a day may have several commits
        subjects = self._remote_log("the nightly branch", "refs/heads/nightly", depth).values()
        nightlies = filter(None, (re.match(_NIGHTLY_SUBJECT, subject) for subject in subjects))
        return grouped((nightly["day"], nightly["source"].lower()) for nightly in nightlies)

    def _read_history(self, commit: str) -> set[str]:
        """Return a commit's ancestors, as far as a remote can tell."""
        try:
            return set(self._remote_log(f"the history of {commit}", commit, _HISTORY_DEPTH))
        except Error as error:
            log.debug(str(error))
            return set()

    def is_ancestor(self, older: str, newer: str) -> bool:
        """Return whether `newer` contains `older`. Beyond the end of a shallow clone's history, the remote is asked."""
        if older == newer:
            return True
        is_here = older in self._whole_commits or self.git.has_commit(older)
        if is_here and self.git.is_ancestor(older, newer):
            return True
        ends = (end for end in self.tree.shallow_ends() if self.git.is_ancestor(end, newer))
        return any(self._lies_beyond(end, older) for end in ends)

    def _lies_beyond(self, end: str, commit: str) -> bool:
        known = _Ancestry.of(self.tree)
        ancestors = known.ancestors.get(end, ())
        if commit in ancestors:
            return True
        if commit not in self._history(end):
            return False
        known._replace(ancestors={**known.ancestors, end: (*ancestors, commit)}).write(self.tree)
        return True

    def _has_whole_commit(self, commit: str) -> bool:
        """Return whether the clone has a commit with all its objects. A killed fetch can leave out its files."""
        flags = ("--quiet", "--objects", "--missing=allow-promisor")
        return self.git.has_commit(commit) and self.git.attempt("rev-list", *flags, commit, "--not", "HEAD", "--").ok

    def fetch(self, commit: str) -> None:
        """Bring a commit into the clone, if it is missing."""
        if commit not in self._whole_commits and not self._has_whole_commit(commit):
            self._fetch(commit)
        self._whole_commits.add(commit)

    def _fetch(self, commit: str) -> None:
        flags = []
        # A plain fetch stops where a shallow clone ends. Of an older commit, it would bring all history.
        ends = self.tree.shallow_ends()
        if ends and self._history(commit).isdisjoint(ends):
            flags.append("--depth=1")

        def fetch_from(remote: _Remote) -> Output:
            with log.step("Fetching", f"{commit[:12]} from {remote.name}"):
                return self.git.fetch(remote.name, [commit], flags)

        self._fetch_from_any_remote(f"the commit {commit}", fetch_from)

    def _refs(self, what: str, *arguments: str) -> dict[str, str]:
        self._require_online(what)
        with log.step_if_slow("Looking up", what):
            return self.git.remote_refs(self.remote.url, *arguments)

    @cached_property
    def _branches(self) -> dict[str, str]:
        return self._refs("the remote's list of branches", "--heads", "--", self.remote.name)

    def _fetch_ref(self, ref: str, refs: Mapping[str, str]) -> str:
        if ref not in refs:
            raise Error(
                f"{self.remote.url} has no {ref}", "Check the number, or name another repository with --remote."
            )
        self.fetch(refs[ref])
        return refs[ref]

    @cached_property
    def main(self) -> str:
        """The tip of the remote's main branch. Offline, it is the one that git has last seen."""
        if self.offline and (seen := self.git.commit_of(f"refs/remotes/{self.remote.name}/{_MAIN_BRANCH}")):
            return seen
        tip = self._fetch_ref(f"refs/heads/{_MAIN_BRANCH}", self._branches)
        if self.tree.is_upstream(self.remote):
            _Ancestry.of(self.tree)._replace(main_tips=(tip,)).write(self.tree)
        return tip

    def pull_request(self, number: int) -> str:
        """Return a pull request's last commit.

        ghstack keeps the author's own commits on `gh/USER/N/orig`, which lacks any that was added on GitHub.
        """
        ref = f"refs/pull/{number}/head"
        head = self._fetch_ref(ref, self._refs(ref, "--", self.remote.name, ref))
        for branch, commit in self._branches.items():
            if commit == head and (original := re.sub("/head$", "/orig", branch)) in self._branches:
                tip = self._fetch_ref(original, self._branches)
                if not self.git.changes(tip, head):
                    return tip
        return head

    def release_under(self, commit: str) -> str | None:
        """Return the release branch from which a commit has history that the main branch lacks."""
        version = self.git.read_files(commit, [VERSION_FILE]).get(VERSION_FILE, "")
        branch = f"release/{dotted(series_of(version))}"
        if f"refs/heads/{branch}" not in self._branches:
            return None
        shared = self.git.merge_base(commit, self._fetch_ref(f"refs/heads/{branch}", self._branches))
        if not shared or self.git.is_ancestor(shared, self.main):
            return None
        return branch


def is_review(git: Git, tip: str, base: str) -> bool:
    """Return whether a branch has commits that `checkout --pr` has brought. We run none of their code unasked."""
    if tip == base:
        return False
    committer = f"--committer=<{REVIEW_COMMITTER.format(number='[0-9]*')}>"
    return bool(git.ask("rev-list", "--max-count=1", "--basic-regexp", committer, tip, "--not", base, "--"))


# ---- Whose native changes are whose --------------------------------------------------


class NativeChanges(NamedTuple):
    """The native sources that differ from a build's commit."""

    own: Changes = {}  # noqa: RUF012
    others: Changes = {}  # which only upstream's commits have changed  # noqa: RUF012

    @staticmethod
    def since(tree: Tree, build: Build, head: str, at: str | None = None, base: str | None = None) -> NativeChanges:
        """Return the native changes of a branch that ends at `head`: in the commit or tree `at`, else in the files.

        The user's own work starts at `base`, else after upstream's commits.
        """
        changes = tree.native_changes(build.commit, at)
        if changes and not base and head != build.commit:
            base = tree.last_upstream_commit(build.commit, head)
        if not base or base == build.commit:
            return NativeChanges(changes)
        own = with_keys(tree.native_changes(base, at), changes)
        return NativeChanges(own, without_keys(changes, own))

    def with_own(self, changes: Changes) -> NativeChanges:
        return NativeChanges({**changes, **self.own}, without_keys(self.others, changes))


# ======================================================================================
# Placing files
# ======================================================================================


class WheelFile(NamedTuple):
    """A member of a cached wheel."""

    entry: Entry
    name: str
    fingerprint: Fingerprint


class OwnFile(NamedTuple):
    """A file whose content we make."""

    data: bytes
    mode: int = 0o666  # before the umask

    @property
    def fingerprint(self) -> Fingerprint:
        return Fingerprint(len(self.data), zlib.crc32(self.data))


class Symlink(NamedTuple):
    target: str
    is_folder: bool = False  # Windows has to be told

    @property
    def fingerprint(self) -> Fingerprint:
        return Fingerprint(SYMLINK_SIZE, zlib.crc32(os.fsencode(self.target)))


Item = WheelFile | OwnFile | Symlink  # something to put at a path


def is_stub(path: str) -> bool:
    return path.endswith(".pyi")


def has_fingerprint(path: str, fingerprint: Fingerprint) -> bool:
    """Return whether the file or symlink at that path has that content."""
    status = lstat(path)
    if status is None:
        return False
    if stat.S_ISLNK(status.st_mode):
        return Symlink(os.readlink(path)).fingerprint == fingerprint
    if not stat.S_ISREG(status.st_mode) or status.st_size != fingerprint.size:
        return False
    return crc_of(path) == fingerprint.crc


class _Inspection(NamedTuple):
    """What has become of the files that we placed."""

    intact: dict[str, PlacedFile]
    altered: list[str]
    missing: list[str]
    zeroed: list[str]  # with their size and time, but without their content
    shared: set[str]  # writable, and with more links than `Placer` gives such a file


def inspect_files(root: Path, placed: PlacedFiles, compare_content: bool = False) -> _Inspection:
    """Sort the placed files into intact, altered, missing and zeroed ones.

    Without `compare_content`, a file is read only if its size or time is not the recorded one.
    """
    scan = FolderScan(root)
    found = _Inspection(intact={}, altered=[], missing=[], zeroed=[], shared=set())
    for path, record in placed.items():
        status = scan.status(path)
        if status is None:
            found.missing.append(path)
            continue
        if status.st_nlink > 1 + is_stub(path) and status.st_mode & stat.S_IWUSR and HOST is not WINDOWS:
            found.shared.add(path)
        looks_unchanged = status.st_mtime_ns == record.mtime_ns and status.st_size == record.size
        if looks_unchanged and not compare_content:
            found.intact[path] = record
        elif has_fingerprint(join(root, path), record.fingerprint):
            found.intact[path] = record._replace(mtime_ns=status.st_mtime_ns)
        elif looks_unchanged and starts_with_zeros(join(root, path)):
            found.zeroed.append(path)
        else:
            found.altered.append(path)
    return found


class Placer:
    """Makes items in a folder, from which they are renamed into their places."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._can_link = True

    def place(self, item: Item, path: str) -> PlacedFile:
        """Make an item at that path of the folder, unless it has been unpacked there."""
        location = join(self.folder, path)
        if not lexists(location):
            make_parent(location)
            self._make(item, location)
        return PlacedFile(*item.fingerprint, os.lstat(location).st_mtime_ns)

    def _make(self, item: Item, path: str) -> None:
        if isinstance(item, OwnFile):
            write_new_file(path, [item.data], item.mode)
        elif isinstance(item, Symlink):
            remedy = "Use a file system that has symlinks. On Windows, turn on Developer Mode."
            with explaining_os_errors(f"cannot make a symlink to {item.target}", remedy):
                os.symlink(item.target, path, target_is_directory=item.is_folder)
        else:
            original = join(item.entry.files, item.name)
            if is_stub(path):  # only into the first tree; if it is regenerated there, the cache unpacks its own again
                may_link = os.stat(original).st_nlink == 1
            else:
                may_link = not is_text(path, first_bytes(original))
            if not may_link or not self._try_link(original, path):
                shutil.copy(original, path)

    def _try_link(self, original: str, path: str) -> bool:
        if not self._can_link:
            return False
        try:
            if not is_stub(path):
                make_read_only(original)
            os.link(original, path)
        except OSError as error:
            if error.errno in (errno.EEXIST, errno.ENOENT, errno.ENOSPC):
                raise
            if error.errno != errno.EMLINK:  # which concerns only this file
                self._can_link = False
                log.warn(
                    f"cannot hard-link from the cache ({error.strerror}), so files are copied; "
                    "set NIGHTLY_CACHE_DIR to a folder on the checkout's file system to save time and space"
                )
            return False
        return True


# ======================================================================================
# Venvs
# ======================================================================================

# ---- Interpreters --------------------------------------------------------------------

# Another interpreter runs this, with our copy of `packaging`.
_PROBE = """
import importlib, json, os, sys, sysconfig
if sys.version_info < (3, 10):
    sys.exit("it is Python %d.%d.%d, and 3.10 or newer is needed" % sys.version_info[:3])
sys.path.append(sys.argv[1])
tags = importlib.import_module(sys.argv[2] + ".tags")
markers = importlib.import_module(sys.argv[2] + ".markers")
executable = getattr(sys, "_base_executable", sys.executable)
names = [str(tag) for tag in tags.sys_tags()]
config = sysconfig.get_config_vars("Py_GIL_DISABLED", "WHEEL_PKG_DIR")
print(json.dumps([executable, names, markers.default_environment(), os.path.dirname(os.__file__), *config]))
"""


_ORDINARY_ABI = r"-(?P<abi>cp[0-9]+)-"
_VERSIONED_PLATFORM = r"(?P<kind>manylinux|musllinux|macosx)_(?P<version>[0-9]+_[0-9]+)_(?P<machine>\w+)"
_PLATFORM_NAMES = {"manylinux": "glibc", "musllinux": "musl", "macosx": "macOS"}


class Python(NamedTuple):
    """An interpreter, and the wheels that it takes."""

    executable: str  # outside any venv
    tags: Sequence[str]  # best first
    markers: Markers
    pip_wheel: str | None = None  # that came with it

    def __str__(self) -> str:
        return f"Python {self.version} ({self.tags[0]})"

    @property
    def version(self) -> str:
        return self.markers["python_full_version"]

    @property
    def short_version(self) -> str:
        """The minor version, such as 3.13, or 3.13t if it is free-threaded."""
        _, abi, _ = self.tags[0].split("-")
        if abi.rstrip("d").endswith("t"):
            return self.markers["python_version"] + "t"
        return self.markers["python_version"]

    @property
    def system(self) -> System:
        return System.of(self.markers["sys_platform"])

    @property
    def site_packages(self) -> str:
        """The folder in which a venv of this Python will keep its packages."""
        return HOST.site_packages.replace("*", f"python{self.short_version}")

    def _rank_of(self, wheel_tag: str) -> int | None:
        """Return how well a wheel's tag fits this Python: higher for a better fit, and None for no fit."""
        from packaging.tags import parse_tag

        names = map(str, parse_tag(wheel_tag))
        return max((-self.tags.index(name) for name in names if name in self.tags), default=None)

    def best_wheels(self, wheels: Iterable[Wheel]) -> list[Wheel]:
        """Return the best-fitting wheel of each version, newest first."""
        wheels = list(wheels)
        ranks = {tag: self._rank_of(tag) for tag in {wheel.tag for wheel in wheels}}
        fitting = [wheel for wheel in wheels if ranks[wheel.tag] is not None]
        fitting.sort(key=lambda wheel: (ranks[wheel.tag], wheel.build_tag), reverse=True)
        by_version = grouped((wheel.version, wheel) for wheel in fitting)
        return [by_version[version][0] for version in newest_first(by_version)]

    def require_wheel(self, what: str, wheels: Sequence[Wheel]) -> Wheel:
        """Return the best of the wheels. If none fits this Python, raise an error that says what would."""
        if fitting := self.best_wheels(wheels):
            return fitting[0]
        if ours := re.search(_VERSIONED_PLATFORM, " ".join(self.tags)):
            theirs = re.finditer(_VERSIONED_PLATFORM, " ".join(wheel.tag for wheel in wheels))
            comparable = [match for match in theirs if match.group("kind", "machine") == ours.group("kind", "machine")]
            needed = min((numbers_in(match["version"]) for match in comparable), default=())
            found = numbers_in(ours["version"])
            if needed > found:
                raise Error(
                    f"this system is too old for {what}: the wheels need {_PLATFORM_NAMES[ours['kind']]} "
                    f"{dotted(needed)} or newer, and it has {dotted(found)}",
                    "Work on a newer system or in a container, or choose an older build with --wheel.",
                )
        platforms: dict[str, set[str]] = {}
        for wheel in wheels:
            python, abi, platform = wheel.tag.split("-")
            if abi == "none":
                abi = python
            platforms.setdefault(platform, set()).add(abi)
        cause = f"no wheel of {what} fits {self}. There are wheels for:"
        for platform, abis in sorted(platforms.items()):
            cause += f"\n  {platform}: {listed(sorted(abis), 20)}"
        raise Error(cause, "Use one of those Pythons with --python (and --fresh, if the venv exists).")

    @staticmethod
    def probe(executable: str | Path) -> Python:
        # This is the usual case, and a child costs 80 ms.
        if realpath(executable) == realpath(sys.executable):
            return Python.running()
        import packaging

        module = packaging.__name__  # pip's copy has a longer one
        import_root = Path(packaging.__file__).parents[module.count(".") + 1]
        command = [executable, "-I", "-S", "-c", _PROBE, import_root, module]
        output = run_child(command, timeout=60, log_output=False, own_group=True, output_limit=MB)
        for answer in re.findall(r'(?m)^\[".*', output.text):
            with suppress(ValueError, TypeError, LookupError):
                python = _probed_python(*json.loads(answer))
                log.debug(f"{executable} is {python}")
                return python
        raise Error(f"{executable} is not a usable Python:{output.tail[:2000]}", "Name another with --python.")

    @staticmethod
    def running() -> Python:
        """Return what `_PROBE` would tell of this Python."""
        import sysconfig

        from packaging import markers, tags

        return _probed_python(
            getattr(sys, "_base_executable", sys.executable),
            list(map(str, tags.sys_tags())),
            markers.default_environment(),
            dirname(os.__file__),
            *sysconfig.get_config_vars("Py_GIL_DISABLED", "WHEEL_PKG_DIR"),
        )


def _probed_python(
    executable: str, tags: list[str], markers: Any, standard_library: str, is_free_threaded: bool, wheel_folder: str
) -> Python:
    if is_free_threaded:  # which `packaging` before 24.0 takes for an ordinary Python
        tags = [re.sub(_ORDINARY_ABI, r"-\g<abi>t-", tag) for tag in tags if "-abi3-" not in tag]
    pip_wheel = pip_wheel_in(standard_library, wheel_folder)
    return Python(executable, decode(tags, tuple[str, ...]), decode(markers, Markers), pip_wheel)


# ---- Installed packages --------------------------------------------------------------

# A package says whose it is, by INSTALLER and REQUESTED. Any install by the user rewrites those.
Mark = Literal[
    "users",
    "adjusted",  # the user's, at a version that a build made us choose
    "requested",  # ours: pip, a tool, a companion, or what --with names
    "requirement",  # ours, for as long as something needs it
]
_INSTALLER_NAME = "nightly.py"  # of a checkout's registration
_INSTALLERS_OF_MARKS: Mapping[Mark, str] = {
    "users": "pip",
    "adjusted": "nightly.py (the user's package)",
    "requested": "nightly.py (its own package)",
    "requirement": "nightly.py (its own package)",
}
_DIST_SUFFIXES = (".dist-info", ".egg-info", ".egg-link")
_OwnFiles = dict[str, OwnFile]  # by path in the venv


class _RecordRow(NamedTuple):
    hash: str = ""
    size: str = ""


class Dist(NamedTuple):
    """An installed distribution."""

    venv_path: Path
    info: Path  # its .dist-info, .egg-info or .egg-link

    @property
    def _name_and_version(self) -> Sequence[str]:
        # An egg-link's name keeps its dashes, and has no version.
        if self.info.suffix == ".egg-link":
            return [self.info.stem, ""]
        return [*self.info.stem.split("-"), ""]

    @property
    def name(self) -> str:
        return canonical(self._name_and_version[0])

    @property
    def version(self) -> str:
        return self._name_and_version[1]

    def __str__(self) -> str:
        return f"{self.name} {self.version}".strip()

    @property
    def own_folder(self) -> str:
        """The path of `info`, relative to the venv."""
        return self.info.relative_to(self.venv_path).as_posix()

    def read(self, name: str) -> str:
        return read_text(self.info / name)

    @property
    def metadata(self) -> Metadata:
        return Metadata(self.read("METADATA"))

    @property
    def editable_source(self) -> Path | None:
        """The folder that the package is an editable install of, if it is one."""
        if self.info.suffix == ".egg-link":
            return self.info.parent / read_text(self.info).partition("\n")[0].strip()
        try:
            origin = json.loads(self.read("direct_url.json"))
            if not origin["dir_info"]["editable"]:
                return None
            return path_of(checked(origin["url"], str))
        except (ValueError, KeyError, TypeError):
            return None

    @property
    def was_built_here(self) -> bool:
        """Whether the package was installed from a folder, and not from an index or an archive."""
        return self.info.suffix == ".egg-link" or '"dir_info"' in self.read("direct_url.json")

    @property
    def origin(self) -> str | None:
        """The sign that no index has the package: the file or folder that it came from, or a local build's version."""
        if self.info.is_dir() and local_part(self.version) and not Variant.of_version(self.version):
            return self.read("direct_url.json") or self.version
        return self.read("direct_url.json") or None

    @property
    def is_checkout(self) -> bool:
        """Whether the package is the registration of a checkout."""
        return self.read("INSTALLER").strip() == _INSTALLER_NAME

    @property
    def mark(self) -> Mark:
        installer = self.read("INSTALLER").strip()
        if installer == _INSTALLERS_OF_MARKS["adjusted"]:
            return "adjusted"
        if installer != _INSTALLERS_OF_MARKS["requirement"]:
            return "users"
        if (self.info / "REQUESTED").exists():
            return "requested"
        return "requirement"

    @property
    def is_ours(self) -> bool:
        return self.mark in ("requested", "requirement")

    @property
    def is_editable(self) -> bool:
        return self.editable_source is not None

    @property
    def is_users_editable(self) -> bool:
        return self.is_editable and not self.is_checkout

    @property
    def is_empty(self) -> bool:
        """Whether the .dist-info is empty, as a killed installer can leave it."""
        return self.info.is_dir() and not os.listdir(self.info)

    @property
    def is_whole(self) -> bool:
        """Whether the installer has finished writing the package's METADATA and RECORD."""
        if self.info.suffix != ".dist-info":
            return True
        statuses = [lstat(self.info / name) for name in ("METADATA", "RECORD")]
        return all(status and status.st_size for status in statuses)

    def _record(self) -> dict[str, _RecordRow]:
        """Return the rows of the package's RECORD, by path in the venv. Paths that lead elsewhere are left out."""
        import csv

        site = self.info.parent.relative_to(self.venv_path).as_posix()
        lines = [line for line in self.read("RECORD").splitlines() if line and "\0" not in line]
        rows = {}
        with suppress(csv.Error):
            for name, *details in csv.reader(lines):
                path = normpath(f"{site}/{name}").replace(os.sep, "/")
                if not path.startswith(".."):
                    rows[path] = _RecordRow(*details[:2])
        return rows

    def recorded_paths(self) -> set[str]:
        return set(self._record())

    def files(self) -> list[str]:
        """Return the package's files that exist, relative to the venv."""
        scan = FolderScan(self.venv_path)
        paths = self.recorded_paths().union(scan.occupants(self.own_folder))
        return sorted(filter(scan.has_file, paths))

    def has_all_files(self) -> bool:
        paths = [path for path in self.recorded_paths() if not path.endswith(".pyc")]
        return all(lexists(join(self.venv_path, path)) for path in paths)

    def has_altered(self, paths: Collection[str]) -> bool:
        """Return whether any of those files has another hash than RECORD gives."""
        if not paths:
            return False
        hashes = {path: row.hash for path, row in self._record().items() if row.hash and path in paths}
        return any(recorded != _record_hash(sha256_of(self.venv_path / path)) for path, recorded in hashes.items())

    def has_zeroed_files(self) -> bool:
        """Return whether any of the package's files has turned to zeros. Other changes are the user's business."""
        zeroed = [path for path in self.files() if starts_with_zeros(join(self.venv_path, path))]
        return "\0" in self.read("RECORD") or self.has_altered(zeroed)

    def has_altered_shared_library(self) -> bool:
        """Return whether a hard-linked library of the package has been altered.

        root can write through a hard link in any venv, although the file is read-only.
        """
        installed_at = modified_at(self.info / "RECORD")
        suspects = []
        for path, row in self._record().items():
            status = COMPILED_FILE.search(path) and lstat(join(self.venv_path, path))
            if (
                status
                and status.st_nlink > 1
                and (status.st_mtime_ns > installed_at or str(status.st_size) != row.size)
            ):
                suspects.append(path)
        return self.has_altered(suspects)

    def write_mark(self, mark: Mark) -> None:
        """Say whose the package is, in new files: the old ones are hard links into our snapshot."""
        if self.mark == mark or self.info.suffix != ".dist-info" or not self.is_whole:
            return
        installer, requested, record = (f"{self.own_folder}/{name}" for name in ("INSTALLER", "REQUESTED", "RECORD"))
        files = {installer: OwnFile(f"{_INSTALLERS_OF_MARKS[mark]}\n".encode())}
        if mark == "requirement":
            remove(self.venv_path / requested)
        else:
            files[requested] = OwnFile(b"")
        rewritten = tuple(f"{self.info.name}/{name_of(path)}," for path in (installer, requested, record))
        other_rows = [row + "\n" for row in self.read("RECORD").splitlines() if not row.startswith(rewritten)]
        for path, file in files.items():
            write_atomically(self.venv_path / path, file.data.decode())
        text = "".join(other_rows) + _record_text(parent_of(self.own_folder), record, files)
        write_atomically(self.venv_path / record, text)

    def pin_of(self, name: str) -> str | None:
        """Return the exact version of another package that this one requires, if it pins one."""
        texts = [text for text in self.metadata.values("Requires-Dist") if leading_name(text) == name]
        return first(filter(None, map(pinned_version, map(parse_requirement, texts))))


Dists = Mapping[str, Dist]  # by name


def _record_hash(hasher: hashlib._Hash) -> str:
    """Return a hash as RECORD writes it."""
    import base64

    return "sha256=" + base64.urlsafe_b64encode(hasher.digest()).decode().rstrip("=")


def files_of(dists: Iterable[Dist]) -> set[str]:
    return {path for dist in dists for path in dist.files()}


# ---- The venv ------------------------------------------------------------------------

_VERSION_IN_VENV_CONFIG = r"(?m)^version(?:_info)? *= *(\d+(?:\.\d+){1,2})"
_ACTIVATION_SUFFIXES = {"fish": ".fish", "csh": ".csh", "tcsh": ".csh"}


class Venv(NamedTuple):
    path: Path
    system: System = HOST

    @property
    def scripts(self) -> Path:
        return self.path / self.system.scripts

    @property
    def python(self) -> Path:
        return self.scripts / f"python{self.system.exe_suffix}"

    @property
    def pip_config(self) -> Path:
        return self.path / self.system.pip_file

    @property
    def site(self) -> Path:
        """The venv's site-packages folder."""
        found = self.path.glob(self.system.site_packages)
        return max(found, default=self.path / "site-packages")

    @property
    def relative_site(self) -> str:
        return self.site.relative_to(self.path).as_posix()

    @property
    def exists(self) -> bool:
        return (self.path / "pyvenv.cfg").is_file()

    @property
    def is_whole(self) -> bool:
        return self.exists and self.python.exists() and self.site.is_dir()

    @property
    def was_made_by_us(self) -> bool:
        return MADE_BY_US in read_text(self.path / ".gitignore")

    @property
    def is_running_us(self) -> bool:
        return Path(sys.prefix).resolve().is_relative_to(self.path)

    def read_pip_config(self) -> bytes:
        if starts_with_zeros(self.pip_config):
            return b""
        return read_bytes(self.pip_config)

    def zeroed_settings(self) -> list[str]:
        """Return the names of the files that we write at the venv's top, and that have turned to zeros."""
        paths = [self.pip_config, self.path / CONSTRAINTS_FILE, self.path / ".gitignore"]
        return [path.name for path in paths if starts_with_zeros(path)]

    def require_deletable(self, tree: Tree) -> None:
        if self.is_running_us:
            raise Error(
                f"nightly.py is running from {self.path}",
                "Run `deactivate`, and then the same command with another Python.",
            )
        if tree.root.is_relative_to(self.path):
            raise Error(f"the venv {self.path} holds the checkout", "Choose another folder with -p.")
        # `pip install -e git+URL` puts them there.
        if clones := [path.parent for pattern in ("*/.git", "src/*/.git") for path in self.path.glob(pattern)]:
            raise Error(
                f"deleting the venv would delete the git clone {listed(clones)}",
                "Move that out of the venv, or delete it yourself.",
            )

    def activation_command(self) -> str:
        """Return the command that activates the venv in the user's shell. Neither cmd.exe nor PowerShell sets SHELL."""
        shell = Path(variable("SHELL") or "").stem.lower()
        script = self.scripts / f"activate{_ACTIVATION_SUFFIXES.get(shell, '')}"
        quoted = str(self.scripts / "Activate.ps1").replace("'", "''")
        if shell in ("pwsh", "powershell"):
            return f"& '{quoted}'"
        if shell or self.system is not WINDOWS:
            return f"source {shlex.quote(script.as_posix())}"
        return f"& '{quoted}' in PowerShell, or \"{script}.bat\" in cmd.exe"

    def activated(self) -> dict[str, str]:
        """Return the environment variables that activate this venv.

        The venv that is active now is taken off PATH, because a program that only it has may import another tree.
        """
        folders = os.environ.get("PATH", os.defpath).split(os.pathsep)
        if active := variable("VIRTUAL_ENV"):
            folders = [folder for folder in folders if Path(folder) != Venv(Path(active)).scripts]
        path = os.pathsep.join([str(self.scripts), *folders])
        return {"PATH": path, "VIRTUAL_ENV": str(self.path)}

    def dists(self) -> list[Dist]:
        return [Dist(self.path, path) for path in sorted(self.site.glob("*")) if path.name.endswith(_DIST_SUFFIXES)]

    def dists_by_name(self) -> Dists:
        return {dist.name: dist for dist in self.dists() if not dist.is_empty}

    def state(self) -> str:
        """Return a hash that changes with the venv's packages and interpreter. It is far quicker than checking them."""
        interpreter = realpath(self.python)
        facts: list[object] = [interpreter, os.stat(interpreter).st_mtime_ns]
        facts += [(dist.info.name, dist.is_whole) for dist in self.dists()]
        return short_hash(json.dumps(facts))

    @property
    def python_version(self) -> str | None:
        """The version of Python that the venv was made with."""
        return first(re.findall(_VERSION_IN_VENV_CONFIG, read_text(self.path / "pyvenv.cfg")))

    def upgraded_from(self, python: Python) -> str | None:
        """Return the version that the venv was made with, if its interpreter is now of another minor version."""
        made_with = self.python_version
        if made_with and series_of(made_with) != series_of(python.version):
            return made_with
        return None

    def checkouts(self) -> Dists:
        """Return the registrations of the checkouts that use this venv."""
        return {dist.name: dist for dist in self.dists() if dist.is_checkout}

    def shadowing_installs(self, tree: Tree) -> _ShadowingInstalls:
        package = f"{self.relative_site}/{tree.project.package}"
        package_files = FolderScan(self.path).occupants(package)
        dists = []
        for dist in self.dists():
            is_another_copy = tree.project.includes(dist.name) and dist.editable_source != tree.source
            if is_another_copy or (package_files and f"{package}/__init__.py" in dist.recorded_paths()):
                dists.append(dist)
        return _ShadowingInstalls(dists, files_of(dists).union(package_files))

    def choose_python(self, requested: str | None, fresh: bool) -> Python:
        """Return the venv's interpreter, or the one to make the venv with."""
        if not self.is_whole or (fresh and requested):
            return Python.probe(requested or sys.executable)
        try:
            python = Python.probe(self.python)
        except Error as error:
            if fresh:
                return Python.running()
            raise Error(str(error), "The venv is broken: add --fresh to rebuild it.") from None
        if not fresh and (old_version := self.upgraded_from(python)):
            raise Error(
                f"the venv {self.path} was made for Python {old_version}, and its interpreter is now {python.version}",
                "Add --fresh to rebuild it.",
            )
        if requested:
            other = Python.probe(requested)
            if str(other) != str(python):
                raise Error(
                    f"the venv {self.path} has {python}, but --python is {other}",
                    "Add --fresh to rebuild it, or choose another folder with -p.",
                )
        # Before 3.11, a venv's interpreter gives itself as its base.
        if Path(python.executable).is_relative_to(self.path):
            return python._replace(executable=realpath(python.executable))
        return python

    def constraint_files(
        self, old_config: bytes, pins: Mapping[str, str], settings: PipSettings
    ) -> dict[str, OwnFile | None]:
        """Return the venv's constraints file, and its pip.conf if that changes. None stands for a file to remove."""
        files: dict[str, OwnFile | None] = {CONSTRAINTS_FILE: None}
        text = without_our_constraint(decode_exactly(old_config))
        if pins:
            files[CONSTRAINTS_FILE] = OwnFile(constraints_text(pins, settings).encode())
            text = with_our_constraint(text, self.path)
        config = encode_exactly(text)
        if config == old_config or b"\0" in old_config:  # pip itself cannot read UTF-16
            return files
        if not config:
            files[self.pip_config.name] = None
        elif old_config:
            mode = stat.S_IMODE(self.pip_config.stat().st_mode)  # it may be private, for a password
            files[self.pip_config.name] = OwnFile(config, mode)
        else:
            files[self.pip_config.name] = OwnFile(config)
        return files

    def locked(self, wait: bool) -> Lock:
        return CACHE.lock(f"venv-{short_hash(str(self.path))}").acquire(self.path, wait)


class _ShadowingInstalls(NamedTuple):
    """What a venv would import in place of a checkout."""

    dists: Sequence[Dist]
    files: Collection[str]


# ---- Checking requirements -----------------------------------------------------------


def readable_requirements(
    package: _Package | WheelInfo | None, markers: Markers, extras: Collection[str] = ()
) -> list[Requirement]:
    """Return the requirements of a package that is not ours.

    Old metadata that only installers understand counts as requiring nothing.
    """
    with suppress(Error):
        if package:
            return package.metadata.requirements(markers, extras)
    return []


def editable_for(name: str, packages: Packages) -> _Package | None:
    """Return the user's own editable install of that package's source. It meets any requirement on the package."""
    candidates = (packages.get(name), packages.get(SOURCE_NAMES.get(name, name)))
    return first(package for package in candidates if package and package.is_users_editable)


def package_for(requirement: Requirement, packages: Packages) -> _Package | None:
    """Return the package that meets a requirement."""
    package = packages.get(required_name(requirement))
    if package and accepts(requirement, package.version):
        return package
    return None


def unmet_at_any_depth(wanted: Iterable[str], packages: Packages, markers: Markers) -> list[Requirement]:
    """Return the requirements, direct or not, whose own package is absent or has another version.

    Of a checkout, only what its extras add counts, or torchvision's pin on yesterday's torch would hold PyTorch back.
    """

    def needs_of(requirement: Requirement) -> list[Requirement]:
        package = package_for(requirement, packages)
        if package is None:
            return []
        left_out = []
        if project_named(required_name(requirement)) and package.is_editable:
            left_out = list(map(str, readable_requirements(package, markers)))
        return [one for one in readable_requirements(package, markers, requirement.extras) if str(one) not in left_out]

    found = reachable(map(parse_requirement, wanted), needs_of)
    return [one for one in found if not package_for(one, packages) and not editable_for(required_name(one), packages)]


def unmet_requirements(wanted: Iterable[str], packages: Packages, markers: Markers) -> list[str]:
    """Return the wanted requirements that are unmet, at any depth. This saves starting an installer."""
    return [text for text in wanted if unmet_at_any_depth([text], packages, markers)]


def reachable_names(wanted: Iterable[str], packages: Packages, markers: Markers) -> set[str]:
    """Return the names of those requirements, and of all that the packages need for them in turn."""

    def needs_of(requirement: Requirement) -> list[Requirement]:
        return readable_requirements(packages.get(required_name(requirement)), markers, requirement.extras)

    return set(map(required_name, reachable(map(parse_requirement, wanted), needs_of)))


def broken_dists(dists: Dists, wanted: Iterable[str], markers: Markers, compare_content: bool) -> list[Dist]:
    """Return the needed packages that an installer takes for installed, although they are incomplete or damaged."""

    def is_broken(dist: Dist) -> bool:
        if dist.is_checkout or dist.was_built_here:
            return False
        is_complete = dist.is_whole and dist.has_all_files()
        return not is_complete or dist.has_zeroed_files() or dist.has_altered_shared_library()

    suspects = [dist for dist in dists.values() if compare_content or not dist.is_whole]
    if not suspects:
        return []
    needed = reachable_names(["pip", *wanted], dists, markers)
    return [dist for dist in suspects if dist.name in needed and is_broken(dist)]


# ---- Scripts -------------------------------------------------------------------------

_ENTRY_POINT = r"""(?x)
    (?P<script> \w [\w.+-]* ) \s* = \s*
    (?P<module> [\w.]+ ) \s* : \s*
    (?P<function> (?P<imported> \w+ ) [\w.]* )
    \s* ( \[.*\] )?    # extras
"""
_VENVS_OWN_SCRIPT = r"(?i)pythonw?[0-9.]*|activate(\..*)?"
_SCRIPT_CODE = """\
import sys
from {module} import {imported}
if __name__ == "__main__":
    sys.exit({function}())
"""
# Both sh and Python can run these lines.
_LONG_SHEBANG = """\
#!/bin/sh
'''exec' '{python}' "$0" "$@"
' '''
"""
_LONGEST_SHEBANG = 120


def _declared_scripts(entry_points: str) -> dict[str, str]:
    """Return the name and the code of each script that a wheel declares."""
    scripts = {}
    section = None
    for line in content_lines(entry_points):
        if line.startswith("["):
            section = line.strip("[] ")
        elif section in ("console_scripts", "gui_scripts"):
            match = re.fullmatch(_ENTRY_POINT, line)
            if not match or re.fullmatch(_VENVS_OWN_SCRIPT, match["script"]):
                raise Error(f"the wheel declares a script that cannot be installed: {line!r}", ANOTHER_BUILD_ADVICE)
            scripts[match["script"]] = _SCRIPT_CODE.format_map(match.groupdict())
    return scripts


def _shebang(python: str) -> str:
    """Return a shebang for that Python. It goes through sh if the path has spaces, or is too long for a plain one."""
    if len(os.fsencode(python)) < _LONGEST_SHEBANG and not re.search(r"\s", python):
        return f"#!{python}\n"
    escaped = python.replace("'", "'\"'\"'").replace("\\", "'\\\\'")
    return _LONG_SHEBANG.format(python=escaped)


def _windows_script(venv: Venv, code: str) -> bytes:
    """Return a script as pip makes one on Windows: a launcher program, a shebang and a zip."""
    import zipfile

    name = "pip/_vendor/distlib/t64.exe"
    if variable("PROCESSOR_ARCHITECTURE") == "ARM64":
        name = "pip/_vendor/distlib/t64-arm.exe"
    if (venv.site / name).exists():
        launcher = (venv.site / name).read_bytes()
    elif wheel := bundled_pip():
        launcher = zipfile.Path(wheel, name).read_bytes()
    else:
        raise Error("found no pip, whose launcher makes scripts run on Windows", "Run `python -m ensurepip`.")
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo("__main__.py"), code)
    return launcher + f'#!"{venv.python}"\n'.encode() + buffer.getvalue()


def _script_files(venv: Venv, scripts: Mapping[str, str]) -> _OwnFiles:
    """Return a program file, by its path in the venv, for each script's name and code."""
    files = {}
    for name, code in scripts.items():
        path = f"{venv.system.scripts}/{name}{venv.system.exe_suffix}"
        if venv.system is WINDOWS:
            files[path] = OwnFile(_windows_script(venv, code))
        else:
            files[path] = OwnFile(os.fsencode(_shebang(str(venv.python)) + code), mode=0o777)
    return files


# ---- Registering a checkout in a venv ------------------------------------------------

_NESTED_FILE = r"(-[cr]|--constraint|--requirement)[ =]*(?P<path>\S+)"


HIDES_CHECKOUT = "NIGHTLY_IS_INSTALLING"  # a variable: an installer must import nothing of the checkout
SILENCES_IMPORT = "NIGHTLY_HAS_WARNED"  # a variable, so that child processes do not repeat a warning
IMPORT_NOTES_FILE = "import.json"
# Python runs this module at its start. It does nothing more until the package is imported.
_IMPORT_HOOK = '''\
"""Imports {package} from its checkout. Written by nightly.py; `nightly.py clean` takes it away."""
import os
import sys

SOURCE = {source!a}
GIT_DIR = {git_dir!a}
PACKAGES = {packages!a}


def read(path, last=None):
    try:
        with open(path, "rb") as file:
            if last:
                file.seek(max(os.path.getsize(path) - last, 0))
            return file.read()
    except OSError:
        return b""


def has_left(heads):
    """Return whether HEAD has done more than gain commits since it was at one of those."""
    moves = [line.partition(b" ")[2] for line in read(GIT_DIR + "/logs/HEAD", last=100_000).splitlines()[::-1]]
    if os.path.isdir(GIT_DIR + "/reftable"):
        import shutil, subprocess
        if shutil.which("git"):
            command = ["git", "--git-dir", GIT_DIR, "reflog", "-500", "--format=%H%x09%gs"]
            moves = subprocess.run(command, capture_output=True).stdout.splitlines()
    for move, earlier in zip(moves, [*moves[1:], b""]):
        if move[:40].decode("latin-1") in heads:
            return False
        adds_commit = move.partition(b"\\t")[2].startswith((b"commit:", b"commit (amend)", b"cherry-pick", b"revert"))
        if not adds_commit and move[:40] != earlier[:40]:
            return True
    return False


def prepare(is_registered):
    """Name the folders for compiled code, and return any warning."""
    import json, zlib

    try:
        notes = json.loads(read(GIT_DIR + {notes!a}))
    except ValueError:
        return None
    if notes["format"] != 1:
        return None
    headers = 0
    for path in notes["edited_headers"]:
        headers = zlib.crc32(os.fsencode(path) + read(SOURCE + "/" + path), headers)
    for name, folder in notes["caches"].items():
        os.environ.setdefault(name, "%s-%08x" % (folder, headers))
    if not is_registered:
        return "the other {package} that was installed in this venv is not used; run `nightly.py {sync}`"
    if has_left(notes["heads"]):
        return "HEAD has moved, and the binaries may no longer fit it; run `nightly.py {sync}`"
    changed = [path for path, (_, crc) in notes["built"].items() if zlib.crc32(read(SOURCE + "/" + path)) != crc]
    for path in [*changed, *notes["unbuilt"]]:
        return "your changes to %s are not compiled; run `nightly.py build`" % path


class CheckoutFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name not in PACKAGES:
            return None
        from importlib.machinery import PathFinder

        site = os.path.dirname(__file__)
        is_registered = os.path.exists(site + {path_file!a})
        # An installer has taken the registration away. Only a wheel that it put in its place is overruled.
        if not is_registered and not os.path.exists("%s/%s/__init__.py" % (site, PACKAGES[0])):
            return None
        if name == PACKAGES[0] and (warning := prepare(is_registered)) and not os.environ.get({silencer!a}):
            os.environ[{silencer!a}] = "1"
            print("nightly.py: warning:", warning, file=sys.stderr)
        return PathFinder.find_spec(name, [SOURCE])


if os.environ.get({hider!a}):
    sys.path[:] = [folder for folder in sys.path if folder != SOURCE]
else:
    sys.meta_path.insert(0, CheckoutFinder)
'''


def import_hook_paths(project: Project, site: str) -> tuple[str, str]:
    """Return the hook's module, and the .pth that loads it after the checkout's own has been read."""
    name = project.name.replace("-", "_")
    return f"{site}/_nightly_{name}.py", f"{site}/nightly-{name}_hook.pth"


def _import_hook_files(tree: Tree, site: str, path_file: str) -> _OwnFiles:
    project = tree.project
    module, loader = import_hook_paths(project, site)
    code = _IMPORT_HOOK.format(
        package=project.package,
        packages=(project.package, *project.other_packages),
        source=str(tree.source),
        git_dir=str(tree.git_dir),
        notes=f"/{OUR_FOLDER}/{IMPORT_NOTES_FILE}",
        path_file=f"/{name_of(path_file)}",
        sync=project.sync_command,
        silencer=SILENCES_IMPORT,
        hider=HIDES_CHECKOUT,
    )
    return {module: OwnFile(code.encode()), loader: OwnFile(f"import {Path(module).stem}\n".encode())}


class Registration(NamedTuple):
    """What a venv is told of a wheel whose files are in a checkout."""

    name: str
    version: str
    metadata_text: str
    entry_points: str = ""
    copied_texts: Mapping[str, str] = {}  # other files of the wheel's .dist-info
    is_editable: bool = True
    is_users_editable: bool = False

    @property
    def metadata(self) -> Metadata:
        return Metadata(self.metadata_text)

    @staticmethod
    def of_build(
        project: Project,
        cached: CachedBuild,
        requirements: Sequence[str],
        editables: Mapping[str, str],
    ) -> list[Registration]:
        """Return a build's registrations, the project's own first.

        The others keep an installer from bringing a part that is in the tree.
        """

        def loosened(text: str) -> list[str]:
            """Return the lines that replace a requirement, without its pin if the package is an editable install.

            Otherwise the next `pip install` would replace that install, or fail once its checkout has moved on.
            """
            name = leading_name(text)
            pin, semicolon, marker = text.partition(";")
            if name not in editables:
                return [text]
            loose = f"{editables[name]}{semicolon}{marker}"
            if project_named(name):  # `status` still has to know which build goes with this one
                return [loose, f"{pin}; extra == 'exact'"]
            return [loose]

        main, *parts = cached.entries
        version = cached.build.registered_version
        required = [line for text in main.metadata.values("Requires-Dist") for line in loosened(text)]
        if project.split_into:
            # Its other wheels belong to it, so what they require is required in their place.
            required = list(requirements)
            parts = []
        texts = main.texts
        own = Registration(
            name=project.name,
            version=version,
            metadata_text=main.metadata.rewritten(
                {"Name": [project.name], "Version": [version], "Requires-Dist": required}
            ),
            entry_points="\n".join(entry.texts.get("entry_points.txt", "") for entry in cached.entries),
            copied_texts=with_keys(texts, ["WHEEL", "top_level.txt"]),
        )
        return [
            own,
            *(Registration(part.wheel.name, part.wheel.version, part.texts["METADATA"]) for part in parts),
        ]

    def files(self, tree: Tree, venv: Venv, site: str) -> _OwnFiles:
        """Return the files, relative to the venv, that make the tree an installed distribution."""
        name = self.name.replace("-", "_")
        info = f"{site}/{name}-{self.version}.dist-info"
        origin = {"url": tree.source.as_uri(), "dir_info": {"editable": True}}
        texts = {
            **self.copied_texts,
            "METADATA": self.metadata_text,
            "entry_points.txt": self.entry_points,
            "direct_url.json": json.dumps(origin),
            "INSTALLER": f"{_INSTALLER_NAME}\n",
        }
        files = {f"{info}/{file}": OwnFile(text.encode()) for file, text in texts.items()}
        unrecorded = {}  # these outlast an installer that replaces the registration
        if self.name == tree.project.name:
            path_file = f"{site}/nightly-{name}.pth"
            files[path_file] = OwnFile(_path_file_text(tree.source).encode())
            unrecorded = _import_hook_files(tree, site, path_file)
        files.update(_script_files(venv, _declared_scripts(self.entry_points)))
        record_path = f"{info}/RECORD"
        files[record_path] = OwnFile(_record_text(site, record_path, files).encode())
        return files | unrecorded


_Package = Dist | Registration  # a distribution that a venv has, or will have
Packages = Mapping[str, _Package]  # by name


def _path_file_text(folder: Path) -> str:
    """Return the text of a .pth file that puts a folder on sys.path.

    Python reads a .pth in the locale's encoding, so only ASCII is safe. Type checkers need the plain form.
    """
    if str(folder).isascii():
        return f"{folder}\n"
    return f"import sys; sys.path.append({str(folder)!a})\n"


def _record_text(site: str, record_path: str, files: _OwnFiles) -> str:
    """Return the text of a RECORD for those files, whose paths are relative to the venv."""
    import csv

    def from_site(path: str) -> str:
        return relpath(path, site).replace(os.sep, "/")

    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for path, file in files.items():
        writer.writerow([from_site(path), _record_hash(hashlib.sha256(file.data)), len(file.data)])
    writer.writerow([from_site(record_path), "", ""])
    return text.getvalue()


def _constraints_in(url: str, seen: set[str]) -> Iterator[str]:
    """Yield the entries of a constraints file, with those of the local files that it names. Each is read once."""
    if not is_file_url(url):
        yield f"-c {url}"
        return
    path = realpath(path_of(url))
    if path in seen:
        return
    seen.add(path)
    for entry in requirements_file_entries(read_text(Path(path))):
        if nested := re.fullmatch(_NESTED_FILE, entry):
            yield from _constraints_in(urljoin(url, nested["path"]), seen)
        else:
            yield entry


def _carried_constraints(url: str, projects: Sequence[Project]) -> list[str]:
    """Return the lines that keep a constraints file of the user's in force, except on the versions that we choose."""
    entries = list(_constraints_in(url, seen=set()))
    carried = [line for line in entries if not any(one.decides_version_of(leading_name(line)) for one in projects)]
    if carried and carried == entries:
        carried = [f"-c {url}"]  # so that later edits to it count
    return [line for line in carried if redact(line) == line]


def constraints_text(pins: Mapping[str, str], settings: PipSettings) -> str:
    """Pin the checkouts, so that pip refuses to install a second copy over one.

    Our setting hides the user's own constraints, so those are carried along.
    """
    lines = ["# Written by nightly.py; `nightly.py clean` takes it away."]
    lines += [f"{name}=={pins[name]}" for name in sorted(pins)]
    projects = list(filter(None, map(project_named, pins)))
    for location in settings.words("constraint"):
        lines += _carried_constraints(as_url(location), projects)
    return "\n".join(lines) + "\n"


# ======================================================================================
# Moving git
# ======================================================================================

# ---- Tracked files and the stash -----------------------------------------------------

# A version of a path is its mode and its object's name, as in a Change. Only git writes or
# deletes a tracked file, and it refuses if the file is not the version that we expect.

_STASH_MESSAGE = "nightly.py autostash"
_TOOLS_IDENTITY = {"NAME": "nightly.py", "EMAIL": "nightly.py@localhost"}
_FULL_INDEX = ("index.sparse", "false")
_SKIP_WORKTREE_TAG = "S"


class _PathState(NamedTuple):
    """A path's version in the index, and in the working tree."""

    staged: str | None
    file: str | None


_States = Mapping[str, _PathState]


def _file_versions(states: _States) -> Versions:
    return {path: state.file for path, state in states.items()}


def _write_tree(git: Git, versions: Versions, base: str = "--empty") -> str:
    with git.with_own_index() as own:
        own.run("read-tree", base)
        own.stage(versions)
        return own.run("write-tree", "--missing-ok")


def _states_in(git: Git, work: _TrackedState, paths: Iterable[str]) -> _States:
    """Return the states that the two trees of `work` hold for those paths."""
    listings: dict[str, dict[str, str]] = {name: {} for name in work}
    for name, listing in listings.items():
        for record in git.records("ls-tree", "-r", name):
            mode, _, blob, path = re.split(r"[ \t]", record, maxsplit=3)
            listing[path] = f"{mode} {blob}"
    return {path: _PathState(listings[work.staged].get(path), listings[work.files].get(path)) for path in paths}


def _committed_states(git: Git, commit: str, paths: Iterable[str]) -> _States:
    return _states_in(git, _TrackedState(commit, commit), paths)


def _read_index_entries(git: Git) -> tuple[dict[str, str], set[str]]:
    """Return each path's staged version, and the paths that are marked skip-worktree."""
    versions = {}
    skipped = set()
    for record in git.records("ls-files", "--stage", "-t"):
        tag, mode, blob, _, path = re.split(r"[ \t]", record, maxsplit=4)
        versions[path] = f"{mode} {blob}"
        if tag == _SKIP_WORKTREE_TAG:
            skipped.add(path)
    return versions, skipped


def _present_states(git: Git, paths: Collection[str]) -> _States:
    """Return each path's present state in the index and the working tree.

    The files are read, so neither --assume-unchanged nor --skip-worktree hides an edit.
    """
    staged, skipped = _read_index_entries(git)
    scan = FolderScan(git.folder)
    present = list(filter(scan.has_file, paths))
    with git.with_own_index() as own:
        own.stage({path: staged.get(path) for path in present})  # whose modes count if the file system has none
        own.run("update-index", "--add", "-z", "--stdin", stdin=nul_separated(present))
        files, _ = _read_index_entries(own)
    for path in staged.keys() & paths:
        is_submodule = staged[path].startswith(SUBMODULE_MODE) and scan.is_folder(path)
        if is_submodule or path in skipped:
            files.setdefault(path, staged[path])
    return {path: _PathState(staged.get(path), files.get(path)) for path in paths}


def _check_out_states(git: Git, present: _States, wanted: _States) -> None:
    """Have git bring those paths from their present states to the wanted ones."""
    present = {path: present[path] for path in wanted if present[path] != wanted[path]}
    wanted = with_keys(wanted, present)
    if not wanted:
        return
    scan = FolderScan(git.folder)
    coming = [path for path, state in wanted.items() if state.file and not state.file.startswith(SUBMODULE_MODE)]
    # git would delete ignored files.
    if in_the_way := {file for path in coming for file in scan.occupants(path)} - present.keys():
        raise Error(f"git has to write where you have {listed(sorted(in_the_way))}", "Move that away, and run again.")
    git = git.but_with([_FULL_INDEX])
    git.stage({path: state.file for path, state in present.items() if state.staged != state.file})
    git.attempt("update-index", "-q", "--ignore-submodules", "--refresh")
    git.run(
        "read-tree", "-m", "-u", _write_tree(git, _file_versions(present)), _write_tree(git, _file_versions(wanted))
    )
    git.stage({path: state.staged for path, state in wanted.items() if state.staged != state.file})
    tidy_after(git.folder, [path for path in wanted if path.endswith(".py")])


def _check_out_work(git: Git, clean: _States, work: _States) -> None:
    """Check out uncommitted work, even outside a sparse checkout, since an edit there needs its file as well."""
    _check_out_states(git.but_with([("core.sparseCheckout", "false")]), clean, work)


def _with_identity(git: Git) -> Git:
    """Return a `Git` that uses our name where the user has no identity, as on CI runners."""
    env = {}
    for role in ("AUTHOR", "COMMITTER"):
        if not git.ask("var", f"GIT_{role}_IDENT"):
            env.update({f"GIT_{role}_{key}": value for key, value in _TOOLS_IDENTITY.items()})
    return git.but_with(env=env)


def _stash_commit(git: Git, head: str, work: _States) -> str:
    """Return a stash commit of only those paths. `git stash push` adds all that is staged, and drops hidden edits."""
    commit = ("commit-tree", "-m", _STASH_MESSAGE, "-p", head)
    staged = {path: state.staged for path, state in work.items()}
    index = git.run(*commit, _write_tree(git, staged, base=head))
    return git.run(*commit, "-p", index, _write_tree(git, _file_versions(work), base=head))


def _work_in(stash: str) -> _TrackedState:
    return _TrackedState(staged=f"{stash}^2", files=stash)


def _work_ref(tree: Tree) -> str:
    """Return the ref that holds uncommitted work while it is out of the tree.

    Worktrees share the stash list, and `git gc` overlooks another worktree's refs/worktree/.
    """
    return f"refs/nightly/work-{short_hash(tree.git_dir.name)}"


def release_work(tree: Tree) -> None:
    tree.git.without_hooks().run("update-ref", "-d", _work_ref(tree))


def hand_over_work(tree: Tree) -> None:
    """Put on the stash list any uncommitted work that a run has taken out of the tree, and not put back."""
    if stash := tree.git.resolve(_work_ref(tree)):
        _with_identity(tree.git.without_hooks()).run("stash", "store", "-m", _STASH_MESSAGE, stash)
        release_work(tree)
        log.warn(
            f"your uncommitted work from before that run is kept in `git stash`, as {_STASH_MESSAGE!r}; "
            f"`git stash apply {stash[:12]}` brings it back"
        )


# ---- Working out a move --------------------------------------------------------------

# The result is worked out in a worktree that has no files. So a conflict is known before
# anything changes, and all that git does to the user's files is to check out a known commit.

# The flags overrule settings that would make git stop early, or start from another commit.
_FLAGS_OF_METHODS = {
    "merge": ("--ff", "--commit", "--no-squash", "--no-edit"),
    "rebase": ("--merge", "--no-fork-point"),
}
_TRIAL_SETTINGS = (
    _FULL_INDEX,
    ("core.sparseCheckout", "true"),
    ("core.sparseCheckoutCone", "false"),
    ("core.fsmonitor", ""),
    ("core.splitIndex", "false"),
    ("rerere.enabled", "false"),
    ("rebase.updateRefs", "false"),
)
# `includeIf` may give these to the user's worktree or branch alone.
_SETTINGS_THAT_SHAPE_COMMITS = r"^(user|author|committer|gpg|commit|i18n|merge|rebase|diff|filter)\."
_FILES_THAT_STEER_A_MERGE = ".gitattributes\n/.gitmodules\n"
_RECORDING_HOOK = '#!/bin/sh\ncat > "$0.input"\n'  # keeps git's list of the commits that a rebase rewrote


class _CarriedWork(NamedTuple):
    """Uncommitted work. It leaves the tree only on the paths that the move changes."""

    files_before: str  # trees, with all of the work
    files_after: str
    going: _States  # the work on those paths before the move
    coming: _States  # and after it
    stash: str | None  # of what goes


class Move(NamedTuple):
    """A change of HEAD."""

    after: Head
    method: Sequence[str] = ()  # `merge` or `rebase`, with any flags; empty for a switch
    onto: str = ""  # the commit that is merged, or rebased onto
    since: str | None = None  # a rebase leaves this commit and its ancestors behind, as `git rebase --onto` does
    rewritten: Mapping[str, str] = {}  # the commits that a rebase has replaced, and their successors
    branches: BranchMoves = {}  # others that move with it  # noqa: RUF012
    work: _CarriedWork | None = None
    creates_branch: bool = False
    delete_branch: str | None = None  # once the run has succeeded
    is_review: bool = False  # it ends on a pull request's code
    in_place: bool = False  # it is left to git, in the user's files; `after` is then a guess

    def __str__(self) -> str:
        if self.is_rebase:
            return f"rebase onto {self.onto[:12]}"
        if self.method:
            return f"merge {self.onto[:12]}"
        if self.after.branch:
            return f"switch to {self.after}"
        return f"detach at {self.after.commit[:12]}"

    def announcement(self, before: Head) -> tuple[str, str]:
        """Return a verb for the log, and the text that follows it."""
        name = self.after.branch or "HEAD"
        commit = self.after.commit[:12]
        if self.is_rebase:
            return "Rebasing", f"{name} onto {self.onto[:12]}"
        if self.method and self.after.commit == self.onto and not self.in_place:
            return "Fast-forwarding", f"{name} to {commit}"
        if self.method:
            return "Merging", f"{self.onto[:12]} into {name}"
        if self.after.branch is None:
            return "Detaching", f"HEAD at {commit}"
        if self.after.branch == before.branch:
            return "Resetting", f"{name} to {commit}"
        return "Switching", f"to {name} at {commit}"

    @property
    def is_rebase(self) -> bool:
        return "rebase" in self.method

    @property
    def resulting_tree(self) -> str:
        """The commit or tree that the files will match after the move."""
        if self.work:
            return self.work.files_after
        return self.after.commit

    def file_changes(self, git: Git) -> Changes:
        if self.work:
            return git.changes(self.work.files_before, self.work.files_after)
        return git.changes("HEAD", self.after.commit)

    def command(self, *flags: str) -> list[str]:
        name, *own_flags = self.method
        command = [name, *_FLAGS_OF_METHODS[name], *flags, *own_flags]
        if self.since:
            return [*command, "--onto", self.onto, self.since]
        return [*command, self.onto]

    def journal_step(self, git: Git, before: Head) -> MoveStep:
        written = versions_written(git, before.commit, [self.after.commit])
        stash = None
        if self.work:
            stash = self.work.stash
            for path, state in (*self.work.going.items(), *self.work.coming.items()):
                written[path] = (*written.get(path, ()), *filter(None, state))
        return MoveStep(before, self.after, self.creates_branch, self.branches, stash, written)

    def make(self, tree: Tree, git: Git, before: Head) -> None:
        quiet_git = git.without_hooks()
        work = self.work
        if work and work.stash:
            quiet_git.run("update-ref", _work_ref(tree), work.stash)
            _check_out_states(quiet_git, work.going, _committed_states(git, before.commit, work.going))
        _move_head(git, self, before)
        _move_branches(git, _movable_branches(tree, self.branches))
        if self.is_rebase:
            git.run("update-ref", "ORIG_HEAD", before.commit)
        if self.rewritten:
            pairs = "".join(f"{old} {new}\n" for old, new in self.rewritten.items())
            _run_hook(tree, git, "post-rewrite", "rebase", text=pairs)
        if work and work.coming:
            _check_out_work(quiet_git, _committed_states(git, self.after.commit, work.coming), work.coming)
        tree.remove_stale_bytecode(since=before.commit)

    def make_in_place(self, tree: Tree, git: Git, before: Head) -> Move:
        """Run git's own merge or rebase in the user's files. From here on, git's own commands take it back."""
        old_tips = without_keys(git.branch_tips(), [before.branch or ""])
        _save_what_git_may_drop(tree, self.onto)
        point_of_no_return.enter_context(uninterrupted())
        flags = ["--autostash"]
        if self.is_rebase:  # the hook has been asked: if git asks it, a refusal strands the autostash
            flags.append("--no-verify")
        output = _with_identity(git).but_with(env=_FOR_USERS_HOOKS).attempt(*self.command(*flags))
        tree.remove_stale_bytecode(since=before.commit)
        if tree.operation_in_progress():
            return self._replace(after=Head(None, self.onto))  # where the user's resolution will end is not known
        if git.head() == before:
            raise Error(f"git could not {self}:{output.tail}")
        tips = git.branch_tips()
        branches = {name: BranchMove(old, tips[name]) for name, old in old_tips.items() if tips.get(name, old) != old}
        return self._replace(after=git.head(), branches=branches)


def _save_what_git_may_drop(tree: Tree, onto: str) -> None:
    """Save copies of uncommitted files before git's own merge or rebase, and refuse partly staged ones.

    git's autostash misses hidden edits and staged versions, and its rebase overwrites ignored files.
    """
    git = tree.git
    uncommitted = tree.uncommitted_paths()
    states = _present_states(git, git.records("ls-files"))
    unstaged = {path for path, state in states.items() if state.file != state.staged}
    if partly_staged := sorted(unstaged.intersection(git.changes("--cached"))):
        raise UncommittedWork(
            f"git's autostash would drop the staged version of {listed(partly_staged)}",
            "Commit it, or `git add` the rest of your changes to it, and run this again.",
            partly_staged,
        )
    once_added = git.records("log", "--format=", "--name-only", "--no-renames", "--diff-filter=A", f"{onto}..HEAD")
    paths = {*uncommitted, *unstaged, *set(once_added).difference(states)}
    tree.save(tree.root, filter(FolderScan(tree.root).status, paths), "is not committed, and git may overwrite it")


def versions_written(git: Git, start: str, results: Iterable[str]) -> dict[str, tuple[str, ...]]:
    """Return the blobs that git writes at each path, on the way from one tree to any of the others."""
    written: dict[str, tuple[str, ...]] = {}
    for result in results:
        for path, change in git.changes(start, result).items():
            written[path] = (*written.get(path, ()), *filter(None, [change.new]))
    return written


def _remove_worktree(tree: Tree, folder: Path) -> None:
    """Delete a worktree. Unlike `git worktree remove`, this also takes away what a killed git has half made."""
    remove(folder)
    remove(tree.common_dir / "worktrees" / folder.name)
    remove_if_empty(tree.common_dir / "worktrees")


@contextmanager
def temporary_worktree(tree: Tree, folder: Path, *arguments: str) -> Iterator[None]:
    """Add a worktree for a while. The clone keeps no trace of it afterwards."""
    git = tree.git.without_hooks().but_with([("worktree.useRelativePaths", "false")])  # it would change the config
    _remove_worktree(tree, folder)
    try:
        git.run("worktree", "add", "--quiet", "--detach", str(folder), *arguments)
        yield
    finally:
        with uninterrupted():
            _remove_worktree(tree, folder)


def _trial_folder(tree: Tree) -> Path:
    return tree.state_dir / f"nightly-rehearsal-{short_hash(tree.git_dir.name)}"


def remove_trial_worktree(tree: Tree) -> None:
    _remove_worktree(tree, _trial_folder(tree))


class TrialMerge:
    """git in a scratch worktree, with the settings of the user's. It adds objects to the clone, and nothing else."""

    def __init__(self, tree: Tree, head: Head, env: Mapping[str, str]) -> None:
        git = tree.git
        self.tree = tree
        self.head = head
        self.method: Sequence[str] = ()  # of the last rebase, with the flags that it turned out to need
        folder = _trial_folder(tree)
        git_dir = tree.common_dir / "worktrees" / folder.name
        self._hook = git_dir / "post-rewrite"
        write_atomically(git_dir / "info/sparse-checkout", _FILES_THAT_STEER_A_MERGE)
        write_atomically(self._hook, _RECORDING_HOOK)
        self._hook.chmod(0o755)
        settings = [*git.config(_SETTINGS_THAT_SHAPE_COMMITS), *_TRIAL_SETTINGS, ("core.hooksPath", str(git_dir))]
        if merge_options := git.first_setting(f"branch.{head.branch}.mergeOptions"):
            settings.append(("branch.HEAD.mergeOptions", merge_options))
        self.git = _with_identity(git).without_hooks().but_with(settings, env)._replace(folder=folder)

    def _run_at(self, commit: str, command: Sequence[str], subject: str) -> None:
        self.git.run("reset", "--quiet", "--hard", commit, "--")
        output = self.git.attempt(*command)
        if output.ok:
            return
        remedy = "Commit or stash your changes, and run this again."
        if paths := self.git.conflicts():
            cause = f"{subject} would have conflicts in {listed(paths, 20)}, so nothing was changed"
            raise Conflict(cause, remedy, paths)
        raise Conflict(f"{subject} would fail, so nothing was changed:{output.tail}", remedy, paths)

    def merge(self, move: Move) -> Move:
        """Return the merge with its result.

        The commit is made again in the user's tree, where the hooks see it and git signs it.
        """
        message = f"Merge commit '{move.onto}' into {self.head.branch or 'HEAD'}"
        self._run_at(self.head.commit, move.command("--quiet", "--no-gpg-sign", "-m", message), "the merge")
        return move._replace(after=Head(self.head.branch, self.git.head().commit))

    def rebase(self, move: Move) -> Move:
        """Return the rebase with its result, provided that it keeps the branch's change."""
        check = _RebaseCheck(self, move)
        check.refuse_foreign_commits()
        check.refuse_changes_that_need_newer_base()
        if check.skips_needed_commit():
            move = move._replace(method=[*move.method, "--reapply-cherry-picks"])
        self.method = move.method
        try:
            self._run_at(self.head.commit, move.command("--quiet", "--no-autostash"), "the rebase")
        except Conflict:
            check.refuse_edits_in_merges()
            raise
        rewritten = dict(line.split()[:2] for line in content_lines(read_text(self._hook.with_suffix(".input"))))
        after = Head(self.head.branch, self.git.head().commit)
        check.compare_with(after.commit, rewritten)
        branches = {}
        if self.tree.git.first_setting("rebase.updateRefs") == "true":
            for branch, tip in self.git.branch_tips().items():
                if tip in rewritten and branch != self.head.branch:
                    branches[branch] = BranchMove(tip, rewritten[tip])
        return move._replace(after=after, rewritten=rewritten, branches=branches)

    def _replay(self, commit: str, onto: str) -> str:
        self._run_at(onto, ["cherry-pick", "--no-commit", "--mainline=1", commit], "your uncommitted changes")
        return self.git.run("write-tree")

    def apply_change(self, base: str, tip: str, onto: str) -> _AppliedChange:
        """Apply all that differs between two commits to a third, as one change."""
        conflicts: Sequence[str] = ()
        try:
            self._replay(self.git.squash(base, tip), onto)
        except Conflict as conflict:
            if not conflict.paths:
                raise Error(str(conflict)) from None
            conflicts = conflict.paths
        with self.git.with_own_index(copy_of=self._hook.with_name("index")) as git:
            git.stage(dict.fromkeys(conflicts))
            return _AppliedChange(self.git, git.run("write-tree"), set(conflicts))

    def carry(self, paths: Sequence[str], onto: str) -> _CarriedWork:
        """Work out how the uncommitted work, staged and unstaged, applies to another commit."""
        git = self.git
        work = _present_states(self.tree.git, paths)
        before = _work_in(_stash_commit(git, self.head.commit, work))
        after = _TrackedState(self._replay(before.staged, onto), self._replay(before.files, onto))
        touched = {
            *git.changes(self.head.commit, onto),
            *git.changes(before.staged, after.staged),
            *git.changes(before.files, after.files),
        }
        going = with_keys(work, touched)
        coming = _states_in(git, after, touched.intersection(versions_written(git, onto, after)))
        stash = None
        if going:
            stash = _stash_commit(git, self.head.commit, going)
        return _CarriedWork(before.files, after.files, going, coming, stash)

    @staticmethod
    @contextmanager
    def start(tree: Tree, head: Head, env: Mapping[str, str] = {}) -> Iterator[TrialMerge]:
        with temporary_worktree(tree, _trial_folder(tree), "--no-checkout", head.commit):
            yield TrialMerge(tree, head, env)


def _movable_branches(tree: Tree, branches: BranchMoves) -> BranchMoves:
    """Return the branch moves, without branches that have moved on since, or that another worktree is on."""
    if not branches:
        return {}
    tips = without_keys(tree.git.branch_tips(), tree.branches_of_other_worktrees())
    movable = {name: move for name, move in branches.items() if tips.get(name) == move.old}
    if staying := [name for name, move in branches.items() if tips.get(name) not in move]:
        log.warn(f"not moving {listed(staying)}: it has changed since, or another worktree is on it")
    return {name: move for name, move in movable.items() if tree.git.has_commit(move.new)}


def work_out_move(tree: Tree, head: Head, move: Move, autostash: bool | None, keep_conflicts: bool = False) -> Move:
    """Work out the commit that a merge or a rebase ends at, and what becomes of the uncommitted work."""
    if move.after.branch in tree.branches_of_other_worktrees():
        raise Error(f"another worktree is on {move.after.branch} too", "Run `git switch --detach` in one of the two.")
    makes_commits = move.method and not tree.git.is_ancestor(head.commit, move.onto)
    if move.method and not makes_commits:
        move = move._replace(method=["merge"], since=None)  # a fast-forward
    uncommitted = []
    if autostash:
        uncommitted = tree.uncommitted_paths()
    result = move
    if makes_commits or uncommitted:
        with log.step_if_slow("Checking", "for conflicts"), TrialMerge.start(tree, head) as trial:
            try:
                if move.is_rebase:
                    result = trial.rebase(move)
                elif makes_commits:
                    result = trial.merge(move)
                if uncommitted:
                    result = result._replace(work=trial.carry(uncommitted, onto=result.after.commit))
            except Conflict:
                if not keep_conflicts:
                    raise
                return move._replace(method=trial.method or move.method, in_place=True)
    return result._replace(branches=_movable_branches(tree, result.branches))


# ---- Checking a rebase ---------------------------------------------------------------

# git rebases commit by commit, and leaves some out. The branch's change as a whole, applied
# to the new base, tells what the result has to be.


class _AppliedChange(NamedTuple):
    git: Git
    tree: str  # without the paths that have conflicts
    conflicts: set[str]

    def differences_from(self, commit: str) -> set[str]:
        return self.git.changes(self.tree, commit).keys() - self.conflicts


class _RebaseCheck:
    """Refuses a rebase that would lose a change of the branch, or add one of upstream's to it."""

    def __init__(self, trial: TrialMerge, move: Move) -> None:
        self.tree = trial.tree
        self.git = trial.git
        self.apply_change = trial.apply_change
        self.tip = trial.head.commit
        self.onto = move.onto
        self.base = move.since or self.git.run("merge-base", self.tip, self.onto)
        self.expected = self.apply_change(self.base, self.tip, self.onto)

    def _commits(self, *arguments: str, paths: Iterable[str] = ()) -> list[str]:
        """Return the commits that are rebased. Any that the arguments name are left out, with their ancestors."""
        return self.git.run("rev-list", self.tip, "--not", self.base, self.onto, *arguments, "--", *paths).split()

    def _named(self, commits: Collection[str]) -> str:
        return listed(f"{commit[:12]} ({subject})" for commit, subject in self.git.subjects(*commits).items())

    def _error(self, fault: str, commits: Collection[str], paths: Iterable[str] = ()) -> LossyRebase:
        return LossyRebase(
            f"the rebase would {fault} {self._named(commits)}, so nothing was changed",
            f"`{PROGRAM} pull --no-rebase` keeps the branch as it is, and merges. To rebase all the same, "
            f"run `git rebase --onto {self.onto[:12]} {self.base[:12]}` and `{PROGRAM} sync`.",
            sorted(paths),
        )

    def _refuse_loss_of(self, paths: Collection[str]) -> None:
        if paths:
            commits = self._commits("--full-history", paths=paths) or [self.tip]
            raise self._error(f"lose changes to {listed(sorted(paths))} from", commits, paths)

    def refuse_foreign_commits(self) -> None:
        if foreign := set(self._commits()).difference(self._commits(*self.tree.upstream_tips(self.onto))):
            raise self._error("replay commits of upstream's as if they were yours:", foreign)

    def refuse_changes_that_need_newer_base(self) -> None:
        """Refuse a rebase onto an older base that would lose a change.

        On an older base, a revert may have nothing to revert. The way back to the newer one shows that.
        """
        if self.base != self.onto and self.git.is_ancestor(self.onto, self.base):
            back = self.apply_change(self.onto, self.expected.tree, self.base)
            self._refuse_loss_of((back.differences_from(self.tip) | back.conflicts) - self.expected.conflicts)

    def _is_reverted(self, commit: str) -> bool:
        """Return whether upstream has taken back a commit that it once had."""
        again = self.apply_change(f"{commit}^", commit, self.onto)
        if not again.conflicts:
            return bool(again.differences_from(self.onto))
        revert = self.git.squash(commit, f"{commit}^")
        return self.git.run("cherry", self.onto, revert, commit).startswith("-")

    def skips_needed_commit(self) -> bool:
        """git skips a commit whose patch is in upstream's history, even if upstream or the branch has reverted it."""
        listing = self.git.run("cherry", self.onto, self.tip, self.base)
        if "-" not in listing:
            return False
        replayed_paths: set[str] = set()
        for sign, commit in map(str.split, listing.split("\n")):
            paths = self.git.changes(f"{commit}^", commit)
            if sign == "+":
                replayed_paths.update(paths)
            elif replayed_paths & paths.keys() or self._is_reverted(commit):
                return True
        return False

    def refuse_edits_in_merges(self) -> None:
        """Refuse to rebase a merge commit that has edits of its own, as git does not replay them.

        This is for results that cannot be compared in full.
        """
        for merge in self._commits("--merges"):
            base = self.git.merge_base(f"{merge}^1", f"{merge}^2") or self.base
            again = self.apply_change(base, f"{merge}^2", f"{merge}^1")
            if paths := again.differences_from(merge) | again.conflicts:
                raise self._error(f"lose the edits to {listed(sorted(paths))} in the merge", [merge], paths)

    def compare_with(self, result: str, rewritten: Mapping[str, str]) -> None:
        """Require the expected files, except where a commit has landed: a later one may have changed it since."""
        # git gives a commit that has become empty the successor of the one before it.
        originals = {new: old for old, new in reversed(list(rewritten.items())) if new != self.onto}
        landed = set(self._commits("--no-merges", result)).difference(originals.values())
        landed_paths = {path for commit in landed for path in self.git.changes(f"{commit}^", commit)}
        self._refuse_loss_of(self.expected.differences_from(result) - landed_paths)
        if landed or self.expected.conflicts:
            self.refuse_edits_in_merges()
        if landed:
            log.say("Dropping", f"{self._named(landed)}, which the new base has already")


# ---- Making a move -------------------------------------------------------------------

REFLOG_ACTION = "nightly.py pull"
_FOR_USERS_HOOKS = {"GIT_LITERAL_PATHSPECS": "0"}  # they inherit our variables, and may use globs
_GIT_WITH_HOOK_RUN = (2, 40)  # the first whose `git hook run` passes input on


def _run_hook(tree: Tree, git: Git, name: str, *arguments: str, text: str = "") -> Output | None:
    """Run the user's hooks of that name, if there are any."""
    git = git.but_with(env={**_FOR_USERS_HOOKS, "GIT_EDITOR": ":"})
    if numbers_in(git.run("--version")) >= _GIT_WITH_HOOK_RUN:
        input_file = tree.journal_dir / "hook-input"
        write_atomically(input_file, text)
        return git.attempt("hook", "run", "--ignore-missing", f"--to-stdin={input_file}", name, "--", *arguments)
    path = git.folder / git.run("rev-parse", "--git-path", f"hooks/{name}")
    if not path.is_file() or not os.access(path, os.X_OK):
        return None
    shell = git.but_with([("alias.nightly-hook", "!true &&")])  # git's own shell, which Windows needs
    return shell.attempt("nightly-hook", path.as_posix(), *arguments, stdin=text.encode())


def ask_users_hooks(tree: Tree, git: Git, move: Move) -> Move:
    """Run the user's hooks for a rebase or a merge commit, and return the move.

    They may refuse it, and may change the merge commit's message.
    """

    def ask(name: str, *arguments: str) -> None:
        answer = _run_hook(tree, git, name, *arguments)
        if answer and not answer.ok:
            raise Error(f"your {name} hook refuses to {move}:{answer.tail}")

    if move.is_rebase:
        ask("pre-rebase", move.since or move.onto)
    elif move.method and move.after.commit != move.onto:
        message = tree.journal_dir / "MERGE_MSG"
        write_atomically(message, git.run("log", "-1", "--format=%B", move.after.commit, "--") + "\n")
        ask("pre-merge-commit")
        ask("prepare-commit-msg", message.as_posix(), "merge")
        ask("commit-msg", message.as_posix())
        flags = ["-F", str(message), "-p", f"{move.after.commit}^1", "-p", move.onto]
        if git.first_setting("commit.gpgSign") == "true":
            flags.append("--gpg-sign")
        commit = _with_identity(git).run("commit-tree", *flags, f"{move.after.commit}^{{tree}}")
        move = move._replace(after=Head(move.after.branch, commit))
    if move.work and _present_states(git, move.work.going) != move.work.going:
        raise concurrent_change_error("your uncommitted files changed")
    return move


def _move_head(git: Git, move: Move, before: Head) -> None:
    """Move HEAD and the files, with a git command that refuses to overwrite an edit and leaves other paths alone."""
    after = move.after
    env = dict(_FOR_USERS_HOOKS)
    if move.method or (after.branch and after.branch == before.branch):
        env["GIT_REFLOG_ACTION"] = REFLOG_ACTION  # not for a switch: `git switch -` reads git's own words
    if move.method and not move.is_rebase:
        command = ["merge", "--quiet", "--ff-only", "--no-squash", "--no-autostash", after.commit]
    elif after.branch:
        command = ["checkout", "--quiet", "-B", after.branch, after.commit, "--"]
    else:
        command = ["checkout", "--quiet", "--detach", after.commit, "--"]
    output = git.but_with(env=env).attempt(*command)
    if output.ok:
        return
    # `git checkout` also exits with the code of its post-checkout hook, which decides nothing.
    if git.head() != after or git.changes(before.commit, after.commit).keys() & git.changes("HEAD"):
        raise Error(f"git could not {move}:{output.tail}")
    log.warn(f"your post-checkout hook has failed{output.tail}")


def _move_branches(git: Git, branches: BranchMoves) -> None:
    if branches:
        commands = "".join(f"update refs/heads/{name} {move.new} {move.old}\n" for name, move in branches.items())
        git.run("update-ref", "-m", REFLOG_ACTION, "--stdin", stdin=os.fsencode(commands))


def reversed_moves(branches: BranchMoves) -> BranchMoves:
    return {name: BranchMove(move.new, move.old) for name, move in branches.items()}


# ---- Taking a move back --------------------------------------------------------------


class MoveStep(NamedTuple):
    """Git moves HEAD, and the files with it, to a commit that exists already."""

    before: Head
    after: Head
    creates_branch: bool = False
    branches: BranchMoves = {}  # the lower ones of a stack  # noqa: RUF012
    stash: str | None = None  # the uncommitted work that has to leave the tree meanwhile
    # What git may write at each path that it touches. `git gc` may prune those objects, so none is read back.
    written: Mapping[str, tuple[str, ...]] = {}
    kind: str = "move"

    def undo(self, tree: Tree) -> None:
        if not _MoveRecovery(tree, self).run():
            log.warn(
                f"HEAD was not moved back, as you have worked in the tree since ({tree.git.head()}); "
                f"`{PROGRAM} {tree.project.sync_command}` gets the binaries for it"
            )


class _TrackedState(NamedTuple):
    """The state of a checkout's tracked files, as two trees in git."""

    staged: str
    files: str


def _is_half_written(git: Git, path: str, versions: Iterable[str | None]) -> bool:
    """Return whether the file is the start of a version that git may have been writing."""
    location = git.folder / path
    if location.is_symlink():
        return False
    content = location.read_bytes().replace(b"\r", b"")
    for version in filter(None, versions):
        whole = git.attempt("cat-file", "blob", version.split()[1]).data
        if whole.replace(b"\r", b"").startswith(content):
            return True
    return False


def _was_last_moved_by_us(git: Git) -> bool:
    """Return whether we made HEAD's last move, as far as the reflog tells. It can be turned off."""
    last_action = git.ask("reflog", "-1", "--format=%gs") or REFLOG_ACTION
    return last_action.startswith((REFLOG_ACTION, "checkout:"))


class _MoveRecovery:
    """Takes a move back from wherever it was stopped, unless the user has built on it."""

    def __init__(self, tree: Tree, step: MoveStep) -> None:
        tree.require_unlocked_index()
        self.tree = tree
        self.git = tree.git.without_hooks()
        self.step = step
        self.now = self.git.head()
        self.has_moved = self.now != step.before

    def run(self) -> bool:
        """Take the move back. Return False if HEAD has to stay where it is."""
        if self.tree.operation_in_progress() or self.git.conflicts():
            return False
        return self.git.has_commit(self.step.before.commit) and self._take_back()

    def _may_move_head_back(self) -> bool:
        before = self.step.before
        # The user may have come to the same commit without us.
        if self.now != self.step.after or not _was_last_moved_by_us(self.git):
            return False
        if not before.branch or before.branch == self.now.branch:
            return True
        is_free = before.branch not in self.tree.branches_of_other_worktrees()
        return is_free and self.git.branch_tip(before.branch) == before.commit

    def _take_back(self) -> bool:
        git = self.git
        step = self.step
        present = _present_states(git, step.written)
        clean = _committed_states(git, step.before.commit, step.written)
        if self.has_moved and not self._may_move_head_back():
            self._clear_half_done_move(present, clean)
            return False
        if step.stash and not git.has_commit(step.stash):  # it was never out of the tree, or is back, and was pruned
            return not self.has_moved
        original = clean
        if step.stash:
            original = _states_in(git, _work_in(step.stash), step.written)
        known = {path: {None, *versions, *clean[path], *original[path]} for path, versions in step.written.items()}
        staged_since = {path for path, state in present.items() if state.staged not in known[path]}
        if staged_since and self.has_moved:
            return False
        edited_since = {path for path, state in present.items() if state.file not in known[path]}
        staying = staged_since
        if not self.has_moved:  # git may have refused to move because of those edits
            staying |= {path for path in edited_since if not _is_half_written(git, path, known[path])}
        self.tree.save(
            self.tree.root, edited_since - staying, "was changed by you, or by a git command that was interrupted"
        )
        self._restore(present, clean, original, staying)
        return True

    def _restore(self, present: _States, clean: _States, original: _States, staying: Collection[str]) -> None:
        """Bring back the commit's files, then HEAD, and then the uncommitted work. Some paths stay as they are."""
        git = self.git
        stash = self.step.stash
        if stash:
            git.run("update-ref", _work_ref(self.tree), stash)
        returning = [path for path in present if path not in staying and present[path] != original[path]]
        if returning:
            log.say("Restoring", listed(returning))
        # If this is stopped too, HEAD still shows how far the move had come.
        _check_out_states(git, present, with_keys(clean, returning))
        self._move_refs_back()
        _check_out_work(git, clean, with_keys(original, returning))
        if stash and all(original[path] == clean[path] for path in staying):
            release_work(self.tree)

    def _move_refs_back(self) -> None:
        git = self.git
        before = self.step.before
        after = self.step.after
        reason = ("-m", f"{REFLOG_ACTION}: undo")
        if self.has_moved and before.branch is None:
            git.run("update-ref", *reason, "--no-deref", "HEAD", before.commit)
        elif self.has_moved and before.branch == after.branch:
            git.run("update-ref", *reason, "HEAD", before.commit, after.commit)
        elif self.has_moved:
            git.run("symbolic-ref", *reason, "HEAD", f"refs/heads/{before.branch}")
        _move_branches(git, _movable_branches(self.tree, reversed_moves(self.step.branches)))
        if self.step.creates_branch and after.branch:
            self.tree.delete_branch(git, after.branch, at=after.commit)

    def _clear_half_done_move(self, present: _States, clean: _States) -> None:
        """Restore the files that an interrupted move wrote, leaving HEAD where it is.

        git writes the files before it moves HEAD. The user may have gone on with those in the tree.
        """
        git = self.git
        step = self.step
        if git.is_ancestor(step.after.commit, self.now.commit):
            return
        committed = _committed_states(git, self.now.commit, step.written)
        ours = [path for path, state in committed.items() if state.file in step.written[path]]
        if ours and git.is_ancestor(step.before.commit, self.now.commit):
            log.warn(f"your commits hold {listed(ours)} as the interrupted run wrote them; see `git show`")
        left_over = {}
        for path, state in present.items():
            if committed[path] == clean[path] != state and set(state) <= {None, *step.written[path], *clean[path]}:
                left_over[path] = clean[path]
        # Some of them may be the user's own work, which only the stash would hold then.
        if left_over and (not step.stash or git.resolve(_work_ref(self.tree))):
            log.say("Restoring", listed(left_over))
            _check_out_states(git, present, left_over)


# ======================================================================================
# Earlier formats
# ======================================================================================

# A run that has a tree to itself first rewrites these as today's. No other code knows of them.

_ANY_RECORD = Format[Json]("record", RECEIPT_FORMAT.version, dict)


def _earlier_marks(old: Json, venv: Venv, project: str) -> dict[Dist, Mark]:
    """Work out which packages are ours. A receipt of version 2 may list them; otherwise only the build's pins tell."""
    markers = Python.running().markers
    dists = venv.dists_by_name()
    versions = old.get("installed", {})
    required = readable_requirements(venv.checkouts().get(project), markers)
    ours = {name for name, dist in dists.items() if versions.get(name) == dist.version}
    if venv.was_made_by_us and all(dist.mark == "users" for dist in dists.values()):
        ours.update(decode(wheel, Wheel).name for wheel in (old.get("build") or {}).get("companions", ()))
        ours.update(reachable_names(map(str, filter(is_pinned, required)), dists, markers) - versions.keys())
    needed = reachable_names(map(str, required), dists, markers) - set(map(leading_name, old.get("tools", ())))
    marks: dict[str, Mark] = dict.fromkeys(ours, "requested")
    marks |= dict.fromkeys(ours & needed, "requirement")
    marks |= dict.fromkeys(ours.intersection((old.get("previous") or {}).get("users", ())), "adjusted")
    return {dist: marks[name] for name, dist in dists.items() if name in marks and not dist.was_built_here}


def upgrade_receipt(tree: Tree, receipt: Receipt) -> Receipt:
    """Mark the packages that an earlier receipt accounts for, and write it in today's version."""
    path = tree.state_dir / RECEIPT_FILE
    if receipt.venv:
        for dist, mark in _earlier_marks(
            _ANY_RECORD.read(path) or {}, Venv(tree.root / receipt.venv), tree.project.name
        ).items():
            dist.write_mark(mark)
    build = receipt.build
    if receipt.format == 1 and build and tree.project.split_into and len(build.wheels) > 2:
        build = build._replace(preferred_variant=build.variant)
    receipt = receipt._replace(format=RECEIPT_FORMAT.version, build=build)
    RECEIPT_FORMAT.write(path, receipt)
    return receipt


def _abort_move_in_place(tree: Tree, move: Json, before: Head) -> Head:
    """Abort a merge or a rebase that version 1 ran in the user's files. Return the HEAD that it leads to."""
    git = tree.git.without_hooks().but_with(env={"GIT_REFLOG_ACTION": REFLOG_ACTION})
    markers = ("MERGE_HEAD", "rebase-merge/onto", "rebase-apply/onto")
    if any(read_text(tree.git_dir / marker).strip() == move["commit"] for marker in markers):
        tree.save(tree.root, git.changes("HEAD"), "was changed by you, or by a git command that was interrupted")
        git.run(decode(move["how"], Literal["merge", "rebase"]), "--abort")
    now = git.head()
    if move["how"] == "switch":
        return Head(move["branch"] or None, move["commit"])
    if now != before and now.branch == before.branch:
        return now
    return Head(before.branch, move["commit"])


def _as_move_step(tree: Tree, old: Json, branch: str | None) -> MoveStep:
    """Convert a step of the kind `work`, `head` or `git`. What `git gc` has pruned since is not known, and is left."""
    if old["kind"] == "work":
        step = MoveStep(Head(branch, old["head"]), Head(branch, old["head"]), stash=old["stash"] or None)
        results = [*old["before"], *old["after"]]
    else:
        before = decode(old["before"], Head)
        if old["kind"] == "git":
            step = MoveStep(before, _abort_move_in_place(tree, old["move"], before), old["move"]["new"])
        else:
            step = decode(old, MoveStep)
        results = [step.after.commit]
    trees = [result for result in (step.before.commit, *results) if tree.git.resolve(f"{result}^{{tree}}")]
    if step.before.commit not in trees:
        return step
    return step._replace(written=versions_written(tree.git, step.before.commit, trees))


def upgrade_journal(tree: Tree) -> None:
    """Rewrite the steps that an interrupted run of an earlier version has left."""
    head = None  # as it will be once the later steps are undone
    for path in sorted(tree.state_dir.glob("journal*/[0-9]*"), reverse=True):
        step = _ANY_RECORD.read_if_intact(path) or {}
        if step.get("added"):
            stamps = {name: lstat(tree.root / step["base"] / name) for name in step.pop("added")}
            step["written"] = {name: [found.st_size, found.st_mtime_ns] for name, found in stamps.items() if found}
            _ANY_RECORD.write(path, step)
        elif step.get("kind") in ("work", "head", "git"):
            if path.parent != tree.journal_dir or path.suffix != ".json":
                remove(path)
                continue
            move = _as_move_step(tree, step, (head or tree.git.head()).branch)
            head = move.before
            _ANY_RECORD.write(path, {**encode(move), "format": 2, "kind": "move"})


# ======================================================================================
# The journal
# ======================================================================================

# ---- Steps ---------------------------------------------------------------------------

# A step says what is about to change, and holds all that is needed to undo it. Folders are
# relative to the tree if they are inside it. `Journal` makes the steps.
#
# The user may have worked since a step was made. So recovery deletes only what it can
# tell is ours and unchanged. Anything else is left or, if it is in the way, saved.
# Undoing a step twice is harmless.

_PART_OF_A_BARE_VENV = re.compile(
    r"""
    pyvenv\.cfg | lib64 | \.gitignore.* | \.lock
    | (bin|Scripts) / (python|.thon) [\w.]*    # Python 3.14 has an alias that starts with a pi
    | (bin|Scripts) / (de)?activate (\.\w+)?
    """,
    re.VERBOSE | re.IGNORECASE,
)


class _FileStamp(NamedTuple):
    """What tells, without reading it, that a file has not been rewritten."""

    size: int
    mtime_ns: int


_Stamps = Mapping[str, _FileStamp]  # by path


def _stamps_below(folder: Path) -> _Stamps:
    statuses = {path: lstat(join(folder, path)) for path in walk(folder)}
    return {path: _FileStamp(status.st_size, status.st_mtime_ns) for path, status in statuses.items() if status}


def _changed_since(before: _Stamps, after: _Stamps) -> _Stamps:
    return {path: stamp for path, stamp in after.items() if before.get(path) != stamp}


def _dist_folders(venv: Venv) -> tuple[str, ...]:
    """Return the names of the packages' .dist-info folders, without those of checkouts, which no installer wrote."""
    return tuple(dist.info.name for dist in venv.dists() if not dist.is_checkout)


class _FilesStep(NamedTuple):
    """Files below `base` are renamed into an undo folder, and others are put in place."""

    base: str
    undo_folder: Annotated[str, "undo"]  # relative to base
    set_aside: Annotated[tuple[str, ...], "moved"]  # each is named by its position in the undo folder
    placed: Annotated[Fingerprints, "new"]
    kind: str = "files"

    def undo(self, tree: Tree) -> None:
        """Remove what was placed, and rename back what was set aside."""
        base = tree.root / self.base
        originals = {}
        paths = set(self.placed)
        for number, path in enumerate(self.set_aside):
            original = join(base, f"{self.undo_folder}/{number}")
            if lexists(original):
                originals[path] = original
                paths.add(path)
            else:  # it was never set aside, or is back already
                paths.discard(path)
        if base == tree.root:
            tracked = tree.tracked_now()
            paths = {path for path in paths if tree.fold(path) not in tracked}
        scan = FolderScan(base)
        paths = {path for path in paths if not scan.blocker_of(parent_of(path))}
        present = set(filter(scan.status, paths))
        ours = {path for path in present & self.placed.keys() if has_fingerprint(join(base, path), self.placed[path])}
        in_the_way = (present - ours) & originals.keys()
        if left := sorted(present - ours - in_the_way):
            log.warn(f"leaving {listed(left)}, which changed after the run had begun")
        tree.save(base, in_the_way, "changed after the run had begun")
        for path in ours | in_the_way:
            remove(join(base, path))
        tidy_after(base, paths)
        for path in paths & originals.keys():
            make_parent(join(base, path))
            os.replace(originals[path], join(base, path))


class _VenvStep(NamedTuple):
    """A venv is made at `base`."""

    base: str
    kind: str = "venv"

    def undo(self, tree: Tree) -> None:
        """Delete the venv, provided that it holds no more than a new one."""
        venv = Venv(tree.root / self.base)
        if not venv.path.is_dir():
            return
        if venv.is_running_us or not all(map(_PART_OF_A_BARE_VENV.fullmatch, walk(venv.path))):
            log.warn(f"keeping {venv.path}, which may have been used since the run began")
            return
        remove(venv.path)


class _PackagesStep(NamedTuple):
    """An installer works on the venv at `base`, of which the undo folder has a snapshot."""

    base: str
    undo_folder: Annotated[str, "undo"]
    state: str  # "copying" the snapshot, "installing" or "installed"
    # Once it is "installed":
    written: _Stamps = {}  # noqa: RUF012
    dists: tuple[str, ...] = ()  # the names of the venv's .dist-info folders
    kind: str = "packages"

    def undo(self, tree: Tree) -> None:
        """Remove what the installer wrote, and link back from the snapshot what it replaced."""
        venv = Venv(tree.root / self.base)
        snapshot = Venv(venv.path / self.undo_folder)
        if self.state == "copying" or not snapshot.path.is_dir():
            return
        before = _stamps_below(snapshot.path)
        now = _stamps_below(venv.path)
        returning = set(_changed_since(now, before))
        ours = {path for path, stamp in now.items() if self.written.get(path) == stamp}
        going = ours | (returning & now.keys())
        if self.state == "installing":  # what it wrote is not known
            going.update(path for path in now.keys() - before if path.startswith(f"{venv.relative_site}/"))
        may_have_been_used = _dist_folders(venv) != self.dists
        old_dists = snapshot.dists_by_name()
        for dist in venv.dists():
            old = old_dists.get(dist.name)
            if old and old.info.name != dist.info.name:
                # Another version must not end up mixed with the one that returns.
                going.update(dist.files())
            elif not old and may_have_been_used and dist.is_whole and dist.has_all_files():
                # The user may have installed it, or something that needs it.
                files = dist.files()
                if returning.isdisjoint(files):
                    going.difference_update(files)
        going -= before.keys() - returning
        tree.save(venv.path, going - ours, "in the venv was written by you, or by an install that was interrupted")
        remove_files(venv.path, going)
        link_files(snapshot.path, venv.path, returning)
        staging = f"{snapshot.path}.new"
        remove(staging)
        for path in now.keys() - before - going:  # which stay, and may still be linked to the installer's cache
            _stop_sharing(join(venv.path, path), staging)
        for dist in venv.dists():
            remove_if_empty(dist.info)


class _ExcludeStep(NamedTuple):
    """Our block in git's `info/exclude` is rewritten."""

    old_patterns: Annotated[tuple[str, ...], "patterns"]
    kind: str = "exclude"

    def undo(self, tree: Tree) -> None:
        ExcludeBlock(tree).write(self.old_patterns)


_Step = _FilesStep | _VenvStep | _PackagesStep | _ExcludeStep | MoveStep


class _JournalHeader(NamedTuple):
    """What a journal says of the run that keeps it. Version 1 has no such record."""

    root: str  # a copy of the tree has a copy of the journal
    venv: str


_STEP_FORMAT = Format[_Step]("journal step", 2, _Step)
_JOURNAL_HEADER_FORMAT = Format[_JournalHeader]("journal", 2, _JournalHeader)


# ---- Keeping the journal -------------------------------------------------------------

_CLOSED_JOURNAL = "journal-done"
_JOURNAL_HEADER_FILE = "run.json"
_CHILDREN_LOCK = "children.lock"
_ORPHAN_PATIENCE = 60  # seconds to wait for a child that has outlived a killed run


def _undo_folder_prefix(tree: Tree) -> str:
    """Return how this tree's undo folders are named. Trees may share a venv, and with it the folder that holds them."""
    return f"{UNDO_FOLDER}/{short_hash(str(tree.git_dir))}-"


def _undo_steps(tree: Tree, steps: Mapping[Path, _Step]) -> None:
    """Undo the steps, last first. What fails stays in the journal, for the next run to try again."""
    failure = None
    for path, step in sorted(steps.items(), reverse=True):
        # Each step builds on the ones before it, except that none on files needs git to be back.
        if failure and isinstance(step, MoveStep):
            continue
        try:
            step.undo(tree)
            # A step must not be undone again once the steps before it are.
            path.rename(path.with_suffix(".undone"))
        except (Error, OSError) as error:
            failure = failure or error
            if not isinstance(step, MoveStep):
                break
    if failure:
        remedy = (
            f"Once that cause is gone, {tree.project.sync_advice()} to undo the rest. "
            f"To leave things as they are, delete {tree.journal_dir} first."
        )
        if isinstance(failure, Error) and failure.remedy:
            remedy = f"{failure.remedy}\n{remedy}"
        raise Error(f"could not undo the changes, so the tree may not work: {failure}", remedy)


def _close_journal(tree: Tree) -> None:
    """Close the journal by renaming it. From then on, its steps are no longer undone."""
    os.rename(tree.journal_dir, tree.state_dir / _CLOSED_JOURNAL)


def remove_undo_folder(folder: Path) -> None:
    """Remove a folder in `.nightly-undo`, and that too if it was the last."""
    remove(folder)
    with suppress(*NO_SUCH_FILE):
        if all(name.startswith(".gitignore") for name in os.listdir(folder.parent)):
            remove(folder.parent)


def _remove_undo_data(tree: Tree, steps: Iterable[_Step], keep: Collection[str]) -> None:
    """Remove what finished runs have set aside, except the folders of packages that `rollback` needs."""
    for step in steps:
        if not isinstance(step, _FilesStep | _PackagesStep):
            continue
        base = tree.root / step.base
        for folder in {base / step.undo_folder, *base.glob(f"{_undo_folder_prefix(tree)}*")}:
            if folder.relative_to(base).as_posix() not in keep:
                remove_undo_folder(folder)
    remove(tree.state_dir / _CLOSED_JOURNAL)


def _changed_folder(tree: Tree, step: _Step) -> Path:
    """Return the folder that holds all that a step changes."""
    if not isinstance(step, _FilesStep | _VenvStep | _PackagesStep):
        return tree.root
    if isinstance(step, _FilesStep) and not step.placed and len(step.set_aside) == 1:
        return tree.root / step.base / step.set_aside[0]  # a whole folder, as the old venv is for --fresh
    return tree.root / step.base


def _read_steps(tree: Tree, folder: Path, suffixes: Collection[str]) -> dict[Path, _Step]:
    """Read all of a journal's steps before any is undone, so that one which we cannot undo stops us in time."""
    run = _JOURNAL_HEADER_FORMAT.read_if_intact(folder / _JOURNAL_HEADER_FILE)
    is_copy = run and tree.is_copy_of(run.root)
    steps = {}
    for path in folder.glob("[0-9]*"):
        if path.suffix not in suffixes:
            continue
        step = _STEP_FORMAT.read_if_intact(path)
        if step is None:
            log.warn(
                f"{path} is damaged, and cannot be undone; `{PROGRAM} {tree.project.sync_command}` repairs the tree"
            )
        elif not is_copy or _changed_folder(tree, step).is_relative_to(tree.root):
            steps[path] = step
    return steps


def _has_been_joined(venv: Venv, tree: Tree) -> bool:
    """Return whether another checkout has registered in the venv since the open journal was begun."""
    since = modified_at(tree.journal_dir / _JOURNAL_HEADER_FILE)
    others = [dist for dist in venv.checkouts().values() if dist.editable_source != tree.source]
    return any(modified_at(dist.info / "RECORD") > since for dist in others if dist.is_whole)


def _undo_open_journal(tree: Tree, wait: bool) -> None:
    folder = tree.journal_dir
    run = _JOURNAL_HEADER_FORMAT.read_if_intact(folder / _JOURNAL_HEADER_FILE)
    steps = _read_steps(tree, folder, [".json"])
    with ExitStack() as stack:
        if run:
            venv = Venv(tree.root / run.venv)
            stack.enter_context(venv.locked(wait))
            if not tree.is_copy_of(run.root) and _has_been_joined(venv, tree):
                log.warn(f"leaving {venv.path} as it is, since another checkout has come to use it")
                steps = {path: step for path, step in steps.items() if _changed_folder(tree, step) != venv.path}
        stack.enter_context(uninterrupted())
        _undo_steps(tree, steps)
        _close_journal(tree)


class Journal:
    """Changes a tree and its venv, writing each step down before it is made.

    Used as a context, it keeps all the steps or undoes them all. After a kill, `recover`
    undoes them. Nothing is overwritten: what is replaced is renamed into an undo folder,
    so a process that has a library loaded keeps it.
    """

    def __init__(self, tree: Tree, venv: Venv, receipt: Receipt) -> None:
        self.tree = tree
        self.folder = tree.journal_dir
        self._run = _JournalHeader(str(tree.root), tree.relative(venv.path))
        self._old_receipt = receipt
        self._new_receipt = receipt
        self._steps: dict[Path, _Step] = {}

    def __enter__(self) -> Journal:
        empty = self.tree.state_dir / _CLOSED_JOURNAL
        try:
            # Closing it takes a rename. If that cannot work, it has to show now.
            make_folder(empty)
            _rename(empty, self.folder)
            # Children that change things hold this lock too, so that recovery can wait for an orphan.
            self.children_lock = Lock(self.folder / _CHILDREN_LOCK).acquire(self.folder)
        except BaseException:
            remove(empty)
            remove(self.folder)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not error:
            point_of_no_return.enter_context(uninterrupted())
        with uninterrupted():
            self.children_lock.close()
            receipt = self._new_receipt
            if error:
                self._undo(error)
                receipt = self._old_receipt
            elif any(isinstance(step, MoveStep) and step.stash for step in self._steps.values()):
                release_work(self.tree)
            _close_journal(self.tree)
            with log.step_if_slow("Deleting", "the files that were replaced"):
                _remove_undo_data(self.tree, self._steps.values(), keep=receipt.replaced_packages)

    def _undo(self, cause: BaseException) -> None:
        if self._steps:
            log.say("Undoing", "the changes so far")
        try:
            _undo_steps(self.tree, self._steps)
        except Error as unfinished:
            raise Error(f"{str(cause) or 'interrupted'}\nIt also {unfinished}", unfinished.remedy) from cause
        hand_over_work(self.tree)

    def _begin(self, step: _Step) -> None:
        if not self._steps:
            _JOURNAL_HEADER_FORMAT.write(self.folder / _JOURNAL_HEADER_FILE, self._run)
        path = self.folder / f"{len(self._steps) + 1:03}.json"
        _STEP_FORMAT.write(path, step)
        self._steps[path] = step

    def _amend(self, step: _Step) -> None:
        """Rewrite the last step. Should the write fail, this run can still undo the new one."""
        path = max(self._steps)
        self._steps[path] = step
        _STEP_FORMAT.write(path, step)

    def _new_undo_folder(self) -> str:
        return _undo_folder_prefix(self.tree) + os.urandom(4).hex()

    def replace_files(
        self, base: Path, going: Collection[str], coming: Mapping[str, Item], unpacked: Path | None = None
    ) -> PlacedFiles:
        """Take files or folders away, and put others in place of whatever is there. `unpacked` may hold some."""
        if not going and not coming:
            return {}
        step = _FilesStep(
            base=self.tree.relative(base),
            undo_folder=self._new_undo_folder(),
            set_aside=tuple(filter(FolderScan(base).status, unique([*going, *coming]))),
            placed={path: item.fingerprint for path, item in coming.items()},
        )
        self._begin(step)
        make_ignored_folder(base / UNDO_FOLDER)
        os.mkdir(join(base, step.undo_folder))
        for number, path in enumerate(step.set_aside):
            _rename(join(base, path), join(base, f"{step.undo_folder}/{number}"))
        placer = Placer(join(base, f"{step.undo_folder}/new"))
        if unpacked and unpacked.exists():
            shutil.move(join(unpacked, ""), placer.folder)
        placed = {path: placer.place(item, path) for path, item in coming.items()}
        if coming:
            _rename_contents(placer.folder, base)
        remove_bytecode(base, coming)
        tidy_after(base, step.set_aside)
        return placed

    def write_receipt(self, receipt: Receipt) -> None:
        file = OwnFile(RECEIPT_FORMAT.dump(receipt).encode())
        self.replace_files(self.tree.state_dir, going=(), coming={RECEIPT_FILE: file})
        self._new_receipt = receipt

    def create_venv(self, venv: Venv, python: Python) -> None:
        """Make a venv where it will stay, as it cannot be renamed into place."""
        if venv.exists:
            self.replace_files(venv.path.parent, going=[venv.path.name], coming={})
        self._begin(_VenvStep(self.tree.relative(venv.path)))
        make_ignored_folder(venv.path)
        command = [python.executable, "-I", "-S", "-m", "venv", "--without-pip"]
        if numbers_in(python.version) >= (3, 13):
            command.append("--without-scm-ignore-files")  # or it would replace ours
        output = run_child([*command, venv.path], inherit=[self.children_lock])
        if not output.ok:
            raise Error(f"cannot make a venv at {venv.path}:{output.tail}", "Choose another -p or --python.")

    @contextmanager
    def changing_packages(self, venv: Venv, asked_for: Callable[[], Collection[str]]) -> Iterator[str]:
        """Let an installer change the venv. Yields the folder that will hold what it replaced.

        A new package whose name is not `asked_for` is one that the user has installed meanwhile.
        Installers unlink before they write, so hard links to every file are a full snapshot.
        """
        step = _PackagesStep(self.tree.relative(venv.path), self._new_undo_folder(), state="copying")
        snapshot = venv.path / step.undo_folder
        self._begin(step)
        make_ignored_folder(venv.path / UNDO_FOLDER)
        with log.step_if_slow("Saving", "a snapshot of the venv"):
            before = _stamps_below(venv.path)
            for path in before:
                link_or_copy(join(venv.path, path), join(snapshot, path))
        self._amend(step._replace(state="installing"))
        try:
            yield step.undo_folder
        finally:
            with uninterrupted():
                after = _stamps_below(venv.path)
                written = _changed_since(before, after)
                ours = asked_for()
                new = [dist for dist in venv.dists() if not (snapshot / dist.own_folder).exists()]
                users = [dist for dist in new if dist.name not in ours and dist.is_whole]
                dists = tuple(name for name in _dist_folders(venv) if Dist(venv.path, venv.site / name) not in users)
                self._amend(
                    step._replace(state="installed", written=without_keys(written, files_of(users)), dists=dists)
                )
        with log.step_if_slow("Copying", "the packages' text files out of the installer's cache"):
            untouched = _trim_snapshot(Venv(snapshot), unchanged=after.keys() - written.keys())
            for path in after.keys() - untouched:
                _stop_sharing(join(venv.path, path), staging=f"{snapshot}.new")

    def write_excludes(self, patterns: Sequence[str]) -> None:
        block = ExcludeBlock(self.tree)
        old_patterns = block.read()
        if old_patterns != list(patterns):
            self._begin(_ExcludeStep(tuple(old_patterns)))
            block.write(patterns)

    def move_git(self, move: Move, before: Head) -> Move:
        """Make a move, and return it as it was made."""
        git = self.tree.git._replace(inherit=[self.children_lock])
        if move.is_review:  # a hook may lie in the tree, or run what does
            git = git.without_hooks()
        move = ask_users_hooks(self.tree, git, move)
        if move.in_place:
            return move.make_in_place(self.tree, git, before)
        self._begin(move.journal_step(git, before))
        move.make(self.tree, git, before)
        return move

    @staticmethod
    def recover(tree: Tree, wait: bool) -> None:
        """Undo a run that was killed or could not be undone, and finish clearing up after one."""
        if tree.has_open_journal():
            Lock(tree.journal_dir / _CHILDREN_LOCK).acquire(tree.root, give_up_after=_ORPHAN_PATIENCE).close()
        remove_undo_folder(tree.unpacked_dir)
        remove_trial_worktree(tree)
        upgrade_journal(tree)
        if tree.has_open_journal():
            with log.step("Recovering", "from an interrupted run"):
                _undo_open_journal(tree, wait)
        hand_over_work(tree)
        closed = tree.state_dir / _CLOSED_JOURNAL
        if closed.exists():
            steps = _read_steps(tree, closed, [".json", ".undone"])
            receipt = RECEIPT_FORMAT.read_if_intact(tree.state_dir / RECEIPT_FILE) or Receipt()
            _remove_undo_data(tree, steps.values(), keep=receipt.replaced_packages)


def _stop_sharing(path: str, staging: str) -> None:
    """See to it that an edit to a hard-linked file cannot reach its other names. Its size and time stay."""
    status = os.lstat(path)
    if status.st_nlink == 1 or not stat.S_ISREG(status.st_mode):
        return
    with open(path, "rb", buffering=0) as file:
        start = file.read(1024)
        if not is_text(path, start):
            with suppress(PermissionError):
                make_read_only(path)
            return
        text = start + file.readall()
    write_new_file(staging, [text], status.st_mode)
    os.utime(staging, ns=(status.st_atime_ns, status.st_mtime_ns))
    os.unlink(path)  # as ext4 writes a file to disk at once if it is renamed over another
    os.rename(staging, path)


def _trim_snapshot(snapshot: Venv, unchanged: set[str]) -> set[str]:
    """Keep only the packages that were replaced, and return the other files.

    Those packages are kept whole, because uv reinstalls a version with files of the same size and time.
    """
    replaced = [dist for dist in snapshot.dists() if f"{dist.own_folder}/RECORD" not in unchanged]
    needless = unchanged - files_of(dist for dist in replaced if dist.info.suffix == ".dist-info")
    remove_files(snapshot.path, needless)
    return needless


def _rename(source: str | Path, target: str | Path) -> None:
    try:
        os.rename(source, target)
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.ENOSYS, errno.ENOTSUP) or not is_real_folder(source):
            raise
        raise CannotRenameFolder(
            f"the file system cannot rename the folder {source} ({error.strerror})",
            "If that is a venv, delete it yourself. Otherwise, keep the checkout on another file system.",
        ) from None


def _rename_contents(source: str, target: str | Path) -> None:
    """Rename all that a folder holds into another, but never through a symlink. A new folder goes as a whole."""
    for name in os.listdir(source):
        new = join(source, name)
        place = join(target, name)
        is_folder = is_real_folder(new)
        if is_folder and HOST is WINDOWS:  # which renames no folder while a virus scanner reads in it
            make_folder(place)
        if not is_folder or not lexists(place):
            os.rename(new, place)
        elif is_real_folder(place):
            _rename_contents(new, place)
        else:
            raise Error(f"{place} should be a folder, and is a file or a symlink", "Move it away.")


# ======================================================================================
# Git hooks
# ======================================================================================

# Our hooks go into git's usual folder if their names are free there. Otherwise they get a
# folder of their own, where a script for every hook passes the call on to the user's. So
# the user's hooks are never moved or edited, and find their own name and folder unchanged.

_HOOK_MARK = "# Made by `nightly.py hooks install`."
# When each of our hooks has work to do, as a shell test of the arguments that git gives it.
_HOOK_CONDITIONS = {
    "post-checkout": '[ "$3" = 1 ] && [ "$1" != "$2" ]',
    "post-merge": "true",
    "post-commit": "git rev-parse --quiet --verify HEAD^2 >/dev/null",  # a merge that had conflicts
    "post-rewrite": '[ "$1" = rebase ]',
}
# The user may add these later. For git's other hooks, it matters whether they exist.
_PASSED_ON_HOOKS = (
    "applypatch-msg",
    "commit-msg",
    "post-applypatch",
    "post-index-change",
    "post-receive",
    "post-update",
    "pre-applypatch",
    "pre-auto-gc",
    "pre-commit",
    "pre-merge-commit",
    "pre-push",
    "pre-rebase",
    "pre-receive",
    "prepare-commit-msg",
    "reference-transaction",
    "sendemail-validate",
    "update",
)


# The hooks run a copy of this file that lies in the clone. As a module it has bytecode, and so starts sooner.
# Collecting garbage during the import would only slow a hook down.
_HOOK_LAUNCHER = """\
import gc, sys
gc.disable()
sys.argv[0] = {program!r}
import nightly
nightly._run_and_exit()
"""
_HOOK_CALL = """\
if {condition}; then
  for python in {pythons}; do
    if command -v "$python" >/dev/null; then
      {variables}"$python" -E "${{0%/*}}/{program}" hooks run --event {name} </dev/null
      break
    fi
  done
fi
"""
_PYTHONS_IN_HOOK = r"for python in (?P<words>.*); do"


class _HookRecord(NamedTuple):
    """Where our git hooks are, if they stand in front of the user's own."""

    folder: str  # what we have set core.hooksPath to
    old_setting: str | None  # the clone's own core.hooksPath before that


_HOOKS_FORMAT = Format[_HookRecord]("record of hooks", 1, _HookRecord)


def _hook_script(name: str, program: str, users_folder: str | None) -> str:
    """Return the shell script of a hook. `program` is the folder of our copy, relative to the hook."""
    body = ""
    if name in _HOOK_CONDITIONS:
        pythons = [sys.executable, realpath(Python.running().executable), "python3", "python"]
        variables = ""
        if variable("NIGHTLY_CACHE_DIR"):
            variables = f"NIGHTLY_CACHE_DIR={shlex.quote(str(CACHE.home))} "
        body = _HOOK_CALL.format(
            condition=_HOOK_CONDITIONS[name],
            pythons=shlex.join(unique(Path(python).as_posix() for python in pythons)),
            variables=variables,
            program=program,
            name=name,
        )
    if users_folder:
        users_hook = shlex.quote(f"{users_folder}/{name}")
        body += f'if [ -x {users_hook} ]; then exec {users_hook} "$@"; fi\n'
    return _with_hook_header(body + "exit 0\n")


def _with_hook_header(body: str) -> str:
    """Return a hook's body with our header, which has a hash of the body so that an edit shows."""
    return f"#!/bin/sh\n{_HOOK_MARK} {short_hash(body)}\n{body}"


def _is_edited_hook(path: Path) -> bool:
    text = decode_exactly(path.read_bytes())
    *_, body = text.split("\n", maxsplit=2)
    return text != _with_hook_header(body)


class Hooks:
    """Our hooks in one clone, which all its worktrees share."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.git = tree.git
        self.usual_folder = tree.common_dir / "hooks"
        self.own_folder = tree.common_dir / OUR_FOLDER / "hooks"
        self._record_path = tree.common_dir / OUR_FOLDER / "hooks.json"
        self._copy = tree.common_dir / OUR_FOLDER / f"program/nightly{Path(__file__).suffix}"

    @staticmethod
    def _is_ours(path: Path) -> bool:
        return path.is_file() and _HOOK_MARK in read_text(path)

    def active_folder(self) -> Path:
        return self.git.folder / self.git.run("rev-parse", "--git-path", "hooks")

    def are_installed(self) -> bool:
        folder = self.active_folder()
        return all(self._is_ours(folder / name) for name in _HOOK_CONDITIONS)

    def _our_scripts(self) -> list[Path]:
        paths = [folder / name for folder in (self.usual_folder, self.own_folder) for name in _HOOK_CONDITIONS]
        return list(filter(self._is_ours, paths))

    def fault(self) -> str | None:
        """Return why the hooks cannot do their work, or None if nothing is wrong."""
        record = _HOOKS_FORMAT.read_if_intact(self._record_path)
        if record and record.folder != self.own_folder.as_posix():
            return "The clone has moved, and git no longer finds any hook"
        scripts = self._our_scripts()
        if not scripts:
            return None
        if len(scripts) < len(_HOOK_CONDITIONS):
            return "Some of the hooks were deleted or replaced"
        pythons = re.search(_PYTHONS_IN_HOOK, decode_exactly(scripts[0].read_bytes()))
        if pythons and not (self._copies() and any(map(shutil.which, shlex.split(pythons["words"])))):
            return "The nightly.py or the Python that the hooks run has gone"
        return None

    def _copies(self) -> list[Path]:
        """Return the copies of this program that the clone has. A copy is bytecode if the tool was run as such."""
        return [path for suffix in (".py", ".pyc") if (path := self._copy.with_suffix(suffix)).exists()]

    def _write_copy(self) -> None:
        write_atomically(self._copy, decode_exactly(OWN_CODE))
        for other in set(self._copies()) - {self._copy}:
            remove(other)
        write_atomically(self._copy.with_name("__main__.py"), _HOOK_LAUNCHER.format(program=PROGRAM))

    def update(self) -> None:
        """Have installed hooks run the release that is running now."""
        scripts = self._our_scripts()
        if not scripts:
            return
        if copies := self._copies():
            if copies[0].read_bytes() != OWN_CODE:
                self._write_copy()
            return
        are_untouched = all(map(self._is_ours, self.own_folder.glob("*"))) and not any(map(_is_edited_hook, scripts))
        if are_untouched and self.are_installed():  # by a release that kept no copy
            with uninterrupted():
                self.install()

    def _write(self, folder: Path, names: Iterable[str], users_folder: str | None) -> None:
        self._write_copy()
        program = Path(relpath(self._copy.parent, folder)).as_posix()
        for name in names:
            write_atomically(folder / name, _hook_script(name, program, users_folder))
            (folder / name).chmod(0o755)

    def install(self) -> None:
        self.remove()
        if self.own_folder.exists():
            raise Error(f"{self.own_folder} holds another tool's hooks", "Move them away, and run this again.")
        setting = self.git.ask("config", "--type=path", "core.hooksPath")
        are_names_taken = any(lexists(self.usual_folder / name) for name in _HOOK_CONDITIONS)
        # A symlink may lead to a folder that git tracks.
        if not setting and not are_names_taken and not self.usual_folder.is_symlink():
            self._write(self.usual_folder, _HOOK_CONDITIONS, users_folder=None)
            return
        existing = [path.name for path in self.active_folder().glob("*") if path.is_file() and not path.suffix]
        names = {*_HOOK_CONDITIONS, *_PASSED_ON_HOOKS, *existing}
        self._write(self.own_folder, names, users_folder=setting or self.usual_folder.as_posix())
        old_setting = self.git.ask("config", "--local", "core.hooksPath")
        _HOOKS_FORMAT.write(self._record_path, _HookRecord(self.own_folder.as_posix(), old_setting))
        self.git.run("config", "--local", "core.hooksPath", self.own_folder.as_posix())
        if not self.are_installed():
            self.remove()
            raise Error(
                "core.hooksPath is set in a place that overrules the clone's own config",
                "`git config --show-origin core.hooksPath` shows where. Move that setting, and run this again.",
            )

    def remove(self) -> None:
        record = _HOOKS_FORMAT.read(self._record_path)
        if record and self.git.ask("config", "--local", "core.hooksPath") == record.folder:
            if record.old_setting:
                self.git.run("config", "--local", "core.hooksPath", record.old_setting)
            else:
                self.git.run("config", "--local", "--unset", "core.hooksPath")
        remove(self._record_path)
        for path in [*self.own_folder.glob("*"), *self.usual_folder.glob("*")]:
            if not self._is_ours(path):
                continue
            if _is_edited_hook(path):
                self.tree.save(path.parent, [path.name], "is a hook of ours that you had edited")
            remove(path)
        remove(self._copy.parent)
        self._return_others_hooks()

    def _return_others_hooks(self) -> None:
        """Move other tools' hooks out of our folder. They install wherever git looks, which may have been there."""
        for path in list(self.own_folder.glob("*")):
            target = self.active_folder() / path.name
            if lexists(target):
                log.warn(f"git no longer runs {path}, which another tool put there; merge it into {target}")
            else:
                make_parent(target)
                shutil.move(path, target)
        remove_if_empty(self.own_folder)


# ======================================================================================
# Workspaces
# ======================================================================================

_DEFAULT_VENV = "venv"
_RELEASES_FILE = f"{OUR_FOLDER}/releases.json"
SCRATCH_WORKTREE_PREFIX = "nightly-bisect-"


class _Release(NamedTuple):
    version: str
    variant: str
    commit: str
    index_url: str | None


class _Releases(NamedTuple):
    """The releases that a clone's trees have had. Nothing else may tell a branch of one from the main branch."""

    releases: tuple[_Release, ...] = ()


_RELEASES_FORMAT = Format[_Releases]("record of releases", 1, _Releases)
# The first name's file and version are printed on a line of their own, after whatever the imports print.
_IMPORT_CHECK = """
import json, sys
modules = [__import__(name) for name in sys.argv[1:]]
print()
print(json.dumps([modules[0].__file__ or "an empty folder/", str(getattr(modules[0], "__version__", None))]))
"""
_HEADS_REMEMBERED = 50


class _ImportNotes(NamedTuple):
    """What the venv's import hook needs to know. Its code is in `_IMPORT_HOOK`."""

    commit: str  # the build's
    heads: tuple[str, ...] = ()  # commits at which the binaries were seen to fit
    built: Fingerprints = {}  # the sources that `build` has compiled  # noqa: RUF012
    unbuilt: tuple[str, ...] = ()
    edited_headers: tuple[str, ...] = ()
    caches: Mapping[str, str] = {}  # for each variable, the start of a folder's name


_IMPORT_NOTES_FORMAT = Format[_ImportNotes]("record for the import hook", 1, _ImportNotes)


def _salvaged_receipt(tree: Tree) -> Receipt:
    """Return a receipt to replace a damaged one. The cache knows which wheels the tree has used, and so its variant."""
    users = CACHE.users()
    entries = [entry for entry in CACHE.entries_of(tree.project.name) if str(tree.root) in users.get(entry.key, ())]
    if not entries:
        return Receipt()
    last = max(entries, key=lambda entry: entry.last_used)
    return Receipt(cleaned=Build(last.wheel.version, str(last.variant), commit="", wheels=(last.wheel,)))


def _main_worktrees_build(tree: Tree) -> Build | None:
    """Return the main worktree's build, whose variant, index and extras a new worktree starts from."""
    if tree.git_dir == tree.common_dir or tree.git_dir.name.startswith(SCRATCH_WORKTREE_PREFIX):
        return None
    try:
        receipt = RECEIPT_FORMAT.read(tree.common_dir / OUR_FOLDER / RECEIPT_FILE) or Receipt()
    except (DamagedFile, NewerFormat):
        return None
    return receipt.last_build


class Workspace(NamedTuple):
    """A tree and its venv, as a command finds them. Nothing here reaches the network."""

    tree: Tree
    venv: Venv  # it may not exist yet
    receipt: Receipt
    head: Head
    receipt_is_damaged: bool = False  # `receipt` is then what could be salvaged

    @staticmethod
    def of(tree: Tree, venv_path: Path | None = None, salvage: bool = False) -> Workspace:
        head = Task(tree.git.head)
        is_damaged = False
        try:
            receipt = tree.read_receipt()
        except DamagedFile:
            if not salvage:
                raise
            receipt = _salvaged_receipt(tree)
            is_damaged = True
        if not receipt.last_build:
            receipt = receipt._replace(cleaned=_main_worktrees_build(tree))
        if tree.is_copy_of(receipt.root) and os.path.isabs(receipt.venv or ""):
            # That venv is the original's.
            receipt = receipt._replace(root=str(tree.root), venv=_DEFAULT_VENV, verified=False)
        if venv_path is None:
            venv_path = tree.root / (receipt.venv or _DEFAULT_VENV)
        venv = Venv(Path(realpath(venv_path)))
        return Workspace(tree, venv, receipt, head.result(), is_damaged)

    @property
    def project(self) -> Project:
        return self.tree.project

    @property
    def git(self) -> Git:
        return self.tree.git

    @property
    def former_venv(self) -> Venv | None:
        """The venv that the tree is registered in, if the user has now chosen another."""
        if not self.receipt.venv:
            return None
        former = Venv((self.tree.root / self.receipt.venv).resolve())
        if former.path == self.venv.path or not former.exists:
            return None
        return former

    def without_headers(self) -> Workspace:
        """Return the workspace for a quick check. Nearly all placed files are headers, and none of those is shared."""
        if not self.project.headers:
            return self
        folder = self.project.headers.folder
        files = {path: file for path, file in self.receipt.files.items() if not path.startswith(folder)}
        return self._replace(receipt=self.receipt._replace(files=files))

    def reserved_folders(self) -> set[str]:
        """Return the folded paths of the folders that neither git nor a wheel may write into."""
        folders = [self.venv.path, self.tree.root / (self.receipt.venv or self.venv.path), CACHE.home]
        return self.tree.folded([OUR_FOLDER, UNDO_FOLDER, *map(self.tree.relative, folders)])

    def venv_fault(self) -> str | None:
        """Return why the venv cannot be used, in words that follow its name."""
        receipt = self.receipt
        if receipt.root and receipt.venv:
            is_the_recorded_one = self.venv.path == self.tree.root / receipt.venv
            if is_the_recorded_one and self.venv.path != Path(receipt.root, receipt.venv):
                return "was moved"  # with the tree, so its scripts name the old place
        if not self.venv.is_whole:
            return "is broken"
        return None

    def links_to_sources(self) -> set[str]:
        """Return the placed files that are symlinks to the sources of which the wheel has copies."""
        folders = tuple(folder.placed for folder in self.project.copied_folders)
        return {path for path, file in self.receipt.files.items() if file.is_symlink and path.startswith(folders)}

    def altered_among(self, paths: Iterable[str]) -> list[str]:
        return inspect_files(self.tree.root, with_keys(self.receipt.files, paths)).altered

    def rewritten_version(self) -> str | None:
        """Return the version in version.py, if it is not the build's. A linter or a local build rewrites that file."""
        path = self.project.version_module
        if not self.receipt.build or not self.altered_among([path]):
            return None
        version = version_file_value(read_text(self.tree.root / path), "__version__")
        if version == self.receipt.build.version:
            return None
        return version

    def has_local_build(self) -> bool:
        """Return whether the user has compiled the project, into the tree or the venv, since we placed its files."""
        build = self.receipt.build
        if not build or not self.project.native_sources:
            return False
        own = self.venv.dists_by_name().get(self.project.name)
        if own and own.is_users_editable and own.editable_source == self.tree.source:
            return not version_matches(build.registered_version, own.version)
        return bool(self.rewritten_version() and self.altered_among(filter(COMPILED_FILE.search, self.receipt.files)))

    def releases(self) -> tuple[_Release, ...]:
        """Return the releases that the clone has had, the latest first."""
        record = _RELEASES_FORMAT.read_if_intact(self.tree.common_dir / _RELEASES_FILE) or _Releases()
        return record.releases

    def record_releases(self) -> None:
        builds = [build for build in self.receipt.builds_with_commits if is_release(build.version)]
        if recent := [_Release(build.version, build.variant, build.commit, build.index_url) for build in builds]:
            releases = tuple(unique([*recent, *self.releases()]))
            _RELEASES_FORMAT.write(self.tree.common_dir / _RELEASES_FILE, _Releases(releases))

    def replaced_dists(self) -> list[Dist]:
        """Return the packages that the last changes replaced."""
        return [dist for folder in self.receipt.replaced_packages for dist in Venv(self.venv.path / folder).dists()]

    def other_editables(self) -> Dists:
        """Return the venv's editable installs of other projects."""
        dists = [dist for dist in self.venv.dists() if dist.is_editable and not self.is_own_registration(dist)]
        return {dist.name: dist for dist in dists if not self.project.includes(dist.name)}

    def is_own_registration(self, dist: Dist) -> bool:
        """Return whether a package is our registration of this tree, at its present path or the one before a move."""
        sources = [self.tree.source]
        if self.receipt.root:
            sources.append(Path(self.receipt.root, self.project.source))
        return dist.is_checkout and dist.editable_source in sources

    @staticmethod
    @contextmanager
    def locked(
        tree: Tree, venv_path: Path | None = None, dry_run: bool = False, wait: bool = True, salvage: bool = False
    ) -> Iterator[Workspace]:
        """Yield a workspace that this run has to itself, after rolling back any run that was killed."""
        _require_own_git_dir(tree)
        with tree.lock().acquire(tree.root, wait):
            if not dry_run:
                Journal.recover(tree, wait)
            elif tree.has_open_journal():
                raise Error("an earlier run was cut short, and must be undone first", "Run this without --dry-run.")
            workspace = Workspace.of(tree, venv_path, salvage)
            with workspace.venv.locked(wait):
                if workspace.receipt.format < RECEIPT_FORMAT.version and not dry_run:
                    workspace = workspace._replace(receipt=upgrade_receipt(tree, workspace.receipt))
                    workspace.record_releases()
                    Hooks(tree).update()
                yield workspace

    def import_failure(self, build: Build) -> str | None:
        """Return why the package does not import from the checkout, or None if it does."""
        package = self.project.package
        venv = self.venv
        modules = [wheel.name.replace("-", "_") for wheel in build.companions]
        names = [package, *(module for module in modules if (venv.site / module).is_dir())]
        command: list[str | Path] = [venv.python, "-c", _IMPORT_CHECK, *names]
        output = run_child(command, cwd=venv.scripts, env={SILENCES_IMPORT: "1"}, timeout=600)
        answers = re.findall(r'(?m)^\[".*"\]', output.text)
        if not output.ok or not answers:
            return printable(f"`import {', '.join(names)}` fails ({output.ending}):{output.tail}")
        file, version = json.loads(answers[-1])
        origin = Path(dirname(file)).resolve()
        if origin != self.tree.source / package:
            return f"`import {package}` finds {origin}, not this checkout; a .pth file may lead there"
        return self.version_fault(build, version)

    def version_fault(self, build: Build, found: str | None) -> str | None:
        """Return what is wrong if the package gives another version than its wheel does."""
        entry = CACHE.find(build.main_wheel)
        expected = entry and entry.version_value("__version__")
        if not expected or found == expected:
            return None
        return f"{self.project.package} gives its version as {found}, and the build is {expected}"

    def write_import_notes(self, unbuilt: Sequence[str]) -> None:
        """Tell the import hook whether the binaries fit HEAD, and what has and has not been compiled."""
        build = self.receipt.build
        assert build, "a tree without one is not registered"
        path = self.tree.state_dir / IMPORT_NOTES_FILE
        old = _IMPORT_NOTES_FORMAT.read_if_intact(path)
        heads: list[str] = []
        if old and old.commit == build.commit:
            heads += old.heads[-_HEADS_REMEMBERED:]
        if self.head.commit not in heads:
            heads.append(self.head.commit)
        notes = _ImportNotes(build.commit, tuple(heads), self.receipt.overlay.sources, tuple(unbuilt))
        if headers := self.project.headers:
            folder = CACHE.compiled_code_folder(build.main_wheel, self.tree.git_dir)
            notes = notes._replace(
                edited_headers=tuple(
                    sorted(name for name in self.links_to_sources() if name.startswith(headers.folder))
                ),
                caches={name: str(folder / name.removesuffix("_DIR").lower()) for name in headers.cache_variables},
            )
        if notes != old and os.access(self.tree.state_dir, os.W_OK):
            _IMPORT_NOTES_FORMAT.write(path, notes)


def _require_own_git_dir(tree: Tree) -> None:
    """Refuse a copy of a linked worktree, because it shares the original's HEAD, index and receipt."""
    link = read_text(tree.git_dir / "gitdir").strip()
    original = str((tree.git_dir / link).parent)
    if link and tree.is_copy_of(original):
        raise Error(
            f"{tree.root} is a copy of the worktree {original}, and git takes them for one",
            "Make another worktree with `git worktree add`.",
        )


# ######################################################################################
# Part 5: The pipeline
# ######################################################################################

# From the flags to a changed tree. Planning changes nothing.
#
#   Hardware                   `Hardware`: the GPUs, and the variants that they run (--auto)
#   Searches                   `Sources` is all that reaches the network; `Selection`; `BuildSearch`
#   Wheel sources              which build to take: the newest, the one for HEAD, its companions; CUTLASS
#   Targets                    `Target`: a build with its requirements, and the tools that the checkout pins
#   Installers                 pip and uv with their settings: `Installation`
#   Native sources             `NativeSources`: which edits an import runs, and which are not compiled yet
#   Planning                   `Plan`: which files to place and which packages to change (--dry-run)
#   Compiling                  `NativeBuild` compiles edits, and redirects the libraries' old code to them
#   Status                     `Status`: the problems and warnings that commands show, as text and as JSON
#   Applying                   `apply` carries a plan out, and writes the receipt

# ======================================================================================
# Hardware
# ======================================================================================

_OLDEST_DRIVERS: Mapping[int, Mapping[System, tuple[int, ...]]] = {  # for each major version of CUDA
    11: {LINUX: (450, 80, 2), WINDOWS: (452, 39)},
    12: {LINUX: (525, 60, 13), WINDOWS: (528, 33)},
    13: {LINUX: (580,), WINDOWS: (580,)},
}
_DRIVER_VERSION = r"(?<![\w.])\d{3,4}\.\d+(\.\d+)?"
_CAPABILITY_COLUMN = r",\s*(\d+\.\d+)"
_AMD_TARGET = r"gfx[0-9a-f]+"
_AMD_TARGET_NUMBER = r"(?m)^gfx_target_version (?P<number>[0-9]{1,9})$"
_AMD_CPU_TARGET = "gfx000"
# The cards that PyTorch's own ROCm builds have kernels for. AMD's builds list theirs.
_SERVED_AMD_TARGET = r"gfx(900|906|908|90a|942|950|1030|110[0-3]|115[01]|120[01])"
_WSL_PROGRAMS = "/usr/lib/wsl/lib"  # often not on PATH
_INTEL_VENDOR = "0x8086"
_INTEL_DG1_DEVICES = "0x490"  # the first discrete cards, which no build serves
_DISPLAY_CLASS = "0x03"


def _serves_capability(cuda: Variant, capability: str, is_arm: bool) -> bool:
    """Return whether PyTorch's builds for a CUDA version have kernels for a compute capability."""
    numbers = numbers_in(capability)
    if is_arm and numbers < (8, 0):
        return False
    if is_arm and numbers == (8, 7):
        return cuda.numbers >= (13, 2)
    if cuda.numbers <= (12, 6):
        return (5, 0) <= numbers <= (9, 0)
    return numbers >= (7, 5)


class Hardware(NamedTuple):
    driver: str | None = None  # NVIDIA's
    capabilities: tuple[str, ...] = ()  # of NVIDIA's cards
    amd: tuple[str, ...] = ()
    intel: tuple[str, ...] = ()  # discrete cards only
    is_arm: bool = False

    def __str__(self) -> str:
        found = []
        if self.driver:
            found.append(f"NVIDIA driver {self.driver}, compute capability {listed(self.capabilities or ['unknown'])}")
        if self.amd:
            found.append(f"AMD {listed(self.amd)}")
        if self.intel:
            found.append(f"Intel card at {listed(self.intel)}")
        return "; ".join(found) or "no supported GPU"

    def objection_to(self, variant: Variant) -> str | None:
        """Return why the driver or the cards cannot run a variant of PyTorch. One supported AMD card is enough."""
        if variant.family == "rocm" and not matching(_SERVED_AMD_TARGET, self.amd):
            return f"{variant} is not known to have kernels for {listed(self.amd)} (--rocm takes it all the same)"
        if variant.family != "cuda" or not self.driver:
            return None
        major = variant.numbers[0]
        nearest_known = min(_OLDEST_DRIVERS, key=lambda known: abs(known - major))
        drivers = _OLDEST_DRIVERS[nearest_known]
        needed = drivers.get(HOST, drivers[LINUX])
        if numbers_in(self.driver) < needed:
            return f"{variant} needs driver {dotted(needed)} or newer, and this one is {self.driver}"
        if major > nearest_known:
            return f"nightly.py does not know which driver {variant} needs"
        unserved = [card for card in self.capabilities if not _serves_capability(variant, card, self.is_arm)]
        if unserved:
            return f"{variant} does not support compute capability {listed(unserved)}"
        return None

    @staticmethod
    def detect(root: Path = Path("/")) -> Hardware:
        """Detect the GPUs with the help of the vendors' programs, which can take seconds."""
        cards = _query_driver("nvidia-smi", "--query-gpu=driver_version,compute_cap", "--format=csv,noheader")
        return Hardware.from_kernel(root, cards, agents=_query_driver("rocm_agent_enumerator"))

    @staticmethod
    def from_kernel(root: Path = Path("/"), cards: str = "", agents: str = "") -> Hardware:
        """Detect the GPUs from the kernel's files, and from any output of the vendors' programs that is given."""
        import platform

        reports = [
            cards,
            _read_kernel_file(root / "sys/module/nvidia/version"),
            _read_kernel_file(root / "proc/driver/nvidia/version"),
        ]
        amd = set(re.findall(_AMD_TARGET, agents))
        amd.update(_amd_cards_of_kernel(root))
        devices = sorted(root.glob("sys/bus/pci/devices/*"))
        return Hardware(
            driver=first(match[0] for match in re.finditer(_DRIVER_VERSION, "\n".join(reports))),
            capabilities=tuple(sorted(set(re.findall(_CAPABILITY_COLUMN, cards)))),
            amd=tuple(sorted(amd - {_AMD_CPU_TARGET})),
            intel=tuple(device.name for device in devices if _is_discrete_intel_card(device)),
            is_arm=platform.machine() == "aarch64",
        )

    def best_variant(
        self, system: System, available: Callable[[Variant], Sequence[Variant]]
    ) -> tuple[Variant, list[str]]:
        """Return the best variant that the hardware runs, and why better ones were passed over."""
        reasons = []
        for family, is_present in {"cuda": self.driver, "rocm": self.amd, "xpu": self.intel}.items():
            if not is_present or family not in system.families:
                continue
            variants = available(Variant(family))
            if not variants:
                reasons.append(f"there is no current {family} build for this Python")
            for variant in variants:
                objection = self.objection_to(variant)
                if objection is None:
                    return variant, reasons
                reasons.append(objection)
        return CPU, reasons


def _query_driver(program: str, *arguments: str) -> str:
    """Return what a vendor's program prints, or an empty string if it is absent or fails."""
    path = shutil.which(program) or shutil.which(program, path=_WSL_PROGRAMS)
    if path:
        with suppress(Error):
            with log.step_if_slow("Running", program):
                output = run_child([path, *arguments], timeout=15)
            if output.ok:
                return output.text
    return ""


def _read_kernel_file(path: Path) -> str:
    try:
        return read_text(path).strip()
    except OSError:
        return ""


def _is_discrete_intel_card(device: Path) -> bool:
    if re.match(r"\w+:00:", device.name):  # an integrated GPU sits on the root bus
        return False
    if _read_kernel_file(device / "vendor") != _INTEL_VENDOR:
        return False
    if _read_kernel_file(device / "device").startswith(_INTEL_DG1_DEVICES):
        return False
    return _read_kernel_file(device / "class").startswith(_DISPLAY_CLASS)


def _amd_cards_of_kernel(root: Path) -> Iterator[str]:
    """Yield the target name of each AMD card that the kernel lists.

    Where ROCm comes as wheels, only the kernel can tell. It writes gfx1151 as 110501, and gfx90a as 90010.
    """
    for path in root.glob("sys/class/kfd/kfd/topology/nodes/*/properties"):
        if match := re.search(_AMD_TARGET_NUMBER, _read_kernel_file(path)):
            major, rest = divmod(int(match["number"]), 10_000)
            minor, stepping = divmod(rest, 100)
            yield f"gfx{major}{minor:x}{stepping:x}"


# ======================================================================================
# Searches
# ======================================================================================

# ---- Sources -------------------------------------------------------------------------


class SourceOptions(NamedTuple):
    """Where the user wants wheels and commits to come from."""

    mirror: str | None = None
    index_url: str | None = None
    remote: str | None = None
    offline: bool = False


class Sources:
    """All that can reach the network on behalf of one workspace."""

    def __init__(self, workspace: Workspace, options: SourceOptions) -> None:
        tree = workspace.tree
        self.offline = options.offline
        self.mirror = as_url(options.mirror or variable("NIGHTLY_MIRROR") or DEFAULT_MIRROR)
        self.names_mirror = bool(options.mirror)
        self.index_url = None
        if options.index_url:
            self.index_url = as_url(options.index_url)
        self.pip_settings = PipSettings.for_venv(workspace.venv.path)
        self.http = Http(self.pip_settings, options.offline)
        self.fetcher = Fetcher(self.http, tree.root, tree.git_dir, workspace.receipt.builds)
        self.upstream = Upstream(tree, workspace.head, options.remote, options.offline)
        self.links = cache(self.http.links)
        self._wheels_in_use = [wheel for build in workspace.receipt.builds for wheel in build.all_wheels]
        # Stored URLs have no credentials, and may need these.
        for url in filter(None, (self.mirror, self.index_url, self.pip_settings.main_index)):
            self.http.credentials.take_from(url)

    def with_credentials(self, index: str) -> str:
        """Return a stored index URL as the user gave it, with its credentials, if this run was given that index."""
        on_mirror = folder_url(self.mirror, name_of(index.rstrip("/")))
        for url in (self.index_url, on_mirror):
            if url and public_url(url) == index:
                return url
        return index

    def wheels_of(self, name: str, index: str) -> list[Wheel]:
        """Return a distribution's wheels on an index or, offline, in the cache."""
        if self.offline:
            return [entry.wheel for entry in CACHE.entries_of(name)]
        return wheels_among(self.links(index, name), index, name) + self.wheels_in_use(name, public_url(index))

    def newest_wheel(self, requirement: Requirement, indexes: Iterable[str], python: Python) -> Wheel | None:
        wheels = [wheel for index in indexes for wheel in self.wheels_of(required_name(requirement), index)]
        return first(wheel for wheel in python.best_wheels(wheels) if accepts(requirement, wheel.version))

    def wheels_in_use(self, name: str, listed_on: str | None) -> list[Wheel]:
        """Return a distribution's wheels that the tree has used from an index.

        A file that is no longer listed stays on the server for a while.
        """
        return [wheel for wheel in self._wheels_in_use if wheel.name == name and wheel.listed_on == listed_on]


# ---- What is asked for ---------------------------------------------------------------


class Selection(NamedTuple):
    """Which build the user asks for."""

    variant: Variant | None = None
    auto: bool = False
    day: date | None = None
    wheel_version: str | None = None
    wheel: str | None = None  # a path or a URL
    extras: tuple[str, ...] = ()  # what --with names
    editable_version: str | None = None
    manifest: Mapping[str, PinnedSource] = {}  # by the names of the distributions

    def with_earlier_extras(self, workspace: Workspace, without: Sequence[str]) -> Selection:
        """Return the selection with the requirements that --with has named, now or earlier, and --without has not."""
        by_name = {}
        if last := workspace.receipt.last_build:
            by_name = {required_name(text): parse_requirement(text) for text in last.extras}
        removed = set(map(canonical, without))
        for name in sorted(removed - by_name.keys()):
            log.warn(f"--without {name} changes nothing, as --with has added only: {listed(by_name)}")
        by_name |= {required_name(text): parse_requirement(text) for text in self.extras}
        # A new --with replaces an old one, but those of one command line add up.
        for requirement in map(parse_requirement, self.extras):
            by_name[required_name(requirement)].extras |= requirement.extras
        for requirement in by_name.values():
            _check_extra(workspace.project, requirement)
        return self._replace(extras=tuple(str(by_name[name]) for name in sorted(by_name.keys() - removed)))


class BuildSearch(NamedTuple):
    """All that the choice of a build depends on."""

    workspace: Workspace
    sources: Sources
    selection: Selection
    interpreter: Task[Python]  # it is probed while the index is read
    editables: Dists  # the editable installs of other folders that the venv will keep

    @property
    def project(self) -> Project:
        return self.workspace.project

    @property
    def python(self) -> Python:
        """The interpreter that the wheels must fit."""
        return self.interpreter.result()

    @property
    def base_checkout(self) -> Dist | None:
        """The checkout, in the same venv, of the project that this one is built against."""
        return first(
            dist for dist in self.editables.values() if dist.name == self.project.built_against and dist.is_checkout
        )


def _check_extra(project: Project, requirement: Requirement) -> None:
    name = required_name(requirement)
    is_the_project_itself = name == project.name and not requirement.extras
    if requirement.url or requirement.marker or is_the_project_itself:
        raise Error(f"cannot add {requirement}", "--with takes another package's name, with or without a version.")
    if name == project.built_against:
        raise Error(f"{name} comes with this build already", f"Leave out --with {name}.")
    if requirement.specifier and project.decides_version_of(name):
        raise Error(f"the version of {name} follows the build", f"Write --with {name}, and pin the build.")


# ======================================================================================
# Wheel sources
# ======================================================================================

# ---- What a wheel source does --------------------------------------------------------


def _wheel_at(search: BuildSearch, location: str) -> Wheel:
    """Return the wheel that --wheel names, by path or URL."""
    address, has_hash, sha256 = location.partition("#sha256=")
    wheel = Wheel.at(as_url(address) + has_hash + sha256)
    if not wheel or not search.project.includes(wheel.name):
        raise Error(
            f"{address} is not named like a wheel of {search.project.name}",
            "Keep the name that it was published under.",
        )
    if has_hash and not re.fullmatch("[0-9a-f]{64}", wheel.sha256 or ""):
        raise Error(f"{sha256!r} is not a sha256", "Give all 64 hexadecimal digits after #sha256=.")
    return _with_local_hash(search.python.require_wheel(wheel.filename, [wheel]))


def _with_local_hash(wheel: Wheel) -> Wheel:
    """Return the wheel with its hash if it is a local file, which may have been rebuilt under the same name."""
    if wheel.sha256 or not is_file_url(wheel.url):
        return wheel
    path = path_of(wheel.url)
    if path.is_file():
        require_size(path, path.stat().st_size, WHEEL_LIMIT)
        return wheel._replace(sha256=sha256_of(path).hexdigest())
    if not CACHE.find(wheel):
        raise Error(f"there is no file {path}", "Check the path after --wheel.")
    return wheel


class _WheelSource(Protocol):
    """A way in which projects publish their wheels."""

    def available_wheels(self, search: BuildSearch) -> Sequence[Wheel]:
        """Return the main wheel of each build that fits the interpreter, newest first."""

    def build_for_head(self, search: BuildSearch) -> CachedBuild:
        """Return the build that the flags pin, else the one that belongs with the source as it is."""

    def requirement_index(self, search: BuildSearch, entry: Entry) -> str | None:
        """Return the index, besides the user's own, that has the packages which belong with a wheel."""

    def mismatch(self, tree: Tree, build: Build, behind: int) -> str | None:
        """Return why the build does not belong with the source, if HEAD lacks that many of its commits."""

    def import_advice(self, search: BuildSearch, build: Build) -> str | None:
        """Return what to try if the source does not import with the build."""

    def repair_flags(self, receipt: Receipt, build: Build) -> list[str]:
        """Return the flags with which the project's `sync_command` sets the receipt's tree up again."""


# ---- The nightlies on an index -------------------------------------------------------


class Candidates(NamedTuple):
    """The builds of one variant."""

    where: str
    wheels: Sequence[Wheel]  # those that fit the interpreter, newest first
    all_wheels: Sequence[Wheel]
    index_url: str | None = None  # to remember, if they are not from the mirror
    is_rolling: bool = False  # its variant changes from one night to another, and is no choice

    def warn_if_newest_does_not_fit(self) -> None:
        wheel = self.wheels[0]
        latest_version = newest_first({other.version for other in self.all_wheels})[0]
        if (public_part(latest_version), date_of(latest_version)) != (public_part(wheel.version), wheel.date):
            log.warn(
                f"the newest build, {latest_version}, has no wheel for this Python and platform; taking {wheel.version}"
            )

    def of_day(self, day: date) -> Wheel:
        for wheel in self.wheels:
            if wheel.date == day:
                return wheel
        cause = f"{self.where} has no build of {day} for this Python and platform"
        days = sorted({wheel.date for wheel in self.wheels if wheel.date})
        if not days:
            raise Error(cause, "Its versions carry no dates: choose one with --wheel-version.")
        position = bisect_left(days, day)
        nearest = days[max(position - 1, 0) : position + 1]
        raise Error(cause, f"The nearest: {listed(nearest)}. `{PROGRAM} list`, for this variant, shows all.")

    def of_version(self, version: str) -> Wheel:
        for wheel in self.wheels:
            if version_matches(version, wheel.version):
                return wheel
        versions = [wheel.version for wheel in self.wheels]
        raise Error(
            f"{self.where} has no version {version} for this Python and platform",
            f"It has: {listed(versions, 12)}.",
        )


_Availability = Callable[[Variant], Sequence[Variant]]  # the variants of a kind that are published, highest first


def _wanted_variant(search: BuildSearch, available: _Availability) -> Variant:
    """Return the variant asked for, else what the pinned version, a checkout in the venv or the last build implies."""
    selection = search.selection
    if selection.auto:
        hardware = Hardware.detect()
        variant, reasons = hardware.best_variant(search.python.system, available)
        log.say("Detected", "; ".join([str(hardware), *reasons, f"using the {variant} build"]))
        return variant
    implied = Variant.of_version(selection.wheel_version or "")
    if not implied and search.base_checkout:
        implied = Variant.of_version(search.base_checkout.version)
    if selection.variant:
        if implied and selection.variant.covers(implied):
            return implied
        return selection.variant
    if implied:
        return implied
    if last := search.workspace.receipt.last_build:
        return Variant.parse(last.variant) or CPU
    return CPU


def _require_published_for(system: System, variant: Variant) -> None:
    if variant.family not in system.families:
        flags = [f"--{family}" for family in system.families]
        raise Error(f"there are no {variant.family} builds for {system.name}", f"It has: {listed(flags)}.")


def _fitting_variants(mirror: Mirror, python: Python, kind: Variant) -> list[Variant]:
    """Return the variants of a kind that are still built, and have a wheel for the interpreter."""
    return [variant for variant in mirror.current_variants(kind) if python.best_wheels(mirror.wheels(variant))]


def _highest_variant(mirror: Mirror, python: Python, kind: Variant) -> Variant:
    try:
        current = mirror.current_variants(kind)
    except NotFound as error:
        raise Error(
            f"cannot list the variants: {error}",
            "Check --mirror, or name a version, as in --cuda 13.0.",
        ) from None
    if not current:
        raise mirror.no_variant_error(kind)
    highest = current[0]
    variant = first(_fitting_variants(mirror, python, kind)) or highest
    if variant != highest:
        log.warn(f"{highest} has no wheel for this Python and platform; taking {variant}")
    return variant


def _candidates_on_mirror(search: BuildSearch) -> Candidates:
    mirror = Mirror(search.sources.http, search.sources.mirror, search.project.name)
    variant = _wanted_variant(search, lambda kind: _fitting_variants(mirror, search.python, kind))
    if variant != CPU:
        _require_published_for(search.python.system, variant)
    if not variant.is_exact:
        variant = _highest_variant(mirror, search.python, variant)
    wheels = mirror.wheels(variant)
    if not wheels:
        raise mirror.no_variant_error(variant)
    if mirror.is_stale(variant):
        log.warn(f"{variant} is no longer being built: its last wheel is of {last_date(wheels)}")
    return Candidates(mirror.page_url(variant), search.python.best_wheels(wheels), wheels)


def _known_wheels(search: BuildSearch, belongs: Callable[[Wheel], bool]) -> dict[Wheel, Variant | None]:
    """Return the cache's wheels that belong with an index, and the tree's last one, each with its variant."""
    last = search.workspace.receipt.last_build
    entries = CACHE.entries_of(search.project.name)
    return {one.wheel: one.variant for one in entries if belongs(one.wheel) or (last and one.wheel in last.wheels)}


def _variant_on_index(search: BuildSearch, variants: Sequence[Variant], has_one_family: bool) -> Variant:
    """Return the variant to look for among those that an index has."""
    if has_one_family and search.selection.auto and variants[0].family == "rocm" and Hardware.detect().amd:
        return Variant("rocm")  # the wheel itself tells which cards it has kernels for
    return _wanted_variant(search, lambda kind: list(filter(kind.covers, variants)))


def _candidates_on_index(search: BuildSearch, index_url: str | None) -> Candidates:
    """Return the builds of one variant on an index that may have several. Offline, the cache stands in for it."""
    name = search.project.name
    selection = search.selection

    def would_be_listed(wheel: Wheel) -> bool:
        if index_url:
            return wheel.listed_on == public_url(index_url)
        return wheel.is_nightly  # and not a release that another clone has fetched

    if index_url and not search.sources.offline:
        where = folder_url(index_url, name)
        remedy = "Check --index-url."
        variant_of = {one: one.variant for one in wheels_among(search.sources.links(index_url, name), index_url, name)}
    else:
        where = "the cache"
        remedy = RUN_ONLINE_ADVICE
        variant_of = _known_wheels(search, lambda wheel: bool(selection.wheel_version) or would_be_listed(wheel))
    if not variant_of:
        raise Error(f"{where} has no wheel of {name}", remedy)

    variants = sorted(set(filter(None, variant_of.values())), reverse=True)
    has_one_family = index_url is not None and len({variant.family for variant in variants}) == 1
    wanted = _variant_on_index(search, variants, has_one_family)
    chosen = first(filter(wanted.covers, variants))
    if variants and not chosen and (selection.variant or selection.auto or not has_one_family):
        raise Error(f"{where} has no {wanted} build of {name}", f"It has: {listed(variants, 20)}.")
    names_version = selection.variant is not None and bool(selection.variant.numbers)
    is_rolling = has_one_family and not names_version and all(has_dated_local_part(one.version) for one in variant_of)
    wheels = [wheel for wheel, variant in variant_of.items() if is_rolling or chosen in (None, variant)]
    return Candidates(where, search.python.best_wheels(wheels), wheels, index_url and public_url(index_url), is_rolling)


def _leads_to_mirror(search: BuildSearch, last: Build) -> bool:
    """Return whether the flags ask to leave the last build's index for the mirror.

    On AMD's index, --auto asks for the card's kernels instead.
    """
    if search.selection.variant or search.sources.names_mirror:
        return True
    return search.selection.auto and not has_dated_local_part(last.version)


def _remembered_index(search: BuildSearch, follows_head: bool) -> str | None:
    """Return the --index-url of an earlier run, or None for the mirror.

    As the checkout goes between a release and the main branch, each gets the index that it had.
    """
    workspace = search.workspace
    selection = search.selection
    last = workspace.receipt.last_build
    if not last or _leads_to_mirror(search, last):
        return None
    if selection.wheel_version or has_dated_local_part(last.version):
        return last.index_url
    releases = [release for release in workspace.releases() if release.variant == last.variant]
    if selection.day or not follows_head:
        releases = [release for release in releases if release.version == last.version]
    for release in releases:
        if release.index_url and search.sources.upstream.is_ancestor(release.commit, workspace.head.commit):
            return release.index_url
    if is_release(last.version) and (series := Series.of_checkout(workspace)) and not series.is_release:
        # Back on the main branch: the last nightly's index, which may be the mirror.
        return first(build.index_url for build in workspace.receipt.builds if date_of(build.version))
    return last.index_url


def find_candidates(search: BuildSearch, follows_head: bool = False) -> Candidates:
    """Return the builds on the index that is named, else on the one that is remembered, else on the mirror."""
    index_url = search.sources.index_url or _remembered_index(search, follows_head)
    if index_url or search.sources.offline:
        candidates = _candidates_on_index(search, index_url)
    else:
        candidates = _candidates_on_mirror(search)
    if not candidates.wheels:  # this raises the error that says why
        search.python.require_wheel(f"{search.project.name} in {candidates.where}", candidates.all_wheels)
    return candidates


def _including_cached(search: BuildSearch, candidates: Candidates) -> Candidates:
    """Add what the index no longer lists, or never did, but the cache has or the tree has used."""
    sample = candidates.wheels[0]
    kind = sample.variant or CPU
    if candidates.is_rolling:
        kind = Variant(kind.family)
    known = _known_wheels(search, lambda wheel: wheel.listed_on == sample.listed_on)
    if not search.sources.offline:
        for wheel in search.sources.wheels_in_use(search.project.name, sample.listed_on):
            known.setdefault(wheel, wheel.variant)
    others = [wheel for wheel, variant in known.items() if kind.covers(variant or CPU)]
    return candidates._replace(wheels=search.python.best_wheels([*candidates.wheels, *others]))


# ---- Release series ------------------------------------------------------------------

_RELEASE_TAG = r"v[0-9]+\.[0-9]+\.[0-9]+"


class Series(NamedTuple):
    """The release series, such as 2.13, or the main branch, that a checkout is on."""

    version: str  # as `version.txt`, a tag or the branch's name has it
    is_release: bool  # and not upstream's main branch

    @staticmethod
    def of_checkout(workspace: Workspace) -> Series | None:
        """Return the series that the checkout is on, or None if version.txt has no version.

        PyTorch's release branches keep a version.txt like `2.8.0a0`, so tags and branch names count too.
        """
        git = workspace.git
        declared = first(content_lines(read_text(workspace.tree.root / VERSION_FILE))) or ""
        if not parse_version(declared):
            return None
        final = dotted(numbers_in(declared)[:3])
        branch = workspace.head.branch
        if not branch and (tags := matching(_RELEASE_TAG, git.run("tag", "--points-at", "HEAD").split())):
            return Series(tags[0].removeprefix("v"), is_release=True)
        series = dotted(series_of(declared))
        if tagged := _last_release_under_head(workspace, series):
            return Series(max(final, tagged, key=numbers_in), is_release=True)
        release = f"refs/heads/release/{series}"
        is_named_so = branch and release in (f"refs/heads/{branch}", git.ask("config", f"branch.{branch}.merge"))
        if not is_prerelease(declared) or is_named_so or _has_commits_of_release(workspace, series):
            return Series(final, is_release=True)
        return Series(declared, is_release=False)

    def wheels_among(self, wheels: Sequence[Wheel]) -> list[Wheel]:
        """Return the wheels of this series. An index may have several series side by side, as AMD's has."""
        own = [wheel for wheel in wheels if series_of(wheel.version) == series_of(self.version)]
        if self.is_release:
            return [wheel for wheel in own if not is_prerelease(wheel.version)]
        from_main = [wheel for wheel in wheels if is_prerelease(wheel.version)]
        if not from_main:
            return own
        # The main branch goes on from one series to the next. Two that share days are two branches.
        own = [wheel for wheel in own if is_prerelease(wheel.version)]
        others = [wheel for wheel in from_main if series_of(wheel.version) != series_of(self.version)]
        shared_days = {wheel.date for wheel in own} & {wheel.date for wheel in others}
        if len(shared_days - {None}) < 2:
            return from_main
        return own

    def release_advice(self, sources: Sources, variant: Variant | None) -> str:
        """Return advice with the command that takes a release's own wheel, which lies beside the nightlies."""
        mirror = public_url(sources.mirror).rstrip("/")
        if not mirror.endswith("/nightly"):
            mirror = DEFAULT_MIRROR
        index = f"{mirror.removesuffix('/nightly')}/{variant or CPU}"
        return f"Take the release's wheel with `{PROGRAM} sync --index-url {index} --wheel-version {self.version}`."


def _has_commits_of_release(workspace: Workspace, series: str) -> bool:
    """Return whether HEAD shares commits with a series' release branch or tags that the main branch lacks."""
    git = workspace.git
    releases = git.commits_at(
        f"refs/heads/release/{series}", f"refs/remotes/*/release/{series}", f"refs/tags/v{series}.*"
    )
    if not releases:
        return False
    shared = git.ask("merge-base", "HEAD", *releases)
    if shared is None:
        return False
    on_main = git.commits_at("refs/remotes/*/main", "refs/remotes/*/viable/strict")
    on_main += [build.commit for build in workspace.receipt.builds_with_commits if is_prerelease(build.version)]
    # Our own pulls move no ref. What is from before the release was cut says nothing about later commits.
    if on_main and not git.has_commits_beyond(on_main, releases):
        return False
    return git.has_commits_beyond([shared], on_main)


def _last_release_under_head(workspace: Workspace, series: str) -> str | None:
    """Return the highest release of a series that HEAD contains, going by tags and the builds the clone has had."""
    git = workspace.git
    tags = git.run("tag", "--merged", "HEAD", "--list", f"v{series}.*").split()
    versions = [tag.removeprefix("v") for tag in matching(_RELEASE_TAG, tags)]
    for known in workspace.releases():
        if known.version.startswith(f"{series}.") and git.is_ancestor(known.commit, "HEAD"):
            versions.append(public_part(known.version))
    return max(versions, key=numbers_in, default=None)


def _filter_by_series(candidates: Candidates, series: Series | None) -> Candidates:
    """Return the candidates of a series, or all of them if none is of that series."""
    if series is None or not (wheels := series.wheels_among(candidates.wheels)):
        return candidates
    # One wheel of each version is enough to tell which is the newest.
    samples = {wheel.version: wheel for wheel in candidates.all_wheels}
    return candidates._replace(wheels=wheels, all_wheels=series.wheels_among(list(samples.values())) or wheels)


# ---- The wheels that go with a nightly -----------------------------------------------

_NEAREST_CANDIDATES = 5  # of each, at least the metadata has to be downloaded
DEVICE_EXTRA = "device-"  # AMD's kernels come with an extra for each kind of card


def _time_between(version: str, other: str) -> timedelta:
    """Return the time between two builds, or zero if either has no date."""
    one_day = date_of(version)
    other_day = date_of(other)
    if one_day is None or other_day is None:
        return timedelta(0)
    return abs(one_day - other_day)


def extras_for(with_packages: Iterable[str], name: str) -> set[str]:
    """Return the extras in the brackets of `--with NAME[...]`."""
    requirements = map(parse_requirement, with_packages)
    return {extra for requirement in requirements if required_name(requirement) == name for extra in requirement.extras}


def _with_device_extras(search: BuildSearch, description: WheelInfo) -> BuildSearch:
    """Return the search with extras for the kernels of this machine's cards, if --auto was given.

    Warn if the wheel will have no kernels.
    """
    name = description.wheel.name
    offered = [extra for extra in description.metadata.values("Provides-Extra") if extra.startswith(DEVICE_EXTRA)]
    if not offered:
        return search
    extras = extras_for(search.selection.extras, name)
    if search.selection.auto:
        cards = Hardware.detect().amd
        extras.update(set(offered) & {DEVICE_EXTRA + card for card in cards})
        if extras.isdisjoint(offered):
            raise Error(
                f"{name} on this index has no kernels for {listed(cards)}, only: {listed(offered, 40)}",
                "Use --cpu in place of --auto, and leave out --index-url.",
            )
    if extras.isdisjoint(offered):
        log.warn(
            f"{name} on this index has no GPU kernels of its own; add --auto, or name your card as in "
            f"--with '{name}[{offered[0]}]'. There are: {listed(offered, 40)}"
        )
        return search
    texts = {required_name(text): text for text in search.selection.extras}
    texts[name] = f"{name}[{','.join(sorted(extras))}]"
    selection = search.selection._replace(extras=tuple(texts[key] for key in sorted(texts)))
    return search._replace(selection=selection)


def _lies_inside_package(project: Project, entry: Entry) -> bool:
    package = f"{project.source}{project.package}/"
    return any(path.startswith(package) for path in project.destinations_of(entry.members).values())


def _parts_of_build(search: BuildSearch, main: Entry, index: str | None) -> list[Wheel]:
    """Return the wheels that the main one requires at its own version, and whose files lie inside its package."""
    sources = search.sources
    markers = search.python.markers
    parts: dict[str, Wheel] = {}

    def needs_of(requirement: Requirement) -> list[Requirement]:
        name = required_name(requirement)
        is_sibling = parse_version(pinned_version(requirement) or "") == parse_version(main.wheel.version)
        if not is_sibling or name in (main.wheel.name, search.project.built_against):
            return []
        wheel = sources.newest_wheel(requirement, [index or sources.pip_settings.main_index], search.python)
        if not wheel or not _lies_inside_package(search.project, sources.fetcher.fetch(wheel)):
            return []
        parts[name] = wheel
        return sources.fetcher.fetch(wheel).metadata.requirements(markers, requirement.extras)

    extras = extras_for(search.selection.extras, main.wheel.name)
    reachable(main.metadata.requirements(markers, extras), needs_of)
    return list(parts.values())


def is_of_same_release(name: str, version: str, base_version: str) -> bool:
    """Return whether a project's version goes with that of what it is built against, as far as their numbers tell."""
    project = project_named(name)
    if project is None or project.minor_version_lead is None:
        return True
    minor = series_of(version)[-1]
    return minor == series_of(base_version)[-1] + project.minor_version_lead


def is_built_for(wheel: Wheel, requirement: Requirement, base_version: str) -> bool:
    """Return whether a wheel works with a version of the project that it is built against.

    AMD's wheels accept any version, although they work only with their own release or with the main branch.
    """
    if requirement.specifier:
        return accepts(requirement, base_version)
    are_from_main = is_prerelease(wheel.version) and is_prerelease(base_version)
    return are_from_main or is_of_same_release(wheel.name, wheel.version, base_version)


def _nearest_fitting(search: BuildSearch, wheels: Iterable[Wheel], name: str, version: str) -> Wheel | None:
    """Return the wheel nearest in date to a package's version, among those whose metadata accepts that version."""
    is_dated = date_of(version) is not None
    variants = (Variant.of_version(version), None)
    candidates = [wheel for wheel in wheels if wheel.variant in variants and bool(wheel.date) == is_dated]
    candidates.sort(key=lambda wheel: _time_between(wheel.version, version))
    if has_dated_local_part(version):  # each day has several series
        candidates.sort(key=lambda wheel: not is_of_same_release(wheel.name, wheel.version, version))
    if is_dated:
        del candidates[_NEAREST_CANDIDATES:]
    for wheel in candidates:
        requirements = search.sources.fetcher.describe(wheel).metadata.requirements(search.python.markers)
        if all(
            is_built_for(wheel, requirement, version)
            for requirement in requirements
            if required_name(requirement) == name
        ):
            return wheel
    return None


def _extras_with_indirect_companions(search: BuildSearch) -> list[str]:
    """Return the packages that --with names, and the companions that they need, as far as the venv can tell."""
    extras = search.selection.extras
    if not extras:
        return []
    needed = reachable_names(extras, search.workspace.venv.dists_by_name(), search.python.markers)
    return [*extras, *(name for name in search.project.companions if name in needed)]


def _companion_candidates(search: BuildSearch, names: Iterable[str], index: str | None) -> dict[str, list[Wheel]]:
    """Return the wheels of each named package that follows the build. One with a checkout in the venv needs none."""
    project = search.project
    last = search.workspace.receipt.last_build
    known = set(project.companions)
    if last:
        known.update(wheel.name for wheel in last.companions)
    candidates = {}
    for requirement in map(parse_requirement, names):
        name = required_name(requirement)
        if requirement.specifier or name == project.name or name in search.editables:
            continue
        if index is None and name not in project.companions:
            continue
        wheels = search.sources.wheels_of(name, index or search.sources.pip_settings.main_index)
        if pinned := search.selection.manifest.get(name):
            wheels = [wheel for wheel in wheels if version_matches(pinned.version, wheel.version)]
        if name in known or any(wheel.date for wheel in wheels):
            candidates[name] = search.python.best_wheels(wheels)
    return candidates


def base_version(search: BuildSearch, wheel: Wheel, requirement: Requirement, index: str | None) -> str | None:
    """Return the version of the build that a wheel is built against.

    The wheel's requirement alone would accept any variant, or a release.
    """
    if not index or not (wheel.date or wheel.variant):
        return None
    name = required_name(requirement)

    def fits(version: str) -> bool:
        is_same_kind = Variant.of_version(version) == wheel.variant and bool(date_of(version)) == bool(wheel.date)
        return is_same_kind and is_built_for(wheel, requirement, version)

    def distance(version: str) -> tuple[bool, timedelta, bool, tuple[int, ...]]:
        """Return a sort key that puts the best version for the wheel first.

        Out of several series of one day, the wheel goes with its own, or else with the oldest that it accepts.
        """
        is_other_kind = is_prerelease(version) != is_prerelease(wheel.version)
        is_other_series = not is_of_same_release(wheel.name, wheel.version, version)
        return is_other_kind, _time_between(wheel.version, version), is_other_series, series_of(version)

    at_hand = [*search.workspace.venv.dists(), *search.workspace.replaced_dists()]  # so that a rollback needs no index
    versions = [dist.version for dist in at_hand if dist.name == name and fits(dist.version)]
    if not any(pinned_version(requirement) or not _time_between(wheel.version, version) for version in versions):
        on_index = search.python.best_wheels(search.sources.wheels_of(name, index))
        versions += [other.version for other in on_index if fits(other.version)]
    if not wheel.date:
        return first(versions)  # the one at hand, else the newest
    return min(versions, key=distance, default=None)


def _companions_base(search: BuildSearch, main: Wheel, index: str | None) -> tuple[str, str]:
    """Return the name and version of what the companions must be built against, as the main wheel may be too."""
    if checkout := search.base_checkout:
        return checkout.name, checkout.version
    if name := search.project.built_against:
        for requirement in search.sources.fetcher.describe(main).metadata.requirements(search.python.markers):
            if required_name(requirement) == name and (version := base_version(search, main, requirement, index)):
                return name, version
    return main.name, main.version


def _find_companions(search: BuildSearch, entry: Entry, index: str | None) -> list[Wheel]:
    """Return the companion wheels that follow the build. A release never stands in for a nightly."""
    main = entry.wheel
    companions = []
    for name, wheels in _companion_candidates(search, _extras_with_indirect_companions(search), index).items():
        if not main.date and name not in search.project.companions:
            continue
        base, version = _companions_base(search, main, index)
        wheel = _nearest_fitting(search, wheels, base, version)
        if wheel is None:
            where = index or search.sources.pip_settings.main_index
            if search.sources.offline:
                where = "the cache"
            raise UnusableBuild(
                f"{where} has no {name} built for {base} {version}",
                f"Choose another --date, or go on --without {name}.",
            )
        if _time_between(wheel.version, main.version) > STALE_AFTER:
            log.warn(f"the nearest {name} is of {wheel.date}, and may not work with a build of {main.date}")
        companions.append(wheel)
    return companions


def _possible_companions(search: BuildSearch, build: Build, index: str | None) -> dict[str, Wheel | None]:
    """Return the matching wheel, or None, for each companion that a package of --with may turn out to need.

    Only the installer can tell whether a package that is not in the venv yet needs one of them.
    """
    if not build.other_extras or not build.main_wheel.date:
        return {}
    if not unmet_requirements(build.other_extras, search.workspace.venv.dists_by_name(), search.python.markers):
        return {}
    own_names = {wheel.name for wheel in build.all_wheels}
    base, version = _companions_base(search, build.main_wheel, index)
    candidates = _companion_candidates(search, set(search.project.companions) - own_names, index)
    return {name: _nearest_fitting(search, wheels, base, version) for name, wheels in candidates.items()}


# ---- Choosing a nightly --------------------------------------------------------------

_WheelRule = Callable[[BuildSearch, Candidates], Wheel]  # picks a wheel when no flag pins one
_DAYS_TO_GO_BACK = 14  # for a build that has its companions


def nightly_build(search: BuildSearch, wheel: Wheel, index_url: str | None) -> CachedBuild:
    """Return the build that a wheel stands for, with its commit and its companions."""
    log.say("Selected", f"{wheel.name} {wheel.version}")
    entry = search.sources.fetcher.fetch(wheel)
    wanted = search.selection.variant
    if wanted and not wanted.covers(entry.variant):
        raise Error(
            f"{wheel.filename} is a {entry.variant} build, not {wanted}",
            "Leave out the variant, or choose another wheel.",
        )
    git_version = entry.git_version()
    pinned = search.selection.manifest.get(wheel.name)
    if pinned and pinned.commit != git_version:
        raise Error(
            f"{wheel.filename} was built from {git_version}, and the manifest pins {pinned.commit}",
            "Give the manifest that this build was made from, or another --index-url.",
        )
    index = wheel_source_of(search.project).requirement_index(search, entry)
    companions = _find_companions(search, entry, index)
    for member in (wheel, *companions):
        search = _with_device_extras(search, search.sources.fetcher.fetch(member))
    build = Build(
        version=wheel.version,
        variant=str(entry.variant),
        commit=search.sources.upstream.source_commit(git_version),
        wheels=(wheel, *_parts_of_build(search, entry, index)),
        companions=tuple(companions),
        extras=search.selection.extras,
        index_url=index_url,
    )
    log.debug(f"build: {wheel.url}, variant {build.variant}, source commit {build.commit}")
    cached = search.sources.fetcher.fetch_build(build)
    return cached._replace(possible_companions=_possible_companions(search, build, index))


def choose_nightly(search: BuildSearch, rule: _WheelRule, follows_head: bool = False) -> CachedBuild:
    """Return the build that the flags pin, else the one that the rule picks."""
    selection = search.selection
    sources = search.sources
    if selection.wheel:
        wheel = _wheel_at(search, selection.wheel)
        return nightly_build(search, wheel, sources.index_url and public_url(sources.index_url))
    last = search.workspace.receipt.last_build
    if selection.manifest and not sources.index_url and not (last and last.index_url):
        raise UsageError("a manifest does not say where its build is published", "Add --index-url.")
    candidates = find_candidates(search, follows_head)
    if selection.wheel_version:
        wheel = _including_cached(search, candidates).of_version(selection.wheel_version)
    elif selection.day:
        wheel = builds_in_series(search, candidates).of_day(selection.day)
    else:
        wheel = rule(search, candidates)
    return nightly_build(search, wheel, candidates.index_url)


def _listed_in_series(search: BuildSearch, candidates: Candidates) -> Candidates:
    """Return the listed builds of the checkout's series. If the index has only one series, git need not be asked."""
    if len({(series_of(wheel.version), is_prerelease(wheel.version)) for wheel in candidates.wheels}) == 1:
        return candidates
    return _filter_by_series(candidates, Series.of_checkout(search.workspace))


def builds_in_series(search: BuildSearch, candidates: Candidates) -> Candidates:
    return _listed_in_series(search, _including_cached(search, candidates))


def _first_with_companions(search: BuildSearch, wheels: Sequence[Wheel]) -> Wheel:
    """Return the first of the wheels, given newest first, that has its companions. Fall back to the newest."""
    newest = wheels[0]
    if not newest.date or not newest.listed_on:
        return newest
    index = search.sources.with_credentials(newest.listed_on)
    candidates = _companion_candidates(search, _extras_with_indirect_companions(search), index)
    if not candidates:
        return newest
    lacking: list[str] = []
    for wheel in wheels[:_DAYS_TO_GO_BACK]:
        base, version = _companions_base(search, wheel, index)
        missing = [name for name in candidates if not _nearest_fitting(search, candidates[name], base, version)]
        if not missing:
            if lacking:
                log.warn(f"there is no {listed(unique(lacking))} for {newest.date} yet; taking {wheel.version}")
            return wheel
        lacking += missing
    return newest


def newest_with_companions(search: BuildSearch, candidates: Candidates) -> Wheel:
    candidates.warn_if_newest_does_not_fit()
    return _first_with_companions(search, candidates.wheels)


def newest_usable(search: BuildSearch, candidates: Candidates) -> Wheel:
    """Return the newest build or, if the venv has a checkout of what it is built against, the one that matches."""
    base = search.base_checkout
    if base and candidates.wheels[0].date and (day := date_of(base.version)):
        log.say("Matching", f"{base} from {base.editable_source}")
        candidates = builds_in_series(search, candidates)
        return _nearest_fitting(search, candidates.wheels, base.name, base.version) or candidates.of_day(day)
    return newest_with_companions(search, _listed_in_series(search, candidates))


def _ancestor_for_base(search: BuildSearch, wheels: Sequence[Wheel], series: Series | None) -> Wheel | None:
    """Return the build that goes with the checkout that it is built against, if HEAD contains its source."""
    base = search.base_checkout
    if base and (wheel := _nearest_fitting(search, wheels, base.name, base.version)):
        return _AncestorFinder(search, [wheel]).find(series)
    return None


class _AncestorFinder:
    """Finds the newest build whose source commit is an ancestor of HEAD, and downloads as little as it can."""

    def __init__(self, search: BuildSearch, wheels: Sequence[Wheel]) -> None:
        self.workspace = search.workspace
        self.fetcher = search.sources.fetcher
        self.upstream = search.sources.upstream
        self.wheels = wheels

    @cached_property
    def _nightly_commit(self) -> NightlyCommit | None:
        return NightlyCommit.under_head(self.workspace.git)

    @cached_property
    def _sources_by_day(self) -> dict[str, list[str]]:
        oldest = min(wheel.date for wheel in self.wheels if wheel.date)
        with log.step("Reading", "the nightly branch"):
            return self.upstream.nightly_sources(since=oldest)

    def _is_under_head(self, commit: str) -> bool:
        tips = [self.workspace.head.commit, *self.workspace.tree.commits_being_merged()]
        if any(self.upstream.is_ancestor(commit, tip) for tip in tips):
            return True
        if self._nightly_commit is None:
            return False
        self.upstream.fetch(self._nightly_commit.source)
        return self.upstream.is_ancestor(commit, self._nightly_commit.source)

    def _fits(self, description: WheelInfo) -> bool:
        return self._is_under_head(self.upstream.source_commit(description.git_version()))

    def _nightly_fits(self, wheel: Wheel) -> bool:
        if entry := CACHE.find(wheel):
            return self._fits(entry)
        for build in self.workspace.receipt.builds:
            if build.main_wheel.is_same_as(wheel):
                return self._is_under_head(build.commit)
        if not wheel.date or not wheel.is_nightly:
            return False
        # A day may have several nightly commits. Only the wheel knows which it came from.
        may_fit = any(map(self._is_under_head, self._sources_by_day.get(str(wheel.date), ())))
        return may_fit and self._fits(self.fetcher.fetch(wheel))

    def _fits_by_description(self, wheel: Wheel) -> bool:
        description = self.fetcher.describe(wheel)
        try:
            return self._fits(description)
        except Error as error:  # its commit is in a fork that this clone knows nothing of
            log.debug(str(error))
            return False

    def _search_by_description(self, wheels: Sequence[Wheel]) -> Wheel | None:
        """Return the newest wheel whose commit HEAD contains, by a binary search: those that fit are the older ones.

        No branch lists these builds' commits, so each wheel has to be asked for its own.
        """
        if not wheels or self._fits_by_description(wheels[0]):
            return first(wheels)
        position = bisect_left(wheels, True, lo=1, key=self._fits_by_description)
        return first(wheels[position:])

    def find(self, series: Series | None) -> Wheel | None:
        dated = [wheel for wheel in self.wheels if wheel.date and not wheel.is_nightly]
        if found := self._search_by_description(dated):
            return found
        if series and series.is_release:
            # A patch release may have left version.txt as it was.
            releases = [wheel for wheel in series.wheels_among(self.wheels) if not wheel.date]
            if found := first(filter(self._fits_by_description, releases)):
                return found
        return first(filter(self._nightly_fits, self.wheels))


def _newest_ancestor(search: BuildSearch, candidates: Candidates) -> Wheel:
    series = Series.of_checkout(search.workspace)
    wheels = _filter_by_series(_including_cached(search, candidates), series).wheels
    wheel = _ancestor_for_base(search, wheels, series) or _AncestorFinder(search, wheels).find(series)
    if series and series.is_release and not series.wheels_among(wheels):
        advice = series.release_advice(search.sources, wheels[0].variant)
        if wheel is None:
            raise Error(f"HEAD is on the release {series.version}, of which {candidates.where} has no build", advice)
        log.warn(f"HEAD is on the release {series.version}, and this build is from before it. {advice}")
    if wheel is None:
        raise _no_ancestor_error(search, candidates.where, wheels, series)
    return _first_with_companions(search, wheels[wheels.index(wheel) :])


def _no_ancestor_error(search: BuildSearch, where: str, wheels: Sequence[Wheel], series: Series | None) -> Error:
    cause = f"no build in {where} comes from an ancestor of HEAD"
    if search.sources.offline:
        return Error(cause, RUN_ONLINE_ADVICE)
    if series and series.is_release:
        return Error(cause, f"Name one, as in `{PROGRAM} sync --wheel-version {wheels[0].version}`.")
    if not any(wheel.date for wheel in wheels):
        return Error(f"{where} has no nightlies, so their commits are unknown", "Choose one with --wheel-version.")
    if search.workspace.tree.shallow_ends():
        return Error(
            f"{cause}, as far as this shallow clone can tell",
            "Run `git fetch --deepen=2000` or `git fetch --unshallow`.",
        )
    return Error(
        f"{cause}: the branch is older than the oldest build, {wheels[-1].version}",
        f"Bring it up to date with `{PROGRAM} pull` or `{PROGRAM} pull --rebase`, or try another variant.",
    )


class _Nightlies:
    """Wheels that are built every night from the main branch, and name their commit."""

    def available_wheels(self, search: BuildSearch) -> Sequence[Wheel]:
        return find_candidates(search).wheels

    def build_for_head(self, search: BuildSearch) -> CachedBuild:
        return choose_nightly(search, _newest_ancestor, follows_head=True)

    def requirement_index(self, search: BuildSearch, entry: Entry) -> str | None:
        sources = search.sources
        if entry.wheel.listed_on:
            return sources.with_credentials(entry.wheel.listed_on)
        if sources.index_url:
            return sources.index_url
        # The wheel was named by --wheel. A CPU build that stands alone needs nothing from the default mirror.
        stands_alone = entry.variant == CPU and not search.project.built_against
        if not entry.wheel.date or (stands_alone and sources.mirror == DEFAULT_MIRROR):
            return None
        return folder_url(sources.mirror, str(entry.variant))

    def mismatch(self, tree: Tree, build: Build, behind: int) -> str | None:
        if not behind:
            return None
        return f"HEAD lacks {plural(behind, 'commit')} that the binaries were built from"

    def import_advice(self, search: BuildSearch, build: Build) -> str | None:
        workspace = search.workspace
        head = workspace.head.commit
        if not search.sources.upstream.is_ancestor(build.commit, head):
            return None
        changes = NativeChanges.since(workspace.tree, build, head)
        if changes.others:
            return f"Others have changed native sources ({listed(changes.others, 3)}): {build.restack_advice()}."
        if changes.own:
            return f"The build lacks your changes to {listed(changes.own, 3)}."
        return None

    def repair_flags(self, receipt: Receipt, build: Build) -> list[str]:
        if build.main_wheel.listed_on:
            return []  # `sync` finds the best one
        return build.pin_flags()


# ---- CUTLASS's releases --------------------------------------------------------------

_VERSION_HEADER = "include/cutlass/version.h"
_VERSION_DEFINE = r"(?m)^\s*#\s*define\s+CUTLASS_(?P<part>\w+)\s+(?P<number>[0-9]+)"
_VERSION_PIN = r"""(?xmi)
    ^ \s* nvidia[-_]cutlass[-_]dsl \s* (\[.*\])?
    \s* == \s* (?P<version> [^\s;\#]+ )
"""
_FLAVOUR_SUFFIX = r"-libs-(cu[0-9]+)$"


def _declared_versions(tree: Tree) -> dict[str, str]:
    """Return the versions that a checkout declares, best first, each with the file that says so."""
    versions = {}
    header = read_text(tree.root / _VERSION_HEADER)
    numbers = {define["part"]: define["number"] for define in re.finditer(_VERSION_DEFINE, header)}
    with suppress(KeyError):
        versions["{MAJOR}.{MINOR}.{PATCH}".format_map(numbers)] = _VERSION_HEADER
    requirements = f"{tree.project.source}requirements.txt"
    pin = re.search(_VERSION_PIN, read_text(tree.root / requirements))
    if not pin or not parse_version(pin["version"]) or pin["version"] in versions:
        return versions
    # Either file can lag. On the way to a release, the pin names its development build.
    if all(numbers_in(pin["version"])[:3] >= numbers_in(version) for version in versions):
        return {pin["version"]: requirements, **versions}
    return {**versions, pin["version"]: requirements}


def _release_indexes(sources: Sources) -> list[str]:
    if sources.index_url:
        return [sources.index_url]
    return sources.pip_settings.all_indexes


def _released_wheels(sources: Sources, name: str) -> list[Wheel]:
    return [wheel for index in _release_indexes(sources) for wheel in sources.wheels_of(name, index)]


def _released_wheel(search: BuildSearch, name: str, version: str) -> Wheel:
    sources = search.sources
    wheels = _released_wheels(sources, name)
    matching = [wheel for wheel in wheels if version_matches(version, wheel.version)]
    if not matching:
        versions = newest_first({wheel.version for wheel in wheels})
        lack = f"has no {name} {version}. It has: {listed(versions, 40)}"
        if sources.offline:
            raise NotFound(f"the cache {lack}", RUN_ONLINE_ADVICE)
        raise NotFound(f"{_release_indexes(sources)[0]} {lack}", "Choose one with --wheel-version.")
    return search.python.require_wheel(f"{name} {version}", matching)


def _sibling_wheel(search: BuildSearch, main: Wheel, name: str, version: str) -> Wheel:
    """Return another wheel of a release: from beside a --wheel that is a file, else from the index."""
    beside = []
    if search.selection.wheel and is_file_url(main.url):
        for path in path_of(main.url).parent.glob("*.whl"):
            wheel = Wheel.at(path.as_uri())
            if wheel and wheel.name == name and version_matches(version, wheel.version):
                beside.append(wheel)
    if local := first(search.python.best_wheels(beside)):
        return _with_local_hash(local)
    return _released_wheel(search, name, version)


def _pinned_release(search: BuildSearch) -> Wheel | None:
    """Return the wheel that --wheel or --wheel-version names, if either was given."""
    selection = search.selection
    name = search.project.name
    if selection.wheel:
        wheel = _wheel_at(search, selection.wheel)
    elif selection.wheel_version:
        wheel = _released_wheel(search, name, selection.wheel_version)
    else:
        return None
    log.say("Selected", f"{name} {wheel.version}, as you asked")
    declared = first(_declared_versions(search.workspace.tree))
    if declared and not version_matches(declared, wheel.version):
        log.warn(f"the checkout is at {declared}, so {wheel.version} may import, yet fail to compile")
    return wheel


def _declared_release(search: BuildSearch) -> Wheel:
    """Return the wheel of the first declared version that has one."""
    name = search.project.name
    declared = _declared_versions(search.workspace.tree)
    if not declared:
        raise Error(
            "neither version.h nor requirements.txt gives the checkout's version",
            "Name it with --wheel-version.",
        )
    last = search.workspace.receipt.build
    # The cache cannot tell whether a version has no wheel, unless an earlier run has found that out.
    may_fall_back = not search.sources.offline or (last and last.version in declared)
    errors: dict[str, Error] = {}
    for version, path in declared.items():
        try:
            wheel = _released_wheel(search, name, version)
        except NotFound as error:
            if not may_fall_back:
                raise
            errors[version] = error
            continue
        choice = f"{name} {version}, from {path}"
        if errors:
            choice += f" ({listed(errors)} has no wheel)"
        log.say("Selected", choice)
        return wheel
    raise next(iter(errors.values()))


def _overruled_version(workspace: Workspace, chosen: str) -> str | None:
    """Return the declared version, if a later one was chosen and HEAD is not at the declared version's tag.

    Between two tags, the source may need a later release than it declares.
    """
    declared = first(_declared_versions(workspace.tree))
    if declared is None or version_order(chosen) <= version_order(declared):
        return None
    if workspace.git.commit_of(f"refs/tags/v{declared}") == workspace.head.commit:
        return None
    return declared


def _flavour_of(distribution: str) -> str | None:
    """Return the CUDA flavour in a name like `nvidia-cutlass-dsl-libs-cu13`."""
    return first(re.findall(_FLAVOUR_SUFFIX, distribution))


def _offered_flavours(metadata: Metadata, markers: Markers) -> dict[str, Requirement]:
    """Return the requirement for each CUDA flavour of a release, the default one first."""
    plain = metadata.requirements(markers)
    optional = metadata.requirements(markers, extras=metadata.values("Provides-Extra"))
    flavours = {}
    for requirement in (*plain, *optional):
        if flavour := _flavour_of(required_name(requirement)):
            flavours[flavour] = requirement
    return flavours


def _preferred_flavour(selection: Selection, last: Build | None, flavours: Collection[str]) -> str | None:
    """Return the CUDA flavour that the user asks for, or asked for last."""
    if selection.variant and selection.variant.numbers:
        return f"cu{selection.variant.numbers[0]}"
    if selection.variant and flavours:
        return max(flavours)
    if last:
        return last.preferred_variant
    return None


def _choose_flavour(search: BuildSearch, main: Wheel, flavours: Collection[str], preferred: str | None) -> str | None:
    """Return the preferred CUDA flavour if the release has it, else the release's default.

    In 4.4 and 4.5 the base wheel is a CUDA 12 build too, but git's source matches only the flavour's wheel.
    """
    if preferred and preferred in flavours:
        return preferred
    default = first(flavours)
    if search.selection.variant and preferred:
        if len(flavours) > 1:
            raise Error(f"{main.name} {main.version} has no flavour {preferred}", f"It has: {listed(flavours)}.")
        log.warn(f"{main.version} leaves no choice of CUDA flavour; taking {default or 'its only build'}")
    return default


def _warn_of_placeholder_version(tree: Tree) -> None:
    path = f"{tree.project.source}{tree.project.package}/__init__.py"
    version = version_file_value(read_text(tree.root / path), "__version__")
    if version and not parse_version(version):
        log.warn(
            f"{path} has the placeholder {version!r} for __version__, so code that parses it fails, as some "
            f"examples do; importlib.metadata.version({tree.project.name!r}) gives the real one"
        )


def _holds_whole_package(project: Project, entry: Entry) -> bool:
    paths = project.destinations_of(entry.members).values()
    has_package = f"{project.source}{project.package}/__init__.py" in paths
    return has_package and project.lacking_file(paths) is None


def _wheels_of_release(search: BuildSearch, main: Wheel, requirements: Sequence[Requirement]) -> list[Wheel]:
    """Return the main wheel and the project's wheels that it requires, up to the first with the whole package."""
    project = search.project
    wheels = {main.name: main}
    fetch = search.sources.fetcher.fetch

    def needs_of(requirement: Requirement) -> list[Requirement]:
        name = required_name(requirement)
        if not project.includes(name) or name in wheels:
            return []
        if any(_holds_whole_package(project, fetch(wheel)) for wheel in wheels.values()):
            return []
        wheels[name] = _sibling_wheel(search, main, name, pinned_version(requirement) or main.version)
        return fetch(wheels[name]).metadata.requirements(search.python.markers)

    reachable(requirements, needs_of)
    return list(wheels.values())


def _usual_editable_version(version: str) -> str:
    """Return the version that upstream gives to an editable install of a release."""
    release, is_dev, number = public_part(version).partition(".dev")
    if is_dev:
        return f"{release}.dev{int(number) + 1}"
    return f"{release}.dev0"


class _CutlassReleases:
    """Wheels that are released by version, which the checkout declares."""

    def available_wheels(self, search: BuildSearch) -> Sequence[Wheel]:
        name = search.project.name
        wheels = search.python.best_wheels(_released_wheels(search.sources, name))
        if not wheels:
            raise Error(f"found no wheel of {name} for {search.python}", "Check pip's index, or --index-url.")
        return wheels

    def build_for_head(self, search: BuildSearch) -> CachedBuild:
        sources = search.sources
        main = _pinned_release(search) or _declared_release(search)
        metadata = sources.fetcher.fetch(main).metadata
        markers = search.python.markers
        flavours = _offered_flavours(metadata, markers)
        preferred = _preferred_flavour(search.selection, search.workspace.receipt.last_build, flavours)
        flavour = _choose_flavour(search, main, flavours, preferred)
        _warn_of_placeholder_version(search.workspace.tree)
        requirements = [other for other in metadata.requirements(markers) if not _flavour_of(required_name(other))]
        if flavour:
            requirements.insert(0, flavours[flavour])
        tagged_commit = search.workspace.git.commit_of(f"refs/tags/v{main.version}")
        build = Build(
            version=main.version,
            variant=flavour or _flavour_of(main.name) or "cuda",
            commit=tagged_commit or search.workspace.head.commit,
            wheels=tuple(_wheels_of_release(search, main, requirements)),
            extras=search.selection.extras,
            index_url=sources.index_url and public_url(sources.index_url),
            editable_version=search.selection.editable_version or _usual_editable_version(main.version),
            preferred_variant=preferred,
            in_place_of=_overruled_version(search.workspace, main.version),
        )
        return sources.fetcher.fetch_build(build)

    def requirement_index(self, search: BuildSearch, entry: Entry) -> str | None:
        return search.sources.index_url

    def mismatch(self, tree: Tree, build: Build, behind: int) -> str | None:
        declared = _declared_versions(tree)
        if not declared or build.version in declared or build.in_place_of == first(declared):
            return None
        return f"The checkout is at {first(declared)}, and the wheels are of {build.version}"

    def import_advice(self, search: BuildSearch, build: Build) -> str | None:
        versions = newest_first({wheel.version for wheel in _released_wheels(search.sources, search.project.name)})
        later = [version for version in versions[::-1] if version_order(version) > version_order(build.version)]
        if not later:
            return None
        return f"Between two tags, the source may need a later release. Try --wheel-version with: {listed(later[:3])}."

    def repair_flags(self, receipt: Receipt, build: Build) -> list[str]:
        flags = build.pin_flags()
        if build.registered_version != _usual_editable_version(build.version):
            flags += ["--editable-version", build.registered_version]
        if not receipt.venv:
            flags.append("--no-install")
        return flags


# ---- The table -----------------------------------------------------------------------

_WHEEL_SOURCES: Mapping[str, _WheelSource] = {"nightlies": _Nightlies(), "releases": _CutlassReleases()}


def wheel_source_of(project: Project) -> _WheelSource:
    return _WHEEL_SOURCES[project.publishing]


def repair_advice(workspace: Workspace, *flags: str) -> str:
    """Return advice that names the command which makes the tree work again."""
    project = workspace.project
    receipt = workspace.receipt
    if not receipt.build:
        return project.sync_advice(*flags)
    return project.sync_advice(*wheel_source_of(project).repair_flags(receipt, receipt.build), *flags)


# ======================================================================================
# Targets
# ======================================================================================

# ---- Development tools ---------------------------------------------------------------

# A checkout's files are read as data. No option, URL or path in them reaches an installer.

_PYPROJECT = "pyproject.toml"  # its dependency group `dev` names the tools
_REQUIREMENTS = "requirements.txt"  # if it has no such group
# These only give versions, to tools that are wanted anyway. The first to name a tool counts.
_PIN_LISTS = (".ci/docker/requirements-ci.txt", ".ci/requirements-ci.txt")
_LINTER_CONFIG = ".lintrunner.toml"  # and the inline metadata of the scripts that it runs
_LINTER_DOWNLOADS = "tools/linter/adapters/s3_init_config.json"
_TEST_RUNNER = "test/run_test.py"
_TEST_PLUGINS = ("pytest-xdist", "pytest-rerunfailures", "pytest-flakefinder")
_PIP_WITH_GROUPS = "pip>=25.1"
_SETUPTOOLS_WITH_PKG_RESOURCES = "setuptools<82"
_INCLUDED_FILE = r"(-r|--requirement)[ =]*(?P<path>[\w./-]+)"
_OPTIONS_OF_A_REQUIREMENT = r"\s+--.*"
_LINTER_SCRIPT = r"tools/linter/[\w/]+\.py\b"
_LINTER_DOWNLOAD = r'/linux64/(?P<version>(?P<major>[0-9]+)[0-9.]*)/(?P<name>[\w-]+)"'
_INLINE_METADATA = r"(?ms)^# /// script$(.*?)^# ///$"
_QUOTED_PIN = r"""(?P<quote>['"])(?P<text>[\w.-]+==[^\n]*?)(?P=quote)\s*[,\]]"""


def _plain_requirements(texts: Iterable[str], markers: Markers) -> list[Requirement]:
    """Return the requirements among the texts that name a package for this interpreter, without their markers."""
    found = []
    for text in texts:
        with suppress(Error):
            requirement = parse_requirement(text)
            is_file = requirement.name.endswith((".whl", ".zip", ".gz", ".tgz", ".tar", ".bz2", ".xz"))
            if not requirement.url and not is_file and applies(requirement, {**markers, "extra": ""}):
                requirement.marker = None
                found.append(requirement)
    return found


def _requirement_lines(text: str) -> list[str]:
    return [re.sub(_OPTIONS_OF_A_REQUIREMENT, "", entry) for entry in requirements_file_entries(text)]


def _requirements_file_lines(git: Git, commit: str, start: str) -> Iterator[str]:
    """Yield a requirements file's lines, and those of the files that it includes. Each is read once."""
    paths = [start]
    for path in paths:
        for line in _requirement_lines(git.read_files(commit, [path]).get(path, "")):
            if included := re.fullmatch(_INCLUDED_FILE, line):
                inner = normpath(Path(parent_of(path), included["path"])).replace(os.sep, "/")
                if inner not in paths:
                    paths.append(inner)
            else:
                yield line


def _dev_group_lines(pyproject: str) -> list[str] | None:
    """Return the requirements of the dependency group `dev` and of the groups it includes, or None if it is absent."""
    if "dependency-groups" not in pyproject:
        return None
    library = "tomllib"
    if sys.version_info < (3, 11):
        library = "tomli"
    table = import_or_borrow(library).loads(pyproject)
    groups = {canonical(name): items for name, items in table.get("dependency-groups", {}).items()}
    if "dev" not in groups:
        return None
    lines = []
    waiting = ["dev"]
    while waiting:
        for item in groups.pop(waiting.pop(), ()):
            if isinstance(item, str):
                lines.append(item)
            else:
                waiting.append(canonical(item["include-group"]))
    return lines


def _with_pin(requirement: Requirement, pin: Requirement | None) -> Requirement:
    """Narrow a requirement by a pin that does not contradict it, and return the requirement."""
    if pin is None:
        return requirement
    version = pinned_version(pin)
    if version is None:
        requirement.specifier &= pin.specifier
    elif accepts(requirement, version):
        requirement.specifier = pin.specifier
    return requirement


def _linter_pins(git: Git, commit: str, config: str) -> list[str]:
    config = "\n".join(requirements_file_entries(config))  # its comments are alike
    texts = [config]
    if scripts := unique(re.findall(_LINTER_SCRIPT, config)):
        for script in git.read_files(commit, scripts).values():
            texts += re.findall(_INLINE_METADATA, script)
    return [match["text"] for text in texts for match in re.finditer(_QUOTED_PIN, text)]


def _tools_of_checkout(tree: Tree, commit: str, markers: Markers) -> list[str]:
    """Return the requirements for development at a commit, each at the version that the commit pins."""
    project = tree.project
    if not project.pins_its_tools:
        return list(project.dev_tools)
    paths = [_PYPROJECT, *_PIN_LISTS, _LINTER_CONFIG, _LINTER_DOWNLOADS, _TEST_RUNNER]
    texts = {**dict.fromkeys(paths, ""), **tree.git.read_files(commit, paths)}
    try:
        lines = _dev_group_lines(texts[_PYPROJECT])
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        log.warn(f"cannot read the dependency groups in {_PYPROJECT}: {error}")
        lines = None
    if lines is None:
        lines = list(_requirements_file_lines(tree.git, commit, _REQUIREMENTS))
    pin_lines = [line for path in _PIN_LISTS for line in _requirement_lines(texts[path])]
    pin_lines += _linter_pins(tree.git, commit, texts[_LINTER_CONFIG])
    for download in re.finditer(_LINTER_DOWNLOAD, texts[_LINTER_DOWNLOADS]):
        pin_lines.append("{name}>={major},<={version}".format_map(download))  # not every version has a wheel
    runner = texts[_TEST_RUNNER]
    mentions = "\n".join([runner, *pin_lines])
    lines += [plugin for plugin in _TEST_PLUGINS if plugin in mentions]
    if "import pkg_resources" in runner:
        lines.append(_SETUPTOOLS_WITH_PKG_RESOURCES)
    wanted = merged_by_name(_plain_requirements([*lines, *project.dev_tools, _PIP_WITH_GROUPS], markers))
    # Parsing all of a long list is slow.
    pin_lines = [line for line in pin_lines if leading_name(line) in wanted]
    pins = {required_name(pin): pin for pin in reversed(_plain_requirements(pin_lines, markers))}
    return [str(_with_pin(requirement, pins.get(name))) for name, requirement in wanted.items()]


def _tools_beside_build(project: Project, tools: Iterable[str], required: Iterable[str]) -> list[str]:
    """Return the tools that do not compete with the build. What it requires, or --with names, wins over their pins."""
    required_names = set(map(required_name, required))
    kept = []
    for tool in map(parse_requirement, tools):
        name = required_name(tool)
        is_overruled = name in required_names and pinned_version(tool)
        if not is_overruled and not project.decides_version_of(name):
            kept.append(str(tool))
    return kept


# ---- Resolving a target --------------------------------------------------------------


class Target(NamedTuple):
    """A build with all that planning has to know of it. From here on, nothing is looked up."""

    project: Project
    cached: CachedBuild
    python: Python
    requirements: Sequence[str]  # what the venv must have for it
    requirement_index: str | None  # where they may come from, besides the user's own indexes
    editables: Mapping[str, str] = {}  # for some required names, the editable install that stays in their place
    tools: Sequence[str] | None = None  # None if the development tools are to be left as they are

    @property
    def build(self) -> Build:
        return self.cached.build

    @property
    def needs(self) -> list[str]:
        """All that the venv must have, apart from the tools."""
        companions = [f"{wheel.name}=={wheel.version}" for wheel in self.build.companions]
        return ["pip", *self.requirements, *companions, *self.build.other_extras]

    @staticmethod
    def resolve(search: BuildSearch, cached: CachedBuild) -> Target:
        """Fetch the build's commit, and work out what its wheels require apart from each other."""
        project = search.project
        build = cached.build
        search.sources.upstream.fetch(build.commit)
        index = wheel_source_of(project).requirement_index(search, cached.entries[0])
        own_names = {entry.wheel.name for entry in cached.all_entries}
        requirements = []
        on_base = []  # what all the wheels require of the project that they are built against
        editables = {}
        for entry in cached.all_entries:
            for requirement in entry.metadata.requirements(
                search.python.markers, extras_for(build.extras, entry.wheel.name)
            ):
                name = required_name(requirement)
                if requirement.url:
                    raise Error(f"{entry.wheel.filename} requires {name} from a URL of its own", ANOTHER_BUILD_ADVICE)
                if project.includes(name) or name in own_names:
                    continue
                if checkout := search.editables.get(name) or search.editables.get(SOURCE_NAMES.get(name, name)):
                    _check_editable(checkout, entry.wheel, requirement)
                    editables[name] = checkout.name
                elif name == project.built_against:
                    on_base.append(requirement)
                else:
                    requirements.append(str(requirement))
        for requirement in merged_by_name(on_base).values():
            requirements.insert(0, _base_requirement(search, build, requirement, index))
        return Target(project, cached, search.python, unique(requirements), index, editables)

    def with_tools(self, workspace: Workspace, commit: str) -> Target:
        """Add the development tools of the commit that HEAD will be at."""
        tools = _tools_of_checkout(workspace.tree, commit, self.python.markers)
        required = [*self.requirements, *self.build.extras]
        return self._replace(tools=_tools_beside_build(workspace.project, tools, required))


def _check_editable(dist: Dist, wheel: Wheel, requirement: Requirement) -> None:
    """Warn if an editable install does not meet a requirement. It stands for that requirement all the same."""
    fits = accepts(requirement, dist.version)
    if project_named(dist.name):
        fits = is_built_for(wheel, requirement, dist.version)
    if variants_differ(wheel.version, dist.version) or not fits:
        where = dist.editable_source or dist.info
        log.warn(f"{wheel.name} {wheel.version} wants {requirement}, but your editable {dist} from {where} is kept")


def _base_requirement(search: BuildSearch, build: Build, requirement: Requirement, index: str | None) -> str:
    """Return the requirement on what the project is built against, pinned to one build."""
    wheel = build.main_wheel
    if version := base_version(search, wheel, requirement, index):
        devices = sorted(extra for extra in extras_for(build.extras, wheel.name) if extra.startswith(DEVICE_EXTRA))
        return str(parse_requirement(f"{required_name(requirement)}[{','.join(devices)}]=={version}"))
    if not wheel.date or not index:
        return str(requirement)
    if date_of(pinned_version(requirement) or ""):  # no release can meet that, and a rollback may still have it
        return str(requirement)
    raise UnusableBuild(
        f"{index} has no nightly that meets {requirement}, which {wheel.name} {wheel.version} needs",
        "Choose another --date or variant.",
    )


# ======================================================================================
# Installers
# ======================================================================================

# ---- pip and uv ----------------------------------------------------------------------

# Not as `python pip.whl/pip`: on Windows, a program called pip refuses to install pip.
_RUN_PIP_FROM_WHEEL = """
import runpy, sys
sys.path.insert(0, sys.argv.pop(1))
runpy.run_module("pip", run_name="__main__", alter_sys=True)
"""


# These would send the packages elsewhere, or leave some out, so the installer does not get them.
_DIVERTING_PIP_SETTINGS = ("target", "prefix", "root", "user", "python", "dry-run", "no-deps", "no-dependencies")
_DIVERTING_UV_VARIABLES = ("UV_TORCH_BACKEND", "UV_SYSTEM_PYTHON", "UV_TARGET", "UV_PREFIX")
_DIVERTING_UV_SETTING = re.compile(r"^[ \t]*(pip\.)?(target|prefix|torch-backend|no-deps)[ \t]*=.*", re.MULTILINE)
_UV_INDEX_SETTING = re.compile(r"^[^#\n]*(index-strategy|extra-index-url|\bindex\]\]|\bindex[ \t]*=)", re.MULTILINE)
_UV_SECTION = r"(?m)^\[tool\.uv\b.*\n((?!\[).*\n?)*"
# These are policies, so they stay in force. They are named when an install fails.
_HINDERING_PIP_SETTINGS = ("require-hashes", "no-index", "no-binary", "only-binary", "uploaded-prior-to", "constraint")
_HINDERING_UV_SETTINGS = ("require-hashes", "exclude-newer", "required-version", "offline", "no-index", "no-build")
_PIP_ONLY_SETTINGS = (
    "keyring-provider",
    "require-hashes",
    "no-binary",
    "only-binary",
    "prefer-binary",
    "pre",
    "uploaded-prior-to",
    "no-build-isolation",
    "config-settings",
    "ignore-requires-python",
)
_UP_TO_FIRST_ERROR = r"(?s)\A.*?(error:|\N{MULTIPLICATION SIGN})"  # as uv marks one
_FILE_IN_USE = r"(os error|WinError) (5|32)\b"  # as uv and pip report it on Windows
_MEANS_NOT_SET = ("0", "n", "no", "f", "false", "off", "disabled", "auto", ":none:")


class _Pip(NamedTuple):
    settings: PipSettings
    offline: bool
    name: str = "pip"

    def version(self, venv: Venv, python: Python) -> str:
        """Return pip's version in the venv, else the path that it is run from. pip is too slow to ask."""
        return str(venv.dists_by_name().get("pip") or self._launcher(venv, python)[-1])

    @staticmethod
    def _launcher(venv: Venv, python: Python) -> list[str]:
        """Return the arguments with which the venv's Python runs pip.

        An old pip does not run on a newer Python, so the pip of the venv's own Python comes first.
        """
        if (venv.site / "pip").is_dir():
            return ["-m", "pip"]
        spec = importlib.util.find_spec("pip")
        if spec and spec.origin and python.pip_wheel in (None, bundled_pip()):
            # This is what `pip --python` runs. It has its bytecode, which the bundled wheel lacks.
            runner = Path(spec.origin).with_name("__pip-runner__.py")
            if runner.is_file():
                return [str(runner)]
        if wheel := python.pip_wheel or bundled_pip():
            return ["-c", _RUN_PIP_FROM_WHEEL, wheel]
        raise Error("found neither pip nor uv", "Install uv or, on Debian and Ubuntu, run `apt install python3-venv`.")

    def command(self, venv: Venv, python: Python) -> list[str]:
        command = [str(venv.python), "-I", *self._launcher(venv, python), "install"]
        # Byte-compiling would take three times as long as installing. Python does it on first use.
        command.append("--no-compile")
        command += ["--no-input", "--no-user"]
        command += ["--disable-pip-version-check", "--no-warn-script-location", "--progress-bar=off"]
        if self.offline:
            command.append("--no-index")
        return command

    def environment(self, constraints: Path) -> Variables:
        """Return variables that give pip all its settings, because no variable can take back what a file sets."""
        env: dict[str, str | None] = {name: None for name in os.environ if name.startswith("PIP_")}
        for key, value in without_keys(self.settings, _DIVERTING_PIP_SETTINGS).items():
            env["PIP_" + key.upper().replace("-", "_")] = value
        env["PIP_CONFIG_FILE"] = os.devnull
        env["PIP_CONSTRAINT"] = constraints.as_uri()
        return env

    def hindering_settings(self) -> list[str]:
        return [f"pip's `{key}`" for key in _HINDERING_PIP_SETTINGS if self.settings.get(key)]


def _uv_config_files(here: Path) -> dict[Path, str]:
    """Return the files from which uv takes settings in a folder, best first, each with its part for uv."""
    if chosen := variable("UV_CONFIG_FILE"):
        return {Path(chosen): read_text(Path(chosen))}
    if variable("UV_NO_CONFIG"):
        return {}
    paths = [folder / name for folder in (here, *here.parents) for name in ("uv.toml", "pyproject.toml")]
    templates = ("$XDG_CONFIG_HOME/uv", "$APPDATA/uv", "$XDG_CONFIG_DIRS/uv", "/etc/uv", "$PROGRAMDATA/uv")
    paths += [folder / "uv.toml" for template in templates for folder in expand_folder(template)]
    files = {}
    for path in filter(isfile, paths):
        files[path] = read_text(path)
        if path.name == "pyproject.toml":
            files[path] = "".join(section[0] for section in re.finditer(_UV_SECTION, files[path]))
    return files


class _Uv(NamedTuple):
    program: str
    settings: PipSettings
    offline: bool
    folder: Path  # in and above which it looks for its settings
    name: str = "uv"

    def version(self, venv: Venv, python: Python) -> str:
        return run_child([self.program, "--version"]).text

    def command(self, venv: Venv, python: Python) -> list[str]:
        command = [self.program, "pip", "install", "--directory", str(self.folder), "--python", str(venv.python)]
        if self.offline:
            command.append("--offline")
        if self.settings.is_on("no-index"):
            command.append("--no-index")
        return command

    def _translated_settings(self) -> dict[str, str | None]:
        settings = self.settings
        # pip ignores a folder that is not there, and uv stops.
        links = [link for link in settings.words("find-links") if "://" in link or exists(link)]
        timeout = settings.get("timeout") or settings.get("default-timeout", "")
        return {
            "UV_INDEX_URL": settings.get("index-url"),
            "UV_FIND_LINKS": ",".join(links),
            "UV_INSECURE_HOST": " ".join(settings.words("trusted-host")),
            "UV_HTTP_TIMEOUT": timeout.partition(".")[0],
            "SSL_CLIENT_CERT": settings.client_certificate,
            "HTTP_PROXY": settings.get("proxy"),
            "HTTPS_PROXY": settings.get("proxy"),
            "UV_INDEX_STRATEGY": self._strategy_for_pips_indexes(),
        }

    def _strategy_for_pips_indexes(self) -> str | None:
        """Return the index strategy that uv needs for pip's extra indexes, unless uv has index settings of its own.

        uv stops at the first index that has a name. With this strategy, it goes on if no version there will do.
        """
        has_own_indexes = variable("UV_INDEX") or variable("UV_EXTRA_INDEX_URL")
        if has_own_indexes or not self.settings.get("extra-index-url"):
            return None
        if any(map(_UV_INDEX_SETTING.search, _uv_config_files(self.folder).values())):
            return None
        return "unsafe-first-match"

    def _certificates(self, folder: Path) -> dict[str, str]:
        """Return the variables that make uv trust the certificates which pip trusts.

        uv trusts one bundle, or the system's store, or its own roots. pip trusts them all.
        """
        import ssl

        own = self.settings.ca_bundles()
        if not own:
            has_store = HOST is not LINUX or ssl.get_default_verify_paths().cafile
            if has_store and not (variable("UV_SYSTEM_CERTS") or variable("UV_NATIVE_TLS")):
                return {"UV_SYSTEM_CERTS": "true", "UV_NATIVE_TLS": "true"}  # its new name, and its old one
            return {}
        files = [Path(bundle) for bundle in (*own, ssl.get_default_verify_paths().cafile) if bundle]
        files += [inner for path in files if path.is_dir() for inner in path.iterdir()]
        bundle = folder / "certificates.pem"
        write_atomically(bundle, "\n".join(read_text(path) for path in unique(files) if path.is_file()))
        return {"SSL_CERT_FILE": str(bundle)}

    def _without_diversions(self, folder: Path) -> dict[str, str | None]:
        env: dict[str, str | None] = dict.fromkeys(_DIVERTING_UV_VARIABLES)
        files = _uv_config_files(self.folder)
        if any(map(_DIVERTING_UV_SETTING.search, files.values())):
            # No flag takes such a setting back, so uv gets a copy of the user's own file without it.
            own = first(text for path, text in files.items() if path.name != "pyproject.toml") or ""
            write_atomically(folder / "uv.toml", _DIVERTING_UV_SETTING.sub("", own))
            env["UV_CONFIG_FILE"] = str(folder / "uv.toml")
        return env

    def hindering_settings(self) -> list[str]:
        found = [f"pip's `{key}`" for key in ("no-index", "constraint") if self.settings.get(key)]
        if self.settings.get("extra-index-url") and (
            variable("UV_INDEX_STRATEGY") or not self._strategy_for_pips_indexes()
        ):
            found.append("pip's `extra-index-url` (see uv's `index-strategy`, or add --installer pip)")
        files = _uv_config_files(self.folder)
        for key in _HINDERING_UV_SETTINGS:
            name = "UV_" + key.upper().replace("-", "_")
            if variable(name):
                found.append(name)
            setting = re.compile(rf"^[ \t]*(pip\.)?{key}[ \t]*=", re.MULTILINE)
            found += [f"`{key}` in {path}" for path, text in files.items() if setting.search(text)]
        return found

    def environment(self, constraints: Path) -> Variables:
        """Return pip's settings as variables for uv, which reads none of them. uv's own variables still win."""
        env = self._without_diversions(constraints.parent)
        env.update(self._certificates(constraints.parent))
        if self.settings.is_on("no-proxy-env"):
            env.update({name: None for name in os.environ if name.lower().endswith("_proxy")})
        for name, value in self._translated_settings().items():
            if value and name not in without_keys(os.environ, env):
                env[name] = value
        additions = {
            "UV_EXTRA_INDEX_URL": self.settings.words("extra-index-url"),
            "UV_CONSTRAINT": [constraints.as_uri()],
        }
        for name, words in additions.items():
            if words:
                env[name] = " ".join([*os.environ.get(name, "").split(), *words])
        return env


# Both follow the user's pip settings. They get the indexes through variables, where other users see no password.
_Installer = _Pip | _Uv


def _with_bundled_pip(requirement: str, wheel: str | None) -> str:
    """Return Python's bundled pip wheel in place of a requirement on any pip or on that wheel's version.

    That wheel needs no network. Other requirements are returned as they are.
    """
    if wheel and requirement in ("pip", "pip==" + Path(wheel).name.split("-")[1]):
        return wheel
    return requirement


class Installation:
    """Installers at work on one venv. They get only the user's own indexes, and files from the build's."""

    def __init__(self, journal: Journal, venv: Venv, target: Target, sources: Sources, chosen: str | None) -> None:
        folder = Path.cwd()
        if is_review(journal.tree.git, "HEAD", target.build.commit):  # its uv.toml could name any index
            folder = journal.tree.root.parent
        self.installer, *self._others = _get_installers(sources, chosen, folder)
        self.venv = venv
        self.python = target.python
        self.build_index = _BuildIndex(target.project, sources, target.python, target.requirement_index)
        self.constraints = journal.folder / CONSTRAINTS_FILE
        self._lock = journal.children_lock
        self._last_failure = ""
        log.debug(f"installer: {self.installer.version(venv, self.python)}")

    def attempt(self, requirements: Sequence[str], *flags: str) -> Output:
        command = [*self.installer.command(self.venv, self.python), *flags, "--"]
        command += [_with_bundled_pip(requirement, self.python.pip_wheel) for requirement in requirements]
        env = dict(self.installer.environment(self.constraints))
        home = expanduser("~")
        if not os.path.isabs(home):
            env["HOME"] = str(CACHE.home)  # or uv would keep its files in the current folder
        elif not any(os.access(folder, os.W_OK) for folder in (home, f"{home}/.cache")):
            env["XDG_CACHE_HOME"] = variable("XDG_CACHE_HOME") or str(CACHE.home)
        env[HIDES_CHECKOUT] = "1"
        output = run_child(command, env=env, inherit=[self._lock], meter=Meter("Installing"))
        if not output.ok:
            self._last_failure = " ".join(re.sub(_UP_TO_FIRST_ERROR, "", output.errors).split())[:200] or output.ending
        return output

    def change_installer(self) -> bool:
        """Switch to the next installer, and return whether there was one."""
        if not self._others:
            return False
        log.say("Using", f"{self._others[0].name}, because {self.installer.name} failed: {self._last_failure}")
        self.installer = self._others.pop(0)
        return True

    def install(self, requirements: Sequence[str], *flags: str) -> None:
        """Install the requirements, or raise an error.

        A second try gets the files that the user's indexes lack or, if there are none, the next installer.
        """
        output = self.attempt(requirements, *flags)
        files = []
        if not output.ok and "--no-deps" not in flags:
            files = self.build_index.find_gaps(requirements, self.venv)
        if not output.ok and (files or self.change_installer()):
            output = self.attempt([*files, *requirements], *flags)  # pip looks for a name that no file has come before
        if output.ok:
            return
        cause = f"{self.installer.name} could not install the requirements:{output.tail}"
        if HOST is WINDOWS and re.search(_FILE_IN_USE, output.errors):
            raise Error(cause, "A program has a file of the venv open. Close any Python or notebook, and run again.")
        if self.installer.offline:
            raise UnusableBuild(cause, RUN_ONLINE_ADVICE)
        if settings := self.installer.hindering_settings():
            raise UnusableBuild(cause, f"These settings of yours may have stopped it: {listed(settings)}.")
        raise UnusableBuild(
            cause, "`pip config list` shows the indexes that were used. Correct them, or choose another --date."
        )

    def supply(self, requirement: Requirement) -> Path | None:
        return self.build_index.supply(requirement, self.constraints.parent)

    def reinstall(self, dists: Collection[Dist]) -> None:
        """Bring back the same versions. Should that fail, the build's requirements are still installed afterwards."""
        pins = [parse_requirement(f"{dist.name}=={dist.version}") for dist in dists]
        flags = ["--no-deps", "--force-reinstall"]
        if not self.installer.offline:
            flags.append("--no-cache-dir")  # uv links from its cache, which then has the same damage
        with self.step(f"{listed(dists, 5)} again"):
            self.attempt([str(self.supply(pin) or pin) for pin in pins], *flags)

    def install_what_can_be(self, wanted: Sequence[str], keeping: Sequence[str]) -> list[str]:
        """Install packages without upsetting the requirements in `keeping`. Return those that would not install."""
        if self.attempt([*wanted, *keeping]).ok:
            return []
        if len(wanted) == 1 or self.installer.offline:
            return list(wanted)
        half = len(wanted) // 2
        failed = self.install_what_can_be(wanted[:half], keeping)
        installed = [text for text in wanted[:half] if text not in failed]
        return failed + self.install_what_can_be(wanted[half:], [*keeping, *installed])

    def step(self, what: str) -> AbstractContextManager[None]:
        return log.step("Installing", f"{what} (with {self.installer.name})")


# ---- Getting an installer ------------------------------------------------------------

_UV_PROGRAM = r"[^/]+\.data/scripts/uv(\.exe)?"


def _uv_wheel(sources: Sources) -> Wheel:
    """Return uv's newest wheel in the cache, else its newest release on the first of pip's indexes that has one."""
    python = Python.running()
    if cached := python.best_wheels(entry.wheel for entry in CACHE.entries_of("uv")):
        return cached[0]
    if sources.offline or sources.pip_settings.is_on("no-index"):
        raise Error("it is not in the cache, and no index may be used")
    for index in sources.pip_settings.all_indexes:
        releases = [wheel for wheel in sources.wheels_of("uv", index) if not is_prerelease(wheel.version)]
        if fitting := python.best_wheels(releases):
            return fitting[0]
    raise Error("pip's indexes have no wheel of it for this machine")


def _fetch_uv(sources: Sources) -> str:
    """Fetch uv's wheel, and return the path of its program, which is run from the cache."""
    entry = sources.fetcher.fetch(_uv_wheel(sources))
    name = first(matching(_UV_PROGRAM, entry.members))
    if name is None:
        raise Error(f"{entry.wheel.filename} holds no program")
    sources.fetcher.unpack(entry, {name: None}, compare_content=True)
    entry.wait()
    program = str(entry.files / name)
    output = run_child([program, "--version"], timeout=60)
    if not output.ok:
        raise Error(f"{program} does not run ({output.ending})")
    return program


def _get_installers(sources: Sources, chosen: str | None, folder: Path) -> list[_Installer]:
    """Return the installer to use and, where pip may succeed although uv has failed, pip after it."""
    settings = sources.pip_settings
    pip = _Pip(settings, sources.offline)
    if chosen == "pip":
        return [pip]
    on_path = shutil.which("uv")
    pip_only = [key for key in _PIP_ONLY_SETTINGS if settings.get(key, "no").lower() not in _MEANS_NOT_SET]
    if pip_only and not on_path and not chosen:
        log.say("Using", f"pip, because uv would ignore these settings of pip: {listed(pip_only)}")
        return [pip]
    try:
        uv = _Uv(on_path or _fetch_uv(sources), settings, sources.offline, folder)
    except Error as error:
        if chosen:
            raise Error(
                f"uv is not on PATH, and could not be downloaded: {error}",
                "Run `pip install uv`, or add --installer pip.",
            ) from None
        log.say("Using", f"pip, because uv could not be downloaded: {error}")
        return [pip]
    if chosen or (on_path and not pip_only):
        return [uv]
    return [uv, pip]


# ---- Requirements that only the build's index has ------------------------------------

# An installer takes the highest version from all its indexes, so a namesake elsewhere
# would win. These files are therefore chosen and downloaded here, and handed to it.

_SOURCE_ARCHIVE = r"(?a)(?P<name>[\w.-]+)-(?P<version>[0-9][\w.+!]*)\.tar\.gz"


class _BuildIndex(NamedTuple):
    """Downloads the requirements that only the build's index may supply."""

    project: Project
    sources: Sources
    python: Python
    url: str | None  # None for a build that has no index

    def is_responsible_for(self, requirement: Requirement) -> bool:
        version = pinned_version(requirement) or ""
        return bool(self.url and (local_part(version) or self._has_no_other_source(requirement)))

    def find_gaps(self, wanted: Sequence[str], venv: Venv) -> list[str]:
        """Fetch the wheels that the user's indexes lack, and return their paths.

        This covers the wanted requirements, and what their pins lead to.
        """
        sources = self.sources
        dists = venv.dists_by_name()
        markers = self.python.markers
        gaps: dict[str, Wheel] = {}

        def needs_of(requirement: Requirement) -> list[Requirement]:
            if not self.url or sources.offline or required_name(requirement) in ("pip", *venv.checkouts(), *gaps):
                return []
            wheel = sources.newest_wheel(requirement, sources.pip_settings.all_indexes, self.python)
            if not wheel and (wheel := sources.newest_wheel(requirement, [self.url], self.python)):
                gaps[wheel.name] = wheel
            elif not wheel or not is_pinned(requirement):
                return []
            inner = readable_requirements(sources.fetcher.describe(wheel), markers, requirement.extras)
            return unmet_at_any_depth(map(str, inner), dists, markers)

        with suppress(HttpError):  # the installer will tell
            reachable(unmet_at_any_depth(wanted, dists, markers), needs_of)
        return [str(sources.fetcher.intact_archive(wheel)) for wheel in gaps.values()]

    def _has_no_other_source(self, requirement: Requirement) -> bool:
        """Return whether only the build's index is trusted for a requirement.

        Anyone could publish such a name or date on PyPI. A local version cannot be published there.
        """
        is_dated = date_of(pinned_version(requirement) or "") is not None
        return is_dated or matches(self.project.own_requirements, required_name(requirement))

    def supply(self, requirement: Requirement, folder: Path) -> Path | None:
        """Fetch the newest file that meets a requirement, and return its path. A source archive goes into `folder`."""
        sources = self.sources
        name = required_name(requirement)
        if not self.url or not self.is_responsible_for(requirement):
            return None
        wheels = {wheel.version: wheel for wheel in self.python.best_wheels(sources.wheels_of(name, self.url))}
        archives = {}
        if not sources.offline:
            for link in sources.links(self.url, name):
                archive = re.fullmatch(_SOURCE_ARCHIVE, unquote(name_of(urlsplit(link).path)))
                if archive and canonical(archive["name"]) == name:
                    archives[archive["version"]] = link
        versions = [version for version in {*wheels, *archives} if accepts(requirement, version)]
        version = first(newest_first(versions))
        if version in wheels:
            return sources.fetcher.intact_archive(wheels[version])
        if version in archives:
            return sources.fetcher.download_file(archives[version], self.url, folder / name)
        if not self._has_no_other_source(requirement):
            return None
        if sources.offline:
            raise UnusableBuild(f"the cache has no {requirement}", RUN_ONLINE_ADVICE)
        raise UnusableBuild(
            f"{self.url} has no {requirement} for this Python, and no other index is trusted for it",
            "Choose another build, or install it in the venv yourself.",
        )


# ======================================================================================
# Native sources
# ======================================================================================

# ---- Which sources are live ----------------------------------------------------------

COMPILED_SUFFIXES = (".cpp", ".cc", ".c", ".cu")
_REFUSALS_FILE = "refusals.json"
_BUILD_OPTIONS_FILE = "options.json"
DEFAULT_FILE_LIMIT = 50


class BuildOptions(NamedTuple):
    """What `build` was last given, even if it failed. From then on, `run` builds in the same way."""

    debug: bool = False
    base: str | None = None  # the commit at which the user's own work starts
    built_from: str | None = None  # the build's commit then; with another build, `base` says nothing
    file_limit: int = DEFAULT_FILE_LIMIT

    @staticmethod
    def last_used(tree: Tree) -> BuildOptions:
        return _BUILD_OPTIONS_FORMAT.read_if_intact(tree.build_dir / _BUILD_OPTIONS_FILE) or BuildOptions()

    def remember(self, tree: Tree) -> None:
        _BUILD_OPTIONS_FORMAT.write(tree.build_dir / _BUILD_OPTIONS_FILE, self)


class _Refusals(NamedTuple):
    """Why `build` last refused some sources. It holds until the sources, the flags or this program change."""

    reasons: Mapping[str, str] = {}
    sources: Fingerprints = {}  # noqa: RUF012
    options: BuildOptions | None = None
    compiler: str | None = None
    release: str = __version__


_BUILD_OPTIONS_FORMAT = Format[BuildOptions]("record of build's flags", 1, BuildOptions)
_REFUSALS_FORMAT = Format[_Refusals]("record of refused sources", 1, _Refusals)


def chosen_compiler() -> str:
    return variable("CXX") or "c++"


def obstacle_to_building(project: Project) -> str | None:
    """Return why `build` cannot work here at all."""
    if project.recipe is None:
        return f"`{PROGRAM} build` does not know how to compile {project.title}"
    if HOST is not LINUX or os.uname().machine != "x86_64":
        return f"`{PROGRAM} build` works only on Linux for x86-64"
    return None


def _why_not_buildable(project: Project, path: str, change: Change) -> str | None:
    """Return why a path cannot be built, judging by its name alone."""
    if project.recipe is None or obstacle_to_building(project):
        return obstacle_to_building(project)
    if change.is_submodule:
        return "it is a submodule, whose code is compiled into the libraries"
    return look_up(project.recipe.refusals, path)


def describe_refusals(reasons: Mapping[str, str]) -> list[str]:
    """Return a line for each reason, with the paths that it is for."""
    groups = grouped((reasons[path], path) for path in sorted(reasons))
    return [f"{', '.join(paths)}: {reason}" for reason, paths in groups.items()]


def objects_folder(workspace: Workspace, build: Build) -> Path:
    """Return the folder in which `build` compiles.

    Each build and tree location has its own, so that nothing in it outlives the files that it was made from.
    """
    return workspace.tree.build_dir / f"v2-{short_hash(f'{build.main_wheel.sha256} {workspace.tree.root}')}"


class NativeSources(NamedTuple):
    """The native sources that differ from the build's commit, and how each stands to the code that an import runs."""

    changes: NativeChanges = NativeChanges()
    upstream: Sequence[str] = ()  # other people's, which are never compiled
    edits: Fingerprints = {}  # the user's that `build` takes, as they are now  # noqa: RUF012
    # Each of the user's is in one of these:
    live: Sequence[str] = ()  # an import runs it as it is
    stale: Sequence[str] = ()  # `build` would change what an import runs
    unbuildable: Mapping[str, str] = {}  # with the reason
    unused: Sequence[str] = ()  # no library of this build depends on it
    reverted: Sequence[str] = ()  # it no longer differs, and an import still runs the edit

    @property
    def paths(self) -> list[str]:
        return sorted([*self.upstream, *self.live, *self.stale, *self.unbuildable, *self.unused])

    @property
    def unbuilt(self) -> list[str]:
        """The user's sources of which an import runs another version."""
        return [*self.stale, *self.reverted, *self.unbuildable]

    @staticmethod
    def read(workspace: Workspace, build: Build, base: str | None = None) -> NativeSources:
        """Return the native sources that differ from the build's commit.

        The user's own work starts at `base`, else where `build` was last told, else after upstream's commits.
        """
        tree = workspace.tree
        options = BuildOptions.last_used(tree)
        if not base and options.base and options.built_from == build.commit and tree.git.is_under_head(options.base):
            base = options.base
        return NativeSources.of(workspace, build, NativeChanges.since(tree, build, workspace.head.commit, base=base))

    @staticmethod
    def of(workspace: Workspace, build: Build, changes: NativeChanges) -> NativeSources:
        project = workspace.project
        overlay = workspace.receipt.overlay
        shipped = _shipped_among(project, build, [*changes.own, *changes.others])
        own = without_keys(changes.own, shipped)
        unused = [path for path in own if not project.may_be_compiled_into(build.family, path)]
        reasons = {path: _why_not_buildable(project, path, own[path]) for path in without_keys(own, unused)}
        unbuildable = {path: reason for path, reason in reasons.items() if reason}
        paths = sorted(without_keys(reasons, unbuildable))
        edits = {path: OwnFile(read_bytes(workspace.tree.root / path)).fingerprint for path in paths}
        built = []
        if edits and _suits_this_machine(workspace):
            built = [path for path in edits if edits[path] == overlay.sources.get(path)]
        if len(built) < len(edits):
            unbuildable |= _remembered_refusals(workspace, build, edits)
        return NativeSources(
            changes,
            upstream=[path for path in sorted(changes.others) if path not in shipped],
            edits=edits,
            live=[path for path in built if path not in overlay.unused and path not in unbuildable],
            stale=[path for path in edits if path not in built and path not in unbuildable],
            unbuildable=unbuildable,
            unused=sorted([*unused, *(path for path in built if path in overlay.unused)]),
            reverted=[path for path in overlay.sources if path not in own and overlay.files],
        )

    def warnings(self, build: Build) -> Iterator[str]:
        if stale := [*self.stale, *self.reverted]:
            yield f"your changes to {listed(stale, 3)} are not compiled yet: run `{PROGRAM} build`"
        if self.unbuildable:
            yield f"only a full build would run your changes to {listed(self.unbuildable)}"
        if others := self.upstream:
            sources = plural(len(others), "native source")
            yield f"others have changed {sources} since the build ({listed(others, 3)}); {build.restack_advice()}"

    def remember_refusals(self, workspace: Workspace, build: Build, reasons: Mapping[str, str]) -> None:
        refusals = _Refusals(reasons, self.edits, BuildOptions.last_used(workspace.tree), chosen_compiler())
        _REFUSALS_FORMAT.write(objects_folder(workspace, build) / _REFUSALS_FILE, refusals)


def _remembered_refusals(workspace: Workspace, build: Build, edits: Fingerprints) -> Mapping[str, str]:
    old = _REFUSALS_FORMAT.read_if_intact(objects_folder(workspace, build) / _REFUSALS_FILE) or _Refusals()
    if old != _Refusals(old.reasons, edits, BuildOptions.last_used(workspace.tree), chosen_compiler()):
        return {}
    return old.reasons


def _shipped_among(project: Project, build: Build, paths: Iterable[str]) -> set[str]:
    """Return the C++ that the wheel has at the same path. That is read from the tree at run time."""
    inside = [path for path in paths if path.startswith(f"{project.source}{project.package}/")]
    if not inside:
        return set()
    entries = CACHE.readable_entries(build.wheels)
    return {path for entry in entries for path in inside if path.removeprefix(project.source) in entry.members}


def _suits_this_machine(workspace: Workspace) -> bool:
    """Return whether what `build` has made will run here. A cluster's nodes may share a tree, but not a CPU."""
    overlay = workspace.receipt.overlay
    recipe = workspace.project.recipe
    if not recipe or not overlay.compiler:
        return False
    if not overlay.capabilities:
        return True
    is_same_node = overlay.node == os.uname().nodename
    return is_same_node and recipe.requested_capability() in (None, *overlay.capabilities)


# ======================================================================================
# Planning
# ======================================================================================

# ---- Planning the tree's files -------------------------------------------------------

_Items = dict[str, Item]  # by path
_UNVERSIONED_MODULE = r"(?P<module>[\w/]+)(\.abi3)?\.(?P<suffix>so|pyd)"


class SetupOptions(NamedTuple):
    """How the user wants a tree set up."""

    use_venv: bool = True
    fresh: bool = False
    force: bool = False
    verify: bool = True
    dev_tools: bool = True
    installer: str | None = None
    # These are no flags, and commands set them:
    follow_sources: bool = True  # link the wheel's copies of edited sources to them, as `status` and `run` require
    rolling_back: PastChange | None = None
    by_hook: bool = False  # `rollback` skips such a change
    is_pinned: bool = False  # the user has named the build
    repair: bool = False  # compare every file's content, salvage a damaged receipt, and try failed tools again


class FileChanges(NamedTuple):
    """How to get from the placed files to the wanted ones."""

    keep: PlacedFiles = {}  # noqa: RUF012
    place: _Items = {}  # noqa: RUF012
    remove: Sequence[str] = ()  # before anything is placed
    altered: Sequence[str] = ()  # among those to remove: placed by us, and changed since
    obstacles: Sequence[str] = ()  # among those to remove: not ours, and in the way

    @property
    def has_changes(self) -> bool:
        return bool(self.place or self.remove)

    def refuse_obstacles(self) -> None:
        if self.obstacles:
            raise Error(
                f"{plural(len(self.obstacles), 'untracked file')} that nightly.py did not place, yours or from a local "
                f"build or another script, would be in the way: {listed(self.obstacles)}",
                "Move them away, or add --force to replace them.",
            )

    @staticmethod
    def between(
        tree: Tree,
        wanted: _Items,
        placed: PlacedFiles,
        tracked: Collection[str],
        written_by_git: Collection[str] = (),
        compare_content: bool = False,
    ) -> FileChanges:
        """Return the changes from the placed files to the wanted ones. What git tracks now is git's alone to touch."""
        scan = FolderScan(tree.root)
        still_ours = {path: record for path, record in placed.items() if tree.fold(path) not in tracked}
        found = inspect_files(tree.root, still_ours, compare_content)
        # A folder where we had a symlink is someone else's doing, often git's.
        altered = list(filter(scan.has_file, found.altered))
        keep = {}
        going = altered + found.zeroed
        for path, record in found.intact.items():
            is_wanted = path in wanted and record.fingerprint == wanted[path].fingerprint
            if is_wanted and path not in found.shared:
                keep[path] = record
            else:
                going.append(path)
        place = without_keys(wanted, keep)
        in_the_way = set(_shadowing_files(tree, wanted))
        for path in (*place, *written_by_git):
            in_the_way.update(scan.occupants(path))
        ours = tree.folded([*going, *keep])
        obstacles = sorted(
            path for path in in_the_way if tree.fold(path) not in ours and tree.fold(path) not in tracked
        )
        return FileChanges(keep, place, remove=going + obstacles, altered=altered, obstacles=obstacles)


def _wheel_files(project: Project, entries: Sequence[Entry]) -> _Items:
    """Return the members of the wheels, by the path at which each would land in the tree."""
    items: _Items = {}
    for entry in entries:
        for name, path in project.destinations_of(entry.members).items():
            item = WheelFile(entry, name, entry.members[name].fingerprint)
            if items.setdefault(path, item).fingerprint != item.fingerprint:
                raise Error(f"two wheels of {entry.wheel.version} disagree on {name}", ANOTHER_BUILD_ADVICE)
    if lacking := project.lacking_file(items):
        raise Error(
            f"found no {lacking} in {listed(entry.wheel.filename for entry in entries)}",
            "This wheel layout is unknown. Update nightly.py, or choose another --wheel-version.",
        )
    return items


def _link_packages_beside(tree: Tree, items: _Items, tracked: Collection[str]) -> None:
    """Turn into symlinks the packages that the wheel has inside the main one, but git keeps beside it.

    A copy would silently ignore the contributor's edits.
    """
    project = tree.project
    main_package = project.source + project.package
    packages = [parent_of(path) for path in items if path.endswith("/__init__.py")]
    for inside in packages:
        beside = project.source + name_of(inside)
        if parent_of(inside) != main_package:
            continue
        if tree.fold(f"{beside}/__init__.py") not in tracked or tree.fold(f"{inside}/__init__.py") in tracked:
            continue
        for path in [path for path in items if path.startswith(f"{inside}/")]:
            items[beside + path.removeprefix(inside)] = items.pop(path)
        items[inside] = Symlink(os.path.join("..", name_of(inside)), is_folder=True)


def library_links(project: Project, venv: Venv, build: Build) -> _Items:
    """Return symlinks to the vendor's GPU libraries in the venv.

    The build's libraries look for them beside the package, where site-packages normally is. Each file has its own
    symlink: through one for a folder, `setup.py clean` would delete files in the venv.
    """
    links: _Items = {}
    if not _needs_library_links(project, build):
        return links
    site = venv.site
    for pattern in project.library_folders:
        for folder in site.glob(pattern):
            if folder.suffix:  # a .dist-info
                continue
            for path in walk(site, folder.name):
                if not path.endswith(".py"):
                    links[project.source + path] = Symlink(f"{site}/{path}")
    if build.variant == "xpu" and project.own_libraries:
        # From a checkout, the RPATH to Intel's runtime leads out of the tree. Its own folder is searched too.
        for library in venv.path.glob("lib/*.so*"):
            links[project.own_libraries + library.name] = Symlink(str(library))
    return links


def _needs_library_links(project: Project, build: Build) -> bool:
    return HOST is LINUX and build.variant != str(CPU) and bool(project.library_folders)


def _links_to_sources(project: Project, changes: Changes, placed: Collection[str]) -> dict[str, Symlink]:
    """Return a symlink to each changed source that the wheel has a copy of, and to each new one of their kind."""

    def kind_of(path: str) -> tuple[str, str]:
        return parent_of(path), os.path.splitext(path)[1]

    @cache
    def placed_kinds() -> set[tuple[str, str]]:
        return set(map(kind_of, placed))

    links = {}
    for source, change in changes.items():
        if change.new is None or change.is_submodule:
            continue
        for path in project.placed_copies_of(source):
            if path in placed or (change.old is None and kind_of(path) in placed_kinds()):
                links[path] = Symlink(relpath(source, parent_of(path)))
    return links


def outdated_copies(workspace: Workspace, changes: Changes) -> list[str]:
    """Return the placed files that should start, or stop, following their sources."""
    wanted = _links_to_sources(workspace.project, changes, workspace.receipt.files)
    stale = wanted.keys() ^ workspace.links_to_sources()
    if not stale or not workspace.tree.has_symlinks:
        return []
    return sorted(stale)


def _shadowing_files(tree: Tree, wanted: Collection[str]) -> list[str]:
    """Return the files under other names that would be loaded in place of the wanted ones."""
    if not wanted:
        return []
    patterns = [tree.project.source + pattern for pattern in tree.project.shadowing_files]
    for path in wanted:
        # Python prefers a module that is named for its version to `x.abi3.so` and `x.so`.
        if path.endswith((".so", ".pyd")) and (match := re.fullmatch(_UNVERSIONED_MODULE, path)):
            patterns.append(f"{match['module']}.cp*.{match['suffix']}")
    return [tree.relative(path) for pattern in patterns for path in tree.root.glob(pattern)]


def _refuse_move_into_our_folders(workspace: Workspace, paths: Iterable[str]) -> None:
    """Refuse a commit that has files in or over the folders that we use.

    git overwrites ignored files, and a file in the venv or the cache may run without being asked to.
    """
    files = workspace.tree.folded(paths)
    reserved = workspace.reserved_folders()
    if clashes := (folders_of(files) | files) & reserved | files & folders_of(reserved):
        raise Error(
            f"that commit has files in or over {listed(sorted(clashes))}, which nightly.py uses",
            "To read it without checking it out, use `git show`. For a venv in another folder, give -p.",
        )


def _refuse_clashes(workspace: Workspace, paths: Collection[str], tracked: set[str]) -> None:
    """Refuse a wheel that has a file where a tracked or reserved path has a folder, or the other way round."""
    files = workspace.tree.folded(paths)
    taken = tracked | workspace.reserved_folders()
    clashes = folders_of(files) & taken
    clashes |= files & (folders_of(tracked) | taken)
    if clashes:
        raise Error(
            f"the wheel would write over or through {listed(sorted(clashes))}, which git tracks or nightly.py uses",
            "Choose another build, or another venv folder with -p.",
        )


def _follow_sources(tree: Tree, items: _Items, changes: Changes) -> None:
    """Turn into symlinks the wheel's copies of the sources that have changed."""
    links = _links_to_sources(tree.project, changes, items)
    if links and not tree.has_symlinks:
        log.warn(f"{listed(links, 3)} cannot follow the source, as this clone has core.symlinks turned off")
    else:
        items.update(links)


def _hide_stubs_from_linters(workspace: Workspace, items: _Items, tracked: Collection[str]) -> None:
    """Add an .ignore file that lists the placed stubs.

    Given a folder, the ruff that PyTorch pins overlooks the .gitignore above it. It does read an .ignore inside.
    """
    tree = workspace.tree
    package = tree.project.source + tree.project.package
    path = f"{package}/.ignore"
    is_the_users = path not in workspace.receipt.files and lexists(tree.root / path)
    stubs = [
        stub for stub in filter(is_stub, items) if stub.startswith(f"{package}/") and tree.fold(stub) not in tracked
    ]
    if stubs and not is_the_users:
        lines = [MADE_BY_US, *(stub.removeprefix(package) for stub in sorted(stubs))]
        items[path] = OwnFile("\n".join(lines).encode() + b"\n")


def _keep_regenerated_stubs(files: FileChanges, placed: PlacedFiles) -> FileChanges:
    """Return the changes without replacing the stubs that the user has regenerated, which are theirs."""
    stubs = set(filter(is_stub, files.altered)) & files.place.keys()
    return files._replace(
        keep={**files.keep, **with_keys(placed, stubs)},
        place=without_keys(files.place, stubs),
        remove=[path for path in files.remove if path not in stubs],
        altered=[path for path in files.altered if path not in stubs],
    )


def _intact_overlay_files(workspace: Workspace, compare_content: bool) -> PlacedFiles:
    """Return the files that `build` has placed if all of them are intact, and otherwise none."""
    receipt = workspace.receipt
    placed = with_keys(receipt.files, receipt.overlay.files)
    intact = inspect_files(workspace.tree.root, placed, compare_content).intact
    if intact.keys() != receipt.overlay.files.keys():
        return {}
    return intact


def _plan_files(
    workspace: Workspace,
    cached: CachedBuild,
    setup: SetupOptions,
    move: Move | None,
    links: _Items,
    changed_sources: Changes,
) -> FileChanges:
    """Plan to place every wheel member that git tracks neither at the build's commit nor after the move."""
    tree = workspace.tree
    project = tree.project
    receipt = workspace.receipt
    listing_built = Task(partial(tree.tracked_at, cached.build.commit))
    listing_now = Task(tree.tracked_now)
    items = {**links, **_wheel_files(project, cached.entries)}
    changes: Changes = {}
    if move:
        changes = move.file_changes(tree.git)
    added = [path for path, change in changes.items() if change.old is None and not change.is_submodule]
    deleted = [path for path, change in changes.items() if change.new is None]
    _refuse_move_into_our_folders(workspace, added)
    tracked_now = listing_now.result()
    tracked_after = (tracked_now - tree.folded(deleted)) | tree.folded(added)
    tracked = listing_built.result() | tracked_after
    _link_packages_beside(tree, items, tracked)
    if setup.follow_sources:
        _follow_sources(tree, items, changed_sources)
    _hide_stubs_from_linters(workspace, items, tracked)
    if project.version_file:
        items[project.source + project.version_file] = OwnFile(f"{cached.build.registered_version}\n".encode())
    wanted = {path: item for path, item in items.items() if tree.fold(path) not in tracked}
    is_same_build = cached.as_stored().has_binaries_of(receipt.build)
    overlay: PlacedFiles = {}
    if is_same_build:
        overlay = _intact_overlay_files(workspace, setup.repair)
    wanted = without_keys(wanted, overlay)
    placed = without_keys(receipt.files, overlay)
    files = FileChanges.between(tree, wanted, placed, tracked_now, added, setup.repair)
    files = files._replace(keep={**files.keep, **overlay})
    if is_same_build and files.altered and not setup.force:
        files = _keep_regenerated_stubs(files, receipt.files)
    if files.place:
        _refuse_clashes(workspace, files.place, tracked_after)
    return files


def damaged_originals(tree: Tree, entries: Sequence[Entry], intact: Collection[str]) -> list[str]:
    """Return the members that are damaged in the cache, out of those that the tree has intact copies of."""
    damaged = []
    for entry in entries:
        for name, path in tree.project.destinations_of(entry.unpacked_among(entry.members)).items():
            # A stub may have been regenerated in the tree that links it.
            if path not in intact or is_stub(path):
                continue
            is_linked = os.path.samestat(os.lstat(tree.root / path), os.lstat(entry.files / name))
            if not is_linked and not entry.is_intact(name, compare_content=True):
                damaged.append(name)
    return damaged


# ---- Planning the venv ---------------------------------------------------------------


_VALID_NAME = r"[a-z0-9]+(-[a-z0-9]+)*"  # and not what pip leaves as `~orch`


class _VenvFiles(NamedTuple):
    """Changes to our own files in a venv: a registration, and the constraints."""

    venv: Venv
    remove: Sequence[str] = ()
    write: Mapping[str, OwnFile] = {}

    @property
    def has_changes(self) -> bool:
        return bool(self.remove or self.write)


class _Ownership(NamedTuple):
    """Whose the packages are before a change, which decides whose they are after it."""

    marks: Mapping[str, Mark] = {}
    versions: Mapping[str, str] = {}
    restored: Dists = {}  # noqa: RUF012
    requested: Collection[str] = ()  # the names that the change asks for by themselves
    wanted: Sequence[str] = ()  # all the requirements that it installs for

    def mark_after(self, dist: Dist) -> Mark:
        before = self.marks.get(dist.name)
        restored = self.restored.get(dist.name)
        comes_back = restored is not None and restored.version == dist.version
        if before is None and restored:
            before = restored.mark
        if before not in ("users", "adjusted"):
            if before == "requested" or dist.name in self.requested:
                return "requested"
            return "requirement"
        if comes_back and dist.mark == "users":
            return "users"
        if before == "users" and self.versions.get(dist.name) == dist.version:
            return "users"
        return "adjusted"

    def names_asked_for(self, venv: Venv, markers: Markers) -> set[str]:
        """Return the names that the change installs or restores. The user installed any other new package meanwhile."""
        return reachable_names(self.wanted, venv.dists_by_name(), markers).union(self.restored)

    def write_marks(self, venv: Venv, markers: Markers) -> None:
        asked_for = self.names_asked_for(venv, markers)
        for name, dist in venv.dists_by_name().items():
            if name in asked_for and not dist.was_built_here:
                dist.write_mark(self.mark_after(dist))


class ToolChanges(NamedTuple):
    install: Sequence[str] = ()
    keep: Sequence[str] = ()  # requirements that hold the other tools where they are


class PackageChanges(NamedTuple):
    """What changes among a venv's other packages, in the order of the fields."""

    empty_folders: Sequence[Dist] = ()  # which installers would take for packages
    uninstall: Sequence[str] = ()
    restore: Sequence[Dist] = ()  # as they were before the last change, in its undo folder
    reinstall: Sequence[Dist] = ()  # they are uninstalled first
    requirements: Sequence[str] = ()  # those that are not met
    companions: Sequence[Entry] = ()
    extras: Sequence[str] = ()
    tools: ToolChanges = ToolChanges()
    ownership: _Ownership = _Ownership()

    @property
    def to_install(self) -> list[str]:
        wheels = [entry.wheel.filename for entry in self.companions]
        return [*self.requirements, *wheels, *self.extras, *self.tools.install]

    @property
    def needs_installer(self) -> bool:
        return bool(self.reinstall or self.to_install)

    @property
    def has_changes(self) -> bool:
        return bool(self.empty_folders or self.uninstall or self.restore or self.needs_installer)


class VenvPlan(NamedTuple):
    venv: Venv
    registration: _VenvFiles
    create_with: Python | None = None
    lost_checkouts: Sequence[Dist] = ()  # those that were registered in the venv that is replaced
    shadowing: Sequence[Dist] = ()  # removed by the registration
    irreplaceable: Sequence[str] = ()  # the files among them that no index has, which are saved
    unregistration: _VenvFiles | None = None  # from the venv that the tree used before
    packages: PackageChanges = PackageChanges()
    constraints: str = ""  # for the installer

    @property
    def has_changes(self) -> bool:
        if self.unregistration and self.unregistration.has_changes:
            return True
        return self.create_with is not None or self.registration.has_changes or self.packages.has_changes


def versions_of(dists: Dists) -> dict[str, str]:
    return {name: dist.version for name, dist in dists.items()}


def _compare_venv_files(venv: Venv, wanted: Mapping[str, OwnFile | None], unwanted: set[str]) -> _VenvFiles:
    going = sorted(unwanted.difference(wanted))
    write = {}
    for path, file in wanted.items():
        location = join(venv.path, path)
        if file is None:
            if lexists(location):
                going.append(path)
        elif not has_fingerprint(location, file.fingerprint):
            write[path] = file
    return _VenvFiles(venv, going, write)


def irreplaceable_files(dists: Iterable[Dist]) -> set[str]:
    """Return the files of the packages that the user has built, or has installed from a file."""
    files = set()
    for dist in dists:
        if dist.origin and dist.mark == "users" and not dist.is_checkout:
            own_files = dist.files()
            if not dist.is_editable or any(map(COMPILED_FILE.search, own_files)):
                files.update(own_files)
    return files


def _plan_unregistration(workspace: Workspace, venv: Venv, settings: PipSettings) -> _VenvFiles:
    """Make a venv forget the tree. Other checkouts stay pinned."""
    own = list(filter(workspace.is_own_registration, venv.dists()))
    pins = {name: dist.version for name, dist in venv.checkouts().items() if dist not in own}
    wanted = venv.constraint_files(venv.read_pip_config(), pins, settings)
    if workspace.project.name not in pins:
        wanted |= dict.fromkeys(import_hook_paths(workspace.project, venv.relative_site))
    return _compare_venv_files(venv, wanted, unwanted=files_of(own))


def _fill_unmet_from(dists: Dists, wanted: Sequence[str], fallbacks: Dists, markers: Markers) -> Dists:
    """Return the packages, with a fallback put in wherever it meets a requirement that they do not."""
    chosen = dict(dists)
    unused = dict(fallbacks)

    while requirements := [one for one in unmet_at_any_depth(wanted, chosen, markers) if package_for(one, unused)]:
        for name in set(map(required_name, requirements)):
            chosen[name] = unused.pop(name)
    return chosen


def _restorable(fallbacks: Iterable[Dist], dists: Dists) -> Dists:
    """Return the replaced packages that are whole, unless a checkout or a local build has taken their place."""
    taken = {name for name, dist in dists.items() if dist.was_built_here}
    taken.update(name for name in SOURCE_NAMES if editable_for(name, dists))
    return {dist.name: dist for dist in fallbacks if dist.is_whole and dist.name not in taken}


def _rolled_back(
    dists: Dists,
    earlier: Dists,
    added: Collection[str],
    needs: Sequence[str],
    markers: Markers,
) -> Dists:
    """Return the packages after a change is rolled back. What the user has installed since stays, with all it needs."""
    going = [name for name, dist in dists.items() if name in added and dist.is_ours]
    going += [name for name, dist in dists.items() if name in earlier and dist.mark != "users"]
    staying = without_keys(dists, going)
    wanted = [*needs, *matching(_VALID_NAME, staying)]
    for dist in staying.values():
        if dist.is_editable:  # whose requirements `_fill_unmet_from` would not look at
            wanted += map(str, readable_requirements(dist, markers))
    return _fill_unmet_from({**earlier, **staying}, wanted, dists, markers)


def _packages_after_going_back(workspace: Workspace, target: Target, dists: Dists, change: PastChange | None) -> Dists:
    """Return the packages for `rollback`, which names the change to take back, or for a hook. This needs no index."""
    receipt = workspace.receipt
    markers = target.python.markers
    needs = target.needs

    def replaced_by(change: PastChange) -> Dists:
        if not change.replaced_packages:
            return {}
        return _restorable(Venv(workspace.venv.path / change.replaced_packages).dists(), dists)

    last = receipt.previous
    is_new_build = not target.build.has_binaries_of(receipt.build)
    if not change and is_new_build and last and last.build.has_binaries_of(target.build):
        # Newer packages that suit both builds stay: a later hook might not get them back.
        has_replaced_users = any(name in dists and not dists[name].is_ours for name in replaced_by(last))
        if has_replaced_users or unmet_at_any_depth(needs, dists, markers):
            change = last
            needs = [*receipt.tools, *needs]
    after = dists
    if change:
        after = _rolled_back(dists, replaced_by(change), change.added_packages, needs, markers)
    # Where the user's packages and the build disagree, the build wins.
    for kept in filter(None, (change, *receipt.changes)):
        after = _fill_unmet_from(after, target.needs, replaced_by(kept), markers)
    return after


def _plan_tools(receipt: Receipt, target: Target, dists: Dists, retry_failed: bool) -> ToolChanges:
    """Plan to install the missing tools, and to change those that we installed if their pins have changed."""
    given_up: Collection[str] = ()
    if dists and target.build.has_binaries_of(receipt.build) and not retry_failed:
        given_up = receipt.failed_tools
    install = []
    keep = []
    for tool in target.tools or ():
        dist = dists.get(leading_name(tool))
        if package_for(parse_requirement(tool), dists):
            keep.append(tool)
        elif dist and not dist.is_ours:
            if parse_version(dist.version):
                keep.append(f"{dist.name}=={dist.version}")
            if tool not in receipt.tools:
                log.warn(f"keeping your {dist}, where the checkout asks for {tool}; uninstall it to have it follow")
        elif tool not in given_up:
            install.append(tool)
    return ToolChanges(install, keep)


def _unneeded_packages(
    packages: Packages, installed_by_us: Iterable[str], needs: Sequence[str], markers: Markers
) -> list[str]:
    """Return the GPU packages that we installed as requirements, and that nothing needs now.

    They have to go: torch would load a left-over CUDA 12 library in preference to CUDA 13's.
    """
    candidates = set(matching(GPU_PACKAGES, installed_by_us))
    roots = [*needs, *matching(_VALID_NAME, packages.keys() - candidates)]
    # A package that gets another version brings its own requirements.
    outgoing = set(map(required_name, unmet_at_any_depth(needs, packages, markers)))
    return sorted(candidates - reachable_names(roots, without_keys(packages, outgoing), markers))


def _outdated_companions(old: Build | None, new: Build) -> Iterator[str]:
    """Yield the companions that the new build lacks, or has in another file of the same version: installers skip it."""
    successors = {wheel.name: wheel for wheel in new.companions}
    for wheel in (old or new).companions:
        successor = successors.get(wheel.name)
        if not successor or (successor.version == wheel.version and not successor.is_same_as(wheel)):
            yield wheel.name


def _plan_packages(
    workspace: Workspace,
    target: Target,
    own: Mapping[str, Registration],
    dists: Dists,
    setup: SetupOptions,
) -> PackageChanges:
    """Work out which packages come back from an earlier change, which go, and what the installer then has to bring."""
    receipt = workspace.receipt
    markers = target.python.markers
    companions = {wheel.name for wheel in target.build.companions}
    tools = list(map(leading_name, (*receipt.tools, *(target.tools or ()))))

    kept = dict(dists)
    if setup.rolling_back or setup.by_hook:
        kept = without_keys(_packages_after_going_back(workspace, target, dists, setup.rolling_back), own)
    restored = {name: dist for name, dist in kept.items() if dist != dists.get(name)}

    removable = [name for name, dist in without_keys(kept, restored).items() if dist.is_ours]
    if receipt.build != target.cached.as_stored():
        kept = without_keys(kept, set(_outdated_companions(receipt.build, target.build)).intersection(removable))
        leftovers = [name for name in removable if dists[name].mark == "requirement"]
        kept = without_keys(kept, _unneeded_packages({**kept, **own}, leftovers, [*target.needs, *tools], markers))
    wanted = receipt.wanted_in_venv(target.build, target.requirements)
    broken = broken_dists(without_keys(kept, restored), wanted, markers, setup.repair)
    kept = without_keys(kept, [dist.name for dist in broken])

    packages: Packages = {**kept, **own}

    def is_installed(wheel: Wheel) -> bool:
        return wheel.name in packages and version_matches(wheel.version, packages[wheel.name].version)

    marks = {name: dist.mark for name, dist in dists.items()}
    requested = {"pip", *tools, *companions, *target.project.companions, *map(leading_name, target.build.other_extras)}
    return PackageChanges(
        empty_folders=[dist for dist in workspace.venv.dists() if dist.is_empty and not setup.fresh],
        uninstall=list(without_keys(dists, kept)),
        reinstall=[dist for dist in broken if dist.name not in companions],
        restore=list(restored.values()),
        requirements=unmet_requirements(["pip", *target.requirements], packages, markers),
        companions=[entry for entry in target.cached.companion_entries if not is_installed(entry.wheel)],
        extras=unmet_requirements(target.build.other_extras, packages, markers),
        tools=_plan_tools(receipt, target, kept, retry_failed=setup.repair),
        ownership=_Ownership(
            marks, versions_of(dists), restored, requested, [*target.needs, *tools, *(target.tools or ())]
        ),
    )


def _plan_venv(
    workspace: Workspace,
    target: Target,
    setup: SetupOptions,
    settings: PipSettings,
) -> VenvPlan:
    """Plan how the venv comes to hold the tree and what the build requires."""
    tree = workspace.tree
    venv = workspace.venv
    registrations = Registration.of_build(tree.project, target.cached, target.requirements, target.editables)
    others = {name: dist for name, dist in workspace.other_editables().items() if dist.is_checkout}
    pins = {registration.name: registration.version for registration in registrations}

    def own_files(site: str, pip_config: bytes) -> dict[str, OwnFile | None]:
        files = venv.constraint_files(pip_config, pins, settings)
        for registration in registrations:
            files.update(registration.files(tree, venv, site))
        return files

    if venv.exists and not setup.fresh:
        old_copies = [
            dist
            for dist in venv.dists()
            if dist.name in pins or tree.project.includes(dist.name) or workspace.is_own_registration(dist)
        ]
        dists = without_keys(venv.dists_by_name(), [dist.name for dist in old_copies])
        pins.update(versions_of(others))
        shadowing = venv.shadowing_installs(tree)
        wanted = own_files(venv.relative_site, venv.read_pip_config())
        if ".gitignore" in venv.zeroed_settings():
            wanted[".gitignore"] = OwnFile(b"*\n")  # without our mark, as the venv may be the user's
        files = _compare_venv_files(venv, wanted, unwanted=files_of(old_copies).union(shadowing.files))
        strays = set(shadowing.files) - files_of(shadowing.dists)
        irreplaceable = sorted(strays | irreplaceable_files([*old_copies, *shadowing.dists]))
        plan = VenvPlan(venv, files, shadowing=shadowing.dists, irreplaceable=irreplaceable)
    else:
        dists = {}
        wanted = own_files(target.python.site_packages, pip_config=b"")
        plan = VenvPlan(
            venv,
            _VenvFiles(venv, write={path: file for path, file in wanted.items() if file}),
            create_with=target.python,
            lost_checkouts=list(others.values()),
            irreplaceable=sorted(irreplaceable_files(venv.dists())),
        )
    if former := workspace.former_venv:
        plan = plan._replace(unregistration=_plan_unregistration(workspace, former, settings))
    for wheel in target.build.companions:
        pins[wheel.name] = wheel.version
    return plan._replace(
        packages=_plan_packages(workspace, target, {one.name: one for one in registrations}, dists, setup),
        constraints=constraints_text(pins, settings),
    )


# ---- The whole plan ------------------------------------------------------------------


class Plan(NamedTuple):
    """Everything that a run will change. `--dry-run` prints it, and `apply` carries it out."""

    target: Target | None  # None to take the build away
    files: FileChanges
    venv: VenvPlan | None = None  # None to leave venvs alone
    move: Move | None = None
    setup: SetupOptions = SetupOptions()
    library_links: Collection[str] = ()  # the symlinks to the GPU libraries that the venv has now
    damaged_in_cache: Sequence[str] = ()  # members, although the tree's own copies are intact
    delete: Sequence[Path] = ()  # whole folders
    stays_verified: bool = False  # an earlier import check still holds

    @property
    def has_changes(self) -> bool:
        return bool(self.files.has_changes or self.move or self.delete or (self.venv and self.venv.has_changes))

    @property
    def renews_links(self) -> bool:
        """Whether the links to GPU libraries are made anew, once the installer has run."""
        if not self.target or not self.venv or not self.venv.packages.has_changes:
            return False
        return _needs_library_links(self.target.project, self.target.build)

    @property
    def checks_import(self) -> bool:
        if self.stays_verified or (self.move and self.move.in_place):  # git may stop at a conflict
            return False
        return self.setup.verify and self.setup.use_venv

    @staticmethod
    def make(
        workspace: Workspace,
        target: Target,
        setup: SetupOptions,
        settings: PipSettings,
        move: Move | None = None,
    ) -> Plan:
        """Work out how the workspace gets to the target. This changes nothing, and needs no network."""
        receipt = workspace.receipt
        tree = workspace.tree
        listing = Task(partial(_native_changes_after, workspace, target.build, move))
        venv = None
        if setup.use_venv:
            venv = _plan_venv(workspace, target, setup, settings)
        links = {}
        if venv and not venv.create_with:
            links = library_links(tree.project, workspace.venv, target.build)
        changes = listing.result()
        files = _plan_files(workspace, target.cached, setup, move, links, changes.own)
        if not setup.force:
            files.refuse_obstacles()
        damaged = []
        if setup.repair:
            damaged = damaged_originals(tree, target.cached.entries, files.keep)
        plan = Plan(target, files, venv, move, setup, links, damaged)
        is_unchanged = not plan.has_changes and receipt.build == target.cached.as_stored()
        may_need_newer_build = changes.others and receipt.head != workspace.head.commit
        return plan._replace(stays_verified=receipt.verified and is_unchanged and not may_need_newer_build)

    @staticmethod
    def for_cleaning(workspace: Workspace, settings: PipSettings, delete: Sequence[Path]) -> Plan:
        """Work out how to take away what we placed and registered."""
        tree = workspace.tree
        venv = workspace.venv
        found = FileChanges.between(tree, {}, workspace.receipt.files, tree.tracked_now())
        if found.altered:  # a local build may have replaced them
            log.warn(f"leaving what was changed after it was placed: {listed(found.altered)}")
        going = sorted(set(found.remove).difference(found.altered))
        if tree.has_our_compile_commands():
            going.append(COMPILE_COMMANDS)
        if tree.build_dir.exists():
            delete = [*delete, tree.build_dir]
        files = FileChanges(remove=going)
        venv_plan = None
        if workspace.receipt.venv and venv.exists:
            venv_plan = VenvPlan(venv, _VenvFiles(venv), unregistration=_plan_unregistration(workspace, venv, settings))
        return Plan(None, files, venv_plan, delete=delete)

    def describe(self, project: Project) -> Iterator[Row]:
        def files(paths: Collection[str]) -> str:
            shown = 3
            if log.is_verbose:
                shown = len(paths)
            return f"{plural(len(paths), 'file')}: {listed(sorted(paths), shown)}"

        if self.venv and self.venv.has_changes:
            yield from _describe_venv_plan(self.venv, project)
        if self.damaged_in_cache:
            yield "repair", f"in the cache, {files(self.damaged_in_cache)}"
        if move := self.move:
            yield "git", str(move)
            if move.branches:
                yield "git", f"move {listed(move.branches)} too"
            if move.work:
                yield "git", "take the uncommitted work along"
        if removed := set(self.files.remove).difference(self.files.place):
            yield "remove", files(removed)
        if self.files.place:
            yield "place", files(self.files.place)
        if self.renews_links:
            yield "link", "the packages' GPU libraries, if they bring any"
        if self.move and self.move.delete_branch:
            yield "git", f"delete the branch {self.move.delete_branch}"
        for path in self.delete:
            yield "delete", str(path)


def _native_changes_after(workspace: Workspace, build: Build, move: Move | None) -> NativeChanges:
    """Return the native sources that will differ from the build's commit after the move."""
    tree = workspace.tree
    if move is None:
        return NativeSources.read(workspace, build).changes.with_own(tree.autostashed_changes())
    return NativeChanges.since(tree, build, move.after.commit, move.resulting_tree).with_own(tree.new_native_files())


def _describe_venv_plan(plan: VenvPlan, project: Project) -> Iterator[Row]:
    if plan.unregistration and plan.unregistration.has_changes:
        yield "unregister", f"{project.name} in {plan.unregistration.venv.path}"
    if plan.create_with and plan.venv.exists:
        yield "rebuild", f"the venv {plan.venv.path} with {plan.create_with}"
    elif plan.create_with:
        yield "create", f"the venv {plan.venv.path} with {plan.create_with}"
    if plan.shadowing:
        yield "register", f"{project.name} in {plan.venv.path}, in place of {listed(plan.shadowing)}"
    elif plan.registration.has_changes:
        yield "register", f"{project.name} in {plan.venv.path}"
    if plan.irreplaceable:
        yield "save", f"{plural(len(plan.irreplaceable), 'file')} of the venv: {listed(plan.irreplaceable, 3)}"
    packages = plan.packages
    if packages.empty_folders:
        yield "remove", listed(dist.info for dist in packages.empty_folders)
    if packages.uninstall:
        yield "uninstall", listed(packages.uninstall, 50)
    if packages.reinstall:
        yield "reinstall", listed(packages.reinstall, 50)
    if packages.restore:
        yield "restore", listed(packages.restore, 50)
    if packages.to_install:
        yield "install", listed(packages.to_install, 50)


# ======================================================================================
# Compiling
# ======================================================================================

# ---- Symbol tables -------------------------------------------------------------------

# A line of `objdump -t`.
_SYMBOL_LINE = r"""(?xm)
    ^ (?P<address> [0-9a-f]{16} ) \  (?P<flags> .{7} ) \  (?P<section> \S+ ) \t (?P<size> [0-9a-f]{16} )
    \ + (?P<hidden> \.hidden\  )? (?P<name> \S+ ) $
"""
_FILE_ENTRY = " df *ABS*"
_NAME_FROM_NVCC = r"^tmpxft_[0-9a-f_]+-\d+_(?P<stem>[^.]+)\..*"
_SHORTEST_JUMP = 13  # bytes


def _require_program(name: str, remedy: str, folders: Sequence[Path] = ()) -> str:
    """Return a program's path: in one of those folders, or else on PATH."""
    path = shutil.which(name, path=os.pathsep.join([*map(str, folders), *os.get_exec_path()]))
    if path is None:
        raise Error(f"`{PROGRAM} build` needs {name}, and found none", remedy)
    return os.path.abspath(path)


def _tool_output(*command: str | Path, stdin: str = "", cwd: Path | None = None, env: Variables | None = None) -> str:
    output = run_child(command, cwd=cwd, env=env or {"LC_ALL": "C"}, stdin=stdin.encode(), log_output=False)
    if not output.ok:
        remedy = f"`{PROGRAM} status --check` tells if something is wrong with the tree."
        raise _CompileError(f"{command[0]} failed, so nothing was changed:{indented(output.errors)}", remedy)
    return output.text


class _Symbol(NamedTuple):
    name: str
    address: int
    size: int
    section: str
    flags: str
    is_hidden: bool

    @staticmethod
    def all_in(listing: str) -> Iterator[_Symbol]:
        for line in re.finditer(_SYMBOL_LINE, listing):
            address = int(line["address"], 16)
            size = int(line["size"], 16)
            yield _Symbol(line["name"], address, size, line["section"], line["flags"], bool(line["hidden"]))

    @staticmethod
    def shared_by(path: Path) -> list[_Symbol]:
        """Return the symbols of an object that other files can define or use."""
        symbols = _Symbol.all_in(_tool_output("objdump", "-t", path))
        return [symbol for symbol in symbols if not symbol.is_local]

    @property
    def base_name(self) -> str:
        """The name without a suffix such as `.isra.0`, which the optimiser gives to parts and copies."""
        return self.name.partition(".")[0]

    @property
    def is_local(self) -> bool:
        """Return whether the symbol is local. In a library, the hidden symbols are local too."""
        return self.flags.startswith("l")

    @property
    def is_strong(self) -> bool:
        return self.flags.startswith("g")

    @property
    def is_defined(self) -> bool:
        return self.section != "*UND*"

    @property
    def is_function(self) -> bool:
        return self.flags.endswith("F")

    @property
    def is_thread_local(self) -> bool:
        return self.section.startswith((".tbss", ".tdata"))

    @property
    def is_variable(self) -> bool:
        return not self.is_function and self.is_writable and "__ioinit" not in self.name

    @property
    def is_writable(self) -> bool:
        return not self.section.startswith((".rodata", ".data.rel.ro"))


class _FoundSymbols(NamedTuple):
    """What a library has of some names."""

    shared: dict[str, _Symbol]  # those that all its files can use, whether exported or hidden
    by_file: list[tuple[str, list[_Symbol]]]  # each source's name and its local ones; names repeat
    starts: set[int]  # of the functions that are not aligned

    def has_room_at(self, function: _Symbol) -> bool:
        """Return whether a jump fits into a function, with the padding after it."""
        padding = range(function.address + max(function.size, 1), function.address + _SHORTEST_JUMP)
        return not any(address % 16 == 0 or address in self.starts for address in padding)


class _Library:
    """A compiled file of the build. Its table of symbols is kept, as it may have half a million lines."""

    def __init__(self, path: Path, folder: Path) -> None:
        self.path = path
        self._folder = folder

    @cached_property
    def _table(self) -> Path:
        table = self._folder / f"{self.path.name}.symbols"
        if not table.exists() or starts_with_zeros(table):
            _tool_output("sh", "-c", 'objdump -p -t "$0" > "$1.tmp" && mv "$1.tmp" "$1"', self.path, table)
        return table

    def _grep(self, *arguments: str) -> str:
        """Return some lines of the table. grep finds them ten times as fast as a loop."""
        return run_child(["grep", "-F", *arguments, self._table], env={"LC_ALL": "C"}, log_output=False).text

    @staticmethod
    def _source_in(line: str) -> str:
        return re.sub(_NAME_FROM_NVCC, r"\g<stem>.cu", line.rstrip("\n").rpartition(" ")[2])

    @cached_property
    def sources(self) -> set[str]:
        """The base names of the files that were compiled into it."""
        return set(map(self._source_in, self._grep(_FILE_ENTRY).splitlines()))

    @cached_property
    def is_replaceable(self) -> bool:
        """Whether it shows its hidden symbols, and lets the loader bind the others, as -Bsymbolic does not.

        GNU ld lists the hidden ones after a file entry without a name. gold marks them.
        """
        shows_hidden_symbols = "" in self.sources or bool(self._grep("-m1", " .hidden "))
        return shows_hidden_symbols and not self._grep("-m1", "  SYMBOLIC ")

    def find(self, names: Collection[str], sources: Collection[str]) -> _FoundSymbols:
        """Return the shared symbols of those names, and all local symbols of those sources."""
        found = _FoundSymbols({}, [("crt", [])], set())
        source, own_symbols = found.by_file[0]
        with self._table.open(encoding="utf-8", errors="replace") as table:
            for line in table:
                if line[23:24] == "F" and line[15] != "0":
                    found.starts.add(int(line[:16], 16))
                if _FILE_ENTRY in line:
                    source = self._source_in(line)
                    own_symbols = []
                    found.by_file.append((source, own_symbols))
                elif source in sources or line[line.rfind(" ") + 1 : -1] in names:
                    for symbol in _Symbol.all_in(line):
                        if source and symbol.is_local and not symbol.is_hidden:
                            own_symbols.append(symbol)
                        elif symbol.is_defined:
                            found.shared[symbol.name] = symbol
        return found


# ---- Compiler flags and macros -------------------------------------------------------

_DEFAULT_CUDA_HOME = "/usr/local/cuda"
_CMAKE_COMMAND = r"(?P<name>\w+)\s*\(\s*(APPEND\s+)?(?P<subject>[^\s()]*)(?P<rest>[^()]*)\)"
_MACRO_FLAG = r"(?<![\w-])-[DU](\w+)"
_MACRO_TEST = r"(?m)^[ \t]*#[ \t]*(?:if|elif)(?:.*\\\n)*.*"
_SOURCE_NAME = r"[\w-]+\.(?:cpp|cc|c|cu)\b"


class _CompileError(Error):
    kind = "compile"


class _BuildConfig(NamedTuple):
    """What a build says of how it was compiled, and of this machine."""

    flags: Mapping[str, tuple[str, ...]]  # for each pattern, which is searched for in `_Unit.description`
    absent_macros: str  # a pattern for those that it is known not to have
    capability: str  # of the CPU
    node: str


_BUILD_CONFIG_FORMAT = Format[_BuildConfig]("record of compiler flags", 2, _BuildConfig)


class _Unit(NamedTuple):
    """One object file of a library."""

    path: str  # of its source
    library: str
    capability: str | None = None  # for a CPU kernel

    @property
    def description(self) -> str:
        return f"{self.library} {self.path}"

    @property
    def name_in_library(self) -> str:
        if self.capability:
            return f"{name_of(self.path)}.{self.capability}.cpp"
        return name_of(self.path)

    @property
    def stem(self) -> str:
        """The start of its files' names."""
        return f"unit_{short_hash(str(tuple(self)))}"


class _Compiler:
    """Knows the command that compiles a source against the build."""

    def __init__(self, workspace: Workspace, build: Build, recipe: Recipe) -> None:
        self.workspace = workspace
        self.build = build
        self.recipe = recipe
        self.folder = objects_folder(workspace, build)
        self.run_python = partial(_tool_output, workspace.venv.python)
        self.cxx = shlex.split(chosen_compiler())
        self.cxx[0] = _require_program(self.cxx[0], "Install a C++ compiler, as with `apt install g++`, or set CXX.")
        _require_program("objdump", "Install binutils, as with `apt install binutils`.")
        self._reading_config = Task(self._read_config)

    @property
    def config(self) -> _BuildConfig:
        return self._reading_config.result()

    def _read_config(self) -> _BuildConfig:
        """Return the build's flags. They are cached, because asking for them loads the libraries."""
        path = self.folder / f"config-{short_hash(self.recipe.probe)}.json"
        config = _BUILD_CONFIG_FORMAT.read_if_intact(path)
        if config and config.node == os.uname().nodename:
            return config
        env = {self.recipe.capability_variable: None, SILENCES_IMPORT: "1", _ANY_CPU: "1"}
        with log.step("Reading", "the build's compiler flags"):
            answer = self.run_python("-c", self.recipe.probe, cwd=self.workspace.venv.scripts, env=env)
        config = _BuildConfig(**json.loads(answer.splitlines()[-1]), node=os.uname().nodename)
        _BUILD_CONFIG_FORMAT.write(path, config)
        return config

    @cached_property
    def capabilities(self) -> tuple[str, ...]:
        """Return the CPU capabilities to compile kernels for.

        Most kernels have no AVX512 version, and use the one for AVX2 on such a machine.
        """
        names = {self.config.capability, self.recipe.requested_capability()}
        if "AVX512" in names:
            names.add("AVX2")
        return tuple(name for name in self.recipe.capability_flags if name in names)

    @cached_property
    def _other_includes(self) -> list[Path]:
        """The folders with headers that git does not track here: generated ones, and other projects'."""
        root = self.workspace.tree.root
        venv = self.workspace.venv
        configured = self.folder / "include"
        self.run_python("-I", "-S", "-c", self.recipe.configure, configured, cwd=root)
        folders = [path for pattern in self.recipe.other_includes.split() for path in sorted(root.glob(pattern))]
        folders += [configured, venv.path / "include"]  # where pip puts MKL's
        if self.build.family == "cuda":
            toolkit = self._cuda_home
            folders += [toolkit / "include", toolkit / "include/cccl"]
        return folders + [path for pattern in self.recipe.venv_includes for path in sorted(venv.site.glob(pattern))]

    @cached_property
    def _cuda_home(self) -> Path:
        if home := variable("CUDA_HOME") or variable("CUDA_PATH"):
            return Path(home)
        if nvcc := shutil.which("nvcc"):
            return Path(nvcc).resolve().parent.parent
        return Path(_DEFAULT_CUDA_HOME)

    @cached_property
    def _nvcc(self) -> list[str]:
        major = numbers_in(self.build.variant)[0] // 10
        remedy = f"Install the CUDA {major} toolkit, and set CUDA_HOME to its folder."
        nvcc = _require_program("nvcc", remedy, [self._cuda_home / "bin"])
        found = first_number_in(run_child([nvcc, "--version"]).text.partition("release")[2])
        if found != major:
            raise Error(f"the build is for CUDA {major}, and {nvcc} is for CUDA {found}", remedy)
        log.warn("building CUDA kernels has not been tried on a GPU yet")
        return [nvcc, f"-ccbin={self.cxx[-1]}"]

    @cached_property
    def _cards(self) -> list[str]:
        cards = [card.replace(".", "") for card in Hardware.detect().capabilities]
        if not cards:
            log.warn("found no NVIDIA card, so the kernels are compiled for nvcc's default one")
        # PyTorch compiles some files for Hopper's own instructions, and the other files do not mind.
        return [card.replace("90", "90a") for card in cards]

    def _for_nvcc(self, flags: Sequence[str]) -> list[str]:
        command = [*self._nvcc, *(f"-gencode=arch=compute_{card},code=sm_{card}" for card in self._cards)]
        for flag in flags:
            if flag.startswith("-isystem"):
                command.append(f"-isystem={flag.removeprefix('-isystem')}")
            elif flag.startswith(("-D", "-I", "-std", "-w", "--expt")):
                command.append(flag)
            else:
                command.append(f"-Xcompiler={flag}")
        return command

    def command(self, unit: _Unit, root: Path, *last_flags: str) -> list[str]:
        """Return the command for a source below that root. All tracked headers come from there too.

        `#pragma once` would take the wheel's copy of one for another file.
        """
        flags = [f"-I{root / folder}" for folder in self.recipe.tree_includes]
        flags += [f"-isystem{folder}" for folder in self._other_includes]
        flags += self._macros_and_options(unit)
        flags += last_flags
        ending = ["-c", str(root / unit.path)]
        if unit.path.endswith(".cu"):
            return [*self._for_nvcc(flags), *ending]
        if unit.path.endswith(".c"):
            flags = ["-xc", *(flag for flag in flags if not re.search("-std=|-faligned-new|inlines-hidden", flag))]
        return [*self.cxx, *flags, *ending]

    def _macros_and_options(self, unit: _Unit) -> list[str]:
        rules = self.config.flags
        flags = [flag for pattern in rules if re.search(pattern, unit.description) for flag in rules[pattern]]
        if name := unit.capability:
            flags += [f"-DCPU_CAPABILITY={name}", f"-DCPU_CAPABILITY_{name}", *self.recipe.capability_flags[name]]
        return flags

    @cached_property
    def _cmake_commands(self) -> list[re.Match[str]]:
        """The CMake commands of the build's commit that may set a macro. The build itself tells CMAKE_CXX_FLAGS."""
        git = self.workspace.git
        paths = matching(self.recipe.cmake_files, git.records("ls-tree", "-r", "--name-only", self.build.commit))
        text = re.sub(r"#.*", "", "\n".join(git.read_files(self.build.commit, paths).values()))
        commands = [command for command in re.finditer(_CMAKE_COMMAND, text) if command["name"].lower() != "message"]
        return [command for command in commands if re.search("(?i)-D|definitions", command[0])]

    def _applies_to(self, command: re.Match[str], unit: _Unit) -> bool:
        """Return whether a CMake command may concern that object: it does unless it names others alone."""
        target = unit.library.removeprefix("lib").removesuffix(".so")
        subject = command["subject"].lower()
        if command["name"].startswith("target_") and "$" not in subject:
            return subject == target or re.search("PUBLIC|INTERFACE", command["rest"]) is not None
        if sources := re.findall(_SOURCE_NAME, command[0]):
            return name_of(unit.path) in sources
        return subject != "cmake_cxx_flags" and not any(
            subject.startswith(other[3:-3]) for other in self.recipe.libraries if other != unit.library
        )

    def undecided_macros(self, unit: _Unit, tested: Collection[str]) -> list[str]:
        """Return those of the macros that CMake may have set for that object, and of which the build tells nothing."""
        settable = set()
        for command in self._cmake_commands:
            if self._applies_to(command, unit):
                settable.update(re.findall(_MACRO_FLAG, command[0]))
                if "definitions" in command[0].lower():
                    settable.update(re.findall(r"(?<![\w{])\w+", command[0]))
        settable -= set(re.findall(_MACRO_FLAG, " ".join([*self.cxx, *self._macros_and_options(unit)])))
        settable.intersection_update(tested)
        return sorted(settable.difference(matching(self.config.absent_macros, settable)))


def _macros_tested_in(path: Path) -> set[str]:
    conditions = " ".join(re.findall(_MACRO_TEST, read_text(path)))
    return set(re.findall(r"\b[A-Z_]\w+", conditions))


# ---- Snapshots of the sources --------------------------------------------------------

# The compiler never reads the tree. One folder has the sources of the build's commit, and another has them
# with the user's edits. So neither other people's newer headers nor a file that is saved meanwhile get in.

_INCLUDE_LINE = r"""(?m)^(?P<path>[^\0\n]+)\0[^#\n]*#\s*include\s*(?P<quote>[<"])(?P<name>[^>"]+)"""
_HEADER = r".*\.h"
_COMMENT_LINE = r"(?m)^\s*(//.*)?\n"
_Files = Mapping[str, str | bytes]  # for each path, where to find its file, or its content


def _content_of(file: str | bytes) -> bytes:
    if isinstance(file, bytes):
        return file
    return Path(file).read_bytes()


def _files_in(folder: Path) -> dict[str, str]:
    return {path: join(folder, path) for path in walk(folder)}


def _fill(folder: Path, files: _Files, dates_links: bool = False) -> list[str]:
    """Put files in a folder, and return the others that it holds. ninja goes by times, so only a change gets one."""
    present = _files_in(folder)
    for path, file in files.items():
        if isinstance(file, str) and path not in present:
            link_or_copy(file, join(folder, path))
            if dates_links:
                os.utime(join(folder, path))
        elif isinstance(file, str) and os.path.samefile(file, present[path]):
            continue
        elif path not in present or _content_of(present[path]) != _content_of(file):
            write_atomically(folder / path, decode_exactly(_content_of(file)))
    return list(without_keys(present, files).values())


class _Snapshots:
    """The sources without and with the user's edits, and what the generators make of each."""

    def __init__(self, compiler: _Compiler, edits: Mapping[str, bytes]) -> None:
        self.compiler = compiler
        self.tree = compiler.workspace.tree
        self.recipe = compiler.recipe
        self.old = compiler.folder / "old"
        self.new = compiler.folder / "new"
        self.edits = edits
        self._tracked = _files_in(self._made_once("tracked", self._export))
        self.generators = [generator for generator in self.recipe.generators if generator.table in self._tracked]
        self.old_files = dict(self._tracked)
        self.new_files: dict[str, str | bytes] = {**self._tracked, **edits}
        self.changed = set(edits)  # with the generators' outputs that differ
        self.includes: dict[str, list[re.Match[str]]] = {}  # the `#include` lines, by the base names in them

    def _made_once(self, name: str, make: Callable[[Path], None]) -> Path:
        folder = self.compiler.folder / name
        if not folder.exists():
            unfinished = self.compiler.folder / "unfinished"
            remove(unfinished)
            unfinished.mkdir()
            make(unfinished)
            os.rename(unfinished, folder)
        return folder

    def _export(self, folder: Path) -> None:
        with self.tree.git.but_with([("core.sparseCheckout", "false")]).with_own_index() as git:
            git.run("read-tree", self.compiler.build.commit)
            paths = git.records("ls-files", "--", *self.recipe.source_folders.split())
            git.run("checkout-index", f"--prefix={folder}/", "-z", "--stdin", stdin=nul_separated(paths))

    def output_of(self, generator: CodeGenerator, edits: Mapping[str, bytes]) -> Path:
        """Return the folder with what a generator makes of the build's commit with those edits."""
        inputs = with_keys(edits, matching(generator.inputs, edits))

        def generate(folder: Path) -> None:
            files: _Files = {**self._tracked, **inputs}
            _fill(folder, files)
            with log.step("Generating", f"{generator.title}, with {plural(len(inputs), 'changed file')}"):
                script = read_text(folder / f"{generator.module.replace('.', '/')}.py")
                flags = [flag for flag in generator.flags if flag.partition("=")[0] in script]
                self.compiler.run_python("-B", "-m", generator.module, *flags, cwd=folder, env={HIDES_CHECKOUT: "1"})
            remove_files(folder, files)

        return self._made_once(f"generated-{short_hash(str((generator, sorted(inputs.items()))))}", generate)

    def _run_generator(self, generator: CodeGenerator) -> None:
        old = _files_in(self.output_of(generator, edits={}))
        self._require_wheels_headers(generator, old)
        new = _files_in(self.output_of(generator, self.edits))
        self.old_files |= old
        self.new_files |= {**dict.fromkeys(old, b""), **new}
        for path in {*old, *new}:
            if path not in old or (
                old[path] != new.get(path) and _content_of(old[path]) != _content_of(self.new_files[path])
            ):
                self.changed.add(path)

    def _require_wheels_headers(self, generator: CodeGenerator, outputs: Mapping[str, str]) -> None:
        """Refuse if a generated header differs from the wheel's copy.

        The wheel may have wrapped a header in a condition, and a comment names the template's path. Neither counts as a
        difference.
        """
        for path in matching(_HEADER, outputs):
            for placed in self.tree.project.placed_copies_of(path):
                theirs = re.sub(_COMMENT_LINE, "", read_text(self.tree.root / placed))
                if theirs and re.sub(_COMMENT_LINE, "", read_text(Path(outputs[path]))).strip() not in theirs:
                    raise _Refusal(
                        f"{generator.title} cannot be made as the build has it: {placed} comes out otherwise"
                    )

    def _dependents(self) -> set[str]:
        """Return the changed files and all that may include one, directly or not. Too many would only be slow."""
        folders = [self.new]
        if self._headers_among(self.changed):  # no header of the wheel's own includes a source
            folders.append(self.tree.root / self.recipe.wheel_headers)
        output = run_child(["grep", "-rZIE", r"#\s*include", *folders], env={"LC_ALL": "C"}, log_output=False)
        lines = re.finditer(_INCLUDE_LINE, output.text.replace(f"{self.new}/", ""))
        self.includes = grouped((name_of(line["name"]), line) for line in lines)
        return set(reachable(self.changed, self._includers_of))

    def _includers_of(self, header: str) -> Iterator[str]:
        is_on_search_path = parent_of(header) in self.recipe.tree_includes
        for line in self.includes.get(name_of(header), ()):
            name = re.sub(r"^(\.\.?/)+", "", line["name"])
            is_system_header = line["quote"] == "<" and "/" not in name and not is_on_search_path
            if not is_system_header and f"/{header}".endswith(f"/{name}"):
                yield line["path"]

    def dependents_of_headers(self) -> list[str]:
        """Return the changed headers, and all that may include one."""
        return reachable(self._headers_among(self.changed), self._includers_of)

    def _headers_among(self, paths: set[str]) -> set[str]:
        """Return the paths that are not compiled themselves. A generator's input counts as a header."""
        return paths.difference(self.sources_among(paths))

    def sources_among(self, paths: Iterable[str]) -> list[str]:
        """Return the paths that are compiled, which a template is not."""
        sources = self.new_files.keys() & paths
        return [
            path for path in sources if path.endswith(COMPILED_SUFFIXES) and not self.recipe.is_generators_input(path)
        ]

    def write(self, give_up_at: int) -> set[str]:
        """Write both snapshots, and return the files whose input has changed.

        Generating takes a minute. It is left out if that many tracked sources depend on the edits.
        """
        left_over = _fill(self.new, self.new_files, dates_links=True)
        found = self._dependents()
        unshipped = matching(self.recipe.unshipped_headers, self.includes)
        lacks_header = any(line["path"] in found for name in unshipped for line in self.includes[name])
        needs_generators = lacks_header or self._headers_among(found)
        if needs_generators and len(self.sources_among(found - self.changed)) < give_up_at:
            for generator in self.generators:
                self._run_generator(generator)
            left_over = _fill(self.new, self.new_files, dates_links=True)
            found = self._dependents()
        for path in (*left_over, *_fill(self.old, self.old_files)):
            remove(path)
        return found


# ---- Running the compiler ------------------------------------------------------------

_NINJA_RULES = """
rule new
  command = $line -MD -MF $out.d -o $out
  description = $source
  depfile = $out.d
  deps = gcc
rule old
  command = ($line -o $out.o && nm -l --defined-only $out.o > $out.tmp && mv $out.tmp $out) > $out.log 2>&1 || true
  description = $source, as the build has it
"""
# With DWARF 5, nm takes some lines of the first header for the source's own.
_OLD_CODE_FLAGS = ("-w", "-O0", "-ffunction-sections", "-gdwarf-4", "-g1")
_NINJAS_OWN_LINE = r"(?m)^(\[\d+/\d+\] .*|FAILED: .*|ninja: .*|.* -MD -MF .*)(\n|$)"
_MISSING_HEADER = r"fatal error: '?(?P<name>[^\s:']+)'?(: No such file| file not found)"
_NM_LINE = r"(?m)^[0-9a-f]+ (?P<kind>\w) (?P<name>\S+)(\t(?P<file>.*):\d+)?$"


class _Refusal(Error):
    """An edit that cannot take effect. `paths` has the sources that it is about, if not all of the user's."""


class _NeedsFullBuild(Error):
    kind = "needs-full-build"

    def __init__(self, reasons: Mapping[str, str]) -> None:
        lines = "".join(f"\n  {line}" for line in describe_refusals(reasons))
        remedy = f"Set those changes aside with `git stash`, or run `{PROGRAM} clean` and build the project."
        super().__init__(
            f"this edit cannot be built, so the compiled code stays as it was:{lines}", remedy, sorted(reasons)
        )


class _OldCode(NamedTuple):
    """What a source defines at the build's commit."""

    names: set[str]  # all its symbols, with those from headers
    strong: set[str]  # those that no other file can define
    own: set[str]  # the functions that the source itself or an edited header defines
    has_variables: bool  # which its start-up code may fill

    def weight_of(self, symbol: _Symbol) -> int:
        """Return how far a local symbol of some file suggests that it is this one. A header's tells nothing."""
        if symbol.name.startswith(_STARTUP_PREFIXES):
            return 0
        if symbol.base_name not in self.names:
            return -1
        return symbol.is_variable or symbol.base_name in self.own

    @staticmethod
    def parse(listing: str, own_files: Collection[str]) -> _OldCode:
        lines = list(re.finditer(_NM_LINE, listing))
        return _OldCode(
            names={line["name"].partition(".")[0] for line in lines},
            strong={line["name"] for line in lines if line["kind"] in "TDBR"},
            own={line["name"] for line in lines if line["kind"] == "T" or normpath(line["file"] or "") in own_files},
            has_variables=any(line["kind"] in "bBD" and "__ioinit" not in line["name"] for line in lines),
        )


class _Ninja:
    """Compiles each object from the new snapshot. From the old one, it learns what that object replaces."""

    def __init__(self, compiler: _Compiler, snapshots: _Snapshots, units: Sequence[_Unit], debug: bool) -> None:
        self.debug = debug
        self.folder = compiler.folder
        self.compiler = compiler
        self.snapshots = snapshots
        self.units = units
        remedy = f"Install it with `{PROGRAM} run --no-build -- pip install ninja`."
        self.program = _require_program("ninja", remedy, [compiler.workspace.venv.scripts])
        self._tested_in = cache(_macros_tested_in)

    def _step(self, rule: str, output: str, unit: _Unit, command: list[str]) -> str:
        if shutil.which("ccache") and not command[0].endswith("ccache"):
            command = ["ccache", *command]
        step = f"build {output}: {rule}\n  line = {shlex.join(command)}\n  source = {unit.path}\n"
        return step.replace("$", "$$")

    def _steps(self) -> Iterator[str]:
        snapshots = self.snapshots
        # ninja cannot know that a header which was not there before now hides the wheel's.
        generated = sorted(matching(_HEADER, snapshots.changed - snapshots.edits.keys()))
        flags = [
            "-w",
            "-Wno-psabi",
            f"-ffile-prefix-map={snapshots.new}={snapshots.tree.root}",
            f"-DNIGHTLY_{short_hash(str(generated))}",
        ]
        if self.debug:
            flags += ["-O0", "-g"]
        for unit in self.units:
            yield self._step("new", f"{unit.stem}.o", unit, self.compiler.command(unit, snapshots.new, *flags))
            if unit.path in snapshots.old_files:
                command = self.compiler.command(unit, snapshots.old, *_OLD_CODE_FLAGS)
                yield self._step("old", f"{unit.stem}.old", unit, command)

    def run(self, jobs: int | None) -> None:
        command = [self.program, "-k4"]
        if jobs:
            command.append(f"-j{jobs}")
        with Lock(self.folder / "lock").acquire(self.folder) as lock:  # a ninja may have outlived a killed run
            write_atomically(self.folder / "build.ninja", _NINJA_RULES + "".join(self._steps()))
            meter = Meter("Compiling")
            env = {"NINJA_STATUS": "[%f/%t] ", "LC_ALL": "C"}
            output = run_child(command, cwd=self.folder, env=env, timeout=FOREVER, inherit=[lock], meter=meter)
        if output.ok:
            return
        errors = re.sub(_NINJAS_OWN_LINE, "", output.text).replace(f"{self.snapshots.new}/", "").strip() or output.tail
        remedies = [
            self.compiler.recipe.remedy_for_missing(missing["name"]) for missing in re.finditer(_MISSING_HEADER, errors)
        ]
        remedy = "\n".join(unique(filter(None, remedies))) or f"Correct what it names, and run `{PROGRAM} build` again."
        raise _CompileError(f"the compiler failed, so nothing was changed:\n{errors}", remedy)

    def require_decided_macros(self, with_headers: bool) -> None:
        for unit in self.units:
            files = [self.snapshots.new / unit.path]
            if with_headers:
                listing = _tool_output(self.program, "-t", "deps", f"{unit.stem}.o", cwd=self.folder)
                files += map(Path, re.findall(rf"{re.escape(str(self.snapshots.new))}/.*", listing))
            if names := self.compiler.undecided_macros(unit, set().union(*map(self._tested_in, files))):
                raise _Refusal(
                    f"{unit.path} depends on {listed(names)}, and the build does not tell whether CMake set that. "
                    f"If you know, say so as in CXX='c++ -D{names[0]}' or CXX='c++ -U{names[0]}'",
                    paths=[unit.path],
                )

    def old_code(self, unit: _Unit) -> _OldCode:
        old = self.snapshots.old
        listing = self.folder / f"{unit.stem}.old"
        if unit.path in self.snapshots.old_files and not listing.exists():
            cause = f"{unit.path} does not compile as the build's commit has it (see {listing}.log)"
            raise _Refusal(cause, paths=[unit.path])
        return _OldCode.parse(read_text(listing), {str(old / path) for path in (unit.path, *self.snapshots.changed)})


# ---- Redirecting the old code --------------------------------------------------------

# A new extension module loads the objects, and then the build's own module. Its constructor runs
# before any of the libraries has started, and patches their code in memory. No file of the wheel changes.

_ORIGINAL_MODULE = "_nightly.original.so"  # it lies beside the module, as do the libraries of objects
_ANY_CPU = "NIGHTLY_IS_PROBING"  # a variable
_STARTUP_PREFIXES = ("_GLOBAL__sub_I_", "_ZL24__sti____cudaRegisterAll")
# Vtables, type information, and the state of NVTX (which CUB includes): it is made to exist once in each library.
_FILES_OWN_DATA = ("_ZT", "DW.ref.", "nvtxGlobals_", "InitializeInjectionNvtx")
_RELOCATION_LINE = (  # of `objdump -R`
    r"(?m)^(?P<offset>[0-9a-f]+) R_X86_64_(?P<kind>\w+) +(?P<name>[^\s@+]+)[^\s+]*(\+0x(?P<addend>[0-9a-f]+))?$"
)
_SECTIONS_RELOCATIONS = r"RELOCATION RECORDS FOR \[(?P<section>\.text\..+)\]:\n(?P<lines>(.+\n)*)"  # of `objdump -r`
_RELOCATION_TARGET = r"R_X86_64_\w+ +([\w.]+)"
# This calls what an object would have run by itself as it is loaded.
_STARTER_SOURCE = """
extern void (*__start_{stem}[])(void) __attribute__((weak, visibility("hidden")));
extern void (*__stop_{stem}[])(void) __attribute__((weak, visibility("hidden")));
void start_{stem}(void) {{ for (void (**next)(void) = __start_{stem}; next < __stop_{stem}; next++) (*next)(); }}
"""
_MODULE_SOURCE = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

enum kind { END, ADDRESS, TLS_MODULE, TLS_OFFSET, COPY, JUMP, RETURN, TRAP, SHORT_TRAP, START, CHECK_CPU };
struct library { const char *path; struct dl_phdr_info loaded; };
struct patch { enum kind kind; int library; long offset; int source; long source_offset, size; const char *name; };
#include "patches.h"

static char folder[4096], failure[8192];
static int is_past_module;

static char *at(int library, long offset) { return (char *)libraries[library].loaded.dlpi_addr + offset; }

static const char *path_of(const char *name) {
  static char path[8192];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  return path;
}

/* The loader lists the libraries in the order in which it has loaded them. */
static int note_library(struct dl_phdr_info *loaded, size_t size, void *module) {
  struct stat theirs, ours;
  is_past_module |= (void *)loaded->dlpi_addr == module;
  for (struct library *library = libraries; library->path; library++) {
    if (strcmp(basename(loaded->dlpi_name), basename(library->path))) continue;
    if (stat(loaded->dlpi_name, &theirs) || stat(path_of(library->path), &ours)) continue;
    if (theirs.st_ino != ours.st_ino) continue;
    library->loaded = *loaded;
    if (!is_past_module)
      snprintf(failure, sizeof failure, "%s was loaded earlier. Import " PACKAGE " first", loaded->dlpi_name);
  }
  return 0;
}

static void protect(struct dl_phdr_info *loaded, int more) {
  for (const ElfW(Phdr) *part = loaded->dlpi_phdr; part < loaded->dlpi_phdr + loaded->dlpi_phnum; part++) {
    unsigned long start = (loaded->dlpi_addr + part->p_vaddr) & -4096;
    unsigned long end = loaded->dlpi_addr + part->p_vaddr + part->p_memsz;
    int mode = PROT_READ | (part->p_flags & PF_X ? PROT_EXEC : 0) | (part->p_flags & PF_W ? PROT_WRITE : 0);
    if (part->p_type == PT_LOAD && mprotect((void *)start, end - start, mode | more))
      snprintf(failure, sizeof failure, "this system forbids writing to code (mprotect: %s)", strerror(errno));
    if (part->p_type == PT_GNU_RELRO && !more) mprotect((void *)start, (end & -4096) - start, PROT_READ);
  }
}

__attribute__((force_align_arg_pointer)) static void trapped(void) {
  for (const struct patch *patch = patches; patch->kind; patch++)
    if (at(patch->library, patch->offset) + 13 == __builtin_return_address(0))
      fprintf(stderr, "error: the build's old code for %s was called, and your edit has no function in its place\n"
                      "help: If you have removed or changed it, change its callers too. "
                      "Otherwise this edit needs a full build.\n", patch->name);
  abort();
}

/* movabs $target, %r11; and then jmp or call *%r11 */
static void write_branch(char *place, void *target, const char *branch) {
  memcpy(place, "\x49\xbb", 2);
  memcpy(place + 2, &target, 8);
  memcpy(place + 10, branch, 3);
}

static void apply(const struct patch *patch) {
  char *place = at(patch->library, patch->offset), *source = at(patch->source, patch->source_offset);
  switch (patch->kind) {
    case ADDRESS: memcpy(place, &source, 8); break;
    case TLS_MODULE: memcpy(place, &libraries[patch->source].loaded.dlpi_tls_modid, 8); break;
    case TLS_OFFSET: memcpy(place, &patch->source_offset, 8); break;
    case COPY: memcpy(place, source, patch->size); break;
    case JUMP: write_branch(place, source, "\x41\xff\xe3"); break;
    case RETURN: *place = '\xc3'; break;
    case TRAP: write_branch(place, trapped, "\x41\xff\xd3"); break;
    case SHORT_TRAP: *place = '\xcc'; break;
    default: break;
  }
}

__attribute__((constructor)) static void redirect(void) {
  Dl_info module;
  dladdr(redirect, &module);
  snprintf(folder, sizeof folder, "%.*s", (int)(basename(module.dli_fname) - module.dli_fname), module.dli_fname);
  dl_iterate_phdr(note_library, module.dli_fbase);
  for (struct library *library = libraries; library->path && !*failure; library++) {
    if (!library->loaded.dlpi_phdr)
      snprintf(failure, sizeof failure, "another %s than the build's was loaded. See LD_LIBRARY_PATH", library->path);
    protect(&library->loaded, PROT_WRITE);
  }
  for (const struct patch *patch = patches; patch->kind && !*failure; patch++) apply(patch);
  for (struct library *library = libraries; library->path; library++) protect(&library->loaded, 0);
}

extern void *PyExc_ImportError, *PyErr_Format(void *, const char *, ...);

void *MODULE_INIT(void) {
  void *original = dlopen(path_of(ORIGINAL_MODULE), RTLD_NOW | RTLD_NOLOAD);
  for (const struct patch *patch = patches; patch->kind && !*failure && !getenv(ANY_CPU); patch++)
    if (patch->kind == CHECK_CPU && !(patch->size & 1 << ((int (*)(void))at(patch->library, patch->offset))()))
      strcpy(failure, "your CPU kernels are for another CPU or " CAPABILITY_VARIABLE ". Run `nightly.py build` here");
  if (*failure) return PyErr_Format(PyExc_ImportError, "your C++ edits cannot take effect: %s.", failure);
  /* Or an extension that is loaded later would find the build's own copies of exported variables. */
  for (struct library *library = libraries; library->path; library++)
    if (!strncmp(library->path, "_nightly.", 9)) dlopen(path_of(library->path), RTLD_NOW | RTLD_NOLOAD | RTLD_GLOBAL);
  for (const struct patch *patch = patches; patch->kind; patch++)
    if (patch->kind == START) ((void (*)(void))at(patch->source, patch->source_offset))();
  return ((void *(*)(void))dlsym(original, __func__))();
}
"""


class _Place(NamedTuple):
    library: str  # its path from the module's folder
    offset: int


class _Patch(NamedTuple):
    kind: str  # as `_MODULE_SOURCE` has them
    place: _Place
    source: _Place
    size: int = 0
    name: str = ""


class _Replacement:
    """Links the objects for one library, and works out the patches that put them in the place of its old code."""

    def __init__(self, ninja: _Ninja, library: _Library, path: str) -> None:
        self.folder = ninja.folder
        self.compiler = ninja.compiler
        self._run = partial(_tool_output, cwd=self.folder)
        self.path = path  # of the library, from the module's folder
        self.name = f"_nightly.{library.path.name}"  # of the library of objects
        units = [unit for unit in ninja.units if unit.library == library.path.name]
        self._old = {unit: ninja.old_code(unit) for unit in units}
        self._new = {unit: _Symbol.shared_by(self.folder / f"{unit.stem}.o") for unit in units}
        self._new_symbols = [symbol for symbols in self._new.values() for symbol in symbols]
        names = {symbol.name for symbol in self._new_symbols}
        self._defined = {symbol.name for symbol in self._new_symbols if symbol.is_defined}
        old_names = [{self.compiler.recipe.capability_function}, *(old.names for old in self._old.values())]
        self._found = library.find(names.union(*old_names), {unit.name_in_library for unit in units})
        self._hidden = {name: symbol for name, symbol in self._found.shared.items() if symbol.is_local}
        self._borrowed = (names - self._defined) & self._hidden.keys()  # which the loader would not find
        optional = set(self._borrowed)
        if ninja.debug:  # dead code stays, and may use what the optimised library has done without
            for unit in filter(lambda unit: self._old[unit].names, units):
                old_symbols = _Symbol.shared_by(self.folder / f"{unit.stem}.old.o")
                optional.update(symbol.name for symbol in old_symbols if not symbol.is_defined)
        self._link(optional - self._defined)
        self._linked = {symbol.name: symbol for symbol in _Symbol.all_in(self._run("objdump", "-t", self.name))}

    def _refuse(self, unit: _Unit, symbol: str, fault: str) -> NoReturn:
        raise _Refusal(f"{self._run('c++filt', '--no-params', symbol)} in {unit.path} {fault}", paths=[unit.path])

    def _link(self, optional: Collection[str]) -> None:
        """Link the objects. The loader need not find the optional symbols."""
        starters = "".join(_STARTER_SOURCE.format(stem=unit.stem) for unit in self._new)
        write_atomically(self.folder / "starters.c", starters)
        write_atomically(self.folder / "optional.txt", "\n".join(["#", *optional, ""]))
        for unit in self._new:
            changes = ["--weaken-symbols=optional.txt", f"--rename-section=.init_array={unit.stem}"]
            self._run("objcopy", *changes, f"{unit.stem}.o", f"{unit.stem}.linked.o")
        # Another library's copy of an inline function would use that library's hidden variables.
        weak = {symbol.name for symbol in self._new_symbols if symbol.is_function and not symbol.is_strong}
        private = weak.difference(self._found.shared.keys() - self._hidden.keys())
        write_atomically(
            self.folder / "private.map", "{ local: none; " + "".join(f"{name};\n" for name in private) + "};"
        )
        objects = [f"{unit.stem}.linked.o" for unit in self._new]
        flags = ["-shared", "-fPIC", "-o", self.name]
        flags.append(f"-Wl,-z,now,-z,noexecstack,--version-script=private.map,-soname,{self.name}")
        self._run(*self.compiler.cxx, *flags, *objects, "-xc", "starters.c")

    def _patch(self, kind: str, old: _Symbol, new: str) -> _Patch:
        linked = self._linked[new]
        return _Patch(kind, _Place(self.path, old.address), _Place(self.name, linked.address), linked.size)

    def _local_symbols_of(self, unit: _Unit) -> list[_Symbol]:
        """Return the local symbols of a source. A library has only base names, so the best match among them counts."""
        old = self._old[unit]
        if old.strong and old.strong.isdisjoint(self._found.shared):
            self._refuse(unit, min(old.strong), f"is not in {unit.library}, nor is anything else of that file")
        files = [symbols for name, symbols in self._found.by_file if name == unit.name_in_library and old.names]
        if not files or (len(files) == 1 and old.strong):
            return first(files) or []
        # The linker keeps a file's symbols together, so a local one may lie beside one that is known to be its own.
        places = {self._found.shared[name].address // 16 for name in old.strong.intersection(self._found.shared)}
        scores = [sum(old.weight_of(one) + (one.address // 16 in places) for one in symbols) for symbols in files]
        best = files[scores.index(max(scores))]
        has_foreign_variable = any(symbol.is_variable and symbol.base_name not in old.names for symbol in best)
        if scores.count(max(scores)) == 1 and not has_foreign_variable and (old.strong or max(scores) > 0):
            return best
        if old.has_variables:
            raise _Refusal(f"{unit.path} cannot be told from its namesakes in {unit.library}", paths=[unit.path])
        return []

    def _functions_with_old_code(self, unit: _Unit) -> set[str]:
        """Return a source's own functions, and those of its headers into which the compiler may have inlined one.

        The library keeps one copy of a header's function for all files, and that may be this file's copy.
        """
        old = self._old[unit]
        if not old.own:
            return set()
        listing = self._run("objdump", "-t", "-r", f"{unit.stem}.old.o")
        sections = {symbol.name: symbol.section for symbol in _Symbol.all_in(listing) if symbol.is_function}
        sections = without_keys(sections, old.strong - self._hidden.keys())  # an exported function is never inlined
        callers = grouped(
            (sections.get(target, target), caller["section"])
            for caller in re.finditer(_SECTIONS_RELOCATIONS, listing)
            for target in re.findall(_RELOCATION_TARGET, caller["lines"])
        )
        reached = set(reachable(with_keys(sections, old.own).values(), lambda section: callers.get(section, ())))
        return old.own.union(name for name in sections if sections[name] in reached)

    def _function_patches(self, unit: _Unit) -> Iterator[_Patch]:
        """Yield a trap for each old function, and then a jump for each that has a successor."""
        own = self._functions_with_old_code(unit)
        local = [symbol for symbol in self._local_symbols_of(unit) if symbol.is_function and ".cold" not in symbol.name]
        names = own.union(symbol.name for symbol in self._new[unit] if symbol.is_strong)
        shared = [symbol for name in names if (symbol := self._found.shared.get(name)) and symbol.is_function]
        for symbol in (*local, *shared):
            place = _Place(self.path, symbol.address)
            if symbol.base_name in own and self._found.has_room_at(symbol):
                yield _Patch("TRAP", place, place, name=symbol.name)
            elif symbol.base_name in own:
                yield _Patch("SHORT_TRAP", place, place)
        successors: dict[int, int] = {}
        for symbol in sorted(shared, key=lambda symbol: not symbol.is_local):
            if symbol.name in self._defined and self._found.has_room_at(symbol):
                target = self._linked[symbol.name].address
                if successors.setdefault(symbol.address, target) == target:
                    yield self._patch("JUMP", symbol, symbol.name)
                elif symbol.is_local:  # the loader sees to the callers of an exported one
                    self._refuse(unit, symbol.name, "shares its code with another function in the build")
            elif symbol.name in self._defined and symbol.is_local:
                self._refuse(unit, symbol.name, "is too short in the build for a jump to your version")
            elif symbol.name not in self._defined and symbol.name in self._linked:
                self._refuse(unit, symbol.name, "is no longer defined, and your sources still call it")
        # The new start-up code runs once, and in the old order if there was any.
        startup = []
        if any(name.startswith(_STARTUP_PREFIXES) for name in self._old[unit].names):
            startup = [symbol for symbol in local if symbol.name.startswith(_STARTUP_PREFIXES)]
        starter = f"start_{unit.stem}"
        roomy = first(filter(self._found.has_room_at, startup))
        yield from (self._patch("RETURN", symbol, starter) for symbol in startup)
        if roomy:
            yield self._patch("JUMP", roomy, starter)
        else:
            place = _Place(self.name, self._linked[starter].address)
            yield _Patch("START", place, place)

    def _has_other_first_value(self, unit: _Unit, symbol: _Symbol) -> bool:
        """Compare the section that holds the first value of a thread-local variable."""
        section = ".tdata"
        if not symbol.is_strong:
            section += f".{symbol.name}"
        if symbol.name not in self._old[unit].names:
            return False
        return len({self._run("readelf", "-x", section, f"{unit.stem}{end}") for end in (".o", ".old.o")}) > 1

    def refuse_lost_variables(self, with_changed_headers: Collection[str]) -> None:
        """Refuse an edit after which other files would go on using a variable that its own file has dropped.

        A source that includes a changed header may drop one, as the header's other users are compiled too.
        """
        for unit, old in self._old.items():
            for name in old.strong.intersection(self._found.shared) - self._defined:
                if self._found.shared[name].is_variable and unit.path not in with_changed_headers:
                    self._refuse(unit, name, "is no longer defined, and other files may use the old one")

    def _bound_symbols(self, unit: _Unit) -> Iterator[_Symbol]:
        """Yield the hidden symbols that keep their old addresses, since the other files have those compiled in."""
        for symbol in self._new[unit]:
            old = self._hidden.get(symbol.name)
            if not old or symbol.name.startswith(("__dso_handle", "_GLOBAL_OFFSET_TABLE_")):
                continue
            if not symbol.is_defined:
                is_bound = symbol.name in self._borrowed
            elif symbol.is_function:  # its address may be compared; that of a CUDA kernel selects the kernel
                is_bound = symbol.is_strong and not symbol.is_hidden and not unit.path.endswith(".cu")
            else:
                is_bound = not symbol.name.startswith(_FILES_OWN_DATA) and (symbol.is_strong or symbol.is_writable)
                if is_bound and symbol.size > old.size:
                    self._refuse(unit, symbol.name, "has grown, and other files may use the old one")
                if is_bound and symbol.is_thread_local and self._has_other_first_value(unit, symbol):
                    self._refuse(unit, symbol.name, "is hidden and thread-local, so its first value cannot change")
                if is_bound and symbol.is_writable and not old.is_writable:
                    self._refuse(unit, symbol.name, "is read-only in the build, and now has to be written")
            if is_bound and symbol.is_hidden:
                self._refuse(unit, symbol.name, "is declared hidden, so it cannot be shared with the other files")
            if is_bound:
                yield symbol

    def _check_of_cpu(self) -> _Patch:
        """Return the patch that fails the import if the library would choose a kernel that was not compiled."""
        recipe = self.compiler.recipe
        function = self._found.shared.get(recipe.capability_function)
        if function is None:
            raise _Refusal("the build does not tell which CPU kernels it chooses")
        place = _Place(self.path, function.address)
        bits = [1 << bit for bit, name in enumerate(recipe.capability_flags) if name in self.compiler.capabilities]
        return _Patch("CHECK_CPU", place, place, size=sum(bits))

    def patches(self) -> list[_Patch]:
        """Return the patches in the order in which to apply them.

        A later patch takes the place of an earlier one. Variables are copied once their pointers are right.
        """
        bound = {symbol.name: symbol for unit in self._new for symbol in self._bound_symbols(unit)}
        patches = []
        for line in re.finditer(_RELOCATION_LINE, self._run("objdump", "-R", self.name)):
            is_own_call = line["kind"] == "JUMP_SLOT" and line["name"] in self._defined
            if line["name"] in bound and not is_own_call:
                kind = {"DTPMOD64": "TLS_MODULE", "DTPOFF64": "TLS_OFFSET"}.get(line["kind"], "ADDRESS")
                address = self._hidden[line["name"]].address + int(line["addend"] or "0", 16)
                patches.append(_Patch(kind, _Place(self.name, int(line["offset"], 16)), _Place(self.path, address)))
        for name, symbol in bound.items():
            if symbol.is_defined and not symbol.is_function and not symbol.is_thread_local:
                patches.append(self._patch("COPY", self._hidden[name], name))
        if any(unit.capability for unit in self._new):
            patches.append(self._check_of_cpu())
        in_code = [patch for unit in self._new for patch in self._function_patches(unit)]
        in_code.sort(key=lambda patch: not patch.kind.endswith("TRAP"))
        return [*patches, *{patch.place: patch for patch in in_code}.values()]


def _link_module(compiler: _Compiler, replacements: Sequence[_Replacement]) -> None:
    """Make `module.so` beside the objects."""
    recipe = compiler.recipe
    patches = [patch for replacement in replacements for patch in replacement.patches()]
    libraries = [path for replacement in replacements for path in (replacement.name, replacement.path)]
    symbols = "".join(f"{patch.name}.\n" for patch in patches)
    names = _tool_output("c++filt", "--no-params", stdin=symbols.replace(".", " ."))
    paths = "".join(f"{{{json.dumps(path)}}}, " for path in libraries)
    rows = ""
    for patch, name in zip(patches, names.split("\n"), strict=True):
        places = ", ".join(f"{libraries.index(place.library)}, {place.offset}" for place in (patch.place, patch.source))
        rows += f"{{{patch.kind}, {places}, {patch.size}, {json.dumps(name.partition(' .')[0][:200])}}},\n"
    header = f"""
#define PACKAGE "{compiler.workspace.project.package}"
#define MODULE_INIT {recipe.module_init}
#define ORIGINAL_MODULE "{_ORIGINAL_MODULE}"
#define ANY_CPU "{_ANY_CPU}"
#define CAPABILITY_VARIABLE "{recipe.capability_variable}"
static struct library libraries[] = {{ {paths} {{0}} }};
static const struct patch patches[] = {{ {rows} {{END}} }};
"""
    write_atomically(compiler.folder / "patches.h", header)
    write_atomically(compiler.folder / "module.c", _MODULE_SOURCE)
    needed = [*(replacement.name for replacement in replacements), _ORIGINAL_MODULE]
    command = [*compiler.cxx, "-shared", "-fPIC", "-xc", "module.c", "-o", "module.so"]
    command += ["-Wl,-z,initfirst,--no-as-needed", "-L.", *(f"-l:{name}" for name in needed), "-ldl"]
    command.append("-Wl,-rpath,$ORIGIN")  # the original module finds the libraries, by its own search path
    _tool_output(*command, cwd=compiler.folder)


# ---- The whole build -----------------------------------------------------------------

_READ_ONLY_PROGRAM = 0o555
_SOURCE_LIST = r"(?m)^(?P<name>\w+) = .*(\n(?!\w).*)*"


class NativeBuild:
    """Makes an import run the user's changed sources, or changes nothing."""

    def __init__(self, workspace: Workspace, jobs: int | None = None) -> None:
        project = workspace.project
        receipt = workspace.receipt
        if obstacle := obstacle_to_building(project):
            raise Error(obstacle, f"For a change to native code, run `{PROGRAM} clean` and build the project.")
        assert project.recipe, "its lack is an obstacle"
        if not receipt.build or not receipt.venv or workspace.venv_fault():
            raise Error("this tree has no working build", f"To get one, {repair_advice(workspace)}.")
        if workspace.has_local_build():
            raise Error(
                "a local build has replaced the binaries",
                f"Go on with the project's own build, or run `{PROGRAM} sync --force` to replace it.",
            )
        self.workspace = workspace
        self.tree = workspace.tree
        self.recipe = project.recipe
        self.build = receipt.build
        self.jobs = jobs or first_number_in(variable("MAX_JOBS") or "")
        self.options = BuildOptions.last_used(self.tree)
        self.old = receipt.overlay
        self.folder = objects_folder(workspace, self.build)
        make_folder(self.folder)
        for folder in set(self.tree.build_dir.glob("v[0-9]-*")) - {self.folder}:
            remove(folder)

    @cached_property
    def _compiler(self) -> _Compiler:
        return _Compiler(self.workspace, self.build, self.recipe)

    @cached_property
    def _module(self) -> str:
        path = first(matching(self.recipe.module, self.workspace.receipt.files))
        if path is None:
            raise UnusableBuild(f"{self.build.version} has no extension module to link to", "Update nightly.py.")
        return path

    def _beside_module(self, name: str) -> str:
        return f"{parent_of(self._module)}/{name}"

    @property
    def _original(self) -> Path:
        """The present path of the wheel's own extension module."""
        if self.old.files:
            return self.tree.root / self._beside_module(_ORIGINAL_MODULE)
        return self.tree.root / self._module

    @cached_property
    def _libraries(self) -> dict[str, _Library]:
        """All the build's compiled files, by name. Those that can be replaced come first."""
        placed = without_keys(self.workspace.receipt.files, [self._module, *self.old.files])
        paths = [self.tree.root / path for path in placed if path.endswith(".so") and not placed[path].is_symlink]
        paths.sort(key=lambda path: path.name not in self.recipe.libraries)
        return {path.name: _Library(path, self.folder) for path in paths if first_bytes(path).startswith(b"\x7fELF")}

    @cached_property
    def _source_lists(self) -> list[re.Match[str]]:
        return list(re.finditer(_SOURCE_LIST, read_text(self.tree.root / self.recipe.source_lists)))

    def _library_with(self, source: str, likeliest: str | None) -> str | None:
        """Return the library that has a file of that name. One that is stripped may have any."""
        as_kernel = _Unit(source, "", first(self.recipe.capability_flags)).name_in_library
        for name in sorted(self._libraries, key=lambda name: name != likeliest):
            sources = self._libraries[name].sources
            if name_of(source) in sources or as_kernel in sources or (name == likeliest and not sources):
                return name
        return None

    def _units_of(self, path: str, is_new: bool) -> list[_Unit]:
        """Return the objects that a source makes: none if no library has it."""
        list_name = first(match["name"] for match in self._source_lists if f'"{path}"' in match[0])
        kind = self.recipe.kind_of(f"{path} {list_name or ''}".strip())
        if not self.tree.project.may_be_compiled_into(self.build.family, path):
            return []
        name = kind.library
        if not is_new:
            name = self._library_with(path, likeliest=kind.library)
            if name is None:
                return []
        if not kind.library or name not in self.recipe.libraries or name not in self._libraries:
            raise _Refusal(
                f"{path} is compiled into {name or 'a library'}, in which it cannot be replaced", paths=[path]
            )
        if not self._libraries[name].is_replaceable:
            raise _Refusal(f"{name} is stripped, or is linked so that its code cannot be replaced", paths=[path])
        if kind.is_cpu_kernel:
            return [_Unit(path, name, capability) for capability in self._compiler.capabilities]
        return [_Unit(path, name)]

    def _units_for(self, snapshots: _Snapshots) -> list[_Unit]:
        """Return every object whose input has changed, those of the user's own sources first."""
        limit = self.options.file_limit
        far_too_many = 3 * limit  # to look up which of them this build has
        dependents = snapshots.write(give_up_at=far_too_many)
        cause = self.recipe.cause_of_many(snapshots.changed)
        quick_way = (
            "If only code that is compiled at run time has to see a header, as Inductor's does, "
            f"`{PROGRAM} run --no-build` is enough"
        )
        if self.build.family != "cpu" and (header := first(matching(self.recipe.used_outside, dependents))):
            raise _Refusal(f"submodules in the GPU libraries include {header}, which this affects{cause}. {quick_way}")
        paths = sorted(snapshots.sources_among(dependents), key=lambda path: (path not in snapshots.changed, path))
        units = []
        if len(set(paths) - snapshots.edits.keys()) < far_too_many:
            units = [unit for path in paths for unit in self._units_of(path, is_new=path not in snapshots.old_files)]
            paths = unique(unit.path for unit in units)
        if len(set(paths) - snapshots.edits.keys()) > limit:
            raise _Refusal(
                f"about {len(paths):,} files would have to be compiled{cause}. "
                f"`{PROGRAM} build --max-files {len(paths) + limit}` does that. {quick_way}"
            )
        return units

    def run(self, sources: NativeSources) -> Workspace:
        """Compile the edits and put them in place. Return the workspace as it is then."""
        if sources.unbuildable:
            raise _NeedsFullBuild(sources.unbuildable)
        overlay = Overlay(compiler=chosen_compiler(), debug=self.options.debug)
        if not sources.edits:
            return self._put_in_place(Overlay(), {})
        if not sources.unbuilt and (self.old.compiler, self.old.debug) == (overlay.compiler, overlay.debug):
            return self.workspace
        edits = {path: read_bytes(self.tree.root / path) for path in sources.edits}  # a deleted one is empty
        sources = sources._replace(edits={path: OwnFile(content).fingerprint for path, content in edits.items()})
        try:
            return self._replace_code(overlay._replace(sources=sources.edits), edits, sources.changes)
        except _Refusal as refusal:
            paths = [path for path in refusal.paths if path in edits]
            paths = paths or [path for path in edits if not path.endswith(COMPILED_SUFFIXES)] or list(edits)
            reasons = dict.fromkeys(paths, str(refusal))
            sources.remember_refusals(self.workspace, self.build, reasons)
            raise _NeedsFullBuild(reasons) from None

    def _replace_code(self, overlay: Overlay, edits: Mapping[str, bytes], changes: NativeChanges) -> Workspace:
        compiler = self._compiler
        snapshots = _Snapshots(compiler, edits)
        for path in edits:
            if changes.own[path].old and path not in snapshots.old_files:
                raise _Refusal(f"others have added it since the build; {self.build.restack_advice()}", paths=[path])
        units = self._units_for(snapshots)
        compiled = unique(unit.path for unit in units)
        unused = list(edits)
        if units:
            left_out = set(snapshots.sources_among(edits)).difference(compiled)
            unused = [path for path in edits if path in left_out and name_of(path) not in snapshots.includes]
        overlay = overlay._replace(unused=tuple(unused), node=compiler.config.node)
        if not units:
            return self._put_in_place(overlay, {})
        ninja = _Ninja(compiler, snapshots, units, self.options.debug)
        ninja.require_decided_macros(with_headers=False)
        with log.step("Compiling", f"{plural(len(compiled), 'file')}: {listed(compiled, 3)}"):
            ninja.run(self.jobs)
        ninja.require_decided_macros(with_headers=True)
        if any(unit.capability for unit in units):
            overlay = overlay._replace(capabilities=compiler.capabilities)
        with log.step("Linking", plural(len(units), "object")):
            files = self._link(ninja)
        return self._put_in_place(overlay, files)

    def _link(self, ninja: _Ninja) -> dict[str, OwnFile]:
        """Link the objects and the extension module, and return the files to place."""
        with_changed_headers = ninja.snapshots.dependents_of_headers()
        replacements = []
        for name in unique(unit.library for unit in ninja.units):
            library = self._libraries[name]
            replacements.append(_Replacement(ninja, library, relpath(library.path, self._original.parent)))
            replacements[-1].refuse_lost_variables(with_changed_headers)
        (self.folder / _ORIGINAL_MODULE).write_bytes(self._original.read_bytes())
        _link_module(ninja.compiler, replacements)
        names = {self._beside_module(name): name for name in (_ORIGINAL_MODULE, *(one.name for one in replacements))}
        names[self._module] = "module.so"
        return {path: OwnFile((self.folder / name).read_bytes(), _READ_ONLY_PROGRAM) for path, name in names.items()}

    def _put_in_place(self, overlay: Overlay, files: Mapping[str, OwnFile]) -> Workspace:
        workspace = self.workspace
        old = workspace.receipt
        overlay = overlay._replace(files={path: file.fingerprint for path, file in files.items()})
        if overlay == old.overlay:
            return workspace
        if self.old.files and not files:
            files = {self._module: OwnFile(self._original.read_bytes(), _READ_ONLY_PROGRAM)}
        with Journal(self.tree, workspace.venv, old) as journal:
            new = journal.replace_files(self.tree.root, going=self.old.files, coming=files)
            placed = {**without_keys(old.files, self.old.files), **new}
            if placed.keys() != old.files.keys():
                journal.write_excludes(ExcludeBlock.patterns_for(self.tree, placed))
            if overlay.files:
                self._check_import()
            receipt = old._replace(files=placed, overlay=overlay)
            journal.write_receipt(receipt)
        return workspace._replace(receipt=receipt)

    def _check_import(self) -> None:
        with log.step("Checking", f"import {self.tree.project.package}"):
            failure = self.workspace.import_failure(self.build)
        if failure:
            raise ImportFailure(failure, "Nothing was changed. If your source is right, this edit needs a full build.")

    def write_compile_commands(self) -> int:
        """Write a compile command for every C and C++ source that `build` takes, and return their number."""
        tree = self.tree
        if lexists(tree.root / COMPILE_COMMANDS) and not tree.has_our_compile_commands():
            raise Error(f"{tree.root / COMPILE_COMMANDS} is yours, or was changed", "Move it away, and run this again.")
        built = tree.tracked_at(self.build.commit)
        snapshots = _Snapshots(self._compiler, edits={})
        outputs = [snapshots.output_of(generator, edits={}) for generator in snapshots.generators]
        generated = [f"-idirafter{output / folder}" for output in outputs for folder in self.recipe.tree_includes]
        entries = []
        for path in sorted(
            {*tree.git.records("ls-files", "--", *self.recipe.source_folders.split()), *tree.new_native_files()}
        ):
            if not path.endswith((".cpp", ".cc", ".c")) or self.recipe.is_generators_input(path):
                continue
            with suppress(_Refusal):
                for unit in self._units_of(path, is_new=path not in built)[:1]:
                    arguments = self._compiler.command(unit, tree.root, *generated)
                    entries.append({"directory": str(tree.root), "file": str(tree.root / path), "arguments": arguments})
        text = json.dumps(entries, indent=1) + "\n"
        with Journal(tree, self.workspace.venv, self.workspace.receipt) as journal:
            for folder in (tree.build_dir, tree.root):
                journal.replace_files(folder, going=(), coming={COMPILE_COMMANDS: OwnFile(text.encode())})
            journal.write_excludes(ExcludeBlock.patterns_for(tree, self.workspace.receipt.files))
        return len(entries)


# ======================================================================================
# Status
# ======================================================================================

# ---- What hides a checkout -----------------------------------------------------------

_LIBRARY_VARIABLES = ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH")
_CUDA_SUFFIX = r"-cu[0-9]+$"


def _stale_egg_infos(workspace: Workspace, build: Build) -> Iterator[str]:
    folder = workspace.tree.source / f"{workspace.project.name.replace('-', '_')}.egg-info"
    if not folder.is_dir():
        return
    version = first(Metadata(read_text(folder / "PKG-INFO")).values("Version"))
    if version != build.registered_version:
        yield f"{folder} is left from {version}, and hides this build's version and entry points: delete it."


def _diverting_variables(workspace: Workspace) -> Iterator[str]:
    for name in filter(variable, _LIBRARY_VARIABLES):
        libraries = {name_of(path): path for path in workspace.receipt.files if ".so" in path or ".dylib" in path}
        for folder in filter(isdir, os.environ[name].split(os.pathsep)):
            namesakes = [library for library in libraries if exists(f"{folder}/{library}")]
            own_paths = {realpath(workspace.tree.root / libraries[library]) for library in namesakes}
            if others := [library for library in namesakes if realpath(f"{folder}/{library}") not in own_paths]:
                yield f"{name} may load another {listed(others, 3)} than the build's: take {folder} out of it."


def _other_active_venv(workspace: Workspace) -> Iterator[str]:
    active = variable("VIRTUAL_ENV")
    if not active:
        return
    name = workspace.project.name
    other = Venv(Path(active)).checkouts().get(name)
    if other and other.editable_source != workspace.tree.source:
        yield (
            f"The active venv {active} has the {name} of {other.editable_source}: "
            f"activate this tree's, or use `{PROGRAM} run -- COMMAND`."
        )


def _committed_generated_files(tree: Tree, build: Build) -> Iterator[str]:
    """Yield a warning if git is told to ignore files of the wheel, yet has come to track them since the build."""
    git = tree.git
    added = git.attempt("diff", "-z", "--cached", "--name-only", "--no-renames", "--diff-filter=A", build.commit, "--")
    if not added.data:
        return
    ignored = git.but_with(env={"GIT_LITERAL_PATHSPECS": "0"}).attempt(
        "check-ignore", "-z", "--no-index", "--stdin", stdin=added.data
    )
    paths = set(filter(None, ignored.text.split("\0")))
    if not paths:
        return
    members = {
        path
        for entry in CACHE.readable_entries(build.wheels)
        for path in tree.project.destinations_of(entry.members).values()
    }
    if generated := sorted(paths & members):
        yield (
            f"git tracks {listed(generated, 3)}, so the build's own is not placed: "
            f"run `{shlex.join(['git', 'rm', *generated])}`, and {tree.project.sync_advice()}."
        )


def _libraries_of_another_cuda(workspace: Workspace) -> Iterator[str]:
    """Yield a warning if the venv has libraries for another CUDA, such as `nvidia-cublas-cu12` beside `nvidia-cublas`.

    One that we installed stays only while a package of the user's needs it.
    """
    dists = workspace.venv.dists_by_name()
    stem_of = partial(re.sub, _CUDA_SUFFIX, "")
    stems = Counter(map(stem_of, dists))
    namesakes = [name for name in dists if stems[stem_of(name)] > 1]
    if not namesakes:
        return
    needed = reachable_names([workspace.project.name], dists, Python.running().markers)
    needed_stems = set(map(stem_of, needed))
    if rivals := [name for name in namesakes if name not in needed and stem_of(name) in needed_stems]:
        yield (
            f"{listed(rivals)} in the venv is for another CUDA, and may be loaded in place of the build's: "
            f"run `pip uninstall {' '.join(rivals)}`, and {workspace.project.sync_advice()}."
        )


def find_shadowing_causes(workspace: Workspace, build: Build) -> list[str]:
    """Describe what Python or the loader may find in place of the checkout's files. It is all the user's to remove."""
    return [
        *_stale_egg_infos(workspace, build),
        *_diverting_variables(workspace),
        *_committed_generated_files(workspace.tree, build),
        *_libraries_of_another_cuda(workspace),
    ]


# ---- Problems with the files and the venv --------------------------------------------


LOST_FLAGS_ADVICE = "give any earlier -p, --with or --index-url again"  # which only the receipt had


def _journal_problems(workspace: Workspace) -> Iterator[str]:
    if not workspace.tree.has_open_journal():
        return
    with workspace.tree.lock() as lock:
        is_abandoned = lock.try_acquire()
    if is_abandoned:
        yield f"A run was interrupted, or could not undo its changes: {repair_advice(workspace)} to undo them."
    else:
        yield "Another run is changing this tree: wait for it."


def file_problems(workspace: Workspace, compare_content: bool) -> Iterator[str]:
    tree = workspace.tree
    found = inspect_files(tree.root, workspace.receipt.files, compare_content)
    altered = [path for path in found.altered if not is_stub(path)]
    version_py = tree.project.version_module
    if version_py in altered and tree.project.version_rewriter:
        altered.remove(version_py)
        yield (
            f"{version_py} was rewritten, as {tree.project.version_rewriter} does, and no longer describes "
            f"the binaries: {repair_advice(workspace)} to restore it."
        )
    faults = {"missing": found.missing, "altered": altered, "full of zeros": found.zeroed}
    if any(faults.values()):
        # What git has taken over is no longer ours.
        tracked = tree.tracked_now()
        tracked |= folders_of(tracked)
        for fault, paths in faults.items():
            if ours := sorted(path for path in paths if tree.fold(path) not in tracked):
                yield f"{plural(len(ours), 'placed file')} {fault} ({listed(ours, 3)}): {repair_advice(workspace)}."
    if workspace.receipt.build and version_py not in workspace.receipt.files:  # git may have come to track it
        version = version_file_value(read_text(tree.root / version_py), "__version__")
        if mismatch := workspace.version_fault(workspace.receipt.build, version):
            yield f"{mismatch}: run `git rm {version_py}`, and {tree.project.sync_advice()}."
    if not compare_content or not workspace.receipt.build:
        return
    if names := damaged_originals(tree, CACHE.readable_entries(workspace.receipt.build.wheels), found.intact):
        yield f"{plural(len(names), 'file')} damaged in the cache ({listed(names, 3)}): {repair_advice(workspace)}."


def outdated_copy_problems(workspace: Workspace, changes: NativeChanges) -> Iterator[str]:
    if stale := outdated_copies(workspace, changes.own):
        yield (
            f"Python reads an outdated copy of {plural(len(stale), 'file')} ({listed(stale, 3)}): "
            f"{repair_advice(workspace)} to update the copies. That compiles nothing."
        )


def _describe_shadowing(dist: Dist | None) -> str:
    if dist is None:
        return "unregistered"
    if dist.editable_source:
        return f"{dist.version} from {dist.editable_source}"
    return dist.version


def _paired_versions(project: Project, build: Build, own: Dist) -> dict[str, str]:
    """Return the exact version that the build needs of each other project whose binaries are paired with it."""
    versions = {wheel.name: wheel.version for wheel in build.companions}
    base = project.built_against
    if base and (version := own.pin_of(base)):
        versions[base] = version
    return versions


def package_problems(workspace: Workspace, build: Build, compare_content: bool) -> Iterator[str]:
    """Yield what is wrong with the venv's interpreter, and with the packages that the build needs."""
    venv = workspace.venv
    project = workspace.project
    repair = repair_advice(workspace)
    rebuild = repair_advice(workspace, "--fresh")
    try:
        python = Python.probe(venv.python)
    except Error:
        yield f"The interpreter of the venv {venv.path} does not run: {rebuild}."
        return
    if old_version := venv.upgraded_from(python):
        yield f"The venv was made for Python {old_version}, and its interpreter is now {python.version}: {rebuild}."
        return
    if empty := [dist.info.name for dist in venv.dists() if dist.is_empty]:
        yield f"An installer has left {listed(empty)} empty: {repair}."
    dists = venv.dists_by_name()
    own = dists.get(project.name)
    if own is None:
        return
    requirements = [str(requirement) for requirement in readable_requirements(own, python.markers)]
    wanted = workspace.receipt.wanted_in_venv(build, requirements)
    if broken := broken_dists(dists, wanted, python.markers, compare_content):
        yield f"{listed(broken)} in the venv has lost files or their content: {repair}."
    paired = _paired_versions(project, build, own)
    unpaired = [text for text in (*requirements, *build.extras) if required_name(text) not in paired]
    if unmet := unmet_requirements(unpaired, dists, python.markers):
        yield f"The venv does not meet the requirement {listed(unmet)}: {repair}."


def was_built_for(dist: Dist, name: str, version: str) -> bool:
    """Return whether a package goes with that build: by its pin, or else by its series and date, and by its variant."""
    if variants_differ(dist.version, version):
        return False
    if pin := dist.pin_of(name):
        return version_matches(pin, version)
    if has_dated_local_part(version) and not is_of_same_release(dist.name, dist.version, version):
        return False
    return date_of(dist.version) in (date_of(version), None)


def users_conflicts(venv: Venv, markers: Markers) -> dict[str, str]:
    """Describe each requirement of a user's package that the venv does not meet. A key has the two names."""
    dists = venv.dists_by_name()
    conflicts = {}
    for dist in dists.values():
        if dist.is_ours or dist.is_checkout:
            continue
        for requirement in readable_requirements(dist, markers):
            name = required_name(requirement)
            other = dists.get(name)
            if not other or not accepts(requirement, other.version):
                conflicts[f"{dist.name} {name}"] = (
                    f"Your {dist} requires {requirement}, and the venv has {other or 'none'}"
                )
            elif project_named(name) and date_of(dist.version) and not was_built_for(dist, name, other.version):
                conflicts[f"{dist.name} {name}"] = f"Your {dist} was built for another nightly than {other}"
    return conflicts


def _conflict_problems(workspace: Workspace) -> Iterator[str]:
    """Yield the conflicts that our changes have caused, for as long as they last."""
    if workspace.receipt.conflicts and workspace.venv.is_whole:
        markers = Python.probe(workspace.venv.python).markers
        for key, text in users_conflicts(workspace.venv, markers).items():
            if key in workspace.receipt.conflicts:
                name = key.split()[0]
                yield f"{text}: upgrade or uninstall it, or have `{PROGRAM} sync --with {name}` choose its version."


def _is_registered(own: Dist, build: Build, compare_content: bool) -> bool:
    if not version_matches(build.registered_version, own.version):
        return False
    if not own.is_checkout:  # the user's `pip install -e`
        return True
    return own.is_whole and own.has_all_files() and not (compare_content and own.has_zeroed_files())


def venv_problems(workspace: Workspace, build: Build, compare_content: bool) -> Iterator[str]:
    venv = workspace.venv
    name = workspace.project.name
    repair = repair_advice(workspace)
    if not venv.path.exists():
        yield f"The venv {venv.path} is missing: {repair}, with -p if you moved it."
        return
    if fault := workspace.venv_fault():
        yield f"The venv {venv.path} {fault}: {repair_advice(workspace, '--fresh')}."
        return
    shadowing = venv.shadowing_installs(workspace.tree)
    if shadowing.files:
        other = _describe_shadowing(first(shadowing.dists))
        yield f"A second {name} ({other}) in the venv shadows the checkout: {repair}."
        return
    dists = venv.dists_by_name()
    own = dists.get(name)
    if not own or not _is_registered(own, build, compare_content):
        yield f"{name} {build.registered_version} is not fully registered in the venv: {repair}."
        return
    if zeroed := venv.zeroed_settings():
        yield f"{listed(zeroed)} in the venv is full of zeros: {repair}."
    installed = versions_of(dists)
    for paired, version in _paired_versions(workspace.project, build, own).items():
        found = installed.get(paired, "none")
        if not version_matches(version, found):
            yield f"The build goes with {paired} {version}, and the venv has {found}: {repair}, or pull."
    base = dists.get(workspace.project.built_against or "")
    if base and not base.is_users_editable and variants_differ(build.version, base.version):
        yield f"The build is for {build.variant}, and the venv has {base}: {repair}."
    if altered := [
        dist for dist in dists.values() if matches(GPU_PACKAGES, dist.name) and dist.has_altered_shared_library()
    ]:
        yield f"A library of {listed(altered)}, which this venv shares with others, was changed: {repair}."
    elif compare_content or venv.state() != workspace.receipt.venv_state:
        yield from package_problems(workspace, build, compare_content)


# ---- Where HEAD is -------------------------------------------------------------------


class _Position(NamedTuple):
    """How HEAD stands to the build."""

    words: str
    mismatch: str | None = None  # why the build does not belong with the source


_COMMIT_IS_MISSING = _Position("not in this clone", "The build's commit is not in this clone")


def _position_in_shallow_clone(git: Git, build: Build) -> _Position:
    """Return how HEAD stands to the build in a shallow clone.

    Without a shared history, the dates have to tell whether HEAD can contain the build's commit.
    """
    built_from = int(git.run("log", "-1", "--format=%ct", build.commit, "--"))
    history_ends = numbers_in(git.run("log", "--max-parents=0", "--format=%ct", "HEAD", "--"))
    words = "beyond this shallow clone's history"
    if not date_of(build.version) or built_from <= max(history_ends):
        return _Position(words)
    return _Position(words, "The binaries were built from a later commit than HEAD contains")


def _position_of_head(tree: Tree, build: Build) -> _Position:
    tip = first(tip for tip in tree.commits_being_merged() if tree.git.is_ancestor(build.commit, tip)) or "HEAD"
    counts = tree.git.ask("rev-list", "--count", "--left-right", f"{build.commit}...{tip}", "--")
    if not counts:
        return _COMMIT_IS_MISSING
    behind, ahead = numbers_in(counts)
    if behind and (nightly := NightlyCommit.under_head(tree.git)) and tree.git.has_commit(nightly.source):
        behind = int(tree.git.run("rev-list", "--count", f"{nightly.source}..{build.commit}", "--"))
        ahead = int(tree.git.run("rev-list", "--count", f"{nightly.commit}..HEAD", "--"))
    if behind and tree.shallow_ends() and not tree.git.merge_base(build.commit, "HEAD"):
        return _position_in_shallow_clone(tree.git, build)
    steps = [f"{plural(count, 'commit')} {way}" for count, way in ((ahead, "ahead"), (behind, "behind")) if count]
    words = f"HEAD is {' and '.join(steps) or 'there'}"
    return _Position(words, wheel_source_of(tree.project).mismatch(tree, build, behind))


# ---- The whole status ----------------------------------------------------------------

_PATHS_SHOWN = 20


class Status(NamedTuple):
    workspace: Workspace
    problems: Sequence[str]  # each with the command that fixes it
    position: _Position = _Position("not known")
    sources: NativeSources = NativeSources()
    warnings: Sequence[str] = ()  # shown wherever the problems are, but the tree may work all the same

    @property
    def passes_check(self) -> bool:
        return not (self.problems or self.sources.upstream or self.sources.unbuilt)

    def as_json(self) -> Json:
        workspace = self.workspace
        receipt = workspace.receipt
        venv = None
        python = None
        if receipt.build and receipt.venv:
            venv = str(workspace.venv.path)
            python = workspace.venv.python_version
        return {
            "project": workspace.project.name,
            **build_json(receipt.build),
            "head": workspace.head.commit,
            "dirty": bool(workspace.tree.uncommitted_paths()),
            "venv": venv,
            "python": python,
            "extras": getattr(receipt.build, "extras", ()),
            "native_changes": self.sources.paths,
            "upstream_changes": self.sources.upstream,
            "native_live": self.sources.live,
            "native_stale": [*self.sources.stale, *self.sources.reverted],
            "native_unbuildable": sorted(self.sources.unbuildable),
            "native_unused": self.sources.unused,
            "problems": [redact(problem) for problem in self.problems],
            "warnings": [redact(warning) for warning in self.warnings],
        }

    def describe(self) -> Iterator[Row]:
        workspace = self.workspace
        build = workspace.receipt.build
        if not build:
            return
        details = [build.variant]
        if day := date_of(build.version):
            details.append(_describe_age(day))
        yield "build", f"{workspace.project.name} {build.version} ({', '.join(details)})"
        yield "commit", f"{build.commit[:12]} ({self.position.words})"
        if workspace.receipt.venv:
            yield "venv", str(workspace.venv.path)
        if build.extras:
            yield "with", listed(build.extras, 20)
        if following := workspace.links_to_sources():
            files = listed(sorted(following), 3)
            yield "linked", f"{files}: code that is compiled at run time uses your version"
        for command in workspace.project.generator_commands(filter(self._awaits_stubs, self.sources.unused)):
            yield "stubs", f"a .pyi.in has changed; `{command}` regenerates the stubs"

    def _awaits_stubs(self, source: str) -> bool:
        """Return whether no stub has been generated since that source was last saved."""
        root = self.workspace.tree.root
        stubs = self.workspace.altered_among(filter(is_stub, self.workspace.receipt.files))
        return all(modified_at(root / stub) < modified_at(root / source) for stub in stubs)

    def describe_problems(self) -> list[Row]:
        rows = [("warning", warning) for warning in self.warnings]
        return rows + [("problem", problem) for problem in self.problems]

    def warn_of_source(self, build: Build) -> None:
        """Warn of differences between the source and the binaries, at the end of a command that changes the tree.

        `status` prints `describe_native_changes` instead.
        """
        sources = self.sources
        if self.position.mismatch and self.workspace.project.native_sources:
            log.warn(f"the binaries are newer than the source: {self.position.words}")
            sources = sources._replace(upstream=())  # they only seem to have changed them
        for text in sources.warnings(build):
            log.warn(text)

    def describe_native_changes(self) -> Iterator[Row]:
        sources = self.sources
        build = self.workspace.receipt.build
        if not build:
            return
        live = plural(len(sources.live), "native source")
        others = plural(len(sources.upstream), "native source")
        lists = [
            ("live", f"an import runs your version of {live}:", sources.live),
            ("stale", f"these changes of yours are not compiled yet; run `{PROGRAM} build`:", sources.stale),
            ("stale", f"an import still runs edits that you have taken back; run `{PROGRAM} build`:", sources.reverted),
            ("unused", "no library of this build depends on:", sources.unused),
            ("native", "only a full build would run your changes to:", describe_refusals(sources.unbuildable)),
            ("upstream", f"others have changed {others}; {build.restack_advice()}:", sources.upstream),
        ]
        for label, title, paths in lists:
            if paths:
                yield label, title
            if len(paths) > _PATHS_SHOWN and not log.is_verbose:
                paths = [*paths[:_PATHS_SHOWN], f"and {len(paths) - _PATHS_SHOWN:,} more (-v lists them)"]
            for path in paths:
                yield "", f"  {path}"

    @staticmethod
    def read(
        workspace: Workspace,
        check_files: bool = True,
        thorough: bool = False,
        base: str | None = None,
    ) -> Status:
        """Return what is in place, and what is wrong with it.

        `thorough` also compares content, and imports. Native changes count from `base`, else from the build.
        """
        tree = workspace.tree
        receipt = workspace.receipt
        build = receipt.build
        problems = list(_journal_problems(workspace))
        if fault := Hooks(tree).fault():
            problems.append(f"{fault}: run `{PROGRAM} hooks install`.")
        if workspace.receipt_is_damaged:
            path = tree.state_dir / RECEIPT_FILE
            problems.append(f"The receipt {path} is damaged: {tree.project.sync_advice()}, and {LOST_FLAGS_ADVICE}.")
        if not build:
            return Status(workspace, problems or [f"No build is in place: {tree.project.sync_advice()}."])
        if check_files and workspace.has_local_build():
            problem = f"A local build has replaced the binaries: run `{PROGRAM} clean` to take the rest of them away."
            return Status(workspace, [*problems, problem])

        listing = Task(partial(NativeSources.read, workspace, build, base))
        locating = Task(partial(_position_of_head, tree, build))
        hiding = Task(lambda: [*find_shadowing_causes(workspace, build), *_other_active_venv(workspace)])
        if check_files:
            problems += file_problems(workspace, thorough)
        if receipt.venv:
            problems += venv_problems(workspace, build, thorough)
            problems += _conflict_problems(workspace)
        position = locating.result()
        if position.mismatch:
            problems.append(f"{position.mismatch}: {tree.project.sync_advice()}.")
        can_import = receipt.venv and workspace.venv.is_whole
        if thorough and can_import and (failure := workspace.import_failure(build)):
            problems.append(failure)
        if position is _COMMIT_IS_MISSING:
            return Status(workspace, problems, position)
        sources = listing.result()
        problems += outdated_copy_problems(workspace, sources.changes)
        if base:
            sources = sources._replace(upstream=())
        return Status(workspace, problems, position, sources, warnings=hiding.result())


def build_json(build: Build | None) -> Json:
    if build is None:
        return dict.fromkeys(["version", "variant", "date", "commit", "url", "sha256"])
    day = date_of(build.version)
    return {
        "version": build.version,
        "variant": build.variant,
        "date": day and day.isoformat(),
        "commit": build.commit,
        "url": build.main_wheel.url,
        "sha256": build.main_wheel.sha256,
    }


def _describe_age(day: date) -> str:
    days = (today() - day).days
    if days <= 0:
        return f"built {day}, today"
    return f"built {day}, {plural(days, 'day')} ago"


# ======================================================================================
# Applying
# ======================================================================================

# ---- Changing the venv ---------------------------------------------------------------

_NOT_FROM_AN_INDEX = "in the venv was not installed from an index, and was replaced"


def _swap_packages(venv: Venv, changes: PackageChanges) -> None:
    """Uninstall some packages, and put replaced ones back in place of their successors."""
    for dist in changes.empty_folders:
        remove_if_empty(dist.info)
    names = {*changes.uninstall, *(dist.name for dist in changes.restore)}
    going = [dist for dist in venv.dists() if dist.name in names and not dist.is_checkout]
    remove_files(venv.path, files_of(going))
    for dist in changes.restore:
        link_files(dist.venv_path, venv.path, dist.files())


def _restore_shared_files(venv: Venv, snapshot: Path) -> dict[Dist, set[str]]:
    """Bring back the files that went with one package, although a staying one lists them too.

    Return the staying packages for which those have the wrong content, each with its paths.
    """
    lost = set(walk(snapshot)).difference(walk(venv.path))
    damaged = {}
    for dist in venv.dists():
        if lost and (snapshot / dist.own_folder).exists() and (paths := lost & dist.recorded_paths()):
            link_files(snapshot, venv.path, paths)
            if dist.has_altered(paths):
                damaged[dist] = paths
    return damaged


def _require_own_content(shared: Mapping[Dist, set[str]]) -> None:
    for dist, paths in shared.items():
        if dist.has_altered(paths):
            raise UnusableBuild(
                f"{dist} shares {listed(sorted(paths), 3)} with a package that goes, and cannot be installed again",
                f"Uninstall {dist.name}, run this again, and then install it anew.",
            )


def _install_from_build_index(installation: Installation, wanted: Sequence[str]) -> None:
    """Install the requirements that only the build's index has. Each round may bring up more of them."""
    tried: set[str] = set()
    while True:
        unmet = unmet_at_any_depth(wanted, installation.venv.dists_by_name(), installation.python.markers)
        own = merged_by_name(filter(installation.build_index.is_responsible_for, unmet))
        new = without_keys(own, tried)
        if not new:
            return
        # The direct ones go first, as their old versions may be what requires the others.
        new = with_keys(new, map(required_name, wanted)) or new
        tried.update(new)
        files = [str(path) for path in map(installation.supply, new.values()) if path]
        if files:
            with installation.step(listed(new, 5)):
                installation.install(files, "--no-deps")


def _requirements_keeping_editables(installation: Installation, requirements: Sequence[str]) -> list[str]:
    """Return the requirements to give the installer, so that it keeps the user's editable installs.

    It would replace an editable for a package's pin, so it is told only what else that package needs.
    """
    dists = installation.venv.dists_by_name()
    if not any(dist.is_users_editable for dist in dists.values()):
        return list(requirements)

    def would_replace_editable(requirement: Requirement) -> bool:
        return not package_for(requirement, dists) and editable_for(required_name(requirement), dists) is not None

    texts = []
    for text in requirements:
        requirement = parse_requirement(text)
        dist = package_for(requirement, dists)
        inner = readable_requirements(dist, installation.python.markers, requirement.extras)
        kept = list(filter(would_replace_editable, inner))
        if kept:
            log.warn(f"{dist} wants {listed(kept)}, but your editable install of that is kept")
            texts += [str(other) for other in inner if other not in kept]
        else:
            texts.append(text)
    return unique(texts)


def _install_packages(
    installation: Installation, changes: PackageChanges, target: Target, sources: Sources
) -> list[str]:
    """Install what the changes ask for, and return the development tools that would not install."""
    if changes.reinstall:
        installation.reinstall(changes.reinstall)
    for entry in changes.companions:
        with installation.step(f"{entry.wheel.name} {entry.wheel.version}"):
            installation.install([str(sources.fetcher.intact_archive(entry.wheel))], "--no-deps")
    # One like `rocm[devel]` is met before the change, and no longer once the build has its own version of it.
    own_extras = filter(installation.build_index.is_responsible_for, map(parse_requirement, target.build.other_extras))
    extras = [*changes.extras, *map(str, own_extras)]
    _install_from_build_index(installation, [*target.requirements, *extras])
    # Every call names all the requirements, or the installer might replace one to make room.
    requirements = unique([*changes.requirements, *target.requirements, *extras])
    requirements = _requirements_keeping_editables(installation, requirements)
    if requirements and (changes.requirements or changes.extras):
        with installation.step(listed(map(required_name, [*changes.requirements, *changes.extras]), 5)):
            installation.install(requirements)
    if not changes.tools.install:
        return []
    with installation.step(plural(len(changes.tools.install), "development tool")):
        return _install_tools(installation, changes.tools, [text for text in requirements if text != "pip"])


def _install_tools(installation: Installation, tools: ToolChanges, requirements: Sequence[str]) -> list[str]:
    """Install the tools, and return those that would not install. Where only a pin is at fault, take any version."""
    keeping = [*requirements, *tools.keep]
    failed = installation.install_what_can_be(tools.install, keeping)
    if len(failed) == len(tools.install) and installation.change_installer():
        failed = installation.install_what_can_be(failed, keeping)
    pinned = [tool for tool in failed if parse_requirement(tool).specifier]
    if pinned:
        keeping += [tool for tool in tools.install if tool not in failed]
        installation.install_what_can_be([required_name(tool) for tool in pinned], keeping)
    return failed


class _PackageOutcome(NamedTuple):
    """What the receipt has to know of an installer's work."""

    replaced_packages: str | None = None
    added_packages: tuple[str, ...] = ()
    failed_tools: Sequence[str] = ()


def _update_registration(journal: Journal, plan: VenvPlan) -> None:
    """Leave the former venv, make the new one, and register the tree in it."""
    if former := plan.unregistration:
        journal.replace_files(former.venv.path, former.remove, former.write)
    for dist in plan.lost_checkouts:
        log.warn(f"the rebuilt venv lacks {dist.name}; run `{PROGRAM} sync` in {dist.editable_source} to bring it back")
    journal.tree.save(plan.venv.path, plan.irreplaceable, _NOT_FROM_AN_INDEX)
    if plan.create_with:
        with log.step("Creating", f"{journal.tree.relative(plan.venv.path)} with Python {plan.create_with.version}"):
            journal.create_venv(plan.venv, plan.create_with)
    for dist in plan.shadowing:
        log.say("Removing", f"{dist} from the venv, where it would hide the checkout")
    journal.replace_files(plan.venv.path, plan.registration.remove, plan.registration.write)


def _require_installed(venv: Venv, target: Target) -> None:
    """Raise an error if the venv lacks a requirement. An installer can succeed without installing anything there."""
    installed = venv.dists_by_name()
    missing = [text for text in target.requirements if required_name(text) not in installed]
    if missing:
        raise UnusableBuild(
            f"the installer reports success, but {venv.path} lacks {listed(missing)}",
            "Check your pip and uv settings. The log has the installer's output.",
        )


def _require_editables(venv: Venv, names: Iterable[str]) -> None:
    """Raise an error if the installer has replaced a user's editable install, as it may for some package's pin."""
    dists = venv.dists_by_name()
    if lost := [name for name in names if not editable_for(name, dists)]:
        raise UnusableBuild(
            f"the installer would replace your editable {listed(lost)}",
            "Install what --with names yourself, with --no-deps, or uninstall that editable.",
        )


def _venv_state_if_complete(workspace: Workspace, plan: VenvPlan, target: Target) -> str | None:
    """Return the venv's state after the plan, or None if it does not meet the requirements."""
    if plan.packages.has_changes:
        wanted = [*target.requirements, *target.build.extras]
        whole = {name: dist for name, dist in workspace.venv.dists_by_name().items() if dist.is_whole}
        if unmet_requirements(wanted, whole, target.python.markers):
            return None
    return workspace.venv.state()


def _constraints_on_companions(target: Target, fetcher: Fetcher) -> str:
    """Return constraints under which a package that needs a companion gets the build's own, or none.

    A release breaks beside a nightly.
    """
    text = ""
    for name, wheel in target.cached.possible_companions.items():
        if wheel:
            text += f"{name} @ {fetcher.intact_archive(wheel).as_uri()}\n"
        else:
            text += f"{name}==0+no.nightly.for.this.build\n"
    return text


def _with_installed_companions(cached: CachedBuild, venv: Venv, fetcher: Fetcher) -> CachedBuild:
    versions = versions_of(venv.dists_by_name())
    wheels = [
        wheel for wheel in cached.possible_companions.values() if wheel and versions.get(wheel.name) == wheel.version
    ]
    return cached._replace(companion_entries=[*cached.companion_entries, *map(fetcher.fetch, wheels)])


def _update_packages(
    journal: Journal, plan: VenvPlan, target: Target, sources: Sources, installer_name: str | None
) -> _PackageOutcome:
    """Run the installer, in such a way that its work can be undone."""
    venv = plan.venv
    markers = target.python.markers
    if not plan.packages.has_changes:
        return _PackageOutcome()
    constraints = plan.constraints + _constraints_on_companions(target, sources.fetcher)
    write_atomically(journal.folder / CONSTRAINTS_FILE, constraints)
    failed = []
    before = venv.dists_by_name()
    editables = [name for name, dist in before.items() if dist.is_users_editable]
    ownership = plan.packages.ownership
    installation = cache(partial(Installation, journal, venv, target, sources, installer_name))
    with journal.changing_packages(venv, partial(ownership.names_asked_for, venv, markers)) as replaced:
        snapshot = Venv(venv.path / replaced)
        _swap_packages(venv, plan.packages)
        if plan.packages.needs_installer:
            failed = _install_packages(installation(), plan.packages, target, sources)
        if shared := _restore_shared_files(venv, snapshot.path):
            installation().reinstall(shared)
            _require_own_content(shared)
        ownership.write_marks(venv, markers)
    lost = [dist for dist in snapshot.dists() if dist.origin != Dist(venv.path, venv.site / dist.info.name).origin]
    journal.tree.save(snapshot.path, irreplaceable_files(lost), _NOT_FROM_AN_INDEX)
    _require_installed(venv, target)
    _require_editables(venv, editables)
    after = venv.dists_by_name()
    if removed := list(without_keys(before, after)):
        log.say("Uninstalled", f"{listed(removed, 50)}, which nothing needs any more")
    if failed:
        log.warn(f"could not install these development tools: {listed(failed, 20)}; the log says why")
    if sources.offline:
        failed = []  # so that they are tried again
    if plan.create_with:  # it has no earlier state for `rollback` to return to
        return _PackageOutcome(failed_tools=failed)
    return _PackageOutcome(replaced, tuple(without_keys(after, before)), failed)


# ---- Changing the tree ---------------------------------------------------------------

_LARGEST_OBSTACLE_KEPT = 1 * MB


def _require_unchanged(workspace: Workspace, move: Move | None) -> None:
    """Refuse if HEAD, the branch or the working tree has changed in a way that upsets the plan.

    Downloading and installing can take minutes, in which the user may have kept working.
    """
    git = workspace.git
    branch_has_appeared = move and move.after.branch and move.creates_branch and git.branch_tip(move.after.branch)
    reset = move and move.branches.get(move.after.branch or "")
    branch_has_moved = move and reset and git.branch_tip(move.after.branch or "") != reset.old
    if branch_has_appeared or branch_has_moved or git.head() != workspace.head:
        raise concurrent_change_error("HEAD or the branch changed")
    if move:
        workspace.tree.require_movable(autostash=move.work or move.in_place)


def _save_obstacles(tree: Tree, files: FileChanges) -> None:
    """Keep what --force removes, unless it is the same as the file that replaces it, or is large."""
    kept = []
    dropped = []
    for path in files.obstacles:
        location = join(tree.root, path)
        status = lstat(location)
        successor = files.place.get(path)
        if status is None or (successor and has_fingerprint(location, successor.fingerprint)):
            continue
        if successor and status.st_size > _LARGEST_OBSTACLE_KEPT:
            dropped.append(path)
        else:
            kept.append(path)
    tree.save(tree.root, kept, "was replaced")
    if dropped:
        limit = human_size(_LARGEST_OBSTACLE_KEPT)
        log.warn(f"replacing {plural(len(dropped), 'file')} of over {limit} without a copy: {listed(dropped)}")


def _remove_old_files(journal: Journal, workspace: Workspace, files: FileChanges) -> None:
    """Take away what has to go, after saving what may be someone's work."""
    tree = journal.tree
    # They are looked at again, as the user may have edited one since the plan was made.
    altered = {*files.altered, *workspace.altered_among(files.remove)}
    if "+git" in (workspace.rewritten_version() or ""):  # as its generator writes it
        altered.discard(tree.project.version_module)
    tree.save(tree.root, altered, "differed from what nightly.py placed there")
    _save_obstacles(tree, files)
    journal.replace_files(tree.root, going=files.remove, coming={})


def _place_new_files(journal: Journal, files: FileChanges) -> PlacedFiles:
    root = journal.tree.root
    if not files.place:
        return {}
    scan = FolderScan(root)
    appeared = [occupant for path in files.place for occupant in scan.occupants(path)]
    if appeared:
        raise concurrent_change_error(f"{listed(appeared)} appeared")
    with log.step("Placing", plural(len(files.place), "file")):
        return journal.replace_files(root, going=(), coming=files.place, unpacked=journal.tree.unpacked_dir)


def _renew_library_links(
    journal: Journal,
    venv: Venv,
    plan: Plan,
    placed: PlacedFiles,
) -> PlacedFiles:
    """Link the libraries that the installer has just brought. Return all that is placed then."""
    tree = journal.tree
    if not plan.renews_links or not plan.target:
        return placed
    old_links = {path: placed[path] for path in plan.library_links if path in placed and placed[path].is_symlink}
    others = without_keys(placed, old_links)
    tracked = tree.tracked_now()
    links = library_links(tree.project, venv, plan.target.build)
    wanted = {path: link for path, link in links.items() if path not in others and tree.fold(path) not in tracked}
    files = FileChanges.between(tree, wanted, old_links, tracked)
    if not plan.setup.force:
        files.refuse_obstacles()
    _save_obstacles(tree, files)
    return {**others, **files.keep, **journal.replace_files(tree.root, files.remove, files.place)}


class _TreeOutcome(NamedTuple):
    head: Head
    move: Move | None  # as it was made
    placed: PlacedFiles


def _update_tree(journal: Journal, workspace: Workspace, plan: Plan) -> _TreeOutcome:
    """Move git, and exchange the files."""
    tree = workspace.tree
    head = workspace.head
    _require_unchanged(workspace, plan.move)
    if workspace.receipt.head and workspace.receipt.head != head.commit:
        tree.remove_stale_bytecode(since=workspace.receipt.head)
    # Before the move, since git may come to track some of them.
    with log.step_if_slow("Removing", plural(len(plan.files.remove), "old file")):
        _remove_old_files(journal, workspace, plan.files)
    move = plan.move
    if move:
        with log.step(*move.announcement(head)):
            move = journal.move_git(move, before=head)
        head = move.after
    new_files = _place_new_files(journal, plan.files)
    placed = _renew_library_links(journal, workspace.venv, plan, {**plan.files.keep, **new_files})
    if not plan.target:
        journal.write_excludes([])
    else:
        journal.write_excludes(ExcludeBlock.patterns_for(tree, placed))
    return _TreeOutcome(head, move, placed)


# ---- The whole run -------------------------------------------------------------------


def _unpack_and_check_ahead(tree: Tree, plan: Plan, target: Target, fetcher: Fetcher) -> None:
    """Do what can fail before anything changes."""
    coming = {path: item for path, item in plan.files.place.items() if isinstance(item, WheelFile)}
    if coming:
        make_ignored_folder(tree.unpacked_dir.parent)
    for entry in target.cached.all_entries:
        wanted = dict.fromkeys(entry.members.keys() & plan.damaged_in_cache)
        for path, item in coming.items():
            if item.entry is entry:
                wanted[item.name] = None if is_stub(path) else join(tree.unpacked_dir, path)
        fetcher.unpack(entry, wanted, plan.setup.repair or plan.setup.verify)
    makes_first_venv = plan.venv and not plan.venv.venv.exists
    if not makes_first_venv:  # which can be done while the wheels arrive
        target.cached.wait()
    if coming and os.stat(CACHE.root).st_dev != os.stat(tree.root).st_dev:
        size = sum(item.fingerprint.size for item in coming.values())
        require_space(tree.root, size, "copy the build's files")
    if plan.move and tree.git.config(r"\.promisor$|^extensions\.partialclone$"):
        # This makes a partial clone fetch the files that the move will write.
        tree.git.run("diff", "--shortstat", "--no-renames", "HEAD", plan.move.after.commit, "--")


def _verify(workspace: Workspace, build: Build, placed: PlacedFiles) -> None:
    """Run the import check. If it fails, the files' content tells whether the build or this copy is at fault."""
    with log.step("Checking", f"import {workspace.project.package}"):
        failure = workspace.import_failure(build)
    if failure is None:
        return
    log.debug(f"GPU: {Hardware.detect()}")
    as_changed = workspace._replace(receipt=workspace.receipt._replace(build=build, files=placed))
    with log.step_if_slow("Checking", "the files, as the import has failed"):
        damage = [
            *file_problems(as_changed, compare_content=True),
            *package_problems(as_changed, build, compare_content=True),
        ]
    causes = find_shadowing_causes(as_changed, build)
    if damage:
        raise UnusableBuild(failure, "\n".join([*damage, *causes]))
    raise ImportFailure(failure, "\n".join([*causes, "To keep this build all the same, add --no-verify."]))


def _next_receipt(
    workspace: Workspace, plan: Plan, build: Build, packages: _PackageOutcome, tree: _TreeOutcome
) -> Receipt:
    old = workspace.receipt
    venv = old.venv
    if plan.venv:
        venv = workspace.tree.relative(plan.venv.venv.path)
    is_same_venv = venv == old.venv and not (plan.venv and plan.venv.create_with)
    previous = old.previous
    before_hooks = old.before_hooks
    if old.build and (plan.move or not build.has_content_of(old.build)):
        if not plan.setup.by_hook:
            before_hooks = None
        elif previous and not previous.by_hook:
            before_hooks = previous
        move = tree.move or Move(tree.head)
        previous = PastChange(
            build=old.build,
            before=workspace.head,
            after=tree.head,
            created_branch=move.creates_branch,
            branches=move.branches,
            replaced_packages=packages.replaced_packages,
            added_packages=packages.added_packages,
            by_hook=plan.setup.by_hook,
        )
    elif previous and not is_same_venv:
        previous = previous.without_packages()
    if not is_same_venv:
        before_hooks = before_hooks and before_hooks.without_packages()
    failed_tools = tuple(packages.failed_tools)
    if is_same_venv and build == old.build:
        failed_tools = tuple(unique(old.failed_tools + failed_tools))
    overlay = Overlay()
    if build.has_binaries_of(old.build) and plan.files.keep.keys() >= old.overlay.files.keys():
        overlay = old.overlay
    tools = old.tools
    if plan.target and plan.target.tools is not None:
        tools = tuple(plan.target.tools)
    return Receipt(
        root=str(workspace.tree.root),
        venv=venv,
        build=build,
        previous=previous,
        before_hooks=before_hooks,
        head=tree.head.commit,
        verified=plan.checks_import or plan.stays_verified,
        tools=tools,
        failed_tools=failed_tools,
        files=tree.placed,
        overlay=overlay,
        is_pinned=plan.setup.is_pinned,
    )


def apply(workspace: Workspace, plan: Plan, sources: Sources) -> Workspace:
    """Carry out a plan that has a target, wholly or not at all. Return the workspace as it is then."""
    tree = workspace.tree
    target = plan.target
    assert target, "a plan without one goes to apply_cleaning"
    with log.step_if_slow("Unpacking", "and checking the build's files"):
        _unpack_and_check_ahead(tree, plan, target, sources.fetcher)

    with Journal(tree, workspace.venv, workspace.receipt) as journal:
        packages = _PackageOutcome()
        conflicts = workspace.receipt.conflicts
        if plan.venv and plan.venv.has_changes:
            older = users_conflicts(workspace.venv, target.python.markers).keys() - conflicts
            _update_registration(journal, plan.venv)
            packages = _update_packages(journal, plan.venv, target, sources, plan.setup.installer)
            conflicts = tuple(without_keys(users_conflicts(workspace.venv, target.python.markers), older))
        with log.step_if_slow("Unpacking", "the rest of the build's files"):
            target.cached.wait()
        build = _with_installed_companions(target.cached, workspace.venv, sources.fetcher).as_stored()
        outcome = _update_tree(journal, workspace, plan)
        if plan.checks_import:
            _verify(workspace, build, outcome.placed)
        receipt = _next_receipt(workspace, plan, build, packages, outcome)
        if plan.venv:
            state = _venv_state_if_complete(workspace, plan.venv, target)
            receipt = receipt._replace(venv_state=state, conflicts=conflicts)
        if workspace.receipt_is_damaged:
            tree.save(tree.state_dir, [RECEIPT_FILE], f"was damaged, and is made anew; {LOST_FLAGS_ADVICE}")
        after = Workspace(tree, workspace.venv, receipt, outcome.head)
        if receipt != workspace.receipt:
            after.record_releases()
            journal.write_receipt(receipt)
    sources.fetcher.builds = receipt.builds
    if plan.move and plan.move.delete_branch:
        tree.delete_branch(tree.git, plan.move.delete_branch, at=workspace.head.commit)
    return after


def apply_cleaning(workspace: Workspace, plan: Plan) -> None:
    """Carry out a plan from `Plan.for_cleaning`."""
    tree = workspace.tree
    old = workspace.receipt
    with Journal(tree, workspace.venv, old) as journal:
        if plan.venv and plan.venv.has_changes:
            _update_registration(journal, plan.venv)
        if old.build:
            _update_tree(journal, workspace, plan)
        if old.build or workspace.venv.path in plan.delete:
            root = old.root  # with which a venv that has moved is still known as one
            if workspace.venv.path in plan.delete:
                root = str(tree.root)
            journal.write_receipt(Receipt(root=root, venv=old.venv, cleaned=old.last_build))
        for path in plan.delete:
            # Renamed aside, it goes even if we are killed while deleting it.
            with suppress(CannotRenameFolder):
                journal.replace_files(path.parent, going=[path.name], coming={})
    for path in plan.delete:
        remove(path)
    with suppress(OSError):
        CACHE.write_claim(tree.root, tree.git_dir, builds=[])
    remove_if_empty(tree.root / OUR_FOLDER)


# ######################################################################################
# Part 6: Commands
# ######################################################################################

# Each has its own flags, and prints its result. Only this part knows which is running.
#
#   Options                    `Flags` adds those that commands share, and `Options` has their values
#   What commands share        `subcommand`; `Update` plans, applies and reports a change
#   checkout                   switch to a build's commit, or put a pull request on it
#   pull                       merge or rebase, by the flags and by git's settings
#   sync and prep-editable     get the build for HEAD, without moving it
#   rollback                   take the last change back, unless that would drop a commit
#   status and list            show the tree, and the index
#   build                      compile the changed native sources
#   run and hooks              make the binaries follow HEAD, without a network; run also rebuilds
#   clean and cache            delete from the tree, and from the cache
#   bisect                     find the nightly, and then the commit, that broke something
#   manifest                   pin a ROCm build's sources
#   main                       parsing the command line, exit codes and failures as JSON; `main`

# ======================================================================================
# Options
# ======================================================================================

# ---- The parsed command line ---------------------------------------------------------


_OUR_VARIABLES = (
    "NIGHTLY_CACHE_DIR",
    "NIGHTLY_CACHE_MAX_SIZE",
    "NIGHTLY_INDEX_URL",
    "NIGHTLY_MIRROR",
    "NIGHTLY_REMOTE",
    "NIGHTLY_TIMEOUT",
)


def before_double_dash(argv: Sequence[str]) -> list[str]:
    return list(itertools.takewhile(lambda word: word != "--", argv))


def _log_header() -> list[str]:
    """Return the log's first lines, which say what someone else needs to reproduce a run."""
    import platform

    lines = [
        f"nightly.py {__version__}, sha256 {hashlib.sha256(OWN_CODE).hexdigest()}",
        f"OS: {platform.system()} {platform.release()} {platform.machine()} {' '.join(platform.libc_ver())}",
        f"Python: {platform.python_version()} at {sys.executable}",
        f"inflater: {fastest_zlib().__name__}",
        f"git: {Git.checked_version()}",
        f"uv on PATH: {shutil.which('uv')}",
        f"GPU, as the kernel has it: {Hardware.from_kernel()}",
        f"folder: {Path.cwd()}",
    ]
    for name in _OUR_VARIABLES:
        if value := variable(name):
            lines.append(f"{name}={redact_argument(value)}")
    return lines


class Options(NamedTuple):
    """One run's command line. A flag's `dest` is a field of this or of its three records, or else a key of `own`."""

    command: str
    argv: Sequence[str]
    child_command: Sequence[str]  # what follows `--`
    owns_process: bool  # and was not called by another program, through `main`
    selection: Selection
    sources: SourceOptions
    setup: SetupOptions
    own: Mapping[str, Any]  # the command's function takes these as keywords
    directory: str = "."
    dry_run: bool = False
    prefix: str | None = None
    python: str | None = None
    yes: bool = False
    without: Sequence[str] = ()
    autostash: bool | None = None  # None leaves it to git's settings
    event: str | None = None  # the git hook that has called us

    def with_setup(self, **changes: Any) -> Options:
        return self._replace(setup=self.setup._replace(**changes))

    @property
    def may_wait(self) -> bool:
        """Whether this run may wait for another. A hook must not: the other run's git may have called it."""
        return self.event is None and not variable(CALLED_FROM_OUR_GIT)

    @property
    def venv_path(self) -> Path | None:
        if self.prefix is None:
            return None
        return user_path(self.prefix)

    @property
    def interpreter(self) -> str | None:
        if not self.python:
            return None
        if not re.fullmatch(r"3\.[0-9]+t?", self.python):
            return shutil.which(self.python) or self.python
        if on_path := shutil.which(f"python{self.python}"):
            return on_path
        if self.python == Python.running().short_version:
            return sys.executable
        raise Error(f"there is no python{self.python} on PATH", "Give the interpreter's path after --python.")

    def start_folder(self) -> Path:
        folder = user_path(self.directory)
        if not folder.is_dir():
            raise Error(f"{folder} is not a folder", "Check the path after -C.")
        return folder

    def find_tree(self) -> Tree:
        tree = Tree.around(self.start_folder(), self.sources.offline)
        # We may lie in the checkout, or run in its venv. What git puts there must not answer our later imports.
        for entry in list(sys.path):
            folder = Path(entry).resolve()
            if folder.is_relative_to(tree.root) and not folder.is_relative_to(Path(sys.prefix).resolve()):
                sys.path.remove(entry)
        return tree

    def open_log(self, home: Path, header: Sequence[str] | None = None) -> None:
        """Keep a log of this run under that folder. A dry run keeps none."""
        if not self.dry_run and not log.folder:
            header = header or _log_header()
            with suppress(PermissionError, NotADirectoryError):  # what needs that folder next says why
                log.open(home / "log", [PROGRAM, *before_double_dash(self.argv)], header)

    def find_tree_and_open_log(self) -> Tree:
        """Return the tree, and open the log in the checkout or, if there is none, in the cache."""
        if self.dry_run:
            Git.checked_version()
            return self.find_tree()
        header = Task(_log_header)
        home = CACHE.home
        try:
            tree = self.find_tree()
            tree.require_writable()
            home = tree.root / OUR_FOLDER
        finally:
            self.open_log(home, header.result())
        return tree

    def _pinned_source(self, project: Project) -> PinnedSource | None:
        manifest = self.selection.manifest
        if manifest and project.name not in manifest:
            remedy = f"Write one with `{PROGRAM} manifest`, without --projects."
            raise Error(f"the manifest pins no {project.name}", remedy)
        return manifest.get(project.name)

    def open_sources(self, workspace: Workspace) -> Sources:
        options = self.sources
        # The flag --mirror beats the variable for an exact index.
        if options.index_url is None and options.mirror is None:
            options = options._replace(index_url=variable("NIGHTLY_INDEX_URL"))
        if options.remote is None:
            options = options._replace(remote=variable("NIGHTLY_REMOTE"))
        pinned = self._pinned_source(workspace.project)
        if not options.remote and pinned and re.fullmatch(REPOSITORY_URL, pinned.repository):
            options = options._replace(remote=pinned.repository)
        return Sources(workspace, options)

    def start_search(self, workspace: Workspace, sources: Sources, uses_venv: bool) -> BuildSearch:
        """Start the search for a build.

        Unless the venv will be used, --python may name another interpreter than the venv's.
        """
        venv = workspace.venv
        if self.interpreter and not uses_venv:
            interpreter = Task(partial(Python.probe, self.interpreter))
        else:
            interpreter = Task(partial(venv.choose_python, self.interpreter, self.setup.fresh))
        editables: Dists = {}
        if not self.setup.fresh:
            editables = workspace.other_editables()
        selection = self.selection.with_earlier_extras(workspace, self.without)
        if selection.wheel and selection.auto:
            raise UsageError("--wheel leaves nothing for --auto to choose", "Give one of them.")
        if pinned := self._pinned_source(workspace.project):
            selection = selection._replace(wheel_version=pinned.version)
        return BuildSearch(workspace, sources, selection, interpreter, editables)


# ---- Flags that several commands share -----------------------------------------------

_DATE_ARGUMENT = r"(?P<year>[0-9]{4})-?(?P<month>[0-9]{2})-?(?P<day>[0-9]{2})"


def date_argument(text: str) -> date:
    day = date_from(re.fullmatch(_DATE_ARGUMENT, text.strip()))
    if day is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a date like 2026-12-24 or 20261224")
    return day


def version_argument(text: str) -> str:
    version = parse_version(text)
    if version is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a version")
    return str(version)


def positive_argument(kind: type[float], pattern: str, what: str, text: str) -> float:
    if re.fullmatch(pattern, text) and (number := kind(text.replace("#", ""))):
        return number
    raise argparse.ArgumentTypeError(f"{text!r} is not {what}")


def path_argument(text: str) -> str:
    if not text:  # most likely a shell variable that is not set
        raise argparse.ArgumentTypeError("it is empty")
    return text


def _variant_argument(family: str, examples: str, text: str) -> Variant:
    text = text.strip().lower()
    variant = Variant.parse(text) or Variant.parse(family + text)
    if not variant or variant.family != family:
        raise argparse.ArgumentTypeError(f"{text!r} is not a version like {examples}")
    return variant


def _manifest_argument(text: str) -> dict[str, PinnedSource]:
    sources = read_manifest(user_path(path_argument(text)))
    pinned = {project.name: sources[project.manifest_key] for project in PROJECTS if project.manifest_key in sources}
    if not pinned:
        raise Error(f"{text} pins no project", f"Give a file that `{PROGRAM} manifest` has written.")
    return pinned


class Flags:
    """The flags of a command, or a group of them."""

    def __init__(self, container: argparse._ActionsContainer) -> None:
        self._container = container
        self.add = container.add_argument

    def group(self, title: str) -> Flags:
        return Flags(self._container.add_argument_group(title))

    def exclusive_group(self, required: bool = False) -> Flags:
        return Flags(self._container.add_mutually_exclusive_group(required=required))

    def add_switch(self, *names: str, help: str) -> None:
        self.add(*names, action="store_true", help=help)

    def add_negation(self, name: str, help: str, dest: str | None = None) -> None:
        """Add --no-NAME, which sets the field NAME, or `dest`, to False."""
        self.add(f"--no-{name}", dest=dest or name.replace("-", "_"), action="store_false", help=help)

    def add_plain_variant(self, family: str) -> None:
        self.add(
            f"--{family}",
            dest="variant",
            action="store_const",
            const=Variant(family),
            help=f"the {family.upper()} build",
        )

    def add_numbered_variant(self, family: str, examples: str, metavar: str, help: str) -> None:
        self.add(
            f"--{family}",
            dest="variant",
            nargs="?",
            const=Variant(family),
            type=partial(_variant_argument, family, examples),
            metavar=metavar,
            help=help,
        )

    def add_general_flags(self) -> None:
        self.add("-C", dest="directory", metavar="DIR", help="work on the checkout around DIR")
        self.add_switch("-v", "--verbose", help="show every child command and its output")
        self.add_switch("-q", "--quiet", help="show only results, warnings and errors")

    def add_base_flag(self) -> None:
        self.add("--base", metavar="REF", help="count only the native changes since the merge base with REF")

    def add_dry_run_flag(self) -> None:
        self.add_switch("--dry-run", help="print the plan, and change nothing")

    def add_autostash_flag(self) -> None:
        self.add_switch("--autostash", help="take uncommitted work along, staged and unstaged as it is")

    def add_change_flags(self) -> None:
        self.add_dry_run_flag()
        self.add_switch("--force", help="replace untracked files that are in the way")
        self.add_negation("verify", help="skip the closing import check")

    def add_variant_flags(self) -> None:
        title = "variant (default: the one this tree used last, else CPU)"
        default = "(default: the highest that is still built)"
        group = self.group(title).exclusive_group()
        group.add_plain_variant("cpu")
        group.add_numbered_variant("cuda", "12.6, 126 or cu126", metavar="VER", help=f"a CUDA build {default}")
        group.add_numbered_variant("rocm", "7.14 or rocm7.14", metavar="VER", help=f"a ROCm build {default}")
        group.add_plain_variant("xpu")
        group.add_switch("--auto", help="the best that this machine's hardware runs")

    def add_pin_flags(self) -> Flags:
        """Add the flags that pin a build, and return their group."""
        group = self.group("a particular build").exclusive_group()
        group.add("--wheel-version", type=version_argument, metavar="V", help="of that version")
        group.add("--wheel", type=path_argument, metavar="PATH|URL", help="that wheel; may end in #sha256=HASH")
        return group

    def add_index_flags(self) -> Flags:
        """Add --index-url and --offline, and return their group."""
        group = self.group("where to download from")
        group.add("--index-url", metavar="URL", help="one exact simple index (NIGHTLY_INDEX_URL)")
        group.add_switch("--offline", help="use only the cache and the clone")
        return group

    def add_source_flags(self) -> None:
        group = self.add_index_flags()
        group.add("--mirror", metavar="URL", help=f"in place of {DEFAULT_MIRROR} (NIGHTLY_MIRROR)")
        group.add("--remote", metavar="NAME|URL", help="where commits come from (NIGHTLY_REMOTE)")

    def add_python_flag(self) -> None:
        self.add(
            "--python",
            "--base-executable",
            metavar="EXE",
            help="its interpreter, or a version like 3.12 (default: its own, else this one)",
        )

    def add_prefix_flag(self) -> None:
        self.add(
            "-p",
            "--prefix",
            type=path_argument,
            metavar="DIR",
            help="where it is (default: the last one used, else venv/)",
        )

    def add_installer_flags(self) -> None:
        self.add_negation("dev-tools", help="do not add pytest, ruff and the other tools")
        self.add("--installer", choices=("pip", "uv"), help="default: uv, which is fetched if it is not on PATH")

    def add_extra_flags(self) -> None:
        self.add(
            "--with",
            dest="extras",
            action="append",
            metavar="NAME",
            help="add a package, now and on later runs",
        )
        self.add("--without", action="append", metavar="NAME", help="stop adding it")

    def add_venv_flags(self) -> None:
        group = self.group("venv")
        group.add_python_flag()
        group.add_prefix_flag()
        group.add_switch("--fresh", help="rebuild it")
        group.add_switch("-y", "--yes", help="do not ask before rebuilding it")
        group.add_installer_flags()
        group.add_extra_flags()

    def add_checkout_pull_sync_flags(self) -> Flags:
        """Add the flags that checkout, pull and sync share. Return the group of those that pin a build."""
        self.add_change_flags()
        self.add_variant_flags()
        pins = self.add_pin_flags()
        pins.add("--date", dest="day", type=date_argument, metavar="DATE", help="of that day")
        self.add_source_flags()
        self.add_venv_flags()
        return pins

    def add_flags_with_manifest(self) -> None:
        pins = self.add_checkout_pull_sync_flags()
        pins.add("--manifest", type=_manifest_argument, metavar="FILE", help="that a ROCm manifest pins")


# ======================================================================================
# What commands share
# ======================================================================================

# ---- Declaring a command -------------------------------------------------------------


_CommandFunction = Callable[..., int | None]  # returns the exit code, if that is not 0


class _Command(NamedTuple):
    summary: str
    example: str
    usage: str  # what follows the options
    add_flags: Callable[[Flags], None]
    run: _CommandFunction


COMMANDS: dict[str, _Command] = {}  # in the order of the help


def subcommand(
    name: str, add_flags: Callable[[Flags], None], summary: str, example: str, usage: str = ""
) -> Callable[[_CommandFunction], _CommandFunction]:
    """Declare a function as a command. It takes the `Options`, and the flags that those lack as keywords."""

    def declare(run: _CommandFunction) -> _CommandFunction:
        COMMANDS[name] = _Command(summary, example, usage, add_flags, run)
        return run

    return declare


def confirm(question: str) -> bool:
    """Ask the user. Without a terminal, the answer is no."""
    if not is_terminal(sys.stdin) or not is_terminal(sys.stderr):
        return False
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline()
    return answer.strip().lower() in ("y", "yes")


# ---- Pruning the cache ---------------------------------------------------------------


def entries_of_branches() -> dict[str, list[str]]:
    """Return the local branches that each cache entry would serve, in the trees that use the cache."""
    entries = CACHE.entries()
    by_key = {entry.key: entry for entry in entries}
    in_use = {
        (root, by_key[key].wheel.name, by_key[key].variant)
        for key, roots in CACHE.users().items()
        for root in roots
        if key in by_key and project_named(by_key[key].wheel.name)
    }
    branches: dict[str, list[str]] = {}
    for root, name, variant in sorted(in_use):
        git = Git(Path(root), env={"GIT_ALLOW_PROTOCOL": "none"})
        builds = [entry for entry in entries if entry.wheel.name == name and entry.variant == variant]
        served: set[str] = set()
        for build in sorted(builds, key=lambda entry: build_order(entry.wheel.version), reverse=True):
            git_version = build.version_value("git_version") or ""
            commit = re.fullmatch(SHA, git_version) and CACHE.source_commit(git_version.lower())
            names = commit and git.ask(
                "for-each-ref", "--format=%(refname:lstrip=2)", "--contains", commit, "refs/heads"
            )
            new = set((names or "").split()) - served
            served |= new
            for entry in entries:  # with the companions of that day
                is_of_that_day = entry.wheel.date and (entry.wheel.date, entry.variant) == (build.wheel.date, variant)
                if new and (entry is build or is_of_that_day):
                    branches.setdefault(entry.key, []).extend(sorted(new))
    return branches


def prune_to_limit(size_limit: float) -> None:
    try:
        with log.step_if_slow("Pruning", "the cache"):
            dropped = CACHE.prune(size_limit, entries_of_branches, everything=False)
    except NewerFormat as error:  # we cannot tell what that tree claims
        log.debug(f"not pruning: {error}")
        return
    if dropped:
        log.say("Pruned", f"{plural(len(dropped), 'unused wheel')}, to keep the cache within its size")


# ---- Giving a tree a build -----------------------------------------------------------


def _require_usable_venv(workspace: Workspace, options: Options) -> None:
    """Refuse a folder that we can neither use nor replace."""
    venv = workspace.venv
    if not venv.exists:
        if (venv.path / "conda-meta").is_dir():
            raise Error(
                f"{venv.path} is a conda environment, and nightly.py needs a venv",
                f"Leave out -p, and give --python {venv.python} to make one with that interpreter.",
            )
        is_empty_folder = venv.path.is_dir() and not os.listdir(venv.path)
        if lexists(venv.path) and not is_empty_folder:
            raise Error(f"{venv.path} exists and is not a venv", "Choose another folder with -p, or move this one.")
    elif options.setup.fresh:
        venv.require_deletable(workspace.tree)
        if not (options.yes or options.dry_run or confirm(f"Delete and rebuild the venv {venv.path}?")):
            raise Error(f"--fresh would delete the venv {venv.path}", "Add -y to agree to that.")
    elif fault := workspace.venv_fault():
        raise Error(f"the venv {venv.path} {fault}", "Add --fresh to rebuild it, or choose another with -p.")


def recovered_workspace(tree: Tree, options: Options) -> Workspace:
    """Return the workspace, once any other run has ended or has been undone. It takes no lock otherwise."""
    if options.may_wait and tree.has_open_journal():
        with Workspace.locked(tree) as workspace:
            return workspace
    return Workspace.of(tree)


class Update(NamedTuple):
    """A command that gives a tree a build. Commands differ only in the build and the move that they pass."""

    options: Options
    workspace: Workspace
    sources: Sources
    search: BuildSearch

    @staticmethod
    @contextmanager
    def start(tree: Tree, options: Options) -> Iterator[Update]:
        """Lock the workspace, and refuse what cannot work before anything is downloaded. Prune the cache afterwards."""
        size_limit = CACHE.size_limit
        require_command(tree, options.command)
        salvage = options.setup.repair
        with Workspace.locked(tree, options.venv_path, options.dry_run, options.may_wait, salvage) as workspace:
            if options.setup.by_hook or options.command == "rollback":
                options = options.with_setup(use_venv=bool(workspace.receipt.venv))
            sources = options.open_sources(workspace)
            try:
                search = options.start_search(workspace, sources, options.setup.use_venv)
                if options.setup.use_venv:
                    _require_usable_venv(workspace, options)
                yield Update(options, workspace, sources, search)
            finally:
                sources.fetcher.close()
                remove_undo_folder(tree.unpacked_dir)
        if not options.dry_run:
            prune_to_limit(size_limit)
        if not options.dry_run and options.may_wait:
            Hooks(tree).update()

    def plan(self, cached: CachedBuild, move: Move | None = None) -> Plan:
        workspace = self.workspace
        selection = self.search.selection
        target = Target.resolve(self.search, cached)
        setup = self.options.setup
        if workspace.receipt_is_damaged:  # without it, our own files look like obstacles
            setup = setup._replace(force=True)
        if setup.rolling_back or selection.day or selection.wheel_version or selection.wheel:
            setup = setup._replace(is_pinned=True)
        commit = workspace.head.commit
        if move:
            commit = move.after.commit
        if is_review(workspace.git, commit, cached.build.commit):
            log.say("Skipping", "the import check and the pull request's own tools, which would run its code")
            commit = cached.build.commit
            setup = setup._replace(verify=False)
            move = move and move._replace(is_review=True)
        if setup.dev_tools and setup.use_venv:
            target = target.with_tools(workspace, commit)
        with log.step_if_slow("Checking", "the files in the tree and in the venv"):
            return Plan.make(workspace, target, setup, self.sources.pip_settings, move)

    def with_setup(self, **changes: Any) -> Update:
        return self._replace(options=self.options.with_setup(**changes))

    def apply(self, plan: Plan) -> Workspace:
        return apply(self.workspace, plan, self.sources)

    def _finish_after_git(self, workspace: Workspace, cached: CachedBuild) -> Workspace:
        """Plan and apply what depends on the result of git's own merge or rebase.

        That is a separate change, because git's result is not rolled back.
        """
        workspace.write_import_notes(unbuilt=())
        workspace.tree.require_no_conflicts()
        update = Update(
            self.options.with_setup(fresh=False), workspace, self.sources, self.search._replace(workspace=workspace)
        )
        try:
            return update.apply(update.plan(cached))
        except UnusableBuild as error:
            raise Error(
                str(error), f"git has finished, and its result was kept. To go back, run `{PROGRAM} rollback`."
            ) from None

    def carry_out(self, cached: CachedBuild, move: Move | None = None) -> None:
        """Make the change, or only show it, and say how things stand."""
        before = self.workspace
        plan = self.plan(cached, move)
        if self.search.selection.variant:
            _warn_of_hardware(cached.build)
        elif not self.search.selection.auto and not plan.setup.rolling_back:
            _warn_of_new_variant(before, cached.build)
        if self.options.dry_run:
            cached.wait()
            show_plan(before, plan)
            return
        try:
            after = self.apply(plan)
        except ImportFailure as error:
            if advice := wheel_source_of(before.project).import_advice(self.search, cached.build):
                error.remedy = f"{advice}\n{error.remedy}"
            raise
        if move and move.in_place:
            after = self._finish_after_git(after, cached)
        if move:
            before.tree.suggest_fetching(cached.build)
        changed = plan.has_changes or after.receipt.build != before.receipt.build
        status = Status.read(after, check_files=False)
        after.write_import_notes(status.sources.unbuilt)
        _report_update(status, cached.build, changed, self.options)


def require_command(tree: Tree, command: str) -> None:
    """Refuse a command that belongs to another kind of project."""
    titles = [project.title for project in PROJECTS if command in project.commands]
    if titles and command not in tree.project.commands:
        raise Error(
            f"{command} needs a checkout of {' or '.join(titles)}, and {tree.root} is not one",
            f"Here, use {' or '.join(tree.project.commands)}.",
        )


# ---- Reporting a change --------------------------------------------------------------


def _warn_of_hardware(build: Build) -> None:
    variant = Variant.parse(build.variant)
    if not variant or variant.family != "cuda" or not variant.is_exact:
        return
    if objection := Hardware.detect().objection_to(variant):
        log.warn(f"{objection}; --auto picks a build that this machine can run")


def _warn_of_new_variant(workspace: Workspace, build: Build) -> None:
    last = workspace.receipt.last_build
    # A plain `cuda` is a release that has no flavours.
    if last and last.variant != build.variant and "cuda" not in (last.variant, build.variant):
        log.warn(f"this build is {build.variant}, where the last one was {last.variant}")


def _warn_of_dependent_checkouts(workspace: Workspace, build: Build) -> None:
    """Warn of checkouts in the same venv that are built against this one, and have yet to follow it."""
    name = workspace.project.name
    for dist in workspace.venv.checkouts().values():
        project = project_named(dist.name)
        if project is None or project.built_against != name or was_built_for(dist, name, build.version):
            continue
        command = "sync"  # as `pull` never goes back
        if build_order(dist.version)[0] < build_order(build.version)[0]:  # by date alone
            command = "pull"
        advice = f"run `{PROGRAM} {command}` in {dist.editable_source}"
        log.warn(f"{dist.name} in this venv goes with another {name}: {advice}")


def show_plan(workspace: Workspace, plan: Plan) -> None:
    rows = list(plan.describe(workspace.project))
    build = None
    subject = "cleaning"
    if plan.target:
        build = plan.target.cached.as_stored()
        subject = f"{workspace.project.name} {build.version} ({build.commit[:12]})"
    if log.wants_json:
        sentences = [redact(f"{verb} {text}") for verb, text in rows]
        log.json_object(**Status.read(workspace).as_json(), changed=False, planned=build_json(build), plan=sentences)
    elif rows:
        log.result(f"Dry run for {subject}: this would be done.")
        log.table(rows)
    else:
        log.result(f"Dry run for {subject}: nothing to do.")


def _report_update(status: Status, build: Build, changed: bool, options: Options) -> None:
    workspace = status.workspace
    is_silent = log.is_quiet and options.command == "pull" and not changed and not status.problems  # for cron
    if not is_silent:
        status.warn_of_source(build)
        _warn_of_dependent_checkouts(workspace, build)
    if not options.setup.use_venv:
        venv = ""
        next_step = ("install", shlex.join(["pip", "install", "-e", str(workspace.tree.source)]))
    else:
        venv = str(workspace.venv.path)
        next_step = ("activate", workspace.venv.activation_command())
    outputs = {
        "version": build.version,
        "commit": build.commit,
        "venv": venv,
        "changed": json.dumps(changed),
        "native_changes": json.dumps(status.sources.paths),
    }
    log.write_step_outputs(outputs)
    if log.wants_json:
        log.json_object(**status.as_json(), changed=changed)
        return
    if is_silent:
        return
    if status.problems:
        log.result("Done, but the tree has problems.")
    elif changed:
        log.result("Ready.")
    else:
        log.result("Already up to date.")
    log.table([*status.describe(), *status.describe_problems(), next_step])


# ======================================================================================
# checkout
# ======================================================================================

# ---- Pull requests -------------------------------------------------------------------

# A pull request's commits are rebased under a committer of their own, which tells them from
# the user's later. The dates are the author's, so the same push gives the same commits again.
_PULL_REQUEST_FLAGS = ("--force-rebase", "--committer-date-is-author-date", "--no-gpg-sign")


class _PullRequest(NamedTuple):
    number: int
    branch: str  # ours for it

    @property
    def committer(self) -> str:
        return REVIEW_COMMITTER.format(number=self.number)

    @property
    def _identity(self) -> dict[str, str]:
        return {"GIT_COMMITTER_NAME": "nightly.py", "GIT_COMMITTER_EMAIL": self.committer}

    def _last_commit_on_branch(self, upstream: Upstream, tip: str) -> str:
        by_us = ("--fixed-strings", f"--committer=<{self.committer}>")
        commit = upstream.git.run("rev-list", "--max-count=1", *by_us, tip, "--not", upstream.main, "--")
        if not commit:
            raise Error(
                f"the branch {self.branch} exists, and is not from pull request {self.number}, or was rebased since",
                "Choose another name with -b.",
            )
        return commit

    def _squashed(self, git: Git, base: str, tip: str) -> str:
        """Return one commit with the pull request's whole change. Its merge commits may hold edits, as ghstack's do."""
        name, email, moment = git.run("log", "-1", "--format=%an%n%ae%n%aI", tip, "--").split("\n")
        author = {"GIT_AUTHOR_NAME": name, "GIT_AUTHOR_EMAIL": email, "GIT_AUTHOR_DATE": moment}
        return git.but_with(env={**author, **self._identity}).squash(base, tip, f"Pull request {self.number}")

    def _rebased(self, upstream: Upstream, onto: str) -> str:
        git = upstream.git
        head = upstream.pull_request(self.number)
        remedy = (
            f"To read it as it stands, run `git switch --detach {head[:12]}`. "
            f"`{PROGRAM} sync` then gets the binaries, and runs its code."
        )
        if release := upstream.release_under(head):
            raise Error(f"pull request {self.number} is against {release}, and the build is not", remedy)
        upstream.tree.require_shared_history(head, upstream.main)
        base = git.run("merge-base", head, upstream.main)
        if base == head and not upstream.is_ancestor(head, onto):
            raise Error(f"pull request {self.number} was merged after the build, and its start is not known", remedy)
        tip = head
        if git.run("rev-list", "--merges", f"{base}..{head}", "--"):
            tip = self._squashed(git, base, head)
        move = Move(Head(None, onto), ["rebase", *_PULL_REQUEST_FLAGS], onto)
        if not upstream.is_ancestor(base, onto):
            move = move._replace(since=base)
        try:
            with TrialMerge.start(upstream.tree, Head(None, tip), self._identity) as trial:
                return trial.rebase(move).after.commit
        except (Conflict, LossyRebase) as error:
            cause = f"pull request {self.number} does not apply to the build: {error}"
            raise Conflict(cause, remedy, error.paths) from None

    def _with_users_commits(self, upstream: Upstream, tip: str, onto: str) -> str:
        since = self._last_commit_on_branch(upstream, tip)
        if since == onto:
            return tip
        if since == tip:
            return onto
        try:
            with TrialMerge.start(upstream.tree, Head(None, tip)) as trial:
                return trial.rebase(Move(Head(None, onto), ["rebase"], onto, since)).after.commit
        except (Conflict, LossyRebase) as conflict:
            raise Conflict(
                f"your commits on {self.branch} do not apply to the new push: {conflict}",
                "Take it on another branch with -b NAME.",
                conflict.paths,
            ) from None

    def move(self, upstream: Upstream, head: Head, built: str) -> Move:
        """Return the move to a branch with the pull request's commits on the build's, and any of the user's on top."""
        with log.step("Rebasing", f"pull request {self.number} onto {built[:12]}"):
            commit = self._rebased(upstream, built)
            if commit == built:
                log.warn(f"the build has all of pull request {self.number} already")
            tip = upstream.git.branch_tip(self.branch)
            if tip is None:
                return Move(Head(self.branch, commit), creates_branch=True)
            commit = self._with_users_commits(upstream, tip, onto=commit)
        if head.branch == self.branch or commit == tip:
            return Move(Head(self.branch, commit))
        return Move(Head(self.branch, commit), branches={self.branch: BranchMove(tip, commit)})


# ---- The command ---------------------------------------------------------------------


def _add_checkout_flags(flags: Flags) -> None:
    flags.add("-b", "--branch", help="create this branch there (default: detach)")
    flags.add(
        "--pr",
        type=partial(positive_argument, int, r"\s*#?[0-9]{1,9}\s*", "the number of a pull request"),
        metavar="N",
        help="put that pull request's commits on top (default branch: pr-N)",
    )
    flags.add_autostash_flag()
    flags.add_flags_with_manifest()


def _require_new_branch(git: Git, branch: str) -> None:
    # Git would read a leading dash as an option. Its answer is compared, since it expands `@{-1}`.
    if branch == "@" or branch.startswith("-") or git.ask("check-ref-format", "--branch", branch) != branch:
        raise Error(f"{branch!r} is not a valid branch name", "Choose another after -b.")
    for other in git.branch_tips():
        if other == branch:
            raise Error(
                f"the branch {branch} exists already",
                f"Choose another name, or switch to it and run `{PROGRAM} pull`.",
            )
        if other.startswith(f"{branch}/") or branch.startswith(f"{other}/"):
            raise Error(
                f"git cannot have both {branch} and the existing branch {other}",
                "Choose another name after -b.",
            )


def _refuse_to_leave_commits_behind(workspace: Workspace, destination: str) -> None:
    """Refuse to leave a detached HEAD whose commits would be left on no branch."""
    if workspace.head.branch:
        return
    known = ["--branches", "--tags", "--remotes", destination]
    known += [build.commit for build in workspace.receipt.builds]
    if workspace.git.has_commits_beyond(["HEAD"], known):
        raise Error(
            f"HEAD is {workspace.head}, with commits that are on no branch",
            "Keep them with `git branch NAME`, or add --force to leave them behind.",
        )


@subcommand(
    "checkout", _add_checkout_flags, "switch to a build's commit, and get its binaries and a venv", "-b my-fix --cuda"
)
def _checkout(options: Options, branch: str | None = None, pr: int | None = None) -> None:
    tree = options.find_tree_and_open_log()
    with Update.start(tree, options) as update:
        workspace = update.workspace
        upstream = update.sources.upstream
        tree.require_movable(options.autostash)
        pull_request = None
        if pr is not None:
            branch = branch or f"pr-{pr}"
            pull_request = _PullRequest(pr, branch)
        if branch is not None and not (pull_request and branch in tree.git.branch_tips()):
            _require_new_branch(tree.git, branch)
        cached = choose_nightly(update.search, newest_usable)
        commit = cached.build.commit
        upstream.fetch(commit)
        if not options.setup.force:
            _refuse_to_leave_commits_behind(workspace, commit)
        move = Move(Head(branch, commit), creates_branch=branch is not None)
        if pull_request:
            move = pull_request.move(upstream, workspace.head, commit)
        if move.after == workspace.head:
            update.carry_out(cached)
        else:
            update.carry_out(cached, work_out_move(tree, workspace.head, move, options.autostash))


# ======================================================================================
# pull
# ======================================================================================


def _add_pull_flags(flags: Flags) -> None:
    flags.add_switch("--rebase", help="rebase instead of merging (default: as `git pull` would)")
    flags.add_negation("rebase", help="merge, whatever git's settings say")
    flags.add_autostash_flag()
    flags.add_negation("autostash", help="refuse uncommitted work, whatever git's settings say")
    flags.add_switch("--restack", help="rebase only your own commits onto the build, also if that is backwards")
    flags.add_switch("--keep-conflicts", help="let git stop at a conflict, for you to resolve")
    flags.add_checkout_pull_sync_flags()


def _method_of_pull(workspace: Workspace, rebase: bool | None) -> list[str]:
    """Return the git command that `git pull` would run, given the flags and the config."""
    if rebase is None:
        setting = workspace.git.first_setting(f"branch.{workspace.head.branch}.rebase", "pull.rebase")
        if setting in ("merges", "m"):
            return ["rebase", "--rebase-merges"]
        rebase = setting not in (None, "false")
    if rebase:
        return ["rebase"]
    return ["merge"]


def _newest_without_downgrade(search: BuildSearch, candidates: Candidates) -> Wheel:
    """Return the newest build, or the present one if the tree is ahead of the index."""
    wheel = newest_usable(search, candidates)
    last = search.workspace.receipt.build
    if not last or last.main_wheel.variant != wheel.variant:
        return wheel
    if newest_first([wheel.version, last.version])[0] == wheel.version or not search.python.best_wheels(last.wheels):
        return wheel
    if not search.workspace.git.is_ancestor(last.commit, "HEAD"):
        return wheel
    log.warn(f"the newest build on the index is {wheel.version}; keeping {last.version}, as pull never downgrades")
    return last.main_wheel


def _upstream_part_to_drop(workspace: Workspace, upstream: Upstream, built: str) -> str | None:
    """Return the last commit that the branch has from upstream, if --restack has to leave it behind."""
    tree = workspace.tree
    if tree.is_upstream(upstream.remote):
        tree.require_shared_history("HEAD", upstream.main)
    else:
        log.warn(f"{upstream.remote.name} may be a fork, so what only its main branch has counts as yours")
    commit = tree.last_upstream_commit(built, workspace.head.commit)
    if upstream.is_ancestor(commit, built):
        return None
    return commit


def _refuse_downgrade(workspace: Workspace, upstream: Upstream, build: Build) -> None:
    """Refuse if the branch has source that the present binaries reflect, and the new ones would not."""
    last = workspace.receipt.build
    if not last or last.commit == build.commit:
        return
    reflected: str | None = last.commit
    if not upstream.is_ancestor(last.commit, workspace.head.commit):
        reflected = workspace.git.merge_base("HEAD", last.commit)
    if reflected and reflected != build.commit and upstream.is_ancestor(build.commit, reflected):
        raise Error(
            f"{build.version} is older than {last.version} and than this branch, and pull never downgrades",
            "To go back, use `checkout`; to change only the binaries, `sync` with a --date.",
        )


def _refuse_to_merge_another_series(workspace: Workspace, sources: Sources, wheel: Wheel) -> None:
    series = Series.of_checkout(workspace)
    if series is None:
        return
    if series.is_release and not series.wheels_among([wheel]):
        raise Error(
            f"HEAD is on the release {series.version}, and {wheel.version} would bring another branch into it",
            series.release_advice(sources, wheel.variant),
        )
    # A fork's release branch, which AMD builds every night, can look like the main branch.
    may_be_own = wheel.date and series_of(wheel.version) == series_of(series.version)
    if not series.is_release and not is_prerelease(wheel.version) and not may_be_own:
        raise Error(
            f"HEAD is at {series.version}, and {wheel.version} would bring a release branch into it",
            f"Choose another index or Python, or start a branch at that build with `{PROGRAM} checkout`.",
        )


@subcommand("pull", _add_pull_flags, "merge or rebase onto the newest build's commit, and get its binaries", "--rebase")
def _pull(options: Options, rebase: bool | None = None, restack: bool = False, keep_conflicts: bool = False) -> None:
    if restack and rebase is False:
        raise UsageError("--restack is a rebase", "Leave out --no-rebase.")
    tree = options.find_tree_and_open_log()
    with Update.start(tree, options) as update:
        workspace = update.workspace
        upstream = update.sources.upstream
        method = _method_of_pull(workspace, restack or rebase)
        autostash = options.autostash
        if autostash is None:
            autostash = tree.git.first_setting("pull.autoStash", f"{method[0]}.autoStash") == "true"
        tree.require_movable(autostash)
        cached = choose_nightly(update.search, _newest_without_downgrade)
        commit = cached.build.commit
        upstream.fetch(commit)
        since = None
        if restack:
            since = _upstream_part_to_drop(workspace, upstream, commit)
        if not since and upstream.is_ancestor(commit, workspace.head.commit):
            _refuse_downgrade(workspace, upstream, cached.build)
            update.carry_out(cached)
            return
        if not options.selection.wheel and not options.selection.wheel_version:
            _refuse_to_merge_another_series(workspace, update.sources, cached.build.main_wheel)
        tree.require_shared_history("HEAD", commit)
        move = Move(Head(workspace.head.branch, commit), method, onto=commit, since=since)
        try:
            move = work_out_move(tree, workspace.head, move, autostash, keep_conflicts)
        except Conflict as conflict:
            conflict.remedy = "Add --keep-conflicts to have git stop there, so that you can resolve it."
            raise
        update.carry_out(cached, move)


# ======================================================================================
# sync and prep-editable
# ======================================================================================


def _add_prep_editable_flags(flags: Flags) -> None:
    flags.add_numbered_variant("cuda", "12 or 13", metavar="12|13", help="the flavour")
    flags.add_negation("install", dest="use_venv", help="only prepare the files, for `pip install -e`")
    flags.add("--editable-version", type=version_argument, metavar="V", help="what VERSION.EDITABLE says")
    flags.add_change_flags()
    flags.add_pin_flags()
    flags.add_index_flags()
    flags.add_venv_flags()


@subcommand("prep-editable", _add_prep_editable_flags, "make CUTLASS's CuTeDSL importable from source", "--cuda 13")
@subcommand(
    "sync", Flags.add_flags_with_manifest, "get the binaries for the commit you are on, without moving HEAD", "--auto"
)
def _sync(options: Options) -> None:
    tree = options.find_tree_and_open_log()
    with Update.start(tree, options.with_setup(repair=True)) as update:
        update.carry_out(wheel_source_of(tree.project).build_for_head(update.search))


# ======================================================================================
# rollback
# ======================================================================================


def _add_rollback_flags(flags: Flags) -> None:
    flags.add_autostash_flag()
    flags.add_change_flags()
    flags.add_source_flags()
    flags.add_installer_flags()


def _rollback_advice(build: Build) -> str:
    pin = shlex.join(build.pin_flags())
    return (
        "Nothing was changed. You can:"
        f"\n  take only the old binaries:   {PROGRAM} sync {pin}"
        f"\n  start a branch at that build: {PROGRAM} checkout -b NAME {pin}"
    )


def _refuse_after_users_own_update(workspace: Workspace) -> None:
    """Refuse a rollback if a hook brought the newer build, after a merge or a rebase that the user made with git."""
    receipt = workspace.receipt
    last = receipt.previous
    if not receipt.build or not last or not last.by_hook:
        return
    if receipt.before_hooks and workspace.head in (receipt.before_hooks.before, receipt.before_hooks.after):
        return
    if build_order(last.build.version) < build_order(receipt.build.version):
        raise Error(
            f"you came to {receipt.build.version} with git, and rollback undoes only what nightly.py did",
            _rollback_advice(last.build),
        )


def _later_work_error(workspace: Workspace, previous: PastChange) -> Error:
    after = previous.after
    advice = _rollback_advice(previous.build)
    if workspace.head.branch == after.branch and workspace.git.is_ancestor(after.commit, "HEAD"):
        rebase = f"git rebase --onto {previous.before.commit[:12]} {after.commit[:12]}"
        advice += f"\n  move your commits back:       {rebase} && {PROGRAM} sync"
    return Error(
        f"you have committed or switched since the last change ({after}), and a rollback would drop that", advice
    )


def _move_back(workspace: Workspace, previous: PastChange, options: Options) -> Move | None:
    """Return the move that undoes the last change's move. Refuse if that would drop later work."""
    before = previous.before
    after = previous.after
    if before in (after, workspace.head):
        return None
    workspace.tree.require_movable(options.autostash)
    if workspace.head != after:
        raise _later_work_error(workspace, previous)
    move = Move(before, branches=reversed_moves(previous.branches))
    if previous.created_branch:
        move = move._replace(delete_branch=after.branch)
    if not before.branch or before.branch == after.branch:
        return move
    tip = workspace.git.branch_tip(before.branch)
    if tip is None:
        return move._replace(creates_branch=True)
    if tip != before.commit:
        log.warn(f"{before.branch} has moved on since, and stays as it is; detaching where it was")
    elif before.branch in workspace.tree.branches_of_other_worktrees():
        log.warn(f"another worktree is on {before.branch} now; detaching at its commit")
    else:
        return move
    return move._replace(after=Head(None, before.commit))


@subcommand("rollback", _add_rollback_flags, "return to the previous build", "--offline")
def _rollback(options: Options) -> None:
    tree = options.find_tree_and_open_log()
    with Update.start(tree, options) as update:
        workspace = update.workspace
        _refuse_after_users_own_update(workspace)
        previous = workspace.receipt.users_last_change
        if not previous:
            raise Error("there is no earlier build to roll back to", f"`{PROGRAM} clean` takes the present one away.")
        move = _move_back(workspace, previous, options)
        if move:
            move = work_out_move(tree, workspace.head, move, options.autostash)
        build = previous.build
        # One that has a checkout in the venv by now needs no wheel.
        companions = [wheel for wheel in build.companions if wheel.name not in update.search.editables]
        build = build._replace(companions=tuple(companions))
        log.say("Selected", f"{tree.project.name} {build.version}")
        update.search.python.require_wheel(f"the earlier build, {build.version},", build.wheels)
        update = update.with_setup(rolling_back=previous, dev_tools=False)
        update.carry_out(update.sources.fetcher.fetch_build(build), move)


# ======================================================================================
# status and list
# ======================================================================================

# ---- status --------------------------------------------------------------------------


def _add_status_flags(flags: Flags) -> None:
    flags.add_switch(
        "--check",
        help="also compare content and import it; exit 1 on a problem, or a native change that is not live",
    )
    flags.add_base_flag()


@subcommand("status", _add_status_flags, "show the build in place, and what is wrong", "--check")
def _show_status(options: Options, check: bool = False, base: str | None = None) -> int:
    workspace = Workspace.of(options.find_tree(), salvage=True)
    if base is not None:
        base = workspace.git.merge_base_with(base)
    with log.step_if_slow("Checking", "the tree and the venv"):
        status = Status.read(workspace, thorough=check, base=base)
    log.write_step_outputs({"native_changes": json.dumps(status.sources.paths)})
    if log.wants_json:
        log.json_object(**status.as_json())
    else:
        log.table(status.describe())
        log.table(status.describe_native_changes())
        log.table(status.describe_problems())
    if check and not status.passes_check:
        return 1
    return 0


# ---- list ----------------------------------------------------------------------------


def _add_list_flags(flags: Flags) -> None:
    flags.add_variant_flags()
    flags.add_source_flags()
    group = flags.group("venv")
    group.add_python_flag()
    group.add_prefix_flag()


def _wheel_json(wheel: Wheel, entries: Sequence[Entry], in_place: Build | None) -> Json:
    variant = None
    if wheel.date or local_part(wheel.version):
        variant = str(wheel.variant or CPU)
    return {
        "version": wheel.version,
        "date": wheel.date and wheel.date.isoformat(),
        "variant": variant,
        "url": public_url(wheel.url),
        "cached": any(entry.wheel.is_same_as(wheel) for entry in entries),
        "in_place": in_place is not None and in_place.main_wheel.is_same_as(wheel),
    }


@subcommand("list", _add_list_flags, "show the builds on the index", "--cuda 13.0")
def _list_builds(options: Options) -> None:
    workspace = Workspace.of(options.find_tree(), options.venv_path)
    sources = options.open_sources(workspace)
    search = options.start_search(workspace, sources, uses_venv=False)
    wheels = wheel_source_of(workspace.project).available_wheels(search)
    entries = CACHE.entries_of(workspace.project.name)
    rows = [_wheel_json(wheel, entries, workspace.receipt.build) for wheel in wheels]
    if log.wants_json:
        log.json(rows)
        return
    width = max(len(wheel.version) for wheel in wheels)
    for row in rows:
        marks = [key.replace("_", " ") for key in ("in_place", "cached") if row[key]]
        line = f"{row['date'] or '-':10}  {row['version']:{width}}  {', '.join(marks)}"
        log.result(line.rstrip())


# ======================================================================================
# build
# ======================================================================================


def _add_build_flags(flags: Flags) -> None:
    count = partial(positive_argument, int, "[1-9][0-9]{0,8}", "a positive number")
    flags.add_switch("--debug", help="compile with -O0 -g, for a debugger")
    flags.add("-j", "--jobs", type=count, metavar="N", help="run that many compilers at once (MAX_JOBS)")
    flags.add(
        "--max-files",
        type=count,
        metavar="N",
        help=f"compile up to that many files that you have not changed (default: {DEFAULT_FILE_LIMIT})",
    )
    flags.add_switch("--compile-commands", help=f"only write {COMPILE_COMMANDS}, for clangd and clang-tidy")
    flags.add_base_flag()


def compile_edits(workspace: Workspace, sources: NativeSources, jobs: int | None = None) -> Workspace:
    """Build in a workspace that is locked, and say once what the result does not show."""
    after = NativeBuild(workspace, jobs).run(sources)
    old = workspace.receipt.overlay
    new = after.receipt.overlay
    if unused := [path for path in new.unused if path not in old.unused]:
        log.say("Note", f"no library of this build depends on your changes to {listed(unused)}")
    headers = [path for path in new.sources if path not in old.sources and not path.endswith(COMPILED_SUFFIXES)]
    shipped = [path for path in headers if set(after.project.placed_copies_of(path)) & after.receipt.files.keys()]
    dists = after.venv.dists_by_name()
    if shipped and (companions := [name for name in after.project.companions if name in dists]):
        log.warn(f"{listed(companions)} in the venv was compiled against the old {listed(shipped, 3)}")
    return after


def _report_build(status: Status, changed: bool) -> None:
    if build := status.workspace.receipt.build:
        status.warn_of_source(build)
    if log.wants_json:
        log.json_object(**status.as_json(), changed=changed)
        return
    if not status.sources.live:
        log.result("You have changed no native source of this build, so an import runs the build's own code.")
    elif changed:
        log.result("Ready.")
    else:
        log.result("Already up to date.")
    log.table(status.describe_native_changes())
    log.table(status.describe_problems())


@subcommand(
    "build", _add_build_flags, "compile the C++ and CUDA files that you have changed, and make them run", "--debug"
)
def _build_sources(
    options: Options,
    debug: bool = False,
    jobs: int | None = None,
    max_files: int = DEFAULT_FILE_LIMIT,
    compile_commands: bool = False,
    base: str | None = None,
) -> None:
    tree = options.find_tree_and_open_log()
    workspace = recovered_workspace(tree, options)
    build = NativeBuild(workspace).build
    if base is not None:
        base = tree.git.merge_base_with(base)
    BuildOptions(debug, base, build.commit, max_files).remember(tree)
    if variable(CALLED_FROM_OUR_GIT):
        raise InUse(f"another run is using {tree.root}")
    _, sources = make_binaries_fit(options, workspace, build)
    with Workspace.locked(tree) as workspace:
        if compile_commands:
            count = NativeBuild(workspace).write_compile_commands()
            if log.wants_json:
                log.json_object(path=str(tree.root / COMPILE_COMMANDS), sources=count)
            else:
                log.result(f"Wrote {COMPILE_COMMANDS}, for {plural(count, 'source')}.")
            return
        after = compile_edits(workspace, sources, jobs)
    status = Status.read(after, check_files=False, base=base)
    after.write_import_notes(status.sources.unbuilt)
    _report_build(status, after.receipt.files != workspace.receipt.files)


# ======================================================================================
# run and hooks
# ======================================================================================

# ---- Following HEAD ------------------------------------------------------------------


def _problems_with_files(workspace: Workspace, changes: NativeChanges) -> list[str]:
    return [
        *file_problems(workspace.without_headers(), compare_content=False),
        *outdated_copy_problems(workspace, changes),
    ]


def _suits_files_better(workspace: Workspace, present: Build, other: Build) -> bool:
    """Return whether `run` should keep the present build, although HEAD goes with the other."""
    receipt = workspace.receipt
    tree = workspace.tree
    if present.has_binaries_of(other):
        return False
    if receipt.is_pinned and receipt.head:
        was_passed_over = receipt.head == workspace.head.commit or tree.git.is_ancestor(other.commit, receipt.head)
        if was_passed_over and tree.git.is_ancestor(receipt.head, "HEAD"):
            return True
    # After `git reset --soft`, the files are those of a later commit than HEAD.
    is_newer = tree.git.is_ancestor(other.commit, present.commit)
    return is_newer and len(tree.native_changes(present.commit)) < len(tree.native_changes(other.commit))


def _follow_head(options: Options, tree: Tree, for_run: bool, repair: bool) -> Workspace:
    """Give the tree the cached build that belongs with HEAD. Return the workspace as it is then."""
    options = options._replace(sources=SourceOptions(offline=True))
    with log.quietly(), Update.start(tree, options.with_setup(verify=False, dev_tools=False, by_hook=True)) as update:
        workspace = update.workspace
        last = workspace.receipt.build
        if not last:
            return workspace
        cached = wheel_source_of(tree.project).build_for_head(update.search)
        update.sources.upstream.fetch(cached.build.commit)
        if for_run and _suits_files_better(workspace, last, cached.build):
            cached = update.sources.fetcher.fetch_build(last)
            update = update.with_setup(is_pinned=workspace.receipt.is_pinned)
        if not repair and cached.build.has_binaries_of(last):
            return workspace
        options.open_log(tree.root / OUR_FOLDER)
        return update.apply(update.plan(cached))


def _news_of_move(before: Build, build: Build, sources: NativeSources) -> list[str]:
    news = []
    if build.version != before.version:
        news.append(f"now on {build.main_wheel.name} {build.version}")
    return [*news, *sources.warnings(build)]


def _problems_for_run(workspace: Workspace, build: Build, sources: NativeSources) -> list[str]:
    """Return the reasons why a command would not get this tree's package, with the binaries that fit its files."""
    venv = workspace.venv
    problems = _problems_with_files(workspace, sources.changes)
    if workspace.receipt.venv:
        problems += venv_problems(workspace, build, compare_content=False)
        if not all((venv.path / path).exists() for path in import_hook_paths(workspace.project, venv.relative_site)):
            problems.append(f"The venv lacks the import hook: {repair_advice(workspace)}.")
    return problems


def make_binaries_fit(options: Options, workspace: Workspace, build: Build) -> tuple[Workspace, NativeSources]:
    """Check the tree and its venv, and repair what needs no network. Refuse if that is not enough."""
    tree = workspace.tree
    owner = workspace.venv.checkouts().get(tree.project.name)
    if owner and not workspace.is_own_registration(owner):
        raise Error(
            f"the venv {workspace.venv.path} now has the {owner.name} of {owner.editable_source}",
            f"To take it back, {tree.project.sync_advice()}. With -p, that makes another venv.",
        )
    sources = NativeSources.read(workspace, build)
    problems = _problems_for_run(workspace, build, sources)
    has_moved = workspace.receipt.head != workspace.head.commit
    if not (problems or has_moved or sources.upstream):
        return workspace, sources
    dists = workspace.venv.dists()
    try:
        with point_of_no_return:
            after = _follow_head(options, tree, for_run=True, repair=bool(problems))
    except Error as error:
        cause = f"cannot get the binaries and the requirements for this commit from the cache: {error}"
        raise Error("\n".join([cause, *problems]), f"To download them, {tree.project.sync_advice()}.") from None
    new_build = after.receipt.build or build
    if problems or after.receipt != workspace.receipt:
        sources = NativeSources.read(after, new_build)
        if problems := _problems_for_run(after, new_build, sources):
            raise Error("this tree does not have its build as it should:" + indented("\n".join(problems)))
    news = _news_of_move(build, new_build, NativeSources(upstream=sources.upstream))
    if new_build == build:
        news += [f"put back {dist}, as the build requires" for dist in after.venv.dists() if dist not in dists]
    for text in news:
        log.say("Note", text)
    return after, sources


# ---- run -----------------------------------------------------------------------------

_PYTHON_PROGRAM = r"python[0-9.]*t?"
_PYTHON_OF_SCRIPT = r"""(?x)
    \#! ( .*?                            # on the first line
         | /bin/sh \n '''exec .*?        # as installers write a long path
         | (?s: .*? ) \n exec \ .*? (?= [^\s"]* pyenv" )    # a shim of pyenv
    ) (?P<python> [^\s'"]* (python[0-9.]*t?|pyenv) ) (?= [\s'"] )
"""


class _NoSuchCommand(Error):
    exit_code = 127  # as in a shell


def _add_run_flags(flags: Flags) -> None:
    flags.add_switch("--no-build", help="do not compile your changed native sources first, as for a linter")


def _foreign_python_of(program: str, venv: Venv, path: str) -> str | None:
    """Return the Python that a program is, or would run on, unless that is the venv's."""
    start = decode_exactly(first_bytes(program))
    python = program
    if not re.fullmatch(_PYTHON_PROGRAM, Path(program).stem):
        match = re.match(_PYTHON_OF_SCRIPT, start)
        if not match or f"{venv.scripts}/python" in start:
            return None
        python = shutil.which(match["python"], path=path) or match["python"]
    if Path(python).parent.resolve() == venv.scripts:
        return None
    return python


def _prepare_to_run(options: Options, workspace: Workspace, no_build: bool = False) -> None:
    """See to it that the command gets this tree's package, with binaries that fit its files, or refuse."""
    tree = workspace.tree
    build = workspace.receipt.build
    if not build or workspace.has_local_build():  # after `clean`, too, the user may be compiling
        return
    workspace, sources = make_binaries_fit(options, workspace, build)
    workspace.write_import_notes(sources.unbuilt)
    if not sources.unbuilt or no_build:
        return
    options.open_log(tree.root / OUR_FOLDER)
    with Workspace.locked(tree) as workspace:
        try:
            workspace = compile_edits(workspace, sources)
        except Error as error:
            remedy = f"To run with the binaries as they are, use `{PROGRAM} run --no-build`."
            error.remedy = "\n".join(filter(None, [error.remedy, remedy]))
            raise
    workspace.write_import_notes(unbuilt=())
    assert workspace.receipt.build, "it has just been built against"
    if NativeSources.read(workspace, workspace.receipt.build).unbuilt:  # a file was saved meanwhile
        _prepare_to_run(options, workspace)


def _hand_over_to(command: list[str], env: Mapping[str, str], replace_process: bool) -> int:
    if replace_process and sys.platform != "win32":
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a program inherits that
            signal.signal(number, signal.SIG_DFL)
        os.execve(command[0], command, env)
    with on_signals(ignore_signal):  # a terminal sends them to the command too
        code = subprocess.call(command, env=env)
    if code < 0:
        return 128 - code
    return code


@subcommand(
    "run",
    _add_run_flags,
    "run a command in this tree's venv, with the binaries for HEAD",
    "-- pytest test/test_nn.py",
    usage="-- COMMAND...",
)
def _run_in_venv(options: Options, no_build: bool = False) -> int:
    tree = Tree.around(options.start_folder(), offline=True)
    workspace = recovered_workspace(tree, options)
    if not workspace.receipt.venv or not workspace.venv.exists:
        raise Error("this tree has no venv", f"To make one, {tree.project.sync_advice()}.")
    if fault := workspace.venv_fault():
        raise Error(f"the venv {workspace.venv.path} {fault}", f"To rebuild it, {repair_advice(workspace, '--fresh')}.")
    if not variable(CALLED_FROM_OUR_GIT):  # the run that has called the user's hook is changing the tree
        with point_of_no_return:
            _prepare_to_run(options, workspace, no_build)
    env = without_keys(os.environ, ["PYTHONHOME"]) | workspace.venv.activated()
    name, *arguments = options.child_command
    with ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        os.chdir(options.start_folder())
        program = shutil.which(name, path=env["PATH"])
        if program is None:
            raise _NoSuchCommand(
                f"found no program {name} in the venv or on PATH",
                "Check its name. A Python file needs `python` before it.",
            )
        if python := _foreign_python_of(program, workspace.venv, env["PATH"]):
            raise Error(
                f"{program} would run on {python}, and not on the venv's Python",
                f"Install it in the venv, as with `{PROGRAM} sync --with NAME`, or put `python` before it.",
            )
        return _hand_over_to([program, *arguments], env, replace_process=options.owns_process)


# ---- hooks ---------------------------------------------------------------------------

_REBASE_COMMANDS_WITHOUT_A_COMMIT = ("noop", "label", "reset", "update-ref")


def _add_hooks_flags(flags: Flags) -> None:
    flags.add(
        "action",
        nargs="?",
        choices=("install", "remove", "run"),
        default=None,
        metavar="install | remove",
        help="without either, show whether they are installed",
    )
    flags.add("--event", help=argparse.SUPPRESS)  # the hooks call `hooks run --event NAME`


def _is_in_the_middle_of_a_rebase(tree: Tree, event: str | None) -> bool:
    """Return whether a hook was called before the end of a rebase.

    post-rewrite ends a rebase. One with no commits to replay has only its post-checkout.
    """
    if tree.operation_in_progress() != "rebase" or event == "post-rewrite":
        return False
    state = tree.git_dir / "rebase-merge"
    commands = read_text(state / "done") + read_text(state / "git-rebase-todo")
    verbs = {line.split()[0] for line in content_lines(commands)}
    return not verbs or not verbs.issubset(_REBASE_COMMANDS_WITHOUT_A_COMMIT)


def _follow_head_for_hook(options: Options, workspace: Workspace) -> str:
    """Make the binaries follow HEAD, and return what the hook should say."""
    tree = workspace.tree
    before = workspace.receipt.build
    if not before or workspace.has_local_build():  # after `clean`, too, the user may be compiling
        return ""
    head = workspace.head.commit
    changes = NativeChanges.since(tree, before, head, at=head)
    workspace = _follow_head(options, tree, for_run=False, repair=bool(_problems_with_files(workspace, changes)))
    build = workspace.receipt.build or before
    if build != before:
        changes = NativeChanges.since(tree, build, head, at=head)
    sources = NativeSources.of(workspace, build, changes)
    workspace.write_import_notes(sources.stale)
    if not tree.build_dir.exists():  # the user has never built
        sources = NativeSources(upstream=sources.upstream)
    return "; ".join(_news_of_move(before, build, sources._replace(unbuildable={})))


def _run_as_hook(options: Options) -> None:
    """Do the work of a git hook. This uses no network, says one line at most, and never fails."""
    if variable(CALLED_FROM_OUR_GIT):
        return
    try:
        tree = options._replace(sources=SourceOptions(offline=True)).find_tree()
    except Error:  # a branch with other files
        return
    if _is_in_the_middle_of_a_rebase(tree, options.event):
        return
    advice = tree.project.sync_advice()
    news: str | None
    if not (tree.state_dir / RECEIPT_FILE).exists():
        news = f"this tree has no binaries yet: {advice}"
    elif tree.has_open_journal():
        news = f"another run is under way, or was interrupted: {advice}"
    else:
        try:
            news = _follow_head_for_hook(options, Workspace.of(tree))
        except (Error, OSError) as error:
            log.debug(str(error))
            news = f"the cache lacks the binaries for this commit, or their requirements: {advice}"
    if news:
        log.console.write(printable(f"{PROGRAM}: {news}"))


@subcommand(
    "hooks",
    _add_hooks_flags,
    "have the binaries follow a switch, merge or rebase by themselves",
    "install",
    usage="[install | remove]",
)
def _manage_hooks(options: Options, action: str | None) -> None:
    if action == "run":
        _run_as_hook(options)
        return
    hooks = Hooks(options.find_tree())
    with uninterrupted():
        if action == "install":
            hooks.install()
        elif action == "remove":
            hooks.remove()
    fault = hooks.fault()
    if log.wants_json:
        log.json_object(installed=hooks.are_installed(), folder=str(hooks.active_folder()), problem=fault)
    elif fault:
        log.result(f"{fault}: run `{PROGRAM} hooks install`.")
    elif hooks.are_installed():
        log.result(f"The hooks are installed, in {hooks.active_folder()}. The binaries follow git.")
    else:
        log.result(f"The hooks are not installed. `{PROGRAM} hooks install` makes the binaries follow git.")


# ======================================================================================
# clean and cache
# ======================================================================================

# ---- clean ---------------------------------------------------------------------------


def _mention_uv_cache() -> None:
    program = shutil.which("uv") or first(CACHE.root.glob("wheels/uv-*/files/*.data/scripts/uv*"))
    if program is None:
        return
    with suppress(Error):
        folder = run_child([program, "cache", "dir"]).text
        if isdir(folder):
            command = shlex.join([str(program), "cache", "clean"])
            log.say(
                "Note",
                f"uv has its own copies of the packages that it installed, in {folder}; `{command}` deletes them",
            )


def _add_clean_flags(flags: Flags) -> None:
    flags.add("--all", dest="everything", action="store_true", help="the venv and the logs too")
    flags.add_switch("-y", "--yes", help="even a venv that nightly.py did not make, or that lies in another checkout")
    flags.add_dry_run_flag()


def _may_delete_venv(workspace: Workspace, options: Options) -> bool:
    venv = workspace.venv
    if not venv.exists or not workspace.receipt.venv:
        return False
    venv.require_deletable(workspace.tree)
    # A checkout that the user compiles is an editable install of their own.
    checkouts = [dist for dist in venv.dists() if dist.is_checkout or (dist.is_editable and project_named(dist.name))]
    others = [
        dist.editable_source
        for dist in checkouts
        if dist.editable_source != workspace.tree.source and not workspace.is_own_registration(dist)
    ]
    if others:
        log.warn(f"keeping the venv, which {listed(others)} uses too")
        return False
    if not venv.was_made_by_us:
        doubt = "nightly.py did not make"
    elif (venv.path.parent / ".git").exists() and venv.path.parent != workspace.tree.root:
        doubt = "lies in another checkout"
    else:
        return True
    if options.yes or (not options.dry_run and confirm(f"Delete the venv {venv.path}, which {doubt}?")):
        return True
    log.warn(f"keeping the venv {venv.path}, which {doubt}; -y deletes it too")
    return False


@subcommand("clean", _add_clean_flags, "remove the binaries from the tree, and the tree from the venv", "--all")
def _clean(options: Options, everything: bool = False) -> None:
    if everything:
        options.open_log(CACHE.home)  # the checkout's logs are about to go
        tree = options.find_tree()
    else:
        tree = options.find_tree_and_open_log()
    with Workspace.locked(tree, None, options.dry_run, options.may_wait) as workspace:
        settings = PipSettings.for_venv(workspace.venv.path)
        folders_to_delete: list[Path] = []
        if everything:
            folders_to_delete += tree.root.glob(f"{OUR_FOLDER}/log")
        if everything and _may_delete_venv(workspace, options):
            folders_to_delete.append(workspace.venv.path)
        plan = Plan.for_cleaning(workspace, settings, folders_to_delete)
        if options.dry_run:
            show_plan(workspace, plan)
            return
        size_limit = CACHE.size_limit
        apply_cleaning(workspace, plan)
    prune_to_limit(size_limit)
    if everything:
        _mention_uv_cache()
    removed = [plural(len(plan.files.remove), "file")]
    if plan.venv and plan.venv.has_changes:
        removed.append(f"{tree.project.name}'s entry in the venv")
    removed += map(tree.relative, plan.delete)
    if log.wants_json:
        log.json_object(changed=plan.has_changes, files=len(plan.files.remove), folders=list(map(str, plan.delete)))
    elif plan.has_changes:
        log.result(f"Removed {listed(removed)}.")
    else:
        log.result("Nothing to clean.")


# ---- cache ---------------------------------------------------------------------------


def _add_cache_flags(flags: Flags) -> None:
    flags.add(
        "action",
        nargs="?",
        choices=("dir", "prune"),
        default=None,
        help="print its folder; drop what no tree or local branch uses",
    )
    flags.add_dry_run_flag()


def _entries_json(entries: Sequence[Entry]) -> list[Json]:
    users = CACHE.users()
    branches = entries_of_branches()
    return [
        {
            "name": entry.wheel.name,
            "version": entry.wheel.version,
            "size": entry.size,
            "trees": users.get(entry.key, []),
            "branches": unique(branches.get(entry.key, [])),
        }
        for entry in entries
    ]


def _show_entries(wheels: Sequence[Json]) -> str:
    """Print a line for each wheel, and return the words for their total."""
    titles = [f"{wheel['name']} {wheel['version']}" for wheel in wheels]
    width = max(map(len, titles), default=0)
    for title, wheel in zip(titles, wheels, strict=True):
        users = wheel["trees"] or [f"branch {name}" for name in wheel["branches"]] or ["unused"]
        log.result(f"{title:{width}}  {human_size(wheel['size']):>8}  {', '.join(users)}")
    size = sum(wheel["size"] for wheel in wheels)
    return f"{plural(len(wheels), 'wheel')}, {human_size(size)}"


@subcommand("cache", _add_cache_flags, "list the cached builds, or prune them", "prune", usage="[dir | prune]")
def _manage_cache(options: Options, action: str | None) -> None:
    if action == "dir" and not log.wants_json:
        log.result(str(CACHE.home))
        return
    limit = CACHE.size_limit
    if action == "prune":
        options.open_log(CACHE.home)
        with log.step_if_slow("Pruning", "the cache"):
            entries = CACHE.prune(limit, entries_of_branches, everything=True, dry_run=options.dry_run)
    else:
        entries = CACHE.entries()
    wheels = _entries_json(entries)
    if log.wants_json:
        log.json_object(folder=str(CACHE.home), limit=int(limit), wheels=wheels)
    elif action != "prune":
        log.result(f"{_show_entries(wheels)} (the limit is {human_size(limit)}) in {CACHE.home}")
    elif options.dry_run:
        log.result(f"Would drop {_show_entries(wheels)}.")
    else:
        log.result(f"Dropped {_show_entries(wheels)}.")
    _mention_uv_cache()


# ======================================================================================
# bisect
# ======================================================================================

# ---- Testing one build ---------------------------------------------------------------

_SKIP_CODE = 125  # as for `git bisect run`
# This is for any Python but the venv's, which has its own import hook.
_SITE_CUSTOMIZATION = """\
import sys
from importlib.machinery import PathFinder

class UnderTest:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name in {packages!a}:
            return PathFinder.find_spec(name, [{source!a}])

sys.meta_path.append(UnderTest)
sys.meta_path.sort(key=lambda finder: finder is PathFinder)
"""
_PATH_IN_ARGUMENT = r"""[^\s=:;'"()]+"""


_Verdict = Literal["good", "bad", "skip"]


class _Bisection(NamedTuple):
    """The results of an unfinished bisection."""

    question: str  # a hash of the command, and of how it is run
    verdicts: Mapping[str, _Verdict]


_BISECTION_FORMAT = Format[_Bisection]("bisection", 1, _Bisection)


@contextmanager
def _scratch_worktree(tree: Tree, offline: bool) -> Iterator[Tree]:
    """Yield a temporary worktree in the cache, of which the clone keeps no trace afterwards."""
    name = SCRATCH_WORKTREE_PREFIX + short_hash(str(tree.git_dir))
    lock = Lock(tree.state_dir / "bisect.lock").acquire("this tree to bisect")
    with lock, CACHE.scratch() as folder, temporary_worktree(tree, folder / name, "HEAD"):
        scratch = Tree.around(folder / name, offline, tree.git.settings_against_hooks())
        try:
            yield scratch
        finally:
            with uninterrupted():
                ExcludeBlock(scratch).write([])


def _scripts_named_in(command: Sequence[str]) -> list[int]:
    """Return the CRC of each text file that is an argument, and of each script that a command names in any way."""
    words = re.findall(_PATH_IN_ARGUMENT, " ".join(command))
    paths = [*command, *(word for word in words if word.endswith((".py", ".sh")))]
    paths += [word.replace(".", "/") + ".py" for word in words]  # a module
    if not command[0].startswith("python"):
        paths.append(shutil.which(command[0]) or "")
    for folder in filter(isdir, command):
        paths += sorted(join(folder, path) for path in walk(Path(folder)) if path.endswith(".py"))
    return [crc_of(path) for path in paths if isfile(path) and b"\0" not in first_bytes(path)]


class _BuildTester:
    """Runs the user's command on builds, in a scratch tree, and remembers the verdicts."""

    def __init__(
        self, search: BuildSearch, options: Options, scratch: Tree, index_url: str | None, timeout: float | None
    ) -> None:
        self.timeout = timeout
        self.scratch = scratch
        self.index_url = index_url
        self.venv = Venv(scratch.root.parent / "venv")
        self.hook_folder = self.venv.path / "hook"
        self.options = options._replace(
            prefix=str(self.venv.path),
            python=search.python.executable,
            selection=search.selection,
            without=(),
        ).with_setup(force=True, follow_sources=False)  # a build's headers stay with its binaries
        self.import_is_the_test = False
        self.last_output = ""  # the indented end of it
        self.last_skip: Error | None = None
        self._path = search.workspace.tree.state_dir / "bisect.json"
        self._question = self._hash_of_question()
        self._verdicts: dict[str, _Verdict] = {}

    def _hash_of_question(self) -> str:
        question = [os.getcwd(), self.options.child_command, self.timeout, self.options.selection.extras]
        return short_hash(json.dumps([*question, *_scripts_named_in(self.options.child_command)]))

    def resume(self) -> None:
        earlier = _BISECTION_FORMAT.read_if_intact(self._path)
        if earlier and earlier.question == self._question:
            self._verdicts.update(earlier.verdicts)
            results = plural(len(self._verdicts), "earlier result")
            log.say("Resuming", f"with {results}; --restart forgets them")

    def forget(self) -> None:
        remove(self._path)

    def test(self, wheel: Wheel, steps_left: int | None = None, source: str | None = None) -> _Verdict:
        """Return the verdict on a build, or on its binaries under the source of another commit."""
        key = subject = wheel.version
        if source:
            key += f" {source}"
            subject = f"the source at {source[:12]}, with the binaries of {wheel.version}"
        if self.import_is_the_test:
            key += " imports"
        if key in self._verdicts:
            return self._verdicts[key]
        if steps_left is not None:
            subject += f" (about {plural(steps_left, 'step')} left after this)"
        with log.step("Testing", subject):
            try:
                self._verdicts[key] = self._try(wheel, source)
            except (UnusableBuild, BadWheel, NotFound) as error:
                # This is not remembered, as the cause may pass.
                self.last_skip = error
                self.last_output = indented(str(error))
                log.say("Skipped", str(error).partition("\n")[0].rstrip(":"))
                return "skip"
        _BISECTION_FORMAT.write(self._path, _Bisection(self._question, self._verdicts))
        return self._verdicts[key]

    def _try(self, wheel: Wheel, source: str | None) -> _Verdict:
        try:
            with log.quietly(), point_of_no_return:  # the scratch tree goes in any case
                self._set_up(wheel, source)
        except ImportFailure as error:
            if not self.import_is_the_test:
                raise
            self.last_output = indented(str(error))
            log.say("Bad", "it does not import")
            return "bad"
        if self.import_is_the_test:
            log.say("Good", "it imports")
            return "good"
        return self._run_command()

    def _set_up(self, wheel: Wheel, source: str | None) -> None:
        with Update.start(self.scratch, self.options) as update:
            cached = nightly_build(update.search, wheel, self.index_url)
            workspace = update.apply(update.plan(cached, Move(Head(None, source or cached.build.commit))))
        workspace.write_import_notes(unbuilt=())
        packages = (workspace.project.package, *workspace.project.other_packages)
        hook = _SITE_CUSTOMIZATION.format(source=str(self.scratch.source), packages=packages)
        write_atomically(self.hook_folder / "sitecustomize.py", hook)

    def _run_command(self) -> _Verdict:
        env = self.venv.activated()
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(self.hook_folder), variable("PYTHONPATH")]))
        program, *arguments = self.options.child_command
        command = [shutil.which(program, path=env["PATH"]) or program, *arguments]
        output = run_child(command, env=env, timeout=self.timeout or FOREVER, own_group=True, log_arguments=False)
        verdict: _Verdict = "bad"
        if output.ok:
            verdict = "good"
        elif output.code == _SKIP_CODE:
            verdict = "skip"
        self.last_output = output.tail
        log.say(verdict.capitalize(), output.ending)
        return verdict

    def expect(self, wheel: Wheel, expected: _Verdict) -> None:
        """Verify one end of the search."""
        self.last_skip = None
        verdict = self.test(wheel)
        if verdict == expected:
            return
        if expected == "bad" and isinstance(self.last_skip, ImportFailure):
            log.say("Bisecting", f"the import itself, which fails in {wheel.version}")
            self.import_is_the_test = True
            return
        self.forget()
        cause = f"{wheel.version} should be {expected}, but is {verdict}"
        if verdict == "skip":
            cause = f"{wheel.version} should be {expected}, but cannot be tested"
        if self.last_output:
            cause += f":{self.last_output}"
        raise Error(
            cause,
            f"Choose another --{expected} date, or check the command; --with adds packages that it needs.",
        )


# ---- The search ----------------------------------------------------------------------


def _add_bisect_flags(flags: Flags) -> None:
    seconds = partial(positive_argument, float, r"[0-9]*\.?[0-9]+", "a positive number of seconds")
    flags.add("--good", type=date_argument, metavar="DATE", help="a day that works (default: search for one)")
    flags.add("--bad", type=date_argument, metavar="DATE", help="a day that fails (default: the newest)")
    flags.add("--timeout", type=seconds, metavar="SECONDS", help="a longer run counts as bad")
    flags.add_switch("--restart", help="forget the results of an interrupted run")
    group = flags.group("venv")
    group.add_python_flag()
    group.add_installer_flags()
    group.add_extra_flags()
    flags.add_variant_flags()
    flags.add_source_flags()


def _narrow(items: Sequence[T], test: Callable[[T, int], _Verdict]) -> Sequence[T]:
    """Bisect from a good first item and a bad last one. Return the items from the last good to the first bad.

    Any that remain between those two were skipped. `test` is also told how many steps are left.
    """
    good = 0
    bad = len(items) - 1
    tested = set()
    while untested := [position for position in range(good + 1, bad) if position not in tested]:
        middle = untested[len(untested) // 2]
        tested.add(middle)
        verdict = test(items[middle], len(untested).bit_length() - 1)
        if verdict == "good":
            good = middle
        elif verdict == "bad":
            bad = middle
    return items[good : bad + 1]


def _search_backwards(tester: _BuildTester, wheels: Sequence[Wheel]) -> Sequence[Wheel]:
    """Search back from a bad last build, in doubling strides, and return a stretch that starts with a good one."""
    bad = len(wheels) - 1
    position = bad
    stride = 1
    while position > 0:
        position = max(position - stride, 0)
        stride *= 2
        verdict = tester.test(wheels[position])
        if verdict == "good":
            return wheels[position : bad + 1]
        if verdict == "bad":
            bad = position
    tester.forget()
    raise Error(
        f"no build back to {wheels[0].version}, the oldest on the index, is good{tester.last_output}",
        "Check that the command can succeed at all. Add -v to see its output.",
    )


def _builds_between(
    search: BuildSearch, candidates: Candidates, good: date | None, bad: date | None
) -> Sequence[Wheel]:
    """Return the builds from --good to --bad, oldest first."""
    dated = [wheel for wheel in candidates.wheels if wheel.date]
    if not dated:
        raise Error(
            f"{candidates.where} has no dated builds",
            "Give --index-url an index of nightlies, or add a variant such as --cpu.",
        )
    oldest = dated[-1]
    if good:
        oldest = candidates.of_day(good)
    if bad:
        newest = candidates.of_day(bad)
    else:
        newest = newest_with_companions(search, candidates._replace(wheels=dated))
    wheels = dated[dated.index(newest) : dated.index(oldest) + 1]
    if len(wheels) < 2:
        raise Error(
            "there is no build before the bad one to start from",
            "Give a --good date that is earlier than --bad.",
        )
    return wheels[::-1]


class _BisectRange(NamedTuple):
    """The last good build and the first bad one."""

    good: Wheel
    bad: Wheel
    good_commit: str
    bad_commit: str
    skipped: Sequence[Wheel]


class _BisectResult(NamedTuple):
    cause: Literal["python", "native", "unknown"]
    explanation: str
    suspects: Sequence[str] = ()  # commits
    culprit: str | None = None


def _find_boundary(
    sources: Sources, tester: _BuildTester, wheels: Sequence[Wheel], first_is_good: bool
) -> _BisectRange:
    def commit_of(wheel: Wheel) -> str:
        entry = sources.fetcher.fetch_whole(wheel)
        commit = sources.upstream.source_commit(entry.git_version())
        sources.upstream.fetch(commit)
        return commit

    if first_is_good:
        tester.expect(wheels[0], "good")
    tester.expect(wheels[-1], "bad")
    if not first_is_good:
        wheels = _search_backwards(tester, wheels)
    good, *skipped, bad = _narrow(wheels, tester.test)
    return _BisectRange(good, bad, commit_of(good), commit_of(bad), skipped)


def _find_cause(tree: Tree, tester: _BuildTester, boundary: _BisectRange) -> _BisectResult:
    """Tell a change in Python from one in the binaries, and find the commit if it can be found."""
    git = tree.git
    old = boundary.good_commit
    new = boundary.bad_commit
    if old == new:
        return _BisectResult(
            "native", "Both were built from the same commit, so the cause is in the build or its requirements."
        )
    if not git.is_ancestor(old, new):
        return _BisectResult(
            "unknown", "The clone lacks the commits between them; if it is shallow, run `git fetch --unshallow`."
        )
    commits = git.run("rev-list", "--reverse", "--first-parent", f"{old}..{new}", "--").split()
    verdict = tester.test(boundary.bad, source=old)
    if verdict == "good":
        return _find_python_commit(tester, boundary.bad, [old, *commits])
    suspects = [commit for commit in commits if any(map(tree.project.is_native, git.changes(f"{commit}^", commit)))]
    advice = "These commits touch native sources:"
    if not suspects:
        advice = "No commit touches native sources: see the build and its requirements."
    if base := tree.project.built_against:
        advice = f"{base} changed too: bisect those two days in a clone of it. {advice}"
    if verdict == "skip":
        obstacle = f"The source of {boundary.good.version} cannot be tested on the newer binaries."
        return _BisectResult("unknown", f"{obstacle} {advice}", suspects)
    conclusion = "The cause is in the binaries, so no commit can be blamed without compiling."
    return _BisectResult("native", f"{conclusion} {advice}", suspects)


def _find_python_commit(tester: _BuildTester, wheel: Wheel, commits: Sequence[str]) -> _BisectResult:
    """Bisect the source on one build's binaries, from a good first commit to a bad last one."""
    _, *suspects = _narrow(commits, lambda commit, steps_left: tester.test(wheel, steps_left, commit))
    if len(suspects) == 1:
        return _BisectResult("python", "The cause is in Python, in this commit:", suspects, culprit=suspects[0])
    return _BisectResult(
        "python", "The cause is in Python, in one of these commits, which skips did not tell apart:", suspects
    )


def _report_finding(tree: Tree, boundary: _BisectRange, finding: _BisectResult) -> None:
    compare_url = f"{GITHUB}{tree.project.upstream}/compare/{boundary.good_commit}...{boundary.bad_commit}"
    if log.wants_json:
        log.json_object(
            last_good=boundary.good.version,
            first_bad=boundary.bad.version,
            commit=finding.culprit,
            cause=finding.cause,
            suspects=finding.suspects,
            compare_url=compare_url,
            skipped=[wheel.version for wheel in boundary.skipped],
        )
        return
    skipped = [("skipped", f"{wheel.version}, so it may be the first bad one") for wheel in boundary.skipped]
    log.table(
        [("last good", boundary.good.version), *skipped, ("first bad", boundary.bad.version), ("compare", compare_url)]
    )
    log.result(finding.explanation)
    if finding.suspects:
        subjects = tree.git.subjects(*finding.suspects)
        for commit in finding.suspects:
            log.result(f"  {commit} {subjects[commit]}")


@subcommand(
    "bisect",
    _add_bisect_flags,
    "find the nightly, then the commit, that broke something",
    "--good 2026-12-01 -- python repro.py",
    usage="-- COMMAND...\n\nCOMMAND exits 0 for good, 125 to skip, anything else for bad.",
)
def _bisect(
    options: Options,
    good: date | None = None,
    bad: date | None = None,
    timeout: float | None = None,
    restart: bool = False,
) -> None:
    tree = options.find_tree_and_open_log()
    require_command(tree, options.command)
    workspace = Workspace.of(tree)
    sources = options.open_sources(workspace)
    with closing(sources.fetcher):
        search = options.start_search(workspace, sources, uses_venv=False)
        candidates = builds_in_series(search, find_candidates(search))
        wheels = _builds_between(search, candidates, good, bad)
        with _scratch_worktree(tree, sources.offline) as scratch:
            tester = _BuildTester(search, options, scratch, candidates.index_url, timeout)
            if not restart:
                tester.resume()
            boundary = _find_boundary(sources, tester, wheels, first_is_good=good is not None)
            finding = _find_cause(tree, tester, boundary)
    tester.forget()
    _report_finding(tree, boundary, finding)


# ======================================================================================
# manifest
# ======================================================================================

# ---- Reading remote repositories -----------------------------------------------------

_ROCM_PYTORCH = f"{GITHUB}ROCm/pytorch"
_RELATED_COMMITS_FILE = "related_commits"
_TRITON_PIN_FILE = ".ci/docker/ci_commit_pins/triton.txt"
_TRITON_VERSION_FILE = ".ci/docker/triton_version.txt"
_RELATED_COLUMNS = "os|pytorch|project|branch|commit|origin"
_RELEASE_BRANCH = r"release/[0-9]+\.[0-9]+"
_PULL_REQUEST_REF = r"refs/pull/[0-9]+/(head|merge)"
_DEFAULT_RELEASES = 3


def _bad_line_error(where: str, number: int, fault: str) -> Error:
    return Error(f"{where}, line {number}: {fault}", "Correct that file, or give --pytorch-git-refs another ref.")


def _single_value(text: str, where: str, kind: str, is_valid: Callable[[str], object]) -> str:
    """Return the one line of a pin file or a version file."""
    value = None
    for number, line in numbered_lines(text):
        if not is_valid(line):
            raise _bad_line_error(where, number, f"{line[:80]!r} is not {kind}")
        if value is not None:
            raise _bad_line_error(where, number, f"{line[:80]!r} follows the first value")
        value = line
    if value is None:
        raise _bad_line_error(where, 1, f"it is empty, and should hold {kind}")
    return value


def _read_commit_pin(text: str, where: str) -> str:
    return _single_value(text, where, "a full commit SHA", partial(re.fullmatch, SHA))


class _RelatedCommit(NamedTuple):
    """A row of `related_commits`."""

    line_number: int
    origin: str
    commit: str


def _read_related_commits(text: str, where: str) -> dict[str, _RelatedCommit]:
    """Return the row of each project. There is usually one for each Linux distribution, and they must agree."""
    rows: dict[str, _RelatedCommit] = {}
    for number, line in numbered_lines(text):
        cells = [cell.strip() for cell in line.split("|")]
        if len(cells) != 6:
            raise _bad_line_error(where, number, f"{plural(len(cells), 'field')}, not the six of {_RELATED_COLUMNS}")
        _, _, project, _, commit, origin = cells
        earlier = rows.setdefault(project, _RelatedCommit(number, origin, commit))
        if earlier.origin != origin or earlier.commit != commit:
            raise _bad_line_error(where, number, f"this row for {project} disagrees with line {earlier.line_number}")
    return rows


class _RemoteFiles(NamedTuple):
    """The few files that we read of one commit."""

    repository: str
    ref: str
    commit: str
    files: Mapping[str, str]

    def where(self, path: str) -> str:
        return f"{self.repository} at {self.ref}, {path}"

    def text(self, path: str) -> str:
        if path not in self.files:
            raise Error(f"{self.where(path)}: there is no such file", "Choose another ref, or narrow --projects.")
        return self.files[path]

    def version(self, path: str = VERSION_FILE) -> str:
        return _single_value(self.text(path), self.where(path), "a version", parse_version)

    def related_commit(self, project: str) -> _RelatedCommit:
        """Return a project's row of `related_commits`.

        Only that row has to be valid: real files have held `TODO` in others.
        """
        where = self.where(_RELATED_COMMITS_FILE)
        row = _read_related_commits(self.text(_RELATED_COMMITS_FILE), where).get(project)
        if row is None:
            raise Error(f"{where}: it has no row for {project}", "Add one, or narrow --projects.")
        if not re.fullmatch(SHA, row.commit):
            fault = f"the commit of {project}, {row.commit!r}, is not a full SHA"
            raise _bad_line_error(where, row.line_number, fault)
        if not re.fullmatch(REPOSITORY_URL, row.origin):
            fault = f"the origin of {project}, {row.origin!r}, is not a repository URL"
            raise _bad_line_error(where, row.line_number, fault)
        return row


def _read_remote_commit(url: str, ref: str, sha: str, paths: Sequence[str], git: Git) -> _RemoteFiles:
    """Fetch a commit's folder listing, and then only the wanted files."""

    def fetch(objects: Sequence[str], *flags: str) -> None:
        output = git.fetch("origin", objects, ["--filter=blob:none", *flags])
        if not output.ok:
            raise Error(
                f"cannot fetch {ref} from {url}:{output.tail}",
                "Check that it has that commit, and your connection.",
            )

    fetch([sha], "--depth=1")
    if blobs := re.findall(r"(?m)^\w+ blob (\w+)", git.run("ls-tree", sha, "--", *paths)):
        fetch(unique(blobs))
    return _RemoteFiles(url, ref, git.commit_of(sha) or sha, git.read_files(sha, paths))


class _Remotes:
    """Reads refs and files from remote repositories: in parallel, and each thing once."""

    def __init__(self, here: Git, folder: Path) -> None:
        self._folder = folder
        self._settings = [*here.transport_settings(), ("fetch.negotiationAlgorithm", "noop")]
        self._tasks: dict[tuple[str, str], Task[Any]] = {}
        self._mutex = threading.Lock()

    def _once(self, url: str, what: str, work: Callable[[Git], T]) -> T:
        key = (url.rstrip("/").removesuffix(".git"), what)
        with self._mutex:
            if key not in self._tasks:
                folder = self._folder / str(len(self._tasks))
                git = Git.in_new_repository(folder, url, self._settings)
                self._tasks[key] = Task(partial(work, git))
        result: T = self._tasks[key].result()
        return result

    def refs(self, url: str) -> dict[str, str]:
        return self._once(url, "refs", lambda git: git.remote_refs(url, "--heads", "--tags", "origin"))

    def resolve(self, url: str, ref: str) -> str:
        if re.fullmatch(SHA, ref):
            return ref.lower()
        if re.fullmatch(_PULL_REQUEST_REF, ref):  # there are too many to list them all
            refs = self._once(url, ref, lambda git: git.remote_refs(url, "origin", ref))
        else:
            refs = self.refs(url)
        # `^{}` marks the commit behind an annotated tag.
        for name in (f"refs/heads/{ref}", f"refs/tags/{ref}^{{}}", f"refs/tags/{ref}", f"{ref}^{{}}", ref):
            if name in refs:
                return refs[name]
        short_names = [name.split("/", 2)[-1] for name in refs]
        raise Error(
            f"{url} has no branch or tag {ref!r}",
            did_you_mean(ref, short_names) + "A ref is a branch, a tag, refs/pull/N/head or a full SHA.",
        )

    def read(self, url: str, ref: str, paths: Sequence[str] = (VERSION_FILE,)) -> _RemoteFiles:
        sha = self.resolve(url, ref)
        found = self._once(url, sha, partial(_read_remote_commit, url, ref, sha, paths))
        return found._replace(repository=url, ref=ref)

    def read_pytorch(self, ref: str) -> _RemoteFiles:
        url = _ROCM_PYTORCH
        if ref == "nightly":
            url = GITHUB + COMPONENTS["pytorch"].repository
        return self.read(url, ref, (VERSION_FILE, _RELATED_COMMITS_FILE, _TRITON_PIN_FILE, _TRITON_VERSION_FILE))

    def default_refs(self) -> list[str]:
        """Return the newest release branches that pin their companions, oldest first, and then `nightly`."""
        branches = [name.removeprefix("refs/heads/") for name in self.refs(_ROCM_PYTORCH)]
        waiting = sorted(matching(_RELEASE_BRANCH, branches), key=numbers_in, reverse=True)
        found: list[str] = []
        while waiting and len(found) < _DEFAULT_RELEASES:
            lacking = _DEFAULT_RELEASES - len(found)
            tasks = [Task(partial(self.read_pytorch, branch)) for branch in waiting[:lacking]]
            del waiting[:lacking]
            for task in tasks:
                release = task.result()
                if _RELATED_COMMITS_FILE in release.files:
                    found.append(release.ref)
        return [*reversed(found), "nightly"]


# ---- Pinning and writing -------------------------------------------------------------

_THEROCK = f"{GITHUB}ROCm/TheRock"
_WINDOWS_TRITON = f"{GITHUB}triton-lang/triton-windows"
_WINDOWS_TRITON_PIN_FILE = "external-builds/pytorch/ci_commit_pins/triton-windows.txt"
_LOGIN_OR_QUERY = r"(?<=://)(?!git@)\S*@|[?#].*"


class _ManifestOptions(NamedTuple):
    rocm_version: str
    version_suffix: str | None = None
    platform: str | None = None
    output: str | None = None
    manifest_dir: str = "."
    therock_commit: str | None = None
    therock_repo: str | None = None
    therock_branch: str | None = None
    projects: Sequence[str] = ()
    pytorch_git_refs: Sequence[str] = ()


def _list_argument(text: str) -> list[str]:
    return unique(re.findall(r"[^;,\s]+", text))


def _add_manifest_flags(flags: Flags) -> None:
    flags.add("--rocm-version", required=True, metavar="V", help="such as 7.13.0a20260501")
    flags.add("--version-suffix", metavar="S", help="default: +rocmV, or +devrocmV")
    flags.add("--platform", choices=("linux", "windows"), help="default: this system")
    group = flags.exclusive_group(required=True)
    group.add("--output", type=path_argument, metavar="FILE", help="write one manifest there; - for stdout")
    group.add("--manifest-dir", type=path_argument, metavar="DIR", help="write a file for each ref there")
    flags.add("--projects", type=_list_argument, metavar="LIST", help=f"out of {listed(COMPONENTS)}")
    flags.add(
        "--pytorch-git-refs",
        type=_list_argument,
        metavar="LIST",
        help="default: nightly and the three newest releases",
    )
    for name in ("commit", "repo", "branch"):
        flags.add(f"--therock-{name}", metavar=name.upper(), help="default: from the current checkout")


def _pin_component(remotes: _Remotes, key: str, ref: str, windows_triton: str | None) -> PinnedSource:
    """Return where one project comes from, for a ref of PyTorch. The version lacks its suffix."""
    component = COMPONENTS[key]
    repository = GITHUB + component.repository
    if key == "pytorch":
        found = remotes.read_pytorch(ref)
        return PinnedSource(found.repository, found.commit, ref, found.version())
    if ref == "nightly" and component.nightly_branch:
        found = remotes.read(repository, component.nightly_branch)
        return PinnedSource(repository, found.commit, found.ref, found.version())
    pytorch = remotes.read_pytorch(ref)
    if component.related_row:
        row = pytorch.related_commit(component.related_row)
        return PinnedSource(row.origin, row.commit, None, remotes.read(row.origin, row.commit).version())
    if windows_triton:
        return PinnedSource(_WINDOWS_TRITON, windows_triton, None, pytorch.version(_TRITON_VERSION_FILE))
    commit = _read_commit_pin(pytorch.text(_TRITON_PIN_FILE), pytorch.where(_TRITON_PIN_FILE))
    return PinnedSource(repository, commit, None, pytorch.version(_TRITON_VERSION_FILE))


def _pin_components(
    remotes: _Remotes,
    keys: Sequence[str],
    refs: Sequence[str],
    windows_triton: str | None,
) -> dict[str, dict[str, PinnedSource]]:
    """Return where each project comes from, for each ref."""
    tasks = {}
    for ref, key in itertools.product(refs, keys):
        tasks[ref, key] = Task(partial(_pin_component, remotes, key, ref, windows_triton))
    # All end before an error takes their folder away.
    for task in tasks.values():
        task.wait()
    return {ref: {key: tasks[ref, key].result() for key in keys} for ref in refs}


def _pin_therock(git: Git, options: _ManifestOptions) -> PinnedSource:
    """Return TheRock's pinned source, from the flags or else from the checkout that we run in."""

    def from_checkout(what: str, question: Sequence[str], fallback: str = "unknown") -> str:
        answer = git.ask(*question)
        if answer is None:
            log.warn(f"cannot tell TheRock's {what} from {git.folder}; writing {fallback} (see --therock-{what})")
        return answer or fallback

    if options.therock_repo:
        repository = re.sub(_LOGIN_OR_QUERY, "", options.therock_repo)
    else:
        origin = from_checkout("repo", ["config", "--get", "remote.origin.url"], _THEROCK)
        repository = re.sub(_LOGIN_OR_QUERY, "", origin).removesuffix(".git")
    records_checkout = not (options.therock_repo and options.therock_commit and options.therock_branch)
    root = git.ask("rev-parse", "--show-toplevel")
    has_its_remote = any("/therock" in url.lower() for url in git.remote_urls().values())  # for a sparse checkout
    if records_checkout and root and not has_its_remote and not isdir(f"{root}/external-builds/pytorch"):
        log.warn(f"{root} is not a checkout of TheRock, but is recorded as one; see --therock-commit")
    return PinnedSource(
        repository=repository,
        commit=options.therock_commit or from_checkout("commit", ["rev-parse", "--verify", "HEAD"]),
        branch=options.therock_branch or from_checkout("branch", ["symbolic-ref", "--quiet", "--short", "HEAD"]),
        version=options.rocm_version,
    )


def _wanted_components(names: Sequence[str], platform: str) -> list[str]:
    """Return the projects that are named, else all for the platform, in the order of `COMPONENTS`."""
    for name in names:
        if name not in COMPONENTS:
            raise Error(
                f"unknown project {name!r}",
                did_you_mean(name, COMPONENTS) + f"There are: {listed(COMPONENTS)}.",
            )
    if not names:
        return [key for key, component in COMPONENTS.items() if component.on_windows or platform != "windows"]
    if "pytorch" not in names:
        raise Error("--projects lacks pytorch, which pins the others", "Add it, as in --projects pytorch,triton.")
    return [key for key in COMPONENTS if key in names]


def _windows_triton_commit(git: Git, refs: Sequence[str]) -> str:
    if list(refs) != ["nightly"]:
        raise Error(
            "triton on Windows can be pinned only for the ref nightly",
            "Add --pytorch-git-refs nightly, or leave it out.",
        )
    root = git.ask("rev-parse", "--show-toplevel") or git.folder
    path = Path(root, _WINDOWS_TRITON_PIN_FILE)
    if not path.is_file():
        raise Error(f"triton on Windows is pinned by {path}, which is not there", "Run this in a checkout of TheRock.")
    return _read_commit_pin(read_text(path), str(path))


def _version_suffix(options: _ManifestOptions) -> str:
    rocm = parse_version(options.rocm_version)
    if rocm is None:
        raise Error(f"{options.rocm_version!r} is not a valid ROCm version", "Give one like 7.10.0 or 7.13.0a20260501.")
    prefix = "+rocm"
    if "dev" in options.rocm_version:
        prefix = "+devrocm"
    suffix = options.version_suffix or prefix + str(rocm).replace("+", "-")
    if not parse_version(f"1.0{suffix}"):
        raise Error(f"{suffix!r} cannot end a version", "A suffix looks like +rocm7.10.0.")
    return suffix


def _check_manifest_output(options: _ManifestOptions) -> None:
    output = options.output
    if output is None:
        return
    if len(options.pytorch_git_refs) != 1:
        raise UsageError("--output takes exactly one ref", "Name one with --pytorch-git-refs, or use --manifest-dir.")
    if output.endswith(("/", os.sep)) or isdir(output):
        raise Error(f"{output} is a folder", "Name a file after --output, or use --manifest-dir.")


def _manifest_path(options: _ManifestOptions, platform: str, ref: str) -> Path:
    if options.output:
        return Path(options.output)
    name = f"therock-manifest_torch_{platform}_{ref.replace('/', '-')}.json"
    return Path(options.manifest_dir, name)


def _write_all_or_none(files: Mapping[Path, str]) -> None:
    staged = {path: path.with_name(f".{path.name}.{os.getpid()}.tmp") for path in files}
    with uninterrupted(), ExitStack() as undo:
        try:
            for path, text in files.items():
                make_parent(path)
                undo.callback(remove, staged[path])
                staged[path].write_text(text, encoding="utf-8")
            for path in files:
                put_back: Callable[[], object] = path.unlink
                if path.exists():
                    put_back = partial(path.write_bytes, path.read_bytes())
                os.replace(staged[path], path)
                undo.callback(put_back)
        except OSError as error:
            raise Error(
                f"cannot write {path}: {error.strerror}",
                "No file was changed. Choose another place.",
            ) from None
        undo.pop_all()


@subcommand(
    "manifest",
    _add_manifest_flags,
    "pin the sources of a ROCm PyTorch build",
    "--rocm-version 7.10.0 --manifest-dir manifests",
)
def _write_manifests(shared: Options, **flags: Any) -> None:
    git = Git(shared.start_folder())
    shared.open_log(CACHE.home)
    options = _ManifestOptions(**flags)
    _check_manifest_output(options)
    platform = options.platform or HOST.name.lower()
    if platform not in ("linux", "windows"):
        raise UsageError(f"there are no ROCm builds for {HOST.name}", "Choose --platform linux or --platform windows.")
    refs = options.pytorch_git_refs
    suffix = _version_suffix(options)
    keys = _wanted_components(options.projects, platform)
    windows_triton = None
    if platform == "windows" and "triton" in keys:
        windows_triton = _windows_triton_commit(git, refs)
    therock = _pin_therock(git, options)
    with CACHE.scratch() as folder, log.step("Resolving", listed(refs or ["the default refs"])):
        remotes = _Remotes(git, folder)
        pins = _pin_components(remotes, keys, refs or remotes.default_refs(), windows_triton)
    files: dict[Path, str] = {}
    for ref, sources in pins.items():
        path = _manifest_path(options, platform, ref)
        if path in files:
            raise Error(f"two of the refs would both be written to {path}", "Ask for them in separate runs.")
        suffixed = {key: source._replace(version=source.version + suffix) for key, source in sources.items()}
        files[path] = manifest_text({**suffixed, "therock": therock})
    if options.output == "-":
        print(*files.values(), end="", flush=True)
    else:
        _write_all_or_none(files)
        log.result("\n".join(map(str, files)))


# ======================================================================================
# main
# ======================================================================================

# ---- The command line ----------------------------------------------------------------

_INVALID_CHOICE = r"(?P<message>.*invalid choice: '(?P<word>.*)') \(choose from (?P<choices>.*)\)"
_UNKNOWN_FLAG = r"unrecognized arguments: .*?(?P<flag>--[\w-]+)"


class _Parser(argparse.ArgumentParser):
    """Suggests what a mistyped word meant, and raises its errors so that they are redacted."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(
            argument_default=argparse.SUPPRESS,  # the defaults are those of Options
            allow_abbrev=False,
            formatter_class=partial(argparse.RawDescriptionHelpFormatter, max_help_position=32),
            **settings,
        )

    @property
    def flags(self) -> set[str]:
        return set(re.findall(r"--[\w-]+", self.format_help()))

    def _hint_for_flag(self, flag: str) -> str:
        """Return a hint for an unknown flag: the commands that have it, or the flag that was probably meant.

        Only a typo is corrected: a flag that merely looks similar has another purpose.
        """
        _, parsers = _make_parsers(list(COMMANDS))
        if owners := [name for name, parser in parsers.items() if flag in parser.flags]:
            return f"{flag} is for {listed(owners, 20)}. "
        return did_you_mean(flag, (other for other in self.flags if abs(len(other) - len(flag)) <= 1), cutoff=0.81)

    def error(self, message: str) -> NoReturn:
        hint = ""
        if invalid := re.search(_INVALID_CHOICE, message):
            choices = re.findall(r"[\w-]+", invalid["choices"])
            hint = did_you_mean(invalid["word"], choices) or f"Choose from: {listed(choices, 20)}. "
            message = invalid["message"]
        elif unknown := re.search(_UNKNOWN_FLAG, message):
            hint = self._hint_for_flag(unknown["flag"])
        raise UsageError(message, f"{hint}See `{self.prog} --help`.")


def _make_parsers(argv: Sequence[str]) -> tuple[_Parser, Mapping[str, _Parser]]:
    """Return the main parser, and each command's. Only the commands that are named get their flags, to save time."""
    parser = _Parser(
        prog=PROGRAM,
        description="Work on PyTorch without compiling it: link a nightly wheel's binaries into your checkout.",
        epilog=f"example:\n  {PROGRAM} checkout {COMMANDS['checkout'].example}",
    )
    parser.add_argument("--version", action="version", version=f"nightly.py {__version__}")
    Flags(parser).add_general_flags()
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", title="commands")
    for name, command in COMMANDS.items():
        summary = command.summary
        subparser = subparsers.add_parser(
            name,
            help=summary,
            usage=f"%(prog)s [options] {command.usage}".rstrip(),
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog=f"example:\n  {PROGRAM} {name} {command.example}",
        )
        if name in argv:
            command.add_flags(Flags(subparser))
            Flags(subparser).add_general_flags()
        if name not in ("run", "manifest"):
            Flags(subparser).add_switch("--json", help="print the result as JSON")
    return parser, subparsers.choices


def _parse_arguments(argv: Sequence[str], owns_process: bool = False) -> Options:
    """Parse the command line. Like argparse, raise SystemExit after printing the help or the version."""
    parser, subparsers = _make_parsers(argv)
    own_arguments = before_double_dash(argv)
    child_command = list(argv[len(own_arguments) + 1 :])
    namespace, unknown = parser.parse_known_args(own_arguments)
    command = namespace.command
    parser = subparsers.get(command, parser)
    if command not in ("bisect", "run"):
        unknown += child_command
    elif not child_command:
        parser.error(f"{command} needs a command, after `--`")
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    if command is None:
        parser.print_help()
        raise SystemExit(0)
    values = without_keys(vars(namespace), ["json"])
    log.is_verbose = values.pop("verbose", False)
    log.is_quiet = values.pop("quiet", False) and not log.is_verbose

    def take(*names: str) -> dict[str, Any]:
        return {name: values.pop(name) for name in names if name in values}

    return Options(
        **take(*Options._fields),
        argv=argv,
        child_command=child_command,
        owns_process=owns_process,
        selection=Selection(**take(*Selection._fields)),
        sources=SourceOptions(**take(*SourceOptions._fields)),
        setup=SetupOptions(**take(*SetupOptions._fields)),
        own=values,
    )


# ---- Running a command ---------------------------------------------------------------


def _remedy_for(error: OSError) -> str:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"Free some disk space (`{PROGRAM} cache prune`), and run again."
    if isinstance(error, PermissionError) and isinstance(error.filename, str) and user_id():
        path = Path(error.filename)
        nearest = first(filter(exists, (path, *path.parents)))
        if nearest and nearest.stat().st_uid != user_id():
            return (
                f"{nearest} is another user's, as after `sudo`. Run `sudo chown -R $USER` on your checkout and cache."
            )
    return "Check that path, its permissions and what uses it, and run again."


class _Interrupted(Error):
    kind = "interrupted"
    exit_code = 130


class _Bug(Error):
    kind = "bug"
    exit_code = 3


def _report(exception: BaseException) -> int:
    """Say what went wrong, and choose the exit code."""
    import traceback

    trace = "".join(traceback.format_exception(exception))
    log.attach("exception", trace)
    if isinstance(exception, BrokenPipeError):  # as in `list | head`
        return Error.exit_code
    if isinstance(exception, Error):
        error = exception
    elif isinstance(exception, KeyboardInterrupt):
        error = _Interrupted("interrupted")
    elif isinstance(exception, OSError):
        error = Error(str(exception), _remedy_for(exception))
    else:
        error = _Bug(f"this is a bug in nightly.py\n{trace.rstrip()}", "Please report it, with the log.")
    log.error(str(error), error.remedy)
    if log.wants_json:
        details = {
            "kind": error.kind,
            "message": printable(str(error)),
            "remedy": error.remedy and printable(error.remedy),
            "paths": error.paths,
        }
        with suppress(OSError):
            log.json_object(error=details)
    return error.exit_code


@contextmanager
def _tuned_interpreter() -> Iterator[None]:
    """Set the interpreter up for a run, and put it back as it was for a caller of `main`."""
    with ExitStack() as restore:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                restore.callback(_set_error_handler, stream, stream.errors)
                _set_error_handler(stream, "backslashreplace")
        # Tens of thousands of records are made, and none is garbage.
        restore.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(1_000_000)
        # Or a thread that inflates waits 5 ms for the interpreter after every piece.
        restore.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(0.0005)
        yield


def _set_error_handler(stream: io.TextIOWrapper, errors: str | None) -> None:
    with suppress(OSError):  # it flushes, and the reader may have gone
        stream.reconfigure(errors=errors)


def _run_command(argv: Sequence[str], owns_process: bool) -> int:
    try:
        options = _parse_arguments(argv, owns_process)
    except SystemExit:
        return 0
    log.keep_out_of_files(options.child_command[1:])
    options.start_folder()
    try:
        return COMMANDS[options.command].run(options, **options.own) or 0
    except InUse as error:  # a failure would make the hook fail, and with it the other run's git
        log.say("Skipping", f"{options.command}, because {error}")
        return 0


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line (default: this process's), and return its exit code."""
    global log
    owns_process = argv is None
    if argv is None:
        argv = sys.argv[1:]
    remember_given_secrets(argv)
    log = Log()
    log.wants_json = "--json" in before_double_dash(argv)
    with _tuned_interpreter():
        try:
            with on_signals(raise_interrupt), point_of_no_return, borrowing_from_pip():
                return _run_command(argv, owns_process)
        except (Exception, KeyboardInterrupt) as error:
            with uninterrupted():
                return _report(error)
        finally:
            stop_children()
            log.close()


def _run_and_exit() -> NoReturn:
    code = main()
    if code:  # Python would try again to write any output that has failed, and change the exit code
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    gc.freeze()  # spares the interpreter a last collection
    sys.exit(code)


if __name__ == "__main__":
    _run_and_exit()
