script job.sh <<'E'
echo "out $# [$1] [$2]"; echo err >&2
variables JOB_ID JOBID JOB_NAME SUBMIT_DIR JOB_NODELIST NODELIST PROCID LOCALID NODEID GTIDS ARRAY_JOB_ID $SHAPE
echo "$ENVIRONMENT $SLURMD_NODENAME ${OMP_NUM_THREADS-unset} $PWD"; cat
E
said=$(sbatch job.sh 'a b' --time=3); echo "$said"
finish "${said##* }"; outcome "${said##* }"
