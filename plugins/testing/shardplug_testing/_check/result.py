"""What a check found."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass
class CheckResult:
    """The outcome of checking one implementation."""

    op: str
    spec: str | None
    source: str
    status: Literal["passed", "failed", "unchecked"] = "unchecked"
    cases: int = 0
    """How many cases it served and got right."""
    gradients: bool = False
    """Whether gradients were compared as well as values."""
    notes: list[str] = field(default_factory=list)
    error: str | None = None
    code: str | None = None
    """The failing case, as a file for pytest."""
    mesh_cases: int = 0
    """How many of the `cases` were on a 2 x 2 mesh."""
    gathered_cases: int = 0
    """How many of those it got with one axis gathered, because it does not know meshes."""
    device_cases: int = 0
    """How many of the `cases` were on the checker's `device`, if that is an accelerator."""
