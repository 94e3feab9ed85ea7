
import sys
from covey.sites.batch_system import find_allocation
from covey.sites.local import plan_launchers

assert find_allocation({"PATH": "/bin", "HOME": "/"}) is None and plan_launchers(None, [])
assert not [name for name in sys.modules if name.startswith(("covey.sites.batch_systems", "importlib.metadata"))]
