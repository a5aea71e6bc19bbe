"""Runs as stored. Every score is a function of a run and its dataset."""

from recallbench.records.manifest import (
    CacheState,
    DatasetLink,
    IndexStats,
    Machine,
    Phase,
    Policy,
    RunManifest,
    Setup,
    System,
    Transport,
    Workload,
    Writes,
)
from recallbench.records.run import Run
from recallbench.records.trial import Trial, TrialWriter, with_query_rows

__all__ = [
    "CacheState",
    "DatasetLink",
    "IndexStats",
    "Machine",
    "Phase",
    "Policy",
    "Run",
    "RunManifest",
    "Setup",
    "System",
    "Transport",
    "Trial",
    "TrialWriter",
    "Workload",
    "Writes",
    "with_query_rows",
]
