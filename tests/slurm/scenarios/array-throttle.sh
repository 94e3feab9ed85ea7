id=$(submit -a 1-4%2 -o /dev/null --wrap "touch started.\$SLURM_ARRAY_TASK_ID; $WAIT_FOR_GO")
await test -e started.1 -a -e started.2; await shows ${id}_3 %r JobArrayTaskLimit
squeue -h -j $id -o '%i %t' | sort; ls; touch go; finish $id
