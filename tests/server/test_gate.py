"""Keys, and browsers that other sites send."""

import openai
import pytest

from tilewise.server.options import ServerArgs

from .harness import CHAT, body, refusal


def test_a_key_guards_every_route_but_health(serve, client):
    guarded = serve(api_key=["one", "two"])
    routes = [(method, path) for path, item in client.get("/openapi.json").json()["paths"].items() for method in item]
    for method, path in {*routes, ("get", "/openapi.json"), ("get", "/health/"), ("get", "/x")} - {("get", "/health")}:
        for given in ("", "Bearer", "Bearer on", "Basic one", "one", b"Bearer \xff"):
            refusal(guarded.request(method, path, headers={"Authorization": given}), 401)
    assert guarded.get("/health").status_code == 200
    assert guarded.get("/").status_code == 401
    assert [len(guarded.openai(key).models.list().data) for key in ("one", "two")] == [1, 1]
    with pytest.raises(openai.AuthenticationError):
        guarded.openai("three").models.list()


def test_vllms_key_variable_is_honoured_and_an_empty_key_is_refused(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "from the environment")
    assert (ServerArgs().api_key, ServerArgs(api_key=["given"]).api_key) == (["from the environment"], ["given"])
    with pytest.raises(ValueError, match="api_key"):
        ServerArgs(api_key=[""])


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://other.test"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "http://127.0.0.1:1", "Sec-Fetch-Site": "same-site"},
    ],
)
def test_a_post_from_another_sites_page_is_refused(client, headers):
    assert "--allowed-origins" in refusal(client.post(CHAT, json=body(), headers=headers), 403)


def test_the_servers_own_page_may_post_also_through_a_proxy(client):
    for headers in ({"Origin": client.url}, {"Origin": "https://proxy.test", "Sec-Fetch-Site": "same-origin"}):
        assert client.post(CHAT, json=body(), headers=headers).status_code == 200


def test_a_body_that_a_form_could_send_or_a_compressed_one_is_refused(client):
    for headers in ({"Content-Type": "text/plain"}, {"Content-Encoding": "gzip"}):
        refusal(client.post(CHAT, json=body(), headers=headers), 415)


def test_only_an_allowed_origin_passes_the_preflight_which_needs_no_key(serve, client):
    sharing = serve(allowed_origins=['["https://app.test"]'], api_key=["key"])
    asking = {"Origin": "https://app.test", "Access-Control-Request-Method": "POST"}
    assert "access-control-allow-origin" not in client.options(CHAT, headers=asking).headers
    assert sharing.options(CHAT, headers=asking).headers["access-control-allow-origin"] == "https://app.test"
    response = sharing.post(CHAT, json=body(), headers={"Origin": "https://app.test", "Authorization": "Bearer key"})
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, "https://app.test")


def test_a_name_that_was_rebound_to_loopback_is_refused(serve, client):
    for host in ("rebound.test", "localhost.rebound.test:80", "127.0.0.1.rebound.test", "["):
        assert "--allowed-hosts" in refusal(client.get("/v1/models", headers={"Host": host}), 403)
    for host in ("localhost:8000", "[::1]:8000", "127.0.0.1"):
        assert client.get("/v1/models", headers={"Host": host}).status_code == 200
    assert serve(allowed_hosts=["proxy.test"]).get("/v1/models", headers={"Host": "Proxy.test:1"}).status_code == 200
