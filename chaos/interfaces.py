"""The client APIs under test. Each reports every form of "not found" to the checker as None."""

import random
import socket
import struct
import subprocess

from history import Interface, Version
from machine import MASTER, SECRET_FILE, SPARK_PORT, WORKERS, get_address, get_host

import blockyard

INTERFACE_KINDS = ["python", "command", "spark"]
ERRORS_BY_EXIT_CODE = {
    3: blockyard.NotFound,
    4: blockyard.Conflict,
    6: blockyard.Unavailable,
    7: blockyard.Corrupt,
}


def open_interface(kind: str, app: str, binary: str, machine_index: int) -> Interface:
    """A client of the worker `machine_index`, or of any worker if that is `MASTER`."""
    if kind == "command":
        return CommandInterface(app, binary, machine_index)
    if kind == "spark":
        return SparkInterface(app, machine_index)
    return PythonInterface(app, machine_index)


class PythonInterface:
    detects_conflicts = True

    def __init__(self, app: str, machine_index: int) -> None:
        self.yard = blockyard.connect(get_address(machine_index), app, secret_file=SECRET_FILE)

    def put(self, name: int, version: Version) -> None:
        codec = "lz4" if name % 5 == 0 else None
        content = version.generate_content()
        self.yard.put(str(name), content, version.level, compress=codec, ttl=version.ttl)

    def get(self, name: int) -> bytes | None:
        # A batch, a stat and a single get have different code paths.
        if name % 3 == 0:
            values = self.yard.get_many([str(name)] * 4)
            return None if any(value is None for value in values) else bytes(values[-1])
        if name % 7 == 1 and str(name) not in self.yard:
            return None
        try:
            return bytes(self.yard.get(str(name)))
        except blockyard.NotFound:
            return None

    def remove(self, name: int) -> None:
        self.yard.remove(str(name))


class CommandInterface:
    """The `blockyard` command, whose puts use the Rust library's blocking API and whose gets are async."""

    detects_conflicts = True

    def __init__(self, app: str, binary: str, machine_index: int) -> None:
        indexes = dict.fromkeys([machine_index, *WORKERS, MASTER])
        addresses = ",".join(get_address(index) for index in indexes)
        self.binary = binary
        self.flags = f"--app {app} --connect {addresses} --secret-file {SECRET_FILE}"

    def put(self, name: int, version: Version) -> None:
        ttl_flag = f"--ttl {version.ttl}s" if version.ttl else ""
        arguments = f"put {name} --level {version.level} {ttl_flag}"
        self._run_command(arguments, version.generate_content())

    def get(self, name: int) -> bytes | None:
        try:
            if name % 7 == 1:
                self._run_command(f"stat {name}")
            return self._run_command(f"get {name}")
        except blockyard.NotFound:
            return None

    def remove(self, name: int) -> None:
        try:
            self._run_command(f"rm {name}")
        except blockyard.NotFound:
            pass  # The first attempt of a retried removal has taken effect. Later gets verify that.

    def _run_command(self, arguments: str, content: bytes = b"") -> bytes:
        command = [self.binary, *arguments.split(), *self.flags.split()]
        result = subprocess.run(command, input=content, capture_output=True, check=False)
        if result.returncode:
            error_type = ERRORS_BY_EXIT_CODE.get(result.returncode, RuntimeError)
            raise error_type(result.stderr.decode())
        return result.stdout


def _encode_string(text: str) -> bytes:
    return struct.pack(">i", len(text)) + text.encode()


class SparkInterface:
    """The messages of Spark's plugin and of its reducers. Each name is a shuffle with one block."""

    detects_conflicts = False
    _APP_TIMEOUT_MS = 30 * 86_400_000
    # Spark's protocol has no error codes.
    _NOT_FOUND_MESSAGES = (
        b"was removed, or has never been registered",
        b"has uploaded nothing",
        b"not committed, or are gone",
    )

    def __init__(self, app: str, machine_index: int) -> None:
        self.app, run_token = app.split("@")
        self.plugin_header = b"\x60\x02" + _encode_string(self.app) + _encode_string(run_token)
        self.executor_id = f"blockyard/{run_token}/0"
        self.workers = WORKERS if machine_index == MASTER else [machine_index]
        self.connection: socket.socket | None = None

    def put(self, name: int, version: Version) -> None:
        settings = struct.pack(">q", self._APP_TIMEOUT_MS) + _encode_string(version.level)
        settings += struct.pack(">bqq", 0, 1000 * (version.ttl or 0), 0)
        metadata = self.plugin_header + b"\x01" + settings
        metadata += struct.pack(">iqiq", name, 0, 1, version.size)
        frame = struct.pack(">bqi", 10, 0, len(metadata)) + metadata
        self._send_request(frame + struct.pack(">q", version.size), version.generate_content())

    def get(self, name: int) -> bytes | None:
        request = b"\x09" + _encode_string(self.app) + _encode_string(self.executor_id)
        try:
            stream_handle = self._call_rpc(
                request + struct.pack(">iiqiiib", name, 1, 0, 1, 1, 0, 0)
            )
            return self._send_request(b"\x00" + stream_handle[1:9] + bytes(4))
        except blockyard.NotFound:
            return None

    def remove(self, name: int) -> None:
        self._call_rpc(self.plugin_header + struct.pack(">bi", 2, name))

    def _call_rpc(self, message: bytes) -> bytes:
        return self._send_request(struct.pack(">bqi", 3, 0, len(message)) + message)

    def _send_request(self, frame: bytes, body: bytes = b"") -> bytes:
        try:
            if self.connection is None:
                host = get_host(random.choice(self.workers))
                self.connection = socket.create_connection((host, SPARK_PORT), timeout=20)
                self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.connection.sendall(struct.pack(">q", 8 + len(frame)) + frame + body)
            with self.connection.makefile("rb") as reader:
                (frame_length,) = struct.unpack(">q", reader.read(8))
                response = reader.read(frame_length - 8)
            if len(response) != frame_length - 8:
                raise OSError(f"the response ends after {len(response)} bytes")
            if response[0] in (1, 4):
                return response[13:]
            if any(message in response for message in self._NOT_FOUND_MESSAGES):
                raise blockyard.NotFound(repr(response[:300]))
            raise OSError(response[:300])
        except (OSError, struct.error) as error:
            self.connection = None
            raise blockyard.Unavailable(str(error)) from None
