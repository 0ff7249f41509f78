"""Each route gives the numbers of float64 numpy."""

from math import inf, nan, prod

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pytest_modelhealth.adapters.tensors.meter import NOTHING
from pytest_modelhealth.dump.statistics import COUNT, SQUARE_SUM, WIDTH, ZEROS, pool, statistic
from tests.support.metering import as_array, assert_describes, every_route, measured, meter_for

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
VIEWS = {
    "plain": lambda x: x,
    "permuted": lambda x: x.permute(2, 0, 1),
    "offset": lambda x: x[len(x) // 2 :],
    "sliced": lambda x: x[:, ::2],
    "stepped": lambda x: x[..., ::3],
    "expanded": lambda x: x[:, :1].expand(-1, 3, -1),
    "overlapping": lambda x: x.ravel().unfold(0, min(x.numel(), 4), 1),
}


@st.composite
def tensors(draw):
    shape = draw(st.tuples(st.integers(1, 5), st.integers(1, 9), st.integers(1, 130)))
    random = np.random.default_rng(draw(st.integers(0, 999)))
    values = random.normal(draw(st.sampled_from([0, 5, 100, -1e6])), size=prod(shape))
    values *= 10.0 ** draw(st.integers(-35, 34))
    for special in draw(st.lists(st.sampled_from([nan, inf, -inf, 0, 1e-42, 1e37]), max_size=3)):
        values[random.random(values.size) < draw(st.sampled_from([0.002, 0.5, 1]))] = special
    tensor = torch.tensor(values).to(draw(st.sampled_from(FLOATS))).reshape(shape)
    return VIEWS[draw(st.sampled_from(sorted(VIEWS)))](tensor)


@every_route
@given(batch=st.lists(tensors(), min_size=1, max_size=4))
def test_rows_match_numpy(route, batch):
    meter = meter_for(route)
    indices = [meter.add(tensor) for tensor in batch]
    assert indices == list(range(len(batch)))
    for row, tensor in zip(meter.read(), batch, strict=True):
        assert_describes(row, tensor)


@every_route
@given(tensor=tensors(), factor=st.sampled_from([1, 1.001, 0.5, -1, 0]))
def test_copies_and_differences_match_numpy(route, tensor, factor):
    meter, before, after = meter_for(route), torch.empty_like(tensor), tensor * factor
    copied, changed = meter.add_copy(tensor, before), meter.add_difference(after, before)
    rows = meter.read()
    old, new = as_array(tensor), as_array(after)
    np.testing.assert_array_equal(as_array(before), old)
    assert_describes(rows[copied], old)
    with np.errstate(invalid="ignore"):
        assert_describes(rows[changed], np.where(new == old, 0, new - old))


@every_route
@pytest.mark.parametrize("count", [1, 31, 32, 33, 1023, 1024, 1025, 2080])
def test_the_last_value_counts_and_the_next_does_not(route, count):
    values = torch.ones(count + 1)
    values[-2:] = torch.tensor([7, nan])
    assert_describes(measured(route, values[:-1]), values[:-1])


@every_route
def test_sixteen_million_equal_values_lose_no_precision(route, large_blocks):
    count, value = 2**24 + 3, float(np.float32(0.1))
    row = measured(route, torch.full((count,), value))
    expected = [count, 0, 0, 0, 0, value, value, count * value, count * value, count * value**2, 0]
    assert row[COUNT] == count
    np.testing.assert_allclose(row, expected, rtol=1e-6)


@every_route
@pytest.mark.parametrize("count", [7, 1000, 300_001])
@pytest.mark.parametrize(
    ("dtype", "mean", "spread"),
    [
        (torch.float32, 1e4, 1),
        (torch.float32, -1e7, 1),
        (torch.float32, 1e30, 1e25),
        (torch.float32, 1e-20, 1e-25),
        (torch.float32, 0.1, 0),
        (torch.float64, 1e12, 1),
        (torch.float64, 1e160, 1e150),
        (torch.bfloat16, 256, 1),
        (torch.float16, 2000, 1),
        (torch.int64, 10**12, 5),
    ],
)
def test_the_standard_deviation_survives_a_large_mean(
    route, large_blocks, count, dtype, mean, spread
):
    noise = np.random.default_rng(0).normal(size=(2, count)) + np.array([[0], [3]])
    calls = torch.tensor(mean + spread * noise).to(dtype)
    meter = meter_for(route)
    meter.add(calls[0])
    meter.add_difference(calls[1], torch.zeros_like(calls[1]))
    rows, values = meter.read(), as_array(calls) - as_array(calls)[0, 0]
    assert statistic("std", rows) == pytest.approx(values.std(axis=1), rel=1e-4, abs=0)
    pooled = pool(rows, np.zeros(2, int), 1)
    assert statistic("std", pooled) == pytest.approx(values.std(), rel=1e-4, abs=0)


@every_route
@pytest.mark.parametrize("shape", [(700, 800), (2, 300_000)])
def test_a_large_tensor_with_gaps_is_measured_in_pieces(route, large_blocks, shape):
    tensor = torch.randn(shape, generator=torch.Generator().manual_seed(0))[:, ::2]
    tensor[-1, -1] = nan
    assert_describes(measured(route, tensor), tensor)


@every_route
@pytest.mark.parametrize("dtype", FLOATS)
def test_the_smallest_change_is_seen(route, dtype):
    meter, before = meter_for(route), torch.ones(5000, dtype=dtype)
    after = before.clone()
    after[1234] += torch.finfo(dtype).eps
    meter.add_difference(before, before.clone())
    meter.add_difference(after, before)
    same, changed = meter.read()
    assert (same[ZEROS], same[SQUARE_SUM]) == (5000, 0)
    assert changed[ZEROS] == 4999
    assert changed[SQUARE_SUM] == pytest.approx(torch.finfo(dtype).eps ** 2, rel=1e-6, abs=0)


@every_route
def test_a_difference_pairs_values_by_position_not_by_memory(route):
    meter, tensor = meter_for(route), torch.arange(64.0).reshape(8, 8)
    other_order = torch.empty(8, 8).T
    meter.add_copy(tensor, other_order)
    index = meter.add_difference(tensor, other_order)
    assert torch.equal(other_order, tensor)
    assert meter.read()[index, ZEROS] == 64


@every_route
def test_a_difference_needs_one_shape_but_not_one_dtype(route):
    meter = meter_for(route)
    assert meter.add_difference(torch.ones(4), torch.ones(3)) == NOTHING
    meter.add_difference(torch.ones(4), torch.zeros(4, dtype=torch.bfloat16))
    assert_describes(meter.read()[0], np.ones(4))


@every_route
def test_values_are_read_at_once_and_read_starts_afresh(route):
    meter, tensor = meter_for(route), torch.ones(10)
    for _ in range(2):
        expected = tensor.clone()
        assert meter.add(tensor) == 0
        tensor.mul_(3)
        assert_describes(meter.read()[0], expected)
    assert meter.read().shape == (0, WIDTH)
