"""A stand-in for CUTLASS, and small wheels in each of CuTeDSL's layouts."""

from standins.wheels import TAG
from standins.world import Upstream

NAME, SOURCE = "nvidia-cutlass-dsl", "python/CuTeDSL/"
PYPROJECT = """\
[build-system]
build-backend = "setuptools.build_meta"
requires = ["setuptools>=64"]

[project]
dynamic = ["version"]
name = "nvidia-cutlass-dsl"

[tool.setuptools]
dynamic.version.file = "VERSION.EDITABLE"
packages = ["cutlass"]
"""
# The runtime is found as the real one is: the first of these folders wins.
INIT = """\
from pathlib import Path
from cutlass._mlir import built
from cutlass.helpers import VALUE

def native():
    folders = (Path(__file__).parent.parent / name for name in ("lib", "cu12/lib", "cu13/lib"))
    return next(folder for folder in folders if folder.is_dir()).joinpath("libruntime.so").read_text()
"""


def project_files(version, pin=""):
    header = "".join(
        f"#define CUTLASS_{part} {number}\n"
        for part, number in zip(("MAJOR", "MINOR", "PATCH"), version.split("."), strict=True)
    )
    return {
        ".gitignore": "__pycache__/\n",
        "include/cutlass/version.h": f"#pragma once\n{header}",
        f"{SOURCE}requirements.txt": f"# The matching wheel\n{NAME}=={pin or version}\n",
        f"{SOURCE}pyproject.toml": PYPROJECT,
    }


class Cutlass(Upstream):
    def __init__(self, world):
        super().__init__(world, "NVIDIA/cutlass", project_files("4.0.0"))

    def tag(self, version, pin=""):
        """From 4.6 on, git keeps `helpers` beside the package."""
        self.git("rm", "-rq", "--ignore-unmatch", f"{SOURCE}cutlass", f"{SOURCE}helpers")
        helpers = "helpers" if version >= "4.6" else "cutlass/helpers"
        files = {
            f"{SOURCE}cutlass/__init__.py": INIT,
            f"{SOURCE}{helpers}/__init__.py": f"VALUE = 'source {version}'\n",
        }
        self.commit(project_files(version, pin) | files, version)
        self.git("tag", f"v{version}")

    def release(self, version, tag=TAG, without="\0"):
        """Publish the wheels of a version, in the layout of its time. Returns the one that names it."""

        def wheel(suffix, files, *requires, **options):
            files = {f"nvidia_cutlass_dsl/{path}": content for path, content in files.items() if without not in path}
            needs = [
                f"{NAME}-libs-{name}".replace("==", f"=={version}", 1) if "==" in name else name for name in requires
            ]
            return self.world.release(
                NAME + suffix, version, files, needs, **({"tag": tag} if files else {}), **options
            )

        def python(folder):
            files = {
                "__init__.py": INIT,
                "helpers/__init__.py": "VALUE = 'wheel'\n",
                "_mlir/__init__.py": "built = 1\n",
            }
            return {f"{folder}_packages/cutlass/{path}": content for path, content in files.items()}

        def runtime(folder, flavour):
            return {f"{folder}lib/libruntime.so": f"{flavour} {version}", f"{folder}lib/stubs/libruntime.so": "stub"}

        if version < "4.4":
            return wheel("", python("python") | runtime("", "only") | {"LICENSE": ""}, "dep")
        if version < "4.6":
            wheel("-libs-base", python("python") | runtime("", "cu12"), "dep")
            wheel("-libs-cu13", python("python") | runtime("", "cu13"), "dep", "base==")
            return wheel("", {}, "base==", "cu13==; extra == 'cu13'", extras=["cu13"])
        base = python("dsl")
        wheel("-libs-core", {"dsl_packages/cutlass/__init__.py": base.pop("dsl_packages/cutlass/__init__.py")}, "dep")
        wheel("-libs-base", base, "core==")
        for flavour in ("cu12", "cu13"):
            wheel(
                f"-libs-{flavour}",
                runtime(f"{flavour}/", flavour) | {f"dsl_packages/cutlass/_mlir/ir.{flavour}.so": ""},
                "base==",
            )
        others = ("cu13==; extra == 'cu13'", "qnx-cu13==; extra == 'qnx-cu13'")
        return wheel("", {}, "base==", "cu12==", *others, extras=["cu13", "qnx-cu13"])
