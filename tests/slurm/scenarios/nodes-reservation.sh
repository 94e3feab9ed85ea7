id=$(salloc --no-shell -N2 --ntasks-per-node=2 2>&1 | sed -n 's/.*Granted job allocation //p')
srun --jobid=$id -N2 -n4 printenv SLURM_NODEID | sort; srun --jobid=$id printenv SLURM_NNODES SLURM_NTASKS
for n in 1 2; do srun --jobid=$id -N1 -n2 sh -c "echo \$SLURMD_NODENAME >>hosts.$n; $WAIT_FOR_GO" & done
await test -s hosts.1 -a -s hosts.2; touch go; wait; sort -u hosts.* | wc -l; scancel $id; finish $id
