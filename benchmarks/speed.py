"""Installs the peers, runs them in turn with bagflow, and prints medians with their spread.

    python benchmarks/speed.py [--rounds 5] [FIGURE ...]

bagflow has its defaults: TLS on, output and results stored. It needs Linux, with `unshare` and `ip`.
"""

import argparse

from commands import busy, lines, rate, start
from python_calls import calls
from scale import idle, keeper, memory, million, million_calls, wide

FIGURES = {
    figure.__name__: figure
    for figure in (rate, lines, calls, start, busy, idle, keeper, wide, memory, million, million_calls)
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("figures", nargs="*", metavar="FIGURE", help=f"some of: {', '.join(FIGURES)}")
    options = parser.parse_args()
    if unknown := set(options.figures) - FIGURES.keys():
        parser.error(f"{min(unknown)} is none of {', '.join(FIGURES)}")
    for name in options.figures or [name for name in FIGURES if name != "memory"]:  # `million` includes it
        print(f"\n{FIGURES[name].__doc__}", flush=True)
        FIGURES[name](options.rounds)


if __name__ == "__main__":
    main()
