script job.sh <<'E'
variables ARRAY_TASK_ID ARRAY_TASK_COUNT ARRAY_TASK_MIN ARRAY_TASK_MAX ARRAY_TASK_STEP
echo $SLURM_ARRAY_JOB_ID >$1.$SLURM_ARRAY_TASK_ID.array; echo $SLURM_JOB_ID >>$1.ids
E
a=$(submit -a 0-9:4 job.sh steps); b=$(submit --array=8,1,3-4 job.sh list); finish $a $b
[ "$(cat steps.*.array | sort -u) $(cat list.*.array | sort -u)" = "$a $b" ] && sort -u ./*.ids | wc -l
