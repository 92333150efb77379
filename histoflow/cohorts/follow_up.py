"""Time to an event, from a table's two columns."""

import re
from typing import TYPE_CHECKING, NamedTuple

from histoflow.cohorts.labels import label_key
from histoflow.errors import HistoflowError, listed

if TYPE_CHECKING:
    from histoflow.cohorts.tables import Table

_EVENT = re.compile(
    r"1(\s*[:=].*)?|true|yes|y|dead|deceased|died|death|event|recurred|recurrence|relapsed?|progressed|progression"
)
_CENSORED = re.compile(
    r"0(\s*[:=].*)?|false|no|n|alive|living|censored|no (event|recurrence|relapse|progression)|disease[ -]?free"
)
_ALIVE = re.compile(r"1\s*[:=]\s*(alive|living|censored)")


class FollowUp(NamedTuple):
    time: float
    event: bool
    """False if the patient was censored at that time."""


def read_follow_up(table: "Table", time: str, event: str, event_value: str | None) -> dict[str, FollowUp]:
    """By patient; those who lack either value are left out."""
    times, statuses = table.numbers(time), table.labels(event)
    if negative := [f"{patient} ({value:g})" for patient, value in times.items() if value < 0]:
        raise HistoflowError(f"{table.path}: '{time}' is negative for {listed(negative)}")
    happened = _event_values(table, event, set(statuses.values()), event_value)
    return {
        patient: FollowUp(own, statuses[patient] in happened) for patient, own in times.items() if patient in statuses
    }


def time_label(time: float) -> str:
    return f"{time:.10g}"


def _event_values(table: "Table", column: str, values: set[str], named: str | None) -> set[str]:
    there = listed(sorted(values), 8)
    if named is not None:
        wanted = {label_key(word) for word in (named, *named.split(","))}
        if not (found := {value for value in values if label_key(value) in wanted}):
            raise HistoflowError(f"{table.path}: --event-value {named}: '{column}' has only {there}")
        return found
    if re.search("censor", column, re.IGNORECASE):
        raise HistoflowError(f"{table.path}: in a column named '{column}', 1 may mean no event; give --event-value")
    keys = {value: label_key(value) for value in values}
    if any(_ALIVE.fullmatch(key) or not (_EVENT.fullmatch(key) or _CENSORED.fullmatch(key)) for key in keys.values()):
        raise HistoflowError(f"{table.path}: '{column}' has {there}; say which means the event with --event-value")
    if re.search(r"alive|living|surviv(ed|or)\b", column, re.IGNORECASE) and not {"dead", "deceased"} & {
        *keys.values()
    }:
        raise HistoflowError(f"{table.path}: in a column named '{column}', 1 may mean no event; give --event-value")
    return {value for value, key in keys.items() if _EVENT.fullmatch(key)}
