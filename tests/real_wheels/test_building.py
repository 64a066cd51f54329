"""build, on the real CPU wheel. The C++ is made up: it only defines names that the wheel's libraries define too."""

import json
import os
import shutil
import signal
import subprocess

import pytest

from standins.real import RealUpstream, download
from standins.world import World, day, signalled, write

pytestmark = [pytest.mark.real, pytest.mark.linux, pytest.mark.xdist_group("build")]

OPERATOR = "aten/src/ATen/native/Distance.cpp"
KERNEL = "aten/src/ATen/native/cpu/DistanceOpsKernel.cpp"
INFO = "aten/src/ATen/ParallelCommon.cpp"  # which needs no header of PyTorch's, and so compiles quickly
FORMULA = "torch/csrc/autograd/FunctionsManual.cpp"
HEADER = "aten/src/ATen/native/Private.h"
UNUSED = "aten/src/ATen/Unused.cpp"
EMPTY = "aten/src/ATen/Empty.cpp"
DECLARING = "aten/src/ATen/Declaring.cpp"
TEMPLATE = "c10/util/SmallVector.cpp"
REGISTERING = "aten/src/ATen/Registering.cpp"
INCLUDED = "aten/src/ATen/Included.cpp"
HELPER = "aten/src/ATen/Helper.cpp"
CALLER = "aten/src/ATen/Version.cpp"
FLAGS = "c10/util/Logging.cpp"
HIDDEN_FUNCTION = """namespace c10 { template <class T> class ArrayRef { T* data; unsigned long length; }; }
namespace torch::autograd::generated::details {
long _safe_size(c10::ArrayRef<long>, c10::ArrayRef<long>) BODY
}
"""
ONE_INSTANCE = """namespace c10 {
template <class T> struct SmallVectorBase { void grow_pod(const void*, unsigned long, unsigned long) {} };
}
template struct c10::SmallVectorBase<unsigned long>;
"""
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
namespace at {
std::string get_parallel_info() {
  return "old";
}
}
""",
    HELPER: HIDDEN_FUNCTION.replace("BODY", "{ return 1; }"),
    CALLER: HIDDEN_FUNCTION.replace("BODY", ";")
    + """#include <string>
namespace at {
std::string show_config() {
  return std::to_string(torch::autograd::generated::details::_safe_size({}, {}));
}
}
""",
    FLAGS: '#include <c10/util/Flags.h>\nC10_DEFINE_int(caffe2_log_level, 1, "Help");\n',
    FORMULA: "",
    HEADER: "",
    UNUSED: "int not_in_the_libraries() { return 0; }\n",
    TEMPLATE: ONE_INSTANCE + "template struct c10::SmallVectorBase<unsigned>;\n",
    EMPTY: "#include <iostream>\n",
    DECLARING: "void helper(int) {}\nvoid caller() { helper(1); }\n",
    REGISTERING: "namespace at { void init_num_threads(); static int once = (init_num_threads(), 0); }\n",
    INCLUDED: "",
    "aten/src/ATen/Including.cpp": "#include <ATen/Included.cpp>\n",
    "aten/src/ATen/native/native_functions.yaml": "",
    "aten/src/ATen/native/cuda/Distance.cu": "",
    "aten/src/ATen/native/mps/Distance.cpp": "",
    "c10/util/Exception.cpp": "",
}
SHOW_INFO = "import torch; print(torch.__config__.parallel_info())"
SHOW_PDIST = "import torch; print(torch.pdist(torch.ones(2, 2)).sum().item())"
CAPABILITY = "ATEN_CPU_CAPABILITY"


@pytest.fixture(scope="module")
def upstream_with_sources(tmp_path_factory):
    world = World(tmp_path_factory.mktemp("build"), real_index=True)
    world.env.pop(CAPABILITY, None)
    upstream = RealUpstream(world, download("torch==2.13.0"))
    upstream.publish(19, SOURCES)
    yield upstream
    world.close()
    shutil.rmtree(world.root)


@pytest.fixture(scope="module")
def shared_tree(upstream_with_sources):
    clone = upstream_with_sources.world.clone(upstream_with_sources, "a $HOME's tree")
    clone.run("checkout", "-b", "work")
    return clone


@pytest.fixture
def dev(shared_tree):
    """One tree serves all the tests, as a new one takes a quarter of a minute."""
    start = shared_tree.head
    yield shared_tree
    shared_tree.git("reset", "--hard", start)
    shared_tree.git("clean", "--force", "aten", "c10")
    shared_tree.run("build")


def edit(tree, path, old, new):
    write(tree.path, {path: (tree / path).read_text().replace(old, new)})


def states(tree, **options):
    status = json.loads(tree.run("status", "--json", **options).stdout)
    return {state: paths for state in ("live", "stale", "unbuildable") if (paths := status[f"native_{state}"])}


def refusal(tree, *flags, **options):
    """Require a failure that leaves the same code in place, and return the error."""

    def placed():
        modules = {path.name: path.read_bytes() for path in tree.path.glob("torch/*.so")}
        return modules, (tree / ".git/nightly/receipt.json").read_bytes()

    before = placed()
    error = json.loads(tree.run("build", "--json", *flags, code=1, **options).stdout)["error"]
    assert placed() == before
    return error


def test_an_operator_from_the_edit_back_to_the_nightly(dev):
    (cached,) = dev.world.cache.glob(f"v1/wheels/torch-*{day(19):%Y%m%d}*/files/torch/_C.*.so")
    original = cached.read_bytes()
    edit(dev, OPERATOR, "0.0", "42.0")
    assert "run `nightly.py build`" in dev.run("status", "--check", code=1).stdout
    dev.run("build")
    assert (dev.python(SHOW_PDIST), states(dev)) == ("42.0", {"live": [OPERATOR]})
    assert (cached.read_bytes(), dev.git("status", "--porcelain")) == (original, f"M {OPERATOR}")
    dev.run("status", "--check")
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
    assert f"not compiled for {CAPABILITY}=default" in run_kernel(**other)
    assert states(dev, env=other) == {"stale": [KERNEL]}
    assert CAPABILITY in dev.run("build", env=other).stderr
    assert "RuntimeError: my kernel" in run_kernel(**other)
    (config,) = dev.path.glob(".git/nightly/build/*/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"machine": "another node"}))
    assert states(dev, env=other) == {"stale": [KERNEL]}


def test_new_files_and_their_headers_are_followed_even_back_in_time(dev):
    header = "aten/src/ATen/Word.h"
    write(dev.path, {header: '#define WORD "one"\n'})
    write(dev.path, {"aten/src/ATen/word.c": "#include <ATen/Word.h>\nconst char *word(void) { return WORD; }\n"})
    write(dev.path, {INFO: 'extern "C" const char *word();\n' + SOURCES[INFO].replace('"old"', "word()")})
    dev.run("build")
    assert dev.python(SHOW_INFO) == "one"
    edit(dev, header, "one", "two")
    os.utime(dev / header, (0, 0))
    assert dev.run("run", "--", "python", "-c", SHOW_INFO).stdout == "two\n"
    write(dev.path, {HEADER: "// A change\n"})
    assert "needs a full build" in dev.run("run", "--", "echo", "ran", code=1).stderr


def test_a_source_that_had_no_code_can_get_some(dev):
    write(dev.path, {EMPTY: 'const char *word() { return "moved"; }\n'})
    write(dev.path, {INFO: "const char *word();\n" + SOURCES[INFO].replace('"old"', "word()")})
    dev.run("build")
    assert dev.python(SHOW_INFO) == "moved"


def test_run_builds_after_a_first_build_that_failed(dev):
    (dev / ".git/nightly/build/options.json").unlink(missing_ok=True)
    edit(dev, INFO, '"old"', "typo")
    assert refusal(dev)["kind"] == "compile"
    edit(dev, INFO, "typo", '"new"')
    assert dev.run("run", "--", "python", "-c", SHOW_INFO).stdout == "new\n"


def test_a_hidden_function_can_be_called(dev):
    call = "std::to_string(torch::autograd::generated::details::_safe_size({5, 6, 7}, {1, 2}))"
    declaration = (
        "namespace torch::autograd::generated::details { long _safe_size(c10::IntArrayRef, c10::IntArrayRef); }\n"
    )
    write(dev.path, {INFO: "#include <c10/util/ArrayRef.h>\n" + declaration + SOURCES[INFO].replace('"old"', call)})
    dev.run("build")
    assert dev.python(SHOW_INFO) == "42"


def test_the_callers_of_a_hidden_function_are_compiled_with_it(dev):
    edit(dev, HELPER, "return 1", "return 7")
    dev.run("build")
    assert (dev.python("import torch; print(torch.__config__.show())"), states(dev)) == ("7", {"live": [HELPER]})
    assert dev.run("build").stdout.startswith("Already up to date.")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("#ifdef USE_ITT\n#endif\n", "Other.cpp calls a hidden function of it, and cannot be replaced: it depends on"),
        ("#error\n", "_safe_size is hidden in libtorch_cpu.so"),
    ],
    ids=["is refused", "does not compile"],
)
def test_a_caller_that_cannot_be_replaced_refuses_the_users_file(dev, text, reason):
    other = "aten/src/ATen/Other.cpp"
    write(dev.path, {".git/info/exclude": (dev / ".git/info/exclude").read_text() + f"/{other}\n"})
    write(dev.path, {other: text + SOURCES[CALLER].replace("show_config", "get_mkl_version")})
    edit(dev, HELPER, "return 1", "return 7")
    error = refusal(dev)
    write(dev.path, {other: None})
    assert (error["paths"], reason in error["message"]) == ([HELPER], True)


def test_a_flag_is_not_registered_twice(dev):
    edit(dev, FLAGS, ", 1,", ", 3,")
    dev.run("build")
    show = "import ctypes, torch; print(ctypes.c_int.in_dll(ctypes.CDLL(None), 'FLAGS_caffe2_log_level').value)"
    assert dev.python(show) == "3"


def test_an_extension_that_is_loaded_later_calls_the_new_code(dev, tmp_path):
    edit(dev, INFO, "old", "new")
    dev.run("build")
    source = "namespace at { std::string get_parallel_info(); }\n"
    source += 'extern "C" int first_letter() { return at::get_parallel_info()[0]; }\n'
    command = ["c++", "-shared", "-fPIC", "-include", "string", "-xc++", "-", "-o", tmp_path / "later.so"]
    subprocess.run([*command, f"-L{dev / 'torch/lib'}", "-ltorch_cpu"], input=source, text=True, check=True)
    assert dev.python(f"import ctypes, torch; print(chr(ctypes.CDLL('{tmp_path}/later.so').first_letter()))") == "n"


def test_a_failure_or_a_kill_leaves_the_last_code_in_place(dev):
    edit(dev, INFO, "old", "first")
    dev.run("build")
    edit(dev, INFO, '"first"', "no_such_name")
    error = refusal(dev)
    assert (error["kind"], f"{INFO}:4" in error["message"]) == ("compile", True)
    crash = "#include <cstdlib>\nstatic int crash = (std::abort(), 0);\n"
    write(dev.path, {INFO: SOURCES[INFO], "aten/src/ATen/Crash.cpp": crash})
    assert refusal(dev)["kind"] == "import"
    write(dev.path, {INFO: SOURCES[INFO].replace("old", "second"), "aten/src/ATen/Crash.cpp": None})
    for step in (7, 10, 13):  # among the renames, and at the import check
        dev.run("build", code=-signal.SIGKILL, **signalled("SIGKILL", step))
        dev.run("build", "--compile-commands")  # which recovers, and compiles nothing
        assert dev.python(SHOW_INFO) == "first"


REFUSED_BY_SYMBOLS = {
    FORMULA: (
        "namespace at { class Tensor; } namespace c10 { class Scalar; }\n"
        "namespace at { class Tensor { void* impl; }; }\n"
        "namespace torch::autograd::generated::details {\n"
        "at::Tensor pow_backward(at::Tensor grad, const at::Tensor&, const c10::Scalar&) { return grad; } }\n",
        "pow_backward is hidden in libtorch_cpu.so",
    ),
    OPERATOR: (
        "namespace at { class Tensor; namespace native { void pdist(const Tensor&, double, int) {} } }\n",
        "it no longer defines at::native::pdist",
    ),
    UNUSED: ("int not_in_the_libraries() { return 1; }\n", "it defines nothing that the libraries export"),
    TEMPLATE: (ONE_INSTANCE, "it no longer instantiates c10::SmallVectorBase<unsigned int>"),
    DECLARING: ("void helper(int);\nvoid helper(long) {}\nvoid caller() { helper(1); }\n", "helper as your sources"),
    REGISTERING: ("// It no longer registers anything\n", "at start-up, which would happen twice"),
    INFO: (
        SOURCES[INFO] + "namespace at { void init_num_threads(); static int once = (init_num_threads(), 0); }\n",
        "at start-up, which would happen twice (that code uses at::init_num_threads",
    ),
    "c10/util/Exception.cpp": (
        '#include <string>\nstd::string FLAGS_caffe2_log_level = std::to_string(1) + "";\n',
        "at start-up, which would happen twice (that code uses FLAGS_caffe2_log_level",
    ),
    INCLUDED: ("// A change\n", "aten/src/ATen/Including.cpp includes it"),
    "aten/src/ATen/New.cpp": ("void nowhere(); void user() { nowhere(); }\n", "it uses nowhere, which the libraries"),
    "aten/src/ATen/Optional.cpp": ("#ifdef USE_ITT\n#endif\n", "it depends on USE_ITT"),
}
REFUSED_BY_PATHS = {
    HEADER: ("// A change\n", "it is a header"),
    "aten/src/ATen/native/native_functions.yaml": ("# A change\n", "it is not a .cpp, .c or .cu file"),
    "aten/src/ATen/native/cuda/Distance.cu": ("// A change\n", "this build has no libtorch_cuda.so"),
    "aten/src/ATen/native/mps/Distance.cpp": ("// A change\n", "only CPU and CUDA sources"),
    FORMULA: (None, "it was deleted"),
}


@pytest.mark.parametrize("edits", [REFUSED_BY_SYMBOLS, REFUSED_BY_PATHS], ids=["symbols", "paths"])
def test_what_cannot_take_effect_is_refused_with_the_reason(dev, edits):
    write(dev.path, {path: text for path, (text, _) in edits.items()})
    error = refusal(dev)
    assert (error["kind"], error["paths"]) == ("needs-full-build", sorted(edits)), error["message"]
    reasons = dict(line.strip().split(": ", 1) for line in error["message"].split("\n") if line.startswith("  "))
    assert {path: reasons[path] for path, (_, reason) in edits.items() if reason not in reasons[path]} == {}
    assert states(dev) == {"unbuildable": sorted(edits)}


def test_a_source_is_compiled_against_an_edited_header_before_the_refusal(dev):
    write(dev.path, {HEADER: "#error from my header\n", INFO: "#include <ATen/native/Private.h>\n" + SOURCES[INFO]})
    assert "#error from my header" in refusal(dev)["message"]
    write(dev.path, {HEADER: "// A change\n"})
    assert f"no errors in compiling {INFO}" in refusal(dev)["message"]


def test_a_stripped_library_is_refused(dev):
    library = dev / "torch/lib/libc10.so"
    subprocess.run(["strip", library, "-o", f"{library}.new"], check=True)
    library.rename(f"{library}.old")
    os.rename(f"{library}.new", library)
    tables = list(dev.path.glob(".git/nightly/build/*/libc10.so.symbols.txt"))
    write(dev.path, {"c10/util/Exception.cpp": "int FLAGS_caffe2_log_level = 1;\n", **dict.fromkeys(tables)})
    message = refusal(dev)["message"]
    os.replace(f"{library}.old", library)
    write(dev.path, dict.fromkeys(dev.path.glob(".git/nightly/build/*/libc10.so.symbols.txt")))
    assert "libc10.so is stripped" in message


def test_a_pull_requests_base_leaves_out_other_peoples_changes(dev):
    dev.commit({HEADER: "// Theirs\n", FORMULA: REFUSED_BY_SYMBOLS[FORMULA][0]})
    dev.commit({INFO: SOURCES[INFO].replace("old", "mine")})
    assert refusal(dev)["paths"] == [HEADER, FORMULA]
    dev.run("build", "--base", "HEAD^")
    dev.run("status", "--check", "--base", "HEAD^")
    assert dev.python(SHOW_INFO) == "mine"
    edit(dev, INFO, "mine", "later")
    assert dev.run("run", "--", "python", "-c", SHOW_INFO).stdout == "later\n"
    write(dev.path, {INFO: "#include <ATen/native/Private.h>\n" + SOURCES[INFO]})
    assert f"it includes {HEADER}, which others have changed" in refusal(dev, "--base", "HEAD^")["message"]


def test_files_that_others_have_added_since_the_build_are_refused(dev):
    source, header = "aten/src/ATen/Theirs.cpp", "aten/src/ATen/Theirs.h"
    dev.commit({source: "int theirs() { return 1; }\n", header: ""})
    before = dev.git("rev-parse", "origin/main")
    dev.git("update-ref", "refs/remotes/origin/main", "HEAD")
    write(dev.path, {source: "int theirs() { return 2; }\n", header: "// Mine\n"})
    error = refusal(dev)
    dev.git("update-ref", "refs/remotes/origin/main", before)
    assert error["paths"] == [source, header]
    assert f"{source}: others have added it since the build" in error["message"]


def test_cxx_ccache_and_debug(dev, tmp_path):
    for name, program in (("ccache", ""), ("my-c++", "c++")):
        write(tmp_path, {name: f'#!/bin/sh\necho {name} "$@" >> {tmp_path}/calls\nexec {program} "$@"\n'})
        (tmp_path / name).chmod(0o755)
    edit(dev, INFO, "old", "new")
    assert "needs no-such-c++" in refusal(dev, env={"CXX": "no-such-c++"})["message"]
    dev.run("build", "--debug", env={"PATH": f"{tmp_path}:{dev.world.env['PATH']}", "CXX": "my-c++ -pipe"})
    call = (tmp_path / "calls").read_text().split("\n")[0]
    assert call.startswith(f"ccache {tmp_path}/my-c++ -pipe ")
    assert "-O0 -g -c" in call


def test_compile_commands_never_replace_the_users(dev):
    dev.run("build", "--compile-commands")
    entries = {entry["file"]: entry for entry in json.loads((dev / "compile_commands.json").read_text())}
    subprocess.run([*entries[str(dev / KERNEL)]["arguments"], "-fsyntax-only"], check=True)
    assert dev.git("status", "--porcelain") == ""
    write(dev.path, {"compile_commands.json": "[]"})
    assert "is yours" in refusal(dev, "--compile-commands")["message"]
    write(dev.path, {"compile_commands.json": None})


def test_sync_keeps_the_code_and_another_build_and_clean_drop_it(upstream_with_sources):
    upstream = upstream_with_sources
    tree = upstream.world.clone(upstream, "second")
    tree.run("checkout", "-b", "work", "--no-verify")
    tree.run("hooks", "install")
    tree.commit({INFO: SOURCES[INFO].replace("old", "mine")})
    tree.run("build")
    tree.run("build", "--compile-commands")
    tree.run("sync")
    assert tree.python(SHOW_INFO) == "mine"
    switch = subprocess.run(
        ["git", "switch", "main"], cwd=tree.path, env=tree.world.env, capture_output=True, text=True
    )
    assert f"your changes to {INFO} are not compiled yet: run `nightly.py build`" in switch.stderr
    tree.git("switch", "work")
    upstream.publish(20)
    assert "run `nightly.py build`" in tree.run("pull", "--no-verify").stderr
    upstream.world.unlist(f"{day(20):%Y%m%d}")
    assert "ATen/Parallel" in tree.python(SHOW_INFO)
    assert tree.run("run", "--", "python", "-c", SHOW_INFO).stdout == "mine\n"
    tree.run("clean")
    left = [
        *tree.path.glob("torch/*.so"),
        *tree.path.glob("compile_commands.json"),
        *tree.path.glob(".git/nightly/build"),
    ]
    assert left == []
