"""The Python tool. Code runs under bubblewrap or not at all: no network, no user files, no further processes."""

import contextlib
import errno
import functools
import os
import platform
import shutil
import struct
import subprocess
import sys
import sysconfig
import threading

from ..support.errors import EnvError, UsageError

_START = """\
import ast, resource, sys, traceback
memory, *packages = sys.argv[1:]
for limit, most in (resource.RLIMIT_AS, int(memory)), (resource.RLIMIT_NOFILE, 64), (resource.RLIMIT_CORE, 0):
    resource.setrlimit(limit, (most, most))
sys.path += packages
import site; site.setquit()
code, names = sys.stdin.buffer.read(), {"__name__": "__main__"}
print(end="+")
try:
    tree = ast.parse(code, "<code>")
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    exec(compile(tree, "<code>", "exec"), names)
    if last:
        exec(compile(ast.Interactive([last]), "<code>", "single"), names)
except Exception as error:
    frames = None if isinstance(error, SyntaxError) else error.__traceback__.tb_next
    traceback.print_exception(type(error), error, frames)
"""
"""Runs in the sandbox. Its first byte of output shows that the sandbox came up."""

# For each machine: its audit number, `clone`, and the calls that make processes or hold memory outside the limit
# (fork, vfork, clone3, memfd_create, memfd_secret, shmget, semget, msgget, io_uring_setup) or reach keyrings.
_SYSTEM_CALLS = {
    "x86_64": (0xC000003E, 56, (57, 58, 435, 319, 447, 29, 64, 68, 425, 248, 249, 250)),
    "aarch64": (0xC00000B7, 220, (435, 279, 447, 194, 190, 186, 425, 217, 218, 219)),
}
_slots = threading.Semaphore(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1)
"""No more run at once than there are cores, so that a busy rollout does not use up a program's time."""


class Python:
    """Runs each call in a fresh interpreter, which can import the packages installed beside turngym."""

    def __init__(self, timeout: float = 10, memory_mb: int = 1024, max_output: int = 4000) -> None:
        if min(timeout, max_output) <= 0 or memory_mb < 64:
            raise UsageError("the Python tool needs a timeout and max_output above 0, and memory_mb of at least 64")
        self.timeout, self.memory_mb, self.max_output = timeout, memory_mb, max_output
        self._bwrap = shutil.which("bwrap") or ""
        if not self._bwrap or platform.machine() not in _SYSTEM_CALLS:
            raise UsageError(
                "the Python tool runs only in its sandbox, which needs Linux on x86-64 or ARM64 and bubblewrap 0.8 or "
                "later: apt install bubblewrap, or conda install -c conda-forge bubblewrap"
            )
        with _probing:
            _probe(self._bwrap)

    def __call__(self, code: str) -> str:
        """Run a Python program, and return what it prints. Nothing is kept from one call to the next.

        Args:
            code: The program. The value of its last expression is printed too.
        """
        with _slots:
            return _run(self._bwrap, code, self.timeout, self.memory_mb, self.max_output)


_probing = threading.Lock()


@functools.cache
def _probe(bwrap: str) -> None:
    try:
        _run(bwrap, "", 60, 256, 1000)
    except EnvError as error:
        raise UsageError(f"{error}\nIt needs bubblewrap 0.8 or later, and unprivileged user namespaces") from None


def _run(bwrap: str, code: str, timeout: float, memory_mb: int, max_output: int) -> str:
    rules, writing = os.pipe()
    with open(rules, "rb"):
        with open(writing, "wb") as file:
            file.write(_seccomp_filter())
        pipe = subprocess.PIPE
        command = [bwrap, "--seccomp", str(rules), *_arguments(memory_mb)]
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, pass_fds=[rules], env={})
    assert process.stdin and process.stdout
    timer = threading.Timer(timeout, process.kill)
    timer.daemon = True
    timer.start()
    try:
        with contextlib.suppress(BrokenPipeError), process.stdin:
            process.stdin.write(code.encode(errors="replace"))
        output = process.stdout.read(most := 4 * max_output + 2)  # A character takes up to four bytes.
        if len(output) < most:
            process.wait()
    finally:
        timer.cancel()
        process.kill()
        process.stdout.close()
        process.wait()
    text = output.decode(errors="replace")
    if not text.startswith("+"):
        raise EnvError(f"the Python sandbox did not start: {text.strip() or 'no output'}")
    if len(text := text[1:]) > max_output:
        return f"{text[:max_output]}\n[output cut at {max_output} characters]"
    if status := process.returncode:
        text += f"\n[stopped after {timeout:g} seconds]" if status < 0 else f"\n[exit code {status}]"
    return text.strip("\n") or "[no output]"


@functools.cache
def _arguments(memory_mb: int) -> list[str]:
    # uv and pyenv reach an interpreter through links. It looks for its library beside where it really is.
    python, prefix = os.path.realpath(sys.executable), os.path.realpath(sys.base_prefix)
    packages = list(dict.fromkeys(sysconfig.get_path(name) for name in ("purelib", "platlib")))
    # Only libraries: /usr as a whole, or the interpreter's prefix, may hold the user's own project.
    libraries = ["/lib", "/lib64", "/usr/lib", "/usr/lib64", f"{prefix}/{sys.platlibdir}", *packages]
    visible = dict.fromkeys([*libraries, f"{prefix}/lib", "/etc/ld.so.cache", python])
    return [
        *["--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL"],
        *["--die-with-parent", "--new-session", "--hostname", "sandbox"],
        *["--size", str(64 * 2**20), "--tmpfs", "/tmp", "--chdir", "/tmp", "--dev", "/dev", "--remount-ro", "/dev"],
        *(word for path in visible for word in ("--ro-bind-try", path, path)),
        *["--remount-ro", "/", "--setenv", "HOME", "/tmp", "--setenv", "PYTHONHASHSEED", "0"],
        *["--setenv", "OMP_NUM_THREADS", "1", "--setenv", "OPENBLAS_NUM_THREADS", "1"],
        *[python, "-S", "-u", "-X", "utf8", "-c", _START, str(memory_mb * 2**20), *packages],
    ]


def _seccomp_filter() -> bytes:
    """A BPF program that allows threads but no new process, so that one process's memory limit is the whole limit.

    A limit on the number of processes would not do: it does not bind root, as whom containers usually run.
    """
    architecture, clone, refused = _SYSTEM_CALLS[platform.machine()]
    load, if_equal, if_at_least, if_any_bit, answer = 0x20, 0x15, 0x35, 0x45, 0x06
    allow, refuse = (answer, 0, 0, 0x7FFF0000), (answer, 0, 0, 0x00050000 | errno.ENOSYS)
    # An instruction is (operation, skip if true, skip if false, value).
    program = [(load, 0, 0, 4), (if_equal, 1, 0, architecture), refuse]
    program += [(load, 0, 0, 0), (if_at_least, 0, 1, 0x40000000), refuse]  # The x32 numbering of the same calls.
    for number in refused:
        program += [(if_equal, 0, 1, number), refuse]
    program += [(if_equal, 0, 3, clone), (load, 0, 0, 16), (if_any_bit, 1, 0, 0x10000), refuse, allow]  # CLONE_THREAD
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)
