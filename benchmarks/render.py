"""Prints saved results as the one table of the performance page, and draws its chart."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from benchmarks.chart import draw
from benchmarks.results import load
from benchmarks.summary import summary


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.render", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="from --save; a row's last result counts")
    parser.add_argument("--chart", type=Path, metavar="PICTURE", help="an .svg or .png file; needs matplotlib")
    arguments = parser.parse_args(argv)
    try:
        run = load(arguments.files)
        print(*summary(run), sep="\n")
        if arguments.chart:
            draw(run, arguments.chart)
    except (ValueError, OSError, ImportError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
