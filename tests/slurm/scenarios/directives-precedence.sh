script job.sh <<'E'
#SBATCH --job-name=early --time=1
#SBATCH --job-name=script -o %x.out --mem=100
variables JOB_NAME MEM_PER_NODE MEM_PER_CPU
E
finish $(submit job.sh) $(SBATCH_JOB_NAME=variable submit job.sh) $(SBATCH_JOB_NAME=variable submit -J line --mem 200 job.sh)
