"""The options of the sweeps, and the order of their cases."""

import argparse
import itertools


def parse_options(description, breaks, endings):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--postgres", metavar="URL", help="in place of a SQLite file")
    parser.add_argument("--break", dest="broken", choices=breaks, help="to see the sweep fail")
    parser.add_argument("--sample", type=int, metavar="N", help="only N cases, chosen by a seed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", metavar="TEXT", default="", help="the points whose names hold it")
    parser.add_argument("--ending", action="append", choices=endings, help="only these")
    options = parser.parse_args()
    options.ending = options.ending or endings
    return options


def pairs(points, endings, random_):
    """Gives each point with each ending. The endings take turns, so a small sample has them all."""
    shuffled = [[(p, e) for p in random_.sample(points, len(points))] for e in endings]
    return itertools.chain(*zip(*shuffled, strict=True))
