script job.sh <<'E'
#SBATCH -n1 -c2 -o out -J first
#SBATCH hetjob
#SBATCH -N2 -n2 --mem=100 -J second
variables HET_SIZE NTASKS JOB_NUM_NODES CPUS_PER_TASK {NTASKS,JOB_NUM_NODES,JOB_CPUS_PER_NODE,CPUS_PER_TASK,MEM_PER_NODE,JOB_ID,JOB_NAME}_HET_GROUP_{0,1}
where='echo $0 $SLURM_PROCID $SLURM_NTASKS $SLURM_NODEID $SLURM_JOB_NUM_NODES'
srun sh -c "$where" default; srun --het-group=1 sh -c "$where" second | sort; srun --het-group=0,1 sh -c "$where" both | sort
srun sh -c "$where" left : sh -c "$where" right | sort; srun --het-group=2 true 2>/dev/null; echo $?
E
id=$(submit -H job.sh); squeue -h -j $id -o %i | sort; scontrol release $id; finish $id
