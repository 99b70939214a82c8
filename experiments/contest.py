"""A fair comparison: every method is tuned with as many runs as any other, then measured on fresh seeds."""

from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any

import yaml

import moreau_compile as mc

ROOT = Path(__file__).parents[1]


@dataclass(frozen=True)
class Setup:
    folder: Path
    fashion: Path | None = None
    """Fashion-MNIST's folder, if it is not where the contest says."""
    sweeps: dict[Path, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Method:
    name: str
    set: dict[str, Any] = field(default_factory=dict)
    tune: dict[str, list[Any]] = field(default_factory=dict)

    @property
    def budget(self) -> int:
        return prod(map(len, self.tune.values()))


@dataclass(frozen=True)
class Contest:
    name: str
    spec: Path
    methods: list[Method]
    set: dict[str, Any] = field(default_factory=dict)
    vary: dict[str, list[Any]] = field(default_factory=dict)
    """Varied in the final comparison, for all methods alike."""
    rank: str | None = None
    until: str | None = None
    seeds: int = 3
    tuning_seeds: int = 1
    after: Contest | None = None
    """Each method starts from the weights of its best tuning run in that contest."""

    def __post_init__(self) -> None:
        if len({method.budget for method in self.methods if method.tune}) > 1:
            raise ValueError(f"{self.name}: the methods have tuning grids of different sizes")

    def graph(self, method: Method, setup: Setup, changes: dict[str, Any]) -> mc.Graph:
        if setup.fashion and "data.path" in self.set:
            changes = changes | {"data.path": str(setup.fashion)}
        if self.after:
            changes = changes | {"train.start_from": str(self.after.tuned(method, setup).best)}
        return mc.load(self.spec, self.set | method.set | changes | {"name": method.name})

    def sweep(self, graphs: Any, vary: dict[str, list[Any]], seeds: int, folder: Path) -> Any:
        """Finished runs in `folder` are kept, so an interrupted contest goes on where it stopped."""
        return mc.sweep(graphs, vary, seeds, out=folder, resume=True, rank=self.rank, until=self.until)

    def tuned(self, method: Method, setup: Setup) -> Any:
        folder = setup.folder / self.name / "tuning" / method.name
        if folder not in setup.sweeps:
            graph = self.graph(method, setup, {"train.seed": 0})
            setup.sweeps[folder] = self.sweep(graph, method.tune, self.tuning_seeds, folder)
            print(f"{self.name}, tuning {method.name}: {setup.sweeps[folder]}\n", flush=True)
        return setup.sweeps[folder]

    def run(self, setup: Setup) -> Any:
        finalists = []
        for method in self.methods:
            chosen = dict(self.tuned(method, setup).ranking[0].labels) if method.tune else {}
            finalists.append(self.graph(method, setup, chosen | {"train.seed": self.tuning_seeds}))
        return self.sweep(finalists, self.vary, self.seeds, setup.folder / self.name / "final")


def contests(path: Path) -> dict[str, Contest]:
    """An experiment's file maps each contest's name to its settings."""
    found: dict[str, Contest] = {}
    for name, entry in yaml.safe_load(path.read_text("utf-8")).items():
        methods = [Method(label, **settings) for label, settings in entry["methods"].items()]
        after = found[entry["after"]] if "after" in entry else None
        found[name] = Contest(name, **entry | {"spec": ROOT / entry["spec"], "methods": methods, "after": after})
    return found
