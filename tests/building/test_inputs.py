"""Which files are compiled, from which headers, and with which macros."""

import json
import os
import subprocess

import pytest

from standins.native import API, FORMULA, GENERATED, GENERATOR, HEADER, LATE, QNNPACK, TABLE, edit, publish, values
from standins.world import LAUNCHER, TOOL, write

pytestmark = pytest.mark.linux
GET_WORD = "EXPORT long get_word() { return WORD; }\n"


def test_a_header_replaces_all_that_include_it_and_extensions_see_it(dev):
    edit(dev, HEADER, "long value = 3;", "long first = 1; long value = 30;")
    assert f"Compiling 2 files: {API}, {FORMULA}" in dev.run("build").stderr
    assert (values(dev, "box"), dev.status()["native_live"]) == ([30], [HEADER])
    assert "long first" in (dev / "torch/include/ATen/Formula.h").read_text()
    dev.run("status", "--check")


def test_too_many_files_are_refused_with_the_count_and_the_ways_on(dev):
    edit(dev, HEADER, "= 3", "= 30")
    said = dev.run("build", "--max-files", "1", code=1).stderr
    assert "2 files would have to be compiled" in said
    assert "`nightly.py run --no-build`" in said
    dev.run(*said.split("`")[1].split()[1:])
    assert values(dev, "box") == [30]


def test_a_header_that_the_gpu_submodules_include_is_refused_and_the_reason_is_said_once(clone, upstream):
    publish(
        upstream,
        19,
        more=(("aten/src/ATen/ATen.h", "#include <ATen/Formula.h>\n#include <ATen/State.h>\n"),),
        variant="cu126",
    )
    clone.run("checkout", "--cuda", "--no-verify")
    for header in (HEADER, "aten/src/ATen/State.h"):
        write(clone.path, {header: (clone / header).read_text() + "// A change\n"})
    said = clone.run("build", code=1).stderr
    assert f"{HEADER}, aten/src/ATen/State.h: submodules in the GPU libraries include aten/src/ATen/ATen.h" in said
    assert said.count("`nightly.py run --no-build`") == 1


def test_a_companion_that_has_the_old_header_is_named(world, dev):
    dev.install(world.release("torchvision", "1"))
    edit(dev, HEADER, "= 3", "= 30")
    assert f"torchvision in the venv was compiled against the old {HEADER}" in dev.run("build").stderr


def test_generated_sources_follow_their_input(dev):
    write(dev.path, {TABLE: "6\n"})
    assert f"Compiling 1 file: {GENERATED}.cpp" in dev.run("build").stderr
    assert (values(dev, "generated"), dev.git("status", "--porcelain")) == ([6], f"M {TABLE}")


def test_a_generator_that_does_not_give_the_wheels_headers_is_refused(clone, upstream):
    publish(upstream, 19, **{f"torch/include/{GENERATED}.h": "int generated();"})
    clone.run("checkout", "--no-verify")
    write(clone.path, {TABLE: "6\n"})
    assert "Functions.h comes out otherwise" in clone.refuses("build")


def test_what_is_in_no_library_blocks_nothing_and_is_named_once(dev):
    evident = [
        "aten/src/ATen/native/cuda/A.cu",
        "aten/src/ATen/native/mps/A.mm",
        "c10/test/A.cpp",
        "build_variables.bzl",
    ]
    found_out = ["aten/src/ATen/Inductor.h", "aten/src/ATen/NotListed.cpp", GENERATOR]
    write(dev.path, dict.fromkeys([*evident, *found_out[:2]], "// A change\n"))
    edit(dev, GENERATOR, "import pathlib", "import pathlib  # A comment")
    assert "no library of this build depends on your changes to" in dev.run("run", "--", "true").stderr
    assert (dev.run("run", "--", "true").stderr, dev.status()["native_unused"]) == ("", sorted(evident + found_out))
    edit(dev, FORMULA, "- 1", "+ 100")
    dev.run("build")
    assert values(dev, "formula") == [109]
    dev.run("status", "--check")


def test_new_files_and_their_headers_are_followed_even_back_in_time(dev):
    header = "aten/src/ATen/Word.h"
    write(dev.path, {header: "#define WORD 5\n"})
    write(dev.path, {"aten/src/ATen/word.c": "#include <ATen/Word.h>\nlong word(void) { return WORD; }\n"})
    edit(dev, LATE, "EXPORT long get_late() { return 1", "EXPORT long word();\nEXPORT long get_late() { return word()")
    dev.run("build")
    edit(dev, header, "5", "6")
    os.utime(dev / header, (0, 0))
    assert values(dev, "late") == [5]
    dev.run("build")
    assert values(dev, "late") == [6]


def test_other_peoples_newer_headers_stay_out(dev):
    edit(dev, HEADER, "long value = 3;", "long theirs = 1; long value = 3;")
    dev.commit({"aten/src/ATen/Theirs.cpp": "", HEADER: (dev / HEADER).read_text()})
    edit(dev, FORMULA, "return box.value", "return box.value + 1")
    dev.git("commit", "--all", "-m", "Mine")
    dev.run("build", "--base", "HEAD^")
    dev.run("status", "--check", "--base", "HEAD^")
    assert values(dev, "box") == [4]
    edit(dev, FORMULA, "value + 1", "value + 2")
    assert dev.run("run", "--", "python", "-c", "import torch; print(torch.get('box'))").stdout == "5\n"
    write(dev.path, {"aten/src/ATen/Theirs.cpp": "// Built upon\n"})
    assert "others have added it since the build" in dev.refuses("build", "--base", "HEAD^")


@pytest.mark.parametrize(
    ("path", "macro", "is_refused"),
    [
        (FORMULA, "SUPPORTS_NAMES", True),
        (HEADER, "SUPPORTS_NAMES", True),
        (API, "ONLY_API", True),
        (FORMULA, "ONLY_API", False),
        (FORMULA, "ONLY_THERE", False),
    ],
)
def test_a_macro_that_cmake_may_have_set_for_the_file_is_refused(dev, path, macro, is_refused):
    write(dev.path, {path: (dev / path).read_text() + f"#if 0 || \\\n defined({macro})\n#endif\n"})
    assert (f"depends on {macro}" in dev.run("build", code=int(is_refused)).stderr) == is_refused
    dev.run("build", env={"CXX": f"c++ -U{macro}"})


@pytest.mark.parametrize(
    ("header", "remedy"),
    [
        ("fbgemm/Fbgemm.h", "`git submodule update --init --recursive --depth=1 third_party/fbgemm`"),
        ("mkl_dfti.h", "`nightly.py sync --with mkl-include`"),
    ],
)
def test_a_missing_header_comes_with_the_command_that_gets_it(dev, header, remedy):
    write(dev.path, {FORMULA: f"#include <{header}>\n"})
    assert remedy in dev.refuses("build")


def test_compile_commands_compile_and_never_replace_the_users(dev):
    dev.run("build", "--compile-commands")
    entries = json.loads((dev / "compile_commands.json").read_text())
    assert (len(entries), dev.git("status", "--porcelain")) == (5, "")
    for entry in entries:
        subprocess.run([*entry["arguments"], "-fsyntax-only"], check=True)
    write(dev.path, {"compile_commands.json": "[]"})
    assert "is yours" in dev.refuses("build", "--compile-commands")


def test_an_earlier_formula_comes_back_after_a_build_without_it(dev):
    for number in (6, 7):
        write(dev.path, {TABLE: f"{number}\n"})
        dev.run("build")
    dev.git("checkout", TABLE)
    edit(dev, FORMULA, "- 1", "+ 100")
    dev.run("build")
    write(dev.path, {TABLE: "6\n"})
    dev.run("build")
    assert values(dev, "generated") == [6]


def test_the_limit_does_not_count_the_users_own_sources(dev):
    edit(dev, FORMULA, "- 1", "+ 100")
    write(dev.path, {f"aten/src/ATen/New{n}.c": "" for n in range(4)})
    dev.run("build", "--max-files=1")
    assert values(dev, "formula") == [109]


def test_a_header_that_only_generated_code_includes_by_a_computed_name(dev_with):
    word = "aten/src/ATen/add.h"
    source = "#include <ATen/%s.h>\nlong generated() { return WORD; }"
    script = f"pathlib.Path('{GENERATED}.cpp').write_text({source!r} % 'add')\n"
    dev = dev_with({word: "#define WORD 5\n", GENERATOR: script})
    edit(dev, word, "5", "6")
    dev.run("build")
    assert values(dev, "generated") == [6]


def test_a_source_that_another_includes_is_live_and_can_be_reverted(dev_with):
    part = "aten/src/ATen/Part.cpp"
    dev = dev_with({part: "EXPORT long get_part() { return 1; }\n", API: '#include "Part.cpp"\n'})
    edit(dev, part, "1", "2")
    dev.run("build")
    assert values(dev, "part") == [2]
    dev.git("checkout", part)
    dev.run("run", "--", "true")
    dev.run("status", "--check")
    assert values(dev, "part") == [1]


@pytest.mark.parametrize(
    ("header", "name"),
    [
        ("torch/csrc/distributed/Word.h", "distributed/Word.h"),
        (f"{QNNPACK}/include/word.h", "word.h"),
        (f"{QNNPACK}/src/qnnpack/word.h", "qnnpack/word.h"),
    ],
)
def test_a_header_on_one_of_cmakes_search_paths_is_found_and_followed(dev_with, header, name):
    dev = dev_with({header: "#define WORD 5\n", LATE: f"#include <{name}>\n{GET_WORD}"})
    edit(dev, header, "5", "6")
    dev.run("build")
    assert values(dev, "word") == [6]


def test_a_generated_header_that_the_wheel_lacks_is_made_for_an_edited_source(dev_with):
    header = "torch/csrc/lazy/generated/LazyIr.h"
    script = f"\npathlib.Path('{header}').parent.mkdir(parents=True, exist_ok=True)\n"
    script += f"pathlib.Path('{header}').write_text('#define WORD 5')\n"
    dev = dev_with({GENERATOR: script, LATE: f"#include <{header}>\n{GET_WORD}"})
    edit(dev, LATE, "WORD", "WORD + 1")
    dev.run("build")
    assert values(dev, "word") == [6]
    dev.run("build", "--compile-commands")
    (entry,) = [one for one in json.loads((dev / "compile_commands.json").read_text()) if one["file"].endswith(LATE)]
    subprocess.run([*entry["arguments"], "-fsyntax-only"], check=True)


def test_numpys_headers_are_those_of_the_venv(dev):
    edit(
        dev, LATE, "EXPORT long get_late() { return 1", "#include <numpy/word.h>\nEXPORT long get_late() { return WORD"
    )
    assert "`nightly.py sync --with numpy`" in dev.refuses("build")
    write(dev.site, {"numpy/_core/include/numpy/word.h": "#define WORD 5\n"})
    dev.run("build")
    assert values(dev, "late") == [5]


def test_a_later_release_reads_the_builds_macros_again(world, dev):
    edit(dev, LATE, "return 1 *", "return HAVE_MMAP *")
    dev.run("build")
    write(world.root, {"nightly.py": TOOL.read_text(encoding="utf-8").replace('"HAVE_MMAP ', '"HAVE_MMAP=5 ')})
    edit(dev, LATE, "HAVE_MMAP *", "HAVE_MMAP * 2 *")
    dev.run("build", launcher=(LAUNCHER[0], world.root / "nightly.py"))
    assert values(dev, "late") == [10]
