"""A promotion policy, as the files in `registry/policies` state it: the gates in front of each alias."""

from typing import Annotated, Literal

from pydantic import Field, RootModel, field_validator

from histoflow.catalog import Record, read_yaml, shipped_or_own, validated
from histoflow.errors import HistoflowError, listed
from histoflow.inference.held_out import Kind

Main = Literal["auroc", "c_index", "r2"]
Floored = Literal[
    Main, "auprc", "accuracy", "balanced_accuracy", "sensitivity", "specificity", "precision", "f1", "kappa",
    "pearson", "spearman",
]  # fmt: skip


class Evidence(Record):
    counts: list[Kind] = Field(default=["test split", "cross-validation", "evaluation"], min_length=1)
    least_patients: int = Field(default=1, ge=1)


class NonInferiority(Record):
    margin: float = Field(ge=0, lt=1)
    least_patients: int = Field(ge=1)


class CalibrationLimit(Record):
    most_ece: float = Field(gt=0, le=1)
    unless_informative: bool = False
    """Let pass probabilities that still beat the classes' shares in Brier's score, as timid ones do."""


class WorstSubgroup(Record):
    floors: dict[Main, float] = Field(min_length=3)
    least_patients: int = Field(ge=1)


class Gates(Record):
    example_tolerance: float = Field(default=1e-4, ge=0, le=0.01)
    held_out: Evidence | None = None
    most_p_by_chance: float | None = Field(default=None, ge=0.005, lt=1)
    lower_bounds: dict[Floored, float] = {}
    non_inferiority: NonInferiority | None = None
    calibration: CalibrationLimit | None = None
    worst_subgroup: WorstSubgroup | None = None

    @field_validator("*")
    @classmethod
    def _is_given(cls, value: object) -> object:
        if value is None:
            raise ValueError("it is empty; delete the line to drop this gate")
        return value

    @property
    def evidence(self) -> Evidence | None:
        """Every gate on a score needs some, whether or not the policy says so."""
        scored = self.most_p_by_chance, self.lower_bounds, self.non_inferiority, self.calibration, self.worst_subgroup
        return self.held_out or (Evidence() if any(scored) else None)


class _Policy(RootModel[dict[Annotated[str, Field(pattern=r"^[a-z][a-z_-]{1,40}$")], Gates]]):
    """By alias."""


def read_gates(policy: str, alias: str) -> Gates:
    path = shipped_or_own(policy, "registry/policies", "policy")
    gates = validated(_Policy, read_yaml(path), path).root
    if alias not in gates:
        raise HistoflowError(f"policy '{policy}' has no alias '{alias}': choose {listed(gates)}")
    return gates[alias]
