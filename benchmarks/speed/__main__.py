"""Time every path against a peer and against the bare network: python -m benchmarks.speed"""

import argparse
import pkgutil

import torch

from benchmarks.speed import timing

# Each is imported when it runs, so that a group needs only its own peers.
GROUPS = {
    "vae": ["vaes.contests"],
    "diffusion": ["diffusions.contests"],
    "races": ["vaes.races", "diffusions.races"],
    "tables": ["tables.contests"],
    "commands": ["commands.contests"],
    "checkpoint": ["checkpoint.contests"],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"some of {', '.join(GROUPS)}; by default all")
    parser.add_argument("--images", help="a gzipped IDX file of 28 x 28 images, as in MNIST")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--only", default="", help="run the lines whose names hold this")
    args = parser.parse_args()
    print(f"torch {torch.__version__}, {args.device}, {torch.get_num_threads()} threads\n")
    print("| Work | Seconds | Peer's | Speed-up | Over the floor | Peak MB |\n" + "|---" * 6 + "|")
    for source in (source for group in args.groups or GROUPS for source in GROUPS[group]):
        torch.manual_seed(0)
        for contest in pkgutil.resolve_name(f"benchmarks.speed.{source}")(args):
            if args.only in contest.name:
                timing.run(contest)


main()
