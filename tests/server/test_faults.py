"""Limits, clients that misbehave, and faults of one request."""

import logging
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tilewise.engine.generation import Generation
from tilewise.intake import formats
from tilewise.server import process
from tilewise.server.translate import Translator
from tilewise_internvl.processor import InternVLProcessor

from .harness import CHAT, PATIENCE, body, image, image_file, refusal, user, wait_until

LONG = {"max_tokens": 1800}


def test_a_body_over_the_limit_is_refused_whether_or_not_it_says_its_length(serve):
    client = serve(max_request_bytes=1000)
    with client.begin(body(), length=10**9) as connection:
        assert b" 413 " in connection.recv(100)
    pieces = iter([b" " * 600] * 4)
    assert "1,000" in refusal(client.post(CHAT, content=pieces, headers={"Content-Type": "application/json"}), 413)
    assert client.tokens()


@pytest.mark.parametrize("detail", ["auto", "low"])
def test_an_image_over_the_pixel_limit_is_refused_undecoded(serve, monkeypatch, detail):
    monkeypatch.delattr(formats, "decode")
    message = refusal(serve(max_image_pixels=100_000).chat(image(image_file((600, 400)), detail=detail)))
    assert "600x400, but the limit is 100,000" in message


@pytest.mark.parametrize("limit", [{"max_queued_requests": 2}, {"max_queued_bytes": 2500}], ids=str)
def test_a_full_queue_answers_429_at_once_and_recovers(serve, pause, limit):
    client = serve(**limit)
    with ThreadPoolExecutor() as threads:
        waiting = [threads.submit(client.tokens, user="x" * 1000) for _ in range(2)]
        wait_until(lambda: client.metric("queued_bytes") > 2000)
        response = client.chat(user="x" * 1000)
        assert "queue is full" in refusal(response, 429)
        assert response.headers["Retry-After"] == "1"
        assert client.get("/health").status_code == 200
        pause.set()
        assert [request.result() for request in waiting] == [client.tokens()] * 2
    wait_until(lambda: client.metric("queued_bytes") == client.metric("queued_requests") == 0)


def test_a_body_that_never_ends_gives_up_its_place(serve):
    with serve(client_timeout=0.1).begin(body(), length=10_000) as connection:
        assert b" 408 " in connection.recv(100)


def test_a_connection_that_never_ends_its_headers_is_dropped_but_a_waiting_one_is_not(serve, pause, monkeypatch):
    monkeypatch.setattr(process, "_KEEP_ALIVE_SECONDS", 0.2)
    client = serve()
    with client.begin(body()) as waiting, socket.create_connection(waiting.getpeername(), PATIENCE) as idle:
        idle.sendall(b"POST / HT")
        assert idle.recv(1) == b""
        pause.set()
        assert b" 200 " in waiting.recv(100)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "fields"),
    [(CHAT, body(n=2, **LONG)), ("/v1/completions", {"prompt": ["a", "b"], "ignore_eos": True, **LONG})],
    ids=["chat", "completions"],
)
def test_a_client_that_leaves_frees_its_work_at_once(llm, client, pause, path, fields, stream):
    before, left = llm.stats().generated_tokens, client.metric("http_requests_total", status="499")
    with client.begin(fields | {"stream": stream}, path):
        wait_until(lambda: llm.stats().running)
    wait_until(lambda: client.metric("http_requests_total", status="499") > left)
    pause.set()
    wait_until(lambda: not llm.stats().running)
    assert (llm.stats().used_blocks, llm.stats().waiting) == (0, 0)
    assert llm.stats().generated_tokens - before <= 2


def test_a_client_that_leaves_in_the_middle_of_a_stream_frees_its_work(llm, client):
    before = llm.stats().generated_tokens
    with client.stream("POST", CHAT, json=body(stream=True, **LONG)) as response:
        next(response.iter_lines())
    wait_until(lambda: not llm.stats().running)
    assert llm.stats().generated_tokens - before < LONG["max_tokens"]
    assert llm.stats().used_blocks == 0


def test_a_client_that_does_not_read_holds_up_no_one_and_loses_its_place(llm, serve):
    client = serve(client_timeout=0.3)
    expected = client.tokens()
    with client.begin(body(stream=True, logprobs=True, top_logprobs=20, n=4, **LONG)):
        wait_until(lambda: llm.stats().running)
        assert client.tokens() == expected
        wait_until(lambda: client.metric("http_requests_total", status="499"))
        wait_until(lambda: client.metric("queued_requests") == client.metric("kv_cache_usage_perc") == 0)


def test_an_image_that_is_slow_to_decode_stalls_no_other_stream(client, monkeypatch):
    begun, finish, decode = threading.Event(), threading.Event(), formats.decode
    monkeypatch.setattr(formats, "decode", lambda data: begun.set() or (finish.wait(PATIENCE) and decode(data)))
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(client.tokens, image(image_file(seed=41)))
        assert begun.wait(PATIENCE)
        assert client.chat(stream=True).text.endswith("[DONE]\n\n")
        assert not slow.done()
        finish.set()
        assert slow.result()


@pytest.mark.parametrize("method", ["plan", "tiles"])
def test_a_plugin_that_raises_fails_only_its_own_request_and_the_log_quotes_nothing(
    client, monkeypatch, caplog, method
):
    real, private = getattr(InternVLProcessor, method), "private words"

    def faulty(self, sized, other):
        if sized.width == 77:
            raise KeyError(private)
        return real(self, sized, other)

    monkeypatch.setattr(InternVLProcessor, method, faulty)
    good = image(image_file((300, 200)))
    expected = client.tokens(good)
    with ThreadPoolExecutor() as threads, caplog.at_level(logging.DEBUG, "tilewise"):
        others = [threads.submit(client.tokens, good, cache_salt=f"{method}{at}") for at in range(4)]
        assert "KeyError" in refusal(client.chat(image(image_file((77, 77))), stream=True), 500)
        assert [other.result() for other in others] == [expected] * 4
    assert "in faulty" in caplog.text
    assert private not in caplog.text


def test_a_fault_of_the_server_itself_is_a_500_that_tells_nothing(client, monkeypatch):
    monkeypatch.setattr(Translator, "chat", None)
    assert refusal(client.chat(), 500) == "the server failed; its log says where"


def test_a_fault_after_the_first_token_ends_the_stream_with_an_error(client, monkeypatch):
    begun, draw = threading.Event(), Generation.draw

    def faulty(self):
        if len(self.tokens) > self.prompt_length and begun.wait(PATIENCE):
            raise RuntimeError("half way")
        return draw(self)

    monkeypatch.setattr(Generation, "draw", faulty)
    stream = client.openai().chat.completions.create(model="small", messages=user("Hi"), temperature=0, stream=True)
    next(stream)
    begun.set()
    with pytest.raises(openai.APIError, match="half way"):
        next(stream)
