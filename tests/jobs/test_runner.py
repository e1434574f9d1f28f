import pytest
from hypothesis import given
from hypothesis import strategies as st

from dotsjax import InputError
from dotsjax.jobs.runner import Job, JobStats, get_host_indices, run_job
from dotsjax.storage.paths import as_path


class SquareJob(Job):
    lock_name, item_count, partition, io_thread_count = "squares", 10, "strided", 2

    def __init__(self, directory, on_item=lambda _: None):
        self.output_directory, self.on_item, self.processed_items = as_path(directory), on_item, None

    def iterate_items(self, indices):
        return indices

    def is_complete(self, item):
        return (self.output_directory / str(item)).exists()

    def process_items(self, items, progress):
        self.processed_items = []
        for item in items:
            self.on_item(item)
            self.processed_items.append(item)
            yield item, item * item
            progress.add(generated=1, audio_seconds=0.5)

    def write_output(self, item, output):
        (self.output_directory / str(item)).write_text(str(output))

    def merge_outputs(self, executor):
        return all(executor.map(self.is_complete, range(self.item_count)))


@given(st.integers(0, 200), st.sampled_from(["strided", "contiguous"]), st.integers(1, 20))
def test_each_item_belongs_to_one_host_and_the_hosts_are_balanced(item_count, partition, host_count):
    ranges = [get_host_indices(item_count, partition, index, host_count) for index in range(host_count)]
    assert sorted(index for indices in ranges for index in indices) == list(range(item_count))
    assert max(map(len, ranges)) - min(map(len, ranges)) <= 1


def test_the_last_host_merges_and_a_finished_job_processes_nothing(tmp_path):
    assert run_job(SquareJob(tmp_path), host_index=2, host_count=3) == JobStats(3, 0, 3, 0, 1.5, is_merged=False)
    done_counts = []
    stats = run_job(SquareJob(tmp_path), on_progress=lambda stats: done_counts.append(stats.done_count))
    assert (stats, done_counts) == (JobStats(10, 3, 7, 0, 3.5, is_merged=True), list(range(1, 11)))
    assert run_job(job := SquareJob(tmp_path)).reused_count == 10
    assert job.processed_items is None


def test_outputs_before_an_interrupt_are_written_and_the_job_resumes(tmp_path):
    def interrupt(item):
        if item == 6:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_job(SquareJob(tmp_path, interrupt))
    assert run_job(job := SquareJob(tmp_path)).is_merged
    assert job.processed_items == [6, 7, 8, 9]


def test_a_failed_write_is_raised_and_nothing_is_merged(tmp_path):
    job = SquareJob(tmp_path, lambda item: (tmp_path / "9").mkdir() if item == 9 else None)
    job.merge_outputs = lambda _: pytest.fail("merged after a failed write")
    with pytest.raises(IsADirectoryError):
        run_job(job)


def test_a_running_job_locks_out_a_second(tmp_path):
    with pytest.raises(InputError, match="another job is writing"):
        run_job(SquareJob(tmp_path, lambda _: run_job(SquareJob(tmp_path))))
