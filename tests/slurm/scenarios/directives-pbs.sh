script job.sh <<'E'
#PBS -N from-pbs
#PBS -o pbs.out
variables JOB_NAME
E
finish $(submit job.sh) $(submit --ignore-pbs job.sh)
