"""Each generation against transformers, and the sizes that break other engines."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tilewise import InputError, testing
from tilewise.contract import Size
from tilewise.testing import Case
from tilewise_qwenvl.scaling import Scaling

from .variants import full_size, small


@pytest.mark.parametrize("law", [*testing.LAWS, testing.sensitivity])
def test_the_plugin_obeys_the_law(subject, law):
    law(subject)


def test_bfloat16_is_as_exact_as_the_references(subject):
    testing.bfloat16(subject, Case((300, 200), (90, 250)))


def test_plans_have_the_references_token_counts(subject):
    assert testing.sweep(subject, 50) > 100


@pytest.mark.parametrize("generation", ["2.5", "3"])
def test_no_image_outgrows_the_dummy_at_the_published_sizes(generation, tmp_path):
    subject = testing.Subject(testing.save_metadata(tmp_path, *full_size(generation)))
    testing.bound(subject)
    [plan] = subject.plans(Case(*subject.spec.processor.dummy_sizes(subject.parsed({}))))
    assert plan.patches(subject.spec.processor.patch_size) == [65536]


def test_small_images_and_those_of_exactly_200_to_1_are_scaled_as_the_reference_does(subject):
    sizes = [(332, 27), (26, 28), (1000, 5), (1, 1)]
    assert testing.parity(subject, Case(*sizes), Case(*(size[::-1] for size in sizes))) == 2


@pytest.mark.parametrize("turn", [1, -1])
def test_an_image_beyond_200_to_1_is_served_as_if_squeezed(subject_of, turn):
    subject, beyond, limit = subject_of("2.5"), Case((1093, 5)[::turn]), Case((1000, 5)[::turn])
    squeezed = subject.answer(limit, [beyond.images()[0].resize(limit.sizes[0])])
    assert subject.answer(beyond).logprobs.equal(squeezed.logprobs)


def test_windows_that_are_whole_cut_short_or_alone_are_the_references(subject_of):
    assert testing.parity(subject_of("2.5"), Case((224, 112), (252, 364), (56, 84))) == 1


def test_yarn_is_the_references(tmp_path):
    config, tokenizer, files = small("2.5")
    config["rope_scaling"] |= {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    subject = testing.Subject(testing.save_checkpoint(tmp_path, config, tokenizer, files))
    assert testing.parity(subject, Case((200, 120))) == 1


@settings(derandomize=True, deadline=None, database=None, max_examples=12)
@given(least=st.integers(1, 300_000), most=st.integers(1, 300_000))
@example(least=3136, most=3136)
@example(least=200_704, most=200_704)
@example(least=3136, most=211 * 28 * 28)  # a prime number of cells
def test_the_dummy_is_the_costliest_image_in_any_range_of_pixels(least, most):
    scaling = Scaling(28, least, most)
    sizes = [Size(width, height) for height in range(1, 130, 3) for width in range(1, 200 * height + 1, 2 + height)]
    sizes += [Size(width, height) for height in range(130, 900, 13) for width in range(height, 9000, 97)]
    assert max(scaling.grid(size).area for size in sizes) <= scaling.grid(scaling.costliest()).area


def test_either_end_of_the_range_can_be_given_alone_under_either_name(subject_of):
    def tile(image, **options):
        return subject_of("2").plans(Case(image, options=options))[0].tiles[0]

    assert tile((900, 900), max_pixels=112**2) == tile((900, 900), size={"longest_edge": 112**2}) == (112, 112)
    assert tile((10, 10), min_pixels=140**2) == tile((10, 10), size={"shortest_edge": 140**2}) == (140, 140)
    assert tile((10, 10), max_pixels=112**2) == (56, 56)


@pytest.mark.parametrize("options", [{"max_pixels": 0}, {"min_pixels": 10**12}, {"fps": 2}])
def test_an_option_out_of_range_is_refused_by_name(subject_of, options):
    with pytest.raises(InputError, match=next(iter(options))):
        subject_of("2").parsed(options)
