import json
import os
import resource
import shutil
import signal
import tracemalloc
from pathlib import Path

import pytest

from tilewise import EngineDeadError
from tilewise.batch.job import Summary

IDS = list("0123456789")
STORED = Path(__file__).parent / "format-1"


def stop_at(job, id_, error):
    def stop(row):
        if row.id == id_:
            job.before_answer = lambda row: None
            raise error

    job.before_answer = stop


def test_a_file_cut_at_any_byte_resumes_with_no_row_lost_or_repeated(job):
    job.write("a,1.png", "é,2.png")
    job.run()
    whole = job.output.read_bytes()
    for cut in range(whole.index(b"\n") - 2, len(whole) + 1):
        job.output.write_bytes(whole[:cut])
        job.run()
        assert job.output.read_bytes() == whole
        assert len(job.asked) == 2 - whole[: cut + 1].count(b"\n")
    job.output.write_bytes(whole[:-30] + bytes(100_000))
    job.run()
    assert job.output.read_bytes() == whole


def test_a_finished_job_loads_no_model_and_still_reports_its_failures(job):
    job.failing = {"3"}
    assert job.run() == Summary(total=10, failed=1, answered_now=10)
    assert job.run() == Summary(total=10, failed=1, answered_now=0)
    assert job.starts == 1


def test_a_retry_that_is_stopped_halfway_loses_nothing_and_runs_only_failed_rows(job):
    job.failing = {"1", "5", "8"}
    job.run()
    job.output.chmod(0o600)
    job.failing = set()
    stop_at(job, "5", EngineDeadError("lost"))
    with pytest.raises(EngineDeadError):
        job.run(retry_failed=True)
    asked = job.asked
    assert job.run().failed == 0
    assert (sorted(asked + job.asked), job.ids()) == (["1", "5", "8"], IDS)
    assert job.output.stat().st_mode & 0o777 == 0o600


def test_a_retry_may_have_only_the_failed_rows_as_its_input(job):
    job.failing = {"1"}
    job.run()
    job.failing = set()
    job.write("1,mended.png")
    assert (job.run(retry_failed=True).failed, job.asked, job.ids()) == (0, ["1"], IDS)


def test_error_lines_survive_a_retry_whose_model_does_not_load(job):
    job.failing = {"1"}
    job.run()
    before, job.start = job.output.read_bytes(), lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError):
        job.run(retry_failed=True)
    assert job.output.read_bytes() == before


@pytest.mark.parametrize("retry", [False, True])
def test_a_full_disk_leaves_whole_lines_and_the_job_resumes(job, retry):
    if retry:
        job.failing = {"9"}
        job.run()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))  # as a full disk, it cuts a write short
    try:
        with pytest.raises(OSError, match=r"results\.jsonl cannot be written.*the same command resumes"):
            job.run(retry_failed=retry)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert job.ids() == (IDS if retry else IDS[:4])
    assert sorted(file.name for file in job.output.parent.iterdir()) == ["model", "results.jsonl", "rows.csv"]
    job.run(retry_failed=retry)
    assert job.ids() == IDS


def test_ctrl_c_keeps_what_was_finished(job):
    job.before_answer = lambda row: row.id == "2" and signal.raise_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        job.run()
    asked = job.asked
    assert 0 < len(asked) < 10
    job.run()
    assert sorted(asked + job.asked) == job.ids() == IDS


@pytest.mark.parametrize("retry", [False, True])
def test_a_second_job_on_the_same_output_is_refused(job, retry):
    def intrude(row):
        with pytest.raises(ValueError, match="another job is writing"):
            job.run()

    if retry:
        job.failing = {"9"}
        job.run()
    job.before_answer = intrude
    assert job.run(retry_failed=retry).answered_now == (1 if retry else 10)
    assert job.ids() == IDS


@pytest.mark.parametrize("text", ["my notes", '{"id": "1", "text": "x"}', '{"id": "1"}\n', '{"id": \n', "[1]\n"])
def test_a_file_that_is_not_ours_is_left_as_it_is(job, text):
    job.output.write_text(text)
    with pytest.raises(ValueError, match=r"line 1 of .* is not a result"):
        job.run(retry_failed=True)
    assert job.output.read_text() == text


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("prompt", {"prompt": "Why?"}),
        ("system-prompt", {"system_prompt": "Be brief. " * 20}),
        ("max-tokens", {"max_tokens": 9}),
        ("temperature", {"temperature": 1}),
        ("schema", {"schema": {"type": "object"}}),
        ("lora", {"lora": str(STORED)}),
        ("model", {"engine": {"model": STORED}}),
        ("tokenizer", {"engine": {"tokenizer": STORED}}),
        ("dtype", {"engine": {"dtype": "float16"}}),
        ("seed", {"engine": {"seed": None}}),
        ("load-format", {"engine": {"load_format": "dummy"}}),
        ("max-model-len", {"engine": {"max_model_len": 99}}),
        ("chat-template", {"engine": {"chat_template": "{{ messages }}" * 50}}),
        ("mm-processor-kwargs", {"engine": {"mm_processor_kwargs": {"do_image_splitting": False}}}),
    ],
)
def test_a_setting_that_changes_answers_is_refused_by_name(job, name, options):
    job.run()
    with pytest.raises(ValueError, match=f"cannot be resumed: --{name} was .* and is now"):
        job.run(**options)


def test_files_count_by_their_content_and_settings_of_speed_do_not_count(job, tmp_path):
    (job.model / "model.safetensors").write_bytes(bytes(3 << 20))
    (template := tmp_path / "chat.jinja").write_text("a")
    job.run(engine={"chat_template": template})
    moved = shutil.copytree(job.model, tmp_path / "moved")
    engine = {"model": moved, "chat_template": template, "max_num_seqs": 3, "tensor_parallel_size": 2}
    assert job.run(engine=engine, max_tokens="512", temperature="0", media_timeout=1).answered_now == 0
    template.write_text("b")
    (moved / "model.safetensors").write_bytes(bytes(2 << 20) + b"\1" * (1 << 20))
    with pytest.raises(ValueError, match=r'--model was .*--chat-template was "a" and is now "b"'):
        job.run(engine=engine)


def test_rows_may_be_added_moved_and_removed_between_runs_but_not_changed(job, caplog):
    job.write("a,1.png", "b,2.png", "c,3.png")
    job.failing = {"c"}
    job.run()
    job.write("d,4.png", "c,3.png", "a,1.png")
    job.run()
    assert job.asked == ["d"]
    assert "keeps 1 results whose rows are no longer in the input" in caplog.text
    for rows, message in [
        (["a,9.png"], "row 'a' .* has changed .* delete that result's line"),
        (["a,1.png", "c,9.png"], "row 'c' .* has changed .* add --retry-failed"),
        (["x,1.png"], "results of another input"),
    ]:
        job.write(*rows)
        with pytest.raises(ValueError, match=message):
            job.run()
    job.write("a,1.png", "c,9.png")
    job.run(retry_failed=True)
    assert job.asked == ["c"]


def test_an_input_that_changes_under_the_job_gets_no_unchecked_answer(job):
    start = job.start
    job.start = lambda *arguments: job.write("0,0.png", "0,0.png", "1,other.png") or start(*arguments)
    with pytest.raises(ValueError, match="changed while the job ran"):
        job.run()
    assert job.ids() == ["0"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [(["a,1.png", "b,2.png", "a,3.png"], "line 2 and line 4 both have the id 'a'"), ([], "no rows")],
)
def test_repeated_ids_and_an_empty_input_are_refused_before_a_model_loads(job, rows, message):
    job.write(*rows)
    with pytest.raises(ValueError, match=message):
        job.run()
    assert job.starts == 0


def test_any_file_name_is_one_line_of_utf_8_and_resumes(job, tmp_path):
    job.input, names = tmp_path / "folder", ["a\n\u2028.png", os.fsdecode(b"\xff.png")]
    job.input.mkdir()
    for name in names:
        (job.input / name).touch()
    job.run()
    assert (job.ids(), job.run().answered_now) == (names, 0)
    (job.input / names[0]).write_text("another picture")
    with pytest.raises(ValueError, match="has changed"):
        job.run()


def test_results_in_format_1_still_resume_and_a_later_format_is_refused(job):
    """These files are what users have stored. They are never to be written again."""
    job.input, job.model, stored = STORED / "rows.csv", STORED / "model", (STORED / "results.jsonl").read_text()
    job.output.write_text(stored)
    assert job.run(prompt="What is this?") == Summary(total=3, failed=1, answered_now=1)
    assert job.output.read_text().startswith(stored)
    job.output.write_text(json.dumps({"id": "a", "tilewise": {"format": 2}}))
    with pytest.raises(ValueError, match="has format 2"):
        job.run()


def test_memory_does_not_grow_with_the_rows(job):
    """The further rows' ids alone take 2.5 MB, far above the 0.2 MB by which Python's free lists vary."""
    job.before_answer, peaks = lambda row: job.asked.clear(), []
    for count in (500, 3000):
        job.write(*(f"{number:01000},{number}.png" for number in range(count)))
        tracemalloc.start()
        job.run()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 500_000
