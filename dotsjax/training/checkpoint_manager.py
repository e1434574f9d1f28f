"""A run's asynchronous Orbax checkpoints."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath
from orbax.checkpoint import checkpoint_managers as preservation

from dotsjax.checkpoint.base import COMMIT_FILE, RUN_STEPS
from dotsjax.checkpoint.run_checkpoint import WEIGHTS, parse_step_name
from dotsjax.errors import CheckpointError, format_error, report_write_errors
from dotsjax.runtime.distributed import do_hosts_agree
from dotsjax.storage.checksums import verify_checksums, write_checksums
from dotsjax.storage.paths import as_path, list_files_recursively, resolve_path
from dotsjax.training.config import TrainConfig
from dotsjax.training.train_step import TrainState

_TREE_NAMES = WEIGHTS, "optimizer"  # the stored names of the fields of `TrainState`


@dataclass
class TrainProgress:
    """All of a run's state that is not on the devices."""

    step: int = 0
    position: tuple[int, int] = (0, 0)
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    status_counts: list[list[int]] = field(default_factory=list)
    recent_status_counts: list[list[int]] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "position": self.position,
            "skipped_steps": self.skipped_steps,
            "skipped_in_a_row": self.skipped_in_a_row,
            "outcomes": self.status_counts,
            "recent_outcomes": self.recent_status_counts,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "TrainProgress":
        """A key that an earlier release did not store takes its default."""
        return cls(*(stored.get(key, default) for key, default in cls().to_json().items()))


class TrainCheckpointManager:
    def __init__(self, run_directory: epath.Path, config: TrainConfig) -> None:
        policies: list[Any] = [preservation.LatestN(config.keep_checkpoints)]
        if config.keep_every:
            policies.append(preservation.EveryNSteps(config.keep_every, exact_interval=True))
        # Orbax deletes an old step only once a newer one is complete.
        options = ocp.CheckpointManagerOptions(
            preservation_policy=preservation.AnyPreservationPolicy(policies),
            async_options=ocp.AsyncOptions(post_finalization_callback=self._write_checksums),
            atomicity_options=ocp.options.AtomicityOptions(allow_legacy_atomic_rename=True),
        )
        self._directory, self._saving_step = as_path(resolve_path(run_directory / RUN_STEPS)), 0
        # Trained weights do not compress.
        trees = {name: ocp.PyTreeCheckpointHandler(use_zarr3=True, use_compression=False) for name in _TREE_NAMES}
        handlers = trees | {"progress": ocp.JsonCheckpointHandler()}
        self._manager = ocp.CheckpointManager(self._directory, options=options, item_handlers=handlers)

    @property
    def latest_step(self) -> int | None:
        return self._manager.latest_step()

    def save(self, state: TrainState, progress: TrainProgress) -> None:
        """Returns once the state is copied to the host; an earlier save's failure is raised here."""
        self.wait_until_finished()
        self._saving_step = progress.step
        trees = {name: ocp.args.PyTreeSave(tree) for name, tree in zip(_TREE_NAMES, state, strict=True)}
        items = ocp.args.Composite(**trees, progress=ocp.args.JsonSave(progress.to_json()))
        with self._report_write_errors():
            self._manager.save(progress.step, args=items, force=True)

    def _write_checksums(self) -> None:
        """Orbax calls this on the first host, in the background, after all hosts have written and before the commit."""
        # On a disk the step still has a temporary suffix.
        (directory,) = (path for path in self._directory.iterdir() if parse_step_name(path.name) == self._saving_step)
        files = (file for name in (*_TREE_NAMES, "progress") for file in list_files_recursively(directory / name))
        write_checksums(directory, (file for file in files if file.name != COMMIT_FILE))

    def restore(self, shapes: TrainState) -> tuple[TrainState, TrainProgress]:
        """The latest step, onto whatever mesh `shapes` are on."""
        trees = {
            name: ocp.args.PyTreeRestore(tree, ocp.checkpoint_utils.construct_restore_args(tree))
            for name, tree in zip(_TREE_NAMES, shapes, strict=True)
        }
        try:
            self._verify_latest()
            items = self._manager.restore(
                self.latest_step, args=ocp.args.Composite(**trees, progress=ocp.args.JsonRestore())
            )
        except Exception as error:  # Orbax and TensorStore raise many kinds
            raise CheckpointError(
                f"cannot restore {self._directory / str(self.latest_step)}; if it is damaged, move it away to resume "
                f"from the step before: {format_error(error)[:600]}"
            ) from error
        return TrainState(*(items[name] for name in _TREE_NAMES)), TrainProgress.from_json(items["progress"])

    def _verify_latest(self) -> None:
        """Each host verifies a subset of the files, and all fail together."""
        is_intact = False
        try:
            directory = self._directory / str(self.latest_step)
            verify_checksums(directory, host_index=jax.process_index(), host_count=jax.process_count())
            is_intact = True
        finally:
            are_all_equal = do_hosts_agree("verified", is_intact)
        if not are_all_equal:
            raise CheckpointError("another host found a file that does not match its checksum")

    def wait_until_finished(self) -> None:
        with self._report_write_errors():
            self._manager.wait_until_finished()

    def close(self) -> None:
        with self._report_write_errors():
            self._manager.close()

    def _report_write_errors(self) -> contextlib.AbstractContextManager[None]:
        return report_write_errors(
            self._directory / str(self._saving_step), ValueError
        )  # TensorStore's for a full disk
