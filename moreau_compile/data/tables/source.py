"""The table sources."""

from functools import lru_cache
from pathlib import Path

from moreau_compile.data.partition import NO_HISTORY, History
from moreau_compile.data.source import SOURCES, SourceData, report_read_errors
from moreau_compile.data.tables.settings import TableSettings
from moreau_compile.errors import inside
from moreau_compile.graph.existing_run import is_existing_run
lazy from moreau_compile.data.tables.training import load_tables


@SOURCES.add("csv")
class Csv(TableSettings):
    """A table. Its content shows whether it is Parquet, and which separator it has."""

    def load(self, history: History = NO_HISTORY) -> SourceData:
        if history.preprocessing or len(history.trained_keys) or history.is_legacy:
            return load_tables(self, history)
        versions = []
        for key in filter(lambda key: getattr(self, key), self.paths):
            with inside(key), report_read_errors(path := Path(getattr(self, key)), "a CSV, TSV or Parquet file"):
                statuses = map(Path.stat, (path, *path.rglob("*")))
                versions += [(status.st_ino, status.st_size, status.st_ctime_ns) for status in statuses]
        return _load_cached(self, tuple(versions))

    def load_sample(self) -> SourceData:
        """The inputs of an existing run are inferred from any table that format 1 accepted."""
        return load_tables(self, History(is_legacy=True), True) if is_existing_run.get() else self.load()


@lru_cache(maxsize=1)
def _load_cached(source: Csv, versions: object) -> SourceData:
    """Inferring the inputs and loading the data read the same files, one after the other."""
    return load_tables(source, NO_HISTORY)


@SOURCES.add("tsv")
class Tsv(Csv):
    pass


@SOURCES.add("parquet")
class Parquet(Csv):
    pass
