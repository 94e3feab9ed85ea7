echo 'srun -l printenv SLURM_CPUS_ON_NODE : printenv SLURM_CPUS_ON_NODE | sort' | script job.sh
finish $(submit -o out -n1 -c3 : -n2 -N1 job.sh); srun -Q -l -n1 echo a : -n2 -N1 echo b | sort
