#!/usr/bin/env python3
# /// script
# requires-python = ">=3.10"
# dependencies = ["packaging>=21.3"]
# ///
"""Work on PyTorch and its neighbours without compiling them.

The compiled files of a published wheel are linked into a checkout of the commit they
were built from. Every command that changes a tree goes the same way:

    project table -> Build -> cache -> Plan -> journalled apply -> Receipt

The file reads upward: a section uses only the sections before it.

    Errors and text      the expected failure, redaction, small formatters
    Systems and files    what differs between operating systems; file primitives
    Log and children     the console, the run's log, child processes, threads, locks
    Projects             the table: one row a project
    Wheels and builds    variants, wheel names, the Build value
    pip's settings       reading them, and our line in a venv's
    HTTP                 proxies, credentials, redirects, retries
    Downloads            resumable, and readable while they arrive
    Indexes              simple-index pages, and the variants of a mirror
    Hardware             which variant this machine can run
    Archives             checking and unpacking one wheel
    Cache                the unpacked wheels that all trees share
    Git                  the user's clone, and commits read from a remote
    Trees                a checkout and its receipt
    Placement            which files go where, and what is in the way
    Venvs                interpreters and installed distributions
    Registration         the files that make a tree an installed distribution
    Installers           pip and uv
    Moves                switching, merging and rebasing, and taking each back
    Journal              changes that can be undone, even after a kill
    Jobs                 the options, and all that one command on one tree needs
    Plans                from a Build to everything that would change
    Applying             from a Plan to a Receipt
    Choosing a nightly   the newest, a pinned one, or the one that fits a branch
    Choosing a release   the wheels of a CUTLASS checkout's version
    Status               what is in place, and what is wrong with it
    Commands             checkout, pull, sync, rollback, prep-editable, clean, list, cache
    Bisect               from a bad nightly to the commit
    Manifests            pinned sources for ROCm builds
    Command line         the parser and the error boundary

Slow imports (urllib, ssl, packaging) are made where they are used, so that `status`
starts quickly.
"""

from __future__ import annotations

import argparse
import contextlib
import errno
import gc
import hashlib
import importlib.util
import io
import json
import os
import re
import shlex
import shutil
import signal
import stat
import struct
import subprocess
import sys
import tempfile
import threading
import time
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import date, datetime, timedelta, timezone
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Generic, Literal, NamedTuple, NoReturn, Protocol, TypeVar
from urllib.parse import quote, unquote, urljoin, urlsplit

if TYPE_CHECKING:
    from http.client import HTTPResponse
    from ssl import SSLContext

    from packaging.requirements import Requirement
    from packaging.version import Version

__version__ = "1.0.0"
__all__ = ["main"]

T = TypeVar("T")

# ======================================================================================
# Errors and text
# ======================================================================================

PROGRAM = "nightly" if Path(sys.argv[0]).name in ("nightly", "nightly.exe") else "nightly.py"
SHA = "[0-9a-fA-F]{40}"
MB = 1_000_000
SIZE_UNITS = {"m": MB, "mb": MB, "g": 1000 * MB, "gb": 1000 * MB}


class Error(Exception):
    """An expected failure: its cause, and what the user can do next."""

    exit_code = 1

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause)
        self.remedy = remedy


class UsageError(Error):
    exit_code = 2


SECRETS = (
    # A password typed with a raw `/`, `?` or `#` in it, as opposed to a port and a path.
    (r"(://[^\s/:@\[]*:)(?!\d+(?:[/?#\s]|$))\S{1,2048}@", r"\1****@"),
    # The user's name goes too, as it may be the token.
    (r"://(?!git@[^@\s/]*(?:[/\s]|$))[^\s/]*@", "://****@"),
    (r"(?<=\S)([?&][\w.%~;\[\]-]{1,128}=)[^\s&\"<>]*[^\s&\"<>':,.)]", r"\1****"),
    (r"(?i)(authorization[\"']?\s{0,8}[:=,]\s{0,8})[^\r\n]+", r"\1****"),
)


def redact(text: str) -> str:
    """Hide URL credentials, query values and authorization headers."""
    for pattern, mask in SECRETS:
        text = re.sub(pattern, mask, text)
    return text


def redact_word(word: str) -> str:
    """Redact an argument, in which a password may have spaces, or lack its URL's scheme."""
    return redact(re.sub(r"(?s)^(.*?://|-[\w-]+=|)[^/:=]*:(?![/\\]|\d+/).*@", r"\1****@", word))


def public_url(url: str) -> str:
    """The URL as it may be stored: without credentials, query or fragment."""
    parts = urlsplit(url)
    if not parts.netloc:
        return url.partition("#")[0]
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def decode_text(data: bytes) -> str:
    """Text as people save it: with any byte-order mark, and any line ends."""
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    return re.sub(r"\r\n?", "\n", data.decode(encoding, "replace"))


def content_lines(text: str) -> list[tuple[int, str]]:
    """Numbered, stripped lines, without the blank ones and the comments."""
    lines = enumerate(map(str.strip, text.split("\n")), 1)
    return [(number, line) for number, line in lines if line and not line.startswith("#")]


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def numbers_in(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]{1,18}", text)))


def digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:10]


def today() -> date:
    return datetime.now(timezone.utc).date()


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(names: Iterable[object], limit: int = 6) -> str:
    """A list that fits in a sentence."""
    words = [str(name) for name in names]
    more = f" and {len(words) - limit:,} more" if len(words) > limit else ""
    return (", ".join(words[:limit]) or "none") + more


def indented(text: str, last_lines: int = 25) -> str:
    return "".join(f"\n  {line}" for line in text.strip().splitlines()[-last_lines:])


def human_size(size: float) -> str:
    if size >= 1000 * MB:
        return f"{size / 1000 / MB:.1f} GB"
    return f"{size / MB:.0f} MB" if size >= MB else f"{size / 1000:.0f} kB"


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    import difflib

    close = difflib.get_close_matches(word, list(choices), n=1)
    return f"Did you mean {close[0]}? " if close else ""


def number_setting(name: str, default: float, units: Mapping[str, float]) -> float:
    """The number in an environment variable, which may end in one of the units."""
    text = os.environ.get(name, "").strip()
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) *(\w*)", text.lower())
    if text and not (match and match[2] in ("", *units)):
        raise UsageError(f"{name} is {text!r}", f"Give a number, with one of these units or none: {some(units)}.")
    return float(match[1]) * units.get(match[2], 1) if match else default


def network_timeout() -> float:
    return min(number_setting("NIGHTLY_TIMEOUT", 30, {"s": 1}) or 30, 86_400)


def load_packaging() -> str:
    """Make `packaging` importable, borrowing pip's copy if need be; return its real name."""
    if "packaging" in sys.modules:
        return sys.modules["packaging"].__name__
    spec = importlib.util.find_spec("packaging")
    if spec and spec.origin:  # without an origin it is only a folder of that name
        return importlib.import_module("packaging").__name__
    if not importlib.util.find_spec("pip") and (wheel := bundled_pip()):
        sys.path.append(wheel)
    try:
        sys.modules["packaging"] = importlib.import_module("pip._vendor.packaging")
    except ImportError:
        raise Error(
            f"{sys.executable} has neither `packaging` nor a pip to borrow it from",
            "Install it (on Debian and Ubuntu: `apt install python3-venv`), or use `uv run nightly.py`.",
        ) from None
    return "pip._vendor.packaging"


def bundled_pip() -> str:
    """The pip wheel that came with this Python, if its distributor kept it."""
    import sysconfig

    folders = (sysconfig.get_config_var("WHEEL_PKG_DIR"), Path(os.__file__).parent / "ensurepip/_bundled")
    return next((str(wheel) for folder in folders if folder for wheel in Path(folder).glob("pip-*.whl")), "")


# ======================================================================================
# Systems and files
# ======================================================================================


@dataclass(frozen=True)
class System:
    """All that differs between operating systems. Paths may hold `~` and `$VARIABLES`."""

    name: str
    families: tuple[str, ...]  # the kinds of build that are published for it
    cache_homes: tuple[str, ...]  # the first one whose variables are set counts
    pip_global: tuple[str, ...]
    pip_user: tuple[str, ...]
    pip_file: str = "pip.conf"
    scripts: str = "bin"
    site_packages: str = "lib/*/site-packages"
    exe: str = ""
    shell: str = "sh"


LINUX = System(
    "Linux",
    families=("cpu", "cuda", "rocm", "xpu"),
    cache_homes=("$XDG_CACHE_HOME", "~/.cache"),
    pip_global=("$XDG_CONFIG_DIRS/pip", "/etc"),
    pip_user=("~/.pip", "$XDG_CONFIG_HOME/pip"),
)
MACOS = System(
    "macOS",
    families=("cpu",),
    cache_homes=("~/Library/Caches",),
    pip_global=("/Library/Application Support/pip",),
    pip_user=("~/.pip", "~/.config/pip", "~/Library/Application Support/pip"),
)
WINDOWS = System(
    "Windows",
    families=("cpu", "cuda", "xpu"),
    cache_homes=("$LOCALAPPDATA", "~/AppData/Local"),
    pip_global=("$PROGRAMDATA/pip",),
    pip_user=("~/pip", "$APPDATA/pip"),
    pip_file="pip.ini",
    scripts="Scripts",
    site_packages="Lib/site-packages",
    exe=".exe",
    shell="pwsh",
)


def system_of(platform: str) -> System:
    return {"win32": WINDOWS, "darwin": MACOS}.get(platform, LINUX)


HOST = system_of(sys.platform)


def expand(template: str, defaults: Mapping[str, str] | None = None) -> list[Path]:
    """The paths that a System template stands for: none if its variable is not set."""
    if not template.startswith("$"):
        return [Path(os.path.expanduser(template))]
    name, _, rest = template[1:].partition("/")
    value = os.environ.get(name) or (defaults or {}).get(name, "")
    return [Path(os.path.expanduser(folder), rest) for folder in value.split(os.pathsep) if folder]


if sys.platform == "win32":
    import msvcrt

    def try_lock(descriptor: int) -> bool:
        try:
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        except OSError:  # which one depends on the C runtime
            return False
        return True

    def under(base: Path, relative: str) -> str:
        """Join, in the form that is exempt from the limit of 260 characters."""
        path = os.path.normpath(os.path.join(base, relative))
        return path if path.startswith("\\\\") else "\\\\?\\" + path

    def kill_group(process: subprocess.Popen[bytes]) -> None:
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(process.pid)], capture_output=True)
        process.kill()

else:
    import fcntl

    def try_lock(descriptor: int) -> bool:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def under(base: Path, relative: str) -> str:
        """Join as strings: pathlib is too slow for ten thousand files."""
        return f"{base}/{relative}"

    def kill_group(process: subprocess.Popen[bytes]) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)


def local_path(text: str) -> Path:
    """A path that the user gave."""
    return Path(os.path.expanduser(text)).absolute()


def lstat(path: str | Path) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def chunks_of(path: str | Path) -> Iterator[bytes]:
    with open(path, "rb") as file:
        yield from iter(partial(file.read, 1 << 20), b"")


def crc_of(path: str) -> int:
    crc = 0
    for chunk in chunks_of(path):
        crc = zlib.crc32(chunk, crc)
    return crc


def sha256_of(path: Path) -> hashlib._Hash:
    hasher = hashlib.sha256()
    for chunk in chunks_of(path):
        hasher.update(chunk)
    return hasher


def read_text(path: Path) -> str:
    """A text file's content; nothing if it is not there."""
    try:
        return decode_text(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return ""


def write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    try:
        temporary.write_bytes(text.encode(errors="surrogateescape"))
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


FORMAT = 1  # of every state file; docs/how-it-works.md describes them


def dump_state(state: Mapping[str, object]) -> str:
    return json.dumps({"format": FORMAT, **state})


def load_state(path: Path) -> dict[str, Any] | None:
    """A state file's content; None if it is missing or is not one."""
    try:
        state = json.loads(read_text(path))
    except ValueError:
        return None
    if not isinstance(state, dict) or "format" not in state:
        return None
    if state.pop("format") != FORMAT:
        raise Error(f"{path} was written by a newer nightly.py", "Update nightly.py.")
    return state


def remove(path: str | Path) -> None:
    """Delete a file, a link or a folder. What is in use (on Windows) stays for a later sweep."""
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path := under(Path(path), ""), ignore_errors=True)
        for _, entry in walk(Path(path)):  # Windows deletes nothing read-only, as git's objects are
            with contextlib.suppress(OSError):
                if entry.is_file(follow_symlinks=False) and not entry.stat().st_mode & stat.S_IWRITE:
                    os.chmod(entry, stat.S_IWRITE)
        shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            os.unlink(path)


def link_or_copy(source: str, target: str) -> None:
    os.makedirs(os.path.dirname(target), exist_ok=True)
    try:
        os.link(source, target, follow_symlinks=os.link not in os.supports_follow_symlinks)
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)


MADE_BY_US = "# Made by nightly.py"


def make_ignored(folder: Path) -> Path:
    """Make a folder that git does not see."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / ".gitignore").exists():
        write_atomically(folder / ".gitignore", f"{MADE_BY_US}\n*\n")
    return folder


def walk(base: Path, start: str = "") -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Files and links below base/start, without bytecode and our own undo data."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        for entry in list(os.scandir(under(base, start))):
            path = f"{start}/{entry.name}" if start else entry.name
            if not entry.is_dir(follow_symlinks=False):
                yield path, entry
            elif entry.name not in ("__pycache__", UNDO):
                yield from walk(base, path)


UNDO = ".nightly-undo"  # where replaced files wait, on their own file system, until a run is over


def folders_of(paths: Iterable[str]) -> set[str]:
    """Every folder above the given relative paths."""
    folders: set[str] = set()
    for path in paths:
        while (path := path.rpartition("/")[0]) and path not in folders:
            folders.add(path)
    return folders


def tidy(base: Path, paths: Collection[str]) -> None:
    """After these files changed or went, drop their bytecode and the folders left empty.

    Python trusts bytecode whose source has the same size and second, as `version.py` of two
    builds can; and it imports an empty folder as a package.
    """
    modules: dict[str, set[str]] = {}
    for path in paths:
        if path.endswith(".py"):
            folder, _, name = path.rpartition("/")
            modules.setdefault(f"{folder}/__pycache__".lstrip("/"), set()).add(name[:-3])
    for folder, names in modules.items():
        with contextlib.suppress(OSError):
            for name in os.listdir(under(base, folder)):
                if name.partition(".")[0] in names:
                    os.unlink(under(base, f"{folder}/{name}"))
    for folder in sorted(folders_of(paths) | set(modules), reverse=True):
        with contextlib.suppress(OSError):
            if not folder.endswith("site-packages"):
                os.rmdir(under(base, folder))


def exchange(base: Path, going: Collection[str], source: Path, coming: Collection[str]) -> None:
    """Delete some files below base, and link others in from the same places below source."""
    for path in (*going, *coming):
        remove(under(base, path))
    tidy(base, [*going, *coming])
    for path in coming:
        link_or_copy(under(source, path), under(base, path))


def require_space(folder: Path, size: int, purpose: str) -> None:
    free = shutil.disk_usage(folder).free
    if size > free:
        raise Error(
            f"not enough disk space to {purpose}: it takes {human_size(size)}, and {folder} has {human_size(free)}",
            f"Free some space (`{PROGRAM} cache prune`), or set NIGHTLY_CACHE_DIR to a larger disk.",
        )


# ======================================================================================
# Log and children
# ======================================================================================

LOGS_KEPT = 1000
LOG_NAME = r"\d{4}-\d\d-\d\d_\d\dh\d\dm\d\ds_[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
RED, GREEN, YELLOW = "1;31", "1;32", "1;33"


def is_terminal(stream: IO[str] | None) -> bool:
    return stream is not None and stream.isatty()


def printable(text: str) -> str:
    """Redacted, and free of the control codes that a child or a server may have sent."""
    return redact(re.sub(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f]", "", text))


class Log:
    """The console and the run's log folder. Whatever leaves the program passes through here."""

    def __init__(self, verbosity: int = 0) -> None:
        self.verbosity = verbosity
        self.folder: Path | None = None
        self.children: set[subprocess.Popen[bytes]] = set()
        self.github = os.environ.get("GITHUB_ACTIONS") == "true"
        # The old Windows console prints escape codes as they are; its successors name themselves.
        modern = HOST is not WINDOWS or any(name in os.environ for name in ("WT_SESSION", "TERM_PROGRAM", "TERM"))
        self._live = is_terminal(sys.stderr) and os.environ.get("TERM") != "dumb"
        self._colour = self._live and modern and not os.environ.get("NO_COLOR")
        self._file: IO[str] = io.StringIO()  # until we know where the log belongs
        self._bar = ""
        self._mutex = threading.RLock()

    def open(self, parent: Path, argv: Sequence[str], header: Iterable[str]) -> None:
        """Start the log folder, with all that was recorded so far, and rotate the old ones."""
        unique = "-".join(os.urandom(size).hex() for size in (4, 2, 2, 2, 6))
        folder = make_ignored(parent) / f"{time.strftime('%Y-%m-%d_%Hh%Mm%Ss')}_{unique}"
        older = sorted(name for name in os.listdir(parent) if re.fullmatch(LOG_NAME, name))
        folder.mkdir()
        with self._mutex:
            earlier = self._file.getvalue() if isinstance(self._file, io.StringIO) else ""
            self._file = (folder / "nightly.log").open("w", 1, "utf-8", "backslashreplace")
            self._file.write("".join(printable(line) + "\n" for line in header) + earlier)
            self.folder = folder
        self.attach("argv", shlex.join(map(redact_word, argv)) + "\n")
        for name in older[: 1 - LOGS_KEPT]:
            shutil.rmtree(parent / name, ignore_errors=True)

    def attach(self, name: str, text: str) -> None:
        if self.folder:
            with contextlib.suppress(OSError):
                (self.folder / name).write_text(printable(text), "utf-8", "backslashreplace")

    def close(self) -> None:
        for child in list(self.children):
            child.terminate()
        self.progress("")
        with self._mutex, contextlib.suppress(OSError):
            file, self._file = self._file, io.StringIO()
            file.close()

    def _record(self, text: str) -> None:
        with self._mutex, contextlib.suppress(OSError):  # a full disk must not stop the undoing
            self._file.write(f"{datetime.now():%H:%M:%S.%f}"[:-3] + f" {printable(text)}\n")

    def _show(self, label: str, colour: str, text: str) -> None:
        label = f"\x1b[{colour}m{label}\x1b[0m" if self._colour and label else label
        with self._mutex, contextlib.suppress(OSError):
            self.progress("")
            print(label + printable(text), file=sys.stderr, flush=True)

    def _announce(self, kind: str, colour: str, text: str) -> None:
        self._record(f"{kind}: {text}")
        if self.github:
            escaped = printable(text).replace("%", "%25").replace("\n", "%0A")
            self._show(f"::{kind}::{escaped}", "0", "")
        else:
            self._show(f"{kind}: ", colour, text)

    def debug(self, text: str) -> None:
        self._record(text)
        if self.verbosity > 0:
            self._show("", "", text)

    def say(self, verb: str, text: str) -> None:
        self._record(f"{verb} {text}")
        if self.verbosity >= 0:
            self._show(f"{verb:>12} ", GREEN, text)

    def warn(self, text: str) -> None:
        self._announce("warning", YELLOW, text)

    def error(self, cause: str, remedy: str = "") -> None:
        self._announce("error", RED, cause + (f"\nhelp: {remedy}" if remedy else ""))
        if self.folder:
            self._show("", "", f"log: {self.folder / 'nightly.log'}")

    def result(self, text: str) -> None:
        self._record(text)
        self.progress("")
        print(printable(text), flush=True)

    def json(self, value: object) -> None:
        """Print a value that holds no secret: redacting the text could break its syntax."""
        print(json.dumps(value, indent=2), flush=True)

    def progress(self, text: str) -> None:
        """Draw the line that the next message replaces."""
        with self._mutex, contextlib.suppress(OSError):
            if self._live and self.verbosity >= 0 and (text or self._bar):
                text = text[: shutil.get_terminal_size().columns - 1]
                print(f"\r{text:{len(self._bar)}}", end="" if text else "\r", file=sys.stderr, flush=True)
                self._bar = text

    def meter(self, total: int | None, start: int) -> Callable[[int], None]:
        """A function to call with the bytes done: a bar on a terminal, else a line now and then."""
        began = shown = time.monotonic()

        def update(done: int) -> None:
            nonlocal shown
            now = time.monotonic()
            if done != total and now - shown < (0.1 if self._live else 5):
                return
            shown, rate = now, max(done - start, 1) / max(now - began, 1e-3)
            text = f"{human_size(done)} of {human_size(total) if total else '?'}, {human_size(rate)}/s"
            if total and done < total:
                text += f", {(total - done) / rate:.0f} s left"
            if self._live and done != total:
                self.progress(f"{'':12} [{'=' * (24 * done // total if total else 0):24}] {text}")
            else:
                self.say("Downloaded", text)

        return update

    @contextlib.contextmanager
    def step(self, verb: str, text: str) -> Iterator[None]:
        """Announce and time a step; under GitHub Actions its output folds."""
        folds = self.github and self.verbosity >= 0
        if folds:
            self._show("", "", f"::group::{verb} {text}")
        self.say(verb, text)
        began = time.monotonic()
        try:
            yield
        finally:
            self.debug(f"{verb} took {time.monotonic() - began:.2f} s")
            if folds:
                self._show("", "", "::endgroup::")

    @contextlib.contextmanager
    def hushed(self) -> Iterator[None]:
        """Keep the steps off the console, unless the user asked for everything."""
        before, self.verbosity = self.verbosity, self.verbosity or -1
        try:
            yield
        finally:
            self.verbosity = before


class Output(NamedTuple):
    code: int
    data: bytes
    errors: str

    @property
    def text(self) -> str:
        return os.fsdecode(self.data).rstrip("\r\n")

    @property
    def report(self) -> str:
        """The end of all it printed, to go under an error's first line."""
        return indented(f"{self.text}\n{self.errors}")


TIMED_OUT = -1000  # in the place of an exit code


def run(
    log: Log,
    argv: Sequence[str | Path],
    *,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    stdin: bytes = b"",
    timeout: float | None = 3600,
    listing: bool = False,
    inherit: Sequence[int] = (),
    own_group: bool = False,
) -> Output:
    """Run a child, and log it with its output (of a `listing`, only the size).

    With `own_group`, whatever the child started ends with it. Output goes through files:
    a pipe would keep us waiting for any daemon that the child leaves behind.
    """
    words = [str(word) for word in argv]
    log.debug(f"$ {shlex.join(map(redact_word, words))}")
    # These would point git at another repository when we are called from one of its hooks.
    inherited = {k: v for k, v in os.environ.items() if k not in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")}
    with tempfile.TemporaryFile() as source, tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        source.write(stdin)
        source.seek(0)
        try:
            child = subprocess.Popen(
                words,
                cwd=cwd,
                env={**inherited, **(env or {})},
                stdin=source,
                stdout=out,
                stderr=err,
                pass_fds=() if HOST is WINDOWS else inherit,
                start_new_session=own_group,
            )
        except OSError as error:
            raise Error(f"cannot run {words[0]}: {error.strerror}", "Check that it is installed and on PATH.") from None
        code = wait_for(log, child, timeout, own_group)
        out.seek(0)
        err.seek(0)
        output = Output(code, out.read(), decode_text(err.read()))
    if code == TIMED_OUT:
        output = output._replace(errors=f"{output.errors}\ntimed out after {timeout:g} s")
    shown = f"({len(output.data):,} bytes)" if listing else output.text
    lines = [*shown.splitlines(), *output.errors.splitlines(), *([f"exit {code}"] if code else [])]
    if lines:
        log.debug("\n".join(f"  | {line}" for line in lines))
    return output


def wait_for(log: Log, child: subprocess.Popen[bytes], timeout: float | None, own_group: bool) -> int:
    """Wait for a child, and leave none running when the time is up or we are interrupted."""
    log.children.add(child)
    waiting = Task(child.wait)  # Popen's own time-out polls, which doubles the cost of a quick git call
    try:
        return waiting.result() if waiting.finished(timeout) else TIMED_OUT
    finally:
        if own_group:
            kill_group(child)
        child.terminate()
        if not waiting.finished(5):
            child.kill()
        log.children.discard(child)


class Task(Generic[T]):
    """Work on another thread, which never keeps the program from exiting."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._done = threading.Event()
        self._error: BaseException | None = None
        threading.Thread(target=self._run, args=(work,), daemon=True).start()

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self._value = work()
        except BaseException as error:
            self._error = error
        self._done.set()

    def finished(self, timeout: float | None = None) -> bool:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        # In slices, since Windows does not interrupt a wait for Ctrl-C.
        while not self._done.wait(max(0, min(0.2, deadline - time.monotonic()))):
            if time.monotonic() >= deadline:
                return False
        return True

    def result(self) -> T:
        self.finished()
        if self._error:
            raise self._error
        return self._value


class Lock:
    """A lock between processes. The system releases it when its holder dies."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.file = path.open("ab")

    def take(self) -> bool:
        return try_lock(self.file.fileno())

    def wait(self, log: Log, subject: object, patience: float = float("inf")) -> Lock:
        if not self.take():
            log.say("Waiting", f"for another run that is using {subject}")
            deadline = time.monotonic() + patience
            while not self.take() and time.monotonic() < deadline:
                time.sleep(0.05)
        return self

    def __enter__(self) -> Lock:
        return self

    def __exit__(self, *exception: object) -> None:
        self.file.close()


@contextlib.contextmanager
def on_signals(handler: Callable[[int, Any], Any]) -> Iterator[None]:
    """Handle Ctrl-C, SIGTERM and a closed terminal in this way for a while."""
    names = ("SIGINT", "SIGTERM", "SIGHUP") if threading.current_thread() is threading.main_thread() else ()
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    # What our parent set to be ignored (nohup does) stays so.
    before = {n: signal.signal(n, handler) for n in numbers if signal.getsignal(n) is not signal.SIG_IGN}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


def uninterrupted() -> contextlib.AbstractContextManager[None]:
    return on_signals(lambda number, frame: None)


# ======================================================================================
# Projects
# ======================================================================================

GITHUB = "https://github.com/"
DEV_TOOLS = (
    *("numpy", "cmake", "ninja", "packaging", "setuptools", "wheel", "ruff", "mypy", "pytest"),
    *("hypothesis", "expecttest", "ipython", "rich", "clang-format", "clang-tidy", "sphinx"),
)
NATIVE = (
    r"(?!(test|docs|benchmarks|examples|android|ios)/|.*\.(md|rst)$)"
    r"(.*\.(c|cc|cpp|cxx|h|hh|hpp|inl|cu|cuh|hip|m|mm|metal|S|cmake|fbs|proto|(h|cpp|pyi|cmake)\.in)"
    r"|(.*/)?CMakeLists\.txt|(cmake|third_party)/.*|\.gitmodules{})"
)


@dataclass(frozen=True)
class Project:
    """A row of the table. Patterns are regular expressions that match a whole path."""

    name: str  # of its distribution
    upstream: str  # on GitHub
    package: str  # what `import` calls it
    marker: str  # a checkout tracks this path
    native: str  # sources that only a new build can reflect
    source: str = ""  # the folder that goes on sys.path, ending in a slash
    members: str = r"(?:[^/]+\.data/(?:pure|plat)lib/)?(?![^/]+\.(?:dist-info|data)/)(.+)"  # group 1 lands in `source`
    nightly: bool = True  # built every night from a branch, rather than released by version
    family: str = ""  # the distributions that it is split into
    required: tuple[tuple[str, str], ...] = ()  # what its wheels must hold, and a pattern for it
    strays: tuple[str, ...] = ()  # globs for files that would win over ours
    version_file: str = ""  # where an editable install reads its version
    ignored: tuple[str, ...] = ("__pycache__/",)  # by-products that its .gitignore may miss
    dev_tools: tuple[str, ...] = DEV_TOOLS
    # Folders of site-packages that GPU libraries expect beside the package, through their RPATH.
    libraries: tuple[str, ...] = ("nvidia", "cusparselt", "_rocm_sdk_*")

    @property
    def command(self) -> str:
        """What fits the binaries to the tree as it is."""
        return "sync" if self.nightly else "prep-editable"

    def includes(self, distribution: str) -> bool:
        return re.fullmatch(self.family or self.name, canonical(distribution)) is not None


TORCH = Project(
    "torch",
    "pytorch/pytorch",
    package="torch",
    marker="torch/__init__.py",
    native=NATIVE.format(r"|(aten|c10|torch/csrc|torchgen|tools/(autograd|pyi))/.*|build_variables\.bzl"),
)
CUTEDSL = Project(
    "nvidia-cutlass-dsl",
    "NVIDIA/cutlass",
    package="cutlass",
    marker="python/CuTeDSL/",
    native="",  # the source of its libraries is not public
    source="python/CuTeDSL/",
    members=r"nvidia_cutlass_dsl/(?:\w+_packages/|(?=.+/))(.+)",
    nightly=False,
    family=r"nvidia-cutlass-dsl(-libs-.*)?",
    required=(("cutlass/_mlir", r"cutlass/_mlir/.+"), ("runtime library", r"(cu\d+/)?(lib|bin)/[^/]+\.(so|dll)")),
    strays=("lib/*.so", "cu[0-9]*/lib/*.so"),
    version_file="VERSION.EDITABLE",
    ignored=("__pycache__/", "/python/CuTeDSL/*.egg-info/"),
    dev_tools=(),
    libraries=(),
)
PROJECTS = (
    TORCH,
    Project("torchvision", "pytorch/vision", "torchvision", "torchvision/__init__.py", NATIVE.format("")),
    Project("torchaudio", "pytorch/audio", "torchaudio", "src/torchaudio/__init__.py", NATIVE.format(""), "src/"),
    CUTEDSL,
)
NIGHTLY_NAMES = tuple(project.name for project in PROJECTS if project.nightly)

# ======================================================================================
# Wheels and builds
# ======================================================================================


class Variant(NamedTuple):
    """A kind of build, such as cu126; with fewer numbers, any build of that kind."""

    family: str
    numbers: tuple[int, ...] = ()

    def __str__(self) -> str:
        if self.family == "cuda" and self.numbers:
            return "cu" + "".join(map(str, self.numbers))
        return self.family + ".".join(map(str, self.numbers))

    @staticmethod
    def parse(text: str) -> Variant | None:
        match = re.fullmatch(r"(cpu|xpu)|(cuda|cu|rocm)([0-9]{1,4}(?:\.[0-9]{1,4}){0,2})?", text)
        if not match:
            return None
        family, numbers = match[1] or match[2].replace("cuda", "cu"), numbers_in(text)
        if family != "cu":
            return Variant(family, numbers)
        packed = len(numbers) == 1 and numbers[0] >= 70  # 126 and 92, but not 13
        return Variant("cuda", divmod(numbers[0], 10) if packed else numbers[:2])

    @staticmethod
    def of_version(version: str) -> Variant | None:
        """What a version's local part says: `+cu126`, `+cpu.cxx11.abi`, `+rocm7.14.0a20260617`."""
        match = re.search(r"\+(?:dev)?(cpu|xpu|cu[0-9]+|rocm[0-9]+\.[0-9]+(\.[1-9]$)?)", version)
        return Variant.parse(match[1]) if match else None

    @property
    def exact(self) -> bool:
        return self.family in ("cpu", "xpu") or len(self.numbers) > 1

    def covers(self, other: Variant | None) -> bool:
        if not other or self.exact:
            return other == self
        return other.family == self.family and other.numbers[: len(self.numbers)] == self.numbers


CPU = Variant("cpu")


def parse_version(text: str) -> Version | None:
    from packaging.version import Version

    try:
        return Version(text)
    except ValueError:
        return None


def parse_requirement(text: str) -> Requirement:
    from packaging.requirements import Requirement

    try:
        return Requirement(text)
    except ValueError:
        raise Error(f"{text!r} is not a requirement", "A requirement looks like `scipy` or `scipy>=1.14`.") from None


def date_of(version: str) -> date | None:
    """The build date in `2.15.0.dev20260820+cpu` or `2.10.0+rocm7.14.0a20260617`."""
    match = re.search(r"(?:dev|a|rc)(20[0-9]{2})([0-9]{2})([0-9]{2})(?![0-9a-z])", version)
    try:
        return date(*map(int, match.groups())) if match else None
    except ValueError:
        return None


def rank_of(version: str) -> tuple[Any, ...]:
    """Sorts versions by age. A local part compares as numbers: as text, rocm10 is below rocm7."""
    public, _, local = version.partition("+")
    return parse_version(public), date_of(version) or date.min, numbers_in(local)


def version_matches(wanted: str, version: str) -> bool:
    """As `==` does: a version without a local part stands for any."""
    return parse_version(wanted) in (parse_version(version), parse_version(version.partition("+")[0]))


WHEEL_NAME = re.compile(r"([\w.]+)-([\w.+!]+)(?:-([0-9][\w.]*))?-([\w.]+-[\w.]+-[\w.]+)\.whl", re.ASCII)


@dataclass(frozen=True)
class Wheel:
    """A wheel and where to get it. Its name has been checked against WHEEL_NAME."""

    filename: str
    url: str
    sha256: str = ""  # as published, or as computed once it is cached
    index: str = ""  # the index that lists it, if one does

    @staticmethod
    def at(link: str, index: str = "") -> Wheel | None:
        """The wheel that a link leads to; None if it leads to something else."""
        parts = urlsplit(link)
        filename = unquote(parts.path.rpartition("/")[2])
        match = WHEEL_NAME.fullmatch(filename) if len(filename) < 256 else None
        if not match or not parse_version(match[2]):
            return None
        # The CDN takes a literal `+` for a space.
        path = quote(parts.path, safe="/%:@!$&'()*,;=~", errors="surrogateescape")
        sha256 = re.search(r"(?:^|&)sha256=([^&]*)", parts.fragment)
        url = parts._replace(path=path, fragment="").geturl()
        return Wheel(filename, url, sha256[1].lower() if sha256 else "", public_url(index))

    @property
    def name(self) -> str:
        return canonical(self.filename.split("-")[0])

    @property
    def version(self) -> str:
        return self.filename.split("-")[1]

    @property
    def date(self) -> date | None:
        return date_of(self.version)

    @property
    def tag(self) -> str:
        return "-".join(self.filename.removesuffix(".whl").split("-")[-3:])

    @property
    def build_tag(self) -> tuple[int, ...]:
        return numbers_in("-".join(self.filename.split("-")[2:-3]))


@dataclass(frozen=True)
class Build:
    """What a tree is fitted to."""

    version: str
    variant: str
    commit: str  # the source commit
    wheels: tuple[Wheel, ...]  # the project's own, which are placed; the first one names the build
    companions: tuple[Wheel, ...] = ()  # installed as they are, and kept in step (--with torchvision)
    extras: tuple[str, ...] = ()  # all that --with named
    index_url: str = ""  # the --index-url that it came from
    editable_version: str = ""  # what the venv is told, where that is not `version`

    @staticmethod
    def load(state: Mapping[str, Any]) -> Build:
        wheels = {key: tuple(Wheel(**wheel) for wheel in state[key]) for key in ("wheels", "companions")}
        return Build(**{**state, **wheels, "extras": tuple(state["extras"])})

    @property
    def registered_version(self) -> str:
        return self.editable_version or self.version


def version_file_value(text: str, name: str) -> str:
    """A string that `version.py` assigns. The file is matched, never run."""
    match = re.search(rf"""^[ \t]*{name}[ \t]*(?::[^=\n]*)?=[ \t]*(['"])([^'"\n]*)\1""", text, re.MULTILINE)
    return match[2].strip() if match else ""


def metadata_values(metadata: str, name: str) -> list[str]:
    from email.parser import HeaderParser

    return [" ".join(value.split()) for value in HeaderParser().parsestr(metadata).get_all(name, [])]


def requirements_in(metadata: str, markers: Mapping[str, str], extras: Iterable[str] = ()) -> list[Requirement]:
    """The requirements that apply in an environment, with their markers taken off."""
    environments = [{**markers, "extra": extra} for extra in ("", *extras)]
    found = []
    texts = metadata_values(metadata, "Requires-Dist")
    if len(environments) == 1:  # most lines belong to some extra, and parsing them is slow
        texts = [text for text in texts if not re.search(r"""; *extra *== *["'][\w.-]+["']$""", text)]
    for requirement in map(parse_requirement, texts):
        if not requirement.marker or any(map(requirement.marker.evaluate, environments)):
            requirement.marker = None
            found.append(requirement)
    return found


# ======================================================================================
# pip's settings
# ======================================================================================

CONSTRAINTS = "nightly-constraints.txt"  # in a venv, and named by its pip.conf


def without_our_constraint(config: str) -> str:
    """A pip.conf as it was before `with_our_constraint`."""
    ours = rf"file:\S*/{re.escape(CONSTRAINTS)}"
    config = re.sub(rf"^\[install\]\nconstraint = {ours}\n(?=\s*(\[|\Z))", "", config, flags=re.MULTILINE)
    config = re.sub(rf"^constraint = {ours}\n(?![ \t])", "", config, flags=re.MULTILINE)
    return re.sub(rf" {ours}", "", config)


def with_our_constraint(config: str, venv: Path) -> str:
    """A pip.conf that names the venv's constraints as well. Edited as text, to keep its comments."""
    config = without_our_constraint(config)
    config += "\n" if config and not config.endswith("\n") else ""
    uri = (venv / CONSTRAINTS).as_uri()  # pip splits the value at spaces
    section = re.search(r"^\[install\].*\n((?!\[).*\n)*", config, re.MULTILINE)
    if not section:
        return f"{config}[install]\nconstraint = {uri}\n"
    if key := re.compile(r"^constraint[ \t]*[=:]", re.MULTILINE).search(config, *section.span()):
        return f"{config[: key.end()]} {uri}{config[key.end() :]}"
    return f"{config[: section.end()]}constraint = {uri}\n{config[section.end() :]}"


def pip_settings(venv: Path | None) -> dict[str, str]:
    """What `pip install` would be set to. Asking pip takes longer than a whole `pull` should."""
    import configparser

    chosen = os.environ.get("PIP_CONFIG_FILE", "")
    templates = HOST.pip_global + (() if os.path.exists(chosen) else HOST.pip_user)
    xdg = {"XDG_CONFIG_DIRS": "/etc/xdg", "XDG_CONFIG_HOME": "~/.config"}
    folders = [folder for template in templates for folder in expand(template, xdg)]
    files = [folder / HOST.pip_file for folder in (*folders, Path(sys.prefix), venv) if folder]
    sections: dict[str, dict[str, str]] = {"global": {}, "install": {}}
    for path in [] if chosen == os.devnull else [*files, Path(chosen)]:
        parser = configparser.RawConfigParser(strict=False)
        try:
            parser.read_string(without_our_constraint(read_text(path)) if path.is_file() else "")
        except configparser.Error as error:  # its text is left out: it quotes lines that may hold passwords
            raise Error(f"pip's settings in {path} are not valid ({type(error).__name__})", "Mend that file.") from None
        for name in filter(parser.has_section, sections):
            sections[name].update({canonical(key).lstrip("-"): value for key, value in parser.items(name)})
    variables = {canonical(name[4:]): value for name, value in os.environ.items() if name.startswith("PIP_")}
    layers = (sections["global"], sections["install"], variables)
    return {key: value.strip() for layer in layers for key, value in layer.items() if value.strip()}


# ======================================================================================
# HTTP
# ======================================================================================

RETRIES = 4
LONGEST_PAUSE = 120  # seconds of Retry-After that we sit out
PAGE_LIMIT = 64 * MB


def path_of(file_url: str) -> Path:
    from urllib.request import url2pathname

    return Path(url2pathname(urlsplit(file_url).path))


def as_url(location: str) -> str:
    """A URL that we can fetch, from one that the user gave or from a path."""
    location = location.strip()
    if "://" not in location and redact_word(location) == location:
        return local_path(location).as_uri()
    with contextlib.suppress(ValueError):
        parts = urlsplit(location)
        web = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and " " not in parts.netloc
        if web or parts.scheme == "file":
            return location
    raise Error(
        f"{redact_word(location)} is not a usable URL",
        "Give an http(s) URL or a path. In a password, write a space, `/`, `?` and `#` as %20, %2F, %3F and %23.",
    )


def below(url: str, name: str) -> str:
    parts = urlsplit(url)
    return parts._replace(path=f"{parts.path.rstrip('/')}/{name}{'/' if name else ''}").geturl()


class HttpError(Error):
    """A request that failed. With a `pause`, it is worth another try after that many seconds."""

    def __init__(self, cause: str, remedy: str, status: int = 0, pause: float | None = None) -> None:
        super().__init__(cause, remedy)
        self.status, self.pause = status, pause


class Missing(HttpError):
    """The server has no such file."""


def refusal(url: str, response: HTTPResponse) -> HttpError:
    """Explain a response that is not a success."""
    from email.utils import mktime_tz, parsedate_tz

    status, cause = response.status, f"{url} answered {response.status} {response.reason}"
    # S3, behind PyTorch's index, answers 403 with an XML body for what it does not have.
    if status in (404, 410) or (status == 403 and re.search(rb"<Code>(AccessDenied|NoSuchKey)<", response.read(4096))):
        return Missing(cause, "The file is not there. Check the URL, or choose another build.", status)
    if status not in (408, 429) and status < 500:
        remedy = "Access is not allowed. Check the credentials in the URL or in your netrc, and your proxy."
        return HttpError(cause, remedy if status in (401, 403, 407) else "Check the URL.", status)
    after = response.headers.get("Retry-After", "").strip()
    moment = parsedate_tz(after)
    pause = max(0, mktime_tz(moment) - time.time()) if moment else float((numbers_in(after) or (0,))[0])
    if pause > LONGEST_PAUSE:
        return HttpError(cause, f"The server asks for a pause: try again in {pause:.0f} s.", status)
    return HttpError(cause, "Try again later, or work from the cache with --offline.", status, pause)


def parse_netrc(text: str) -> dict[str, str]:
    """`user:password` for each host. The `default` entry names no host, so it goes to none."""
    import netrc

    # Its constructor takes only a path, and would stumble over a byte-order mark. Some
    # versions also misread a comment that follows a blank line.
    parser = netrc.netrc(os.devnull)
    clean = "".join(f"{line}\n" for _, line in content_lines(text))
    try:
        parser._parse("netrc", io.StringIO(clean), False)  # type: ignore[attr-defined]
    except netrc.NetrcParseError:
        # The error's text is left out: it may quote a password.
        raise ValueError("it is not a valid netrc file") from None
    logins = {}
    for host, (user, _, password) in parser.hosts.items():
        if host != "default":
            logins[host.lower()] = f"{user}:{password or ''}"
    return logins


class Http:
    """Requests through the user's proxy and certificates, with each host's own credentials."""

    def __init__(self, log: Log, settings: Mapping[str, str], offline: bool) -> None:
        self.log, self.settings, self.offline = log, settings, offline
        self.timeout = network_timeout()
        self._logins: dict[tuple[str, str], str] = {}

    @cached_property
    def _tls(self) -> SSLContext:
        import ssl

        context = ssl.create_default_context()
        bundles = {self.settings.get("cert"), *map(os.environ.get, ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"))}
        for bundle in filter(None, bundles):
            try:
                context.load_verify_locations(*((None, bundle) if os.path.isdir(bundle) else (bundle,)))
            except OSError as error:
                raise Error(f"cannot load the CA bundle {bundle}: {error}", "Mend the setting that names it.") from None
        if certificate := self.settings.get("client-cert"):
            context.load_cert_chain(certificate)
        return context

    @cached_property
    def _netrc(self) -> dict[str, str]:
        """Logins by host. A `default` entry names no host, so it goes to none."""
        names = [os.environ["NETRC"]] if os.environ.get("NETRC") else ["~/.netrc", "~/_netrc"]
        logins = {}
        for path in map(local_path, reversed(names)):
            try:
                logins.update(parse_netrc(read_text(path)))
            except ValueError as error:
                self.log.warn(f"ignoring {path}: {error}")
        return logins

    def learn(self, url: str) -> str:
        """Keep a URL's credentials for its host, and return it without them."""
        parts = urlsplit(url)
        login, _, host = parts.netloc.rpartition("@")
        if login:
            self._logins[parts.scheme, host.lower()] = unquote(login if ":" in login else f"{login}:")
        return parts._replace(netloc=host).geturl()

    def _request(self, url: str, headers: Mapping[str, str]) -> HTTPResponse:
        import base64
        from urllib import request

        parts = urlsplit(url)
        headers = {"User-Agent": f"nightly.py/{__version__}", **headers}
        if login := self._logins.get((parts.scheme, parts.netloc.lower())) or self._netrc.get(parts.hostname or "/"):
            headers["Authorization"] = "Basic " + base64.b64encode(login.encode()).decode()
        proxies = {k: v for k, v in request.getproxies().items() if k != "no"}
        proxy = self.settings.get("proxy") or proxies.get(parts.scheme) or proxies.get("all")
        opener = request.OpenerDirector()  # a bare one, which follows no redirect and raises for no status
        opener.add_handler(request.ProxyHandler({parts.scheme: proxy} if proxy and parts.scheme != "file" else {}))
        if "https" in (parts.scheme, (proxy or "").partition(":")[0]):
            opener.add_handler(request.HTTPSHandler(context=self._tls))
        for handler in (request.HTTPHandler(), request.FileHandler(), request.UnknownHandler()):
            opener.add_handler(handler)
        response: HTTPResponse = opener.open(request.Request(url, headers=dict(headers)), timeout=self.timeout)
        return response

    @contextlib.contextmanager
    def failures(self, url: str) -> Iterator[None]:
        """Turn whatever the network raises into an HttpError."""
        import ssl
        from http.client import HTTPException

        try:
            yield
        except (OSError, HTTPException, ValueError) as error:
            reason = error.reason if type(error).__name__ == "URLError" and hasattr(error, "reason") else error
            cause = f"cannot get {url}: {reason or type(reason).__name__}"
            if isinstance(reason, ssl.SSLCertVerificationError):
                raise HttpError(cause, "Name your CA bundle in SSL_CERT_FILE, or in pip's `cert` setting.") from None
            if isinstance(reason, (FileNotFoundError, NotADirectoryError)):
                raise Missing(cause, "Check the path.", 404) from None
            remedy = "Check the URL, your connection and your proxy, or work from the cache with --offline."
            raise HttpError(cause, remedy, pause=None if isinstance(reason, ValueError) else 0) from None

    def open(self, url: str, headers: Mapping[str, str] | None = None) -> HTTPResponse:
        """One try at a GET, following redirects."""
        if self.offline and not url.startswith("file:"):
            raise Error(f"{url} is not in the cache", "Run once without --offline.")
        for _ in range(10):
            with self.failures(url):
                url = self.learn(url)
                response = self._request(url, headers or {})
                self.log.debug(f"GET {url} {(headers or {}).get('Range', '')} -> {response.status}")
                if response.status in (200, 206, None):  # a file has no status
                    return response
                with response:
                    if response.status // 100 != 3 or "Location" not in response.headers:
                        raise refusal(url, response)
                    target = urljoin(url, response.headers["Location"])
                if urlsplit(target).scheme not in ("https", urlsplit(url).scheme):
                    raise HttpError(f"{url} redirects to {target}, which is less secure", "Check the URL.")
                url = target
        raise HttpError(f"{url} redirects in a circle", "Check the URL.")

    def retrying(self, attempt: Callable[[], T], progress: Callable[[], int] = int) -> T:
        """Try again after passing faults. A try that got further than any before costs nothing."""
        failures, furthest = 0, progress()
        while True:
            try:
                return attempt()
            except HttpError as error:
                failures = 1 if progress() > furthest else failures + 1
                furthest = max(furthest, progress())
                if error.pause is None or failures > RETRIES:
                    raise
                pause = max(error.pause, 0.125 * 2**failures)
                self.log.say("Retrying", f"in {pause:.1f} s: {error}")
                time.sleep(pause)

    def page(self, url: str) -> tuple[str, str]:
        """The text of an index page, and the URL that it came from in the end."""
        url += "index.html" if url.startswith("file:") else ""

        def attempt() -> tuple[str, str]:
            deadline, body = time.monotonic() + 10 * self.timeout, bytearray()
            with self.open(url, {"Accept": "text/html"}) as response, self.failures(url):
                length = content_length(response) or 0
                while max(length, len(body)) <= PAGE_LIMIT and (chunk := response.read1(1 << 20)):
                    body += chunk
                    if time.monotonic() > deadline:
                        raise TimeoutError("the page takes too long")
                if max(length, len(body)) > PAGE_LIMIT:
                    raise Error(f"{url} is over {human_size(PAGE_LIMIT)}, the limit for a page", "Check the URL.")
                if len(body) < length:  # half a page would make an older build look like the newest
                    raise ConnectionError("the page was cut short")
                return decode_text(bytes(body)), response.url

        return self.retrying(attempt)


def content_length(response: HTTPResponse) -> int | None:
    """The size of the whole file, also when the response holds a part of it."""
    text = response.headers.get("Content-Range" if response.status == 206 else "Content-Length", "")
    return numbers_in(text)[-1] if text[-1:].isdigit() else None


# ======================================================================================
# Downloads
# ======================================================================================

WHEEL_LIMIT = 64_000 * MB


def edition_of(response: HTTPResponse) -> str:
    """What tells one upload of a file from the next; nothing if the server does not say."""
    tag = response.headers.get("ETag", "")
    return tag if tag and not tag.startswith("W/") else response.headers.get("Last-Modified", "")


class Download:
    """A file arriving on another thread. It resumes, and may be read while it grows."""

    def __init__(self, http: Http, url: str, path: Path, stop: threading.Event) -> None:
        self.http, self.url, self.path, self.stop = http, url, path, stop
        self._note = path.with_name("download.json")
        note = load_state(self._note) or {}
        self.size: int | None = note.get("size")
        self.edition: str = note.get("edition", "")
        self.have = 0  # bytes on disk that are known to belong to this edition
        self._over = False
        self._news = threading.Condition()
        self._task = Task(self._run)

    def wait(self, size: int) -> None:
        """Block until that many bytes are on disk, or all there are."""
        while self.have < size and not self._over:
            with self._news:
                self._news.wait_for(lambda: self.have >= size or self._over, 0.2)
        if self.have < size:
            self.sha256()

    def sha256(self) -> str:
        """Wait for the end."""
        return self._task.result()

    def open_range(self, start: int, last: int | str = "") -> HTTPResponse:
        return self.http.open(self.url, {"Range": f"bytes={start}-{last}", "If-Range": self.edition})

    def continues(self, response: HTTPResponse, start: int) -> bool:
        """Is this the same file from that offset? Checked here too, as servers may ignore If-Range."""
        offset = numbers_in(response.headers.get("Content-Range", ""))[:1]
        found = (response.status, offset, edition_of(response), content_length(response))
        return found == (206, (start,), self.edition, self.size)

    def _run(self) -> str:
        try:
            return self.http.retrying(self._attempt, lambda: self.have)
        finally:
            self._over = True
            self._advance(self.have)

    def _advance(self, have: int) -> None:
        with self._news:
            self.have = have
            self._news.notify_all()

    def _connect(self) -> tuple[HTTPResponse, int]:
        """A response, and the offset at which it starts."""
        # One byte is left to ask for even if all are here: the answer confirms the edition.
        start = min(self.path.stat().st_size, self.size - 1) if self.path.exists() and self.size else 0
        if start and self.edition:
            try:
                response = self.open_range(start)
            except HttpError as error:
                if error.status != 416:
                    raise
            else:
                if self.continues(response, start):
                    self.http.log.say("Resuming", f"after {human_size(start)}")
                    return response, start
                if response.status != 206:
                    return response, 0
                response.close()
        return self.http.open(self.url), 0

    def _start_over(self, response: HTTPResponse) -> None:
        self._advance(0)
        self.path.write_bytes(b"")
        self.size, self.edition = content_length(response), edition_of(response)
        write_atomically(self._note, dump_state({"size": self.size, "edition": self.edition}))

    def _attempt(self) -> str:
        response, start = self._connect()
        with response:
            if not start:
                self._start_over(response)
            self._check_size(self.size or 0)
            require_space(self.path.parent, (self.size or 0) - start, f"download {self.path.name}")
            os.truncate(self.path, start)
            hasher, meter = sha256_of(self.path), self.http.log.meter(self.size, start)
            self._advance(start)
            with self.path.open("ab") as file:
                while chunk := self._read(response):
                    file.write(chunk)
                    file.flush()
                    hasher.update(chunk)
                    self._advance(self.have + len(chunk))
                    self._check_size(self.have)
                    meter(self.have)
        return hasher.hexdigest()

    def _read(self, response: HTTPResponse) -> bytes:
        if self.stop.is_set():
            raise Error("the download was stopped")
        with self.http.failures(self.url):
            chunk = response.read1(1 << 20)
            if not chunk and self.size not in (None, self.have):
                raise ConnectionError(f"the download was cut after {self.have:,} of {self.size:,} bytes")
        return chunk

    def _check_size(self, size: int) -> None:
        if size > WHEEL_LIMIT:
            raise Error(f"{self.url} is over {human_size(WHEEL_LIMIT)}, the limit for a wheel", "Check the URL.")


class Preview(io.RawIOBase):
    """A download as a seekable file, whose parts are fetched ahead through Range requests.

    A zip's directory is at its end. Reading it early lets unpacking, git and the installer
    all work while the rest arrives.
    """

    BLOCK = 1 << 18

    def __init__(self, download: Download, size: int) -> None:
        self.download, self.size, self.position = download, size, 0
        self.blocks: dict[int, bytes] = {}

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0, /) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def read(self, size: int = -1, /) -> bytes:
        start = self.position
        end = self.position = self.size if size < 0 else min(start + size, self.size)
        for offset, block in self.blocks.items():
            if offset <= start and end <= offset + len(block):
                return block[start - offset : end - offset]
        offset, limit = start - start % self.BLOCK, min(end + self.BLOCK, self.size)
        with self.download.open_range(offset, limit - 1) as response, self.download.http.failures(self.download.url):
            if not self.download.continues(response, offset):
                raise ConnectionError("the server does not serve ranges")
            self.blocks[offset] = response.read()
        return self.blocks[offset][start - offset : end - offset]

    def agrees(self) -> bool:
        """Is what was read ahead what arrived in the end? Only then does the hash cover it."""
        with self.download.path.open("rb") as file:
            for offset, block in self.blocks.items():
                file.seek(offset)
                if file.read(len(block)) != block:
                    return False
        return True


# ======================================================================================
# Indexes
# ======================================================================================

MIRROR = "https://download.pytorch.org/whl/nightly"
STALE = timedelta(days=7)  # a variant that lags the others by more is no longer being built


class Tag(NamedTuple):
    name: str
    attributes: Mapping[str, str | None]


def tags_in(html: str) -> list[Tag]:
    """The start tags of a page."""
    from html.parser import HTMLParser

    tags = []

    class Collector(HTMLParser):
        def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
            tags.append(Tag(tag, dict(attrs)))

    # The parser raises AssertionError for a `<![` that it does not know. To browsers, that starts a comment.
    Collector().feed(html.replace("<![", "<!_"))
    return tags


def links_in(html: str, url: str) -> list[str]:
    """The absolute links of a simple-index page, without yanked files and foreign schemes."""
    schemes = ("http", "https", urlsplit(url).scheme)
    base = url
    links = []
    for tag in tags_in(html):
        href = tag.attributes.get("href")
        if href is None:
            continue
        try:
            link = urljoin(base, href.strip())
            scheme = urlsplit(link).scheme
        except ValueError:
            continue
        if tag.name == "base":
            base = link
        elif tag.name == "a" and scheme in schemes and "data-yanked" not in tag.attributes:
            links.append(link)
    return links


def read_index(http: Http, index: str, name: str) -> list[Wheel]:
    """Every wheel of one distribution on a simple index."""
    wheels = (Wheel.at(link, index) for link in links_in(*http.page(below(index, name))))
    return [wheel for wheel in wheels if wheel and wheel.name == name]


def last_date(wheels: Iterable[Wheel]) -> date:
    return max(filter(None, map(date_of, {wheel.version for wheel in wheels})), default=date.min)


class Mirror:
    """The nightlies of one distribution, on a mirror that has an index for each variant."""

    def __init__(self, http: Http, url: str, name: str) -> None:
        self.http, self.url, self.name = http, url, name
        self._pages: dict[Variant, Task[list[Wheel]]] = {}

    def index(self, variant: Variant) -> str:
        return below(self.url, str(variant))

    @cached_property
    def variants(self) -> list[Variant]:
        """Those that are listed, highest first. The listing mixes them with package names."""
        links = links_in(*self.http.page(below(self.url, "")))
        names = {re.sub(r"/(index\.html)?$", "", urlsplit(link).path).rpartition("/")[2] for link in links}
        found = [variant for name in names if (variant := Variant.parse(name)) and str(variant) == name]
        return sorted((variant for variant in found if variant.exact), reverse=True)

    def _read(self, variant: Variant) -> list[Wheel]:
        try:
            return [wheel for wheel in read_index(self.http, self.index(variant), self.name) if wheel.date]
        except HttpError as error:
            # Some mirrors give a bare 403 for a missing page. If they show us the listing, it was that.
            if isinstance(error, Missing) or (error.status == 403 and variant not in self.variants):
                return []
            raise

    def wheels(self, *variants: Variant) -> dict[Variant, list[Wheel]]:
        """Each variant's dated wheels, read in parallel and once."""
        for variant in variants:
            if variant not in self._pages:
                self._pages[variant] = Task(partial(self._read, variant))
        return {variant: self._pages[variant].result() for variant in variants}

    def live(self, wanted: Variant) -> list[Variant]:
        """The variants of a kind that are still being built, highest first."""
        pages = self.wheels(CPU, *filter(wanted.covers, self.variants))
        newest = max(map(last_date, pages.values()))
        return [v for v, wheels in pages.items() if wanted.covers(v) and wheels and newest - last_date(wheels) <= STALE]

    def is_stale(self, variant: Variant) -> bool:
        last = last_date(self.wheels(variant)[variant])
        if today() - last <= STALE:
            return False
        with contextlib.suppress(HttpError):
            if others := self.wheels(CPU)[CPU]:
                return last_date(others) - last > STALE
        return True

    def lacks(self, wanted: Variant) -> Error:
        """The error for a variant that has no builds here."""
        try:
            pages = self.wheels(*reversed(self.variants))
        except Missing as error:
            cause = f"found no {wanted} builds at {below(self.index(wanted), self.name)}, and {error}"
            return Error(cause, "Check --mirror, and that you are allowed to read it.")
        newest = max(map(last_date, pages.values()), default=date.min)
        names = {
            str(variant): f" (until {last_date(wheels)})" if newest - last_date(wheels) > STALE else ""
            for variant, wheels in pages.items()
            if wheels
        }
        return Error(
            f"{self.url} has no {'such variant as' if wanted.exact else 'current variant of'} {wanted} for {self.name}",
            did_you_mean(str(wanted), names) + f"It has: {some((name + note for name, note in names.items()), 40)}.",
        )


# ======================================================================================
# Hardware
# ======================================================================================

# The oldest driver for each major version of CUDA: on Linux, on Windows.
CUDA_DRIVERS = {11: ((450, 80, 2), (452, 39)), 12: ((525, 60, 13), (528, 33)), 13: ((580,), (580,))}


@dataclass(frozen=True)
class Hardware:
    driver: str = ""  # NVIDIA's
    capabilities: tuple[str, ...] = ()  # of NVIDIA's cards
    amd: tuple[str, ...] = ()
    intel: tuple[str, ...] = ()  # discrete cards only

    def __str__(self) -> str:
        cards = f"compute capability {some(self.capabilities)}" if self.capabilities else "card unknown"
        found = (
            self.driver and f"NVIDIA driver {self.driver}, {cards}",
            self.amd and f"AMD {some(self.amd)}",
            self.intel and f"Intel card at {some(self.intel)}",
        )
        return "; ".join(str(part) for part in found if part) or "no supported GPU found"

    def objection(self, cuda: Variant) -> str:
        """Why the NVIDIA driver or a card cannot run that build; nothing if they can."""
        major = cuda.numbers[0]
        known = min(max(major, min(CUDA_DRIVERS)), max(CUDA_DRIVERS))
        needed = CUDA_DRIVERS[known][HOST is WINDOWS]
        if numbers_in(self.driver) < needed:
            return f"{cuda} needs driver {'.'.join(map(str, needed))} or newer, and this one is {self.driver}"
        if major > known:
            return f"nightly.py does not know which driver {cuda} needs"
        oldest, newest = ((5, 0), (9, 0)) if cuda.numbers <= (12, 6) else ((7, 5), (99, 0))
        unfit = [card for card in self.capabilities if not oldest <= numbers_in(card) <= newest]
        return f"{cuda} does not support compute capability {some(unfit)}" if unfit else ""


def detect_hardware(log: Log, root: Path = Path("/")) -> Hardware:
    def ask(program: str, *arguments: str) -> str:
        with contextlib.suppress(Error):
            if path := shutil.which(program):
                output = run(log, [path, *arguments], timeout=15)
                return "" if output.code else output.text
        return ""

    def read(path: Path) -> str:
        with contextlib.suppress(OSError):
            return read_text(path).strip()
        return ""

    def is_discrete_intel(device: Path) -> bool:
        on_root_bus = device.name.split(":")[1:2] == ["00"]  # where an integrated GPU sits
        return not on_root_bus and read(device / "vendor") == "0x8086" and read(device / "class").startswith("0x03")

    smi = ask("nvidia-smi", "--query-gpu=driver_version,compute_cap", "--format=csv,noheader")
    reports = [smi, read(root / "sys/module/nvidia/version"), read(root / "proc/driver/nvidia/version")]
    driver = re.search(r"(?<![\w.])\d{3,4}\.\d+(\.\d+)?", "\n".join(reports))
    return Hardware(
        driver[0] if driver else "",
        tuple(sorted(set(re.findall(r",\s*(\d+\.\d+)", smi)))),
        tuple(sorted(set(re.findall(r"gfx[0-9a-f]+", ask("rocm_agent_enumerator"))) - {"gfx000"})),
        tuple(device.name for device in sorted(root.glob("sys/bus/pci/devices/*")) if is_discrete_intel(device)),
    )


# ======================================================================================
# Archives
# ======================================================================================

MEMBER_LIMIT = 500_000
DIRECTORY_LIMIT = 64 * MB
UNPACKED_LIMIT = 128_000 * MB
TEXT_LIMIT = 16 * MB  # for the files that are read into memory
BIG_WHEEL = 4 * MB  # worth a preview
BIG_MEMBER = 32 * MB  # compressed; worth starting first
SMALL_MEMBER = 100_000  # compressed; costs more in Python than in zlib
TEXTS = re.compile(r"[^/]+\.dist-info/(METADATA|WHEEL|entry_points\.txt|top_level\.txt)|[^/]+/version\.py")
# A part that climbs, is empty or is `.git` in a spelling that some file system takes for it.
UNSAFE_PART = re.compile(r"/(?i:[. ]*|\.git[. ]*|git~\d)/")
UNSAFE_CHARACTER = re.compile(r"[\\:\x00-\x1f\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")


class BadWheel(Error):
    def __init__(self, wheel: Wheel, fault: str) -> None:
        super().__init__(
            f"{wheel.url} is not a usable wheel: {fault}",
            "It was not cached. Run the command again, and if this stays, choose another build.",
        )


@contextlib.contextmanager
def judging(wheel: Wheel) -> Iterator[None]:
    """Put what goes wrong in reading an archive down to the wheel."""
    try:
        yield
    except (ValueError, struct.error, zlib.error, FileExistsError) as error:
        raise BadWheel(wheel, str(error)) from None


class Member(NamedTuple):
    size: int
    crc: int
    executable: bool


class Packed(NamedTuple):
    """A member as the archive holds it."""

    offset: int  # of its header
    length: int
    deflated: bool
    name: str
    member: Member


class Seekable(Protocol):
    """A file on disk, or a Preview."""

    def seek(self, offset: int, whence: int = ..., /) -> int: ...

    def read(self, size: int = ..., /) -> bytes: ...


class LimitedReader:
    """Keeps zipfile from reading a directory of any size into memory."""

    def __init__(self, archive: Seekable) -> None:
        self._archive = archive

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        return self._archive.seek(offset, whence)

    def tell(self) -> int:
        return self._archive.seek(0, os.SEEK_CUR)

    def read(self, size: int = -1, /) -> bytes:
        if size > DIRECTORY_LIMIT:
            raise ValueError(f"its directory is over {human_size(DIRECTORY_LIMIT)}, the limit")
        return self._archive.read(size)


def directory_records(archive: IO[bytes] | Preview) -> Iterator[Packed]:
    import zipfile

    try:
        directory = zipfile.ZipFile(LimitedReader(archive))
    except (zipfile.BadZipFile, NotImplementedError) as error:
        raise ValueError(str(error)) from None
    for info in directory.infolist():
        name, mode = info.orig_filename, info.external_attr >> 16
        if not 0 <= info.header_offset <= directory.start_dir - info.compress_size:
            raise ValueError("its directory is damaged")
        if UNSAFE_PART.search(f"/{name.removesuffix('/')}/") or UNSAFE_CHARACTER.search(name):
            raise ValueError(f"its member {name!r} has an unsafe path")
        if stat.S_ISLNK(mode):
            raise ValueError(f"its member {name!r} is a symlink")
        if info.compress_type not in (0, 8) or info.flag_bits & 1:
            raise ValueError(f"its member {name!r} is neither stored nor deflated")
        member = Member(info.file_size, info.CRC, bool(mode & 0o111))
        yield Packed(info.header_offset, info.compress_size, bool(info.compress_type), name, member)


def checked_members(archive: IO[bytes] | Preview) -> list[Packed]:
    """The archive's files in stored order, if all of them are safe to unpack."""
    records = list(islice(directory_records(archive), MEMBER_LIMIT + 1))
    if len(records) > MEMBER_LIMIT:
        raise ValueError(f"it has more than {MEMBER_LIMIT:,} members, the limit")
    files = sorted(packed for packed in records if not packed.name.endswith("/"))
    if sum(packed.member.size for packed in files) > UNPACKED_LIMIT:
        raise ValueError(f"it unpacks to more than {human_size(UNPACKED_LIMIT)}, the limit")
    names = {packed.name for packed in files}
    if len(names) < len(files) or not names.isdisjoint(folders_of(names)):
        raise ValueError("two of its members have the same path")
    return files


def inflate(archive: IO[bytes] | Preview, packed: Packed, wait: Callable[[int], object]) -> Iterator[bytes]:
    """A member's content in bounded pieces. `wait` blocks until the archive is that long."""
    wait(packed.offset + 30)
    archive.seek(packed.offset)
    position = packed.offset + 30 + sum(struct.unpack("<26xHH", archive.read(30)))
    end, stream = position + packed.length, zlib.decompressobj(-zlib.MAX_WBITS)
    archive.seek(position)
    for start in range(position, end, 1 << 17):
        size = min(1 << 17, end - start)
        wait(start + size)
        data = archive.read(size)
        if not data:
            return
        if not packed.deflated:
            yield data
        while packed.deflated and not stream.eof and (piece := stream.decompress(data, 1 << 20)):
            yield piece
            data = stream.unconsumed_tail


def content_of(archive: IO[bytes] | Preview, packed: Packed, wait: Callable[[int], object] = int) -> Iterator[bytes]:
    """The same pieces, checked against the directory."""
    size = crc = 0
    for piece in inflate(archive, packed, wait):
        size, crc = size + len(piece), zlib.crc32(piece, crc)
        if size > packed.member.size:
            break
        yield piece
    if (size, crc) != packed.member[:2]:
        raise ValueError(f"its member {packed.name!r} fails the size or CRC check")


def read_directory(wheel: Wheel, source: Path | Preview) -> tuple[list[Packed], dict[str, str]]:
    """A wheel's members, and the few texts that describe it."""
    with judging(wheel), source.open("rb") if isinstance(source, Path) else source as archive:
        files = checked_members(archive)
        wanted = {
            re.sub(r".*\.dist-info/", "", packed.name): packed for packed in files if TEXTS.fullmatch(packed.name)
        }
        if "METADATA" not in wanted:
            raise ValueError("it has no METADATA")
        if sum(packed.member.size for packed in wanted.values()) > TEXT_LIMIT:
            raise ValueError(f"its metadata is over {human_size(TEXT_LIMIT)}, the limit")
        return files, {name: decode_text(b"".join(content_of(archive, packed))) for name, packed in wanted.items()}


def write_member(path: str, pieces: Iterable[bytes], executable: bool, stamp: int) -> None:
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
    descriptor = os.open(path, flags, 0o777 if executable else 0o666)
    try:
        for piece in pieces:
            while piece:
                piece = piece[os.write(descriptor, piece) :]
    finally:
        os.close(descriptor)
    os.utime(path, (stamp, stamp))


class Entry:
    """One wheel in the cache: the archive, and its members unpacked under `files/`.

    Every unpacked file has the modification time `stamp`, so one that was written to stands
    out. While `arrival` runs, the entry is described but its files are not there yet.
    """

    def __init__(self, folder: Path, wheel: Wheel, texts: Mapping[str, str], stamp: int, size: int) -> None:
        self.folder, self.wheel, self.texts, self.stamp, self.size = folder, wheel, texts, stamp, size
        self.stamp_ns = stamp * 10**9  # one number for the records of all placed files to share
        self.arrival: Task[None] | None = None

    @staticmethod
    def load(folder: Path) -> Entry | None:
        state = load_state(folder / "entry.json")
        return Entry(folder, Wheel(**state.pop("wheel")), **state) if state else None

    @cached_property
    def members(self) -> dict[str, Member]:
        if state := load_state(self.folder / "members.json"):
            return {name: Member(*values) for name, values in state["members"].items()}
        return {packed.name: packed.member for packed in read_directory(self.wheel, self.archive)[0]}

    @property
    def archive(self) -> Path:
        return self.folder / self.wheel.filename

    @property
    def version_file(self) -> str:
        return self.texts.get(f"{self.wheel.name}/version.py", "")

    @property
    def variant(self) -> Variant:
        """From the name or, since PyPI allows no local part there, from `version.py`."""
        inner = version_file_value(self.version_file, "__version__")
        return Variant.of_version(self.wheel.version) or Variant.of_version(inner) or CPU

    def is_of(self, wheel: Wheel) -> bool:
        ours = self.wheel
        if wheel.sha256 or ours.filename != wheel.filename:
            return (ours.filename, ours.sha256) == (wheel.filename, wheel.sha256)
        return ours.index == wheel.index if wheel.index else ours.url == wheel.url

    def wait(self) -> Entry:
        if self.arrival:
            self.arrival.result()
        return self

    def unpack(self, folder: Path, listing: Sequence[Packed], wait: Callable[[int], None]) -> None:
        """Unpack and check members of the archive in that folder.

        The small members make a single job: more threads would only fight over the interpreter.
        The others follow as they arrive, but the big ones first, as one can take as long as all the rest.
        """
        files = folder / "files"
        failures: list[Exception] = []
        small = [packed for packed in listing if packed.length <= SMALL_MEMBER]
        others = [[packed] for packed in listing if packed.length > SMALL_MEMBER]
        jobs = iter([small, *sorted(others, key=lambda job: -(job[0].length // BIG_MEMBER))])

        def work() -> None:
            try:
                with judging(self.wheel), open(under(folder, self.wheel.filename), "rb") as archive:
                    while not failures and (job := next(jobs, None)) is not None:
                        for packed in job:
                            pieces = content_of(archive, packed, wait)
                            write_member(under(files, packed.name), pieces, packed.member.executable, self.stamp)
            except Exception as error:
                failures.append(error)

        for name in sorted(folders_of(packed.name for packed in listing) | {""}):
            os.makedirs(under(files, name), exist_ok=True)
        for task in [Task(work) for _ in range(max(2, min(os.cpu_count() or 1, 6)))]:
            task.result()
        if failures:
            raise failures[0]

    def damaged(self, names: Iterable[str]) -> set[str]:
        """Those of the members that are missing or were written to."""
        found, files = set(), self.folder / "files"
        for name in names:
            member, path = self.members[name], under(files, name)
            status = lstat(path)
            if not status or status.st_size != member.size:
                found.add(name)
            elif status.st_mtime_ns != self.stamp_ns or (member.executable and not status.st_mode & 0o100):
                if crc_of(path) != member.crc:
                    found.add(name)
                else:  # only restored from an archive that forgot times or modes
                    os.chmod(path, status.st_mode | 0o111 * member.executable)
                    os.utime(path, (self.stamp, self.stamp))
        return found


# ======================================================================================
# Cache
# ======================================================================================


def cache_home() -> Path:
    if chosen := os.environ.get("NIGHTLY_CACHE_DIR"):
        return local_path(chosen)
    return next(path for template in HOST.cache_homes for path in expand(template)) / "nightly.py"


class Cache:
    """Unpacked wheels. An entry is built under `partial/`, and published by one rename."""

    def __init__(self, log: Log, http: Http) -> None:
        self.log, self.http = log, http
        self.root = cache_home() / f"v{FORMAT}"
        self.cap = number_setting("NIGHTLY_CACHE_MAX_SIZE", 20_000 * MB, SIZE_UNITS)
        self.before_use: Callable[[str], None] = lambda key: None  # a tree claims the entry here
        self._open: dict[Wheel, Entry] = {}
        self._stop = threading.Event()

    def lock(self, name: str) -> Lock:
        return Lock(self.root / "locks" / name)

    def entries(self, prefix: str = "") -> list[Entry]:
        folders = sorted((self.root / "wheels").glob(f"{prefix}*"))
        return [entry for folder in folders if (entry := Entry.load(folder))]

    def find(self, wheel: Wheel) -> Entry | None:
        return next((entry for entry in self.entries(f"{wheel.name}-{wheel.version}-") if entry.is_of(wheel)), None)

    def open(self, wheel: Wheel) -> Entry:
        """The wheel's entry, as soon as it is described. `Entry.wait` waits for its files."""
        if wheel not in self._open:
            known = self.find(wheel)
            # The same name on another index may be another file.
            key = f"{wheel.name}-{wheel.version}-{digest(wheel.filename + (wheel.sha256 or wheel.index or wheel.url))}"
            key = known.folder.name if known else key
            self.before_use(key)
            with contextlib.ExitStack() as held:
                held.enter_context(self.lock(key)).wait(self.log, wheel.filename)
                entry = Entry.load(self.root / "wheels" / key) or self._fetch(wheel, key, held)
            with contextlib.suppress(OSError):
                os.utime(entry.folder / "entry.json")  # when it was last used
            self._open[wheel] = entry
        return self._open[wheel]

    @contextlib.contextmanager
    def _discarding_bad(self, folder: Path) -> Iterator[None]:
        """A cut download is kept, to be resumed; a bad one is not, nor one that filled the disk."""
        try:
            yield
        except BaseException as error:
            remove(folder if isinstance(error, (BadWheel, OSError)) else folder / "files")
            raise

    def _fetch(self, wheel: Wheel, key: str, held: contextlib.ExitStack) -> Entry:
        folder = self.root / "partial" / key
        remove(folder / "files")
        folder.mkdir(parents=True, exist_ok=True)
        self.log.say("Downloading", wheel.url)
        began = time.monotonic()
        download = Download(self.http, wheel.url, folder / wheel.filename, self._stop)
        with self._discarding_bad(folder):
            preview, listing, texts = self._describe(wheel, download)
            size = sum(packed.member.size for packed in listing)
            require_space(folder, size + (download.size or 0) - download.have, f"unpack {wheel.filename}")
        # A whole, even second survives tar and zip.
        stamp = int(time.time()) // 2 * 2
        entry = Entry(self.root / "wheels" / key, wheel, texts, stamp, size + (download.size or download.have))
        entry.members = {packed.name: packed.member for packed in listing}
        lock = held.pop_all()

        def wait(size: int) -> None:
            if self._stop.is_set():
                raise Error("the unpacking was stopped")
            download.wait(size)

        def arrive() -> None:
            with lock, self._discarding_bad(folder):
                entry.unpack(folder, listing, wait)
                sha256 = self._verified(wheel, download)
                if preview and not preview.agrees():
                    raise BadWheel(wheel, "it changed on the server during the download")
                self._publish(entry, folder, replace(wheel, url=public_url(wheel.url), sha256=sha256))
                self.log.debug(f"Downloading and unpacking took {time.monotonic() - began:.2f} s; sha256 {sha256}")

        entry.arrival = Task(arrive)
        return entry if preview else entry.wait()

    def _describe(self, wheel: Wheel, download: Download) -> tuple[Preview | None, list[Packed], dict[str, str]]:
        download.wait(1)
        if download.size and download.size > BIG_WHEEL and download.edition and wheel.url.startswith("http"):
            preview = Preview(download, download.size)
            with contextlib.suppress(HttpError, BadWheel):  # the whole file will tell
                return preview, *read_directory(wheel, preview)
        self._verified(wheel, download)
        return None, *read_directory(wheel, download.path)

    @staticmethod
    def _verified(wheel: Wheel, download: Download) -> str:
        sha256 = download.sha256()
        if wheel.sha256 not in ("", sha256):
            raise BadWheel(wheel, f"its sha256 is {sha256}, where {wheel.sha256} was expected")
        return sha256

    @staticmethod
    def _publish(entry: Entry, folder: Path, wheel: Wheel) -> None:
        entry.wheel = wheel
        state = {"wheel": asdict(wheel), "texts": entry.texts, "stamp": entry.stamp, "size": entry.size}
        write_atomically(folder / "members.json", dump_state({"members": entry.members}))
        write_atomically(folder / "entry.json", dump_state(state))
        remove(folder / "download.json")
        remove(entry.folder)  # one that had lost its entry.json
        entry.folder.parent.mkdir(exist_ok=True)
        os.rename(folder, entry.folder)

    def repair(self, entry: Entry, names: Collection[str]) -> None:
        """Make sure that those members are as the wheel has them."""
        if entry.arrival or not names:  # what is being unpacked is checked as it is written
            return
        with self.lock(entry.folder.name) as lock:
            lock.wait(self.log, entry.wheel.filename)
            if not (damaged := entry.damaged(names)):
                return
            self.log.say("Repairing", f"{count(len(damaged), 'altered file')} in the cache: {some(sorted(damaged), 3)}")
            if not entry.archive.exists() or sha256_of(entry.archive).hexdigest() != entry.wheel.sha256:
                remove(entry.archive)
                self._verified(entry.wheel, Download(self.http, entry.wheel.url, entry.archive, self._stop))
            for name in damaged:
                remove(under(entry.folder / "files", name))  # a new file, so that other trees' links are left alone
            listing = read_directory(entry.wheel, entry.archive)[0]
            entry.unpack(entry.folder, [packed for packed in listing if packed.name in damaged], lambda size: None)

    def close(self) -> None:
        self._stop.set()
        for entry in self._open.values():
            if entry.arrival:
                entry.arrival.finished(2)

    def source_commit(self, git_version: str, find: Callable[[], str] = str) -> str:
        """The source commit behind a wheel's `git_version`, which is looked up only once."""
        path = self.root / "commits" / git_version
        known = read_text(path)
        if not re.fullmatch(SHA, known) and (known := find()):
            write_atomically(path, known)
        return known

    def claim(self, root: Path, git_dir: Path, keys: Iterable[str]) -> None:
        """Say which entries a tree uses or could roll back to."""
        path = self.root / "trees" / f"{digest(str(git_dir))}.json"
        text = dump_state({"root": str(root), "git_dir": str(git_dir), "keys": sorted(keys)})
        if read_text(path) != text:
            write_atomically(path, text)

    def users(self) -> dict[str, list[str]]:
        """The trees that claim each entry."""
        users: dict[str, list[str]] = {}
        for path in sorted((self.root / "trees").glob("*.json")):
            claim = load_state(path)
            if claim and os.path.isdir(claim["root"]) and os.path.isdir(f"{claim['git_dir']}/nightly"):
                for key in claim["keys"]:
                    users.setdefault(key, []).append(claim["root"])
        return users

    def prune(self, keep: float, dry_run: bool = False) -> list[Entry]:
        """Drop entries that no tree claims, longest unused first, until `keep` bytes are left."""
        entries = self.entries()
        total, dropped = sum(entry.size for entry in entries), []
        for entry in sorted(entries, key=lambda e: getattr(lstat(e.folder / "entry.json"), "st_mtime", 0)):
            if total <= keep:
                break
            with self.lock(entry.folder.name) as lock:
                # A tree claims before it locks, so under the lock the claims are complete.
                if lock.take() and entry.folder.name not in self.users():
                    total -= entry.size
                    dropped.append(entry)
                    if not dry_run:
                        remove(entry.folder / "entry.json")
        if not dry_run:
            self._sweep(resumable_for=timedelta(days=3 if keep else 0))
        return dropped

    def _sweep(self, resumable_for: timedelta) -> None:
        """Remove what is not, or no longer, an entry, unless a run is working on it."""
        for folder in [*self.root.glob("wheels/*"), *self.root.glob("partial/*"), *self.root.glob("scratch/*")]:
            if folder.parent.name == "wheels" and (folder / "entry.json").exists():
                continue
            with self.lock(folder.name) as lock:
                if lock.take() and (folder.parent.name != "wheels" or not (folder / "entry.json").exists()):
                    note = lstat(folder / "download.json")
                    resumable = note and time.time() - note.st_mtime < resumable_for.total_seconds()
                    remove(folder / "files" if resumable else folder)

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """A folder for a while. If we are killed, the next run takes it over or sweeps it."""
        for number in range(10**6):
            folder = self.root / "scratch" / f"scratch-{number}"
            with self.lock(folder.name) as lock:
                if not lock.take():
                    continue
                remove(folder)
                if not folder.exists():  # else an orphan of its last user is still at work there
                    folder.mkdir(parents=True)
                    try:
                        yield folder
                    finally:
                        remove(folder)
                    return


# ======================================================================================
# Git
# ======================================================================================

NIGHTLY_SUBJECT = re.compile(rf"(\d{{4}}-\d\d-\d\d) nightly release \(({SHA})\)")
HISTORY_DEPTH = 10_000  # commits, without their trees: about half a year of PyTorch
GITLINK = "160000"  # the mode of a submodule


class Head(NamedTuple):
    branch: str  # nothing when detached
    commit: str

    def __str__(self) -> str:
        return f"{self.branch or 'detached'} at {self.commit[:12]}"


class Git:
    """Git in one folder. Only porcelain-free output is parsed, so git's language does not matter."""

    # Nothing may outlive a step, as maintenance would, or reach further than its undoing does.
    SETTINGS = (
        *("gc.auto=0", "maintenance.auto=false", "submodule.recurse=false", "rebase.updateRefs=false"),
        *("core.longpaths=true", "diff.autoRefreshIndex=true", "log.showSignature=false"),
    )

    def __init__(self, log: Log, folder: Path, settings: Sequence[tuple[str, str]] = ()) -> None:
        self.log, self.folder = log, folder
        self.patience = network_timeout()
        self.env = {"GIT_OPTIONAL_LOCKS": "0", "GIT_LITERAL_PATHSPECS": "1"}
        defaults = {"GIT_HTTP_LOW_SPEED_LIMIT": "1", "GIT_HTTP_LOW_SPEED_TIME": f"{4 * self.patience + 1:.0f}"}
        if not is_terminal(sys.stdin):
            defaults |= {"GIT_TERMINAL_PROMPT": "0", "GCM_INTERACTIVE": "never"}
        self.env |= {name: value for name, value in defaults.items() if name not in os.environ}
        # Through the environment, where other users and the log do not see a password.
        pairs = [*(setting.split("=") for setting in self.SETTINGS), *settings]
        first = (numbers_in(os.environ.get("GIT_CONFIG_COUNT", "")) or (0,))[0]
        for number, (key, value) in enumerate(pairs, first):
            self.env |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
        self.env["GIT_CONFIG_COUNT"] = str(first + len(pairs))

    def attempt(self, *arguments: str, env: Mapping[str, str] | None = None, **options: Any) -> Output:
        options.setdefault("timeout", 120 * self.patience)
        return run(self.log, ["git", *arguments], cwd=self.folder, env={**self.env, **(env or {})}, **options)

    def __call__(self, *arguments: str, **options: Any) -> str:
        output = self.attempt(*arguments, **options)
        if output.code:
            raise Error(f"`git {arguments[0]}` failed in {self.folder}:{output.report}", "Mend that, and run again.")
        return output.text

    def ask(self, *arguments: str) -> str:
        """The answer, or nothing if git says no."""
        output = self.attempt(*arguments)
        return "" if output.code else output.text

    def paths(self, command: str, *arguments: str) -> list[str]:
        return [path for path in self(command, "-z", *arguments, listing=True).split("\0") if path]

    def config(self, pattern: str, *scope: str) -> list[tuple[str, str]]:
        found = self.attempt("config", *scope, "-z", "--get-regexp", pattern, listing=True).text
        return [(key, value) for key, _, value in (item.partition("\n") for item in found.split("\0") if item)]

    def transport_settings(self) -> list[tuple[str, str]]:
        """This clone's own mirrors and credentials, for a scratch repository to use as well."""
        return self.config(
            r"^(http\.|credential\.|url\.|protocol\.|core\.(sshcommand|askpass|gitproxy)$)", "--local", "--includes"
        )

    def head(self) -> Head:
        commit, _, ref = self("rev-parse", "HEAD", "--symbolic-full-name", "HEAD", "--").partition("\n")
        return Head(ref.partition("\n")[0].removeprefix("refs/heads/") if ref.startswith("refs/") else "", commit)

    def commit_of(self, ref: str) -> str:
        return self.ask("rev-parse", "--quiet", "--verify", f"{ref}^{{commit}}")

    def subjects(self, *commits: str) -> dict[str, str]:
        """Of those commits that are here. Unlike cat-file, this makes no partial clone fetch."""
        flags = ("--no-walk", "--ignore-missing", "--missing=allow-any", "--pretty=oneline")
        lines = self("rev-list", *flags, *commits, "--").split("\n")
        return {line[:40]: line[41:] for line in lines if line}

    def is_ancestor(self, older: str, newer: str) -> bool:
        return older == newer or self.attempt("merge-base", "--is-ancestor", older, newer).code == 0

    def changes(self, *arguments: str) -> dict[str, tuple[str, str, str]]:
        """For each path that `git diff` lists: its new mode, its old blob and its new blob."""
        words = self.paths("diff", "--raw", "--no-abbrev", "--no-renames", "--no-relative", *arguments, "--")
        records = zip(map(str.split, words[::2]), words[1::2], strict=True)
        return {path: (mode, old, new) for (_, mode, old, new, _), path in records}

    def fetch(self, remote: str, *arguments: str, **options: Any) -> Output:
        """Fetch objects, and nothing else: no ref, tag, submodule or FETCH_HEAD changes."""
        flags = ["--quiet", "--no-tags", "--no-recurse-submodules", "--no-write-fetch-head", "--no-prune", "--refmap="]
        flags += [word for word in arguments if word.startswith("--")]
        return self.attempt("fetch", *flags, "--", remote, *(w for w in arguments if not w.startswith("--")), **options)


def scratch_repository(log: Log, folder: Path, url: str, settings: Sequence[tuple[str, str]] = ()) -> Git:
    """An empty repository whose `origin` is the URL.

    Shallow and filtered fetches go here: in the user's clone they would change its depth
    and its config for good.
    """
    for name in ("objects", "refs"):
        (folder / name).mkdir(parents=True)
    (folder / "HEAD").write_bytes(b"ref: refs/heads/scratch\n")
    (folder / "config").write_bytes(b"[core]\nrepositoryformatversion = 0\nbare = true\n")
    git = Git(log, folder, [*settings, ("remote.origin.url", url)])
    git.env["GIT_DIR"] = "."
    return git


class Upstream:
    """Where the clone's missing commits come from."""

    def __init__(self, git: Git, git_dir: Path, cache: Cache, project: Project, chosen: str, offline: bool) -> None:
        self.git, self.cache, self.project, self.chosen, self.offline = git, cache, project, chosen, offline
        self._shallow_file = git_dir / "shallow"
        self._histories: dict[str, set[str]] = {}
        self._present: set[str] = set()

    @cached_property
    def _remote(self) -> tuple[str, str]:
        """What to call it in the clone, and its URL."""
        remotes = {key[len("remote.") : -len(".url")]: url for key, url in self.git.config(r"^remote\..*\.url$")}
        pattern = rf"(?i)(^|[:/]){re.escape(self.project.upstream)}(\.git)?/?$"
        found = next((name for name, url in remotes.items() if re.search(pattern, url)), "")
        name = self.chosen or found or f"{GITHUB}{self.project.upstream}.git"
        if name in remotes:
            beside = self.git.folder / remotes[name]
            return name, str(beside) if ":" not in remotes[name] else remotes[name]
        if os.path.exists(name):
            return os.path.abspath(name), os.path.abspath(name)
        if ":" not in name or name.startswith("-"):
            remedy = did_you_mean(name, remotes) + f"The clone's remotes are: {some(remotes)}."
            raise Error(f"--remote {name} is no remote of this clone, no URL and no folder", remedy)
        return name, name

    def check(self) -> None:
        if self.chosen:
            self.git.log.debug(f"remote: {self._remote[1]}")

    def _failure(self, what: str, output: Output | None = None) -> Error:
        if not output:
            return Error(
                f"{what} is not in the clone, and --offline forbids fetching it", "Run once without --offline."
            )
        return Error(
            f"cannot fetch {what} from {self._remote[1]}:{output.report}",
            "Check your connection, or name a repository that has it with --remote.",
        )

    def _log(self, what: str, ref: str, depth: int) -> dict[str, str]:
        """Commits and their subjects, read from the remote without any of their files."""
        if self.offline:
            raise self._failure(what)
        with self.cache.scratch() as folder:
            git = scratch_repository(self.git.log, folder, self._remote[1], self.git.transport_settings())
            output = git.fetch("origin", f"--depth={depth}", "--filter=tree:0", f"{ref}:refs/heads/scratch")
            if output.code:
                raise self._failure(what, output)
            lines = git("rev-list", "--pretty=oneline", "HEAD", "--", listing=True).split("\n")
        return {line[:40]: line[41:] for line in lines}

    def source_of(self, git_version: str) -> str:
        """A nightly is built from a commit that names its source; a release, from the source itself."""

        def find() -> str:
            known = self.git.subjects(git_version) or self._log(f"the wheel's commit {git_version}", git_version, 1)
            match = NIGHTLY_SUBJECT.match(next(iter(known.values())))
            return match[2].lower() if match else next(iter(known))

        return self.cache.source_commit(git_version, find)

    def nightlies(self, since: date) -> dict[str, list[str]]:
        """The source commits of each day, from the subjects on the `nightly` branch."""
        days: dict[str, list[str]] = {}
        depth = 2 * max((today() - since).days, 0) + 400
        for subject in self._log("the nightly branch", "refs/heads/nightly", depth).values():
            if match := NIGHTLY_SUBJECT.match(subject):
                days.setdefault(match[1], []).append(match[2].lower())
        return days

    def boundaries(self) -> list[str]:
        """Where a shallow clone's history ends."""
        return read_text(self._shallow_file).split()

    def _history(self, commit: str) -> set[str]:
        """A commit's ancestors, as far as the remote can tell."""
        if commit not in self._histories:
            try:
                self._histories[commit] = set(self._log(f"the history of {commit}", commit, HISTORY_DEPTH))
            except Error as error:
                self.git.log.debug(str(error))
                self._histories[commit] = set()
        return self._histories[commit]

    def contains(self, newer: str, older: str) -> bool:
        """Is `older` an ancestor of `newer`? Beyond a shallow clone's end, the remote is asked."""
        if older == newer or (self.git.subjects(older) and self.git.is_ancestor(older, newer)):
            return True
        return any(older in self._history(end) for end in self.boundaries() if self.git.is_ancestor(end, newer))

    def _has(self, commit: str) -> bool:
        """With all that it needs: a killed fetch can leave a commit without its files."""
        whole = ("rev-list", "--quiet", "--objects", "--missing=allow-promisor", commit, "--not", "HEAD", "--")
        if commit not in self._present and self.git.subjects(commit) and not self.git.attempt(*whole).code:
            self._present.add(commit)
        return commit in self._present

    def fetch(self, commit: str) -> None:
        """Bring a commit into the clone, if it is missing."""
        if self._has(commit):
            return
        if self.offline:
            raise self._failure(f"the commit {commit}")
        with self.git.log.step("Fetching", f"{commit[:12]} from {self._remote[0]}"):
            # A plain fetch stops where a shallow clone ends; of an older commit it would bring all history.
            alone = self.boundaries() and self._history(commit).isdisjoint(self.boundaries())
            output = self.git.fetch(self._remote[0], *(["--depth=1"] if alone else []), commit)
            if output.code:
                raise self._failure(f"the commit {commit}", output)


# ======================================================================================
# Trees
# ======================================================================================

OPERATIONS = {
    "MERGE_HEAD": "merge",
    "rebase-merge": "rebase",
    "rebase-apply": "rebase",
    "CHERRY_PICK_HEAD": "cherry-pick",
    "REVERT_HEAD": "revert",
}
Placed = list[int]  # a file's size, CRC-32 and modification time; a symlink's size is -1


@dataclass(frozen=True)
class Previous:
    """What `rollback` needs to know of the last change."""

    build: Build
    before: Head
    after: Head
    created_branch: bool
    stash: str  # in the venv: the files of the packages that the change replaced
    added: tuple[str, ...]  # the packages that it added


@dataclass(frozen=True)
class Receipt:
    """What the tool has done to a tree."""

    root: str = ""  # where the tree was at the time
    venv: str = ""  # relative to the tree, if inside it
    build: Build | None = None
    previous: Previous | None = None
    cleaned: Build | None = None  # the one that `clean` took away
    head: str = ""  # the commit that the files were last fitted to
    verified: bool = False
    failed_tools: tuple[str, ...] = ()  # not tried again until the build changes
    files: Mapping[str, Placed] = field(default_factory=dict)

    @staticmethod
    def load(path: Path) -> Receipt:
        if not path.exists():
            return Receipt()
        try:
            state = load_state(path) or {}
            state |= {key: state[key] and Build.load(state[key]) for key in ("build", "cleaned")}
            if last := state["previous"]:
                last |= {"build": Build.load(last["build"]), "added": tuple(last["added"])}
                state["previous"] = Previous(**last | {key: Head(*last[key]) for key in ("before", "after")})
            state["failed_tools"] = tuple(state["failed_tools"])
            return Receipt(**state)
        except (KeyError, TypeError):
            raise Error(f"the receipt {path} is damaged", f"Delete it, then run `{PROGRAM} sync --force`.") from None

    def dump(self) -> str:
        return dump_state(asdict(replace(self, files={})) | {"files": self.files})

    @property
    def last(self) -> Build | None:
        """The build whose choices the next one inherits."""
        return self.build or self.cleaned

    @property
    def builds(self) -> list[Build]:
        return [build for build in (self.build, self.previous and self.previous.build) if build]


class Tree:
    """A checkout of a known project."""

    def __init__(self, log: Log, start: Path) -> None:
        where = Git(log, start).attempt("rev-parse", "--show-toplevel", "--absolute-git-dir", "--git-common-dir")
        remedy = "Run this in a clone of " + some(p.upstream for p in PROJECTS) + ", or name one with -C."
        if where.code:
            raise Error(f"{start} is not in a git checkout:{where.report}", remedy)
        self.root, self.git_dir, self.common_dir = ((start / line).resolve() for line in where.text.split("\n"))
        self.log, self.git = log, Git(log, self.root)
        markers = {project.marker.rstrip("/"): project for project in PROJECTS}
        listed = self.git.ask("ls-tree", "--name-only", "HEAD", "--", *markers).split("\n")
        if not (found := [project for marker, project in markers.items() if marker in listed]):
            raise Error(f"{self.root} is not a checkout of a project that nightly.py knows", remedy)
        self.project = found[0]
        self.state = self.git_dir / "nightly"
        self.source = self.root / self.project.source
        # Worktrees share `info/exclude`, and trees may share a venv; this tells their parts apart.
        self.label = "main" if self.git_dir == self.common_dir else f"worktree {digest(self.git_dir.name)}"

    def receipt(self) -> Receipt:
        return Receipt.load(self.state / "receipt.json")

    def short(self, path: Path) -> str:
        """A path as it is stored: `root / short` finds it again after the tree has moved."""
        return (path.relative_to(self.root) if path.is_relative_to(self.root) else path).as_posix()

    @cached_property
    def fold(self) -> Callable[[str], str]:
        """Makes equal the paths that the file system takes for the same."""
        return str.lower if self.git.ask("config", "--bool", "core.ignorecase") == "true" else str

    def tracked(self, commit: str = "") -> set[str]:
        """The folded paths that git tracks at a commit, or now."""
        paths = self.git.paths("ls-tree", "-r", "--name-only", commit) if commit else self.git.paths("ls-files")
        return set(map(self.fold, paths))

    def operation(self) -> str:
        return next((name for marker, name in OPERATIONS.items() if (self.git_dir / marker).exists()), "")

    def require_clean(self) -> None:
        """Refuse to move git over unfinished work."""
        if name := self.operation():
            raise Error(f"a {name} is in progress", f"Finish it with `git {name} --continue`, or `git {name} --abort`.")
        if (lock := self.git_dir / "index.lock").exists():
            raise Error(
                f"another git is at work here, or has left {lock} behind",
                "Let it finish; if none is running, delete that file.",
            )
        flags = ("--porcelain", "--untracked-files=no", "--ignore-submodules=all", "--no-renames")
        if changed := [line[3:] for line in self.git.paths("status", *flags)]:
            raise Error(
                f"there are uncommitted changes to {some(changed)}",
                f"Commit or stash them. To update only the binaries, run `{PROGRAM} sync`.",
            )

    def native_changes(self, commit: str) -> list[str]:
        """Native sources that differ from a commit: committed, uncommitted or new."""
        if not self.project.native:
            return []
        untracked = Task(lambda: self.git.paths("ls-files", "--others", "--exclude-standard"))
        is_native = re.compile(self.project.native).fullmatch
        changes = self.git.changes("--ignore-submodules=untracked", commit)
        found = [
            path
            for path, (mode, *_) in changes.items()
            if (self._submodule_differs(path, commit) if mode == GITLINK else is_native(path))
        ]
        return sorted({*found, *filter(is_native, untracked.result())})

    def _submodule_differs(self, path: str, commit: str) -> bool:
        """Not if it only awaits `git submodule update`, as it does after every move."""
        built = self.git.ask("rev-parse", "--quiet", "--verify", f"{commit}:{path}")
        if built != self.git.ask("rev-parse", "--quiet", "--verify", f":{path}"):
            return True
        return Git(self.log, self.root / path).is_ancestor(built, "HEAD")

    def forget_bytecode(self, since: str) -> None:
        """Of the Python files that git has rewritten since HEAD was at that commit."""
        changed = self.git.attempt("diff", "-z", "--name-only", "--no-renames", since, "HEAD", "--", listing=True)
        tidy(self.root, [path for path in changed.text.split("\0") if path.endswith(".py")])

    def save(self, base: Path, paths: Iterable[str], reason: str) -> None:
        """Keep copies of files that may hold someone's work, before they are replaced."""
        if paths := sorted(paths):
            saved = make_ignored(self.root / "nightly" / "saved")
            folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y-%m-%d_%Hh%Mm%Ss_"), dir=saved))
            for path in paths:
                source, target = under(base, path), under(folder, path)
                os.makedirs(os.path.dirname(target), exist_ok=True)
                if os.path.isdir(source) and not os.path.islink(source):
                    shutil.copytree(source, target, symlinks=True)
                else:
                    shutil.copy2(source, target, follow_symlinks=False)
            self.log.warn(f"{some(paths)} {reason}; copies are in {folder}")

    def exclusions(self, placed: Collection[str]) -> list[str]:
        """Patterns for the placed files that the project's .gitignore misses."""
        tops = sorted({path.partition("/")[0] for path in placed})
        others = self.git.paths("ls-files", "--others", "--exclude-per-directory=.gitignore", "--", *tops)
        ours = [path for path in others if path in placed]
        # A folder that holds only our files takes one line: git tries every pattern on every path.
        shared = folders_of([*self.git.paths("ls-files"), *set(others).difference(ours)]) if ours else set()
        names = {min(folders_of([path]) - shared, key=len, default=path) for path in ours}
        return [*self.project.ignored, *("/" + re.sub(r"([][*?\\ ])", r"\\\1", name) for name in sorted(names))]

    def _exclude_file(self) -> tuple[str, list[str]]:
        """`info/exclude` without this tree's block, byte for byte, and the block's patterns."""
        path = self.common_dir / "info/exclude"
        text = os.fsdecode(path.read_bytes()) if path.exists() else ""
        block = re.search(rf"(?s)# > nightly.py {self.label}\s(.*?)# < nightly.py {self.label}[ \t\r]*\n?", text)
        return (text.replace(block[0], ""), [line for _, line in content_lines(block[1])]) if block else (text, [])

    def excluded(self) -> list[str]:
        return self._exclude_file()[1]

    def exclude(self, patterns: Sequence[str]) -> None:
        with Lock(self.common_dir / "nightly" / "exclude.lock") as lock:
            lock.wait(self.log, "info/exclude")
            text, before = self._exclude_file()
            if patterns:
                text += "\n" if text and not text.endswith("\n") else ""
                text += "\n".join((f"# > nightly.py {self.label}", *patterns, f"# < nightly.py {self.label}\n"))
            if before != list(patterns):
                write_atomically((self.common_dir / "info/exclude").resolve(), text)


# ======================================================================================
# Placement
# ======================================================================================


class Item(NamedTuple):
    """A file to place: a member of a cached wheel, content of our own, or a symlink."""

    size: int
    crc: int
    entry: Entry | None = None
    member: str = ""
    content: bytes = b""
    mode: int = 0o666  # before the umask

    @staticmethod
    def of(content: str | bytes, mode: int = 0o666) -> Item:
        data = os.fsencode(content)
        return Item(len(data), zlib.crc32(data), content=data, mode=mode)

    @staticmethod
    def symlink(target: str | Path) -> Item:
        return Item.of(str(target))._replace(size=-1)


def holds(path: str, status: os.stat_result, size: int, crc: int, mtime: int = -1) -> bool:
    """Is that the file we mean? Its content is read only if its time is not the known one."""
    if size < 0:
        return stat.S_ISLNK(status.st_mode) and zlib.crc32(os.fsencode(os.readlink(path))) == crc
    same_size = stat.S_ISREG(status.st_mode) and status.st_size == size
    return same_size and (status.st_mtime_ns == mtime or crc_of(path) == crc)


def wheel_items(project: Project, entries: Iterable[Entry]) -> dict[str, Item]:
    """Where each member of the wheels would land in the tree."""
    items: dict[str, Item] = {}
    lands = re.compile(project.members).fullmatch
    for entry in entries:
        for name, member in entry.members.items():
            if match := lands(name):
                item = Item(member.size, member.crc, entry, name)
                if items.setdefault(project.source + match[1], item)[:2] != item[:2]:
                    raise Error(f"two wheels of {entry.wheel.version} disagree on {name}", "Choose another version.")
    for what, pattern in project.required:
        if not any(re.fullmatch(re.escape(project.source) + pattern, path) for path in items):
            raise Error(
                f"found no {what} in {some(entry.wheel.filename for entry in entries)}",
                "This wheel layout is unknown. Update nightly.py, or choose another --wheel-version.",
            )
    return items


def link_packages_beside(project: Project, items: dict[str, Item], tracks: Callable[[str], bool]) -> dict[str, Item]:
    """Link the packages that the wheel has inside the main one, but git keeps beside it.

    A copy would silently ignore the contributor's edits.
    """
    inside, source = f"{project.source}{project.package}/", project.source
    inits = map(re.compile(rf"{re.escape(inside)}([^/]+)/__init__\.py").fullmatch, items)
    for name in [match[1] for match in inits if match]:
        if tracks(f"{source}{name}/__init__.py") and not tracks(f"{inside}{name}/__init__.py"):
            old, new = f"{inside}{name}/", f"{source}{name}/"
            items = {new + path[len(old) :] if path.startswith(old) else path: item for path, item in items.items()}
            items[inside + name] = Item.symlink(os.path.join("..", name))
    return items


@dataclass(frozen=True)
class FileChanges:
    keep: Mapping[str, Placed]  # in place already
    place: Mapping[str, Item]
    remove: Sequence[str]  # before anything is placed
    altered: Sequence[str]  # placed by us, changed since, and about to go
    obstacles: Sequence[str]  # not ours, and in the way

    def __bool__(self) -> bool:
        return bool(self.place or self.remove)


class Survey:
    """Looks at a tree's files without ever looking through a symlink."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._blocks: dict[str, str | None] = {"": None}

    def block(self, folder: str) -> str | None:
        """None if it is a real folder, "" if it is missing, else the file or link in its place."""
        if folder not in self._blocks:
            found = self.block(folder.rpartition("/")[0])
            if found is None:
                status = lstat(under(self.root, folder))
                found = "" if not status else None if stat.S_ISDIR(status.st_mode) else folder
            self._blocks[folder] = found
        return self._blocks[folder]

    def status(self, path: str) -> os.stat_result | None:
        return lstat(under(self.root, path)) if self.block(path.rpartition("/")[0]) is None else None

    def check(self, placed: Mapping[str, Placed]) -> tuple[dict[str, Placed], list[str], list[str]]:
        """Sort placed files into the intact, the altered and the missing."""
        intact, altered, missing = {}, [], []
        for path, record in placed.items():
            if not (status := self.status(path)):
                missing.append(path)
            elif status.st_mtime_ns == record[2] and status.st_size == record[0]:
                intact[path] = record
            elif holds(under(self.root, path), status, *record):
                intact[path] = [*record[:2], status.st_mtime_ns]
            else:
                altered.append(path)
        return intact, altered, missing

    def occupants(self, path: str) -> list[str]:
        """The files that stand where this one should go: at, above or below its path."""
        if block := self.block(path.rpartition("/")[0]):
            return [block]
        if not (status := self.status(path)):
            return []
        return [inner for inner, _ in walk(self.root, path)] if stat.S_ISDIR(status.st_mode) else [path]


def stray_files(tree: Tree, wanted: Collection[str]) -> Iterator[str]:
    """Files under other names that would be loaded in place of the wanted ones."""
    globs = [tree.project.source + pattern for pattern in tree.project.strays if wanted]
    for path in wanted:
        # Python prefers a module that is named for its version to `x.abi3.so` and `x.so`.
        if path.endswith((".so", ".pyd")) and (module := re.fullmatch(r"([\w/]+)(?:\.abi3)?\.(so|pyd)", path)):
            globs.append(f"{module[1]}.cp*.{module[2]}")
    return (tree.short(path) for pattern in globs for path in tree.root.glob(pattern))


def plan_files(
    tree: Tree, wanted: Mapping[str, Item], placed: Mapping[str, Placed], now: set[str], incoming: Collection[str] = ()
) -> FileChanges:
    """How to get from the placed files to the wanted ones.

    `now` is what git tracks, which is git's alone to touch; `incoming`, what its move will add.
    """
    survey, fold = Survey(tree.root), tree.fold
    intact, altered, _ = survey.check({path: record for path, record in placed.items() if fold(path) not in now})
    # A folder where we had a link is someone else's doing, often git's.
    altered = [path for path in altered if survey.block(path) is not None]
    keep = {p: record for p, record in intact.items() if p in wanted and wanted[p][:2] == (record[0], record[1])}
    place = {path: item for path, item in wanted.items() if path not in keep}
    going = [path for path in (*intact, *altered) if path not in keep]
    occupants = {found for path in (*place, *incoming) for found in survey.occupants(path)}
    occupants.update(stray_files(tree, wanted))
    ours = set(map(fold, (*going, *keep))) if occupants else set()
    obstacles = sorted(path for path in occupants if fold(path) not in ours and fold(path) not in now)
    return FileChanges(keep, place, going + obstacles, altered, obstacles)


class Placer:
    """Puts items in their place, each by a single link or rename."""

    def __init__(self, log: Log, staging: str) -> None:
        self.log, self.staging = log, staging
        self.links = True

    def put(self, item: Item, path: str) -> Placed:
        if item.entry:
            source = under(item.entry.folder, f"files/{item.member}")
            # Python files are copied: PyTorch's generators rewrite them in place, through any link.
            if self.links and not path.endswith(".py") and self._link(source, path):
                return [item.size, item.crc, item.entry.stamp_ns]
            shutil.copy(source, self.staging)
        elif item.size < 0:
            self._symlink(os.fsdecode(item.content), path)
        else:
            with open(self.staging, "xb", opener=partial(os.open, mode=item.mode)) as file:
                file.write(item.content)
        os.rename(self.staging, path)
        return [item.size, item.crc, os.lstat(path).st_mtime_ns]

    def _link(self, source: str, path: str) -> bool:
        try:
            os.link(source, path)
        except OSError as error:
            if error.errno in (errno.EEXIST, errno.ENOENT, errno.ENOSPC):
                raise
            if error.errno != errno.EMLINK:
                self.links = False
                advice = "set NIGHTLY_CACHE_DIR to a folder on the checkout's file system to save time and space"
                self.log.warn(f"cannot hard-link from the cache ({error.strerror}), so files are copied; {advice}")
            return False
        return True

    def _symlink(self, target: str, path: str) -> None:
        try:
            os.symlink(target, self.staging, target_is_directory=True)
        except OSError as error:
            remedy = "Use a file system that has symlinks. On Windows, turn on Developer Mode."
            raise Error(f"cannot make the symlink {path}: {error.strerror}", remedy) from None


# ======================================================================================
# Venvs
# ======================================================================================

INSTALLER = "nightly.py"
# Run by the venv's interpreter, which may be old, with our copy of `packaging`.
PROBE = """
import importlib, json, sys
sys.path.append(sys.argv[1])
tags, markers = (importlib.import_module(sys.argv[2] + name) for name in (".tags", ".markers"))
executable = getattr(sys, "_base_executable", sys.executable)
print(json.dumps([executable, [str(tag) for tag in tags.sys_tags()], markers.default_environment()]))
"""
# Not as `python pip.whl/pip`: on Windows, a program called pip refuses to install pip.
RUN_PIP_FROM_WHEEL = (
    "import runpy, sys; sys.path[:0] = [sys.argv.pop(1)]; runpy.run_module('pip', None, '__main__', True)"
)
SCRIPT = """\
import sys
from {module} import {name}
if __name__ == "__main__":
    sys.exit({function}())
"""


@dataclass(frozen=True)
class Python:
    executable: str
    tags: Sequence[str]  # of the wheels it takes, best first
    markers: Mapping[str, str]

    @staticmethod
    def probe(log: Log, executable: str | Path) -> Python:
        module = load_packaging()
        if os.path.realpath(executable) == os.path.realpath(sys.executable):  # the usual case, and a child costs 80 ms
            from packaging import markers, tags

            environment = {name: str(value) for name, value in markers.default_environment().items()}
            base = getattr(sys, "_base_executable", sys.executable)
            return Python(base, list(map(str, tags.sys_tags())), environment)
        home = Path(sys.modules["packaging"].__file__ or "").parents[module.count(".") + 1]
        output = run(log, [executable, "-I", "-S", "-c", PROBE, home, module], timeout=60, listing=True)
        try:
            python = Python(*json.loads(output.text.rpartition("\n")[2]))
        except (ValueError, TypeError):
            raise Error(f"{executable} is not a usable Python:{output.report}", "Name another with --python.") from None
        log.debug(f"{executable} is {python}")
        return python

    def __str__(self) -> str:
        return f"Python {self.markers['python_full_version']} ({self.tags[0]})"

    @property
    def system(self) -> System:
        return system_of(self.markers["sys_platform"])

    def choose(self, wheels: Iterable[Wheel]) -> list[Wheel]:
        """The best-fitting wheel of each version, newest first."""
        from packaging.tags import parse_tag

        order = {tag: -position for position, tag in enumerate(self.tags)}
        fits: dict[str, int | None] = {}
        best: dict[str, tuple[int, tuple[int, ...], Wheel]] = {}
        for wheel in wheels:
            if wheel.tag not in fits:
                fits[wheel.tag] = max((order[str(t)] for t in parse_tag(wheel.tag) if str(t) in order), default=None)
            if (fit := fits[wheel.tag]) is not None:
                candidate = (fit, wheel.build_tag, wheel)
                best[wheel.version] = max(best.get(wheel.version, candidate), candidate, key=lambda c: c[:2])
        return [best[version][2] for version in sorted(best, key=rank_of, reverse=True)]

    def unfit(self, what: str, wheels: Iterable[Wheel]) -> Error:
        """The error for wheels of which none fits."""
        platforms: dict[str, set[str]] = {}
        for python, abi, platform in (wheel.tag.split("-") for wheel in wheels):
            platforms.setdefault(platform, set()).add(python if abi == "none" else abi)
        listing = "".join(f"\n  {name}: {some(sorted(abis), 20)}" for name, abis in sorted(platforms.items()))
        remedy = "Use one of those Pythons with --python (and --fresh, if the venv exists)."
        return Error(f"no wheel of {what} fits {self}. There are wheels for:{listing}", remedy)


@dataclass(frozen=True)
class Dist:
    """An installed distribution."""

    info: Path  # its .dist-info, .egg-info or .egg-link

    @property
    def name(self) -> str:
        if self.info.suffix == ".egg-link":
            return canonical(self.info.stem)
        return canonical(self.info.stem.split("-")[0])

    @property
    def version(self) -> str:
        return [*self.info.stem.split("-"), ""][1]

    def text(self, name: str) -> str:
        return read_text(self.info / name)

    @property
    def tree(self) -> Path | None:
        """The folder that it is an editable install of."""
        with contextlib.suppress(ValueError, KeyError, TypeError):
            origin = json.loads(self.text("direct_url.json"))
            if origin["dir_info"]["editable"]:
                path = unquote(urlsplit(origin["url"]).path, errors="surrogateescape")
                return Path(re.sub(r"^/(?=\w:)", "", path))
        return None

    @property
    def is_ours(self) -> bool:
        return self.text("INSTALLER").strip() == INSTALLER

    def is_whole(self, venv: Path) -> bool:
        """Only our own RECORD is known to list nothing that may be absent."""
        return not self.is_ours or len(self.files(venv)) >= len(self.text("RECORD").splitlines())

    def files(self, venv: Path) -> list[str]:
        """Its files that exist, relative to the venv. A RECORD that leads elsewhere is not followed."""
        import csv

        site, survey = self.info.parent.relative_to(venv).as_posix(), Survey(venv)
        rows = csv.reader(self.text("RECORD").splitlines())
        paths = {os.path.normpath(f"{site}/{row[0]}").replace(os.sep, "/") for row in rows if row}
        paths.update(survey.occupants(f"{site}/{self.info.name}"))
        inside = (path for path in sorted(paths) if not path.startswith(".."))
        return [path for path in inside if (status := survey.status(path)) and not stat.S_ISDIR(status.st_mode)]


@dataclass(frozen=True)
class Venv:
    path: Path
    system: System = HOST

    @property
    def scripts(self) -> Path:
        return self.path / self.system.scripts

    @property
    def python(self) -> Path:
        return self.scripts / f"python{self.system.exe}"

    @property
    def site(self) -> Path:
        return max(self.path.glob(self.system.site_packages), default=self.path / "site-packages")

    @property
    def exists(self) -> bool:
        return (self.path / "pyvenv.cfg").is_file()

    @property
    def is_whole(self) -> bool:
        return self.exists and self.python.exists() and self.site.is_dir()

    @property
    def is_ours(self) -> bool:
        return MADE_BY_US in read_text(self.path / ".gitignore")

    @property
    def is_running(self) -> bool:
        return Path(sys.prefix).resolve().is_relative_to(self.path)

    def require_deletable(self, tree: Tree) -> None:
        if self.is_running:
            raise Error(
                f"nightly.py is running from {self.path}", "Deactivate that venv, and run this with another Python."
            )
        if tree.root.is_relative_to(self.path):
            raise Error(f"the venv {self.path} holds the checkout", "Choose another folder with -p.")

    def activation(self) -> str:
        """How to activate it in the user's shell."""
        shell = Path(os.environ.get("SHELL") or self.system.shell).stem.lower()
        if shell in ("pwsh", "powershell"):
            return "& '{}'".format(str(self.scripts / "Activate.ps1").replace("'", "''"))
        suffix = {"fish": ".fish", "csh": ".csh", "tcsh": ".csh"}.get(shell, "")
        return f"source {shlex.quote((self.scripts / f'activate{suffix}').as_posix())}"

    def dists(self) -> list[Dist]:
        site = self.site
        names = sorted(os.listdir(site)) if site.is_dir() else []
        return [Dist(site / name) for name in names if name.endswith((".dist-info", ".egg-info", ".egg-link"))]

    def dev_trees(self, besides: Project | None = None) -> dict[str, Dist]:
        """The checkouts that are registered here."""
        names = {project.name for project in PROJECTS if project != besides}
        return {dist.name: dist for dist in self.dists() if dist.name in names and dist.is_ours}

    def rivals(self, tree: Tree) -> tuple[list[Dist], list[str]]:
        """What would be imported in place of the tree: distributions, and all their files."""
        project, site = tree.project, self.site.relative_to(self.path).as_posix()
        loose = Survey(self.path).occupants(f"{site}/{project.package}")
        dists = [
            dist
            for dist in self.dists()
            if (project.includes(dist.name) and dist.tree != tree.source)
            or (loose and f"\n{project.package}/__init__.py," in f"\n{dist.text('RECORD')}")
        ]
        return dists, sorted({*loose, *(path for dist in dists for path in dist.files(self.path))})

    def unmet(self, requirements: Iterable[str], markers: Mapping[str, str]) -> list[str]:
        """Those that are not installed with all that they need. This spares starting an installer."""
        dists, seen = {dist.name: dist for dist in self.dists()}, set()

        def met(requirement: Requirement) -> bool:
            dist = dists.get(canonical(requirement.name))
            if not dist or not parse_version(dist.version):
                return False
            if not requirement.specifier.contains(dist.version, prereleases=True):
                return False
            if (dist, frozenset(requirement.extras)) in seen:
                return True
            seen.add((dist, frozenset(requirement.extras)))
            with contextlib.suppress(Error):  # old metadata that only the installer understands
                return all(map(met, requirements_in(dist.text("METADATA"), markers, requirement.extras)))
            return True

        return [text for text in requirements if not met(parse_requirement(text))]

    def script(self, name: str, code: str) -> dict[str, Item]:
        """A program in the venv's scripts folder that runs the code."""
        python = str(self.python)
        if self.system is not WINDOWS:
            # A shebang takes no spaces and few characters; these lines are both sh and Python.
            quoted = "'{}'".format(python.replace("'", "'\"'\"'").replace("\\", "'\\\\'"))
            plain = len(os.fsencode(python)) < 120 and not re.search(r"\s", python)
            start = f"#!{python}\n" if plain else f"#!/bin/sh\n'''exec' {quoted} \"$0\" \"$@\"\n' '''\n"
            return {f"{self.system.scripts}/{name}": Item.of(start + code, mode=0o777)}
        import zipfile

        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            archive.writestr(zipfile.ZipInfo("__main__.py"), code)
        program = self._launcher() + f'#!"{python}"\n'.encode() + buffer.getvalue()
        return {f"{self.system.scripts}/{name}.exe": Item.of(program)}

    def _launcher(self) -> bytes:
        """The stub that pip puts before a script on Windows."""
        import zipfile

        arm = os.environ.get("PROCESSOR_ARCHITECTURE") == "ARM64"
        name = f"pip/_vendor/distlib/t64{'-arm' * arm}.exe"
        if (self.site / name).exists():
            return (self.site / name).read_bytes()
        if not (wheel := bundled_pip()):
            raise Error("found no pip, whose launcher makes scripts run on Windows", "Install Python with its pip.")
        with zipfile.ZipFile(wheel) as archive:
            return archive.read(name)


# ======================================================================================
# Registration
# ======================================================================================


def console_scripts(entry_points: str) -> Iterator[tuple[str, str]]:
    """The name and the code of each script that a wheel declares."""
    section = ""
    for _, line in content_lines(entry_points):
        if line.startswith("["):
            section = line.strip("[] ")
        elif section in ("console_scripts", "gui_scripts"):
            match = re.fullmatch(r"(\w[\w.+-]*)\s*=\s*([\w.]+)\s*:\s*((\w+)[\w.]*)\s*(\[.*\])?", line)
            if not match or re.match(r"(?i)(pythonw?[0-9.]*|activate(\..*)?)$", match[1]):
                raise Error(f"the wheel declares a script that cannot be installed: {line!r}", "Choose another build.")
            yield match[1], SCRIPT.format(module=match[2], name=match[4], function=match[3])


def registration(
    tree: Tree, venv: Venv, build: Build, entries: Sequence[Entry], needs: Sequence[str]
) -> dict[str, Item]:
    """The files, relative to the venv, that make the tree an installed distribution."""
    import base64
    import csv

    site, name = venv.site.relative_to(venv.path).as_posix(), tree.project.name.replace("-", "_")
    info, texts, source = f"{site}/{name}-{build.registered_version}.dist-info", entries[0].texts, str(tree.source)
    headers, _, description = texts["METADATA"].partition("\n\n")
    headers = re.sub(r"(?mi)^Name:.*", f"Name: {tree.project.name}", headers.rstrip("\n"), count=1)
    headers = re.sub(r"(?mi)^Version:.*", f"Version: {build.registered_version}", headers, count=1)
    if tree.project.family:  # its other wheels are in the tree; what they require is required instead
        headers = re.sub(r"(?i)\nRequires-Dist:.*", "", headers) + "".join(f"\nRequires-Dist: {n}" for n in needs)
    contents = {
        **{f"{info}/{file}": texts[file] for file in ("WHEEL", "top_level.txt") if file in texts},
        f"{info}/METADATA": f"{headers}\n\n{description}",
        f"{info}/entry_points.txt": "\n".join(entry.texts.get("entry_points.txt", "") for entry in entries),
        f"{info}/direct_url.json": json.dumps({"url": tree.source.as_uri(), "dir_info": {"editable": True}}),
        f"{info}/INSTALLER": f"{INSTALLER}\n",
        # Python reads a .pth in the locale's encoding, so only ASCII is safe. Type checkers need the plain form.
        f"{site}/nightly-{name}.pth": f"{source}\n"
        if source.isascii()
        else f"import sys; sys.path.append({source!a})\n",
    }
    items = {path: Item.of(text.encode()) for path, text in contents.items()}
    for script, code in console_scripts(contents[f"{info}/entry_points.txt"]):
        items |= venv.script(script, code)
    record = csv.writer(rows := io.StringIO(), lineterminator="\n")
    for path, item in items.items():
        sha256 = base64.urlsafe_b64encode(hashlib.sha256(item.content).digest()).decode().rstrip("=")
        record.writerow((os.path.relpath(path, site).replace(os.sep, "/"), f"sha256={sha256}", item.size))
    record.writerow((f"{info.removeprefix(site + '/')}/RECORD", "", ""))
    return items | {f"{info}/RECORD": Item.of(rows.getvalue())}


def constraints_text(pins: Mapping[str, str], settings: Mapping[str, str]) -> str:
    """Pin the dev trees, so that pip refuses to install a second copy over one.

    The venv's setting hides the user's own constraints, so they are carried along: by
    reference, or as a copy without its lines on the packages whose versions we choose.
    """
    lines = ["# Written by nightly.py; `nightly.py clean` takes it away."]
    lines += [f"{name}=={version}" for name, version in sorted(pins.items())]
    for url in map(as_url, settings.get("constraint", "").split()):
        theirs = [line for _, line in content_lines(read_text(path_of(url)))] if url.startswith("file:") else []
        others = [line for line in theirs if not any(p.includes(re.split(r"[^\w.-]", line)[0]) for p in PROJECTS)]
        if others != theirs:
            for line in (line for line in others if redact(line) == line):
                nested = re.fullmatch(r"(?:-[cr]|--constraint|--requirement)[ =]*(\S+)", line)
                lines.append(f"-c {urljoin(url, nested[1])}" if nested else line)
        elif redact(url) == url and (theirs or not url.startswith("file:")):
            lines.append(f"-c {url}")
    return "\n".join(lines) + "\n"


def guard(venv: Venv, pins: Mapping[str, str], settings: Mapping[str, str]) -> dict[str, Item | None]:
    """The venv's pip settings for those dev trees. None stands for a file to remove."""
    files = {CONSTRAINTS: Item.of(constraints_text(pins, settings).encode()) if pins else None}
    before = read_text(path := venv.path / venv.system.pip_file)
    config = with_our_constraint(before, venv.path) if pins else without_our_constraint(before)
    if config != before:
        mode = stat.S_IMODE(path.stat().st_mode) if before else 0o666  # it may be private, for a password
        files[path.name] = Item.of(config.encode(), mode) if config else None
    return files


# ======================================================================================
# Installers
# ======================================================================================


@dataclass(frozen=True)
class Installer:
    """pip or uv, behind one method, both following the user's pip settings."""

    log: Log
    venv: Venv
    uv: str  # its path; nothing for pip
    settings: Mapping[str, str]
    index: str  # the build's own, for requirements that only it has
    constraints: Path
    offline: bool
    inherit: Sequence[int]

    def install(self, *requirements: str, flags: Sequence[str] = ()) -> Output:
        command, env = self._with_uv() if self.uv else self._with_pip()
        # Indexes go through the environment, where other users do not see their passwords.
        env = {name: value for name, value in env.items() if value}
        return run(self.log, [*command, *flags, "--", *requirements], env=env, inherit=self.inherit)

    def version(self) -> str:
        """pip is too slow to ask, so the way it is started has to tell."""
        if self.uv:
            return run(self.log, [self.uv, "--version"]).text
        own = [f"pip {dist.version}" for dist in self.venv.dists() if dist.name == "pip"]
        return own[0] if own else shlex.join(self._with_pip()[0][2:5])

    @property
    def _extra_indexes(self) -> str:
        return " ".join(
            filter(None, [*self.settings.get("extra-index-url", "").split(), self.index.replace(" ", "%20")])
        )

    @property
    def _no_index(self) -> bool:
        return self.settings.get("no-index", "").lower() in ("1", "y", "yes", "t", "true", "on")

    def _with_pip(self) -> tuple[list[str], dict[str, str]]:
        python, spec = str(self.venv.python), importlib.util.find_spec("pip")
        # This is what `pip --python` runs. It has its bytecode, which the bundled wheel lacks.
        runner = Path(spec.origin if spec and spec.origin else "pip").with_name("__pip-runner__.py")
        if (self.venv.site / "pip").is_dir():
            command = [python, "-I", "-m", "pip"]
        elif spec and runner.is_file():
            command = [python, "-I", str(runner)]
        elif wheel := bundled_pip():
            command = [python, "-I", "-c", RUN_PIP_FROM_WHEEL, wheel]
        else:
            raise Error("found neither pip nor uv", "Install uv, or on Debian and Ubuntu python3-venv.")
        # Byte-compiling would take three times as long as installing; Python does it on first use.
        command += ["install", "--no-compile", "--no-input", "--no-user", "--disable-pip-version-check"]
        command += ["--no-warn-script-location", "--progress-bar=off", *["--no-index"] * self.offline]
        env = {f"PIP_{key.upper().replace('-', '_')}": value for key, value in self.settings.items()}
        return command, env | {"PIP_EXTRA_INDEX_URL": self._extra_indexes, "PIP_CONSTRAINT": self.constraints.as_uri()}

    def _with_uv(self) -> tuple[list[str], dict[str, str]]:
        """uv reads none of pip's settings, so they are translated. Its own variables still win."""
        command = [self.uv, "pip", "install", "--python", str(self.venv.python)]
        command += [*["--offline"] * self.offline, *["--no-index"] * self._no_index]
        links = [link for link in self.settings.get("find-links", "").split() if "://" in link or os.path.exists(link)]
        proxy, certificates = self.settings.get("proxy", ""), os.environ.get("REQUESTS_CA_BUNDLE", "")
        translated = {
            "UV_INDEX_URL": self.settings.get("index-url", ""),
            "UV_FIND_LINKS": ",".join(links),
            "UV_INSECURE_HOST": " ".join(self.settings.get("trusted-host", "").split()),
            "UV_INDEX_STRATEGY": "unsafe-best-match",  # as pip does; else the nightly index hides newer releases
            "UV_HTTP_TIMEOUT": self.settings.get("timeout", self.settings.get("default-timeout", "")).partition(".")[0],
            "SSL_CERT_FILE": self.settings.get("cert", certificates),
            "SSL_CLIENT_CERT": self.settings.get("client-cert", ""),
            "HTTP_PROXY": proxy,
            "HTTPS_PROXY": proxy,
        }
        joined = {"UV_EXTRA_INDEX_URL": self._extra_indexes, "UV_CONSTRAINT": self.constraints.as_uri()}
        env = {name: value for name, value in translated.items() if name not in os.environ}
        return command, env | {name: f"{os.environ.get(name, '')} {value}".strip() for name, value in joined.items()}


# ======================================================================================
# Moves
# ======================================================================================

REFLOG_ACTION = "nightly.py pull"


@dataclass(frozen=True)
class Move:
    """A change of HEAD. To switch is to put `branch`, or a detached HEAD, at the commit."""

    how: Literal["switch", "merge", "rebase"]
    commit: str
    branch: str = ""
    new: bool = False  # the branch does not exist yet
    drop: str = ""  # a branch to delete afterwards

    def __str__(self) -> str:
        switch = f"switch to {self.branch} at" if self.branch else "detach at"
        return {"switch": switch, "merge": "merge", "rebase": "rebase onto"}[self.how] + f" {self.commit[:12]}"

    def span(self, start: str) -> str:
        """For `git diff`: what the move brings in."""
        return f"{start}{'..' if self.how == 'switch' else '...'}{self.commit}"

    def reach(self, start: str) -> str:
        """For `git diff`: what it may write on the way. A rebase starts as a switch does."""
        return self.span(start) if self.how == "merge" else f"{start}..{self.commit}"

    @property
    def command(self) -> list[str]:
        if self.how == "switch":
            return ["checkout", "--quiet", *(["-B", self.branch] if self.branch else ["--detach"]), self.commit, "--"]
        flags = ["--ff", "--commit", "--no-squash", "--no-edit"] if self.how == "merge" else ["--no-fork-point"]
        return [self.how, "--quiet", "--no-autostash", *flags, self.commit]


class Mover:
    """Makes a move, and takes it back: whole, or from wherever git was stopped."""

    def __init__(self, tree: Tree, move: Move) -> None:
        self.tree, self.git, self.move = tree, tree.git, move

    def make(self, start: Head, inherit: Sequence[int] = ()) -> Output | None:
        """Returns what git said, if it failed."""
        variables = {}
        if self.move.how != "switch":
            variables["GIT_REFLOG_ACTION"] = REFLOG_ACTION
            for role in ("AUTHOR", "COMMITTER"):
                if not self.git.ask("var", f"GIT_{role}_IDENT"):  # a CI runner is nobody
                    variables |= {f"GIT_{role}_NAME": "nightly.py", f"GIT_{role}_EMAIL": "nightly.py@localhost"}
        output = self.git.attempt(*self.move.command, env=variables, inherit=inherit)
        self.tree.forget_bytecode(start.commit)
        return output if output.code else None

    def back_out(self, failure: Output) -> Error:
        how, conflicts = self.move.how, self.git.paths("diff", "--name-only", "--diff-filter=U")
        if self.tree.operation() == how:
            self.git.attempt(how, "--abort")
        if not conflicts:
            return Error(f"git could not {self.move}:{failure.report}", "Mend that, and run again.")
        return Error(
            f"the {how} was backed out, because of conflicts in {some(conflicts, 20)}",
            f"To do it by hand and then fit the binaries:\n  git {how} {self.move.commit}\n"
            f"  # resolve the conflicts, `git add` the files, then:\n  git {how} --continue\n  {PROGRAM} sync",
        )

    def undo(self, start: Head, end: Head) -> bool:
        """Go back from a finished move, unless the user has gone on from there or git would lose an edit."""
        if self.git.head() == end:
            untouched = start.branch != end.branch and self.git.commit_of(f"refs/heads/{start.branch}")
            back = Move("switch", untouched or start.commit, start.branch)
            Mover(self.tree, back).make(end)
        return self.git.head() == start

    def undo_half(self, start: Head, began: float | None, just_now: bool) -> bool:
        """Put back what a stopped git may have written, unless the user has gone on from there."""
        move, now, operation = self.move, self.git.head(), self.tree.operation()
        died = began is not None and self._break_locks(began, start.branch)
        ours = now == (move.branch if move.how == "switch" else start.branch, move.commit)
        if now != start and not ours and not self.git.ask("reflog", "-1", "--format=%gs").startswith(REFLOG_ACTION):
            return False
        blobs: dict[str, set[str]] = {}  # those that git may have written to each path
        for changes in (self.git.changes(move.reach(start.commit)), self.git.changes(start.commit, now.commit)):
            for path, (mode, *versions) in changes.items():
                if mode != GITLINK:
                    blobs.setdefault(path, set()).update(versions)
        # Files first: if this is killed too, HEAD and the operation still show what was going on.
        self._restore(start.commit, blobs, strangers_too=just_now or died or now != start or operation == move.how)
        if start.branch and (now.branch == start.branch or operation == move.how):
            self.git("update-ref", "-m", REFLOG_ACTION, f"refs/heads/{start.branch}", start.commit)
        if start.branch and now.branch != start.branch:
            self.git("symbolic-ref", "-m", REFLOG_ACTION, "HEAD", f"refs/heads/{start.branch}")
        elif not start.branch and now != start:
            self.git("update-ref", "-m", REFLOG_ACTION, "--no-deref", "HEAD", start.commit)
        if operation == move.how:
            self.git(operation, "--quit")
        return True

    def _break_locks(self, began: float, branch: str) -> bool:
        """Remove the lock files of a git that died with us. Were there any?"""
        branches = (self.tree.common_dir / f"refs/heads/{name}.lock" for name in (branch, self.move.branch))
        locks = [
            path
            for path in (*self.tree.git_dir.glob("*.lock"), *branches)
            if (s := lstat(path)) and s.st_mtime >= began - 2
        ]
        for path in locks:
            remove(path)
        return bool(locks)

    def _restore(self, commit: str, blobs: Mapping[str, set[str]], strangers_too: bool) -> None:
        """Give those paths the commit's content. A stranger, a file that is none of its blobs, is saved or left."""
        root, survey, wanted = self.tree.root, Survey(self.tree.root), self.tree.tracked(commit)
        differing = {*self.git.changes(commit), *self.git.changes("--cached", commit)}
        paths = {p for p in blobs if p in differing or (self.tree.fold(p) not in wanted and survey.status(p))}
        present = {path: s for path in sorted(paths) if (s := survey.status(path)) and not stat.S_ISDIR(s.st_mode)}
        files = [path for path, s in present.items() if stat.S_ISREG(s.st_mode) and s.st_size and "\n" not in path]
        found = self.git("hash-object", "--stdin-paths", stdin=os.fsencode("".join(f"./{path}\n" for path in files)))
        strangers = {path for path, blob in zip(files, found.split(), strict=True) if blob not in blobs[path]}
        if strangers_too:
            self.tree.save(root, strangers, "had changes from you or from a half-done git move")
        else:
            paths -= strangers
        if not paths:
            return
        self.git(
            "reset",
            "--quiet",
            "--pathspec-file-nul",
            "--pathspec-from-file=-",
            commit,
            stdin=os.fsencode("\0".join(paths)),
        )
        for path in paths.intersection(present):
            os.unlink(under(root, path))
        tidy(root, paths)
        back = "\0".join(path for path in paths if self.tree.fold(path) in wanted)
        self.git("checkout-index", "--force", "--index", "-z", "--stdin", stdin=os.fsencode(back))


# ======================================================================================
# Journal
# ======================================================================================


class Journal:
    """Changes to a tree and its venv, each written down before it is made.

    Used as a context, it keeps all of them or undoes all of them. After a kill, the next run
    finds the steps and undoes them. Nothing is overwritten: what is replaced is renamed into
    an undo folder, so a process that has a library loaded keeps it.
    """

    def __init__(self, tree: Tree) -> None:
        self.tree, self.log, self.git = tree, tree.log, tree.git
        self.folder, self._done = tree.state / "journal", tree.state / "journal-done"
        self._steps = 0
        self._places: list[tuple[str, str]] = []  # of this run's undo data
        self._receipt: Receipt | None = None  # the one that this run leaves
        self._prefix = digest(str(tree.git_dir))

    @property
    def interrupted(self) -> bool:
        return self.folder.exists()

    @property
    def _recovering(self) -> bool:
        """Are the steps another run's? Then the user may have worked since."""
        return not self._steps

    def __enter__(self) -> Journal:
        # Children that change things hold this lock too, so that recovery can wait for an orphan.
        self._children = Lock(self.folder / "children.lock").wait(self.log, self.folder)
        self.inherit = [self._children.file.fileno()]
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        with uninterrupted():
            self._children.file.close()
            if error:
                self._undo()
            else:
                self._close()

    def recover(self) -> None:
        """Finish or undo what a killed run left."""
        if self.interrupted:
            with Lock(self.folder / "children.lock") as lock:
                lock.wait(self.log, self.tree.root, patience=60)
            with self.log.step("Recovering", "from an interrupted run"), uninterrupted():
                self._undo()
        elif self._done.exists():
            self._sweep()

    def _record(self, kind: str, number: int = 0, **details: Any) -> int:
        """Write a step down, or rewrite an earlier one."""
        self._steps += not number
        write_atomically(self.folder / f"{number or self._steps:03}.json", dump_state({"kind": kind, **details}))
        return number or self._steps

    def _undo_folder(self, base: Path) -> str:
        undo = f"{UNDO}/{self._prefix}-{os.urandom(4).hex()}"
        self._places.append((self.tree.short(base), undo))
        return undo

    def _undo(self) -> None:
        self._receipt = None
        for path in sorted(self.folder.glob("*.json"), reverse=True):
            if step := load_state(path):
                details = {key: value for key, value in step.items() if key not in ("kind", "base")}
                getattr(self, f"_undo_{step['kind']}")(self.tree.root / step.get("base", ""), **details)
            # Undoing a step twice is harmless, but not after the ones before it, or with half its data.
            path.rename(path.with_suffix(".undone"))
        self._close()

    def _close(self) -> None:
        os.rename(self.folder, self._done)  # from here on, things stand as they are
        self._sweep()

    @staticmethod
    def _clear(base: Path, undo: str) -> None:
        """Remove an undo folder, and its parent if that was the last."""
        remove(under(base, undo))
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if all(name.startswith(".gitignore") for name in os.listdir(base / UNDO)):
                remove(base / UNDO)

    def _sweep(self) -> None:
        """Drop the undo data of finished runs, except the packages that `rollback` needs."""
        steps = filter(None, map(load_state, self._done.glob("[0-9]*")))  # read only after a kill: they are long
        places = self._places or [(step["base"], step["undo"]) for step in steps if "undo" in step]
        previous = (self._receipt or self.tree.receipt()).previous if places else None
        for short, own in places:
            base = self.tree.root / short
            for undo in {own, *(f"{UNDO}/{path.name}" for path in base.glob(f"{UNDO}/{self._prefix}-*"))}:
                if not previous or undo != previous.stash:
                    self._clear(base, undo)
        remove(self._done)

    def files(self, base: Path, going: Collection[str], coming: Mapping[str, Item]) -> dict[str, Placed]:
        """Take files (or folders) away and put others in place, over whatever is there."""
        if not going and not coming:
            return {}
        survey, undo = Survey(base), self._undo_folder(base)
        moved = [path for path in dict.fromkeys([*going, *coming]) if survey.status(path)]
        new = {path: item[:2] for path, item in coming.items()}
        self._record("files", base=self.tree.short(base), undo=undo, moved=moved, new=new)
        make_ignored(base / UNDO)
        os.mkdir(under(base, undo))
        for number, path in enumerate(moved):
            os.rename(under(base, path), under(base, f"{undo}/{number}"))
        survey = Survey(base)
        for folder in sorted(folders_of(coming)):
            if survey.block(folder):
                raise Error(f"{base / folder} should be a folder, and is a file or a symlink", "Move it away.")
            os.makedirs(under(base, folder), exist_ok=True)
        placer = Placer(self.log, under(base, f"{undo}/new"))
        placed = {path: placer.put(item, under(base, path)) for path, item in coming.items()}
        tidy(base, [*moved, *(path for path in coming if path.endswith(".py"))])
        return placed

    def _undo_files(self, base: Path, undo: str, moved: list[str], new: dict[str, list[int]]) -> None:
        survey, kept = Survey(base), {path: under(base, f"{undo}/{number}") for number, path in enumerate(moved)}
        back = {path: copy for path, copy in kept.items() if os.path.lexists(copy)}
        # Since the run was killed, the user may have written here, or git may have.
        tracked = self.tree.tracked() if base == self.tree.root and self._recovering else set()
        paths = [p for p in {*new, *back} if (p in back or p not in kept) and self.tree.fold(p) not in tracked]
        present = {path: status for path in paths if (status := survey.status(path))}
        foreign = [p for p, status in present.items() if p not in new or not holds(under(base, p), status, *new[p])]
        self.tree.save(base, foreign, "changed after a run was cut short")
        for path in present:
            remove(under(base, path))
        tidy(base, paths)
        for path in filter(back.__contains__, paths):
            os.makedirs(os.path.dirname(under(base, path)), exist_ok=True)
            os.replace(back[path], under(base, path))

    def receipt(self, receipt: Receipt) -> None:
        self.files(self.tree.state, (), {"receipt.json": Item.of(receipt.dump())})
        self._receipt = receipt

    def create_venv(self, venv: Venv, python: Python) -> None:
        """Make a venv where it will stay, as it cannot be renamed into place."""
        if venv.exists:
            self.files(venv.path.parent, [venv.path.name], {})
        self._record("venv", base=self.tree.short(venv.path))
        make_ignored(venv.path)
        ours_stays = ["--without-scm-ignore-files"] * (numbers_in(python.markers["python_version"]) >= (3, 13))
        command = [python.executable, "-I", "-m", "venv", "--without-pip", *ours_stays, str(venv.path)]
        output = run(self.log, command, inherit=self.inherit)
        if output.code:
            raise Error(f"cannot make a venv at {venv.path}:{output.report}", "Choose another -p or --python.")

    def _undo_venv(self, base: Path) -> None:
        if Venv(base).is_running:
            raise Error(f"an interrupted run left {base} half made", "Deactivate it, and run this with another Python.")
        if Venv(base).is_ours:  # and not what the user has put there since
            for name in sorted(os.listdir(base), key=".gitignore".__eq__):  # its mark goes last
                remove(base / name)
        for path in base.glob(".gitignore.*.tmp"):
            remove(path)
        with contextlib.suppress(OSError):
            base.rmdir()

    @contextlib.contextmanager
    def packages(self, venv: Venv) -> Iterator[str]:
        """Let an installer loose on the venv. Yields the folder that will hold what it replaced.

        Installers unlink before they write, so hard links to every file are a full snapshot.
        """
        undo, base = self._undo_folder(venv.path), self.tree.short(venv.path)
        step = self._record("packages", base=base, undo=undo, state="copying")
        make_ignored(venv.path / UNDO)
        for path, entry in walk(venv.path):
            link_or_copy(entry.path, under(venv.path, f"{undo}/{path}"))
        self._record("packages", step, base=base, undo=undo, state="installing")
        try:
            yield undo
        finally:
            with uninterrupted():
                added, same = self._compare(venv.path, undo)
                self._record("packages", step, base=base, undo=undo, state="installed", added=added)
        for path in same:
            remove(under(venv.path, f"{undo}/{path}"))  # Windows keeps even a link to a program that is running
        tidy(venv.path / undo, same)

    @staticmethod
    def _compare(base: Path, undo: str) -> tuple[list[str], list[str]]:
        """The files that were added since the snapshot, and those that are untouched."""

        def identity(entry: os.DirEntry[str]) -> tuple[int, int]:
            status = entry.stat(follow_symlinks=False)
            return status.st_size, status.st_mtime_ns

        before, now = dict(walk(base / undo)), dict(walk(base))
        same = [path for path in before if path in now and identity(before[path]) == identity(now[path])]
        return [path for path in now if path not in before], same

    def _undo_packages(self, base: Path, undo: str, state: str, added: Sequence[str] = ()) -> None:
        if state == "copying" or not (base / undo).is_dir():
            return
        found, same = self._compare(base, undo)
        kept, dists = {dist.name: dist.info.name for dist in Venv(base / undo).dists()}, Venv(base).dists()
        if state == "installing":
            # After a kill, a whole new package may be one that the user has installed since.
            whole = [dist for dist in dists if dist.name not in kept and dist.text("INSTALLER")]
            added = sorted(set(found).difference(*(dist.files(base) for dist in whole if self._recovering)))
        # A version that the user has installed since must not end up mixed with the one that returns.
        later = [dist for dist in dists if kept.get(dist.name, dist.info.name) != dist.info.name]
        going = {*added, *(path for dist in later for path in dist.files(base))}.difference(same)
        exchange(base, going, base / undo, {path for path, _ in walk(base / undo)}.difference(same))

    def exclude(self, patterns: Sequence[str]) -> None:
        self._record("exclude", patterns=self.tree.excluded())
        self.tree.exclude(patterns)

    def _undo_exclude(self, base: Path, patterns: list[str]) -> None:
        self.tree.exclude(patterns)

    def move(self, move: Move) -> None:
        mover, start = Mover(self.tree, move), self.git.head()
        details: dict[str, Any] = {"move": asdict(move), "before": start, "began": time.time()}
        step = self._record("git", **details)
        failure = mover.make(start, self.inherit)
        if not failure:
            self._record("git", step, after=self.git.head(), **details)
        elif failure.code > 0:  # git ended by itself, so a lock that is there now is someone else's
            self._record("git", step, **details | {"began": None})
        if failure:
            raise mover.back_out(failure)

    def _undo_git(
        self, base: Path, move: dict[str, Any], before: list[str], began: float | None, after: Sequence[str] = ()
    ) -> None:
        mover, start = Mover(self.tree, Move(**move)), Head(*before)
        try:
            undone = mover.undo(start, Head(*after)) if after else mover.undo_half(start, began, not self._recovering)
        except (Error, OSError) as error:  # the steps before this one must be undone all the same
            self.log.warn(f"could not put git back to {start}; see `git status`. {error}")
            return
        if not undone:
            self.log.warn(f"you have worked on since a run was cut short: git stays {self.git.head()}, not {start}")
        elif mover.move.new:
            self.git.attempt("update-ref", "-d", f"refs/heads/{mover.move.branch}", mover.move.commit)


# ======================================================================================
# Jobs
# ======================================================================================


@dataclass(frozen=True)
class Options:
    """The command line. The parser says what each field means."""

    command: str = ""
    directory: str = "."
    verbose: bool = False
    quiet: bool = False
    json: bool = False
    # Which build
    variant: Variant | None = None
    auto: bool = False
    day: date | None = None
    wheel_version: str = ""
    wheel: str = ""
    mirror: str = ""
    index_url: str = ""
    remote: str = ""
    offline: bool = False
    # The venv
    prefix: str = ""
    python: str = ""
    fresh: bool = False
    yes: bool = False
    no_dev_tools: bool = False
    installer: str = ""
    extras: Sequence[str] = ()
    without: Sequence[str] = ()
    # The run
    dry_run: bool = False
    force: bool = False
    no_verify: bool = False
    # Single commands
    branch: str | None = None
    rebase: bool = False
    check: bool = False
    everything: bool = False
    action: str = ""
    no_install: bool = False
    editable_version: str = ""
    good: date | None = None
    bad: date | None = None
    timeout: float | None = None
    restart: bool = False
    test: Sequence[str] = ()
    rocm_version: str = ""
    version_suffix: str = ""
    platform: str = ""
    output: str = ""
    manifest_dir: str = ""
    therock_commit: str = ""
    therock_repo: str = ""
    therock_branch: str = ""
    projects: str = ""
    pytorch_git_refs: str = ""


class Unusable(Error):
    """A build that was obtained, but does not work here."""


class Job:
    """One command at work on one tree, with all that it needs."""

    def __init__(self, log: Log, options: Options, tree: Tree) -> None:
        self.log, self.options, self.tree, self.project = log, options, tree, tree.project
        self.receipt, self.head = tree.receipt(), tree.git.head()
        if options.offline:  # a partial clone would fetch by itself
            tree.git.env["GIT_ALLOW_PROTOCOL"] = "none"
        chosen = options.prefix and local_path(options.prefix)
        self.venv = Venv(Path(os.path.realpath(chosen or tree.root / (self.receipt.venv or "venv"))))
        self.settings = pip_settings(self.venv.path)
        self.http = Http(log, self.settings, options.offline)
        self.cache = Cache(log, self.http)
        self.upstream = Upstream(tree.git, tree.common_dir, self.cache, tree.project, options.remote, options.offline)
        self.mirror = as_url(options.mirror or os.environ.get("NIGHTLY_MIRROR", "").strip() or MIRROR)
        self.index_url = options.index_url and as_url(options.index_url)
        for url in (self.mirror, self.index_url, self.pip_index):
            self.http.learn(url)  # stored URLs have no credentials, and may need these

    @property
    def pip_index(self) -> str:
        return as_url(self.settings.get("index-url", "https://pypi.org/simple"))

    @property
    def venv_fault(self) -> str:
        """Why an existing venv cannot be used. One that moved with the tree has scripts that name the old place."""
        was = Path(self.receipt.root, self.receipt.venv)
        if self.receipt.venv and self.tree.root / self.receipt.venv == self.venv.path != was:
            return "was moved"
        return "" if self.venv.is_whole else "is broken"

    def owns(self, dist: Dist) -> bool:
        """Is that this tree's registration, from here or from where the tree was?"""
        return dist.is_ours and dist.tree in (self.tree.source, Path(self.receipt.root, self.project.source))

    @cached_property
    def probing(self) -> Task[Python]:
        return Task(self._find_python)

    @property
    def python(self) -> Python:
        """The interpreter that the wheels must fit: the venv's, or the one to make it with."""
        return self.probing.result()

    def _find_python(self) -> Python:
        chosen = self.options.python and (shutil.which(self.options.python) or self.options.python)
        unbound = self.options.fresh or self.options.no_install or self.options.command in ("list", "bisect")
        if not self.venv.is_whole or (chosen and unbound):
            return Python.probe(self.log, chosen or sys.executable)
        try:
            python = Python.probe(self.log, self.venv.python)
        except Error as error:
            if self.options.fresh:
                return Python.probe(self.log, sys.executable)
            raise Error(str(error), "The venv is broken: add --fresh to rebuild it.") from None
        if chosen and str(other := Python.probe(self.log, chosen)) != str(python):
            remedy = "Add --fresh to rebuild it, or choose another folder with -p."
            raise Error(f"the venv {self.venv.path} has {python}, but --python is {other}", remedy)
        # Before 3.11, a venv's interpreter gives itself as its base.
        inside = Path(python.executable).is_relative_to(self.venv.path)
        return replace(python, executable=os.path.realpath(python.executable)) if inside else python

    def check_venv(self) -> None:
        """Refuse a folder that we can neither use nor replace."""
        venv, options = self.venv, self.options
        if not venv.exists:
            if os.path.lexists(venv.path) and (not venv.path.is_dir() or os.listdir(venv.path)):
                raise Error(f"{venv.path} exists and is not a venv", "Choose another folder with -p, or move this one.")
        elif options.fresh:
            venv.require_deletable(self.tree)
            if not options.yes and not options.dry_run and not confirm(f"Delete and rebuild the venv {venv.path}?"):
                raise Error(f"--fresh would delete the venv {venv.path}", "Add -y to agree to that.")
        elif state := self.venv_fault:
            raise Error(f"the venv {venv.path} {state}", "Add --fresh to rebuild it, or choose another with -p.")

    @cached_property
    def uv(self) -> str:
        found = "" if self.options.installer == "pip" else shutil.which("uv") or ""
        if self.options.installer == "uv" and not found:
            raise Error("uv is not on PATH", "Install it, or use --installer pip.")
        return found

    @property
    def dev_torch(self) -> Dist | None:
        """The PyTorch checkout that shares the venv."""
        return None if self.options.fresh else self.venv.dev_trees(besides=self.project).get(TORCH.name)

    def listed_on(self, wheel: Wheel) -> str:
        """The index that lists a wheel, with the credentials that its stored form lacks."""
        known = (self.index_url, below(self.mirror, wheel.index.rstrip("/").rpartition("/")[2]))
        return next((url for url in known if public_url(url) == wheel.index), wheel.index)

    def index_of(self, wheel: Wheel) -> str:
        """The index that has what belongs with a nightly wheel."""
        if not self.project.nightly:
            return self.index_url
        if wheel.index:
            return self.listed_on(wheel)
        # Of lone wheels, only a CPU torch is known to need nothing from the mirror.
        variant = self.cache.open(wheel).variant
        needed = wheel.date and (self.mirror != MIRROR or variant != CPU or wheel.name != TORCH.name)
        return self.index_url or (below(self.mirror, str(variant)) if needed else "")

    def wheels_of(self, name: str, index: str) -> list[Wheel]:
        """A distribution's wheels on an index or, offline, in the cache."""
        if self.options.offline:
            return [entry.wheel for entry in self.cache.entries(f"{name}-") if entry.wheel.name == name]
        try:
            return read_index(self.http, index, name)
        except Missing:
            return []

    def claim(self, *keys: str) -> None:
        """Keep the cache from pruning the receipt's builds, and those entries."""
        wheels = (wheel for build in self.receipt.builds for wheel in (*build.wheels, *build.companions))
        kept = {entry.folder.name for entry in map(self.cache.find, wheels) if entry}
        self.cache.claim(self.tree.root, self.tree.git_dir, kept.union(keys))


def confirm(question: str) -> bool:
    if not (is_terminal(sys.stdin) and is_terminal(sys.stderr)):
        return False
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


@contextlib.contextmanager
def changing(log: Log, options: Options, tree: Tree) -> Iterator[Job]:
    """A job that has the tree and its venv to itself, with any killed run put right."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(Lock(tree.state / "lock")).wait(log, tree.root)
        if not options.dry_run:
            Journal(tree).recover()
        elif Journal(tree).interrupted:
            raise Error("an earlier run was cut short, and must be undone first", "Run this without --dry-run.")
        job = Job(log, options, tree)
        stack.enter_context(job.cache.lock(f"venv-{digest(str(job.venv.path))}")).wait(log, job.venv.path)
        opened: list[str] = []

        def claim(key: str) -> None:
            opened.append(key)
            job.claim(*opened)

        job.cache.before_use = claim
        try:
            yield job
        finally:
            job.cache.close()
            with contextlib.suppress(OSError):
                job.claim()
        if not options.dry_run and (dropped := job.cache.prune(keep=job.cache.cap)):
            log.say("Pruned", f"{count(len(dropped), 'unused wheel')}, to keep the cache within its size")


# ======================================================================================
# Plans
# ======================================================================================

VenvAction = Literal["leave", "reuse", "create", "rebuild"]


@dataclass(frozen=True)
class Packages:
    """What changes in the venv, besides the tree's own registration."""

    needs: Sequence[str] = ()  # all that the build requires
    unmet: Sequence[str] = ()
    drop: Sequence[str] = ()
    restore: str = ""  # a stash to take packages back from
    wheels: Sequence[Wheel] = ()
    extras: Sequence[str] = ()
    tools: Sequence[str] = ()

    def __bool__(self) -> bool:
        return any((self.unmet, self.drop, self.restore, self.wheels, self.extras, self.tools))


@dataclass(frozen=True)
class Plan:
    """Everything that a run will change. `--dry-run` prints it; `apply` carries it out."""

    build: Build | None  # none: take everything away
    move: Move | None
    files: FileChanges
    venv: VenvAction
    register: bool
    packages: Packages

    def lines(self, job: Job) -> Iterator[tuple[str, str]]:
        venv, packages, files = job.venv.path, self.packages, self.files
        if self.venv in ("create", "rebuild"):
            yield self.venv, f"the venv {venv} with {job.python}"
        if self.register:
            rivals = [f"{dist.name} {dist.version}" for dist in job.venv.rivals(job.tree)[0] if self.venv == "reuse"]
            instead = f", in place of {some(rivals)}" if rivals and self.build else ""
            yield "register" if self.build else "unregister", f"{job.project.name} in {venv}{instead}"
        wanted = [*packages.unmet, *(wheel.filename for wheel in packages.wheels), *packages.extras, *packages.tools]
        for verb, names in (("uninstall", packages.drop), ("install", () if packages.restore else wanted)):
            if names:
                yield verb, some(names, 50)
        if packages.restore:
            yield "restore", "the packages that the last change replaced"
        if self.move:
            yield "git", str(self.move)
        removed = [path for path in files.remove if path not in files.place]
        for verb, paths in (("remove", sorted(removed)), ("place", sorted(files.place))):
            if paths:
                yield verb, f"{count(len(paths), 'file')}: {some(paths, len(paths) if job.options.verbose else 3)}"

    def __bool__(self) -> bool:
        return any((self.move, self.files, self.venv in ("create", "rebuild"), self.register, self.packages))


def library_links(job: Job, build: Build) -> dict[str, Item]:
    """GPU libraries look for their vendor's beside the package, where site-packages normally is."""
    if build.variant == str(CPU) or job.venv.system is not LINUX:
        return {}
    folders = (folder for pattern in job.project.libraries for folder in job.venv.site.glob(pattern))
    return {job.project.source + f.name: Item.symlink(f) for f in folders if f.is_dir() and "." not in f.name}


def refuse_obstacles(job: Job, files: FileChanges) -> None:
    if files.obstacles and not job.options.force:
        raise Error(
            f"{count(len(files.obstacles), 'untracked file')} that nightly.py did not place, yours or from a local "
            f"build or another script, would be in the way: {some(files.obstacles)}",
            "Move them away, or add --force to replace them.",
        )


def added_paths(changes: Mapping[str, tuple[str, str, str]]) -> list[str]:
    return [path for path, (mode, old, _) in changes.items() if not old.strip("0") and mode != GITLINK]


def in_place(job: Job, build: Build) -> bool:
    """Is all as the last run left it, for this same build? That is far quicker to see than to plan."""
    last = job.receipt.build
    wheels = tuple(job.cache.open(wheel).wheel for wheel in build.wheels)
    if not last or last != replace(build, wheels=wheels, companions=last.companions) or job.project.strays:
        return False
    if job.receipt.head != job.head.commit or library_links(job, build).keys() - job.receipt.files:
        return False
    return Survey(job.tree.root).check(job.receipt.files)[0] == job.receipt.files


def plan_tree(job: Job, build: Build, move: Move | None, links: bool) -> FileChanges:
    """The placement rule: every member that git tracks neither at the build's commit nor in the end."""
    tree, project, fold = job.tree, job.project, job.tree.fold
    listing = Task(partial(tree.tracked, build.commit)), Task(tree.tracked)
    items = wheel_items(project, [job.cache.open(wheel) for wheel in build.wheels])
    built, now = (task.result() for task in listing)
    changes = tree.git.changes(move.span("HEAD")) if move else {}
    incoming = added_paths(changes)
    passing = added_paths(tree.git.changes(move.reach("HEAD"))) if move and move.how == "rebase" else []
    deleted = {fold(path) for path, (_, _, new) in changes.items() if not new.strip("0")}
    final = (now - deleted).union(map(fold, incoming))
    tracked = built | final
    items = link_packages_beside(project, items, lambda path: fold(path) in tracked)
    items |= library_links(job, build) if links else {}
    if project.version_file:
        items[project.source + project.version_file] = Item.of(f"{build.editable_version}\n")
    wanted = {path: item for path, item in items.items() if fold(path) not in tracked}
    files = plan_files(tree, wanted, job.receipt.files, now, [*incoming, *passing])
    if files.place:
        paths = set(map(fold, files.place))
        reserved = final | {"nightly", UNDO, fold(tree.short(job.venv.path))}
        if clashes := (folders_of(paths) & reserved) | (paths & (folders_of(final) | reserved)):
            raise Error(
                f"the wheel would write over or through {some(sorted(clashes))}, which git tracks or nightly.py uses",
                "Choose another build, or another venv folder with -p.",
            )
    refuse_obstacles(job, files)
    return files


def requirements_of(job: Job, build: Build) -> list[str]:
    """What the build's wheels require, apart from each other and from a torch that is a dev tree."""
    own = [wheel.name for wheel in build.companions]
    needs = []
    for wheel in (*build.wheels, *build.companions):
        for requirement in requirements_in(job.cache.open(wheel).texts["METADATA"], job.python.markers):
            name = canonical(requirement.name)
            if requirement.url:
                raise Error(f"{wheel.filename} requires {name} from a URL of its own", "Choose another build.")
            if name == TORCH.name and job.project is not TORCH:
                needs += torch_for(job, wheel, requirement)
            elif name not in own and not job.project.includes(name):
                needs.append(str(requirement))
    return list(dict.fromkeys(needs))


def torch_for(job: Job, wheel: Wheel, requirement: Requirement) -> list[str]:
    """The torch of a wheel's own day and variant: its requirement alone would take any variant."""
    accepts = partial(requirement.specifier.contains, prereleases=True)
    variant = Variant.of_version(wheel.version)
    if torch := job.dev_torch:
        if not accepts(torch.version) or (variant and Variant.of_version(torch.version) not in (variant, None)):
            job.log.warn(f"{wheel.name} {wheel.version} wants {requirement}, but {torch.tree} has {torch.version}")
        return []
    installed = [dist.version for dist in job.venv.dists() if dist.name == TORCH.name]
    if not wheel.date or not job.index_of(wheel):
        return [str(requirement)]
    if not any(date_of(v) == wheel.date and Variant.of_version(v) == variant for v in installed):
        installed += [w.version for w in job.python.choose(job.wheels_of(TORCH.name, job.index_of(wheel)))]
    fitting = [version for version in installed if accepts(version) and Variant.of_version(version) == variant]
    best = min(fitting, key=lambda version: date_of(version) != wheel.date, default="")
    return [f"{TORCH.name}=={best}" if best else str(requirement)]


def obsolete(job: Job, needs: Iterable[str]) -> list[str]:
    """What the last build pinned and nothing needs now. cudnn-cu12 must go before cudnn-cu13 takes its files."""
    dists, markers = job.venv.dists(), job.python.markers
    old = [dist for dist in dists if dist.is_ours and dist.tree == job.tree.source]
    required = (r for dist in old for r in requirements_in(dist.text("METADATA"), markers))
    pinned = {canonical(r.name) for r in required if any(spec.operator in ("==", "~=") for spec in r.specifier)}
    gone = pinned - {canonical(parse_requirement(text).name) for text in needs} - set(NIGHTLY_NAMES)
    for dist in dists if gone else ():
        if dist not in old and dist.name not in gone:
            with contextlib.suppress(Error):
                gone -= {canonical(r.name) for r in requirements_in(dist.text("METADATA"), markers)}
    return sorted(gone.intersection(dist.name for dist in dists))


def plan_packages(job: Job, build: Build, reuse: bool, undoing: Previous | None) -> Packages:
    venv, old = job.venv, job.receipt.build
    needs, installed = requirements_of(job, build), {dist.name: dist.version for dist in venv.dists() if reuse}
    unmet = partial(venv.unmet, markers=job.python.markers) if reuse else list
    same = old is not None and old.version == build.version
    companions = {wheel.name for wheel in build.companions}
    left_out = [wheel.name for wheel in (old.companions if old else ()) if wheel.name not in companions]
    drop = [*obsolete(job, needs), *left_out, *(undoing.added if undoing else ())] if reuse else []
    extras = [text for text in build.extras if canonical(parse_requirement(text).name) not in companions]
    tools = () if job.options.no_dev_tools or undoing else job.project.dev_tools
    given_up = job.receipt.failed_tools if same and reuse else ()
    return Packages(
        needs=needs,
        unmet=unmet(["pip", *needs]),
        drop=[name for name in dict.fromkeys(drop) if name in installed and name != "pip"],
        restore=undoing.stash if undoing and undoing.stash and (venv.path / undoing.stash).is_dir() else "",
        wheels=[w for w in build.companions if parse_version(installed.get(w.name, "")) != parse_version(w.version)],
        # The build's own extras, as in `--with torch[device-gfx942]`, change with it.
        extras=[e for e in extras if unmet([e]) or (not same and job.project.includes(parse_requirement(e).name))],
        tools=[name for name in tools if name not in installed and name not in given_up],
    )


def registration_changes(
    job: Job, venv: Venv, build: Build | None, needs: Sequence[str]
) -> tuple[list[str], dict[str, Item]]:
    """The files to take from a venv, and to put there, so that it has the build or (without one) forgets the tree."""
    tree, pins = job.tree, {name: dist.version for name, dist in venv.dev_trees(besides=job.project).items()}
    family = [dist for dist in venv.dists() if tree.project.includes(dist.name)]
    items: dict[str, Item | None] = {}
    if build:
        pins[tree.project.name] = build.registered_version
        items |= registration(tree, venv, build, [job.cache.open(wheel) for wheel in build.wheels], needs)
        present = {*venv.rivals(tree)[1], *(path for dist in family for path in dist.files(venv.path))}
    else:
        ours = list(filter(job.owns, family))
        pins |= {dist.name: dist.version for dist in family if dist.is_ours and dist not in ours}
        present = {path for dist in ours for path in dist.files(venv.path)}
    items |= guard(venv, pins, job.settings)
    found = {path: lstat(under(venv.path, path)) for path in items}
    going = [*sorted(present.difference(items)), *(path for path, item in items.items() if not item and found[path])]
    return going, {
        path: item
        for path, item in items.items()
        if item and not ((status := found[path]) and holds(under(venv.path, path), status, item.size, item.crc))
    }


def make_plan(job: Job, build: Build, move: Move | None = None, undoing: Previous | None = None) -> Plan:
    job.upstream.fetch(build.commit)
    if job.options.no_install:
        return Plan(build, move, plan_tree(job, build, move, links=False), "leave", False, Packages())
    reuse = job.venv.exists and not job.options.fresh
    packages = plan_packages(job, build, reuse, undoing)
    register = not reuse or any(registration_changes(job, job.venv, build, packages.needs))
    if not move and not register and in_place(job, build):
        files = FileChanges(job.receipt.files, {}, (), (), ())
    else:
        files = plan_tree(job, build, move, links=reuse)
    venv: VenvAction = "reuse" if reuse else "rebuild" if job.venv.exists else "create"
    return Plan(build, move, files, venv, register, packages)


# ======================================================================================
# Applying
# ======================================================================================


@contextlib.contextmanager
def installer_for(job: Job, build: Build, inherit: Sequence[int] = ()) -> Iterator[Installer]:
    pins = {name: dist.version for name, dist in job.venv.dev_trees().items()}
    pins |= {wheel.name: wheel.version for wheel in build.companions} | {job.project.name: build.registered_version}
    with job.cache.scratch() as folder:
        write_atomically(folder / CONSTRAINTS, constraints_text(pins, job.settings))
        index = job.index_of(build.wheels[0])
        yield Installer(
            job.log, job.venv, job.uv, job.settings, index, folder / CONSTRAINTS, job.options.offline, inherit
        )


def must_install(installer: Installer, requirements: Sequence[str], *flags: str) -> None:
    requirements = [(bundled_pip() or text) if text == "pip" else text for text in requirements]
    output = installer.install(*requirements, flags=flags)
    if output.code:
        raise Unusable(
            f"{'uv' if installer.uv else 'pip'} could not install the requirements:{output.report}",
            "Run once without --offline."
            if installer.offline
            else "Check pip's index settings, or choose another build.",
        )


def install_tools(installer: Installer, tools: Sequence[str], needs: Sequence[str]) -> list[str]:
    """Install those that can be, without upsetting the requirements; return the others."""
    if not installer.install(*tools, *needs).code:
        return []
    if len(tools) == 1 or installer.offline:
        return list(tools)
    half = len(tools) // 2
    return install_tools(installer, tools[:half], needs) + install_tools(installer, tools[half:], needs)


def swap_packages(venv: Venv, drop: Collection[str], stash: str) -> None:
    """Uninstall some packages, and put those of a stash back in place of their successors."""
    old = Venv(venv.path / stash, venv.system)
    returning = old.dists() if stash else []
    names = {*drop, *(dist.name for dist in returning)}
    going = [path for dist in venv.dists() if dist.name in names and not dist.is_ours for path in dist.files(venv.path)]
    coming = [path for dist in returning for path in dist.files(old.path)]
    exchange(venv.path, going, old.path, coming)


def install_packages(job: Job, build: Build, packages: Packages, inherit: Sequence[int]) -> list[str]:
    """Carry out the package changes, and return the development tools that would not install."""
    log, venv, failed = job.log, job.venv, []
    swap_packages(venv, packages.drop, packages.restore)
    with installer_for(job, build, inherit) as installer:
        by = "uv" if installer.uv else "pip"
        log.debug(f"installer: {installer.version()}")
        if unmet := venv.unmet(["pip", *packages.needs], job.python.markers):
            with log.step("Installing", f"{some((parse_requirement(text).name for text in unmet), 5)} (with {by})"):
                must_install(installer, list(dict.fromkeys([*unmet, *packages.needs])))
        for wheel in packages.wheels:
            if venv.unmet([f"{wheel.name}=={wheel.version}"], job.python.markers):
                with log.step("Installing", f"{wheel.name} {wheel.version} (with {by})"):
                    must_install(installer, [str(job.cache.open(wheel).wait().archive)], "--no-deps")
        if extras := venv.unmet(packages.extras, job.python.markers):
            with log.step("Installing", f"{some(extras)} (with {by})"):
                must_install(installer, [*extras, *packages.needs])
        if packages.tools:
            with log.step("Installing", f"{count(len(packages.tools), 'development tool')} (with {by})"):
                failed = install_tools(replace(installer, index=""), packages.tools, packages.needs)
    if failed:
        log.warn(f"could not install these development tools: {some(failed, 20)}; the log says why")
    return [] if job.options.offline else failed


class VenvOutcome(NamedTuple):
    stash: str = ""
    added: tuple[str, ...] = ()
    failed_tools: Sequence[str] = ()


def update_venv(job: Job, plan: Plan, journal: Journal) -> VenvOutcome:
    venv, former = job.venv, Venv((job.tree.root / job.receipt.venv).resolve())
    if plan.venv == "leave":
        return VenvOutcome()
    if job.receipt.venv and former.path != venv.path and former.exists:
        journal.files(former.path, *registration_changes(job, former, None, ()))
    if plan.venv != "reuse":
        for dist in venv.dev_trees(besides=job.project).values():
            job.log.warn(f"the rebuilt venv lacks {dist.name}; run `{PROGRAM} sync` in {dist.tree} to bring it back")
        version = job.python.markers["python_full_version"]
        with job.log.step("Creating", f"{job.tree.short(venv.path)} with Python {version}"):
            journal.create_venv(venv, job.python)
    if plan.register:
        for dist in venv.rivals(job.tree)[0] if plan.build else ():
            job.log.say("Removing", f"{dist.name} {dist.version} from the venv, where it would hide the checkout")
        journal.files(venv.path, *registration_changes(job, venv, plan.build, plan.packages.needs))
    if not plan.build or not plan.packages:
        return VenvOutcome()
    if plan.venv != "reuse":  # undoing deletes the whole venv
        return VenvOutcome(failed_tools=install_packages(job, plan.build, plan.packages, journal.inherit))
    before = {dist.name for dist in venv.dists()}
    with journal.packages(venv) as stash:
        failed = install_packages(job, plan.build, plan.packages, journal.inherit)
    return VenvOutcome(stash, tuple(dist.name for dist in venv.dists() if dist.name not in before), failed)


def require_unchanged(job: Job, move: Move | None) -> None:
    """Downloading and installing can take minutes, in which the user may have worked on."""
    git = job.tree.git
    if git.head() != job.head or (move and move.new and git.commit_of(f"refs/heads/{move.branch}")):
        raise Error("HEAD or the branch changed while nightly.py was at work", "Run it again.")
    if move:
        job.tree.require_clean()


def update_tree(job: Job, plan: Plan, journal: Journal) -> dict[str, Placed]:
    """Move git and the files. Returns all that is placed afterwards."""
    tree, files, build = job.tree, plan.files, plan.build
    require_unchanged(job, plan.move)
    if job.receipt.head not in ("", job.head.commit):
        tree.forget_bytecode(job.receipt.head)
    tree.save(tree.root, files.altered, "differed from what nightly.py placed there")
    tree.save(tree.root, set(files.obstacles).difference(files.place), "had to make way")
    journal.files(tree.root, files.remove, {})  # first, since git may come to track some of them
    if plan.move:
        with job.log.step("Moving", f"git: {plan.move}"):
            journal.move(plan.move)
    placed = dict(files.keep)
    survey = Survey(tree.root)
    if appeared := [found for path in files.place for found in survey.occupants(path)]:
        raise Error(f"{some(appeared)} appeared while nightly.py was at work", "Run it again.")
    if files.place:
        with job.log.step("Placing", count(len(files.place), "file")):
            placed |= journal.files(tree.root, (), files.place)
    links = library_links(job, build) if build and plan.packages else {}  # their targets may be new
    if links := {path: item for path, item in links.items() if path not in placed}:
        late = plan_files(tree, links, {}, tree.tracked())
        refuse_obstacles(job, late)
        placed |= journal.files(tree.root, late.remove, late.place)
    if plan or files.keep is not job.receipt.files or not tree.excluded():
        journal.exclude(tree.exclusions(placed) if build else ())
    return placed


def import_failure(job: Job, build: Build) -> str:
    """Why the package does not import from the checkout; nothing if it does."""
    package, venv = job.project.package, job.venv
    code = "import json, sys; print('\\n' + json.dumps([__import__(name) for name in sys.argv[1:]][0].__file__))"
    names = [package, *(wheel.name for wheel in build.companions)]
    output = run(job.log, [venv.python, "-c", code, *names], cwd=venv.scripts, timeout=600)
    if output.code:
        return f"`import {', '.join(names)}` fails with exit status {output.code}:{output.report}"
    found = re.findall(r'(?m)^".*"', output.text)
    origin = Path(json.loads(found[-1])).resolve().parent if found else "an empty folder"
    if origin != job.tree.source / package:
        return f"`import {package}` finds {origin}, not this checkout; PYTHONPATH or a .pth file may lead there"
    return ""


def prepare(job: Job, plan: Plan, build: Build) -> None:
    """Do what can fail before anything changes. Only a first venv is made while the wheel arrives."""
    for wheel in (*build.wheels, *build.companions):
        entry = job.cache.open(wheel)
        if plan.venv != "create":
            entry.wait()
        job.cache.repair(entry, [item.member for item in plan.files.place.values() if item.entry is entry])
    if plan.files.place and os.stat(job.cache.root).st_dev != os.stat(job.tree.root).st_dev:
        require_space(job.tree.root, sum(item.size for item in plan.files.place.values()), "copy the build's files")
    if plan.move and job.tree.git.config(r"\.promisor$|^extensions\.partialclone$"):
        job.tree.git("diff", "--shortstat", "--no-renames", plan.move.reach("HEAD"), "--")  # fetches the files' content
    if plan.venv == "reuse" and set(plan.packages.unmet) - {"pip"} and not plan.packages.restore:
        with job.log.step("Resolving", some(plan.packages.unmet, 3)), installer_for(job, build) as installer:
            must_install(installer, plan.packages.needs, "--dry-run")


def settled(job: Job, build: Build) -> Build:
    """The build as it is stored, once its wheels have arrived: with their hashes and no secrets."""
    wheels, companions = (tuple(job.cache.open(w).wait().wheel for w in ws) for ws in (build.wheels, build.companions))
    return replace(build, wheels=wheels, companions=companions)


def verify(job: Job, build: Build) -> None:
    with job.log.step("Checking", f"import {job.project.package}"):
        if failure := import_failure(job, build):
            raise Unusable(failure, "The change was undone. To keep it all the same, add --no-verify.")


def next_receipt(
    job: Job, plan: Plan, build: Build | None, outcome: VenvOutcome, placed: Mapping[str, Placed]
) -> Receipt:
    old, root, head = job.receipt, str(job.tree.root), job.tree.git.head() if plan.move else job.head
    if not build:
        return Receipt(root, old.venv, cleaned=old.build)
    previous = old.previous
    if old.build and (plan.move or build != old.build):
        previous = Previous(old.build, job.head, head, bool(plan.move and plan.move.new), outcome.stash, outcome.added)
    failed = (*(old.failed_tools if old.build == build and plan.venv == "reuse" else ()), *outcome.failed_tools)
    venv = old.venv if plan.venv == "leave" else job.tree.short(job.venv.path)
    verified = old.verified and not plan and build == old.build
    return Receipt(root, venv, build, previous, None, head.commit, verified, failed, placed)


def apply(job: Job, plan: Plan) -> bool:
    """Carry a plan out, wholly or not at all. Returns whether anything changed."""
    if plan.build:
        prepare(job, plan, plan.build)
    with Journal(job.tree) as journal:
        outcome = update_venv(job, plan, journal)
        build = plan.build and settled(job, plan.build)
        receipt = next_receipt(job, plan, build, outcome, update_tree(job, plan, journal))
        if build and not receipt.verified and not job.options.no_verify and plan.venv != "leave":
            verify(job, build)
            receipt = replace(receipt, verified=True)
        if receipt != job.receipt:
            journal.receipt(receipt)
    changed, job.receipt = bool(plan) or build != job.receipt.build, receipt
    if plan.move and plan.move.drop:
        job.tree.git.attempt("branch", "--delete", "--force", "--", plan.move.drop)
    return changed


# ======================================================================================
# Choosing a nightly
# ======================================================================================


@dataclass(frozen=True)
class Offer:
    """The builds of one variant that fit the interpreter, newest first."""

    where: str
    wheels: Sequence[Wheel]
    others: Sequence[Wheel]  # those for other interpreters too
    index_url: str = ""

    def newest(self, log: Log) -> Wheel:
        wheel, last = self.wheels[0], max({wheel.version for wheel in self.others}, key=rank_of)
        if rank_of(last)[:2] > rank_of(wheel.version)[:2]:
            log.warn(f"the newest build, {last}, has no wheel for this Python and platform; taking {wheel.version}")
        return wheel

    def on(self, day: date) -> Wheel:
        if wheel := next((wheel for wheel in self.wheels if wheel.date == day), None):
            return wheel
        days = {wheel.date for wheel in self.wheels if wheel.date}
        nearest = max((d for d in days if d < day), default=None), min((d for d in days if d > day), default=None)
        cause = f"{self.where} has no build of {day} for this Python and platform"
        if not days:
            raise Error(cause, "Its versions carry no dates: choose one with --wheel-version.")
        raise Error(
            cause, f"The nearest: {some(filter(None, nearest))}. `{PROGRAM} list`, for this variant, shows all."
        )

    def numbered(self, version: str) -> Wheel:
        if wheel := next((wheel for wheel in self.wheels if version_matches(version, wheel.version)), None):
            return wheel
        versions = [wheel.version for wheel in self.wheels]
        raise Error(
            f"{self.where} has no version {version} for this Python and platform", f"It has: {some(versions, 12)}."
        )


def check_platform(job: Job, variant: Variant) -> None:
    system = job.python.system
    if variant.family not in system.families:
        flags = some(f"--{family}" for family in system.families)
        raise Error(f"there are no {variant.family} builds for {system.name}", f"It has: {flags}.")


def detect_variant(job: Job, available: Callable[[Variant], Sequence[Variant]]) -> Variant:
    """The best variant for this machine's hardware, out of those that are available."""
    hardware, reasons, chosen = detect_hardware(job.log), [], CPU
    for family, present in (("cuda", hardware.driver), ("rocm", hardware.amd), ("xpu", hardware.intel)):
        if present and chosen == CPU and family in job.python.system.families:
            objections = {v: hardware.objection(v) if family == "cuda" else "" for v in available(Variant(family))}
            chosen = next((variant for variant, objection in objections.items() if not objection), CPU)
            passed = [objection for variant, objection in objections.items() if chosen == CPU or variant > chosen]
            reasons += passed if objections else [f"there is no current {family} build for this Python"]
    job.log.say("Detected", "; ".join([f"{hardware}: taking {chosen}", *reasons]))
    return chosen


def wanted_variant(job: Job, available: Callable[[Variant], Sequence[Variant]]) -> Variant:
    """What was asked for; else what the pinned version, the venv's torch or the last build implies."""
    options, last = job.options, job.receipt.last
    if options.auto:
        return detect_variant(job, available)
    implied = Variant.of_version(options.wheel_version) or (job.dev_torch and Variant.of_version(job.dev_torch.version))
    if implied and (not options.variant or options.variant.covers(implied)):
        return implied
    return options.variant or (last and Variant.parse(last.variant)) or CPU


def mirror_offer(job: Job) -> Offer:
    mirror = Mirror(job.http, job.mirror, job.project.name)

    def available(wanted: Variant) -> list[Variant]:
        return [v for v, wheels in mirror.wheels(*mirror.live(wanted)).items() if job.python.choose(wheels)]

    variant = wanted = wanted_variant(job, available)
    if wanted != CPU:
        check_platform(job, wanted)
    if not wanted.exact:
        try:
            live = mirror.live(wanted)
        except Missing as error:
            raise Error(
                f"cannot list the variants: {error}", "Check --mirror, or name a version, as in --cuda 13.0."
            ) from None
        if not live:
            raise mirror.lacks(wanted)
        variant = (available(wanted) or live)[0]
        if variant != live[0]:
            job.log.warn(f"{live[0]} has no wheel for this Python and platform; taking {variant}")
    if not (listed := mirror.wheels(variant)[variant]):
        raise mirror.lacks(variant)
    if mirror.is_stale(variant):
        job.log.warn(f"{variant} is no longer being built: its last wheel is of {last_date(listed)}")
    return Offer(below(mirror.index(variant), job.project.name), job.python.choose(listed), listed)


def cached_wheels(job: Job, index_url: str) -> dict[Wheel, Variant | None]:
    """What the cache can stand in for. A release that another clone fetched is not a nightly."""
    last, name = job.receipt.last, job.project.name

    def counts(wheel: Wheel) -> bool:
        listed = wheel.index == public_url(index_url) if index_url else ".dev" in wheel.version
        return wheel.name == name and bool(listed or job.options.wheel_version or (last and wheel in last.wheels))

    return {entry.wheel: entry.variant for entry in job.cache.entries(f"{name}-") if counts(entry.wheel)}


def flat_offer(job: Job, index_url: str) -> Offer:
    """From one page, or from the cache, where variants may lie side by side."""
    name, options = job.project.name, job.options
    if options.offline:
        where, remedy, labelled = "the cache", "Run once without --offline.", cached_wheels(job, index_url)
    else:
        where, remedy = below(index_url, name), "Check --index-url."
        labelled = {wheel: Variant.of_version(wheel.version) for wheel in read_index(job.http, index_url, name)}
    if not labelled:
        raise Error(f"{where} has no wheel of {name}", remedy)
    variants = sorted(set(filter(None, labelled.values())), reverse=True)
    wanted = wanted_variant(job, lambda kind: list(filter(kind.covers, variants)))
    chosen = next(filter(wanted.covers, variants), None)
    # On AMD's indexes the ROCm version is part of each night's version, and no choice.
    rolling = all(date_of(wheel.version.partition("+")[2]) for wheel in labelled)
    implied = index_url and not (options.variant or options.auto) and len({v.family for v in variants}) == 1
    if not variants or (implied and (rolling or not chosen)):
        listed = list(labelled)  # the index itself stands for the variant
    elif chosen:
        listed = [wheel for wheel, variant in labelled.items() if variant == chosen]
    else:
        raise Error(f"{where} has no {wanted} build of {name}", f"It has: {some(variants, 20)}.")
    return Offer(where, job.python.choose(listed), listed, public_url(index_url))


def find_offer(job: Job) -> Offer:
    """From the index named, else the one that the tree used last unless the flags lead elsewhere."""
    options, last = job.options, job.receipt.last
    remembered = last.index_url if last and not (options.variant or options.auto or options.mirror) else ""
    index_url = job.index_url or remembered
    offer = flat_offer(job, index_url) if index_url or options.offline else mirror_offer(job)
    if not offer.wheels:
        raise job.python.unfit(f"{job.project.name} in {offer.where}", offer.others)
    return offer


def with_cached(job: Job, offer: Offer) -> Offer:
    """Add what the index no longer lists, or never did, but we still have."""
    variant, last = Variant.of_version(offer.wheels[0].version) or CPU, job.receipt.last
    cached = [
        entry.wheel
        for entry in job.cache.entries(f"{job.project.name}-")
        if entry.variant == variant
        and (entry.wheel.index == offer.wheels[0].index or (last and entry.wheel in last.wheels))
    ]
    return replace(offer, wheels=job.python.choose([*offer.wheels, *cached]))


def given_wheel(job: Job) -> Wheel:
    """The wheel that --wheel names, by path or URL."""
    location, mark, sha256 = job.options.wheel.partition("#sha256=")
    wheel = Wheel.at(as_url(location) + mark + sha256)
    if not wheel or not job.project.includes(wheel.name):
        raise Error(
            f"{location} is not named like a wheel of {job.project.name}", "Keep the name that it was published under."
        )
    if mark and not re.fullmatch("[0-9a-f]{64}", wheel.sha256):
        raise Error(f"{sha256!r} is not a sha256", "Give all 64 hexadecimal digits after #sha256=.")
    if not job.python.choose([wheel]):
        raise job.python.unfit(wheel.filename, [wheel])
    return hashed_if_local(job, wheel)


def hashed_if_local(job: Job, wheel: Wheel) -> Wheel:
    """A local file may have been rebuilt under its name, so its content tells which it is."""
    if wheel.sha256 or not wheel.url.startswith("file:"):
        return wheel
    if path_of(wheel.url).is_file():
        return replace(wheel, sha256=sha256_of(path_of(wheel.url)).hexdigest())
    if not job.cache.find(wheel):
        raise Error(f"there is no file {path_of(wheel.url)}", "Check the path after --wheel.")
    return wheel


def wanted_extras(job: Job) -> tuple[str, ...]:
    """What --with has named, now or earlier, and --without has not."""
    texts = [*(job.receipt.last.extras if job.receipt.last else ()), *job.options.extras]
    named = {canonical(requirement.name): requirement for requirement in map(parse_requirement, texts)}
    for name, requirement in named.items():
        if requirement.url or requirement.marker or (name == job.project.name and not requirement.extras):
            raise Error(f"cannot add {requirement}", "--with takes another package's name, with or without a version.")
        if name == TORCH.name != job.project.name:
            raise Error("torch comes with this build already", "Leave out --with torch.")
        if name in NIGHTLY_NAMES and requirement.specifier:
            raise Error(f"the version of {name} follows the build", f"Write --with {name}, and pin the build.")
    return tuple(str(named[name]) for name in sorted(named.keys() - map(canonical, job.options.without)))


def companion_names(job: Job) -> list[str]:
    """The nightlies among the extras, except those that have a checkout of their own in the venv."""
    names = (canonical(parse_requirement(text).name) for text in wanted_extras(job))
    taken = {job.project.name, *(() if job.options.fresh else job.venv.dev_trees())}
    return [name for name in names if name in NIGHTLY_NAMES and name not in taken]


def companion(job: Job, wheel: Wheel, name: str) -> Wheel:
    """The wheel of that name that was built against the same torch."""
    variant, index = Variant.of_version(wheel.version), job.index_of(wheel) or job.pip_index
    wheels = [w for w in job.python.choose(job.wheels_of(name, index)) if w.date == wheel.date]
    for candidate in [w for w in wheels if Variant.of_version(w.version) in (variant, None)][:8]:
        required = requirements_in(job.cache.open(candidate).texts["METADATA"], job.python.markers)
        if all(r.specifier.contains(wheel.version, prereleases=True) for r in required if r.name == wheel.name):
            return candidate
    raise Unusable(
        f"{'the cache' if job.options.offline else index} has no {name} built for {wheel.name} {wheel.version}",
        f"Choose another --date, or go on --without {name}.",
    )


def source_commit(job: Job, entry: Entry) -> str:
    git_version = version_file_value(entry.version_file, "git_version").lower()
    if not re.fullmatch(SHA, git_version):
        cause = f"{entry.wheel.filename} names no commit: {entry.wheel.name}/version.py has no valid git_version"
        raise Unusable(cause, "Choose another build.")
    return job.upstream.source_of(git_version)


def build_of(job: Job, wheel: Wheel, index_url: str = "") -> Build:
    job.log.say("Selected", f"{wheel.name} {wheel.version}")
    entry, wanted = job.cache.open(wheel), job.options.variant
    if wanted and not wanted.covers(entry.variant):
        raise Error(
            f"{wheel.filename} is a {entry.variant} build, not {wanted}",
            "Leave out the variant, or choose another wheel.",
        )
    companions = tuple(companion(job, wheel, name) for name in companion_names(job))
    commit = source_commit(job, entry)
    job.log.debug(f"build: {wheel.url}, variant {entry.variant}, source commit {commit}")
    return Build(wheel.version, str(entry.variant), commit, (wheel,), companions, wanted_extras(job), index_url)


def with_companions(job: Job, offer: Offer) -> Wheel:
    """The newest build whose day also has the wheels that go with it."""
    newest, wheels, names = offer.newest(job.log), list(offer.wheels), companion_names(job)
    for name in names if newest.date else ():
        days = {wheel.date for wheel in job.python.choose(job.wheels_of(name, job.listed_on(newest)))}
        wheels = [wheel for wheel in wheels if wheel.date in days]
    if wheels and wheels[0] != newest:
        job.log.warn(f"there is no {some(names)} of {newest.date} yet; the newest with it is {wheels[0].version}")
    return wheels[0] if wheels else newest


def in_step(job: Job, offer: Offer) -> Wheel:
    """The newest build or, beside a PyTorch tree, the one of that tree's day."""
    if job.dev_torch and (day := date_of(job.dev_torch.version)) and offer.wheels[0].date:
        job.log.say("Matching", f"torch {job.dev_torch.version} from {job.dev_torch.tree}")
        return with_cached(job, offer).on(day)
    return with_companions(job, offer)


def choose_wheel(job: Job, unpinned: Callable[[Job, Offer], Wheel]) -> tuple[Wheel, str]:
    """The wheel that the flags pin, else the one that the command wants; and its --index-url."""
    options = job.options
    if options.wheel:
        if options.auto:
            raise UsageError("--wheel leaves nothing for --auto to choose", "Give one of them.")
        return given_wheel(job), public_url(job.index_url)
    offer = find_offer(job)
    if options.day:
        wheel = with_cached(job, offer).on(options.day)
    elif options.wheel_version:
        wheel = with_cached(job, offer).numbered(options.wheel_version)
    else:
        wheel = unpinned(job, offer)
    return wheel, offer.index_url


def fitting_head(job: Job, offer: Offer) -> Wheel:
    """The newest build whose source commit is an ancestor of HEAD."""
    wheels, head, upstream = with_cached(job, offer).wheels, job.head.commit, job.upstream
    days: dict[str, list[str]] | None = None
    for wheel in wheels:
        if not job.cache.find(wheel):
            if not wheel.date or ".dev" not in wheel.version:
                continue
            if days is None:
                with job.log.step("Reading", "the nightly branch"):
                    days = upstream.nightlies(since=min(filter(None, (wheel.date for wheel in wheels))))
            if not any(upstream.contains(head, commit) for commit in days.get(str(wheel.date), ())):
                continue
        if upstream.contains(head, source_commit(job, job.cache.open(wheel))):  # the wheel has the last word
            return wheel
    raise none_fits(job, offer.where, wheels)


def none_fits(job: Job, where: str, wheels: Sequence[Wheel]) -> Error:
    cause = f"no build in {where} comes from an ancestor of HEAD"
    subjects = job.tree.git("log", "--max-count=200", "--format=%s", "HEAD", "--", listing=True).split("\n")
    if nightly := next(filter(None, map(NIGHTLY_SUBJECT.match, subjects)), None):
        return Error(
            f"{cause}: it is on upstream's nightly branch, which shares no history with the source",
            f"Move to the same files in the source's history with `{PROGRAM} checkout --date {nightly[1]}`.",
        )
    if job.options.offline:
        return Error(cause, "Run once without --offline.")
    if not any(".dev" in wheel.version for wheel in wheels):
        return Error(f"{where} has no nightlies, so their commits are unknown", "Choose one with --wheel-version.")
    if job.upstream.boundaries():
        remedy = "Run `git fetch --deepen=2000` or `git fetch --unshallow`."
        return Error(f"{cause}, as far as this shallow clone can tell", remedy)
    return Error(
        f"{cause}: the branch is older than the oldest build, {wheels[-1].version}",
        f"Bring it up to date with `{PROGRAM} pull` or `{PROGRAM} pull --rebase`, or try another variant.",
    )


# ======================================================================================
# Choosing a release
# ======================================================================================


def own_versions(tree: Tree) -> dict[str, str]:
    """The versions that a CUTLASS checkout claims, best first, each with the file that says so."""
    header, pins = "include/cutlass/version.h", f"{tree.project.source}requirements.txt"
    defines = dict(re.findall(r"(?m)^\s*#\s*define\s+CUTLASS_(\w+)\s+([0-9]+)", read_text(tree.root / header)))
    pin = re.search(r"(?mi)^\s*nvidia[-_]cutlass[-_]dsl\s*(?:\[.*\])?\s*==\s*([^\s;#]+)", read_text(tree.root / pins))
    claims = [
        (".".join(defines.get(part, "?") for part in ("MAJOR", "MINOR", "PATCH")), header),
        (pin[1] if pin else "", pins),
    ]
    versions: dict[str, str] = {}
    for version, path in claims:
        if parse_version(version):
            versions.setdefault(version, path)
    return versions


def released_wheel(job: Job, name: str, version: str, beside: Wheel | None = None) -> Wheel:
    """One wheel of a release: from beside a --wheel that is a file, else from the index."""
    index = job.index_url or job.pip_index
    folder = path_of(beside.url).parent if beside and job.options.wheel and beside.url.startswith("file:") else None
    local = [wheel for path in (folder.glob("*.whl") if folder else ()) if (wheel := Wheel.at(path.as_uri()))]
    if found := job.python.choose(w for w in local if w.name == name and version_matches(version, w.version)):
        return hashed_if_local(job, found[0])
    listed = released_wheels(job, name)
    if not (same := [wheel for wheel in listed if version_matches(version, wheel.version)]):
        versions = sorted({wheel.version for wheel in listed}, key=rank_of, reverse=True)
        where = "the cache" if job.options.offline else index
        remedy = "Run once without --offline." if job.options.offline else "Choose one with --wheel-version."
        raise Missing(f"{where} has no {name} {version}. It has: {some(versions, 40)}", remedy)
    if not (found := job.python.choose(same)):
        raise job.python.unfit(f"{name} {version}", same)
    return found[0]


def released_wheels(job: Job, name: str) -> list[Wheel]:
    """What --index-url has, or else the indexes that the user's pip reads."""
    indexes = [job.index_url] if job.index_url else [job.pip_index, *job.settings.get("extra-index-url", "").split()]
    return [wheel for index in indexes for wheel in job.wheels_of(name, as_url(index))]


def release_root(job: Job) -> Wheel:
    """The wheel that names the version: the one asked for, or the checkout's own."""
    options, name, claims = job.options, job.project.name, own_versions(job.tree)
    if options.wheel or options.wheel_version:
        wheel = given_wheel(job) if options.wheel else released_wheel(job, name, options.wheel_version)
        job.log.say("Selected", f"{name} {wheel.version}, as you asked")
        if claims and not version_matches(next(iter(claims)), wheel.version):
            job.log.warn(f"the checkout is at {next(iter(claims))}, so {wheel.version} may import, yet fail to compile")
        return wheel
    errors: dict[str, Error] = {}
    for version, path in claims.items():
        try:
            wheel = released_wheel(job, name, version)
        except Missing as error:
            errors[version] = error
            if options.offline and not (job.receipt.build and job.receipt.build.version in claims):
                break  # the cache cannot tell whether this version has a wheel
        else:
            job.log.say(
                "Selected", f"{name} {version}, from {path}" + (f" ({some(errors)} has no wheel)" if errors else "")
            )
            return wheel
    unknown = Error(
        "neither version.h nor requirements.txt gives the checkout's version", "Name it with --wheel-version."
    )
    raise next(iter(errors.values()), unknown)


def flavour_of(distribution: str) -> str:
    match = re.search(r"-libs-(cu[0-9]+)$", canonical(distribution))
    return match[1] if match else ""


def release_flavour(job: Job, root: Wheel, metadata: str) -> tuple[str, list[Requirement]]:
    """The CUDA flavour to take, and what the root wheel requires with that flavour alone."""
    plain = requirements_in(metadata, job.python.markers)
    offered = requirements_in(metadata, job.python.markers, metadata_values(metadata, "Provides-Extra"))
    flavours = {flavour_of(r.name): r for r in (*plain, *offered) if flavour_of(r.name)}  # the default one first
    asked, last = job.options.variant, job.receipt.last
    wanted = f"cu{asked.numbers[0]}" if asked and asked.numbers else max(flavours, default="") if asked else ""
    # In 4.4 and 4.5 the base is a CUDA 12 build too, but git's source matches only the flavour wheel.
    chosen = next((name for name in (wanted, last and last.variant, *flavours) if name and name in flavours), "")
    if wanted not in ("", chosen):
        if len(flavours) > 1:
            raise Error(f"{root.name} {root.version} has no flavour {wanted}", f"It has: {some(flavours)}.")
        job.log.warn(f"{root.version} leaves no choice of CUDA flavour; taking {chosen or 'its only build'}")
    return chosen, [*([flavours[chosen]] if chosen else []), *(r for r in plain if not flavour_of(r.name))]


def usual_editable_version(version: str) -> str:
    """As upstream writes it."""
    release, dev, number = version.partition("+")[0].partition(".dev")
    return f"{release}.dev{int(number) + 1 if dev else 0}"


def release_build(job: Job) -> Build:
    """The wheels of a CuTeDSL release, found by following their metadata."""
    project, root = job.project, release_root(job)
    variant, queue = release_flavour(job, root, job.cache.open(root).texts["METADATA"])
    wheels = {root.name: root}

    def is_complete(wheel: Wheel) -> bool:
        paths = [match[1] for name in job.cache.open(wheel).members if (match := re.fullmatch(project.members, name))]
        patterns = [f"{project.package}/__init__\\.py", *(pattern for _, pattern in project.required)]
        return all(any(re.fullmatch(pattern, path) for path in paths) for pattern in patterns)

    last = root
    while queue and not is_complete(last):
        requirement = queue.pop(0)
        name = canonical(requirement.name)
        if project.includes(name) and name not in wheels:
            version = next((spec.version for spec in requirement.specifier if spec.operator == "=="), root.version)
            last = wheels[name] = released_wheel(job, name, version, beside=root)
            queue += requirements_in(job.cache.open(last).texts["METADATA"], job.python.markers)
    editable = job.options.editable_version or usual_editable_version(root.version)
    commit = job.tree.git.commit_of(f"refs/tags/v{root.version}") or job.head.commit
    variant, own = variant or flavour_of(root.name) or "cuda", tuple(wheels.values())
    return Build(root.version, variant, commit, own, (), wanted_extras(job), public_url(job.index_url), editable)


# ======================================================================================
# Status
# ======================================================================================


def flags_for(job: Job, build: Build) -> list[str]:
    """The flags that ask for this very build."""
    wheel = build.wheels[0]
    flags = ["--wheel-version", wheel.version] if wheel.index else ["--wheel", wheel.url]
    flags += ["--index-url", build.index_url] * bool(build.index_url)
    if job.project.nightly:
        return flags + ["--cpu"] * bool(wheel.index and not build.index_url and build.variant == str(CPU))
    if build.editable_version != usual_editable_version(build.version):
        flags += ["--editable-version", build.editable_version]
    return flags + ["--no-install"] * (not job.receipt.venv)


def mend_command(job: Job, *flags: str) -> str:
    """The command that makes the tree work again. For a nightly from an index, `sync` finds the best one."""
    build = job.receipt.build
    pins = flags_for(job, build) if build and not (job.project.nightly and build.wheels[0].index) else []
    return f"`{shlex.join([PROGRAM, job.project.command, *pins, *flags])}`"


def file_problems(job: Job) -> Iterator[str]:
    _, altered, missing = Survey(job.tree.root).check(job.receipt.files)
    tracked = job.tree.tracked() if altered or missing else set()
    tracked |= folders_of(tracked)  # what git has taken over is no longer ours
    for state, paths in (("missing", missing), ("altered", altered)):
        if paths := sorted(path for path in paths if job.tree.fold(path) not in tracked):
            yield f"{count(len(paths), 'placed file')} {state} ({some(paths, 3)}): run {mend_command(job)}."


def venv_problems(job: Job, build: Build) -> Iterator[str]:
    venv, name, mend = job.venv, job.project.name, mend_command(job)
    if not venv.path.exists():
        yield f"The venv {venv.path} is missing: run {mend}, with -p if you moved it."
        return
    if job.venv_fault:
        yield f"The venv {venv.path} {job.venv_fault}: run {mend_command(job, '--fresh')}."
        return
    (rivals, shadows), dists = venv.rivals(job.tree), {dist.name: dist for dist in venv.dists()}
    own = dists.get(name)
    if shadows:
        other = next((f"{d.version} from {d.tree}" if d.tree else d.version for d in rivals), "unregistered")
        yield f"A second {name} ({other}) in the venv shadows the checkout: run {mend}."
    elif not own or not version_matches(build.registered_version, own.version) or not own.is_whole(venv.path):
        yield f"{name} {build.registered_version} is not fully registered in the venv: run {mend}."
    else:
        pins = re.findall(r"(?m)^Requires-Dist: (torch) ?\(?==([^\s;)]+)", own.text("METADATA"))
        for other, version in (*pins, *((wheel.name, wheel.version) for wheel in build.companions)):
            if other not in dists or not version_matches(version, dists[other].version):
                found = dists[other].version if other in dists else "none"
                yield f"The build goes with {other} {version}, and the venv has {found}: run {mend}, or pull."


def relation_to_head(job: Job, build: Build) -> tuple[str, list[str]]:
    """How HEAD stands to the build's commit: in words, and as a problem if it is one."""
    git, mend = job.tree.git, f"run `{PROGRAM} {job.project.command}`"
    counts = git.ask("rev-list", "--count", "--left-right", f"{build.commit}...HEAD", "--")
    if not counts:
        return "not in this clone", [f"The build's commit is not in this clone: {mend}."]
    behind, ahead = numbers_in(counts)
    if behind and job.upstream.boundaries() and not git.ask("merge-base", build.commit, "HEAD"):
        return "beyond this shallow clone's history", []
    steps = [f"{count(number, 'commit')} {where}" for number, where in ((ahead, "ahead"), (behind, "behind")) if number]
    words = f"HEAD is {' and '.join(steps) or 'there'}"
    if job.project.nightly and behind:
        return words, [f"HEAD lacks {count(behind, 'commit')} that the binaries were built from: {mend}."]
    if not job.project.nightly and (own := list(own_versions(job.tree))) and build.version not in own:
        return words, [f"The checkout is at {own[0]}, and the wheels are of {build.version}: {mend}."]
    return words, []


def build_json(build: Build | None) -> dict[str, object]:
    day = build and date_of(build.version)
    return {
        "version": build and build.version,
        "variant": build and build.variant,
        "date": day and str(day),
        "commit": build and build.commit,
        "url": build and build.wheels[0].url,
        "sha256": build and build.wheels[0].sha256,
    }


@dataclass(frozen=True)
class Status:
    job: Job
    relation: str = ""
    native_changes: Sequence[str] = ()
    problems: Sequence[str] = ()
    behind: bool = False  # HEAD lacks source that the binaries were built from

    @staticmethod
    def of(job: Job, check_files: bool = True, check_import: bool = False) -> Status:
        build, problems = job.receipt.build, []
        if Journal(job.tree).interrupted:
            with Lock(job.tree.state / "lock") as lock:
                cut_short = f"A run was interrupted: run {mend_command(job)}, which first undoes it."
                problems.append(cut_short if lock.take() else "Another run is changing this tree: wait for it.")
        if not build:
            return Status(job, problems=problems or [f"No build is in place: run `{PROGRAM} {job.project.command}`."])
        native = Task(partial(job.tree.native_changes, build.commit))
        relation, lacking = relation_to_head(job, build)
        problems += file_problems(job) if check_files else ()
        problems += [*(venv_problems(job, build) if job.receipt.venv else ()), *lacking]
        if check_import and job.receipt.venv and job.venv.is_whole and (failure := import_failure(job, build)):
            problems.append(failure)
        changes = native.result() if job.tree.git.subjects(build.commit) else ()
        return Status(job, relation, changes, problems, behind=bool(lacking) and job.project.nightly)

    def as_json(self) -> dict[str, object]:
        job, build = self.job, self.job.receipt.build
        return {
            "schema_version": 1,
            "project": job.project.name,
            **build_json(build),
            "venv": str(job.venv.path) if build and job.receipt.venv else None,
            "native_changes": list(self.native_changes),
            "problems": [printable(problem) for problem in self.problems],
        }

    def lines(self) -> Iterator[tuple[str, str]]:
        job, build = self.job, self.job.receipt.build
        if build:
            day = date_of(build.version)
            when = f"{count((today() - day).days, 'day')} ago" if day and day < today() else "today"
            age = f", built {day}, {when}" if day else ""
            yield "build", f"{job.project.name} {build.version} ({build.variant}{age})"
            yield "commit", f"{build.commit[:12]} ({self.relation})"
            if job.receipt.venv:
                yield "venv", str(job.venv.path)
            if build.extras:
                yield "with", some(build.extras, 20)


def print_table(log: Log, rows: Iterable[tuple[str, str]]) -> None:
    for label, text in rows:
        log.result(f"{label:>12} {text}")


def show_status(job: Job) -> int:
    found = Status.of(job, check_import=job.options.check)
    if job.options.json:
        job.log.json(found.as_json())
    else:
        print_table(job.log, found.lines())
        if changed := found.native_changes:
            shown = changed if job.options.verbose else changed[:20]
            rest = [f"and {len(changed) - len(shown):,} more (-v lists them)"] if len(shown) < len(changed) else []
            heading = f"{count(len(changed), 'changed source')} that the binaries do not reflect:"
            print_table(job.log, [("native", heading), *(("", f"  {line}") for line in (*shown, *rest))])
        print_table(job.log, (("problem", problem) for problem in found.problems))
    return int(job.options.check and bool(found.problems or found.native_changes))


# ======================================================================================
# Commands
# ======================================================================================


def check_request(job: Job, nightly: bool | None) -> None:
    """Refuse what cannot work, before anything is downloaded."""
    if nightly not in (None, job.project.nightly):
        instead = "checkout, pull or sync" if job.project.nightly else "prep-editable, in which git does not move"
        kind = "PyTorch, torchvision or torchaudio" if nightly else "CUTLASS"
        raise Error(
            f"{job.options.command} needs a checkout of {kind}, and {job.tree.root} is not one", f"Here, use {instead}."
        )
    job.upstream.check()
    wanted_extras(job)
    added = [canonical(parse_requirement(text).name) for text in (job.receipt.last.extras if job.receipt.last else ())]
    for name in sorted(set(map(canonical, job.options.without)).difference(added)):
        job.log.warn(f"--without {name} changes nothing, as --with has added only: {some(added)}")
    if not job.options.no_install:
        job.check_venv()
        job.log.debug(f"installer: {job.uv or 'pip'}")
    job.probing.finished(0)  # it goes on while the index is read


def show_plan(job: Job, plan: Plan, more: Iterable[tuple[str, str]] = ()) -> None:
    build = plan.build and settled(job, plan.build)
    rows = [*plan.lines(job), *more]
    if job.options.json:
        steps = [printable(f"{verb} {text}") for verb, text in rows]
        job.log.json(Status.of(job).as_json() | {"changed": False, "planned": build_json(build), "plan": steps})
        return
    subject = f"for {job.project.name} {build.version} ({build.commit[:12]})" if build else "for cleaning"
    job.log.result(f"Dry run {subject}: " + ("this would be done." if rows else "nothing to do."))
    print_table(job.log, rows)


def warn_of_variant(job: Job, build: Build) -> None:
    """Say if the driver cannot run what was asked for, or if the variant changes unasked."""
    options, last, variant = job.options, job.receipt.last, Variant.parse(build.variant)
    if options.variant and variant and variant.exact and variant.family == "cuda":
        hardware = detect_hardware(job.log)
        if hardware.driver and (objection := hardware.objection(variant)):
            job.log.warn(f"{objection}; --auto picks a build that this machine can run")
    asked = options.variant or options.auto or options.command == "rollback"
    if last and not asked and build.variant != last.variant and "cuda" not in (build.variant, last.variant):
        job.log.warn(f"this build is {build.variant}, where the last one was {last.variant}")


def write_step_outputs(log: Log, outputs: Mapping[str, str]) -> None:
    if log.github and (path := os.environ.get("GITHUB_OUTPUT")):
        try:
            with open(path, "a", encoding="utf-8") as file:
                file.writelines(f"{name}={' '.join(value.splitlines())}\n" for name, value in outputs.items())
        except OSError as error:  # the change stands, so this is no failure
            log.warn(f"cannot write the step's outputs: {error}")


def carry_out(job: Job, plan: Plan) -> int:
    """Apply a plan, or only show it, and say how things stand."""
    assert plan.build
    warn_of_variant(job, plan.build)
    if job.options.dry_run:
        show_plan(job, plan)
        return 0
    log, build, changed = job.log, plan.build, apply(job, plan)
    found = Status.of(job, check_files=False)
    if found.native_changes:
        sources = count(len(found.native_changes), "changed native source")
        log.warn(f"the binaries do not reflect {sources}: {some(found.native_changes)}")
    if found.behind:
        log.warn(f"the binaries are newer than the source: {found.relation}")
    for dist in job.venv.dev_trees(besides=job.project).values() if job.project is TORCH else ():
        if date_of(dist.version) not in (date_of(build.version), None):
            log.warn(f"{dist.name} in this venv is of another day: run `{PROGRAM} pull` in {dist.tree}")
    venv = "" if plan.venv == "leave" else str(job.venv.path)
    write_step_outputs(
        log, {"version": build.version, "commit": build.commit, "venv": venv, "changed": json.dumps(changed)}
    )
    if job.options.json:
        log.json(found.as_json() | {"changed": changed})
        return 0
    log.result("Ready." if changed else "Already up to date.")
    install = ("install", shlex.join(["pip", "install", "-e", str(job.tree.source)]))
    print_table(log, [*found.lines(), ("activate", job.venv.activation()) if venv else install])
    return 0


def check_branch_name(tree: Tree, branch: str) -> None:
    # check-ref-format would expand `@{-1}`, and git reads a leading dash as an option.
    if branch in ("@", "") or branch.startswith("-") or tree.git.ask("check-ref-format", "--branch", branch) != branch:
        raise Error(f"{branch!r} is not a valid branch name", "Choose another after -b.")
    for other in tree.git("for-each-ref", "--format=%(refname:lstrip=2)", "refs/heads", listing=True).split("\n"):
        if other == branch:
            raise Error(
                f"the branch {branch} exists already", f"Choose another name, or switch to it and run `{PROGRAM} pull`."
            )
        if other.startswith(f"{branch}/") or branch.startswith(f"{other}/"):
            raise Error(
                f"git cannot have both {branch} and the existing branch {other}", "Choose another name after -b."
            )


def refuse_to_strand(job: Job, head: Head, commit: str) -> None:
    """Commits made on a detached HEAD would be left on no branch."""
    if not head.branch and not job.options.force:
        known = [commit, *(build.commit for build in job.receipt.builds)]
        flags = ("--ignore-missing", "--max-count=1", "HEAD", "--not", "--branches", "--tags", "--remotes")
        if job.tree.git("rev-list", *flags, *known, "--"):
            raise Error(
                f"HEAD is {head}, with commits that are on no branch",
                "Keep them with `git branch NAME`, or add --force to leave them behind.",
            )


def checkout(job: Job) -> int:
    branch = job.options.branch
    job.tree.require_clean()
    if branch is not None:
        check_branch_name(job.tree, branch)
    check_request(job, nightly=True)
    build = build_of(job, *choose_wheel(job, in_step))
    job.upstream.fetch(build.commit)
    refuse_to_strand(job, job.head, build.commit)
    move = Move("switch", build.commit, branch or "", new=bool(branch))
    return carry_out(job, make_plan(job, build, None if job.head == (move.branch, move.commit) else move))


def not_older(job: Job, offer: Offer) -> Wheel:
    """The newest build, unless the tree is ahead of the index."""
    wheel, last = in_step(job, offer), job.receipt.build
    if last and Variant.of_version(last.version) == Variant.of_version(wheel.version):
        behind = rank_of(wheel.version) < rank_of(last.version) and job.python.choose(last.wheels)
        if behind and job.tree.git.is_ancestor(last.commit, "HEAD"):
            job.log.warn(f"the newest on offer is {wheel.version}; keeping {last.version}, as pull never downgrades")
            return last.wheels[0]
    return wheel


def refuse_downgrade(job: Job, build: Build) -> None:
    """If the branch has source that the present binaries reflect and the new ones would not."""
    last, upstream = job.receipt.build, job.upstream
    if not last or last.commit == build.commit:
        return
    has_all = upstream.contains(job.head.commit, last.commit)
    shared = last.commit if has_all else job.tree.git.ask("merge-base", "HEAD", last.commit)
    if shared not in ("", build.commit) and upstream.contains(shared, build.commit):
        raise Error(
            f"{build.version} is older than {last.version} and than this branch, and pull never downgrades",
            "To go back, use `checkout`; to change only the binaries, `sync` with a --date.",
        )


def pull(job: Job) -> int:
    job.tree.require_clean()
    check_request(job, nightly=True)
    build, upstream, head = build_of(job, *choose_wheel(job, not_older)), job.upstream, job.head
    upstream.fetch(build.commit)
    if upstream.contains(head.commit, build.commit):
        refuse_downgrade(job, build)
        return carry_out(job, make_plan(job, build))
    if not job.tree.git.ask("merge-base", head.commit, build.commit):
        shallow = "The clone is too shallow: run `git fetch --unshallow`."
        remedy = shallow if upstream.boundaries() else f"Start from the build's commit with `{PROGRAM} checkout`."
        raise Error(f"HEAD shares no history with the build's commit {build.commit[:12]}", remedy)
    return carry_out(job, make_plan(job, build, Move("rebase" if job.options.rebase else "merge", build.commit)))


def sync(job: Job) -> int:
    check_request(job, nightly=True)
    return carry_out(job, make_plan(job, build_of(job, *choose_wheel(job, fitting_head))))


def prep_editable(job: Job) -> int:
    check_request(job, nightly=False)
    return carry_out(job, make_plan(job, release_build(job)))


def way_back(job: Job, previous: Previous) -> Move | None:
    """The move that undoes the last change's, provided that it drops nothing."""
    before, after = previous.before, previous.after
    if before in (after, job.head):
        return None
    job.tree.require_clean()
    if job.head != after:
        pin = shlex.join(flags_for(job, previous.build))
        choices = [f"take only the old binaries:   {PROGRAM} sync {pin}"]
        choices.append(f"start a branch at that build: {PROGRAM} checkout -b NAME {pin}")
        if job.head.branch == after.branch and job.tree.git.is_ancestor(after.commit, "HEAD"):
            rebase = f"git rebase --onto {before.commit[:12]} {after.commit[:12]}"
            choices.append(f"move your commits back:       {rebase} && {PROGRAM} sync")
        raise Error(
            f"you have committed or switched since the last change ({after}), and a rollback would drop that",
            "Nothing was changed. You can:" + indented("\n".join(choices)),
        )
    drop = after.branch if previous.created_branch else ""
    tip = before.branch and job.tree.git.commit_of(f"refs/heads/{before.branch}")
    if before.branch == after.branch or tip in ("", before.commit):
        return Move("switch", before.commit, before.branch, new=bool(before.branch and not tip), drop=drop)
    job.log.warn(f"{before.branch} has moved on since, and stays as it is; detaching where it was")
    return Move("switch", before.commit, drop=drop)


def rollback(job: Job) -> int:
    previous = job.receipt.previous
    if not previous:
        raise Error("there is no earlier build to roll back to", f"`{PROGRAM} clean` takes the present one away.")
    job.options = replace(job.options, no_install=not job.receipt.venv)
    check_request(job, nightly=None)
    move = way_back(job, previous)
    job.log.say("Selected", f"{job.project.name} {previous.build.version}")
    if not job.python.choose(previous.build.wheels):
        raise job.python.unfit(f"the earlier build, {previous.build.version},", previous.build.wheels)
    return carry_out(job, make_plan(job, previous.build, move, undoing=previous))


def may_delete_venv(job: Job) -> bool:
    venv = job.venv
    venv.require_deletable(job.tree)
    if others := [dist.tree for dist in venv.dev_trees().values() if not job.owns(dist)]:
        job.log.warn(f"keeping the venv, which {some(others)} uses too")
        return False
    if venv.is_ours or job.options.yes or (not job.options.dry_run and confirm(f"Delete your own venv {venv.path}?")):
        return True
    job.log.warn(f"keeping the venv {venv.path}, which nightly.py did not make; -y deletes it too")
    return False


def clean(job: Job) -> int:
    tree, venv, everything = job.tree, job.venv, job.options.everything
    doomed = [path for path in (tree.root / "nightly" / "log",) if everything and path.exists()]
    doomed += [venv.path] if everything and venv.exists and job.receipt.venv and may_delete_venv(job) else []
    found = plan_files(tree, {}, job.receipt.files, tree.tracked())
    if found.altered:  # a local build may have replaced them
        job.log.warn(f"leaving what was changed after it was placed: {some(found.altered)}")
    files = FileChanges({}, {}, sorted(set(found.remove).difference(found.altered, found.obstacles)), (), ())
    registered = bool(job.receipt.venv) and venv.exists and any(registration_changes(job, venv, None, ()))
    plan = Plan(None, None, files, "reuse" if registered else "leave", registered, Packages())
    if job.options.dry_run:
        show_plan(job, plan, (("delete", str(path)) for path in doomed))
        return 0
    if job.receipt.build:
        apply(job, plan)
    for path in doomed:
        remove(path)
    with contextlib.suppress(OSError):
        os.rmdir(tree.root / "nightly")
    removed = [count(len(files.remove), "file"), *["the registration"] * registered, *map(tree.short, doomed)]
    job.log.result(f"Removed {some(removed)}." if plan or doomed else "Nothing to clean.")
    return 0


def list_builds(job: Job) -> int:
    if job.project.nightly:
        wheels = find_offer(job).wheels
    elif not (wheels := job.python.choose(released_wheels(job, job.project.name))):
        raise Error(f"found no wheel of {job.project.name} for {job.python}", "Check pip's index, or --index-url.")
    entries, last = job.cache.entries(f"{job.project.name}-"), job.receipt.build
    rows = [
        {
            "version": wheel.version,
            "date": wheel.date and str(wheel.date),
            "variant": str(Variant.of_version(wheel.version) or CPU) if wheel.date or "+" in wheel.version else None,
            "url": public_url(wheel.url),
            "cached": any(entry.is_of(wheel) for entry in entries),
            "in_place": bool(last and last.wheels[0].filename == wheel.filename),
        }
        for wheel in wheels
    ]
    if job.options.json:
        job.log.json(rows)
        return 0
    width = max((len(wheel.version) for wheel in wheels), default=0)
    for row in rows:
        marks = ", ".join(mark.replace("_", " ") for mark in ("in_place", "cached") if row[mark])
        job.log.result(f"{row['date'] or '-':10}  {row['version']:{width}}  {marks}".rstrip())
    return 0


def cache_command(log: Log, options: Options) -> int:
    cache = Cache(log, Http(log, {}, offline=True))
    if options.action == "dir":
        log.result(str(cache_home()))
        return 0
    entries = cache.prune(keep=0, dry_run=options.dry_run) if options.action == "prune" else cache.entries()
    users, width = cache.users(), max((len(f"{e.wheel.name} {e.wheel.version}") for e in entries), default=0)
    for entry in entries:
        title = f"{entry.wheel.name} {entry.wheel.version}"
        log.result(
            f"{title:{width}}  {human_size(entry.size):>8}  {', '.join(users.get(entry.folder.name, ['unused']))}"
        )
    total = f"{count(len(entries), 'wheel')}, {human_size(sum(entry.size for entry in entries))}"
    if options.action == "prune":
        log.result(f"{'Would drop' if options.dry_run else 'Dropped'} {total}.")
    else:
        log.result(f"{total} (the cap is {human_size(cache.cap)}) in {cache_home()}")
    return 0


# ======================================================================================
# Bisect
# ======================================================================================

Verdict = Literal["good", "bad", "skip"]
# On PYTHONPATH while the user's command runs. At the root of a checkout, Python would
# import the checkout's own package, ahead of the one under test.
IMPORT_HOOK = """\
import sys
from importlib.machinery import PathFinder

class UnderTest:
    @staticmethod
    def find_spec(name, path=None, target=None):
        return PathFinder.find_spec(name, [{source!a}]) if name in {packages!a} else None

sys.meta_path.insert(0, UnderTest)
"""


def narrow(items: Sequence[T], test: Callable[[T, int], Verdict]) -> Sequence[T]:
    """From a good first item and a bad last one, to the last good and the first bad.

    Any that remain between them were skipped. `test` is also told how many steps are left.
    """
    low, high, skipped = 0, len(items) - 1, set()
    while untested := [position for position in range(low + 1, high) if position not in skipped]:
        middle = untested[len(untested) // 2]
        verdict = test(items[middle], len(untested).bit_length() - 1)
        low, high = (middle, high) if verdict == "good" else (low, middle) if verdict == "bad" else (low, high)
        skipped.add(middle)
    return items[low : high + 1]


class Trials:
    """Runs the user's command on builds, in a scratch tree, and remembers the verdicts."""

    def __init__(self, job: Job, scratch: Tree, index_url: str) -> None:
        self.job, self.log, self.scratch, self.index_url = job, job.log, scratch, index_url
        self.venv = Venv(scratch.root.parent / "venv")
        self.options = replace(
            job.options, prefix=str(self.venv.path), python=job.python.executable, force=True, extras=wanted_extras(job)
        )
        self.path = job.tree.state / "bisect.json"
        self.question = digest(
            json.dumps([os.getcwd(), list(job.options.test), job.options.timeout, self.options.extras])
        )
        state = {} if job.options.restart else load_state(self.path) or {}
        self.verdicts: dict[str, Verdict] = state["verdicts"] if state.get("question") == self.question else {}
        self.last_words = ""
        if self.verdicts:
            self.log.say("Resuming", f"with {count(len(self.verdicts), 'earlier result')}; --restart forgets them")

    def commit_of(self, wheel: Wheel) -> str:
        commit = source_commit(self.job, self.job.cache.open(wheel).wait())
        self.job.upstream.fetch(commit)
        return commit

    def test(self, wheel: Wheel, left: int | None = None, source: str = "") -> Verdict:
        """The verdict on a build, or on its binaries under the source of another commit."""
        key = f"{wheel.version} {source}".strip()
        if key in self.verdicts:
            return self.verdicts[key]
        subject = f"the source at {source[:12]}" if source else wheel.version
        subject += "" if left is None else f" (about {count(left, 'step')} left after this)"
        with self.log.step("Testing", subject):
            try:
                with self.log.hushed():
                    self._set_up(wheel, source)
            except (Unusable, BadWheel, Missing) as error:  # not remembered: the cause may pass
                self.last_words = indented(str(error))
                self.log.say("Skipped", str(error).partition("\n")[0].rstrip(":"))
                return "skip"
            self.verdicts[key] = self._run()
        write_atomically(self.path, dump_state({"question": self.question, "verdicts": self.verdicts}))
        return self.verdicts[key]

    def _set_up(self, wheel: Wheel, source: str) -> None:
        with changing(self.log, self.options, self.scratch) as job:
            build = build_of(job, wheel, self.index_url)
            apply(job, make_plan(job, build, Move("switch", source or build.commit)))
            members = job.cache.open(wheel).members
        packages = sorted(name.split("/")[0] for name in members if re.fullmatch(r"\w+/__init__\.py", name))
        hook = IMPORT_HOOK.format(source=str(self.scratch.source), packages=packages)
        for folder in (self.venv.path / "hook", self.venv.site):  # for any Python, and for `python -E`
            write_atomically(folder / "sitecustomize.py", hook)

    def _run(self) -> Verdict:
        paths = {"PATH": self.venv.scripts, "PYTHONPATH": self.venv.path / "hook"}
        env = {name: os.pathsep.join(filter(None, [str(path), os.environ.get(name)])) for name, path in paths.items()}
        program, *arguments = self.options.test
        command = [shutil.which(program, path=env["PATH"]) or program, *arguments]
        output = run(
            self.log,
            command,
            env=env | {"VIRTUAL_ENV": str(self.venv.path)},
            timeout=self.options.timeout,
            own_group=True,
        )
        verdict: Verdict = "good" if output.code == 0 else "skip" if output.code == 125 else "bad"
        self.last_words = output.report
        self.log.say(verdict.capitalize(), "timed out" if output.code == TIMED_OUT else f"exit status {output.code}")
        return verdict

    def expect(self, wheel: Wheel, expected: Verdict) -> None:
        """Verify one end of the search."""
        if (verdict := self.test(wheel)) != expected:
            remove(self.path)
            found = "cannot be tested" if verdict == "skip" else f"is {verdict}"
            remedy = f"Choose another --{expected} date, or check the command; --with adds packages that it needs."
            raise Error(
                f"{wheel.version} should be {expected}, but {found}{self.last_words and ':'}{self.last_words}", remedy
            )


@contextlib.contextmanager
def scratch_worktree(job: Job) -> Iterator[Tree]:
    """A worktree in the cache, of which the clone keeps no trace afterwards."""
    tree, name = job.tree, f"nightly-bisect-{digest(str(job.tree.git_dir))}"
    no_hooks = [("core.hooksPath", os.devnull)]
    with Lock(tree.state / "bisect.lock") as lock, job.cache.scratch() as folder:
        lock.wait(job.log, "this tree to bisect")
        registered = tree.common_dir / "worktrees" / name
        remove(registered)  # a killed run's
        scratch = None
        try:
            Git(job.log, tree.root, no_hooks)("worktree", "add", "--quiet", "--detach", str(folder / name), "HEAD")
            scratch = Tree(job.log, folder / name)
            scratch.git = Git(job.log, scratch.root, no_hooks)
            yield scratch
        finally:
            with uninterrupted():
                if scratch:
                    scratch.exclude(())
                remove(registered)
                with contextlib.suppress(OSError):
                    registered.parent.rmdir()


def search_backwards(trials: Trials, wheels: Sequence[Wheel]) -> Sequence[Wheel]:
    """From a bad last build, in doubling strides, to a stretch that starts with a good one."""
    bad = position = len(wheels) - 1
    stride = 1
    while position > 0:
        position, stride = max(position - stride, 0), stride * 2
        verdict = trials.test(wheels[position])
        if verdict == "good":
            return wheels[position : bad + 1]
        bad = position if verdict == "bad" else bad
    remove(trials.path)
    raise Error(
        f"no build back to {wheels[0].version}, the oldest on offer, is good{trials.last_words}", "Check the command."
    )


@dataclass(frozen=True)
class Finding:
    cause: Literal["python", "native", "unknown"]
    words: str
    suspects: Sequence[str] = ()  # commits


def blame(trials: Trials, good: Wheel, bad: Wheel, old: str, new: str) -> Finding:
    """Tell a change in Python from one in the binaries, and find the commit if it can be found."""
    job, git = trials.job, trials.job.tree.git
    if old == new:
        return Finding(
            "native", "Both were built from the same commit, so the cause is in the build or its requirements."
        )
    if not git.is_ancestor(old, new):
        return Finding(
            "unknown", "The clone lacks the commits between them; if it is shallow, run `git fetch --unshallow`."
        )
    commits = git("rev-list", "--reverse", "--first-parent", f"{old}..{new}", "--", listing=True).split()
    verdict = trials.test(bad, source=old)
    if verdict == "good":
        _, *suspects = narrow([old, *commits], lambda commit, left: trials.test(bad, left, commit))
        words = "this commit:" if len(suspects) == 1 else "one of these commits, which skips did not tell apart:"
        return Finding("python", f"The cause is in Python, in {words}", suspects)
    is_native = re.compile(job.project.native).fullmatch
    touching = [commit for commit in commits if any(map(is_native, git.changes(f"{commit}^", commit)))]
    listed = (
        "These commits touch native sources:"
        if touching
        else "No commit touches native sources: see the build and its requirements."
    )
    if job.project is not TORCH:
        listed = f"torch changed too: bisect those two days in a PyTorch clone. {listed}"
    if verdict == "skip":
        return Finding(
            "unknown", f"The source of {good.version} cannot be tested on the newer binaries. {listed}", touching
        )
    return Finding(
        "native", f"The cause is in the binaries, so no commit can be blamed without compiling. {listed}", touching
    )


def bisect_range(job: Job) -> tuple[Sequence[Wheel], str]:
    """The builds from --good to --bad, oldest first, and their --index-url."""
    options = job.options
    if not job.project.nightly:
        raise Error(
            f"{job.project.name} has no nightlies to bisect", "Use `git bisect`, with prep-editable at each step."
        )
    job.upstream.check()
    offer = with_cached(job, find_offer(job))
    wheels: Sequence[Wheel] = [wheel for wheel in reversed(offer.wheels) if wheel.date]
    if not wheels:
        raise Error(f"{offer.where} has no dated builds", "Bisect on an index of nightlies.")
    first = wheels.index(offer.on(options.good)) if options.good else 0
    last = offer.on(options.bad) if options.bad else with_companions(job, replace(offer, wheels=wheels[::-1]))
    wheels = wheels[first : wheels.index(last) + 1]
    if len(wheels) < 2:
        raise Error(
            "there is no build before the bad one to start from", "Give a --good date that is earlier than --bad."
        )
    return wheels, offer.index_url


def bisect(job: Job) -> int:
    log, options, (wheels, index_url) = job.log, job.options, bisect_range(job)
    with scratch_worktree(job) as scratch:
        trials = Trials(job, scratch, index_url)
        if options.good:
            trials.expect(wheels[0], "good")
        trials.expect(wheels[-1], "bad")
        good, *skipped, bad = narrow(wheels if options.good else search_backwards(trials, wheels), trials.test)
        old, new = trials.commit_of(good), trials.commit_of(bad)
        finding = blame(trials, good, bad, old, new)
    remove(trials.path)
    compare = f"{GITHUB}{job.project.upstream}/compare/{old}...{new}"
    if options.json:
        commit = finding.suspects[0] if finding.cause == "python" and len(finding.suspects) == 1 else None
        result = {"schema_version": 1, "last_good": good.version, "first_bad": bad.version, "commit": commit}
        details = {"cause": finding.cause, "suspects": list(finding.suspects), "compare_url": compare}
        log.json(result | details | {"skipped": [wheel.version for wheel in skipped]})
        return 0
    between = [("skipped", f"{wheel.version}, so it may be the first bad one") for wheel in skipped]
    print_table(log, [("last good", good.version), *between, ("first bad", bad.version), ("compare", compare)])
    log.result(finding.words)
    subjects = job.tree.git.subjects(*finding.suspects) if finding.suspects else {}
    for commit in finding.suspects:
        log.result(f"  {commit} {subjects[commit]}")
    return 0


# ======================================================================================
# Manifests
# ======================================================================================

RELATED, VERSION = "related_commits", "version.txt"
TRITON_PIN, TRITON_VERSION = ".ci/docker/ci_commit_pins/triton.txt", ".ci/docker/triton_version.txt"
WINDOWS_TRITON_PIN = "external-builds/pytorch/ci_commit_pins/triton-windows.txt"
REPOSITORY_URL = r"(https?://|ssh://git@)\w[\w.-]*(:\d+)?(/\w[\w.-]*)+/?|git@\w[\w.-]*:\w[\w.-]*(/\w[\w.-]*)*"


class Component(NamedTuple):
    """A project of a manifest: where its nightly is, and which row pins it in a release."""

    repository: str
    branch: str = ""  # without one, PyTorch's own files pin it
    row: str = ""
    on_windows: bool = True  # by default


COMPONENTS = {
    "pytorch": Component("pytorch/pytorch", "nightly"),
    "pytorch_audio": Component("pytorch/audio", "nightly", "torchaudio"),
    "pytorch_vision": Component("pytorch/vision", "nightly", "torchvision"),
    "triton": Component("ROCm/triton", on_windows=False),
    "apex": Component("ROCm/apex", "master", "apex", on_windows=False),
}
ROCM_PYTORCH = f"{GITHUB}ROCm/pytorch"


def single_value(text: str, where: str, kind: str, valid: Callable[[str], object]) -> str:
    """The one line of a pin file or a version file."""
    lines = content_lines(text)
    for position, (number, line) in enumerate(lines):
        if not valid(line) or position:
            fault = "follows the first value" if valid(line) else f"is not {kind}"
            raise Error(f"{where}, line {number}: {line[:80]!r} {fault}", "Mend that file, or choose another ref.")
    if not lines:
        raise Error(f"{where}, line 1: it is empty, and should hold {kind}", "Mend that file, or choose another ref.")
    return lines[0][1]


def read_pin(text: str, where: str) -> str:
    return single_value(text, where, "a full commit SHA", partial(re.fullmatch, SHA))


@dataclass(frozen=True)
class Snapshot:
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

    def version(self, path: str = VERSION) -> str:
        return single_value(self.text(path), self.where(path), "a version", parse_version)

    def related(self, project: str) -> tuple[str, str]:
        """The origin and the commit that `related_commits` gives a project."""
        rows: dict[str, tuple[int, str, str]] = {}

        def fail(number: int, fault: str) -> NoReturn:
            raise Error(f"{self.where(RELATED)}, line {number}: {fault}", "Mend that file, or choose another ref.")

        for number, line in content_lines(self.text(RELATED)):
            cells = [cell.strip() for cell in line.split("|")]
            if len(cells) != 6:
                fail(number, f"{count(len(cells), 'field')}, not the six of os|pytorch|project|branch|commit|origin")
            first = rows.setdefault(cells[2], (number, cells[5], cells[4]))
            if first[1:] != (cells[5], cells[4]):
                fail(number, f"this row for {cells[2]} disagrees with line {first[0]}")
        if project not in rows:
            raise Error(f"{self.where(RELATED)}: it has no row for {project}", "Add one, or narrow --projects.")
        number, origin, commit = rows[project]
        if not re.fullmatch(SHA, commit):
            fail(number, f"the commit of {project}, {commit!r}, is not a full SHA")
        if not re.fullmatch(REPOSITORY_URL, origin, re.ASCII):
            fail(number, f"the origin of {project}, {origin!r}, is not a repository URL")
        return origin, commit


class Remotes:
    """Reads refs and files from remote repositories: in parallel, and each thing once."""

    def __init__(self, log: Log, folder: Path, here: Git) -> None:
        self.log, self.folder = log, folder
        self._settings = [*here.transport_settings(), ("fetch.negotiationAlgorithm", "noop")]
        self._tasks: dict[tuple[str, str], Task[Any]] = {}
        self._mutex = threading.Lock()

    def _once(self, url: str, what: str, work: Callable[[Git], T]) -> T:
        key = (url.rstrip("/").removesuffix(".git"), what)
        with self._mutex:
            if key not in self._tasks:
                git = scratch_repository(self.log, self.folder / str(len(self._tasks)), url, self._settings)
                self._tasks[key] = Task(partial(work, git))
        result: T = self._tasks[key].result()
        return result

    def refs(self, url: str) -> dict[str, str]:
        def list_refs(git: Git) -> dict[str, str]:
            output = git.attempt("ls-remote", "--heads", "--tags", "origin", listing=True)
            if output.code:
                raise Error(
                    f"cannot list the refs of {url}:{indented(output.errors)}", "Check your connection and credentials."
                )
            return {line[41:]: line[:40] for line in output.text.split("\n")}

        return self._once(url, "refs", list_refs)

    def resolve(self, url: str, ref: str) -> str:
        if re.fullmatch(SHA, ref):
            return ref.lower()
        refs = self.refs(url)
        for name in (f"refs/heads/{ref}", f"refs/tags/{ref}^{{}}", f"refs/tags/{ref}", f"{ref}^{{}}", ref):
            if name in refs:
                return refs[name]
        hint = did_you_mean(ref, (name.split("/", 2)[-1] for name in refs))
        raise Error(f"{url} has no branch or tag {ref!r}", f"{hint}A ref is a branch, a tag or a full SHA.")

    def snapshot(self, url: str, ref: str, paths: Sequence[str] = (VERSION,)) -> Snapshot:
        wanted = self.resolve(url, ref)

        def fetch(git: Git, *arguments: str) -> None:
            output = git.fetch("origin", "--filter=blob:none", *arguments)
            if output.code:
                raise Error(
                    f"cannot fetch {ref} from {url}:{output.report}",
                    "Check that it has that commit, and your connection.",
                )

        def read(git: Git) -> tuple[str, dict[str, str]]:
            fetch(git, "--depth=1", wanted)
            records = (record.partition("\t") for record in git.paths("ls-tree", wanted, "--", *paths))
            blobs = {path: about.split()[2] for about, _, path in records if about.split()[1] == "blob"}
            if blobs:
                fetch(git, *sorted(set(blobs.values())))
            texts = {path: decode_text(git.attempt("cat-file", "blob", blob).data) for path, blob in blobs.items()}
            return git.commit_of(wanted), texts

        return Snapshot(url, ref, *self._once(url, wanted, read))

    def pytorch(self, ref: str) -> Snapshot:
        url = GITHUB + COMPONENTS["pytorch"].repository if ref == "nightly" else ROCM_PYTORCH
        return self.snapshot(url, ref, (VERSION, RELATED, TRITON_PIN, TRITON_VERSION))

    def default_refs(self) -> list[str]:
        """The three newest release branches that pin their companions, and `nightly`."""
        names = (re.fullmatch(r"refs/heads/(release/[0-9]+\.[0-9]+)", name) for name in self.refs(ROCM_PYTORCH))
        waiting = sorted((match[1] for match in names if match), key=numbers_in)
        found: list[str] = []
        while waiting and len(found) < 3:
            batch = [Task(partial(self.pytorch, waiting.pop())) for _ in range(min(3 - len(found), len(waiting)))]
            found += [snapshot.ref for snapshot in map(Task.result, batch) if RELATED in snapshot.files]
        return [*reversed(found), "nightly"]


def manifest_entry(repository: str, commit: str, branch: str, version: str) -> dict[str, str]:
    return {"repo": repository, "commit": commit, **({"branch": branch} if branch else {}), "version": version}


def pin_component(remotes: Remotes, key: str, ref: str, windows_pin: str, suffix: str) -> dict[str, str]:
    component = COMPONENTS[key]
    repository = GITHUB + component.repository
    if key == "pytorch" or (component.branch and ref == "nightly"):
        found = remotes.pytorch(ref) if key == "pytorch" else remotes.snapshot(repository, component.branch)
        return manifest_entry(found.repository, found.commit, found.ref, found.version() + suffix)
    pytorch = remotes.pytorch(ref)
    if component.row:
        origin, commit = pytorch.related(component.row)
        return manifest_entry(origin, commit, "", remotes.snapshot(origin, commit).version() + suffix)
    repository = f"{GITHUB}triton-lang/triton-windows" if windows_pin else repository
    commit = windows_pin or read_pin(pytorch.text(TRITON_PIN), pytorch.where(TRITON_PIN))
    return manifest_entry(repository, commit, "", pytorch.version(TRITON_VERSION) + suffix)


def therock_entry(git: Git, options: Options) -> dict[str, str]:
    """From the flags, else from the checkout that we run in."""

    def either(what: str, given: str, fallback: str, *question: str) -> str:
        if not (found := given or git.ask(*question)):
            git.log.warn(f"cannot tell TheRock's {what} from {git.folder}; writing {fallback} (see --therock-{what})")
        return found or fallback

    origin = either("repo", options.therock_repo, f"{GITHUB}ROCm/TheRock", "config", "--get", "remote.origin.url")
    origin = re.sub(r"(?<=://)(?!git@)\S*@|[?#].*", "", origin)
    return manifest_entry(
        origin if options.therock_repo else origin.removesuffix(".git"),
        either("commit", options.therock_commit, "unknown", "rev-parse", "--verify", "HEAD"),
        either("branch", options.therock_branch, "unknown", "symbolic-ref", "--quiet", "--short", "HEAD"),
        options.rocm_version,
    )


def split_list(text: str) -> list[str]:
    return list(dict.fromkeys(re.findall(r"[^;,\s]+", text)))


def manifest_projects(options: Options, platform: str) -> list[str]:
    names = split_list(options.projects)
    for name in names:
        if name not in COMPONENTS:
            raise Error(f"unknown project {name!r}", did_you_mean(name, COMPONENTS) + f"There are: {some(COMPONENTS)}.")
    if names and "pytorch" not in names:
        raise Error("--projects lacks pytorch, which pins the others", "Add it.")
    return [key for key, c in COMPONENTS.items() if (key in names if names else c.on_windows or platform != "windows")]


def windows_triton_pin(git: Git, refs: Sequence[str]) -> str:
    if list(refs) != ["nightly"]:
        raise Error(
            "triton on Windows can be pinned only for the ref nightly",
            "Add --pytorch-git-refs nightly, or leave it out.",
        )
    path = Path(git.ask("rev-parse", "--show-toplevel") or git.folder, WINDOWS_TRITON_PIN)
    if not path.is_file():
        raise Error(f"triton on Windows is pinned by {path}, which is not there", "Run this in a checkout of TheRock.")
    return read_pin(read_text(path), str(path))


def write_all(files: Mapping[Path, str]) -> None:
    """Write all the files, or leave all as they were."""
    staged = {path: path.with_name(f".{path.name}.{os.getpid()}.tmp") for path in files}
    replaced: dict[Path, bytes | None] = {}
    with uninterrupted():
        try:
            for path, text in files.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                staged[path].write_text(text, encoding="utf-8")
            for path, temporary in staged.items():
                before = path.read_bytes() if path.exists() else None
                os.replace(temporary, path)
                replaced[path] = before
        except OSError as error:
            for done, before in replaced.items():
                done.unlink() if before is None else done.write_bytes(before)
            raise Error(
                f"cannot write {path}: {error.strerror}", "No file was changed. Choose another place."
            ) from None
        finally:
            for temporary in staged.values():
                remove(temporary)


def version_suffix(options: Options) -> str:
    if not (rocm := parse_version(options.rocm_version)):
        raise Error(f"{options.rocm_version!r} is not a valid ROCm version", "Give one like 7.10.0 or 7.13.0a20260501.")
    suffix = options.version_suffix or f"+{'dev' * ('dev' in options.rocm_version)}rocm{str(rocm).replace('+', '-')}"
    if not parse_version(f"1.0{suffix}"):
        raise Error(f"{suffix!r} cannot end a version", "A suffix looks like +rocm7.10.0.")
    return suffix


def manifest_path(options: Options, platform: str, ref: str) -> Path:
    name = f"therock-manifest_torch_{platform}_{ref.replace('/', '-')}.json"
    return Path(options.output) if options.output else Path(options.manifest_dir, name)


def manifest(log: Log, options: Options) -> int:
    git, refs = Git(log, local_path(options.directory)), split_list(options.pytorch_git_refs)
    platform = options.platform or HOST.name.lower()
    if options.output and len(refs) != 1:
        raise UsageError("--output takes exactly one ref", "Name one with --pytorch-git-refs, or use --manifest-dir.")
    if platform not in ("linux", "windows"):
        raise UsageError(f"there are no ROCm builds for {HOST.name}", "Choose --platform linux or --platform windows.")
    if options.output.endswith(("/", os.sep)) or os.path.isdir(options.output):
        raise Error(f"{options.output} is a folder", "Name a file after --output, or use --manifest-dir.")
    suffix, keys = version_suffix(options), manifest_projects(options, platform)
    windows_pin = windows_triton_pin(git, refs) if platform == "windows" and "triton" in keys else ""
    therock = therock_entry(git, options)
    with (
        Cache(log, Http(log, {}, offline=True)).scratch() as folder,
        log.step("Resolving", some(refs or ["the default refs"])),
    ):
        remotes = Remotes(log, folder, git)
        tasks = {
            ref: {key: Task(partial(pin_component, remotes, key, ref, windows_pin, suffix)) for key in keys}
            for ref in refs or remotes.default_refs()
        }
        for task in (task for group in tasks.values() for task in group.values()):
            task.finished()  # before an error takes their folder away
    files: dict[Path, str] = {}
    for ref, group in tasks.items():
        content = {"schema_version": 1, **{key: task.result() for key, task in group.items()}, "therock": therock}
        if (path := manifest_path(options, platform, ref)) in files:
            raise Error(f"two of the refs would both be written to {path}", "Ask for them in separate runs.")
        files[path] = json.dumps(content, indent=2) + "\n"
    if options.output == "-":
        sys.stdout.writelines(files.values())
    else:
        write_all(files)
        log.result("\n".join(map(str, files)))
    return 0


# ======================================================================================
# Command line
# ======================================================================================


class Parser(argparse.ArgumentParser):
    """Suggests what a mistyped word meant, and keeps passwords out of its errors."""

    def __init__(self, **settings: Any) -> None:
        formatter = partial(argparse.RawDescriptionHelpFormatter, max_help_position=32)
        super().__init__(argument_default=argparse.SUPPRESS, allow_abbrev=False, formatter_class=formatter, **settings)

    def error(self, message: str) -> NoReturn:
        hint = ""
        if choice := re.search(r"invalid choice: '(.*)' \(choose from (.*)\)", message):
            choices = re.findall(r"[\w-]+", choice[2])
            hint = did_you_mean(choice[1], choices) or f"Choose from: {some(choices, 20)}. "
            message = message.partition(" (choose from")[0]
        elif flag := re.search(r"unrecognized arguments: .*?(--[\w-]+)", message):
            hint = did_you_mean(flag[1], set(re.findall(r"--[\w-]+", self.format_help())) - {flag[1]})
        raise UsageError(message, f"{hint}See `{self.prog} --help`.")


def date_argument(text: str) -> date:
    with contextlib.suppress(ValueError):
        if match := re.fullmatch(r"([0-9]{4})-?([0-9]{2})-?([0-9]{2})", text.strip()):
            return date(*map(int, match.groups()))
    raise argparse.ArgumentTypeError(f"{text!r} is not a date like 2026-12-24 or 20261224")


def version_argument(text: str) -> str:
    if not (version := parse_version(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a version")
    return str(version)


def seconds_argument(text: str) -> float:
    if not re.fullmatch(r"[0-9]*\.?[0-9]+", text) or not float(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")
    return float(text)


def variant_argument(family: str, text: str) -> Variant:
    text = text.strip().lower()
    variant = Variant.parse(text) or Variant.parse(family + text)
    if not variant or variant.family != family:
        examples = "12.6, 126 or cu126" if family == "cuda" else "7.14 or rocm7.14"
        raise argparse.ArgumentTypeError(f"{text!r} is not a version like {examples}")
    return variant


def general_flags(parser: Parser) -> None:
    parser.add_argument("-C", dest="directory", metavar="DIR", help="work on the checkout around DIR")
    parser.add_argument("-v", "--verbose", action="store_true", help="show every child command and its output")
    parser.add_argument("-q", "--quiet", action="store_true", help="show only results, warnings and errors")


def variant_flags(parser: Parser) -> None:
    title = "variant (default: the one this tree used last, else CPU)"
    group = parser.add_argument_group(title).add_mutually_exclusive_group()
    for family in ("cpu", "cuda", "rocm", "xpu"):
        versions: dict[str, Any] = {"action": "store_const", "help": f"the {family.upper()} build"}
        if not Variant(family).exact:
            words = f"a {'CUDA' if family == 'cuda' else 'ROCm'} build (default: the highest that is still built)"
            versions = {"nargs": "?", "type": partial(variant_argument, family), "metavar": "VER", "help": words}
        group.add_argument(f"--{family}", dest="variant", const=Variant(family), **versions)
    group.add_argument("--auto", action="store_true", help="the best that this machine's hardware runs")


def pin_flags(parser: Parser, dates: bool = True) -> None:
    group = parser.add_argument_group("a particular build").add_mutually_exclusive_group()
    if dates:
        group.add_argument("--date", dest="day", type=date_argument, metavar="DATE", help="of that day")
    group.add_argument("--wheel-version", type=version_argument, metavar="V", help="of that version")
    group.add_argument("--wheel", metavar="PATH|URL", help="that wheel; may end in #sha256=HASH")


def source_flags(parser: Parser, nightly: bool = True) -> None:
    group = parser.add_argument_group("sources")
    if nightly:
        group.add_argument("--mirror", metavar="URL", help=f"in place of {MIRROR} (NIGHTLY_MIRROR)")
        group.add_argument("--remote", metavar="NAME|URL", help="where commits come from (NIGHTLY_REMOTE)")
    group.add_argument("--index-url", metavar="URL", help="one exact simple index (NIGHTLY_INDEX_URL)")
    group.add_argument("--offline", action="store_true", help="use only the cache and the clone")


def installer_flags(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--no-dev-tools", action="store_true", help="do not add pytest, ruff and the other tools")
    parser.add_argument("--installer", choices=("pip", "uv"), help="default: uv if it is on PATH")


def venv_flags(parser: Parser, folder: bool = True, packages: bool = True) -> None:
    group = parser.add_argument_group("venv")
    group.add_argument(
        "--python", "--base-executable", metavar="EXE", help="its interpreter (default: its own, else this one)"
    )
    if folder:
        group.add_argument("-p", "--prefix", metavar="DIR", help="where it is (default: the last one used, else venv/)")
    if folder and packages:
        group.add_argument("--fresh", action="store_true", help="rebuild it")
        group.add_argument("-y", "--yes", action="store_true", help="do not ask before rebuilding it")
    if packages:
        installer_flags(group)
        group.add_argument(
            "--with", dest="extras", action="append", metavar="NAME", help="add a package, and keep it in step"
        )
        group.add_argument("--without", action="append", metavar="NAME", help="stop adding it")


def json_flag(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def dry_run_flag(parser: Parser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="print the plan, and change nothing")


def change_flags(parser: Parser) -> None:
    dry_run_flag(parser)
    json_flag(parser)
    parser.add_argument("--force", action="store_true", help="replace untracked files that are in the way")
    parser.add_argument("--no-verify", action="store_true", help="skip the closing import check")


def manifest_flags(parser: Parser) -> None:
    parser.add_argument("--rocm-version", required=True, metavar="V", help="such as 7.13.0a20260501")
    parser.add_argument("--version-suffix", metavar="S", help="default: +rocmV, or +devrocmV")
    parser.add_argument("--platform", choices=("linux", "windows"), help="default: this system")
    group = parser.add_mutually_exclusive_group(required=True)
    group.add_argument("--output", metavar="FILE", help="write one ref's manifest there; - for stdout")
    group.add_argument("--manifest-dir", metavar="DIR", help="write a file for each ref there")
    parser.add_argument("--projects", metavar="LIST", help=f"out of {some(COMPONENTS)}")
    parser.add_argument("--pytorch-git-refs", metavar="LIST", help="default: nightly and the three newest releases")
    for name in ("commit", "repo", "branch"):
        parser.add_argument(f"--therock-{name}", metavar=name.upper(), help="default: from the current checkout")


def checkout_flags(parser: Parser) -> None:
    parser.add_argument("-b", "--branch", help="create this branch there (default: detach)")


def pull_flags(parser: Parser) -> None:
    parser.add_argument("--rebase", action="store_true", help="rebase instead of merging")


def status_flags(parser: Parser) -> None:
    parser.add_argument("--check", action="store_true", help="also import it; exit 1 on any problem or native change")


def bisect_flags(parser: Parser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND...\n\nCOMMAND exits 0 for good, 125 to skip, anything else for bad."
    parser.add_argument("--good", type=date_argument, metavar="DATE", help="a day that works (default: search for one)")
    parser.add_argument("--bad", type=date_argument, metavar="DATE", help="a day that fails (default: the newest)")
    parser.add_argument("--timeout", type=seconds_argument, metavar="SECONDS", help="a longer run counts as bad")
    parser.add_argument("--restart", action="store_true", help="forget the results of an interrupted run")
    venv_flags(parser, folder=False)


def clean_flags(parser: Parser) -> None:
    parser.add_argument("--all", dest="everything", action="store_true", help="the venv and the logs too")
    parser.add_argument("-y", "--yes", action="store_true", help="even a venv that nightly.py did not make")


def cache_flags(parser: Parser) -> None:
    parser.usage = "%(prog)s [options] [dir | prune]"
    about = "print its folder; drop what no tree uses"
    parser.add_argument("action", nargs="?", choices=("dir", "prune"), default=None, help=about)


def prep_editable_flags(parser: Parser) -> None:
    flavour: dict[str, Any] = {"const": Variant("cuda"), "type": partial(variant_argument, "cuda")}
    parser.add_argument("--cuda", dest="variant", nargs="?", metavar="12|13", help="the flavour", **flavour)
    parser.add_argument("--no-install", action="store_true", help="only prepare the files, for `pip install -e`")
    parser.add_argument("--editable-version", type=version_argument, metavar="V", help="what VERSION.EDITABLE says")
    pin_flags(parser, dates=False)
    source_flags(parser, nightly=False)


class Command(NamedTuple):
    run: Callable[..., int]
    access: Literal["change", "read", "none"]  # to a tree: with "none", `run` takes a log and options, not a job
    summary: str
    example: str
    flags: Sequence[Callable[[Parser], None]]


FITTING = (change_flags, variant_flags, pin_flags, source_flags, venv_flags)
LOOKING = (json_flag, variant_flags, source_flags)
COMMANDS = {
    "checkout": Command(
        checkout,
        "change",
        "move to a build's source commit and set the tree up",
        "-b my-fix --cuda",
        (checkout_flags, *FITTING),
    ),
    "pull": Command(
        pull, "change", "merge the newest build's source commit and update the tree", "--rebase", (pull_flags, *FITTING)
    ),
    "sync": Command(sync, "change", "fit the binaries to the commit you are on; git stays", "--auto", FITTING),
    "rollback": Command(
        rollback, "change", "return to the previous build", "--offline", (change_flags, source_flags, installer_flags)
    ),
    "status": Command(
        show_status, "read", "show the build in place, and what is wrong", "--check", (status_flags, json_flag)
    ),
    "list": Command(
        list_builds,
        "read",
        "show the builds on the index",
        "--cuda 13.0",
        (*LOOKING, partial(venv_flags, packages=False)),
    ),
    "bisect": Command(
        bisect,
        "read",
        "find the nightly, then the commit, that broke something",
        "--good 2026-12-01 -- python repro.py",
        (bisect_flags, *LOOKING),
    ),
    "clean": Command(
        clean, "change", "remove what nightly.py placed and registered", "--all", (clean_flags, dry_run_flag)
    ),
    "cache": Command(
        cache_command, "none", "list the cached builds, or prune them", "prune", (cache_flags, dry_run_flag)
    ),
    "manifest": Command(
        manifest,
        "none",
        "pin the sources of a ROCm PyTorch build",
        "--rocm-version 7.10.0 --manifest-dir manifests",
        (manifest_flags,),
    ),
    "prep-editable": Command(
        prep_editable,
        "change",
        "make CUTLASS's CuTeDSL importable from source",
        "--cuda 13",
        (prep_editable_flags, change_flags, venv_flags),
    ),
}


def make_parser() -> tuple[Parser, Mapping[str, Parser]]:
    """The parser, and the one of each command."""
    about = "Work on PyTorch without compiling it: link a nightly wheel's binaries into your checkout."
    parser = Parser(prog=PROGRAM, description=about, epilog=f"example:\n  {PROGRAM} checkout -b my-fix --cuda")
    parser.add_argument("--version", action="version", version=f"nightly.py {__version__}")
    general_flags(parser)
    children = parser.add_subparsers(dest="command", metavar="COMMAND", title="commands")
    for name, command in COMMANDS.items():
        child = children.add_parser(name, help=command.summary, usage="%(prog)s [options]")
        child.description = f"{command.summary[0].upper()}{command.summary[1:]}."
        child.epilog = f"example:\n  {PROGRAM} {name} {command.example}"
        for add in (*command.flags, general_flags):
            add(child)
    return parser, children.choices


def parse_arguments(argv: Sequence[str]) -> Options:
    parser, commands = make_parser()
    split = argv.index("--") if "--" in argv else len(argv)
    namespace, unknown = parser.parse_known_args(argv[:split])
    given = {name: value for name, value in vars(namespace).items() if value is not None}
    parser, test = commands.get(given.get("command", ""), parser), argv[split + 1 :]
    if given.get("command") == "bisect" and not test:
        parser.error("bisect needs a command to run, after `--`")
    if unknown or (test and given.get("command") != "bisect"):
        parser.error(f"unrecognized arguments: {' '.join(unknown or test)}")
    if "command" not in given:
        parser.print_help()
        raise SystemExit(0)
    for name in ("output", "manifest_dir", "wheel", "prefix"):
        if given.get(name) == "":  # an unset shell variable, most likely
            parser.error(f"--{name.replace('_', '-')} is empty")
    # The flag --mirror beats the variable for an exact index.
    names = ["remote", *([] if "mirror" in given else ["index_url"])]
    for name in names:
        given.setdefault(name, os.environ.get(f"NIGHTLY_{name.upper()}", "").strip())
    return Options(**given, test=tuple(test))


def log_header(log: Log) -> Iterator[str]:
    """What someone else needs to reproduce a run."""
    import platform

    yield f"nightly.py {__version__}, sha256 {sha256_of(Path(__file__)).hexdigest()}"
    yield f"OS: {platform.system()} {platform.release()} {platform.machine()} {' '.join(platform.libc_ver())}"
    yield f"Python: {platform.python_version()} at {sys.executable}"
    yield f"git: {run(log, ['git', '--version']).text}"
    yield f"installer on PATH: {'uv at ' + uv if (uv := shutil.which('uv')) else 'pip'}"
    yield f"GPU: {detect_hardware(log)}"
    yield f"folder: {Path.cwd()}"
    for name, value in sorted(os.environ.items()):
        if name.startswith("NIGHTLY_"):
            yield f"{name}={redact_word(value)}"


def dispatch(log: Log, options: Options, argv: Sequence[str]) -> int:
    command, start = COMMANDS[options.command], local_path(options.directory)
    if not start.is_dir():
        raise Error(f"{start} is not a folder", "Check the path after -C.")
    changes = command.access == "change" or command.run in (bisect, manifest) or options.action == "prune"
    header = Task(lambda: list(log_header(log))) if changes and not options.dry_run else None
    tree = None
    try:
        tree = None if command.access == "none" else Tree(log, start)
    finally:
        if header:
            home = tree.root / "nightly" if tree and not options.everything else cache_home()
            log.open(home / "log", [PROGRAM, *argv], header.result())
    if not tree:
        return command.run(log, options)
    if command.access == "read":
        return command.run(Job(log, options, tree))
    with changing(log, options, tree) as job:
        return command.run(job)


def interrupt(number: int, frame: object) -> NoReturn:
    raise KeyboardInterrupt


def report(log: Log, error: BaseException) -> int:
    """The error boundary: say what happened, and choose the exit code."""
    import traceback

    trace = "".join(traceback.format_exception(error))
    log.attach("exception", trace)
    if isinstance(error, Error):
        log.error(str(error), error.remedy)
        return error.exit_code
    if isinstance(error, KeyboardInterrupt):
        log.error("interrupted")
        return 130
    if isinstance(error, BrokenPipeError):  # as in `list | head`; Python would complain again on exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    if isinstance(error, OSError):
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        free = f"Free some disk space (`{PROGRAM} cache prune`), and run again."
        log.error(str(error), free if full else "Check that path, its permissions and what uses it, and run again.")
        return 1
    log.error(f"this is a bug in nightly.py\n{trace.rstrip()}", "Please report it, with the log.")
    return 3


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line (default: this process's), and return its exit code."""
    argv, log = list(sys.argv[1:] if argv is None else argv), Log()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    gc.set_threshold(100_000)  # tens of thousands of records are made, and none is garbage
    sys.setswitchinterval(0.0005)  # or the thread that inflates waits 5 ms for the interpreter after every piece
    try:
        with on_signals(interrupt):
            load_packaging()
            options = parse_arguments(argv)
            log.verbosity = 1 if options.verbose else -1 if options.quiet else 0
            return dispatch(log, options, argv)
    except SystemExit:  # --help and --version
        return 0
    except (Exception, KeyboardInterrupt) as error:
        with uninterrupted():
            return report(log, error)
    finally:
        log.close()


if __name__ == "__main__":
    code = main()
    gc.freeze()  # spares the interpreter a last collection
    sys.exit(code)
