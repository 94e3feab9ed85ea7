a=$(printf '#!/bin/sh\n#SBATCH -o stdin.out\necho piped\n' | submit)
b=$(submit -o wrap.out --wrap 'echo $SLURM_JOB_NAME "a  b" | tr a-z A-Z; umask')
umask 027; c=$(submit -o umask.out --wrap umask)
finish $a $b $c; stat -c %a umask.out
