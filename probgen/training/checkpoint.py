"""Saving a run as it goes, so that the same call resumes it."""

import json
import time
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from probgen.chains.chain import Chain
from probgen.checks import warn
from probgen.runtime.distributed import ProcessGroup
from probgen.storage import files
from probgen.training.history import History
from probgen.training.run import Run
from probgen.training.sources import ArraySource, Source

SECONDS_BETWEEN = 10.0
MAX_TIME_SHARE = 0.02


class Checkpoint:
    """The file `checkpoint.safetensors` in a folder, tied to one model, data set and settings."""

    def __init__(
        self,
        folder: files.PathLike,
        chain: Chain,
        sources: list[Source],
        settings: dict[str, Any],
        processes: ProcessGroup,
        cleanup: ExitStack,
    ) -> None:
        """Only rank zero touches the folder, so machines need not share a disk.

        Args:
            cleanup: The folder is locked against other runs until this closes.
        """
        self.folder, self.is_rank_zero = Path(folder), processes.is_rank_zero
        self.path = self.folder / "checkpoint.safetensors"
        self.due, self._cleanup = time.monotonic() + SECONDS_BETWEEN, cleanup
        self.saved = processes.on_rank_zero(lambda: self._open(chain, sources, settings))

    def _open(
        self, chain: Chain, sources: list[Source], settings: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Tensor]] | None:
        if self.folder.is_file():
            raise FileExistsError(
                f"{self.folder} is a file, but a checkpoint needs a folder. Name one."
            )
        self.folder.mkdir(parents=True, exist_ok=True)
        files.check_writable(self.path)
        try:
            self._cleanup.enter_context(FileLock(self.folder / ".lock", blocking=False))
        except Timeout:
            raise ValueError(
                f"Another run is using the checkpoint folder {self.folder}. Wait for it to end, or "
                "give this run a folder of its own."
            ) from None
        for partial in self.folder.glob(files.PARTIAL.format("*")):  # Left by a killed run.
            partial.unlink(missing_ok=True)
        data = [_data_digest(source) for source in sources]
        self.identity = {"model": model_digest(chain), "data": data, **settings}
        self.start = (
            _weights_digest(chain) if chain.trained or not settings["learn_units"] else None
        )
        if not self.path.exists():
            return None
        saved = files.read(self.path, "checkpoint")
        before = saved[0]["identity"]
        if changed := [key for key, now in self.identity.items() if before.get(key) != now]:
            raise ValueError(
                f"The checkpoint in {self.folder} is of a run differing in: {', '.join(changed)}. "
                "Repeat that run's call to resume it, or give this one a folder of its own."
            )
        # The model is as the run began, or is what an earlier call of this run left.
        history = getattr(chain, "history", None)
        if self.start != saved[0]["start"] and not _continues(history, saved[0]["history"]):
            raise ValueError(
                f"The checkpoint in {self.folder} is of a run from other weights, which would "
                "replace this model's. Give this run a folder of its own."
            )
        self.start = saved[0]["start"]
        return saved

    @property
    def seed(self) -> int | None:
        """The seed that the saved run used, which was drawn at random if it was given none."""
        return None if self.saved is None else self.saved[0]["seed"]

    def restore_model(self, chain: Chain, steps: int | None) -> None:
        """Load the saved weights and units. This comes before any row is mapped."""
        assert self.saved is not None
        contents, tensors = self.saved
        if steps is not None and steps < (done := contents["history"]["steps"]):
            raise ValueError(
                f"The checkpoint in {self.folder} is at step {done}, past steps={steps}. Ask "
                "for at least that many, or give this run a folder of its own."
            )
        chain.load_state_dict(_under("model", tensors))
        columns, given = contents["columns"]
        chain.codec = chain.codec.replace(schema=replace(chain.schema, columns=columns))
        chain.contexts = chain.contexts.replace(columns=given)

    def restore(self, run: Run) -> None:
        """Put the rest of the saved run into a new run and the global generators."""
        if self.saved is None:
            return
        (contents, tensors), self.saved = self.saved, None
        for name, live in run.optimizer.tensors().items():
            live.copy_(tensors[f"optimizer.{name}"])
        for name, live in run.objective.tensors().items():
            live.copy_(tensors[f"objective.{name}"])
        run.best = _under("best", tensors)
        run.optimizer.updates = contents["updates"]
        run.history, run.recent = History(**contents["history"]), contents["recent"]
        run.objective.bfloat16 &= contents["bfloat16"]
        run.plan()
        torch.set_rng_state(tensors["generator.cpu"])
        if run.chain.like.is_cuda and "generator.cuda" in tensors:
            torch.cuda.set_rng_state(tensors["generator.cuda"], run.chain.like.device)

    def save(self, run: Run) -> None:
        """Write the run as it stands between two steps."""
        if not self.is_rank_zero:
            return
        run.tally()
        start = time.monotonic()
        generators = {"cpu": torch.get_rng_state()}
        if run.chain.like.is_cuda:
            generators["cuda"] = torch.cuda.get_rng_state(run.chain.like.device)
        groups = {
            "model": run.chain.state_dict(),
            "optimizer": run.optimizer.tensors(),
            "objective": run.objective.tensors(),
            "best": run.best,
            "generator": generators,
        }
        contents = {
            "identity": self.identity,
            "seed": run.seed,
            "start": self.start,
            "columns": [run.chain.schema.columns, run.chain.contexts.columns],
            "history": asdict(run.history),
            "recent": run.recent,
            "updates": run.optimizer.updates,
            "bfloat16": run.objective.bfloat16,
        }
        tensors = {f"{key}.{name}": v for key, group in groups.items() for name, v in group.items()}
        try:
            files.write(self.path, "checkpoint", contents, tensors)
        except OSError as error:  # The run is worth more than its checkpoint.
            warn(f"{error}. The fit goes on, and any earlier checkpoint is whole.")
        now = time.monotonic()
        self.due = now + max(SECONDS_BETWEEN, (now - start) / MAX_TIME_SHARE)


def _under(group: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    prefix = f"{group}."
    return {name.removeprefix(prefix): v for name, v in tensors.items() if name.startswith(prefix)}


def model_digest(chain: Chain) -> str:
    """Identify a model by everything but the values of its weights."""
    weights = [
        (name, p.shape, str(p.dtype), p.requires_grad) for name, p in chain.named_parameters()
    ]
    tables = [part.table and part.table.to_json() for part in (chain.schema, chain.contexts)]
    return files.digest(json.dumps([chain.options, weights, tables]), chain.fixed_tensors())


def _weights_digest(chain: Chain) -> str:
    return files.digest("", dict(chain.named_parameters()))


def _continues(history: History | None, saved: dict[str, Any]) -> bool:
    """Whether a model's latest run made the checks that the saved one did, as far as both go."""
    if history is None:
        return False
    pairs = zip(history.validation_loss, saved["validation_loss"], strict=False)
    checks = zip(history.checked_at, saved["checked_at"], pairs, strict=False)
    same = [ours == theirs for at, then, (ours, theirs) in checks if at == then]
    return all(same) if same else history.steps == saved["steps"]


def _data_digest(source: Source) -> str:
    if not isinstance(source, ArraySource):
        return "a DataLoader"  # It may give other rows on every pass.
    context = {} if source.context is None else {"context": source.context}
    design = {name: torch.from_numpy(getattr(source, name)) for name in ("weights", "groups")}
    return files.digest("", {"x": source.x, **context, **design})
