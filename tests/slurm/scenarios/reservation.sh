id=$(salloc --no-shell -N1 -n2 -J kept -t 5 --begin=now+1 --deadline=now+1hour 2>&1 | tee said | sed -n 's/.*Granted job allocation //p')
squeue -h -j $id -o '%j %T %C'
for n in 1 2 3 4; do srun --jobid=$id -n1 --exact sh -c "touch in.$n; ls in.* | wc -l >>counts; $WAIT_FOR_GO; rm in.$n" 2>/dev/null & done
two() { [ "$(cat counts 2>/dev/null | wc -l)" = 2 ]; }; await two; touch go; wait
sort -n counts | tail -1; rm counts; status srun --jobid=$id -n3 true; srun --jobid=$id printenv SLURM_JOB_NAME SLURM_NTASKS
scancel $id; finish $id; status srun --jobid=$id true; squeue -h -t all -j $id -o %T
