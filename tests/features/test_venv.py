"""The venv: making it, filling it, and registering the tree in it."""

import subprocess
import sys

import pytest

from standins.real import record_row
from standins.world import SCRIPTS, TOOL, version, write

both_installers = pytest.mark.parametrize("installer", ["pip", "uv"])


@pytest.mark.fast
def test_the_tree_is_an_installed_distribution(tree):
    assert tree.installed()["torch"] == version(18)
    assert tree.program("torchrun").stdout == "launched\n"
    load = "from importlib.metadata import entry_points; print(entry_points(group='torch.backends')['gloo'].load()())"
    assert tree.python(load) == "cpu 18"
    assert "No broken requirements" in tree.program("pip", "check").stdout
    tree.program("pip", "uninstall", "-y", "torch")
    assert "No module named 'torch'" in tree.program("python", "-c", "import torch", check=False).stderr
    assert (tree / "torch/lib/libtorch.so").exists()
    assert not (tree / "venv/bin/torchrun").exists()


@pytest.mark.fast
def test_the_record_has_each_files_hash_and_size(tree):
    record = next(tree.site.glob("torch-*.dist-info/RECORD"))
    rows = [row for row in record.read_text().splitlines() if not row.endswith("/RECORD,,")]
    names = [row.partition(",")[0] for row in rows]
    assert {"METADATA", "nightly-torch.pth"} <= {name.rpartition("/")[2] for name in names}
    assert rows == [record_row(name, (tree.site / name).read_bytes()) for name in names]


@both_installers
def test_requirements_come_from_both_indexes(world, clone, upstream, installer):
    world.release("triton", "3.8.0+git1a2b3c4d", nightly="cpu")
    world.release("triton", "3.8.0")
    world.release("dep", "0.9", nightly="cpu")
    requires = ("dep", "triton==3.8.0+git1a2b3c4d", "absent; python_version < '3'", "absent; extra == 'more'")
    upstream.publish(19, requires=requires)
    assert f"(with {installer})" in clone.run("checkout", "--installer", installer).stderr
    assert {name: clone.installed()[name] for name in ("dep", "triton")} == {
        "dep": "1.0",
        "triton": "3.8.0+git1a2b3c4d",
    }


@both_installers
def test_the_index_in_pip_conf_is_used(world, clone, installer):
    world.pypi.login = "me:s3cret"
    url = world.env.pop("PIP_INDEX_URL").replace("//", "//me:s3cret@")
    write(world.root, {"pip.conf": f"[global]\r\nindex_url = {url}  \r\nfind-links = /no/such/folder\r\n"})
    clone.run("checkout", "--installer", installer, env={"PIP_CONFIG_FILE": str(world.root / "pip.conf")})
    assert clone.installed()["dep"] == "1.0"


@both_installers
def test_requirements_that_do_not_resolve_change_nothing(world, tree, upstream, installer):
    world.release("dep", "2.0")
    upstream.publish(19, requires=("dep==2.0", "absent"))
    assert "could not install the requirements" in tree.refuses("pull", "--installer", installer)


def test_a_failed_first_run_leaves_no_venv(clone, upstream):
    upstream.publish(19, requires=("absent",))
    clone.refuses("checkout")
    assert not (clone / "venv").exists()


def test_pip_cannot_bring_in_a_second_torch(world, tree):
    world.release("torch", "9.0")
    world.release("picky", "1.0", requires=("torch==9.0",))
    world.release("easy", "1.0", requires=("torch>=2",))
    assert tree.program("pip", "install", "picky", check=False).returncode != 0
    tree.program("pip", "install", "--upgrade", "easy", "torch")
    assert (tree.installed()["torch"], tree.sees()) == (version(18), ("source 18", "cpu 18"))


def test_the_users_constraints_and_settings_still_hold(world, clone):
    world.release("dep", "2.0")
    write(
        world.root,
        {"caps.txt": "\ufeffdep<2\r\ntorch<2\r\n", "pip.conf": f"[global]\nconstraint = {world.root / 'caps.txt'}\n"},
    )
    write(
        world.root,
        {
            "home/.config/pip/pip.conf": (world.root / "pip.conf").read_text(),
            "home/pip/pip.ini": (world.root / "pip.conf").read_text(),
        },
    )
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", clone / "venv"], check=True)
    theirs = "# Mine\n[install]\nretries = 1\n\n[list]\nformat = freeze\n"
    write(clone.path, {"venv/pip.conf": theirs})
    clone.run("checkout")
    clone.program("pip", "install", "--upgrade", "dep")
    assert clone.installed()["dep"] == "1.0"
    clone.run("clean")
    assert (clone / "venv/pip.conf").read_text() == theirs


def test_a_second_torch_is_removed_and_comes_back_if_the_run_fails(world, clone, upstream):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", clone / "venv"], check=True)
    rival = world.release("torch", "2.0", entry_points="[console_scripts]\ntorchrun = torch:main\n")
    clone.install(rival)
    upstream.publish(19, native="unloadable")
    clone.refuses("checkout")
    assert clone.python("import torch; print(torch.VERSION)") == "2.0"
    upstream.publish(20)
    assert "Removing torch 2.0" in clone.run("checkout").stderr
    assert clone.sees() == ("source 20", "cpu 20")
    assert [path.name for path in clone.site.glob("torch*")] == [f"torch-{version(20)}.dist-info"]


def test_a_pinned_requirement_makes_way_for_one_with_the_same_files(world, clone, upstream):
    for number, cuda in ((19, "cu12"), (20, "cu13")):
        world.release(f"cudnn-{cuda}", "9", {"cudnn.py": f"CUDA = '{cuda}'\n"})
        upstream.publish(number, requires=(f"cudnn-{cuda}==9",))
        clone.run("checkout")
    assert "cudnn-cu12" not in clone.installed()
    clone.run("checkout", "--wheel-version", version(19))
    assert clone.python("import cudnn; print(cudnn.CUDA)") == "cu12"


def test_another_folder_is_remembered_and_the_old_venv_forgets_the_tree(world, tree):
    tree.run("sync", "-p", "../elsewhere")
    assert "torch" not in tree.installed()
    tree.run("pull")
    assert tree.status()["venv"] == str(world.root / "elsewhere")
    assert tree.sees(venv="../elsewhere") == ("source 18", "cpu 18")


def test_fresh_asks_first_and_keeps_the_old_venv_until_the_new_one_works(tree, upstream):
    write(tree.path, {"venv/old.txt": ""})
    assert "Add -y" in tree.refuses("pull", "--fresh")
    upstream.publish(19, native="unloadable")
    tree.refuses("pull", "--fresh", "-y")
    upstream.publish(20)
    tree.run("pull", "--fresh", "-y")
    assert not (tree / "venv/old.txt").exists()
    assert not (tree / ".nightly-undo").exists()
    assert tree.sees() == ("source 20", "cpu 20")


def test_fresh_deletes_neither_a_stranger_nor_the_running_venv(world, tree):
    write(world.root, {"documents/thesis.tex": "years"})
    assert "is not a venv" in tree.refuses("sync", "-p", world.root / "documents", "--fresh", "-y")
    assert (world.root / "documents/thesis.tex").exists()
    inside = (tree / "venv" / SCRIPTS / "python", TOOL)
    assert "is running from" in tree.refuses("sync", "--fresh", "-y", launcher=inside)
    assert "is running from" in tree.refuses("clean", "--all", launcher=inside)
    write(tree.path, {"pyvenv.cfg": ""})
    assert "holds the checkout" in tree.refuses("sync", "-p", ".", "--fresh", "-y")


def test_a_half_made_venv_and_a_missing_python_are_explained(clone):
    assert "cannot run no-such-python" in clone.refuses("checkout", "--python", "no-such-python")
    write(clone.path, {"venv/pyvenv.cfg": ""})
    assert "is broken" in clone.refuses("checkout")
    clone.run("checkout", "--fresh", "-y")


@both_installers
def test_with_adds_a_package_that_needs_torch(world, clone, installer):
    world.release("torch", "9.0")
    world.release("timm", "1.0", requires=("torch",))
    clone.run("checkout", "--with", "timm", "--installer", installer)
    assert {name: clone.installed()[name] for name in ("torch", "timm")} == {"torch": version(18), "timm": "1.0"}
    assert "is not a requirement" in clone.refuses("sync", "--with=--index-url=x")


def test_an_import_from_elsewhere_is_no_success(world, tree, upstream):
    write(world.root, {"shadow/torch/__init__.py": ""})
    write(tree.site, {"a.pth": f"import sys; sys.path.insert(0, {str(world.root / 'shadow')!r}); import torch\n"})
    upstream.publish(19)
    assert "not this checkout" in tree.refuses("pull")


@pytest.mark.posix
def test_a_private_pip_conf_stays_private(tree):
    write(tree.path, {"venv/pip.conf": "[global]\nretries = 1\n"})
    (tree / "venv/pip.conf").chmod(0o600)
    tree.run("sync")
    assert "constraint" in (tree / "venv/pip.conf").read_text()
    assert (tree / "venv/pip.conf").stat().st_mode & 0o777 == 0o600


def test_constraints_that_name_another_file(world, clone):
    world.release("dep", "2.0")
    write(world.root, {"caps.txt": "torch<2\n-c base.txt\n", "base.txt": "dep<2\n"})
    clone.run("checkout", env={"PIP_CONSTRAINT": str(world.root / "caps.txt")})
    assert clone.installed()["dep"] == "1.0"


def test_only_the_projects_own_egg_link_is_removed(world, tree):
    write(tree.site, {"torch-xla.egg-link": f"{world.root}/xla\n.", "torch.egg-link": f"{world.root}/old\n."})
    tree.run("sync")
    assert [path.name for path in tree.site.glob("*.egg-link")] == ["torch-xla.egg-link"]
    assert tree.status()["problems"] == []


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_constraints_with_continued_lines_comments_and_a_nested_pin_of_torch(world, clone, installer):
    world.release("dep", "2.0")
    world.release("timm", "1.0", requires=["torch"])
    files = {
        "caps.txt": "torch==2.1 \\\n  ; python_version > '3'\n-c more.txt  # shared\n",
        "more.txt": "torch<2\ndep \\\n<2",
    }
    write(world.root, files)
    caps = {"PIP_CONSTRAINT": str(world.root / "caps.txt")}
    clone.run("checkout", "--with", "timm", "--installer", installer, env=caps)
    assert clone.installed()["dep"] == "1.0"


@pytest.mark.parametrize("config", ["# José\r\n[global]\r\ntimeout = 60".encode("cp1252"), b"\xef\xbb\xbf[install]\n"])
def test_the_users_pip_conf_comes_back_byte_for_byte(tree, config):
    path = next(tree.path.glob("venv/pip.*"))
    path.write_bytes(config)
    tree.run("sync")
    assert b"nightly-constraints.txt" in path.read_bytes()
    tree.run("clean")
    assert path.read_bytes() == config


@pytest.mark.parametrize("command", ["clean --all -y", "sync --fresh -y"])
def test_a_git_clone_in_the_venv_is_not_deleted(tree, command):
    tree.git("init", "venv/src/mine")
    assert f"would delete the git clone {tree / 'venv/src/mine'}" in tree.refuses(*command.split())
    assert (tree / "venv/src/mine/.git/HEAD").exists()


@both_installers
def test_the_venvs_pip_is_that_of_its_own_python(world, clone, upstream, other_python, installer):
    python, tag = other_python
    upstream.publish(19, tags=(tag,))
    clone.run("checkout", "--python", python, "--installer", installer)
    assert clone.installed()["pip"] == clone.python("import ensurepip; print(ensurepip.version())")
