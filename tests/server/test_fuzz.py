"""Bodies that nobody thought of."""

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings

from tilewise.server.protocol import ChatBody, CompletionBody

from .harness import CHAT, body, server_thread

QUICK = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))


@pytest.fixture(scope="module")
def client(llm, ports):
    """It fetches from no host that a generated URL could name, and its answers are short."""
    with pytest.MonkeyPatch.context() as patch, server_thread(llm, ports, allowed_media_domains=[" "]) as client:
        patch.setattr(llm.intake, "context", 160)
        yield client


@pytest.mark.parametrize("mode", schemathesis.GenerationMode)
@pytest.mark.parametrize("path", [CHAT, "/v1/completions", "/tokenize", "/detokenize"])
def test_schemathesis_finds_no_5xx(client, path, mode):
    operation = schemathesis.openapi.from_dict(client.get("/openapi.json").json())[path]["POST"]

    @settings(QUICK, max_examples=25)
    @given(operation.as_strategy(generation_mode=mode))
    def check(case):
        case.call_and_validate(base_url=client.url, checks=[schemathesis.checks.not_a_server_error])

    check()


NUMBERS = [0, -1, 2, 2**31, 2**63, -(2**63) - 1, 10**30, 10**400, 5e-324, 1e-30, 1e30, 1e308, -1e308]
ODD = [
    *NUMBERS,
    "",
    "\0",
    True,
    [],
    [""],
    [-1],
    [2**64],
    [[]],
    {},
    {"": None},
    {"1": 1e308},
    {"1": -1e308},
    {"self": 1},
]


@pytest.mark.parametrize(("path", "kind"), [(CHAT, ChatBody), ("/v1/completions", CompletionBody)])
def test_no_odd_value_of_one_field_in_a_good_body_gives_a_5xx(client, path, kind):
    """Most bodies from a schema are refused at their first field, so these reach further."""
    good = body(max_tokens=2, temperature=1)
    if kind is CompletionBody:
        good |= {"prompt": "Hi", "messages": None}
    fields = kind.model_fields if kind is ChatBody else ["prompt", "logprobs", "echo", "max_tokens"]
    failed = [
        (name, value, response.text)
        for name in fields
        for value in ODD
        if (response := client.post(path, json=good | {name: value})).status_code >= 500
    ]
    assert not failed
