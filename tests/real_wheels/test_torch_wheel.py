"""A dev tree from the real CPU wheel does what a built one does, with no activation."""

import shutil

import pytest

from standins.real import RealUpstream, download, members
from standins.world import World, day, write

pytestmark = [pytest.mark.real, pytest.mark.linux, pytest.mark.xdist_group("torch")]

HEADER = "torch/csrc/inductor/cpp_prefix.h"
RANKS = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
open(f"rank{dist.get_rank()}", "w").write(str(total.item()))
dist.destroy_process_group()
"""
EXTENSION = """
#include <Python.h>
#include <ATen/core/Tensor.h>
#include <torch/library.h>

TORCH_LIBRARY(triple, m) { m.def("of", [](const at::Tensor& x) { return x.mul(3); }); }

PyMODINIT_FUNC PyInit_triple(void) {
  static PyModuleDef module = {PyModuleDef_HEAD_INIT, "triple", nullptr, -1, nullptr};
  return PyModule_Create(&module);
}
"""
SETUP = """
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

setup(
    name="triple",
    ext_modules=[CppExtension("triple", ["triple.cpp"], py_limited_api=True, extra_compile_args=["-O0", "-g0"])],
    cmdclass={"build_ext": BuildExtension},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
"""


@pytest.fixture(scope="module")
def torch_tree(tmp_path_factory):
    world = World(tmp_path_factory.mktemp("torch"), real_index=True)
    world.env["TORCHINDUCTOR_CACHE_DIR"] = str(world.root / "inductor")
    world.env["TORCHINDUCTOR_VEC_ISA_OK"] = "1"  # or it compiles and imports a probe for each instruction set
    upstream = RealUpstream(world, download("torch==2.13.0"))
    clone = world.clone(upstream)
    upstream.publish(20, {HEADER: members(upstream.wheel, f"torch/include/{HEADER}".__eq__).popitem()[1]})
    clone.run("checkout", "-b", "work", *([] if upstream.variant == "cpu" else ["--cuda"]))
    yield clone
    world.close()
    shutil.rmtree(world.root)


def test_autograd_metadata_and_an_edit(torch_tree):
    gradient = "import torch; x = torch.tensor(3.0, requires_grad=True); (x * x).backward(); print(x.grad.item())"
    assert torch_tree.python(gradient) == "6.0"
    assert torch_tree.python("import importlib.metadata as m; print(m.version('torch'))").startswith(
        f"2.13.0.dev{day(20):%Y%m%d}+"
    )
    torch_tree.run("status", "--check")
    with (torch_tree / "torch/nn/functional.py").open("a") as source:
        source.write("\nEDITED = 42\n")
    assert torch_tree.python("import torch; print(torch.nn.functional.EDITED)") == "42"
    torch_tree.git("restore", "torch")
    assert torch_tree.git("status", "--porcelain") == ""


def test_torchrun_with_two_gloo_ranks(torch_tree, tmp_path):
    write(tmp_path, {"ranks.py": RANKS})
    rendezvous = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    torch_tree.program(
        "torchrun", *rendezvous, "--nproc-per-node=2", "ranks.py", cwd=tmp_path, env={"GLOO_SOCKET_IFNAME": "lo"}
    )
    assert [(tmp_path / f"rank{rank}").read_text() for rank in (0, 1)] == ["3", "3"]


def test_torch_compile(torch_tree):
    code = "import torch; print(torch.compile(lambda x: (x * 2 + 1).sum(), fullgraph=True)(torch.arange(4.0)).item())"
    assert torch_tree.python(code) == "16.0"
    assert list(torch_tree.world.root.glob("inductor/**/*.so"))


def test_a_cpp_extension_as_an_abi3_wheel(torch_tree, tmp_path):
    write(tmp_path, {"source/triple.cpp": EXTENSION, "source/setup.py": SETUP})
    torch_tree.program("pip", "wheel", "--no-build-isolation", "--no-deps", "./source", cwd=tmp_path)
    (wheel,) = tmp_path.glob("triple-*-cp310-abi3-*.whl")
    torch_tree.program("pip", "install", wheel)
    assert torch_tree.python("import torch, triple; print(torch.ops.triple.of(torch.ones(2)).tolist())") == "[3.0, 3.0]"
    assert torch_tree.git("status", "--porcelain") == ""


def test_a_header_edit_changes_what_torch_compile_computes(torch_tree, tmp_path):
    code = "import torch; print(torch.compile(lambda x: x + torch.randn(1))(torch.zeros(1)).item() == 42)"
    empty_caches = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "TMPDIR": str(tmp_path)}
    with (torch_tree / HEADER).open("a") as header:
        header.write("#define randn_cpu(seed, offset) 42.0f\n")
    torch_tree.run("sync")
    edited = torch_tree.python(code, env=empty_caches)
    torch_tree.git("restore", HEADER)
    torch_tree.run("sync")
    assert (edited, torch_tree.python(code)) == ("True", "False")
