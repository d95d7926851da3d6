import numpy as np
import pytest

from cnf_jax import UserError
from cnf_jax.data.columns import IGNORE
from cnf_jax.data.patches import PatchSampler
from cnf_jax.data.sampling import BatchOrder, BatchSampler
from tests.helpers import create_bar_dataset, create_lazy_column


def list_epoch_indices(order, epoch):
    steps = range(epoch * order.steps_per_epoch, (epoch + 1) * order.steps_per_epoch)
    return np.concatenate([order.get_indices(step) for step in steps]).tolist()


def create_indexed_example(size):
    """Returns an image that holds the flat index of each pixel, and a mask of class 0."""
    return np.arange(np.prod(size)).reshape(*size, 1), np.zeros(size, np.int8)


def test_each_epoch_is_a_new_permutation_of_all_examples():
    first, second = (list_epoch_indices(BatchOrder(50, 16, seed=0), epoch) for epoch in (0, 1))
    assert sorted(first[:50]) == sorted(second[:50]) == list(range(50))
    assert first != second != list_epoch_indices(BatchOrder(50, 16, seed=1), 0)


def test_batch_depends_only_on_the_seed_and_the_step():
    expected = BatchOrder(50, 16, 3).get_indices(9).tolist()
    assert [BatchOrder(50, 16, 3).get_indices(step).tolist() for step in range(10)][9] == expected


def test_examples_repeat_to_fill_a_batch_larger_than_the_data_set():
    order = BatchOrder(example_count=3, batch_size=8, seed=0)
    assert order.steps_per_epoch == 1 and len(order.get_indices(5)) == 8 and set(order.get_indices(5)) == {0, 1, 2}


def test_stream_follows_the_order_from_any_step_and_each_host_reads_only_its_rows():
    train, order, reads = create_bar_dataset().train, BatchOrder(48, 10, seed=1), []
    sampler = BatchSampler({"input": create_lazy_column(train["input"], reads), "label": train["label"]}, order)
    batches_by_host = [list(sampler.stream_batches(3, 12, host_index=index, host_count=2)) for index in range(2)]
    assert len(reads) == 9 * 10
    for step, shards in enumerate(zip(*batches_by_host, strict=True), 3):
        for name in ("input", "label"):
            actual = np.concatenate([shard[name] for shard in shards])
            np.testing.assert_array_equal(actual, train[name][order.get_indices(step)])
    with pytest.raises(UserError, match="multiple of the 3 hosts"):
        next(sampler.stream_batches(0, 1, host_count=3))


def test_stream_prefetches_a_bounded_number_of_examples():
    reads = []
    sampler = BatchSampler({"input": create_lazy_column(np.zeros((5000, 2, 1)), reads)}, BatchOrder(5000, 10, 0))
    stream = sampler.stream_batches(0, 500, prefetch_steps=2)
    next(stream)
    stream.close()
    assert 10 <= len(reads) <= 40


def test_image_is_read_once_per_round_and_a_stream_resumes_within_a_round():
    images, masks = map(np.stack, zip(*[create_indexed_example((8, 8))] * 3, strict=True))
    reads = []
    examples = {"input": create_lazy_column(images, reads), "mask": masks}
    sampler = BatchSampler(examples, BatchOrder(3, 2, 0), PatchSampler((4, 4)))
    expected = [batch["input"] for batch in sampler.stream_batches(0, 8)]
    assert sampler.steps_per_epoch == 8 and len(reads) == 4 and len(np.unique(expected, axis=0)) == 8
    np.testing.assert_array_equal([batch["input"] for batch in sampler.stream_batches(3, 7)], expected[3:7])
    np.testing.assert_array_equal(sampler.read_batch(5)["input"], expected[5])


@pytest.mark.parametrize("size", [(4000,), (60, 70), (16, 17, 18)])
def test_foreground_patches_contain_a_rare_class_at_any_offset(size):
    image, mask = create_indexed_example(size)
    center_index = np.ravel_multi_index([length // 2 for length in size], size)
    mask.flat[:100], mask.flat[center_index], mask.flat[-200:] = 1, 2, IGNORE
    patches = PatchSampler((4,) * len(size), foreground_fraction=0.8).sample_patches(
        np.random.RandomState(0), image, mask, 500
    )
    np.testing.assert_array_equal(patches["mask"], mask.ravel()[patches["input"][..., 0]])
    is_rare = patches["mask"].reshape(500, -1) == 2
    assert 0.33 < is_rare.any(1).mean() < 0.48 and is_rare.any(0).mean() > 0.8


def test_image_smaller_than_a_patch_is_padded_with_ignored_pixels():
    sampler = PatchSampler((4, 4), foreground_fraction=1)
    patches = sampler.sample_patches(np.random.RandomState(0), *create_indexed_example((3, 4)), 1)
    assert patches["mask"][0].tolist() == [[0] * 4] * 3 + [[IGNORE] * 4] and patches["input"].shape == (1, 4, 4, 1)
