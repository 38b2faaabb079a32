import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.harness import Run, create_batch

IMAGES, _ = create_batch(0)


def record_inputs(run):
    inputs = []
    run.model[0].register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    return inputs


def test_target_loader_restarts_and_advances_the_sampler_epoch():
    sampler = DistributedSampler(IMAGES, num_replicas=2, rank=0)
    run = Run("KLAlignment", target=DataLoader(IMAGES, 12, sampler=sampler))
    inputs = record_inputs(run)
    run.train_steps(3)
    assert sampler.epoch == 2
    assert not torch.equal(inputs[1], inputs[3])


def test_labels_are_never_read():
    class BatchWithUnreadableLabels(tuple):
        def __getitem__(self, index):
            assert index == 0
            return super().__getitem__(index)

        def __iter__(self):
            raise AssertionError

    run = Run("first_order", target=[BatchWithUnreadableLabels((IMAGES, "labels"))])
    assert run.train_steps(1).uda.step == 1


def test_fed_batch_is_used_for_one_pass_only():
    run = Run("KLAlignment", target=None)
    inputs = record_inputs(run)
    run.uda.feed(IMAGES[:5])
    run.train_steps(1)
    assert torch.equal(inputs[1], IMAGES[:5])
    with pytest.raises(RuntimeError, match="feed"):
        run.train_steps(1)


def test_target_is_converted_to_source_dtype_and_memory_format():
    run = Run("CorrelationAlignment", target=[IMAGES.half()])
    inputs = record_inputs(run)
    run.uda(run.model(IMAGES.contiguous(memory_format=torch.channels_last)).sum())
    assert inputs[1].dtype == torch.float32
    assert inputs[1].is_contiguous(memory_format=torch.channels_last)


def test_gradient_penalty_draws_no_target():
    assert Run("GradientPenalty", target=[]).train_steps(1).uda.step == 1


class PrefetchWrapper:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


@pytest.mark.parametrize(
    "wrap_loader", [lambda loader: loader, PrefetchWrapper], ids=["bare", "wrapped"]
)
def test_evaluation_does_not_restart_a_persistent_target_loader(wrap_loader):
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = wrap_loader(DataLoader(IMAGES, 6, **options))
    run = Run("KLAlignment", target=loader, rebatch=False)
    inputs = record_inputs(run)
    for _ in range(4):
        run.train_steps(1)
        assert len(list(loader)) == 4
    assert torch.equal(torch.cat(inputs[1::2]), IMAGES)


def test_evaluation_preserves_the_stored_loader_position():
    loader = StatefulDataLoader(IMAGES, 6)
    run = Run("KLAlignment", target=loader, rebatch=False).train_steps(1)
    list(loader)
    resumed = Run("KLAlignment", target=StatefulDataLoader(IMAGES, 6), rebatch=False)
    resumed.uda.load_state_dict(run.uda.state_dict())
    inputs = record_inputs(resumed)
    resumed.train_steps(1)
    assert torch.equal(inputs[1], IMAGES[6:12])


@pytest.mark.parametrize("options", [{"batch_size": 24}, {"shuffle": True}, {}], ids=str)
def test_sorted_or_unbatched_loader_equals_the_shuffled_one(options):
    images, results = create_batch(5, 96)[0], []
    for loader_options in (options, {"batch_size": 24, "shuffle": True}):
        run = Run("KLAlignment", target=DataLoader(images, **loader_options))
        results.append(run.train_steps(6).copy_parameters())
    assert all(map(torch.equal, *results))


def test_rebuilt_loader_resumes_and_keeps_its_options():
    def create_run():
        loader = StatefulDataLoader(
            create_batch(5, 96)[0], collate_fn=lambda items: 2 * torch.stack(items)
        )
        run = Run("KLAlignment", target=loader)
        return run, record_inputs(run)

    (run, expected), (resumed, actual) = create_run(), create_run()
    resumed.uda.load_state_dict(run.train_steps(1).uda.state_dict())
    for continued_run in (run, resumed):
        continued_run.train_steps(1)
    assert torch.equal(actual[-1], expected[-1])
    assert torch.isin(actual[-1], 2 * create_batch(5, 96)[0]).all()


def test_unshuffled_distributed_sampler_keeps_its_shard():
    shards = []
    for rank in range(2):
        sampler = DistributedSampler(IMAGES, num_replicas=2, rank=rank, shuffle=False)
        run = Run("KLAlignment", target=DataLoader(IMAGES, sampler=sampler))
        inputs = record_inputs(run)
        run.train_steps(1)
        shards.append(inputs[1][:, 0, 0, 0])
    assert not torch.equal(shards[0], IMAGES[::2, 0, 0, 0])
    assert torch.equal(torch.cat(shards).sort().values, IMAGES[:, 0, 0, 0].sort().values)


def test_rebuilding_a_loader_preserves_the_random_state():
    states = []
    for target in (StatefulDataLoader(IMAGES), [IMAGES]):
        Run("CorrelationAlignment", target=target).train_steps(1)
        states.append(torch.get_rng_state())
    assert torch.equal(*states)
