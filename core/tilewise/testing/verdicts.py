"""What "equal" means, and how a check says that it failed or could not be made."""

import reprlib
from collections.abc import Sequence
from unittest import SkipTest

import torch
from torch import Tensor

LOGPROB_TOLERANCE = 1e-3
ROW_TOLERANCE = 1e-4  # of the largest value, since rows have no natural scale


class LawBroken(AssertionError):
    """Its text names the law, the smallest images that break it, and both values."""


class NotChecked(SkipTest):
    """There is nothing to compare with. pytest reports it as a skip."""


def expect_same(ours: object, theirs: object, what: str, whose: str) -> None:
    if ours != theirs:
        raise LawBroken(f"{what}: {ours}, but {whose} {theirs}")


def expect_same_tokens(ours: Sequence[int], theirs: Sequence[int], whose: str) -> None:
    if list(ours) != list(theirs):
        shorter = min(len(ours), len(theirs))
        at = next((at for at in range(shorter) if ours[at] != theirs[at]), shorter)
        mine, other = (reprlib.repr(list(tokens[at:])) for tokens in (ours, theirs))
        raise LawBroken(f"{len(ours)} tokens, with {mine} from position {at}, but {whose} {len(theirs)}, with {other}")


def expect_close(ours: Tensor, theirs: Tensor, tolerance: float, what: str, whose: str) -> None:
    expect_same(list(ours.shape), list(theirs.shape), f"the shape of {what}", whose)
    if torch.equal(ours, theirs):
        return
    gaps = (ours.float() - theirs.float()).abs().nan_to_num(torch.inf)
    if gaps.max() > tolerance:
        at = tuple(int(index) for index in torch.unravel_index(gaps.argmax(), gaps.shape))
        raise LawBroken(
            f"{what} at {list(at)}: {ours[at].item():.6g}, but {whose} {theirs[at].item():.6g} "
            f"(tolerance {tolerance:.2g})"
        )
