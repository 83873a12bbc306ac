"""Trains the cases that `--logs` does not hold yet, and prints the tables of docs/calibration.md.

python -m benchmarks.calibration --logs logs/calibration
"""

import argparse
import contextlib
import os
import re
import shutil
import sys
import time
from pathlib import Path

import tb_layerview as lv
from benchmarks.calibration import scoring

STEPS = 250


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--logs", type=Path, required=True, help="where runs are kept between calls")
    parser.add_argument("--half", choices=["tuning", "held-out"], action="append")
    parser.add_argument("--only", default="", help="a regular expression for the names of cases")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--train-only", action="store_true", help="do not look at the findings")
    parser.add_argument("--quick", action="store_true", help="one seed of two short cases")
    args = parser.parse_args()

    os.environ.setdefault("KERAS_BACKEND", "torch")
    from benchmarks.calibration.cases import HALVES

    for half in args.half or HALVES:
        cases = [case for case in HALVES[half] if re.search(args.only, case.name)]
        seeds, steps, logs = args.seeds, STEPS, args.logs / half
        if args.quick:
            cases, seeds, steps, logs = cases[:1] + cases[-1:], seeds[:1], 50, args.logs / "quick" / half
        places = [[_trained(case, seed, steps, logs) for seed in seeds] for case in cases]
        if not args.train_only:
            found = [[lv.diagnose(lv.read_run(place)) for place in own] for own in places]
            print(f"## {half}\n\n{scoring.markdown(list(zip(cases, found, strict=True)))}\n")


def _trained(case, seed, steps, logs):
    place = logs / re.sub(r"[^\w.]+", "-", case.name) / f"seed-{seed}"
    if not place.exists():
        # A run that was interrupted must not pass for a whole one.
        partial, began = place.with_suffix(".partial"), time.process_time()
        shutil.rmtree(partial, ignore_errors=True)
        with contextlib.redirect_stdout(sys.stderr):
            case.train(partial, seed, steps)
            print(f"{case.name}, seed {seed}: {time.process_time() - began:.1f} s")
        partial.rename(place)
    return place


if __name__ == "__main__":
    main()
