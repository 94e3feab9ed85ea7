"""What the user asks of the planner, and the plan that its steps fill in one after the other."""

import os
from dataclasses import dataclass, field
from functools import cached_property

from msgspec import Struct

from covey.files.catalog import Catalog, CatalogRecord, key_of
from covey.formats.abstract_workflow import Workflow
from covey.formats.pegasus_catalogs import Catalogs, Profiles
from covey.formats.sources import encoded
from covey.model.file_ops import FileContext, FileOp, SiteStorage
from covey.model.nodes import BOUNDLESS, Capacity
from covey.model.task_spec import Template
from covey.planner.graph import Graph
from covey.stored import stored_name


@stored_name
@dataclass(frozen=True)
class Site:
    name: str
    cores: int = 1  # of all its nodes
    node: Capacity = BOUNDLESS
    speed: float = 1.0
    scratch: str = ""
    remote: bool = False


@stored_name
@dataclass
class PlannerOptions:
    sites: list[Site]
    base: Template = Template()  # noqa: RUF009
    force: bool = False
    replay: float | None = None
    simulated: bool = False  # as a replay, but tasks keep their needs
    selector: str = "late"
    clustering: dict[str, float] = field(default_factory=dict)
    catalogs: Catalogs = field(default_factory=Catalogs)
    input_dirs: list[str] = field(default_factory=list)
    output_dir: str = ""

    # Of a sub-workflow.
    space: str = ""
    kept: frozenset[str] = frozenset()  # outputs that its parent will fetch


@dataclass
class Binding:
    """How tasks of one kind run. Each dictionary has the sites at which they can, in the run's order."""

    templates: dict[str, Template]
    profiles: dict[str, Profiles] = field(default_factory=dict)
    programs: dict[str, str] = field(default_factory=dict)
    installed: dict[str, tuple[str, str]] = field(default_factory=dict)  # the entry in the transformation catalog
    files: tuple[str, ...] = ()  # that the program brings with it
    free: bool = True  # any site will do, with the same options

    def profile(self, site: str) -> Profiles:
        return self.profiles.get(site) or next(iter(self.profiles.values()), {})


class DataTask(Struct, gc=False):
    label: str
    site: str
    chores: list[FileOp]
    after: list[int]  # among the jobs, and then the data tasks


@dataclass
class Plan:
    """Lists go by a task's position in the workflow. A job is one task of the run: a cluster, or a task by itself."""

    workflow: Workflow
    choices: PlannerOptions
    graph: Graph
    figures: dict[str, float | None]  # of the file as it was read
    time: int
    home: str
    notes: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # why it cannot be run
    places: dict[str, SiteStorage] = field(default_factory=dict)

    bindings: list[Binding] = field(default_factory=list)
    executables: set[str] = field(default_factory=set)

    runs: list[bool] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)
    since: list[int] = field(default_factory=list)  # the plan in which each last changed
    records: dict[int, CatalogRecord] = field(default_factory=dict)  # of those that have not changed
    supplied: set[int] = field(default_factory=set)  # the replica catalog stands in for them

    sites: list[str] = field(default_factory=list)  # "": whichever has room

    jobs: list[list[int]] = field(default_factory=list)
    job_of: list[int] = field(default_factory=list)

    data: list[DataTask] = field(default_factory=list)
    waits: dict[int, list[int]] = field(default_factory=dict)  # the data tasks before a job
    tails: dict[int, list[FileOp]] = field(default_factory=dict)  # what a job does last

    @property
    def pretends(self) -> bool:
        return self.choices.replay is not None

    @cached_property
    def catalog(self) -> Catalog:
        return Catalog.beside(os.fsencode(self.home))

    @cached_property
    def space(self) -> str:
        """Logical names mean the same in workflows of one name that are run from one directory."""
        name = self.workflow.name or os.path.basename(self.workflow.file)
        return key_of(os.fsencode(self.home), self.choices.space or encoded(name))[:12]

    @cached_property
    def setting(self) -> FileContext:
        latest = key_of("latest", self.space) if self.choices.space else ""
        return FileContext(self.catalog.folder, self.time, tuple(self.places.values()), self.workflow.logical, latest)

    def runtime(self, position: int, site: str = "") -> float | None:
        """As recorded. One in the transformation catalog is for its site, and outranks the job's."""
        profiles = self.bindings[position].profiles
        given = profiles and self.bindings[position].profile(site).get("pegasus.runtime")
        return float(given) if given else self.workflow.tasks[position].runtime

    def has_copies(self, position: int) -> bool:
        return bool(next(iter(self.bindings[position].templates.values())).copies)

    def tag(self, position: int, key: str) -> str:
        """A task's `label` or `group`."""
        own = self.workflow.tasks[position].profiles or {}
        return self.bindings[position].profile("").get(f"pegasus.{key}") or own.get(f"pegasus.{key}", "")
