"""`tilewise serve` as a process."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx2
import psutil
import pytest

import tiny
from tilewise.cli import main
from tilewise.server import process

from .harness import CHAT, PATIENCE, body, chunks, image, image_file, refusal, server_process, server_thread, wait_until

SMALL = ["--dtype=float32", "--device=cpu", "--max-num-seqs=4"]


@pytest.fixture
def parse(monkeypatch):
    def parse(line):
        given = []
        monkeypatch.setattr(process, "serve", lambda *options: given.extend(options) or 0)
        assert main(["serve", *line.split()]) == 0
        return given

    return parse


@pytest.mark.parametrize("limit", ["image=4", '{"image":4}'])
def test_a_vllm_command_line_is_understood_as_typed(parse, limit):
    engine, server = parse(
        "--port=8000 --host=0.0.0.0 --chat-template=t.jinja --model=DIR --tensor-parallel-size=4 --max-model-len=8192 "
        f"--trust_remote_code --enforce-eager --max-lora-rank 128 --limit-mm-per-prompt {limit}"
    )
    assert (server.host, server.port, engine.model, engine.limit_mm_per_prompt) == (
        "0.0.0.0",
        8000,
        "DIR",
        {"image": 4},
    )
    assert (engine.tensor_parallel_size, engine.max_lora_rank, engine.max_model_len) == (4, 128, 8192)


def test_the_model_may_come_first_and_the_default_host_is_loopback(parse):
    engine, server = parse("DIR --served_model_name a b")
    assert (engine.model, server.host, server.served_model_name) == ("DIR", "127.0.0.1", ["a", "b"])


def test_vllms_short_flags_work_and_its_harmless_ones_change_nothing(parse, capsys):
    harmless = (
        "--swap-space 4 --enable-chunked-prefill --no-enable-log-requests --disable_log_requests --kv-cache-dtype auto "
        "--mm-encoder-tp-mode data --pipeline-parallel-size=1 --chat-template-content-format openai"
    )
    spelt_out = parse("DIR --tensor-parallel-size 4 --data-parallel-size 2 --quantization awq")
    assert parse(f"DIR -tp 4 -dp=2 -q awq {harmless}") == spelt_out
    for flag in ("--kv-cache-dtype=fp8", "--pipeline-parallel-size=2", "--enable-auto-tool-choice"):
        with pytest.raises(SystemExit):
            parse(f"DIR {flag}")
        assert flag.partition("=")[0] in capsys.readouterr().err.splitlines()[-1]


def test_a_model_after_a_list_is_not_taken_for_a_key(parse, capsys):
    assert main(["serve", "--api-key", "secret", "org/model"]) == 1
    assert "put the model first" in capsys.readouterr().err
    assert parse("org/model --api-key one two")[1].api_key == ["one", "two"]


def test_a_repeated_flag_adds_up_and_a_context_may_be_written_in_thousands(parse):
    engine, server = parse("DIR --lora-modules a=x --lora-modules b=y --max-model-len 32K")
    assert (server.adapters(), engine.max_model_len) == ({"a": "x", "b": "y"}, 32768)


def test_mistakes_are_reported_before_the_model_loads(capsys, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, named in [
            (["--port", str(taken.getsockname()[1])], "change --host or --port"),
            (["--port=0", "--lora-modules", "nameless"], "name=path"),
            (["--model", "other"], "two models"),
            (["--allowed-local-media-path", str(tmp_path / "missing")], "allowed_local_media_path"),
            (["--port=0", "--ssl-certfile", str(tmp_path / "missing")], "ssl_certfile"),
        ]:
            assert main(["serve", str(tmp_path), *flags]) == 1
            assert named in capsys.readouterr().err


def test_that_command_line_serves_on_four_ranks(folder, ports, tmp_path, serve):
    (template := tmp_path / "t.jinja").write_text("{% for m in messages %}{{ m.role + ': ' + m.content }}{% endfor %}")
    line = (
        f"--host=127.0.0.1 --chat-template={template} --model={folder} --tensor-parallel-size=4 --max-model-len=2048 "
        "--trust_remote_code --enforce-eager --max-lora-rank 128 --limit-mm-per-prompt image=4 --dtype=float32"
    )
    parts = [image(image_file((1200, 900))), image(image_file((900, 600))), "What is this?"]
    expected = serve(trust_request_chat_template=True).tokens(*parts, chat_template=template.read_text())
    with server_process(tmp_path / "log", ports, *line.split()) as (server, client):
        assert client.tokens(*parts) == expected
        psutil.Process(server.pid).children()[0].kill()
        assert server.wait(PATIENCE) == 1
    assert "was killed by signal 9" in (tmp_path / "log").read_text()


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_a_request_picks_an_adapter_by_its_name(tiny_folder, start, ports, tmp_path):
    adapter, merged = tiny.save_adapter(tiny_folder, tmp_path)
    flags = [tiny_folder, *SMALL, "--served-model-name=base", "--lora-modules", f"tuned={adapter.lora_path}"]
    answers = []
    with server_process(tmp_path / "log", ports, *flags) as (_, client):
        assert [model.id for model in client.openai().models.list()] == ["base", "tuned"]
        for name, model in (("base", tiny_folder), ("tuned", merged)):
            [output] = start(model=model).chat(body(image(image_file()))["messages"], tiny.greedy(), use_tqdm=False)
            answers.append(output.outputs[0].token_ids)
            assert client.tokens(image(image_file()), model=name) == answers[-1]
            assert client.chat(model=name).json()["model"] == name
    assert answers[0] != answers[1]


def test_sigterm_drains_and_the_log_holds_no_prompt_or_image(folder, ports, tmp_path):
    log, picture = tmp_path / "log", image(image_file())
    with server_process(log, ports, folder, *SMALL, "--uvicorn-log-level=debug") as (server, client):
        refusal(client.chat("private words", picture, guided_regex="private words("))
        fields = body("private words", picture, stream=True, max_tokens=400, return_token_ids=True)
        with client.stream("POST", CHAT, json=fields) as response:
            server.send_signal(signal.SIGTERM)
            assert sum(len(chunk["choices"][0]["token_ids"]) for chunk in chunks(response)) == 400
        assert server.wait(PATIENCE) == 0
    assert "POST /v1/chat/completions" in log.read_text()
    assert "private" not in log.read_text()
    assert picture["image_url"]["url"][-40:] not in log.read_text()


FAULTY_DEVICE = """
import time
from tilewise.engine.engine import Engine
real = Engine.step
def step(self):
    if self.stats().running == 3:
        {}
    time.sleep(0.01)
    return real(self)
Engine.step = step
"""


@pytest.mark.parametrize("fault", ["raise RuntimeError('the device is lost')", "time.sleep(1000)"])
def test_a_device_that_is_lost_or_hangs_fails_every_client_and_the_process(folder, ports, tmp_path, fault):
    flags, prelude = [folder, *SMALL, "--step-timeout=2"], FAULTY_DEVICE.format(fault)
    with (
        server_process(tmp_path / "log", ports, *flags, prelude=prelude) as (server, client),
        client.stream("POST", CHAT, json=body(stream=True, max_tokens=1800)) as begun,
        ThreadPoolExecutor() as threads,
    ):
        for response in threads.map(lambda _: client.chat(max_tokens=1800), range(2)):
            assert "the engine has" in refusal(response, 503)
        assert chunks(begun)[-1]["error"]["code"] == "engine_stopped"
        try:
            refusal(client.get("/health"), 503)
        except httpx2.TransportError:
            assert server.wait(PATIENCE)
        assert server.wait(PATIENCE) == 1


def test_a_device_that_hangs_during_the_drain_does_not_keep_the_process(folder, ports, tmp_path):
    flags = [folder, *SMALL, "--step-timeout=2", "--shutdown-timeout=0"]
    prelude = FAULTY_DEVICE.format("import os; os.kill(os.getpid(), 15); time.sleep(1000)")
    with server_process(tmp_path / "log", ports, *flags, prelude=prelude) as (server, client):
        assert "shut down" in refusal(client.chat(n=3, max_tokens=1800), 503)
        assert server.wait(PATIENCE) == 1


def test_requests_that_outlast_the_drain_get_an_error(llm, ports, pause):
    with ThreadPoolExecutor() as threads:
        with server_thread(llm, ports, shutdown_timeout=0) as client:
            waiting = threads.submit(httpx2.post, client.url + CHAT, json=body(), trust_env=False)
            wait_until(lambda: llm.stats().running)
        assert "shut down" in refusal(waiting.result(), 503)
