"""The DomainBed integration. Requires a DomainBed checkout on PYTHONPATH."""

import importlib
import json
import os
import re
import sys
import unittest

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import TensorDataset

import uda_regularizers as udar
from tests import reference
from tests.harness import TeacherConsistency
from tests.helpers import get_gradients, measure_error
from uda_integrations.domainbed import register
from uda_integrations.domainbed.cli import main
from uda_integrations.domainbed.scripts import LowMemoryDataLoader
from uda_regularizers.regularizers import registry

pytest.importorskip("domainbed", reason="needs a DomainBed checkout on PYTHONPATH")
pytest.importorskip("wilds", reason="DomainBed needs wilds")
register()

from domainbed import algorithms, datasets, hparams_registry  # noqa: E402
from domainbed.lib.misc import split_dataset  # noqa: E402

from uda_integrations.domainbed.algorithms import LISTED_ALGORITHMS  # noqa: E402
from uda_integrations.domainbed.penalized import PENALIZABLE_ALGORITHMS, with_gradient_penalty  # noqa: E402

INPUT_SHAPE = (1, 28, 28)
ADAPTATION_FLAGS = ["--task", "domain_adaptation", "--uda_holdout_fraction", "0.5"]


def create_algorithm(name, source_count=2, **overrides):
    torch.manual_seed(0)
    hparams = hparams_registry.default_hparams(name, "Debug28") | {"batch_size": 4} | overrides
    return algorithms.get_algorithm_class(name)(INPUT_SHAPE, 2, source_count, hparams)


def create_minibatches(count):
    generator = torch.Generator().manual_seed(1)
    return [
        (torch.randn(4, *INPUT_SHAPE, generator=generator), torch.arange(4) % 2)
        for _ in range(count)
    ]


def run_upstream_tests(module, is_selected):
    pytest.importorskip("parameterized", reason="DomainBed's tests need parameterized")
    (suite,) = unittest.defaultTestLoader.loadTestsFromModule(importlib.import_module(module))
    result = unittest.TestSuite(test for test in suite if is_selected(test)).run(
        unittest.TestResult()
    )
    assert not result.errors + result.failures
    return result.testsRun


def test_register_is_idempotent():
    expected = list(algorithms.ALGORITHMS), list(datasets.DATASETS), hparams_registry._hparams
    register()
    assert (algorithms.ALGORITHMS, datasets.DATASETS, hparams_registry._hparams) == expected
    assert set(LISTED_ALGORITHMS) <= set(algorithms.ALGORITHMS)


def test_upstream_hyperparameter_tests_pass():
    test_count = run_upstream_tests("domainbed.test.test_hparams_registry", bool)
    assert test_count == len(algorithms.ALGORITHMS) * len(datasets.DATASETS)


@pytest.fixture
def mock_cuda(monkeypatch):
    for cls in (torch.Tensor, torch.nn.Module):
        monkeypatch.setattr(cls, "cuda", lambda self: self)


def test_upstream_model_tests_pass_for_listed_algorithms(mock_cuda):
    # The upstream test cases are numbered in the order of ALGORITHMS, those on Debug28 first.
    algorithm_indices = {algorithms.ALGORITHMS.index(name) for name in LISTED_ALGORITHMS}

    def is_selected(test):
        return int(re.search(r"_(\d+)_Debug", test.id())[1]) in algorithm_indices

    assert run_upstream_tests("domainbed.test.test_models", is_selected) == len(LISTED_ALGORITHMS)


@pytest.mark.parametrize("name", LISTED_ALGORITHMS)
def test_hyperparameters_are_json_and_vary_with_the_seed(name):
    sampled_hparams = [
        hparams_registry.random_hparams(name, "RotatedMNIST", seed) for seed in (1, 2)
    ]
    weight_keys = [
        key for key in json.loads(json.dumps(sampled_hparams[0])) if key.endswith("_weight")
    ]
    assert weight_keys
    assert all(sampled_hparams[0][key] != sampled_hparams[1][key] for key in weight_keys)


@pytest.mark.usefixtures("fixed_noise")
def test_update_matches_manual_loop():
    algorithm, erm = create_algorithm("KL_GP", 1, lr=1e-4), create_algorithm("ERM", 1, lr=1e-4)
    regularizers = [udar.KLAlignment(0.1), udar.GradientPenalty(0.1)]
    (images, labels), (target, _) = create_minibatches(2)
    uda = udar.attach(erm.network, erm.optimizer, target=[target], regularizers=regularizers)
    metrics = algorithm.update([(images, labels)], [target])
    uda(F.cross_entropy(erm.network(images), labels)).backward()
    gradients = [
        [parameter.grad for parameter in network.parameters()]
        for network in (algorithm.network, erm.network)
    ]
    assert measure_error(*gradients) < 1e-4
    assert abs(metrics["kl_target_source"] - uda.metrics["kl_target_source"]) < 1e-5


@pytest.mark.parametrize("name", LISTED_ALGORITHMS)
def test_single_source_requires_a_target(name):
    algorithm = create_algorithm(name, 1)
    metrics = algorithm.update(create_minibatches(1), [torch.randn(3, *INPUT_SHAPE)])
    assert all(isinstance(value, float) for value in metrics.values())
    if name != "ERM_GP":
        with pytest.raises(ValueError, match="--task domain_adaptation"):
            algorithm.update(create_minibatches(1))


@pytest.mark.parametrize(
    ("unlabeled", "output_count"), [(None, 3), ([torch.randn(4, *INPUT_SHAPE)], 4)]
)
def test_mian_has_an_output_for_each_domain(unlabeled, output_count):
    algorithm = create_algorithm("MIAN", 3)
    algorithm.update(create_minibatches(3), unlabeled)
    trained_parameters = [
        parameter for parameter in algorithm.parameters() if parameter.grad is not None
    ]
    assert trained_parameters[-1].shape == (output_count,)


def test_registered_regularizer_becomes_an_algorithm(monkeypatch):
    monkeypatch.setitem(registry._REGISTRY, "consistency", TeacherConsistency)
    register()
    algorithm = create_algorithm("TeacherConsistency", consistency_weight=0.25)
    assert algorithm.terms[0].weight == 0.25
    metrics = algorithm.update(create_minibatches(2), [torch.randn(3, *INPUT_SHAPE)])
    assert metrics["consistency"] > 0
    assert algorithm.update(create_minibatches(2))["consistency"] > 0


def test_task_loss_is_independent_of_the_target_under_batch_norm():
    hparams, losses = hparams_registry.default_hparams("MIAN", "SVHNMNIST"), []
    for shift in (0, 3):
        torch.manual_seed(0)
        algorithm = algorithms.MIAN((3, 32, 32), 2, 1, hparams)
        source, target = torch.randn(2, 4, 3, 32, 32)
        losses.append(algorithm.update([(source, torch.arange(4) % 2)], [target + shift])["loss"])
    assert losses[0] == losses[1]


def test_target_rotates_over_sources_without_unlabeled_data():
    algorithm, representations = create_algorithm("KL", 3), []
    algorithm.terms[0].register_forward_pre_hook(lambda _, args: representations.append(args[0]))
    batches = [(torch.randn(size, *INPUT_SHAPE), torch.zeros(size).long()) for size in (2, 3, 4)]
    for _ in range(3):
        algorithm.update(batches)
    assert [len(batch.target_logits) for batch in representations] == [2, 3, 4]


@pytest.mark.parametrize("name", PENALIZABLE_ALGORITHMS)
def test_penalized_upstream_algorithm_reports_the_penalty(name, mock_cuda):
    algorithm = create_algorithm(f"{name}_GP")
    assert algorithm.update(create_minibatches(2))["gradient_penalty"] > 0


@pytest.mark.parametrize("name", ["MMD", "CORAL"])
def test_moment_matching_aligns_the_target(name):
    algorithm, upstream = (
        create_algorithm(f"{name}_GP", 1, gp_weight=0.1, mmd_gamma=3.0),
        create_algorithm(name, 1),
    )
    (images, labels), (target, _) = create_minibatches(2)
    distance = upstream.mmd(upstream.featurizer(images), upstream.featurizer(target + 1))
    loss = F.cross_entropy(upstream.predict(images), labels) + 3 * distance
    reference.add_gradient_penalty(loss, upstream.parameters(), 0.1).backward()
    metrics = algorithm.update([(images, labels)], [target + 1])
    assert metrics["penalty"] == pytest.approx(distance.item())
    assert measure_error(get_gradients(algorithm), get_gradients(upstream)) < 1e-4


def test_in_memory_data_has_no_workers_and_other_workers_are_forked():
    split, _ = split_dataset(TensorDataset(torch.zeros(4)), 2)
    assert LowMemoryDataLoader(split, num_workers=8).num_workers == 0
    loader = LowMemoryDataLoader(split_dataset(range(4), 2)[0], num_workers=1000)
    assert loader.num_workers == os.cpu_count()
    if sys.platform == "linux":
        assert loader.multiprocessing_context.get_start_method() == "fork"


def test_train_help_prints_the_percent_sign(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    assert "% of test" in " ".join(capsys.readouterr().out.split())


def test_penalized_erm_matches_erm_gp():
    expected = create_algorithm("ERM_GP")
    torch.manual_seed(0)
    actual = with_gradient_penalty(algorithms.ERM)(INPUT_SHAPE, 2, 2, expected.hparams)
    for algorithm in (expected, actual):
        algorithm.update(create_minibatches(2))
    gradients = [
        [parameter.grad for parameter in algorithm.parameters()] for algorithm in (actual, expected)
    ]
    assert measure_error(*gradients) < 1e-5


@pytest.mark.parametrize(
    ("name", "directories"),
    [
        ("Office31", ["amazon/images", "dslr/images", "webcam"]),
        ("VisDA17", ["train", "validation"]),
    ],
)
def test_image_dataset_loads_from_the_official_layout(tmp_path, name, directories):
    dataset_class, hparams = datasets.get_dataset_class(name), {"data_augmentation": True}
    with pytest.raises(FileNotFoundError, match="Get it from"):
        dataset_class(str(tmp_path), [1], hparams)
    for directory in directories:
        for file_name in ("a/1.JPG", "b/2.png", "b/._2.png", ".cache/3.png"):
            path = tmp_path / name.lower() / directory / file_name
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.new("L", (9, 7)).save(path, "png")
    dataset = dataset_class(str(tmp_path), [1], hparams)
    assert (dataset.num_classes, len(dataset[0]), dataset[1][1][0].shape) == (2, 2, (3, 224, 224))


def test_pair_dataset_selects_source_and_target(real_digits):
    register(["MNISTUSPS:USPS:MNIST"])
    dataset = datasets.get_dataset_class("MNISTUSPS:USPS:MNIST")(str(real_digits), [1], {})
    assert [len(environment) for environment in dataset] == [9298, 70000]
    assert [bound.item() for bound in dataset[0].tensors[0].aminmax()] == pytest.approx([-1, 1])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--task", "domain_adaptation"], "--uda_holdout_fraction 0.8"),
        (["--dataset", "RotatedMNIST:0:44"], "two of"),
        (["--hparams", "{lr: 1}"], "to be JSON"),
    ],
)
def test_invalid_flags_exit_with_a_message(flags, message, capsys):
    with pytest.raises(SystemExit):
        main(["train", *flags])
    assert message in capsys.readouterr().err


def test_missing_wilds_error_includes_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "wilds.datasets.camelyon17_dataset", None)
    monkeypatch.delitem(sys.modules, "domainbed.datasets")
    register_once = sys.modules["uda_integrations.domainbed"]._register_once.__wrapped__
    with pytest.raises(ImportError, match="pip install wilds"):
        register_once()


def test_sweep_writes_results_and_collect_results_prints_them(tmp_path, capsys):
    output_directory = tmp_path / "a sweep"
    main([
        "sweep", "launch", "--datasets", "Debug28:0:2", "--algorithms", "KL_CL", *ADAPTATION_FLAGS,
        "--n_hparams", "1", "--n_trials", "1", "--steps", "2", "--hparams", '{"batch_size": 4}',
        "--data_dir", str(tmp_path), "--output_dir", str(output_directory),
        "--command_launcher", "local", "--skip_confirmation",
    ])  # fmt: skip
    main(["collect_results", "--input_dir", str(output_directory)])
    assert re.search(r"KL_CL +X +\d+\.\d", capsys.readouterr().out)
    (path,) = output_directory.glob("*/model.pkl")
    assert torch.load(path, weights_only=True)["args"]["uda_holdout_fraction"] == 0.5


@pytest.mark.parametrize("name", ["KL_CL", "MIAN", "Recommended"])
def test_loaded_model_matches_trained_model_predictions(tmp_path, monkeypatch, name):
    algorithm_class, trained_algorithms = algorithms.get_algorithm_class(name), []
    update = algorithm_class.update
    monkeypatch.setattr(
        algorithm_class, "update", lambda *args: trained_algorithms.append(args[0]) or update(*args)
    )
    flags = ["--dataset", "Debug28", "--algorithm", name, "--steps", "2", *ADAPTATION_FLAGS]
    main(["train", *flags, "--hparams", '{"batch_size": 4}', "--output_dir", str(tmp_path)])

    checkpoint = torch.load(tmp_path / "model.pkl", weights_only=True)
    sizes = [checkpoint[f"model_{key}"] for key in ("input_shape", "num_classes", "num_domains")]
    loaded_algorithm = algorithm_class(*sizes, checkpoint["model_hparams"])
    loaded_algorithm.load_state_dict(checkpoint["model_dict"])
    images = torch.randn(3, *sizes[0])
    actual = loaded_algorithm.eval().predict(images)
    expected = trained_algorithms[-1].cpu().eval().predict(images)
    assert torch.equal(actual, expected)
