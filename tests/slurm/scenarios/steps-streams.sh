script job.sh <<'E'
#SBATCH -N1 -n2 -o out
srun -l sh -c 'printf "a "; echo $SLURM_PROCID' | sort; echo both | srun cat; echo one | srun -i 1 -l cat
srun -o task-%s-%t.out -e err-%t sh -c 'echo $SLURM_LOCALID; echo err >&2'; srun -n1 -o %J.step pwd
seq 50000 | srun -n1 wc -l; mkdir sub; srun -n1 -D sub --export=ALL,X=1 sh -c 'pwd; echo $X'
printf '0 echo first %%t\n* echo other %%t %%o\n' >programs; srun --multi-prog programs | sort
E
finish $(submit job.sh)
