"""How many worker processes start, and when they end."""

import multiprocessing
import os

import pytest

from jaxvae.compilation import workers


@pytest.mark.parametrize(("cores", "count"), [(2, 0), (4, 2), (64, 8)])
def test_workers_follow_the_cores_unless_they_are_chosen(monkeypatch, cores, count):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores), raising=False)
    monkeypatch.delenv("JAXVAE_WORKERS")
    assert workers.count() == count
    monkeypatch.setenv("JAXVAE_WORKERS", "-1")
    with pytest.raises(ValueError, match="JAXVAE_WORKERS='-1' must be a number"):
        workers.count()


def use_a_worker_that_waits_long():
    workers._IDLE_SECONDS = 600
    assert workers.submit(os.getpid).result() != os.getpid()


def test_a_child_of_multiprocessing_ends_without_waiting_for_its_idle_workers(monkeypatch):
    monkeypatch.setenv("JAXVAE_WORKERS", "2")
    child = multiprocessing.get_context("spawn").Process(target=use_a_worker_that_waits_long)
    child.start()
    child.join(120)
    status = child.exitcode
    child.kill()
    assert status == 0
