"""What a gate says about a version."""

from typing import NamedTuple


class Verdict(NamedTuple):
    gate: str
    result: str
    """passed, failed, or listed for a figure that decides nothing."""
    figure: str
    needs: str = ""

    @classmethod
    def of(cls, gate: str, passed: object, figure: str, needs: str) -> "Verdict":
        return cls(gate, "passed" if passed else "failed", figure, needs)

    def about(self, subject: str) -> "Verdict":
        return self._replace(gate=f"{subject}: {self.gate}")
