"""Take pretrained models from the hub through every command, and write the table in docs/models.md."""

import argparse
import os
import re
import sys
from pathlib import Path

from hub.catalog import MODELS
from hub.steps import NOT_TAKEN, STEPS, Failure, fetch

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "models.md"
FAILED = "**fails**"


def processor_seconds() -> float:
    return sum(os.times()[:4])


def take_steps(name: str, steps: list[str], folder: Path) -> dict[str, str]:
    folder.mkdir(parents=True, exist_ok=True)
    fetch(MODELS[name], folder)
    cells = {}
    for step in steps:
        start = processor_seconds()
        try:
            cell = STEPS[step](MODELS[name], folder)
        except Failure as failure:
            print(failure, file=sys.stderr)
            cell = FAILED
        shows_its_time = cell not in (FAILED, NOT_TAKEN)
        cells[step] = f"{cell} ({processor_seconds() - start:.0f} s)" if shows_its_time else cell
        print(f"{name}, {step}: {cells[step]}", flush=True)
        update_page(name, cells)
    return cells


def update_page(name: str, cells: dict[str, str]) -> None:
    """The cells of steps that were not taken stay as they are."""
    page = PAGE.read_text()
    (row,) = re.findall(rf"^\| `{name}` \|.*$", page, re.MULTILINE)
    before = dict(zip(["model", *STEPS], (cell.strip() for cell in row.strip("|").split("|")), strict=True))
    PAGE.write_text(page.replace(row, f"| {' | '.join((before | cells).values())} |"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--folder", type=Path, default=ROOT / "build" / "models", help="where the exports are kept")
    options = parser.parse_args()
    failed = False
    for name in options.models:
        cells = take_steps(name, options.steps, options.folder / name)
        failed |= FAILED in cells.values()
    sys.exit(failed)


if __name__ == "__main__":
    main()
