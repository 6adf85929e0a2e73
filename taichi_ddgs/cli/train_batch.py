"""The console output of `ddgs-train` for a batch of captures."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

import click

from taichi_ddgs.device import runtime
from taichi_ddgs.host.locking import remove_if_empty
from taichi_ddgs.host.naming import find_unused_path
from taichi_ddgs.pipeline import cluster
from taichi_ddgs.pipeline.batch import Task, TaskResult, plan_tasks
from taichi_ddgs.pipeline.reconstruct import Job, Listener
from taichi_ddgs.pipeline.results import format_table, is_results_file, write_csv
from taichi_ddgs.pipeline.run import Run

ListenerFactory = Callable[[Run], AbstractContextManager[Listener]]


def train_batch(
    jobs: Sequence[Job],
    parent_directory: Path,
    create_listener: ListenerFactory,
    *,
    resume: bool,
    overwrite: bool,
    dtu_directory: Path | None,
    ray_address: str | None,
    device: str,
) -> None:
    """Trains every job, locally or on Ray, prints and saves the table, and raises if any job failed."""
    with ExitStack() as stack:
        ray = None if ray_address is None else stack.enter_context(cluster.connect_to_ray(ray_address))
        if ray is None:
            runtime.start(device)
        entries = plan_tasks(jobs, parent_directory, resume=resume, overwrite=overwrite, dtu_directory=dtu_directory)
        tasks = [entry for entry in entries if isinstance(entry, Task)]
        for task in tasks:
            if task.run.directory.parent != parent_directory.absolute():  # a preset's directory
                stack.callback(remove_if_empty, task.run.directory.parent)
            stack.callback(remove_if_empty, task.run.directory)
        for rejected in (entry for entry in entries if isinstance(entry, TaskResult)):
            _print_outcome(rejected)
        results_by_run = {}
        for task, result in (
            _execute_sequentially(tasks, create_listener) if ray is None else cluster.dispatch_tasks(ray, tasks, device)
        ):
            results_by_run[task.run] = result
            _print_outcome(result)

    results = [results_by_run[entry.run] if isinstance(entry, Task) else entry for entry in entries]
    click.echo(f"\n{format_table(results)}")
    if any(result.metrics for result in results):
        path = parent_directory / "results.csv"
        path = path if (resume or overwrite) and is_results_file(path) else find_unused_path(path)
        write_csv(results, path)
        click.echo(f"The table is saved in {path}.")
    if failure_count := sum(bool(result.error) for result in results):
        raise click.ClickException(f"{failure_count} of {len(results)} captures failed")


def _execute_sequentially(tasks: Sequence[Task], create_listener: ListenerFactory) -> Iterator[tuple[Task, TaskResult]]:
    for number, task in enumerate(tasks, 1):
        click.echo(f"\n[{number}/{len(tasks)}] {task.job.capture}, preset {task.job.preset}")
        with create_listener(task.run) as listener:
            result = task.execute_attempt(listener)
        yield task, result


def _print_outcome(result: TaskResult) -> None:
    click.echo(f"{result.name} failed: {result.error}" if result.error else f"{result.name} is done.", err=True)
