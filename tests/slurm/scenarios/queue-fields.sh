id=$(submit -H -N2 -n4 -c2 --mem=100 --gres=gpu:1 -t 10 --wrap true)
squeue -j $id -o "$(printf '%%%s|' b c C d D f h H I J n O s v w W x X z)"
squeue -j $id -O tres-per-job:.13,mincpus:.9,maxnodes:.10,batchflag:.11,hetjobid:.11,stdin:.10,deadline:.9,profile:.8
SLURM_TIME_FORMAT='in %Y' squeue -h -j $id -o %V | tr -d 0-9
scontrol update job=$id TimeLimit=1:30:00; squeue -h -j $id -o %l; scancel $id
id=$(submit -o /dev/null -J named -c2 -t 10 --wrap 'srun true; srun sh -c "exit 3"'); finish $id
ended() { [ "$(sacct -nP -j $id -o state,maxrss | grep -c ^FAILED)" -ge 2 ]; }; await ended
named() { sacct -XnP -j $id -o JobName | grep -q named; }; await named  # Slurm may record a quick job's start after its end.
sacct -X -P -j $id -o AllocNodes,AllocCPUS,ReqCPUS,TimelimitRaw,DerivedExitCode%1,Comment,Suspended,AveCPU | cut -d'|' -f1-4,6-
sacct -nP -j $id -o JobID,JobName,NTasks,State,ExitCode,TotalCPU | grep -v batch | cut -d'|' -f1-5
sinfo -o '%a %l %D %c %m %z'; sinfo -h -N -o '%D %c'; scontrol -o show node n2 | grep -oE '\b(CPUTot|RealMemory)=\S+'
scontrol show partition | grep -oE '\b(Default|Total\w+|MaxTime)=\S+'
