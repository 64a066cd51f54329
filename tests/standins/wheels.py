"""Small wheels."""

import stat
import sys
import zipfile
from pathlib import Path

from packaging.tags import sys_tags
from wheel.wheelfile import WheelFile

TAG = str(next(tag for tag in sys_tags() if "manylinux" in tag.platform or sys.platform != "linux"))
PURE = "py3-none-any"


def pack(folder, name, version, files, requires=(), tag=PURE, entry_points="", extras=()):
    """Write a wheel, and return its path. Members under `bin/` and `scripts/` are executable."""
    stem = f"{name.replace('-', '_')}-{version}"
    metadata = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"]
    metadata += [f"Provides-Extra: {extra}\n" for extra in extras]
    metadata += [f"Requires-Dist: {requirement}\n" for requirement in requires]
    members = {
        **files,
        f"{stem}.dist-info/METADATA": "".join(metadata) + "\nA stand-in.\n",
        f"{stem}.dist-info/WHEEL": f"Wheel-Version: 1.0\nGenerator: tests\nRoot-Is-Purelib: false\nTag: {tag}\n",
        **({f"{stem}.dist-info/entry_points.txt": entry_points} if entry_points else {}),
    }
    path = Path(folder, f"{stem}-{tag}.whl")
    path.parent.mkdir(parents=True, exist_ok=True)
    with WheelFile(path, "w") as wheel:
        for member, content in members.items():
            info = zipfile.ZipInfo(member, (2026, 1, 1, 0, 0, 0))
            info.external_attr = (stat.S_IFREG | (0o755 if "/bin/" in member or "/scripts/" in member else 0o644)) << 16
            wheel.writestr(info, content, zipfile.ZIP_DEFLATED)
    return path
