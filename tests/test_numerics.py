import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchregress._utils.errors import InputError
from torchregress._utils.layers import Resizable
from torchregress._utils.numerics import bisect, pattern_search
from torchregress._utils.sampling import choose
from torchregress.predictions import as_columns
from torchregress.regions import Intervals


@given(st.floats(0.01, 99), st.sampled_from([None, 1e-9]))
def test_bisection_brackets_a_root_from_either_side(square, tolerance):
    start, end = torch.zeros(2).double(), torch.tensor([10.0, -10.0]).double()
    inside, outside = bisect(lambda y: y * y <= square, start, end, 50, tolerance=tolerance)
    assert inside.tolist() == pytest.approx([math.sqrt(square), -math.sqrt(square)], abs=1e-8)
    assert (inside.square() <= square).all() and (outside.square() > square).all()


@given(st.integers(0, 9999))
def test_bisection_finds_the_last_whole_number(square):
    ends = torch.tensor([0.0, 100.0]).double()
    assert bisect(lambda y: y * y <= square, *ends, 64, tolerance=0, whole=True)[0] == math.isqrt(square)


@pytest.mark.parametrize("whole", [False, True])
def test_pattern_search_finds_the_nearest_point_of_a_box(whole):
    peaks, end = 4 * torch.randn(20, 2).double(), torch.tensor(3.0)
    moves = torch.cat([torch.eye(2), -torch.eye(2)])[:, None]
    best, _ = pattern_search(
        lambda y: -(y - peaks).square().sum(-1), 0 * peaks, moves, -end, end, 60, whole=whole
    )
    torch.testing.assert_close(best, (peaks.round() if whole else peaks).clamp(-3, 3), atol=1e-4, rtol=0)


def test_a_newton_leap_reaches_the_top_of_a_parabola_at_once():
    def newton(gains):
        return ((gains[1] - gains[0]) / (2 * gains.sum()))[None]

    moves, end = torch.tensor([[1.0], [-1.0]]), torch.tensor(9.0)
    best, top = pattern_search(
        lambda y: -(y[..., 0] - 4.25).square(), torch.zeros(1), moves, -end, end, 1, leap=newton
    )
    assert (best.item(), top.item()) == (4.25, 0)


@given(st.lists(st.integers(0, 9), min_size=1, max_size=8).filter(any))
def test_even_levels_choose_each_entry_as_often_as_its_weight(weights):
    levels = (torch.arange(sum(weights)) + 0.5) / sum(weights)
    assert (
        choose(torch.tensor([weights]).float(), levels)[:, 0].bincount(minlength=len(weights)).tolist()
        == weights
    )


def test_intervals_draw_from_a_single_value_and_refuse_an_unbounded_piece():
    value = torch.tensor([[3.0, math.nan]])
    assert (Intervals(value, value).sample(5) == 3).all()
    with pytest.raises(InputError, match="unbounded"):
        Intervals(torch.tensor([[-math.inf, 5.0]]), torch.tensor([[0.0, 6.0]])).sample(5)


def test_columns_come_from_any_numbers():
    for values in ([0.1, 2], np.array([2, 0.1])[::-1], pd.Series([0.1, 2], dtype=object)):
        assert as_columns(values).tolist() == [[0.1], [2]]
    with pytest.raises(InputError, match="Expected numbers"):
        as_columns(["a"])


def test_a_resizable_buffer_takes_the_saved_shape_and_keeps_its_precision():
    module = Resizable()
    module.register_buffer("edges", torch.empty(0).double())
    module.load_state_dict({"edges": torch.ones(2, 3)})
    torch.testing.assert_close(module.edges, torch.ones(2, 3).double())
