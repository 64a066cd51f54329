"""A machine that lacks something gets a way round, or is told the real cause."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from standins.wheels import TAG
from standins.world import LAUNCHER, TOOL, write

pytestmark = pytest.mark.linux
NO_LOCKS = "int flock(int descriptor, int operation) { errno = ENOSYS; return -1; }"
NO_FOLDER_RENAMES = """
int rename(const char *source, const char *target) {
  struct stat status;
  if (strstr(source, "%s") && !lstat(source, &status) && S_ISDIR(status.st_mode)) { errno = EXDEV; return -1; }
  return renameat(AT_FDCWD, source, AT_FDCWD, target);
}
"""
NO_ACCOUNT = "int getpwuid_r(int id, void *entry, char *buffer, long size, void **found) { *found = 0; return 0; }"
# Without its capabilities, root obeys permissions too.
UNPRIVILEGED = ("setpriv", "--bounding-set=-dac_override", "--") if os.name != "nt" and os.geteuid() == 0 else ()


def preloading(world, code):
    """Variables that put a C function in place of the system's."""
    headers = "".join(f"#include <{name}.h>\n" for name in ("errno", "fcntl", "stdio", "string", "sys/stat"))
    library = world.root / "shim.so"
    subprocess.run(
        ["gcc", "-w", "-shared", "-fPIC", "-xc", "-", "-o", library], input=(headers + code).encode(), check=True
    )
    return {"LD_PRELOAD": str(library)}


def old_python(minor):
    candidates = [
        *Path.home().glob(f".pyenv/versions/3.{minor}.*/bin/python3"),
        *Path("/usr/bin").glob(f"python3.{minor}"),
    ]
    if not candidates:
        pytest.skip(f"needs Python 3.{minor}")
    return candidates[0]


def test_an_old_python_for_the_venv(clone):
    assert re.search(r"is Python 3.7.\d+, and 3.10 or newer", clone.refuses("checkout", "--python", old_python(7)))


@pytest.mark.parametrize("minor", [6, 7, 8, 9])
def test_an_old_python(minor):
    done = subprocess.run([old_python(minor), TOOL, "status"], capture_output=True, text=True)
    assert (done.returncode, "needs Python 3.10 or newer" in done.stderr) == (1, True)
    assert minor < 8 or f" is 3.{minor}." in done.stderr


@pytest.mark.parametrize("flags", [(), ("--dry-run",)])
def test_an_old_git(world, clone, flags):
    world.fake_program(
        "git", f'[ "$1" = --version ] && echo git version 2.25.1 && exit\nexec {shutil.which("git")} "$@"'
    )
    assert re.search("needs git 2.31 or newer, and .* is 2.25.1", clone.run("checkout", *flags, code=1).stderr)
    assert world.index.requests == []


def test_an_old_c_library(world, upstream):
    upstream.publish(18, tags=(re.sub(r"manylinux_\d+_\d+", "manylinux_2_99", TAG),))
    assert re.search(r"need glibc 2.99 or newer, and it has 2\.\d+", world.clone(upstream).refuses("checkout"))


def test_a_file_system_without_locks(world, clone):
    assert "has no locks" in clone.refuses("checkout", env=preloading(world, NO_LOCKS))


def test_a_cache_whose_folders_cannot_be_renamed(world, clone):
    clone.run("checkout", env=preloading(world, NO_FOLDER_RENAMES % "/cache/v1/"))
    assert clone.sees() == ("source 18", "cpu 18")


def test_a_checkout_whose_folders_cannot_be_renamed(world, tree, upstream):
    upstream.publish(19)
    assert "cannot rename the folder" in tree.refuses("pull", env=preloading(world, NO_FOLDER_RENAMES % "/clone/"))
    from_an_image = preloading(world, NO_FOLDER_RENAMES % "/clone/venv")
    assert "delete it yourself" in tree.refuses("sync", "--fresh", "-y", env=from_an_image)
    tree.run("clean", "--all", env=from_an_image)
    assert not (tree / "venv").exists()


def test_a_conda_environment(world, clone):
    write(world.root, {"conda/conda-meta/history": ""})
    assert f"--python {world.root}/conda/bin/python" in clone.refuses("checkout", "-p", world.root / "conda")


@pytest.mark.parametrize("arguments", ["checkout", "manifest --rocm-version 7 --manifest-dir out"])
def test_a_cache_that_cannot_be_written(world, clone, arguments):
    world.cache.mkdir(mode=0o555)
    said = clone.refuses(*arguments.split(), launcher=(*UNPRIVILEGED, *LAUNCHER))
    assert f"cannot write to the cache {world.cache}: Permission denied" in said


def test_no_home(world, clone):
    homeless = preloading(world, NO_ACCOUNT) | {"HOME": None}
    assert "Set HOME or NIGHTLY_CACHE_DIR" in clone.refuses("checkout", env=homeless | {"NIGHTLY_CACHE_DIR": None})
    clone.run("checkout", env=homeless)
    assert clone.git("status", "--porcelain") == ""


def test_another_users_checkout(clone):
    assert "belongs to another user" in clone.refuses("checkout", env={"GIT_TEST_ASSUME_DIFFERENT_OWNER": "1"})
    clone.path.chmod(0o555)
    said = clone.refuses("checkout", launcher=(*UNPRIVILEGED, *LAUNCHER))
    clone.path.chmod(0o755)
    assert f"you may not write to {clone.path}" in said


def test_python_takes_a_version(clone):
    wanted = f"3.{sys.version_info.minor}"
    assert f"with Python {wanted}." in clone.run("checkout", "--python", wanted, "--dry-run").stdout
    assert "there is no python3.99 on PATH" in clone.refuses("checkout", "--python", "3.99")


@pytest.mark.parametrize("mode", [0o555, 0], ids=["read-only", "closed"])
def test_a_home_folder_that_is_another_users(world, clone, mode):
    home = world.root / "theirs"
    write(home, {".netrc": ""})
    (home / ".netrc").chmod(0)
    home.chmod(mode)
    launcher = (*UNPRIVILEGED, *LAUNCHER)
    done = clone.run("checkout", launcher=launcher, env={"HOME": str(home), "UV_CACHE_DIR": None}, code=None)
    home.chmod(0o755)
    assert done.stdout.startswith("Ready."), done.stderr


def test_a_client_certificate_that_is_not_there(world, clone):
    mirror = world.dead_url().replace("http", "https")
    said = clone.refuses("list", "--mirror", mirror, env={"PIP_CLIENT_CERT": "~/me.pem"})
    assert f"cannot load the certificate {world.root / 'home/me.pem'}" in said


def test_the_running_pythons_version_needs_no_program_of_that_name(world, clone):
    running = f"3.{sys.version_info.minor}"
    world.hide_program(f"python{running}")
    clone.run("checkout", "--python", running)
    assert clone.status()["python"].startswith(f"{running}.")


@pytest.mark.skipif(not UNPRIVILEGED, reason="needs root")
def test_root_in_another_users_checkout_is_told_how_to_hand_it_back(tree):
    os.chown(tree.path, 54321, 54321)
    said = tree.run("sync", env={"SUDO_UID": "54321"}).stderr
    assert f"run `chown -R 54321:54321 {tree.path}`" in said


@pytest.mark.parametrize(
    "page",
    [
        b'{"files":[' + b"{}," * 21_000_000 + b"{}]}",
        '{"files":[],"note":"\N{GRINNING FACE}\r\n'.encode() + b"x" * 63_000_000 + b'"}',
    ],
    ids=["many values", "wide text"],
)
def test_a_page_within_the_size_limit_needs_less_than_a_gigabyte(world, clone, page):
    world.index.files["/whl/nightly/cpu/torch/"] = page
    clone.refuses("list", launcher=("prlimit", f"--data={1 << 30}", *LAUNCHER))
