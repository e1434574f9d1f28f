"""The demonstration: the bundled model edits the bundled recordings as a batch job, and a page shows the results."""

import json
from collections.abc import Iterator
from html import escape

from etils import epath

from dotsjax.audio.io import read_audio
from dotsjax.batch.items import BatchManifest
from dotsjax.batch.job import BatchJob
from dotsjax.checkpoint.sources import open_checkpoint
from dotsjax.constants import BUNDLED, DEFAULT_MODEL, NANO
from dotsjax.errors import InputError
from dotsjax.evaluation.cards import Side, card, heading
from dotsjax.evaluation.cases import read_cases
from dotsjax.evaluation.spectrogram import HIGHEST_HZ, LOWEST_HZ
from dotsjax.inference.model import Model
from dotsjax.jobs.runner import JobStats, ProgressCallback
from dotsjax.storage.atomic import write_atomically
from dotsjax.storage.ownership import OutputLayout
from dotsjax.storage.paths import PathLike, as_path, is_occupied, make_directory

MANIFEST, PAGE = "demo.jsonl", "demo.html"
_TITLE = "dotsjax demo"
_LAYOUT = OutputLayout("demo", files={PAGE: f"<title>{_TITLE}</title>"})


def run_demo(output_dir: PathLike, on_progress: ProgressCallback | None = None) -> tuple[JobStats, list[str]]:
    """The stats and the error messages. An existing manifest is kept, so that the user can edit it and run again."""
    directory, rows = as_path(output_dir), (BUNDLED / MANIFEST).read_bytes()
    if not (directory / MANIFEST).exists():
        if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
            raise InputError(f"{output_dir} is in use; the demo needs a new or empty directory")
        make_directory(directory)
        write_atomically(directory / MANIFEST, rows)
    _LAYOUT.check_ownership(directory)
    job = BatchJob(BatchManifest(directory / MANIFEST, {}), directory)
    job.check_ownership()
    for name in {json.loads(row)["source_audio"] for row in rows.splitlines()}:
        if not is_occupied(directory / name):
            make_directory((directory / name).parent)
            write_atomically(directory / name, (BUNDLED / name).read_bytes())
    model = Model(open_checkpoint(BUNDLED / NANO))
    stats = job.run(lambda: model, None, on_progress)
    write_atomically(directory / PAGE, (part.encode(errors="backslashreplace") for part in _page(directory, model)))
    return stats, job.error_messages


def _page(directory: epath.Path, model: Model) -> Iterator[str]:
    yield heading(_TITLE)
    yield (
        f"<p>Made by <code>{NANO}</code>, a tiny model for demonstration that knows three synthetic voices and "
        f"{len(model.config.words)} words. For real speech, use <code>{DEFAULT_MODEL}</code>.</p><p><small>The words: "
        f"{', '.join(model.config.words)}. To try others, change {MANIFEST} and run the demo again. The pictures show "
        f"{LOWEST_HZ} to {HIGHEST_HZ} Hz on a log scale.</small></p>"
    )
    cases, bad_rows = read_cases(directory)
    for row in bad_rows:
        yield f"<p><span class=bad>failed</span> {escape(row['reason'])}</p>"
    for case in cases:
        both = (("Before", case.source), ("After", case.output)) if case.output else ()
        sides = [Side(name, read_audio(path)) for name, path in both if path]
        note = f"<small><code>{escape(case.instruction.model_text)}</code></small>"
        yield card(case.id, case.category, case.instruction, note, sides, case.error)
