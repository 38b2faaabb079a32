"""CSV export, checkpoint selection, tables and figures."""

import pytest

from examples.pipeline.execution.run_directory import Result
from examples.pipeline.experiments.studies import STUDIES
from examples.pipeline.reporting import figures, report
from examples.pipeline.reporting.records import COLUMNS, Records, export_results
from examples.pipeline.settings import PRESETS, make_settings
from tests.docs.pages import PAGES
from tests.helpers import ROOT


def test_export_writes_one_row_per_selection_rule(tmp_path):
    def create_result(trial, *history):
        keys = ("accuracy", "score", "oracle")
        settings = make_settings("cpu", "usps-mnist", "kl-gp", trial=trial)
        return Result(
            settings, [dict(zip(keys, values, strict=True)) for values in history], 0, "cpu"
        )

    export_results(
        [create_result(1, (70, 9, 1), (60, 0, 0)), create_result(0, (80, 1, 9), (50, 2, 2))],
        tmp_path,
    )
    assert (tmp_path / "digits.csv").read_text().splitlines() == [
        ",".join(COLUMNS),
        "cpu,usps-mnist,kl-gp,0,label-free,70",
        "cpu,usps-mnist,kl-gp,0,last,50",
        "cpu,usps-mnist,kl-gp,0,oracle,80",
    ]
    erm_result = create_result(0, (1, 1, 1))._replace(
        settings=make_settings("cpu", "usps-mnist", "erm")
    )
    export_results([erm_result], tmp_path, keep_existing=True)
    table = report.render_tables(Records(tmp_path), "cpu", report.STUDY_TABLES["wang-mao"])
    assert "| Oracle (published) | U → M |\n| --- | --- |\n| erm | 1.0 (54.8) |" in table
    assert "| kl-gp | 80.0 (97.8) |" in table


def test_narrow_results_appear_only_in_narrow_table_for_both_presets(tmp_path):
    history = [{"accuracy": 50, "score": 1, "oracle": 1}]
    export_results(
        [Result(case, history, 0, "cpu") for case in STUDIES["narrow"]("cpu", [0])], tmp_path
    )
    for preset in PRESETS:
        table = report.render_tables(Records(tmp_path), preset, report.STUDY_TABLES["narrow"])
        assert table.count("| 1 | 50.0 | 50.0 |") == 21
        assert "50.0 (" not in report.render_tables(
            Records(tmp_path), preset, report.STUDY_TABLES["wang-mao"]
        )


def test_controlled_table_pairs_the_arms_by_seed(tmp_path):
    def create_result(case):
        accuracy = 10 * case.seed + (case.seed + 1) * (case.method == "kl-cl")
        return Result(case, [{"accuracy": accuracy, "score": 1, "oracle": 1}], 0, "cpu")

    export_results(list(map(create_result, STUDIES["controlled"]("cpu", [0, 1, 2]))), tmp_path)
    table = report.render_tables(Records(tmp_path), "cpu", ["controlled"])
    assert "| KL-CL, λ₂ = 0.01 | 1.0, 12.0, 23.0 | +2.0 ±0.6 |" in table


def test_export_with_keep_existing_is_idempotent(tmp_path):
    history = [{"accuracy": 50, "score": 1, "oracle": 1}]
    results = [Result(case, history, 0, "cpu") for case in STUDIES["park-lee"]("cpu", [0])]
    export_results(results, tmp_path)
    expected_contents = {path: path.read_text() for path in tmp_path.iterdir()}
    export_results(results, tmp_path, keep_existing=True)
    assert {path: path.read_text() for path in tmp_path.iterdir()} == expected_contents


def test_save_figures_writes_jeffreys_and_target_data_plots(data_root, tmp_path):
    history = [{"step": step, "jeffreys": 9 / step, "accuracy": 30.0 * step} for step in (1, 2)]
    cases = [
        make_settings("cpu", "usps-mnist", "kl", target_fraction=fraction)
        for fraction in (0.1, 1.0)
    ]
    figures.save_figures(
        [Result(case, history, 0, "cpu") for case in cases], tmp_path, data_root, tmp_path
    )
    assert {path.name for path in tmp_path.iterdir()} == {"jeffreys.png", "target_data.png"}


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_docs_tables_match_committed_results(page):
    assert report.render_page(page, Records(ROOT / "examples" / "results")) == page.read_text(
        "utf-8"
    )


def test_recipe_tables_show_gains_harmed_pairs_and_selection(tmp_path):
    def create_result(case):
        accuracy = {"erm": 50, "recommended": 47 if case.task == "gas-6-4" else 55}.get(
            case.method, 40
        )
        history = [{"accuracy": accuracy, "oracle": accuracy, "score": case.method == "erm"}]
        return Result(case, history, 0, "cpu")

    export_results([create_result(case) for case in STUDIES["recipe"]("cpu", [0])], tmp_path)
    tables = report.render_tables(Records(tmp_path), "cpu", report.STUDY_TABLES["recipe"])
    assert "| Gas | +3.0 (-3.0) | +5.0 | +3.0 (-3.0) |" in tables
    assert "| Gas | 50.0 | 40.0 | 40.0 | 40.0 | 40.0 | 53.0 |" in tables
    assert "| held out | all | 38 | 55.0 | 50.0 | 55.0 |" in tables
