"""A command's result as text for people."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from histoflow.intervals import interval

_MOST_ROWS = 20
_ONLY_IN_JSON = (
    "model_id",
    "name",
    "failed",
    "map_downsamples",
    "cox_univariable",
    "cox_groups",
    "proportional_hazards",
)
_COLUMNS = {
    "candidates": ("model", "val_auroc", "val_loss", "auroc", "accuracy"),
    "leaderboard": ("cohort", "target", "model", "scored_by", "auroc", "auprc"),
    "pairs": (
        "first", "second", "patients", "auroc_first", "auroc_second", "mae_first", "mae_second",
        "c_index_first", "c_index_second", "difference",
        "p_delong", "p_bootstrap", "p_delong_holm", "p_bootstrap_holm",
    ),
    "reader": ("calls_by", "tiles", "accuracy", "kappa", "p_mcnemar", "accuracy_p_bootstrap"),
    "slides": ("slide_id", "til_index", "lesion_class", "lesion_tiles", "til_tiles", "stain_quality", "ood"),
    "patients": ("patient_id", "slides", "til_index", "lesion_class", "lesion_tiles", "til_tiles"),
    "risk_groups": ("risk_group", "patients", "events", "median", "log_rank_p"),
    "tukey": ("first", "second", "difference", "p"),
    "groups": ("cohort", "group", "patients", "events", "median"),
    "log_rank": ("cohort", "chi_square", "p", "corrected_for_search"),
    "cox": ("covariate", "hr", "ci_low", "ci_high", "p"),
    "models": ("model", "patients", "c_index", "c_index_test", "aic"),
    "likelihood_ratio": ("added", "to", "chi_square", "degrees_of_freedom", "p"),
    "versions": ("model", "version", "aliases", "target", "metric", "score", "patients", "scored_on", "created"),
    "history": ("when", "who", "action", "alias", "version", "previous", "policy", "reason"),
    "problems": ("level", "what", "count", "such_as"),
    "class_counts": ("target", "patients"),
    "estimates": ("job", "tiles", "time", "disk"),
    "gates": ("gate", "result", "figure", "needs"),
    "drift": ("input", "of", "figure", "p_holm", "drifted"),
    "shortcuts": ("target", "from", "metric", "score", "flagged"),
    "tests": ("reviewer", "feature", "tiles", "patients", "statistic", "p", "p_by_patient", "p_by_patient_holm"),
}  # fmt: skip
_MAY_BE_ABSENT = {*_COLUMNS["history"], "target", "metric", "patients", "scored_on"}
_HEADLINE = re.compile(r"(?!.*patch_)(.*_)?(auroc|mae|c_index)")


def summary(result: Mapping[str, Any]) -> str:
    return "\n".join(line for key, value in result.items() for line in _lines(key, value))


def _lines(key: str, value: Any) -> Iterator[str]:
    title = key.replace("_", " ")
    if key == "failed" and value:
        yield f"{title}: {len(value)}"
    elif key in _ONLY_IN_JSON or value in (None, {}, []):
        return
    elif key == "metrics":
        yield from _metric_lines(value)
    elif key in ("folds", "subgroups"):
        names = list(
            dict.fromkeys(name for own in value.values() for name in own["metrics"] if _HEADLINE.fullmatch(name))
        )
        rows = [
            [name, str(own["patients"]), *(interval(own["metrics"], each) for each in names)]
            for name, own in value.items()
        ]
        yield from _table([title.removesuffix("s"), "patients", *(f"{name} (95% CI)" for name in names)], rows)
    elif key in ("targets", "covariates", "merged_into_others"):
        yield f"{title}: " + ", ".join(f"{name} ({', '.join(own) or 'a number'})" for name, own in value.items())
    elif key == "card":
        yield value
    elif key == "findings":
        yield from value
    elif key == "calibration" and "observed" in value[0]:
        return
    elif key in _COLUMNS and isinstance(value, list):
        if key != "candidates" or len(value) > 1:
            columns = [column for column in _COLUMNS[key] if column in value[0]]
            shown = value[:_MOST_ROWS] if key in ("slides", "patients") else value
            yield from _table(columns, [[_named_cell(row, column) for column in columns] for row in shown])
            yield from [f"... and {len(value) - len(shown):,} more rows"] * (len(value) > len(shown))
    elif isinstance(value, list) and isinstance(value[0], dict):
        columns = [column for column in value[0] if column not in _ONLY_IN_JSON]
        yield from _table(columns, [[_cell(row[column]) for column in columns] for row in value[:_MOST_ROWS]])
        yield from [f"... and {len(value) - _MOST_ROWS:,} more rows"] * (len(value) > _MOST_ROWS)
    elif isinstance(value, dict):
        yield f"{title}: " + ", ".join(f"{_cell(count)} {name}" for name, count in value.items())
    else:
        yield f"{title}: {', '.join(map(str, value)) if isinstance(value, list) else value}"


def _metric_lines(metrics: Mapping[str, float | None]) -> Iterator[str]:
    names = [name for name in metrics if f"{name}_ci_low" in metrics and not name.endswith("_fold_mean")]
    suffixes = (
        {"pooled": "", "mean of folds": "_fold_mean"}
        if any(name.endswith("_fold_mean") for name in metrics)
        else {"value": ""}
    )
    rows = [[name, *(interval(metrics, name + suffix) for suffix in suffixes.values())] for name in names]
    yield from _table(["metric", *(f"{title} (95% CI)" for title in suffixes)], rows)
    headline = [name for name in names if _HEADLINE.fullmatch(name) or name.endswith("accuracy")]
    if any(metrics[name] is not None and metrics[f"{name}_ci_low"] == metrics[f"{name}_ci_high"] for name in headline):
        yield "An interval of zero width means too few patients to show an error, not that the value is certain."


def _named_cell(row: Mapping[str, Any], column: str) -> str:
    if column == "median" and "median_ci_low" in row:
        ends = (row[f"median{end}"] for end in ("", "_ci_low", "_ci_high"))
        return "{} ({} to {})".format(*("not reached" if time is None else f"{time:g}" for time in ends))
    if isinstance(row[column], list):
        return ", ".join(row[column])
    if row[column] is None and column in _MAY_BE_ABSENT:
        return "-"
    if f"{column}_ci_low" in row:
        return interval(row, column)
    return (
        "undefined"
        if row[column] is None
        else f"{row[column]:.4g}"
        if isinstance(row[column], float)
        else str(row[column])
    )


def _cell(value: Any) -> str:
    return f"{value:.4f}" if isinstance(value, float) else "" if value is None else str(value)


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    yield ""
    for row in (header, *rows):
        yield "  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
    yield ""
