"""Volunteers run no MPI tasks, so a ticket must give such a task no reason to wait."""

from support import covey as cli

import covey


def test_a_ticket_does_not_keep_an_mpi_task_waiting_that_no_other_node_can_hold(workdir):
    with covey.Ensemble(2, dir="run") as ensemble:
        ensemble.submit(abs, -1).result()  # The root is up.
        cli("ticket", "--dir", "run", "--address", "127.0.0.1")
        too_wide = ensemble.options(ranks=64).submit(abs, -1)
        # The root judges a task as it takes it, so the verdict comes before any later task's result.
        ensemble.submit(abs, -1).result()
        ensemble.cancel(too_wide)
        assert not too_wide.cancelled()
        assert too_wide.exception().cause == "unfit"
