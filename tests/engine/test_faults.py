import io
import re
import signal

import pytest
import torch

from tilewise import ImageEmbeddings, InputError, RequestError, SamplingParams, testing
from tilewise.layers.decoder import Decoder
from tilewise.runner.runner import Runner
from tilewise_smolvlm.model import SmolVLMVision
from tilewise_smolvlm.processor import SmolVLMPlan, SmolVLMProcessor
from tiny import WIDTH, assert_same, greedy, mixed, prompt, run


def truncated_jpeg():
    file = io.BytesIO()
    testing.picture((200, 200)).save(file, "JPEG")
    return file.getvalue()[: file.tell() // 2]


BAD = {
    "1 images, but 0 placeholders; write <image>": prompt((8, 8)) | {"prompt": "What is this?"},
    "0 images, but 1 placeholders": "<image>",
    "5 images, but the limit is 4; raise limit_mm_per_prompt": prompt(*[(8, 8)] * 5),
    "must fit in 200": prompt(*[(90, 90)] * 4),
    "characters cannot fit": "a" * 10**6,
    "the prompt is empty": {"prompt_token_ids": []},
    "not an image": prompt(b"%PDF-1.7"),
    "image 1: ": prompt((8, 8), "no-such-file.png"),
    f"are 7 wide, but must be {WIDTH}": prompt(torch.zeros(4, 7)),
    "NaN": prompt(torch.full((4, WIDTH), torch.nan)),
    "beyond 32768": prompt(torch.full((4, WIDTH), 1e30)),
    "have 8 rows, but their image takes 40": prompt(ImageEmbeddings(torch.zeros(8, WIDTH), (90, 90))),
    "holds 100000, but token ids run from 0": {"prompt_token_ids": [1, 100000]},
    "holds -1": {"prompt_token_ids": [-1]},
    "whole numbers": {"prompt_token_ids": [1.5]},
    "half of a character": "\ud83d",
    "max_slice_nums is not supported": prompt((8, 8), mm_processor_kwargs={"max_slice_nums": 1}),
    "memory was set aside": prompt((8, 8), mm_processor_kwargs={"size": {"longest_edge": 200}}),
    "only key is 'image'": {"prompt": "a", "multi_modal_data": {"video": []}},
    "['prompt_embeds'] is not supported": {"prompt_embeds": torch.zeros(1)},
    "a string or a dict": 7,
}


@pytest.fixture(scope="module")
def limited(start):
    return start(limit_mm_per_prompt={"image": 4}, max_model_len=200)


@pytest.mark.parametrize("cause", BAD)
def test_bad_input_names_its_request_and_its_cause_before_any_model_work(limited, cause):
    steps = limited.stats().steps
    with pytest.raises(InputError, match=f"^request 1: .*{re.escape(cause)}"):
        run(limited, [prompt((8, 8)), BAD[cause]])
    assert limited.stats().steps == steps


@pytest.mark.parametrize("settings", [{"logit_bias": {10**6: 1}}, {"stop_token_ids": [-2]}, {"logprobs": 21}], ids=str)
def test_sampling_parameters_are_checked_against_the_model(limited, settings):
    with pytest.raises(InputError, match=f"^request 0: {next(iter(settings))}"):
        run(limited, "a", SamplingParams(**settings))


def test_with_return_exceptions_errors_stand_in_place_and_the_rest_complete(fresh, plain):
    results = run(fresh, ["<image>", prompt(truncated_jpeg()), *mixed()], return_exceptions=True)
    assert [(type(error), error.index) for error in results[:2]] == [(InputError, 0), (InputError, 1)]
    assert_same(results[2:], run(plain, mixed()))


def test_a_late_fault_is_raised_with_the_finished_outputs(fresh, plain):
    with pytest.raises(InputError, match=r"^request 4: .*truncated") as raised:
        run(fresh, [*mixed(), prompt(truncated_jpeg())])
    assert_same(raised.value.outputs[:4], run(plain, mixed()))
    assert fresh.stats().used_blocks == 0


@pytest.mark.parametrize(
    ("owner", "method", "is_culprit"),
    [
        (SmolVLMProcessor, "plan", lambda size, slot: size == (13, 13)),
        (SmolVLMPlan, "positions", None),
        (SmolVLMProcessor, "tiles", lambda image, plan: image.size == (13, 13)),
        (SmolVLMVision, "encode", lambda tiles: any(tile.max() == -1 for tile in tiles)),
        (SmolVLMVision, "arrange", lambda features, plan: len(plan.tiles) == 1),
        (Decoder, "embed", lambda ids, *rest: (ids == 0).any() and ids.any()),  # a tape is recorded on zeros alone
    ],
    ids=["plan", "positions", "tiles", "encode", "arrange", "decoder"],
)
def test_code_that_raises_for_one_request_costs_only_that_request(fresh, plain, monkeypatch, owner, method, is_culprit):
    expected, original = run(plain, mixed(), greedy(logit_bias={0: -100})), getattr(owner, method)

    def faulty(self, *arguments):
        if is_culprit(*arguments) if is_culprit else len(self.tiles) == 1:
            raise ZeroDivisionError("a fault")
        return original(self, *arguments)

    monkeypatch.setattr(owner, method, faulty)
    black = torch.zeros(3, 13, 13, dtype=torch.uint8)
    culprit = prompt(black, text="!", mm_processor_kwargs={"do_image_splitting": False})
    error, *others = run(fresh, [culprit, *mixed()], greedy(logit_bias={0: -100}), return_exceptions=True)
    assert str(error) == "request 0: ZeroDivisionError: a fault"
    assert isinstance(error, RequestError)
    assert isinstance(error.__cause__, ZeroDivisionError)
    assert_same(others, expected)


def test_a_step_that_runs_out_of_memory_is_retried_smaller(fresh, plain, monkeypatch):
    expected, original = run(plain, mixed()), SmolVLMVision.encode

    def cramped(self, tiles):
        if len(tiles) > 2:
            raise torch.OutOfMemoryError
        return original(self, tiles)

    monkeypatch.setattr(SmolVLMVision, "encode", cramped)
    assert_same(run(fresh, mixed()), expected)


def test_rows_that_overflow_spoil_neither_their_batch_nor_their_blocks(fresh, plain, monkeypatch):
    monkeypatch.setattr(Runner, "take_embeddings", lambda *arguments: torch.full((4, WIDTH), torch.inf))
    poison = prompt(torch.zeros(4, WIDTH))
    for params in (greedy(), greedy(temperature=1, seed=0, top_p=0.9)):
        error, *others = run(fresh, [poison, *mixed()], params, return_exceptions=True)
        assert "overflows" in str(error)
        assert_same(others, run(plain, mixed(), params))


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("together", [False, True])
def test_rows_that_overflow_fail_none_that_share_the_text_before_them(start, plain, monkeypatch, overlap, together):
    monkeypatch.setattr(Runner, "take_embeddings", lambda *arguments: torch.full((4, WIDTH), torch.inf))
    llm, opening = start(async_scheduling=overlap), "You are a helpful assistant. Be concise. " * 2
    poison = prompt(torch.zeros(4, WIDTH)) | {"prompt": f"{opening}<image>?"}
    others = [f"{opening}Why?", f"{opening}How?"]
    for _ in range(2):
        error, *outputs = run(llm, [poison, *others * together], return_exceptions=True)
        assert "overflows" in str(error)
        assert_same(outputs or run(llm, others), run(plain, others))
        llm.reset_prefix_cache()
    assert llm.stats().used_blocks == 0


def test_a_file_that_changes_fails_its_own_request_and_not_an_equal_image(fresh, plain, tmp_path, monkeypatch):
    path = tmp_path / "a.png"
    testing.picture((40, 40)).save(path)
    data, add = path.read_bytes(), fresh._engine.add
    monkeypatch.setattr(fresh._engine, "add", lambda *arguments: path.write_bytes(b"gone") and add(*arguments))
    error, output = run(fresh, [prompt(path), prompt(data)], return_exceptions=True)
    assert "changed after it was submitted" in str(error)
    assert_same([output], run(plain, [prompt(data)]))


@pytest.mark.parametrize("at", [1, 2, 5])
def test_the_llm_is_usable_after_ctrl_c_in_the_middle_of_a_step(fresh, plain, monkeypatch, at):
    original, calls = Decoder.logits, iter(range(1, 10**6))

    def interrupted(self, states):
        if next(calls) == at:
            signal.raise_signal(signal.SIGINT)
        return original(self, states)

    monkeypatch.setattr(Decoder, "logits", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run(fresh, mixed())
    assert_same(run(fresh, mixed()), run(plain, mixed()))
    assert fresh.stats().used_blocks == 0
