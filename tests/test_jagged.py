import pytest
import torch

from tilewise.contract import Jagged


def test_jagged_goes_to_nested_and_back_without_a_copy():
    jagged = Jagged.of([torch.randn(length, 3) for length in (2, 0, 5)])
    nested = jagged.to_nested()
    assert all(torch.equal(*pair) for pair in zip(nested.unbind(), jagged, strict=True))
    back = Jagged.from_nested(nested)
    assert (back.offsets, back.values.data_ptr()) == ((0, 2, 2, 7), jagged.values.data_ptr())


def test_offsets_must_span_the_values():
    with pytest.raises(ValueError, match="do not span 3"):
        Jagged.from_lengths(torch.zeros(3), [1, 1])
