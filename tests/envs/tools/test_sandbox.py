"""The Python tool keeps model-written code away from files, sockets and the machine's resources."""

import socket
from pathlib import Path

import psutil
import pytest

from turngym.envs import Python, UsageError


@pytest.fixture
def python(bubblewrap):
    return Python()


@pytest.mark.parametrize(
    ("code", "output"),
    [
        ("print('é', 6 * 7)", "é 42"),
        ("x = 2\nx ** 10", "1024"),
        ("x = 1", "[no output]"),
        ("print(1); exit(3)", "1\n\n[exit code 3]"),
        ("import numpy, sqlite3, decimal; int(numpy.arange(4).sum())", "6"),
        ("import threading; threading.Thread(target=print, args=[1]).start()", "1"),
        ("open('scratch', 'w').write('ab')", "2"),
    ],
)
def test_returns_what_the_code_prints(python, code, output):
    assert python(code) == output


def test_an_error_is_shown_with_its_line(python):
    assert python("x = 1\n1 / 0").endswith('"<code>", line 2, in <module>\nZeroDivisionError: division by zero')
    assert "SyntaxError" in python("def")


def test_sees_no_user_files_or_variables_and_keeps_nothing(python, tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", "value")
    (tmp_path / "private").write_text("private")
    paths = [str(tmp_path / "private"), __file__, str(Path(__file__).parents[3] / "pyproject.toml")]
    assert python(f"import os; [*map(os.path.exists, {paths}), os.environ.get('SECRET')]") == str([False] * 3 + [None])
    writable = "import os, sys; [p for p in ['/', '/dev', *sys.path] if p and os.access(p, os.W_OK)]"
    assert python(writable) == "[]"
    python("open('left', 'w').close()")
    assert python("import os; os.path.exists('left')") == "False"


def test_cannot_reach_a_local_server(python):
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert "ConnectionRefusedError" in python(f"import socket; socket.create_connection({server.getsockname()})")


def test_time_memory_disk_output_and_processes_are_limited(bubblewrap):
    before = set(psutil.Process().children(recursive=True))
    assert Python(timeout=1)("print('begun')\nwhile True: pass") == "begun\n\n[stopped after 1 seconds]"
    python = Python(memory_mb=128, max_output=300)
    assert python("len(bytearray(200 * 2**20))").endswith("MemoryError")
    assert "No space left" in python("with open('big', 'wb') as f:\n for _ in range(80): f.write(bytes(2**20))")
    assert python("while True: print('é', end='')") == "é" * 300 + "\n[output cut at 300 characters]"
    assert "OSError" in python("import os; os.fork()")
    # Through libc, since some builds of Python lack `os.memfd_create`.
    assert python("import ctypes; ctypes.CDLL(None).memfd_create(b'outside the limit', 0)") == "-1"
    assert set(psutil.Process().children(recursive=True)) <= before


def test_refuses_to_run_without_a_working_sandbox(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UsageError, match="apt install bubblewrap"):
        Python()
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'No permissions to create new namespace' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(UsageError, match="No permissions"):
        Python()
