srun -N1 -n2 -J direct bash -c '[ $SLURM_PROCID = 1 ] && variables JOB_NAME NTASKS STEP_ID NNODES CPUS_ON_NODE; true' 2>/dev/null
status srun sh -c 'exit 9'; salloc -Q -N1 -n2 bash -c 'variables JOB_NAME NTASKS PROCID; srun echo task; exit 4' 2>/dev/null; echo $?
