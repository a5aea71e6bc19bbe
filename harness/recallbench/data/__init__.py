"""Datasets: users' files read, audited and stored in the one form that everything else reads."""

from recallbench.data.building import create_dataset
from recallbench.data.dataset import Dataset, open_dataset
from recallbench.data.documents import Documents
from recallbench.data.ids import ids_as
from recallbench.data.importing import import_dataset
from recallbench.data.manifest import Finding, Hashes, Manifest, Space
from recallbench.data.queries import Queries, Split
from recallbench.data.query_sets import add_queries
from recallbench.data.results import read_judgments, read_results
from recallbench.data.seeded import TENANT_COLUMN, UNIFORM_COLUMN
from recallbench.data.settings import Settings
from recallbench.data.traces import read_trace_table

__all__ = [
    "TENANT_COLUMN",
    "UNIFORM_COLUMN",
    "Dataset",
    "Documents",
    "Finding",
    "Hashes",
    "Manifest",
    "Queries",
    "Settings",
    "Space",
    "Split",
    "add_queries",
    "create_dataset",
    "ids_as",
    "import_dataset",
    "open_dataset",
    "read_judgments",
    "read_results",
    "read_trace_table",
]
