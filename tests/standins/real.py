"""Real wheels, and stand-in repositories and indexes made from them."""

import base64
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from standins.world import Upstream, day, write

STORE = Path(os.environ.get("NIGHTLY_TEST_WHEELS") or Path(sys.prefix, "wheels"))
# What a build adds to the source. Everything else in a wheel is also in git.
GENERATED = re.compile(
    r".*\.(so(\.[\w.]+)?|pyd|dll|dylib|lib)|torch/(lib|bin|include|share|test)/.*|\w+/version\.py|torchgen/packaged/.*"
    r"|.*/annotated_fn_args\.py|.*/valgrind_wrapper/(callgrind|valgrind)\.h|[^/]+\.(dist-info|libs)/.*"
    r"|torch/(_C/(__init__|_nn|_VariableFunctions)|_VF|return_types|nn/functional|utils/data/datapipes/datapipe)\.pyi"
)
GITIGNORE = (
    "__pycache__/\n*.so\n*.so.*\n/torch/bin/\n/torch/include/\n/torch/share/\n/torch/test/\n/torch/version.py\nvenv/\n"
)


def download(requirement, platform=""):
    """A wheel from the index that pip is set up with. It is kept for the next run."""
    folder = STORE / re.sub(r"\W+", "-", f"{requirement} {platform} {sys.version_info[1]}")
    if not folder.exists():
        STORE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=STORE) as temporary:
            flags = ["--no-deps", "--only-binary=:all:", *(["--platform", platform] if platform else [])]
            command = [
                sys.executable,
                "-m",
                "pip",
                "download",
                "-qq",
                *flags,
                "--dest",
                f"{temporary}/new",
                requirement,
            ]
            subprocess.run(command, check=True)
            if not folder.exists():
                shutil.move(f"{temporary}/new", folder)
    return next(folder.glob("*.whl"))


def members(wheel, wanted):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist() if not name.endswith("/") and wanted(name)}


def record_row(name, content):
    data = content.encode() if isinstance(content, str) else content
    return f"{name},sha256={base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip('=')},{len(data)}"


def restamp(wheel, target, replacements):
    """A copy of a wheel with some members replaced, and its dist-info renamed to fit. Nothing big is recompressed."""
    old, new = ("-".join(path.name.split("-")[:2]) for path in (wheel, target))
    metadata = members(wheel, lambda name: name.startswith(f"{old}.dist-info/"))
    files = {
        new + name[len(old) :]: data.replace(f"{old}.dist-info/".encode(), f"{new}.dist-info/".encode())
        for name, data in metadata.items()
    }
    line = f"Version: {new.split('-')[1]}".encode()
    files[f"{new}.dist-info/METADATA"] = re.sub(
        rb"(?m)^Version: [^\r\n]*", line, files[f"{new}.dist-info/METADATA"], count=1
    )
    files |= replacements
    record = f"{new}.dist-info/RECORD"
    rows = [row for row in files[record].decode().splitlines() if row.split(",")[0] not in files]
    files[record] = "\n".join(
        [*rows, *(record_row(*item) for item in files.items() if item[0] != record), f"{record},,\n"]
    )
    target.parent.mkdir(parents=True, exist_ok=True)
    with (
        zipfile.ZipFile(wheel) as source,
        zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as copy,
        wheel.open("rb") as raw,
    ):
        infos = sorted(source.infolist(), key=lambda info: info.header_offset)
        for info, end in zip(infos, [*(info.header_offset for info in infos[1:]), source.start_dir], strict=True):
            if info.filename not in files and not info.filename.startswith(f"{old}.dist-info/"):
                raw.seek(info.header_offset)
                size, info.header_offset = end - info.header_offset, copy.fp.tell()
                for offset in range(0, size, 1 << 24):
                    copy.fp.write(raw.read(min(1 << 24, size - offset)))
                copy.filelist.append(info)
        copy.start_dir = copy.fp.tell()
        for name, data in files.items():
            copy.writestr(name, data)
    return target


class RealUpstream(Upstream):
    """A repository with the source of a real wheel, which publishes that wheel as its nightlies."""

    def __init__(self, world, wheel, slug="pytorch/pytorch"):
        self.wheel, name = wheel, wheel.name.split("-")[0]
        super().__init__(world, slug, {".gitignore": GITIGNORE}, name, base=wheel.name.split("-")[1].partition("+")[0])
        write(self.path, members(wheel, lambda member: not GENERATED.fullmatch(member)))
        self.git("add", "--all")
        self.first = self.commit({}, "The source")
        self.version_file = members(wheel, f"{name}/version.py".__eq__)[f"{name}/version.py"].decode()
        local = re.search(r"__version__ = '[^'+]*\+(\w+)", self.version_file)
        self.variant = local[1] if local else "cpu"

    def publish(self, number, changes=None, generated=()):
        changes = {f"{self.name}/_today.py": f"DAY = {number}\n"} if changes is None else changes
        self.commits[number] = self.commit(changes, f"Work of day {number}")
        full = f"{self.base}.dev{day(number):%Y%m%d}+{self.variant}"
        text = re.sub(r"git_version = '\w+'", f"git_version = '{self.cut_nightly(day(number))}'", self.version_file)
        text = re.sub(r"__version__ = '.*'", f"__version__ = '{full}'", text)
        edited = self.git("diff", "--name-only", self.first, "HEAD", "--", f"{self.name}/*.py").split()
        files = {path: (self / path).read_bytes() for path in edited} | {
            f"{self.name}/version.py": text,
            **dict(generated),
        }
        target = self.world.root / "wheels" / "-".join([self.name, full, *self.wheel.name.split("-")[2:]])
        self.world.list_nightly(restamp(self.wheel, target, files), self.variant)
        return target
