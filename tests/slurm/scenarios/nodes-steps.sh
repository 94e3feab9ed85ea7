script job.sh <<'E'
#SBATCH -N2 --ntasks-per-node=2 -o out -e err
hosts=($(scontrol show hostnames)); echo ${#hosts[@]}; [ $SLURMD_NODENAME = ${hosts[0]} ] && echo on the first
where='echo $SLURM_PROCID $SLURM_LOCALID $SLURM_NODEID $SLURM_GTIDS $SLURM_NTASKS $SLURM_NNODES $SLURM_STEP_TASKS_PER_NODE $SLURM_STEP_ID'
for step in '' -n2 -n3 '-m cyclic' '-N1 -n2' --ntasks-per-node=1 -n1 -N1; do echo "srun $step"; srun $step sh -c "$where" | sort; done
[ "$(srun -N1 -n1 -w ${hosts[1]} printenv SLURMD_NODENAME)" = ${hosts[1]} ] && echo on the second
[ "$(srun -N1 -n1 -r1 printenv SLURMD_NODENAME)" = ${hosts[1]} ] && echo on the second
echo all | srun cat; srun sh -c 'exit $((SLURM_PROCID == 3 ? 6 : 0))'; echo $?
finish $(srun -N1 -n1 -r1 sbatch --parsable -o nested --wrap 'echo from afar')
E
finish $(submit job.sh)
