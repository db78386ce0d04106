"""Positions with three axes and features for early layers, in every way that the engine can run a request.

Qwen3-VL has both. Each answer is compared with transformers' own, token by token.
"""

import pytest
import torch

from tilewise import LLM, InputError, testing
from tilewise.contract import Grid, ImageEmbeddings
from tilewise.engine.speculation import Drafter
from tiny import greedy, run, save_adapter

from .variants import IMAGE

OPTIONS = {"min_pixels": 1024, "max_pixels": 65536}
WIDE, TALL = testing.picture((224, 160)), testing.picture((64, 192))


def prompt(text, *images):
    return {"prompt": text.replace("@", IMAGE), "multi_modal_data": {"image": list(images)}}


FORTY = prompt("Look@?!", WIDE)
MIXED = [FORTY, prompt("@and@What is this?", TALL, WIDE), prompt("What is@", TALL), prompt("Look at the@@", WIDE, TALL)]


@pytest.fixture(scope="module")
def qwen(subject_of):
    return subject_of("3")


@pytest.fixture(scope="module")
def start(qwen):
    usual = {"dtype": "float32", "block_size": 16, "max_model_len": 512, "mm_processor_kwargs": OPTIONS}
    return lambda model=qwen.checkpoint.folder, **options: LLM(model, **usual | options)


@pytest.fixture(scope="module")
def check(qwen):
    """Runs the prompts together, and expects each answer to be the reference's for that prompt alone."""
    banned = dict.fromkeys(qwen.spec.processor.hf.encode("<|image_pad|>"), -100)

    def check(llm, prompts, tokens=8, reference=qwen.reference, **arguments):
        outputs = run(llm, prompts, greedy(tokens, logit_bias=banned), **arguments)
        for one, output in zip(prompts, outputs, strict=True):
            prepared = reference.prepare(one["prompt"], one["multi_modal_data"]["image"], OPTIONS)
            answer = output.outputs[0]
            theirs = reference.logprobs(prepared, answer.token_ids, torch.float32)[range(tokens), answer.token_ids]
            ours = [step[token].logprob for step, token in zip(answer.logprobs, answer.token_ids, strict=True)]
            assert output.prompt_token_ids == prepared.tokens
            assert ours == pytest.approx(theirs.tolist(), abs=1e-3)
        return outputs

    return check


def test_a_prompt_of_40_tokens_is_served_in_steps_of_32(start, check):
    [output] = check(start(max_num_batched_tokens=32), [FORTY])
    assert len(output.prompt_token_ids) == 40


@pytest.mark.parametrize("overlap", [False, True])
def test_small_steps_cut_a_batch_anywhere(start, check, overlap):
    check(start(max_num_batched_tokens=7, async_scheduling=overlap), MIXED)


def test_prefix_hits_may_end_inside_an_image_or_after_it(start, check):
    llm = start()
    check(llm, [FORTY, MIXED[1]])
    outputs = check(llm, [prompt("Look@ and@", WIDE, TALL), prompt("@and@What is the image?", TALL, WIDE)])
    assert [output.num_cached_tokens for output in outputs] == [32, 48]


def test_the_same_rows_on_another_grid_share_tokens_but_no_blocks(start):
    llm = start()
    rows = llm.embed_images([WIDE], use_tqdm=False)[0].values
    wide, tall = (
        run(llm, [prompt("@this", ImageEmbeddings(rows, grid=Grid(*sides)))])[0] for sides in [(10, 14), (14, 10)]
    )
    assert wide.prompt_token_ids == tall.prompt_token_ids
    assert tall.num_cached_tokens == 0
    assert wide.outputs[0].cumulative_logprob != pytest.approx(tall.outputs[0].cumulative_logprob, abs=1e-2)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("caches", [False, True])
def test_preempted_requests_resume_at_the_right_positions(start, check, overlap, caches):
    kept = {"enable_prefix_caching": caches, "mm_processor_cache_gb": int(caches), "async_scheduling": overlap}
    llm = start(max_model_len=128, num_gpu_blocks_override=9, max_num_batched_tokens=24, **kept)
    check(llm, MIXED, 40)
    assert llm.stats().preemptions > 0


def test_guessed_tokens_take_the_positions_that_follow_an_image(start, check, monkeypatch):
    [plain] = check(start(num_speculative_tokens=0), [FORTY], 20)
    whole = plain.prompt_token_ids + plain.outputs[0].token_ids
    monkeypatch.setattr(Drafter, "draft", lambda self, tokens: [*whole[len(tokens) :][:3], 0])  # right, then wrong
    llm = start()
    check(llm, [FORTY], 20)
    assert llm.stats().steps < 10


def test_an_adapter_on_two_ranks_equals_the_merged_model_beside_requests_without_it(start, check, qwen, tmp_path):
    adapter, merged = save_adapter(qwen.checkpoint.folder, tmp_path)
    llm = start(tensor_parallel_size=2, enable_lora=True, max_num_batched_tokens=32)
    try:
        check(llm, MIXED)
        check(llm, MIXED, reference=testing.TransformersReference(merged), lora_request=adapter)
    finally:
        llm.shutdown()


def test_an_adapter_fits_weights_that_were_published_under_other_names(start, check, subject_of, tmp_path):
    folder = subject_of("2.5").checkpoint.folder
    adapter, merged = save_adapter(folder, tmp_path)
    check(
        start(folder, enable_lora=True), [FORTY], reference=testing.TransformersReference(merged), lora_request=adapter
    )


def test_embeddings_laid_end_to_end_each_get_their_own_grid(start):
    llm = start()
    rows = torch.cat([item.values for item in llm.embed_images([TALL, WIDE], use_tqdm=False)])
    data = {"image_embeds": rows, "image_grid_thw": torch.tensor([[1, 12, 4], [1, 10, 14]])}
    embedded, pictured = run(llm, [MIXED[1] | {"multi_modal_data": {"image": data}}, MIXED[1]])
    assert embedded.prompt_token_ids == pictured.prompt_token_ids
    assert embedded.outputs[0].cumulative_logprob == pytest.approx(pictured.outputs[0].cumulative_logprob, abs=1e-3)


@pytest.mark.parametrize("grid", [None, Grid(4, 4), Grid(3, 13), Grid(-2, -12), Grid(2**30, 2**30)])
def test_embeddings_without_a_grid_that_fits_are_refused(qwen, grid):
    item = ImageEmbeddings(torch.zeros(6, qwen.spec.decoder.row_width), grid=grid)
    with pytest.raises(InputError, match="image_grid_thw"):
        run(qwen.llm(), [prompt("@", item)])


def test_a_prompt_without_the_markers_is_told_what_to_write(qwen):
    with pytest.raises(InputError, match=r"write <\|vision_start\|><\|image_pad\|><\|vision_end\|>"):
        run(qwen.llm(), [prompt("<|image_pad|>", TALL)])
