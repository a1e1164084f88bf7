"""Runs whole engines within a limit of time: python -m engines dense experts -o FILE.json"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch

from engines import supervisor


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m engines", description=__doc__)
    parser.add_argument(
        "engines",
        nargs="+",
        help="dense, experts, decoder, features, or SIZE:FORMAT:KERNELS. A size may name its "
        "layers, as in 30b-48",
    )
    parser.add_argument("-o", "--output", type=Path, required=True, help="the file of figures")
    parser.add_argument("--log", type=Path, help="a file for all that the engines print")
    parser.add_argument("--seconds", type=float, default=supervisor.USUAL_SECONDS)
    arguments = parser.parse_args()
    try:
        supervisor.jobs_of(arguments.engines)
    except ValueError as error:
        parser.error(str(error))
    card = torch.cuda.get_device_name()
    failures = supervisor.measure(
        arguments.engines, arguments.output, card, arguments.seconds, arguments.log
    )
    raise SystemExit(failures > 0)


if __name__ == "__main__":
    main()
