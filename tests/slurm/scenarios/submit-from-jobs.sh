script job.sh <<'E'
#SBATCH -o /dev/null
echo "generation $1" >>log
if [ "$1" -lt 3 ]; then sbatch -d afterok:$SLURM_JOB_ID job.sh $(($1 + 1)); else touch done; fi
E
submit job.sh 1; await test -e done
