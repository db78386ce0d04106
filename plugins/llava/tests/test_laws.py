"""Each variant against transformers, and the inputs that break other engines."""

import pytest

from tilewise import testing
from tilewise.testing import Case

from .variants import INTERLEAVE, LLAVA, NEXT, NEXT_SIGLIP, ONEVISION, VARIANTS

PADDING = LLAVA.but(images={"image_processor_type": "LlavaImageProcessor", "do_pad": True})


def both_ways(*sizes):
    return [*sizes, *(size[::-1] for size in sizes)]


@pytest.fixture(params=VARIANTS)
def subject(request, subject_of):
    return subject_of(VARIANTS[request.param])


@pytest.mark.parametrize("law", testing.LAWS)
def test_the_plugin_obeys_the_law(subject, law):
    law(subject)


def test_a_wrong_image_changes_the_result(subject):
    testing.sensitivity(subject)


@pytest.mark.parametrize(("name", "sizes"), [("1.5", 200), ("Interleave", 16), ("NeXT", 1000), ("OneVision", 1000)])
def test_plans_have_the_token_counts_of_transformers(subject_of, name, sizes):
    """transformers cannot forecast Interleave's count, so there it processes each image."""
    assert testing.sweep(subject_of(VARIANTS[name]), sizes) > sizes // 4


@pytest.mark.parametrize("size", both_ways((161, 184), (342, 304)), ids=str)
def test_next_unpads_as_transformers_does_where_rounding_decides(subject_of, size):
    testing.parity(subject_of(NEXT), Case(size))


@pytest.mark.parametrize("size", both_ways((1, 200)), ids=str)
def test_next_follows_transformers_when_unpadding_leaves_no_patch(subject_of, size):
    testing.parity(subject_of(NEXT), Case(size))


@pytest.mark.parametrize("size", both_ways((700, 840), (950, 1256)), ids=str)
@pytest.mark.parametrize("variant", [INTERLEAVE, NEXT_SIGLIP], ids=["one tile", "NeXT"])
def test_a_siglip_tower_keeps_every_patch(subject_of, variant, size):
    testing.parity(subject_of(variant), Case(size))


@pytest.mark.parametrize("size", both_ways((800, 1100)), ids=str)
def test_onevision_pools_a_large_canvas_as_transformers_does(subject_of, size):
    """The published limit of 9 tiles would take prompts of 7000 tokens."""
    limit = {"vision_aspect_ratio": "anyres_max_2"}
    subject = subject_of(ONEVISION.but(config=limit, processor=limit))
    [plan] = subject.plans(Case(size))
    assert plan.canvas.pooled.area < plan.canvas.unpadded.area
    testing.parity(subject, Case(size))


def test_onevision_profiles_the_longest_canvas_that_it_does_not_pool(subject_of):
    subject = subject_of(ONEVISION)
    testing.bound(subject, *(Case((width, 2304)) for width in range(600, 800)))


@pytest.mark.parametrize("size", both_ways((1, 5000)), ids=str)
def test_a_line_of_pixels_is_cropped_to_its_middle(subject_of, size):
    image = testing.picture(size)
    left, top = (max(0, length // 2 - 20) for length in size)
    middle = image.crop((left, top, size[0] - left, size[1] - top))
    subject = subject_of(LLAVA)
    [ours] = subject.spec.processor.tiles(image, *subject.plans(Case(size)))
    [theirs] = subject.reference.prepare("<image>", [middle], {}).tiles
    assert (ours.int() - theirs.int()).abs().max() <= 1


def test_do_pad_is_the_checkpoints_unless_a_request_says_otherwise(subject_of):
    sizes = both_ways((500, 333))
    testing.parity(subject_of(PADDING), Case(*sizes), Case(*sizes, options={"do_pad": False}))


def test_a_request_can_pad_where_the_checkpoint_would_crop(subject_of):
    subject = testing.Subject(subject_of(LLAVA).checkpoint.folder, reference=subject_of(PADDING).reference)
    testing.parity(subject, Case((500, 333), options={"do_pad": True}))


def test_padding_a_long_image_takes_bounded_memory(subject_of):
    testing.service(subject_of(PADDING), Case((1, 100_000), (100_000, 1)))


FULL = {"vision_feature_select_strategy": "full"}
DEFAULT = {"vision_feature_select_strategy": "default"}
FEATURES = {
    "several layers": LLAVA.but(config={"vision_feature_layer": [-1, 0, 1]}),
    "several layers on a canvas": NEXT.but(config={"vision_feature_layer": [-2, -3]}),
    "the class token too": LLAVA.but(config={**FULL, "multimodal_projector_bias": False}, processor=FULL),
    "SigLIP less a patch": INTERLEAVE.but(config=DEFAULT, processor=DEFAULT),
}


@pytest.mark.parametrize("features", FEATURES)
def test_the_projector_takes_the_features_that_the_config_names(subject_of, features):
    testing.parity(subject_of(FEATURES[features]), Case((300, 100)))


def test_a_siglip_canvas_has_no_class_token_to_drop_whatever_the_strategy(subject_of):
    folder = subject_of(NEXT_SIGLIP.but(config=DEFAULT)).checkpoint.folder
    testing.parity(testing.Subject(folder, reference=subject_of(NEXT_SIGLIP).reference), Case((300, 100)))


@pytest.mark.parametrize("variant", [LLAVA, ONEVISION], ids=["1.5", "OneVision"])
def test_bfloat16_is_about_as_exact_as_in_transformers(subject_of, variant):
    testing.bfloat16(subject_of(variant), Case((300, 200)))
