cat >world.py <<'E'
import os, sys
from mpi4py import MPI
world = MPI.COMM_WORLD
ranks = world.gather((world.rank, os.environ["SLURM_PROCID"], os.environ["SLURM_NODEID"]))
if not world.rank:
    print(ranks, sys.stdin.read())
E
finish $(submit -N2 --ntasks-per-node=2 -o out --wrap 'echo input | srun --mpi=pmi2 python world.py
    mpiexec -n 4 python -c "from mpi4py import MPI; print(MPI.COMM_WORLD.size, end=str())"')
