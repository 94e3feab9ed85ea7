for size in 100 1G 1g 2048K 1500M 1GB 300mb; do ids+=" $(submit --mem=$size -o $size.out --wrap 'echo $SLURM_MEM_PER_NODE')"; done
finish $ids $(submit --mem-per-cpu=1g -o cpu.out --wrap 'echo $SLURM_MEM_PER_CPU ${SLURM_MEM_PER_NODE-unset}')
