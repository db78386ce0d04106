from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

import tilewise_kernels as kernels
from tilewise_kernels import resizing
from tilewise_kernels.llvm import compiler, resample

sides = st.integers(1, 40) | st.integers(20, 700)
sizes = st.tuples(sides, sides)


def noise(size, levels=256):
    values = np.random.default_rng(size).integers(0, levels, (size[1], size[0], 3)) * (255 // (levels - 1))
    return Image.fromarray(values.astype(np.uint8))


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(sizes, sizes, st.sampled_from(Image.Resampling), st.sampled_from([2, 256]))
@example((25, 2500), (30, 900), Image.Resampling.BICUBIC, 256)
@example((25, 2501), (30, 900), Image.Resampling.BICUBIC, 256)
@example((30000, 22), (22, 23), Image.Resampling.LANCZOS, 2)
@example((1024, 768), (2048, 384), Image.Resampling.BILINEAR, 256)
def test_resize_gives_pillows_very_bytes(before, after, method, levels):
    image = noise(before, levels)
    wanted = image.resize(after, method)
    assert np.array_equal(kernels.resize(image, after, method), wanted)
    assert np.array_equal(kernels.resize(np.array(image)[:, ::-1].copy()[:, ::-1], after, method), wanted)


@pytest.mark.parametrize("method", resizing._FILTERS)
def test_the_compiled_resize_is_the_one_in_use(method):
    with patch.object(resizing, "resample", wraps=resample.resample) as passes:
        kernels.resize(noise((50, 60)), (70, 90), method)
    assert passes.call_args.args[0].shape == (60, 70, 3)


@pytest.mark.parametrize("target", [(8, 16, False), (4, 32, False)], ids=["AVX2", "Neon"])
def test_resize_is_the_same_in_the_registers_of_other_processors(target, monkeypatch):
    monkeypatch.setattr(compiler, "target", lambda: compiler.Target(*target))
    for name in ("across", "down"):
        monkeypatch.setattr(resample, name, cache(getattr(resample, name).__wrapped__))
    image = noise((123, 45))
    assert np.array_equal(resizing._resize(np.array(image), (37, 91), 1), image.resize((37, 91), 1))


def test_a_pillow_that_rounds_otherwise_does_the_resizing(monkeypatch, caplog):
    original = Image.Image.resize
    monkeypatch.setattr(Image.Image, "resize", lambda *arguments: original(*arguments).point(lambda level: level | 1))
    monkeypatch.setattr(resizing, "_agrees_with_pillow", cache(resizing._agrees_with_pillow.__wrapped__))
    assert (kernels.resize(noise((50, 60)), (70, 30), Image.Resampling.BICUBIC) % 2).all()
    assert "in a way of its own" in caplog.text


@pytest.mark.parametrize("shape", [(64, 64), (64, 64, 1), (64, 64, 4)])
def test_only_rgb_bytes_are_resized(shape):
    for image in (np.zeros(shape, np.uint8), np.zeros((64, 64, 3)), Image.new("L", (64, 64))):
        with pytest.raises(ValueError, match="resize takes"):
            kernels.resize(image, (30, 30), Image.Resampling.BICUBIC)
