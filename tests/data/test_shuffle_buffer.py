"""Lists and streams, which `attach` shuffles through a bounded buffer."""

import pytest
import torch
from torch import nn
from torch.utils.data import IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import uda_regularizers as udar
from uda_regularizers.data import shuffle_buffer

SAMPLES = torch.arange(400.0)[:, None].expand(-1, 3) / 400


class Stream(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


class RecordingModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.calls = nn.Linear(3, 2), []

    def forward(self, x, other=None):
        self.calls.append((x, other))
        return self.head(x.mean(dim=1) if x.ndim == 3 else x)


def attach_model(target):
    model = RecordingModel()
    optimizer = torch.optim.SGD(model.parameters())
    regularizers = [udar.CorrelationAlignment()]
    return model, udar.attach(model, optimizer, target=target, regularizers=regularizers)


def draw_calls(model, uda, step_count, source=(SAMPLES[:20],)):
    model.calls.clear()
    for _ in range(step_count):
        uda(model(*source).sum())
    return model.calls[1::2]


@pytest.mark.parametrize("wrap_batches", [list, Stream])
@pytest.mark.parametrize("batch_size", [1, 20])
def test_sorted_batches_are_drawn_uniformly_at_every_step(wrap_batches, batch_size):
    calls = draw_calls(*attach_model(wrap_batches(SAMPLES.split(batch_size))), 60)
    values = torch.stack([x[:, 0] for x, _ in calls])
    assert values.shape == (60, 20)
    assert all(len(batch.unique()) == 20 for batch in values)
    # The mean of 20 uniform values has a standard deviation of 0.065.
    assert (values.mean(dim=1) - 0.5).abs().max() < 0.25
    assert len(values.unique()) > 360


def test_endless_stream_is_read_in_bounded_memory_and_copied(monkeypatch):
    monkeypatch.setattr(shuffle_buffer, "_MAX_BYTES", 10 * SAMPLES[:20].nbytes)
    storage = torch.zeros(20, 3)
    batches = (storage.fill_(index) for index in range(10**9))
    last_batch = draw_calls(*attach_model(batches), 31)[-1][0]
    assert storage[0, 0] == 39
    assert 30 <= last_batch.min() < last_batch.max() <= 39


def test_iterator_lasts_one_step_per_batch():
    model, uda = attach_model(iter(SAMPLES.split(100)))
    draw_calls(model, uda, 4)
    with pytest.raises(RuntimeError, match="exhausted"):
        draw_calls(model, uda, 1)


def test_inputs_of_a_sample_stay_together_across_lengths():
    batches = [
        (ids[:, None].expand(-1, 2 + index % 2, -1), ids)
        for index, ids in enumerate(SAMPLES.split(20))
    ]
    calls = draw_calls(*attach_model(batches), 10, batches[0])
    assert {x.shape[1] for x, _ in calls} == {2, 3}
    assert all(torch.equal(x[:, 0], ids) for x, ids in calls)


@pytest.mark.parametrize("edges", [torch.eye(20), torch.zeros(2, 7, dtype=torch.long)])
def test_nodes_of_a_graph_are_not_shuffled(edges):
    batches = [(nodes, edges) for nodes in SAMPLES.split(20)]
    for nodes, _ in draw_calls(*attach_model(batches), 3, batches[0]):
        assert any(torch.equal(nodes, expected) for expected, _ in batches)


def test_stateful_stream_resumes_exactly():
    (model, uda), resumed = (attach_model(StatefulDataLoader(Stream(SAMPLES), 20)) for _ in "ab")
    draw_calls(model, uda, 3)
    resumed[1].load_state_dict(uda.state_dict())
    results = []
    for pair in ((model, uda), resumed):
        torch.manual_seed(1)
        results.append(torch.cat([x for x, _ in draw_calls(*pair, 25)]))
    assert torch.equal(*results)


def test_call_with_another_input_gets_that_input_from_the_target():
    model, uda = attach_model([(ids, ids + 1) for ids in SAMPLES.split(20)])
    draw_calls(model, uda, 1)
    ((x, other),) = draw_calls(model, uda, 1, (SAMPLES[:20], -SAMPLES[:20]))
    assert torch.equal(other, x + 1)
