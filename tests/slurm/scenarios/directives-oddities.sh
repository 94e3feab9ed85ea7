while IFS= read -r line; do
    printf '#!/bin/sh\n#SBATCH -H -o /dev/null\n%s\ntrue\n' "$line" >job.sh; id=$(submit job.sh 2>/dev/null)
    echo "$line: $? $([ -z "$id" ] || { squeue -h -j $id -o '%j|%C|%m|%l|%K'; scancel $id; })"
done <<'E'
#SBATCH --time = 10
#SBATCH -J=name
#SBATCH --job-name="a#b" -n 2#c
#SBATCH--dis=block --ti=1 # it's a comment
#SBATCH --dis=block --time=1-
#SLURM -n2
#SBATCH --array=[1-3]
#SBATCH --array=1-4,3-6,
#SBATCH --array=
#SBATCH --mail-type=BOGUS
#SBATCH --hint=bogus
E
