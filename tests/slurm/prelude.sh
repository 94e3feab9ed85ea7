# Every scenario can use these. A scenario runs in an empty directory; all that it prints or leaves there is compared.
submit() { sbatch --parsable "$@"; }
await() { until "$@"; do sleep 0.1; done; }
gone() { [ -z "$(squeue -h -o %i -j "$(IFS=,; echo "$*")")" ]; }
finish() { await gone "$@"; }
shows() { [ "$(squeue -h -j "$1" -o "$2" | sort -u)" = "$3" ]; }
outcome() { scontrol show job "$1" | grep -oE '\b(JobState|ExitCode)=\S+' | xargs; }
status() { "$@" >/dev/null 2>&1; echo "$? from $*"; }
script() { { echo '#!/bin/bash'; cat; } >"$1"; }
variables() { for name; do echo "$name=$(printenv "SLURM_$name" || echo unset)"; done; }
export -f submit await gone finish shows variables
export WAIT_FOR_GO='until [ -e go ]; do sleep 0.1; done'
export SHAPE='JOB_NUM_NODES NNODES NTASKS NPROCS TASKS_PER_NODE JOB_CPUS_PER_NODE CPUS_ON_NODE CPUS_PER_TASK
    NTASKS_PER_NODE MEM_PER_NODE MEM_PER_CPU GPUS GPUS_ON_NODE GPUS_PER_NODE GPUS_PER_TASK'
