"""The command line of a benchmark, and its report."""

from __future__ import annotations

import argparse
import json
import os
import platform
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict

import llvmlite.binding
import numba
import torch
from tqdm import tqdm

import stepfuse
from stepfuse.bench.harness import OURS, STREAMING, Race, Result, run


def machine(device: str) -> dict[str, object]:
    processor = f"{platform.machine()} ({llvmlite.binding.get_host_cpu_name()}), {os.cpu_count()} cores"
    return {
        "device": torch.cuda.get_device_name(device) if torch.device(device).type == "cuda" else processor,
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
        **{module.__name__: str(module.__version__) for module in (stepfuse, torch, numba)},
    }


def table(results: Sequence[Result]) -> str:
    rows = [
        ["work", "model", "stepfuse ms", "first step ms", "GB/s", "of streaming", "best peer", "peer ms", "speed-up"]
    ]
    for result in results:
        times, rate = result.milliseconds, result.gigabytes_per_second
        ours = f"{times[OURS]:.4g}", f"{result.first_step_milliseconds[OURS]:.0f}", f"{rate:.0f}" if rate else ""
        share = f"{times[STREAMING] / times[OURS]:.0%}" if STREAMING in times else ""
        rows.append(
            [
                result.work,
                result.model,
                *ours,
                share,
                result.best_peer,
                f"{times[result.best_peer]:.4g}",
                f"{result.speedup:.2f}x",
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def main(
    parser: argparse.ArgumentParser,
    suites: Mapping[str, Callable[[], Iterator[Race]]],
    argv: Sequence[str] | None = None,
) -> None:
    parser.add_argument(
        "--suite",
        nargs="+",
        choices=list(suites),
        default=[next(iter(suites))],
        help="what to time (default: %(default)s)",
    )
    parser.add_argument(
        "--only",
        type=re.compile,
        default=re.compile(""),
        metavar="REGEX",
        help='keep the rows whose "work, model" matches',
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="default: %(default)s")
    parser.add_argument("--json", action="store_true", help="print every contender's times as JSON, not a table")
    options = parser.parse_args(argv)
    races = [
        race for name in options.suite for race in suites[name]() if options.only.search(f"{race.work}, {race.model}")
    ]
    if not races:
        parser.error(f"no row of {', '.join(options.suite)} matches {options.only.pattern!r}")

    results = []
    for race in (progress := tqdm(races, unit="row", leave=False)):
        progress.set_description(f"{race.work}, {race.model}")
        results.append(run(race, options.device))
    about = machine(options.device)
    if options.json:
        print(json.dumps({"machine": about, "results": list(map(asdict, results))}, indent=1))
    else:
        print(table(results), ", ".join(f"{key}: {value}" for key, value in about.items()), sep="\n\n")
