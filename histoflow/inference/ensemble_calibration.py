"""Calibrating an ensemble as a whole: the mean of calibrated answers is more cautious than it need be."""

import numpy as np

from histoflow.inference.answers import balanced_logs
from histoflow.inference.config import ModelConfig
from histoflow.inference.model import Model
from histoflow.inference.validation import Validation
from histoflow.stats.calibration import Calibration, RiskCut, Scaling, fit_calibration, fit_risks, fit_spread


def calibrated_ensemble(model: Model, validation: Validation) -> Model:
    """`validation` holds the mean of the members' answers. A model of one member is returned as it is."""
    config = model.config
    if len(config.members) == 1 or not all(validation.targets):
        return model
    calibrations = [_fitted(config, place, *validation.arrays(place)) for place in range(len(config.targets))]
    return Model(config.model_copy(update={"calibrations": calibrations}), model.fitted, model.recipe_files)


def _fitted(config: ModelConfig, place: int, truth: np.ndarray, values: np.ndarray) -> Scaling:
    members, coverage = config.scalings(place), config.coverage(place)
    if classifiers := [own for own in members if isinstance(own, Calibration)]:
        shares, point = np.mean([own.shares for own in classifiers], axis=0).tolist(), config.operating_point(place)
        logs = balanced_logs(values, shares)
        return fit_calibration(shares, truth[:, 0].astype(int), logs, coverage, point.request if point else None)
    if risks := [own for own in members if isinstance(own, RiskCut)]:
        times = config.targets[place].times
        survival = {time: float(np.mean([own.cohort_survival[time] for own in risks])) for time in times}
        return fit_risks(truth, values[:, 0], values[:, 0], 0.0, survival)  # each member's median is already 0
    return fit_spread(0, 1, truth[:, 0], values, coverage)
