"""`train`: one model on one split."""

from pathlib import Path

from histoflow.workflows import options
from histoflow.workflows.options import Result, as_paths, as_words, check_model_name, command


@command
def train(
    table: options.Table,
    *,
    features: options.Features,
    target: options.Target,
    model: options.ModelName = "amil",
    trials: options.Trials = 0,
    name: options.Name = None,
    out: options.OutFolder = None,
    positive: options.Positive = None,
    set: options.Settings = (),
    seed: options.Seed = 0,
    device: options.Device = "auto",
) -> Result:
    """Train a model on bags and score it on held-out patients.

    It uses the table's split column, or draws a stratified 70:10:20 split of patients. Run again after an
    interruption, it carries on.
    """
    from histoflow.cohorts.splits import split_cohort
    from histoflow.training.variants import load_variant
    from histoflow.workflows.inputs import check_out_folder, read_labelled

    check_model_name(name)
    variant = load_variant(model, as_words(set))
    data = read_labelled(Path(table), as_paths(features), target)
    classes = data.classes(positive)
    cohort, split = split_cohort(data.cohort, seed)
    folder = Path(out) if out else None
    check_out_folder(folder, Path(table))

    from histoflow.workflows.jobs import make_problem, run_training

    problem = make_problem(data, cohort, classes, variant, trials=trials, seed=seed, device=device)
    return run_training(problem, cohort, split, model=model, name=name, out=folder)
