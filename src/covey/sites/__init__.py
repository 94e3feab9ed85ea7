"""How a run gets nodes, and what it finds on them.

- `batch_systems/` holds each kind of pilot, and `batch_support/` the protocol and the parts that they are made of.
- `spec_parsing/` reads pilot specs, `covey.toml` and host lists. `pilot_spec.py` puts the results together.
- `hardware/` examines the CPUs, memory and GPUs of a node.

The rest of covey knows no batch system. It asks through `batch_jobs.py` from outside a job, and through
`allocations.py` and `job_environment.py` from inside one.
"""
