script job.sh <<'END'
basename "$0"; variables NTASKS TASKS_PER_NODE GPUS_ON_NODE; srun -l printenv SLURM_NODEID | sort
END
for shape in '-N2 --gpus-per-node=2 --gpus-per-task=1' '--exclusive -n1 : -n1'; do finish $(submit -o "$shape" $shape job.sh); done
status sbatch -n3 --gpus=4 --gpus-per-task=1 job.sh; status sbatch -N3 --gpus=2 job.sh
