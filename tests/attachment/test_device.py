"""What a step must avoid on a GPU, checked without one."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import uda_regularizers as udar
from tests.harness import RECIPES, RecipeAfterWarmUp, Run, create_batch
from tests.tasks import problems
from uda_regularizers import validation
from uda_regularizers.data import random_state
from uda_regularizers.data.augmentation import perturb_batch

aten = torch.ops.aten
HOST_READS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten.bincount}


class DeviceAudit(TorchDispatchMode):
    """Records each operator that would wait for a GPU, or that uses the default device, `meta`."""

    def __init__(self):
        super().__init__()
        self.violations = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result, operator = function(*args, **(kwargs or {})), function.overloadpacket
        tensors = filter(torch.is_tensor, tree_leaves(result))
        is_misplaced = any(tensor.is_meta and tensor.numel() for tensor in tensors)
        has_mask_index = operator in (aten.index, aten.index_put_) and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        if is_misplaced or has_mask_index or operator in HOST_READS:
            self.violations.append(operator)
        return result


@pytest.fixture(autouse=True)
def _take_the_accelerator_paths(monkeypatch):
    monkeypatch.setattr(validation, "is_host_readable", lambda _: False)
    # A GPU step draws its seed on the host, which here could not be told from the device.
    monkeypatch.setattr(random_state, "is_proxy_mode_active", lambda: True)


def audit_second_step(run, compute_loss, target):
    for device in ("cpu", "meta"):
        with torch.device(device), DeviceAudit() as audit:
            run.uda.feed(target)
            loss = run.uda(compute_loss())
            run.optimizer.zero_grad()
            loss.backward()
            run.optimizer.step()
    return audit.violations


def audit_classifier(recipe):
    run, (images, labels) = Run(recipe, augment=perturb_batch), create_batch(0)
    return audit_second_step(
        run, lambda: torch.nn.functional.cross_entropy(run.model(images), labels), images + 1
    )


@pytest.mark.parametrize("recipe", [name for name in RECIPES if name != "Recommended"])
def test_steady_step_reads_nothing_and_stays_on_the_device(recipe):
    assert audit_classifier(recipe) == []


@pytest.mark.parametrize("task", problems.TASK_NAMES)
def test_steady_step_of_each_task_reads_nothing_and_stays_on_the_device(task):
    run = Run([RecipeAfterWarmUp()], lambda: problems.create_model(task), augment=perturb_batch)
    inputs, labels = problems.create_batch(task, 0)
    violations = audit_second_step(
        run, lambda: problems.compute_loss(task, run.model(inputs), labels), inputs + 1
    )
    assert violations == []


def test_audit_detects_both_faults():
    class Faulty(udar.Regularizer):
        def compute(self, batch):
            torch.ones(3)
            return batch.target_logits.sum() * batch.source_logits.sum().item(), {}

    assert audit_classifier([Faulty()]) == [aten.ones, aten._local_scalar_dense]
