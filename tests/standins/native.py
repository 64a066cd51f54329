"""A small PyTorch whose libraries are really compiled, and laid out as the real ones are."""

import subprocess
import sys
import sysconfig
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from standins.world import write

HEADER = "aten/src/ATen/Formula.h"
FORMULA = "aten/src/ATen/Formula.cpp"  # all of it is hidden
API = "aten/src/ATen/Api.cpp"  # it uses that, and exports the results
STATE = "aten/src/ATen/State.h"
LATE = "aten/src/ATen/core/Formula.cpp"  # a namesake, which starts last
KERNEL = "aten/src/ATen/native/cpu/Kernel.cpp"
BINDING = "torch/csrc/Binding.cpp"
TABLE = "tools/autograd/derivatives.yaml"
GENERATOR = "tools/setup_helpers/generate_code.py"
GENERATED = "torch/csrc/autograd/generated/Functions"
QNNPACK = "aten/src/ATen/native/quantized/cpu/qnnpack"
CAPABILITIES = ("DEFAULT", "AVX2", "AVX512")

SOURCES = {
    STATE: """#pragma once
#define EXPORT extern "C" __attribute__((visibility("default")))
inline long& started() { static long digits; return digits; }
struct Start { Start(int digit) { started() = started() * 10 + digit; } };
""",
    HEADER: """#pragma once
struct Box { long value = 3; };
long formula(long), unbox(const Box&), (*address_of_formula())(long), count_call(), read_depth();
extern long calls, table[2];
extern const long limit;
extern thread_local long depth;
""",
    FORMULA: """#include "Formula.h"
#include <ATen/State.h>
static Start start(2);
long calls = 10;
long table[2] = {1, 2};
const long limit = 7;
thread_local long depth;
__attribute__((noipa)) static long helper(long x) { return x * x * x + x / 3 + 1; }
long formula(long x) { return helper(x) - 1; }
long unbox(const Box& box) { return box.value; }
long (*address_of_formula())(long) { return formula; }
long count_call() { return ++calls; }
long read_depth() { return depth; }
""",
    API: """#include <cstdlib>
#include <cstring>
#include <ATen/Formula.h>
#include <ATen/State.h>
static Start start(1);
long generated();
EXPORT long setting;
long setting = 4;
long (*kernels[3])();
EXPORT long get_formula() { return formula(2); }
EXPORT long get_box() { return unbox(Box()); }
EXPORT long get_calls() { count_call(); return calls; }
EXPORT long get_limit() { return limit; }
EXPORT long get_depth() { depth = 6; return read_depth(); }
EXPORT long get_started() { return started(); }
EXPORT long get_same_address() { return address_of_formula() == formula; }
EXPORT long get_generated() { return generated(); }
namespace at::native {
__attribute__((noipa)) int get_cpu_capability() { return !getenv("ATEN_CPU_CAPABILITY"); }
}
EXPORT long get_kernel() { return kernels[at::native::get_cpu_capability()](); }
""",
    LATE: """#include <ATen/State.h>
static volatile bool is_late = (Start(3), true);
EXPORT long get_late() { return 1 * is_late; }
""",
    KERNEL: """enum { DEFAULT, AVX2, AVX512 };
extern long (*kernels[3])();
static long kernel() { return 100; }
static bool is_registered = (kernels[CPU_CAPABILITY] = kernel);
""",
    BINDING: """#include <ATen/State.h>
EXPORT long setting;
EXPORT long get_own_started() { return started(); }
EXPORT long get_setting() { return setting; }
""",
    TABLE: "5\n",
    GENERATOR: f"""import pathlib
number = int(pathlib.Path("{TABLE}").read_text())
pathlib.Path("{GENERATED}").parent.mkdir(parents=True, exist_ok=True)
pathlib.Path("{GENERATED}.h").write_text("long generated();")
pathlib.Path("{GENERATED}.cpp").write_text('#include "Functions.h"\\nlong generated() {{ return %d; }}' % number)
""",
    "aten/src/ATen/NotListed.cpp": "long not_listed() { return 1; }\n",
    "aten/src/ATen/Inductor.h": "",
    "build_variables.bzl": f'libtorch_python_sources = [\n    "{BINDING}",\n]\n',
    "CMakeLists.txt": """target_compile_definitions(torch_cpu PRIVATE SUPPORTS_NAMES)
target_compile_definitions(torch_cuda PRIVATE ONLY_THERE)
set_source_files_properties(Api.cpp PROPERTIES COMPILE_FLAGS "-DONLY_API=1")
""",
    "torch/__init__.py": """import ctypes
from torch import _C

_C._GLIBCXX_USE_CXX11_ABI = True
_C._llvm_enabled = _C._valgrind_supported_platform = lambda: False
_C._get_cpu_capability = lambda: "AVX2"
_C._show_config = lambda: "C++ Version: 201703"
_C._cxx_flags = lambda: "-fPIC -Wall"

from torch.version import __version__

def get(name):
    return getattr(ctypes.CDLL(_C.__file__), "get_" + name)()
""",
}
MODULE = """#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "torch._C"};
PyMODINIT_FUNC PyInit__C() { return PyModule_Create(&definition); }
"""


def sources_with(more):
    return SOURCES | {path: SOURCES.get(path, "") + text for path, text in more}


@cache
def compiled_files(*link_flags, more=()):
    """The members that the wheel has beside the tracked files."""
    with TemporaryDirectory() as name:
        folder = Path(name)
        write(folder, {**sources_with(more), "stub.cpp": MODULE})
        subprocess.run([sys.executable, GENERATOR], cwd=folder, check=True)
        kernels = {
            f"Kernel.cpp.{name}.cpp": f'#define CPU_CAPABILITY {name}\n#include "{KERNEL}"' for name in CAPABILITIES
        }
        write(folder, kernels)
        module = f"torch/_C{sysconfig.get_config_var('EXT_SUFFIX')}"
        commands = {
            "torch/lib/libtorch_cpu.so": [API, FORMULA, LATE, f"{GENERATED}.cpp", *kernels, *link_flags],
            "torch/lib/libtorch_python.so": [BINDING, "-ltorch_cpu"],
            module: ["stub.cpp", f"-I{sysconfig.get_path('include')}", "-ltorch_python"],
        }
        (folder / "torch/lib").mkdir()
        flags = ["-shared", "-fPIC", "-O2", "-fvisibility=hidden", "-Ltorch/lib"]
        flags += [f"-I{path}" for path in (".", "aten/src", "torch/csrc", f"{QNNPACK}/include", f"{QNNPACK}/src")]
        for output, arguments in commands.items():
            linking = ["-Wl,--no-as-needed,-rpath,$ORIGIN:$ORIGIN/lib", "-o", output]
            subprocess.run(["c++", *flags, *linking, *arguments], cwd=folder, check=True)
        headers = {f"torch/include/{path.removeprefix('aten/src/')}": path for path in (HEADER, f"{GENERATED}.h")}
        files = {**headers, **{path: path for path in commands}}
        return {member: (folder / path).read_bytes() for member, path in files.items()}


def publish(upstream, number, *link_flags, more=(), variant="cpu", **members):
    changes = {**sources_with(more), "day.txt": str(number)}
    upstream.publish(number, changes, [variant], generated=compiled_files(*link_flags, more=more) | members)


def edit(tree, path, old, new):
    text = (tree / path).read_text()
    assert old in text
    write(tree.path, {path: text.replace(old, new)})


def values(tree, *names, **options):
    """What the libraries' functions `get_NAME` return."""
    return [int(word) for word in tree.python(f"import torch; print(*map(torch.get, {names}))", **options).split()]
