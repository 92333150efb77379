"""A study's steps run as children of one MLflow run. A finished one is not run again on resuming."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from histoflow.files import digest_of, write_json
from histoflow.progress import say
from histoflow.spread.placement import Placement
from histoflow.tracking.runs import Run
from histoflow.workflows.options import Result
from histoflow.workflows.studies.plan import Plan


@dataclass(frozen=True)
class Ledger:
    run: Run
    out: Path
    placement: Placement

    def once(self, name: str, inputs: object, step: Callable[[], Result]) -> Result:
        record = self.run.scratch / f"{digest_of([name, inputs])}.json"
        if record.exists() and Path((result := json.loads(record.read_bytes())).get("out", self.out)).exists():
            say(f"== {name}: already done")
            return result
        say(f"== {name}")
        write_json(record, result := step())
        return result


@dataclass(frozen=True)
class Steps(Ledger):
    plan: Plan
