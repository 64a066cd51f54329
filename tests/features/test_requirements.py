"""The build's requirements: where they come from, what becomes of the old ones, and whose settings count."""

import io
import shutil
import subprocess
import tarfile

import pytest

from standins.wheels import pack
from standins.world import version, write

both_installers = pytest.mark.parametrize("installer", ["pip", "uv"])
# A build backend that needs nothing: it hands over a wheel that lies in the archive.
BACKEND = """
import glob, shutil

def build_wheel(folder, *_, **__):
    shutil.copy(name := glob.glob("*.whl")[0], folder)
    return name
"""


def source_archive(world, name, number, requires):
    wheel = pack(
        world.root / "inner", name, number, {f"{name}.py": "FROM = 'the build'"}, requires, extras=["libraries"]
    )
    pyproject = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    path = world.root / f"{name}-{number}.tar.gz"
    with tarfile.open(path, "w:gz") as archive:
        for member, data in {
            "pyproject.toml": pyproject.encode(),
            "backend.py": BACKEND.encode(),
            wheel.name: wheel.read_bytes(),
        }.items():
            info = tarfile.TarInfo(f"{name}-{number}/{member}")
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


@both_installers
def test_a_namesake_cannot_beat_the_builds_own_package(world, clone, upstream, installer):
    world.list_nightly(source_archive(world, "rocm", "10.0.0", ["rocm-sdk-core==10.0.0; extra == 'libraries'"]), "cpu")
    world.release("rocm-sdk-core", "10.0.0", {"core.py": "FROM = 'the build'"}, ["dep"], nightly="cpu")
    for name, number in (("rocm", "10.0.1"), ("rocm-sdk-core", "10.0.0")):
        world.list_release(pack(world.root / "links", name, number, {"rocm.py": "", "core.py": ""}))
    upstream.publish(19, requires=("rocm[libraries]==10.0.*",))
    clone.run("checkout", "--installer", installer, env={"PIP_FIND_LINKS": str(world.root / "links")})
    assert clone.python("import rocm, core, dep; print(rocm.FROM, core.FROM)") == "the build the build"
    upstream.publish(20, requires=("rocm==10.0.1",))
    assert "no other index is trusted" in clone.refuses("pull", "--installer", installer)


def list_dep_behind_a_blocked_link(world):
    world.index.files["/whl/nightly/cpu/dep/"] = f'<a href="{world.dead_url()}/dep-9-py3-none-any.whl">dep</a>'


@both_installers
def test_ordinary_packages_do_not_depend_on_the_nightly_indexs_links(world, clone, upstream, installer):
    list_dep_behind_a_blocked_link(world)
    world.release("triton", "3.8.0+git1a2b3c4d", nightly="cpu")
    upstream.publish(19, requires=("dep", "triton==3.8.0+git1a2b3c4d"))
    clone.run("checkout", "--installer", installer)
    assert (clone.installed()["dep"], world.index.asked("/dep/")) == ("1.0", [])


@both_installers
def test_the_builds_index_supplies_what_the_users_lacks(world, clone, upstream, installer):
    list_dep_behind_a_blocked_link(world)
    world.release("intel-sycl-rt", "1.0", nightly="cpu")
    upstream.publish(19, requires=("dep", "intel-sycl-rt==1.0"))
    clone.run("checkout", "--installer", installer)
    assert (clone.installed()["intel-sycl-rt"], clone.installed()["dep"]) == ("1.0", "1.0")


def test_an_extra_of_the_builds_own_package_follows_it(world, clone, upstream):
    versions = {19: "10.0.0", 20: "10.1.0", 21: "10.2.0"}
    for number in versions.values():
        world.release("rocm-sdk-devel", number, nightly="cpu")
        world.release("rocm", number, {}, [f"rocm-sdk-devel=={number}; extra == 'devel'"], "cpu", extras=["devel"])
    for number in (19, 20):
        upstream.publish(number, requires=(f"rocm=={versions[number]}",))
        assert clone.run("pull", "--with", "rocm[devel]").stdout.startswith("Ready.")
        assert clone.installed()["rocm-sdk-devel"] == versions[number]
    assert not world.cdn.asked(versions[21])


def test_a_mirror_that_forbids_what_it_lacks_does_not_stop_an_ordinary_extra(world, clone):
    world.release("scipy", "1.0")
    world.index.fail("/cpu/scipy/", status=403)
    clone.run("checkout", "--with", "scipy")
    assert clone.installed()["scipy"] == "1.0"


@pytest.fixture
def cuda(world):
    """The wheels of each CUDA, of which most are indirect requirements."""

    def release(major):
        libraries = [
            world.release(f"nvjitlink-cu{major}", "1"),
            world.release(f"cudnn-cu{major}", "9", {"cudnn/libcudnn.so": major}, [f"nvjitlink-cu{major}"]),
        ]
        return [*libraries, world.release("cuda-toolkit", major, requires=[f"cudnn-cu{major}==9"])]

    return {major: release(major) for major in ("12", "13")}


def cuda_packages(tree):
    return sorted(name for name in tree.installed() if "-cu" in name), (tree.site / "cudnn/libcudnn.so").read_text()


@both_installers
def test_what_only_the_last_build_needed_goes_with_it(world, clone, upstream, cuda, installer):
    for number, major in ((19, "12"), (20, "13"), (21, "12")):
        upstream.publish(number, requires=("dep", f"cuda-toolkit=={major}"))
        clone.run("checkout", "--installer", installer)
        assert cuda_packages(clone) == ([f"cudnn-cu{major}", f"nvjitlink-cu{major}"], major)
    clone.install("--no-deps", world.release("jax", "1", requires=["nvjitlink-cu12"]))
    upstream.publish(22, requires=())
    clone.run("checkout", "--installer", installer)
    assert sorted(clone.installed()) == ["dep", "jax", "nvjitlink-cu12", "pip", "torch"]


def test_the_users_libraries_for_another_cuda_stay_and_get_a_warning(world, clone, upstream, cuda):
    rival = world.release("torch", "2.0", requires=["cuda-toolkit==12", "jinja2"])
    clone.install("--no-deps", rival, world.release("jinja2", "3"), *cuda["12"])
    upstream.publish(19, requires=("cuda-toolkit==13",))
    assert "run `pip uninstall cudnn-cu12 nvjitlink-cu12`" in clone.run("checkout").stdout
    assert cuda_packages(clone) == (["cudnn-cu12", "cudnn-cu13", "nvjitlink-cu12", "nvjitlink-cu13"], "13")
    clone.program("pip", "uninstall", "-y", "cudnn-cu12", "nvjitlink-cu12")
    clone.run("sync")
    assert (cuda_packages(clone), clone.status()["warnings"]) == ((["cudnn-cu13", "nvjitlink-cu13"], "13"), [])
    assert "jinja2" in clone.installed()


def test_the_users_library_that_ours_wrote_over_is_installed_again(clone, upstream, cuda):
    clone.install(*cuda["13"][:2])
    for number, major in ((19, "12"), (20, "13")):
        upstream.publish(number, requires=(f"cuda-toolkit=={major}",))
        clone.run("checkout")
    assert cuda_packages(clone) == (["cudnn-cu13", "nvjitlink-cu13"], "13")


@both_installers
def test_only_our_own_gpu_requirements_go_and_a_line_names_them(world, tree, upstream, installer):
    names = ("nvidia-ours", "nvidia-same", "nvidia-older", "ordinary")
    for name in names:
        world.release(name, "1"), world.release(name, "2")
    tree.install("nvidia-same==2", "nvidia-older==1")
    upstream.publish(19, requires=[f"{name}==2" for name in names])
    tree.run("pull", "--installer", installer)
    upstream.publish(20, requires=())
    assert "Uninstalled nvidia-ours, which nothing needs" in tree.run("pull", "--installer", installer).stderr
    assert [tree.installed().get(name) for name in names] == [None, "2", "2", "2"]
    tree.program("pip", "check")


@pytest.mark.parametrize("successor", [[], ["nvidia-b==2"]], ids=["removed", "upgraded"])
@pytest.mark.parametrize("content", ["a", "b"], ids=["the same", "another"])
def test_a_staying_package_ends_with_its_own_content_of_a_shared_file(world, tree, upstream, successor, content):
    world.release("nvidia-a", "1", {"nvidia/__init__.py": "a", "nvidia/liba.so": ""})
    world.release("nvidia-b", "1", {"nvidia/__init__.py": content, "nvidia/libb.so": ""})
    world.release("nvidia-b", "2")
    for number, more in enumerate([[], ["nvidia-b==1"], successor], start=19):
        upstream.publish(number, requires=["nvidia-a==1", *more])
        tree.run("pull")
    assert {path.name: path.read_text() for path in tree.site.glob("nvidia/*.*")} == {"__init__.py": "a", "liba.so": ""}


def test_uv_serves_two_indexes_of_pips_and_a_namesake_still_loses(world, clone, upstream):
    for name in ("corp", "triton"):
        world.list_release(pack(world.root / "private", name, "1.0", {f"{name}.py": ""}), "/private")
        world.release(name, "2.0")
    upstream.publish(19, requires=("triton==2.0",))
    env = {"PIP_EXTRA_INDEX_URL": f"{world.pypi.url}/private"}
    clone.run("checkout", "--with", "corp", "--installer", "uv", env=env)
    assert (clone.installed()["corp"], clone.installed()["triton"]) == ("1.0", "2.0")
    assert "index-strategy" in clone.refuses("sync", "--fresh", "-y", env=env | {"UV_INDEX_STRATEGY": "first-index"})


@pytest.mark.posix
@pytest.mark.parametrize("strategy", ["", "index-strategy = 'first-index'"])
def test_a_public_namesake_does_not_beat_a_private_package(world, clone, strategy):
    world.list_release(pack(world.root / "private", "corp", "1.0", {"corp.py": ""}), "/private")
    world.list_release(world.release("dep", "1.0"), "/private")
    world.release("corp", "99.0")
    write(world.root, {"home/.config/uv/uv.toml": f"{strategy}\n[[index]]\nurl = '{world.pypi.url}/private'\n"})
    clone.run("checkout", "--with", "corp")
    assert clone.installed()["corp"] == "1.0"


@both_installers
def test_the_builds_index_supplies_a_pin_of_an_ordinary_package(world, clone, upstream, installer):
    world.release("toolkit", "13", requires=["nccl==2", "dep"])
    world.release("nccl", "1")
    world.release("nccl", "2", nightly="cpu")
    upstream.publish(19, requires=("toolkit==13",))
    clone.run("checkout", "--installer", installer)
    assert clone.installed()["nccl"] == "2"


@pytest.mark.posix
def test_a_failed_install_starts_the_installer_at_most_twice(world, tree, upstream):
    world.release("gap", "1", nightly="cpu")
    upstream.publish(19, requires=("gap", "absent"))
    world.fake_program(
        "uv", f'echo "$1" >> {world.root}/starts; exec {shutil.which("uv", path=world.env["PATH"])} "$@"'
    )
    tree.refuses("pull")
    assert (world.root / "starts").read_text().split().count("pip") == 2


@both_installers
@pytest.mark.parametrize("required", ["triton", "triton-rocm"])
def test_the_users_editable_requirement_stays(world, clone, upstream, installer, required):
    clone.install_editable("triton", "3.9.0+gitmine")
    world.release(required, "3.8.0+git1a2b3c4d", {"triton/__init__.py": ""}, nightly="cpu")
    world.release("timm", "1.0", requires=["torch"])
    upstream.publish(19, requires=(f"{required}==3.8.0+git1a2b3c4d; python_version > '3'",))
    done = clone.run("checkout", "--with", "timm", "--installer", installer)
    assert f"your editable triton 3.9.0+gitmine from {world.root / 'triton-source'} is kept" in done.stderr
    assert (done.stdout[:6], clone.python("import triton; print(triton.VERSION)")) == ("Ready.", "mine")


@pytest.mark.parametrize(
    ("installer", "variables", "files"),
    [
        ("pip", {"PIP_TARGET": "elsewhere"}, {}),
        ("pip", {"PIP_PREFIX": "elsewhere", "PIP_DRY_RUN": "1"}, {}),
        ("pip", {}, {"pip/pip.conf": "[install]\nroot = elsewhere\nuser = true\n"}),
        ("uv", {}, {"uv/uv.toml": "[pip]\ntarget = 'elsewhere'\n"}),
        ("uv", {}, {"../../clone/pyproject.toml": "[tool.uv.pip]\nprefix = 'elsewhere'\n"}),
    ],
)
@pytest.mark.posix
def test_no_setting_sends_the_packages_elsewhere(world, clone, installer, variables, files):
    write(world.root / "home/.config", files)
    clone.run("checkout", "--installer", installer, env=variables)
    assert (clone.installed()["dep"], list(world.root.rglob("elsewhere"))) == ("1.0", [])


@pytest.mark.parametrize(
    ("installer", "variables", "config", "words"),
    [
        ("pip", {"PIP_REQUIRE_HASHES": "1"}, "", "pip's `require-hashes`"),
        ("uv", {"UV_EXCLUDE_NEWER": "2001-01-01"}, "", "UV_EXCLUDE_NEWER"),
        ("uv", {}, "required-version = '==0.1'", "`required-version` in "),
    ],
)
def test_a_setting_that_stops_the_install_is_named(clone, installer, variables, config, words):
    write(clone.path, {"uv.toml": config})
    assert f"may have stopped it: {words}" in clone.refuses("checkout", "--installer", installer, env=variables)


@pytest.mark.linux
@both_installers
def test_xpu_finds_intels_runtime_in_the_venvs_lib(world, clone, upstream, installer):
    def library(name, code, *flags):
        command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-xnone", f"-Wl,-soname,{name}", "-o", name, *flags]
        subprocess.run(command, input=code.encode(), cwd=world.root, check=True)
        return (world.root / name).read_bytes()

    runtime = {"intel_sycl_rt-1.data/data/lib/libsycl.so.8": library("libsycl.so.8", "int sycl() { return 42; }")}
    world.release("intel-sycl-rt", "1", runtime)
    rpath = "-Wl,--disable-new-dtags,-rpath,$ORIGIN/../../../..:$ORIGIN"
    xpu = library("libtorch_xpu.so", "int sycl(); int xpu() { return sycl(); }", "libsycl.so.8", rpath)
    upstream.publish(
        19, variants=("xpu",), generated={"torch/lib/libtorch_xpu.so": xpu}, requires=("intel-sycl-rt==1",)
    )
    clone.run("checkout", "--xpu", "--installer", installer)
    assert (
        clone.python("import ctypes, torch; print(ctypes.CDLL(torch.__path__[0] + '/lib/libtorch_xpu.so').xpu())")
        == "42"
    )
    assert (clone.installed()["torch"], clone.git("status", "--porcelain")) == (version(19, "xpu"), "")


def test_an_editable_that_fits_gives_no_warning(world, tree, upstream):
    tree.install_editable("mpmath", "2.0")
    tree.install("--no-deps", world.release("sympy", "1.0", requires=["mpmath>=1"]))
    world.release("added", "1.0")
    upstream.publish(19, requires=("sympy", "added"))
    assert "warning" not in tree.run("pull").stderr
