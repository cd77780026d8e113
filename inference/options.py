"""The options that the scripts with learned priors share."""

import argparse


def parser(description: str, picture: str, steps: int | None = None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--out", default=picture, help="the picture to write")
    options.add_argument(
        "--steps", type=int, default=steps, help="train the prior for exactly this many"
    )
    options.add_argument("--draws", type=int, default=1000, help="for each of four chains")
    options.add_argument("--max-seconds", type=float, help="for each posterior")
    options.add_argument("--seed", type=int, default=0)
    return options


def for_posterior(args: argparse.Namespace) -> dict:
    return {"draws": args.draws, "max_seconds": args.max_seconds, "progress": False}
