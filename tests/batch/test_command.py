import base64
import json
import shutil
import subprocess
import sys
import threading
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import numpy as np
import pytest
from PIL import Image

import tiny
from tilewise.batch.stage import Stage
from tilewise.cli import main


@pytest.fixture
def batch(tiny_folder, tmp_path, read):
    """Runs the command on a path, or on a list of JSON lines."""

    def run(source, *flags):
        if isinstance(source, list):
            (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, source)))
            source = tmp_path / "rows.jsonl"
        output = tmp_path / "results.jsonl"
        model = ["--model", tiny_folder, "--dtype", "float32", "--max-tokens", 8]
        status = main(list(map(str, ["batch", source, "-o", output, *model, *flags])))
        return status, read(output) if output.exists() else None

    return run


@pytest.fixture(scope="module")
def host(photos):
    over = threading.Event()

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.path == "/slow":
                over.wait()
            elif self.path in ("/loop", "/moved", "/large"):
                self.send_response(200 if self.path == "/large" else 302)
                self.send_header("Location", "/loop" if self.path == "/loop" else "/2.png")
                self.send_header("Content-Length", str(1 << 30) if self.path == "/large" else "0")
                self.end_headers()
            else:
                super().do_GET()

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=photos)) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        over.set()
        server.shutdown()


def test_a_folder_gets_the_python_apis_answers_and_a_mended_image_is_retried(batch, photos, expected, tmp_path, capsys):
    folder = shutil.copytree(photos, tmp_path / "in")
    (folder / "3.png").write_bytes((photos / "3.png").read_bytes()[:200])
    status, results = batch(folder)
    assert (status, [id_ for id_, line in results.items() if line["error"]]) == (3, ["3.png"])
    assert "6/6" in capsys.readouterr().err
    shutil.copy(photos / "3.png", folder)
    status, results = batch(folder, "--retry-failed")
    assert (status, "6 rows, 1 in this run; none failed" in capsys.readouterr().err) == (0, True)
    answers = {f"{number}.png": expected(number).strip() for number in range(6)}
    assert {id_: line["text"] for id_, line in results.items()} == answers
    assert len(set(answers.values())) > 3


def test_images_come_from_paths_hosts_and_stores_and_each_bad_one_fails_alone(batch, photos, expected, host, tmp_path):
    data = (photos / "2.png").read_bytes()
    (tmp_path / "a b.png").write_bytes(data)
    fsspec.filesystem("memory").pipe({"/bucket/2.png": data, "/bucket/large": bytes(200_000)})
    good = ["a b.png", str(photos / "2.png"), (tmp_path / "a b.png").as_uri(), f"{host}/moved", "memory://bucket/2.png"]
    good.append(f"data:image/png;base64,{base64.b64encode(data).decode()}")
    bad = {
        "nowhere.png": "nowhere.png",
        "rows.jsonl": "not an image",
        f"{host}/none": "status 404",
        f"{host}/loop": "redirects more than 3",
        f"{host}/slow": "not fetched within 1 s",
        f"{host}/large": "limit is 100,000",
        "memory://bucket/large": "limit is 100,000",
        "memory://bucket/none": "FileNotFoundError",
        "unheard://of/a.png": "Protocol not known",
    }
    rows = [{"image": image} for image in good] + [{"id": image, "image": image} for image in bad]
    rows.append({"id": 7, "image": [f"{host}/1.png", "a b.png"], "prompt": "Which?"})
    status, results = batch(rows, "--prompt", "Well?", "--media-timeout", 1, "--max-request-bytes", 100_000)
    assert status == 3
    assert {results[f"row-{n}"].get("text") for n in range(1, 7)} == {expected(2, prompt="Well?").strip()}
    assert results["row-6"]["images"] == [None]
    assert results[7]["text"] == expected(1, 2, prompt="Which?").strip()
    for image, message in bad.items():
        assert message in results[image]["error"]["message"]


@pytest.mark.parametrize("where", ["store", "host"])
def test_paths_in_a_remote_table_start_beside_it(batch, photos, expected, host, where):
    (photos / "list.csv").write_text("id,image\na,4.png\n")
    fsspec.filesystem("memory").put([str(photos / "list.csv"), str(photos / "4.png")], "/beside/")
    status, results = batch("memory://beside/list.csv" if where == "store" else f"{host}/list.csv")
    assert (status, results["a"]["text"]) == (0, expected(4).strip())


def test_a_list_from_strangers_can_be_kept_to_named_hosts(batch, host):
    rows = [{"image": f"{host}/1.png"}, {"image": f"zip://a::{host}/1.png"}, {"image": "memory://bucket/2.png"}]
    status, results = batch(rows, "--allowed-media-domains", "*")
    assert (status, [line["error"]["code"] for line in results.values()]) == (3, ["invalid_request"] * 3)
    assert all("--allowed-media-domains" in line["error"]["message"] for line in results.values())
    assert "not public" in results["row-1"]["error"]["message"]


def test_a_list_from_strangers_cannot_climb_out_of_its_folder_in_a_store(batch):
    fsspec.filesystem("memory").pipe("/climbing/in/list.csv", b"id,image\na,../1.png\n")
    _, results = batch("memory://climbing/in/list.csv", "--allowed-media-domains", "*")
    assert "beside the input" in results["a"]["error"]["message"]


def test_a_name_that_begins_with_a_tilde_is_a_name(batch, photos, expected, tmp_path):
    (tmp_path / "in" / "~").mkdir(parents=True)
    for name in ("~/a.png", "~b.png"):
        shutil.copy(photos / "1.png", tmp_path / "in" / name)
    for source in (tmp_path / "in", [{"image": "in/~b.png"}, {"image": "~c.png"}]):
        shutil.copy(photos / "1.png", tmp_path / "~c.png")
        assert [line.get("text") for line in batch(source)[1].values()] == [expected(1).strip()] * 2
        (tmp_path / "results.jsonl").unlink()


def test_a_schema_gives_parsed_answers_and_a_cut_one_is_an_error(batch, photos, tmp_path, capsys):
    schema, output = tmp_path / "schema.json", tmp_path / "results.jsonl"
    schema.write_text(json.dumps({"type": "nonsense"}))
    assert batch(photos, "--schema", schema) == (1, {})
    assert "nonsense" in capsys.readouterr().err
    schema.write_text(json.dumps({"enum": [{"a": 1}, {"b": 2}]}), encoding="utf-16")
    status, results = batch(photos, "--schema", schema, "--max-tokens", 100)
    assert status == 0
    assert all(line["json"] in ({"a": 1}, {"b": 2}) for line in results.values())
    output.unlink()
    status, results = batch(photos, "--schema", schema, "--max-tokens", 1)
    assert (status, {line["error"]["code"] for line in results.values()}) == (3, {"incomplete_json"})


def test_an_adapter_answers_every_row(batch, photos, expected, start, tiny_folder, tmp_path):
    adapter, merged = tiny.save_adapter(tiny_folder, tmp_path)
    _, results = batch(photos, "--lora", adapter.lora_path)
    tuned = [expected(number, llm=start(model=merged)).strip() for number in range(2)]
    assert [results[f"{n}.png"]["text"] for n in range(2)] == tuned != [expected(n).strip() for n in range(2)]


def test_openai_requests_get_openai_results(batch, expected, host, plain, capsys):
    content = [{"type": "image_url", "image_url": {"url": f"{host}/5.png"}}, {"type": "text", "text": "Hm?"}]
    chat = {"model": "gpt-4o", "messages": [{"role": "user", "content": content}], "temperature": 0}
    bodies = {"good": chat, "own": chat | {"max_completion_tokens": 3}, "model": chat | {"model": "other"}}
    bodies |= {"tools": chat | {"tools": [{}]}, "stream": chat | {"stream": True}, "empty": None}
    rows = [{"custom_id": k, "method": "POST", "url": "/v1/chat/completions", "body": v} for k, v in bodies.items()]
    rows += [
        {"custom_id": "text", "url": "/v1/completions", "body": {"prompt": ["a", "b"], "temperature": 0}},
        {"custom_id": "url", "url": "/v1/embeddings", "body": {}},
        {"url": "/v1/chat/completions", "body": chat},
    ]
    assert batch(rows, "--prompt", "Why?") == (1, None)
    assert "leave out --prompt" in capsys.readouterr().err
    status, results = batch(rows, "--served-model-name", "gpt-4o")
    codes = {line["custom_id"]: line["response"]["status_code"] for line in results.values()}
    refused = dict.fromkeys(["tools", "stream", "empty", "url", "row-9"], 400)
    assert (status, codes) == (3, {"good": 200, "own": 200, "text": 200, "model": 404} | refused)
    assert all((line["error"] is None) == (codes[id_] == 200) for id_, line in results.items())
    good, own, text = (results[name]["response"]["body"]["choices"] for name in ("good", "own", "text"))
    assert good[0]["message"]["content"] == expected(5, prompt="Hm?")
    assert own[0]["message"]["content"] == expected(5, prompt="Hm?", tokens=3)
    assert text[1]["text"] == tiny.answer(plain, "b", tiny.greedy(ignore_eos=False)).text


def test_after_kill_9_the_same_command_finishes_the_job(batch, photos, expected, tiny_folder, tmp_path):
    table, output = tmp_path / "rows.csv", tmp_path / "results.jsonl"
    table.write_text("id,image\n" + "".join(f"{n},{photos}/{n % 6}.png\n" for n in range(150)))
    flags = ["--model", tiny_folder, "--dtype", "float32", "--max-tokens", "8", "--max-num-seqs", "1"]
    with subprocess.Popen([sys.executable, "-m", "tilewise", "batch", table, "-o", output, *flags]) as process:
        while process.poll() is None and not (output.exists() and output.read_bytes().count(b"\n") > 3):
            time.sleep(0.005)
        process.kill()
    assert 3 < output.read_bytes().count(b"\n") < 150
    status, results = batch(table)
    answers = [expected(number).strip() for number in range(6)]
    assert status == 0
    assert {id_: line["text"] for id_, line in results.items()} == {str(n): answers[n % 6] for n in range(150)}


def test_the_stage_takes_pixels_bytes_and_several_images_in_a_cell(tiny_folder, photos, expected):
    stage = Stage(model=tiny_folder, dtype="float32", max_tokens=8, image_column="x")
    pixels, data = np.asarray(Image.open(photos / "0.png")), (photos / "1.png").read_bytes()
    batch = stage({"x": [pixels, data, np.array([data, str(photos / "2.png")], dtype=object), None]})
    assert list(batch["text"]) == [expected(0).strip(), expected(1).strip(), expected(1, 2).strip(), ""]
    assert list(map(bool, batch["error"])) == [False, False, False, True]
