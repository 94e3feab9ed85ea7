script job.sh <<'E'
#SBATCH -N1 -n2 -o out -e /dev/null
srun sh -c 'exit $((SLURM_PROCID * 3 + 1))'; echo $?; srun -n1 sh -c 'kill -9 $$'; echo $?; srun no-such-program; echo $?
srun -n3 true; echo $?; srun -N2 true; echo $?; srun --gres=gpu:1 true; echo $?
srun sh -c '[ $SLURM_PROCID = 0 ] && exit 2; sleep 0.3; echo survived'; echo $?
srun -K sh -c '[ $SLURM_PROCID = 0 ] && exit 2; sleep 600'; [ $? != 0 ] && echo killed
E
finish $(submit job.sh)
