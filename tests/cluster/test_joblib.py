import joblib
import numpy as np
import pytest

from covey import Ensemble


def test_other_hosts_read_a_writable_memmap_and_refuse_to_write_to_it(cluster):
    def fill(out):
        out[0] = 1

    numbers = np.memmap("numbers", "i8", "w+", shape=4)
    numbers[:] = 7
    with Ensemble(pilots=["ssh:hosts=n1:1"]) as ens, joblib.parallel_config(backend=ens.joblib()):
        assert joblib.Parallel()(joblib.delayed(np.sum)(view) for view in (numbers, numbers[::2])) == [28, 14]
        for view in (numbers, numbers[::2]):
            with pytest.raises(ValueError, match="read-only"):
                joblib.Parallel()([joblib.delayed(fill)(view)])
