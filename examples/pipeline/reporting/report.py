"""Generating CSV files, tables and figures from the stored runs."""

from collections.abc import Callable, Sequence
from pathlib import Path

from ..execution.run_directory import read_results
from . import figures, markdown, paper_tables, readme_table, recipe_tables
from .records import Records, export_results

TableRenderer = Callable[[Records, str], str]

# Keyed by the name in `<!-- table: name preset -->`, in the order that `report` prints them.
TABLES: dict[str, TableRenderer] = {
    "digits": paper_tables.render_digits_table,
    "rules": paper_tables.render_selection_rules_table,
    "penalty_weights": paper_tables.render_penalty_weights_table,
    "visda": paper_tables.render_visda_table,
    "headline": paper_tables.render_headline_table,
    "penalty_conditions": paper_tables.render_penalty_conditions_table,
    "hard_angles": paper_tables.render_hard_angles_table,
    "controlled": paper_tables.render_controlled_table,
    "released": paper_tables.render_released_table,
    "narrow": paper_tables.render_narrow_table,
    "multi_source": paper_tables.render_multi_source_table,
    "discriminators": paper_tables.render_discriminators_table,
    "gains": recipe_tables.render_gains_table,
    "methods": recipe_tables.render_methods_table,
    "streams": recipe_tables.render_streams_table,
    "estimators": recipe_tables.render_estimators_table,
    "office_31": recipe_tables.render_office_31_table,
    "selection": recipe_tables.render_selection_table,
    "batch_norm": recipe_tables.render_batch_norm_table,
    "batch_norm_fine_tuning": recipe_tables.render_batch_norm_fine_tuning_table,
}
STUDY_TABLES: dict[str, Sequence[str]] = {
    "wang-mao": ("digits", "rules", "penalty_weights", "visda"),
    "headline": ("headline",),
    "ablation": ("penalty_weights", "penalty_conditions"),
    "hard-angles": ("hard_angles",),
    "controlled": ("controlled",),
    "released": ("released",),
    "narrow": ("narrow",),
    "park-lee": ("multi_source", "discriminators"),
    "recipe": ("gains", "methods", "streams", "selection"),
    "estimators": ("estimators",),
    "office-31": ("office_31",),
    "batch-norm": ("batch_norm", "batch_norm_fine_tuning"),
}


def write_report(
    runs_root: Path, data_root: Path, output_directory: Path, keep_existing: bool
) -> Records:
    results = read_results(runs_root)
    if not results:
        raise ValueError(f"Expected completed runs under {runs_root}, found none.")
    export_results(results, output_directory, keep_existing)
    figures.save_figures(results, runs_root, data_root, output_directory)
    return Records(output_directory)


def render_tables(records: Records, preset: str, table_names: Sequence[str]) -> str:
    """Return the named tables, each with its renderer's docstring as the caption."""
    renderers = [TABLES[name] for name in table_names]
    return "\n\n".join(
        f"{renderer.__doc__}\n\n{renderer(records, preset)}" for renderer in renderers
    )


def render_page(page: Path, records: Records) -> str:
    """Return the text of `page`, with each marked table regenerated from `records`."""

    def render_table(marker: str) -> str:
        name, preset = marker.split()
        return (TABLES | {"readme": readme_table.render_readme_table})[name](records, preset)

    return markdown.replace_marked_tables(page.read_text(encoding="utf-8"), render_table)
