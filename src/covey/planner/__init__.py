"""The planner, which turns an abstract workflow into the tasks of a run. `make_plan` calls its steps in order."""
