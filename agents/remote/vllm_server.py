"""One vLLM server: at an address, or a process of ours. Written against vLLM 0.32.

Each request has a connection of its own: httpx's pool takes quadratic time in the requests that wait on it, and it
cannot outlive a rollout's event loop.
"""

import asyncio
import contextlib
import os
import signal
import subprocess
import tempfile
import threading
import time
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

import httpx

from ...envs import UsageError
from ...envs.http.chat_api import tls
from ...envs.support.loading import how_to_install
from ...envs.support.redaction import scrub

# The pipe on stdin closes when this process ends, however it ends, and the server's process group goes with it.
_TETHER = (
    "exec 3<&0; (trap '' TERM; read _ <&3; kill -TERM 0; sleep 10; kill -KILL 0) >/dev/null 2>&1 & "
    'exec "$@" </dev/null'
)
_TORCHRUN = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_")
_SWITCHES = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
_LONGEST_START = 3600


class Server:
    """Calls raise `ConnectionError` if the server is down or failing, and `UsageError` if it refuses."""

    def __init__(self, address: str, timeout: float) -> None:
        self.name = self._address = address.removesuffix("/v1")
        self.model = ""
        """The name that requests ask for: the served model's, or that of its current adapter."""
        self.silent = False
        """Whether a call has timed out."""
        self._socket: str | None = None
        self._timeout = timeout

    def call(self, path: str, body: Any = None) -> Any:
        return asyncio.run(self.acall(path, body))

    async def acall(self, path: str, body: Any = None) -> Any:
        """GET, or with a body POST. Returns the answer's JSON, if it has any."""
        key, method = os.environ.get("VLLM_API_KEY", "").strip(), "GET" if body is None else "POST"
        headers = {"Connection": "close"} | ({"Authorization": f"Bearer {key}"} if key else {})
        timeout = httpx.Timeout(self._timeout, connect=min(self._timeout, 10))
        # A connection that fails to open is tried again, so that a hiccup does not cost a server.
        transport = httpx.AsyncHTTPTransport(uds=self._socket, verify=tls(), retries=2)
        try:
            async with httpx.AsyncClient(transport=transport, timeout=timeout, trust_env=False) as client:
                return self._read(await client.request(method, self._address + path, json=body, headers=headers))
        except httpx.ReadTimeout:
            self.silent = True
            raise ConnectionError(f"{self.name} gave no answer in {self._timeout:g} s (vllm.timeout)") from None
        except httpx.RequestError as error:
            raise ConnectionError(f"{self.name} is down ({type(error).__name__}){self._last_words()}") from None

    def wait_until_up(self) -> None:
        pass

    def close(self) -> None:
        pass

    def _read(self, response: httpx.Response) -> Any:
        if response.is_success:
            return response.json() if "json" in response.headers.get("content-type", "") else None
        said = scrub(response.text)[:500]
        problem = f"{self.name} answered {response.url.path} with HTTP {response.status_code}: {said}"
        if response.is_server_error:
            raise ConnectionError(problem + self._last_words())
        switches = " ".join(map("=".join, _SWITCHES.items()))
        raise UsageError(problem + (f". Was it started with {switches}?" if response.status_code == 404 else ""))

    def _last_words(self) -> str:
        return ""


class OwnServer(Server):
    """A server that this process starts. It can load any weights, so it listens on a socket that only we can open."""

    def __init__(
        self, python: str, arguments: Sequence[str], devices: str | None, log: Path | None, timeout: float
    ) -> None:
        super().__init__("http://localhost", timeout)
        self.name = "the vLLM server" + (f" on GPU {devices}" if devices else "")
        folder = tempfile.TemporaryDirectory(prefix="turngym-")
        self._socket, self._log = f"{folder.name}/socket", log or Path(folder.name, "log")
        command = [python, "-m", "vllm.entrypoints.launchers.api_server.entry", "--uds", self._socket]
        command += ["--logprobs-mode", "processed_logprobs", "--generation-config", "vllm"]
        command += ["--disable-uvicorn-access-log"]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(_TORCHRUN)}
        environment = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"} | inherited | _SWITCHES
        if devices:
            environment["CUDA_VISIBLE_DEVICES"] = devices
            command += ["--tensor-parallel-size", str(devices.count(",") + 1)]
        # vLLM logs its arguments, keys among them, so the log is not its own to write.
        source, sink = os.pipe()
        self._copier = threading.Thread(target=_copy, args=(source, self._log.open("w", 1, "utf-8")), daemon=True)
        self._copier.start()
        with open(sink, "wb") as output:
            self.process = subprocess.Popen(
                ["sh", "-c", _TETHER, "sh", *command, *arguments],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=environment,
                start_new_session=True,  # Ctrl-C is for the trainer, which saves first.
            )
        self._stop = weakref.finalize(self, _stop, self.process, folder)

    def wait_until_up(self) -> None:
        deadline = time.monotonic() + _LONGEST_START
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(ConnectionError):
                return self.call("/health")
            time.sleep(0.25)
        words = self._last_words()
        if "No module named 'vllm'" in words or self.process.returncode == 127:
            raise UsageError(
                f"vLLM is not installed: {how_to_install('vllm')}. It may also have a venv of its own, whose "
                "interpreter you give as vllm.python"
            )
        raise UsageError(f"{self.name} did not start{words}")

    def close(self) -> None:
        self._stop()

    def _last_words(self) -> str:
        """The last errors in its log. The cause is seldom on the very last lines, which are those of the front end."""
        if self.process.poll() is not None:
            self._copier.join(2)  # Its workers may live on, and keep the pipe open.
        lines = self._log.read_text(errors="replace").splitlines() if self._log.exists() else []
        errors = [line for line in lines if "Error:" in line or "error:" in line]
        return "; its log ends:\n" + "\n".join(line[:500] for line in (errors or lines)[-4:])


def _copy(source: int, log: TextIO) -> None:
    with open(source, encoding="utf-8", errors="replace") as lines, log:
        for line in lines:
            with contextlib.suppress(OSError):  # A full disk must not block the server.
                log.write(scrub(line))


def _stop(process: subprocess.Popen[bytes], folder: Any) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(10)
        os.killpg(process.pid, signal.SIGKILL)  # The tether is still in the group, so its number is still ours.
    process.communicate()
    folder.cleanup()
