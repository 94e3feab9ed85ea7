script job.sh <<'E'
#SBATCH -t 1 --signal=B:USR1@58 -o out
trap 'echo warned; kill $!; exit 5' USR1; sleep 600 & wait
E
id=$(submit job.sh); finish $id; outcome $id
