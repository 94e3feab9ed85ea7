for bad in --nonsense --time=soon --mem=lots --mem=1.5G -Nx --ntasks=0 --array=5-1 --array=a --dependency=whenever:1 \
    --dependency=afterok:x --begin=never --signal=NOSUCH stray '-J "open' --gres=gpu:99 --open-mode=x --gres=fpga:1 \
    '--mem=1 --mem-per-cpu=1' --job-name; do
    printf '#!/bin/sh\n#SBATCH %s\ntouch ran\n' "$bad" >job.sh; echo "$bad: $(status sbatch job.sh)"
done
