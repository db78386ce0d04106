"""Image URLs. Every name and address here stands for this file's own server, and the `fence` allows no other."""

import gzip
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tilewise.server import fetch

from .harness import PATIENCE, body, image, image_file, refusal, server_thread, wait_until

FILE = image_file((300, 200))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self)
        route, _, rest = self.path[1:].partition("/")
        with suppress(ConnectionError):
            match route:
                case "image":
                    self.answer(200, FILE, {"Set-Cookie": "tenant=one"})
                case "to":
                    self.answer(302, b"", {"Location": rest})
                case "hops":
                    self.answer(307, b"", {"Location": "/image" if rest == "1" else str(int(rest) - 1)})
                case "gzip":
                    self.answer(200, gzip.compress(FILE), {"Content-Encoding": "gzip"})
                case "announced":
                    self.answer(200, b"", {"Content-Length": str(10**12)})
                case "endless":
                    self.answer(200, b"")
                    while True:
                        self.wfile.write(bytes(4096))
                case "slow":
                    self.answer(200, FILE[:10])
                    self.rfile.read()
                    self.server.hung_up.set()
                case _:
                    self.answer(404, b"a secret")

    def answer(self, status, data, headers=None):
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def site(ports):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        site.seen, site.hung_up = [], threading.Event()
        site.url = lambda path, host="own.test": f"http://{host}:{site.server_port}/{path}"
        ports.add(site.server_port)
        threading.Thread(target=site.serve_forever, args=(0.005,)).start()
        yield site
        site.shutdown()
        ports.discard(site.server_port)


@pytest.fixture(scope="module")
def trusting(llm, ports):
    with server_thread(llm, ports, allowed_media_domains=["Own.Test", "*"], max_request_bytes=200_000) as client:
        yield client


@pytest.mark.parametrize(
    "host",
    [
        *("own.test", "localhost", "127.0.0.1", "127.0.0.1.", "user:word@127.0.0.1", "[::ffff:127.0.0.1]"),
        *("2130706433", "0x7f000001", "0x7f.1", "0177.0.0.1", "127.1", "%31%32%37.0.0.1", "\u2460\u2461\u2466.0.0.1"),
    ],
)
def test_a_private_address_is_not_fetched_however_it_is_spelt(client, site, host):
    refusal(client.chat(image(site.url("image", host))))
    assert not site.seen


def test_the_refusal_names_the_way_out_but_not_the_address(client, site):
    message = refusal(client.chat(image(site.url("image"))))
    assert "--allowed-media-domains" in message
    assert "127." not in message


def test_the_address_is_judged_anew_at_each_connection(client, site, monkeypatch):
    verdicts, judged = [True, False], []
    monkeypatch.setattr(fetch, "is_public", lambda address: judged.append(address) or verdicts.pop(0))
    assert client.tokens(image(site.url("image"))) == client.tokens(image(FILE))
    assert "not public" in refusal(client.chat(image(site.url("image"))))
    assert (judged, len(site.seen)) == (["127.0.0.1"] * 2, 1)


def test_an_allowed_host_is_fetched_once_for_each_url_and_keeps_no_cookie(trusting, site):
    expected = trusting.tokens(image(FILE), image(FILE))
    for _ in range(2):
        assert trusting.tokens(image(site.url("image")), image(site.url("image"))) == expected
    assert [request.headers["Cookie"] for request in site.seen] == [None, None]


@pytest.mark.parametrize("host", ["other.own.test", "127.0.0.1", "own.test@127.0.0.1"])
def test_an_allowed_host_cannot_redirect_to_a_private_one(trusting, site, host):
    assert "not public" in refusal(trusting.chat(image(site.url(f"to/{site.url('image', host)}"))))
    assert len(site.seen) == 1


def test_a_list_of_hosts_without_a_star_shuts_out_public_ones(serve, site, monkeypatch):
    monkeypatch.setattr(fetch, "is_public", lambda address: True)
    client = serve(allowed_media_domains=["own.test"])
    assert "not among" in refusal(client.chat(image(site.url("image", "other.own.test"))))
    assert not site.seen


def test_a_proxy_in_the_environment_is_not_used(serve, site, monkeypatch):
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
        monkeypatch.setenv(name, site.url("", "127.0.0.1"))
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    serve(allowed_media_domains=["own.test"]).tokens(image(site.url("image")))
    assert [request.path for request in site.seen] == ["/image"]  # a proxy is sent the whole URL


def test_redirects_are_followed_up_to_the_limit(trusting, site):
    assert trusting.tokens(image(site.url("hops/3"))) == trusting.tokens(image(FILE))
    assert "more than 3 times" in refusal(trusting.chat(image(site.url("hops/4"))))


@pytest.mark.parametrize(
    ("path", "status", "named"),
    [
        ("missing", 400, "status 404"),
        ("gzip", 400, "compressed"),
        ("to/file:///image.jpg", 400, "not http or https"),
        ("to/http://own.test:port", 400, "not valid"),
        ("announced", 413, "--max-request-bytes"),
        ("endless", 413, "--max-request-bytes"),
    ],
)
def test_a_bad_download_is_refused_without_its_contents(trusting, site, path, status, named):
    message = refusal(trusting.chat(image(site.url(path))), status)
    assert named in message
    assert "secret" not in message


def test_a_schema_cannot_make_the_server_fetch(client, site):
    refusal(client.chat(guided_json={"$ref": site.url("image", "127.0.0.1")}, ignore_eos=False))
    assert not site.seen


def test_a_slow_url_times_out(serve, site):
    client = serve(allowed_media_domains=["own.test"], media_timeout=0.1)
    assert "--media-timeout" in refusal(client.chat(image(site.url("slow"))))


def test_a_slow_url_holds_up_no_one_and_is_dropped_when_its_client_leaves(trusting, site):
    with trusting.begin(body(image(site.url("slow")))):
        wait_until(lambda: site.seen)
        assert trusting.tokens(image(site.url("image")))
    assert site.hung_up.wait(PATIENCE)
    wait_until(lambda: trusting.metric("http_requests_total", status="499"))


def test_slow_name_servers_do_not_take_the_threads_of_intake(client, site, monkeypatch):
    asked, answer, look_up = [], threading.Event(), socket.getaddrinfo

    def slowly(host, *rest, **named):
        if host.endswith("own.test"):
            asked.append(host)
            answer.wait(PATIENCE)
        return look_up(host, *rest, **named)

    monkeypatch.setattr(socket, "getaddrinfo", slowly)
    with ThreadPoolExecutor(40) as threads:  # asyncio has at most 32
        slow = [threads.submit(client.chat, image(site.url("image", f"n{at}.own.test"))) for at in range(40)]
        wait_until(lambda: len(asked) == 40)
        assert client.tokens()
        assert not any(request.done() for request in slow)
        answer.set()


@pytest.fixture
def files(tmp_path):
    for folder in ("allowed", "allowed-too"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "an image.jpg").write_bytes(FILE)
    (tmp_path / "allowed/link.jpg").symlink_to(tmp_path / "allowed-too/an image.jpg")
    os.mkfifo(tmp_path / "allowed/pipe")
    return tmp_path


def test_no_form_of_part_reads_a_local_file(client, files):
    path = str(files / "allowed/an image.jpg")
    for given in (path, f"file://{path}", f" data:,{path}", f"data:{path}", f"data:/..{path}"):
        for part in [
            image(given),
            {"type": "image_url", "image_url": given},
            {"type": "input_image", "image_url": given},
            {"type": "image_embeds", "image_embeds": given},
            {"type": "image_embeds", "image_embeds": {"image_embeds": [given]}},
            {"type": "text", "text": "Hi", "image_url": given},
            {"type": "image_pil", "image_pil": given},
            *({"type": "image", key: given} for key in ("image", "url", "path", "image_url")),
            {"image": given},
        ]:
            refusal(client.chat(part))
            refusal(client.post("/tokenize", json={"messages": [{"role": "user", "content": [part]}]}))


def test_only_files_inside_the_allowed_folder_are_read_and_others_look_missing(serve, files):
    client = serve(allowed_local_media_path=files / "allowed")
    assert client.tokens(image((files / "allowed/an image.jpg").as_uri())) == client.tokens(image(FILE))
    outside = ["allowed-too/an image.jpg", "allowed/%2e%2e/allowed-too/an image.jpg", "allowed/link.jpg"]
    for path in [*outside, "allowed/missing.jpg", "allowed/pipe", "allowed", "allowed/%00"]:
        assert "names no readable file" in refusal(client.chat(image(f"file://{files}/{path}")))
