"""Data sources, their splits, and the preprocessing that is saved with a run."""

from moreau_compile.data.dataset import Dataset, load_dataset
from moreau_compile.data.images import Cifar10, Digits, Idx
from moreau_compile.data.inference import infer_inputs
from moreau_compile.data.named_arrays import Arrays, Npy, Npz
from moreau_compile.data.partition import History
from moreau_compile.data.preprocessing import Preprocessing
from moreau_compile.data.sequences import Adding, TemporalOrder, Text
from moreau_compile.data.source import SOURCES, Source
from moreau_compile.data.split import Split, prefetch_items
from moreau_compile.data.tables.source import Csv, Parquet, Tsv

__all__ = [
    "SOURCES", "Adding", "Arrays", "Cifar10", "Csv", "Dataset", "Digits", "History", "Idx", "Npy", "Npz", "Parquet",
    "Preprocessing", "Source", "Split", "TemporalOrder", "Text", "Tsv", "infer_inputs", "load_dataset",
    "prefetch_items",
]  # fmt: skip
