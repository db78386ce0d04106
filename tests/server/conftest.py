import socket
import threading
from contextlib import ExitStack

import pytest

from small_internvl import save_internvl
from tilewise import AsyncLLM
from tilewise.runner.runner import Runner

from .harness import PATIENCE, server_thread


@pytest.fixture(scope="session")
def ports():
    """The loopback ports on which these tests' own servers listen."""
    return set()


@pytest.fixture(autouse=True)
def fence(monkeypatch, ports):
    """Whatever the code under test does, it asks no name server and reaches only the tests' own servers."""
    real_connect, real_look_up, strays = socket.socket.connect, socket.getaddrinfo, []

    def connect(self, address):
        if address[0] != "127.0.0.1" or address[1] not in ports:
            strays.append(address)
            raise ConnectionRefusedError("outside the fence")
        return real_connect(self, address)

    def look_up(host, port, family=0, type=0, proto=0, flags=0):
        host = "127.0.0.1" if host == "localhost" or host.endswith("own.test") else host
        return real_look_up(host, port, family, type, proto, socket.AI_NUMERICHOST)

    monkeypatch.setattr(socket.socket, "connect", connect)
    monkeypatch.setattr(socket.socket, "connect_ex", connect)
    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    yield
    assert not strays


@pytest.fixture(scope="session", autouse=True)
def no_key_in_the_environment():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("TILEWISE_API_KEY", "VLLM_API_KEY"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return save_internvl(tmp_path_factory.mktemp("internvl"))


@pytest.fixture(scope="session")
def llm(folder):
    llm = AsyncLLM(folder, dtype="float32", device="cpu", limit_mm_per_prompt={"image": 4}, max_num_seqs=16)
    yield llm
    llm.shutdown()


@pytest.fixture(scope="session")
def client(llm, ports):
    """Of a server with the default options."""
    with server_thread(llm, ports) as client:
        yield client


@pytest.fixture
def serve(llm, ports):
    """Gives the client of a server with other options."""
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(server_thread(llm, ports, **options))


@pytest.fixture
def pause(monkeypatch):
    """The decoder waits until this event is set."""
    resume, forward = threading.Event(), Runner.forward
    monkeypatch.setattr(Runner, "forward", lambda *given: resume.wait(PATIENCE) and forward(*given))
    yield resume
    resume.set()
