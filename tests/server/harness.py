"""Request bodies, and servers on loopback."""

import base64
import io
import json
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import httpx2
import openai
from prometheus_client.parser import text_string_to_metric_families

from tilewise import testing
from tilewise.server.options import ServerArgs
from tilewise.server.process import Server, bind

CHAT = "/v1/chat/completions"
PATIENCE = 60  # seconds after which a test that would hang fails


def image_file(size=(64, 64), format="JPEG", seed=0):
    file = io.BytesIO()
    testing.picture(size, seed).save(file, format)
    return file.getvalue()


def data_url(data, media_type="image/jpeg"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def image(source, **fields):
    return {
        "type": "image_url",
        "image_url": {"url": source if isinstance(source, str) else data_url(source), **fields},
    }


def user(*parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return [{"role": "user", "content": content}]


def body(*parts, **fields):
    return {"messages": user(*parts or ["Hello"]), "temperature": 0, "max_tokens": 8, "ignore_eos": True, **fields}


def chunks(response):
    *events, done = (line.removeprefix("data: ") for line in response.iter_lines() if line)
    assert done == "[DONE]"
    return [json.loads(event) for event in events]


def refusal(response, status=400):
    """The message of an error in OpenAI's shape."""
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error["message"]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


class Client(httpx2.Client):
    def __init__(self, url):
        super().__init__(base_url=url, trust_env=False, timeout=PATIENCE, verify=False)
        self.url = url

    def openai(self, api_key="none"):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0, http_client=self)

    def chat(self, *parts, **fields):
        return self.post(CHAT, json=body(*parts, **fields))

    def tokens(self, *parts, **fields):
        response = self.chat(*parts, return_token_ids=True, **fields)
        assert response.status_code == 200, response.text
        return response.json()["choices"][0]["token_ids"]

    def metric(self, name, **labels):
        samples = (s for family in text_string_to_metric_families(self.get("/metrics").text) for s in family.samples)
        return sum(s.value for s in samples if s.name == f"tilewise:{name}" and labels.items() <= s.labels.items())

    def begin(self, fields, path=CHAT, length=None):
        """Sends a request on a socket of its own, and reads nothing."""
        data = json.dumps(fields).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        connection = socket.socket()
        connection.settimeout(PATIENCE)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect((self.base_url.host, self.base_url.port))
        connection.sendall(f"{head}Content-Length: {length or len(data)}\r\n\r\n".encode() + data)
        return connection


@contextmanager
def server_thread(llm, ports, **options):
    """`ports` are those that the tests' own servers listen on."""
    args = ServerArgs(port=0, **{"served_model_name": ["small"], "shutdown_timeout": 0} | options)
    with bind(args) as listener:
        # Small, so that a client that does not read soon fills it.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16384)
        server, port = Server(llm, args), listener.getsockname()[1]
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        ports.add(port)
        try:
            wait_until(lambda: server.started)
            with Client(f"http://127.0.0.1:{port}") as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()
            ports.discard(port)


@contextmanager
def server_process(log, ports, *flags, prelude=""):
    """`prelude` is Python that runs before the command."""
    script = f"{prelude}\nimport sys, tilewise.cli\nsys.exit(tilewise.cli.main())"
    with log.open("w") as file:
        process = subprocess.Popen([sys.executable, "-c", script, "serve", "--port=0", *map(str, flags)], stderr=file)
    try:
        while not (found := re.search(r"serving .* at (http://127.0.0.1:(\d+))\n", log.read_text())):
            assert process.poll() is None, log.read_text()
            time.sleep(0.05)
        ports.add(int(found[2]))
        with Client(found[1]) as client:
            yield process, client
        ports.discard(int(found[2]))
    finally:
        process.kill()
        process.wait()
