"""Optuna search with pruning. Run again, it keeps its finished trials and carries on with the interrupted one."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import optuna
import sqlalchemy
import torch
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.trial import FrozenTrial, TrialState

from histoflow.errors import HistoflowError, one_line
from histoflow.files import atomic_write, digest_of
from histoflow.training.loop import DivergedError, Fit, OnEpoch, Scores, fit, merit
from histoflow.training.task import Task
from histoflow.training.variants import Range, Variant
from histoflow.version import __version__

_STARTUP_TRIALS = 5

WatchTrial = Callable[[int, dict[str, Any]], AbstractContextManager[OnEpoch]]
"""Entered around each trial with its number and settings. A pruned trial leaves through `PrunedError`."""


class PrunedError(Exception):
    """The trial was stopped because it trailed the earlier ones."""


@dataclass(frozen=True)
class Fitter:
    """Fits variants of one model to one task, each with its own checkpoint."""

    task: Task
    variant: Variant
    seed: int
    device: torch.device
    checkpoints: Path

    @property
    def key(self) -> str:
        """Optuna would resume a study whose data or search space had changed; a new name prevents it."""
        return digest_of([self.task.digest, self.variant.model_dump(), self.seed, __version__])

    def checkpoint(self, values: dict[str, Any]) -> Path:
        return self.checkpoints / f"{self.key}-{digest_of(values)}.pt"

    def fit(self, values: dict[str, Any], on_epoch: OnEpoch) -> Fit:
        variant, checkpoint = self.variant.with_values(values), self.checkpoint(values)
        return fit(self.task, variant, seed=self.seed, device=self.device, checkpoint=checkpoint, on_epoch=on_epoch)


def search(fitter: Fitter, trials: int, store: str, watch: WatchTrial) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The best settings by validation score, and a row for each of the first `trials` trials.

    The caller sees to it that no other process is running this same search.
    """
    space = _distributions(fitter.variant)
    with _storage(store) as storage:
        study = _open_study(fitter, storage, number=0)
        _requeue_interrupted(study)
        if not study.trials:
            study.enqueue_trial(_defaults_within(fitter.variant))
        while (number := len(_ended(study))) < trials:
            study = _open_study(fitter, storage, number)
            _run_trial(study, study.ask(space), number, fitter, watch)
            _keep_best_checkpoint(fitter, _ended(study))
        ended = _ended(study)[:trials]
    best = _best(ended, fitter)
    if best is None:
        raise HistoflowError(f"all {trials} trials diverged; lower the range of learning_rate")
    rows = [{"trial": n, "state": t.state.name.lower(), **t.params, **t.user_attrs} for n, t in enumerate(ended)]
    return best.params, rows


def _run_trial(study: optuna.Study, trial: optuna.Trial, number: int, fitter: Fitter, watch: WatchTrial) -> None:
    try:
        with watch(number, trial.params) as show_epoch:

            def on_epoch(epoch: int, scores: Scores) -> None:
                show_epoch(epoch, scores)
                trial.report(merit(scores, fitter.variant.training.stop_on)[0], epoch)
                if trial.should_prune():
                    raise PrunedError

            best = fitter.fit(trial.params, on_epoch).best
    except PrunedError:
        study.tell(trial, state=TrialState.PRUNED)
    except DivergedError:
        study.tell(trial, state=TrialState.FAIL)
    else:
        for name in sorted(best.keys() & {"val_auroc", "val_loss"}):
            trial.set_user_attr(name, best[name])
        study.tell(trial, merit(best, fitter.variant.training.stop_on)[0])


def _open_study(fitter: Fitter, storage: optuna.storages.RDBStorage, number: int) -> optuna.Study:
    """With a sampler seeded for this one trial: a single seed would repeat its first draws after every resume."""
    return optuna.create_study(
        storage=storage,
        study_name=f"{fitter.variant.architecture}-{fitter.key}",
        direction="maximize",
        sampler=optuna.samplers.TPESampler(
            seed=(fitter.seed * 100_003 + number) % 2**32, n_startup_trials=_STARTUP_TRIALS
        ),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=3),
        load_if_exists=True,
    )


def _requeue_interrupted(study: optuna.Study) -> None:
    for trial in study.get_trials(states=[TrialState.RUNNING]):
        if not study.get_trials(states=[TrialState.WAITING]):
            study.enqueue_trial(trial.system_attrs.get("fixed_params", {}) | trial.params)
        study.set_user_attr("interrupted", sorted({*study.user_attrs.get("interrupted", []), trial.number}))
        study.tell(trial.number, state=TrialState.FAIL)


def _ended(study: optuna.Study) -> list[FrozenTrial]:
    interrupted = study.user_attrs.get("interrupted", [])
    return [trial for trial in study.trials if trial.state.is_finished() and trial.number not in interrupted]


def _best(trials: list[FrozenTrial], fitter: Fitter) -> FrozenTrial | None:
    complete = [trial for trial in trials if trial.state == TrialState.COMPLETE]
    return max(complete, key=lambda trial: merit(trial.user_attrs, fitter.variant.training.stop_on), default=None)


def _keep_best_checkpoint(fitter: Fitter, trials: list[FrozenTrial]) -> None:
    best = _best(trials, fitter)
    for trial in trials:
        if best is None or trial.params != best.params:
            fitter.checkpoint(trial.params).unlink(missing_ok=True)


def _distributions(variant: Variant) -> dict[str, BaseDistribution]:
    if not variant.search:
        raise HistoflowError("--trials needs a search space, but every setting of this model is fixed")
    return {
        name: FloatDistribution(span.low, span.high, log=span.log)
        if isinstance(span, Range)
        else CategoricalDistribution(span.choices)
        for name, span in variant.search.items()
    }


def _defaults_within(variant: Variant) -> dict[str, Any]:
    """The first trial is the variant's own settings, so a search can only improve on them."""
    values = variant.values()
    return {
        name: values[name]
        for name, span in variant.search.items()
        if (span.low <= values[name] <= span.high if isinstance(span, Range) else values[name] in span.choices)
    }


@contextmanager
def _storage(store: str) -> Iterator[optuna.storages.RDBStorage]:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        url = sqlalchemy.make_url(store)
        if url.get_backend_name() == "sqlite" and url.database and not Path(url.database).exists():
            with atomic_write(Path(url.database)) as temporary:  # a half-made schema would never open again
                optuna.storages.RDBStorage(f"sqlite:///{temporary}").engine.dispose()
        storage = optuna.storages.RDBStorage(store)
    except (sqlalchemy.exc.SQLAlchemyError, ImportError, RuntimeError) as error:
        raise HistoflowError(f"the search store cannot be opened: {one_line(error.__cause__ or error)}") from error
    try:
        yield storage
    finally:
        storage.engine.dispose()
