finish $(submit -N2 --ntasks-per-node=2 -o out --wrap "srun -l -n1 printenv SLURM_NODEID : -N1 -n2 printenv SLURM_NODEID | sort")
