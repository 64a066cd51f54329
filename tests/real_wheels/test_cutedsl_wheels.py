"""prep-editable on the real wheels, with a stand-in tree made from them."""

import os

import pytest

from standins.cutlass import NAME, SOURCE, project_files
from standins.real import download, members
from standins.world import SCRIPTS, Upstream, write

pytestmark = [pytest.mark.real, pytest.mark.linux]
VERSION = os.environ.get("NIGHTLY_TEST_CUTEDSL", "4.7.0")
KERNEL = """
import cutlass, cutlass._mlir_helpers, cutlass.cute as cute

@cute.kernel
def kernel():
    cute.printf("thread {}", cute.arch.thread_idx()[0] + cutlass.EDITED)

@cute.jit
def launch():
    kernel().launch(grid=(1, 1, 1), block=(32, 1, 1))

@cute.jit
def host(x: cutlass.Int32):
    cute.printf("host {}", x + cutlass._mlir_helpers.EDITED)

host(1)
print("compiled", callable(cute.compile(launch)))
"""


def test_a_kernel_compiles_after_an_edit_and_pip_can_take_over(real_world):
    files, inside = project_files(VERSION), "nvidia_cutlass_dsl/dsl_packages/"
    for part, folder, home in (("core", "cutlass/", "cutlass/"), ("base", "cutlass/_mlir_helpers/", "_mlir_helpers/")):
        found = members(
            download(f"{NAME}-libs-{part}=={VERSION}"), lambda name, folder=folder: name.startswith(inside + folder)
        )
        files |= {SOURCE + home + name.removeprefix(inside + folder): data for name, data in found.items()}
    clone = real_world.clone(Upstream(real_world, "NVIDIA/cutlass", files))
    clone.run("prep-editable")
    assert clone.git("status", "--porcelain") == ""
    edited = [f"{SOURCE}{package}/__init__.py" for package in ("cutlass", "_mlir_helpers")]
    clone.commit({path: files[path] + b"\nEDITED = 41\n" for path in edited})
    write(real_world.root, {"kernel.py": KERNEL})

    def compiles():
        said = clone.program("python", "kernel.py", env={"CUTE_DSL_ARCH": "sm_90a"}).stdout
        return "host 42" in said and "compiled True" in said

    assert compiles()
    clone.run("clean")
    clone.run("prep-editable", "--no-install", "--python", clone / "venv" / SCRIPTS / "python")
    clone.program("pip", "install", "-e", clone / SOURCE)
    assert compiles()
    assert (clone.installed()[NAME], clone.git("status", "--porcelain")) == (f"{VERSION}.dev0", "")
    clone.run("status", "--check")
