"""Each law passes a sound plugin, and fails one that is broken on purpose."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from transformers.models.idefics3 import image_processing_pil_idefics3 as pil_module

from tilewise import testing
from tilewise.contract import Grid, ImagePlan, InputError, Size
from tilewise.testing import Case, LawBroken, Subject
from tilewise_smolvlm.model import SmolVLMVision, model_spec
from tilewise_smolvlm.processor import SmolVLMProcessor as Sound

IMAGE_PROCESSOR = pil_module.Idefics3ImageProcessorPil


@pytest.fixture
def broken(folder, install):
    def broken(processor=Sound, vision=SmolVLMVision, **settings):
        def make_spec(checkpoint):
            config = checkpoint.load_config()
            return replace(
                model_spec(checkpoint), processor=processor(checkpoint, config), vision=lambda: vision(config)
            )

        install(make_spec)
        return Subject(folder, **settings)

    return broken


@pytest.fixture(scope="module")
def sound(folder):
    return Subject(folder, options=[{}, {"do_image_splitting": False}, {"size": {"longest_edge": 160}}], examples=3)


@pytest.mark.parametrize("law", [*testing.LAWS, testing.bfloat16, testing.sensitivity])
def test_a_sound_plugin_passes(sound, law):
    assert law(sound) >= 1


def test_cases_are_the_same_every_time_and_cover_every_option_set(sound, folder):
    cases = list(testing.parity.cases(sound, "parity"))
    again = Subject(folder, options=sound.options, examples=3)
    assert repr(cases) == repr(list(testing.parity.cases(again, "parity")))
    assert [case.options for case in cases] == sound.options
    assert {size.width > size.height for size in cases[0].sizes} == {True, False}


def test_count_fails_a_dropped_row(broken):
    class Vision(SmolVLMVision):
        def arrange(self, features, plan):
            return features.values[1:]

    with pytest.raises(LawBroken, match=r"count is broken by 1x1: .*\[39, 64\], but planned \[40, 64\]"):
        testing.count(broken(vision=Vision))


def test_count_fails_a_tile_of_another_size(broken):
    class Processor(Sound):
        def tiles(self, image, plan):
            return [tile[:24] for tile in super().tiles(image, plan)]

    with pytest.raises(LawBroken, match=r"count is broken by 1x1: the tiles: \[\(24, 32.*the plan has \[\(32, 32"):
        testing.count(broken(Processor))


def test_count_fails_positions_that_are_transposed(broken):
    class Plan(ImagePlan):
        def positions(self):
            return np.arange(len(self.tokens))[None]

    class Processor(Sound):
        def plan(self, size, slot):
            return Plan((Size(32, 32),), (self.row_token,) * 4, self.row_token)

        def tiles(self, image, plan):
            return [torch.zeros(32, 32, 3, dtype=torch.uint8)]

    with pytest.raises(LawBroken, match=r"count is broken by 1x1: the positions' shape: \[1, 4\], but .* \[4, 1\]"):
        testing.count(broken(Processor))


def test_independence_fails_tiles_that_see_each_other(broken):
    class Vision(SmolVLMVision):
        def encode(self, tiles):
            features = super().encode(tiles)
            return features.with_values(features.values + 0.01 * features.values.mean(0))

    subject = broken(vision=Vision, options=[{"do_image_splitting": False}])
    with pytest.raises(LawBroken, match=r"independence is broken by 1x1 with .* in a batch at .*, but alone"):
        testing.independence(subject)


def test_bound_fails_dummy_sizes_that_are_not_the_costliest(broken):
    class Processor(Sound):
        def dummy_sizes(self, options):
            return [Size(96, 64)]

    with pytest.raises(LawBroken, match=r"bound is broken by 1x1: \d+ tokens, but the costliest of dummy_sizes has"):
        testing.bound(broken(Processor))


def test_parity_fails_swapped_rows_and_columns(broken):
    class Processor(Sound):
        def _tokens_of(self, grid):
            return super()._tokens_of(Grid(*reversed(grid)))

    subject = broken(Processor)
    with pytest.raises(LawBroken, match=r"parity is broken by \d+x\d+: \d+ tokens, with .* but the reference has"):
        testing.parity(subject)
    with pytest.raises(LawBroken, match=r"sweep is broken by \d+x\d+: \d+ tokens"):
        testing.sweep(subject)


def test_a_failure_names_the_smallest_size_and_both_values(broken):
    class Processor(Sound):
        def tiles(self, image, plan):
            tiles = super().tiles(image, plan)
            if image.width >= 123 and image.height >= 45:
                tiles[0][2, 3, 1] ^= 1
            return tiles

    expected = r"parity is broken by 123x45: the pixels of tile 0 at \[2, 3, 1\]: \d+, but the reference has \d+"
    with pytest.raises(LawBroken, match=expected):
        testing.parity(broken(Processor), Case((50, 50), (700, 500), (60, 20)))


def test_parity_fails_swapped_tiles(broken):
    class Vision(SmolVLMVision):
        def arrange(self, features, plan):
            first, second, *rest = features
            return torch.cat([second, first, *rest])

    with pytest.raises(LawBroken, match=r"parity is broken by .*: the log-probability at"):
        testing.parity(broken(vision=Vision))


def test_bfloat16_fails_a_tower_that_loses_precision(broken):
    class Vision(SmolVLMVision):
        def arrange(self, features, plan):
            return features.values.round()

    with pytest.raises(LawBroken, match=r"bfloat16 is broken by 1x1: an RMS error of .*, but the reference's is"):
        testing.bfloat16(broken(vision=Vision))


def test_sensitivity_fails_weights_that_ignore_the_image(description, tmp_path):
    def blind(weights):
        return {name: weight * ("connector" not in name) for name, weight in weights.items()}

    with pytest.raises(LawBroken, match="a wrong image moves the log-probabilities by"):
        testing.sensitivity(Subject(testing.save_checkpoint(tmp_path, *description, edit=blind)))


def test_sensitivity_fails_a_decoder_with_no_layer_after_its_early_features(folder, install):
    def make_spec(checkpoint):
        spec = model_spec(checkpoint)
        return replace(spec, decoder=replace(spec.decoder, early_layers=2))

    install(make_spec)
    with pytest.raises(LawBroken, match=r"after 2 of 2 layers.*layers=3"):
        testing.sensitivity(Subject(folder))


def test_parity_without_a_reference_is_not_checked(folder):
    for check in (testing.parity, testing.bfloat16, testing.sweep):
        with pytest.raises(testing.NotChecked, match="no reference"):
            check(Subject(folder, reference=None))


def test_parity_fails_if_it_never_compared(folder):
    class Refusing(testing.TransformersReference):
        def processor_kwargs(self, options):
            return {"size": "none"}

    with pytest.raises(LawBroken, match="parity compared nothing"):
        testing.parity(Subject(folder, reference=Refusing(folder)))


def test_the_reference_is_not_run_on_long_images(sound):
    assert testing.parity(sound, Case((1, 5000)), Case((9000, 100)), Case((40, 30))) == 1


def test_parity_fails_a_reference_with_other_weights(folder, description, tmp_path):
    def nudged(weights):
        return {name: weight * (1.01 if "connector" in name else 1) for name, weight in weights.items()}

    reference = testing.TransformersReference(testing.save_checkpoint(tmp_path, *description, edit=nudged))
    with pytest.raises(LawBroken, match="the log-probability"):
        testing.parity(Subject(folder, reference=reference))


def test_embeddings_fails_a_plan_that_omits_the_markers(broken):
    class Processor(Sound):
        def plan_embeddings(self, item, slot):
            return ImagePlan((), (self.row_token,) * item.rows, self.row_token)

    with pytest.raises(LawBroken, match=r"embeddings is broken by 1x1: \d+ tokens, .* but the images give"):
        testing.embeddings(broken(Processor))


def test_embeddings_allows_a_family_that_tiles_otherwise_among_several_images(broken):
    class Processor(Sound):
        def plan(self, size, slot):
            return super().plan(size, replace(slot, options=self.options_type(do_image_splitting=slot.count == 1)))

    assert testing.embeddings(broken(Processor)) == 2


@pytest.mark.parametrize("axis", [0, 1])
def test_service_fails_memory_that_pillow_takes_for_a_long_image(broken, axis):
    class Processor(Sound):
        def tiles(self, image, plan):
            if image.size[axis] == 100_000:
                Image.new("RGB", (12_000, 12_000), "red").getextrema()
            return super().tiles(image, plan)

    size = ["100000x1", "1x100000"][axis]
    with pytest.raises(LawBroken, match=rf"service is broken by {size}: cutting .* took \d+ MiB, but the limit is"):
        testing.service(broken(Processor))


def test_service_fails_a_valid_image_that_is_refused(broken):
    class Processor(Sound):
        def plan(self, size, slot):
            if size.height > 200 * size.width:
                raise InputError("too thin")
            return super().plan(size, slot)

    with pytest.raises(LawBroken, match="service is broken by 1x201: InputError: too thin"):
        testing.service(broken(Processor))


def test_service_fails_bad_input_that_raises_something_else(broken):
    class Processor(Sound):
        def plan_embeddings(self, item, slot):
            return super().plan_embeddings(replace(item, size=Size(*item.size)), slot)

    with pytest.raises(LawBroken, match=r"service is broken by 1x1: embeddings .*TypeError.*but InputError is owed"):
        testing.service(broken(Processor))


def own_function(*arguments):
    return arguments


@pytest.mark.parametrize(
    ("owner", "name", "value", "told"),
    [
        (IMAGE_PROCESSOR, "do_pad", lambda: False, "do_pad: False, but its source has True"),
        (IMAGE_PROCESSOR, "pad", lambda: own_function, "pad is code from"),
        (pil_module, "MAX_IMAGE_SIZE", iter(range(5000, 9000)).__next__, r"MAX_IMAGE_SIZE is \d+ after loading"),
    ],
    ids=["a default", "a method", "a module"],
)
def test_patching_fails_a_change_to_transformers(broken, monkeypatch, owner, name, value, told):
    class Processor(Sound):
        def hf_processor(self):
            hf = super().hf_processor()
            monkeypatch.setattr(owner, name, value())
            return hf

    with pytest.raises(LawBroken, match=f"patching is broken by .*{told}"):
        testing.patching(broken(Processor))


def test_patching_fails_a_second_load_that_differs(broken):
    edges = iter(range(96, 9000))

    class Processor(Sound):
        def hf_processor(self):
            hf = super().hf_processor()
            hf.image_processor.size.longest_edge = next(edges)
            return hf

    with pytest.raises(LawBroken, match=r"patching is broken by .*: size at the second load"):
        testing.patching(broken(Processor))


def test_the_sweep_finds_a_boundary_that_is_one_pixel_off(broken):
    class Processor(Sound):
        def plan(self, size, slot):
            return super().plan(Size(size.width, size.height + (min(size) > 300)), slot)

    with pytest.raises(LawBroken, match="sweep is broken by"):
        testing.sweep(broken(Processor))


def test_the_sweep_takes_a_plugins_own_counter(folder):
    subject, asked = Subject(folder, reference=None), []

    def counter(size, options):
        asked.append(size)
        return None if size == (1, 1) else len(subject.plans(Case(size))[0].tokens)

    assert testing.sweep(subject, 300, counter) == 299
    assert len(set(asked)) == 300
    assert {(1, 100_000), (100_000, 1)} <= set(asked)
    with pytest.raises(LawBroken, match=r"sweep is broken by 1x1: the number of tokens: \d+, but the reference has 3"):
        testing.sweep(subject, 300, lambda size, options: 3)
