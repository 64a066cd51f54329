"""The old code of a replaced file never runs, and none of its variables exists twice."""

import subprocess

import pytest

from standins.native import API, BINDING, FORMULA, HEADER, KERNEL, LATE, STATE, compiled_files, edit, publish, values
from standins.world import write

pytestmark = pytest.mark.linux
EVERYTHING = ("formula", "calls", "limit", "depth", "started", "own_started", "same_address", "kernel")
UNCHANGED = [8, 11, 7, 6, 123, 0, 1, 100]


def failure_of(tree, code, **options):
    done = tree.program("python", "-c", code, check=False, **options)
    assert done.returncode
    return done.stderr


@pytest.mark.parametrize("flags", [pytest.param([], marks=pytest.mark.fast), ["--debug"]])
def test_a_comment_changes_nothing_whichever_files_are_replaced(dev, flags):
    assert values(dev, *EVERYTHING) == UNCHANGED
    for paths in ([FORMULA], [API, BINDING], [LATE, KERNEL]):
        write(dev.path, {path: (dev / path).read_text() + "// A comment\n" for path in paths})
        dev.run("build", *flags)
        assert values(dev, *EVERYTHING) == UNCHANGED


def test_hidden_functions_variables_and_start_up_code_follow_the_edit(dev):
    for old, new in [
        ("- 1", "+ 100"),
        ("calls = 10", "calls = 20"),
        ("limit = 7", "limit = 9"),
        ("start(2)", "start(8)"),
    ]:
        edit(dev, FORMULA, old, new)
    edit(dev, FORMULA, "return depth", "return depth + 1")
    dev.run("build")
    assert values(dev, *EVERYTHING) == [109, 21, 9, 7, 183, 0, 1, 100]
    assert (dev / "torch/lib/libtorch_cpu.so").read_bytes() == compiled_files()["torch/lib/libtorch_cpu.so"]


def test_what_a_header_declares_hidden_is_shared_all_the_same(dev_with):
    hidden = '__attribute__((visibility("hidden")))'
    declarations = f"{hidden} long next_id();\n{hidden} inline long& last_id() {{ static long id; return id; }}\n"
    definition = "long next_id() { return ++last_id(); }\n"
    use = "EXPORT long get_id() { next_id(); return last_id() + 10; }\n"
    dev = dev_with({STATE: declarations, FORMULA: definition, API: use})
    edit(dev, API, "last_id() + 10", "last_id() + 20")
    dev.run("build")
    assert values(dev, "id", "id") == [21, 22]


def test_the_hidden_state_of_nvtx_blocks_nothing(dev_with):
    state = "__attribute__((weak)) long nvtxGlobals_v3 = 1, InitializeInjectionNvtx2_fnptr;"
    dev = dev_with({STATE: f"#pragma GCC visibility push(hidden)\n{state}\n#pragma GCC visibility pop\n"})
    edit(dev, FORMULA, "- 1", "+ 100")
    dev.run("build")
    assert values(dev, "formula") == [109]


def test_start_up_code_may_come_and_go(dev):
    edit(dev, FORMULA, "static Start start(2);", "")
    edit(dev, BINDING, "EXPORT long setting;", "EXPORT long setting;\nstatic Start start(5);")
    dev.run("build")
    assert values(dev, "started", "own_started") == [13, 5]


def test_an_exported_variable_is_one_for_all_libraries_and_for_later_extensions(dev, tmp_path):
    edit(dev, API, "setting = 4", "setting = 5")
    dev.run("build")
    source = "extern long setting; long get(void) { return setting; }"
    command = [
        "cc",
        "-shared",
        "-fPIC",
        "-xc",
        "-",
        "-o",
        tmp_path / "later.so",
        f"-L{dev / 'torch/lib'}",
        "-ltorch_cpu",
    ]
    subprocess.run(command, input=source, text=True, check=True)
    later = dev.python(f"import ctypes, torch; print(ctypes.CDLL('{tmp_path}/later.so').get())")
    assert (values(dev, "setting"), later) == ([5], "5")


def test_a_removed_function_stops_the_process_and_is_named(dev):
    edit(dev, FORMULA, "long count_call() { return ++calls; }", "")
    dev.run("build")
    said = failure_of(dev, "import torch; torch.get('calls')")
    assert "old code for count_call was called" in said
    assert "change its callers too" in said


def test_an_old_static_function_traps(dev):
    symbols = subprocess.check_output(["nm", dev / "torch/lib/libtorch_cpu.so"], text=True).split()
    offset = int(symbols[symbols.index("_ZL6helperl") - 2], 16) - int(symbols[symbols.index("get_late") - 2], 16)
    address = f"ctypes.cast(ctypes.CDLL(torch._C.__file__).get_late, ctypes.c_void_p).value + {offset}"
    call = f"import ctypes, torch; print(ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_long)({address})(2))"
    assert dev.python(call) == "9"
    edit(dev, FORMULA, "- 1", "+ 100")
    dev.run("build")
    assert "old code for helper was called" in failure_of(dev, call)


@pytest.mark.parametrize(
    ("path", "old", "new", "reason"),
    [
        (FORMULA, "thread_local long depth;", "thread_local long depth = 1;", "depth in"),
        (STATE, "static long digits; return digits;", "static long digits[2]; return *digits;", "has grown"),
        (STATE, "inline long&", "#pragma GCC visibility push(hidden)\ninline long&", "is declared hidden"),
        (FORMULA, "long formula(long x) { return helper(x) - 1; }", "", "is no longer defined"),
    ],
)
def test_what_cannot_be_shared_with_the_old_code_is_refused(dev, path, old, new, reason):
    edit(dev, path, old, new)
    assert reason in dev.refuses("build")


def test_a_kernel_and_another_cpu_capability(dev):
    other = {"ATEN_CPU_CAPABILITY": "default"}
    edit(dev, KERNEL, "100", "200")
    dev.run("build")
    assert values(dev, "kernel") == [200]
    assert "ImportError: your C++ edits cannot take effect: your CPU kernels" in failure_of(
        dev, "import torch", env=other
    )
    assert KERNEL in dev.run("status", "--check", env=other, code=1).stdout
    dev.run("build", env=other)
    assert values(dev, "kernel", env=other) == values(dev, "kernel") == [200]


def test_the_import_fails_if_the_library_was_loaded_earlier_or_is_another(dev, tmp_path):
    edit(dev, FORMULA, "- 1", "+ 100")
    dev.run("build")
    library = dev / "torch/lib/libtorch_cpu.so"
    assert "was loaded earlier" in failure_of(dev, f"import ctypes; ctypes.CDLL('{library}'); import torch")
    write(tmp_path, {library.name: library.read_bytes()})
    assert "than the build's was loaded" in failure_of(dev, "import torch", env={"LD_LIBRARY_PATH": str(tmp_path)})


def test_the_import_fails_where_code_may_not_be_written(dev, tmp_path):
    edit(dev, FORMULA, "- 1", "+ 100")
    dev.run("build")
    forbidding = """#include <errno.h>
#include <sys/syscall.h>
long syscall(long, ...);
int mprotect(void *at, long size, int mode) {
  return (mode & 6) == 6 ? (errno = EACCES, -1) : syscall(SYS_mprotect, at, size, mode);
}
"""
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "no.so"], input=forbidding, text=True, check=True
    )
    assert "forbids writing to code" in failure_of(dev, "import torch", env={"LD_PRELOAD": str(tmp_path / "no.so")})


@pytest.mark.parametrize("flag", ["-s", "-Wl,-Bsymbolic"])
def test_a_library_that_cannot_be_patched_is_refused(clone, upstream, flag):
    publish(upstream, 19, flag)
    clone.run("checkout", "--no-verify")
    edit(clone, FORMULA, "- 1", "+ 100")
    assert "libtorch_cpu.so is stripped, or is linked so that" in clone.refuses("build")


def test_a_source_is_told_from_a_namesake_that_has_more_of_its_headers(dev_with):
    helpers = "static inline long twice(long x) { return 2 * x; }\nstatic inline long half(long x) { return x / 2; }\n"
    user = "EXPORT long get_two() { return twice(half(2)); }\n"
    dev = dev_with({STATE: helpers, FORMULA: "long (*steps[])(long) = {twice, half};\n", LATE: user})
    edit(dev, LATE, "1 *", "2 *")
    dev.run("build")
    assert values(dev, "started", "late") == [123, 2]


def test_a_source_of_no_library_does_not_take_its_namesakes_place(dev_with):
    other = "aten/src/ATen/other/Api.cpp"
    dev = dev_with({other: "#include <ATen/State.h>\nstatic Start other(9);\n"})
    edit(dev, other, "9", "8")
    assert "cannot be told from its namesakes" in dev.refuses("build")


def test_functions_that_the_compiler_has_folded_cannot_part(dev_with):
    functions = "".join(f"long Op::{name}(long x) {{ return x * x * x + x / 3; }}\n" for name in "ab")
    dev = dev_with({HEADER: "struct Op { virtual long a(long), b(long); };\n", FORMULA: functions})
    edit(dev, FORMULA, "Op::a(long x) { return", "Op::a(long x) { return 100 +")
    assert "shares its code with another function" in dev.refuses("build")


def test_an_inline_functions_thread_local_keeps_its_first_value_or_is_refused(dev_with):
    level = "inline long& level() { static thread_local long value = 1; return value; }\n"
    dev = dev_with({HEADER: level, API: "EXPORT long get_level() { return level()++; }\n"})
    edit(dev, API, "level()++", "10 + level()++")
    dev.run("build")
    assert values(dev, "level", "level") == [11, 12]
    edit(dev, HEADER, "value = 1;", "value = 2;")
    assert "its first value cannot change" in dev.run("build", code=1).stderr


def test_a_variable_that_becomes_static_is_refused(dev_with):
    dev = dev_with({FORMULA: "int hits;\n", API: "extern int hits;\nEXPORT long get_hits() { return hits; }\n"})
    edit(dev, FORMULA, "int hits;", "static long hits;")
    assert "hits in aten/src/ATen/Formula.cpp is no longer defined" in dev.refuses("build")


def test_an_edit_to_another_files_header_does_not_excuse_a_dropped_variable(dev_with):
    user = '#include "Inductor.h"\nextern int hits;\nEXPORT long get_hits() { return hits + OTHER; }\n'
    dev = dev_with({FORMULA: "int hits;\n", API: user, "aten/src/ATen/Inductor.h": "#define OTHER 1\n"})
    edit(dev, FORMULA, "int hits;", "static long hits;")
    edit(dev, "aten/src/ATen/Inductor.h", "OTHER 1", "OTHER 2")
    assert "hits in aten/src/ATen/Formula.cpp is no longer defined" in dev.refuses("build")


def test_a_variable_can_go_with_its_declaration(dev_with):
    dev = dev_with(
        {HEADER: "extern int hits;\n", FORMULA: "int hits = 1;\n", API: "EXPORT long get_hits() { return hits; }\n"}
    )
    edit(dev, HEADER, "extern int hits;", "constexpr int hits = 7;")
    edit(dev, FORMULA, "int hits = 1;", "")
    dev.run("build")
    assert values(dev, "hits") == [7]


def test_a_library_that_gold_has_linked(clone, upstream):
    publish(upstream, 19, "-fuse-ld=gold")
    clone.run("checkout", "--no-verify")
    edit(clone, FORMULA, "- 1", "+ 1")
    clone.run("build")
    assert values(clone, *EVERYTHING) == [UNCHANGED[0] + 2, *UNCHANGED[1:]]


def test_debug_code_may_name_what_the_optimiser_has_dropped(dev_with):
    dead = "extern long nowhere;\nstatic long pick(bool far) { return far ? nowhere : 5; }\n"
    dev = dev_with({LATE: dead + "EXPORT long get_near() { return pick(false); }\n"})
    edit(dev, LATE, ": 5", ": 6")
    dev.run("build", "--debug")
    assert values(dev, "near") == [6]


def test_a_headers_destructor_is_not_taken_for_the_sources_own(dev_with):
    header = "struct Doubler { long& value; ~Doubler() { value *= 2; } };\n"
    use = "#include <ATen/Formula.h>\nEXPORT __attribute__((optimize(0))) long get_doubled() {\n"
    use += "  long x = 4; Doubler{x}; return x;\n}\n"
    dev = dev_with({HEADER: header, FORMULA: "void double_it(long& x) { Doubler{x}; }\n", LATE: use})
    edit(dev, FORMULA, "- 1", "+ 100")
    dev.run("build")
    assert values(dev, "formula", "doubled") == [109, 8]


@pytest.mark.parametrize("flags", [[], ["--debug"]])
def test_a_headers_function_keeps_no_inlined_copy_of_the_old_code(dev_with, flags):
    """Only the library's copy of `Scale::~Scale` is called, and that copy is from the edited file."""
    header = """long factor(long);
static inline long twice(long x) { return 2 * factor(x); }
struct Scale { long& value; __attribute__((noinline)) ~Scale() { value = twice(value); } };
"""
    definition = "long factor(long x) { return x * 3; }\nvoid scale(long& x) { Scale{x}; }\n"
    use = "#include <ATen/Formula.h>\nEXPORT long get_scaled() { long x = is_late; Scale{x}; return x; }\n"
    dev = dev_with({HEADER: header, FORMULA: definition, LATE: use})
    assert values(dev, "scaled") == [6]
    edit(dev, FORMULA, "x * 3", "x * 5")
    dev.run("build", *flags)
    assert values(dev, "scaled") == [10]


def test_such_a_copy_traps_if_the_edit_has_none_to_put_in_its_place(dev_with):
    header = "long factor(long);\n__attribute__((noinline)) inline long twice(long x) { return 2 * factor(x); }\n"
    definition = "long factor(long x) { return x * 3; }\nlong scale(long x) { return twice(x); }\n"
    use = "#include <ATen/Formula.h>\nEXPORT long get_scaled() { return twice(is_late); }\n"
    dev = dev_with({HEADER: header, FORMULA: definition, LATE: use})
    edit(dev, FORMULA, "return twice(x)", "return x")
    dev.run("build")
    assert "old code for twice was called" in failure_of(dev, "import torch; torch.get('scaled')")
