script job.sh <<'E'
#SBATCH -A physics -p main --qos=normal --mail-type=END --mail-user=nobody@localhost --hint=compute_bound --no-requeue -o out
variables JOB_PARTITION JOB_QOS
E
finish $(submit job.sh)
