a=$(submit -J name -o '%x-%j-%J-%N-%%-%u.out' -e '%A-%a-%8j.err' --wrap 'echo out; echo err >&2')
b=$(submit -a 7,12 -o 'array-%A-%a-%3a.out' --wrap 'echo $SLURM_ARRAY_TASK_ID')
finish $a $b $(submit -o 'plain\%j.out' --wrap 'echo plain')
