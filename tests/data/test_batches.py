import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchregress._utils.errors import InputError
from torchregress.data import Batches, disk_cache
from torchregress.data.batches import ShardedLoader


def numbered(n):
    return {"x": torch.arange(float(n))[:, None], "member_weight": torch.ones(n, 1)}


def order(batches):
    return torch.cat([batch["x"][:, 0] for batch in batches])


@given(st.integers(20, 300), st.integers(16, 64), st.integers(2, 4))
def test_processes_share_each_batch_and_their_mean_is_its_mean(n, batch_size, size):
    batches = Batches(numbered(n), batch_size)
    for whole, *slices in zip(
        batches, *(ShardedLoader(batches, rank, size) for rank in range(size)), strict=True
    ):
        assert order(slices).sort().values.equal(order([whole]).sort().values)
        means = torch.stack([(each["x"] * each["member_weight"]).mean() for each in slices])
        torch.testing.assert_close(means.mean(), whole["x"].mean())


def test_a_batch_too_small_to_share_is_refused():
    with pytest.raises(InputError, match="too small to share"):
        ShardedLoader(Batches(numbered(100), 3), 0, 2)


def test_only_the_first_epoch_is_cut_short():
    batches = Batches(numbered(200), 10)
    feed = ShardedLoader(batches, skip=3)
    assert order(feed).equal(order(batches)[30:]) and order(feed).equal(order(batches))


@given(st.lists(st.integers(1, 700), min_size=1, max_size=3), st.integers(1, 400))
def test_a_spilled_epoch_holds_each_row_once(sizes, batch_size):
    stored = disk_cache.DiskCache()
    for part in torch.arange(float(sum(sizes))).split(sizes):
        stored.append({"x": part[:, None], "weight": -part, "member_weight": torch.full((len(part), 2), 3.0)})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(disk_cache, "_POOL_BYTES", 3000)
        batches = list(epoch := disk_cache.CachedBatches(stored, batch_size))
    assert len(batches) == len(epoch)
    assert order(batches).sort().values.tolist() == list(range(sum(sizes)))
    for batch in batches:
        assert batch["weight"].equal(-batch["x"][:, 0]) and (batch["member_weight"] == 1).all()
        assert len(batch["x"]) <= batch_size


def test_a_sorted_file_is_shuffled_anew_in_each_epoch(monkeypatch):
    monkeypatch.setattr(disk_cache, "_POOL_BYTES", 100_000)
    (stored := disk_cache.DiskCache()).append(numbered(100_000))
    batches = disk_cache.CachedBatches(stored, 1000)
    first = order(batches)
    assert (first.view(100, -1).mean(1) - 50_000).abs().max() < 10_000
    assert first.equal(order(batches))
    batches.set_epoch(1)
    assert not first.equal(order(batches))
