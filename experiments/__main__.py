"""Tunes each method of an experiment, then compares them on three new seeds. Run it on an idle machine."""

import argparse
import shutil
from pathlib import Path

import jax

import moreau_compile as mc
from experiments.contest import Setup, contests

EXPERIMENTS = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments", description=__doc__)
    parser.add_argument("experiment", choices=EXPERIMENTS)
    parser.add_argument("contests", nargs="*", help="some of the experiment's contests; by default all")
    parser.add_argument("--out", type=Path, default=Path("runs/experiments"), help="finished runs here are reused")
    parser.add_argument("--fashion", type=Path, help="Fashion-MNIST's folder, if it is not where Debian puts it")
    parser.add_argument("--pictures", type=Path, help="a folder to copy each contest's picture to")
    given = parser.parse_args()
    known, setup = contests(EXPERIMENTS[given.experiment]), Setup(given.out, given.fashion)
    for name in set(given.contests) - set(known):
        parser.error(f"unknown contest {name}; use any of {', '.join(known)}")
    for contest in map(known.__getitem__, given.contests or known):
        try:
            with jax.enable_x64(contest.set.get("dtype") == "float64"):
                final = contest.run(setup)
        except mc.SpecError as error:
            parser.exit(2, f"{error}\n")
        print(f"{contest.name}: {final}\n{final.folder / 'report.html'}\n", flush=True)
        if given.pictures:
            picture = final.folder / ("step-sizes.png" if contest.vary else "curves.png")
            shutil.copy(picture, given.pictures / f"{contest.name}.png")


if __name__ == "__main__":
    main()
