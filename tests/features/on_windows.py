"""What nightly.py does only on Windows. `test_wine.py` has Windows' Python run this, in an empty folder."""

import os
import sys
from pathlib import Path

import nightly

HERE = Path.cwd()


def long_paths_are_linked_walked_and_removed():
    deep = "/".join(["folder" * 10] * 5) + "/file"
    (HERE / "source").write_text("content")
    nightly.link_or_copy(nightly.join(HERE, "source"), nightly.join(HERE, f"deep/{deep}"))
    assert list(nightly.walk(HERE / "deep")) == [deep]
    assert os.stat(HERE / "source").st_nlink == 2
    assert "/" not in nightly.join(nightly.join(HERE, "deep"), deep)
    os.chmod(nightly.join(HERE, f"deep/{deep}"), 0o444)
    nightly.remove(HERE / "deep")
    assert not (HERE / "deep").exists()


def a_lock_has_one_holder():
    with nightly.Lock(HERE / "lock") as one, nightly.Lock(HERE / "lock") as other:
        assert (one.try_acquire(), other.try_acquire()) == (True, False)


def a_child_may_print_in_any_code_page():
    output = nightly.run_child([sys.executable, "-c", r"import os; os.write(1, b'12 \xb5s'); os.write(2, b'\xfc')"])
    assert nightly.encode_exactly(output.text) == b"12 \xb5s"
    assert "12 " in output.tail


def a_terminated_child_is_known_to_have_left_its_locks():
    output = nightly.run_child([sys.executable, "-c", "import time; time.sleep(60)"], timeout=0.5)
    assert (output.code, len(nightly.killed_children)) == (None, 1)


def pips_config_is_in_the_code_page():
    (HERE / "pip.ini").write_text("[global]\nfind-links = C:\\Jürgen\n")
    assert nightly._read_pip_config(HERE / "pip.ini")["global"]["find-links"] == "C:\\Jürgen"


def a_share_keeps_its_server():
    share = Path(r"\\server\share\my mirror")
    (share / "cpu/torch").mkdir(parents=True)
    (share / "cpu/torch/index.html").write_text('<a href="../torch-1.0-py3-none-any.whl">')
    (share / "cpu/torch-1.0-py3-none-any.whl").write_text("wheel")
    http = nightly.Http(nightly.PipSettings({}), offline=False)
    (link,) = http.links(nightly.as_url(str(share)), "cpu", "torch")
    assert nightly.path_of(link) == share / "cpu/torch-1.0-py3-none-any.whl"
    with http.open(link) as response:
        assert response.read() == b"wheel"


def the_running_python_is_found_by_its_version():
    options = nightly._parse_arguments(["sync", "--python", f"3.{sys.version_info.minor}"])
    assert options.interpreter == sys.executable


def the_hint_to_activate_serves_both_shells():
    hint = nightly.Venv(HERE / "my venv").activation_command()
    assert f"& '{HERE}\\my venv\\Scripts\\Activate.ps1'" in hint
    assert f'"{HERE}\\my venv\\Scripts\\activate.bat"' in hint


CHECKS = (
    long_paths_are_linked_walked_and_removed,
    a_lock_has_one_holder,
    a_child_may_print_in_any_code_page,
    a_terminated_child_is_known_to_have_left_its_locks,
    pips_config_is_in_the_code_page,
    a_share_keeps_its_server,
    the_running_python_is_found_by_its_version,
    the_hint_to_activate_serves_both_shells,
)

with nightly.borrowing_from_pip():
    for check in CHECKS:
        check()
print("passed")
