"""build, on the real CPU wheel. The C++ is made up: it only defines names that the wheel's libraries define too.

tests/building has each rule, on a small library.
"""

import json
import shutil
import subprocess
import sys

import pytest

from standins.real import RealUpstream, download
from standins.world import TOOL, World, day, write

pytestmark = [pytest.mark.real, pytest.mark.linux, pytest.mark.xdist_group("build")]

OPERATOR = "aten/src/ATen/native/Distance.cpp"
KERNEL = "aten/src/ATen/native/cpu/DistanceOpsKernel.cpp"
INFO = "aten/src/ATen/ParallelCommon.cpp"  # which needs no header of PyTorch's, and so compiles quickly
FORMULA = "torch/csrc/autograd/FunctionsManual.cpp"
HEADER = "aten/src/ATen/Word.h"
FLAGS = "c10/util/Logging.cpp"
SOURCES = {
    OPERATOR: """#include <ATen/ops/full.h>
namespace at::native {
Tensor pdist(const Tensor&, double) { return at::full({}, 0.0); }
}
""",
    KERNEL: """#include <stdexcept>
#include <ATen/native/Distance.h>
namespace at::native {
static void kernel(Tensor&, const Tensor&, double) { throw std::runtime_error("old"); }
REGISTER_DISPATCH(pdist_forward_stub, &kernel)
}
""",
    INFO: """#include <string>
#include <ATen/Word.h>
namespace at {
std::string get_parallel_info() { return WORD; }
}
""",
    HEADER: '#define WORD "old"\n',
    FORMULA: """#include <ATen/ops/full_like.h>
namespace torch::autograd::generated::details {
at::Tensor pow_backward(at::Tensor grad, const at::Tensor&, const at::Scalar&) { return at::full_like(grad, 0.0); }
}
""",
    FLAGS: '#include <c10/util/Flags.h>\nC10_DEFINE_int(caffe2_log_level, 1, "Help");\n',
    "aten/src/ATen/native/cuda/Distance.cu": "",
}
SHOW_INFO = "import torch; print(torch.__config__.parallel_info())"
SHOW_PDIST = "import torch; print(torch.pdist(torch.ones(2, 2)).sum().item())"
CAPABILITY = "ATEN_CPU_CAPABILITY"


@pytest.fixture(scope="module")
def shared_tree(tmp_path_factory):
    world = World(tmp_path_factory.mktemp("build"), real_index=True)
    world.env.pop(CAPABILITY, None)
    upstream = RealUpstream(world, download("torch==2.13.0"))
    upstream.publish(19, SOURCES)
    clone = world.clone(upstream, "a $HOME's tree")
    clone.run("checkout", "-b", "work")
    clone.upstream = upstream
    yield clone
    world.close()
    shutil.rmtree(world.root)


@pytest.fixture
def dev(shared_tree):
    """One tree serves all the tests, as a new one takes a quarter of a minute."""
    yield shared_tree
    shared_tree.git("reset", "--hard")
    shared_tree.run("build")


def edit(tree, path, old, new):
    write(tree.path, {path: (tree / path).read_text().replace(old, new)})


def states(tree, **options):
    status = json.loads(tree.run("status", "--json", **options).stdout)
    return {state: paths for state in ("live", "stale", "unbuildable") if (paths := status[f"native_{state}"])}


@pytest.mark.fast
def test_an_operator_from_the_edit_back_to_the_nightly(dev):
    (cached,) = dev.world.cache.glob(f"v1/wheels/torch-*{day(19):%Y%m%d}*/files/torch/_C.*.so")
    original = cached.read_bytes()
    edit(dev, OPERATOR, "0.0", "42.0")
    assert "run `nightly.py build`" in dev.run("status", "--check", code=1).stdout
    assert dev.run("run", "--", "python", "-c", SHOW_PDIST).stdout == "42.0\n"
    assert states(dev) == {"live": [OPERATOR]}
    assert (cached.read_bytes(), dev.git("status", "--porcelain")) == (original, f"M {OPERATOR}")
    assert dev.run("build").stdout.startswith("Already up to date.")
    dev.git("restore", OPERATOR)
    assert states(dev) == {"stale": [OPERATOR]}
    dev.run("build")
    assert (dev.python(SHOW_PDIST), states(dev)) == ("0.0", {})
    assert [path.read_bytes() for path in dev.path.glob("torch/*.so")] == [original]


def test_a_kernel_and_another_cpu_capability(dev):
    def run_kernel(**env):
        return dev.program("python", "-c", SHOW_PDIST, env=env, check=False).stderr

    edit(dev, KERNEL, '"old"', '"my kernel"')
    dev.run("build")
    assert "RuntimeError: my kernel" in run_kernel()
    other = {CAPABILITY: "default"}
    assert "ImportError: your C++ edits cannot take effect: your CPU kernels are for another" in run_kernel(**other)
    assert states(dev, env=other) == {"stale": [KERNEL]}
    dev.run("build", env=other)
    assert "RuntimeError: my kernel" in run_kernel(**other)


def test_generated_code_calls_the_new_version_of_a_hidden_formula(dev):
    edit(dev, FORMULA, "0.0", "7.0")
    dev.run("build")
    code = "import torch; x = torch.ones((), requires_grad=True); x.pow(2).backward(); print(x.grad.item())"
    assert dev.python(code) == "7.0"


def test_a_header_reaches_the_libraries_and_an_extension_that_is_loaded_later(dev, tmp_path):
    edit(dev, HEADER, "old", "new")
    dev.run("build")
    assert (dev.python(SHOW_INFO), states(dev)) == ("new", {"live": [HEADER]})
    source = "namespace at { std::string get_parallel_info(); }\n"
    source += 'extern "C" int first_letter() { return at::get_parallel_info()[0]; }\n'
    command = ["c++", "-shared", "-fPIC", "-include", "string", "-xc++", "-", "-o", tmp_path / "later.so"]
    subprocess.run([*command, f"-L{dev / 'torch/lib'}", "-ltorch_cpu"], input=source, text=True, check=True)
    assert dev.python(f"import ctypes, torch; print(chr(ctypes.CDLL('{tmp_path}/later.so').first_letter()))") == "n"


def test_a_flag_is_not_registered_twice(dev):
    edit(dev, FLAGS, ", 1,", ", 3,")
    dev.run("build")
    show = "import ctypes, torch; print(ctypes.c_int.in_dll(ctypes.CDLL(None), 'FLAGS_caffe2_log_level').value)"
    assert dev.python(show) == "3"


def test_a_cuda_source_is_in_no_library_of_the_cpu_build(dev):
    write(dev.path, {"aten/src/ATen/native/cuda/Distance.cu": "#error\n"})
    dev.run("build")
    dev.run("status", "--check")


def test_compile_commands_compile(dev):
    dev.run("build", "--compile-commands")
    entries = {entry["file"]: entry for entry in json.loads((dev / "compile_commands.json").read_text())}
    subprocess.run([*entries[str(dev / KERNEL)]["arguments"], "-fsyntax-only"], check=True)


def test_what_the_last_release_built_runs_and_is_then_built_again(dev, tmp_path):
    write(tmp_path, {"nightly.py": subprocess.check_output(["git", "show", "d6d28a5:nightly.py"], cwd=TOOL.parent)})
    old = {"launcher": (sys.executable, tmp_path / "nightly.py")}
    tree = dev.world.clone(dev.upstream, "earlier")
    tree.run("checkout", "--no-verify", **old)
    edit(tree, INFO, "return WORD", 'return "first"')
    tree.run("build", **old)
    assert (states(tree), tree.python(SHOW_INFO)) == ({"stale": [INFO]}, "first")
    edit(tree, INFO, "first", "second")
    assert tree.run("run", "--", "python", "-c", SHOW_INFO).stdout == "second\n"
    assert not (tree / "torch/_nightly.edits.so").exists()
