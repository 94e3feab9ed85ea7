script job.sh <<'E'

# A comment, and blank lines, do not end the directives.
#SBATCH -J "two words" -N1 --ntasks 2   # a trailing comment
##SBATCH --mem=1
# SBATCH --mem=2
 #SBATCH --mem=3
#SBATCH --cpus-per=1x --out='a b.out'
#SBATCH	--comment=x\#y
variables JOB_NAME NTASKS CPUS_PER_TASK MEM_PER_NODE
#SBATCH --mem=4
E
status sbatch job.sh
sed -i 's/cpus-per=1x/cpus-per-t=1/' job.sh
id=$(submit -H job.sh); squeue -h -j $id -o '%j|%k'; scontrol release $id; finish $id
