status sbatch -W -o /dev/null --wrap 'exit 7' >a &
status sbatch --wait -o /dev/null --wrap true >b &
status sbatch -W -o /dev/null --wrap 'kill -9 $$' >c &
status sbatch -W -o /dev/null -a 1-3 --wrap 'exit $((SLURM_ARRAY_TASK_ID % 3 * 2))' >d &
wait
