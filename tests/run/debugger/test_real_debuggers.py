"""pdb through its standard input, and debugpy through its protocol on the loopback interface."""

import json
import socket
import subprocess
import sys
import time

import pytest

from tests.support import buggy

COMMANDS = b'p "block", self.number, gap.min().item()\ncontinue\n'


def test_pdb_stops_on_the_findings_line_under_pytests_capture(pytester):
    buggy.write(pytester.path)
    result = pytester.run(sys.executable, "-m", "pytest", "--modelhealth-break", stdin=COMMANDS)
    result.stdout.fnmatch_lines(
        [
            f"> *buggy_net.py({buggy.line_of('guilty')})forward()",
            "*('block', 1, -1.0)",
            "*1 failed*",
        ]
    )


def test_pdb_stops_under_the_debug_command_and_may_quit(pytester):
    buggy.write(pytester.path)
    command = "-m", "pytest_modelhealth.cli", "debug", "net.yaml", "--break-at", "blocks.2"
    result = pytester.run(sys.executable, *command, stdin=b'p "block", self.number\nnext\nquit\n')
    first = buggy.line_of("first")
    lines = [f"> *({first})forward()", "*('block', 2)", f"*({first + 1})forward()", "*nonfinite*"]
    result.stdout.fnmatch_lines(lines)
    assert result.ret == 1


class Client:
    """The editor's side of the Debug Adapter Protocol."""

    def __init__(self, stream):
        self._stream, self._unread, self._sent = stream, [], 0

    def send(self, command, **arguments):
        self._sent += 1
        message = {"seq": self._sent, "type": "request", "command": command, "arguments": arguments}
        body = json.dumps(message).encode()
        self._stream.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        self._stream.flush()
        return self._sent

    def ask(self, command, **arguments):
        return self.wait_for(request_seq=self.send(command, **arguments))

    def wait_for(self, **fields):
        while not (found := [one for one in self._unread if fields.items() <= one.items()]):
            length = int(self._stream.readline().partition(b":")[2])
            self._stream.readline()
            self._unread.append(json.loads(self._stream.read(length)))
        return found[0].get("body")


def test_debugpy_stops_on_the_findings_line(pytester):
    pytest.importorskip("debugpy")
    buggy.write(pytester.path)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    listen = "-m", "debugpy", "--listen", f"127.0.0.1:{port}", "--wait-for-client"
    command = [sys.executable, *listen, "-m", "pytest", "--modelhealth-break"]
    with (
        open("output.txt", "w") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
    ):
        try:
            with connected(port) as connection, connection.makefile("rwb") as stream:
                client = Client(stream)
                client.ask("initialize", adapterID="debugpy", linesStartAt1=True, pathFormat="path")
                client.send("attach", justMyCode=False)
                client.wait_for(event="initialized")
                client.ask("configurationDone")
                thread = client.wait_for(event="stopped")["threadId"]
                frame = client.ask("stackTrace", threadId=thread)["stackFrames"][0]
                seen = client.ask(
                    "evaluate", expression="self.number, gap.min().item()", frameId=frame["id"]
                )
                client.ask("continue", threadId=thread)
                client.wait_for(event="terminated")
            process.wait(timeout=60)
        finally:
            process.kill()
    assert frame["source"]["path"].endswith("buggy_net.py")
    assert (frame["name"], frame["line"]) == ("forward", buggy.line_of("guilty"))
    assert seen["result"] == "(1, -1.0)"
    assert "1 failed" in (pytester.path / "output.txt").read_text()


def connected(port):
    for _ in range(600):
        try:
            return socket.create_connection(("127.0.0.1", port), timeout=60)
        except ConnectionRefusedError:
            time.sleep(0.1)
    pytest.fail("debugpy never listened")
