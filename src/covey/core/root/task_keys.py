"""Remembers which task has each `key`, so that a submission with a known key joins that task and adds none."""

from covey.model.client_messages import Submit
from covey.model.task_spec import Template


class TaskKeys:
    """The run's keys. They are kept for as long as the run, since a key may come again at any time."""

    def __init__(self) -> None:
        self._ids: dict[str, int] = {}

    def note(self, template: Template, id: int) -> None:
        """Record a task of an earlier root. Of several with one key, the last counts."""
        if template.key:
            self._ids[template.key] = id

    def existing_tasks(self, request: Submit, next_id: int, least_id: int) -> dict[int, int]:
        """Return the first id of each submission that stands for tasks which exist, by its position in the request.

        The keys of the others are recorded. A task below `least_id` gives its key up.
        """
        existing = dict(request.existing or {})
        for position, submission in enumerate(request.submissions):
            if key := submission.template.key:
                if (known := self._ids.get(key, 0)) and known >= least_id:
                    existing[position] = known
                else:
                    self._ids[key] = next_id
            if position not in existing:
                next_id += submission.count
        return existing
